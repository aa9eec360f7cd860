"""Turns a problem and its schedule into a launch: a kernel to compile, and the integers to pass to it."""

import math
from typing import NamedTuple

from flagpool._kernels.spec import ArgRefs, AxisSpec, KernelSpec, Offsets
from flagpool._lowering.footprint import reduce_stages, routing_stage
from flagpool._lowering.scalars import COMPILED_IN, INT32_LIMIT, PASSED, ScalarArgs, joined
from flagpool._lowering.schedule import PLAIN, Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, DST_WINNERS, FLAG, I64, ROLES, SRC, SRC_WINNERS
from flagpool._problem.problem import Problem, extent
from flagpool._problem.windows import ceil_div, power_of_two

_REDO_PROGRAMS = 1024  # enough to fill a GPU, and few enough to start and end in a microsecond


class Pointer(NamedTuple):
    type: str
    aligned: bool
    within_2_gib: bool  # of all that the kernel reaches through it


class Kernel(NamedTuple):
    """All that a binary is built from."""

    spec: KernelSpec
    pointers: tuple[Pointer | None, ...]  # by role
    scalars: int


class Launch(NamedTuple):
    kernel: Kernel
    scalars: tuple[int, ...]
    programs: int


def lowered(problem: Problem, schedule: Schedule) -> Launch:
    tiling = Tiling(problem, schedule)
    scalars = ScalarArgs(needs_64_bits(tiling))
    if schedule.kernel == "fill":
        spec = KernelSpec("fill", "zero", scalars.wide, schedule.warps, schedule.rows, totals=scalars.passed(1))
    else:
        spec = _Lowering(tiling, scalars).spec()
    pointers = [_pointer(problem, role) if problem.operands[role] else None for role in ROLES]
    if spec.fields < 3 and schedule.kernel not in ("redo", "fill"):
        pointers[FLAG] = None
    programs = min(tiling.programs, _REDO_PROGRAMS) if schedule.kernel == "redo" else tiling.programs
    return Launch(Kernel(spec, tuple(pointers), len(scalars.arguments())), scalars.arguments(), programs)


def _pointer(problem: Problem, role: int) -> Pointer:
    kind, aligned, _ = problem.operand(role)
    reach = 1 + sum((extent(role, axis) - 1) * axis.strides[role] for axis in problem.axes if role != FLAG)
    return Pointer(kind.name, aligned, reach * kind.size < INT32_LIMIT)


def needs_64_bits(tiling: Tiling) -> bool:
    """Whether any integer can overflow, counting the offsets of the masked-off cells beyond an edge."""
    problem, schedule = tiling.problem, tiling.schedule
    threads = math.prod(tiling.block_counts) * tiling.lanes + schedule.rows * (1 + _REDO_PROGRAMS)
    largest = [threads, abs(problem.divisor), math.prod(tiling.iterations), tiling.programs * tiling.slab]
    offsets, winner = [0, 0, 0, 0], 0
    for a, (axis, along, f) in enumerate(zip(problem.axes, schedule.axes, tiling.footprints, strict=True)):
        positions = cells = axis.windows.size + schedule.planes * (a == schedule.plane_axis)
        if a in problem.pooled or along != PLAIN:
            positions = max(positions + along.block - 1 + schedule.walk_length, tiling.block_counts[a])
            cells = max(axis.windows.source, axis.windows.cells(positions - 1).stop) - min(axis.windows.first, 0)
            cells += f.span * tiling.iterations[a] + schedule.vector + along.taps
        for w in filter(None, (axis.windows, axis.counts)):
            largest += [cells, (positions + len(f.cells)) * w.step + w.last - w.first, w.source, w.scale]
        extents = zip(offsets, (cells, positions, cells, positions), axis.strides, strict=True)
        offsets = [total + extent * stride for total, extent, stride in extents]
        winner += max(cells * axis.windows.scale * axis.relative, cells, positions) * axis.index_stride
    earlier = problem.operands[SRC_WINNERS]
    has_huge_winners = earlier is not None and earlier.scratch and earlier.type == I64
    return has_huge_winners or max(*largest, *offsets, 2 * winner) >= INT32_LIMIT


