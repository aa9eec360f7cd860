"""Which filters are worth taking, by what is known of PyTorch's kernels on an H100."""

import pytest

from benchmark import filters, gate, survey, tune
from flagpool._ops import stock
from flagpool._ops.contract import describe
from flagpool._schedule.device import H100
from flagpool._schedule.plan import plan


def is_taken(workload, direction):
    call = workload.call(direction)
    problem = describe(call)[0]
    return stock.may_be_slower(call, problem, H100) and stock.is_clearly_slower(
        call, problem, plan(problem, H100), H100
    )


@pytest.mark.parametrize("direction", filters.Filter.directions)
def test_of_the_listed_filters_only_layers_in_channels_last_are_left(direction):
    left = {each.name for each in filters.load() if not is_taken(each, direction)}
    assert left == {"blur-pool-last", "frozen-mobile-last", "frozen-convnext-last"}


@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(filters.Filter((1, 3, 32, 32), (3, 3), (1, 1)), id="tiny"),
        pytest.param(filters.Filter((16, 1, 160_000), (1024,), (0,), 256, multiplier=1026), id="a Fourier transform"),
        pytest.param(filters.Filter((8, 19, 44_100), (255,), (254,), 4, 2), id="threads that meet in L1's banks"),
        pytest.param(filters.Filter((64, 1, 224, 224), (7, 7), (3, 3), 2, multiplier=64), id="a stem for grey images"),
    ],
)
def test_what_stock_does_well_is_left(workload):
    assert not is_taken(workload, "forward")


@pytest.mark.parametrize("direction", filters.Filter.directions)
@pytest.mark.parametrize(("kernel", "stride"), [((4, 4), 2), ((1, 5), 1), ((2, 2), 1)], ids=str)
def test_channels_last_windows_that_no_network_has_are_taken(kernel, stride, direction):
    workload = filters.Filter((16, 64, 128, 128), kernel, (0, 0), stride, layout="channels_last")
    assert is_taken(workload, direction)


@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(filters.Filter((4, 16, 28, 28, 28), (9, 9, 9), (0, 0, 0)), id="a cube with no padding"),
        pytest.param(filters.Filter((64, 3, 24, 24, 24), (7, 7, 7), (3, 3, 3), 2), id="a strided cube"),
        pytest.param(filters.Filter((4, 8, 360, 40), (15, 15), (7, 7), 2), id="a strided square"),
    ],
)
def test_a_backward_is_taken_where_stock_tries_weights_that_reach_nothing(workload):
    assert is_taken(workload, "backward")


def test_few_surveyed_filters_beat_their_bound_and_none_of_those_would_lose():
    surveyed, beaten = {each.name: each for each in survey.surveyed()}, 0
    for row in tune.read(gate.RESULTS / "stock_filters.jsonl.gz"):
        for direction in filters.Filter.directions:
            workload, seconds = surveyed[row["workload"]], row[direction] / 1e6
            problem = describe(call := workload.call(direction))[0]
            if stock._least_for_a_filter(call, problem, H100) > seconds:
                assert not is_taken(workload, direction) or 1.5 * plan(problem, H100).seconds < seconds, call
                beaten += 1
    assert beaten < 10
