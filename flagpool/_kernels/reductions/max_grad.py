"""The reduction `max_grad`: each position sums the gradients of the windows that it won.

A winner is only ever compared, so no value of one can reach a bad address.

A pass over the outer axes sends a gradient to a row, and hands on what is left of its winner. All the gradients that
reach one place have the same leftover, since each names the maximum of the same cells. Hand-made indices need not.
So a partial result is a sum, then the least leftover, and where they are to be checked, the greatest.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, divide, every, fetch, static
from flagpool._kernels.memory import from_later_rows, load
from flagpool._kernels.ptx import added_if, opaque
from flagpool._kernels.reductions.code import Code
from flagpool._kernels.reductions.winners import input_base, output_base, table


@device_function
def _identity(zero: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    HIGHEST: tl.constexpr = 2**63 - 1 if SPEC.wide else 2**31 - 1
    UNSIGNED: tl.constexpr = tl.uint64 if SPEC.wide else tl.uint32
    fields = [zero, tl.full(zero.shape, HIGHEST, UNSIGNED), tl.full(zero.shape, 0, UNSIGNED)]
    return fields[: SPEC.reduction.fields]


@device_function
def _routed(
    part: tl.tuple,
    end: tl.tensor,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Adds the gradients of some more windows to the partial results of a block."""
    gradients, stored = load(tensors, origins, limits, scalars, SPEC)
    base = output_base(origins, scalars, SPEC) - input_base(positions, scalars, SPEC)
    taken, own = (
        table(scalars, static(SPEC.winners.of_outputs), SPEC),
        table(scalars, static(SPEC.winners.of_inputs), SPEC),
    )
    rotation, winners = fetch(scalars, static(SPEC.winners.rotation), SPEC.wide), []
    for i in tl.static_range(len(stored)):
        winner = stored[i]
        if len(SPEC.winners.rotation.indices) > 0:
            top, rest = divide(winner, rotation[1:])
            winner = rest * rotation[0] + top
        winner += base + taken[i]
        if SPEC.winners.are_kept:  # a gradient of zero stands for none, and its winner means nothing
            winner = tl.where(gradients[i] != 0, winner, -1)
        winners += [winner]
    bound = fetch(scalars, static(SPEC.winners.leftover), SPEC.wide)[0]
    return _offered(part, gradients, winners, own, bound, static(SPEC.block.stages[0]), SPEC)


@device_function
def _offered(
    part: tl.tuple,
    gradients: tl.tuple,
    winners: tl.tuple,
    own: tl.tuple,
    bound: tl.tensor,
    STAGE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    FIELDS: tl.constexpr = SPEC.reduction.fields
    KEEPS: tl.constexpr = SPEC.winners.are_kept
    CHECKS: tl.constexpr = SPEC.winners.are_checked
    PTX: tl.constexpr = SPEC.ptx
    UNSIGNED: tl.constexpr = tl.uint64 if bound.dtype == tl.int64 else tl.uint32
    bound, grown = bound.to(UNSIGNED), []
    for i in tl.static_range(len(own)):
        total = part[FIELDS * i]
        if KEEPS:
            least, greatest = part[FIELDS * i + 1], part[FIELDS * i + FIELDS - 1]
        for j in tl.static_range(len(STAGE.groups[i])):
            gradient, winner = gradients[STAGE.groups[i][j]], winners[STAGE.groups[i][j]]
            if KEEPS:
                leftover = (winner - own[i]).to(UNSIGNED)
                total, least = added_if(total, gradient, leftover, bound, False, PTX), tl.minimum(least, leftover)
                if CHECKS:
                    greatest = tl.where(leftover < bound, tl.maximum(greatest, leftover), greatest)
            else:
                total = added_if(total, gradient, winner, own[i], True, PTX)
        grown += [total, least, greatest] if CHECKS else [total, least] if KEEPS else [total]
    return grown


@device_function
def _complete(
    part: tl.tuple,
    tensors: Tensors,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    if SPEC.winners.are_checked:
        _check(tensors.flag, part)
    if SPEC.sharing.axis >= 0:
        part = _shared(part, tensors.flag, positions[SPEC.sharing.axis], scalars, SPEC)
    return part


@device_function
def _project(part: tl.tuple, tensors: Tensors, positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Each sum, and its leftover."""
    EACH: tl.constexpr = len(part) // SPEC.block.results
    return every(part, 0, EACH), every(part, 1, EACH)


@device_function
def _check(flag: tl.tensor, part: tl.tuple) -> None:
    """Raises the flag if gradients with different leftovers were added."""
    disagree = part[1] < part[2]
    for i in tl.static_range(3, len(part), 3):
        disagree |= part[i + 1] < part[i + 2]
    _raise(flag, disagree)


@device_function
def _raise(flag: tl.tensor, where: tl.tensor) -> None:
    tl.store(flag + tl.full(where.shape, 0, tl.int32), 1, mask=where)


@device_function
def _shared(part: tl.tuple, flag: tl.tensor, position: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Moves each thread's gradient to the thread of its winner, by the steps of a shared maximum in reverse.

    A gradient travels with its winner, counted from the start of the window of the thread that holds it. It has
    arrived when that names the last tap. Returns each sum with its leftover.
    """
    GAP: tl.constexpr = SPEC.axes[SPEC.sharing.axis].gap
    taps, unit, length = fetch(scalars, static(SPEC.sharing.numbers), SPEC.wide)
    _, cell, tap = fetch(scalars, static(SPEC.winners.leftover), SPEC.wide)
    moving = []
    for i in tl.static_range(0, len(part), static(SPEC.reduction.fields)):
        gradient, winner = part[i], part[i + 1].to(taps.dtype)
        if SPEC.winners.are_checked:  # an index, which may lie outside its window
            winner -= (position - (taps - 1) * GAP) * cell
            gradient = tl.where((winner >= 0) & (winner < taps * tap), gradient, 0.0)
        moving += [gradient, winner]

    row = (tl.arange(0, SPEC.tile.height) % SPEC.tile.blocks)[:, None]
    disagree = tl.full([SPEC.tile.height, SPEC.tile.width], 0, tl.int1)
    shift = taps - length
    while length > 0:
        later, moved, near = from_later_rows(moving, shift * unit, 2, SPEC), [], (taps - length) * tap
        for i in tl.static_range(0, len(moving), 2):
            stays = (moving[i + 1] >= near) & (moving[i] != 0)
            arrives, winner = later[i + 1] < near, later[i + 1] + shift * tap
            if SPEC.winners.are_checked:
                arrives &= (later[i] != 0) & (row + shift * unit < SPEC.tile.blocks)
                disagree |= stays & arrives & (winner != moving[i + 1])
            gradient = tl.where(stays, moving[i], 0.0)
            moved += [tl.where(arrives, gradient + later[i], gradient), tl.where(stays, moving[i + 1], winner)]
        moving = moved
        length //= 2
        shift = length

    arrived = []
    for i in tl.static_range(0, len(moving), 2):
        gradient, leftover = moving[i], opaque(moving[i + 1] - (taps - 1) * tap, SPEC.ptx)
        if SPEC.winners.are_checked:  # an index may lie between two taps, or beside its window along another axis
            gradient = tl.where(leftover < (cell if SPEC.winners.are_written else 1), gradient, 0.0)
        arrived += [gradient, leftover]
    if SPEC.winners.are_checked:
        _raise(flag, disagree)
    return arrived


MAX_GRAD = Code(combine_along=tl.sum, identity=_identity, project=_project, extend=_routed, complete=_complete)
