"""Defines the cost model, which predicts the time of a launch from its tiling, without running it.

`count` says what the launch does: bytes, cache sectors, instructions and waits. `seconds` multiplies those counts by
coefficients that were fitted to stored timings. A launch is about as slow as the busiest of five things: memory, the L2
cache, the L1 cache, issuing instructions, and threads that wait while too few others are resident. Its last programs
then finish on a GPU that is emptying.

For example, a launch that reads 64 MB and writes 8 MB, at 3,400 GB/s and with `byte` at 1.1, keeps memory busy for
23.3 µs. If its instructions take 10 µs and the rest is small, the five join to about 23.5 µs, and `launch` adds 1.7. A
schedule with three times the instructions would take 34 µs. The model is used only to rank schedules.
"""

import operator
from typing import NamedTuple

from flagpool._lowering.tiling import Tiling, rules_of
from flagpool._lowering.work import Instructions, LaunchWork
from flagpool._problem.operands import DST, SRC, SRC_ARGMAX, WEIGHTS
from flagpool._problem.windows import ceil_div
from flagpool._schedule import traffic
from flagpool._schedule.device import REGISTER_FILE, Device
from flagpool._schedule.traffic import LINE, SECTOR, Access


class Coefficients(NamedTuple):
    """The cost of each count, from `python -m benchmark.tune --fit`. Memory's are in bytes, and times in ns."""

    instructions: Instructions
    launch: float
    byte: float
    late_share: float  # of a late read that misses L2, as a share of a byte
    cached: float  # the share of L2 that resident programs can move before half of their late reads miss it
    hopping_share: float
    abandoned_sector: float
    stored_sector: float
    scattered_sector: float
    store_request: float  # to L2, one for each line that a warp's store touches
    refetched_sector: float
    line: float
    bank_turn: float
    shared_word: float
    wait: float
    cold_wait: float  # on top, for the root of their number: the later ones find more and more in the caches
    serial: float  # an instruction, as its own warp sees it
    registers: float
    loaded_register: float
    kept_register: float
    overlap: float  # adds to the power of the norm that joins the five: how well they hide behind each other
    overlappers: float  # the resident programs with which they do so half as well
    tail: float  # in lifetimes of a program


_ISSUE = 0.14  # nanoseconds for a warp's instruction: four a cycle
COEFFICIENTS = Coefficients(
    Instructions(
        windows=46.5,
        accesses=6.2,
        sums=1.28,
        skips=2.65,
        maxima=4.38,
        argmax=3.49,
        argmax_backward=2.2,
        remainders=2.64,
    ),
    launch=1710,
    byte=1.1,
    late_share=0.512,
    cached=0.523,
    hopping_share=0.105,
    abandoned_sector=76.9,
    stored_sector=0.519,
    scattered_sector=1.43,
    store_request=1.31,
    refetched_sector=0.695,
    line=0.298,
    bank_turn=0.178,
    shared_word=0.727,
    wait=168,
    cold_wait=915,
    serial=0.903,
    registers=24.7,
    loaded_register=0.569,
    kept_register=0.979,
    overlap=3.7,
    overlappers=5.27,
    tail=0.402,
)


