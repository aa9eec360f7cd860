"""The general kernel: each thread gathers the windows of a small block of positions."""

import triton.language as tl

from flagpool._kernels.indexing import bounds, device_function, divide, fetch, kernel, locate, replaced, static
from flagpool._kernels.memory import whole_rows
from flagpool._kernels.ptx import fence
from flagpool._kernels.reductions.dispatch import across_lanes, combined, extended, finish, read, void


@kernel
def gather(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    _program((src, dst, src_winners, dst_winners, flag), tl.program_id(0), scalars, SPEC)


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
    """Lowers the flag."""
    tl.store(flag, 0)


@kernel
def redo(
    src: tl.tensor,
    dst: tl.tensor,
    src_winners: tl.tensor,
    dst_winners: tl.tensor,
    flag: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """`gather`, if a pass has raised the flag. Few programs share the work, so that finding it down costs little."""
    if tl.load(flag) != 0:
        programs = fetch(scalars, static(SPEC.totals), SPEC.wide)[3]
        program = tl.program_id(0).to(programs.dtype)
        while program < programs:
            _program((src, dst, src_winners, dst_winners, flag), program, scalars, SPEC)
            program += tl.num_programs(0)


@device_function
def _program(tensors: tl.tuple, program: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    threads = fetch(scalars, static(SPEC.totals), SPEC.wide)[0]
    first = first_block(program.to(threads.dtype), scalars, SPEC)
    row = tl.arange(0, SPEC.height)
    positions = locate(first, row // SPEC.lanes, threads, scalars, SPEC.width == 1, SPEC)
    origins, limits = bounds(positions, (row % SPEC.lanes)[:, None], scalars, SPEC)
    if SPEC.slide_axis >= 0:
        part = _slid(tensors, origins, limits, scalars, SPEC)
    else:
        part = gathered(tensors, positions, origins, limits, scalars, SPEC)
    if SPEC.lanes > 1:
        positions = locate(first, tl.arange(0, SPEC.height // SPEC.lanes), threads, scalars, SPEC.width == 1, SPEC)
        part = across_lanes(part, SPEC)
    finish(part, tensors, first, first, positions, origins, limits, scalars, SPEC)


@device_function
def first_block(program: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    return program * (whole_rows(scalars, SPEC) if SPEC.shared_axis >= 0 else SPEC.program_blocks)


@device_function
def gathered(
    tensors: tl.tuple, positions: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Small windows are unrolled. Others are covered in the iterations of a loop."""
    iterations = fetch(scalars, static(SPEC.totals), SPEC.wide)[2]
    part, iteration = void(tensors[0], SPEC), iterations * 0
    if SPEC.loops:
        while iteration < iterations:
            moved = _advanced(origins, iteration, scalars, SPEC)
            part = extended(part, iteration - 1, tensors, positions, moved, limits, scalars, SPEC)
            iteration += 1
    else:
        part = extended(part, iteration - 1, tensors, positions, origins, limits, scalars, SPEC)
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
def _slid(tensors: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """A block of long sliding windows, at a few operations each whatever their length (van Herk; Gil and Werman).

    Each is some of the block's first cells, a middle that all of them share, and some of its last cells. Every partial
    result lies inside its window, so a NaN stays there and nothing cancels.
    """
    A: tl.constexpr = SPEC.slide_axis
    BLOCK: tl.constexpr = SPEC.axes[A].block
    values = fetch(scalars, static(SPEC.axes[A].windows), SPEC.wide)
    start, length = origins[A], values[3] - values[2]
    real = length * 0  # as the end of a part that holds a real cell

    heads, tails = [], []
    for i in tl.static_range(BLOCK):
        heads += [read(tensors, replaced(origins, A, start + i), limits, scalars, SPEC)]
    for i in tl.static_range(BLOCK - 1):
        tails += [read(tensors, replaced(origins, A, start + length + i), limits, scalars, SPEC)]
    fence(SPEC.ptx)

    middle, done = heads[BLOCK - 1], length * 0 + BLOCK
    inside = replaced(limits, A, tl.minimum(limits[A], tl.maximum(start + length, 0)))
    while done < length:
        more = []
        for i in tl.static_range(static(SPEC.axes[A].span)):
            more += [read(tensors, replaced(origins, A, start + done + i), inside, scalars, SPEC)]
        fence(SPEC.ptx)
        for i in tl.static_range(len(more)):
            middle = combined(middle, more[i], start + done + i - 1, SPEC.in_order, SPEC)
        done += SPEC.axes[A].span

    suffixes = [middle]
    for i in tl.static_range(BLOCK - 2, -1, -1):
        suffixes = [combined(heads[i], suffixes[0], start + i, SPEC.in_order, SPEC)] + suffixes
    part, prefix = suffixes[0], tails[0]
    for i in tl.static_range(1, BLOCK):
        if i > 1:
            prefix = combined(prefix, tails[i - 1], real, SPEC.in_order, SPEC)
        part += combined(suffixes[i], prefix, real, SPEC.in_order, SPEC)
    return part
