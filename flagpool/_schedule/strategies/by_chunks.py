"""A window over a whole axis is first reduced in pieces, so that few of them can still fill the GPU."""

from collections.abc import Iterator

from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, ceil_div, whole
from flagpool._schedule.device import Device
from flagpool._schedule.passes import chained

_CHUNKS = (256, 2048, 8192)  # cells: for a thread with its channels, for a warp, and for a program


def applies(problem: Problem, device: Device) -> bool:
    if problem.reduction.routes or not problem.pooled or device.share(problem.outputs) >= 1:
        return False
    return problem.windows[problem.pooled[0]].is_whole


def candidates(problem: Problem, device: Device) -> Iterator[list[Problem]]:
    first, *inner = problem.pooled
    source = problem.windows[first].source
    for chunk in _CHUNKS:
        if (pieces := ceil_div(source, chunk)) > 2:
            chunks = {first: Windows(pieces, source, chunk, 0, chunk), **{a: problem.windows[a] for a in inner}}
            yield chained(problem, [chunks, {first: whole(pieces)}], 0)
