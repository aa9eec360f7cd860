"""Defines `Problem`, the one description of every call: a reduction, and windows and strides along a few axes.

A kernel reads `src` and writes `dst`. In a forward those are the input and the output. In a backward they are
grad_output and grad_input, and the windows are transposed.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from flagpool._problem.operands import (
    BIAS,
    DST,
    DST_ARGMAX,
    FP16,
    ROLE_NAMES,
    SRC,
    SRC_ARGMAX,
    VECTOR_BYTES,
    WEIGHTS,
    Operand,
    operands,
)
from flagpool._problem.reductions import MEAN, Reduction
from flagpool._problem.shape_trace import gcd
from flagpool._problem.strides import dense_strides
from flagpool._problem.windows import Windows, untouched, whole


class Strides(NamedTuple):
    """The stride of each operand along one axis, in elements."""

    src: int = 0
    dst: int = 0
    src_argmax: int = 0
    dst_argmax: int = 0
    weights: int = 0  # from tap to tap, or along an untouched axis from filter to filter
    bias: int = 0


class Axis(NamedTuple):
    """One axis of a problem: a spatial one that is pooled, or an untouched one such as the batch or the channels."""

    windows: Windows  # for each output index, the elements of src that it reads
    strides: Strides
    counts: Windows | None = None  # the forward's windows, where their lengths divide the sums or decode offsets
    index_stride: int = 0  # what one step along this axis adds to an argmax
    relative: bool = False  # the argmax counts from the window's start (an offset), not the axis's (an index)
    first_weight: int = 0  # what this axis adds to the offset of a window's first tap


@dataclass(frozen=True)
class Problem:
    """The computation `dst[i] = reduction(src[windows(i)]) / divisor`. Axes are in dst's order, outermost first."""

    reduction: Reduction
    axes: tuple[Axis, ...]
    operands: tuple[Operand | None, ...]  # by role
    divisor: int = 1
    is_irregular: bool = False  # it has adaptive windows that differ for each input size, so they are not compiled in
    in_order: bool = True  # earlier passes reduced only inner axes, so the first of two equal maxima is the argmax
    is_dynamic: bool = False  # its kernels serve other sizes too, so they mask every edge

    def __hash__(self) -> int:
        return hash(self.windows)  # the planner asks at every step, and all the fields would take too long

    @cached_property
    def outputs(self) -> int:
        """Return the number of elements in dst."""
        return math.prod(axis.windows.size for axis in self.axes)

    @cached_property
    def inputs(self) -> int:
        """Return the number of elements in src."""
        return math.prod(axis.windows.source for axis in self.axes)

    @cached_property
    def window_elements(self) -> int:
        """Return the most elements that a window has."""
        return math.prod(axis.windows.taps for axis in self.axes)

    @cached_property
    def windows(self) -> tuple[Windows, ...]:
        """Return the windows along each axis."""
        return tuple(axis.windows for axis in self.axes)

    @cached_property
    def pooled(self) -> tuple[int, ...]:
        """Return the numbers of the axes that are not untouched."""
        return tuple(a for a, windows in enumerate(self.windows) if not windows.is_untouched)

    @cached_property
    def read(self) -> tuple[int, ...]:
        """Return the roles of the operands that are read window by window, which leaves out weights and bias."""
        return tuple(role for role in (SRC, SRC_ARGMAX) if self.operands[role])

    @cached_property
    def written(self) -> tuple[int, ...]:
        """Return the roles of the results."""
        return tuple(role for role in (DST, DST_ARGMAX) if self.operands[role])

    @cached_property
    def bytes_read(self) -> int:
        """Return the size of the operands in `read`."""
        return sum(map(self.nbytes, self.read))

    @cached_property
    def share_read(self) -> float:
        """Return the share of src's rows that lie in some window. Large strides and dilations skip the others."""
        return math.prod([min(w.taps * w.scale / w.step, 1 / gcd(w.step, w.dilation)) for w in self.windows[:-1]])

    @cached_property
    def bytes_written(self) -> int:
        """Return the size of the results."""
        return sum(map(self.nbytes, self.written))

    @cached_property
    def dst_order(self) -> list[int]:
        """Return the axes along which dst has more than one element, innermost in memory first."""
        return sorted((a for a, w in enumerate(self.windows) if w.size > 1), key=lambda a: self.axes[a].strides.dst)

    @cached_property
    def is_sum(self) -> bool:
        """Return whether the reduction is a plain sum, as in an average pool or its backward."""
        return not (self.reduction.selects or self.reduction.is_argmax_backward or self.reduction.has_weights)

    @cached_property
    def is_permuted(self) -> bool:
        """Return whether src lies in memory in another order than that of the axes."""
        strides = [stride for axis in self.axes if (stride := self.stride(SRC, axis))]
        return strides != sorted(strides, reverse=True)

    @cached_property
    def filters(self) -> int:
        """Return how many different filters there are. The input's gradient sums over a whole axis of them."""
        axes = [axis for axis in self.axes if axis.windows.is_untouched or axis.windows.is_whole]
        return math.prod(axis.windows.source for axis in axes if axis.strides.weights)

    def having(self, **by_name: Operand | None) -> "Problem":
        """Return the same problem with other operands in the named roles."""
        return replace(self, operands=operands(**dict(zip(ROLE_NAMES, self.operands, strict=True)) | by_name))

    def made_dynamic(self) -> "Problem":
        """Return the problem for a kernel that serves any size. Only channels-last operands keep their vectors."""
        channels = [axis for axis in self.axes if axis.windows.is_untouched]
        made_dynamic = list(self.operands)
        for role in (*self.read, *self.written):
            if not any(axis.strides[role] == 1 for axis in channels):
                made_dynamic[role] = self.operand(role)._replace(aligned=False)
        return replace(self, operands=tuple(made_dynamic), is_dynamic=True)

    def operand(self, role: int) -> Operand:
        """Return the operand in a role that the problem has."""
        operand = self.operands[role]
        assert operand is not None
        return operand

    def itemsize(self, role: int) -> int:
        """Return the bytes in one element of an operand."""
        return self.operands[role].type.size  # type: ignore[union-attr]

    def nbytes(self, role: int) -> int:
        """Return the bytes in all the elements of an operand."""
        return (self.outputs if role in self.written else self.inputs) * self.itemsize(role)

    def stride(self, role: int, axis: Axis) -> int:
        """Return an operand's stride along an axis. That is 0 for a size of 1, whose real stride can be anything."""
        return axis.strides[role] if extent(role, axis) > 1 else 0

    def is_dense(self, role: int) -> bool:
        """Return whether an operand is contiguous in the order of the axes."""
        dense = dense_strides([extent(role, axis) for axis in self.axes])
        return all(axis.strides[role] == n or extent(role, axis) == 1 for axis, n in zip(self.axes, dense, strict=True))

    def vector(self, role: int, along: int) -> int:
        """Return the most elements of an operand that one aligned load or store along an axis can cover."""
        return self._vectors.get((role, along), 1)

    @cached_property
    def _vectors(self) -> dict[tuple[int, int], int]:
        """Return `vector` for each aligned operand, along each axis on which its stride is 1."""
        return {
            (role, along): self._vector(role, along)
            for role in (*self.read, *self.written, WEIGHTS)
            if self.operands[role] and self.operand(role).aligned
            for along, dense in enumerate(self.axes)
            if dense.strides[role] == 1
        }

    def _vector(self, role: int, along: int) -> int:
        lengths = [extent(role, axis) if a == along else self.stride(role, axis) for a, axis in enumerate(self.axes)]
        return gcd(VECTOR_BYTES // self.itemsize(role), *lengths) if self.operand(role).aligned else 1


def extent(role: int, axis: Axis) -> int:
    """Return the size of an operand along an axis."""
    if role == WEIGHTS and not axis.windows.is_untouched:
        return axis.windows.side
    return axis.windows.size if role in (DST, DST_ARGMAX, BIAS) else axis.windows.source


def simplified(problem: Problem) -> Problem:
    """Return the same problem on as few axes as possible, with counts that never vary folded into the divisor.

    An average's backward that can safely divide once, at the end, becomes a MEAN.
    """
    axes: list[Axis] = []
    divisor = problem.divisor
    for axis in problem.axes:
        is_divisor = not problem.reduction.converts_offsets
        count = _only_count(axis.counts, problem.is_irregular) if axis.counts and is_divisor else None
        if count:
            axis, divisor = axis._replace(counts=None), divisor * count
        has_taps = problem.reduction.has_weights and not axis.windows.is_untouched
        axis = axis if has_taps else axis._replace(windows=_canonical(axis.windows))
        if axis.windows == untouched(1) and not axis.counts:
            continue
        merged = _merged(axes[-1], axis) if axes and not has_taps else None
        if merged:
            axes[-1] = merged
        else:
            axes.append(axis)
    is_counted = any(axis.counts for axis in axes)
    # One divisor can come last, unless the sum could overflow before it. That of float16 is kept in float32.
    could_overflow = abs(divisor) > 1 and problem.operand(SRC).type != FP16 and any(a.windows.taps > 1 for a in axes)
    return replace(
        problem,
        reduction=MEAN
        if problem.reduction.divides_terms and not is_counted and not could_overflow
        else problem.reduction,
        axes=tuple(axes) or (Axis(untouched(1), Strides()),),
        divisor=divisor,
        is_irregular=problem.is_irregular and (is_counted or not all(axis.windows.is_untouched for axis in axes)),
    )


def _only_count(counts: Windows, is_irregular: bool) -> int | None:
    """Return the length of the windows if they all have the same, and otherwise None."""
    if counts.size == 1 or counts.is_untouched:
        return counts.count(0)
    if is_irregular:  # would need its own kernel for each subset of the axes that happens to divide
        return None
    longest = counts.last - counts.first
    return longest if counts.count(0) == counts.count(counts.size - 1) == longest else None


def _canonical(windows: Windows) -> Windows:
    """Return the one standard form of windows that reduce a whole axis or broadcast one element, or else `windows`."""
    if windows.dilation == 1:
        if windows.size == 1 and windows.count(0) == windows.source:
            return whole(windows.source)
        if windows.source == 1 and windows.count(0) == windows.count(windows.size - 1) == 1:
            return whole(windows.size).transposed()
    return windows


def _merged(outer: Axis, inner: Axis) -> Axis | None:
    """Return one axis that stands for two neighbouring ones, or None if their windows or strides do not allow that."""
    pair = outer.windows, inner.windows
    size, source = pair[0].size * pair[1].size, pair[0].source * pair[1].source
    if outer.counts or inner.counts or outer.relative or inner.relative:
        return None
    if all(windows.is_untouched for windows in pair):
        windows = untouched(size)
    elif all(windows.is_whole for windows in pair):
        windows = whole(source)
    elif all(windows.transposed().is_whole for windows in pair):
        windows = whole(size).transposed()
    else:
        return None
    lengths = [extent(role, inner) for role in range(len(inner.strides))]
    continues = all(n == 1 or a == b * n for a, b, n in zip(outer.strides, inner.strides, lengths, strict=True))
    # An argmax counts elements of the forward's input, which is the longer side of any axis that merges.
    counts_on = outer.index_stride == inner.index_stride * max(inner.windows.size, inner.windows.source)
    return inner._replace(windows=windows) if continues and counts_on else None
