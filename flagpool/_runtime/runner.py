"""Finds the plan for a call. The first call of a kind makes it; later ones only allocate and launch."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flagpool._ops import stock
from flagpool._ops.calls import INVALID, Call, Declined
from flagpool._ops.contract import backward_of, describe
from flagpool._ops.layouts import Layout
from flagpool._ops.operators import Form, Operator, Options
from flagpool._problem.operands import BIAS, SRC, SRC_WINNERS, VECTOR_BYTES, WEIGHTS
from flagpool._runtime.binaries import Delayed
from flagpool._runtime.executable import Executable, Results, address
from flagpool._runtime.hardware import hardware
from flagpool._runtime.ledger import UNLISTED, Entry, Ledger
from flagpool._runtime.native import replay
from flagpool._runtime.native.layout import SHARED
from flagpool._schedule.plan import Plan, plan

AS_FAST = "PyTorch's kernel is about as fast"
NO_STORAGE = "a tensor whose storage was freed"

_log = logging.getLogger("flagpool")


@dataclass
class Runtime:
    ledger: Ledger = field(default_factory=Ledger)
    waits: bool = True  # for a kernel to compile, rather than hand its calls back meanwhile
    refusal: str | None = None  # why every call is to be handed back
    observer: Callable[[Call, str | None], None] | None = None  # is told of each call, and of why it was handed back
    trained_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of weights that only look like filters

    def leave_to_stock(self, weight_shape: tuple[int, ...]) -> None:
        if weight_shape not in self.trained_shapes:
            self.trained_shapes.add(weight_shape)
            self.ledger.clear(lambda call: call.weight is not None and call.weight.shape == weight_shape)

    def observe(self, observer: Callable[[Call, str | None], None] | None) -> None:
        self.observer, SHARED.is_watched = observer, observer is not None


RUNTIME = Runtime()


def layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address(tensor) % VECTOR_BYTES == 0)


def call_of(operator: Operator, arguments: dict[str, Any], keep_layout: bool, takes_masks: bool = False) -> Call:
    """From ATen's arguments, by name. The input of a backward may be just its layout."""
    tensors: dict[str, Any] = {
        name: layout(it) if isinstance(it, Tensor) else it for name, it in arguments.items() if name in _TENSORS
    }
    return Call(operator, Options.among(arguments), **tensors, keep_layout=keep_layout, takes_masks=takes_masks)


_TENSORS = frozenset(("input", "grad_output", "winners", "weight", "bias"))
_READ = {SRC_WINNERS: "winners", WEIGHTS: "weight", BIAS: "bias"}  # beside the source


def run(call: Call, arguments: dict[str, Any], outs: Sequence[Tensor] = (), name: str = "") -> Results | None:
    """None means that the caller must hand the call back. `name` is that of the operator in the dispatcher."""
    names = {SRC: "grad_output" if call.grad_output else "input"}
    names |= {role: each for role, each in _READ.items() if getattr(call, each)}
    inputs, entry = {role: arguments[each] for role, each in names.items()}, None
    try:
        if RUNTIME.refusal:
            raise Declined(RUNTIME.refusal)
        if outs:
            call = call._replace(outs=_fitted(call, outs))
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in (*inputs.values(), *outs)):
            raise Declined(NO_STORAGE)
        entry = _entry(call)
        entry.runs += 1
        executable = _ready(entry, trains=inputs[SRC].requires_grad and torch.is_grad_enabled())
        results = executable(inputs, outs)
    except Declined as reason:
        _count(call, str(reason))
        if (
            entry
            and entry.reason is not None
            and _awaits(name, entry)
            and name.startswith("aten::")
            and stock.needs_no_help(call)
        ):
            replay.remember_stock(entry.slot)
        return None
    _count(call, None)
    if _awaits(name, entry):
        passed = [each for each, value in arguments.items() if isinstance(value, Tensor)]
        replay.remember(entry.slot, executable, {role: passed.index(each) for role, each in names.items()})
    return results


def _awaits(name: str, entry: Entry) -> bool:
    """Whether a front waits to be told what to do with this call the next time."""
    return replay.missed(name) is not None and RUNTIME.ledger.holds(entry)


def _count(call: Call, handed_back: str | None) -> None:
    if handed_back == UNLISTED:
        return
    if handed_back:
        _log.debug("handed back %s: %s", call, handed_back)
    RUNTIME.ledger.count(call, handed_back)
    if RUNTIME.observer:
        RUNTIME.observer(call, handed_back)


def _ready(entry: Entry, trains: bool) -> Executable:
    call, executable = entry.call, entry.executable
    if executable is None:
        raise Declined(entry.reason)
    if executable.launchers is None:
        executable.request()
        if trains and not call.operator.backward and call.operator.form in (Form.ATEN, Form.OFFSETS) and not call.outs:
            backward = _entry(backward_of(call, executable.results)).executable
            if backward:
                backward.request()  # compiles while the forward pass runs
        try:
            executable.load(RUNTIME.waits or torch.are_deterministic_algorithms_enabled() or _is_capturing(call))
        except Declined as reason:
            if not isinstance(reason, Delayed):
                entry.executable, entry.reason = None, str(reason)
            raise
        if executable.device.type == "cuda":
            replay.start_building()
    return executable


def _is_capturing(call: Call) -> bool:
    return call.input.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _entry(call: Call) -> Entry:
    """Threads that meet the same new call each plan it, since Ctrl-C or a fork could strand a lock."""
    if found := RUNTIME.ledger.entries.get(call):
        return found
    if call.weight and call.weight.shape in RUNTIME.trained_shapes:
        return RUNTIME.ledger.add(Entry(call, None, UNLISTED))
    try:
        problem, results = describe(call)
    except Declined as reason:
        return RUNTIME.ledger.add(Entry(call, None, str(reason)))
    device = hardware(call.input.device).device
    made = plan(problem, device) if problem else Plan()
    if call.weight and call.input.device.type == "cuda" and not stock.is_clearly_slower(call, made.seconds, device):
        return RUNTIME.ledger.add(Entry(call, None, AS_FAST))
    _log.debug("planned %s: %s", call, made)
    return RUNTIME.ledger.add(Entry(call, Executable(made, results), None))


def _fitted(call: Call, outs: Sequence[Tensor]) -> tuple[Layout, ...]:
    """Resizes out tensors as ATen does."""
    pairs = list(zip(outs, describe(call)[1], strict=True))
    if any(out.dtype != wanted.dtype or out.device != wanted.device for out, wanted in pairs):
        raise Declined(INVALID)
    for out, (shape, strides, *_) in pairs:
        if out.shape != shape:
            if out.numel() and call.operator.family.warns_on_resize:
                message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
                warnings.warn(f"{message}, which does not match the required output shape {list(shape)}.", stacklevel=1)
            out.resize_(shape).as_strided_(shape, strides)
        elif any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
            raise Declined("an out tensor that overlaps itself")
    return tuple(map(layout, outs))
