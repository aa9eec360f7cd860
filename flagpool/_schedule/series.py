"""The candidates that solve a problem in a series of passes."""

from collections.abc import Iterator

from flagpool._problem.problem import Problem
from flagpool._schedule import estimate, search, single
from flagpool._schedule.budget import fits_in_scratch
from flagpool._schedule.device import Device
from flagpool._schedule.search import Pick
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.strategies import by_axes, by_chunks

PASSES = {"by_axes": by_axes, "by_chunks": by_chunks}
_WORTH_PASSES = 1.05  # they must be so much faster, to pay for their memory and their compiles
_MOST_SCHEDULED = 7  # passes, which bounds the time that planning takes


def best_of(name: str, problem: Problem, device: Device, rival: Candidate) -> Candidate:
    """Or else the rival. The next pass to be scheduled is of the series that could still be the fastest."""
    offers = _offers(name, problem, device)
    scheduled: dict[Problem, Candidate] = {}

    def least(passes: tuple[Problem, ...]) -> float:
        bounds = {it: estimate.least_seconds(it.bytes_read, it.bytes_written, device) for it in passes}
        return sum(scheduled[it].seconds if it in scheduled else bounds[it] for it in passes)

    while offers and least(passes := min(offers, key=least)) < rival.seconds / _WORTH_PASSES:
        if not (waiting := [each for each in passes if each not in scheduled]):
            return _refittable(name, [scheduled[each] for each in passes], offers[passes], device)
        if len(scheduled) + len(waiting) > _MOST_SCHEDULED:
            del offers[passes]
        else:
            scheduled[waiting[0]] = single.best(waiting[0], device)
    return rival


def _refittable(name: str, parts: list[Candidate], pick: Pick, device: Device) -> Candidate:
    def refit(other: Problem) -> tuple[Pass, ...]:
        split = PASSES[name].candidate(other, device, pick) if PASSES[name].applies(other, device) else ()
        if len(split) != len(parts) or not fits_in_scratch(other, split):
            return ()
        fitted = [only for part, each in zip(parts, split, strict=True) for only in part.refit(each)]
        return tuple(fitted) if len(fitted) == len(parts) else ()

    return joined(name, parts)._replace(refit=refit)


def every(problem: Problem, device: Device) -> Iterator[tuple[str, tuple[Problem, ...]]]:
    for name in (name for name, strategy in PASSES.items() if strategy.applies(problem, device)):
        yield from ((name, passes) for passes in _offers(name, problem, device))


def _offers(name: str, problem: Problem, device: Device) -> dict[tuple[Problem, ...], Pick]:
    made = search.every(lambda pick: (PASSES[name].candidate(problem, device, pick), pick))
    return {passes: pick for passes, pick in made if fits_in_scratch(problem, passes)}


def joined(name: str, parts: list[Candidate]) -> Candidate:
    return Candidate(sum(part.seconds for part in parts), name, sum((part.passes for part in parts), ()))
