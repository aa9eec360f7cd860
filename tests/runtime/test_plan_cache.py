"""A call keeps its plan and its bits, whatever comes before or after it, with the C++ library and without."""

import contextlib
import gc
import itertools
import random
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flagpool
from benchmark import workloads
from benchmark.filters import Filter
from flagpool._runtime import executable, plan_cache, rule
from flagpool._runtime.native import bindings
from flagpool._runtime.runner import RUNTIME
from tests.cases import DEVICE, as_on_an_h100, assert_ran, large_from
from tests.routes import without_python
from tests.runtime.test_rule import both_ways

CALLS = {
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "convolution": lambda x: F.conv2d(x, x.new_ones(x.shape[1], 1, 2, 3), groups=x.shape[1]),
    "max": lambda x: F.max_pool2d(x, 3, 2),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, 3),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "a window that is its input": lambda x: F.avg_pool2d(x, x.shape[2:]),
    "passes": lambda x: F.max_pool2d(x, 7, 1, 3, return_indices=True)[0],
}


def image(number, channels=2):
    return torch.randn(1, channels, 11, 13 + 2 * number, device=DEVICE)


@contextlib.contextmanager
def launches():
    """Yield a list that gets each launch, with its grid and its scalars, by Python or by C++. None of them runs."""
    seen = []
    with mock.patch.object(executable, "interpret", lambda kernel, *rest: seen.append((kernel, *rest[::2]))):
        yield seen


@pytest.mark.usefixtures("every_call_is_large")
@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_and_channels_are_right_and_need_no_planning(name, route):
    call, x = CALLS[name], image(3, channels=4)
    with flagpool.enable():
        for number, channels in ((0, 2), (1, 2), (2, 3), (4, 3)):
            both_ways(call, image(number, channels))
        flagpool.report(reset=True)
        with without_python() if route == "native" else mock.patch.object(plan_cache, "describe", None):
            results = both_ways(call, x)
    assert {(calls.ran, *calls.handed_back) for calls in flagpool.report().values()} == {(1,)}
    expected = both_ways(call, x.cpu().double())
    torch.testing.assert_close([each.cpu() for each in results], [each.float() for each in expected])


@pytest.mark.parametrize("name", ["convolution", "a window that is its input", "max", "global"])
def test_small_calls_fall_back_without_python_whatever_their_windows_and_groups(name, native, monkeypatch):
    monkeypatch.setattr(rule, "SMALL_POOLS", 0)
    call, images = CALLS[name], [image(number, 2 + number) for number in range(30)]
    with flagpool.enable():
        both_ways(call, images[0])
        with without_python():
            results = [both_ways(call, x) for x in images]
    assert {(calls.ran, calls.handed_back.total()) for calls in flagpool.report().values()} == {(0, 31)}
    torch.testing.assert_close(results, [both_ways(call, x) for x in images], rtol=0, atol=0)


@pytest.mark.usefixtures("every_call_is_large")
def test_ever_new_windows_fall_back_without_python(native, monkeypatch):
    def smoothed(side):
        return F.conv1d(x, torch.ones(2, 1, side, device=DEVICE), groups=2)

    monkeypatch.setattr(rule, "WINDOWS", 2)
    x = torch.ones(1, 2, 20, device=DEVICE)
    with flagpool.enable():
        for side in (2, 3, 4):
            smoothed(side)
        with without_python():
            assert [smoothed(side).unique().item() for side in (2, 3, 5, 6, 7)] == [2, 3, 5, 6, 7]
    calls = flagpool.report()["convolution"]
    assert (calls.ran, calls.handed_back) == (4, {rule.NEW_WINDOW: 4})


def program(arrival):
    """Return what some hundred calls launch, or their results on a GPU. The library arrives after so many."""
    rng, functions, seen = random.Random(0), bindings.LIBRARY.functions, []
    RUNTIME.forget_plans()
    torch.manual_seed(0)
    flagpool.report(reset=True)
    images = [
        torch.randn(1, rng.randint(1, 4), rng.randint(7, 40), rng.randint(7, 40), device=DEVICE) for _ in range(40)
    ]
    with flagpool.enable(), launches() as launched:
        for step in range(400):
            with mock.patch.object(bindings.LIBRARY, "functions", functions if step >= arrival else None):
                y = CALLS[rng.choice(["average", "convolution", "global"])](rng.choice(images))
            seen.append(y.tolist() if y.is_cuda else len(launched))
    return seen, launched, {name: vars(calls) for name, calls in flagpool.report().items()}


