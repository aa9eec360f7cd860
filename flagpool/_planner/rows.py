"""Tiles in which neighbouring threads take neighbouring positions of a row, as contiguous tensors want."""

import math

from flagpool._geometry import ceil_div
from flagpool._planner.draft import MAX_LOADS, MAX_PERIOD, WARP, Draft, busy, can_unroll, has_one_window, power_of_two
from flagpool._problem import DST, INDICES, SRC, VECTOR_BYTES, Problem
from flagpool._reach import Cut
from flagpool._tiling import Choice


def along_rows(problem: Problem) -> Choice:
    draft, row = Draft(problem, along_rows=True), len(problem.axes) - 1
    if problem.irregular:
        repeats = _irregular(draft, row)
    else:
        if row in problem.pooled and not _unroll_row(draft, row):
            _loop_over_row(draft, row)
        draft.cut_outer_axes()
        draft.add_lanes(most=512)
        draft.share_overlap()
        repeats = 1 if draft.run else draft.repeats()

    plane_axis = next((a for a in range(len(problem.axes)) if a not in problem.pooled), -1)
    draft.planes = _fitted(draft, repeats, draft.windows[plane_axis].size) if plane_axis >= 0 else 1
    draft.lengthen_walk()
    rows = max(draft.lanes, 4 * WARP)
    pack = draft.lanes == draft.results == 1 and draft.planes >= 4 and problem.outputs * 2 > problem.inputs
    return Choice(tuple(draft.cuts), draft.vector, plane_axis, draft.planes, False, rows, rows // WARP, pack, draft.run)


def _fitted(draft: Draft, repeats: int, planes: int) -> int:
    """A thread repeats its block in planes far apart, as far as there are planes and threads to spare."""
    irregular = draft.problem.irregular
    on_the_menu = irregular and draft.results == 1
    # Halving suits more sizes, but these kinds cannot afford a series of kernels.
    all_or_nothing = on_the_menu or (not irregular and any(w.overlap for w in draft.windows))
    fewest_threads = busy(0.5 if on_the_menu else 2)
    while repeats > 1 and (-planes % repeats > planes // 4 or draft.threads / repeats < fewest_threads):
        repeats = 1 if all_or_nothing else repeats // 2
    return repeats


def _load_vector(problem: Problem, row: int) -> int:
    has_scattered_indices = problem.reduction == "route" and problem.vector(INDICES, row) == 1
    return 1 if has_scattered_indices else problem.vector(SRC, row)


def _unroll_row(draft: Draft, row: int) -> bool:
    """Compiles the row's windows in, with a block that makes whole vectors on the larger side."""
    problem, w = draft.problem, draft.windows[row]
    vector, store = _load_vector(problem, row), problem.vector(DST, row)
    draft.vector = vector
    if w.covers_most and draft.try_cuts(row, [Cut(w.size)]):
        return True
    if not can_unroll(w):
        return False
    if w.scale > w.step:
        draft.vector = math.gcd(vector, store * w.step // w.scale)
        return store % w.scale == 0 and _try_row(draft, row, store)

    if w.overlap and not draft.is_large:
        vector = min(vector, 2 if w.step > 1 else 4)  # a small input needs the threads more than the vectors
    elif w.overlap and (not draft.is_sum or w.taps > 4):
        vector = min(vector, 2 if w.step == 1 and not draft.is_sum else 4)  # a wider block runs out of registers
    if w.step == 1:
        vector = min(vector, max(store, 2))
    while True:
        block = w.scale * vector // math.gcd(vector, w.step)
        if w.slides and len(problem.pooled) == 3 and draft.is_large:
            block = max(block, 2)  # pays even on odd rows, because a window has so many cells
        draft.vector = vector
        if (vector == 1 or (block <= w.size and block * w.step <= 16 * w.scale)) and _try_row(draft, row, block):
            return True
        if vector == 1:
            return False
        vector //= 2


def _try_row(draft: Draft, row: int, block: int) -> bool:
    w = draft.windows[row]
    is_long_and_alone = not w.overlap and w.taps > 4 * _load_vector(draft.problem, row)  # lanes coalesce it better
    return not is_long_and_alone and draft.try_cuts(row, [Cut(block)], MAX_LOADS if w.overlap else 4)


def _loop_over_row(draft: Draft, row: int) -> None:
    """Finds the row's windows at run time. Lanes share a long one, in vectors if it starts and stops on one."""
    problem, w = draft.problem, draft.windows[row]
    draft.vector = 1
    if w.scale > w.step:
        store = problem.vector(DST, row)
        block = store if has_one_window(w, store) or (problem.reduction == "route" and store * w.step <= w.scale) else 1
        draft.cuts[row] = Cut(block, min(w.extent(block), 4))
        return
    if w.dilation == 1:
        draft.vector = math.gcd(_load_vector(problem, row), w.step, w.first, w.last)
    loads = ceil_div(w.taps, draft.vector)
    most = 4 if draft.vector * problem.operands[SRC].itemsize == VECTOR_BYTES else 8
    if w.overlap and w.step < 4:  # neighbouring positions coalesce already
        lanes = 1
    elif len(problem.pooled) == 1 or w.is_whole:
        lanes = min(power_of_two(ceil_div(loads, most)), 256)
    else:
        lanes = min(power_of_two(ceil_div(loads, 2)), WARP)
    draft.cuts[row] = Cut(1, min(ceil_div(loads, lanes), most), lanes)


def _irregular(draft: Draft, row: int) -> int:
    """Picks from a short menu, because every input size has other windows. Returns the repeats."""
    problem, w = draft.problem, draft.windows[row]
    is_periodic = row in problem.pooled and 1 < w.scale <= MAX_PERIOD and 1 < w.step <= MAX_PERIOD
    in_vectors = math.gcd(_load_vector(problem, row), w.step) >= 4 or problem.vector(DST, row) == w.scale >= 4
    has_unrolled_row = is_periodic and in_vectors and _unroll_row(draft, row)
    if not has_unrolled_row:
        draft.vector = 1
    looped = draft.outer if has_unrolled_row else problem.pooled
    taps = max((draft.windows[a].taps for a in looped[-2:]), default=1)

    if draft.expands:
        _spread_bins(draft, looped, min(max(draft.windows[a].taps for a in problem.pooled), 3))
        return draft.repeats() if draft.results > 1 else 8 if len(looped) == 3 or not draft.run else 4
    if taps <= 4:  # a thread sums its own window
        for a in reversed(looped):
            draft.try_cuts(a, [Cut(1, max(taps, 2))], 16 if draft.is_large and not has_unrolled_row else 36)
        if not has_unrolled_row:
            draft.unroll_a_period(outermost=False)
        return 2 if draft.is_large and draft.results == 1 else 1

    # Lanes share the window's rows and, when there are few windows, its other axes too.
    lanes = 4 if taps <= 8 else 8 if taps <= 16 else 16
    cuts = [Cut(1, 1), Cut(1, 4), Cut(1, 2, lanes)]
    if problem.outputs * lanes < busy(8):
        cuts = [Cut(1, 2, 4), Cut(1, 4), Cut(1, 4, 2)] if taps <= 8 else [Cut(1, 2, 4), Cut(1, 2, 4), Cut(1, 4, 8)]
    for a, cut in zip(reversed(looped), reversed(cuts), strict=False):
        draft.try_cuts(a, [Cut(1, 4) if cut is cuts[-1] and a != row else cut])
    return 4 if cuts[0].lanes == 1 else 1


def _spread_bins(draft: Draft, looped: list[int], taps: int) -> None:
    """dst is the larger side, and each of its positions reads a few cells."""
    for a in reversed(looped):
        draft.try_cuts(a, [Cut(1, taps)])
    if draft.problem.reduction == "route":
        for a in reversed(looped[-2:]):
            w = draft.windows[a]
            draft.try_cuts(a, [Cut(n, 2) for n in (4, 2) if draft.shares_loads(a, n) and w.extent(n) <= 2])
    elif draft.results == 1 and not draft.unroll_a_period(outermost=True):
        is_worth_a_walk = taps > 1 and draft.problem.outputs >= busy(8)
        if is_worth_a_walk and draft.outer and draft.windows[draft.outer[0]].taps <= 2:
            draft.try_walk()
