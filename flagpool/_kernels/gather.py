"""The general kernel: each thread gathers the windows of a small block of positions."""

import triton
import triton.language as tl

from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, static, unpacked
from flagpool._kernels.memory import store
from flagpool._kernels.reductions.averages import means, sums, zeros
from flagpool._kernels.reductions.maxima import maxima, merged, merged_lanes, routed, without_padding


@triton.jit
def gather(src: tl.tensor, dst: tl.tensor, indices: tl.tensor, numbers: tl.tuple, SPEC: tl.constexpr) -> None:
    """Small windows are unrolled. Others are covered in iterations of a loop, and shared among lanes of threads."""
    ROWS: tl.constexpr = SPEC.height // SPEC.lanes
    if SPEC.short:
        numbers = unpacked(numbers)
    threads, divisor, iterations = fetch(numbers, static(SPEC.totals), SPEC.wide)
    first = tl.program_id(0).to(threads.dtype) * SPEC.blocks
    row = tl.arange(0, SPEC.height)
    positions = locate(first, row // SPEC.lanes, threads, numbers, SPEC.width == 1, SPEC)
    origins, limits = bounds(positions, (row % SPEC.lanes)[:, None], numbers, SPEC)

    if SPEC.loops:
        results = zeros(src, SPEC.results, SPEC)
        winners = [zero.to(threads.dtype) for zero in results]
        if SPEC.reduction == "max":
            results = [nought - float("inf") for nought in results]
        turn = iterations * 0
        while turn < iterations:
            moved = _advanced(origins, turn, numbers, SPEC)
            if SPEC.reduction == "max":
                values, found = maxima(src, moved, limits, numbers, SPEC)
                results, winners = merged(results, winners, values, found)
            else:
                results = _added(results, _totals(src, indices, divisor, positions, moved, limits, numbers, SPEC))
            turn += 1
    elif SPEC.reduction == "max":
        results, winners = maxima(src, origins, limits, numbers, SPEC)
    else:
        results = _totals(src, indices, divisor, positions, origins, limits, numbers, SPEC)

    if SPEC.lanes > 1:
        positions = locate(first, tl.arange(0, ROWS), threads, numbers, SPEC.width == 1, SPEC)
        results = [tl.reshape(part, [ROWS, SPEC.lanes, SPEC.width]) for part in results]
        if SPEC.reduction == "max":
            winners = [tl.reshape(part, [ROWS, SPEC.lanes, SPEC.width]) for part in winners]
            results, winners = merged_lanes(results, winners)
        else:
            results = [tl.sum(part, 1) for part in results]

    if SPEC.reduction == "max":
        winners = without_padding(results, winners, positions, numbers, SPEC)
        store(indices, fetch(numbers, static(SPEC.indices), SPEC.wide), first, threads, winners, numbers, SPEC)
    elif SPEC.reduction == "mean":
        results = means(results, divisor, positions, dst, numbers, SPEC)
    store(dst, fetch(numbers, static(SPEC.dst), SPEC.wide), first, threads, results, numbers, SPEC)


@device_function
def _advanced(origins: tl.tuple, turn: tl.tensor, numbers: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The origins of one turn's part of the windows."""
    moved = []
    for a in tl.static_range(len(origins) - 1, -1, -1):
        turn, along = divide(turn, fetch(numbers, static(SPEC.axes[a].iterations), SPEC.wide))
        moved = [origins[a] + along * SPEC.axes[a].span] + moved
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
    SPEC: tl.constexpr,
) -> tl.tuple:
    if SPEC.reduction == "max_grad":
        totals = routed(src, indices, positions, origins, limits, numbers, SPEC)
    else:
        totals = sums(src, divisor, origins, limits, numbers, SPEC)
    return totals


@device_function
def _added(totals: tl.tuple, parts: tl.tuple) -> tl.tuple:
    added = []
    for i in tl.static_range(len(totals)):
        added += [totals[i] + parts[i]]
    return added
