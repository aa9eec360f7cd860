"""Turns a problem and the planner's schedule into a launch: a tile to compile, and the numbers to pass to it."""

import math
from typing import NamedTuple

from flagpool._kernels.spec import ArgRefs, AxisSpec, KernelSpec, Offsets
from flagpool._lowering.footprint import AxisSchedule, footprints, iterations, reduce_stages
from flagpool._lowering.scalars import COMPILED_IN, INT32_LIMIT, PASSED, ScalarArgs
from flagpool._problem.problem import DST, INDICES, SRC, VECTOR_BYTES, Problem
from flagpool._problem.windows import ceil_div


class Schedule(NamedTuple):
    """How one launch shares out its work."""

    cuts: tuple[AxisSchedule, ...]
    vector: int = 1  # elements per load along the last axis
    plane_axis: int = -1  # an untouched axis, of which a tile covers `planes` positions
    planes: int = 1
    neighbours: bool = False  # those planes are consecutive, as channels are; otherwise spread evenly
    rows: int = 128  # the tile's other side: blocks times lanes
    warps: int = 4
    pack: bool = False  # neighbouring threads pool their results into vector stores
    walk_length: int = 0  # positions that a thread walks along the first pooled axis; 0 does not walk
    few_arguments: bool = False  # spares the host and costs the GPU


class Launch(NamedTuple):
    tile: KernelSpec
    numbers: tuple[int, ...]
    programs: int


def lowered(problem: Problem, schedule: Schedule) -> Launch:
    if schedule.planes == 1:
        schedule = schedule._replace(plane_axis=-1, neighbours=False)
    return _Tiling(problem, schedule).launch()


