"""Counts how the loads and stores of a launch fall on the lines and sectors of the caches."""

import functools
import math
from typing import NamedTuple

from flagpool._lowering.tiling import Tiling
from flagpool._problem.operands import SRC
from flagpool._problem.problem import Problem
from flagpool._problem.windows import ceil_div

SECTOR, LINE = 32, 128  # the bytes that a cache fetches at once, and that it looks up at once
_BURST = 64  # and that memory sends


class Access(NamedTuple):
    """One load or store of a warp."""

    width: float  # elements in each thread
    # For each axis that the threads lie along: its number, their distance, their count.
    spread: list[tuple[int, float, float]]
    alignment: int = 0  # its start is a multiple of so many elements, if more is known than its width

    @property
    def elements(self) -> float:
        """Return how many elements the warp loads or stores."""
        return self.width * math.prod([threads for _, _, threads in self.spread])

    def granules(self, problem: Problem, roles: tuple[int, ...], granule: int) -> float:
        """Return how many pieces of `granule` bytes the access touches on average, summed over some operands."""
        total = 0.0
        for role in roles:
            size = problem.itemsize(role)
            steps = [(problem.stride(role, problem.axes[a]) * size * elements, n) for a, elements, n in self.spread]
            run, runs = self.width * size, 1.0  # bytes with no gap of a whole granule, and how many such runs
            for stride, times in sorted(steps):
                if stride < run + granule and runs == 1:
                    run += (times - 1) * stride
                else:
                    runs *= times
            aligned = math.gcd(self.alignment * size, round(run)) if self.alignment else self.width * size
            total += runs * (1 + max(run - min(aligned, granule), 0) / granule)
        return total

    def turns(self, tiling: Tiling, role: int) -> float:
        """Return the cycles that the access takes in L1's banks, where threads a power of two apart conflict."""
        a, elements, threads = self.spread[0] if self.spread else (0, 0, 1)
        apart = tiling.problem.stride(role, tiling.problem.axes[a]) * tiling.problem.itemsize(role) * elements
        return threads * math.gcd(int(apart), LINE) / LINE if apart and apart % 1 == 0 else 1


@functools.lru_cache(maxsize=16)
def fetched_bytes(problem: Problem) -> float:
    """Return the bytes that memory sends to read each element once. For short crops that is more than they hold."""
    whole = Access(1, [(a, 1, w.source) for a, w in enumerate(problem.windows)])
    return _BURST * whole.granules(problem, problem.read, _BURST) * problem.share_read


def late_reads(tiling: Tiling) -> float:
    """Return how often an element is read again by a thread that reaches it at another step of its loop or walk."""
    times = 1.0
    for a in tiling.problem.pooled:
        if tiling.iterations[a] > 1 or (a in tiling.stepped and a != tiling.exchange_axis):
            w, blocks = tiling.windows[a], tiling.block_counts[a]
            times *= max(blocks * w.extent(ceil_div(w.size, blocks)) / w.gap / w.source, 1)
    return times - 1


def hops(tiling: Tiling) -> float:
    """Return how much a tile's reads hop about in memory: between its planes, or past the rest of each cache line."""
    problem, schedule = tiling.problem, tiling.schedule
    if not schedule.consecutive:
        return math.log2(schedule.planes) / 2
    in_a_line = min(tiling.windows[schedule.plane_axis].size, LINE / problem.itemsize(SRC))
    return 1 if schedule.planes < in_a_line else 0


def spread(tiling: Tiling, threads: float, vector: float, loads: bool) -> list[tuple[int, float, float]]:
    """Return `Access.spread` for neighbouring threads. With a `vector` of channels, they lie along those first."""
    schedule, found = tiling.schedule, []
    if vector:
        found.append(
            (schedule.plane_axis, vector, min(schedule.planes, tiling.windows[schedule.plane_axis].size) / vector)
        )
        threads /= schedule.planes / vector
    for a in reversed(tiling.axes) if loads and tiling.lanes > 1 else ():
        if (lanes := min(schedule.axes[a].lanes, threads)) > 1:
            found.append((a, tiling.windows[a].gap * (schedule.vector if a == tiling.last else 1), lanes))
            threads /= lanes
    for a in reversed(tiling.axes):
        if threads > 1 and a != tiling.walked_axis:
            w, blocks = tiling.windows[a], min(tiling.block_counts[a], threads)
            distance = schedule.planes if a == schedule.plane_axis and schedule.consecutive else schedule.axes[a].block
            found.append((a, distance * (w.step / w.scale if loads and not tiling.reads_argmax_first else 1), blocks))
            threads /= blocks
    return found


def rereads(tiling: Tiling) -> tuple[float, float]:
    """Return how many other programs fetch a sector that one uses only part of, and how many bytes later."""
    for a, axis in enumerate(tiling.problem.axes[:-1]):
        if axis.strides.src == 1 and not tiling.schedule.consecutive:
            programs = math.prod(tiling.block_counts[a + 1 :]) / tiling.program_blocks  # at one output of that axis
            if not axis.windows.is_untouched:
                taken = len(tiling.footprints[a].elements) * tiling.schedule.axes[a].lanes
                readers = min(axis.windows.source, SECTOR / tiling.problem.itemsize(SRC)) / taken
                return max(readers * (1 if tiling.iterations[a] > 1 else min(programs, 1)) - 1, 0), 0
            readers = min(tiling.block_counts[a], SECTOR / tiling.problem.itemsize(SRC)) * min(programs, 1)
            later = tiling.problem.nbytes(SRC) / math.prod(tiling.block_counts[:a]) if programs > 1 else 0
            return max(readers - 1, 0), later
    return 0, 0


def stored_runs(tiling: Tiling) -> tuple[int, float]:
    """Return what the start of a warp's store is a multiple of, and how much a program fills at once, in elements."""
    schedule, alignment, filled, threads, dense = tiling.schedule, LINE, 1.0, float(tiling.program_blocks), 1
    for a in tiling.problem.dst_order:
        size, block = tiling.windows[a].size, schedule.axes[a].block
        is_channels = a == schedule.plane_axis and schedule.consecutive
        is_tiled = is_channels and a != tiling.last
        if a == tiling.walked_axis or (block > 1 and dense > 1) or is_tiled or a == tiling.exchange_axis:
            alignment = math.gcd(alignment, dense if dense > 1 else size)
        if filled == dense and a != tiling.walked_axis:
            blocks = 1 if is_tiled else min(tiling.block_counts[a], threads)
            filled *= min(blocks * block * (schedule.planes if is_channels else 1), size)
            threads /= blocks
        dense *= size
    return alignment, filled
