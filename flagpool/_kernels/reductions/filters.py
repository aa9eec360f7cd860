"""Defines the reductions of depthwise convolutions. A partial result is a sum of elements times their weights.

`filter` takes any weights, a whole window at a time. `separable` takes a 1D filter for each axis, and sums an axis at a
time. No tap is skipped for being zero, and none that a window lacks is multiplied, since 0 times NaN is NaN.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, masks, static
from flagpool._kernels.memory import load, moved, widened
from flagpool._kernels.ptx import fma_if, opaque
from flagpool._kernels.reductions.interface import ReductionFunctions
from flagpool._kernels.weights import filter_offset, tap_offsets


@device_function
def _filtered(
    partials: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    output_indices: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return the partial results with one iteration's taps added. `end` numbers the previous iteration."""
    weights, exist = _window_weights(tensors, output_indices, origins, end + 1, scalars, SPEC)
    elements, _ = load(tensors, origins, limits, scalars, SPEC)
    inside = ()
    if SPEC.filter.skips_elements:
        inside = masks(tl.full([SPEC.tile.height, 1], True, tl.int1), origins, limits, static(SPEC.filter.elements))
    return _summed(partials, elements, inside, weights, exist, static(SPEC.block.stages[0]), SPEC)


@device_function
def _separable(
    partials: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    output_indices: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return the partial results with one iteration's taps added, an axis at a time."""
    weights, exist = _axis_weights(tensors, output_indices, origins, end + 1, scalars, SPEC)
    return _sum_axis_by_axis(
        partials if SPEC.block.loops else (), weights, exist, tensors, origins, limits, scalars, SPEC
    )


@device_function
def _with_weights(
    tensors: Tensors, output_indices: tl.tuple, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> Tensors:
    """Return the tensors with the loaded weights in place of their pointer, so that a walk loads them once."""
    weights, _ = _axis_weights(tensors, output_indices, origins, tl.full([], 0, tl.int32), scalars, SPEC)
    return Tensors(
        tensors.src, tensors.dst, tensors.src_argmax, tensors.dst_argmax, weights, tensors.bias, tensors.flag
    )


@device_function
def _read(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Return the partial results at one depth of a walk, from the weights that `_with_weights` has loaded."""
    return _sum_axis_by_axis((), tensors.weights, (), tensors, origins, limits, scalars, SPEC)


@device_function
def _aged(older: tl.tuple, newest: tl.tuple, end: tl.tensor, tensors: Tensors, SPEC: tl.constexpr) -> tl.tuple:
    """Return the sums over the latest 1, 2, 3, ... depths of a walk. The weights of the depth are first in the list."""
    kept = []
    for i in tl.static_range(len(older) - 1, -1, -1):
        kept = [older[i] + tensors.weights[1 + i // len(newest)] * newest[i % len(newest)]] + kept
    return [tensors.weights[0] * element for element in newest] + kept


@device_function
def _sum_axis_by_axis(
    partials: tl.tuple,
    weights: tl.tuple,
    exist: tl.tuple,
    tensors: Tensors,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Load the elements around some origins, filter them along each axis in turn, and add that to `partials`."""
    items, _ = load(tensors, origins, limits, scalars, SPEC)
    LAST: tl.constexpr = len(SPEC.block.stages) - 1
    for s in tl.static_range(LAST + 1):
        items = _summed(partials if s == LAST else (), items, (), weights, exist, static(SPEC.block.stages[s]), SPEC)
    return items


@device_function
def _summed(
    partials: tl.tuple,
    items: tl.tuple,
    inside: tl.tuple,
    weights: tl.tuple,
    exist: tl.tuple,
    STAGE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return the sum of each of a stage's groups of items times their weights, plus `partials` unless that is empty."""
    zero, totals = tl.full(items[0].shape, 0, items[0].dtype), []
    for i in tl.static_range(len(STAGE.groups)):
        total = partials[i] if len(partials) > 0 else zero
        for j in tl.static_range(len(STAGE.groups[i])):
            weight, item = weights[STAGE.taps[i][j]], items[STAGE.groups[i][j]]
            if SPEC.filter.may_lack[STAGE.taps[i][j]]:
                mask = exist[STAGE.taps[i][j]]
                if SPEC.filter.skips_elements:
                    mask &= inside[STAGE.groups[i][j]]
                total = fma_if(weight, item, total, mask, SPEC.ptx)
            elif SPEC.filter.skips_elements:
                total = fma_if(weight, item, total, inside[STAGE.groups[i][j]], SPEC.ptx)
            else:
                total = tl.fma(weight, item, total)
        totals += [opaque(total, SPEC.ptx)]  # LLVM can abort when it packs such sums into vectors
    return totals


@device_function
def _window_weights(
    tensors: Tensors,
    output_indices: tl.tuple,
    origins: tl.tuple,
    iteration: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return the weight of each of one iteration's taps, row-major, and whether the window has that tap."""
    corner, has_filter = filter_offset(output_indices, static(SPEC.memory.strides.weights), scalars, SPEC)
    steps, exist = [[]], [tl.full([], True, tl.int1)]
    for a in tl.static_range(len(output_indices)):
        if SPEC.filter.axes[a].taps > 0:
            first, steps_along, along = tap_offsets(output_indices[a], origins[a], iteration, scalars, a, SPEC)
            more_steps, more_exist = [], []
            for i in tl.static_range(len(steps)):
                more_steps += [steps[i] + step for step in steps_along]
                more_exist += [exist[i] & each for each in along]
            corner, steps, exist = corner + first, more_steps, more_exist
    return _loaded(tensors.weights + corner, steps, has_filter, exist, SPEC), exist


@device_function
def _axis_weights(
    tensors: Tensors,
    output_indices: tl.tuple,
    origins: tl.tuple,
    iteration: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return one iteration's weights along each axis in turn, and whether the window has each of those taps."""
    corner, has_filter = filter_offset(output_indices, static(SPEC.memory.strides.weights), scalars, SPEC)
    steps, exist = [], []
    for a in tl.static_range(len(output_indices)):
        if SPEC.filter.axes[a].taps > 0:
            first, steps_along, along = tap_offsets(output_indices[a], origins[a], iteration, scalars, a, SPEC)
            steps, exist = steps + [[first] + step for step in steps_along], exist + along
    return _loaded(tensors.weights + corner, steps, has_filter, exist, SPEC), exist


@device_function
def _loaded(corner: tl.tensor, steps: tl.tuple, has_filter: tl.tensor, exist: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Return the weight at the end of each list of steps, as a tile. One that does not exist has any value."""
    loaded = []
    for i in tl.static_range(len(steps)):
        mask = has_filter & exist[i] if SPEC.filter.may_lack[i] else has_filter
        pointer, mask = tl.broadcast(moved(corner, steps[i]), mask)
        loaded += [tl.broadcast_to(widened(tl.load(pointer, mask=mask)), [SPEC.tile.height, SPEC.tile.width])]
    return loaded


@device_function
def _biased(
    partials: tl.tuple, tensors: Tensors, output_indices: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Return the sums plus the bias, if there is one."""
    if SPEC.filter.has_bias:
        offset, exists = filter_offset(output_indices, static(SPEC.memory.strides.bias), scalars, SPEC)
        bias = widened(tl.load(tensors.bias + offset, mask=exists))
        partials = [total + bias for total in partials]
    return partials, ()


FILTER = ReductionFunctions(project=_biased, extend=_filtered)
WEIGHT_GRADIENT = ReductionFunctions()  # the traversal of that name needs none
SEPARABLE = ReductionFunctions(project=_biased, extend=_separable, prepare=_with_weights, read=_read, age=_aged)
