"""Pools some axes in one pass and the rest in others, so that a window costs the sum of its sides, not their product.

An axis to each pass suits any problem in any layout, and bounds what the other strategies may cost.
"""

import itertools

from flagpool._problem.operands import DST_ARGMAX
from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows
from flagpool._schedule.device import Device
from flagpool._schedule.passes import chained
from flagpool._schedule.search import Pick

_SMALL_MAX = 27  # elements. Without argmaxes, such a max allocates only its values, unless it must transpose them


def applies(problem: Problem, device: Device) -> bool:
    """Return whether the problem has several pooled axes, or one whose layout a copy would improve."""
    if problem.reduction.has_weights:
        return problem.reduction.is_separable
    # A dilated window can miss every element, and then has no argmax to hand on.
    if any(w.dilation > w.source for w in problem.windows):
        return False
    is_small = problem.reduction.selects and DST_ARGMAX not in problem.written and problem.window_elements <= _SMALL_MAX
    if is_small and len(_layouts(problem)) == 1:
        return False
    return len(problem.pooled) > 1 or (len(problem.pooled) == 1 and _layouts(problem)[-1][0])


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, ...]:
    """Return the problems of the passes, for one order of the axes, one grouping, and one layout of the buffers."""
    count, layouts = len(problem.pooled), _layouts(problem)
    cuts: tuple[int, ...] = pick("cuts", [(1, 2), (2,), (1,)] if count > 2 else [(1,)])
    copies_first, buffers_like_src = pick("layout", layouts if count > 1 else layouts[-1:])
    order = pick("order", _orders(problem))
    if copies_first and cuts == (1,):  # the copy stands in for the cut
        cuts = ()
    groups = [order[i:j] for i, j in itertools.pairwise((0, *cuts, count))]
    if copies_first:
        groups.insert(0, ())
    return chained(problem, [{a: problem.windows[a] for a in sorted(group)} for group in groups], buffers_like_src)


def _orders(problem: Problem) -> list[tuple[int, ...]]:
    """Return the orders in which to pool the axes. Shrinking ones go first, and growing ones last."""
    inwards, outwards = problem.pooled, problem.pooled[::-1]
    if problem.reduction.is_argmax_backward:
        return [inwards]
    # A filter's innermost line has its scale, without which a partial sum could overflow. In a max with no argmax,
    # only scan order settles the sign of a zero.
    if problem.reduction.has_weights or (problem.reduction.selects and DST_ARGMAX not in problem.written):
        return [outwards]
    usual = outwards if problem.reduction.selects else inwards
    by_growth = tuple(sorted(usual, key=lambda a: _quarters(problem.windows[a])))
    return list(dict.fromkeys([by_growth, outwards, inwards]))


def _quarters(w: Windows) -> int:
    """Return the output's size over the source's, rounded to a number of quarters."""
    return (8 * w.size + w.source) // (2 * w.source)


def _layouts(problem: Problem) -> list[tuple[bool, bool]]:
    """Return the choices of whether a copy comes first, and whether the buffers are laid out like src.

    There is more than one only if src and dst have different layouts.
    """
    layouts = [(False, False)]
    if problem.is_permuted:
        pooled = [problem.axes[a].strides.src for a in problem.pooled]
        if problem.is_sum or problem.reduction.has_weights or pooled == sorted(pooled, reverse=True):
            layouts.append((False, True))
        if (
            not (problem.reduction.is_argmax_backward or problem.reduction.has_weights)
            and DST_ARGMAX not in problem.written
        ):
            layouts.append((True, False))
    return layouts
