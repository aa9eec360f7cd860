"""For cells that are routed from few windows: it writes zeros, and then visits only the cells that won."""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import bounds, device_function, divide, fetch, locate, number, static, window
from flagpool._kernels.memory import as_index, offset_of
from flagpool._kernels.reductions.winners import forward_windows
from flagpool._kernels.traversals.gather import collected


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """A program zeroes a slab of a dense dst. While that is still in the cache, it visits the windows that reach it.

    A thread finds the cell that its window's winner names, and gathers that cell's whole gradient. Windows that name
    one cell all write the same bits, so nothing needs atomics.
    """
    threads = number(scalars, static(SPEC.tile.threads), SPEC.wide)
    start = tl.program_id(0).to(threads.dtype) * SPEC.traversal.slab
    stop = tl.minimum(start + SPEC.traversal.slab, number(scalars, static(SPEC.traversal.cells), SPEC.wide))
    cells, zeros = start + tl.arange(0, SPEC.traversal.slab), tl.full([SPEC.traversal.slab], 0, tl.float32)
    if start + SPEC.traversal.slab == stop:  # a mask would rule out vectors
        tl.store(tensors.dst + cells, zeros)
    else:
        tl.store(tensors.dst + cells, zeros, mask=cells < stop)
    tl.debug_barrier()

    first, end = _windows_of_line(start, scalars, SPEC)[0], _windows_of_line(stop - 1, scalars, SPEC)[1]
    while first < end:
        windows = locate(first, tl.arange(0, SPEC.tile.height), threads, scalars, True, SPEC)
        positions = _named_cells(tensors.src_winners, windows, scalars, SPEC)
        origins, limits = bounds(positions, threads * 0, scalars, SPEC)
        part = collected(tensors, positions, origins, limits, scalars, SPEC)
        strides = fetch(scalars, static(SPEC.memory.strides.dst), SPEC.wide)
        cell = offset_of(positions, strides, static(SPEC.memory.strides.dst), SPEC)
        tl.store(tensors.dst + cell, part[0], mask=(cell >= start) & (cell < stop))
        first += SPEC.tile.height


@device_function
def _windows_of_line(cell: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The range of windows that reach a cell's line: its position along the outermost pooled axis."""
    A: tl.constexpr = SPEC.traversal.axis
    line_cells, line_windows = fetch(scalars, static(SPEC.traversal.line), SPEC.wide)
    size = fetch(scalars, static(SPEC.memory.sizes), SPEC.wide)[A]
    source = number(scalars, static(SPEC.axes[A].windows), SPEC.wide)
    line = cell // line_cells
    start, stop = window(line % size, scalars, static(SPEC.axes[A].windows), SPEC.wide)
    before = line // size * source
    return (before + tl.minimum(start, source)) * line_windows, (before + stop) * line_windows


@device_function
def _named_cells(winners: tl.tensor, windows: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """A winner that names no cell is clamped to one, whose right gradient is then written once more."""
    strides = fetch(scalars, static(SPEC.memory.strides.src_winners), SPEC.wide)
    winner = as_index(
        tl.load(winners + offset_of(windows, strides, static(SPEC.memory.strides.src_winners), SPEC)), strides[0]
    )
    sizes = fetch(scalars, static(SPEC.memory.sizes), SPEC.wide)
    strides = fetch(scalars, static(SPEC.winners.index_strides), SPEC.wide)
    divisors, positions = fetch(scalars, static(SPEC.traversal.index_strides), SPEC.wide), []
    EACH: tl.constexpr = len(divisors) // len(windows)
    for a in tl.static_range(len(windows)):
        position = windows[a]
        if SPEC.axes[a].step == 0:
            position, _ = divide(winner, divisors[a * EACH : (a + 1) * EACH])
        winner -= position * strides[a]
        if SPEC.axes[a].adds_offset:
            step, start = forward_windows(scalars, a, SPEC)
            position = windows[a] * step + start + position * SPEC.axes[a].offset_unit
        positions += [tl.minimum(tl.maximum(position, 0), sizes[a] - 1)]
    return positions
