"""Convolutions that mix no channels: a partial result is a sum of cells times the weights of their taps.

`filter` takes any weights, a whole window at a time. `factored` takes a line of weights for each axis, and so sums an
axis at a time. No tap is skipped for being zero, and none that a window lacks is multiplied: 0 times NaN is NaN.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, divide, fetch, masks, static, windows_of
from flagpool._kernels.memory import load, widened
from flagpool._kernels.ptx import opaque
from flagpool._kernels.reductions.code import Code


@device_function
def _filtered(
    part: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    offsets, exist = (
        [_channel(positions, static(SPEC.memory.strides.weights), scalars, SPEC)],
        [tl.full([], True, tl.int1)],
    )
    for a in tl.static_range(len(positions)):
        if SPEC.filter.axes[a].taps > 0:
            steps, along = _taps(positions[a], origins[a], end + 1, scalars, a, SPEC)
            more_offsets, more_exist = [], []
            for i in tl.static_range(len(offsets)):
                more_offsets += [offsets[i] + step for step in steps]
                more_exist += [exist[i] & each for each in along]
            offsets, exist = more_offsets, more_exist
    weights = _loaded(tensors.weights, offsets, exist, SPEC)
    cells, _ = load(tensors, origins, limits, scalars, SPEC)
    inside = ()
    if SPEC.filter.skips_cells:
        inside = masks(tl.full([SPEC.tile.height, 1], True, tl.int1), origins, limits, static(SPEC.filter.cells))
    return _summed(part, cells, inside, weights, exist, static(SPEC.block.stages[0]), SPEC)


@device_function
def _factored(
    part: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    weights, exist = _lines(tensors, positions, origins, end + 1, scalars, SPEC)
    return _by_axes(part if SPEC.block.loops else (), weights, exist, tensors, origins, limits, scalars, SPEC)


@device_function
def _with_lines(
    tensors: Tensors, positions: tl.tuple, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> Tensors:
    """The weights themselves take the place of their pointer."""
    weights, _ = _lines(tensors, positions, origins, tl.full([], 0, tl.int32), scalars, SPEC)
    return Tensors(
        tensors.src, tensors.dst, tensors.src_winners, tensors.dst_winners, weights, tensors.bias, tensors.flag
    )


@device_function
def _read(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    return _by_axes((), tensors.weights, (), tensors, origins, limits, scalars, SPEC)


@device_function
def _aged(older: tl.tuple, newest: tl.tuple, end: tl.tensor, tensors: Tensors, SPEC: tl.constexpr) -> tl.tuple:
    """The line of the depth comes first among the weights."""
    kept = []
    for i in tl.static_range(len(older) - 1, -1, -1):
        kept = [older[i] + tensors.weights[1 + i // len(newest)] * newest[i % len(newest)]] + kept
    return [tensors.weights[0] * cell for cell in newest] + kept


@device_function
def _by_axes(
    part: tl.tuple,
    weights: tl.tuple,
    exist: tl.tuple,
    tensors: Tensors,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    items, _ = load(tensors, origins, limits, scalars, SPEC)
    LAST: tl.constexpr = len(SPEC.block.stages) - 1
    for s in tl.static_range(LAST + 1):
        items = _summed(part if s == LAST else (), items, (), weights, exist, static(SPEC.block.stages[s]), SPEC)
    return items


@device_function
def _summed(
    part: tl.tuple,
    items: tl.tuple,
    inside: tl.tuple,
    weights: tl.tuple,
    exist: tl.tuple,
    STAGE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Each group of items times their weights, added to `part` unless that is empty."""
    zero, totals = tl.full(items[0].shape, 0, items[0].dtype), []
    for i in tl.static_range(len(STAGE.groups)):
        total = part[i] if len(part) > 0 else zero
        for j in tl.static_range(len(STAGE.groups[i])):
            more = total + weights[STAGE.taps[i][j]] * items[STAGE.groups[i][j]]
            if SPEC.filter.skips_cells:
                more = tl.where(inside[STAGE.groups[i][j]], more, total)
            if SPEC.filter.may_lack[STAGE.taps[i][j]]:
                more = tl.where(exist[STAGE.taps[i][j]], more, total)
            total = more
        totals += [opaque(total, SPEC.ptx)]  # LLVM can abort when it packs such sums into vectors
    return totals


