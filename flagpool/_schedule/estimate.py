"""How long a launch takes. `count` says what it does, and `seconds` prices that.

A launch is as slow as the busiest of five things: memory, the L2 cache, the L1 cache, the issuing of instructions, and
the wait of threads that are too few to hide it. The prices are fitted by `python -m benchmark.tune fit`.
"""

import math
import operator
from typing import NamedTuple

from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, SRC
from flagpool._problem.windows import ceil_div
from flagpool._schedule.device import REGISTER_FILE, RESIDENT_THREADS, Device

_SECTOR, _LINE = 32, 128  # the bytes that a cache fetches at once, and that it looks up at once

_Spread = list[tuple[int, float, float]]


class Instructions(NamedTuple):
    """A thread's work, by kind. As prices, they are the instructions that each kind takes."""

    axes: float  # finding a block's position
    windows: float  # finding a window at run time
    iterations: float
    steps: float  # of a walk
    rows: float  # the address of a row of loads or stores
    accesses: float
    cells: float  # widening one
    sums: float
    maxima: float
    winners: float  # keeping that of a maximum, or settling a tie by it
    routings: float
    leftovers: float
    counts: float  # a window's own divisor
    results: float
    exchanges: float  # a value's trip through shared memory
    shuffles: float


class Work(NamedTuple):
    """`instructions`, `lines`, `waits`, `barriers` and the registers are a warp's; the rest is the whole launch's."""

    instructions: Instructions
    read_bytes: float
    written_bytes: float
    cached_bytes: float  # of those, the scratch that fits in L2
    loaded_sectors: float  # from L2
    stored_sectors: float  # to L2
    partial_sectors: float  # of those, the ones that a store leaves part of,
    abandoned_sectors: float  # and that its program does not fill at once, so that L2 reads the rest from memory
    scattered: float  # stores that each have a sector to themselves
    lines: float  # looked up in L1
    shared_words: float
    waits: float  # for a cache, one after the other,
    long_waits: float  # and for memory
    loads: float
    barriers: float
    loaded_registers: float
    kept_registers: float
    programs: int
    warps: int


class Prices(NamedTuple):
    """Times are in nanoseconds, on one multiprocessor."""

    instructions: Instructions
    launch: float
    read_byte: float
    written_byte: float
    cached_share: float
    loaded_sector: float
    stored_sector: float
    partial_sector: float
    abandoned_sector: float
    scattered: float
    line: float
    shared_word: float
    program: float
    start: float
    wait: float
    long_wait: float
    load: float
    barrier: float
    serial: float  # an instruction of a warp that has the multiprocessor to itself
    registers: float
    loaded_register: float
    kept_register: float
    overlap: float  # the power of the norm that joins the five: the higher, the better they hide behind each other


ISSUE = 0.14  # nanoseconds for a warp's instruction: four a cycle
PRICES = Prices(
    Instructions(axes=2.5, windows=22, iterations=3.7, steps=38, rows=2, accesses=2.5, cells=0.98, sums=0.76, maxima=5.8, winners=1.8, routings=1.5, leftovers=2.1, counts=4.5, results=1.2, exchanges=1.3, shuffles=3.3),
    launch=2400, read_byte=0.0458, written_byte=0.0375, cached_share=0.49, loaded_sector=0.18, stored_sector=0.7, partial_sector=0.63, abandoned_sector=2.8, scattered=2.2, line=0.29, shared_word=0.52, program=9.4, start=100, wait=250, long_wait=140, load=3.6, barrier=38, serial=2, registers=14, loaded_register=0.35, kept_register=2.1, overlap=2.3,
)  # fmt: skip


