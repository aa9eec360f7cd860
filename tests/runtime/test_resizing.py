"""A new size that is planned by a tape gets the very plan that lowering it would give."""

import contextlib
import logging
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flagpool
from benchmark import workloads
from benchmark.filters import Filter
from flagpool._ops import stock
from flagpool._ops.calls import Declined
from flagpool._ops.contract import describe
from flagpool._runtime import policy
from flagpool._runtime.native import replay
from flagpool._runtime.resizing import Pattern, resized
from flagpool._runtime.runner import RUNTIME
from flagpool._schedule import reuse
from flagpool._schedule.device import H100
from tests.cases import DEVICE
from tests.routes import without_python
from tests.runtime.test_changing_shapes import both_ways


def calls_near(workload, direction, rng):
    while True:
        dims = len(workload.kernel) if isinstance(workload, Filter) else workload.dims
        shape = [*workload.shape[:-dims], *(n + rng.randint(0, n // 3 + 1) for n in workload.shape[-dims:])]
        with contextlib.suppress(Declined):
            yield replace(workload, shape=shape).call(direction, "cpu")._replace(has_any_size=True)


@pytest.mark.parametrize(
    "name", ["sweep:3:12", "twisted:3:12", "filters:3:6", "sweep:4:150", "twisted:4:80", "filters:4:50"]
)
@pytest.mark.sampled(3)
def test_a_pattern_gives_what_lowering_would(name, caplog):
    rng, played, tried = random.Random(0), 0, 0
    caplog.set_level(logging.DEBUG, "flagpool")
    for workload in workloads.load("core", sets=[name]):
        for direction in workload.directions:
            calls, planner = calls_near(workload, direction, rng), reuse.Planner()
            made = planner.reused(problem := describe(first := next(calls))[0], H100)
            alike = planner.again(problem, H100, made)

            def plan(call, alike=alike):
                problem, results = describe(call)
                return (made, results) if (made := alike(problem)) else None

            pattern = Pattern.of(first, plan)
            assert pattern, (workload, direction, caplog.text)
            for call in (first, *(next(calls) for _ in range(6))):
                tried += 1
                if executable := resized((pattern,), call):
                    expected, results = plan(call)
                    assert (executable.plan.steps, executable.results) == (expected.steps, results), call
                    assert executable.plan.scratch_bytes == expected.scratch_bytes, call
                    played += 1
    assert played > 0.6 * tried


POOLS = {
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "max": lambda x: F.max_pool2d(x, 3, 2),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, 3),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "passes": lambda x: F.max_pool2d(x, 7, 1, 3, return_indices=True)[0],
}


def image(number, start=0):
    return torch.randn(start + 2 * 11 * (width := 13 + 2 * number), device=DEVICE)[start:].view(1, 2, 11, width)


@pytest.fixture
def _every_size_repays(monkeypatch):
    monkeypatch.setattr(stock, "seconds_saved", lambda *_: 1.0)


@pytest.mark.own_choices
@pytest.mark.usefixtures("_every_size_repays")
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.sampled(4)
def test_new_sizes_need_no_lowering_and_with_replay_no_python(name, route):
    pool, x = POOLS[name], image(11)
    with flagpool.enable():
        for number in (*range(11), 12):
            both_ways(pool, image(number))
        flagpool.report(reset=True)
        with (
            without_python() if route == "native" else mock.patch.object(reuse, "assembled", side_effect=AssertionError)
        ):
            results = both_ways(pool, x)
    assert {(calls.ran, *calls.handed_back) for calls in flagpool.report().values()} == {(1,)}
    expected = both_ways(pool, x.cpu().double())
    torch.testing.assert_close([each.cpu() for each in results], [each.float() for each in expected])


@pytest.mark.own_choices
@pytest.mark.usefixtures("_every_size_repays")
def test_a_size_that_takes_another_branch_gets_a_pattern_of_its_own(native):
    pool, others = POOLS["average"], [image(number, start=1) for number in range(12, 15)]
    with flagpool.enable():
        for x in (*map(image, range(12)), *others[:2]):
            pool(x)
        with without_python():
            results = pool(others[2]), pool(aligned := image(15))
    assert [len(entry.patterns) for entry in RUNTIME.ledger.entries.values() if entry.patterns] == [2]
    torch.testing.assert_close(results, (pool(others[2]), pool(aligned)))


@pytest.mark.own_choices
@pytest.mark.usefixtures("_every_size_repays")
def test_a_resized_size_that_stays_is_not_resized_again(route):
    def pool(x):
        return flagpool.functional.avg_pool2d(x, 3, 2, 1)

    *_, x = images = list(map(image, range(12)))
    results = list(map(pool, images))
    with mock.patch.object(policy, "resized", side_effect=AssertionError):
        assert torch.equal(pool(x), results[-1])
    assert any(entry.resized_from and entry.uses == 2 for entry in RUNTIME.ledger.entries.values())


@pytest.mark.own_choices
@pytest.mark.parametrize("seconds_saved", [0.0, 1.0], ids=["among sizes for stock", "among resized ones"])
def test_a_size_that_was_planned_before_replay_was_there_keeps_its_plan(seconds_saved, native, monkeypatch):
    monkeypatch.setattr(stock, "seconds_saved", lambda *_: seconds_saved)
    pool, early = POOLS["average"], image(11)
    with flagpool.enable():
        with mock.patch.object(replay.STATE, "functions", None):
            pool(early)
        (entry,) = RUNTIME.ledger.entries.values()
        for number in (*range(11), 12):
            pool(image(number))
        pool(early)
    assert entry.uses == 2


@pytest.mark.gpu
@pytest.mark.own_choices
@pytest.mark.usefixtures("_every_size_repays")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", POOLS)
def test_crops_of_every_size_are_right(name, layout):
    rng, whole = random.Random(0), torch.randn(2, 16, 160, 160, device=DEVICE).contiguous(memory_format=layout)
    for _ in range(50):
        x = whole[..., rng.randint(0, 9) : rng.randint(100, 160), rng.randint(0, 9) : rng.randint(100, 160)]
        results = flagpool.enable()(both_ways)(POOLS[name], x)
        expected = both_ways(POOLS[name], x.cpu().double())
        torch.testing.assert_close([each.cpu().double() for each in results], expected, rtol=1e-5, atol=1e-5)
    assert {(calls.ran, *calls.handed_back) for calls in flagpool.report().values()} == {(50,)}
    assert sum(entry.uses for entry in RUNTIME.ledger.entries.values() if entry.patterns) > 20
