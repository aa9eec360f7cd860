"""Along the innermost sliding axis each thread reads one cell, and gets the rest of its window from its neighbours.

That takes about log2(length) trips through shared memory, needs no alignment, and leaves a thread's registers to
the other axes. So one launch can take two or three wide ones.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from flagpool._kernels.spec import Round, SharingSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import ONE_CELL, AxisSchedule, Schedule, Stepping, Traversal
from flagpool._lowering.tiling import Tiling
from flagpool._lowering.work import Effort
from flagpool._problem.problem import Problem
from flagpool._problem.reductions import Reduction
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import traversal
from flagpool._schedule.search import Pick
from flagpool._schedule.strategies import channels

_HALOS = (3, 8)  # a tile is this many times as long as the rows that it cannot finish, or longer
_MOST_THREADS = 512


def applies(problem: Problem, device: Device) -> bool:
    slides = any(problem.windows[a].slides and problem.windows[a].length > 2 for a in problem.pooled[-1:])
    axis = channels.channel_axis(problem)
    # A tile that is transposed as well can take several times its estimate, and seldom gains.
    keeps_layout = axis is None or problem.axes[axis].strides.src == problem.axes[axis].strides.dst
    return slides and keeps_layout and not problem.reduction.filters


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
    schedule = schedule._replace(axes=tuple(axes), sharing=Shared(shared), rows=rows, warps=warps)
    return problem, schedule._replace(plane_axis=plane_axis, planes=planes, neighbours=planes > 1)


@dataclass(frozen=True)
class Shared(Traversal):
    axis: int

    def stepping(self, problem: Problem) -> Stepping:
        return Stepping(self.axis, starts_in_padding=True)

    def block_counts(self, t: Tiling) -> dict[int, int]:
        """A line with the padding before it, which is also that after the line before."""
        w = t.windows[self.axis]
        return {self.axis: max(w.size, w.source - w.first, w.size - 1 + w.last)}

    def arrange(self, t: Tiling) -> None:
        t.shared_axis = self.axis
        t.tiles = t.programs = ceil_div(t.threads, max(t.program_blocks - self._halo(t), 1)) * t.stretches

    def faults(self, t: Tiling) -> Iterator[str]:
        problem, schedule, a = t.problem, t.schedule, self.axis
        w, is_one_cell = t.windows[a], schedule.axes[a] == ONE_CELL and (a < t.last or schedule.vector == 1)
        if not (w.slides and w.dilation <= w.source and is_one_cell):
            yield "threads share sliding windows, none of them empty, with one cell in each thread"
        if problem.reduction.filters:
            yield "threads cannot share cells that each window weighs differently"
        if t.lanes > 1 or schedule.pack:
            yield "threads that share take no lanes or packed stores"
        if self._halo(t) >= t.program_blocks:
            yield "a shared window must fit in a tile"
        others = (problem.axes[other].index_stride for other in problem.pooled if other != a)
        if problem.reduction.routes and not 0 < problem.axes[a].index_stride < min(others, default=math.inf):
            yield "gradients are shared only along the innermost pooled axis of their winners"

    def effort(self, t: Tiling, so_far: Effort) -> Effort:
        rounds = rounds_for(t.windows[self.axis].length, t.problem.reduction)
        fetches = so_far.stores * sum([len(each.shifts) for each in rounds])
        joins, most_kept = so_far.joins + t.results * fetches, max(so_far.most_kept, 2)
        return so_far._replace(exchanges=so_far.stores * len(rounds), fetches=fetches, joins=joins, most_kept=most_kept)

    def spec(self, t: Tiling, scalars: ScalarArgs) -> SharingSpec:
        taps = t.windows[self.axis].length
        unit, rounds = scalars.passed(self._unit(t)), rounds_for(taps, t.problem.reduction)
        return SharingSpec(self.axis, taps, unit, power_of_two(t.results), rounds)

    def note(self, along: list[str]) -> list[str]:
        return ["shared"]

    def _unit(self, t: Tiling) -> int:
        """The rows between two taps."""
        return t.windows[self.axis].gap * math.prod(t.block_counts[self.axis + 1 :])

    def _halo(self, t: Tiling) -> int:
        """The rows of a tile that only serve those before them."""
        return (t.windows[self.axis].length - 1) * self._unit(t)


@functools.lru_cache(maxsize=1024)
def rounds_for(taps: int, reduction: Reduction, run: int = 1) -> tuple[Round, ...]:
    """From runs of that many taps to whole windows. Gradients go the way of a maximum, backwards."""
    if run >= taps:
        return ()
    if reduction.routes:
        return *rounds_for(taps, reduction, 2 * run), Round((min(run, taps - run),))
    if reduction.selects:  # its runs may overlap
        return Round((min(run, taps - run),)), *rounds_for(taps, reduction, 2 * run)
    if taps % (3 * run) == 0:
        return Round((run, 2 * run)), *rounds_for(taps, reduction, 3 * run)
    end = taps % (2 * run)
    return Round((run, taps - end), True) if end else Round((run,)), *rounds_for(taps - end, reduction, 2 * run)