class _Tiling:
    """What follows from a schedule. Its lists have an entry for each axis."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule, self.cuts = problem, schedule, schedule.cuts
        self.windows = [axis.windows for axis in problem.axes]
        self.axes, self.last = range(len(self.cuts)), len(self.cuts) - 1
        self.walk_axis = problem.pooled[0] if schedule.walk_length else -1
        self.lanes = math.prod(cut.lanes for cut in self.cuts)
        self.footprints = footprints(problem, self.cuts, schedule.vector)
        self.blocks = [self._block_count(a) for a in self.axes]
        self.iterations = iterations(problem, self.cuts, schedule.vector, schedule.walk_length > 0)
        self.loops = math.prod(self.iterations) > 1
        # A plain axis is one along which a thread reads just the cell at its own position.
        self.plain = [self.windows[a].is_untouched and self.cuts[a] == AxisSchedule() for a in self.axes]
        # Consecutive planes can hang over the end of their axis.
        self.ragged = [
            schedule.neighbours and a == schedule.plane_axis and self.windows[a].size % schedule.planes > 0
            for a in self.axes
        ]
        self.plane_vectors = [
            min(problem.vector(operand, schedule.plane_axis), schedule.planes) if schedule.neighbours else 1
            for operand in range(len(problem.operands))
        ]
        self.store = math.gcd(problem.vector(DST, self.last), self.cuts[-1].block)
        self.stores = [tuple(range(0, self.cuts[a].block, self.store if a == self.last else 1)) for a in self.axes]
        self.pack, self.packed_from = self._packing() if schedule.pack else (1, 0)

    def launch(self) -> Launch:
        problem, schedule = self.problem, self.schedule
        runs = self.blocks[self.walk_axis] if schedule.walk_length else 1
        threads = math.prod(self.blocks) // runs
        numbers = ScalarArgs(self._needs_64_bits(), schedule.few_arguments)
        strides = [self._strides(numbers, operand) for operand in range(len(problem.operands))]
        tile = KernelSpec(
            reduction=problem.reduction,
            wide=numbers.wide,
            blocks=schedule.rows // self.lanes,
            height=schedule.rows * (1 if schedule.neighbours else schedule.planes),
            width=schedule.planes if schedule.neighbours else 1,
            warps=schedule.warps,
            axes=tuple(self._axis(numbers, a) for a in self.axes),
            plane_axis=schedule.plane_axis,
            planes=schedule.planes,
            transposes=schedule.neighbours and problem.axes[schedule.plane_axis].strides.dst != 1,
            walk_axis=self.walk_axis,
            walk_taps=max(self.windows[self.walk_axis].taps, 2) if schedule.walk_length else 0,
            lanes=self.lanes,
            loops=self.loops,
            loads=Offsets(tuple(r.loads for r in self.footprints), self._checked_loads()),
            vector=schedule.vector,
            widths=self.footprints[-1].widths,
            cells=Offsets(tuple(r.cells for r in self.footprints)),
            reduce_stages=reduce_stages(self.footprints, separable=problem.reduction != "max_grad"),
            block=Offsets(tuple(tuple(range(cut.block)) for cut in self.cuts)),
            results=math.prod(cut.block for cut in self.cuts),
            stores=Offsets(tuple(self.stores), tuple(len(self.stores[a]) > 1 or self.ragged[a] for a in self.axes)),
            store=self.store,
            pack=self.pack,
            totals=numbers.slots(
                (n, PASSED) for n in (threads, problem.divisor, schedule.walk_length or math.prod(self.iterations))
            ),
            sizes=numbers.slots(map(self._size, self.axes)),
            src=strides[SRC],
            dst=strides[DST],
            indices=strides[INDICES] if len(strides) > INDICES else ArgRefs((), ()),
            index_strides=numbers.strides((axis.strides.place for axis in problem.axes), [PASSED] * len(self.axes)),
            short=numbers.are_short,  # last, when all the numbers are in
        )
        return Launch(tile, numbers.arguments(), ceil_div(threads * self.lanes, schedule.rows) * runs)

    def _axis(self, numbers: ScalarArgs, a: int) -> AxisSpec:
        axis, cut, r = self.problem.axes[a], self.cuts[a], self.footprints[a]
        windows = None if self.plain[a] and not self.ragged[a] else axis.windows
        return AxisSpec(
            block=cut.block,
            step=r.step,
            lanes=cut.lanes,
            span=r.span * self.loops,
            dilation=axis.windows.dilation,
            counted=axis.counts is not None,
            windows=numbers.windows(windows, cut.taps > 0, self.problem.irregular, self._size_unit(a)),
            counts=numbers.windows(axis.counts, cut.taps > 0 or self.plain[a], self.problem.irregular),
            blocks=numbers.divisor(
                self.blocks[a] if a > 0 or a in (self.walk_axis, self.schedule.plane_axis) else None
            ),
            iterations=numbers.divisor(self.iterations[a] if r.span and self.loops else None),
        )

    def _size(self, a: int) -> tuple[int, int]:
        is_needed = a in (self.walk_axis, self.schedule.plane_axis) or len(self.stores[a]) > 1
        return (self.windows[a].size, self._size_unit(a)) if is_needed else (0, COMPILED_IN)

    def _size_unit(self, a: int) -> int:
        """A size in whole vectors tells the compiler that a mask does not change within one."""
        return max(self.plane_vectors) if self.ragged[a] else PASSED

    def _strides(self, numbers: ScalarArgs, operand: int) -> ArgRefs:
        is_written = operand in self.problem.written
        along_row = min(self.problem.vector(operand, self.last), self.store if is_written else self.schedule.vector)
        unit = max(along_row, self.plane_vectors[operand])
        units = (max(unit, self.pack) if is_written and a < self.packed_from else unit for a in self.axes)
        return numbers.strides((self.problem.stride(operand, axis) for axis in self.problem.axes), units)

    def _block_count(self, a: int) -> int:
        size, schedule = self.windows[a].size, self.schedule
        if a == self.walk_axis:
            return ceil_div(size, schedule.walk_length)
        if a != schedule.plane_axis:
            return ceil_div(size, self.cuts[a].block)
        count, sector = ceil_div(size, schedule.planes), 16
        # Planes that are spread evenly start on a cache sector whatever their size, if that repeats little work.
        return count if schedule.neighbours or count < 8 * sector else ceil_div(count, sector) * sector

    def _checked_loads(self) -> tuple[bool, ...]:
        """Unrolled axes are checked all or none, so that input sizes make two kernels and not eight."""
        pooled = [a for a in self.axes if not self.plain[a] and a != self.walk_axis]
        overhangs = any(
            r.cells[0] < 0 or (self.blocks[a] - 1) * r.step + r.cells[-1] >= self.windows[a].source
            for a, r in enumerate(self.footprints)
            if a in pooled and not self.cuts[a].taps
        )
        return tuple((a in pooled and (overhangs or self.cuts[a].taps > 0)) or self.ragged[a] for a in self.axes)

    def _packing(self) -> tuple[int, int]:
        """How many neighbouring threads write one aligned vector, and the outermost axis that the vector crosses."""
        problem, schedule = self.problem, self.schedule
        dense, start, lengths = 1, len(self.axes), [1]
        for a in reversed(self.axes):
            jumps = self.cuts[a].block > 1 or a == self.walk_axis or (a == schedule.plane_axis and schedule.neighbours)
            if jumps or any(problem.axes[a].strides[operand] != dense for operand in problem.written):
                break
            lengths = [dense * self.blocks[a], dense * self.windows[a].size]
            dense, start = dense * self.windows[a].size, a
            if a == schedule.plane_axis:
                break
        if not all(problem.operands[operand].aligned for operand in problem.written):
            return 1, start
        outer = (axis.strides[operand] for axis in problem.axes[:start] for operand in problem.written)
        widest = math.gcd(schedule.rows // self.lanes, *lengths, *outer)
        # A whole vector, or else a word. The widths between gain too little to be worth kernels of their own.
        widths = (max(size // problem.operands[DST].itemsize, 1) for size in (VECTOR_BYTES, 4))
        return next((width for width in widths if widest % width == 0), 1), start

    def _needs_64_bits(self) -> bool:
        """Whether any integer can overflow, counting the offsets of the masked-off cells beyond an edge."""
        problem, schedule = self.problem, self.schedule
        largest = [
            math.prod(self.blocks) * self.lanes + schedule.rows,
            abs(problem.divisor),
            math.prod(self.iterations),
        ]
        offsets = [0, 0, 0, 0]
        for a, (axis, cut, r) in enumerate(zip(problem.axes, self.cuts, self.footprints, strict=True)):
            positions = cells = axis.windows.size + schedule.planes * (a == schedule.plane_axis)
            if not self.plain[a]:
                positions += cut.block - 1 + schedule.walk_length
                cells = max(axis.windows.source, axis.windows.cells(positions - 1).stop)
                cells += r.span * self.iterations[a] + schedule.vector
            for w in filter(None, (axis.windows, axis.counts)):
                largest += [cells, (w.size + cut.block + len(r.cells)) * w.step + w.last - w.first, w.source, w.scale]
            beside, place = (cells, positions) if problem.reduction == "max_grad" else (positions, cells)
            extents = zip(offsets, (cells, positions, beside, place), axis.strides, strict=True)
            offsets = [total + extent * stride for total, extent, stride in extents]
        return max(*largest, *offsets) >= INT32_LIMIT