def seconds(work: Work, device: Device, prices: Prices = PRICES) -> float:
    p, units = prices, device.multiprocessors
    programs = ceil_div(work.programs, units)  # of the busiest multiprocessor
    instructions = sum(map(operator.mul, work.instructions, p.instructions))
    registers = p.registers + p.loaded_register * work.loaded_registers + p.kept_register * work.kept_registers
    resident = min(REGISTER_FILE / min(registers, 255), RESIDENT_THREADS) / (work.warps * device.warp_size)
    lifetime = p.start + p.wait * work.waits + p.long_wait * work.long_waits + p.load * work.loads + p.barrier * work.barriers + p.serial * instructions
    moved = p.read_byte * (work.read_bytes - p.cached_share * work.cached_bytes) + p.written_byte * work.written_bytes
    times = (
        (moved + p.scattered * work.scattered + p.abandoned_sector * work.abandoned_sectors) / units,
        (p.loaded_sector * work.loaded_sectors + p.stored_sector * work.stored_sectors + p.partial_sector * work.partial_sectors) / units,
        programs * work.warps * (p.line * work.lines + p.shared_word * work.shared_words),
        programs * (work.warps * ISSUE * instructions + p.program),
        max(programs / max(resident, 1), 1) * lifetime,
    )
    return 1e-9 * (p.launch + sum([time**p.overlap for time in times]) ** (1 / p.overlap))


def least_seconds(moved: float, device: Device) -> float:
    """No launch that moves so many bytes is estimated below this."""
    price = min(PRICES.read_byte * (1 - PRICES.cached_share), PRICES.written_byte)
    return 1e-9 * (PRICES.launch + price * moved / device.multiprocessors)


