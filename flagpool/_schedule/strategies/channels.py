"""Each cell is a vector of channels, as channels-last tensors want. The store transposes if the result is contiguous."""

import math
from collections.abc import Iterator
from dataclasses import replace

from flagpool._lowering.schedule import Schedule
from flagpool._problem.operands import DST, SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import traversals, with_lanes

_LINE_BYTES = 128
_MOST_LANES = 128


def applies(problem: Problem, device: Device) -> bool:
    return channel_axis(problem) is not None


def channel_axis(problem: Problem) -> int | None:
    """An untouched axis along which the neighbours in memory lie, if rows would not find them as well."""
    last = len(problem.axes) - 1
    untouched = [a for a, w in enumerate(problem.windows) if w.is_untouched and w.size > 1]
    transposed = [a for a in untouched if problem.axes[a].strides.src == 1 and a != last]
    if transposed and not (problem.pooled and all(problem.windows[a].source == 1 for a in problem.pooled)):
        return transposed[0]
    return last if last in untouched and problem.vector(DST, last) > 1 else None


def candidates(problem: Problem, device: Device) -> Iterator[tuple[Problem, Schedule]]:
    for ordered, axis, vector, planes in tiles(problem):
        transposes = ordered.axes[axis].strides.dst != 1
        for traversal in traversals(ordered, ordered.pooled):
            for schedule in with_lanes(ordered, traversal, device.share(problem.outputs / vector), _MOST_LANES):
                lanes = math.prod(along.lanes for along in schedule.axes)
                pack = transposes and lanes == 1 and 2 * problem.outputs > problem.inputs
                is_light = problem.window_cells <= 4 and not any(w.overlap for w in problem.windows)
                for warps in (4, 8) if planes > vector and lanes == 1 else (4,):
                    warps = max(warps, lanes * planes // vector // device.warp_size)
                    for repeats in (1, 2) if is_light else (1,):  # they only keep more bytes in flight
                        rows = warps * device.warp_size * vector // planes * repeats
                        tile = {"plane_axis": axis, "planes": planes, "neighbours": True, "rows": rows, "warps": warps}
                        yield ordered, schedule._replace(**tile, pack=pack)


def tiles(problem: Problem) -> Iterator[tuple[Problem, int, int, int]]:
    """The problem, its channel axis, the channels in a thread, and those across the tile.

    Either threads follow memory, or a tile is part of a cache line by positions that share halos or sectors of dst.
    """
    axis = channel_axis(problem)
    assert axis is not None
    size, strides = problem.windows[axis].size, problem.axes[axis].strides
    full = problem.vector(SRC if strides.src == 1 else DST, axis)
    is_last, overlap = axis == len(problem.axes) - 1, any(w.overlap for w in problem.windows)
    for vector in sorted({full, max(full // 2, 1), min(full, 2) if overlap else full}):
        if is_last and vector > 1:
            yield problem, axis, vector, vector
        if not is_last:
            for part in (1, 2):
                planes = max(min(power_of_two(size), _LINE_BYTES // part // problem.itemsize(SRC)), vector)
                yield problem, axis, vector, planes
        elif problem.pooled and (planes := _LINE_BYTES // 2 // problem.itemsize(SRC)) < size:
            first = problem.pooled[0]
            axes = (*problem.axes[:first], problem.axes[axis], *problem.axes[first:axis])
            yield replace(problem, axes=axes), first, vector, planes
