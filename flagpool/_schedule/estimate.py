"""How long a launch takes. `count` says what it does, and `seconds` prices that.

A launch is as slow as the busiest of five things: memory, the L2 cache, the L1 cache, the issuing of instructions, and
the wait of threads that are too few to hide it. The prices are fitted by `python -m benchmark.tune fit`.
"""

import math
from typing import NamedTuple

from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, SRC
from flagpool._problem.windows import ceil_div
from flagpool._schedule.device import Device

_SECTOR, _LINE = 32, 128  # the bytes that a cache fetches at once, and that it looks up at once
_REGISTER_FILE, _RESIDENT_THREADS = 65536, 2048  # of a multiprocessor


class Instructions(NamedTuple):
    """A thread's work, by kind. As prices, they are the instructions that each kind takes."""

    axes: float  # finding a block's position
    windows: float  # finding a window at run time
    iterations: float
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
    scattered: float  # stores that each have a sector to themselves
    lines: float  # looked up in L1
    shared_words: float
    waits: float  # for memory, one after the other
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
    scattered: float
    line: float
    shared_word: float
    program: float
    start: float
    wait: float
    barrier: float
    serial: float  # an instruction of a warp that has the multiprocessor to itself
    registers: float
    loaded_register: float
    kept_register: float
    overlap: float  # the power of the norm that joins the five: the higher, the better they hide behind each other


ISSUE = 0.14  # nanoseconds for a warp's instruction: four a cycle
PRICES = Prices(
    Instructions(axes=8, windows=10, iterations=6, rows=3, accesses=2.5, cells=1, sums=1, maxima=5, winners=2, routings=2.5, leftovers=3, counts=6, results=3, exchanges=2, shuffles=3),
    launch=1700, read_byte=0.043, written_byte=0.043, cached_share=0.3, loaded_sector=0.75, stored_sector=1.0, scattered=2, line=0.55, shared_word=0.55, program=50, start=300, wait=500, barrier=40, serial=1.5, registers=20, loaded_register=0.8, kept_register=1.0, overlap=3,
)  # fmt: skip


def seconds(work: Work, device: Device, prices: Prices = PRICES) -> float:
    p, units = prices, device.multiprocessors
    programs = ceil_div(work.programs, units)  # of the busiest multiprocessor
    instructions = sum(map(float.__mul__, map(float, work.instructions), map(float, p.instructions)))
    registers = p.registers + p.loaded_register * work.loaded_registers + p.kept_register * work.kept_registers
    resident = min(_REGISTER_FILE / min(registers, 255), _RESIDENT_THREADS) / (work.warps * device.warp_size)
    lifetime = p.start + p.wait * work.waits + p.barrier * work.barriers + p.serial * instructions
    moved = p.read_byte * (work.read_bytes - p.cached_share * work.cached_bytes) + p.written_byte * work.written_bytes
    times = (
        (moved + p.scattered * work.scattered) / units,
        (p.loaded_sector * work.loaded_sectors + p.stored_sector * work.stored_sectors) / units,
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
        return Work(nothing, 0, written, 0, 0, written / _SECTOR, 0, 0, 0, 0, 0, 0, 0, programs, schedule.warps)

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

    def touched(role: int, width: float, spread: list[tuple[int, float, float]], granule: int) -> float:
        size, strides = problem.itemsize(role), [axis.strides[role] for axis in problem.axes]
        return _granules(width * size, [(strides[a] * size * cells, n) for a, cells, n in spread], granule)

    loading = _spread(t, warp, vector if schedule.neighbours else 0, loads=True)
    storing = _spread(t, warp / t.lanes, 0 if transposes or not schedule.neighbours else vector, loads=False)
    width = vector * cells / t.loads
    stored = t.store * (1 if transposes else vector)
    if schedule.kernel == "scatter":
        store_lines = store_sectors = float(warp)
    else:
        store_lines = (
            pack * stores * sum([touched(role, stored, storing, _LINE) for role in problem.written]) / pack**0.5
        )
        store_sectors = sum([touched(role, stored, storing, _SECTOR) for role in problem.written]) * pack * stores
    region = _region(t)
    scratch = sum([min(problem.nbytes(r), device.l2_bytes / 2) for r in problem.read if problem.operand(r).scratch])
    return Work(
        instructions,
        read_bytes=read,
        written_bytes=0 if schedule.kernel == "scatter" else written,
        cached_bytes=scratch,
        loaded_sectors=programs * sum([touched(role, 1, region, _SECTOR) for role in problem.read]),
        stored_sectors=programs * schedule.warps * store_sectors,
        scattered=min(problem.inputs, written / _SECTOR) * (schedule.kernel == "scatter"),
        lines=loads * sum([touched(role, width, loading, _LINE) for role in problem.read]) + store_lines,
        shared_words=2 * trips,
        waits=waits + (schedule.kernel == "scatter"),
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


def _spread(t: Tiling, threads: float, vector: float, loads: bool) -> list[tuple[int, float, float]]:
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


def _region(t: Tiling) -> list[tuple[int, float, float]]:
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


def _granules(run: float, spread: list[tuple[float, float]], granule: int) -> float:
    """The sectors or lines that hold runs of so many bytes, repeated at some strides so many times."""
    runs, alignment = 1.0, run
    for stride, times in sorted(spread):
        if stride < run + granule and runs == 1:
            run += (times - 1) * stride
        else:
            runs *= times
    return runs * (1 + (run - min(alignment, granule)) / granule if run % granule else run / granule)
