"""What follows from a schedule: how many threads there are, and what each of them loads and stores."""

import functools
import math

from flagpool._lowering.footprint import footprint
from flagpool._lowering.schedule import ONE_CELL, AxisSchedule, Schedule
from flagpool._problem.operands import DST, DST_WINNERS, FLAG, VECTOR_BYTES
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div

_SECTOR_ELEMENTS = 16  # in half precision
_MANY_SECTORS = 8
_SLAB_BYTES = 128  # that each thread of a scatter zeroes


class Tiling:
    """Its lists have an entry for each axis. The planner makes one for every candidate, so it must stay cheap."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule, self.windows = problem, schedule, problem.windows
        self.axes, self.last = range(len(self.windows)), len(self.windows) - 1
        self.walk_axis = problem.pooled[0] if schedule.walk_length else -1
        self.slide_axis = problem.pooled[0] if schedule.slides else -1
        self.footprints, self.iterations, self.block_counts = [], [], []
        stepped = self.walk_axis, self.slide_axis, schedule.shared_axis  # a cell at a time
        for a, (windows, axis) in enumerate(zip(self.windows, schedule.axes, strict=True)):
            if a in stepped:
                axis = AxisSchedule(windows.length, 1) if a == self.walk_axis and problem.reduction.routes else ONE_CELL
            f = footprint(windows, axis, schedule.vector if a == self.last else 1)
            self.footprints.append(f)
            self.iterations.append(ceil_div(windows.extent(axis.block), f.span) if f.span and a not in stepped else 1)
            self.block_counts.append(self._block_count(a))
        self.loops = math.prod(self.iterations) > 1
        self.lanes = math.prod([axis.lanes for axis in schedule.axes])
        self.results = math.prod([axis.block for axis in schedule.axes])
        self.loads = math.prod([len(f.loads) for f in self.footprints])
        self.cells = math.prod([len(f.cells) for f in self.footprints])
        self.program_blocks = schedule.rows // self.lanes
        self.stretches = self.block_counts[self.walk_axis] if schedule.walk_length else 1
        self.threads = math.prod(self.block_counts) // self.stretches  # in one stretch of a walk, lanes aside
        self.store = math.gcd(problem.vector(DST, self.last), schedule.axes[-1].block)

        self.shared_taps = self.shared_unit = 1
        if schedule.shared_axis >= 0:
            shared = self.windows[schedule.shared_axis]
            self.shared_taps = shared.length
            self.shared_unit = shared.gap * math.prod(self.block_counts[schedule.shared_axis + 1 :])
        self.halo = (self.shared_taps - 1) * self.shared_unit  # rows that only serve those before them
        self.slab = schedule.rows * _SLAB_BYTES // problem.itemsize(DST) if schedule.kernel == "scatter" else 0

    @property
    def line(self) -> tuple[int, int]:
        """The cells of dst and of src at one position of the outermost pooled axis."""
        inner = self.windows[self.problem.pooled[0] + 1 :]
        return math.prod([w.size for w in inner]), math.prod([w.source for w in inner])

    @property
    def height(self) -> int:
        """The rows that a program computes. A spread has one for each vector."""
        if self.schedule.kernel == "spread":
            return self.schedule.rows // self.packing()[0]
        return self.schedule.rows * (1 if self.schedule.neighbours else self.schedule.planes)

    @property
    def programs(self) -> int:
        if self.slab:
            return ceil_div(self.problem.outputs, self.slab)
        return ceil_div(self.threads, self.program_blocks - self.halo) * self.stretches

    @functools.cached_property
    def combines(self) -> int:
        """The operations that turn the cells of one iteration into partial results."""
        if self.problem.reduction.routes:
            return math.prod([f.members for f in self.footprints])
        total, inner = 0, 1
        for f in reversed(self.footprints):
            total, inner = total * len(f.cells) + f.combines * inner, inner * len(f.windows)
        return total

    @property
    def unrolled_reads(self) -> int:
        """How often the footprint stands in the kernel: a slide has heads, tails, and one iteration of its middle."""
        block, taps, _ = self.schedule.axes[self.slide_axis]
        return 2 * block - 1 + taps if self.schedule.slides else 1

    @property
    def walks_whole_windows(self) -> bool:
        return self.walk_axis >= 0 and self.windows[self.walk_axis].scale == 1 and not self.problem.irregular

    @property
    def walk_taps(self) -> int:
        if self.walk_axis < 0:
            return 0
        windows = self.windows[self.walk_axis]
        return windows.length if self.walks_whole_windows else max(windows.taps, 2)

    @property
    def loops_in_order(self) -> bool:
        """A lane meets its cells in scan order unless an iteration takes several rows and leaves part of each."""
        looped = [a for a in self.problem.pooled if self.footprints[a].span and a != self.schedule.shared_axis]
        outer = [a for a in self.problem.pooled if looped and a < looped[-1]]
        return self.problem.in_order and (not self.loops or all(len(self.footprints[a].cells) == 1 for a in outer))

    @property
    def shares_in_order(self) -> bool:
        """The shared axis is combined last, as only the outermost should be."""
        return self.problem.in_order and self.schedule.shared_axis in (-1, *self.problem.pooled[:1])

    @functools.cached_property
    def fields(self) -> int:
        """The tiles of one partial result. A max that meets its cells out of order needs winners to settle ties."""
        problem = self.problem
        if problem.reduction.selects:
            is_in_order = self.lanes == 1 and self.loops_in_order and self.shares_in_order
            return 1 if is_in_order and DST_WINNERS not in problem.written else 2
        if problem.reduction.routes and (DST_WINNERS in problem.written or self.schedule.shared_axis >= 0):
            return 3 if problem.operands[FLAG] else 2
        return 1

    def is_ragged(self, a: int) -> bool:
        """Whether consecutive planes hang over the end of their axis."""
        schedule = self.schedule
        return schedule.neighbours and a == schedule.plane_axis and self.windows[a].size % schedule.planes > 0

    def plane_vector(self, role: int) -> int:
        schedule = self.schedule
        return min(self.problem.vector(role, schedule.plane_axis), schedule.planes) if schedule.neighbours else 1

    def packing(self) -> tuple[int, int]:
        """How many neighbouring threads write one aligned vector, and the outermost axis that the vector crosses."""
        problem, schedule = self.problem, self.schedule
        if schedule.kernel == "spread":
            return VECTOR_BYTES // problem.itemsize(DST), 0
        if not schedule.pack or not all(problem.operand(role).aligned for role in problem.written):
            return 1, 0
        dense, start, lengths = 1, len(self.axes), [1]
        for a in reversed(self.axes):
            jumps = (
                schedule.axes[a].block > 1 or a == self.walk_axis or (a == schedule.plane_axis and schedule.neighbours)
            )
            if jumps or any(problem.axes[a].strides[role] != dense for role in problem.written):
                break
            lengths = [dense * self.block_counts[a], dense * self.windows[a].size]
            dense, start = dense * self.windows[a].size, a
            if a == schedule.plane_axis:
                break
        outer = (axis.strides[role] for axis in problem.axes[:start] for role in problem.written)
        widest = math.gcd(self.program_blocks, *lengths, *outer)
        # A whole vector, or else a word. The widths between gain too little to be worth kernels of their own.
        widths = (max(size // problem.itemsize(DST), 1) for size in (VECTOR_BYTES, 4))
        return next((width for width in widths if widest % width == 0), 1), start

    def _block_count(self, a: int) -> int:
        windows, schedule = self.windows[a], self.schedule
        if schedule.kernel == "scatter":
            return windows.source
        if a == schedule.shared_axis:  # a line with the padding before it, which is also that after the line before
            return max(windows.size, windows.source - windows.first, windows.size - 1 + windows.last)
        if a == self.walk_axis:
            return ceil_div(windows.size, schedule.walk_length)
        if a != schedule.plane_axis:
            return ceil_div(windows.size, schedule.axes[a].block)
        count = ceil_div(windows.size, schedule.planes)
        if schedule.neighbours or schedule.planes == 1 or count < _MANY_SECTORS * _SECTOR_ELEMENTS:
            return count
        # Planes that are spread evenly start on a cache sector whatever their size, if that repeats little work.
        return ceil_div(count, _SECTOR_ELEMENTS) * _SECTOR_ELEMENTS
