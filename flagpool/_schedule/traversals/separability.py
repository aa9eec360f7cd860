"""Plans a filter as separable passes, with the separability flag to decide on the device whether they may run.

A separable filter is the outer product of a 1D filter, or line, for each axis. So [[1, 2, 1], [2, 4, 2], [1, 2, 1]] is
[1, 2, 1] along the rows and then along the columns, at 6 multiply-adds instead of 9. A 9x9x9 box takes 27 instead of
729. The host cannot tell without waiting for the GPU, and the weights may change at any time. So every call launches:

1. a check, which writes the lines, and sets the flag unless their product is the filter;
2. the separable passes, which return at once if the flag is set;
3. a direct gather, which returns at once if it is clear.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

from flagpool._kernels.spec import ArgRefs, TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import PLAIN, Schedule, Traversal
from flagpool._lowering.tiling import Tiling, TraversalRules
from flagpool._problem.operands import FLAG_WORDS, FP32, I32, WEIGHTS, Operand, operands
from flagpool._problem.problem import Axis, Problem, Strides
from flagpool._problem.reductions import SEPARABLE
from flagpool._problem.windows import untouched
from flagpool._schedule.device import Device
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.traversals.redo import Redo

_LINES = 3  # of each filter. With fewer pooled axes, the first have one weight of 1
_TILES = (256, 1024)  # weights that the check looks at in one step, a thread to each
IDLE_SECONDS = 2.5e-6  # of the check, and again of the direct gather if it finds the flag clear
_FILTER_SECONDS = 1.2e-6  # that one program of the check takes over each filter
_MANY_FILTERS, _LONG_SIDE = 32, 9  # so many different filters are a learned layer, unless they are so long
_PROGRAMS_TO_REDO = 16  # for each multiprocessor


def applies(problem: Problem) -> bool:
    """Return whether the problem is a filter of 2 or 3 axes whose shapes make it worth checking."""
    reduction, sides = problem.reduction, [problem.windows[a].side for a in problem.pooled]
    if not reduction.has_weights or reduction.is_separable or reduction.is_weight_gradient:
        return False
    if len(sides) > _LINES or math.prod(sides) == max(sides, default=1):
        return False
    sums_filters = any(problem.windows[a].is_whole for a in problem.pooled)
    is_a_layer = problem.filters >= _MANY_FILTERS and max(sides) < _LONG_SIDE
    return not sums_filters and not is_a_layer and _are_evenly_spaced(problem)


def separated(problem: Problem) -> Problem:
    """Return the same problem with the lines in place of its weights."""
    filter_stride, longest, axes = _filter_stride(problem), _longest(problem), []
    for a, axis in enumerate(problem.axes):
        stride, first = axis.strides.weights // max(filter_stride, 1) * _LINES * longest, 0
        if a in problem.pooled:
            stride, first = 1, (_LINES - len(problem.pooled) + problem.pooled.index(a)) * longest
        axes.append(axis._replace(strides=axis.strides._replace(weights=stride), first_weight=first))
    return replace(problem, reduction=SEPARABLE, axes=tuple(axes)).having(weights=_lines(problem), flag=_FLAG)


def around(problem: Problem, passes: Candidate, direct: Candidate, device: Device) -> Candidate:
    """Return a candidate that checks the weights, and then runs `passes`, for the `separated` problem, or `direct`.

    Its predicted time is for weights that are separable.
    """

    def refit(other: Problem) -> tuple[Pass, ...]:
        middle, last = passes.refit(separated(other)) if applies(other) else (), direct.refit(other)
        return middle and last and (_check_pass(other, device), *middle, *_redone(last, device))

    all_passes = _check_pass(problem, device), *passes.passes, *_redone(direct.passes, device)
    seconds = passes.seconds + (1 + len(direct.passes)) * IDLE_SECONDS + problem.filters // FLAG_WORDS * _FILTER_SECONDS
    return Candidate(seconds, "separable", all_passes, refit)


def _check_pass(problem: Problem, device: Device) -> Pass:
    """Return the pass that writes the lines and the flag."""
    pooled, filters, filter_stride = [problem.axes[a] for a in problem.pooled], problem.filters, _filter_stride(problem)
    sides = (*[1] * (_LINES - len(pooled)), *[axis.windows.side for axis in pooled])
    strides = (*[0] * (_LINES - len(pooled)), *[axis.strides.weights for axis in pooled])
    traversal = SeparabilityCheck(filters, filter_stride, sum(axis.first_weight for axis in pooled), sides, strides)
    lines = Axis(untouched(filters * _LINES * _longest(problem)), Strides(dst=1))
    tensors = operands(
        src=Operand(I32), dst=_lines(problem), weights=Operand(problem.operand(WEIGHTS).type), flag=_FLAG
    )
    tile = _TILES[math.prod(sides) > _TILES[0]]
    schedule = Schedule((PLAIN,), rows=tile, warps=tile // device.warp_size, traversal=traversal)
    return Pass("separability", Problem(SEPARABLE, (lines,), tensors), schedule)


def _redone(direct: tuple[Pass, ...], device: Device) -> list[Pass]:
    """Return the direct gather, and any copy before it, as passes that run only if the flag is set."""
    redo = Redo(_PROGRAMS_TO_REDO * device.multiprocessors)
    return [Pass("redo", each.problem.having(flag=_FLAG), each.schedule._replace(traversal=redo)) for each in direct]


@dataclass(frozen=True)
class SeparabilitySpec(TraversalSpec):
    """What the check's kernel knows of the weights."""

    name: ClassVar[str] = "separability"
    filters: ArgRefs  # how many there are, their stride, the offset of the first tap, and the room for a line
    elements: ArgRefs  # of each
    rows: ArgRefs  # as a divisor
    columns: ArgRefs
    strides: ArgRefs


