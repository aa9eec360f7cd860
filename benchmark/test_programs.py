"""Whole programs, each in three processes: on PyTorch, from an empty cache of kernels, and from the cache that left."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.programs import PROGRAMS

STEPS = 24
RUNS = "pytorch", "cold", "warm"


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """Start a process for each program. They import their libraries side by side, and then wait for their turn."""
    started = {}
    for name in PROGRAMS:
        cache = str(tmp_path_factory.mktemp("cache"))
        for run in RUNS:
            started[name, run] = subprocess.Popen(
                [sys.executable, "-m", "benchmark.programs", name],
                env=os.environ | {"TRITON_CACHE_DIR": cache, "FLAGPOOL_ENABLE": str(run != "pytorch")},
                cwd=Path(__file__).parent.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
    for process in started.values():
        process.stdout.readline()
    yield started
    for process in started.values():
        process.kill()


def _in_turns(*processes):
    """Return the seconds of each process's steps. They take turns, because a shared CPU changes speed."""
    seconds = {process: [] for process in processes}
    for _ in range(STEPS):
        for process in processes:
            process.stdin.write(b"\n")
            process.stdin.flush()
            seconds[process].append(float(process.stdout.readline()))
    for process in processes:
        process.communicate()
    return seconds.values()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(record, processes, name):
    (cold,) = _in_turns(processes[name, "cold"])
    pytorch, warm = _in_turns(processes[name, "pytorch"], processes[name, "warm"])
    late = [(theirs, ours, theirs / ours) for theirs, ours in zip(pytorch, warm, strict=True)][STEPS // 2 :]
    theirs, ours, speed_up = map(statistics.median, zip(*late, strict=True))
    row = {"PyTorch ms": round(theirs * 1e3, 2), "flagpool ms": round(ours * 1e3, 2), "speed-up": round(speed_up, 2)}
    for title, seconds in (("empty cache", cold), ("warm cache", warm)):
        row[f"s added to the first step, {title}"] = round(seconds[0] - pytorch[0], 2)
    record({"table": "programs", "program": name, **row, "s lost to compiling": round(sum(cold) - sum(warm), 1)})
