"""The ways to cover the windows along some axes, which every strategy that gathers combines with its own tiles."""

import functools
import itertools
import math
from collections.abc import Sequence

from flagpool._lowering.schedule import GATHER, ONE_CELL, PLAIN, AxisSchedule, Schedule, Traversal
from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, ceil_div
from flagpool._schedule.budget import MAX_LOADS, MAX_PERIOD, can_unroll
from flagpool._schedule.search import Pick
from flagpool._schedule.traversals import slide, walk

SHORT = 4  # taps, up to which one iteration takes a whole run-time window
_ALONG_THE_DEPTH = (slide, walk)
_BLOCKS = (1, 2, 4, 8, 16)  # of a filter
_MOST_TAPS = 24  # of a filter, that are unrolled
_DEEP = 32  # loads in flight, which keep memory busy even if each is of one narrow cell


def traversal(problem: Problem, axes: Sequence[int], pick: Pick) -> Schedule:
    """A schedule that sets only these axes, and the traversal that covers the first pooled one."""
    chosen, way = [PLAIN] * len(problem.axes), GATHER
    for a in reversed(axes):
        chosen[a], way = pick(f"axis {problem.pooled.index(a)}", _options(problem, a, a == axes[-1]))
    if (stepping := way.stepping(problem)) and stepping.is_walked:  # a walk has no loop inside it
        for a in axes[1:]:
            options = (chosen[a], *[along for along, _ in _options(problem, a, True)])
            chosen[a] = next((it for it in options if not 0 < it.taps < problem.windows[a].taps), chosen[a])
    return Schedule(tuple(chosen), traversal=way)


@functools.lru_cache(maxsize=16)
def _options(problem: Problem, a: int, is_innermost: bool) -> list[tuple[AxisSchedule, Traversal]]:
    w, routes = problem.windows[a], problem.reduction.routes
    if problem.reduction.filters:
        walks = walk.options(problem) if a == problem.pooled[0] else []
        return [(along, GATHER) for along in tapped(w, a == problem.pooled[-1])] + walks
    unrolls = can_unroll(w, problem.irregular) and (w.overlap or w.taps <= 8)
    options = [ONE_CELL] * (not is_innermost and (w.taps > 2 or problem.window_cells > MAX_LOADS))
    if not unrolls or w.scale > (2 if w.overlap else 1) or w.taps > SHORT:
        options.append(looped(problem, w))
    if unrolls:
        periods = [1, 2] if w.overlap and not problem.irregular else [1]
        if w.slides:
            periods = list(dict.fromkeys(_even(w, n, problem) for n in [1, 2, 4, 8] + [16] * (w.length >= slide.LONG)))
        options += [AxisSchedule(w.scale * n) for n in periods if n < 2 * w.size / w.scale or n == 1]
    if routes and w.slides and w.length > SHORT:  # these read only windows that exist, however few those are
        options += [AxisSchedule(block, min(w.taps, SHORT)) for block in (4, 8)]
    if w.scale > w.step and (problem.irregular or not can_unroll(w, False)):
        shares = (n for n in (8, 4, 2) if (n * w.step <= w.scale if routes else w.shares_one_window(n)))
        options += [AxisSchedule(n, 1 if w.shares_one_window(n) else 2) for n in itertools.islice(shares, 2)]
        if routes and w.overlap:  # three windows then serve a block, where its cells would load two each
            options += [AxisSchedule(n, 3) for n in (4, 2) if w.extent(n) == 3][:1]
    stepped = [option for way in _ALONG_THE_DEPTH for option in way.options(problem)] if a == problem.pooled[0] else []
    return [(along, GATHER) for along in options] + stepped


def _even(w: Windows, block: int, problem: Problem) -> int:
    """The least block that covers a short axis in as few threads."""
    return block if problem.loose or w.size > 3 * block else ceil_div(w.size, ceil_div(w.size, block))


def tapped(w: Windows, is_innermost: bool, vector: int = 1) -> list[AxisSchedule]:
    """For a filter. Each cell that a block loads serves several windows, which a loop takes a few taps at a time."""
    one_by_one = [ONE_CELL] * (not is_innermost or w.scale > 1)
    if w.scale > MAX_PERIOD:
        return one_by_one
    unit = w.scale * vector // math.gcd(w.scale * vector, w.dilation)
    chunks = [0] * (w.side <= _MOST_TAPS * w.scale)
    chunks += [
        ceil_div(ceil_div(w.side, ceil_div(w.side, most)), unit) * unit for most in (8, 16) if w.side > 1.5 * most
    ]
    blocks = [n for n in dict.fromkeys(math.lcm(block, w.scale) for block in _BLOCKS) if n < 2 * w.size or n == w.scale]
    patterns = [AxisSchedule(block, taps) for block in blocks for taps in dict.fromkeys(chunks)]
    return patterns + one_by_one if is_innermost and patterns else one_by_one + patterns


def looped(problem: Problem, w: Windows, lanes: int = 1, vector: int = 1, most: int = SHORT) -> AxisSchedule:
    """Equal iterations. An irregular window's length changes with the input's size, so its taps come from a menu."""
    loads = ceil_div(w.taps, lanes * vector)
    if problem.irregular and min(w.size, w.source, problem.window_cells) > 1:
        return AxisSchedule(1, min(max(loads, 2), most), lanes)
    return AxisSchedule(1, ceil_div(loads, ceil_div(loads, 8)), lanes)


def with_lanes(problem: Problem, schedule: Schedule, share: float, most: int, pick: Pick) -> Schedule:
    """If a schedule's threads fill only that share of the GPU, it can have up to `most` of them inside each window."""
    if (
        problem.reduction.filters
        or share >= 1
        or schedule.traversal != GATHER
        or any(along.block > 1 for along in schedule.axes)
    ):
        return schedule
    axes, added = list(schedule.axes), 1
    most = min(pick("lanes", (1, 4, 16, 64, most)), most // axes[-1].lanes)
    for a in problem.pooled:
        w, vector = problem.windows[a], schedule.vector if a == len(axes) - 1 else 1
        while axes[a].taps and added < most and share * added < 1 and 2 * axes[a].lanes * vector <= w.taps:
            along = looped(problem, w, 2 * axes[a].lanes, vector)
            axes[a], added = along._replace(taps=min(along.taps, axes[a].taps)), 2 * added
    return schedule._replace(axes=tuple(axes))


def deepened(problem: Problem, schedule: Schedule, vector: int) -> Schedule:
    """A thread that sums one long run, and cannot load it in vectors, makes up for that with more loads at once."""
    if not problem.is_sum or len(problem.pooled) != 1 or vector > 1 or schedule.traversal != GATHER:
        return schedule
    (a,), axes = problem.pooled, list(schedule.axes)
    if axes[a].taps and problem.windows[a].taps >= _DEEP * axes[a].lanes:
        axes[a] = axes[a]._replace(taps=_DEEP)
    return schedule._replace(axes=tuple(axes))