def count(t: Tiling, device: Device) -> Work:
    problem, schedule, warp = t.problem, t.schedule, device.warp_size
    programs, reduction, fields = t.programs, problem.reduction, t.fields
    read, written = (sum(map(problem.nbytes, roles)) for roles in (problem.read, problem.written))
    if schedule.kernel == "fill":
        nothing = Instructions._make([0] * len(Instructions._fields))
        return Work(nothing, 0, written, 0, 0, written / _SECTOR, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, programs, schedule.warps)

    copies = schedule.rows * schedule.planes / (schedule.warps * warp)  # of the block, in one thread
    vector = min(t.plane_vector(SRC), copies)  # channels in one load
    places = copies / vector if schedule.neighbours else schedule.rows / (schedule.warps * warp)  # to be worked out
    iterations, waits = _iterations(t)
    steps, (pack, _) = schedule.walk_length or 1, t.packing()
    transposes = schedule.neighbours and problem.axes[schedule.plane_axis].strides.dst != 1
    cells = math.prod([len(f.cells) for f in t.footprints])
    loads = iterations * t.loads * copies / vector
    stores = steps * t.results / t.store * copies / (pack * (1 if transposes else min(t.plane_vector(DST), copies)))
    exchanges = _exchanges(t) * steps
    combines = iterations * t.combines + t.results * exchanges
    if schedule.slides:
        combines += (iterations + t.results) * t.results / schedule.axes[t.slide_axis].block
    elif not reduction.routes:
        combines += iterations * t.results * (t.walk_taps - 1 if schedule.walk_length else t.loops)
    combines *= copies
    disorder = 2 * (not problem.in_order) + 2 * (not t.shares_in_order)
    trips = copies * t.results * (min(fields, 2) * exchanges + steps * len(problem.written) * (transposes + (pack > 1)))
    counted = [len(f.cells) if reduction.weighs else along.block for f, along, axis in zip(t.footprints, schedule.axes, problem.axes, strict=True) if axis.counts]  # fmt: skip
    looped = sum([f.span > 0 for f in t.footprints])
    instructions = Instructions(
        axes=places * len(t.axes) * (1 + (pack > 1 or transposes or t.lanes > 1) + 3 * (schedule.kernel == "scatter")),
        windows=places * (looped + steps * (schedule.walk_length > 0)),
        iterations=iterations * looped * t.loops,
        steps=iterations * (schedule.walk_length > 0),
        rows=loads / len(t.footprints[-1].loads) * len(problem.read) + stores * len(problem.written),
        accesses=loads * len(problem.read) + stores * len(problem.written),
        cells=iterations * cells * copies * ((problem.itemsize(SRC) < 4) + 2 * (len(problem.read) - 1)),
        sums=(combines + iterations * cells * copies * reduction.weighs) * problem.is_sum,
        maxima=combines * reduction.selects,
        winners=combines * reduction.selects * (fields - 1) * (1 + disorder),
        routings=combines * reduction.routes,
        leftovers=(combines + 2 * copies * t.results * exchanges) * reduction.routes * (fields - 1),
        counts=places * sum(counted) * (iterations if reduction.weighs and t.loops else 1),
        results=steps * copies * t.results * (len(problem.written) + (problem.is_sum and problem.itemsize(DST) > 2)),
        exchanges=trips,
        shuffles=copies * t.results * math.log2(t.lanes) * (3 if reduction.selects else 1),
    )

    def touched(role: int, width: float, spread: _Spread, granule: int, alignment: int = 0) -> float:
        size, strides = problem.itemsize(role), [axis.strides[role] for axis in problem.axes]
        run, runs = _runs(width * size, [(strides[a] * size * cells, n) for a, cells, n in spread], granule)
        return runs * (1 + max(run - min(math.gcd(alignment * size, round(run)) if alignment else width * size, granule), 0) / granule)

    loading = _spread(t, warp, vector if schedule.neighbours else 0, loads=True)
    storing = _spread(t, min(warp * pack / t.lanes, t.program_blocks if transposes else 1024), 0 if transposes or not schedule.neighbours else vector, loads=False)
    width = vector * cells / t.loads
    stored = t.store * (1 if transposes else vector)
    alignment, filled = _stored_runs(t)
    store_lines = stores * sum([touched(role, stored, storing, _LINE, alignment) for role in problem.written])
    per_store = stored * math.prod([n for _, _, n in storing])
    sectors = problem.outputs / per_store * sum([touched(role, stored, storing, _SECTOR, alignment) for role in problem.written])
    abandoned = problem.outputs / filled * sum([filled * problem.itemsize(r) % _SECTOR > 0 or alignment * problem.itemsize(r) % _SECTOR > 0 for r in problem.written])
    if schedule.kernel == "scatter":
        store_lines, sectors, abandoned, written = warp, problem.inputs, 0, 0
    region = _region(t)
    read *= math.prod([min(w.taps * w.scale / w.step, 1) for w in t.windows[:-1]])  # strides may skip rows
    scratch = sum([min(problem.nbytes(r), device.l2_bytes / 2) for r in problem.read if problem.operand(r).scratch])
    return Work(
        instructions,
        read_bytes=read,
        written_bytes=written,
        cached_bytes=min(scratch, read),
        loaded_sectors=programs * sum([touched(role, 1, region, _SECTOR) for role in problem.read]),
        stored_sectors=sectors,
        partial_sectors=max(sectors - written / _SECTOR, 0),
        abandoned_sectors=abandoned,
        scattered=min(problem.inputs, problem.nbytes(DST) / _SECTOR) * (schedule.kernel == "scatter"),
        lines=loads * sum([touched(role, width, loading, _LINE) for role in problem.read]) + store_lines,
        shared_words=2 * trips,
        waits=waits + (schedule.kernel == "scatter"),
        long_waits=waits * min(problem.inputs / (programs * schedule.warps * warp * iterations * cells * copies), 1),
        loads=loads * len(problem.read),
        barriers=2 * (exchanges * min(fields, 2) + steps * (pack > 1 or transposes) + (t.lanes > 1)),
        loaded_registers=copies * cells * len(problem.read) * (2 * t.results if schedule.slides else 1),
        kept_registers=copies * t.results * fields * max(t.walk_taps, 1),
        programs=programs,
        warps=schedule.warps,
    )


