"""Finds out whether each filter is the product of a line of weights for each axis, and writes those lines.

They are the lines through the largest weight. The last has that weight in it, and the others are divided by it.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, divide, fetch, number, static


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """Each program has a word of the flag, so that none need lower it first."""
    filters, filter_stride, first, longest = fetch(scalars, static(SPEC.traversal.filters), SPEC.wide)
    strides = fetch(scalars, static(SPEC.traversal.strides), SPEC.wide)
    sides = (
        number(scalars, static(SPEC.traversal.cells), SPEC.wide),
        fetch(scalars, static(SPEC.traversal.rows), SPEC.wide),
        fetch(scalars, static(SPEC.traversal.columns), SPEC.wide),
    )
    each, misfits = tl.program_id(0).to(filters.dtype), tl.full([], 0, tl.int32)
    while (each < filters) & (misfits == 0):
        weights, lines = tensors.weights + first + each * filter_stride, tensors.dst + each * 3 * longest
        pivot = _largest(weights, sides, strides, SPEC.tile.height)
        misfits = _factor(weights, sides, strides, pivot, lines, longest, SPEC.tile.height)
        each += tl.num_programs(0)
    tl.store(tensors.flag + tl.program_id(0), misfits)


@device_function
def _largest(weights: tl.tensor, sides: tl.tuple, strides: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    cells, start = sides[0], sides[0] * 0
    largest, its_cell = tl.full([TILE], 0, tl.float64), tl.full([TILE], 0, start.dtype)
    while start < cells:
        cell = tl.minimum(start + tl.arange(0, TILE), cells - 1)
        z, y, x = _taps_of(cell, sides)
        size = tl.abs(_weight(weights, z, y, x, strides))
        its_cell, largest = tl.where(size > largest, cell, its_cell), tl.where(size > largest, size, largest)
        start += TILE
    return _taps_of(tl.max(tl.where(largest == tl.max(largest), its_cell, 0)), sides)


@device_function
def _factor(
    weights: tl.tensor,
    sides: tl.tuple,
    strides: tl.tuple,
    pivot: tl.tuple,
    lines: tl.tensor,
    longest: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """1 unless the product of the lines gives every weight to within eight roundings. No NaN or infinity fits."""
    LINE: tl.constexpr = lines.dtype.element_ty
    tolerance = tl.full([], 2.0**-49 if tl.float64 == LINE else 2.0**-20, tl.float64)
    underflow = tl.full([], 2.0**-1000 if tl.float64 == LINE else 2.0**-120, tl.float64)  # as in a Gaussian's corners
    pz, py, px = pivot
    largest, cells, start = _weight(weights, pz, py, px, strides), sides[0], sides[0] * 0
    misfits, inverse = tl.full([TILE], 0, tl.int32), 1 / largest
    while start < cells:
        z, y, x = _taps_of(tl.minimum(start + tl.arange(0, TILE), cells - 1), sides)
        depth = (_weight(weights, z, py, px, strides) * inverse).to(LINE)
        row = (_weight(weights, pz, y, px, strides) * inverse).to(LINE)
        column, weight = _weight(weights, pz, py, x, strides), _weight(weights, z, y, x, strides)
        tl.store(lines + z, depth, mask=(y == py) & (x == px))
        tl.store(lines + longest + y, row, mask=(z == pz) & (x == px))
        tl.store(lines + 2 * longest + x, column, mask=(z == pz) & (y == py))
        error = tl.abs(column * depth * row - weight)
        misfits |= tl.where(error <= tolerance * tl.abs(weight) + underflow * tl.abs(largest), 0, 1)
        start += TILE
    return tl.max(misfits)


@device_function
def _taps_of(cell: tl.tensor, sides: tl.tuple) -> tl.tuple:
    """`sides` are a filter's cells, and as divisors its rows and its columns."""
    rest, x = divide(cell, sides[2])
    z, y = divide(rest, sides[1])
    return z, y, x


@device_function
def _weight(weights: tl.tensor, z: tl.tensor, y: tl.tensor, x: tl.tensor, strides: tl.tuple) -> tl.tensor:
    weight = tl.load(weights + (z * strides[0] + y * strides[1] + x * strides[2]))
    return (weight.to(tl.float32) if weight.dtype.primitive_bitwidth < 32 else weight).to(tl.float64)
