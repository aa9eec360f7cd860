"""Chooses passes and tiles for a problem. A pure function of its geometry: nothing is timed at run time.

The rules follow from a few facts:
- Memory is only saturated when every thread has some 64 bytes in flight, and a warp's accesses are neighbours.
- A byte of traffic buys fewer than ten instructions, so several elements must share their index arithmetic.
- A store that leaves part of a cache sector unwritten is slow. A load like that is merely a cache hit later.
- Compile time grows faster than the unrolled loads, and inputs of every size must share a few kernels.
"""

from flagpool._lowering.footprint import AxisSchedule
from flagpool._lowering.lower import Schedule
from flagpool._problem.problem import Problem
from flagpool._schedule.channels import across_channels, channel_axis
from flagpool._schedule.draft import Draft, busy
from flagpool._schedule.passes import passes
from flagpool._schedule.rows import along_rows


def plan(problem: Problem) -> list[tuple[Problem, Schedule]]:
    """The launches that solve a problem, in order."""
    return [_choose(part) for part in passes(problem)]


def _choose(problem: Problem) -> tuple[Problem, Schedule]:
    if max(problem.inputs, problem.outputs) < busy(1 / 16) and problem.window_cells <= 32:
        return problem, _plain(problem)
    channels = channel_axis(problem)
    return (problem, along_rows(problem)) if channels is None else across_channels(problem, channels)


def _plain(problem: Problem) -> Schedule:
    """A thread for each position, looping over its window. It is right for everything, and quick to compile.

    Tiny problems take it, because they end before the host has launched the next kernel anyway.
    """
    cuts = Draft(problem, along_rows=True).cuts
    for a in problem.pooled[-1:]:
        cuts[a] = AxisSchedule(1, 4)
    return Schedule(tuple(cuts), few_arguments=True)
