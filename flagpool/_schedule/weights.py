"""Adds the small pass that moves weights between PyTorch's layout and one with the filters innermost.

PyTorch keeps each filter's taps together. Threads that lie along the channels would then each touch a cache line of
their own for every tap, which costs more than the convolution. So such a filter first copies its weights into a buffer
in which neighbouring filters are adjacent. A weight gradient writes its partial sums in that layout too, and a last
pass adds up their chunks, in a fixed order, and rounds once.
"""

from dataclasses import replace

from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import FP32, WEIGHTS, Operand, operands
from flagpool._problem.problem import Axis, Problem, Strides, extent, simplified
from flagpool._problem.reductions import MEAN
from flagpool._problem.strides import dense_strides
from flagpool._problem.windows import untouched, whole
from flagpool._schedule.device import Device
from flagpool._schedule.single import Pass
from flagpool._schedule.traversals.weight_gradient import WeightGradient, weight_count

_FEW_CHUNKS = 24  # that one thread adds up. More are shared by a warp's worth of lanes
_SECTOR_FLOATS = 8


def with_weights_pass(main: Pass, tiling: Tiling, device: Device) -> tuple[Pass, Pass]:
    """Return the two passes that take the place of one whose tiling `moves_weights`, in their order."""
    traversal, weights = main.schedule.traversal, main.problem.operand(WEIGHTS)
    real = Operand(weights.type, aligned=False, stands_for=WEIGHTS)
    is_gradient = isinstance(traversal, WeightGradient)
    buffer = Operand(weights.type if weights.type.size > 4 else FP32, aligned=False, scratch=True, lasts=is_gradient)
    reordered, axes = _filters_innermost(main.problem, tiling.fastest_axis)
    main = main._replace(problem=reordered.having(weights=buffer._replace(aligned=not is_gradient)))
    if not isinstance(traversal, WeightGradient):
        copy = simplified(Problem(MEAN, axes, operands(src=real, dst=buffer), is_dynamic=True))
        return Pass("weights", copy, Schedule((PLAIN,) * len(copy.axes), rows=4 * device.warp_size)), main

    axes = tuple([axis._replace(strides=Strides(axis.strides.dst, axis.strides.src)) for axis in axes])
    total = simplified(Problem(MEAN, axes, operands(src=buffer, dst=real), is_dynamic=True))
    chunks = traversal.split(tiling).chunks
    total = replace(total, axes=(*total.axes, Axis(whole(chunks), Strides(src=weight_count(reordered)))))
    lanes = 1 if chunks <= _FEW_CHUNKS else device.warp_size
    along = (*[PLAIN] * (len(total.axes) - 1), AxisSchedule(1, 8, lanes))
    schedule = Schedule(along, 1, len(along) - 2, _SECTOR_FLOATS, True, device.warp_size, _SECTOR_FLOATS)
    return main, Pass("weights", total, schedule)


def _filters_innermost(problem: Problem, innermost: int) -> tuple[Problem, tuple[Axis, ...]]:
    """Return the problem with dense weights, taps outermost, and the axes of a copy from the real weights to those."""
    order = [a for a, axis in enumerate(problem.axes) if axis.strides.weights]
    order.sort(key=lambda a: (a not in problem.pooled, a == innermost))
    sizes = [extent(WEIGHTS, problem.axes[a]) for a in order]
    axes, copied = list(problem.axes), []
    for a, size, dense in zip(order, sizes, dense_strides(sizes), strict=True):
        strides = axes[a].strides
        copied.append(Axis(untouched(size), Strides(abs(strides.weights), dense)))
        if strides.weights < 0:  # a backward meets the taps from the last to the first
            axes[a] = axes[a]._replace(strides=strides._replace(weights=-dense), first_weight=(size - 1) * dense)
        else:
            axes[a] = axes[a]._replace(strides=strides._replace(weights=dense))
    return replace(problem, axes=tuple(axes)), tuple(copied)
