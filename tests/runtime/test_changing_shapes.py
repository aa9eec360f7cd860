"""A call whose sizes keep changing shares its kernels, and goes to stock where planning cannot repay itself."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flagpool
from flagpool._ops import stock
from flagpool._runtime import policy
from flagpool._runtime.native.layout import SHARED, Recurrence
from flagpool._runtime.policy import FLEETING
from flagpool._runtime.runner import RUNTIME
from tests.cases import DEVICE, assert_ran
from tests.routes import without_python

pytestmark = pytest.mark.own_choices

PLANNED = 8  # sizes of a kind, before the others go to stock
POOLS = {
    "average": lambda x: F.avg_pool2d(x, 2),
    "max": lambda x: F.max_pool2d(x, 2),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, 2),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "filter": lambda x: F.conv2d(x, x.new_ones(2, 1, 1, 2), groups=2),
}


@pytest.fixture(autouse=True)
def _every_filter_gains(monkeypatch):
    monkeypatch.setattr(stock, "may_be_slower", lambda *_: True)
    monkeypatch.setattr(stock, "is_clearly_slower", lambda *_: True)
    for seen in SHARED.sightings:
        seen.tag = 0


def enable():
    return flagpool.enable(include=["avg_pool2d", "max_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d", "conv2d"])


def image(number):
    return torch.randn(1, 2, 4, 8 + number, device=DEVICE)


def both_ways(pool, x):
    y = pool(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y, x, y.detach())[0]


def churn(pool):
    for number in range(PLANNED + 1):
        both_ways(pool, image(number))
    return flagpool.report(reset=True)


def outcomes():
    return {(calls.ran, *calls.handed_back.items()) for calls in flagpool.report(reset=True).values()}


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.sampled(3)
def test_ever_new_sizes_go_to_stock_until_one_recurs(name, route):
    pool, x = POOLS[name], image(50)
    with enable():
        assert {(calls.ran, calls.handed_back[FLEETING]) for calls in churn(pool).values()} == {(PLANNED, 1)}
        with without_python() if route == "native" else contextlib.nullcontext():
            early = [both_ways(pool, x) for _ in range(Recurrence.STREAK - 1)]
        assert outcomes() == {(0, (FLEETING, Recurrence.STREAK - 1))}
        late = both_ways(pool, x)
        assert outcomes() == {(1,)}
    torch.testing.assert_close(early, [both_ways(pool, x)] * len(early), rtol=0, atol=0)
    torch.testing.assert_close(late, early[0])


def test_python_and_replay_keep_one_count(native):
    with enable():
        churn(POOLS["average"])
        for turn in range(Recurrence.STREAK):
            RUNTIME.observe((lambda *_: None) if turn % 2 == 0 else None)
            POOLS["average"](image(50))
    assert outcomes() == {(1, (FLEETING, Recurrence.STREAK - 1))}


def test_a_size_that_comes_seldom_is_planned_in_the_end(route):
    x = image(50)
    with enable():
        churn(POOLS["average"])
        for _ in range(Recurrence.CREDIT):
            SHARED.sighted += Recurrence.GAP + 1
            POOLS["average"](x)
    assert outcomes() == {(1, (FLEETING, Recurrence.CREDIT - 1))}


def test_a_size_that_repays_its_planning_gets_it(route, monkeypatch):
    monkeypatch.setattr(stock, "seconds_saved", lambda call, problem, _: problem.inputs / 400 * policy.POOL_SECONDS)
    with enable():
        churn(POOLS["average"])
        POOLS["average"](image(41))
        assert outcomes() == {(0, (FLEETING, 1))}
        POOLS["average"](image(43))
    assert_ran("avg_pool2d")


@pytest.mark.parametrize(("cells_left_over", "uses", "planned"), [(0, 3, PLANNED), (1, 1, 32)])
def test_a_window_that_changes_with_the_size_is_noticed_too(cells_left_over, uses, planned):
    with enable():
        for length in sorted([*range(2, planned + 3)] * uses):
            F.max_pool2d(torch.ones(1, 1, length + cells_left_over, device=DEVICE), (1, length))
    assert outcomes() == {(planned * uses, (FLEETING, uses))}


def test_an_empty_batch_decides_nothing_for_its_kind(route):
    with enable():
        for x in (*map(image, range(PLANNED)), image(20)[:0], image(21)):
            POOLS["average"](x)
    assert outcomes() == {(PLANNED + 1, (FLEETING, 1))}


def test_keep_layout_holds_for_every_size(route):
    with flagpool.enable(keep_layout=True):
        for number in range(PLANNED + 1):
            x = torch.ones(1, 2, 4, 4, 8 + number, device=DEVICE).contiguous(memory_format=torch.channels_last_3d)
            assert F.avg_pool3d(x, 2).stride(1) == 1
    assert_ran("avg_pool3d")


def test_other_kinds_of_call_are_not_affected(route):
    with enable():
        churn(POOLS["average"])
        F.avg_pool2d(image(50), 3)
        F.avg_pool2d(image(50).double(), 2)
        F.avg_pool2d(image(50)[:, :1], 2)
        F.avg_pool2d(image(50).contiguous(memory_format=torch.channels_last), 2)
    assert_ran("avg_pool2d")


def test_deterministic_mode_always_plans(route, request):
    with enable():
        churn(POOLS["average"])
        request.getfixturevalue("deterministic")
        POOLS["average"](image(50))
    assert_ran("avg_pool2d")


@pytest.mark.gpu
def test_graph_capture_always_plans(route):
    x = image(50)
    with enable():
        churn(POOLS["average"])
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            POOLS["average"](x)
    assert_ran("avg_pool2d")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_kernel_that_it_had(reentrant, route):
    x = image(50).requires_grad_()
    with enable():
        churn(POOLS["average"])
        for _ in range(Recurrence.STREAK - 2):
            POOLS["average"](x)
        checkpoint(lambda x: POOLS["average"](x).sin(), x, use_reentrant=reentrant).sum().backward()
    assert flagpool.report()["avg_pool2d"].ran == 0


def test_checkpointed_blocks_change_kernels_between_two_steps(route):
    def step():
        y = x
        for _ in range(Recurrence.STREAK + 2):
            y = checkpoint(lambda x: pool(x).sin(), y, use_reentrant=False)
        y.sum().backward()
        return flagpool.report(reset=True)["avg_pool2d"]

    x, pool = image(50).requires_grad_(), lambda x: F.avg_pool2d(x, 3, 1, 1)
    with enable():
        churn(pool)
        first, second = step(), step()
    assert (first.ran, second.handed_back) == (0, {})


def test_the_levels_of_a_pyramid_each_get_a_plan_of_their_own():
    with enable(), mock.patch.object(RUNTIME.policy.planner, "reused", side_effect=AssertionError):
        for level in range(5):
            F.avg_pool2d(torch.ones(1, 1, 2 << level, 3 << level, device=DEVICE), 2)
    assert_ran("avg_pool2d")


def test_hot_sizes_stay_replayed_among_many_others(native):
    rng, storage, hot = random.Random(0), torch.ones(10_000, device=DEVICE), image(50)
    with enable():
        churn(POOLS["average"])
        for _ in range(Recurrence.STREAK):
            POOLS["average"](hot)
        entries = len(RUNTIME.ledger.entries)
        with without_python():
            for _ in range(5000):
                POOLS["average"](storage[: 2 * (h := rng.randint(5, 70)) * (w := rng.randint(2, 70))].view(1, 2, h, w))
            POOLS["average"](hot)
    assert (flagpool.report()["avg_pool2d"].ran, len(RUNTIME.ledger.entries)) == (2, entries)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_functional_keeps_its_strides_on_stock(layout):
    for number in range(PLANNED + 1):
        x = torch.randn(1, 2, 2, 4, 8 + number, device=DEVICE).contiguous(memory_format=layout)
        y = flagpool.functional.avg_pool3d(x, 2)
    assert outcomes() == {(PLANNED, (FLEETING, 1))}
    torch.testing.assert_close(y, F.avg_pool3d(x, 2).contiguous(memory_format=layout), check_stride=True)
