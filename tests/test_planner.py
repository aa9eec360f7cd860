"""Bounds on compiling and on host memory."""

import gc
import math
import random
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton

import flagpool
from benchmark import workloads
from flagpool._lowering.lower import lowered
from flagpool._ops.contract import describe
from flagpool._ops.operators import Operator
from flagpool._runtime import launch as _launch
from flagpool._runtime import runner as _runner
from flagpool._schedule import plan
from tests.cases import DEVICE, instrumented, planning_only


def launches(operator, x, *options):
    """Forward and backward."""
    call = describe(operator, [x], options)
    y, *indices = (
        torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in call.results
    )
    backward = describe(operator._replace(backward=True), [y, x, *indices], [] if operator.adaptive else options)
    return [lowered(*step) for problem in (call.problem, backward.problem) for step in plan(problem)]


def small_clips():
    rng = random.Random(1)
    return [(2, 16, rng.randint(8, 40), rng.randint(14, 64), rng.randint(14, 64)) for _ in range(200)]


def single_volumes():
    rng = random.Random(2)
    return [(1, 1, rng.randint(20, 160), rng.randint(60, 260), rng.randint(60, 260)) for _ in range(200)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shapes", [workloads.scan_shapes, small_clips, single_volumes])
def test_200_input_sizes_need_at_most_40_kernels(shapes, dtype):
    tiles = set()
    for shape in shapes():
        x = torch.empty(shape, dtype=dtype, device="meta")
        tiles.update(launch.tile for launch in launches(Operator(False, False, 3, False), x, [3], [2], [1]))
        tiles.update(launch.tile for launch in launches(Operator(False, True, 3, False), x, [4, 7, 7]))
    assert len(tiles) <= 40


def random_calls(count):
    """Of any size, unlike those that can be run."""
    rng = random.Random(0)
    sides = [1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 24, 31, 32, 33, 56, 100, 128, 257, 1024]
    for _ in range(count):
        operator = Operator(rng.random() < 0.4, rng.random() < 0.4, rng.choice([2, 3]), False)
        spatial = rng.choices(sides, k=operator.dims)
        if operator.adaptive:
            options = [[rng.choice([1, size, rng.choice(sides[:14])]) for size in spatial]]
        else:
            kernel = [min(rng.choice(sides[: rng.choice([5, 19])]), size) for size in spatial]
            options = [
                kernel,
                [rng.choice([1, 1, 2, 3, 8, k]) for k in kernel],
                [rng.choice([0, k // 2]) for k in kernel],
            ]
            if operator.is_max:
                options.append(
                    [rng.choice([1, 1, 2]) if 2 * k < n else 1 for k, n in zip(kernel, spatial, strict=True)]
                )
            else:
                options += [rng.random() < 0.5, rng.random() < 0.5]
        shape, dims = (rng.choice([1, 2, 64]), rng.choice([1, 3, 4, 24, 64, 124]), *spatial), range(operator.dims + 2)
        order = rng.choice([list(dims), [0, *dims[2:], 1], rng.sample(dims, len(dims))])
        dtype = rng.choice([torch.float16, torch.float32, torch.float64])
        yield operator, torch.empty_permuted(shape, order, dtype=dtype, device="meta"), *options


def test_no_window_unrolls_without_bound():
    for call in random_calls(3000):
        for launch in launches(*call):
            tile = launch.tile
            loads = math.prod(map(len, tile.loads.offsets))
            terms = sum(len(group) for stage in tile.reduce_stages for group in stage if len(group) > 1)
            assert loads <= 48, call
            assert terms <= 400, call
            assert loads * terms <= 25_000, call  # compile time follows the product
            assert 1 <= tile.warps <= 16, call
            assert 1 <= tile.height * tile.width / (32 * tile.warps) <= 16, call
            assert tile.blocks >= 1, call


@pytest.mark.parametrize(
    ("shape", "wide"),
    [((1, 1, 1024, 1024, 1024), False), ((2, 1, 1024, 1024, 1024), True), ((1, 1, 2, 2, 2**30), True)],
)
def test_offsets_widen_before_they_overflow(shape, wide):
    x = torch.empty(shape, device="meta")
    assert [launch.tile.wide for launch in launches(Operator(False, False, 3, False), x, [2])] == [wide] * 2


def test_a_planned_forward_takes_the_short_cut(monkeypatch):
    x = torch.randn(1, 2, 4, 4, 4, device=DEVICE)
    with flagpool.enable():
        first = F.avg_pool3d(x, 2)
        monkeypatch.delattr(_runner, "_key")
        assert torch.equal(F.avg_pool3d(x, 2), first)
    assert flagpool.report()["avg_pool3d"].ran == 2


def test_calls_on_one_tensor_each_keep_their_own_plan(monkeypatch):
    x = torch.randn(1, 2, 6, 6, 6, device=DEVICE)
    windows = [(2,), (3,), (2, 1), (2, 2, 1), (2, 2, 1, False, False), (2, 2, 1, False, True, 1)]
    with flagpool.enable():
        first = [F.avg_pool3d(x, *window) for window in windows]
        monkeypatch.delattr(_runner, "_planned")
        again = [F.avg_pool3d(x, *window) for window in windows]
    assert flagpool.report()["avg_pool3d"].ran == 2 * len(windows)
    for window, *results in zip(windows, first, again, strict=True):
        for result in results:
            torch.testing.assert_close(result.cpu(), F.avg_pool3d(x.cpu().double(), *window).float())


@pytest.mark.parametrize("divisor", [-(2**15), 1 - 2**15, 2**15 - 1, 2**15, 2**31 - 1])
def test_numbers_too_large_to_pack_are_passed_whole(divisor):
    with instrumented() as tiles, flagpool.enable():
        result = F.avg_pool3d(torch.ones(1, 2, 4, 4, 4, device=DEVICE), 2, divisor_override=divisor)
    assert [tile.short for tile in tiles] == [abs(divisor) < 2**15]
    torch.testing.assert_close(result, torch.full_like(result, 8 / divisor), atol=0, rtol=1e-6)


def test_distinct_options_do_not_outgrow_the_plan_cache(monkeypatch):
    monkeypatch.setattr(_runner, "MAX_PLANS", 5)
    x = torch.ones(1, 1, 2, 2, 2)
    with planning_only(), flagpool.enable():
        for divisor in range(1, 14):
            F.avg_pool3d(x, 2, divisor_override=divisor)
        assert [len(plans) for plans in _runner._plans(Operator(False, False, 3, False), False).values()] == [3]


def test_passes_compile_side_by_side_and_leave_the_warning_filters_alone(monkeypatch):
    together = threading.Barrier(3, timeout=60)

    def build(name, target):
        with warnings.catch_warnings():  # as Triton does
            warnings.simplefilter("ignore")
            together.wait()
        return name, target

    monkeypatch.setattr(_launch, "build", build)
    monkeypatch.setattr(
        triton.runtime.driver, "_active", SimpleNamespace(get_current_target=lambda: "GPU"), raising=False
    )
    filters = list(warnings.filters)
    assert _launch._built_together([(name,) for name in "abbc"]) == {(name,): (name, "GPU") for name in "abc"}
    assert warnings.filters == filters


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("size", [(96, 96, 96), (91, 109, 91), (96, 96, 90)], ids=str)
def test_sliding_averages_cost_the_sum_of_their_sides(size, layout):
    x = torch.empty(1, 16, *size, device="meta", memory_format=layout)
    for side in range(2, 33):
        for launch in launches(Operator(False, False, 3, False), x, [side], [1], [side // 2]):
            assert not launch.tile.loops, side


@pytest.mark.parametrize("shape", [(8, 96, 16, 32, 32), (16, 64, 16, 56, 60), (4, 256, 8, 20, 20)], ids=str)
def test_a_half_precision_head_moves_its_large_side_in_vectors(shape):
    x = torch.empty(shape, dtype=torch.float16, device="meta")
    reading, _, _, writing = (launch.tile for launch in launches(Operator(False, True, 3, False), x, [4, 7, 7]))
    assert reading.width >= 4
    assert writing.width >= 4


def test_distinct_shapes_do_not_grow_host_memory_without_bound(monkeypatch):
    count = 100_000 if DEVICE == "cuda" else 3000
    monkeypatch.setattr(_runner, "MAX_PLANS", count // 50)
    storage = torch.empty(8 * count + 8, device=DEVICE)
    blocks = []
    if DEVICE == "cpu":  # the interpreter would take hours
        monkeypatch.setattr(_launch, "_interpret", lambda *_: None)
    with flagpool.enable():
        for i in range(count):
            F.avg_pool3d(storage[: 8 * i + 8].view(1, i + 1, 2, 2, 2), 2)
            if i % (count // 5) == count // 5 - 1:
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert flagpool.report()["avg_pool3d"].ran == count
    assert blocks[-1] - blocks[1] < count  # a plan that leaked would hold dozens
