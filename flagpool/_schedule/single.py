"""The candidates that solve a problem in one launch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from flagpool._lowering.schedule import Schedule
from flagpool._problem.problem import Problem
from flagpool._schedule import budget, estimate, search
from flagpool._schedule.device import Device
from flagpool._schedule.strategies import bins, channels, rows, tiny
from flagpool._schedule.traversals import scatter, shared
from flagpool._schedule.validate import tiling_of

TAILORED = {"rows": rows, "channels": channels, "shared": shared, "scatter": scatter}
LAUNCHES = {**TAILORED, "bins": bins, "tiny": tiny}  # the last two trade some speed for few kernels
_WORTH_THE_BUDGET = 5e-6  # seconds that the largest kernel must save on every call, to be worth its longer compile


class Pass(NamedTuple):
    strategy: str
    problem: Problem
    schedule: Schedule

    def __str__(self) -> str:
        """Each axis as `source>size`, with its block, taps and lanes where those are not 1, 0 and 1; then the tile."""
        s, axes = self.schedule, []
        stepped = {it.axis: way for way in s.traversals if (it := way.stepping(self.problem))}
        for a, (w, (block, taps, lanes)) in enumerate(zip(self.problem.windows, s.axes, strict=True)):
            notes = [f"block {block}"] * (block > 1) + [f"taps {taps}"] * (taps > 0) + [f"lanes {lanes}"] * (lanes > 1)
            if a in stepped:
                notes = stepped[a].note(notes)
            elif a == s.plane_axis:
                notes = [f"{s.planes} {'channels' if s.neighbours else 'planes'}"]
            sizes = str(w.source) if w.is_untouched else f"{w.source}>{w.size}"
            axes.append(f"{sizes} ({', '.join(notes)})" if notes else sizes)
        tile = [f"vector {s.vector}"] * (s.vector > 1) + [f"{s.rows} rows", f"{s.warps} warps"] + ["packed"] * s.pack
        return f"{self.strategy}: {' x '.join(axes)}; {', '.join(tile)}"


# The same schedules for a problem of other sizes, or no passes if it cannot be split alike. They are not yet validated.
Refit = Callable[[Problem], tuple[Pass, ...]]


class Candidate(NamedTuple):
    seconds: float  # estimated
    strategy: str
    passes: tuple[Pass, ...]
    refit: Refit = lambda problem: ()


NONE = Candidate(math.inf, "", ())


@functools.lru_cache(maxsize=64)  # series share their passes
def best(problem: Problem, device: Device, thorough: bool = False) -> Candidate:
    names = () if tiny.applies(problem, device) else TAILORED
    found = min((best_of(name, problem, device, thorough) for name in names), key=lambda it: it.seconds, default=NONE)
    return found if found.seconds < math.inf else best_of("tiny", problem, device)


def best_of(name: str, problem: Problem, device: Device, thorough: bool = False) -> Candidate:
    if not _is_offered(name, problem, device):
        return NONE
    make = functools.partial(LAUNCHES[name].candidate, problem, device)
    estimated, made = search.descend(make, functools.partial(seconds, device), thorough)
    return _candidate(estimated, problem, Pass(name, *made))


def every(problem: Problem, device: Device) -> Iterator[Candidate]:
    for name in (name for name in LAUNCHES if _is_offered(name, problem, device)):
        for made in dict.fromkeys(search.every(functools.partial(LAUNCHES[name].candidate, problem, device))):
            if (estimated := seconds(device, made)) < math.inf:
                yield _candidate(estimated, problem, Pass(name, *made))


def _is_offered(name: str, problem: Problem, device: Device) -> bool:
    return name == "tiny" or LAUNCHES[name].applies(problem, device)  # the last resort, at any size


def seconds(device: Device, made: tuple[Problem, Schedule]) -> float:
    """Infinite if the schedule is illegal, or too much to compile."""
    tiling = tiling_of(*made)
    if isinstance(tiling, str) or (spent := budget.spent(tiling, device)) == math.inf:
        return math.inf
    total = estimate.seconds(estimate.count(tiling, device), device) + spent * _WORTH_THE_BUDGET
    if tiling.checks_winners:
        total += estimate.least_seconds(0, 0, device)  # its share of the launches that zero the flag and look at it
    return total


def _candidate(estimated: float, problem: Problem, only: Pass) -> Candidate:
    strategy, schedule, is_reordered = only.strategy, only.schedule, only.problem != problem

    def refit(other: Problem) -> tuple[Pass, ...]:
        other = channels.outside_the_windows(other) if is_reordered else other
        if len(other.axes) != len(schedule.axes):
            return ()
        # Windows that are compiled in must be the same. Merely to lay out larger ones could take minutes.
        axes = zip(schedule.axes, only.problem.windows, other.windows, strict=True)
        return (Pass(strategy, other, schedule),) * all(along.taps or old[2:] == new[2:] for along, old, new in axes)

    return Candidate(estimated, strategy, (only,), refit)
