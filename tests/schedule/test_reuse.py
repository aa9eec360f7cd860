"""Plans that are made for one size and fitted to another."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import flagpool
from benchmark.filters import Filter
from benchmark.workloads import Workload, scan_shapes
from flagpool._ops.contract import describe
from flagpool._schedule import choose, reuse
from flagpool._schedule.device import H100
from flagpool._schedule.plan import assembled, plan
from flagpool._schedule.single import Candidate
from tests import cases, filters
from tests.kernels import test_filters, test_random

CALLS = {  # with the most kernels for 200 sizes, forward and backward
    "average": (lambda shape: Workload("avg_pool3d", shape, {"kernel_size": 3, "stride": 2, "padding": 1}), 5),
    "adaptive": (lambda shape: Workload("adaptive_avg_pool3d", shape, {"output_size": (4, 7, 7)}), 5),
    "max": (lambda shape: Workload("max_pool3d", shape, {"kernel_size": 2}, "channels_last"), 5),
    "filter": (lambda shape: Filter(shape, (5, 5, 5), (2, 2, 2)), 14),
}


@pytest.mark.parametrize("name", CALLS)
def test_200_sizes_take_a_few_kernels_and_a_few_searches(name):
    (make, most), planner, kernels = CALLS[name], reuse.Planner(), set()
    with mock.patch.object(reuse, "choose", wraps=choose.choose) as search:
        for shape in scan_shapes():
            for direction in ("forward", "backward"):
                kernels |= set(planner.reused(describe(make(shape).call(direction))[0], H100).kernels)
    assert len(kernels) <= most
    assert search.call_count <= 60


def test_a_size_that_needs_another_kernel_than_its_class_gets_it():
    planner = reuse.Planner()
    for side in (64, 65, 66, 63):  # only an odd side leaves a row that no window covers
        problem = describe(Workload("max_pool2d", (64, 64, side, 64), {"kernel_size": 2}).call("backward"))[0]
        if side == 64:
            planner.tailored(problem, H100)
        made = planner.reused(problem, H100)
        assert made.steps == assembled(problem, made.passes, H100).steps


def test_a_window_that_was_compiled_in_is_not_laid_out_for_a_larger_one():
    planner = reuse.Planner()
    small, large = (Workload("adaptive_avg_pool2d", (256, 512, n, n), {"output_size": 1}) for n in (4, 64))
    assert not any(it.taps for it in planner.tailored(describe(small.call("forward"))[0], H100).passes[0].schedule.axes)
    ((recipe,),) = planner._recipes.values()
    assert recipe.plan(describe(large.call("forward"))[0], H100) is None


def test_a_tailored_plan_owes_nothing_to_those_before_it():
    problems = [describe(CALLS["average"][0](shape).call("forward"))[0] for shape in scan_shapes(10)]
    planner = reuse.Planner()
    for problem in problems:
        planner.reused(problem, H100)
        assert planner.tailored(problem, H100) == plan(problem, H100)


class Refitting:
    """A chooser. It learns recipes from large calls, and then gives them to small ones."""

    def __init__(self):
        self.planner, self.is_learning, self.strategies = reuse.Planner(), True, []

    def __call__(self, problem, device):
        with choose.overridden(None):
            if self.is_learning:
                self.planner.reused(problem, H100)
                self.planner.tailored(problem, H100)
            recipes = self.planner._recipes.get(reuse._structure(problem, H100), [])
            if fitted := [made for recipe in recipes if (made := recipe.plan(problem, H100))]:
                self.strategies += [] if self.is_learning else [fitted[0].passes[0].strategy]
                return Candidate(0, "refitted", fitted[len(self.strategies) % len(fitted)].passes)
            return choose.choose(problem, device)


def larger(rng, shape, dims):
    grown = {1: 4000, 2: 200, 3: 60}[dims]
    return (*shape[:-dims], *(size + rng.randint(grown, 2 * grown) for size in shape[-dims:]))


@pytest.mark.parametrize("seeds", [range(start, start + 12) for start in (1000, 1012)], ids=str)
@pytest.mark.sampled(2)
def test_a_refitted_pool_is_right(seeds):
    refitted = set()
    for seed in seeds:
        (case,) = test_random.draw(seed, 1, test_random.INTERPRETER_LARGEST)
        case = replace(case, wants=(chooser := Refitting()), wide=False)
        large = torch.zeros(larger(random.Random(seed), case.shape, int(case.op[-2])), dtype=getattr(torch, case.dtype))
        with cases.planning_only(chooser), flagpool.enable():
            cases.both_ways(case, cases.placed(large, case.layout, case.offset, "cpu"), form=case.each_form[0])
        chooser.is_learning = False
        cases.check(case, stock_device="cpu")
        refitted |= set(chooser.strategies)
    assert {"rows", "channels"} <= refitted


def test_a_refitted_filter_is_right():
    refitted = set()
    boxes = filters.Filter((1, 1, 3, 4, 5), (5, 5, 5), {"padding": 2}, "box")
    for case in (boxes, *map(test_filters.draw, range(1000, 1005))):
        case = replace(case, wants=(chooser := Refitting()), wide=False)
        large = replace(case, shape=larger(random.Random(0), case.shape, len(case.kernel)), special=False)
        with cases.planning_only(chooser), flagpool.enable(include=filters.CONVOLUTIONS):
            large.both_ways(*large.placed(*large.tensors(), device="cpu"))
        chooser.is_learning = False
        filters.check(case)
        refitted |= set(chooser.strategies)
    assert {"rows", "factor"} <= refitted
