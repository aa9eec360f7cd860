"""Turns a problem and its schedule into a launch: a kernel to compile, and the integers to pass to it."""

import math
from typing import NamedTuple

from flagpool._kernels import spec
from flagpool._kernels.spec import ArgRefs, Offsets
from flagpool._lowering.argmax import argmax_spec, index_stride
from flagpool._lowering.filters import filter_spec
from flagpool._lowering.footprint import reduce_stages, whole_stage
from flagpool._lowering.scalars import COMPILED_IN, INT32_LIMIT, NO_REFS, PASSED, ScalarArgs
from flagpool._lowering.schedule import PLAIN
from flagpool._lowering.tiling import Tiling, rules_of
from flagpool._problem.operands import FLAG, FLAG_WORDS, I64, ROLES, SRC, SRC_ARGMAX
from flagpool._problem.problem import Problem, Strides, extent
from flagpool._problem.shape_trace import sym_max, sym_min
from flagpool._problem.windows import ceil_div

_WITH_STRIDES = range(len(Strides._fields))  # roles
_NO_EXCHANGE, _NO_FILTER = spec.ExchangeSpec(), spec.FilterSpec()


class Pointer(NamedTuple):
    """What the compiler is told of one pointer argument."""

    type: str
    aligned: bool
    within_2_gib: bool  # all that the kernel reaches through it is


class Kernel(NamedTuple):
    """Everything that a binary is built from."""

    spec: spec.KernelSpec
    pointers: tuple[Pointer | None, ...]  # by role
    scalars: int  # the number of integer arguments


class Launch(NamedTuple):
    """A kernel, with its integer arguments and the size of its grid."""

    kernel: Kernel
    scalars: tuple[int, ...]
    programs: int


def lowered(tiling: Tiling, launch_pdl: bool) -> Launch:
    """Return the launch for a tiling. With `launch_pdl` it may start while the launch before it is ending."""
    problem, scalars = tiling.problem, ScalarArgs(needs_64_bits(tiling))
    kernel_spec = _Lowering(tiling, scalars).kernel(launch_pdl)
    uses_flag = tiling.uses_flag or tiling.checks_argmax
    used = [role for role in ROLES if problem.operands[role] and (role != FLAG or uses_flag)]
    pointers = tuple([_pointer(problem, role) if role in used else None for role in ROLES])
    arguments = scalars.arguments()
    return Launch(Kernel(kernel_spec, pointers, len(arguments)), arguments, tiling.programs)


def _pointer(problem: Problem, role: int) -> Pointer:
    operand = problem.operand(role)
    reach = 1 + sum([(extent(role, axis) - 1) * abs(axis.strides[role]) for axis in problem.axes if role != FLAG])
    return Pointer(operand.type.name, operand.aligned, reach * operand.type.size < INT32_LIMIT)


def needs_64_bits(tiling: Tiling) -> bool:
    """Return whether any integer can overflow 32 bits, counting the offsets of masked-off elements beyond an edge."""
    problem, schedule = tiling.problem, tiling.schedule
    earlier = problem.operands[SRC_ARGMAX]
    if earlier is not None and earlier.scratch and earlier.type == I64:
        return True
    threads = math.prod(tiling.block_counts) * tiling.lanes + schedule.rows + tiling.index_margin
    largest = [threads, abs(problem.divisor), math.prod(tiling.iterations), problem.outputs + tiling.index_margin]
    offsets, argmax = [0] * len(Strides._fields), 0  # the largest in each operand, and the largest argmax
    for a, axis in enumerate(problem.axes):
        w, (outputs, elements) = axis.windows, _reach(tiling, a)
        if a in problem.pooled or schedule.axes[a] != PLAIN:
            largest.append((w.last - w.first + w.scale) * w.phase)
        for used in filter(None, (w, axis.counts)):
            stop = (outputs + len(tiling.footprints[a].elements)) * used.step + used.last - used.first
            largest += [elements, stop, used.source, used.scale]
        taps = w.side + schedule.axes[a].taps if a in problem.pooled else outputs
        reaches = Strides(elements, outputs, elements, outputs, taps, outputs)
        for role, stride in enumerate(axis.strides):
            offsets[role] += reaches[role] * abs(stride)
        argmax += sym_max(elements * w.scale if axis.relative else elements, outputs) * axis.index_stride
    return sym_max(*largest, *offsets, 2 * argmax) >= INT32_LIMIT


def _reach(tiling: Tiling, a: int) -> tuple[int, int]:
    """Return bounds on the indices that threads compute along an axis, into dst and into src."""
    schedule, w, along = tiling.schedule, tiling.windows[a], tiling.schedule.axes[a]
    outputs = w.size + schedule.planes if a == schedule.plane_axis else w.size
    if a not in tiling.problem.pooled and along == PLAIN:
        return outputs, outputs
    margin = tiling.index_margin if a == tiling.walked_axis else 0
    outputs = sym_max(outputs + along.block - 1 + margin, tiling.block_counts[a])
    elements = sym_max(w.source, w.span(outputs - 1)[1]) - min(w.first, 0)
    return outputs, elements + tiling.footprints[a].span * tiling.iterations[a] + schedule.vector + along.taps + w.gap


