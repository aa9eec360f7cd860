"""A thread for each position, looping over its window. It is right for everything, and a few kernels serve it all."""

from flagpool._lowering.schedule import ONE_CELL, PLAIN, AxisSchedule, Schedule
from flagpool._problem.problem import Problem
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick

# Such a problem ends before the host has launched the next kernel, so nothing else is considered.
_ELEMENTS_PER_MULTIPROCESSOR = 128
_WINDOW_CELLS = 32


def applies(problem: Problem, device: Device) -> bool:
    is_small = max(problem.inputs, problem.outputs) <= _ELEMENTS_PER_MULTIPROCESSOR * device.multiprocessors
    return is_small and problem.window_cells <= _WINDOW_CELLS


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    axes = [ONE_CELL if a in problem.pooled else PLAIN for a in range(len(problem.axes))]
    for a in problem.pooled[-1:]:
        axes[a] = AxisSchedule(1, 4)
    return problem, Schedule(tuple(axes), rows=4 * device.warp_size)
