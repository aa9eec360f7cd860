"""Tiles in which each cell is a vector of channels, as channels-last tensors want."""

import math

from flagpool._lowering.footprint import AxisSchedule
from flagpool._lowering.lower import Schedule
from flagpool._problem.problem import DST, SRC, VECTOR_BYTES, Problem
from flagpool._schedule.bins import SMALL
from flagpool._schedule.draft import LINE_BYTES, WARP, Draft, busy, power_of_two
from flagpool._schedule.overlap import lengthen_walk, share_overlap, try_walk

_HALO, _WIDE_HALO = 4, 20  # rereads of a cell: beyond a strided window's, and about a sliding 3x3x3's


def channel_axis(problem: Problem) -> int | None:
    """An untouched axis along which the neighbours in memory lie, if it is long enough for vectors."""
    last = len(problem.axes) - 1
    untouched = [a for a, axis in enumerate(problem.axes) if a not in problem.pooled and axis.windows.size >= 4]
    # One cell a plane is too little to be worth a transposition.
    broadcasts = bool(problem.pooled) and all(problem.axes[a].windows.source == 1 for a in problem.pooled)
    for a in untouched:
        if problem.axes[a].strides.src == 1 and a != last and not broadcasts:
            return a
    return last if last in untouched and problem.vector(DST, last) > 1 else None


def across_channels(problem: Problem, channels: int) -> tuple[Problem, Schedule]:
    """The schedule, and the problem with its axes in the order that the schedule wants."""
    axis, draft = problem.axes[channels], Draft(problem, along_rows=False)
    transposes = axis.strides[:2] not in ((1, 1), (0, 1))
    rereads = math.prod(w.rereads for w in draft.windows)
    draft.planes = _vector(draft, channels, rereads, transposes)
    if problem.irregular:
        _cut_uneven(draft, channels, transposes)
    else:
        draft.cut_outer_axes()
        draft.add_lanes(most=128)
        share_overlap(draft)
    lengthen_walk(draft)
    vector, lanes, cuts = draft.planes, draft.lanes, tuple(draft.cuts)
    # Repeats share no arithmetic here. They only keep more bytes in flight.
    repeats = 1 if lanes > 1 or draft.walk_length or rereads > 1 or not draft.is_large else min(draft.repeats(), 2)

    has_wide_halo = rereads >= _WIDE_HALO and len(problem.pooled) > 1
    if vector > 1 and lanes == 1 and not transposes and not has_wide_halo:  # threads follow memory
        return problem, Schedule(cuts, 1, channels, vector, True, 4 * WARP * repeats, 4, False, draft.walk_length)

    # A tile is a cache line of channels, or half of one, by positions that share sectors of dst or halos of src.
    has_full_vectors = vector * problem.operands[SRC].itemsize == VECTOR_BYTES
    width = LINE_BYTES // problem.operands[SRC].itemsize // (1 if transposes and has_full_vectors else 2)
    pack = transposes and lanes == 1 and draft.writes_much
    if pack and rereads > _HALO and not has_full_vectors:
        width //= 2  # more positions, for longer stores
    planes = max(min(power_of_two(axis.windows.size), width, 16 * WARP * vector // lanes), vector, 2)
    warps = 4
    if draft.is_large and lanes == 1:
        warps = 8 if rereads == 1 else 16 if has_wide_halo and draft.iterations > 1 else 4
    warps = max(warps, lanes * planes // vector // WARP)
    schedule = Schedule(
        cuts, 1, channels, planes, True, warps * WARP * vector // planes * repeats, warps, pack, draft.walk_length
    )
    if channels < len(problem.axes) - 1 or lanes > 1 or not problem.pooled:
        return problem, schedule
    order = list(range(channels))
    order.insert(problem.pooled[0], channels)  # so that a program's positions are neighbours
    reordered = problem._replace(axes=tuple(problem.axes[a] for a in order))
    return reordered, schedule._replace(cuts=tuple(cuts[a] for a in order), plane_axis=problem.pooled[0])


def _cut_uneven(draft: Draft, channels: int, transposes: bool) -> None:
    problem, outer = draft.problem, draft.outer
    src, dst = (operand.itemsize for operand in problem.operands[:2])
    if src < dst and len(outer) <= 2 and draft.threads >= busy(0.5):
        # The first pass of a head, which sees inputs of every size. So its cuts come from a menu.
        draft.planes = min(draft.planes, 4)
        menu = (4, 4) if all(draft.windows[a].taps <= SMALL for a in outer[-1:]) else (8, 2)
        for a, taps in zip(reversed(outer), menu, strict=False):
            draft.cuts[a] = AxisSchedule(1, taps)
        return
    draft.cut_outer_axes()
    draft.add_lanes(most=128)
    if not draft.expands or draft.results > 1 or draft.lanes > 1 or draft.unroll_a_period(outermost=True):
        return
    if len(outer) == 2 and draft.is_large and not transposes:
        depth, height = (draft.windows[a] for a in outer)
        if depth.growth > 1.5 and max(depth.taps, height.taps) <= 2 and try_walk(draft):
            draft.cuts[outer[1]] = AxisSchedule(1, 2)
            if src > dst and draft.planes > 2:  # two loads from a float32 buffer fill one store
                draft.planes = problem.vector(DST, channels)


def _vector(draft: Draft, channels: int, rereads: float, transposes: bool) -> int:
    """The channels in one thread. A full vector is best until registers or threads run short."""
    problem = draft.problem
    full = problem.vector(SRC if problem.axes[channels].strides.src == 1 else DST, channels)
    if not problem.is_sum and rereads > 1:
        return min(full, 2 if rereads >= _WIDE_HALO else 4)  # every cell has an index too
    if problem.window_cells > 27 or problem.outputs < busy(2 * full) or (rereads > _HALO and not transposes):
        return min(full, max(8 // problem.operands[SRC].itemsize, 2))
    return min(full, 4) if rereads > _HALO and problem.window_cells > 8 else full
