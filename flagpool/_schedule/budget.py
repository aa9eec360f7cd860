"""What a kernel may unroll and still compile in a second or two, with its results in registers."""

import itertools
import math

from flagpool._lowering.footprint import footprint
from flagpool._lowering.schedule import Schedule
from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import Windows, power_of_two
from flagpool._schedule.device import REGISTER_FILE, Device

MAX_LOADS = 48
MAX_PERIOD = 8  # positions after which a pattern of windows repeats, if it is to be compiled in
_MAX_LENGTH = 32  # cells of an unrolled window along one axis; up to four times that if it slides and loads vectors
_MAX_WORK = 25_000  # accesses times operations, because Triton's layout passes visit every such pair
_MAX_REGISTERS = 80  # for a thread's partial results. Beyond this, or twice as many cells, the compiler spills
_WEIGHT_ACCESS = 0.5  # a load of a weight, which those passes need not follow far
_MAX_REPEATS = 16
_MAX_SHARED_BYTES = 32 * 1024  # every GPU gives a program this much without being asked
MAX_THREADS = 1024


def can_unroll(w: Windows, irregular: bool, vector: int = 1) -> bool:
    """An irregular pattern is worth a kernel if it soon repeats. With a handful of bins it does so only by chance."""
    if irregular:
        return max(w.step, w.scale) <= MAX_PERIOD <= min(w.size, w.source)
    return w.scale <= MAX_PERIOD and w.length <= _MAX_LENGTH * (min(vector, 4) if w.slides else 1)


def most_repeats(problem: Problem, schedule: Schedule) -> int:
    """How many copies of its block a thread can load at once, as a power of two."""
    cells = len(problem.read) * (schedule.vector if schedule.axes[-1].taps else 1)
    for a in problem.pooled:
        cells *= len(footprint(problem.windows[a], schedule.axes[a], 1, problem.reduction.filters).cells)
    if (stepping := schedule.traversal.stepping(problem)) and stepping.is_walked:
        # It also keeps results, and perhaps their winners, for each depth of a window. Doubled, they round down.
        results = math.prod([along.block for along in schedule.axes]) * (1 + problem.reduction.selects)
        cells = max(cells, 2 * results * problem.windows[problem.pooled[0]].taps)
    return min(power_of_two(_MAX_REGISTERS // max(cells, 1) + 1), _MAX_REPEATS)


def fits_in_scratch(problem: Problem, passes: tuple[Problem, ...]) -> bool:
    """Twice the larger of input and output, in float32 or better. Two buffers are alive at a time."""
    buffers = [0, *(each.bytes_written for each in passes[:-1])]
    limit = 2 * max(problem.inputs, problem.outputs) * max(problem.itemsize(SRC), 4)
    return max(map(sum, itertools.pairwise(buffers))) <= limit


def spent(t: Tiling, device: Device) -> float:
    """The share of the compile budget that a kernel takes, or infinity if it is beyond any of the limits."""
    problem, schedule, effort = t.problem, t.schedule, t.effort
    threads, tile = schedule.warps * device.warp_size, schedule.rows * schedule.planes
    loads = t.loads * effort.written_reads
    accesses = loads * len(problem.read) + t.results // t.store * len(problem.written) + t.weights * _WEIGHT_ACCESS
    cells = t.cells * effort.written_reads
    per_combine = 3 * t.fields if problem.reduction.routes else 2 + 2 * t.fields if problem.reduction.selects else 1
    per_combine += problem.reduction.filters + problem.reduction.skips_padding
    operations = per_combine * (t.combines * effort.written_reads + effort.written_joins) + 2 * cells + 5 * t.results
    copies, registers = tile // threads, min(_MAX_REGISTERS, REGISTER_FILE // threads // 2)
    kept = copies * t.results * t.fields * effort.most_kept
    is_affordable = (
        loads <= MAX_LOADS
        and accesses * operations <= _MAX_WORK
        and threads <= min(tile, MAX_THREADS)
        and kept <= registers
        and (not t.weights or kept + copies * (t.weights + cells) <= 2 * registers)
        and (copies == 1 or copies * cells * len(problem.read) <= 2 * registers)
        and (
            not effort.exchanges or tile * power_of_two(t.results) * max(problem.itemsize(SRC), 4) <= _MAX_SHARED_BYTES
        )
    )
    return accesses * operations / _MAX_WORK if is_affordable else math.inf
