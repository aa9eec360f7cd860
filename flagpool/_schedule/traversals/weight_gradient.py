"""Plans the gradient of a filter's weights as a split reduction over the batch and all the outputs.

Its problem is the forward's with the data flowing the other way: it reads src and dst, and writes the weights. The
axes that count filters come first, so the blocks of one filter are numbered in a row, and can be cut into chunks.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flagpool._kernels.spec import ArgRefs, Offsets, TraversalSpec
from flagpool._lowering.scalars import ScalarArgs
from flagpool._lowering.schedule import PLAIN, AxisSchedule, Schedule, Traversal
from flagpool._lowering.tiling import Tiling, TraversalRules
from flagpool._lowering.work import LaunchWork, ThreadWork
from flagpool._problem.operands import DST, SRC, WEIGHTS
from flagpool._problem.problem import Problem, extent
from flagpool._problem.shape_trace import sym_max
from flagpool._problem.windows import ceil_div, power_of_two
from flagpool._schedule.device import Device
from flagpool._schedule.options import filter_options
from flagpool._schedule.search import Pick
from flagpool._schedule.traffic import SECTOR

# The warps of a program, and the programs for each multiprocessor. More programs write more partial sums. Twelve of two
# warps measure up to a third slower than the cost model predicts.
_GRIDS = (4, 6), (4, 12), (2, 6)
_STACK = 8  # taps whose sums go through shared memory together
_L2_SHARE = 0.5  # of the sectors that programs load again, that miss L1
# What it costs to add up one sum, counted in words of shared memory:
_SUM_WORDS = 4  # across the rows of a tile of channels
_SHUFFLED_WORDS = 10  # across a warp


def applies(problem: Problem, device: Device) -> bool:
    """Return whether the problem is a weight gradient. No other strategy can take one."""
    return problem.reduction.is_weight_gradient


def candidate(problem: Problem, device: Device, pick: Pick) -> tuple[Problem, Schedule]:
    """Return the problem and a schedule for it, whose threads lie along the channels or along the rows."""
    plane_axis, planes, channels = pick("tile", _tiles(problem))
    last = len(problem.axes) - 1
    load = problem.vector(SRC, last) if planes == 1 else 1
    axes = [pick(f"axis {a}", _options(problem, a, load if a == last else 1)) for a in range(last + 1)]
    w, along = problem.windows[last], axes[last]
    vector = math.gcd(load, along.block * w.step, along.taps * w.dilation)
    warps, programs = pick("grid", _GRIDS)
    traversal = WeightGradient(programs * device.multiprocessors)
    rows = warps * device.warp_size * channels // planes
    return problem, Schedule(tuple(axes), vector, plane_axis, planes, planes > 1, rows, warps, traversal=traversal)


def _tiles(problem: Problem) -> list[tuple[int, int, int]]:
    """Return the choices of a plane axis, the channels across a tile, and those in each thread."""
    tiles = []
    for a, role in itertools.product(_filter_axes(problem), (SRC, DST)):
        if problem.axes[a].strides[role] == 1:
            most = power_of_two(problem.windows[a].size)
            for channels in (min(problem.vector(role, a), 2), 1, min(problem.vector(role, a), 4)):
                tiles += [(a, min(most, threads * channels), channels) for threads in (32, 16, 8)]
    return [*dict.fromkeys(tiles), (-1, 1, 1)]


def _options(problem: Problem, a: int, vector: int) -> list[AxisSchedule]:
    """Return the schedules for one axis. Along an outer one, a thread may also take two or four of many taps."""
    w, is_last = problem.windows[a], a == len(problem.axes) - 1
    if a not in problem.pooled:
        return (
            [AxisSchedule(block) for block in (1, 2, 4, 8)] if is_last and a not in _filter_axes(problem) else [PLAIN]
        )
    options = filter_options(w, is_last, vector)
    if not is_last:
        options += [AxisSchedule(block, taps) for taps in (1, 2, 4) for block in (2, 4) if taps < w.side]
    return options


def _filter_axes(problem: Problem) -> list[int]:
    """Return the axes along which the filter changes."""
    return [a for a, axis in enumerate(problem.axes) if a not in problem.pooled and axis.strides.weights]


@dataclass(frozen=True)
class WeightGradientSpec(TraversalSpec):
    """What the kernel of a weight gradient knows of its chunks."""

    name: ClassVar[str] = "weight_gradient"
    taps: int  # whose sums a thread holds
    stack: int  # of those, that are added up across threads together
    outputs: Offsets  # where a thread loads grad_output
    overhangs: bool  # a block can reach beyond the last output
    iterations: ArgRefs  # a divisor: the programs that share the taps of a filter
    groups: ArgRefs  # a divisor: the filters, or the tiles of them
    chunks: ArgRefs  # the blocks of a group and of a chunk, and the stride between the partial sums of two chunks


class Split(NamedTuple):
    """How the blocks of a weight gradient are divided among its programs."""

    groups: int  # the filters, or the tiles of them
    blocks: int  # in each group
    chunks: int  # of each group
    rounds: int  # tiles in each chunk


@dataclass(frozen=True)
class WeightGradient(Traversal, TraversalRules):
    """The traversal in which each program sums one chunk of the outputs, for every tap that it holds."""

    programs: int  # to make at most, unless there are more filters than that

    def split(self, tiling: Tiling) -> Split:
        """Return the division into chunks of whole tiles."""
        filter_axes = _filter_axes(tiling.problem)
        groups = math.prod(tiling.block_counts[: len(filter_axes)])
        blocks = math.prod(tiling.block_counts[len(filter_axes) :])
        tiles = ceil_div(blocks, tiling.schedule.rows)
        rounds = ceil_div(tiles, sym_max(self.programs // (groups * math.prod(tiling.iterations)), 1))
        return Split(groups, blocks, ceil_div(tiles, rounds), rounds)

    def arrange(self, tiling: Tiling) -> None:
        groups, _, chunks, rounds = self.split(tiling)
        tiling.programs = groups * chunks * math.prod(tiling.iterations)
        tiling.index_margin = sym_max(chunks * weight_count(tiling.problem), rounds * tiling.schedule.rows)

    def violations(self, tiling: Tiling) -> Iterator[str]:
        schedule, filter_axes = tiling.schedule, _filter_axes(tiling.problem)
        if not tiling.problem.reduction.is_weight_gradient or filter_axes != list(range(len(filter_axes))):
            yield "a weight gradient has the axes of its filters first"
        if schedule.planes > 1 and not (schedule.consecutive and schedule.plane_axis in filter_axes):
            yield "the planes of a weight gradient are consecutive filters"
        if schedule.pack or schedule.exchange:
            yield "a weight gradient takes no packed stores or exchange"

    def thread_work(self, tiling: Tiling, so_far: ThreadWork) -> ThreadWork:
        rounds = self.split(tiling).rounds
        return so_far._replace(reads=rounds, waits=rounds + 1, windows=2 * rounds, stores=rounds)

    def launch_work(self, tiling: Tiling, counted: LaunchWork) -> LaunchWork:
        """Count grad_output as loaded and not as stored, what each tile loads again, and the sums across threads."""
        problem, schedule = tiling.problem, tiling.schedule
        partial_bytes = max(4, problem.itemsize(WEIGHTS)) * self.split(tiling).chunks * weight_count(problem)
        has_gaps = schedule.consecutive and problem.axes[schedule.plane_axis].strides.dst > 1  # between its channels
        sectors = counted.stored_sectors if has_gaps else counted.written_bytes / SECTOR
        gradient_sectors = math.prod(tiling.iterations) * sectors
        source_sectors = _source_reads(tiling) * (counted.read_bytes / SECTOR + counted.refetched_sectors)
        sums = tiling.weights * schedule.rows * schedule.planes / (schedule.warps * counted.warp_size)
        return counted._replace(
            read_bytes=counted.read_bytes + counted.written_bytes + partial_bytes,
            written_bytes=partial_bytes,
            late_bytes=0,
            stored_sectors=partial_bytes / SECTOR,
            abandoned_sectors=0,
            refetched_sectors=_L2_SHARE * (gradient_sectors + source_sectors),
            loaded_lines=counted.loaded_lines + counted.stored_lines,
            stored_lines=0,
            shared_words=sums * (_SUM_WORDS if schedule.planes > 1 else _SHUFFLED_WORDS),
        )

    def spec(self, tiling: Tiling, scalars: ScalarArgs) -> WeightGradientSpec:
        problem, split = tiling.problem, self.split(tiling)
        overhangs = [
            len(offsets) > 1 and (problem.is_dynamic or w.size % along.block != 0)
            for offsets, w, along in zip(tiling.stores, tiling.windows, tiling.schedule.axes, strict=True)
        ]
        checked = [overhangs[a] or tiling.is_ragged(a) for a in tiling.axes]
        return WeightGradientSpec(
            taps=tiling.weights,
            stack=min(max(power_of_two(tiling.weights), 2), _STACK),
            outputs=Offsets(tiling.stores, tuple(checked)),
            overhangs=any(overhangs),
            iterations=scalars.divisor(math.prod(tiling.iterations)),
            groups=scalars.divisor(split.groups),
            chunks=scalars.passed(split.blocks, split.rounds * tiling.schedule.rows, weight_count(problem)),
        )


def _source_reads(tiling: Tiling) -> float:
    """Return how many tiles load each element of src. Neighbouring blocks share their halos only within a tile."""
    reads, rows = float(math.prod(tiling.iterations)), float(tiling.schedule.rows)
    for a in reversed(tiling.axes):
        footprint, blocks = tiling.footprints[a], max(min(rows, tiling.block_counts[a]), 1)
        loaded = len(footprint.elements) + (blocks - 1) * min(len(footprint.elements), footprint.step)
        reads *= min(loaded, tiling.windows[a].source) / min(blocks * footprint.step, tiling.windows[a].source)
        rows /= blocks
    return reads


def weight_count(problem: Problem) -> int:
    """Return the number of weights in all the filters."""
    return math.prod([extent(WEIGHTS, axis) for axis in problem.axes if axis.strides.weights])
