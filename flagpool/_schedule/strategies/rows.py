"""Neighbouring threads take neighbouring positions of a row, as contiguous tensors want."""

import math
from collections.abc import Iterator

from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule
from flagpool._problem.operands import DST, SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.budget import MAX_PERIOD, can_unroll
from flagpool._schedule.device import Device
from flagpool._schedule.options import SHORT, looped, traversals, with_lanes
from flagpool._schedule.strategies.channels import channel_axis

_BYTES_IN_FLIGHT = (48, 160)  # for each thread: enough to keep memory busy, and enough to pay for dear arithmetic
_MOST_LANES = 512
_FEW_CHANNEL_BYTES = 32


def applies(problem: Problem, device: Device) -> bool:
    """Unless there are so many channels that neighbouring positions lie a sector or more apart."""
    axis = channel_axis(problem)
    return axis is None or problem.windows[axis].size * problem.itemsize(SRC) <= _FEW_CHANNEL_BYTES


def candidates(problem: Problem, device: Device) -> Iterator[tuple[Problem, Schedule]]:
    row = len(problem.axes) - 1
    for traversal in traversals(problem, [a for a in problem.pooled if a != row]):
        for along, vector in _along_the_row(problem, row):
            schedule = traversal._replace(axes=(*traversal.axes[:-1], along), vector=vector)
            for laned in with_lanes(problem, schedule, device.share(problem.outputs * along.lanes), _MOST_LANES):
                for repeated in _repeated(problem, laned, device):
                    yield problem, repeated


def _along_the_row(problem: Problem, row: int) -> Iterator[tuple[AxisSchedule, int]]:
    """With the vector that it loads in."""
    w, load, store = problem.windows[row], problem.vector(SRC, row), problem.vector(DST, row)
    if row not in problem.pooled:
        yield PLAIN, 1
        return
    is_worth_vectors = max(w.step, w.scale) <= MAX_PERIOD and (math.gcd(load, w.step) >= 4 or store == w.scale >= 4)
    if (can_unroll(w, problem.irregular) or is_worth_vectors) and (w.overlap or w.taps <= 8 * load):
        if w.scale > w.step:  # whole vectors on the larger side
            blocks = {math.lcm(w.scale, store), math.lcm(w.scale, max(store // 2, 1))}
        else:
            blocks = {w.scale * vector // math.gcd(vector, w.step) for vector in (load, max(load // 2, 1))}
            blocks |= {2 * max(blocks)} if w.slides and load < 4 else set()
        yield from ((AxisSchedule(block), math.gcd(load, block * w.step // w.scale)) for block in sorted(blocks))
        if w.scale == 1 and w.taps <= SHORT and not problem.irregular:
            return
    if w.scale > w.step:
        yield looped(problem, w), 1
        if store > 1 and (w.shares_one_window(store) or (problem.reduction.routes and store * w.step <= w.scale)):
            yield AxisSchedule(store, 1 if w.shares_one_window(store) else 2), 1
        return
    vector = math.gcd(load, w.step, w.first, w.last) if w.scale == w.gap == 1 else 1
    loads = ceil_div(w.taps, vector)
    spread = (loads,) if w.overlap and w.step < SHORT * w.scale else (2, 4, 8)  # or neighbours coalesce by themselves
    for lanes in sorted({min(power_of_two(ceil_div(loads, each)), _MOST_LANES // 2) for each in spread}):
        yield looped(problem, w, lanes, vector), vector


def _repeated(problem: Problem, schedule: Schedule, device: Device) -> Iterator[Schedule]:
    """A thread repeats its block in planes far apart, which share its index arithmetic, or else further down its own."""
    lanes, results = (math.prod(column) for column in list(zip(*schedule.axes, strict=True))[::-2])
    threads = max(lanes, 4 * device.warp_size)
    schedule = schedule._replace(rows=threads, warps=threads // device.warp_size)
    moved = (problem.bytes_read + problem.bytes_written) / problem.outputs * results / lanes
    untouched = [a for a in range(len(problem.axes) - 1) if a not in problem.pooled]
    axis = max(untouched, key=lambda a: problem.windows[a].size, default=-1)
    planes = problem.windows[axis].size if untouched else 1
    wanted = {min(power_of_two(math.ceil(size / moved)), 16) for size in _BYTES_IN_FLIGHT}
    for repeats in sorted({min(n, power_of_two(planes) if planes > 1 else 2) for n in wanted} | {1}):
        if repeats == 1:
            yield schedule
        elif planes == 1:
            yield schedule._replace(rows=threads * repeats)
        else:
            yield schedule._replace(plane_axis=axis, planes=repeats)
            if repeats >= 4 and results == lanes == 1 and 2 * problem.outputs > problem.inputs:
                yield schedule._replace(plane_axis=axis, planes=repeats, pack=True)
