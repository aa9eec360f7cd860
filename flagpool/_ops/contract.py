"""ATen's rules: iterations an operator's arguments into a problem and the results that stock PyTorch would return."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagpool._ops.operators import Operator
from flagpool._problem import windows as geometry
from flagpool._problem.problem import VECTOR_BYTES, Axis, Operand, Problem, Reduction, Strides, simplified
from flagpool._problem.windows import Windows

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INT32 = range(-(2**31), 2**31)
INVALID = "invalid arguments"


class Declined(Exception):
    """Its message is the reason shown in the report."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    problem: Problem | None  # None if the results are empty
    results: tuple[Layout, ...]


class _Pooling(NamedTuple):
    windows: list[Windows]
    counts: Sequence[Windows | None]
    divisor: int = 1


def describe(
    operator: Operator,
    tensors: Sequence[Tensor],
    options: Sequence[Any],
    keep_layout: bool = False,
    outs: Sequence[Tensor] = (),
) -> Call:
    """`tensors` are (input) or (grad_output, input[, indices]). `outs` already have the results' shapes."""
    source, image = tensors[0], tensors[operator.backward]
    _check_tensors(operator, tensors)
    leading, spatial = tuple(image.shape[: -operator.dims]), tuple(image.shape[-operator.dims :])
    if operator.adaptive:
        pooling = _adaptive(operator, spatial, source.shape[-operator.dims :] if operator.backward else options[0])
    else:
        pooling = (_fixed_max if operator.is_max else _fixed_average)(spatial, *options)
    pooled_shape = (*leading, *(windows.size for windows in pooling.windows))
    if operator.backward:
        for tensor in (source, *tensors[2:]):
            _check_gradient_shape(operator, tuple(tensor.shape), pooled_shape)

    shape = tuple(image.shape) if operator.backward else pooled_shape
    strides = geometry.dense_strides(shape, innermost_channels(operator, image, keep_layout))
    dtypes = (image.dtype, torch.int64) if operator.is_max and not operator.backward else (image.dtype,)
    results = tuple(Layout(shape, strides, dtype) for dtype in dtypes)
    if 0 in shape:
        return Call(None, results)

    operands = [
        _operand(source),
        *(map(_operand, outs) if outs else ((r.strides, r.dtype.itemsize, True) for r in results)),
    ]
    operands += map(_operand, tensors[2:])
    return Call(_problem(operator, leading, pooling, operands), results)


def _operand(tensor: Tensor) -> tuple[tuple[int, ...], int, bool]:
    return tensor.stride(), tensor.element_size(), tensor.data_ptr() % VECTOR_BYTES == 0


def _problem(
    operator: Operator, leading: Sequence[int], pooling: _Pooling, operands: list[tuple[tuple[int, ...], int, bool]]
) -> Problem:
    windows = [*map(geometry.untouched, leading), *pooling.windows]
    counts = [*[None] * len(leading), *pooling.counts]
    index_strides = [0] * len(windows)
    if operator.is_max:
        index_strides[len(leading) :] = geometry.dense_strides([w.source for w in pooling.windows])
    strides = [*(strides for strides, _, _ in operands), index_strides][:3]
    axes = [
        Axis(w.transposed() if operator.backward else w, Strides(src, dst, indices, place), count)
        for w, count, src, dst, indices, place in zip(windows, counts, *strides, index_strides, strict=True)
    ]
    channels = len(leading) - 1
    if axes[channels].strides.dst == 1 and any(axis.windows.size > 1 for axis in axes[channels + 1 :]):
        axes.append(axes.pop(channels))
    reductions: tuple[Reduction, Reduction] = ("max", "max_grad") if operator.is_max else ("mean", "weighted_sum")
    problem = Problem(
        reductions[operator.backward],
        tuple(axes),
        tuple(Operand(itemsize, aligned) for _, itemsize, aligned in operands),
        pooling.divisor,
        irregular=operator.adaptive and not _divides_by_design(pooling.windows),
    )
    return simplified(problem)