@device_function
def _lines(
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    iteration: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The weights along each axis in turn, and whether the window has each."""
    first, offsets, exist = _channel(positions, static(SPEC.memory.strides.weights), scalars, SPEC), [], []
    for a in tl.static_range(len(positions)):
        if SPEC.filter.axes[a].taps > 0:
            steps, along = _taps(positions[a], origins[a], iteration, scalars, a, SPEC)
            offsets, exist = offsets + [first + step for step in steps], exist + along
    return _loaded(tensors.weights, offsets, exist, SPEC), exist


@device_function
def _loaded(weights: tl.tensor, offsets: tl.tuple, exist: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    loaded = []
    for i in tl.static_range(len(offsets)):
        offset = tl.where(exist[i], offsets[i], 0) if SPEC.filter.may_lack[i] else offsets[i]
        loaded += [tl.broadcast_to(widened(tl.load(weights + offset)), [SPEC.tile.height, SPEC.tile.width])]
    return loaded


@device_function
def _taps(
    position: tl.tensor, origin: tl.tensor, iteration: tl.tensor, scalars: tl.tuple, A: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """For each tap of this iteration along an axis: the offset of its weight, and whether the window has it."""
    AXIS: tl.constexpr = SPEC.axes[A]
    TAPS: tl.constexpr = SPEC.filter.axes[A]
    side, first = fetch(scalars, static(TAPS.numbers), SPEC.wide)
    stride = fetch(scalars, static(SPEC.memory.strides.weights), SPEC.wide)[A]
    offsets, exist = [], []
    if TAPS.are_found:  # a strided backward meets other taps at each position
        windows = windows_of(scalars, static(AXIS.windows), SPEC.wide)
        scale = windows.scale[0]
        for i in tl.static_range(static(TAPS.taps)):
            reach = (origin + i * AXIS.gap + 1) * scale - 1 - position * windows.step - windows.first
            tap = reach // TAPS.dilation
            offsets, exist = offsets + [first + tap * stride], exist + [(tap < side) & (reach % TAPS.dilation == 0)]
    else:
        tap = side * 0
        if AXIS.span > 0:
            tap = _iteration_along(iteration, scalars, A, SPEC) * TAPS.taps
        for i in tl.static_range(static(TAPS.taps)):
            offsets, exist = offsets + [first + (tap + i) * stride], exist + [tap + i < side]
    return offsets, exist


@device_function
def _iteration_along(iteration: tl.tensor, scalars: tl.tuple, A: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    along = iteration
    for a in tl.static_range(len(SPEC.axes) - 1, A - 1, -1):
        if SPEC.axes[a].span > 0:
            iteration, along = divide(iteration, fetch(scalars, static(SPEC.axes[a].iterations), SPEC.wide))
    return along


@device_function
def _channel(positions: tl.tuple, STRIDES: tl.constexpr, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """The offset of a thread's filter or bias. It is one number if all threads have the same."""
    strides = fetch(scalars, STRIDES, SPEC.wide)
    offset = strides[0] * 0
    for a in tl.static_range(len(positions)):
        if SPEC.filter.axes[a].taps == 0 and STRIDES.factors[a] != 0:
            position = positions[a]
            if a == SPEC.tile.plane_axis:  # the planes can hang over their axis
                position = tl.minimum(position, fetch(scalars, static(SPEC.memory.sizes), SPEC.wide)[a] - 1)
            offset += position * strides[a]
    return offset


@device_function
def _biased(part: tl.tuple, tensors: Tensors, positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    if SPEC.filter.has_bias:
        bias = widened(tl.load(tensors.bias + _channel(positions, static(SPEC.memory.strides.bias), scalars, SPEC)))
        part = [total + bias for total in part]
    return part, ()


FILTER = Code(project=_biased, extend=_filtered)
FACTORED = Code(project=_biased, extend=_factored, prepare=_with_lines, read=_read, age=_aged)
