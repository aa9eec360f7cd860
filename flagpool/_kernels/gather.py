"""The general kernel: each thread gathers the windows of a small block of positions."""

import triton
import triton.language as tl

from flagpool._kernels.averages import means, sums, zeros
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, static, unpacked
from flagpool._kernels.maxima import maxima, merged, merged_lanes, routed, without_padding
from flagpool._kernels.memory import store


@triton.jit
def gather(src: tl.tensor, dst: tl.tensor, indices: tl.tensor, numbers: tl.tuple, TILE: tl.constexpr) -> None:
    """Small windows are unrolled. Others are covered in turns of a loop, and shared among lanes of threads."""
    ROWS: tl.constexpr = TILE.height // TILE.lanes
    if TILE.short:
        numbers = unpacked(numbers)
    threads, divisor, turns = fetch(numbers, static(TILE.totals), TILE.wide)
    first = tl.program_id(0).to(threads.dtype) * TILE.blocks
    row = tl.arange(0, TILE.height)
    positions = locate(first, row // TILE.lanes, threads, numbers, TILE.width == 1, TILE)
    origins, limits = bounds(positions, (row % TILE.lanes)[:, None], numbers, TILE)

    if TILE.loops:
        results = zeros(src, TILE.results, TILE)
        winners = [zero.to(threads.dtype) for zero in results]
        if TILE.reduction == "max":
            results = [nought - float("inf") for nought in results]
        turn = turns * 0
        while turn < turns:
            moved = _advanced(origins, turn, numbers, TILE)
            if TILE.reduction == "max":
                values, found = maxima(src, moved, limits, numbers, TILE)
                results, winners = merged(results, winners, values, found)
            else:
                results = _added(results, _totals(src, indices, divisor, positions, moved, limits, numbers, TILE))
            turn += 1
    elif TILE.reduction == "max":
        results, winners = maxima(src, origins, limits, numbers, TILE)
    else:
        results = _totals(src, indices, divisor, positions, origins, limits, numbers, TILE)

    if TILE.lanes > 1:
        positions = locate(first, tl.arange(0, ROWS), threads, numbers, TILE.width == 1, TILE)
        results = [tl.reshape(part, [ROWS, TILE.lanes, TILE.width]) for part in results]
        if TILE.reduction == "max":
            winners = [tl.reshape(part, [ROWS, TILE.lanes, TILE.width]) for part in winners]
            results, winners = merged_lanes(results, winners)
        else:
            results = [tl.sum(part, 1) for part in results]

    if TILE.reduction == "max":
        winners = without_padding(results, winners, positions, numbers, TILE)
        store(indices, fetch(numbers, static(TILE.indices), TILE.wide), first, threads, winners, numbers, TILE)
    elif TILE.reduction == "mean":
        results = means(results, divisor, positions, dst, numbers, TILE)
    store(dst, fetch(numbers, static(TILE.dst), TILE.wide), first, threads, results, numbers, TILE)


@device_function
def _advanced(origins: tl.tuple, turn: tl.tensor, numbers: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The origins of one turn's part of the windows."""
    moved = []
    for a in tl.static_range(len(origins) - 1, -1, -1):
        turn, along = divide(turn, fetch(numbers, static(TILE.axes[a].turns), TILE.wide))
        moved = [origins[a] + along * TILE.axes[a].span] + moved
    return moved


@device_function
def _totals(
    src: tl.tensor,
    indices: tl.tensor,
    divisor: tl.tensor,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    numbers: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    if TILE.reduction == "route":
        totals = routed(src, indices, positions, origins, limits, numbers, TILE)
    else:
        totals = sums(src, divisor, origins, limits, numbers, TILE)
    return totals


@device_function
def _added(totals: tl.tuple, parts: tl.tuple) -> tl.tuple:
    added = []
    for i in tl.static_range(len(totals)):
        added += [totals[i] + parts[i]]
    return added
