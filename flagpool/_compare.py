"""`compare`: which pooling calls a program makes, and what flagpool gains on each."""

import contextlib
import copy
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flagpool import _environment, _internals
from flagpool._autostart import is_set
from flagpool._ops.calls import INVALID, Call, Declined
from flagpool._ops.contract import describe
from flagpool._ops.layouts import Layout, layout_name
from flagpool._ops.operators import FAMILIES, Form, Options
from flagpool._problem.strides import dense_strides, suggests_channels_last
from flagpool._report import table
from flagpool._runtime.binaries import BINARIES
from flagpool._runtime.runner import RUNTIME
from flagpool._timing import gpu_seconds
from flagpool._torch.state import STATE, Selection
from flagpool._torch.stock import aten_op
from flagpool._torch.switch import Switch, disable, enable

_MOST_TIMED = 200  # a program whose sizes keep changing makes thousands of distinct calls


class _Row(NamedTuple):
    call: Call
    count: int  # type: ignore[assignment]
    handed_back: str | None
    times: tuple[float, float, float] | None = None  # PyTorch's, flagpool's and the floor


class Comparison:
    """Prints as a table."""

    def __init__(self, rows: list[_Row], seconds_compiling: float, span: str, why_untimed: str | None) -> None:
        self._rows, self._seconds_compiling, self._span, self._why_untimed = rows, seconds_compiling, span, why_untimed

    def __repr__(self) -> str:
        if not self._rows:
            return "flagpool saw no pooling calls"
        heading = "operator", "shape", "layout", "dtype", "arguments", "count", "PyTorch µs", "flagpool µs", "x floor"
        lines = [table([(*heading, "handed back"), *map(_cells, self._rows)], numbers=range(5, 9))]
        if self._why_untimed:
            return f"{lines[0]}\nNothing was timed: {self._why_untimed}."
        timed = [(row.count, row.times) for row in self._rows if row.times]
        stock, ours = (sum(count * times[i] for count, times in timed) * 1e3 for i in (0, 1))
        lines.append(f"GPU time saved {self._span}: {stock - ours:.3f} ms, of {stock:.3f} ms in PyTorch's pooling.")
        if len(timed) < len(self._rows):
            lines.append(f"That leaves out {len(self._rows) - len(timed)} rows that were not timed.")
        return "\n".join([*lines, f"Time spent compiling: {self._seconds_compiling:.1f} s."])


def compare(step: Callable[[], object]) -> Comparison:
    """Calls `step` once with flagpool on, and times each distinct pooling call in it on PyTorch and on flagpool.

    The switch, the random state and the report are left as they were.
    """
    recording = Recording()
    with _report_kept(), _random_state_kept(), enable(keep_layout=STATE.selection.keep_layout):
        try:
            recording.start()
            step()
        finally:
            recording.stop()
    return recording.finish("per step")


class Recording:
    def __init__(self) -> None:
        self.counts = Counter[tuple[Call, str | None]]()
        self._waited, self._outer = BINARIES.seconds_waited, RUNTIME.observer
        self._why_untimed = _environment.obstacle() or (None if torch.cuda.is_available() else "there is no GPU")

    def start(self) -> None:
        if is_set("FLAGPOOL_DISABLE") or _internals.MISSING:
            return
        if self._why_untimed and (_environment.obstacle() or _environment.device_type() == "cuda"):
            # The kernels cannot run, but the overrides can still see the calls and hand them back.
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
            Switch(Selection(frozenset(FAMILIES), False, device_type, refusal=self._why_untimed))
        elif _environment.device_type() == "cpu":
            self._why_untimed = "the kernels ran in Triton's interpreter"
        RUNTIME.observe(self._see)

    def stop(self) -> None:
        RUNTIME.observe(self._outer)

    def finish(self, span: str) -> Comparison:
        self.stop()
        waited = BINARIES.seconds_waited - self._waited
        rows = [_Row(call, count, reason) for (call, reason), count in self.counts.items()]
        rows.sort(key=lambda row: -row.count * _bytes_moved(row.call))
        if not self._why_untimed:
            with _report_kept(), _timing_conditions(), contextlib.suppress(KeyboardInterrupt):  # shows what it has
                for i, row in enumerate(chosen := rows[:_MOST_TIMED]):
                    print(f"\rflagpool is timing call {i + 1} of {len(chosen)}", end="", file=sys.stderr, flush=True)
                    with contextlib.suppress(RuntimeError):  # out of memory, or PyTorch has no such kernel
                        rows[i] = row._replace(times=None if row.handed_back == INVALID else _times(row.call))
            print(file=sys.stderr, end="\n" * bool(rows))
            rows.sort(key=lambda row: -row.count * row.times[0] if row.times else 0)
        return Comparison(rows, waited, span, self._why_untimed)

    def _see(self, call: Call, handed_back: str | None) -> None:
        self.counts[call._replace(outs=()), handed_back] += 1


