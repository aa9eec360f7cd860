"""Works out what follows from a schedule: how many threads there are, and what each of them loads and stores."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from flagpool._kernels.spec import TraversalSpec
from flagpool._lowering.footprint import Footprint, footprint_of
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import Schedule, Traversal
from flagpool._lowering.work import LaunchWork, ThreadWork
from flagpool._problem.operands import DST, DST_ARGMAX, FLAG, SRC_ARGMAX, U8, VECTOR_BYTES, WEIGHTS
from flagpool._problem.problem import Problem
from flagpool._problem.reductions import SEPARABLE
from flagpool._problem.shape_trace import gcd
from flagpool._problem.windows import ceil_div

_SECTOR_ELEMENTS = 16  # in half precision
_MANY_SECTORS = 8
_MANY_FILTERS = 16  # from which it pays to move their weights


class TraversalRules:
    """What a traversal changes in a tiling, in its cost and in its kernel. The defaults are a plain gather's."""

    def arrange(self, tiling: "Tiling") -> None:
        """Change the programs and the flags of a tiling that is otherwise complete."""

    def violations(self, tiling: "Tiling") -> Iterator[str]:
        """Yield each rule that the schedule breaks, so that its kernel would give wrong numbers or a bad access."""
        yield from ()

    def thread_work(self, tiling: "Tiling", so_far: ThreadWork) -> ThreadWork:
        """Return what one thread does, given what it would do without this traversal."""
        return so_far

    def launch_work(self, tiling: "Tiling", counted: LaunchWork) -> LaunchWork:
        """Return what the launch does, given what the cost model has counted for a plain gather."""
        return counted

    def spec(self, tiling: "Tiling", scalars: ScalarArgs) -> Any:
        """Return the traversal's part of the `KernelSpec`."""
        return TraversalSpec()


_GATHER_RULES = TraversalRules()


def rules_of(traversal: Traversal) -> TraversalRules:
    """Return a traversal's own rules, or the defaults if it has none."""
    return traversal if isinstance(traversal, TraversalRules) else _GATHER_RULES


