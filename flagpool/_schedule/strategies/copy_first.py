"""Copies a filter's source into the layout of its result, and then filters the copy.

A channels-last layer gets a contiguous gradient from any later operator that drops the layout. Threads that lie along
the channels would then each touch a cache line of their own, once for every tap.
"""

from dataclasses import replace

from flagpool._problem.operands import DST, SRC, Operand, operands
from flagpool._problem.problem import Axis, Problem, Strides, simplified
from flagpool._problem.reductions import FILTER, FILTER_GRAD, MEAN
from flagpool._problem.strides import dense_strides
from flagpool._problem.windows import untouched
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick


def applies(problem: Problem, device: Device) -> bool:
    """Return whether the problem is a direct filter whose src and dst have different layouts."""
    return problem.reduction in (FILTER, FILTER_GRAD) and problem.is_permuted


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, ...]:
    """Return the problems of the copy and of the filter. An axis along which src is expanded stays so."""
    sizes = [axis.windows.source if axis.strides.src else 1 for axis in problem.axes]
    copied, filtered = [], []
    for axis, size, dense in zip(problem.axes, sizes, dense_strides(sizes), strict=True):
        copied.append(Axis(untouched(size), Strides(axis.strides.src, dense)))
        filtered.append(axis._replace(strides=axis.strides._replace(src=dense if axis.strides.src else 0)))
    src = problem.operand(SRC)
    buffer = Operand(src.type, not problem.is_dynamic or problem.operand(DST).aligned, scratch=True)
    copy = Problem(MEAN, tuple(copied), operands(src=src, dst=buffer), is_dynamic=problem.is_dynamic)
    return simplified(copy), simplified(replace(problem, axes=tuple(filtered)).having(src=buffer))
