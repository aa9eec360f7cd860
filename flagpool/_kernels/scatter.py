"""The backward of a max with few windows: it writes zeros, and then visits only the cells that won."""

import triton.language as tl

from flagpool._kernels.gather import gathered
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, kernel, locate, static, window
from flagpool._kernels.memory import as_index, offset_of
from flagpool._kernels.reductions.winners import forward_windows


@kernel
def scatter(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """A program zeroes a slab of a dense dst. While that is still in the cache, it visits the windows that reach it.

    A thread finds the cell that its window's winner names, and gathers that cell's whole gradient. Windows that name
    one cell all write the same bits, so nothing needs atomics.
    """
    threads = fetch(scalars, static(SPEC.totals), SPEC.wide)[0]
    start = tl.program_id(0).to(threads.dtype) * SPEC.slab
    stop = tl.minimum(start + SPEC.slab, fetch(scalars, static(SPEC.slabs), SPEC.wide)[0])
    cells, zeros = start + tl.arange(0, SPEC.slab), tl.full([SPEC.slab], 0, tl.float32)
    if start + SPEC.slab == stop:  # a mask would rule out vectors
        tl.store(dst + cells, zeros)
    else:
        tl.store(dst + cells, zeros, mask=cells < stop)
    tl.debug_barrier()

    first, end = _windows_of_line(start, scalars, SPEC)[0], _windows_of_line(stop - 1, scalars, SPEC)[1]
    while first < end:
        windows = locate(first, tl.arange(0, SPEC.height), threads, scalars, True, SPEC)
        positions = _named_cells(src_winners, windows, scalars, SPEC)
        origins, limits = bounds(positions, threads * 0, scalars, SPEC)
        part = gathered((src, dst, src_winners, dst_winners, flag), positions, origins, limits, scalars, SPEC)
        strides = fetch(scalars, static(SPEC.strides[1]), SPEC.wide)
        cell = offset_of(positions, strides, static(SPEC.strides[1]), SPEC.ptx)
        tl.store(dst + cell, part[0], mask=(cell >= start) & (cell < stop))
        first += SPEC.height


@device_function
def _windows_of_line(cell: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The range of windows that reach a cell's line: its position along the outermost pooled axis."""
    A: tl.constexpr = SPEC.slab_axis
    line_cells, line_windows = fetch(scalars, static(SPEC.slabs), SPEC.wide)[1:3]
    size = fetch(scalars, static(SPEC.sizes), SPEC.wide)[A]
    source = fetch(scalars, static(SPEC.axes[A].windows), SPEC.wide)[0]
    line = cell // line_cells
    start, stop = window(line % size, scalars, static(SPEC.axes[A].windows), 1, SPEC.wide)
    before = line // size * source
    return (before + tl.minimum(start, source)) * line_windows, (before + stop) * line_windows


@device_function
def _named_cells(winners: tl.tensor, windows: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """A winner that names no cell is clamped to one, whose right gradient is then written once more."""
    strides = fetch(scalars, static(SPEC.strides[2]), SPEC.wide)
    winner = as_index(tl.load(winners + offset_of(windows, strides, static(SPEC.strides[2]), SPEC.ptx)), strides[0])
    sizes = fetch(scalars, static(SPEC.sizes), SPEC.wide)
    strides = fetch(scalars, static(SPEC.index_strides), SPEC.wide)
    divisors, positions = fetch(scalars, static(SPEC.slabs), SPEC.wide)[3:], []
    EACH: tl.constexpr = len(divisors) // len(windows)
    for a in tl.static_range(len(windows)):
        position = windows[a]
        if SPEC.axes[a].step == 0:
            position, _ = divide(winner, divisors[a * EACH : (a + 1) * EACH])
        winner -= position * strides[a]
        if SPEC.axes[a].winners == "offset":
            step, start = forward_windows(scalars, a, SPEC)
            position = windows[a] * step + start + position * SPEC.axes[a].offset_unit
        positions += [tl.minimum(tl.maximum(position, 0), sizes[a] - 1)]
    return positions
