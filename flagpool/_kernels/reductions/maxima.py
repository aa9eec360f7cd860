"""The reduction `max`. A partial result is a value and, if winners are kept, its winner.

ATen scans a window in order. The first maximum wins, unless there is a NaN: then the last NaN wins. Padding has the
lowest value, so it can only tie. After the real cells it loses that tie by itself; before them it is made to.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, every, static
from flagpool._kernels.memory import load
from flagpool._kernels.ptx import larger_by_rank, larger_cell, larger_value, opaque
from flagpool._kernels.reductions.code import Code
from flagpool._kernels.reductions.winners import input_base, output_base, table
from flagpool._kernels.sharing import beside_a_stack, stacked, unstacked, whole_windows


@device_function
def _identity(value: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    HIGHEST: tl.constexpr = 2**63 - 1 if SPEC.wide else 2**31 - 1
    return [value] + [tl.full(value.shape, HIGHEST, tl.int64 if SPEC.wide else tl.int32)] * static(
        SPEC.reduction.fields - 1
    )


@device_function
def _maxima(tensors: Tensors, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """For each position of the block, its window's maximum."""
    values, earlier = load(tensors, origins, limits, scalars, SPEC)
    winners = table(scalars, static(SPEC.winners.of_inputs), SPEC) if SPEC.winners.are_kept else values
    if SPEC.winners.are_read:
        totals = []
        for i in tl.static_range(len(winners)):
            totals += [earlier[i] + winners[i]]
        winners = totals
    for s in tl.static_range(len(SPEC.block.stages)):
        origin = origins[SPEC.block.stages[s].axis]
        values, winners = _staged(values, winners, origin, static(SPEC.block.stages[s]), SPEC)
    if SPEC.winners.are_kept:
        base, part = input_base(origins, scalars, SPEC), []
        for i in tl.static_range(len(values)):
            part += [values[i], tl.broadcast_to(winners[i] + base, values[i].shape)]
        values = part
    return values


@device_function
def _staged(
    values: tl.tuple, winners: tl.tuple, origin: tl.tensor, STAGE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    OLD: tl.constexpr = len(values)
    inside = tl.full([], 0, origin.dtype)
    for i in tl.static_range(len(STAGE.groups)):
        best, winner = values[STAGE.groups[i][0]], winners[STAGE.groups[i][0]]
        for j in tl.static_range(1, len(STAGE.groups[i])):
            later, its_winner = values[STAGE.groups[i][j]], winners[STAGE.groups[i][j]]
            if not SPEC.winners.are_kept:
                best = larger_value(best, later, SPEC.ptx)
            else:
                end = inside
                if len(STAGE.ends) > 0 and STAGE.ends[STAGE.groups[i][j - 1]] < 0:
                    end = origin + STAGE.ends[STAGE.groups[i][j - 1]]
                if SPEC.reduction.in_order:
                    best, winner = larger_cell(best, winner, later, its_winner, end, SPEC.ptx)
                else:
                    best, winner = _larger_in_any_order(best, winner, later, its_winner, end)
        values, winners = values + [best], winners + [winner]
    return values[OLD:], winners[OLD:]


@device_function
def _larger_in_any_order(
    best: tl.tensor, winner: tl.tensor, value: tl.tensor, its_winner: tl.tensor, end: tl.tensor
) -> tl.tuple:
    wins = (value > best) | ((value == best) & (its_winner < winner))
    wins = wins | ((value != value) & ((best == best) | (its_winner > winner))) | (end < 0)
    return tl.where(wins, value, best), tl.where(wins, its_winner, winner)


@device_function
def _larger(left: tl.tuple, right: tl.tuple, end: tl.tensor, IN_ORDER: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The maxima of two parts of the same windows. The left one holds no real cell if its `end` is negative."""
    part = []
    for i in tl.static_range(0, len(left), static(SPEC.reduction.fields)):
        if not SPEC.winners.are_kept:
            part += [larger_value(left[i], right[i], SPEC.ptx)]
        elif IN_ORDER:
            part += larger_cell(left[i], left[i + 1], right[i], right[i + 1], end, SPEC.ptx)
        else:
            part += _larger_in_any_order(left[i], left[i + 1], right[i], right[i + 1], end)
    return part


@device_function
def _largest_of_lanes(part: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The maxima over the middle axis of [blocks, lanes, planes] tiles."""
    LAST_PLACE: tl.constexpr = -(2**63) if SPEC.wide else -(2**31)
    merged = []
    for i in tl.static_range(0, len(part), 2):
        value, winner = part[i], part[i + 1]
        is_nan = value != value
        plain = tl.where(is_nan, SPEC.reduction.identity, value)
        is_top = plain == tl.max(plain, 1, keep_dims=True)
        rank = tl.where(is_nan, winner, tl.where(is_top, -1 - winner, LAST_PLACE))  # only NaNs reach zero
        top = tl.max(rank, 1)
        best = tl.max(tl.where(rank == top[:, None, :], plain, SPEC.reduction.identity), 1)  # keeps the sign of a zero
        if value.dtype.is_floating():
            best = tl.where(top >= 0, float("nan"), best)
        merged += [best, tl.where(top >= 0, top, -1 - top)]
    return merged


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
    A: tl.constexpr = SPEC.sharing.axis
    if A >= 0:
        runs = stacked(part, SPEC.reduction.fields, SPEC)
        if SPEC.reduction.shares_in_order:
            runs = whole_windows(runs, origins[A], _larger, scalars, SPEC)
        else:
            runs = _ranked(runs[0], runs[1], beside_a_stack((origins[A] >= 0) & (origins[A] < limits[A])), SPEC)
            value, rank = whole_windows(runs, origins[A], _first_of_the_largest, scalars, SPEC)
            runs = _unranked(value, rank)
        part = unstacked(runs, SPEC)
    return part


@device_function
def _ranked(value: tl.tensor, winner: tl.tensor, is_real: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """In this form the least rank settles every tie, in any order. A NaN is an infinity with a negative rank."""
    rank = tl.where(is_real, winner, 2**63 - 1 if SPEC.wide else 2**31 - 1)
    if value.dtype.is_floating():
        value, rank = tl.where(value != value, float("inf"), value), tl.where(value != value, ~rank, rank)
    return value, rank


@device_function
def _unranked(value: tl.tensor, rank: tl.tensor) -> tl.tuple:
    if value.dtype.is_floating():
        is_nan = (rank < 0) & (value > 0)  # a dilated window of nothing but padding can have a negative winner too
        value, rank = tl.where(is_nan, float("nan"), value), tl.where(is_nan, ~rank, rank)
    return value, rank


@device_function
def _first_of_the_largest(
    left: tl.tuple, right: tl.tuple, end: tl.tensor, IN_ORDER: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    return larger_by_rank(left[0], left[1], right[0], right[1], SPEC.ptx)


@device_function
def _project(part: tl.tuple, tensors: Tensors, positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    stored = []
    if SPEC.winners.are_written:
        base, taken = output_base(positions, scalars, SPEC), table(scalars, static(SPEC.winners.of_outputs), SPEC)
        for i in tl.static_range(static(SPEC.block.results)):
            stored += [opaque(part[2 * i + 1] - base - taken[i], SPEC.ptx)]
    return every(part, 0, SPEC.reduction.fields), stored


MAX = Code(
    identity=_identity, project=_project, read=_maxima, join=_larger, across_lanes=_largest_of_lanes, complete=_complete
)
