"""Limits what a kernel may unroll, so that it compiles in a second or two and keeps its results in registers."""

import itertools
import math

from flagpool._lowering.footprint import footprint_of
from flagpool._lowering.schedule import Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, power_of_two
from flagpool._schedule.device import REGISTER_FILE, Device

MAX_LOADS = 48
MAX_PERIOD = 8  # outputs after which adaptive windows repeat, if it is to be compiled in
_MAX_LENGTH = 32  # elements of an unrolled window along one axis; up to four times that if it slides and loads vectors
_MAX_WORK = 25_000  # accesses times operations, because Triton's layout passes visit every such pair
_MAX_REGISTERS = 80  # for a thread's partial results. Beyond this, or twice as many elements, the compiler spills
_WEIGHT_ACCESS = 0.5  # a load of a weight, which those passes need not follow far
_MAX_REPEATS = 16
_MAX_SHARED_BYTES = 32 * 1024  # every GPU gives a program this much without being asked
MAX_THREADS = 1024


def can_unroll(w: Windows, is_irregular: bool, vector: int = 1) -> bool:
    """Return whether windows may be compiled in. Irregular ones must soon repeat, and not only by having few bins."""
    if is_irregular:
        return max(w.step, w.scale) <= MAX_PERIOD <= min(w.size, w.source)
    return w.scale <= MAX_PERIOD and w.length <= _MAX_LENGTH * (min(vector, 4) if w.slides else 1)


def most_repeats(problem: Problem, schedule: Schedule) -> int:
    """Return how many copies of its block a thread can load at once, as a power of two."""
    registers = len(problem.read) * (schedule.vector if schedule.axes[-1].taps else 1)
    for a in problem.pooled:
        registers *= len(footprint_of(problem.windows[a], schedule.axes[a], 1, problem.reduction).elements)
    stepping = schedule.traversal.stepping(problem)
    if stepping and stepping.is_walked:
        # It also keeps results, and perhaps their argmaxes, for each depth of a window. Doubled, they round down.
        results = math.prod([along.block for along in schedule.axes]) * (2 if problem.reduction.selects else 1)
        registers = max(registers, 2 * results * problem.windows[problem.pooled[0]].taps)
    return min(power_of_two(_MAX_REGISTERS // max(registers, 1) + 1), _MAX_REPEATS)


def fits_in_scratch(problem: Problem, passes: tuple[Problem, ...]) -> bool:
    """Return whether two buffers in a row take at most twice the larger of input and output, in float32 or better."""
    buffers = [0, *(each.bytes_written for each in passes[:-1])]
    # The filters of a channel are an axis too, along which the input has no more elements.
    filters = [axis for axis in problem.axes if axis.windows.is_untouched and axis.strides.weights]
    inputs = problem.inputs // math.prod([axis.windows.size for axis in filters if not axis.strides.src])
    limit = 2 * max(inputs, problem.outputs) * max(problem.itemsize(SRC), 4)
    return max(map(sum, itertools.pairwise(buffers))) <= limit


def spent(tiling: Tiling, device: Device) -> float:
    """Return the share of the compile budget that a kernel takes, or infinity if it is beyond any limit."""
    problem, work = tiling.problem, tiling.thread_work
    loads, elements = tiling.loads * work.written_reads, tiling.elements * work.written_reads
    accesses: float = loads * len(problem.read) + tiling.results // tiling.store * len(problem.written)
    accesses += tiling.weights * _WEIGHT_ACCESS
    combines = tiling.combines * work.written_reads + work.written_joins
    operations = _operations_to_combine(tiling) * combines + 2 * elements + 5 * tiling.results
    is_affordable = loads <= MAX_LOADS and accesses * operations <= _MAX_WORK and _fits_a_program(tiling, device)
    return accesses * operations / _MAX_WORK if is_affordable else math.inf


def _operations_to_combine(tiling: Tiling) -> int:
    """Return how many of Triton's operations take in one more element."""
    reduction = tiling.problem.reduction
    if reduction.is_argmax_backward:
        return 3 * tiling.fields
    if reduction.selects:
        return 2 + 2 * tiling.fields
    return 2 if reduction.has_weights else 1


def _fits_a_program(tiling: Tiling, device: Device) -> bool:
    """Return whether a program has the threads, the registers and the shared memory that a tiling needs."""
    problem, schedule, work = tiling.problem, tiling.schedule, tiling.thread_work
    threads, tile = schedule.warps * device.warp_size, schedule.rows * schedule.planes
    copies, registers = tile // threads, min(_MAX_REGISTERS, REGISTER_FILE // threads // 2)
    kept = copies * tiling.results * tiling.fields * work.most_kept
    loaded = copies * tiling.elements * work.written_reads
    shared_bytes = tile * power_of_two(tiling.results) * max(problem.itemsize(SRC), 4) if work.exchanges else 0
    return (
        threads <= min(tile, MAX_THREADS)
        and kept <= registers
        and (not tiling.weights or kept + loaded + copies * tiling.weights <= 2 * registers)
        and (copies == 1 or loaded * len(problem.read) <= 2 * registers)
        and shared_bytes <= _MAX_SHARED_BYTES
    )
