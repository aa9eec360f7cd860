"""Searches the options of a strategy, which makes a candidate by picking from a few lists."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
Made = TypeVar("Made", bound=Hashable)
_CLOSE = 1.15  # times the best cost so far
_cost = operator.attrgetter("cost")


class Pick:
    """One set of choices. It takes the first option of a list, unless `indices` names another for that decision.

    So a strategy lists its most modest option first. `counts` records the length of each list that it was shown.
    """

    def __init__(self, indices: dict[str, int]) -> None:
        self.indices, self.counts = indices, dict[str, int]()

    def __call__(self, decision: str, options: Sequence[T]) -> T:
        self.counts[decision] = len(options)
        return options[min(self.indices.get(decision, 0), len(options) - 1)]


@dataclass
class _Trial(Generic[Made]):
    cost: float
    made: Made
    pick: Pick


def descend(make: Callable[[Pick], Made], cost: Callable[[Made], float], thorough: bool = False) -> tuple[float, Made]:
    """Return the least cost that coordinate descent finds, and what has it. Trying everything could take a second.

    An early pick can bar the way to a better, later one. So a `thorough` search also starts in the middle of the lists.
    """
    costs: dict[Made, float] = {}

    def tried(indices: dict[str, int]) -> _Trial[Made]:
        pick = Pick(indices)
        made = make(pick)
        if made not in costs:
            costs[made] = cost(made)
        return _Trial(costs[made], made, pick)

    def improved(best: _Trial[Made], decision: str) -> _Trial[Made]:
        """Return the best trial among those that differ from `best` in one decision."""
        indices = best.pick.indices
        smaller = [{name: less} for name, i in indices.items() if name != decision for less in range(i)]
        for index in range(best.pick.counts.get(decision, 0)):
            others = [tried({**indices, decision: index})]
            is_close = thorough and index != indices.get(decision, 0) and others[0].cost < _CLOSE * best.cost
            if is_close or others[0].cost == math.inf:  # a smaller pick elsewhere may make room for it
                others += [tried({**indices, decision: index, **less}) for less in smaller]
            best = min([best, *others], key=_cost)
        return best

    def settled(best: _Trial[Made]) -> _Trial[Made]:
        while True:
            better = functools.reduce(improved, best.pick.counts, best)
            if better.cost >= best.cost:
                return best
            best = better

    first = tried({})
    best = settled(first)
    if thorough:
        best = min(best, settled(tried({name: count // 2 for name, count in first.pick.counts.items()})), key=_cost)
    return best.cost, best.made


def every(make: Callable[[Pick], Made], indices: dict[str, int] | None = None) -> Iterator[Made]:
    """Yield what every combination of picks makes, for the tuner and the tests. Some may repeat."""
    pick = Pick(indices or {})
    made = make(pick)
    undecided = next((decision for decision in pick.counts if decision not in pick.indices), None)
    if undecided is None:
        yield made
    else:
        for index in range(pick.counts[undecided]):
            yield from every(make, {**pick.indices, undecided: index})
