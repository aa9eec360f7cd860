"""A block moves along the depth, reads each depth once, and keeps the latest partial results in registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from flagpool._kernels.spec import ArgRefs, TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import ONE_CELL, AxisSchedule, Stepping, Traversal
from flagpool._lowering.tiling import Tiling
from flagpool._lowering.work import Effort, Work
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div

_MOST_TAPS = 15
_LOOP_REGISTERS = 22  # for the addresses and limits that outlive each step


def options(problem: Problem) -> list[tuple[AxisSchedule, Traversal]]:
    w = problem.windows[problem.pooled[0]]
    if problem.reduction.filters and not (problem.reduction.is_separable and w.scale == 1):
        return []
    if not (w.overlap and 2 <= w.taps <= _MOST_TAPS and len(problem.pooled) > 1):
        return []
    lengths = {ceil_div(w.size, max(round(w.size / about), 1)) for about in (8, 16, 32)}
    return [(ONE_CELL, Walk(length)) for length in sorted(lengths)]


@dataclass(frozen=True)
class WalkSpec(TraversalSpec):
    name: ClassVar[str] = "walk"
    axis: int
    taps: int
    has_whole_windows: bool  # each has `taps` depths, if padding counts
    routes: bool
    length: ArgRefs


@dataclass(frozen=True)
class Walk(Traversal):
    length: int  # positions that a thread walks

    def stepping(self, problem: Problem) -> Stepping | None:
        if not problem.pooled:
            return None
        a = problem.pooled[0]
        return Stepping(a, AxisSchedule(problem.windows[a].length, 1) if problem.reduction.routes else ONE_CELL, True)

    def block_counts(self, t: Tiling) -> dict[int, int]:
        return {a: ceil_div(t.windows[a].size, self.length) for a in t.problem.pooled[:1]}

    def arrange(self, t: Tiling) -> None:
        t.overreach = self.length

    def faults(self, t: Tiling) -> Iterator[str]:
        yield from stepping_faults(t)
        a = t.walked_axis
        if t.schedule.axes[a] != ONE_CELL or len(t.axes) == 1 or _taps(t) < 2:
            yield "a walk reads one of several depths at a time, for threads that lie along other axes"
        if t.problem.reduction.filters and not (t.problem.reduction.is_separable and _has_whole_windows(t)):
            yield "a filter is walked by factors, in whole windows"
        if t.windows[a].last <= 0 and _has_whole_windows(t):
            yield "a walk starts at the source, which its first window must reach"
        if t.problem.reduction.filters and any(along.taps for along in t.schedule.axes[a + 1 :]):
            yield "a filter that is walked holds all its weights"
        if t.problem.reduction.routes and not (_has_whole_windows(t) and t.windows[a].slides):
            yield "gradients are routed on a walk only by windows that slide"
        if t.problem.reduction.routes and any(outer.block > 1 for outer in t.schedule.axes[:a]):
            yield "no block lies outside a sliding one"

    def effort(self, t: Tiling, so_far: Effort) -> Effort:
        w, taps, joined = t.windows[t.walked_axis], _taps(t), t.results * (not t.problem.reduction.routes)
        depths = min(((self.length - 1) * w.step + w.last - w.first) / w.scale, w.source)
        return Effort(
            reads=depths,
            waits=depths,
            joins=depths * joined * (taps - 1),
            windows=so_far.windows + self.length,
            stores=self.length,
            kept=taps,
            most_kept=taps,
            written_joins=joined * taps,
        )

    def work(self, t: Tiling, counted: Work) -> Work:
        """Neighbouring programs drift apart, so that memory sees them hop, and ragged sectors wait longer."""
        moved = (counted.read_bytes + counted.written_bytes) / (1 if t.schedule.vector == 1 else 2)
        return counted._replace(
            hopping_bytes=counted.hopping_bytes + moved,
            abandoned_sectors=2 * counted.abandoned_sectors,
            kept_registers=counted.kept_registers + _LOOP_REGISTERS,
        )

    def spec(self, t: Tiling, scalars: ScalarArgs) -> WalkSpec:
        routes = t.problem.reduction.routes
        return WalkSpec(t.walked_axis, _taps(t), _has_whole_windows(t), routes, scalars.passed(self.length))

    def note(self, along: list[str]) -> list[str]:
        return [f"walk {self.length}"]


def stepping_faults(t: Tiling) -> Iterator[str]:
    """Of any traversal that steps along the outermost pooled axis."""
    if not t.problem.pooled:
        yield "a walk or a slide needs a pooled axis"
    a = t.problem.pooled[0]
    if t.loops or t.lanes > 1 or t.windows[a].dilation > 1 or a == t.shared_axis:
        yield "a walk or a slide takes no loop, lanes, dilation or sharing along its axis"
    if a == t.last and t.schedule.vector > 1:
        yield "a walk or a slide gathers a cell at a time"


def _has_whole_windows(t: Tiling) -> bool:
    return not t.problem.irregular and t.windows[t.walked_axis].scale == 1


def _taps(t: Tiling) -> int:
    windows = t.windows[t.walked_axis]
    return windows.length if _has_whole_windows(t) else max(windows.taps, 2)
