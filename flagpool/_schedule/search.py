"""A strategy makes a candidate by picking from a few lists of options. This finds out which picks to try."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Made = TypeVar("Made", bound=Hashable)
_WORTH_ANOTHER_START = 1.05  # or near ties would give inputs of like sizes different kernels


class Pick:
    """Takes the first option, except at the named decisions. So a strategy lists its most modest option first."""

    def __init__(self, indices: dict[str, int]) -> None:
        self.indices, self.counts = indices, dict[str, int]()

    def __call__(self, decision: str, options: Sequence[T]) -> T:
        self.counts[decision] = len(options)
        return options[min(self.indices.get(decision, 0), len(options) - 1)]


def descend(
    make: Callable[[Pick], Made], cost: Callable[[Made], float], thorough: bool = False
) -> tuple[float, Made, Pick]:
    """Improves one decision at a time, since trying every combination could take a second.

    An early pick can bar the way to a better, later one. So a `thorough` search also starts from the last decision.
    """
    costs: dict[Made, float] = {}

    def tried(indices: dict[str, int]) -> tuple[float, Made, Pick]:
        made = make(pick := Pick(indices))
        if made not in costs:
            costs[made] = cost(made)
        return costs[made], made, pick

    def improved(best: tuple[float, Made, Pick], decisions: Iterable[str]) -> tuple[float, Made, Pick]:
        for decision in decisions:
            indices, count = best[2].indices, best[2].counts.get(decision, 0)
            for index in (index for index in range(count) if index != indices.get(decision, 0)):
                others = [tried({**indices, decision: index})]
                if others[0][0] == math.inf:  # a smaller pick elsewhere may make room for it
                    smaller = (
                        {name: less} for name, i in indices.items() if name != decision for less in range(i)[-2:]
                    )
                    others = [tried({**indices, decision: index, **less}) for less in smaller]
                best = min([best, *others], key=lambda other: other[0])
        return best

    start = tried({})
    best = improved(start, start[2].counts)
    if thorough:
        rival = improved(start, reversed(start[2].counts))
        best = rival if rival[0] * _WORTH_ANOTHER_START < best[0] else best
        best = improved(best, best[2].counts)
    return best


def every(make: Callable[[Pick], Made], indices: dict[str, int] | None = None) -> Iterator[Made]:
    """Every combination, for the tuner and the tests. Some may repeat."""
    made = make(pick := Pick(indices or {}))
    undecided = next((decision for decision in pick.counts if decision not in pick.indices), None)
    if undecided is None:
        yield made
    else:
        for index in range(pick.counts[undecided]):
            yield from every(make, {**pick.indices, undecided: index})
