"""Who runs a call, by the shipped rule and at real sizes. Nothing is launched, so the values mean nothing."""

import random

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._runtime.rule import MATRIX_PRODUCT, NEW_WINDOW, SMALL_CONVOLUTION, SMALL_POOL, SMALL_POOLS, WINDOWS
from tests.cases import as_on_an_h100

CL = torch.channels_last


@pytest.fixture(autouse=True)
def _enabled():
    with as_on_an_h100(), flagpool.enable():
        yield


def who_ran(operator):
    """Return "flagpool", or the reason why PyTorch ran the operator's calls since the last reset."""
    calls = flagpool.report(reset=True)[operator]
    (outcome,) = ["flagpool", *calls.handed_back] if calls.ran else calls.handed_back
    return outcome


def both_ways(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y, x, y.detach())[0]


def use_up_the_small_calls(pool, dims=2):
    for number in range(SMALL_POOLS):
        both_ways(pool, torch.empty(1, 2, *[4] * (dims - 1), 8 + number))
    assert all(calls.ran == SMALL_POOLS for calls in flagpool.report(reset=True).values())


def test_small_pools_fall_back_after_the_first_ones_which_stay():
    use_up_the_small_calls(lambda x: F.avg_pool2d(x, 2))
    for _ in range(2000):
        F.avg_pool2d(torch.empty(1, 2, 6, 6), 3)
    assert who_ran("avg_pool2d") == SMALL_POOL
    F.avg_pool2d(torch.empty(1, 2, 4, 8), 2)
    assert who_ran("avg_pool2d") == "flagpool"
    F.adaptive_max_pool2d(torch.empty(1, 2, 6, 6), 2)
    assert who_ran("adaptive_max_pool2d") == "flagpool"


@pytest.mark.parametrize(
    ("shape", "window", "runs"),
    [
        ((8, 64, 56, 56), 2, True),
        ((1, 1, 279, 508), 9, True),
        ((1, 64, 56, 56), 2, False),
        ((1, 1, 279, 508), 3, False),
    ],
)
def test_elements_and_terms_make_a_pool_large(shape, window, runs):
    use_up_the_small_calls(lambda x: F.avg_pool2d(x, 2))
    F.avg_pool2d(torch.empty(shape), window, 1)
    assert who_ran("avg_pool2d") == ("flagpool" if runs else SMALL_POOL)


@pytest.mark.parametrize(
    ("shape", "weight", "layout", "outcome"),
    [
        ((1, 1, 279, 508), (1, 1, 9, 9), torch.contiguous_format, "flagpool"),
        ((8, 64, 56, 56), (64, 1, 3, 3), torch.contiguous_format, "flagpool"),
        ((8, 64, 56, 56), (64, 1, 3, 3), CL, "flagpool"),
        ((2, 1, 224, 224), (32, 1, 7, 7), torch.contiguous_format, "flagpool"),
        ((2, 1, 224, 224), (64, 1, 7, 7), torch.contiguous_format, MATRIX_PRODUCT),
        ((1, 3, 32, 32), (3, 1, 3, 3), torch.contiguous_format, SMALL_CONVOLUTION),
    ],
)
def test_a_convolution_runs_if_it_is_large_and_no_matrix_product(shape, weight, layout, outcome):
    F.conv2d(torch.empty(shape, memory_format=layout), torch.empty(weight), groups=shape[1])
    assert who_ran("convolution") == outcome


