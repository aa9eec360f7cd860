"""The backward of a max with few windows: `fill` writes zeros, and `scatter` then visits only the cells that won."""

import triton.language as tl

from flagpool._kernels.gather import gathered
from flagpool._kernels.indexing import bounds, dot, fetch, kernel, locate, static
from flagpool._kernels.memory import as_index
from flagpool._kernels.reductions.winners import forward_windows


@kernel
def fill(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Zeroes a dense dst, or else the flag."""
    count = fetch(scalars, static(SPEC.totals), SPEC.wide)[0]
    first = tl.program_id(0).to(count.dtype) * SPEC.height
    cells = first + tl.arange(0, SPEC.height)
    tensor = dst if len(SPEC.strides) > 0 else flag
    zeros = tl.full([SPEC.height], 0, tl.float32)
    if first + SPEC.height <= count:  # a mask would rule out vectors
        tl.store(tensor + cells, zeros)
    else:
        tl.store(tensor + cells, zeros, mask=cells < count)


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
    """A thread for each window finds the cell that its winner names, and gathers that cell's whole gradient.

    Windows that name one cell all write the same bits, so nothing needs atomics. A winner that names no cell is
    clamped to one, whose right gradient is then written once more.
    """
    threads = fetch(scalars, static(SPEC.totals), SPEC.wide)[0]
    first = tl.program_id(0).to(threads.dtype) * SPEC.height
    windows = locate(first, tl.arange(0, SPEC.height), threads, scalars, True, SPEC)
    winner = as_index(tl.load(src_winners + dot(windows, fetch(scalars, static(SPEC.strides[2]), SPEC.wide))), threads)
    sizes, strides = (
        fetch(scalars, static(SPEC.sizes), SPEC.wide),
        fetch(scalars, static(SPEC.index_strides), SPEC.wide),
    )

    positions = []
    for a in tl.static_range(len(windows)):
        position = windows[a]
        if SPEC.axes[a].step == 0:
            position = winner // tl.maximum(strides[a], 1)
        winner -= position * strides[a]
        if SPEC.axes[a].winners == "offset":
            step, start = forward_windows(scalars, a, SPEC)
            position = windows[a] * step + start + position * SPEC.axes[a].offset_unit
        positions += [tl.minimum(tl.maximum(position, 0), sizes[a] - 1)]

    origins, limits = bounds(positions, threads * 0, scalars, SPEC)
    part = gathered((src, dst, src_winners, dst_winners, flag), positions, origins, limits, scalars, SPEC)
    tl.store(dst + dot(positions, fetch(scalars, static(SPEC.strides[1]), SPEC.wide)), part[0])
