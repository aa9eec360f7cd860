"""What one thread reads, and in which order it combines it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, ceil_div

Stage = tuple[tuple[int, ...], ...]  # for each new item, the old items that it combines


class AxisSchedule(NamedTuple):
    """How one axis is shared out among threads."""

    block: int = 1  # neighbouring positions that a thread computes
    taps: int = 0  # loads in one turn of a loop over a run-time window; 0 compiles the windows in
    lanes: int = 1  # threads that share one window


class Footprint(NamedTuple):
    """A thread's reads along one axis. Offsets count from its origin."""

    step: int  # cells between the origins of neighbouring blocks; 0 if origins are found at run time
    span: int  # cells that one turn of the loop covers
    loads: tuple[int, ...]
    widths: tuple[int, ...]
    cells: tuple[int, ...]
    windows: Stage  # for each position of the block, indices into `cells`


def footprints(problem: Problem, cuts: Sequence[AxisSchedule], vector: int) -> tuple[Footprint, ...]:
    """One for each axis. Only the last is loaded in vectors."""
    vectors = [1] * (len(cuts) - 1) + [vector]
    return tuple(map(_reach, (axis.windows for axis in problem.axes), cuts, vectors))


def iterations(problem: Problem, cuts: Sequence[AxisSchedule], vector: int, walks: bool) -> list[int]:
    """How many iterations cover a block's windows along each axis. A walk takes the place of the depth's."""
    counts = [
        ceil_div(axis.windows.extent(cut.block), r.span) if r.span else 1
        for axis, cut, r in zip(problem.axes, cuts, footprints(problem, cuts, vector), strict=True)
    ]
    if walks:
        counts[problem.pooled[0]] = 1
    return counts


def _reach(windows: Windows, cut: AxisSchedule, vector: int) -> Footprint:
    if cut.taps:
        return _looped(cut, vector, windows.dilation)
    is_whole_axis = windows.covers_most and cut.block == windows.size
    return _unrolled(windows if is_whole_axis else windows._replace(size=0, source=0), cut.block, vector)


@functools.lru_cache(maxsize=256)
def _looped(cut: AxisSchedule, vector: int, dilation: int) -> Footprint:
    """Lanes interleave, so that their loads coalesce. The positions of a block all read the union of their windows.

    So either those are the same, or the reduction is `route`, which can tell them apart.
    """
    gap = cut.lanes * vector * dilation
    loads = tuple(range(0, cut.taps * gap, gap))
    cells = tuple(load + i for load in loads for i in range(vector))
    return Footprint(0, cut.taps * gap, loads, (vector,) * cut.taps, cells, (tuple(range(len(cells))),) * cut.block)


@functools.lru_cache(maxsize=256)
def _unrolled(windows: Windows, block: int, vector: int) -> Footprint:
    """The block spans whole periods of the windows, so that every block reads the same pattern.

    Windows that still have their sizes are one block, which need not read the cells outside the source.
    """
    spans = [list(windows.cells(position)) for position in range(block)]
    step = block * windows.step // windows.scale
    if windows.size:
        spans, step = [[cell for cell in span if 0 <= cell < windows.source] for span in spans], vector
    assert block % windows.scale == step % vector == 0, "the planner chose a block that does not repeat"
    needed = sorted({cell for span in spans for cell in span})
    loads, widths = [], []
    for _, group in itertools.groupby(needed, key=lambda cell: cell // vector):
        inside = list(group)
        width = 1 << ((inside[0] ^ inside[-1]) % vector).bit_length()  # a halo needs only part of a vector
        loads.append(inside[0] // width * width)
        widths.append(width)
    cells = tuple(load + i for load, width in zip(loads, widths, strict=True) for i in range(width))
    members = tuple(tuple(map(cells.index, span)) for span in spans)
    return Footprint(step, 0, tuple(loads), tuple(widths), cells, members)


@functools.lru_cache(maxsize=256)
def reduce_stages(axes: tuple[Footprint, ...], separable: bool) -> tuple[Stage, ...]:
    """Stages that turn a thread's cells into its results. Items are numbered row-major, and listed in scan order.

    A separable reduction takes one axis at a time, innermost first, so that neighbours share partial results.
    """
    shape = [len(r.cells) for r in axes]
    if not separable:
        return (_product([r.windows for r in axes], shape),)
    stages = []
    for a in reversed(range(len(axes))):
        for groups in _shared_parts(axes[a].windows):
            if groups != _unchanged(shape[a]):
                stages.append(_product([groups if b == a else _unchanged(n) for b, n in enumerate(shape)], shape))
            shape[a] = len(groups)
    return tuple(stages)


def _shared_parts(windows: Stage) -> list[Stage]:
    """Long windows that overlap are first cut into aligned runs, so that each run is reduced only once."""
    longest = max(map(len, windows))
    if len(windows) == 1 or longest < 3:
        return [windows]
    length = 2 if longest < 9 else 4
    cut = [[tuple(run) for _, run in itertools.groupby(window, key=lambda cell: cell // length)] for window in windows]
    runs = sorted({run for window in cut for run in window})
    if len(runs) == sum(map(len, cut)):
        return [windows]
    return [tuple(runs), tuple(tuple(map(runs.index, window)) for window in cut)]


def _unchanged(count: int) -> Stage:
    return tuple((i,) for i in range(count))


def _product(groups: list[Stage], shape: list[int]) -> Stage:
    """The stage over a grid of items that groups them so along each axis."""
    strides = [math.prod(shape[a + 1 :]) for a in range(len(shape))]
    return tuple(
        tuple(sum(map(math.prod, zip(item, strides, strict=True))) for item in itertools.product(*group))
        for group in itertools.product(*groups)
    )