@pytest.mark.parametrize(
    ("shape", "multiplier", "side", "stride", "outcomes"),
    [
        ((2, 16, 28, 28), 1, 3, 1, [SMALL_CONVOLUTION] * 3),
        ((16, 16, 28, 28), 1, 3, 1, [SMALL_CONVOLUTION, "flagpool", "flagpool"]),
        ((16, 3, 28, 28), 128, 3, 1, ["flagpool"] * 3),
        ((16, 3, 28, 28), 256, 3, 1, [MATRIX_PRODUCT] * 3),
        ((16, 1, 112, 112), 32, 3, 2, ["flagpool"] * 3),
        ((16, 1, 112, 112), 16, 7, 2, ["flagpool"] * 3),
        ((16, 1, 112, 112), 32, 7, 1, ["flagpool", MATRIX_PRODUCT, "flagpool"]),
        ((16, 1, 112, 112), 32, 7, 2, [MATRIX_PRODUCT, MATRIX_PRODUCT, "flagpool"]),
        ((16, 1, 112, 112), 64, 3, 2, [MATRIX_PRODUCT] * 3),
    ],
)
def test_who_runs_a_convolution_and_each_of_its_gradients(shape, multiplier, side, stride, outcomes):
    x = torch.empty(shape, memory_format=CL, requires_grad=True)
    weight = torch.empty(shape[1] * multiplier, 1, side, side, requires_grad=True)
    y = F.conv2d(x, weight, None, stride, side // 2, groups=shape[1])
    found = [who_ran("convolution")]
    for leaf in (x, weight):
        torch.autograd.grad(y, leaf, y.detach(), retain_graph=True)
        found.append(who_ran("convolution_backward"))
    assert found == outcomes


def test_a_large_convolution_runs_at_every_size():
    rng, weight = random.Random(0), torch.empty(1, 1, 17, 17)
    for _ in range(100):
        F.conv2d(torch.empty(1, 1, rng.randrange(560, 900), 1024), weight)
    assert who_ran("convolution") == "flagpool"


WINDOWS_BY_NUMBER = {
    "moving averages": lambda x, n: F.avg_pool1d(x, 20 + n, 1),
    "dilated maxima": lambda x, n: F.max_pool1d(x, 3, 1, dilation=1 + n, return_indices=True),
    "impulse responses": lambda x, n: F.conv1d(x, torch.empty(x.size(1), 1, 20 + n), padding=n, groups=x.size(1)),
    "dilated filters": lambda x, n: F.conv1d(x, torch.empty(x.size(1), 1, 9), dilation=1 + n, groups=x.size(1)),
}


@pytest.mark.parametrize("name", WINDOWS_BY_NUMBER)
def test_ever_new_windows_fall_back_after_the_first_ones_which_stay(name):
    call, x = WINDOWS_BY_NUMBER[name], torch.empty(64, 2, 5000)
    for number in range(WINDOWS):
        call(x, number)
    (operator,) = flagpool.report()
    assert who_ran(operator) == "flagpool"
    for number in range(WINDOWS, WINDOWS + 8):
        call(x, number)
    assert who_ran(operator) == NEW_WINDOW
    call(torch.empty(100, 2, 6000), 3)
    call(torch.empty(64, 3, 5000), WINDOWS)
    assert who_ran(operator) == "flagpool"


def test_deterministic_mode_runs_every_pool(request):
    use_up_the_small_calls(pool := lambda x: F.avg_pool3d(x, 2), dims=3)
    both_ways(pool, x := torch.empty(1, 2, 6, 6, 6))
    assert who_ran("avg_pool3d_backward") == SMALL_POOL
    request.getfixturevalue("deterministic")
    both_ways(pool, x)
    assert who_ran("avg_pool3d_backward") == "flagpool"


WRONG_ON_CUDA = {
    "padded channels-last": (lambda x: F.avg_pool2d(x, 3, 1, 1), lambda n: torch.empty(2, 4, 6, n, memory_format=CL)),
    "rounded after each term": (lambda x: F.avg_pool2d(x, 3, 1), lambda n: torch.empty(4, 8, 7, n, dtype=torch.half)),
    "long rows": (lambda x: F.adaptive_avg_pool1d(x, 100), lambda n: torch.empty(2, 44100 + n, 8).transpose(1, 2)),
    "a lone channel": (lambda x: F.adaptive_avg_pool2d(x, 2), lambda n: torch.empty(1, 3, 6, n).transpose(0, 1)),
}


@pytest.mark.parametrize("name", WRONG_ON_CUDA)
def test_a_backward_that_aten_gets_wrong_or_refuses_never_falls_back(name):
    pool, image = WRONG_ON_CUDA[name]
    for number in range(SMALL_POOLS + 8):
        both_ways(pool, image(8 + number))
    assert who_ran(list(flagpool.report())[1]) == "flagpool"


def test_what_only_flagpool_can_give_never_falls_back():
    use_up_the_small_calls(lambda x: F.avg_pool3d(x, 2), dims=3)
    x = torch.empty(1, 2, 6, 6, 6, memory_format=torch.channels_last_3d)
    assert flagpool.functional.avg_pool3d(x, 2).stride(1) == 1
    with flagpool.enable(keep_layout=True):
        assert F.avg_pool3d(x, 2).stride(1) == 1
    assert who_ran("avg_pool3d") == "flagpool"


def test_a_gradient_that_aten_would_read_out_of_bounds_still_raises():
    use_up_the_small_calls(pool := lambda x: F.adaptive_avg_pool2d(x, 2))
    both_ways(pool, x := torch.empty(3, 2, 6, 6))
    with pytest.raises(RuntimeError, match="expected grad_output"):
        torch.ops.aten._adaptive_avg_pool2d_backward(torch.empty(2, 2, 2, 2), x)