def seconds(work: LaunchWork, device: Device, cost: Coefficients = COEFFICIENTS) -> float:
    """Return the predicted time of a launch."""
    programs = ceil_div(work.programs, device.multiprocessors)  # of the busiest multiprocessor
    instructions = sum(map(operator.mul, work.instructions, cost.instructions))
    registers = cost.registers + cost.loaded_register * work.loaded_registers + cost.kept_register * work.kept_registers
    threads = work.warps * device.warp_size
    resident = max(min(REGISTER_FILE / min(registers, 255) / threads, device.resident_threads / threads), 1)
    lifetime = cost.wait * work.waits + cost.cold_wait * work.waits**0.5 + cost.serial * instructions
    moving = (work.read_bytes + work.written_bytes) * min(resident / programs, 1) / device.l2_bytes
    evicted = moving**2 / (moving**2 + cost.cached**2)
    moved = cost.byte * (work.read_bytes + work.written_bytes) + cost.late_share * work.late_bytes * evicted
    moved += cost.hopping_share * work.hopping_bytes
    stored = cost.stored_sector * work.stored_sectors + cost.scattered_sector * work.scattered_sectors
    stored += cost.store_request * work.programs * work.warps * work.stored_lines
    fetched = cost.refetched_sector * work.refetched_sectors
    looked_up = cost.line * (work.loaded_lines + work.stored_lines) + cost.bank_turn * work.bank_turns
    times = (
        (moved + cost.abandoned_sector * work.abandoned_sectors) / device.gigabytes_per_second,
        (stored + fetched) / device.multiprocessors,
        programs * work.warps * (looked_up + cost.shared_word * work.shared_words),
        programs * work.warps * _ISSUE * instructions,
        programs / resident * lifetime,
    )
    power = 1 + cost.overlap * resident / (resident + cost.overlappers)
    return 1e-9 * (cost.launch + sum([time**power for time in times]) ** (1 / power) + cost.tail * lifetime)


def least_seconds(read: float, written: float, device: Device) -> float:
    """Return about the least time of a launch that reads and writes so many bytes. Buffers gain little from L2."""
    moved = COEFFICIENTS.byte * (read + written)
    return 1e-9 * (COEFFICIENTS.launch + moved / device.gigabytes_per_second)


def count(tiling: Tiling, device: Device) -> LaunchWork:
    """Return what a launch does."""
    problem, schedule, work, warp = tiling.problem, tiling.schedule, tiling.thread_work, device.warp_size
    read, written, words = traffic.fetched_bytes(problem), problem.bytes_written, _words(tiling)
    copies = schedule.rows * schedule.planes / (schedule.warps * warp)  # of the block, in one thread
    vector = min(tiling.plane_vector(SRC), copies)  # channels in one load
    channels = vector if schedule.consecutive else 0
    stores_dst = not problem.reduction.is_weight_gradient  # which loads it, with no transposition
    transposes = stores_dst and schedule.consecutive and problem.axes[schedule.plane_axis].strides.dst != 1

    loads = work.reads * tiling.loads * copies / vector
    load = Access(vector * tiling.elements / tiling.loads, traffic.spread(tiling, warp, channels, loads=True))
    weights, weight_lines = _weights(tiling, copies, load)
    holds_weights = tiling.walked_axis >= 0 or problem.reduction.is_weight_gradient
    weight_loads = weights if holds_weights else weights * work.reads
    other_readers, reread_distance = traffic.rereads(tiling)

    stored_channels = 1 if transposes else min(tiling.plane_vector(DST), copies)
    stores = work.stores * tiling.results / tiling.store * copies / (tiling.pack * stored_channels)
    storing_threads = warp * tiling.pack / tiling.lanes
    if transposes:
        storing_threads = min(storing_threads, tiling.program_blocks)
    alignment, filled = traffic.stored_runs(tiling)
    spread = traffic.spread(tiling, storing_threads, 0 if transposes else channels, loads=False)
    store = Access(tiling.store * (1 if transposes else vector), spread, alignment)
    sectors = problem.outputs / store.elements * store.granules(problem, problem.written, SECTOR)
    ragged = [role for role in problem.written if any(n * problem.itemsize(role) % SECTOR for n in (filled, alignment))]
    planes_are_spread = schedule.planes > 1 and not schedule.consecutive

    places = copies / (vector if schedule.consecutive else schedule.planes)
    counted = LaunchWork(
        tiling.programs,
        schedule.warps,
        warp,
        written_bytes=written,
        stored_sectors=sectors,
        scattered_sectors=max(sectors - written / SECTOR, 0) if planes_are_spread else 0,
        abandoned_sectors=problem.outputs / filled * len(ragged),
        read_bytes=read * (1 + other_readers) if reread_distance > device.l2_bytes / 2 else read,
        late_bytes=read * traffic.late_reads(tiling),
        hopping_bytes=read * traffic.hops(tiling),
        refetched_sectors=read / SECTOR * other_readers,
        loaded_lines=loads * load.granules(problem, problem.read, LINE) + weight_loads * weight_lines,
        bank_turns=loads * load.turns(tiling, SRC),
        stored_lines=stores * store.granules(problem, problem.written, LINE),
        shared_words=words * copies * tiling.results * _shared_accesses(tiling, copies / vector, transposes),
        waits=work.waits + 1 if tiling.needs_flag_clear else work.waits,
        loaded_registers=words * copies * tiling.elements * len(problem.read) * work.written_reads,
        kept_registers=copies * tiling.results * (words + tiling.fields - 1) * work.kept + words * weights,
        instructions=_instructions(tiling, copies, places, loads, weight_loads, stores),
    )
    return rules_of(schedule.traversal).launch_work(tiling, counted)


