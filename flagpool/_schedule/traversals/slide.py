"""The long sliding windows of a block, along the outermost pooled axis, share the work on their common middle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from flagpool._kernels.spec import TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import AxisSchedule, Stepping, Traversal
from flagpool._lowering.tiling import Tiling
from flagpool._lowering.work import Effort
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div
from flagpool._schedule.traversals.walk import stepping_faults

LONG = 7  # taps, from which a sliding block is worth a loop of its own


def options(problem: Problem) -> list[tuple[AxisSchedule, Traversal]]:
    w = problem.windows[problem.pooled[0]]
    if not w.slides or w.length < LONG or problem.reduction.routes or problem.reduction.filters:
        return []
    return [(AxisSchedule(block, taps), Slide()) for block, taps in ((4, 2), (8, 4), (16, 4))]


@dataclass(frozen=True)
class SlideSpec(TraversalSpec):
    name: ClassVar[str] = "slide"
    axis: int
    taps: int  # of the middle, in one iteration


@dataclass(frozen=True)
class Slide(Traversal):
    def stepping(self, problem: Problem) -> Stepping | None:
        return Stepping(problem.pooled[0], starts_in_padding=True) if problem.pooled else None

    def arrange(self, t: Tiling) -> None:
        t.fences = False

    def faults(self, t: Tiling) -> Iterator[str]:
        yield from stepping_faults(t)
        a = t.problem.pooled[0]
        w, along = t.windows[a], t.schedule.axes[a]
        if (
            t.problem.reduction.routes
            or t.problem.reduction.filters
            or not (w.slides and along.taps and 2 <= along.block <= w.length)
        ):
            yield "the windows of a sliding block must have a cell in common"
        if any(outer.block > 1 for outer in t.schedule.axes[:a]):
            yield "no block lies outside a sliding one"

    def effort(self, t: Tiling, so_far: Effort) -> Effort:
        """It reads heads and tails, and then its middle in rounds."""
        a = t.problem.pooled[0]
        block, taps, _ = t.schedule.axes[a]
        rounds = ceil_div(t.windows[a].length - block, taps)
        reads = 2 * block - 1 + rounds * taps
        return so_far._replace(
            reads=reads,
            waits=1 + rounds,
            joins=(reads + t.results) * t.results / block,
            most_kept=2,
            written_reads=2 * block - 1 + taps,
            written_joins=3 * t.results,
        )

    def spec(self, t: Tiling, scalars: ScalarArgs) -> SlideSpec:
        return SlideSpec(t.problem.pooled[0], t.schedule.axes[t.problem.pooled[0]].taps)

    def note(self, along: list[str]) -> list[str]:
        return [*along, "slide"]
