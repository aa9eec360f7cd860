"""The candidates that solve a problem in a series of passes."""

import functools
from collections.abc import Iterator

from flagpool._problem.problem import Problem
from flagpool._schedule import estimate, search, single
from flagpool._schedule.budget import fits_in_scratch
from flagpool._schedule.device import Device
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.strategies import by_axes, by_chunks

PASSES = {"by_axes": by_axes, "by_chunks": by_chunks}
_WORTH_PASSES = 1.05  # they must be so much faster, to pay for their memory and their compiles
_MOST_SCHEDULED = 7  # passes, which bounds the time that planning takes


def best_of(name: str, problem: Problem, device: Device, rival: Candidate) -> Candidate:
    """Or else the rival. A pass is scheduled only while its series can still win."""
    scheduled: dict[Problem, float] = {}
    to_beat = limit = rival.seconds / _WORTH_PASSES

    def cost(passes: tuple[Problem, ...]) -> float:
        nonlocal to_beat
        parts = [scheduled.get(p) or estimate.least_seconds(p.bytes_read, p.bytes_written, device) for p in passes]
        is_allowed = len({*scheduled, *passes}) <= _MOST_SCHEDULED and fits_in_scratch(problem, passes)
        for i, each in enumerate(passes):
            if not is_allowed or sum(parts) >= to_beat:
                return rival.seconds + sum(parts)
            parts[i] = scheduled[each] = single.best(each, device).seconds
        to_beat = min(to_beat, sum(parts))
        return sum(parts)

    seconds, passes, pick = search.descend(functools.partial(PASSES[name].candidate, problem, device), cost)
    if seconds >= limit:
        return rival
    parts = [single.best(each, device) for each in passes]

    def refit(other: Problem) -> tuple[Pass, ...]:
        split = PASSES[name].candidate(other, device, pick) if PASSES[name].applies(other, device) else ()
        if len(split) != len(parts) or not fits_in_scratch(other, split):
            return ()
        fitted = [only for part, each in zip(parts, split, strict=True) for only in part.refit(each)]
        return tuple(fitted) if len(fitted) == len(parts) else ()

    return joined(name, parts)._replace(refit=refit)


def every(problem: Problem, device: Device) -> Iterator[tuple[str, tuple[Problem, ...]]]:
    for name, strategy in PASSES.items():
        if strategy.applies(problem, device):
            for passes in dict.fromkeys(search.every(functools.partial(strategy.candidate, problem, device))):
                if fits_in_scratch(problem, passes):
                    yield name, passes


def joined(name: str, parts: list[Candidate]) -> Candidate:
    return Candidate(sum(part.seconds for part in parts), name, sum((part.passes for part in parts), ()))
