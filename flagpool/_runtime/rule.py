"""States the rule for who runs a call, flagpool or ATen. It reads nothing but the call, so its answer never changes."""

import math
from collections.abc import Sequence

import torch

from flagpool._ops.calls import Call, Fallback
from flagpool._ops.contract import checked_windows
from flagpool._ops.filters import multiplier
from flagpool._ops.layouts import innermost_channels
from flagpool._ops.operators import Form
from flagpool._problem.shape_trace import sym_max
from flagpool._problem.windows import Windows

LARGE = 2**20  # the work from which a call is large; see `_work`
SMALL_POOLS = 32  # distinct small calls of each pooling operator that flagpool runs. Planning one takes about 2 ms
# The distinct windows that flagpool runs for an operator, dtype and channel count. Most need kernels of their own.
WINDOWS = 32

SMALL_POOL = f"a small pool, after the first {SMALL_POOLS} distinct ones"
NEW_WINDOW = f"a new window, after {WINDOWS} others with this dtype and these channels"
SMALL_CONVOLUTION = "a small convolution"
MATRIX_PRODUCT = "so many filters of each channel that it is a matrix product"
CONVOLUTION_REASONS = SMALL_CONVOLUTION, MATRIX_PRODUCT

_TERMS_PER_ELEMENT = 8  # additions or multiply-adds that take about as long as moving one element
_SLOWER_BACKWARD = 4  # ATen sums a weight's gradient in a few blocks, so a convolution's backward is large sooner
_SOME_FILTERS, _MANY_FILTERS = 16, 32  # of a single channel, beyond which tensor cores win some calls, and many
_SMALL_WINDOW = 16  # elements, up to which they need the larger of those numbers
_MOST_FILTERS = 128  # of each of several channels, at which they have nearly caught up
_LONG_AXIS = 4096  # elements, from which ATen's adaptive and 3D pools can run out of shared memory or of grid


def fallback_reason(call: Call) -> str | None:
    """Return why ATen runs a call, or None if flagpool does.

    The plan cache runs the first few calls of an operator whose reason is SMALL_POOL. Unless a call needs flagpool, the
    cache leaves it to ATen if it has a NEW_WINDOW, or if the cache is full.
    """
    try:
        windows = checked_windows(call)
    except Fallback as reason:
        return str(reason)
    work = _work(call, windows)
    if call.weight:
        if work < (LARGE // _SLOWER_BACKWARD if call.operator.backward else LARGE):
            return SMALL_CONVOLUTION
        return MATRIX_PRODUCT if _is_a_matrix_product(call) else None
    return None if work >= LARGE or needs_flagpool(call) else SMALL_POOL


def needs_flagpool(call: Call) -> bool:
    """Return whether a valid call is a pool that must not be left to ATen, however small it is."""
    if call.weight:
        return False
    return call.is_deterministic or _aten_cannot_stand_in(call) or _aten_is_wrong(call, checked_windows(call))


def aten_can_run_directly(call: Call) -> bool:
    """Return whether a fallback can pass its arguments to ATen unchanged, so that it does not need Python."""
    return not _aten_cannot_stand_in(call) and not _is_padded_channels_last_backward(call)


def _work(call: Call, windows: Sequence[Windows]) -> int:
    """Return the elements of input and output, plus an eighth of the terms in all the windows."""
    planes = math.prod(call.input.shape[: -len(windows)])
    output_planes = planes * multiplier(call) if call.weight else planes
    sources, sizes = math.prod(w.source for w in windows), math.prod(w.size for w in windows)
    inputs, outputs = (sizes, sources) if call.options.transposed else (sources, sizes)
    terms = output_planes * sizes * math.prod(w.taps for w in windows)
    return planes * inputs + output_planes * outputs + terms // _TERMS_PER_ELEMENT


def _is_a_matrix_product(call: Call) -> bool:
    """Return whether each element meets so many filters that cuDNN's tensor cores can be faster than our kernels."""
    assert call.weight
    filters, options = multiplier(call), call.options
    if call.input.shape[1] > 1:
        return filters > _MOST_FILTERS
    is_strided = not options.transposed and any(stride > 1 for stride in options.stride)
    is_slow_for_us = options.output_mask[0] if call.operator.backward else is_strided
    is_wide = math.prod(call.weight.shape[2:]) > _SMALL_WINDOW
    return filters > (_SOME_FILTERS if is_slow_for_us and is_wide else _MANY_FILTERS)


def _aten_cannot_stand_in(call: Call) -> bool:
    """Return whether the caller relies on something that only flagpool does: offsets, or its own strides."""
    reads_offsets = call.operator.backward and call.operator.form == Form.OFFSETS
    return reads_offsets or call.is_custom or (call.keep_layout and call.operator.family.dims == 3)


def _aten_is_wrong(call: Call, windows: Sequence[Windows]) -> bool:
    """Return whether ATen's CUDA kernel for a pool may raise, read out of bounds, or give a wrong result."""
    family, image = call.operator.family, call.input
    if any(w.dilation >= _LONG_AXIS for w in windows):
        return True
    if (family.is_adaptive or family.dims == 3) and any(sym_max(w.source, w.size) >= _LONG_AXIS for w in windows):
        return True
    if family.is_adaptive:  # these step from plane to plane by the stride of the channels, even if there is one
        is_batched = len(image.shape) == family.dims + 2
        return is_batched and image.shape[1] == 1 and image.strides[0] != image.strides[1]
    is_half = image.dtype in (torch.float16, torch.bfloat16)
    rounds_each_term = call.operator.backward and is_half and not family.reduction.selects
    return _is_padded_channels_last_backward(call) or (rounds_each_term and any(w.overlap for w in windows))


def _is_padded_channels_last_backward(call: Call) -> bool:
    """Return whether ATen's `avg_pool2d_backward` would use the wrong windows."""
    if call.operator.name != "avg_pool2d_backward" or not any(call.options.padding):
        return False
    return innermost_channels(call.operator, call.input, False) is not None
