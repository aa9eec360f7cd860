"""The ways to cover the windows along some axes. Every strategy that gathers crosses these with its own tiles."""

import itertools
from collections.abc import Iterator, Sequence

from flagpool._lowering.schedule import ONE_CELL, PLAIN, AxisSchedule, Schedule
from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, ceil_div
from flagpool._schedule.budget import can_unroll

SHORT = 4  # taps, up to which one iteration takes a whole run-time window
_LONG = 7  # taps, from which a sliding block is worth a loop of its own
_LONGEST_WALK = 15  # taps


def traversals(problem: Problem, axes: Sequence[int]) -> Iterator[Schedule]:
    """Schedules that set only these axes, and say whether the first is walked or slid along."""
    chosen = [PLAIN] * len(problem.axes)
    first = axes[0] if axes and axes[0] == problem.pooled[0] else -1
    for inner in itertools.product(*(_options(problem, a, a == axes[-1]) for a in axes if a != first)):
        for a, along in zip(axes[first >= 0 :], inner, strict=True):
            chosen[a] = along
        if first < 0:
            yield Schedule(tuple(chosen))
            continue
        w = problem.windows[first]
        for along in _options(problem, first, first == axes[-1]):
            chosen[first] = along
            yield Schedule(tuple(chosen))
        if not w.overlap:
            continue
        if w.slides and w.length >= _LONG and not problem.reduction.routes:
            for block in (4, 8, 16):
                chosen[first] = AxisSchedule(block, 4)
                yield Schedule(tuple(chosen), slides=True)
        if 2 <= w.taps <= _LONGEST_WALK and len(problem.pooled) > 1:
            chosen[first] = ONE_CELL
            for length in sorted({ceil_div(w.size, max(round(w.size / about), 1)) for about in (8, 16, 32)}):
                yield Schedule(tuple(chosen), walk_length=length)


def _options(problem: Problem, a: int, is_innermost: bool) -> list[AxisSchedule]:
    w, options = problem.windows[a], []
    if can_unroll(w, problem.irregular) and (w.overlap or w.taps <= 8):
        periods = (1, 2, 4, 8) if w.slides else (1, 2) if w.overlap and not problem.irregular else (1,)
        options += [AxisSchedule(w.scale * n) for n in periods if n < 2 * w.size / w.scale or n == 1]
    if not options or w.scale > 1 or w.taps > SHORT:
        options.append(looped(problem, w))
    if w.taps > 2 and not is_innermost:
        options.append(ONE_CELL)
    if problem.reduction.routes and w.slides and w.taps > SHORT:
        options += [AxisSchedule(block, 4) for block in (4, 8)]
    if w.scale > w.step and (problem.irregular or not can_unroll(w, False)):
        shares = (
            n for n in (8, 4, 2) if (n * w.step <= w.scale if problem.reduction.routes else w.shares_one_window(n))
        )
        options += [AxisSchedule(n, 1 if w.shares_one_window(n) else 2) for n in itertools.islice(shares, 2)]
    return options


def looped(problem: Problem, w: Windows, lanes: int = 1, vector: int = 1, most: int = SHORT) -> AxisSchedule:
    """Equal iterations. An irregular window's length changes with the input's size, so its taps come from a menu."""
    loads = ceil_div(w.taps, lanes * vector)
    if problem.irregular and min(w.size, w.source, problem.window_cells) > 1:
        return AxisSchedule(1, min(max(loads, 2), most), lanes)
    return AxisSchedule(1, ceil_div(loads, ceil_div(loads, 8)), lanes)


def with_lanes(problem: Problem, schedule: Schedule, threads: float, most: int) -> Iterator[Schedule]:
    """The schedule, and if its `threads` are too few for the GPU, others with more of them inside each window."""
    yield schedule
    if schedule.walk_length or schedule.slides or any(along.block > 1 for along in schedule.axes):
        return
    axes, added = list(schedule.axes), 1
    most //= axes[-1].lanes
    for a in problem.pooled:
        w, vector = problem.windows[a], schedule.vector if a == len(axes) - 1 else 1
        while axes[a].taps and added < most and threads * added < 1 and 4 * axes[a].lanes * vector <= 2 * w.taps:
            along = looped(problem, w, 2 * axes[a].lanes, vector)
            axes[a], added = along._replace(taps=min(along.taps, axes[a].taps)), 2 * added
            if added in (4, 16, 64, most):
                yield schedule._replace(axes=tuple(axes))
    if added not in (1, 4, 16, 64, most):
        yield schedule._replace(axes=tuple(axes))
