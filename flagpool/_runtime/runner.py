"""Runs an operator's calls. The first call of a kind makes a plan; later ones only allocate and launch."""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagpool import _internals, _schedule
from flagpool._lowering.lower import lowered
from flagpool._ops.contract import INVALID, Call, Declined, Layout, describe
from flagpool._ops.operators import Operator
from flagpool._problem.problem import VECTOR_BYTES
from flagpool._report import TALLIES
from flagpool._runtime import launch as _launch

MAX_PLANS = 2048  # for each operator

Options = tuple[Any, ...]
Results = Tensor | tuple[Tensor, ...]
Plan = Callable[[Tensor, Tensor | None, Sequence[Tensor]], Results]  # src, the indices to read, outs

_planning = threading.RLock()


@functools.cache
def _plans(operator: Operator, keep_layout: bool) -> dict[Any, list[tuple[Options, Plan]]]:
    """By the tensors' layouts. Options hold lists, which are far quicker to compare than to hash."""
    return {}


def runner(operator: Operator, keep_layout: bool, hand_back: Callable[..., Any]) -> Callable[..., Results]:
    """A kernel for the dispatcher. It takes the operator's arguments, and so does `hand_back`."""
    plans, tally = _plans(operator, keep_layout), TALLIES[operator.name]
    leading, has_indices = 1 + operator.backward, operator.backward and operator.is_max

    def run(*args: Any, **outs: Tensor) -> Results:
        tensors, options, indices = args[:leading], args[leading:], None
        if has_indices:
            tensors, options, indices = (*tensors, args[-1]), options[:-1], args[-1]
        written = (*outs.values(),)
        plan = _matching(plans.get(_key(*tensors, *written), ()), options)
        if plan is None:
            try:
                plan = _planned(operator, tensors, options, keep_layout, written)
            except Declined as reason:
                tally.handed_back[str(reason)] += 1
            if plan is None:  # outside the handler, so that PyTorch's error does not drag ours along
                return hand_back(*args, **outs)
            if sum(map(len, plans.copy().values())) >= MAX_PLANS:  # a copy, since other threads add to it
                plans.clear()
            plans.setdefault(_key(*tensors, *written), []).append((options, plan))  # the outs may have been resized
        results = plan(args[0], indices, written)
        tally.ran += 1
        return results

    def run_forward(image: Tensor, *options: Any, **outs: Tensor) -> Results:
        """`run`, written out for the commonest call, where each microsecond is a tenth of PyTorch's own cost."""
        key = image.shape, image.stride(), image.dtype, image.get_device(), image.data_ptr() % VECTOR_BYTES
        for known, plan in plans.get(key, ()):
            if known == options and not outs:
                results = plan(image, None, ())
                tally.ran += 1
                return results
        return run(image, *options, **outs)

    return run if operator.backward else run_forward


def _key(*tensors: Tensor) -> tuple[Any, ...]:
    """All that a plan assumes of its tensors."""
    key: tuple[Any, ...] = ()
    for tensor in tensors:
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % VECTOR_BYTES
    return key


def _matching(plans: Sequence[tuple[Options, Plan]], options: Options) -> Plan | None:
    for known, plan in plans:
        if known == options:
            return plan
    return None


def _planned(
    operator: Operator, tensors: Sequence[Tensor], options: Options, keep_layout: bool, outs: Sequence[Tensor]
) -> Plan:
    device = tensors[0].device
    call = describe(operator, tensors, options, keep_layout)
    if outs:
        _fit(outs, call.results, device)
        call = describe(operator, tensors, options, keep_layout, outs)
    with _planning, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel = _chained(call, device)
    empty, (shape, strides, dtype), makes_indices = _allocator(device), call.results[0], len(call.results) > 1
    index = device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None

    def plan(src: Tensor, indices: Tensor | None, outs: Sequence[Tensor]) -> Results:
        if index is not None and _internals.current_device() != index:  # a Python kernel gets no device guard
            with torch.cuda.device(index):
                return plan(src, indices, outs)
        dst = outs[0] if outs else empty(shape, strides, dtype)
        if not makes_indices:
            kernel(src, dst, indices)
            return dst
        indices = outs[1] if outs else empty(shape, strides, torch.int64)
        kernel(src, dst, indices)
        return dst, indices

    return plan


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    if device.type == "cuda":
        return _internals.empty_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _chained(call: Call, device: torch.device) -> _internals.Kernel:
    """One kernel, or one for each pass with a float32 (or float64) buffer between them."""
    if call.problem is None:
        return lambda src, dst, indices: None
    steps, dtype = _schedule.plan(call.problem), call.results[0].dtype
    between = torch.promote_types(dtype, torch.float32)
    dtypes = [dtype, *[between] * (len(steps) - 1), dtype]
    pointers = [
        tuple(zip((src, dst, torch.int64), (operand.aligned for operand in problem.operands), strict=False))
        for (problem, _), (src, dst) in zip(steps, itertools.pairwise(dtypes), strict=True)
    ]
    *earlier, last = _launch.kernels([lowered(*step) for step in steps], pointers, device)
    if not earlier:
        return last
    empty, sizes = _allocator(device), [problem.outputs for problem, _ in steps]

    def chain(src: Tensor, dst: Tensor, indices: Tensor | None) -> None:
        for kernel, size in zip(earlier, sizes, strict=False):
            buffer = empty((size,), (1,), between)
            kernel(src, buffer, None)
            src = buffer
        last(src, dst, None)

    return chain


def _fit(outs: Sequence[Tensor], layouts: Sequence[Layout], device: torch.device) -> None:
    """Resizes out tensors as ATen does."""
    pairs = list(zip(outs, layouts, strict=True))
    if any(out.dtype != layout.dtype or out.device != device for out, layout in pairs):
        raise Declined(INVALID)
    for out, (shape, strides, _) in pairs:
        if out.shape != shape:
            if out.numel():
                message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
                warnings.warn(f"{message}, which does not match the required output shape {list(shape)}.", stacklevel=1)
            out.resize_(shape).as_strided_(shape, strides)
        elif any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
            raise Declined("an out tensor that overlaps itself")
