"""Runs one pooling call forward and backward under `enable()`, and holds it to float64 ATen."""

import contextlib
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flagpool
from benchmark.sweep import memory_order
from flagpool import _environment
from flagpool._lowering import lower
from flagpool._ops.operators import OPERATORS
from flagpool._runtime import executable, plan_cache, rule
from flagpool._runtime.build import Target
from flagpool._runtime.hardware import Hardware
from flagpool._runtime.runner import RUNTIME
from flagpool._schedule import choose
from flagpool._schedule.device import H100
from tests import choosers

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
REFERENCE = "cpu"  # set by --ref
DTYPES = ("float16", "bfloat16", "float32", "float64")
ROOT = Path(__file__).parent.parent
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=0"
HAS_JIT_TRACE = hasattr(torch.jit, "trace")  # torch 2.16 has none

_GUARD = 64  # poisoned elements on each side of a result
_POISON = 0x77  # as every byte of a number, it is far from any result


@dataclass(frozen=True)
class Case:
    """Its repr reproduces it: `python -c "from tests.cases import *; check(Case(...))"`."""

    op: str
    shape: tuple
    kwargs: dict
    layout: str | dict = "contiguous"  # or channels_last, sliced, sliced_channels_last, {"permute": p}
    dtype: str = "float32"
    data: str | list = "randn"  # or ties, special, arange, a constant, the values
    offset: int = 0  # into the storage, of the input and of the gradient
    gradient: str = "like_output"  # or a layout, or expanded
    wants: tuple | str | None = None  # strategies and features to prefer; "any" draws a schedule; None forces nothing
    forms: tuple = ("indices", "offsets", "values")  # of a max pool with fixed windows
    int64_index: bool = False  # use 64-bit offsets whatever its size
    seed: int = 0

    @property
    def is_max(self):
        return "max" in self.op

    def pool(self, x, indices=True):
        indices = indices and self.is_max
        if self.op == "max_pool1d" and x.is_cpu and not indices and not x.requires_grad:
            return self._as_on_a_gpu(x), None
        results = getattr(F, self.op)(x, **{**self.kwargs, **({"return_indices": indices} if self.is_max else {})})
        return results if indices else (results, None)

    def _as_on_a_gpu(self, x):
        """Run a 1D pool as CUDA does. The CPU has a kernel of its own, and never comes to the operator that we take."""
        units = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
        planar = {
            name: (units[name], *torch.tensor(value).view(-1).tolist())
            for name, value in self.kwargs.items()
            if name in units
        }
        return F.max_pool2d(x.unsqueeze(-2), **{**self.kwargs, **planar, "return_indices": False}).squeeze(-2)

    @property
    def operators(self):
        """Return the operators that flagpool runs, forward and backward. A global average's backward is PyTorch's."""
        sizes = self.kwargs.get("output_size") if "avg" in self.op else None
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
        sizes = [
            whole if size is None and len(sizes) > 1 else size
            for size, whole in zip(sizes[::-1], self.shape[::-1], strict=False)
        ]
        return operators_of(self.op)[: 1 if set(sizes) == {1} else 2]

    @property
    def each_form(self):
        return self.forms if self.op.startswith("max") else ("indices",)

    @property
    def chooser(self):
        return choosers.wanting(self.wants, self.seed)

    def values(self):
        generator, count = torch.Generator().manual_seed(self.seed), math.prod(self.shape)
        if isinstance(self.data, list):
            values = torch.tensor([float(value) for value in self.data])
        elif self.data == "arange":
            values = torch.arange(1.0, count + 1)
        elif self.data in ("randn", "ties", "special"):
            values = torch.randn(count, generator=generator, dtype=torch.float64)
            if self.data != "randn":
                values = values.round()  # which also makes zeros of both signs
            if self.data == "special":
                draw = torch.rand(count, generator=generator)
                for below, value in ((0.5 if self.is_max else 0.015, -math.inf), (0.01, math.inf), (0.005, math.nan)):
                    values[draw < below] = value
        else:
            values = torch.full((count,), float(self.data))
        return values.view(self.shape).to(getattr(torch, self.dtype))


