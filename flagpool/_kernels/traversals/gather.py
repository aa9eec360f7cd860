"""The general way: each thread gathers the windows of a small block of positions."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, number, static
from flagpool._kernels.memory import store, whole_rows


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    compute_tile(tensors, tl.program_id(0), scalars, SPEC)


@device_function
def compute_tile(tensors: Tensors, program: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """The traversal's own `collected` makes the partial results."""
    TILE: tl.constexpr = SPEC.tile
    threads = number(scalars, static(TILE.threads), SPEC.wide)
    first = first_block(program.to(threads.dtype), scalars, SPEC)
    row = tl.arange(0, TILE.height)
    positions = locate(first, row // TILE.lanes, threads, scalars, TILE.width == 1, SPEC)
    origins, limits = bounds(positions, (row % TILE.lanes)[:, None], scalars, SPEC)
    part = SPEC.way.collected(tensors, positions, origins, limits, scalars, SPEC)
    if TILE.lanes > 1:
        positions = locate(first, tl.arange(0, TILE.height // TILE.lanes), threads, scalars, TILE.width == 1, SPEC)
        part = [tl.reshape(tile, [TILE.height // TILE.lanes, TILE.lanes, TILE.width]) for tile in part]
        part = SPEC.code.across_lanes(part, SPEC)
    finish(part, tensors, first, first, positions, origins, limits, scalars, SPEC)


@device_function
def first_block(program: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    return program * (whole_rows(scalars, SPEC) if SPEC.sharing.axis >= 0 else SPEC.tile.blocks)


@device_function
def collected(
    tensors: Tensors, positions: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Small windows are unrolled. Others are covered in the iterations of a loop."""
    iterations = number(scalars, static(SPEC.block.iterations), SPEC.wide)
    part, iteration = void(tensors.src, SPEC), iterations * 0
    if SPEC.block.loops:
        while iteration < iterations:
            moved = _advanced(origins, iteration, scalars, SPEC)
            part = SPEC.code.extend(part, iteration - 1, tensors, positions, moved, limits, scalars, SPEC)
            iteration += 1
    else:
        part = SPEC.code.extend(part, iteration - 1, tensors, positions, origins, limits, scalars, SPEC)
    return part


@device_function
def _advanced(origins: tl.tuple, iteration: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The origins of one iteration's part of the windows."""
    moved = []
    for a in tl.static_range(len(origins) - 1, -1, -1):
        origin = origins[a]
        if SPEC.axes[a].span > 0:
            iteration, along = divide(iteration, fetch(scalars, static(SPEC.axes[a].iterations), SPEC.wide))
            origin += along * SPEC.axes[a].span
        moved = [origin] + moved
    return moved


@device_function
def void(src: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of no cells."""
    CELL: tl.constexpr = src.dtype.element_ty
    INTEGER: tl.constexpr = tl.int64 if tl.int64 == CELL else tl.int32
    VALUE: tl.constexpr = INTEGER if CELL.is_int() else tl.float64 if tl.float64 == CELL else tl.float32
    value = tl.full([SPEC.tile.height, SPEC.tile.width], SPEC.reduction.identity, VALUE)
    return SPEC.code.identity(value, SPEC) * static(SPEC.block.reads)


@device_function
def finish(
    part: tl.tuple,
    tensors: Tensors,
    first: tl.tensor,
    depth: tl.tensor,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """From a thread's partial results to memory."""
    part = SPEC.code.complete(part, tensors, positions, origins, limits, scalars, SPEC)
    values, winners = SPEC.code.project(part, tensors, positions, scalars, SPEC)
    store(tensors.dst, static(SPEC.memory.strides.dst), first, depth, values, scalars, SPEC)
    if SPEC.winners.are_written:
        store(tensors.dst_winners, static(SPEC.memory.strides.dst_winners), first, depth, winners, scalars, SPEC)
