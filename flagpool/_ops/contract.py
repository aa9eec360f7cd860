"""Turns an operator's arguments into a problem, and into the results that stock PyTorch would return."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flagpool._ops.layouts import FLOATS, MASKS, TYPES, Layout, innermost_channels
from flagpool._ops.operators import Operator
from flagpool._problem import reductions
from flagpool._problem import windows as geometry
from flagpool._problem.operands import DST, I32, Operand, narrowest
from flagpool._problem.problem import Axis, Problem, Strides, simplified
from flagpool._problem.strides import dense_strides
from flagpool._problem.windows import Windows

INVALID = "invalid arguments"
_INT32 = range(-(2**31), 2**31)
_ADDRESSABLE = 2**48  # elements


class Declined(Exception):
    """Its message is the reason shown in the report."""


class Call(NamedTuple):
    """All that a plan depends on."""

    operator: Operator
    tensors: tuple[Layout, ...]  # (input) or (grad_output, input[, winners])
    options: tuple[Any, ...]
    keep_layout: bool = False
    takes_masks: bool = False  # bool and integer tensors, which stock CUDA refuses
    outs: tuple[Layout, ...] = ()  # already in the results' shapes


class Pooling(NamedTuple):
    windows: list[Windows]
    counts: Sequence[Windows | None]
    divisor: int = 1


def describe(call: Call) -> tuple[Problem | None, tuple[Layout, ...]]:
    """The problem, or None if the results are empty, and their layouts."""
    operator, tensors, options = call[:3]
    source, image = tensors[0], tensors[operator.backward]
    _check_tensors(call)
    leading, spatial = tuple(image.shape[: -operator.dims]), tuple(image.shape[-operator.dims :])
    if operator.adaptive:
        pooling = _adaptive(operator, spatial, source.shape[-operator.dims :] if operator.backward else options[0])
    else:
        pooling = (fixed_max if operator.is_max else _fixed_average)(spatial, *options)
    pooled_shape = (*leading, *(windows.size for windows in pooling.windows))
    if math.prod(filter(None, pooled_shape)) >= _ADDRESSABLE:
        raise Declined("a result too large for any memory")
    if operator.backward:
        for tensor in (source, *tensors[2:]):
            _check_gradient_shape(operator, tuple(tensor.shape), pooled_shape)

    shape = tuple(image.shape) if operator.backward else pooled_shape
    strides = dense_strides(shape, innermost_channels(operator, image, call.keep_layout))
    dtypes = [image.dtype]
    if operator.is_max and not operator.backward and operator.form != "values":
        dtypes.append(offsets_dtype(operator.dims, *options) if operator.form == "offsets" else torch.int64)
    results = tuple(Layout(shape, strides, dtype, image.device) for dtype in dtypes)
    return None if 0 in shape else _problem(call, leading, pooling, call.outs or results), results


def backward_of(call: Call, results: Sequence[Layout]) -> Call:
    """The call that autograd makes if the gradient is laid out like the result."""
    operator = call.operator._replace(backward=True)
    tensors = (results[0], call.tensors[0]._replace(aligned=True), *results[1:])
    return Call(operator, tensors, () if operator.adaptive else call.options, call.keep_layout)


def offsets_dtype(dims: int, *options: Any) -> torch.dtype:
    """It follows from the window alone, whatever the input's size."""
    kernel, stride, _, dilation = _window(dims, *options[:4])
    count = math.prod(k if s == 1 else d * (k - 1) + 1 for k, s, d in zip(kernel, stride, dilation, strict=True))
    return {kind: dtype for dtype, kind in TYPES.items()}[narrowest(count - 1)]


def _problem(call: Call, leading: Sequence[int], pooling: Pooling, written: Sequence[Layout]) -> Problem:
    operator = call.operator
    src, src_winners, dst, dst_winners = call.tensors[0], *(*call.tensors[2:], None)[:1], *(*written, None)[:2]
    layouts = (src, dst, src_winners, dst_winners)
    windows = [*map(geometry.untouched, leading), *pooling.windows]
    windows = [w.transposed() for w in windows] if operator.backward else windows
    counts = [*[None] * len(leading), *pooling.counts]
    winners = [(0, False)] * len(leading) + _winners(operator, pooling.windows)
    axes = [
        Axis(w, Strides(*(t.strides[a] if t else 0 for t in layouts)), count, *winner)
        for a, (w, count, winner) in enumerate(zip(windows, counts, winners, strict=True))
    ]
    channels = len(leading) - 1
    if axes[channels].strides[DST] == 1 and any(axis.windows.size > 1 for axis in axes[channels + 1 :]):
        axes.append(axes.pop(channels))
    pair = (reductions.MAX, reductions.MAX_GRAD) if operator.is_max else (reductions.MEAN, reductions.WEIGHTED_SUM)
    flag = Operand(I32, scratch=True) if src_winners and operator.form == "aten" else None  # indices can be hand-made
    operands = (*(layout and Operand(TYPES[layout.dtype], layout.aligned) for layout in layouts), flag)
    irregular = operator.adaptive and not _divides_by_design(pooling.windows)
    return simplified(Problem(pair[operator.backward], tuple(axes), operands, pooling.divisor, irregular))