class _Lowering:
    def __init__(self, tiling: Tiling, scalars: ScalarArgs) -> None:
        self.tiling, self.scalars, self.problem, self.schedule = tiling, scalars, tiling.problem, tiling.schedule
        self.pack, self.packed_from = tiling.packing()
        self.has_winners = tiling.fields > 1 or self.problem.reduction.routes
        # A plain axis is one along which a thread reads just the cell at its own position.
        self.plain = [a not in self.problem.pooled and self.schedule.axes[a] == PLAIN for a in tiling.axes]
        self.stores = [
            tuple(range(0, along.block, tiling.store if a == tiling.last else 1))
            for a, along in enumerate(self.schedule.axes)
        ]
        self.checked_stores = [
            len(self.stores[a]) > 1 or tiling.is_ragged(a) or a == self.schedule.shared_axis for a in tiling.axes
        ]

    def spec(self) -> KernelSpec:
        t, problem, schedule, scalars = self.tiling, self.problem, self.schedule, self.scalars
        footprints, routes = tuple(t.footprints), problem.reduction.routes
        planes = schedule.planes
        neighbours = schedule.neighbours and planes > 1
        inputs, outputs = zip(*map(self._winner_tables, t.axes), strict=True)
        return KernelSpec(
            kernel="walk" if schedule.walk_length else schedule.kernel,
            reduction=problem.reduction.name,
            wide=scalars.wide,
            warps=schedule.warps,
            height=t.height,
            width=planes if neighbours else 1,
            program_blocks=t.program_blocks,
            axes=tuple(map(self._axis, t.axes)),
            plane_axis=schedule.plane_axis if planes > 1 else -1,
            planes=planes,
            transposes=neighbours and problem.axes[schedule.plane_axis].strides.dst != 1,
            lanes=t.lanes,
            loops=t.loops,
            walk_axis=t.walk_axis,
            walk_taps=t.walk_taps,
            walks_whole_windows=t.walks_whole_windows,
            slide_axis=t.slide_axis,
            shared_axis=schedule.shared_axis,
            slab_axis=problem.pooled[0] if t.slab else -1,
            slab=t.slab,
            loads=Offsets(tuple(f.loads for f in footprints), self._checked_loads()),
            vector=schedule.vector,
            widths=footprints[-1].widths,
            cells=Offsets(tuple(f.cells for f in footprints)),
            reduce_stages=(routing_stage(footprints),) if routes else reduce_stages(footprints, self.has_winners),
            reads=math.prod(len(f.windows) for f in footprints),
            results=t.results,
            block=Offsets(tuple(tuple(range(along.block)) for along in schedule.axes)),
            stores=Offsets(tuple(self.stores), tuple(self.checked_stores)),
            store=t.store,
            pack=self.pack,
            fields=t.fields,
            lowest=problem.operand(SRC).type.lowest if problem.reduction.selects else 0.0,
            reads_winners=SRC_WINNERS in problem.read,
            writes_winners=DST_WINNERS in problem.written,
            padding_winner=self._padding_winner(),
            input_winners=Offsets(inputs),
            output_winners=Offsets(outputs),
            in_order=problem.in_order,
            loops_in_order=t.loops_in_order or not problem.reduction.selects,
            shares_in_order=t.shares_in_order or not problem.reduction.selects,
            totals=scalars.passed(
                t.threads, problem.divisor, schedule.walk_length or math.prod(t.iterations), t.programs
            ),
            sharing=scalars.passed(t.shared_taps, t.shared_unit, power_of_two(t.shared_taps) // 2)
            if t.halo
            else ArgRefs(),
            leftover=self._leftover() if routes and t.fields > 1 else scalars.refs([(0, COMPILED_IN)]),
            rotation=self._rotation(),
            slabs=self._slabs() if t.slab else ArgRefs(),
            sizes=scalars.refs(map(self._size, t.axes)),
            index_strides=self._index_strides(),
            strides=tuple(map(self._strides, (SRC, DST, SRC_WINNERS, DST_WINNERS))),
        )

    @property
    def _huge(self) -> int:
        """Above every winner, and yet the sum of the two fits."""
        return 2**62 if self.scalars.wide else 2**30

    def _padding_winner(self) -> int:
        earlier = self.problem.operands[SRC_WINNERS]
        integers = earlier.type.integers if earlier and self.problem.reduction.selects else None
        return min(integers[-1], self._huge) if integers else 0

    def _axis(self, a: int) -> AxisSpec:
        t, schedule, scalars, irregular = self.tiling, self.schedule, self.scalars, self.problem.irregular
        axis, along, f = self.problem.axes[a], schedule.axes[a], t.footprints[a]
        windows = None if self.plain[a] and not t.is_ragged(a) else axis.windows
        is_looped = t.loops and f.span > 0 and a != schedule.shared_axis
        is_divided = a > 0 or a == t.walk_axis or (a == schedule.plane_axis and schedule.planes > 1)
        return AxisSpec(
            block=along.block,
            step=f.step,
            lanes=along.lanes,
            span=along.taps if a == t.slide_axis else f.span * is_looped,
            gap=axis.windows.gap,
            dilation=axis.windows.dilation if axis.windows.gap > 1 else 1,
            counted=axis.counts is not None,
            winners="" if not self._index_stride(a) else "index" if not axis.relative else "offset" if f.span else "",
            offset_unit=axis.windows.offset_unit,
            windows=scalars.windows(windows, along.taps > 0, irregular, self._size_unit(a)),
            counts=scalars.windows(axis.counts, along.taps > 0 or self.plain[a], irregular),
            block_count=scalars.divisor(t.block_counts[a] if is_divided else None),
            iterations=scalars.divisor(t.iterations[a] if is_looped else None),
        )

    def _index_stride(self, a: int) -> int:
        """A gradient finds its way along the shared axis by the leftover of its winner."""
        is_left_over = self.problem.reduction.routes and a == self.schedule.shared_axis
        return self.problem.axes[a].index_stride if self.has_winners and not is_left_over else 0

    def _index_strides(self) -> ArgRefs:
        """Those of unrolled offsets are products of the windows' sides, and make every table entry a constant."""
        strides = list(map(self._index_stride, self.tiling.axes))
        varies = any(
            stride and (along.taps or not axis.relative)
            for stride, axis, along in zip(strides, self.problem.axes, self.schedule.axes, strict=True)
        )
        return self.scalars.strides(strides, [PASSED if varies else COMPILED_IN] * len(strides))

    def _winner_tables(self, a: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """For the side of the forward's input, and for that of its output."""
        axis, f, routes = self.problem.axes[a], self.tiling.footprints[a], self.problem.reduction.routes
        block = tuple(range(len(f.windows) if routes else self.schedule.axes[a].block))
        inputs, outputs = (block, f.cells) if routes else (f.cells, block)
        if not axis.relative or not self._index_stride(a):
            return inputs, (0,) * len(outputs)
        forward = axis.windows.transposed() if routes else axis.windows
        unit, start = forward.offset_unit, 0 if f.span else forward.first
        return tuple((cell - start) // unit for cell in inputs), tuple(o * forward.step // unit for o in outputs)

    def _leftover(self) -> ArgRefs:
        entries = [(min(filter(None, map(self._index_stride, self.problem.pooled)), default=self._huge), PASSED)]
        if self.schedule.shared_axis >= 0:
            axis = self.problem.axes[self.schedule.shared_axis]
            steps = axis.index_stride, axis.index_stride * (1 if axis.relative else axis.windows.gap)
            entries += [(step, PASSED if step > 1 else COMPILED_IN) for step in steps]
        return self.scalars.refs(entries)

    def _rotation(self) -> ArgRefs:
        if not self.problem.rotation:
            return ArgRefs()
        return joined(self.scalars.passed(self.problem.rotation[1]), self.scalars.divisor(self.problem.rotation[0]))

    def _slabs(self) -> ArgRefs:
        strides = [self._index_stride(a) * (a in self.problem.pooled) for a in self.tiling.axes]
        divisors = [self.scalars.divisor(stride if stride > 1 else None) for stride in strides]
        return joined(self.scalars.passed(self.problem.outputs, *self.tiling.line), *divisors)

    def _size(self, a: int) -> tuple[int, int]:
        t, schedule = self.tiling, self.schedule
        is_tiled = a == t.walk_axis or (a == schedule.plane_axis and schedule.planes > 1)
        is_needed = is_tiled or self.checked_stores[a] or schedule.kernel == "scatter"
        return (t.windows[a].size, self._size_unit(a)) if is_needed else (0, COMPILED_IN)

    def _size_unit(self, a: int) -> int:
        """A size in whole vectors tells the compiler that a mask does not change within one."""
        roles = (*self.problem.read, *self.problem.written)
        return max(map(self.tiling.plane_vector, roles)) if self.tiling.is_ragged(a) else PASSED

    def _strides(self, role: int) -> ArgRefs:
        t, problem = self.tiling, self.problem
        if not problem.operands[role]:
            return ArgRefs()
        is_written = role in problem.written
        along_row = min(problem.vector(role, t.last), t.store if is_written else self.schedule.vector)
        unit = max(along_row, t.plane_vector(role))
        units = (max(unit, self.pack) if is_written and a < self.packed_from else unit for a in t.axes)
        return self.scalars.strides((problem.stride(role, axis) for axis in problem.axes), units)

    def _checked_loads(self) -> tuple[bool, ...]:
        """Unrolled axes are checked all or none, so that input sizes make two kernels and not eight."""
        t, axes = self.tiling, self.schedule.axes
        moving = [a for a in t.axes if not self.plain[a] and a != t.walk_axis]
        overhangs = any(
            f.cells[0] < 0 or (ceil_div(w.size, axes[a].block) - 1) * f.step + f.cells[-1] >= w.source
            for a, (w, f) in enumerate(zip(t.windows, t.footprints, strict=True))
            if a in moving and not axes[a].taps
        )
        return tuple((a in moving and (overhangs or axes[a].taps > 0)) or t.is_ragged(a) for a in t.axes)