def _iterations(t: Tiling) -> tuple[float, float]:
    """How often a thread reads its footprint, and how often it waits for that."""
    if t.slide_axis >= 0:
        block, taps, _ = t.schedule.axes[t.slide_axis]
        rounds = ceil_div(t.windows[t.slide_axis].length - block, taps)
        return 2 * block - 1 + rounds * taps, 1 + rounds
    if t.walk_axis >= 0:
        w = t.windows[t.walk_axis]
        depths = min(((t.schedule.walk_length - 1) * w.step + w.last - w.first) / w.scale, w.source)
        return depths, depths
    return math.prod(t.iterations), math.prod(t.iterations)


def _exchanges(t: Tiling) -> int:
    """Along the shared axis, where a maximum may count a cell twice and a sum may not."""
    taps = t.shared_taps
    return taps.bit_length() + taps.bit_count() - 2 if t.problem.is_sum else (taps - 1).bit_length()


def _spread(t: Tiling, threads: float, vector: float, loads: bool) -> _Spread:
    """Where neighbouring threads lie: along which axes, how many cells apart, and how many of them."""
    schedule, spread = t.schedule, []
    if vector:
        spread.append((schedule.plane_axis, vector, min(schedule.planes, t.windows[schedule.plane_axis].size) / vector))
        threads /= schedule.planes / vector
    for a in reversed(t.axes) if loads and t.lanes > 1 else ():
        if (lanes := min(schedule.axes[a].lanes, threads)) > 1:
            spread.append((a, t.windows[a].gap * (schedule.vector if a == t.last else 1), lanes))
            threads /= lanes
    for a in reversed(t.axes):
        if threads > 1 and a != t.walk_axis:
            w, blocks = t.windows[a], min(t.block_counts[a], threads)
            positions = schedule.planes if a == schedule.plane_axis and schedule.neighbours else schedule.axes[a].block
            spread.append((a, positions * (w.step / w.scale if loads and schedule.kernel != "scatter" else 1), blocks))
            threads /= blocks
    return spread


def _region(t: Tiling) -> _Spread:
    """The cells that a program reads. It gets each from L2 once, and then from L1."""
    schedule, region, threads = t.schedule, [], float(t.program_blocks)
    for a in reversed(t.axes):
        w, blocks = t.windows[a], 1 if a == t.walk_axis else min(t.block_counts[a], threads)
        threads /= blocks
        positions = blocks * (schedule.walk_length if a == t.walk_axis else schedule.axes[a].block)
        positions *= schedule.planes if a == schedule.plane_axis else 1
        span = ((positions - 1) * w.step + w.last - w.first) / w.scale
        cells = blocks if schedule.kernel == "scatter" or a == schedule.shared_axis else min(span, positions * w.taps)
        region.append((a, 1.0, max(min(cells, w.source), 1)))
    return region


def _stored_runs(t: Tiling) -> tuple[int, float]:
    """In elements of dst: what the start of a warp's store is a multiple of, and how many a program fills in one go."""
    schedule, alignment, filled, threads, dense = t.schedule, _LINE, 1.0, float(t.program_blocks), 1
    for a in sorted(t.axes, key=lambda a: t.problem.axes[a].strides.dst):
        size, block = t.windows[a].size, schedule.axes[a].block
        is_tiled = a == schedule.plane_axis and schedule.neighbours and a != t.last
        if size == 1:
            continue
        if a == t.walk_axis or (block > 1 and dense > 1) or is_tiled or a == schedule.shared_axis:
            alignment = math.gcd(alignment, dense if dense > 1 else size)
        if filled == dense and a != t.walk_axis:
            blocks = 1 if is_tiled else min(t.block_counts[a], threads)
            filled *= min(blocks * block * (schedule.planes if a == schedule.plane_axis and schedule.neighbours else 1), size)
            threads /= blocks
        dense *= size
    return alignment, filled


def _runs(run: float, spread: list[tuple[float, float]], granule: int) -> tuple[float, float]:
    """Bytes that are repeated at some strides so many times, as runs with no gap of a whole granule, and their count."""
    runs = 1.0
    for stride, times in sorted(spread):
        if stride < run + granule and runs == 1:
            run += (times - 1) * stride
        else:
            runs *= times
    return run, runs