class _Lowering:
    """Makes the parts of a `KernelSpec`, and adds the integers that they refer to to `scalars`."""

    def __init__(self, tiling: Tiling, scalars: ScalarArgs) -> None:
        self.tiling, self.scalars, self.problem, self.schedule = tiling, scalars, tiling.problem, tiling.schedule
        # A plain axis is one along which a thread reads just the element at its own index.
        self.plain = [a not in self.problem.pooled and self.schedule.axes[a] == PLAIN for a in tiling.axes]
        self.stores = tiling.stores
        self.checked_stores = [
            len(self.stores[a]) > 1 or tiling.is_ragged(a) or a == tiling.exchange_axis for a in tiling.axes
        ]

    def kernel(self, launch_pdl: bool) -> spec.KernelSpec:
        """Return the whole spec."""
        tiling, scalars, exchange = self.tiling, self.scalars, self.schedule.exchange
        checked, has_weights = self._checked_loads(), self.problem.reduction.has_weights
        flag = spec.FlagSpec()
        if tiling.needs_flag_clear or tiling.needs_flag_set:
            flag = spec.FlagSpec(1 if self.problem.reduction.is_argmax_backward else FLAG_WORDS, tiling.needs_flag_set)
        return spec.KernelSpec(
            traversal=rules_of(self.schedule.traversal).spec(tiling, scalars),
            exchange=rules_of(exchange).spec(tiling, scalars) if exchange else _NO_EXCHANGE,
            reduction=self._reduction(),
            argmax=argmax_spec(tiling, scalars),
            filter=filter_spec(tiling, scalars, checked) if has_weights else _NO_FILTER,
            flag=flag,
            tile=self._tile(),
            axes=tuple(map(self._axis, tiling.axes)),
            block=self._block(),
            memory=self._memory(checked),
            scalars=len(scalars),
            int64_index=scalars.int64_index,
            launch_pdl=launch_pdl,
        )

    def _reduction(self) -> spec.ReductionSpec:
        """Return the reduction's part of the spec."""
        tiling, reduction = self.tiling, self.problem.reduction
        return spec.ReductionSpec(
            name=reduction.name,
            functions=reduction.functions,
            identity=reduction.identity.of(self.problem.operand(SRC).type),
            divisor=self.scalars.passed(self.problem.divisor),
            fields=tiling.fields,
            in_order=self.problem.in_order,
            loops_in_order=not reduction.selects or tiling.loops_in_order,
            exchanges_in_order=not reduction.selects or tiling.exchanges_in_order,
        )

    def _tile(self) -> spec.TileSpec:
        """Return the shape of a program's tile."""
        tiling, schedule = self.tiling, self.schedule
        consecutive = schedule.consecutive and schedule.planes > 1
        return spec.TileSpec(
            warps=schedule.warps,
            height=schedule.rows * (1 if schedule.consecutive else schedule.planes),
            width=schedule.planes if consecutive else 1,
            blocks=tiling.program_blocks,
            lanes=tiling.lanes,
            plane_axis=schedule.plane_axis if schedule.planes > 1 else -1,
            planes=schedule.planes,
            transposes=consecutive and self.problem.axes[schedule.plane_axis].strides.dst != 1,
            threads=self.scalars.passed(tiling.threads),
        )

    def _axis(self, a: int) -> spec.AxisSpec:
        """Return the spec of one axis."""
        tiling, schedule, scalars, is_irregular = self.tiling, self.schedule, self.scalars, self.problem.is_irregular
        axis, along, footprint = self.problem.axes[a], schedule.axes[a], tiling.footprints[a]
        windows = None if self.plain[a] and not tiling.is_ragged(a) else axis.windows
        is_looped = tiling.loops and footprint.span > 0 and a not in tiling.stepped
        adds_to_argmax = index_stride(tiling, a) > 0
        is_divided = a > 0 or a == tiling.walked_axis or (a == schedule.plane_axis and schedule.planes > 1)
        # The offsets of a walked argmax backward are constants, although its schedule has taps.
        is_fixed = a == tiling.walked_axis and self.problem.reduction.is_argmax_backward and not is_irregular
        return spec.AxisSpec(
            block=along.block,
            step=footprint.step,
            lanes=along.lanes,
            span=footprint.span if is_looped else 0,
            gap=axis.windows.gap,
            dilation=axis.windows.dilation if axis.windows.gap > 1 else 1,
            phase=axis.windows.phase,
            is_walked=a == tiling.walked_axis,
            starts_in_padding=a in tiling.stepped and tiling.stepped[a].starts_in_padding,
            counted=axis.counts is not None,
            adds_index=adds_to_argmax and not axis.relative,
            adds_offset=adds_to_argmax and axis.relative and footprint.span > 0,
            offset_unit=(axis.counts or axis.windows).offset_unit,
            windows=scalars.windows(windows, along.taps > 0 and not is_fixed, is_irregular, self._size_unit(a)),
            counts=scalars.windows(axis.counts, along.taps > 0 or self.plain[a], is_irregular),
            block_count=scalars.divisor(tiling.block_counts[a] if is_divided else None),
            iterations=scalars.divisor(tiling.iterations[a] if is_looped else None),
        )

    def _block(self) -> spec.BlockSpec:
        """Return the steps from a thread's elements to its results."""
        tiling, footprints = self.tiling, tuple(self.tiling.footprints)
        taps, is_separable = tuple(tiling.taps), self.problem.reduction.is_separable
        return spec.BlockSpec(
            elements=Offsets(tuple([footprint.elements for footprint in footprints])),
            stages=reduce_stages(footprints, taps, tiling.keeps_argmax)
            if is_separable
            else (whole_stage(footprints, taps),),
            reads=math.prod([len(footprint.windows) for footprint in footprints]),
            results=tiling.results,
            output_indices=Offsets(tuple([tuple(range(along.block)) for along in self.schedule.axes])),
            loops=tiling.loops,
            iterations=self.scalars.passed(math.prod(tiling.iterations)),
        )

    def _memory(self, checked: tuple[bool, ...]) -> spec.MemorySpec:
        """Return a thread's loads and stores. `checked` says along which axes the loads need a mask."""
        tiling = self.tiling
        return spec.MemorySpec(
            loads=Offsets(tuple([footprint.loads for footprint in tiling.footprints]), checked),
            vector=self.schedule.vector,
            widths=tiling.footprints[-1].widths,
            fences=tiling.fences,
            stores=Offsets(self.stores, tuple(self.checked_stores)),
            store=tiling.store,
            pack=tiling.pack,
            sizes=self.scalars.refs(map(self._size, tiling.axes)),
            strides=spec.StrideRefs(*map(self._strides, _WITH_STRIDES)),
        )

    def _size(self, a: int) -> tuple[int, int]:
        """Return dst's size along an axis and its unit, or a constant if the kernel has no use for that size."""
        tiling, schedule = self.tiling, self.schedule
        is_tiled = a == tiling.walked_axis or (a == schedule.plane_axis and schedule.planes > 1)
        is_needed = is_tiled or self.checked_stores[a] or tiling.reads_argmax_first
        return (tiling.windows[a].size, self._size_unit(a)) if is_needed else (0, COMPILED_IN)

    def _size_unit(self, a: int) -> int:
        """Return the unit of a size. One in whole vectors tells the compiler that a mask is constant in a vector."""
        roles = (*self.problem.read, *self.problem.written)
        return max(map(self.tiling.plane_vector, roles)) if self.tiling.is_ragged(a) else PASSED

    def _strides(self, role: int) -> ArgRefs:
        """Return references to an operand's strides, in units of the widest vector in which it is accessed."""
        tiling, problem = self.tiling, self.problem
        if not problem.operands[role]:
            return NO_REFS
        is_written = role in problem.written
        if not is_written and role not in problem.read:  # weights have vectors only across planes
            strides = [problem.stride(role, axis) for axis in problem.axes]
            return self.scalars.strides(strides, [tiling.plane_vector(role)] * len(strides))
        along_row = sym_min(problem.vector(role, tiling.last), tiling.store if is_written else self.schedule.vector)
        unit = max(along_row, tiling.plane_vector(role))
        units = [max(unit, tiling.pack) if is_written and a < tiling.packed_from else unit for a in tiling.axes]
        return self.scalars.strides([problem.stride(role, axis) for axis in problem.axes], units)

    def _checked_loads(self) -> tuple[bool, ...]:
        """Return along which axes the loads need a mask.

        Unrolled axes get one all or none, so that different input sizes make two kernels and not eight.
        """
        tiling, axes = self.tiling, self.schedule.axes
        moving = [a for a in tiling.axes if not self.plain[a] and a != tiling.walked_axis]
        overhangs = self.problem.is_dynamic or any(
            footprint.elements[0] < 0
            or (ceil_div(w.size, axes[a].block) - 1) * footprint.step + footprint.elements[-1] >= w.source
            for a, (w, footprint) in enumerate(zip(tiling.windows, tiling.footprints, strict=True))
            if a in moving and not axes[a].taps
        )
        return tuple([(a in moving and overhangs) or axes[a].taps > 0 or tiling.is_ragged(a) for a in tiling.axes])
