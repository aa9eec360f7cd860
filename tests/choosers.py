"""Makes the planner choose otherwise, since it gives every small input the one tiny kernel."""

import random

from flagpool._lowering.schedule import GATHER, ONE_ELEMENT, PLAIN, AxisSchedule, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import SRC
from flagpool._problem.reductions import FILTER, FILTER_GRAD
from flagpool._schedule import series, single
from flagpool._schedule.budget import spent
from flagpool._schedule.device import H100
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.traversals import separability
from flagpool._schedule.traversals.exchange import Exchange
from flagpool._schedule.traversals.slide import Slide
from flagpool._schedule.traversals.walk import Walk
from flagpool._schedule.validate import tiling_of


def features(one_pass):
    """Return the names of the branches of the kernels that a pass takes."""
    problem, schedule, tiling = one_pass.problem, one_pass.schedule, Tiling(one_pass.problem, one_pass.schedule)
    taken = {
        type(schedule.traversal).__name__.lower(): True,
        "exchange": schedule.exchange,
        "padded stack": schedule.exchange and tiling.results & (tiling.results - 1),
        "pairs": tiling.compares_pairs,
        "unrolled": problem.pooled and not any(along.taps for along in schedule.axes),
        "loop": tiling.loops,
        "looped blocks": schedule.traversal != Slide()
        and any(along.block > 1 and along.taps > 2 for along in schedule.axes),
        "lanes": tiling.lanes > 1,
        "row vectors": schedule.vector > 1,
        "vector stores": tiling.store > 1,
        "packed stores": tiling.pack > 1,
        "repeats": schedule.planes > 1 and not schedule.consecutive,
        "channels": schedule.consecutive,
        "transposition": schedule.consecutive and problem.axes[schedule.plane_axis].strides.dst != 1,
        "counts": any(axis.counts for axis in problem.axes),
        "found taps": any(footprint.taps and not footprint.step for footprint in tiling.footprints),
        "chunks": any(
            footprint.taps and footprint.span and len(footprint.windows) > 1 for footprint in tiling.footprints
        ),
        "moved weights": one_pass.strategy == "weights",
        "copied source": problem.reduction in (FILTER, FILTER_GRAD) and problem.operand(SRC).scratch,
        "overhangs": any(w.size % along.block for w, along in zip(tiling.windows, schedule.axes, strict=True)),
        "gaps": any(
            footprint.span and w.gap > 1 < w.scale
            for footprint, w in zip(tiling.footprints, tiling.windows, strict=True)
        ),
        "disorder": not problem.in_order,
        "passed-on argmax": all(problem.operands[2:4]),
    }
    return {one_pass.strategy, *(name for name, is_taken in taken.items() if is_taken)}


def wanting(wants, seed):
    """Return the chooser for the `wants` of a case, which may be a chooser already."""
    if wants is None or callable(wants):
        return wants
    return drawing(seed % 1000) if wants == "any" else preferring(*wants)


def preferring(*wanted):
    """Return a chooser of the best candidate with the most of these features. It avoids `tiny` unless wanted."""

    def merit(candidate):
        has = {candidate.strategy}.union(*map(features, candidate.passes))
        return -len(has & set(wanted)), "tiny" in has, candidate.seconds

    def chooser(problem, device):
        device = device if device.warp_size <= 64 else H100  # the interpreter runs what a GPU would
        found = list(single.every(problem, device))
        for name, problems in series.every(problem, device):
            if name in wanted:
                found.append(
                    series.joined(name, [min(single.every(one_pass, device), key=merit) for one_pass in problems])
                )
        best = min(found, key=merit)
        if "separable" in wanted and separability.applies(problem):
            return separability.around(problem, chooser(separability.separated(problem), device), best, device)
        return best

    return chooser


def drawing(seed):
    """Return a chooser of any legal schedule, even one that no strategy offers, and often in several passes."""

    def chooser(problem, device):
        device = device if device.warp_size <= 64 else H100  # the interpreter runs what a GPU would
        rng = random.Random(seed)
        offered = list(series.every(problem, device))
        name, problems = rng.choice(offered) if offered and rng.random() < 0.4 else ("drawn", [problem])
        drawn = series.joined(name, [_drawn(random.Random(rng.random()), one_pass, device) for one_pass in problems])
        if separability.applies(problem) and rng.random() < 0.6:
            passes = drawing(seed + 1)(separability.separated(problem), device)
            return separability.around(problem, passes, drawn, device)
        return drawn

    return chooser


def _drawn(rng, problem, device):
    if rng.random() < 0.4 or problem.reduction.is_weight_gradient:
        offered = list(single.every(problem, device))
        strategy = rng.choice(sorted({candidate.strategy for candidate in offered}))
        return rng.choice([candidate for candidate in offered if candidate.strategy == strategy])
    while True:
        tiling = tiling_of(problem, _any_schedule(rng, problem))
        if not isinstance(tiling, str) and spent(tiling, device) <= 1 and _is_quick(tiling):
            return Candidate(0.0, "drawn", (Pass("drawn", problem, tiling.schedule),))


def _is_quick(tiling):
    """Return whether a tiling has few enough programs for the interpreter."""
    return tiling.programs * tiling.lanes**0.5 <= 8 + max(tiling.problem.inputs, tiling.problem.outputs) / 128


def _any_schedule(rng, problem):
    axes, pooled = [], problem.pooled
    for a, w in enumerate(problem.windows):
        unrolled = AxisSchedule(min(w.scale, 16) * rng.choice([1, 1, 2, 3, 4]))
        looped = AxisSchedule(rng.choice([1, 1, 1, 2, 4]), rng.randint(1, 4), rng.choice([1, 1, 1, 2, 4]))
        axes.append(
            rng.choice(
                [unrolled, looped]
                if a in pooled and w.length < 40
                else [looped]
                if a in pooled
                else [PLAIN] * 4 + [unrolled]
            )
        )
    shared = rng.choice(pooled) if pooled and rng.random() < 0.5 else -1
    traversal = rng.choice([GATHER, Walk(rng.randint(1, 9)), Slide()]) if pooled else GATHER
    if shared >= 0:
        axes[shared] = ONE_ELEMENT
    if isinstance(traversal, Walk):
        axes[pooled[0]] = ONE_ELEMENT
    plane_axis = rng.randrange(-1, len(axes))
    planes = rng.choice([2, 4, 8]) if plane_axis >= 0 else 1
    tile = plane_axis, planes, planes > 1 and rng.random() < 0.5, rng.choice([128, 256]), 4, rng.random() < 0.3
    return Schedule(
        tuple(axes), rng.choice([1, 1, 2, 4, 8]), *tile, traversal, Exchange(shared) if shared >= 0 else None
    )
