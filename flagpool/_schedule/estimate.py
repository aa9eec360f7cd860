"""How long a launch takes. `count` says what it does, and `seconds` prices that.

A launch is about as slow as the busiest of five things: memory, the L2 cache, the L1 cache, issuing instructions,
and threads that wait while too few others are resident. Its last programs then finish on a GPU that is emptying.
"""

import math
import operator
from typing import NamedTuple

from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import DST, SRC
from flagpool._problem.windows import ceil_div
from flagpool._schedule import traffic
from flagpool._schedule.device import REGISTER_FILE, Device
from flagpool._schedule.traffic import LINE, SECTOR, Access


class Instructions(NamedTuple):
    """A thread's work, by kind. As prices, they are the instructions that each kind takes."""

    windows: float = 0  # finding a window at run time
    iterations: float = 0
    steps: float = 0  # of a walk
    rows: float = 0  # the address of a row of loads or stores
    accesses: float = 0
    cells: float = 0  # widening one
    sums: float = 0
    maxima: float = 0
    winners: float = 0  # keeping that of a maximum, or settling a tie by it
    routings: float = 0
    leftovers: float = 0  # handing on the rest of a winner
    shuffles: float = 0
    counts: float = 0  # a window's own divisor
    recounts: float = 0  # the same for each result of a pack: Triton packs a lone cell before it divides


class Work(NamedTuple):
    programs: int
    warps: int
    # Of the whole launch:
    written_bytes: float
    stored_sectors: float
    scattered_sectors: float = 0  # those that a thread leaves part of, to write to other planes
    abandoned_sectors: float = 0  # those that a program does not fill at once, so that L2 reads the rest from memory
    read_bytes: float = 0
    cached_bytes: float = 0  # the scratch among them that fits in L2
    split_bytes: float = 0  # read or written, whose line another program finishes much later
    refetched_sectors: float = 0  # those that another program has read too, for other channels
    requests: float = 0  # to L2, one for each line that a load of channels touches
    # Of one warp:
    lines: float = 0  # looked up in L1
    shared_words: float = 0
    waits: float = 0  # for memory, one after the other
    barriers: float = 0
    loaded_registers: float = 0
    kept_registers: float = 0
    instructions: Instructions = Instructions()


class Prices(NamedTuple):
    """Fitted by `python -m benchmark.tune --fit`. Those of memory are in bytes, and times in nanoseconds."""

    instructions: Instructions
    launch: float
    read_byte: float
    written_byte: float
    cached_share: float
    split_share: float
    abandoned_sector: float
    stored_sector: float
    scattered_sector: float
    refetched_sector: float
    request: float
    line: float
    shared_word: float
    start: float
    wait: float
    barrier: float  # for each warp that meets there
    serial: float  # an instruction, as its own warp sees it
    registers: float
    loaded_register: float
    kept_register: float
    overlap: float  # adds to the power of the norm that joins the five: how well they hide behind each other
    overlappers: float  # the resident programs with which they do so half as well
    tail: float  # in lifetimes of a program


_ISSUE = 0.14  # nanoseconds for a warp's instruction: four a cycle
PRICES = Prices(
    Instructions(
        windows=31,
        iterations=7.3,
        steps=45,
        rows=2.1,
        accesses=5.2,
        cells=1.2,
        sums=0.45,
        maxima=4.3,
        winners=1.9,
        routings=1.9,
        leftovers=2.3,
        counts=7.7,
        shuffles=4.9,
        recounts=11,
    ),
    launch=1700,
    read_byte=1.2,
    written_byte=0.98,
    cached_share=0.28,
    split_share=0.12,
    abandoned_sector=120,
    stored_sector=1.3,
    scattered_sector=1.8,
    refetched_sector=0.72,
    request=0.82,
    line=0.34,
    shared_word=0.84,
    start=640,
    wait=390,
    barrier=5.6,
    serial=2,
    registers=27,
    loaded_register=0.43,
    kept_register=1,
    overlap=4.1,
    overlappers=4.3,
    tail=0.51,
)