def _winners(operator: Operator, windows: Sequence[Windows]) -> list[tuple[int, bool]]:
    """For each pooled axis, its index stride, and whether it counts from the window's start."""
    if not operator.is_max:
        return [(0, False)] * len(windows)
    if operator.form == "offsets":
        strides = dense_strides([w.offsets for w in windows])
        return [
            (0, False) if w.is_untouched or w.scale > 1 else (stride, w.size > 1 or w.first < 0 or w.offset_unit > 1)
            for w, stride in zip(windows, strides, strict=True)
        ]
    strides = dense_strides([w.source for w in windows])
    is_needed = [operator.form == "aten" or not w.is_untouched for w in windows]  # without winners, only to order cells
    return [(stride * needed, False) for stride, needed in zip(strides, is_needed, strict=True)]


def _divides_by_design(windows: Sequence[Windows]) -> bool:
    """Whether adaptive windows divide their axes, and not by the chance of one input's size."""
    are_round = all(w.size == 1 or w.step <= 4 or w.step.bit_count() == 1 for w in windows)
    return all(w.scale == 1 for w in windows) and (are_round or windows[-1].source % 8 == 0)


def _check_tensors(call: Call) -> None:
    operator, tensors = call[:2]
    image = tensors[operator.backward]
    if image.dtype not in FLOATS and not (call.takes_masks and image.dtype in MASKS):
        raise Declined(f"dtype {image.dtype}")
    dtypes = (image.dtype, image.dtype, torch.int64 if operator.form == "aten" else tensors[-1].dtype)
    _require(all(t.dtype == dtype and t.device == image.device for t, dtype in zip(tensors, dtypes, strict=False)))
    _require(len(image.shape) - operator.dims in (1, 2))
    if 0 in image.shape[-operator.dims - 1 :]:
        raise Declined("a dimension other than the batch is empty")


def _check_gradient_shape(operator: Operator, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape == expected:
        return
    checked = slice(-operator.dims - 1, None)
    _require(operator.adaptive or (len(shape) == len(expected) and shape[checked] == expected[checked]))
    # The stock kernel would not notice this one, and would read out of bounds.
    raise RuntimeError(f"{operator.name}: expected grad_output and indices of shape {expected}, but got {shape}")


def _adaptive(operator: Operator, spatial: Sequence[int], output_size: Sequence[int]) -> Pooling:
    _require(len(output_size) == len(spatial) and min(output_size) >= 0)
    if 0 in output_size:
        raise Declined("an output size of 0")
    windows = list(map(geometry.adaptive, spatial, output_size))
    return Pooling(windows, [None] * len(windows) if operator.is_max else windows)


def _window(
    dims: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> list[list[int]]:
    """ATen's lists, each with a value for every axis."""
    lists = (kernel, stride or kernel, padding, dilation)
    _require(all(len(values) in (1, dims) for values in lists))
    return [(list(values) * dims)[:dims] for values in lists]


def _fixed(spatial: Sequence[int], window: Sequence[Sequence[int]], ceil_mode: bool) -> list[Windows]:
    windows = []
    for size, k, s, p, d in zip(spatial, *_window(len(spatial), *window), strict=True):
        _require(all(value in _INT32 for value in (k, s, p, d)) and min(k, s, d) > 0 and 0 <= p <= k // 2)
        windows.append(geometry.fixed(size, k, s, p, d, ceil_mode))
        _require(windows[-1].size > 0)
    return windows


def fixed_max(spatial: Sequence[int], *options: Any) -> Pooling:
    """`options` are ATen's, from the kernel's size on. Those that are left out have their defaults."""
    windows = _fixed(spatial, options[:4], ceil_mode=any(options[4:]))
    return Pooling(list(map(geometry.clipped, windows)), [None] * len(windows))


def _fixed_average(
    spatial: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Pooling:
    windows = _fixed(spatial, (kernel, stride, padding), ceil_mode)
    # Only in 3D does ATen refuse a kernel that fits thanks to the padding.
    _require(len(spatial) < 3 or all(w.length <= w.source for w in windows))
    clipped = list(map(geometry.clipped, windows))
    if divisor_override is None:
        return Pooling(clipped, [geometry.with_padding(w) if count_include_pad else w for w in windows])
    _require(divisor_override != 0)
    if divisor_override not in _INT32:
        raise Declined("a divisor beyond 32 bits")
    return Pooling(clipped, [None] * len(windows), divisor_override)


def _require(valid: bool) -> None:
    if not valid:
        raise Declined(INVALID)