def _divides_by_design(windows: Sequence[Windows]) -> bool:
    """Whether adaptive windows divide their axes, and not by the chance of one input's size."""
    are_round = all(w.size == 1 or w.step <= 4 or w.step.bit_count() == 1 for w in windows)
    return all(w.scale == 1 for w in windows) and (are_round or windows[-1].source % 8 == 0)


def _check_tensors(operator: Operator, tensors: Sequence[Tensor]) -> None:
    image = tensors[operator.backward]
    if image.dtype not in FLOATS:
        raise Declined(f"dtype {image.dtype}")
    dtypes = (image.dtype, image.dtype, torch.int64)
    _require(all(t.dtype == dtype and t.device == image.device for t, dtype in zip(tensors, dtypes, strict=False)))
    _require(image.dim() - operator.dims in (1, 2))
    if 0 in image.shape[-operator.dims - 1 :]:
        raise Declined("a dimension other than the batch is empty")


def _check_gradient_shape(operator: Operator, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape == expected:
        return
    checked = slice(-operator.dims - 1, None)
    _require(operator.adaptive or (len(shape) == len(expected) and shape[checked] == expected[checked]))
    # The stock kernel would not notice this one, and would read out of bounds.
    raise RuntimeError(f"{operator.name}: expected grad_output and indices of shape {expected}, but got {shape}")


def _adaptive(operator: Operator, spatial: Sequence[int], output_size: Sequence[int]) -> _Pooling:
    _require(len(output_size) == len(spatial) and min(output_size) >= 0)
    if 0 in output_size:
        raise Declined("an output size of 0")
    windows = list(map(geometry.adaptive, spatial, output_size))
    return _Pooling(windows, [None] * len(windows) if operator.is_max else windows)


def _fixed_max(
    spatial: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> _Pooling:
    lists = (kernel, stride or kernel, padding, dilation)
    _require(all(len(values) in (1, len(spatial)) and all(v in _INT32 for v in values) for values in lists))
    windows = []
    for size, k, s, p, d in zip(spatial, *(list(values) * len(spatial) for values in lists), strict=False):
        _require(min(k, s, d) > 0 and 0 <= p <= k // 2)
        windows.append(geometry.fixed(size, k, s, p, d, ceil_mode))
        _require(windows[-1].size > 0)
    return _Pooling(windows, [None] * len(windows))


def _fixed_average(
    spatial: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> _Pooling:
    pooling = _fixed_max(spatial, kernel, stride, padding, (1,), ceil_mode)
    # Only in 3D does ATen refuse a kernel that fits thanks to the padding.
    _require(len(spatial) < 3 or all(w.last - w.first <= w.source for w in pooling.windows))
    if divisor_override is None:
        counts = [geometry.with_padding(w) if count_include_pad else w for w in pooling.windows]
        return pooling._replace(counts=counts)
    _require(divisor_override != 0)
    if divisor_override not in _INT32:
        raise Declined("a divisor beyond 32 bits")
    return pooling._replace(divisor=divisor_override)


def innermost_channels(operator: Operator, image: Tensor, keep_layout: bool) -> int | None:
    """The dimension of the channels, if the results are channels-last."""
    keeps = keep_layout or operator.dims == 2 or (operator.is_max and not operator.adaptive)
    if not keeps:
        return None
    if operator.name == "_adaptive_avg_pool2d_backward" and image.is_cuda and image.is_contiguous():
        return None  # where both formats fit, this one CUDA kernel gives sizes of 1 their contiguous strides
    if image.dim() == operator.dims + 2:
        return 1 if geometry.suggests_channels_last(image.shape, image.stride()) else None
    # Of the unbatched calls only max_pool3d keeps its channels innermost, and only for a dense input.
    if operator.family != "max_pool3d" or image.dim() != 4 or image.is_contiguous():
        return None
    dense = geometry.dense_strides(image.shape, 0)
    return (
        0 if all(size == 1 or a == b for size, a, b in zip(image.shape, image.stride(), dense, strict=True)) else None
    )


def _require(valid: bool) -> None:
    if not valid:
        raise Declined(INVALID)
