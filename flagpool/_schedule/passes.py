"""Splits an average into passes where one kernel would do too much work, have too few threads, or scatter its loads.

Each pass is a problem of its own. Between them lies a dense float32 buffer (float64 for double).
"""

import math

from flagpool._problem.problem import DST, SRC, Axis, Operand, Problem, simplified
from flagpool._problem.windows import Windows, ceil_div, dense_strides, untouched, whole
from flagpool._schedule.bins import SMALL
from flagpool._schedule.draft import MAX_LENGTH, busy, has_short_period, is_large, row_repeats

_FEW_OUTPUTS = 128  # a window is shared within one program at most, and a large GPU runs more programs than this
_CHUNK = 8192  # cells that keep a program busy

Halves = dict[int, tuple[Windows, Windows]]  # by axis: the windows of a first pass, and of a second over its result


def passes(problem: Problem) -> list[Problem]:
    if not problem.is_sum:
        return [problem]
    if _is_transposed(problem):
        return [part for half in _transposed_afterwards(problem) for part in passes(half)]
    halves = (_by_rows if problem.irregular else _by_axes)(problem) or _by_factors(problem) or _by_chunks(problem)
    return [problem] if not halves else [part for half in _split(problem, halves) for part in passes(half)]


def _is_transposed(problem: Problem) -> bool:
    """Whether src's neighbours lie along a pooled axis that is not dst's row, which would scatter every load."""
    strides = [problem.stride(SRC, axis) for axis in problem.axes]
    is_worth_a_copy = is_large(problem) and 2 * problem.inputs >= problem.outputs
    return is_worth_a_copy and strides[-1] > 1 and any(strides[a] == 1 for a in problem.pooled)


def _transposed_afterwards(problem: Problem) -> list[Problem]:
    """Pools in src's own order, and then copies the result into dst's."""
    order = sorted(range(len(problem.axes)), key=lambda a: -problem.axes[a].strides.src)
    between = dict(zip(order, dense_strides([problem.axes[a].windows.size for a in order]), strict=True))
    pooled = [problem.axes[a]._replace(strides=problem.axes[a].strides._replace(dst=between[a])) for a in order]
    copied = [Axis(untouched(x.windows.size), x.strides._replace(src=between[a])) for a, x in enumerate(problem.axes)]
    return _chained(problem, pooled, copied)


def _by_axes(problem: Problem) -> Halves:
    """Overlapping windows cost the sum of their sides in passes, against their product in one."""
    windows = {a: problem.axes[a].windows for a in problem.pooled}
    if len(windows) < 2:
        return {}
    depth, *_, row = windows
    wide = [a for a, w in windows.items() if w.rereads > 1.5]
    if len(wide) > 1 and math.prod(w.rereads for w in windows.values()) > _most_rereads(problem, len(wide)):
        return _postponed(problem, wide[1:])  # the simplest pass goes first, since it also widens and divides
    if not is_large(problem):
        return {}
    w, is_deep = windows[row], len(windows) == 3 and windows[depth].overlap
    # Strides leave one of two passes so little to do that they beat a loop over large windows.
    if is_deep and w.step > 1 and problem.window_cells > 64:
        return _postponed(problem, [depth])
    # A walk would leave each thread one position of such a row, which is too little to pay for a step.
    if is_deep and windows[depth].slides and w.scale > w.step and (problem.vector(DST, row) % w.scale or w.scale > 4):
        return _postponed(problem, problem.pooled[1:])
    # The backward of a classifier head gives each thread a whole row, whose stores scatter unless they are one vector.
    scatters = w.covers_most and w.size > max(w.source, problem.vector(DST, row)) and row == len(problem.axes) - 1
    if scatters or (is_deep and w.scale > 1 and problem.window_cells >= 64):
        return _postponed(problem, problem.pooled[:-1])
    return {}


def _most_rereads(problem: Problem, axes: int) -> int:
    """The most that one kernel can unroll. A walk reads each depth once, and vectors bring more cells to a load."""
    vector = problem.vector(SRC, problem.pooled[-1])
    if vector == 1:
        return 64 if axes > 2 else 25
    return 125 if axes > 2 else 64


def _by_rows(problem: Problem) -> Halves:
    """Uneven windows along the row rule out vectors. If that axis has a pass of its own, the larger pass gets them.

    It pays mostly in half precision, where an element's traffic buys half as many instructions.
    """
    row, outer = len(problem.axes) - 1, problem.pooled[:-1]
    has_rows = bool(outer) and row in problem.pooled and problem.axes[row].strides.src == 1
    if not has_rows or not is_large(problem) or row_repeats(problem):
        return {}
    growth = math.prod(problem.axes[a].windows.growth for a in outer)
    if growth < 1:
        return _postponed(problem, [row]) if _pays_to_load_vectors(problem, row, growth) else {}
    return _postponed(problem, outer) if _pays_to_store_vectors(problem, row, growth) else {}


