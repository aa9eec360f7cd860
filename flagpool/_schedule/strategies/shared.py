"""Along the innermost sliding axis each thread reads one cell, and gets the rest of its window from its neighbours.

That takes about log2(length) trips through shared memory, needs no alignment, and leaves a thread's registers to
the other axes. So one launch can take two or three wide ones.
"""

import math
from collections.abc import Iterator

from flagpool._lowering.schedule import ONE_CELL, AxisSchedule, Schedule
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import traversals
from flagpool._schedule.strategies import channels

_HALOS = (8, 3)  # a tile is this many times as long as the rows that it cannot finish, or longer
_MOST_THREADS = 512


def applies(problem: Problem, device: Device) -> bool:
    return any(problem.windows[a].slides and problem.windows[a].length > 2 for a in problem.pooled[-1:])


def candidates(problem: Problem, device: Device) -> Iterator[tuple[Problem, Schedule]]:
    tiles = list(channels.tiles(problem)) if channels.applies(problem, device) else [(problem, -1, 1, 1)]
    for ordered, plane_axis, vector, planes in tiles:
        *outer, shared = ordered.pooled
        w = ordered.windows[shared]
        inner = (
            ceil_div(v.size, planes if a == plane_axis else 1) for a, v in enumerate(ordered.windows) if a > shared
        )
        halo = (w.last - w.first - 1) * math.prod(inner)
        fewest = 4 * device.warp_size * vector // planes
        for traversal in traversals(ordered, outer) if outer else _lines(ordered, plane_axis, vector):
            axes = tuple(ONE_CELL if a == shared else along for a, along in enumerate(traversal.axes))
            for rows in sorted({max(power_of_two(times * halo), fewest) for times in _HALOS}):
                warps = min(rows * planes // vector, _MOST_THREADS) // device.warp_size
                tile = {"plane_axis": plane_axis, "planes": planes, "neighbours": planes > 1, "rows": rows}
                yield ordered, traversal._replace(axes=axes, shared_axis=shared, warps=warps, **tile)


def _lines(problem: Problem, plane_axis: int, vector: int) -> Iterator[Schedule]:
    """With nothing else to pool, a thread takes its cell from several lines."""
    (plain,) = traversals(problem, [])
    yield plain
    for a in range(problem.pooled[0])[-1:]:
        for lines in (16 // vector, 8 // vector, 4 // vector):
            if a != plane_axis and 1 < lines < 2 * problem.windows[a].size:
                yield Schedule((*plain.axes[:a], AxisSchedule(lines), *plain.axes[a + 1 :]))
