"""Cuts for the uneven windows of adaptive pools, in tiles along rows.

Every input size has other windows, so the cuts come from a short menu. Each function returns the repeats that suit.
"""

from flagpool._lowering.footprint import AxisSchedule
from flagpool._problem.problem import VECTOR_BYTES
from flagpool._problem.windows import ceil_div
from flagpool._schedule.draft import LINE_BYTES, MAX_LOADS, Draft, busy
from flagpool._schedule.overlap import try_walk

SMALL = 4  # cells along an axis, up to which a thread sums a window by itself


def cut_bins(draft: Draft, looped: list[int]) -> int:
    """`looped` are the pooled axes, less the row if its windows are compiled in."""
    taps = max((draft.windows[a].taps for a in looped[-2:]), default=1)
    if draft.expands:
        return _spread(draft, looped, taps)
    if taps > SMALL:
        return _shared(draft, looped, taps)
    depth = draft.windows[looped[0]] if len(looped) == 3 else None
    if depth and depth.overlap and depth.size >= 16 and depth.taps <= SMALL and draft.is_large and draft.problem.is_sum:
        return _resized(draft, looped)
    has_looped_row = draft.row in looped
    for a in reversed(looped):
        draft.try_cuts(a, [AxisSchedule(1, max(taps, 2))], 27 if draft.is_large and has_looped_row else 36)
    if has_looped_row:
        draft.unroll_a_period(outermost=False)
    return 2 if draft.is_large and draft.results == 1 else 1


def _resized(draft: Draft, looped: list[int]) -> int:
    """Small windows all over a volume, which is worth a kernel of its own."""
    for a in looped:
        draft.cuts[a] = AxisSchedule(1, draft.windows[a].taps)
    depth = draft.windows[looped[0]]
    if depth.taps * depth.size <= 1.55 * depth.source and draft.loads <= MAX_LOADS:  # a walk would save little
        return 2
    try_walk(draft)
    return 4 if draft.loads <= 4 else 1


def _shared(draft: Draft, looped: list[int], taps: int) -> int:
    """Lanes share a window's rows and, the fewer windows there are, the more of its other axes."""
    outputs, row_taps = draft.problem.outputs, draft.windows[looped[-1]].taps
    lanes = 4 if taps <= 8 else 8 if taps <= 16 else 16
    if outputs * lanes >= busy(8):
        cuts = [AxisSchedule(1, 1), AxisSchedule(1, 4), AxisSchedule(1, 2, lanes)]
    elif taps <= 8:
        cuts = [AxisSchedule(1, 2, 4), AxisSchedule(1, 4), AxisSchedule(1, 4, 2)]
    elif outputs >= busy(1 / 8):
        lanes = 4 if row_taps <= 16 else 8
        cuts = [AxisSchedule(1, 1, 4), AxisSchedule(1, 4), AxisSchedule(1, min(ceil_div(row_taps, lanes), 4), lanes)]
    else:
        outer = AxisSchedule(1, 2, 8 if outputs < busy(1 / 64) and taps > 16 else 4)
        cuts = [outer, outer, AxisSchedule(1, 4, 2 if row_taps <= 8 else 8)]
    for a, cut in zip(reversed(looped), reversed(cuts), strict=False):
        draft.try_cuts(a, [AxisSchedule(1, 4) if cut is cuts[-1] and a != draft.row else cut])
    return 4 if cuts[0].lanes == 1 else 1


def _spread(draft: Draft, looped: list[int], taps: int) -> int:
    """dst is the larger side, and each of its positions reads a few cells."""
    inner, most = looped[-2:], max((draft.windows[a].taps for a in looped), default=1)
    if any(draft.windows[a].scale > 4 for a in inner):
        taps = most  # long windows that happen to divide their axis are not worth a kernel
    for a in reversed(looped):
        draft.try_cuts(a, [AxisSchedule(1, min(taps if a in inner else most, 3))])

    if draft.problem.reduction == "max_grad":
        for a in reversed(inner):
            w = draft.windows[a]
            draft.try_cuts(a, [AxisSchedule(n, 2) for n in (4, 2) if draft.shares_loads(a, n) and w.extent(n) <= 2])
    elif draft.results == 1 and not draft.unroll_a_period(outermost=True) and most > 1 and _suits_a_walk(draft):
        try_walk(draft)

    if draft.results > 1:
        return draft.repeats()
    if len(looped) == 3:
        return 8
    return 4 if draft.walk_length else 16


def _suits_a_walk(draft: Draft) -> bool:
    if not draft.outer or draft.problem.outputs < busy(8) or draft.windows[draft.outer[0]].taps > 2:
        return False
    stored = draft.pitch(draft.outer[0])  # the neighbouring bytes that one step writes
    return stored >= LINE_BYTES or stored % VECTOR_BYTES == 0
