"""The backward of a max with far fewer windows than cells: zeros, and then a thread for each window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from flagpool._kernels.spec import ArgRefs, TraversalSpec
from flagpool._lowering.scalars import ScalarArgs, joined
from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule, Traversal
from flagpool._lowering.tiling import Tiling
from flagpool._lowering.winners import index_stride
from flagpool._lowering.work import Effort, Work
from flagpool._problem.operands import DST, DST_WINNERS
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.traffic import LINE, SECTOR

_CELLS_PER_WINDOW = 4  # with fewer, most sectors would be written twice
_ZEROED = {4: 64, 16: 64, 32: 128}  # bytes for each thread, by the program's warps


def applies(problem: Problem, device: Device) -> bool:
    if not problem.reduction.routes or DST_WINNERS in problem.written:
        return False
    return problem.is_dense(DST) and problem.outputs >= _CELLS_PER_WINDOW * problem.inputs


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    warps, taps = pick("warps", tuple(_ZEROED)), pick("taps", (2, 3))
    axes = tuple(PLAIN if w.is_untouched else AxisSchedule(1, min(w.taps, taps)) for w in problem.windows)
    return problem, Schedule(axes, rows=warps * device.warp_size, warps=warps, traversal=Scatter(_ZEROED[warps]))


@dataclass(frozen=True)
class ScatterSpec(TraversalSpec):
    name: ClassVar[str] = "scatter"
    axis: int  # the outermost pooled one
    slab: int  # the cells of dst that each program owns
    cells: ArgRefs  # of dst
    line: ArgRefs  # its cells and its windows at one position of that axis
    index_strides: ArgRefs  # as divisors


@dataclass(frozen=True)
class Scatter(Traversal):
    zeroed_bytes: int  # by each thread

    def block_counts(self, t: Tiling) -> dict[int, int]:
        return {a: windows.source for a, windows in enumerate(t.windows)}

    def arrange(self, t: Tiling) -> None:
        t.programs, t.overreach = ceil_div(t.problem.outputs, self._slab(t)), self._slab(t)
        t.reads_winners_first = True

    def faults(self, t: Tiling) -> Iterator[str]:
        problem, schedule = t.problem, t.schedule
        is_looped = all(schedule.axes[a].taps if a in problem.pooled else schedule.axes[a] == PLAIN for a in t.axes)
        is_single = t.results == t.lanes == schedule.planes == schedule.vector == t.fields == 1
        if not (problem.reduction.routes and problem.pooled and is_looped and is_single and problem.is_dense(DST)):
            yield "a scatter routes to one cell of a dense dst in each thread, and finds its windows at run time"

    def effort(self, t: Tiling, so_far: Effort) -> Effort:
        """A program visits all the windows of the lines that it reaches. It waits for winners, and twice more."""
        w, (cells, windows) = t.windows[t.problem.pooled[0]], _line(t)
        lines = self._slab(t) / cells / w.growth + (w.extent() + 1) / 2
        reads = so_far.reads * math.ceil(lines * windows / t.schedule.rows)
        return so_far._replace(reads=reads, waits=3 * reads, windows=so_far.windows * (reads + 1))

    def work(self, t: Tiling, counted: Work) -> Work:
        """It stores whole sectors of zeros, and then a cell for each window, by when its line may have left L2."""
        sectors, windows = counted.written_bytes / SECTOR, t.problem.inputs
        stores = counted._replace(stored_lines=0, stored_sectors=sectors + windows, abandoned_sectors=0)
        return stores._replace(late_bytes=LINE * min(windows, sectors), loaded_registers=2 * counted.loaded_registers)

    def spec(self, t: Tiling, scalars: ScalarArgs) -> ScatterSpec:
        strides = [index_stride(t, a) * (a in t.problem.pooled) for a in t.axes]
        divisors = joined(*[scalars.divisor(stride if stride > 1 else None) for stride in strides])
        cells, line = scalars.passed(t.problem.outputs), scalars.passed(*_line(t))
        return ScatterSpec(t.problem.pooled[0], self._slab(t), cells, line, divisors)

    def _slab(self, t: Tiling) -> int:
        return t.schedule.rows * self.zeroed_bytes // t.problem.itemsize(DST)


def _line(t: Tiling) -> tuple[int, int]:
    """The cells of dst and of src at one position of the outermost pooled axis."""
    inner = t.windows[t.problem.pooled[0] + 1 :]
    return math.prod([w.size for w in inner]), math.prod([w.source for w in inner])
