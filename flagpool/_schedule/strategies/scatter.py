"""The backward of a max with far fewer windows than cells: zeros everywhere, then a thread for each window."""

from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule
from flagpool._problem.operands import DST, DST_WINNERS
from flagpool._problem.problem import Problem
from flagpool._problem.strides import dense_strides
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick

_CELLS_PER_WINDOW = 8  # with fewer, most sectors would be written twice


def applies(problem: Problem, device: Device) -> bool:
    if not problem.reduction.routes or DST_WINNERS in problem.written:
        return False
    dense = dense_strides([w.size for w in problem.windows])
    is_dense = all(problem.stride(DST, axis) in (0, stride) for axis, stride in zip(problem.axes, dense, strict=True))
    return is_dense and problem.outputs >= _CELLS_PER_WINDOW * problem.inputs


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    axes = tuple(PLAIN if w.is_untouched else AxisSchedule(1, min(w.taps, 2)) for w in problem.windows)
    return problem, Schedule(axes, rows=4 * device.warp_size, kernel="scatter")
