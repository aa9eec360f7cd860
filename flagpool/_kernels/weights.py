"""Finds the weights of a thread's filter, and which of them an iteration over its window meets."""

import triton.language as tl

from flagpool._kernels.indexing import device_function, divide, fetch, static, windows_of
from flagpool._kernels.memory import step_of


@device_function
def tap_offsets(
    output_index: tl.tensor,
    origin: tl.tensor,
    iteration: tl.tensor,
    scalars: tl.tuple,
    A: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return an offset along axis A, the step from there to each tap of an iteration, and whether the window has it."""
    AXIS: tl.constexpr = SPEC.axes[A]
    TAPS: tl.constexpr = SPEC.filter.axes[A]
    STRIDES: tl.constexpr = SPEC.memory.strides.weights
    side, first = fetch(scalars, static(TAPS.numbers), SPEC.int64_index)
    stride = fetch(scalars, STRIDES, SPEC.int64_index)[A]
    steps, exist = [], []
    if TAPS.are_found:  # a strided backward meets other taps at each output
        windows = windows_of(scalars, static(AXIS.windows), SPEC.int64_index)
        scale = windows.scale[0]
        for i in tl.static_range(static(TAPS.taps)):
            reach = (origin + i * AXIS.gap + 1) * scale - 1 - output_index * windows.step - windows.first
            tap = reach // TAPS.dilation
            steps, exist = steps + [[tap * stride]], exist + [(tap < side) & (reach % TAPS.dilation == 0)]
    else:
        tap = side * 0
        if AXIS.span > 0:
            tap = iteration_along(iteration, scalars, A, SPEC) * TAPS.taps
        first += tap * stride
        for i in tl.static_range(static(TAPS.taps)):
            steps, exist = steps + [step_of(stride, i, STRIDES, A, SPEC.ptx)], exist + [tap + i < side]
    return first, steps, exist


@device_function
def iteration_along(iteration: tl.tensor, scalars: tl.tuple, A: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Return how far an iteration of the loop over all axes has moved along axis A."""
    along = iteration
    for a in tl.static_range(len(SPEC.axes) - 1, A - 1, -1):
        if SPEC.axes[a].span > 0:
            iteration, along = divide(iteration, fetch(scalars, static(SPEC.axes[a].iterations), SPEC.int64_index))
    return along


@device_function
def filter_offset(output_indices: tl.tuple, STRIDES: tl.constexpr, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Return the offset of a thread's filter or bias, and whether it has one: planes can hang over their axis.

    Both are scalars if all threads have the same filter.
    """
    strides = fetch(scalars, STRIDES, SPEC.int64_index)
    offset, exists = tl.full([], 0, strides[0].dtype), tl.full([], True, tl.int1)
    for a in tl.static_range(len(output_indices)):
        if SPEC.filter.axes[a].taps == 0 and STRIDES.factors[a] != 0:
            offset += output_indices[a] * strides[a]
            if a == SPEC.tile.plane_axis and SPEC.memory.loads.checked[a]:
                exists = output_indices[a] < fetch(scalars, static(SPEC.memory.sizes), SPEC.int64_index)[a]
    return offset, exists