def _shared_accesses(tiling: Tiling, vectors: float, transposes: bool) -> float:
    """Return how often each result goes into or out of shared memory, if a thread has so many vectors of channels."""
    problem, work = tiling.problem, tiling.thread_work
    accesses: float = min(tiling.fields, 2) * (work.exchanges + work.fetches)
    if tiling.schedule.consecutive and SRC_ARGMAX in problem.read:
        accesses *= vectors  # Triton lays the values out like the narrower argmax, and they then meet in the banks
    shuffles = [transposes, tiling.pack > 1].count(True)
    return accesses + 2 * shuffles * work.stores * len(problem.written)


def _words(tiling: Tiling) -> float:
    """Return the number of registers that one value takes."""
    return max(tiling.problem.itemsize(SRC) / 4, 1)


def _weights(tiling: Tiling, copies: float, load: Access) -> tuple[float, float]:
    """Return how many weights a thread holds, and how many cache lines a warp touches for each of them."""
    problem, plane_axis = tiling.problem, tiling.schedule.plane_axis
    if not tiling.weights:
        return 0, 0
    filters = Access(1, [(a, apart, threads) for a, apart, threads in load.spread if a not in problem.pooled])
    differ = plane_axis >= 0 and problem.axes[plane_axis].strides.weights
    held = tiling.weights * (copies if differ else 1)
    if tiling.moves_weights:  # then they are adjacent, in float32
        return held, min(filters.elements, tiling.windows[tiling.fastest_axis].size / copies) * 4 / LINE
    return held, filters.granules(problem, (WEIGHTS,), LINE)


def _lacking(tiling: Tiling) -> float:
    """Return the share of a thread's taps that can lie beyond the window, as in the last iteration of a loop."""
    there = 1.0
    for w, footprint, taps, iterations in zip(
        tiling.windows, tiling.footprints, tiling.taps, tiling.iterations, strict=True
    ):
        if taps:
            there *= 0 if footprint.taps and not footprint.step else min(w.side / taps - iterations + 1, 1)
    return 1 - there


def _instructions(
    tiling: Tiling, copies: float, places: float, loads: float, weight_loads: float, stores: float
) -> Instructions:
    """Return a thread's operations. Of the `copies` of its block, `places` need index arithmetic of their own."""
    problem, reduction, work, words = tiling.problem, tiling.problem.reduction, tiling.thread_work, _words(tiling)
    combines, results = (work.reads * tiling.combines + work.joins) * copies, copies * tiling.results
    accesses = loads * len(problem.read) + stores * len(problem.written) + weight_loads / 3
    common = Instructions(windows=places * work.windows, accesses=accesses)
    if reduction.selects:
        ranking = 0 if tiling.exchanges_in_order else 4 * results * work.stores
        argmax = (combines if problem.in_order else 3 * combines) + ranking
        return common._replace(maxima=words * combines, argmax=argmax * (tiling.fields - 1))
    if reduction.is_argmax_backward:
        remainders = combines + 2 * results * work.exchanges
        return common._replace(argmax_backward=words * combines, remainders=remainders * (tiling.fields - 1))
    if reduction.has_weights:
        return common._replace(
            sums=words * combines, skips=loads + combines * _lacking(tiling) if reduction.skips_padding else 0
        )
    divisions = work.reads * tiling.elements * copies if reduction.divides_terms else 0
    return common._replace(sums=words * (combines + divisions))