@contextlib.contextmanager
def _report_kept() -> Iterator[None]:
    before = copy.deepcopy(RUNTIME.ledger.tallies())
    try:
        yield
    finally:
        RUNTIME.ledger.tallies().update(before)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_available() else 0)))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        yield


@contextlib.contextmanager
def _timing_conditions() -> Iterator[None]:
    """Most of PyTorch's backwards would refuse to run in deterministic mode."""
    mode, observer = torch.get_deterministic_debug_mode(), RUNTIME.observer
    try:
        torch.set_deterministic_debug_mode(0)
        RUNTIME.observe(None)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        RUNTIME.observe(observer)


def _times(call: Call) -> tuple[float, float, float]:
    with torch.cuda.device(call.input.device):
        with disable():
            stock = gpu_seconds(_repeated(call))
        with enable(keep_layout=call.keep_layout):
            ours = gpu_seconds(_repeated(call))
        return stock, ours, gpu_seconds(torch.empty(_bytes_moved(call) // 8 + 1, device="cuda").neg)


def _repeated(call: Call) -> Callable[[], object]:
    """The same call on fresh tensors, by the way that a program would come to it."""
    operator, forward = call.operator, call.operator._replace(backward=False)
    pool = aten_op(forward) if operator.form == Form.ATEN else getattr(torch.ops.aten, operator.family.name)
    image = _filled(call.input).requires_grad_(operator.backward or operator.form == Form.OFFSETS)
    arguments = forward.listed(_options(call), input=image)
    if not operator.backward:
        return lambda: pool(*arguments)
    gradient, result = _filled(call.source), pool(*arguments)
    result = result[0] if isinstance(result, tuple) else result
    return lambda: torch.autograd.grad(result, image, gradient, retain_graph=True)


def _options(call: Call) -> Options:
    """Those of the forward."""
    if call.operator.backward and call.operator.family.is_adaptive:
        return Options(output_size=tuple(call.source.shape[-call.operator.family.dims :]))
    return call.options


def _filled(layout: Layout) -> Tensor:
    shape, strides, dtype, device, aligned = layout
    if layout_name(layout) == "contiguous" and not suggests_channels_last(shape, strides):
        strides = dense_strides(shape)  # stock CUDA's adaptive pools step out of bounds by the stride of a lone channel
    extent = 2 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.randn(extent, dtype=dtype, device=device, generator=torch.Generator(device))
    return values.as_strided(shape, strides, int(not aligned)).detach()


def _bytes_moved(call: Call) -> int:
    """Offsets are flagpool's own business, and do not count."""
    try:
        results = describe(call)[1]
    except Declined:
        results = ()
    moved = filter(None, (call.source, call.winners, *results))
    return sum(
        math.prod(t.shape) * t.dtype.itemsize
        for t in moved
        if call.operator.form == Form.ATEN or t.dtype.is_floating_point
    )


def _cells(row: _Row) -> tuple[str, ...]:
    operator, image, options = row.call.operator, row.call.input, _options(row.call)
    values = {name: getattr(options, name) for name in operator.family.options}
    given = (value for name, value in values.items() if value != Options._field_defaults[name])
    arguments = ", ".join("x".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in given)
    times = ("", "", "")
    if row.times:
        stock, ours, floor = row.times
        times = (f"{stock * 1e6:.1f}", f"{ours * 1e6:.1f}", f"{ours / floor:.2f}")
    described = "x".join(map(str, image.shape)), layout_name(image), str(image.dtype).removeprefix("torch.")
    return operator.name, *described, arguments, str(row.count), *times, row.handed_back or ""
