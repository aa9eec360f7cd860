"""What a call costs the host: once it is planned, and the first time."""

import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flagpool
from benchmark.cold_start import SERIES

CALLS = {
    "avg_pool3d(x, 2)": lambda x: F.avg_pool3d(x, 2),
    "avg_pool3d(x, 3, 2, 1)": lambda x: F.avg_pool3d(x, 3, 2, 1),
    "max_pool3d(x, 2)": lambda x: F.max_pool3d(x, 2),
    "adaptive_avg_pool3d(x, 3)": lambda x: F.adaptive_avg_pool3d(x, 3),
    "adaptive_avg_pool3d(x, 1)": lambda x: F.adaptive_avg_pool3d(x, 1),
}


def wall_time(call, x, repeats=250):
    call(x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


@pytest.mark.parametrize("name", CALLS)
def test_host_cost(record, name):
    x, samples = torch.randn(1, 2, 8, 8, 8, device="cuda"), []
    flagpool.report(reset=True)
    for _ in range(41):
        with flagpool.enable():
            ours = wall_time(CALLS[name], x)
        samples.append((wall_time(CALLS[name], x), ours))
    assert [calls.ran for calls in flagpool.report().values()] == [41 * 251]
    stock, ours = (round(statistics.median(times), 2) for times in zip(*samples, strict=True))
    ratio = statistics.median(b / a for a, b in samples)  # of neighbours in time, because a shared CPU changes speed
    record({"table": "host", "call": name, "PyTorch µs": stock, "flagpool µs": ours, "ratio": round(ratio, 2)})


def first_calls(number, cache):
    command, environment = [sys.executable, "-m", "benchmark.cold_start", str(number)], {"TRITON_CACHE_DIR": str(cache)}
    times = json.loads(subprocess.check_output(command, env=os.environ | environment, cwd=Path(__file__).parent.parent))
    kernels, (longest, slowest) = len(list(cache.glob("*/__grp__*.json"))), max(times)
    assert kernels > 0
    return {
        "kernels": kernels,
        "total s": round(sum(s for s, _ in times), 1),
        "slowest call": f"{longest:.1f} s ({slowest})",
    }


def test_first_calls(record, tmp_path):
    """The series run side by side, each from an empty cache."""
    with ThreadPoolExecutor(max(os.cpu_count() // 4, 1)) as pool:
        rows = pool.map(lambda number: first_calls(number, tmp_path / str(number)), range(len(SERIES)))
    for name, row in zip(SERIES, rows, strict=True):
        record({"table": "first calls", "calls": name, **row})
