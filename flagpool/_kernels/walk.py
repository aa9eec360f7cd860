"""The kernel for averages whose windows overlap along the outermost pooled axis, the depth."""

import triton
import triton.language as tl

from flagpool._kernels.averages import means, sums, zeros
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, static, window
from flagpool._kernels.memory import store


@triton.jit
def walk(src: tl.tensor, dst: tl.tensor, indices: tl.tensor, numbers: tl.tuple, TILE: tl.constexpr) -> None:
    """Each thread walks its block down a run of depths, sums each depth once, and keeps the latest sums.

    Every window is added up afresh from those. A running sum would carry a NaN beyond its own windows.
    """
    DEPTH: tl.constexpr = TILE.walk_axis
    threads, divisor, run = fetch(numbers, static(TILE.totals), TILE.wide)
    runs = fetch(numbers, static(TILE.axes[DEPTH].blocks), TILE.wide)
    program, own_run = divide(tl.program_id(0).to(threads.dtype), runs)
    first = program * TILE.blocks
    positions = locate(first, tl.arange(0, TILE.height), threads, numbers, TILE.width == 1, TILE)
    origins, limits = bounds(positions, threads * 0, numbers, TILE)
    strides = fetch(numbers, static(TILE.dst), TILE.wide)

    kept = zeros(src, TILE.walk_taps * TILE.results, TILE)
    position = own_run * run
    end = tl.minimum(position + run, fetch(numbers, static(TILE.sizes), TILE.wide)[DEPTH])
    depth = position * 0
    while position < end:
        start, stop = window(position, numbers, static(TILE.axes[DEPTH].windows), 1, TILE.wide)
        depth = tl.maximum(depth, start)
        while depth < stop:
            kept = _pushed(kept, sums(src, divisor, _replaced(origins, DEPTH, depth), limits, numbers, TILE))
            depth += 1
        results = _latest(kept, depth - start, TILE.results)
        if TILE.reduction == "mean":
            results = means(results, divisor, _replaced(positions, DEPTH, position), dst, numbers, TILE)
        store(dst + position * strides[DEPTH], strides, first, threads, results, numbers, TILE)
        position += 1


@device_function
def _replaced(items: tl.tuple, INDEX: tl.constexpr, item: tl.tensor) -> tl.tuple:
    result = []
    for i in tl.static_range(len(items)):
        result += [item if i == INDEX else items[i]]
    return result


@device_function
def _pushed(kept: tl.tuple, newest: tl.tuple) -> tl.tuple:
    """Puts one depth's sums at the front, and drops the oldest depth's."""
    older = []
    for i in tl.static_range(len(kept) - len(newest)):
        older += [kept[i]]
    return newest + older


@device_function
def _latest(kept: tl.tuple, count: tl.tensor, RESULTS: tl.constexpr) -> tl.tuple:
    """The totals over the `count` newest depths."""
    totals = []
    for i in tl.static_range(RESULTS):
        total = tl.where(count > 0, kept[i], 0.0)
        for age in tl.static_range(1, len(kept) // RESULTS):
            total = tl.where(count > age, total + kept[age * RESULTS + i], total)
        totals += [total]
    return totals