def test_a_program_is_the_same_with_the_library_without_it_and_when_it_arrives_midway(native, monkeypatch):
    monkeypatch.setattr(rule, "SMALL_POOLS", 8)
    with large_from(1500):
        *_, report = never = program(arrival=400)
        assert all(calls["ran"] > 30 and calls["handed_back"].total() > 30 for calls in report.values())
        assert program(arrival=0) == never
        assert program(arrival=150) == never


def test_a_call_keeps_its_launches_among_many_others(route, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MOST_RECENT", 4)
    monkeypatch.setattr(rule, "SMALL_POOLS", 8)
    rng, first = random.Random(0), {}
    with large_from(2500), flagpool.enable(), launches() as launched:
        for number in (rng.randrange(40) for _ in range(1000)):
            flagpool.report(reset=True)
            launched.clear()
            torch.manual_seed(0)
            y = CALLS["average"](image(number))
            seen = flagpool.report()["avg_pool2d"].ran, y.tolist() if y.is_cuda else list(launched)
            assert first.setdefault(number, seen) == seen
    assert {ran for ran, _ in first.values()} == {0, 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_its_bits_when_the_small_calls_run_out_in_between(reentrant, route, monkeypatch):
    def block(x):
        pooled.append(CALLS["average"](x))
        return pooled[-1].sin()

    monkeypatch.setattr(rule, "SMALL_POOLS", 2)
    pooled = []
    with flagpool.enable():
        y = checkpoint(block, image(9).requires_grad_(), use_reentrant=reentrant)
        for number in range(3):
            CALLS["average"](image(number))
        flagpool.report(reset=True)
        y.sum().backward()
    assert_ran("avg_pool2d", "avg_pool2d_backward")
    assert torch.equal(*pooled)


def test_a_pool_is_the_same_call_with_cudnn_off(route, monkeypatch):
    monkeypatch.setattr(rule, "SMALL_POOLS", 1)
    x = image(0)
    with flagpool.enable():
        first = CALLS["average"](x)
        with torch.backends.cudnn.flags(enabled=False):
            assert torch.equal(CALLS["average"](x), first)
    assert_ran("avg_pool2d")


def test_a_warm_up_call_does_not_change_the_plan_of_the_shape_that_follows():
    def plan_after(*shapes):
        with as_on_an_h100() as plans, flagpool.enable():
            for shape in shapes:
                F.avg_pool2d(torch.empty(shape), 3, 1, 1)
        return plans[-1].steps

    assert plan_after((8, 64, 57, 55), (8, 64, 56, 56)) == plan_after((8, 64, 56, 56))


def test_random_crops_need_few_kernels():
    rng = random.Random(0)
    with as_on_an_h100() as plans, flagpool.enable():
        for _ in range(100):
            sides = [rng.randint(80, 144) for _ in range(3)]
            for level in range(3):
                both_ways(lambda x: F.max_pool3d(x, 2), torch.empty(2, 32 << level, *(n >> level for n in sides)))
    assert {(calls.ran, *calls.handed_back) for calls in flagpool.report().values()} == {(300,)}
    assert len({kernel for plan in plans for kernel in plan.kernels}) <= 10
    assert len(plans) <= 30


def test_memory_stays_bounded_over_many_shapes(monkeypatch):
    monkeypatch.setattr(plan_cache, "_MOST_RECENT", 64)
    rng, blocks = random.Random(0), []
    with as_on_an_h100(), flagpool.enable():
        for number in range(20_000):
            F.avg_pool2d(torch.empty(64, 16, rng.randint(100, 299), rng.randint(100, 299)), 3, 2, 1)
            if number in (2_000, 19_999):
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert_ran("avg_pool2d")
    assert blocks[1] - blocks[0] < 18_000  # a shape that was kept would hold dozens


def test_past_its_bound_the_cache_takes_only_what_aten_cannot_run(route, monkeypatch, request):
    monkeypatch.setattr(plan_cache, "MOST_ENTRIES", 2)
    x = torch.ones(1, 8, 8, device=DEVICE)
    with large_from(0), flagpool.enable():
        for side in (2, 3, 4, 5, 2, 3):
            assert F.avg_pool2d(x, side).unique().item() == pytest.approx(1)
        calls = flagpool.report(reset=True)["avg_pool2d"]
        assert (calls.ran, calls.handed_back) == (4, {plan_cache.FULL: 2})
        request.getfixturevalue("deterministic")
        for side in (4, 5, 4):
            assert F.avg_pool2d(x, side).unique().item() == pytest.approx(1)
    assert_ran("avg_pool2d")
    assert sum(len(table.entries) for table in RUNTIME.cache.tables.values()) <= 4


def test_fallbacks_do_not_grow_the_cache_without_end(route, monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_ENTRIES", 2)
    with flagpool.enable():
        for _ in range(2):
            for dims, dtype in itertools.product((1, 2, 3), (torch.float32, torch.float64)):
                x = torch.ones(1, 1, *[3] * dims, dtype=dtype, device=DEVICE)
                assert getattr(F, f"conv{dims}d")(x, x).item() == 3**dims
    assert flagpool.report()["convolution"].handed_back == {rule.SMALL_CONVOLUTION: 12}
    assert sum(len(table.entries) for table in RUNTIME.cache.tables.values()) == 4


@pytest.mark.usefixtures("every_call_is_large")
def test_threads_that_meet_the_same_new_calls_share_their_plans(route):
    def work():
        barrier.wait()
        results.append([CALLS["average"](x) for x in images])

    barrier, results, images = threading.Barrier(4), [], [image(number) for number in range(5)]
    with flagpool.enable():
        threads = [threading.Thread(target=work) for _ in range(barrier.parties)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert flagpool.report()["avg_pool2d"].ran == 20
    torch.testing.assert_close(results, [results[0]] * 4, rtol=0, atol=0)
    torch.testing.assert_close(results[0], [CALLS["average"](x) for x in images])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_crops_of_every_size_are_right(name, layout):
    rng, whole = random.Random(0), torch.randn(4, 32, 160, 160, device=DEVICE).contiguous(memory_format=layout)
    for _ in range(30):
        x = whole[..., rng.randint(0, 9) : rng.randint(110, 160), rng.randint(0, 9) : rng.randint(110, 160)]
        results = flagpool.enable()(both_ways)(CALLS[name], x)
        expected = both_ways(CALLS[name], x.double().contiguous())
        torch.testing.assert_close([each.double() for each in results], expected, rtol=1e-5, atol=1e-5)
        assert results[0].stride() == CALLS[name](x).stride()
    assert {(calls.ran, *calls.handed_back) for calls in flagpool.report().values()} == {(30,)}


@pytest.mark.gpu
def test_both_layouts_have_one_half_precision_gradient_after_many_other_pools():
    """PyTorch's `test_avg_pool2d_nhwc` compares them, and ATen's kernel rounds after each term."""
    with flagpool.enable():
        for width in range(7, 9 + rule.SMALL_POOLS):
            x = torch.randn(4, 8, 7, width, device=DEVICE, dtype=torch.half)
            layouts = x, x.contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(*[both_ways(lambda x: F.avg_pool2d(x, 3, 1), each) for each in layouts])


@pytest.mark.parametrize(
    "name", ["sweep:5:20", "sweep:6:200", "twisted:5:10", "twisted:6:80", "layers:5:10", "layers:6:120"]
)
@pytest.mark.sampled(2)
def test_any_call_can_be_traced_with_all_its_arguments_symbolic(name):
    for workload in workloads.load("core", sets=[name]):
        with as_on_an_h100(), mock.patch.object(plan_cache, "SPECIALISED_SHAPES", 0), large_from(0), flagpool.enable():
            x = torch.empty_strided((like := workload.input("meta")).shape, like.stride(), dtype=like.dtype)
            leaves = [x.requires_grad_()]
            if isinstance(workload, Filter):
                leaves.append(torch.empty(workload.call("forward").weight.shape, dtype=x.dtype, requires_grad=True))
            with mock.patch.object(rule, "_is_a_matrix_product", return_value=False):
                y = workload.pool(*leaves)
                torch.autograd.grad(y, leaves, y.detach(), retain_graph=True)
                if isinstance(workload, Filter):
                    torch.autograd.grad(y, leaves, torch.empty(y.shape, dtype=y.dtype))
            assert any(entry.trace for table in RUNTIME.cache.tables.values() for entry in table.entries), workload


@pytest.mark.parametrize("name", ["max pool", "adaptive average", "convolution"])
def test_the_first_layers_get_specialised_plans_in_the_backward_too(name):
    layer = {
        "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "adaptive average": lambda x: F.adaptive_avg_pool2d(x, x.shape[-1] // 2),
        "convolution": lambda x: F.conv2d(x, torch.empty(32, 1, 3, 3, requires_grad=True), None, 2, 1, groups=32),
    }[name]
    x = y = torch.empty(64, 32, 256, 256, requires_grad=True)
    with as_on_an_h100(), flagpool.enable():
        for _ in range(4):
            y = layer(y)
        torch.autograd.grad(y, x, y.detach())
        calls = [entry.call for table in RUNTIME.cache.tables.values() for entry in table.entries]
    assert {call.input.shape[-1] for call in calls if call.operator.backward and not call.is_dynamic} == {256, 128}
