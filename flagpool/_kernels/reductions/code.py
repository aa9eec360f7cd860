"""What a traversal asks of a reduction. A `part` lists the fields of one partial result after those of another.

A reduction whose partial result is one value says how two values combine, and the steps below do the rest.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, static
from flagpool._kernels.memory import load
from flagpool._kernels.sharing import stacked, unstacked, whole_windows


@device_function
def _identity(value: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The fields of the partial result of no cells, from a tile of its value."""
    return [value]


@device_function
def _leaf(cells: tl.tuple, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """What is combined, from the cells that were loaded around some origins."""
    return cells


@device_function
def _project(part: tl.tuple, tensors: Tensors, positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """What is stored for a block's complete results: their values, and their winners if any."""
    return part, ()


@device_function
def _read(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of the cells around some origins."""
    items, _ = load(tensors, origins, limits, scalars, SPEC)
    items = SPEC.code.leaf(items, origins, scalars, SPEC)
    for stage in tl.static_range(len(SPEC.block.stages)):
        items = _staged(items, static(SPEC.block.stages[stage]), SPEC)
    return items


@device_function
def _staged(items: tl.tuple, STAGE: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    OLD: tl.constexpr = len(items)
    COMBINE: tl.constexpr = SPEC.code.combine
    for i in tl.static_range(len(STAGE.groups)):
        if len(STAGE.groups[i]) > 0:
            total = items[STAGE.groups[i][0]]
        else:
            total = tl.full(items[0].shape, SPEC.reduction.identity, items[0].dtype)
        for j in tl.static_range(1, len(STAGE.groups[i])):
            total = COMBINE(total, items[STAGE.groups[i][j]])
        items += [total]
    return items[OLD:]


@device_function
def _join(left: tl.tuple, right: tl.tuple, end: tl.tensor, IN_ORDER: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Two parts of the same windows as one. The left one holds no real cell if its `end` is negative."""
    COMBINE: tl.constexpr = SPEC.code.combine
    part = []
    for i in tl.static_range(len(left)):
        part += [COMBINE(left[i], right[i])]
    return part


@device_function
def _extend(
    part: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Takes in the cells around some origins, after the iteration `end`. Without a loop those are all."""
    more = SPEC.code.read(tensors, origins, limits, scalars, SPEC)
    if SPEC.block.loops:
        more = SPEC.code.join(part, more, end, SPEC.reduction.loops_in_order, SPEC)
    return more


@device_function
def _prepare(
    tensors: Tensors, positions: tl.tuple, origins: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> Tensors:
    """Before a thread reads again and again: what it can fetch once."""
    return tensors


@device_function
def _age(older: tl.tuple, newest: tl.tuple, end: tl.tensor, tensors: Tensors, SPEC: tl.constexpr) -> tl.tuple:
    """From the parts of the latest 1, 2, ... cells along an axis and of one more, those of the latest 1, 2, 3, ..."""
    aged = []
    for i in tl.static_range(len(older), 0, -len(newest)):  # the oldest first, or each would need a second register
        aged = SPEC.code.join(older[i - len(newest) : i], newest, end, SPEC.reduction.in_order, SPEC) + aged
    return newest + aged


@device_function
def _across_lanes(part: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Over the middle axis of [blocks, lanes, planes] tiles."""
    return [SPEC.code.combine_along(tile, 1) for tile in part]


@device_function
def _complete(
    cells: tl.tuple,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """If threads share an axis, combines each thread's cell with those of the next threads."""
    if SPEC.sharing.axis >= 0:
        runs = whole_windows(stacked(cells, 1, SPEC), origins[SPEC.sharing.axis], _join, scalars, SPEC)
        cells = unstacked(runs, SPEC)
    return cells


@dataclass(frozen=True)
class Code:
    combine: Any = None  # two values as one, as `tl.add` makes them
    combine_along: Any = None  # the same along an axis of a tile, as `tl.sum`
    identity: Any = _identity
    leaf: Any = _leaf
    project: Any = _project

    # One with more to keep than a value has its own steps. No traversal calls one that it cannot take.
    read: Any = _read
    join: Any = _join
    extend: Any = _extend
    prepare: Any = _prepare
    age: Any = _age
    across_lanes: Any = _across_lanes
    complete: Any = _complete
