"""The kernel for averages whose windows overlap along the outermost pooled axis, the depth."""

import triton
import triton.language as tl

from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, static, window
from flagpool._kernels.memory import store
from flagpool._kernels.reductions.averages import means, sums, zeros


@triton.jit
def walk(src: tl.tensor, dst: tl.tensor, indices: tl.tensor, numbers: tl.tuple, SPEC: tl.constexpr) -> None:
    """Each thread walks its block down a run of depths, sums each depth once, and keeps the latest sums.

    Every window is added up afresh from those. A running sum would carry a NaN beyond its own windows.
    """
    DEPTH: tl.constexpr = SPEC.walk_axis
    threads, divisor, run = fetch(numbers, static(SPEC.totals), SPEC.wide)
    runs = fetch(numbers, static(SPEC.axes[DEPTH].blocks), SPEC.wide)
    program, own_run = divide(tl.program_id(0).to(threads.dtype), runs)
    first = program * SPEC.blocks
    positions = locate(first, tl.arange(0, SPEC.height), threads, numbers, SPEC.width == 1, SPEC)
    origins, limits = bounds(positions, threads * 0, numbers, SPEC)
    strides = fetch(numbers, static(SPEC.dst), SPEC.wide)

    kept = zeros(src, SPEC.walk_taps * SPEC.results, SPEC)
    position = own_run * run
    end = tl.minimum(position + run, fetch(numbers, static(SPEC.sizes), SPEC.wide)[DEPTH])
    depth = position * 0
    while position < end:
        start, stop = window(position, numbers, static(SPEC.axes[DEPTH].windows), 1, SPEC.wide)
        depth = tl.maximum(depth, start)
        while depth < stop:
            kept = _pushed(kept, sums(src, divisor, _replaced(origins, DEPTH, depth), limits, numbers, SPEC))
            depth += 1
        results = _latest(kept, depth - start, SPEC.results)
        if SPEC.reduction == "mean":
            results = means(results, divisor, _replaced(positions, DEPTH, position), dst, numbers, SPEC)
        store(dst + position * strides[DEPTH], strides, first, threads, results, numbers, SPEC)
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