@dataclass(frozen=True)
class SeparabilityCheck(Traversal, TraversalRules):
    """The traversal of the check, which visits the weights instead of the source."""

    filters: int
    filter_stride: int
    first_weight: int
    sides: tuple[int, ...]
    strides: tuple[int, ...]

    def arrange(self, tiling: Tiling) -> None:
        tiling.programs, tiling.uses_flag, tiling.needs_flag_clear = FLAG_WORDS, True, False
        reach = sum(side * abs(stride) for side, stride in zip(self.sides, self.strides, strict=True))
        tiling.index_margin = max(self.filters * self.filter_stride + reach, math.prod(self.sides))

    def spec(self, tiling: Tiling, scalars: ScalarArgs) -> SeparabilitySpec:
        filters = scalars.passed(self.filters, self.filter_stride, self.first_weight, max(self.sides))
        elements, (_, rows, columns) = scalars.passed(math.prod(self.sides)), self.sides
        return SeparabilitySpec(
            filters, elements, scalars.divisor(rows), scalars.divisor(columns), scalars.passed(*self.strides)
        )


_FLAG = Operand(I32, scratch=True)


def _lines(problem: Problem) -> Operand:
    """Return the buffer for the lines, which lasts through all the passes."""
    dtype = problem.operand(WEIGHTS).type
    return Operand(dtype if dtype.size > 4 else FP32, aligned=False, scratch=True, lasts=True)


def _longest(problem: Problem) -> int:
    """Return the longest side of a filter."""
    return max(problem.windows[a].side for a in problem.pooled)


def _are_evenly_spaced(problem: Problem) -> bool:
    """Return whether one stride leads from each filter to the next. A transposed weight has them in two dimensions."""
    axes = [axis for axis in problem.axes if axis.windows.is_untouched and axis.strides.weights]
    axes.sort(key=lambda axis: axis.strides.weights)
    return all(b.strides.weights == a.strides.weights * a.windows.size for a, b in itertools.pairwise(axes))


def _filter_stride(problem: Problem) -> int:
    """Return the stride from one filter to the next, or 0 if there is only one. Two axes can count the filters."""
    return min(
        (axis.strides.weights for axis in problem.axes if axis.windows.is_untouched and axis.strides.weights), default=0
    )
