"""The candidates that solve a problem in one launch."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from flagpool._lowering.schedule import Schedule
from flagpool._problem.problem import Problem
from flagpool._schedule import budget, estimate, search
from flagpool._schedule.device import Device
from flagpool._schedule.strategies import bins, channels, rows, tiny
from flagpool._schedule.traversals import scatter, shared, spread
from flagpool._schedule.validate import tiling_of

TAILORED = {"rows": rows, "channels": channels, "shared": shared, "scatter": scatter, "spread": spread}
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


class Candidate(NamedTuple):
    seconds: float  # estimated
    strategy: str
    passes: tuple[Pass, ...]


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
    seconds, made = search.descend(make, functools.partial(_seconds, device), thorough)
    return _candidate(seconds, name, made)


def every(problem: Problem, device: Device) -> Iterator[Candidate]:
    for name in (name for name in LAUNCHES if _is_offered(name, problem, device)):
        for made in dict.fromkeys(search.every(functools.partial(LAUNCHES[name].candidate, problem, device))):
            if (seconds := _seconds(device, made)) < math.inf:
                yield _candidate(seconds, name, made)


def _is_offered(name: str, problem: Problem, device: Device) -> bool:
    return name == "tiny" or LAUNCHES[name].applies(problem, device)  # the last resort, at any size


def _seconds(device: Device, made: tuple[Problem, Schedule]) -> float:
    tiling = tiling_of(*made)
    if isinstance(tiling, str) or (spent := budget.spent(tiling, device)) == math.inf:
        return math.inf
    seconds = estimate.seconds(estimate.count(tiling, device), device) + spent * _WORTH_THE_BUDGET
    if tiling.checks_winners:
        seconds += estimate.least_seconds(0, 0, device)  # its share of the launches that zero the flag and look at it
    return seconds


def _candidate(seconds: float, name: str, made: tuple[Problem, Schedule]) -> Candidate:
    return Candidate(seconds, name, (Pass(name, *made),))
