"""What one thread reads along an axis, and in which order it combines it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flagpool._kernels.spec import Stage, Table
from flagpool._lowering.schedule import AxisSchedule
from flagpool._problem.strides import dense_strides
from flagpool._problem.windows import Windows


class Footprint(NamedTuple):
    """Offsets count from the thread's origin."""

    step: int  # cells between the origins of neighbouring blocks; 0 if origins are found at run time
    span: int  # cells that one iteration of the loop covers
    loads: tuple[int, ...]
    widths: tuple[int, ...]
    cells: tuple[int, ...]
    windows: Table  # for each position of the block, indices into `cells`
    stages: tuple[Table, ...]  # the same windows, with the work that they have in common done once
    members: int  # the cells of all the windows
    combines: int  # the operations of the stages
    taps: Table = ()  # of a filter: for each cell of each window, its tap among those of one iteration


def footprint(windows: Windows, schedule: AxisSchedule, vector: int, has_weights: bool = False) -> Footprint:
    if has_weights and schedule.block % windows.scale == 0:
        return _tapped(windows[2:], schedule, vector)
    if has_weights:
        f = _looped(schedule, vector, windows.gap)
        return f._replace(taps=f.windows, stages=(f.windows,), combines=f.members)
    if schedule.taps:
        return _looped(schedule, vector, windows.gap)
    return _unrolled(windows[2:], schedule.block, vector)


@functools.lru_cache(maxsize=1024)
def _looped(schedule: AxisSchedule, vector: int, gap: int) -> Footprint:
    """Lanes interleave, so that their loads coalesce. The positions of a block all read the union of their windows.

    So either those are the same, or the reduction routes, and can tell them apart.
    """
    gap *= schedule.lanes * vector
    loads = tuple(range(0, schedule.taps * gap, gap))
    cells = tuple(load + i for load in loads for i in range(vector))
    windows = (tuple(range(len(cells))),) * schedule.block
    return _footprint(0, schedule.taps * gap, loads, (vector,) * schedule.taps, cells, windows)


