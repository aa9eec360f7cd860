"""The backward of a global average: a fill whose value changes from row to row, however the rows are aligned."""

from flagpool._lowering.schedule import ONE_CELL, PLAIN, Schedule
from flagpool._problem.operands import DST, VECTOR_BYTES
from flagpool._problem.problem import Problem
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick

_VECTORS = 2  # that each thread stores


def applies(problem: Problem, device: Device) -> bool:
    return problem.is_broadcast


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    rows = 4 * device.warp_size * _VECTORS * VECTOR_BYTES // problem.itemsize(DST)
    return problem, Schedule((*[PLAIN] * (len(problem.axes) - 1), ONE_CELL), rows=rows, kernel="spread")
