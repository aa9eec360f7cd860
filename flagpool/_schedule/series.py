"""Finds the candidates that solve a problem in several passes."""

from collections.abc import Iterator

from flagpool._problem.problem import Problem
from flagpool._problem.reductions import FILTER, FILTER_GRAD
from flagpool._schedule import cost_model, search, single
from flagpool._schedule.budget import fits_in_scratch
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.strategies import copy_first, separable_passes, split_reduction

PASSES = {"separable_passes": separable_passes, "split_reduction": split_reduction, "copy_first": copy_first}
_WORTH_PASSES = 1.05  # they must be so much faster, to pay for their memory and their compiles
_MOST_SCHEDULED = 7  # passes, which bounds the time that planning takes


def best_of(name: str, problem: Problem, device: Device, rival: Candidate) -> Candidate:
    """Return the strategy's best candidate of several passes, or `rival` if none is 5% faster.

    Scheduling a pass is slow, so each iteration takes the sequence of passes with the lowest bound on its time, and
    schedules one more of them.
    """
    splits = _splits(name, problem, device)
    scheduled: dict[Problem, Candidate] = {}

    def least_seconds(one_pass: Problem) -> float:
        if one_pass in scheduled:
            return scheduled[one_pass].seconds
        return cost_model.least_seconds(one_pass.bytes_read, one_pass.bytes_written, device)

    while splits:
        passes = min(splits, key=lambda split: sum(map(least_seconds, split)))
        if sum(map(least_seconds, passes)) >= rival.seconds / _WORTH_PASSES:
            break
        waiting = [one_pass for one_pass in passes if one_pass not in scheduled]
        if not waiting:
            return _refittable(name, [scheduled[one_pass] for one_pass in passes], splits[passes], device)
        if len(scheduled) + len(waiting) > _MOST_SCHEDULED:
            del splits[passes]
        else:
            scheduled[waiting[0]] = single.best(waiting[0], device, waiting[0].reduction in (FILTER, FILTER_GRAD))
    return rival


def _refittable(name: str, parts: list[Candidate], pick: Pick, device: Device) -> Candidate:
    """Return the parts as one candidate, whose `refit` splits another problem by the same picks."""

    def refit(other: Problem) -> tuple[Pass, ...]:
        split = PASSES[name].candidate(other, device, pick) if PASSES[name].applies(other, device) else ()
        if len(split) != len(parts) or not fits_in_scratch(other, split):
            return ()
        fitted = [only for part, each in zip(parts, split, strict=True) for only in part.refit(each)]
        return tuple(fitted) if len(fitted) == len(parts) else ()

    return joined(name, parts)._replace(refit=refit)


def every(problem: Problem, device: Device) -> Iterator[tuple[str, tuple[Problem, ...]]]:
    """Yield each way to split a problem into passes, with the name of its strategy."""
    for name in (name for name, strategy in PASSES.items() if strategy.applies(problem, device)):
        yield from ((name, passes) for passes in _splits(name, problem, device))


def _splits(name: str, problem: Problem, device: Device) -> dict[tuple[Problem, ...], Pick]:
    """Return each of a strategy's splits whose buffers are small enough, with the picks that made it."""
    made = search.every(lambda pick: (PASSES[name].candidate(problem, device, pick), pick))
    return {passes: pick for passes, pick in made if fits_in_scratch(problem, passes)}


def joined(name: str, parts: list[Candidate]) -> Candidate:
    """Return one candidate that runs all the parts in turn."""
    return Candidate(sum(part.seconds for part in parts), name, sum((part.passes for part in parts), ()))