def seconds(work: Work, device: Device, prices: Prices = PRICES) -> float:
    w, p = work, prices
    programs = ceil_div(w.programs, device.multiprocessors)  # of the busiest multiprocessor
    instructions = sum(map(operator.mul, w.instructions, p.instructions))
    registers = p.registers + p.loaded_register * w.loaded_registers + p.kept_register * w.kept_registers
    resident = min(REGISTER_FILE / min(registers, 255), device.resident_threads) / (w.warps * device.warp_size)
    lifetime = p.start + p.wait * w.waits + p.barrier * w.warps * w.barriers + p.serial * instructions
    read = w.read_bytes - p.cached_share * w.cached_bytes + p.split_share * w.split_bytes
    moved = p.read_byte * read + p.written_byte * w.written_bytes
    stored = p.stored_sector * w.stored_sectors + p.scattered_sector * w.scattered_sectors
    fetched = p.request * w.requests + p.refetched_sector * w.refetched_sectors
    times = (
        (moved + p.abandoned_sector * w.abandoned_sectors) / device.gigabytes_per_second,
        (stored + fetched) / device.multiprocessors,
        programs * w.warps * (p.line * w.lines + p.shared_word * w.shared_words),
        programs * w.warps * _ISSUE * instructions,
        programs / max(resident, 1) * lifetime,
    )
    power = 1 + p.overlap * resident / (resident + p.overlappers)
    return 1e-9 * (p.launch + sum([time**power for time in times]) ** (1 / power) + p.tail * lifetime)


def least_seconds(read: float, written: float, device: Device) -> float:
    """About the least that a launch takes which reads so many bytes of scratch, and writes so many."""
    moved = PRICES.read_byte * (read - PRICES.cached_share * min(read, device.l2_bytes)) + PRICES.written_byte * written
    return 1e-9 * (PRICES.launch + moved / device.gigabytes_per_second)


def count(t: Tiling, device: Device) -> Work:
    problem, schedule, warp = t.problem, t.schedule, device.warp_size
    # A stride beyond the window skips whole rows.
    read = problem.bytes_read * math.prod([min(w.taps * w.scale / w.step, 1) for w in t.windows[:-1]])
    written = problem.bytes_written
    if schedule.kernel == "spread":  # its few instructions hide behind its stores
        return Work(t.programs, schedule.warps, written, written / SECTOR, read_bytes=read, waits=1)
    copies = schedule.rows * schedule.planes / (schedule.warps * warp)  # of the block, in one thread
    vector = min(t.plane_vector(SRC), copies)  # channels in one load
    iterations, waits = _iterations(t)
    steps, (pack, _) = schedule.walk_length or 1, t.packing()
    transposes = schedule.neighbours and problem.axes[schedule.plane_axis].strides.dst != 1
    loads = iterations * t.loads * copies / vector
    stores = steps * t.results / t.store * copies / (pack * (1 if transposes else min(t.plane_vector(DST), copies)))
    exchanges = steps * (t.shared_taps - 1).bit_length()  # rounds through shared memory, as are the shuffled stores
    rounds, shuffled = min(t.fields, 2) * exchanges, steps * (transposes + (pack > 1))

    channels = vector * schedule.neighbours
    load = Access(vector * t.cells / t.loads, traffic.spread(t, warp, channels, loads=True))
    load_lines = load.granules(t, problem.read, LINE)
    storers = min(warp * pack / t.lanes, t.program_blocks) if transposes else warp * pack / t.lanes
    alignment, filled = traffic.stored_runs(t)
    spread = traffic.spread(t, storers, 0 if transposes else channels, loads=False)
    store = Access(t.store * (1 if transposes else vector), spread, alignment)
    store_lines = stores * store.granules(t, problem.written, LINE)
    sectors = problem.outputs / store.elements * store.granules(t, problem.written, SECTOR)
    ragged = sum([any(n * problem.itemsize(role) % SECTOR for n in (filled, alignment)) for role in problem.written])
    if t.slab:
        store_lines, sectors, ragged = 2 * warp, written / SECTOR + problem.inputs, 0
    scratch = sum([min(problem.nbytes(r), device.l2_bytes / 2) for r in problem.read if problem.operand(r).scratch])
    places = copies / (vector if schedule.neighbours else schedule.planes)
    is_tiled = schedule.neighbours and schedule.plane_axis != t.last and t.block_counts[schedule.plane_axis] > 1
    others, later = traffic.rereads(t)
    return Work(
        t.programs,
        schedule.warps,
        written_bytes=written,
        stored_sectors=sectors,
        scattered_sectors=max(sectors - written / SECTOR, 0) * (schedule.planes > 1 and not schedule.neighbours),
        abandoned_sectors=problem.outputs / filled * ragged,
        read_bytes=read * (1 + others * (later > device.l2_bytes / 2)),
        cached_bytes=min(scratch, read),
        split_bytes=(read + written * (not transposes)) * (is_tiled and schedule.planes * problem.itemsize(SRC) < LINE),
        refetched_sectors=read / SECTOR * others,
        requests=read / problem.bytes_read * problem.inputs / load.elements * load_lines * schedule.neighbours,
        lines=loads * load_lines + store_lines,
        shared_words=2 * copies * t.results * (rounds + shuffled * len(problem.written)),
        waits=waits * (2 if t.slab else 1),
        barriers=2 * (rounds + min(shuffled, steps) + (t.lanes > 1)),
        loaded_registers=copies * t.cells * len(problem.read) * t.unrolled_reads,
        kept_registers=copies * t.results * t.fields * max(t.walk_taps, 1),
        instructions=_instructions(t, copies, places, iterations, exchanges, loads, stores),
    )