@functools.lru_cache(maxsize=1024)
def _unrolled(pattern: tuple[int, ...], block: int, vector: int) -> Footprint:
    """The block spans whole periods of the windows, so that every block reads the same pattern."""
    w = Windows(0, 0, *pattern)
    spans = [w.cells(position) for position in range(block)]
    return _footprint(block * w.step // w.scale, 0, *_loads_for(spans, vector))


@functools.lru_cache(maxsize=1024)
def _tapped(pattern: tuple[int, ...], schedule: AxisSchedule, vector: int) -> Footprint:
    """Each iteration takes the next so many taps of every window in the block, which all meet them in one pattern."""
    w = Windows(0, 0, *pattern)
    reaches = [
        {tap: p * w.step + w.first - w.scale + 1 + tap * w.dilation for tap in range(schedule.taps or w.side)}
        for p in range(schedule.block)
    ]
    met = [{tap: reach // w.scale for tap, reach in each.items() if reach % w.scale == 0} for each in reaches]
    loads, widths, cells, windows = _loads_for([list(each.values()) for each in met], vector)
    step, span, members = schedule.block * w.step // w.scale, schedule.taps * w.dilation // w.scale, sum(map(len, met))
    return Footprint(step, span, loads, widths, cells, windows, (windows,), members, members, tuple(map(tuple, met)))


def _loads_for(spans: Sequence[Sequence[int]], vector: int) -> tuple[Any, ...]:
    """The loads that bring these cells, their widths, all the cells that they bring, and the spans among those."""
    loads, widths = [], []
    for _, group in itertools.groupby(sorted({c for span in spans for c in span}), key=lambda cell: cell // vector):
        inside = list(group)
        width = 1 << ((inside[0] ^ inside[-1]) % vector).bit_length()  # a halo needs only part of a vector
        loads.append(inside[0] // width * width)
        widths.append(width)
    cells = tuple(load + i for load, width in zip(loads, widths, strict=True) for i in range(width))
    windows = tuple(tuple(map(cells.index, span)) for span in spans)
    return tuple(loads), tuple(widths), cells, windows


def _footprint(
    step: int, span: int, loads: tuple[int, ...], widths: tuple[int, ...], cells: tuple[int, ...], windows: Table
) -> Footprint:
    choices = [(windows,), *(_scanned(windows, len(cells), most) for most in (2, len(windows)) if all(windows))]
    stages = min(choices, key=_combines)
    return Footprint(step, span, loads, widths, cells, windows, stages, sum(map(len, windows)), _combines(stages))


def _combines(stages: Sequence[Table]) -> int:
    return sum(max(len(group) - 1, 0) for stage in stages for group in stage)


def _scanned(windows: Table, cells: int, most: int) -> tuple[Table, Table]:
    """Up to `most` windows that hold one cell are cut after it. Their halves are then the steps of two scans."""
    halves: dict[tuple[int, ...], int] = {}
    scans: list[tuple[int, ...]] = []
    cuts: dict[tuple[int, ...], int] = {}
    for leader in windows:
        if leader in cuts:
            continue
        family = [w for w in dict.fromkeys(windows) if w not in cuts and leader[-1] in w][:most]
        cuts |= {w: w.index(leader[-1]) + 1 for w in family}
        for is_head in (True, False):
            shorter: tuple[int, ...] = ()
            for half in sorted({w[: cuts[w]] if is_head else w[cuts[w] :] for w in family} - {()}, key=len):
                known = (cells + halves[shorter],) if shorter else ()
                if half not in halves:
                    halves[half] = len(scans)
                    scans.append(half[: len(half) - len(shorter)] + known if is_head else known + half[len(shorter) :])
                shorter = half
    return tuple(scans), tuple(tuple(halves[half] for half in (w[: cuts[w]], w[cuts[w] :]) if half) for w in windows)


@functools.lru_cache(maxsize=256)
def whole_stage(axes: tuple[Footprint, ...], taps: tuple[int, ...]) -> Stage:
    """For each position of a block, all the cells of its window. With `taps`, also their weights, row-major."""
    groups = _product([f.windows for f in axes], [len(f.cells) for f in axes])
    if not any(taps):
        return Stage(0, groups)
    return Stage(0, groups, taps=_product([f.taps or ((0,),) * len(f.windows) for f in axes], taps))


def _product(tables: Sequence[Table], sizes: Sequence[int]) -> Table:
    strides = dense_strides(sizes)
    return tuple(
        tuple(sum(map(math.prod, zip(member, strides, strict=True))) for member in itertools.product(*rows))
        for rows in itertools.product(*tables)
    )


@functools.lru_cache(maxsize=256)
def reduce_stages(axes: tuple[Footprint, ...], taps: tuple[int, ...], marks_padding: bool) -> tuple[Stage, ...]:
    """Turns a thread's cells into its results an axis at a time, innermost first. Items are numbered row-major.

    A thread holds so many `taps` along each axis, and numbers their weights one axis after the other.
    """
    shape, stages = [len(f.cells) for f in axes], []
    for a in reversed(range(len(axes))):
        ends = list(axes[a].cells)
        for groups in axes[a].stages:
            old, outer, inner = shape[a], math.prod(shape[:a]), math.prod(shape[a + 1 :])
            for group in groups:
                ends.append(ends[group[-1]] if group else 0)
            if axes[a].taps or groups != tuple((i,) for i in range(old)):
                lines = [_line(old, len(groups), outer, inner, o, i) for o in range(outer) for i in range(inner)]
                table = tuple(
                    tuple(line[member] for member in group)
                    for o in range(outer)
                    for group in groups
                    for line in lines[o * inner : (o + 1) * inner]
                )
                marks = dict(pair for line in lines for pair in zip(line, ends, strict=True))
                has_padding = marks_padding and min(ends) < 0
                weights = [tuple(sum(taps[:a]) + tap for tap in each) for each in axes[a].taps for _ in range(inner)]
                marked = tuple(min(marks[i], 0) for i in range(len(marks)) if has_padding)
                stages.append(Stage(a, table, marked, tuple(weights) * outer))
            shape[a], ends = len(groups), ends[old:]
    return tuple(stages)


def _line(old: int, new: int, outer: int, inner: int, o: int, i: int) -> list[int]:
    """The numbers of the items on one line along an axis: the old ones, then the new."""
    olds = [(o * old + along) * inner + i for along in range(old)]
    return olds + [(outer * old + o * new + along) * inner + i for along in range(new)]
