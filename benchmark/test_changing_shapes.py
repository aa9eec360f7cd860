"""Jobs whose shapes keep changing. Each has a process and an empty cache of its own."""

import functools
import gc
import importlib
import math
import multiprocessing
import os
import random
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
import torch.nn.functional as F

import flagpool
from benchmark import processes, timing
from benchmark.workloads import scan_shapes
from flagpool._runtime.binaries import BINARIES
from flagpool._runtime.counts import COUNTS

WARM = 30  # requests


def boxes(rng):
    """Pool 100 boxes of one map, each to 7x7."""
    features = torch.randn(1, 256, 56, 76, device="cuda")
    while True:
        crops = [[slice(*sorted(rng.sample(range(side + 1), 2))) for side in (56, 76)] for _ in range(100)]
        yield lambda crops=crops: [F.adaptive_max_pool2d(features[..., rows, columns], 7) for rows, columns in crops]


def utterances(rng):
    while True:
        x = torch.randn(rng.randint(1, 8), rng.randint(100, 3000), 1024, device="cuda", dtype=torch.float16)
        yield lambda x=x: F.avg_pool1d(x.transpose(1, 2), 2)


def crops(rng, dtype=torch.float32):
    """Run a U-Net's four max pools, and a pyramid of averages over its second level, with their backward."""
    while True:
        sides = [rng.randint(80, 144) for _ in range(3)]
        shapes = [(2, 32 << level, *(side >> level for side in sides)) for level in range(4)]
        levels = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]

        def request(levels=levels):
            pooled = [F.max_pool3d(x, 2) for x in levels] + [F.adaptive_avg_pool3d(levels[1], n) for n in (2, 3, 6)]
            torch.autograd.grad(pooled, levels, [each.detach() for each in pooled])

        yield request


def moving_averages(rng):
    x = torch.randn(32, 64, 8000, device="cuda")
    while True:
        yield functools.partial(F.avg_pool1d, x, rng.randint(2, 400), 1)


def images(rng):
    """Run a network on images of new sizes. cuDNN plans each size once, so PyTorch meets it before either is timed."""
    model = importlib.import_module("timm").create_model("pvt_v2_b2_li").cuda().eval()
    while True:
        x = torch.randn(1, 3, 32 * rng.randint(10, 32), 32 * rng.randint(10, 32), device="cuda")
        request = torch.no_grad()(lambda x=x: model(x))
        request()
        yield request


JOBS = {  # with their requests, and whether they have the C++ library
    "boxes": (boxes, 200, True),
    "utterances": (utterances, 2000, True),
    "a U-Net's pools on random crops": (crops, 150, True),
    "the same in float16": (functools.partial(crops, dtype=torch.float16), 150, True),
    "moving averages of random lengths": (moving_averages, 500, True),
    "PVT-v2 on images of varying size": (images, 60, True),
    "boxes, without the C++ library": (boxes, 60, False),
    "utterances, without the C++ library": (utterances, 500, False),
}


def _timed(requests, count):
    """Time both sides on each request. They take turns to be the first."""
    for turn, request in zip(range(count), requests, strict=False):
        switches = (flagpool.disable, flagpool.enable)[:: 1 if turn % 2 else -1]
        times = {switch: switch()(timing.wall)(request, turns=1) for switch in switches}
        yield times[flagpool.disable], times[flagpool.enable]


def _warm_up(name, cache):
    make, count, has_library = JOBS[name]
    os.environ.update(TRITON_CACHE_DIR=str(cache), FLAGPOOL_NATIVE=str(has_library))
    requests = make(random.Random(0))
    next(requests)()  # starts CUDA
    early = list(_timed(requests, WARM))
    return lambda: _row(name, early, list(_timed(requests, count - WARM)))


def _row(name, early, late):
    aten, ours = map(sum, zip(*late, strict=True))
    return {
        "table": "changing shapes",
        "job": name,
        "PyTorch ms": round(aten / len(late) * 1e3, 2),
        "flagpool ms": round(ours / len(late) * 1e3, 2),
        "speed-up": round(aten / ours, 2),
        "median speed-up": round(statistics.median(aten / ours for aten, ours in late), 2),
        "kernels": len(BINARIES),
        "s lost in all": round(sum(ours - aten for aten, ours in early + late), 1),
    }


def test_jobs(record, tmp_path):
    jobs = [functools.partial(_warm_up, name, tmp_path / str(i)) for i, name in enumerate(JOBS)]
    for row in processes.rows_of(jobs):
        record(row)


def test_a_new_size(record):
    """The host's time for a whole call that a guarded plan serves."""
    storage, times = torch.randn(64 * 96 * 192 * 192, device="cuda"), []
    with flagpool.enable():
        for _, _, *sides in scan_shapes():
            x = storage[: 64 * math.prod(sides)].view(1, 64, *sides)
            torch.cuda.synchronize()
            times.append(timeit.timeit(functools.partial(F.adaptive_avg_pool3d, x, 2), number=1))
    whole_call = round(statistics.median(times[WARM:]) * 1e6, 1)
    record({"table": "planning", "a new size of": "adaptive_avg_pool3d", "µs": whole_call})


def _many_shapes():
    storage, rng, sizes = torch.randn(128 * 300 * 300, device="cuda"), random.Random(0), []

    def pool(height, width):
        F.avg_pool2d(storage[: 128 * height * width].view(1, 128, height, width), 3, 2, 1)

    shapes = rng.sample([(height, width) for height in range(100, 300) for width in range(100, 300)], 20_004)
    hot = shapes[-4:]
    with flagpool.enable():
        for i, shape in enumerate(shapes[:-4]):
            pool(*shape)
            pool(*hot[i % 4])
            if i in (2000, 19_999):
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss)
    ran = COUNTS["avg_pool2d", None]
    growth = {"MB gained after the first 2,000": round((sizes[1] - sizes[0]) / 1e6, 1), "kernels": len(BINARIES)}
    return {"calls that entered Python": ran.in_python, "calls that ran": ran.total, **growth}


def test_20000_shapes_with_four_hot_ones(record):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        record({"table": "20,000 shapes", **pool.submit(_many_shapes).result()})
