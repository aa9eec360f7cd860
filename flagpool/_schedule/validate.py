"""What the kernels assume of a schedule. One that broke a rule here would give wrong numbers or a bad access."""

import math
from collections.abc import Iterator

from flagpool._lowering.schedule import ONE_CELL, PLAIN, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, DST_WINNERS, SRC
from flagpool._problem.problem import Problem


class IllegalSchedule(ValueError):
    pass


def validate(problem: Problem, schedule: Schedule) -> None:
    if isinstance(fault := tiling_of(problem, schedule), str):
        raise IllegalSchedule(f"{fault}: {schedule} for {problem}")


def tiling_of(problem: Problem, schedule: Schedule) -> Tiling | str:
    """The tiling, or the first rule that the schedule breaks."""
    fault = next(_tile_faults(problem, schedule), None) or next(_axis_faults(problem, schedule), None)
    if fault:
        return fault
    tiling = Tiling(problem, schedule)
    return next(_traversal_faults(tiling), None) or next(_sharing_faults(tiling), tiling)


def _tile_faults(problem: Problem, schedule: Schedule) -> Iterator[str]:
    if len(schedule.axes) != len(problem.axes):
        yield "each axis needs a schedule"
    if any(n < 1 or n & (n - 1) for n in (schedule.vector, schedule.planes, schedule.rows, schedule.warps)):
        yield "the vector, planes, rows and warps must be powers of two"
    a = schedule.plane_axis
    if a >= len(problem.axes) or (a < 0 and schedule.planes > 1):
        yield "planes need an axis"
    if a >= 0 and (a in problem.pooled or schedule.axes[a] != PLAIN):
        yield "planes lie along a plain, untouched axis"
    if (schedule.walk_length or schedule.slides) and not problem.pooled:
        yield "a walk or a slide needs a pooled axis"
    if schedule.shared_axis not in (-1, *problem.pooled):
        yield "the shared axis must be a pooled one"


def _axis_faults(problem: Problem, schedule: Schedule) -> Iterator[str]:
    for a, (axis, (block, taps, lanes)) in enumerate(zip(problem.axes, schedule.axes, strict=True)):
        w = axis.windows
        if block < 1 or taps < 0 or lanes < 1 or lanes & (lanes - 1):
            yield "a block needs a position, and lanes must be a power of two"
        if not taps and (block % w.scale or lanes > 1):
            yield "an unrolled block spans whole periods of its windows, and has no lanes"
        # An offset outside its window would pass for one in the next row, unless no axis lies further out.
        tells_apart = problem.reduction.routes and w.gap == 1 and (not axis.relative or a == problem.pooled[0])
        is_slid = schedule.slides and a == problem.pooled[0]
        if taps and block > 1 and not (w.shares_one_window(block) or is_slid or tells_apart):
            yield "the positions of a looped block cannot tell their windows apart"
    vector, w, (block, taps, _) = schedule.vector, problem.windows[-1], schedule.axes[-1]
    if vector > problem.vector(SRC, len(problem.axes) - 1):
        yield "the rows are not aligned for such a vector"
    starts = (w.step, w.first, w.last, w.scale - 1, w.gap - 1) if taps else (block * w.step // w.scale,)
    if vector > 1 and (any(n % vector for n in starts) or (taps and w.scale * w.gap > 1)):
        yield "the loads of a block do not start on a vector"


def _traversal_faults(t: Tiling) -> Iterator[str]:
    problem, schedule = t.problem, t.schedule
    if t.lanes > schedule.rows:
        yield "the lanes of a window must fit in a tile"
    if t.lanes > 1 and (schedule.pack or (problem.reduction.routes and DST_WINNERS in problem.written)):
        yield "lanes cannot pack their stores, or hand on winners"
    if schedule.walk_length or schedule.slides:
        a = problem.pooled[0]
        w, along = t.windows[a], schedule.axes[a]
        if t.loops or t.lanes > 1 or w.dilation > 1 or a == schedule.shared_axis:
            yield "a walk or a slide takes no loop, lanes, dilation or sharing along its axis"
        if schedule.kernel != "gather" or (a == t.last and schedule.vector > 1):
            yield "a walk or a slide gathers, a cell at a time"
        if schedule.walk_length and (schedule.slides or along != ONE_CELL or len(t.axes) == 1 or t.walk_taps < 2):
            yield "a walk reads one of several depths at a time, for threads that lie along other axes"
        if schedule.slides and not (w.slides and along.taps and 2 <= along.block <= w.length):
            yield "the windows of a sliding block must have a cell in common"
        if problem.reduction.routes and not (t.walks_whole_windows and w.slides):
            yield "gradients are routed on a walk only by windows that slide"
        if (schedule.slides or problem.reduction.routes) and any(outer.block > 1 for outer in schedule.axes[:a]):
            yield "no block lies outside a sliding one"
    if schedule.kernel == "scatter":
        is_looped = all(schedule.axes[a].taps if a in problem.pooled else schedule.axes[a] == PLAIN for a in t.axes)
        is_single = t.results == t.lanes == schedule.planes == schedule.vector == t.fields == 1
        if not (problem.reduction.routes and problem.pooled and is_looped and is_single and problem.is_dense(DST)):
            yield "a scatter routes to one cell of a dense dst in each thread, and finds its windows at run time"
    if schedule.kernel == "spread":
        is_plain = schedule == Schedule(schedule.axes, rows=schedule.rows, warps=schedule.warps, kernel="spread")
        if not (problem.is_broadcast and is_plain and t.results == t.lanes == 1 and t.height):
            yield "a spread copies each cell of src along a row of a dense dst, in whole vectors"


def _sharing_faults(t: Tiling) -> Iterator[str]:
    problem, schedule, a = t.problem, t.schedule, t.schedule.shared_axis
    if a < 0:
        return
    w = t.windows[a]
    if not w.slides or w.dilation > w.source or schedule.axes[a] != ONE_CELL or (a == t.last and schedule.vector > 1):
        yield "threads share sliding windows, none of them empty, with one cell in each thread"
    if t.lanes > 1 or schedule.pack or t.results & (t.results - 1):
        yield "threads that share take no lanes or packed stores, and a power of two of results"
    if t.halo >= t.program_blocks:
        yield "a shared window must fit in a tile"
    others = (problem.axes[other].index_stride for other in problem.pooled if other != a)
    if problem.reduction.routes and not 0 < problem.axes[a].index_stride < min(others, default=math.inf):
        yield "gradients are shared only along the innermost pooled axis of their winners"
