"""For windows that overlap along the outermost pooled axis, the depth."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import (
    bounds,
    device_function,
    divide,
    fetch,
    locate,
    number,
    replaced,
    static,
    window,
    windows_of,
)
from flagpool._kernels.memory import prefetch
from flagpool._kernels.ptx import opaque
from flagpool._kernels.traversals.gather import finish, first_block, void


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """Each thread walks its block down a stretch of depths, and reads each depth once.

    It keeps the partial results of the newest depth, of the newest two, and so on: a running sum would carry a NaN
    beyond its own windows. Cells that are routed go the other way, to all the positions that are not yet complete.
    """
    WALK: tl.constexpr = SPEC.traversal
    DEPTH: tl.constexpr = WALK.axis
    threads = number(scalars, static(SPEC.tile.threads), SPEC.wide)
    length = number(scalars, static(WALK.length), SPEC.wide)
    stretches = fetch(scalars, static(SPEC.axes[DEPTH].block_count), SPEC.wide)
    tile, stretch = divide(tl.program_id(0).to(threads.dtype), stretches)
    first = first_block(tile, scalars, SPEC)
    positions = locate(first, tl.arange(0, SPEC.tile.height), threads, scalars, SPEC.tile.width == 1, SPEC)
    origins, limits = bounds(positions, threads * 0, scalars, SPEC)
    tensors = SPEC.code.prepare(tensors, positions, origins, scalars, SPEC)
    windows = windows_of(scalars, static(SPEC.axes[DEPTH].windows), SPEC.wide)

    TILES: tl.constexpr = SPEC.block.results * SPEC.reduction.fields
    kept = void(tensors.src, SPEC) * static(1 if WALK.routes else WALK.taps)
    position = stretch * length
    end = tl.minimum(position + length, fetch(scalars, static(SPEC.memory.sizes), SPEC.wide)[DEPTH])
    start, stop = _depths(position, scalars, SPEC)
    depth, last = tl.maximum(start, 0), tl.minimum(_depths(end - 1, scalars, SPEC)[1], windows.source) - 1
    # Were the loops nested the other way round, the compiler would copy all that is kept at every step.
    while position < end:
        cells, now = replaced(origins, DEPTH, depth), _limits_at(depth, windows.source, limits, SPEC)
        # A thread waits for each depth in turn, so it has the cache fetch the one after next.
        prefetch(tensors, replaced(origins, DEPTH, tl.minimum(depth + 2, last)), scalars, SPEC)
        if WALK.routes:
            oldest = replaced(positions, DEPTH, depth + 1 - windows.last)
            # A zero that the assembler cannot see through, or it puts off the first additions and spills their masks.
            zero = tl.broadcast_to((depth < 0).to(kept[0].dtype), kept[0].shape)
            kept = kept[TILES:] + SPEC.code.identity(zero, SPEC) * static(SPEC.block.results)
            kept = SPEC.code.extend(kept, depth, tensors, oldest, cells, now, scalars, SPEC)
        else:
            newest = SPEC.code.read(tensors, cells, now, scalars, SPEC)
            kept = SPEC.code.age(kept[: len(kept) - TILES], newest, depth - 1, tensors, SPEC)
        depth += 1
        while (stop <= depth) & (position < end):
            part = kept[:TILES] if WALK.routes else _latest(kept, stop - start, WALK)
            finish(part, tensors, first, position, replaced(positions, DEPTH, position), origins, limits, scalars, SPEC)
            position += 1
            start, stop = _depths(position, scalars, SPEC)


@device_function
def _limits_at(depth: tl.tensor, depths: tl.tensor, limits: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """They all depend on the depth, or the compiler would keep the mask of each load in a register of its own."""
    now = []
    for a in tl.static_range(len(limits)):
        now += [limits[a] if a == SPEC.tile.plane_axis else opaque(tl.where(depth < depths, limits[a], 0), SPEC.ptx)]
    return replaced(now, SPEC.traversal.axis, depths)


@device_function
def _depths(position: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    if SPEC.traversal.has_whole_windows:
        windows = windows_of(scalars, static(SPEC.axes[SPEC.traversal.axis].windows), SPEC.wide)
        depths = position * windows.step + windows.first, position * windows.step + windows.last
    else:
        depths = window(position, scalars, static(SPEC.axes[SPEC.traversal.axis].windows), SPEC.wide)
    return depths


@device_function
def _latest(kept: tl.tuple, count: tl.tensor, WALK: tl.constexpr) -> tl.tuple:
    """The partial results of the `count` newest depths."""
    TILES: tl.constexpr = len(kept) // WALK.taps
    part = []
    for i in tl.static_range(TILES):
        if WALK.has_whole_windows:
            tile = kept[len(kept) - TILES + i]
        else:
            tile = tl.where(count > 0, kept[i], 0)
            for age in tl.static_range(1, static(WALK.taps)):
                tile = tl.where(count > age, kept[age * TILES + i], tile)
        part += [tile]
    return part
