"""Passes partial results between the threads of a tile, through shared memory.

A block's results are first stacked, into one tile of [outer, height, width, inner] for each field. Triton's compile
time grows with the square of a kernel's operations, and a step then takes one for the whole block.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function, every, number, static
from flagpool._kernels.memory import joined, split


@device_function
def stacked(part: tl.tuple, FIELDS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Four results lie side by side, so that a thread moves them as a vector, and no two vectors meet in a bank."""
    COUNT: tl.constexpr = SPEC.sharing.stacked
    INNER: tl.constexpr = 1 if SPEC.tile.width > 1 else 4 if COUNT > 4 else COUNT
    stacks = []
    for field in tl.static_range(FIELDS):
        tiles = every(part, field, len(part) // SPEC.block.results) * 2
        stack = joined(tiles[:COUNT]) if COUNT > 1 else tiles[0]
        stack = tl.reshape(stack, [SPEC.tile.height, SPEC.tile.width, COUNT // INNER, INNER])
        stacks += [tl.permute(stack, (2, 0, 1, 3))]
    return stacks


@device_function
def unstacked(stacks: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    COUNT: tl.constexpr = SPEC.sharing.stacked
    fields, part = [], []
    for field in tl.static_range(len(stacks)):
        stack = tl.permute(stacks[field], (1, 2, 0, 3))
        if COUNT > 1:
            fields += [split(tl.reshape(stack, [SPEC.tile.height, SPEC.tile.width, COUNT]), COUNT)]
        else:
            fields += [[tl.reshape(stack, [SPEC.tile.height, SPEC.tile.width])]]
    for i in tl.static_range(SPEC.block.results * len(stacks)):
        part += [fields[i % len(stacks)][i // len(stacks)]]
    return part


@device_function
def beside_a_stack(tile: tl.tensor) -> tl.tensor:
    """What a thread has once for its whole block."""
    return tile[None, :, :, None]


@device_function
def from_later_threads(stacks: tl.tuple, ROUND: tl.constexpr, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The stacks of the threads so many taps on, for one shift or two. The last rows of a tile get the very last's.

    The gather is flat, because Triton would otherwise squeeze its axis into one warp.
    """
    OUTER: tl.constexpr = stacks[0].shape[0]
    INNER: tl.constexpr = stacks[0].shape[3]
    HEIGHT: tl.constexpr = SPEC.tile.height
    WIDTH: tl.constexpr = SPEC.tile.width
    SIZE: tl.constexpr = OUTER * HEIGHT * WIDTH * INNER
    MANY: tl.constexpr = len(ROUND.shifts)
    unit, row = number(scalars, static(SPEC.sharing.unit), SPEC.wide).to(tl.int32), tl.arange(0, HEIGHT)[None, :]
    shift = (ROUND.shifts[0] + tl.arange(0, MANY)[:, None] * (ROUND.shifts[MANY - 1] - ROUND.shifts[0])) * unit
    row += tl.minimum(shift, SPEC.tile.blocks - 1 - row % SPEC.tile.blocks)
    index = tl.arange(0, OUTER)[None, :, None] * HEIGHT + row[:, None, :]
    index = (index[:, :, :, None] * WIDTH + tl.arange(0, WIDTH))[:, :, :, :, None] * INNER + tl.arange(0, INNER)
    nearer, further = [], []
    for field in tl.static_range(len(stacks)):
        flat = tl.gather(tl.reshape(stacks[field], [SIZE]), tl.reshape(index, [MANY * SIZE]), 0)
        if MANY == 1:
            nearer += [tl.reshape(flat, stacks[0].shape)]
        else:
            first, second = tl.split(tl.permute(tl.reshape(flat, index.shape), (1, 2, 3, 4, 0)))
            nearer, further = nearer + [first], further + [second]
    return nearer, further


@device_function
def whole_windows(
    run: tl.tuple, cell: tl.tensor, JOIN: tl.constexpr, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """From the stacks of each thread's own cell. In each round its run of cells grows by those of later threads."""
    ROUNDS: tl.constexpr = SPEC.sharing.rounds
    cell, ends = beside_a_stack(cell), []
    for r in tl.static_range(len(ROUNDS)):
        later = from_later_threads(run, static(ROUNDS[r]), scalars, SPEC)
        for i in tl.static_range(len(ROUNDS[r].shifts)):
            if i == 1 and ROUNDS[r].fetches_an_end:
                ends = JOIN(later[i], ends, cell, True, SPEC) if len(ends) > 0 else later[i]
            else:
                run = JOIN(
                    run, later[i], cell + (ROUNDS[r].shifts[i] - 1) * SPEC.axes[SPEC.sharing.axis].gap, True, SPEC
                )
    return JOIN(run, ends, cell, True, SPEC) if len(ends) > 0 else run