class Tiling:
    """The threads and programs of one launch. The planner makes one for every candidate, so it must stay cheap."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule, self.windows = problem, schedule, problem.windows
        self.axes, self.last = range(len(self.windows)), len(self.windows) - 1
        self.rules = [rules_of(traversal) for traversal in schedule.traversals]
        steppings = [traversal.stepping(problem) for traversal in schedule.traversals]
        self.stepped = {stepping.axis: stepping for stepping in steppings if stepping}
        self.walked_axis = next((a for a, stepping in self.stepped.items() if stepping.is_walked), -1)

        # For each axis:
        self.footprints: list[Footprint] = []
        self.iterations: list[int] = []  # of the loop over a window
        self.taps: list[int] = []  # whose weights a thread holds at once
        self.block_counts: list[int] = []
        for a in self.axes:
            self._add_axis(a)
        for traversal in schedule.traversals:
            for a, count in traversal.block_counts(problem).items():
                self.block_counts[a] = count

        # For one thread:
        self.loops = math.prod(self.iterations) > 1
        self.lanes = math.prod([along.lanes for along in schedule.axes])
        self.results = math.prod([along.block for along in schedule.axes])
        self.loads = math.prod([len(footprint.loads) for footprint in self.footprints])
        self.elements = math.prod([len(footprint.elements) for footprint in self.footprints])
        self.store = gcd(problem.vector(DST, self.last), schedule.axes[-1].block)  # results in one vector

        # For the launch:
        self.program_blocks = schedule.rows // self.lanes
        self.segments = self.block_counts[self.walked_axis] if self.walked_axis >= 0 else 1
        self.threads = math.prod(self.block_counts) // self.segments  # in one segment of a walk, lanes aside
        self.tiles = self.programs = ceil_div(self.threads, max(self.program_blocks, 1)) * self.segments
        self.pack, self.packed_from = self._packing() if schedule.pack else (1, 0)

        # What a traversal may change:
        self.exchange_axis = -1
        self.uses_flag = self.needs_flag_clear = problem.reduction == SEPARABLE
        self.needs_flag_set = False
        self.index_margin = 0  # the most by which the traversal's own integers pass those of the problem
        self.reads_argmax_first = False  # to find its outputs, which then need all of dst's sizes
        self.fences = True  # `ptx.fence` follows each round of loads, to keep them in flight together
        for rules in self.rules:
            rules.arrange(self)

    def _add_axis(self, a: int) -> None:
        """Append the entries of one axis to the lists."""
        w, along, stepping = self.windows[a], self.schedule.axes[a], self.stepped.get(a)
        vector = self.schedule.vector if a == self.last else 1
        has_weights = self.problem.reduction.has_weights and a in self.problem.pooled
        if stepping:
            footprint, taps = footprint_of(w, stepping.axis_schedule, vector), w.side
        else:
            footprint, taps = (
                footprint_of(w, along, vector, self.problem.reduction if has_weights else None),
                along.taps or w.side,
            )
        if stepping or not footprint.span:
            iterations = 1
        elif footprint.step:  # a filter, whose loop takes a few taps of every window at a time
            iterations = ceil_div(w.side, along.taps)
        else:
            iterations = ceil_div(w.extent(along.block), footprint.span)
        self.footprints.append(footprint)
        self.iterations.append(iterations)
        self.taps.append(taps if has_weights else 0)
        self.block_counts.append(self._planes() if a == self.schedule.plane_axis else ceil_div(w.size, along.block))

    @functools.cached_property
    def thread_work(self) -> ThreadWork:
        """Return what one thread does."""
        iterations = math.prod(self.iterations)
        looped_axes = [footprint for footprint in self.footprints if footprint.span]
        adds_in_place = self.problem.reduction.is_argmax_backward or any(self.taps)
        joins = iterations * self.results if self.loops and not adds_in_place else 0
        work = ThreadWork(reads=iterations, waits=iterations, joins=joins, windows=len(looped_axes))
        for rules in self.rules:
            work = rules.thread_work(self, work)
        return work

    @functools.cached_property
    def combines(self) -> int:
        """Return the number of operations that turn the elements of one iteration into partial results."""
        if not self.problem.reduction.is_separable:
            return math.prod([footprint.members for footprint in self.footprints])
        total, inner = 0, 1
        for footprint in reversed(self.footprints):
            total, inner = total * len(footprint.elements) + footprint.combines * inner, inner * len(footprint.windows)
        return total

    @property
    def weights(self) -> int:
        """Return the number of weights that a thread holds at once."""
        if not any(self.taps) or self.problem.reduction.is_separable:
            return sum(self.taps)
        return math.prod(filter(None, self.taps))

    @property
    def fastest_axis(self) -> int:
        """Return the axis along which neighbouring threads lie."""
        if self.schedule.consecutive:
            return self.schedule.plane_axis
        return next((a for a in reversed(self.axes) if self.windows[a].size > 1), self.last)

    @property
    def moves_weights(self) -> bool:
        """Return whether the weights need a pass of their own, to or from a layout with the filters innermost."""
        problem = self.problem
        if not problem.reduction.has_weights or problem.reduction.is_separable or problem.operand(WEIGHTS).scratch:
            return False
        if problem.reduction.is_weight_gradient:
            return True
        axis = problem.axes[self.fastest_axis]
        return axis.windows.is_untouched and axis.strides.weights > 1 and problem.filters >= _MANY_FILTERS

    @property
    def stores(self) -> tuple[tuple[int, ...], ...]:
        """Return, along each axis, the offsets at which a thread stores a result or a vector of them."""
        blocks = [along.block for along in self.schedule.axes]
        return tuple([tuple(range(0, blocks[a], self.store if a == self.last else 1)) for a in self.axes])

    @property
    def loops_in_order(self) -> bool:
        """Return whether a lane meets its elements in scan order: no iteration takes parts of several rows."""
        looped = [a for a in self.problem.pooled if self.footprints[a].span and a != self.exchange_axis]
        outer = [a for a in self.problem.pooled if looped and a < looped[-1]]
        return self.problem.in_order and (not self.loops or all(len(self.footprints[a].elements) == 1 for a in outer))

    @property
    def exchanges_in_order(self) -> bool:
        """Return whether scan order survives the exchange, which combines its axis last, as if it were outermost."""
        return self.problem.in_order and self.exchange_axis in (-1, *self.problem.pooled[:1])

    @functools.cached_property
    def keeps_argmax(self) -> bool:
        """Return whether partial results carry an argmax. A max that is out of order needs it to settle ties."""
        reduction, is_written = self.problem.reduction, DST_ARGMAX in self.problem.written
        if reduction.selects:
            return is_written or not (self.lanes == 1 and self.loops_in_order and self.exchanges_in_order)
        return reduction.is_argmax_backward and (is_written or self.exchange_axis >= 0)

    @property
    def checks_argmax(self) -> bool:
        """Return whether a user's indices could defeat the kernel, which then sets the flag if it meets such."""
        return self.keeps_argmax and self.problem.operands[FLAG] is not None

    @functools.cached_property
    def compares_pairs(self) -> bool:
        """Return whether an argmax backward compares bytes with constants, often enough to do two at a time."""
        problem = self.problem
        if not problem.reduction.is_argmax_backward or self.keeps_argmax or self.combines < 2 * self.elements:
            return False
        are_known = (
            problem.axes[a].relative and (a == self.walked_axis or not self.footprints[a].span) for a in problem.pooled
        )
        return problem.operand(SRC_ARGMAX).type == U8 and all(are_known)

    @property
    def fields(self) -> int:
        """Return the number of tiles in one partial result."""
        if not self.keeps_argmax:
            return 1
        return 3 if self.checks_argmax else 2

    def is_ragged(self, a: int) -> bool:
        """Return whether a tile's consecutive planes can hang over the end of this axis."""
        schedule = self.schedule
        return schedule.consecutive and a == schedule.plane_axis and self.windows[a].size % schedule.planes > 0

    def plane_vector(self, role: int) -> int:
        """Return how many consecutive planes of an operand one load or store covers."""
        schedule = self.schedule
        return min(self.problem.vector(role, schedule.plane_axis), schedule.planes) if schedule.consecutive else 1

    def _packing(self) -> tuple[int, int]:
        """Return how many neighbouring threads write one aligned vector, and the outermost axis that it crosses."""
        problem, schedule = self.problem, self.schedule
        if not all(problem.operand(role).aligned for role in problem.written):
            return 1, 0
        dense, start, lengths = 1, len(self.axes), [1]
        for a in reversed(self.axes):
            is_channels = a == schedule.plane_axis and schedule.consecutive
            jumps = schedule.axes[a].block > 1 or a == self.walked_axis or is_channels
            if jumps or any(problem.axes[a].strides[role] != dense for role in problem.written):
                break
            lengths = [dense * self.block_counts[a], dense * self.windows[a].size]
            dense, start = dense * self.windows[a].size, a
            if a == schedule.plane_axis:
                break
        outer = (axis.strides[role] for axis in problem.axes[:start] for role in problem.written)
        widest = gcd(self.program_blocks, *lengths, *outer)
        # A whole vector, or else a word. The widths between gain too little to be worth kernels of their own.
        widths = (max(size // problem.itemsize(DST), 1) for size in (VECTOR_BYTES, 4))
        return next((width for width in widths if widest % width == 0), 1), start

    def _planes(self) -> int:
        """Return the number of blocks along the plane axis."""
        schedule = self.schedule
        count = ceil_div(self.windows[schedule.plane_axis].size, schedule.planes)
        if schedule.consecutive or schedule.planes == 1 or count < _MANY_SECTORS * _SECTOR_ELEMENTS:
            return count
        # Planes that are spread evenly start on a cache sector whatever their size, if that repeats little work.
        return ceil_div(count, _SECTOR_ELEMENTS) * _SECTOR_ELEMENTS
