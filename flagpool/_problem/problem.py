"""One description for every pooling call: a reduction, and windows and strides along a few axes."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from flagpool._problem.windows import Windows, untouched, whole

VECTOR_BYTES = 16
SRC, DST, INDICES = range(3)  # the operands

# mean:   sum a window, then divide by its count            (average, forward)
# spread: divide each cell by its own count, then sum       (average, backward)
# max:    the largest cell and its index                    (max, forward)
# route:  sum the cells whose index names this position     (max, backward)
Reduction = Literal["mean", "weighted_sum", "max", "max_grad"]


class Strides(NamedTuple):
    src: int
    dst: int
    indices: int = 0  # of the tensor that `max` writes beside dst and `route` reads beside src
    place: int = 0  # what a step along the axis adds to the value of an index


class Axis(NamedTuple):
    windows: Windows  # for each position of dst, the cells of src that it reads
    strides: Strides
    counts: Windows | None = None  # the forward windows whose lengths divide, if they differ


class Operand(NamedTuple):
    itemsize: int
    aligned: bool  # its first element lies on a multiple of VECTOR_BYTES


class Problem(NamedTuple):
    """dst[position] = reduction(src[windows(position)]) / divisor. Axes are in dst's order, outermost first."""

    reduction: Reduction
    axes: tuple[Axis, ...]
    operands: tuple[Operand, ...]  # src, dst and, for max and route, indices
    divisor: int = 1
    irregular: bool = False  # adaptive windows that are not worth compiling in: each input size has its own

    @property
    def outputs(self) -> int:
        return math.prod(axis.windows.size for axis in self.axes)

    @property
    def inputs(self) -> int:
        return math.prod(axis.windows.source for axis in self.axes)

    @property
    def is_sum(self) -> bool:
        return self.reduction in ("mean", "weighted_sum")

    @property
    def window_cells(self) -> int:
        """No window has more cells than this."""
        return math.prod(axis.windows.taps for axis in self.axes)

    @property
    def pooled(self) -> list[int]:
        return [a for a, axis in enumerate(self.axes) if not axis.windows.is_untouched]

    @property
    def written(self) -> tuple[int, ...]:
        return (DST, INDICES) if self.reduction == "max" else (DST,)

    def extent(self, operand: int, axis: Axis) -> int:
        """How many cells of an operand lie along an axis."""
        return axis.windows.size if operand in self.written else axis.windows.source

    def stride(self, operand: int, axis: Axis) -> int:
        """0 for a lone cell, whose stride can be anything."""
        return axis.strides[operand] if self.extent(operand, axis) > 1 else 0

    def vector(self, operand: int, along: int) -> int:
        """The most elements of an operand that one aligned access along an axis can cover."""
        itemsize, aligned = self.operands[operand]
        if not aligned or self.axes[along].strides[operand] != 1:
            return 1
        run = self.extent(operand, self.axes[along])
        others = (self.stride(operand, axis) for a, axis in enumerate(self.axes) if a != along)
        return math.gcd(VECTOR_BYTES // itemsize, run, *others)


def simplified(problem: Problem) -> Problem:
    """The same problem on as few axes as possible, with equal counts folded into the divisor."""
    axes: list[Axis] = []
    divisor = problem.divisor
    for axis in problem.axes:
        if axis.counts and (count := _only_count(axis.counts, problem.irregular)):
            axis, divisor = axis._replace(counts=None), divisor * count
        axis = axis._replace(windows=_canonical(axis.windows))
        if axis.windows == untouched(1) and not axis.counts:
            continue
        merged = _merged(problem, axes[-1], axis) if axes else None
        if merged:
            axes[-1] = merged
        else:
            axes.append(axis)
    if problem.reduction == "weighted_sum" and not any(axis.counts for axis in axes):
        problem = problem._replace(reduction="mean")  # one divisor can as well come last
    if all(axis.windows.is_untouched and not axis.counts for axis in axes):
        problem = problem._replace(irregular=False)
    return problem._replace(axes=tuple(axes) or (Axis(untouched(1), Strides(0, 0)),), divisor=divisor)


def _only_count(counts: Windows, irregular: bool) -> int | None:
    """The length of every window, if they all have one."""
    if counts.size == 1 or counts.is_untouched:
        return counts.count(0)
    if irregular:  # would need its own kernel for each subset of the axes that happens to divide
        return None
    longest = counts.last - counts.first
    return longest if counts.count(0) == counts.count(counts.size - 1) == longest else None


def _canonical(windows: Windows) -> Windows:
    """One spelling each for 'all cells to one position' and 'one cell to all positions'."""
    if windows.dilation == 1:
        if windows.size == 1 and windows.count(0) == windows.source:
            return whole(windows.source)
        if windows.source == 1 and windows.count(0) == windows.count(windows.size - 1) == 1:
            return whole(windows.size).transposed()
    return windows


def _merged(problem: Problem, outer: Axis, inner: Axis) -> Axis | None:
    pair = outer.windows, inner.windows
    size, source = pair[0].size * pair[1].size, pair[0].source * pair[1].source
    if outer.counts or inner.counts:
        return None
    if all(windows.is_untouched for windows in pair):
        windows = untouched(size)
    elif all(windows.is_whole for windows in pair):
        windows = whole(source)
    elif all(windows.transposed().is_whole for windows in pair):
        windows = whole(size).transposed()
    else:
        return None
    # Places count cells of the forward's input, which is the longer side of any axis that merges.
    lengths: Iterable[int] = (
        *(problem.extent(operand, inner) for operand in (SRC, DST, INDICES)),
        max(inner.windows.size, inner.windows.source),
    )
    continues = all(n == 1 or a == b * n for a, b, n in zip(outer.strides, inner.strides, lengths, strict=True))
    return Axis(windows, inner.strides) if continues else None
