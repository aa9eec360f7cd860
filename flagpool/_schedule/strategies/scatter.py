"""The backward of a max with far fewer windows than cells: zeros, and then a thread for each window."""

from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule
from flagpool._problem.operands import DST, DST_WINNERS
from flagpool._problem.problem import Problem
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick

_CELLS_PER_WINDOW = 6  # with fewer, most sectors would be written twice


def applies(problem: Problem, device: Device) -> bool:
    if not problem.reduction.routes or DST_WINNERS in problem.written:
        return False
    return problem.is_dense(DST) and problem.outputs >= _CELLS_PER_WINDOW * problem.inputs


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    axes = tuple(PLAIN if w.is_untouched else AxisSchedule(1, min(w.taps, 2)) for w in problem.windows)
    warps = pick("warps", (4, 1, 16, 32))
    return problem, Schedule(axes, rows=warps * device.warp_size, warps=warps, kernel="scatter")
