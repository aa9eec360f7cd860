"""Lays a program's threads along the channels, as channels-last tensors need. A contiguous result is transposed."""

import functools
import itertools
import math
from dataclasses import replace

from flagpool._lowering.schedule import Schedule
from flagpool._problem.operands import DST, SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import deepened, outer_schedule, with_lanes
from flagpool._schedule.search import Pick
from flagpool._schedule.traffic import LINE

_MANY_ELEMENTS = 16  # in a window: registers are then better spent on a block than on a wide vector
_MOST_LANES = 128
_MOST_THREADS = 512  # in a program. Twice as many measure 9% slower as a mean


def applies(problem: Problem, device: Device) -> bool:
    """Return whether the problem has a channel axis."""
    return channel_axis(problem) is not None


def channel_axis(problem: Problem) -> int | None:
    """Return an untouched axis that is innermost in memory, unless `rows` would coalesce along it just as well."""
    last = len(problem.axes) - 1
    untouched = [a for a, w in enumerate(problem.windows) if w.is_untouched and w.size > 1]
    transposed = [a for a in untouched if problem.axes[a].strides.src == 1 and a != last]
    if transposed and not (problem.pooled and all(problem.windows[a].source == 1 for a in problem.pooled)):
        return transposed[0]
    roles = (SRC, DST) if problem.axes[last].strides.src == 1 else (DST,)
    return last if last in untouched and all(problem.vector(role, last) > 1 for role in roles) else None


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    """Return the problem, perhaps with its channels moved outside its windows, and a schedule for it."""
    problem, axis, vector, planes = tile(problem, pick)
    schedule = outer_schedule(problem, problem.pooled, pick)
    most_lanes = min(_MOST_LANES, _MOST_THREADS * vector // planes)
    schedule = with_lanes(problem, schedule, device.share(problem.outputs / vector), most_lanes, pick)
    schedule = deepened(problem, schedule, vector)
    lanes = math.prod([along.lanes for along in schedule.axes])
    transposes = problem.axes[axis].strides.dst != 1
    pack = transposes and lanes == 1 and 2 * problem.outputs > problem.inputs
    warps = max(4, lanes * planes // vector // device.warp_size)
    rows = warps * device.warp_size * vector // planes
    if transposes and lanes == 1 and rows * problem.itemsize(DST) < LINE // 2:  # the stores would be short
        rows, warps = pick("rows", ((rows, warps), (2 * rows, 2 * warps), (4 * rows, warps), (8 * rows, warps)))
    return problem, schedule._replace(
        plane_axis=axis, planes=planes, consecutive=True, rows=rows, warps=warps, pack=pack
    )


def tile(problem: Problem, pick: Pick) -> tuple[Problem, int, int, int]:
    """Return the problem, its channel axis, the channels in a thread, and those across the tile.

    Either threads follow memory, or a tile is part of a cache line by outputs that share halos or sectors of dst.
    """
    axis, vectors, widths, reordered = _tiles(problem)
    vector, width = pick("tile", list(itertools.product(vectors, widths)))  # a wide one of each may pay only together
    if width and axis == len(problem.axes) - 1:
        problem, axis = reordered, problem.pooled[0]
    return problem, axis, vector, max(width, vector)


@functools.lru_cache(maxsize=1)
def _tiles(problem: Problem) -> tuple[int, list[int], list[int], Problem]:
    """Return the channel axis, the vectors and tile widths to try, and the problem that goes with a width."""
    axis = channel_axis(problem)
    assert axis is not None
    size, line = problem.windows[axis].size, LINE // problem.itemsize(SRC)
    full = problem.vector(SRC if problem.axes[axis].strides.src == 1 else DST, axis)
    vectors = sorted({min(full, 4), min(full, 2) if problem.window_elements > _MANY_ELEMENTS else full})
    if axis < len(problem.axes) - 1:
        return axis, vectors, sorted({min(power_of_two(size), width) for width in (line, line // 2)}), problem
    widths = [0, line // 2] if problem.pooled and line // 2 < size else [0]
    return axis, [n for n in vectors if n > 1], widths, outside_the_windows(problem)


def outside_the_windows(problem: Problem) -> Problem:
    """Return the problem with its last axis, if that is untouched, moved before the pooled ones."""
    *outer, last = problem.axes
    first = (*problem.pooled, len(outer))[0]
    return replace(problem, axes=(*outer[:first], last, *outer[first:])) if last.windows.is_untouched else problem
