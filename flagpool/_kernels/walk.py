"""The kernel for windows that overlap along the outermost pooled axis, the depth."""

import triton.language as tl

from flagpool._kernels.gather import first_block
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, kernel, locate, replaced, static, window
from flagpool._kernels.reductions.dispatch import combined, extended, finish, read, void


@kernel
def walk(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Each thread walks its block down a stretch of depths, and reads each depth once.

    It keeps the partial results of the newest depth, of the newest two, and so on: a running sum would carry a NaN
    beyond its own windows. Gradients that are routed go the other way, to all the positions that are not yet complete.
    """
    DEPTH: tl.constexpr = SPEC.walk_axis
    tensors = (src, dst, src_winners, dst_winners, flag)
    threads, _, walk_length, _ = fetch(scalars, static(SPEC.totals), SPEC.wide)
    stretches = fetch(scalars, static(SPEC.axes[DEPTH].block_count), SPEC.wide)
    program, stretch = divide(tl.program_id(0).to(threads.dtype), stretches)
    first = first_block(program, scalars, SPEC)
    positions = locate(first, tl.arange(0, SPEC.height), threads, scalars, SPEC.width == 1, SPEC)
    origins, limits = bounds(positions, threads * 0, scalars, SPEC)
    source = fetch(scalars, static(SPEC.axes[DEPTH].windows), SPEC.wide)[0]

    TILES: tl.constexpr = SPEC.results * SPEC.fields
    ROUTES: tl.constexpr = SPEC.reduction == "max_grad"
    kept = void(src, SPEC) * static(1 if ROUTES else SPEC.walk_taps)
    position = stretch * walk_length
    end = tl.minimum(position + walk_length, fetch(scalars, static(SPEC.sizes), SPEC.wide)[DEPTH])
    start, stop = _depths(position, scalars, SPEC)
    depth = tl.maximum(start, 0)
    # Were the loops nested the other way round, the compiler would copy all that is kept at every step.
    while position < end:
        cells = replaced(origins, DEPTH, depth)
        if ROUTES:
            kept = kept[TILES:] + void(src, SPEC)[:TILES]
            if depth < source:
                oldest = replaced(positions, DEPTH, position + depth + 1 - stop)
                kept = extended(kept, depth, tensors, oldest, cells, limits, scalars, SPEC)
        else:
            newest = void(src, SPEC)
            if depth < source:
                newest = read(tensors, cells, limits, scalars, SPEC)
            kept = newest + combined(
                kept[: len(kept) - TILES], newest * static(SPEC.walk_taps - 1), depth - 1, SPEC.in_order, SPEC
            )
        depth += 1
        while (stop <= depth) & (position < end):
            part = kept[:TILES] if ROUTES else _latest(kept, stop - start, SPEC)
            finish(part, tensors, first, position, replaced(positions, DEPTH, position), origins, limits, scalars, SPEC)
            position += 1
            start, stop = _depths(position, scalars, SPEC)


@device_function
def _depths(position: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    if SPEC.walks_whole_windows:
        values = fetch(scalars, static(SPEC.axes[SPEC.walk_axis].windows), SPEC.wide)
        depths = position * values[1] + values[2], position * values[1] + values[3]
    else:
        depths = window(position, scalars, static(SPEC.axes[SPEC.walk_axis].windows), 1, SPEC.wide)
    return depths


@device_function
def _latest(kept: tl.tuple, count: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of the `count` newest depths."""
    TILES: tl.constexpr = len(kept) // SPEC.walk_taps
    part = []
    for i in tl.static_range(TILES):
        if SPEC.walks_whole_windows:
            tile = kept[len(kept) - TILES + i]
        else:
            tile = tl.where(count > 0, kept[i], 0)
            for age in tl.static_range(1, static(SPEC.walk_taps)):
                tile = tl.where(count > age, kept[age * TILES + i], tile)
        part += [tile]
    return part
