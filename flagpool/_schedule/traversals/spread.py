"""The backward of one whole window: a fill whose value changes from row to row, however the rows are aligned."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from flagpool._kernels.spec import TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import ONE_CELL, PLAIN, Schedule, Traversal
from flagpool._lowering.tiling import Tiling
from flagpool._lowering.work import Work
from flagpool._problem.operands import DST, VECTOR_BYTES
from flagpool._problem.problem import Problem
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.traffic import SECTOR

_VECTORS = 2  # that each thread stores


def applies(problem: Problem, device: Device) -> bool:
    return problem.is_broadcast


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    rows = 4 * device.warp_size * _VECTORS * VECTOR_BYTES // problem.itemsize(DST)
    return problem, Schedule((*[PLAIN] * (len(problem.axes) - 1), ONE_CELL), rows=rows, traversal=Spread())


@dataclass(frozen=True)
class SpreadSpec(TraversalSpec):
    name: ClassVar[str] = "spread"


@dataclass(frozen=True)
class Spread(Traversal):
    def arrange(self, t: Tiling) -> None:
        """The tile has a row for each vector."""
        t.pack, t.packed_from = VECTOR_BYTES // t.problem.itemsize(DST), 0
        t.height = t.schedule.rows // t.pack

    def faults(self, t: Tiling) -> Iterator[str]:
        s = t.schedule
        is_plain = s == Schedule(s.axes, rows=s.rows, warps=s.warps, traversal=self)
        if not (t.problem.is_broadcast and is_plain and t.results == t.lanes == 1 and t.height):
            yield "a spread copies each cell of src along a row of a dense dst, in whole vectors"

    def work(self, t: Tiling, counted: Work) -> Work:
        """Its few instructions hide behind its stores."""
        written, read = counted.written_bytes, t.problem.bytes_read
        return Work(t.programs, counted.warps, counted.warp_size, written, written / SECTOR, read_bytes=read, waits=1)

    def spec(self, t: Tiling, scalars: ScalarArgs) -> SpreadSpec:
        return SpreadSpec()
