"""Tiles in which neighbouring threads take neighbouring positions of a row, as contiguous tensors want."""

import math

from flagpool._lowering.footprint import AxisSchedule
from flagpool._lowering.lower import Schedule
from flagpool._problem.problem import DST, SRC, VECTOR_BYTES, Problem
from flagpool._problem.windows import ceil_div
from flagpool._schedule.bins import SMALL, cut_bins
from flagpool._schedule.draft import (
    MAX_LOADS,
    WARP,
    Draft,
    busy,
    can_unroll,
    has_one_window,
    load_vector,
    power_of_two,
    row_repeats,
)
from flagpool._schedule.overlap import lengthen_walk, share_overlap


def along_rows(problem: Problem) -> Schedule:
    draft = Draft(problem, along_rows=True)
    row = len(problem.axes) - 1
    repeats = _cut_uneven(draft, row) if problem.irregular else _cut_even(draft, row)

    untouched = [a for a in range(len(problem.axes)) if a not in problem.pooled]
    plane_axis = max(untouched, key=lambda a: (a != row, draft.windows[a].size), default=-1)
    planes = _planes(draft, repeats, draft.windows[plane_axis].size if untouched else 1)
    blocks = _blocks(draft, repeats) if planes == 1 else 1
    draft.planes = planes * blocks
    lengthen_walk(draft)

    pack = planes >= 4 and _may_pack(draft)
    cuts, threads = tuple(draft.cuts), max(draft.lanes, 4 * WARP)
    return Schedule(
        cuts, draft.vector, plane_axis, planes, False, threads * blocks, threads // WARP, pack, draft.walk_length
    )


def _may_pack(draft: Draft) -> bool:
    if draft.lanes > 1 or draft.results > 1 or not draft.writes_much:
        return False
    if draft.walk_length:
        return draft.problem.irregular  # each step waits for a barrier, which only long steps can hide
    # Triton would pack a lone load instead, and then work out each element's count by itself.
    return draft.loads > 1 or not any(axis.counts for axis in draft.problem.axes)


def _cut_even(draft: Draft, row: int) -> int:
    """Returns the repeats that suit."""
    if row in draft.problem.pooled and not _unroll_row(draft, row):
        _loop_over_row(draft, row)
    draft.cut_outer_axes()
    draft.add_lanes(most=512)
    share_overlap(draft)
    if not draft.walk_length:
        return draft.repeats()
    if draft.results == 1 and draft.expands:
        return 8
    return 2 if draft.problem.reduction == "weighted_sum" and draft.results <= 4 else 1


def _cut_uneven(draft: Draft, row: int) -> int:
    """Compiles the row in if its windows repeat after whole vectors. Returns the repeats that suit."""
    problem = draft.problem
    needs_no_lanes = all(draft.windows[a].taps <= SMALL for a in draft.outer)
    if row_repeats(problem) and needs_no_lanes and _unroll_row(draft, row):
        return cut_bins(draft, draft.outer)
    draft.vector = 1
    return cut_bins(draft, problem.pooled)


def _planes(draft: Draft, repeats: int, available: int) -> int:
    """A thread repeats its block in planes far apart, as far as there are planes and threads to spare."""
    on_the_menu = draft.problem.irregular and draft.results == 1
    while -available % repeats > available // 4:
        repeats = 1 if on_the_menu and (repeats <= 4 or not draft.walk_length) else repeats // 2
    # Halving suits more sizes, but these kinds cannot afford a series of kernels.
    all_or_nothing = on_the_menu or draft.is_stencil
    while repeats > 1 and draft.threads / repeats < busy(0.5 if on_the_menu else 2):
        repeats = 1 if all_or_nothing else repeats // 2
    return repeats


def _blocks(draft: Draft, repeats: int) -> int:
    """Without planes, a thread that has little to load takes several blocks of its own plane."""
    most_loads, blocks = (4, min(repeats, 4)) if draft.walk_length else (1, min(repeats, 2))
    is_light = draft.problem.is_sum and draft.cuts[-1].taps and draft.loads <= most_loads and draft.lanes == 1
    return blocks if is_light and draft.threads >= busy(2 * blocks) else 1


def _unroll_row(draft: Draft, row: int) -> bool:
    """Compiles the row's windows in, with a block that makes whole vectors on the larger side."""
    problem, w = draft.problem, draft.windows[row]
    vector, store = load_vector(problem, row), problem.vector(DST, row)
    draft.vector = vector
    if w.covers_most and draft.try_cuts(row, [AxisSchedule(w.size)]):
        return True
    if not can_unroll(w):
        return False
    if w.scale > w.step:
        draft.vector = math.gcd(vector, store * w.step // w.scale)
        return store % w.scale == 0 and _try_row(draft, row, store)

    if w.overlap and not draft.is_large:
        vector = min(vector, 2 if w.step > 1 else 4)  # a small input needs the threads more than the vectors
    elif w.overlap and (not problem.is_sum or w.taps > 4):  # a wider block runs out of registers
        vector = min(vector, 2 if w.step == 1 and not problem.is_sum else 4)
    if w.step == 1:
        vector = min(vector, max(store, 2))
    while True:
        block = w.scale * vector // math.gcd(vector, w.step)
        if w.slides and draft.is_large:
            block = max(block, _sliding_block(problem, w.taps, vector, store))
        draft.vector = vector
        if (vector == 1 or (block <= w.size and block * w.step <= 16 * w.scale)) and _try_row(draft, row, block):
            return True
        if vector == 1:
            return False
        vector //= 2


def _sliding_block(problem: Problem, taps: int, vector: int, store: int) -> int:
    """If a window has many cells, a block pays even on rows that take no vectors."""
    if len(problem.pooled) == 3:
        return 2
    is_long_sum = problem.is_sum and len(problem.pooled) == 1 and taps >= 7
    return 4 if is_long_sum and (store >= 4 or (vector == 1 and taps >= 13)) else 1


def _try_row(draft: Draft, row: int, block: int) -> bool:
    w = draft.windows[row]
    is_long_and_alone = not w.overlap and w.taps > 4 * load_vector(draft.problem, row)  # lanes coalesce it better
    return not is_long_and_alone and draft.try_cuts(row, [AxisSchedule(block)], MAX_LOADS if w.overlap else 4)


def _loop_over_row(draft: Draft, row: int) -> None:
    """Finds the row's windows at run time. Lanes share a long one, in vectors if it starts and stops on one."""
    problem, w = draft.problem, draft.windows[row]
    draft.vector = 1
    if w.scale > w.step:
        store = problem.vector(DST, row)
        block = (
            store if has_one_window(w, store) or (problem.reduction == "max_grad" and store * w.step <= w.scale) else 1
        )
        draft.cuts[row] = AxisSchedule(block, min(w.extent(block), 4))
        return
    if w.dilation == 1:
        draft.vector = math.gcd(load_vector(problem, row), w.step, w.first, w.last)
    loads = ceil_div(w.taps, draft.vector)
    most = 4 if draft.vector * problem.operands[SRC].itemsize == VECTOR_BYTES else 8
    if w.overlap and w.step < 4:  # neighbouring positions coalesce already
        lanes = 1
    elif len(problem.pooled) == 1 or w.is_whole:
        lanes = min(power_of_two(ceil_div(loads, most)), 256)
    else:
        lanes = min(power_of_two(ceil_div(loads, 2)), WARP)
    draft.cuts[row] = AxisSchedule(1, min(ceil_div(loads, lanes), most), lanes)