def placed(values, layout, offset=0, device=None):
    """Return a copy with the given layout. Whatever surrounds it in its storage is NaN, so a stray read shows."""
    if layout == "expanded":
        return values.flatten()[:1].to(device or DEVICE).expand(values.shape)
    is_sliced = isinstance(layout, str) and layout.startswith("sliced")
    if is_sliced:
        layout = layout.removeprefix("sliced").removeprefix("_") or "contiguous"
    outer = [size + 2 if is_sliced else size for size in values.shape]
    strides = torch.empty_permuted(outer, memory_order(layout, values.dim()), device="meta").stride()
    poison = math.nan if values.is_floating_point() else -7
    storage = torch.full((2 * _GUARD + offset + math.prod(outer),), poison, dtype=values.dtype, device=device or DEVICE)
    start = _GUARD + offset + (sum(strides) if is_sliced else 0)
    return storage.as_strided(values.shape, strides, start).copy_(values)


def large_from(work):
    """Return a block in which calls count as large from so much work on."""
    return mock.patch.object(rule, "LARGE", work)


@contextlib.contextmanager
def every_call_specialised():
    """Return a block in which every valid call gets a plan of its own, as a test of the kernels needs."""
    with (
        large_from(0),
        mock.patch.object(rule, "_is_a_matrix_product", return_value=False),
        mock.patch.object(rule, "WINDOWS", math.inf),
        mock.patch.object(plan_cache, "SPECIALISED_SHAPES", math.inf),
    ):
        yield


@contextlib.contextmanager
def instrumented(chooser=None, int64_index=False, guarded=True, by_the_rule=False):
    """Plan afresh, poison all that flagpool allocates, check the guard bands, and yield the plans that are launched."""
    plans, storages, load = [], [], executable.Executable.load

    def poisoned(device):
        def empty(shape, strides, dtype):
            size = (math.prod(shape) + 2 * _GUARD) * dtype.itemsize
            storages.append(torch.full((size,), _POISON, dtype=torch.uint8, device=device))
            guarded = torch.empty(0, dtype=dtype, device=device)
            return guarded.set_(storages[-1].untyped_storage(), _GUARD, shape, strides)

        return empty

    def recorded(self, waits):
        plans.extend(self.plans)
        load(self, waits)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(executable.Executable, "load", recorded))
        if guarded:
            stack.enter_context(mock.patch.object(executable, "allocator", poisoned))
        if chooser:
            stack.enter_context(choose.overridden(chooser))
        if int64_index:
            stack.enter_context(mock.patch.object(lower, "needs_64_bits", return_value=True))
        if not by_the_rule:
            stack.enter_context(every_call_specialised())
        RUNTIME.forget_plans()
        stack.callback(RUNTIME.forget_plans)
        yield plans
    for storage in storages:
        assert (torch.cat([storage[:_GUARD], storage[-_GUARD:]]) == _POISON).all(), "wrote outside a result"


@contextlib.contextmanager
def planning_only(chooser=None, int64_index=False, by_the_rule=False):
    """Take CPU tensors and launch nothing. Yield the plans."""
    with (
        instrumented(chooser, int64_index, guarded=False, by_the_rule=by_the_rule) as plans,
        mock.patch.object(executable, "interpret", lambda *_: None),  # noqa: PT008 (a mock would keep every call)
        mock.patch.object(_environment, "device_type", return_value="cpu"),
    ):
        yield plans


@contextlib.contextmanager
def as_on_an_h100():
    """Yield the plans that the shipped rule makes for an H100. Nothing is launched, so tensors can be large."""
    h100 = Hardware(H100, Target("cuda", 90, 32))
    with planning_only(by_the_rule=True) as plans, mock.patch.object(plan_cache, "hardware", lambda device: h100):  # noqa: PT008
        yield plans


def specs(plans):
    return [step.launch.kernel.spec for plan in plans for step in plan.steps]


def assert_ran(*operators):
    """Assert that just these operators were called since the last reset, and that none was left to PyTorch.

    Small convolutions may fall back unless they are named: the first layer of a network can have one channel.
    """
    calls = {
        name: entry
        for name, entry in flagpool.report(reset=True).items()
        if name in operators or entry.ran or set(entry.handed_back) != {rule.SMALL_CONVOLUTION}
    }
    assert set(calls) == set(operators), calls
    assert all(entry.ran and not entry.handed_back for entry in calls.values()), calls


