"""Lays a program's threads along the rows, as contiguous tensors need."""

import functools
import math
import operator
from collections.abc import Iterator

from flagpool._lowering.footprint import finds_taps
from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule
from flagpool._problem.operands import DST, SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.budget import MAX_PERIOD, can_unroll, most_repeats
from flagpool._schedule.device import Device
from flagpool._schedule.options import SHORT, deepened, filter_options, looped, outer_schedule, with_lanes
from flagpool._schedule.search import Pick
from flagpool._schedule.strategies.channels import channel_axis

# The bytes that a thread moves, and whether it packs its stores: 48 keep memory busy, and 160 pay for the indexing.
_REPEATS = ((48, False), (1, False), (160, True))
_MOST_LANES = 512
_FEW_CHANNEL_BYTES = 32
_LONG_SIDE = 7  # from which the weights of a row, for a sector of filters, leave no registers for a block


def applies(problem: Problem, device: Device) -> bool:
    """Return whether neighbours along a row lie less than a cache sector apart, whatever channels come between."""
    axis = channel_axis(problem)
    return axis is None or problem.windows[axis].size * problem.itemsize(SRC) <= _FEW_CHANNEL_BYTES


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    """Return the problem and a schedule for it."""
    along, vector = pick("row", _row_options(problem))
    schedule = outer_schedule(problem, [a for a in problem.pooled if a != len(problem.axes) - 1], pick)
    schedule = schedule._replace(axes=(*schedule.axes[:-1], along), vector=vector)
    schedule = with_lanes(problem, schedule, device.share(problem.outputs * along.lanes), _MOST_LANES, pick)
    return problem, _repeated(problem, deepened(problem, schedule, vector), device, pick)


@functools.lru_cache(maxsize=1)
def _row_options(problem: Problem) -> list[tuple[AxisSchedule, int]]:
    """Return the schedules for the last axis, in the order in which to try them."""
    options = _along_the_row(problem, len(problem.axes) - 1)
    return list(options) if problem.reduction.has_weights else sorted(options, key=lambda option: option[0].taps == 0)


def _along_the_row(problem: Problem, row: int) -> Iterator[tuple[AxisSchedule, int]]:
    """Yield the schedules for the last axis, each with the vector that it loads in."""
    w, load, store = problem.windows[row], problem.vector(SRC, row), problem.vector(DST, row)
    if row not in problem.pooled:
        yield PLAIN, 1
        return
    if problem.reduction.has_weights:
        for along in filter_options(w, True, load) + _few_filters(problem):
            starts = along.block * w.step // w.scale, along.taps * w.dilation // w.scale
            yield along, math.gcd(load, *starts) if not finds_taps(w, along, problem.reduction) else 1
        return
    is_worth_vectors = max(w.step, w.scale) <= MAX_PERIOD and (math.gcd(load, w.step) >= 4 or store == w.scale >= 4)
    if (can_unroll(w, problem.is_irregular, load) or is_worth_vectors) and (w.overlap or w.taps <= 8 * load):
        if w.scale > w.step:  # whole vectors on the larger side
            blocks = {math.lcm(w.scale, store), math.lcm(w.scale, max(store // 2, 1))}
        else:
            blocks = {w.scale * vector // math.gcd(vector, w.step) for vector in (load, max(load // 2, 1))}
            blocks |= {2 * max(blocks)} if w.slides and (load < 4 or w.length > 2 * load) else set()
        yield from ((AxisSchedule(block), math.gcd(load, block * w.step // w.scale)) for block in sorted(blocks))
        if w.scale == 1 and w.taps <= SHORT and not problem.is_irregular:
            return
    if w.scale > w.step:
        yield looped(problem, w), 1
        if store > 1 and (
            w.shares_one_window(store) or (problem.reduction.is_argmax_backward and store * w.step <= w.scale)
        ):
            yield AxisSchedule(store, 1 if w.shares_one_window(store) else 2), 1
        return
    vector = math.gcd(load, w.step, w.first, w.last) if w.scale == w.gap == 1 else 1
    loads = ceil_div(w.taps, vector)
    spread = (loads,) if w.overlap and w.step < SHORT * w.scale else (2, 4, 8)  # or neighbours coalesce by themselves
    for lanes in sorted({min(power_of_two(ceil_div(loads, each)), _MOST_LANES // 2) for each in spread}):
        yield looped(problem, w, lanes, vector), vector


def _few_filters(problem: Problem) -> list[AxisSchedule]:
    """Return loops over a last axis of filters that leave registers for a block along a long window.

    They use half a sector at a time, which costs a short window more than it gains.
    """
    *others, w = problem.windows
    is_worth_it = w.is_whole and any(other.side >= _LONG_SIDE for other in others)
    return [AxisSchedule(1, taps) for taps in (4, 2) if is_worth_it and taps < w.side and w.side % taps == 0]


def _repeated(problem: Problem, schedule: Schedule, device: Device, pick: Pick) -> Schedule:
    """Return the schedule with its tile. A thread may repeat its block in planes that share its index arithmetic."""
    results, _, lanes = map(math.prod, zip(*schedule.axes, strict=True))
    threads = max(lanes, 4 * device.warp_size)
    moved = (problem.bytes_read + problem.bytes_written) / problem.outputs * results / lanes
    planes, axis = pick("planes", _plane_axes(problem))
    in_flight, packs = pick("repeats", _REPEATS)
    repeats = min(
        power_of_two(math.ceil(in_flight / moved)), power_of_two(max(planes, 2)), most_repeats(problem, schedule)
    )
    if repeats == 1 or planes == 1:
        return schedule._replace(rows=threads, warps=threads // device.warp_size)
    packs = packs and repeats >= 4 and results == lanes == 1 and 2 * problem.outputs > problem.inputs
    return schedule._replace(
        plane_axis=axis, planes=repeats, rows=threads, warps=threads // device.warp_size, pack=packs
    )


def _plane_axes(problem: Problem) -> list[tuple[int, int]]:
    """Return the size and number of the longest untouched axis, and of any whose planes would share their weights."""
    untouched = [(w.size, a) for a, w in enumerate(problem.windows[:-1]) if a not in problem.pooled]
    longest = max(untouched, key=operator.itemgetter(0), default=(1, 0))
    sharing = [(size, a) for size, a in untouched if not problem.axes[a].strides.weights]
    return [longest, *sharing] if problem.reduction.has_weights else [longest]
