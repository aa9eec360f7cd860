"""Lists the candidates for a problem, and picks the one with the least estimated time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flagpool._lowering.schedule import PLAIN, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, FLAG
from flagpool._problem.problem import Axis, Problem, Strides
from flagpool._problem.reductions import ZERO
from flagpool._problem.windows import untouched
from flagpool._schedule import estimate
from flagpool._schedule.budget import is_affordable
from flagpool._schedule.device import Device
from flagpool._schedule.strategies import LAUNCHES, PASSES, tiny
from flagpool._schedule.validate import tiling_of

_FILL_BYTES = 8192  # for a program: 64 in each thread


class Pass(NamedTuple):
    strategy: str
    problem: Problem
    schedule: Schedule


class Candidate(NamedTuple):
    seconds: float  # estimated
    strategy: str
    passes: tuple[Pass, ...]


_override: Callable[[Problem, Device], Candidate] | None = None


@contextlib.contextmanager
def overridden(chooser: Callable[[Problem, Device], Candidate]) -> Iterator[None]:
    """For tests: plans that are made in this block come from `chooser`, in every thread. They are still validated."""
    global _override
    before, _override = _override, chooser
    try:
        yield
    finally:
        _override = before


def choose(problem: Problem, device: Device) -> Candidate:
    if _override:
        return _override(problem, device)
    best = _best_launch(problem, device)
    if best.strategy != "tiny":
        for name, problems in series(problem, device):
            if sum(estimate.least_seconds(p.bytes_read, p.bytes_written, device) for p in problems) < best.seconds:
                best = min(best, _scheduled(name, problems, device), key=lambda candidate: candidate.seconds)
    return best


def candidates(problem: Problem, device: Device) -> list[Candidate]:
    """All of them, the best first. Each pass of a series has its best schedule."""
    chains = (_scheduled(name, problems, device) for name, problems in series(problem, device))
    return sorted([*launches(problem, device), *chains], key=lambda candidate: candidate.seconds)


def launches(problem: Problem, device: Device) -> Iterator[Candidate]:
    for name, strategy in LAUNCHES.items():
        if name == "tiny" or strategy.applies(problem, device):
            for ordered, schedule in dict.fromkeys(strategy.candidates(problem, device)):
                tiling = tiling_of(ordered, schedule)
                if not isinstance(tiling, str) and is_affordable(tiling, device):
                    yield _estimated(name, tiling, device)


@functools.lru_cache(maxsize=64)  # series share their passes
def _best_launch(problem: Problem, device: Device) -> Candidate:
    found = launches(problem, device)
    return next(found) if tiny.applies(problem, device) else min(found, key=lambda candidate: candidate.seconds)


def series(problem: Problem, device: Device) -> Iterator[tuple[str, tuple[Problem, ...]]]:
    for name, strategy in PASSES.items():
        if strategy.applies(problem, device):
            yield from (
                (name, problems) for problems in dict.fromkeys(map(tuple, strategy.candidates(problem, device)))
            )


def _scheduled(name: str, problems: tuple[Problem, ...], device: Device) -> Candidate:
    parts = [_best_launch(each, device) for each in problems]
    return Candidate(sum(part.seconds for part in parts), name, sum((part.passes for part in parts), ()))


def _estimated(name: str, tiling: Tiling, device: Device) -> Candidate:
    passes = [Pass(name, tiling.problem, tiling.schedule)]
    seconds = estimate.seconds(estimate.count(tiling, device), device)
    if tiling.schedule.kernel == "scatter":
        passes.insert(0, zeroing(tiling.problem, DST, device))
        seconds += estimate.seconds(estimate.count(Tiling(*passes[0][1:]), device), device)
    elif tiling.fields > 2:
        seconds += estimate.least_seconds(0, 0, device)  # its share of the launches that zero the flag and look at it
    return Candidate(seconds, name, tuple(passes))


def zeroing(problem: Problem, role: int, device: Device) -> Pass:
    """A pass that clears the dst or the flag of a problem."""
    operands = tuple(operand if each == role else None for each, operand in enumerate(problem.operands))
    axis = Axis(untouched(1 if role == FLAG else problem.outputs), Strides(dst=1))
    schedule = Schedule((PLAIN,), rows=_FILL_BYTES // problem.itemsize(role), kernel="fill")
    return Pass("fill", Problem(ZERO, (axis,), operands), schedule)