def _pays_to_load_vectors(problem: Problem, row: int, growth: float) -> bool:
    """`growth` is that of the other axes, which must leave the row's pass little to read."""
    if problem.vector(SRC, row) < 4:
        return False
    if problem.reduction == "weighted_sum":  # of an enlargement, where each cell has a weight to work out too
        return problem.axes[row].windows.scale > 1 and growth < 1 / 1.5
    return problem.operands[SRC].itemsize == 2 and growth < 1 / 5 and problem.inputs * growth >= busy(4)


def _pays_to_store_vectors(problem: Problem, row: int, growth: float) -> bool:
    """One pass is as good if it has planes, or a period of depths, to share its index arithmetic."""
    w, is_half = problem.axes[row].windows, problem.operands[SRC].itemsize == 2
    if len(problem.pooled) < 3 or w.growth <= 1 or w.step == 1 or problem.vector(DST, row) < 4:
        return False
    depth = problem.axes[problem.pooled[0]].windows
    if is_half and depth.step == 1 and 1 < depth.scale <= SMALL and growth > 5:
        return True  # the second pass stores each sum at several depths
    planes = problem.axes[0].windows.size if problem.pooled[0] else 1
    lacks_planes = planes < 8 if is_half else planes < 4 and w.growth < SMALL
    return lacks_planes and growth > 2.5 and not has_short_period(depth)


def _by_factors(problem: Problem) -> Halves:
    """A sliding window of a * b cells is b windows of a cells, each a cells further on."""
    for a in problem.pooled:
        w = problem.axes[a].windows
        length = w.last - w.first
        if w.slides and w.rereads > MAX_LENGTH:
            short = next((n for n in range(min(math.isqrt(length), MAX_LENGTH), 3, -1) if length % n == 0), 0)
            if short:
                first = w._replace(size=w.size + length - short, last=w.first + short)
                return {a: (first, Windows(w.size, first.size, 1, 0, length - short + 1, 1, short))}
    return {}


def _by_chunks(problem: Problem) -> Halves:
    """A few huge windows are first summed in pieces, which are then added in a fixed order."""
    channels = math.prod(
        axis.windows.size for axis in problem.axes if axis.strides.src == 1 and axis.windows.is_untouched
    )
    together = min(channels, 32)  # neighbouring channels share a program
    if problem.outputs >= _FEW_OUTPUTS * together or problem.window_cells * together < 8 * _CHUNK:
        return {}
    long = [a for a in problem.pooled if problem.axes[a].windows.taps > 1]
    if len(long) > 1:
        return _postponed(problem, long[:1])
    w, chunk = problem.axes[long[0]].windows, _CHUNK // (1 << (together - 1).bit_length())
    pieces = ceil_div(w.source, chunk)
    return {long[0]: (Windows(pieces, w.source, chunk, 0, chunk), whole(pieces))} if w.is_whole else {}


def _postponed(problem: Problem, axes: list[int]) -> Halves:
    return {a: (untouched(problem.axes[a].windows.source), problem.axes[a].windows) for a in axes}


def _split(problem: Problem, halves: Halves) -> list[Problem]:
    """The axes that `halves` leaves out are done in the first pass."""
    pairs = [halves.get(a, (axis.windows, untouched(axis.windows.size))) for a, axis in enumerate(problem.axes)]
    firsts, seconds = [], []
    for a, (axis, (first, second)) in enumerate(zip(problem.axes, pairs, strict=True)):
        between = math.prod(inner.size for inner, _ in pairs[a + 1 :])
        # Counts belong to the forward's outputs: the last positions of a mean, the first cells of a spread.
        counts_first = a not in halves or problem.reduction == "weighted_sum"
        firsts.append(Axis(first, axis.strides._replace(dst=between), axis.counts if counts_first else None))
        seconds.append(Axis(second, axis.strides._replace(src=between), None if counts_first else axis.counts))
    return _chained(problem, firsts, seconds)


def _chained(problem: Problem, firsts: list[Axis], seconds: list[Axis]) -> list[Problem]:
    src, dst = problem.operands
    buffer = Operand(max(src.itemsize, 4), aligned=True)
    return [
        simplified(problem._replace(axes=tuple(firsts), operands=(src, buffer), divisor=1)),
        simplified(problem._replace(axes=tuple(seconds), operands=(buffer, dst))),
    ]