def _instructions(
    t: Tiling, copies: float, places: float, iterations: float, exchanges: float, loads: float, stores: float
) -> Instructions:
    """`places` are the copies whose positions a thread has to work out."""
    problem, schedule, reduction = t.problem, t.schedule, t.problem.reduction
    combines = iterations * t.combines + t.results * exchanges
    if schedule.slides:
        combines += (iterations + t.results) * t.results / schedule.axes[t.slide_axis].block
    elif not reduction.routes:
        combines += iterations * t.results * (t.walk_taps - 1 if schedule.walk_length else t.loops)
    combines, cells = combines * copies, iterations * t.cells * copies
    disorder = 2 * (not problem.in_order) + 2 * (not t.shares_in_order)
    looped = sum([f.span > 0 for f in t.footprints])
    counted = [t.footprints[a] for a in t.axes if problem.axes[a].counts]
    counts = sum([len(f.cells if reduction.weighs else f.windows) for f in counted])
    return Instructions(
        windows=places * (looped * (2 * iterations + 1 if t.slab else 1) + schedule.walk_length),
        iterations=iterations * looped * t.loops,
        steps=iterations * (schedule.walk_length > 0),
        rows=loads / len(t.footprints[-1].loads) * len(problem.read) + stores * len(problem.written),
        accesses=loads * len(problem.read) + stores * len(problem.written),
        cells=cells * ((problem.itemsize(SRC) < 4) + 2 * (len(problem.read) - 1) + 4 * bool(problem.rotation)),
        sums=(combines + cells * reduction.weighs) * problem.is_sum,
        maxima=combines * reduction.selects,
        winners=combines * reduction.selects * (t.fields - 1) * (1 + disorder),
        routings=combines * reduction.routes,
        leftovers=(combines + 2 * copies * t.results * exchanges) * reduction.routes * (t.fields - 1),
        counts=places * counts * (iterations if reduction.weighs and t.loops else 1),
        shuffles=copies * t.results * math.log2(t.lanes) * (3 if reduction.selects else 1),
        recounts=counts * (t.packing()[0] - 1) * (t.cells == 1),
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
    tiles = 1
    if t.slab:  # a program visits all the windows of the lines that it reaches
        w, (cells, windows) = t.windows[t.problem.pooled[0]], t.line
        tiles = math.ceil((t.slab / cells / w.growth + (w.taps + 1) / 2) * windows / t.schedule.rows)
    return tiles * math.prod(t.iterations), tiles * math.prod(t.iterations)
