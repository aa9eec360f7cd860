"""The reduction `max`. A partial result is a value and, if winners are kept, its winner.

ATen scans a window in order. The first maximum wins, unless there is a NaN: then the last NaN wins. Padding has the
lowest value, so it can only tie. After the real cells it loses that tie by itself; before them it is made to.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import device_function, every, fetch, static
from flagpool._kernels.memory import from_later_rows, load
from flagpool._kernels.ptx import larger_cell, larger_value, opaque
from flagpool._kernels.reductions.code import Code
from flagpool._kernels.reductions.winners import input_base, output_base, table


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
    if SPEC.sharing.axis >= 0:
        part = _shared(part, origins[SPEC.sharing.axis], limits[SPEC.sharing.axis], scalars, SPEC)
    return part


@device_function
def _shared(part: tl.tuple, cell: tl.tensor, limit: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The maximum of each thread's cell and those of the next threads. Runs double in length; the last two overlap."""
    taps, unit, _ = fetch(scalars, static(SPEC.sharing.numbers), SPEC.wide)
    if not SPEC.reduction.shares_in_order:
        HIGHEST: tl.constexpr = 2**63 - 1 if SPEC.wide else 2**31 - 1
        is_real, marked = (cell >= 0) & (cell < limit), []
        for i in tl.static_range(0, len(part), 2):
            marked += [part[i], tl.where(is_real, part[i + 1], HIGHEST)]
        part = marked
    length = taps * 0 + 1
    while length < taps:
        shift = tl.minimum(length, taps - length)
        end = cell + (length - 1) * SPEC.axes[SPEC.sharing.axis].gap
        later = from_later_rows(part, shift * unit, SPEC.reduction.fields, SPEC)
        part = _larger(part, later, end, SPEC.reduction.shares_in_order, SPEC)
        length += shift
    return part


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
