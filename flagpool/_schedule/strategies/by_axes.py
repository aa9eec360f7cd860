"""Some axes at a time, so that windows cost the sum of their sides and not their product.

An axis to each pass suits any problem in any layout, and bounds what the other strategies may cost.
"""

import itertools
from collections.abc import Iterator

from flagpool._problem.operands import DST_WINNERS, SRC
from flagpool._problem.problem import Problem
from flagpool._schedule.device import Device
from flagpool._schedule.passes import chained


def applies(problem: Problem, device: Device) -> bool:
    # A dilated window can miss every cell, and then has no winner to hand on.
    return bool(problem.pooled) and all(w.dilation <= w.source for w in problem.windows)


def candidates(problem: Problem, device: Device) -> Iterator[list[Problem]]:
    largest = max(problem.inputs, problem.outputs)
    for order in _orders(problem):
        for cuts in itertools.product((False, True), repeat=len(order) - 1):
            groups = [[order[0]]]
            for a, is_cut in zip(order[1:], cuts, strict=True):
                groups += [[]] * is_cut
                groups[-1] = [*groups[-1], a]
            for steps, kept in _layouts(problem, [sorted(group) for group in groups]):
                passes = chained(problem, [{a: problem.windows[a] for a in group} for group in steps], kept)
                if len(passes) > 1 and all(each.outputs <= largest for each in passes):
                    yield passes


def _orders(problem: Problem) -> list[tuple[int, ...]]:
    """Shrinking axes go first and growing ones last. Without winners, only scan order settles the sign of a zero."""
    inwards, outwards = problem.pooled, problem.pooled[::-1]
    if problem.reduction.routes:
        return [inwards]
    if problem.reduction.selects and DST_WINNERS not in problem.written:
        return [outwards]
    by_growth = tuple(sorted(inwards, key=lambda a: round(problem.windows[a].growth * 4)))
    return list(dict.fromkeys([outwards, inwards, by_growth]))


def _layouts(problem: Problem, groups: list[list[int]]) -> Iterator[tuple[list[list[int]], int]]:
    """With how many buffers keep src's layout. Where that is not dst's, a copy may be the cheapest way across."""
    yield groups, 0
    strides = [stride for axis in problem.axes if (stride := problem.stride(SRC, axis))]
    if strides != sorted(strides, reverse=True):
        pooled = [problem.axes[a].strides.src for a in problem.pooled]
        if problem.is_sum or pooled == sorted(pooled, reverse=True):
            yield groups, len(groups) - 1
            if not problem.reduction.routes:
                yield [*groups, []], len(groups)
        if not problem.reduction.routes and DST_WINNERS not in problem.written:
            yield [[], *groups], 0
