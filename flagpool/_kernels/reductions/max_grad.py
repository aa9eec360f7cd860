"""The reduction `max_grad`: each position sums the gradients of the windows that it won.

A winner is only ever compared, so no value of one can reach a bad address.

A pass over the outer axes sends a gradient to a row, and hands on what is left of its winner. All the gradients that
reach one place have the same leftover, since each names the maximum of the same cells. Hand-made indices need not.
So a partial result is a sum, then the least leftover, and where they are to be checked, the greatest.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function, divide, fetch, static
from flagpool._kernels.memory import from_later_rows, load
from flagpool._kernels.ptx import added_if, opaque
from flagpool._kernels.reductions.winners import input_base, output_base, table


@device_function
def routed(
    part: tl.tuple,
    tensors: tl.tuple,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Adds the gradients of some more windows to the partial results of a block."""
    gradients, stored = load(tensors, origins, limits, scalars, SPEC)
    base = output_base(origins, scalars, SPEC) - input_base(positions, scalars, SPEC)
    taken, own = table(scalars, static(SPEC.output_winners), SPEC), table(scalars, static(SPEC.input_winners), SPEC)
    rotation, winners = fetch(scalars, static(SPEC.rotation), SPEC.wide), []
    for i in tl.static_range(len(stored)):
        winner = stored[i]
        if len(SPEC.rotation.indices) > 0:
            top, rest = divide(winner, rotation[1:])
            winner = rest * rotation[0] + top
        winner += base + taken[i]
        if SPEC.fields > 1:  # a gradient of zero stands for none, and its winner means nothing
            winner = tl.where(gradients[i] != 0, winner, -1)
        winners += [winner]
    bound = fetch(scalars, static(SPEC.leftover), SPEC.wide)[0]
    return _offered(part, gradients, winners, own, bound, static(SPEC.reduce_stages[0]), SPEC.fields, SPEC.ptx)


@device_function
def _offered(
    part: tl.tuple,
    gradients: tl.tuple,
    winners: tl.tuple,
    own: tl.tuple,
    bound: tl.tensor,
    STAGE: tl.constexpr,
    FIELDS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    UNSIGNED: tl.constexpr = tl.uint64 if bound.dtype == tl.int64 else tl.uint32
    bound, grown = bound.to(UNSIGNED), []
    for i in tl.static_range(len(own)):
        total = part[FIELDS * i]
        if FIELDS > 1:
            least, greatest = part[FIELDS * i + 1], part[FIELDS * i + FIELDS - 1]
        for j in tl.static_range(len(STAGE.groups[i])):
            gradient, winner = gradients[STAGE.groups[i][j]], winners[STAGE.groups[i][j]]
            if FIELDS > 1:
                leftover = (winner - own[i]).to(UNSIGNED)
                total, least = added_if(total, gradient, leftover, bound, False, PTX), tl.minimum(least, leftover)
                if FIELDS > 2:
                    greatest = tl.where(leftover < bound, tl.maximum(greatest, leftover), greatest)
            else:
                total = added_if(total, gradient, winner, own[i], True, PTX)
        grown += [total] if FIELDS == 1 else [total, least] if FIELDS == 2 else [total, least, greatest]
    return grown


@device_function
def check(flag: tl.tensor, part: tl.tuple) -> None:
    """Raises the flag if gradients with different leftovers were added."""
    disagree = part[1] < part[2]
    for i in tl.static_range(3, len(part), 3):
        disagree |= part[i + 1] < part[i + 2]
    _raise(flag, disagree)


@device_function
def _raise(flag: tl.tensor, where: tl.tensor) -> None:
    tl.store(flag + tl.full(where.shape, 0, tl.int32), 1, mask=where)


@device_function
def shared_gradients(
    part: tl.tuple, flag: tl.tensor, position: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Moves each thread's gradient to the thread of its winner, by the steps of `shared_maxima` in reverse.

    A gradient travels with its winner, counted from the start of the window of the thread that holds it. It has
    arrived when that names the last tap. Returns each sum with its leftover.
    """
    GAP: tl.constexpr = SPEC.axes[SPEC.shared_axis].gap
    taps, unit, length = fetch(scalars, static(SPEC.sharing), SPEC.wide)
    _, cell, tap = fetch(scalars, static(SPEC.leftover), SPEC.wide)
    moving = []
    for i in tl.static_range(0, len(part), static(SPEC.fields)):
        gradient, winner = part[i], part[i + 1].to(taps.dtype)
        if SPEC.fields > 2:  # an index, which may lie outside its window
            winner -= (position - (taps - 1) * GAP) * cell
            gradient = tl.where((winner >= 0) & (winner < taps * tap), gradient, 0.0)
        moving += [gradient, winner]

    row = (tl.arange(0, SPEC.height) % SPEC.program_blocks)[:, None]
    disagree = tl.full([SPEC.height, SPEC.width], 0, tl.int1)
    shift = taps - length
    while length > 0:
        later, moved, near = from_later_rows(moving, shift * unit, 2, SPEC), [], (taps - length) * tap
        for i in tl.static_range(0, len(moving), 2):
            stays = (moving[i + 1] >= near) & (moving[i] != 0)
            arrives, winner = later[i + 1] < near, later[i + 1] + shift * tap
            if SPEC.fields > 2:
                arrives &= (later[i] != 0) & (row + shift * unit < SPEC.program_blocks)
                disagree |= stays & arrives & (winner != moving[i + 1])
            gradient = tl.where(stays, moving[i], 0.0)
            moved += [tl.where(arrives, gradient + later[i], gradient), tl.where(stays, moving[i + 1], winner)]
        moving = moved
        length //= 2
        shift = length

    arrived = []
    for i in tl.static_range(0, len(moving), 2):
        gradient, leftover = moving[i], opaque(moving[i + 1] - (taps - 1) * tap, SPEC.ptx)
        if SPEC.fields > 2:  # an index may lie between two taps, or beside its window along another axis
            gradient = tl.where(leftover < (cell if SPEC.writes_winners else 1), gradient, 0.0)
        arrived += [gradient, leftover]
    if SPEC.fields > 2:
        _raise(flag, disagree)
    return arrived
