"""Plans for a call whose sizes keep changing: one search for a class of sizes, and few kernels for them all.

What is chosen depends on the problems that came before, and never on whether their kernels have compiled yet.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from flagpool._lowering.lower import Kernel
from flagpool._problem.problem import Axis, Problem
from flagpool._schedule import estimate, single
from flagpool._schedule.choose import choose
from flagpool._schedule.device import Device
from flagpool._schedule.plan import Plan, assembled, plan_of
from flagpool._schedule.single import Pass, Refit
from flagpool._schedule.traversals import factor
from flagpool._schedule.validate import IllegalSchedule

_WORTH_A_KERNEL = 40e-6  # seconds to save at each call, where planning the call takes ten times that
_MOST_RECIPES = 8  # for problems of one structure
_MOST_CLASSES = 4096
_NEAR = 4  # times larger or smaller than the problem that a tape was made of


class _Recipe(NamedTuple):
    refit: Refit
    is_loose: bool

    def plan(self, problem: Problem, device: Device) -> Plan | None:
        problem = problem.loosened() if self.is_loose else problem
        try:
            return assembled(problem, passes, device) if (passes := self.refit(problem)) else None
        except IllegalSchedule:
            return None


class _Class(NamedTuple):
    recipe: _Recipe
    kernels: list[Kernel]
    seconds_per_cell: float


class Planner:
    def __init__(self) -> None:
        self._kernels: set[Kernel] = set()
        self._recipes: dict[Hashable, list[_Recipe]] = {}  # by structure
        self._classes: dict[Hashable, _Class] = {}

    def tailored(self, problem: Problem, device: Device) -> Plan:
        """The best for this very size, whatever came before."""
        chosen = choose(problem, device)
        return self._adopted(
            _Recipe(chosen.refit, False), plan_of(chosen, problem, device), _structure(problem, device)
        )

    def reused(self, problem: Problem, device: Device) -> Plan:
        structure = _structure(problem, device)
        sizes = structure, _rough_sizes(problem)
        known = self._classes.get(sizes)
        made = known.recipe.plan(problem, device) if known else None
        if known and made:
            made = made._replace(seconds=known.seconds_per_cell * problem.inputs)
            if made.kernels == known.kernels:
                return made.sharing(known.kernels)
            if not self._new_kernels(made):
                return made
        recipe, made = self._cheapest(problem, device, self._recipes.get(structure, []), must_be_loose=bool(known))
        _put(self._classes, sizes, _Class(recipe, made.kernels, made.seconds / problem.inputs))
        return self._adopted(recipe, made, structure)

    def again(self, problem: Problem, device: Device, made: Plan) -> Callable[[Problem], Plan | None]:
        """What `reused` has just made of a problem, as a function of the same problem with traced sizes."""
        known = self._classes.get((_structure(problem, device), _rough_sizes(problem)))

        def alike(other: Problem) -> Plan | None:
            pairs = zip(_scale(problem), _scale(other), strict=True)
            is_near = all(it < _NEAR * own and own < _NEAR * it for own, it in pairs)
            fitted = known.recipe.plan(other, device) if known and is_near else None
            if not fitted or fitted.kernels != made.kernels:  # the comparison pins all that is compiled in
                return None
            return fitted.sharing(made.kernels)

        return alike

    def _cheapest(
        self, problem: Problem, device: Device, recipes: list[_Recipe], must_be_loose: bool
    ) -> tuple[_Recipe, Plan]:
        """A kernel that is not loose serves fewer sizes, so it must save twice as much."""
        offers: list[tuple[float, _Recipe, Plan]] = []

        def offer(recipe: _Recipe, made: Plan) -> None:
            price = self._new_kernels(made) * _WORTH_A_KERNEL * (1 if recipe.is_loose else 2)
            offers.append((made.seconds + price, recipe, made))

        for recipe in recipes:
            if (recipe.is_loose or not must_be_loose) and (made := recipe.plan(problem, device)):
                offer(recipe, made._replace(seconds=sum(_seconds(each, device) for each in made.passes)))
        least = estimate.least_seconds(problem.bytes_read, problem.bytes_written, device)
        for times, searched in enumerate([problem.loosened(), *[problem] * (not must_be_loose)], 1):
            if all(price > least + times * _WORTH_A_KERNEL for price, *_ in offers):
                chosen = choose(searched, device)
                offer(_Recipe(chosen.refit, searched.loose), plan_of(chosen, searched, device))
        return min(offers, key=lambda each: each[0])[1:]

    def _new_kernels(self, made: Plan) -> int:
        return sum([kernel not in self._kernels for kernel in made.kernels])

    def _adopted(self, recipe: _Recipe, made: Plan, structure: Hashable) -> Plan:
        recipes = self._recipes.get(structure, [])
        if recipe not in recipes and (self._new_kernels(made) or not recipes):
            _put(self._recipes, structure, [*recipes, recipe][-_MOST_RECIPES:])
        self._kernels.update(made.kernels)
        return made


def _put(cache: dict, key: Hashable, value: object) -> None:
    cache[key] = value
    if len(cache) > _MOST_CLASSES:
        cache.pop(next(iter(cache)), None)


def _seconds(each: Pass, device: Device) -> float:
    is_idle = each.strategy in ("factor", "redo", "fill")
    return factor.IDLE_SECONDS if is_idle else single.seconds(device, (each.problem, each.schedule))


def _structure(problem: Problem, device: Device) -> Hashable:
    """What a kernel is compiled for, whatever its schedule."""
    types = [each and each.type for each in problem.operands]
    return device, problem.reduction, *types, *[_pattern(axis, problem.irregular) for axis in problem.axes]


def _pattern(axis: Axis, irregular: bool) -> Hashable:
    w = axis.windows
    follows_the_size = not w.is_untouched and (irregular or 1 in (w.size, w.source))
    windows = w.size < w.source if follows_the_size else w[2:]
    return windows, axis.counts is None, axis.strides.src == 1, axis.strides.dst == 1


def _rough_sizes(problem: Problem) -> Hashable:
    """Within a factor of 8 for the tensors, and of 4 for a window's side; and how they are aligned."""
    sides = [(problem.windows[a].taps + 1).bit_length() // 2 for a in problem.pooled]
    alignments = [problem.widest_vector(role) for role in (problem.read[0], problem.written[0])]
    return problem.inputs.bit_length() // 3, problem.outputs.bit_length() // 3, *sides, *alignments


def _scale(problem: Problem) -> tuple[int, ...]:
    return problem.inputs, problem.outputs, *[problem.windows[a].taps for a in problem.pooled]
