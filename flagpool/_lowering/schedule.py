"""How one launch shares out its work. A schedule changes how fast a problem is solved, never what is computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from flagpool._kernels.spec import TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.work import Effort, Work
from flagpool._problem.problem import Problem

if TYPE_CHECKING:
    from flagpool._lowering.tiling import Tiling


class AxisSchedule(NamedTuple):
    block: int = 1  # neighbouring positions that a thread computes
    taps: int = 0  # loads in one iteration of a loop over a run-time window; 0 compiles the windows in
    lanes: int = 1  # threads that share one window


PLAIN = AxisSchedule()  # for an untouched axis
ONE_CELL = AxisSchedule(1, 1)  # for an axis that is taken a cell at a time


class Stepping(NamedTuple):
    """An axis that a traversal covers itself, a cell at a time, with no loop."""

    axis: int
    footprint: AxisSchedule = ONE_CELL
    is_walked: bool = False  # by the whole program, whose threads then lie along the other axes
    starts_in_padding: bool = False  # a thread's origin is its window's first cell, even outside the source


@dataclass(frozen=True)
class Traversal:
    """How threads cover windows. In this one each gathers those of its block. A subclass says how it differs."""

    def stepping(self, problem: Problem) -> Stepping | None:
        return None

    def block_counts(self, t: "Tiling") -> dict[int, int]:
        """For the axes that do not have a thread for each block of positions."""
        return {}

    def arrange(self, t: "Tiling") -> None:
        """Changes the last of what `Tiling` works out: the programs and their tile."""

    def faults(self, t: "Tiling") -> Iterator[str]:
        """The rules that the schedule breaks. Its kernel would give wrong numbers or a bad access."""
        yield from ()

    def effort(self, t: "Tiling", so_far: Effort) -> Effort:
        return so_far

    def work(self, t: "Tiling", counted: Work) -> Work:
        """Corrects what the estimate has counted."""
        return counted

    def spec(self, t: "Tiling", scalars: ScalarArgs) -> Any:
        """What its kernel is told."""
        return TraversalSpec()

    def note(self, along: list[str]) -> list[str]:
        """How a plan shows the axis that it steps along."""
        return along


GATHER = Traversal()


class Schedule(NamedTuple):
    axes: tuple[AxisSchedule, ...]
    vector: int = 1  # elements in a load along the last axis
    plane_axis: int = -1  # an untouched axis, of which a tile covers `planes` positions
    planes: int = 1
    neighbours: bool = False  # those planes are consecutive, as channels are; otherwise spread evenly
    rows: int = 128  # the tile's other side: blocks times lanes
    warps: int = 4
    pack: bool = False  # neighbouring threads pool their results into vector stores
    traversal: Traversal = GATHER
    sharing: Traversal | None = None  # along one more axis, threads get most of their windows from one another

    @property
    def traversals(self) -> tuple[Traversal, ...]:
        return (self.traversal, self.sharing) if self.sharing else (self.traversal,)
