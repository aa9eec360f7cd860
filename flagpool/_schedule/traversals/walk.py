"""Plans a walk: a block moves along the depth, reads each depth once, and keeps its partial results in registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from flagpool._kernels.spec import ArgRefs, TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import ONE_ELEMENT, AxisSchedule, Stepping, Traversal
from flagpool._lowering.tiling import Tiling, TraversalRules
from flagpool._lowering.work import LaunchWork, ThreadWork
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div

_MOST_TAPS = 15
_LOOP_REGISTERS = 22  # for the addresses and limits that outlive each step


def options(problem: Problem) -> list[tuple[AxisSchedule, Traversal]]:
    """Return the walks that are worth trying along the outermost pooled axis."""
    w = problem.windows[problem.pooled[0]]
    if problem.reduction.has_weights and not (problem.reduction.is_separable and w.scale == 1):
        return []
    if not (w.overlap and 2 <= w.taps <= _MOST_TAPS and len(problem.pooled) > 1):
        return []
    if problem.reduction.is_argmax_backward and 2 * w.source < w.length:  # most steps would compare only padding
        return []
    lengths = {ceil_div(w.size, max(round(w.size / about), 1)) for about in (8, 16, 32)}
    return [(ONE_ELEMENT, Walk(length)) for length in sorted(lengths)]


@dataclass(frozen=True)
class WalkSpec(TraversalSpec):
    """What a walk's kernel knows of the depth."""

    name: ClassVar[str] = "walk"
    axis: int
    taps: int
    has_whole_windows: bool  # each has `taps` depths, if padding counts
    is_argmax_backward: bool
    length: ArgRefs


@dataclass(frozen=True)
class Walk(Traversal, TraversalRules):
    """The traversal in which each thread computes its block at `length` depths in a row."""

    length: int  # outputs that a thread walks

    def stepping(self, problem: Problem) -> Stepping | None:
        if not problem.pooled:
            return None
        a = problem.pooled[0]
        return Stepping(
            a, AxisSchedule(problem.windows[a].length, 1) if problem.reduction.is_argmax_backward else ONE_ELEMENT, True
        )

    def block_counts(self, problem: Problem) -> dict[int, int]:
        return {a: ceil_div(problem.windows[a].size, self.length) for a in problem.pooled[:1]}

    def arrange(self, tiling: Tiling) -> None:
        tiling.index_margin = self.length

    def violations(self, tiling: Tiling) -> Iterator[str]:
        yield from stepping_violations(tiling)
        a = tiling.walked_axis
        if tiling.schedule.axes[a] != ONE_ELEMENT or len(tiling.axes) == 1 or _taps(tiling) < 2:
            yield "a walk reads one of several depths at a time, for threads that lie along other axes"
        if tiling.problem.reduction.has_weights and not (
            tiling.problem.reduction.is_separable and _has_whole_windows(tiling)
        ):
            yield "a filter is walked only if it is separable, in whole windows"
        if tiling.windows[a].last <= 0 and _has_whole_windows(tiling):
            yield "a walk starts at the source, which its first window must reach"
        if tiling.problem.reduction.has_weights and any(along.taps for along in tiling.schedule.axes[a + 1 :]):
            yield "a filter that is walked holds all its weights"
        if tiling.problem.reduction.is_argmax_backward and not (
            _has_whole_windows(tiling) and tiling.windows[a].slides
        ):
            yield "an argmax backward is walked only if its windows slide"
        if tiling.problem.reduction.is_argmax_backward and any(outer.block > 1 for outer in tiling.schedule.axes[:a]):
            yield "no block lies outside a sliding one"

    def thread_work(self, tiling: Tiling, so_far: ThreadWork) -> ThreadWork:
        w, taps = tiling.windows[tiling.walked_axis], _taps(tiling)
        joined = 0 if tiling.problem.reduction.is_argmax_backward else tiling.results
        depths = min(((self.length - 1) * w.step + w.last - w.first) / w.scale, w.source)
        return ThreadWork(
            reads=depths,
            waits=depths,
            joins=depths * joined * (taps - 1),
            windows=so_far.windows + self.length,
            stores=self.length,
            kept=taps,
            most_kept=taps,
            written_joins=joined * taps,
        )

    def launch_work(self, tiling: Tiling, counted: LaunchWork) -> LaunchWork:
        """Count that programs drift apart, so that memory sees them hop, and that ragged sectors wait longer."""
        moved = (counted.read_bytes + counted.written_bytes) / (1 if tiling.schedule.vector == 1 else 2)
        return counted._replace(
            hopping_bytes=counted.hopping_bytes + moved,
            abandoned_sectors=2 * counted.abandoned_sectors,
            kept_registers=counted.kept_registers + _LOOP_REGISTERS,
        )

    def spec(self, tiling: Tiling, scalars: ScalarArgs) -> WalkSpec:
        is_argmax_backward = tiling.problem.reduction.is_argmax_backward
        return WalkSpec(
            tiling.walked_axis,
            _taps(tiling),
            _has_whole_windows(tiling),
            is_argmax_backward,
            scalars.passed(self.length),
        )

    def note(self, along: list[str]) -> list[str]:
        return [f"walk {self.length}"]


def stepping_violations(tiling: Tiling) -> Iterator[str]:
    """Yield each rule that the tiling breaks, of those for any traversal that steps along the depth."""
    if not tiling.problem.pooled:
        yield "a walk or a slide needs a pooled axis"
    a = tiling.problem.pooled[0]
    if tiling.loops or tiling.lanes > 1 or tiling.windows[a].dilation > 1 or a == tiling.exchange_axis:
        yield "a walk or a slide takes no loop, lanes, dilation or exchange along its axis"
    if a == tiling.last and tiling.schedule.vector > 1:
        yield "a walk or a slide gathers one element at a time"


def _has_whole_windows(tiling: Tiling) -> bool:
    """Return whether every window has the same number of depths, if padding counts."""
    return not tiling.problem.is_irregular and tiling.windows[tiling.walked_axis].scale == 1


def _taps(tiling: Tiling) -> int:
    """Return how many depths a thread keeps partial results for."""
    windows = tiling.windows[tiling.walked_axis]
    return windows.length if _has_whole_windows(tiling) else max(windows.taps, 2)
