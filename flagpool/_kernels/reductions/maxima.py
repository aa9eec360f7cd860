"""The reduction `max`. A partial result is a value and, if `SPEC.fields` is 2, its winner.

ATen scans a window in order. The first maximum wins, unless there is a NaN: then the last NaN wins. Padding has the
lowest value, so it can only tie. After the real cells it loses that tie by itself; before them it is made to.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function, fetch, static
from flagpool._kernels.memory import from_later_rows, load
from flagpool._kernels.ptx import larger_cell, larger_value, opaque
from flagpool._kernels.reductions.winners import input_base, output_base, table


@device_function
def maxima(tensors: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """For each position of the block, its window's maximum."""
    values, earlier = load(tensors, origins, limits, scalars, SPEC)
    winners = table(scalars, static(SPEC.input_winners), SPEC) if SPEC.fields > 1 else values
    if SPEC.reads_winners:
        totals = []
        for i in tl.static_range(len(winners)):
            totals += [earlier[i] + winners[i]]
        winners = totals
    for s in tl.static_range(len(SPEC.reduce_stages)):
        origin = origins[SPEC.reduce_stages[s].axis]
        values, winners = _staged(values, winners, origin, static(SPEC.reduce_stages[s]), SPEC)
    if SPEC.fields > 1:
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
            if SPEC.fields == 1:
                best = larger_value(best, later, SPEC.ptx)
            else:
                end = inside
                if len(STAGE.ends) > 0 and STAGE.ends[STAGE.groups[i][j - 1]] < 0:
                    end = origin + STAGE.ends[STAGE.groups[i][j - 1]]
                if SPEC.in_order:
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
def larger(left: tl.tuple, right: tl.tuple, end: tl.tensor, IN_ORDER: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """The maxima of two parts of the same windows. The left one holds no real cell if its `end` is negative."""
    part = []
    for i in tl.static_range(0, len(left), static(SPEC.fields)):
        if SPEC.fields == 1:
            part += [larger_value(left[i], right[i], SPEC.ptx)]
        elif IN_ORDER:
            part += larger_cell(left[i], left[i + 1], right[i], right[i + 1], end, SPEC.ptx)
        else:
            part += _larger_in_any_order(left[i], left[i + 1], right[i], right[i + 1], end)
    return part


@device_function
def largest_of_lanes(part: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The maxima over the middle axis of [blocks, lanes, planes] tiles."""
    LAST_PLACE: tl.constexpr = -(2**63) if SPEC.wide else -(2**31)
    merged = []
    for i in tl.static_range(0, len(part), 2):
        value, winner = part[i], part[i + 1]
        is_nan = value != value
        number = tl.where(is_nan, SPEC.lowest, value)
        is_top = number == tl.max(number, 1, keep_dims=True)
        rank = tl.where(is_nan, winner, tl.where(is_top, -1 - winner, LAST_PLACE))  # only NaNs reach zero
        top = tl.max(rank, 1)
        best = tl.max(tl.where(rank == top[:, None, :], number, SPEC.lowest), 1)  # keeps the sign of a zero
        if value.dtype.is_floating():
            best = tl.where(top >= 0, float("nan"), best)
        merged += [best, tl.where(top >= 0, top, -1 - top)]
    return merged


@device_function
def shared_maxima(part: tl.tuple, cell: tl.tensor, limit: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The maximum of each thread's cell and those of the next threads. Runs double in length; the last two overlap."""
    taps, unit, _ = fetch(scalars, static(SPEC.sharing), SPEC.wide)
    if not SPEC.shares_in_order:
        HIGHEST: tl.constexpr = 2**63 - 1 if SPEC.wide else 2**31 - 1
        is_real, marked = (cell >= 0) & (cell < limit), []
        for i in tl.static_range(0, len(part), 2):
            marked += [part[i], tl.where(is_real, part[i + 1], HIGHEST)]
        part = marked
    length = taps * 0 + 1
    while length < taps:
        shift = tl.minimum(length, taps - length)
        end = cell + (length - 1) * SPEC.axes[SPEC.shared_axis].gap
        later = from_later_rows(part, shift * unit, SPEC.fields, SPEC)
        part = larger(part, later, end, SPEC.shares_in_order, SPEC)
        length += shift
    return part


@device_function
def named(winners: tl.tuple, positions: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The winners as they are stored."""
    base, taken, stored = output_base(positions, scalars, SPEC), table(scalars, static(SPEC.output_winners), SPEC), []
    for i in tl.static_range(len(winners)):
        stored += [opaque(winners[i] - base - taken[i], SPEC.ptx)]
    return stored