def operators_of(op):
    """Return the ATen operators behind a function of `torch.nn.functional`: forward, then backward."""
    return [operator.name for operator in OPERATORS if operator.family.name == op.replace("1d", "2d")]


def both_ways(case, x, gradient=None, form="indices"):
    x = x.detach().requires_grad_(form != "values")
    y, indices = case.pool(x, form == "indices")
    if form == "values":
        return y, None, None, None
    if gradient is None:
        gradient = _gradient(case, y)
    return y.detach(), indices, torch.autograd.grad(y, x, gradient)[0], gradient


def _gradient(case, y):
    values = torch.randn(y.shape, generator=torch.Generator().manual_seed(case.seed + 1), dtype=torch.float64)
    if case.gradient == "like_output":
        return torch.empty_like(y).copy_(values)
    return placed(values.to(y.dtype), case.gradient, case.offset, y.device)


def check(case, aten_device=DEVICE):
    """Check a case against float64, and its strides against ATen's on `aten_device`. Return the plans that ran."""
    try:
        return [plan for form in case.each_form for plan in _check(case, form, aten_device)]
    except Exception as error:
        raise AssertionError(f"check({case!r})") from error


def _check(case, form, aten_device):
    values = case.values()
    x = placed(values, case.layout, case.offset)
    flagpool.report(reset=True)
    with instrumented(case.chooser, case.int64_index) as plans, flagpool.enable():
        y, indices, dx, gradient = both_ways(case, x, form=form)
    assert_ran(*case.operators[: 1 if dx is None else 2])
    gradient = torch.zeros_like(y) if dx is None else gradient

    exact = [tensor.to(REFERENCE, torch.float64).contiguous() for tensor in (values, gradient)]
    exact_y, exact_indices, exact_dx, _ = both_ways(case, *exact)
    if case.is_max:
        assert indices is None or torch.equal(indices.cpu(), exact_indices.cpu())
        torch.testing.assert_close(y.double().cpu(), exact_y.cpu(), rtol=0, atol=0, equal_nan=True)
        assert torch.equal(y.signbit().cpu() & (y == 0).cpu(), exact_y.signbit().cpu() & (exact_y == 0).cpu())
        size_dx = both_ways(case, exact[0], exact[1].abs())[2]
    else:
        size_y, _, size_dx, _ = both_ways(case, exact[0].nan_to_num(0, 0, 0).abs(), exact[1].abs())
        assert_rounded_once(y, exact_y, size_y)
    if dx is not None:
        assert_rounded_once(dx, exact_dx, size_dx)

    # The CPU lacks some half-precision pools, and strides do not depend on the type.
    stand_in = x if aten_device == "cuda" else placed(values.float(), case.layout, device="cpu")
    aten = both_ways(case, stand_in, gradient.to(stand_in), form)
    for ours, theirs in zip((y, indices, dx), aten, strict=False):
        if ours is not None:
            assert ours.shape == theirs.shape
            assert ours.stride() == theirs.stride() or not ours.numel()
            assert ours is indices or ours.dtype == x.dtype
    return plans


def assert_rounded_once(result, exact, size):
    """Assert an error within half an ulp, plus that of summing terms whose magnitudes add up to `size`."""
    kind = torch.finfo(result.dtype)
    summing = torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
    ulps = 1 if DEVICE == "cpu" and result.dtype == torch.bfloat16 else 0.5  # the interpreter truncates to bfloat16
    result, exact, size = result.double().cpu(), exact.cpu(), size.cpu().abs()
    finite = exact.isfinite()
    torch.testing.assert_close(result[~finite], exact[~finite], equal_nan=True)
    ulp = kind.eps * exact.abs().clamp(min=kind.tiny).log2().floor().exp2()
    excess = ((result - exact).abs() - ulps * ulp - 16 * summing * size)[finite]
    assert (excess <= 0).all(), f"{int((~(excess <= 0)).sum())} of {excess.numel()} are off, by up to {excess.max()}"


def library(name):
    """Import a library, or skip the test without it. MONAI needs parts of torch.jit that torch 2.16 lacks."""
    try:
        return pytest.importorskip(name)
    except AttributeError as error:
        pytest.skip(f"{name} does not import on this torch: {error}", allow_module_level=True)


def python(*arguments, cwd=ROOT, timeout=600, **environment):
    """Run Python in a new process that can import this checkout. None unsets a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: value for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def succeeds(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
