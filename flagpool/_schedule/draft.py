"""A schedule of tile in the making, and the steps that serve every layout."""

import math
from collections.abc import Iterable

from flagpool._lowering.footprint import AxisSchedule, Footprint, footprints, iterations
from flagpool._problem.problem import DST, INDICES, SRC, Problem
from flagpool._problem.windows import Windows, ceil_div

_BUSY_THREADS = 2**15
WARP = 32
LINE_BYTES, _SECTOR_BYTES = 128, 32
MAX_PERIOD = 8  # positions after which a pattern of windows repeats, if it is to be compiled in

# What a kernel may unroll and still compile in a few seconds.
MAX_LOADS = 48
MAX_LENGTH = 32  # of a window along one axis
_MAX_WORK = {"mean": 25_000, "weighted_sum": 25_000, "max": 11_500, "max_grad": 7_700}  # accesses times operations


class Draft:
    def __init__(self, problem: Problem, along_rows: bool) -> None:
        self.problem = problem
        self.windows = [axis.windows for axis in problem.axes]
        self.cuts = [AxisSchedule(1, 1) if a in problem.pooled else AxisSchedule() for a in range(len(problem.axes))]
        self.row = len(problem.axes) - 1 if along_rows else None  # the axis whose cut the caller makes
        self.outer = [a for a in problem.pooled if a != self.row]
        self.vector = 1  # cells in a load along the row
        self.planes = 1  # channels or repeats in a thread
        self.walk_length = 0
        self.is_large = is_large(problem)
        self.expands = problem.outputs > 1.5 * problem.inputs
        self.writes_much = 2 * problem.outputs > problem.inputs  # so that packed stores pay
        self.is_stencil = not problem.irregular and any(w.overlap for w in self.windows)

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        return footprints(self.problem, self.cuts, self.vector)

    @property
    def loads(self) -> int:
        return math.prod(len(r.loads) for r in self.footprints)

    @property
    def results(self) -> int:
        return math.prod(cut.block for cut in self.cuts)

    @property
    def lanes(self) -> int:
        return math.prod(cut.lanes for cut in self.cuts)

    @property
    def iterations(self) -> int:
        return math.prod(iterations(self.problem, self.cuts, self.vector, self.walk_length > 0))

    @property
    def threads(self) -> float:
        return self.problem.outputs * self.lanes / (self.results * self.planes * (self.walk_length or 1))

    def is_affordable(self, max_loads: int = MAX_LOADS) -> bool:
        """Whether the kernel compiles quickly, and a thread's results fit in its registers."""
        axes, reduction = self.footprints, self.problem.reduction
        members, cells = [sum(map(len, r.windows)) for r in axes], [len(r.cells) for r in axes]
        blocks = [cut.block for cut in self.cuts]
        if reduction == "max_grad":
            terms, max_loads = math.prod(members), max_loads * 3 // 4  # each load has a twin, of indices
        else:  # an axis at a time, innermost first
            terms = sum(math.prod([*cells[:a], members[a], *blocks[a + 1 :]]) for a in self.problem.pooled)
        stores = self.results // math.gcd(self.problem.vector(DST, len(blocks) - 1), blocks[-1])
        work = (self.loads + stores) * (terms + 2 * math.prod(cells) + 5 * self.results)
        if any(cut.taps > 1 for cut in self.cuts):
            work += work // 2  # a loop, and the lanes that may join it
        registers = (64 if self.row is None else 32) if self.expands else 32 if self.problem.is_sum else 16
        return self.loads <= max_loads and work <= _MAX_WORK[reduction] and self.results * self.planes <= registers

    def try_cuts(self, a: int, cuts: Iterable[AxisSchedule], max_loads: int = MAX_LOADS) -> bool:
        """Takes the first of the cuts that is affordable."""
        before = self.cuts[a]
        for cut in cuts:
            self.cuts[a] = cut
            if self.is_affordable(max_loads):
                return True
        self.cuts[a] = before
        return False

    def cut_outer_axes(self) -> None:
        """Unrolls what is affordable, from the inside out, and loops over the rest."""
        for a in reversed(self.outer):
            w, options = self.windows[a], []
            is_worth_unrolling = not self.problem.irregular and (w.overlap or w.taps <= 8)
            if is_worth_unrolling and can_unroll(w) and self.may_block(a, w.scale):
                options.append(AxisSchedule(w.scale))
            options += [AxisSchedule(n, w.extent(n)) for n in (8, 4, 2) if self.shares_loads(a, n) and w.extent(n) <= 2]
            if w.slides and self.is_depth(a) and self.is_large:
                options.append(
                    AxisSchedule(1, 1)
                )  # leaves the budget to blocks on the other axes, which share their loads
            options += [
                AxisSchedule(1, ceil_div(w.taps, ceil_div(w.taps, most))) for most in (8, 4, 2)
            ]  # in equal iterations
            self.try_cuts(a, options, MAX_LOADS if self.is_stencil else 32)

    def may_block(self, a: int, block: int) -> bool:
        """Whether a thread may take several positions of an outer axis. It must not scatter a warp's stores."""
        w, pitch = self.windows[a], self.pitch(a)
        if block == 1 or self.row is None or not self.expands:
            return True
        if self.problem.reduction == "max_grad" and (w.overlap or w.scale > 2):
            return True
        row, has_planes = self.cuts[self.row], self.windows[0].is_untouched and self.windows[0].size >= 16
        if self.problem.is_sum and row == AxisSchedule(1, 1) and w.scale == 2 and pitch % _SECTOR_BYTES and has_planes:
            return False  # so little is shared that packed stores are worth more
        # Rows shorter than a sector scatter the stores too, which a small problem has the cache to absorb.
        fills_sectors = row.block > 1 and (pitch >= _SECTOR_BYTES or self.problem.outputs < busy(64))
        return self.is_depth(a) or pitch >= 16 * LINE_BYTES or (w.overlap and fills_sectors)

    def shares_loads(self, a: int, block: int) -> bool:
        """Whether a block of run-time windows can make do with one set of loads."""
        w = self.windows[a]
        shares = block * w.step <= w.scale if self.problem.reduction == "max_grad" else has_one_window(w, block)
        return shares and self.may_block(a, block)

    def is_depth(self, a: int) -> bool:
        return len(self.problem.pooled) == 3 and a == self.outer[0]

    def pitch(self, a: int) -> int:
        """The bytes of dst between neighbouring positions."""
        return self.problem.axes[a].strides.dst * self.problem.operands[DST].itemsize

    def add_lanes(self, most: int) -> None:
        """With few outputs and long windows, more threads go inside each window."""
        for a in self.problem.pooled:
            w, cut = self.windows[a], self.cuts[a]
            if cut.block > 1 or (not cut.taps and (w.overlap or a == self.row)):
                continue
            loads = ceil_div(w.taps, self.vector if a == self.row else 1)
            while self.lanes < most and cut.lanes * 2 <= loads:
                serial = self.loads * self.iterations
                if serial < 8 or self.threads >= busy(3 if serial >= 28 else 2):
                    return
                cut = self.cuts[a] = AxisSchedule(1, min(ceil_div(loads, cut.lanes * 2), cut.taps or 8), cut.lanes * 2)

    def unroll_a_period(self, outermost: bool) -> bool:
        """Compiles in an irregular outer axis whose windows soon repeat, as those of a resize by 8/3 do."""
        if not self.outer:
            return False
        a = self.outer[0 if outermost else -1]
        w = self.windows[a]
        if not (has_short_period(w) and self.may_block(a, w.scale)):
            return False
        has_planes = len(self.cuts) > len(self.problem.pooled)
        return self.try_cuts(a, [AxisSchedule(w.scale * periods) for periods in ((1,) if has_planes else (2, 1))])

    def repeats(self) -> int:
        """How many blocks make a thread's work large enough to pay for its index arithmetic."""
        problem, results = self.problem, self.results
        src, dst = (operand.itemsize for operand in problem.operands[:2])
        cells = min(math.prod(len(r.cells) for r in self.footprints), results * problem.inputs / problem.outputs)
        indices = {"max_grad": cells, "max": results}.get(problem.reduction, 0)
        moved = (cells * src + results * dst + indices * 8) * self.planes
        wanted = (160 if problem.reduction == "weighted_sum" else 64) / moved  # a divisor for each cell is dear
        most = min(96 // self.loads if self.loads <= 20 else 1, 64 // (results * self.planes))
        most = min(most, 4 if self.is_stencil and problem.is_sum and results > 2 else 16)  # for the registers' sake
        return min(power_of_two(math.ceil(wanted)), power_of_two(most + 1) // 2 or 1)


def busy(times: float = 1) -> float:
    """A multiple of the threads without which a large GPU waits for memory instead of streaming it."""
    return times * _BUSY_THREADS


def is_large(problem: Problem) -> bool:
    """A yes or no, and not a scale, so that input sizes make two kernels and not a series."""
    return max(problem.inputs, problem.outputs) >= busy(32)


def can_unroll(w: Windows) -> bool:
    """A window far longer than its source would be mostly masked-off loads."""
    return w.scale <= MAX_PERIOD and len(w.cells(0)) <= min(MAX_LENGTH, w.source + 2)


def has_short_period(w: Windows) -> bool:
    """A handful of bins does not count. It marks a head that sees inputs of every size, and repeats by chance."""
    return max(w.step, w.scale) <= MAX_PERIOD <= min(w.size, w.source)


def row_repeats(problem: Problem) -> bool:
    """Whether a row's uneven windows repeat after whole vectors, so that they can be compiled in."""
    row = len(problem.axes) - 1
    w = problem.axes[row].windows
    is_periodic = row in problem.pooled and 1 < w.scale <= MAX_PERIOD and 1 < w.step <= MAX_PERIOD
    return is_periodic and (
        math.gcd(load_vector(problem, row), w.step) >= 4 or problem.vector(DST, row) == w.scale >= 4
    )


def load_vector(problem: Problem, row: int) -> int:
    has_scattered_indices = problem.reduction == "max_grad" and problem.vector(INDICES, row) == 1
    return 1 if has_scattered_indices else problem.vector(SRC, row)


def has_one_window(w: Windows, block: int) -> bool:
    """Whether each aligned block of positions reads one and the same cell."""
    return (w.step, w.first, w.last) == (1, 0, w.scale) and w.scale % block == 0


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
