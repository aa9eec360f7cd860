"""Lets overlapping windows share their loads and partial results: in larger blocks, or on a walk along the depth."""

from flagpool._lowering.footprint import AxisSchedule
from flagpool._problem.windows import ceil_div
from flagpool._schedule.draft import LINE_BYTES, Draft, busy

_SHORTEST_RUN, _LONGEST_RUN = 4, 16


def share_overlap(draft: Draft) -> None:
    problem, cuts = draft.problem, draft.cuts
    growing = [a for a in draft.outer if draft.windows[a].overlap and not cuts[a].taps]
    if len(problem.pooled) == 3 and draft.is_large:
        depth, w = draft.outer[0], draft.windows[draft.outer[0]]
        if w.slides and (problem.reduction == "max_grad" or (2 < w.taps <= 5 and w.size >= 8 and try_walk(draft))):
            cuts[depth] = AxisSchedule(1, 1)
            growing = [a for a in growing if a != depth]
    if not draft.is_large:
        growing = [] if draft.expands else growing[:1]
    for _ in range(3 if draft.is_large else 1):
        for a in growing:
            block = cuts[a].block * 2
            if block <= _largest_block(draft, a, len(growing) == 1) and block // 2 < draft.windows[a].size:
                draft.try_cuts(a, [AxisSchedule(block)])


def _largest_block(draft: Draft, a: int, grows_alone: bool) -> int:
    problem, w, along_rows = draft.problem, draft.windows[a], draft.row is not None
    if problem.reduction == "max_grad" and along_rows and draft.cuts[-1].taps:
        return 8  # with rows that take no vectors, only this axis can share the costly loads of indices
    walks_in_vectors = draft.walk_length and draft.vector > 1
    if along_rows and ((w.step > 2 and w.taps < 2 * w.step) or (w.step > 1 and walks_in_vectors)):
        return 1  # too little is shared to pay for the registers
    if w.step > 1 or (w.scale > 1 and along_rows):
        # Strided windows share little, so one doubling takes most of the gain.
        return 2 * w.scale if all(draft.cuts[b].block <= draft.windows[b].scale for b in draft.outer) else 1

    is_long_sum = problem.is_sum and w.taps > 4 and grows_alone and not draft.walk_length
    longest = 2 if draft.lanes > 1 else 8 if is_long_sum else 4
    if not problem.is_sum or problem.outputs * 2 < problem.inputs:
        return longest
    # Where stores are half the traffic, a block must not scatter them.
    if not along_rows:
        is_scattered = problem.axes[a].strides.dst == 1 or (problem.axes[-1].strides.src > 1 and w.taps < 3)
        return 1 if is_scattered else longest
    if draft.cuts[-1].taps:
        return longest if draft.pitch(a) >= 4 * LINE_BYTES else 1
    if draft.pitch(a) >= 80 or draft.is_depth(a):
        return longest
    return 2 if grows_alone else 1


def try_walk(draft: Draft) -> bool:
    """The walk has no loop over the other axes' windows, and no lanes."""
    draft.walk_length = _SHORTEST_RUN
    if not draft.problem.is_sum or draft.iterations > 1 or draft.lanes > 1 or len(draft.cuts) == 1:
        draft.walk_length = 0
        return False
    draft.cuts[draft.outer[0]] = AxisSchedule(1, 1)
    return True


def lengthen_walk(draft: Draft) -> None:
    """A longer run rereads fewer depths, but leaves fewer threads to wait for memory side by side."""
    if not draft.walk_length:
        return
    problem, longest, fewest_threads = draft.problem, _LONGEST_RUN, busy(3)
    if problem.irregular:
        longest, fewest_threads = longest // 2 if draft.loads > 4 else longest, busy(4)
    elif draft.row is not None and problem.inputs > 3 * problem.outputs:
        fewest_threads = busy(8)
    while draft.walk_length < longest and draft.threads >= fewest_threads:
        draft.walk_length *= 2
    depths = draft.windows[draft.outer[0]].size
    draft.walk_length = ceil_div(
        depths, max(round(depths / draft.walk_length), 1)
    )  # equal runs, with no stub at the end
