"""Along the innermost sliding axis each thread reads one cell, and gets the rest of its window from its neighbours.

That takes about log2(length) trips through shared memory, needs no alignment, and leaves a thread's registers to
the other axes. So one launch can take two or three wide ones.
"""

import math

from flagpool._lowering.schedule import ONE_CELL, AxisSchedule, Schedule
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import traversal
from flagpool._schedule.search import Pick
from flagpool._schedule.strategies import channels

_HALOS = (3, 8)  # a tile is this many times as long as the rows that it cannot finish, or longer
_MOST_THREADS = 512


def applies(problem: Problem, device: Device) -> bool:
    return any(problem.windows[a].slides and problem.windows[a].length > 2 for a in problem.pooled[-1:])


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    has_channels = channels.applies(problem, device)
    problem, plane_axis, vector, planes = channels.tile(problem, pick) if has_channels else (problem, -1, 1, 1)
    *outer, shared = problem.pooled
    schedule = traversal(problem, outer, pick)
    axes = [ONE_CELL if a == shared else along for a, along in enumerate(schedule.axes)]
    if not outer and shared - 1 not in (-1, plane_axis):  # with nothing else to pool, a thread takes several lines
        lines = pick("lines", (1, 4, 8)) // vector
        axes[shared - 1] = AxisSchedule(lines if 1 < lines < 2 * problem.windows[shared - 1].size else 1)
    inner = (ceil_div(w.size, planes if a == plane_axis else 1) for a, w in enumerate(problem.windows) if a > shared)
    halo = (problem.windows[shared].last - problem.windows[shared].first - 1) * math.prod(inner)
    rows = max(power_of_two(pick("halos", _HALOS) * halo), 4 * device.warp_size * vector // planes)
    warps = min(rows * planes // vector, _MOST_THREADS) // device.warp_size
    schedule = schedule._replace(axes=tuple(axes), shared_axis=shared, rows=rows, warps=warps)
    return problem, schedule._replace(plane_axis=plane_axis, planes=planes, neighbours=planes > 1)
