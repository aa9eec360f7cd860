"""Convolutions that mix no channels, by every way through the kernels, and seeded random ones."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import flagpool
from benchmark.filters import weights_of
from flagpool._problem.reductions import SEPARABLE
from flagpool._runtime import executable
from tests.cases import DEVICE, DTYPES, assert_ran, instrumented, succeeds
from tests.choosers import features, preferring
from tests.filters import Filter, check
from tests.paths import FILTERS


@pytest.mark.parametrize("name", FILTERS)
def test_path(name):
    case = FILTERS[name]
    plans = check(case)
    assert set(case.wants) - {"separable_passes", "separable", "copy_first"} <= set().union(
        *(features(one_pass) for plan in plans for one_pass in plan.passes)
    )
    separable = [each.problem.reduction == SEPARABLE for each in plans[0].passes[1:]].count(True)
    assert (separable > 1, separable > 0) == ("separable_passes" in case.wants, "separable" in case.wants)
    check(replace(case, weights=f"{case.weights} special", int64_index=True, seed=len(name)))


@pytest.mark.parametrize(
    ("weights", "dtype", "is_separable"),
    [
        ("box", "float16", True),
        ("gaussian", "float32", True),
        ("separable", "float32", True),
        ("narrow", "float32", False),  # its corners have underflowed, and its lines have not
        ("tent", "float32", True),
        ("tent", "bfloat16", True),
        ("separable", "float64", True),
        ("gaussian", "bfloat16", False),  # it was rounded after the product
        ("separable nearly", "float32", False),
        ("random", "float32", False),
        ("box special", "float32", False),
    ],
)
def test_weights_that_separate_are_told_from_those_that_do_not(weights, dtype, is_separable, monkeypatch):
    def kept(*args):
        made.append(empty(*args))
        return made[-1]

    made, empty = [], executable.allocator(torch.device(DEVICE))
    monkeypatch.setattr(executable, "allocator", lambda device: kept)
    case = Filter(
        (1, 40, 5, 9), (5, 9), weights=weights, dtype=dtype, options={"padding": 1}, wants=("separable",), seed=1399
    )
    with instrumented(case.chooser, guarded=False), flagpool.enable():
        case.convolve(*case.placed(*case.tensors()))
    assert_ran("convolution")
    assert made[-1][:128].any().item() != is_separable


def both_exactly(x, weight):
    """Return the result and the gradient of separable passes, and those of float64, which are exact for integers."""

    def both_ways(x, weight):
        y = getattr(F, f"conv{x.dim() - 2}d")(x := x.detach().requires_grad_(), weight, padding=2)
        return y.detach(), torch.autograd.grad(y, x, x.detach()[(..., *map(slice, y.shape[2:]))])[0]

    with instrumented(preferring("separable")) as plans, flagpool.enable():
        ours = both_ways(x.to(DEVICE), weight.to(DEVICE))
    assert [plan.passes[0].strategy for plan in plans] == ["separability"] * 2
    return [each.cpu().double() for each in ours], both_ways(x.double(), weight.double())


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("line", [[1, 2, 3, 2, 1], [1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16], [3, 0, -5, 7, 3]], ids=str)
def test_integer_weights_on_integers_are_exact(line, dims):
    weight = functools.reduce(lambda a, b: a[..., None] * b, [torch.tensor(line, dtype=torch.float32)] * dims)
    x = torch.randint(-255, 256, (1, 1, 5, 6, 8)[: 2 + dims]).float()
    torch.testing.assert_close(*both_exactly(x, weight[None, None]), rtol=0, atol=0)


def test_a_weight_that_has_underflowed_to_zero_still_makes_nan_of_an_infinity():
    weight, x = weights_of("narrow", 1, (5, 7)).float(), torch.zeros(1, 1, 9, 15)
    x[..., 4, 7] = math.inf
    ours, exact = both_exactly(x, weight)
    assert exact[0].isnan().any()
    torch.testing.assert_close(ours, exact, equal_nan=True)


def draw(seed):
    rng, grown = random.Random(seed), 3 if DEVICE == "cuda" else 1
    dims = rng.choice([1, 2, 2, 2, 3])
    kernel = [rng.choice({1: [2, 3, 4, 9, 30], 2: [1, 2, 3, 3, 4, 5, 7], 3: [1, 2, 3, 3]}[dims]) for _ in range(dims)]
    kernel[-1] = max(kernel[-1], 2)
    stride, dilation = ([rng.choice(values) for _ in kernel] for values in ([1] * 5 + [2, 2, 3, 9], [1] * 5 + [2, 3]))
    padding = [rng.choice([0, k // 2, k // 2, k + 1]) for k in kernel]
    spatial = [
        d * (k - 1) + rng.randint(1, grown * {1: 40, 2: 8, 3: 3}[dims]) for k, d in zip(kernel, dilation, strict=True)
    ]
    spatial[-1] += -spatial[-1] % rng.choice([1, 4, 8])
    layouts = (
        ["contiguous"] * 3 + ["sliced", {"permute": rng.sample(range(dims + 2), dims + 2)}] + ["channels_last"] * 2
    )
    options, transposed = {"stride": stride, "padding": padding, "dilation": dilation}, rng.random() < 0.3
    if transposed:  # from the output of that convolution
        axes = list(zip(spatial, kernel, stride, padding, dilation, strict=True))
        spatial = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        options["output_padding"] = [max((n + 2 * p - d * (k - 1) - 1) % s, rng.randrange(d)) for n, k, s, p, d in axes]
    return Filter(
        (rng.randint(1, 2), rng.choice([1, 1, 2, 3, 4, 8, 18]), *spatial),
        tuple(kernel),
        options,
        transposed=transposed,
        trained=rng.random() < 0.7,
        weights=rng.choice(["random", "box", "gaussian", "separable", "separable"])
        + (" special" if rng.random() < 0.2 else ""),
        multiplier=rng.choice([1, 1, 1, 1, 2, 3, 4, 8]),
        weight_layout=rng.choice([*layouts, "shared", "shared"]),
        bias=rng.random() < 0.3,
        layout=rng.choice(layouts),
        gradient=rng.choice([*layouts, "expanded"]),
        dtype=rng.choice([*DTYPES, "float32"]),
        special=rng.random() < 0.5,
        offset=rng.choice([0] * 6 + [1]),
        wants=rng.choice([None, (), ("separable",), "any", "any", "any"]),
        int64_index=rng.random() < 0.1,
        seed=seed,
    )


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--cases") or (150 if DEVICE == "cuda" else 40)))


@pytest.mark.sampled(2)
def test_random(seed):
    check(draw(seed))


def test_sums_that_llvm_would_abort_on_compile():
    program = """
from benchmark.filters import Filter
from flagpool._ops.contract import describe
from flagpool._runtime.build import Target, build
from flagpool._schedule.device import H100
from flagpool._schedule.plan import plan

strided = Filter([8, 512, 16, 16, 16], [3] * 3, [1] * 3, stride=2, multiplier=2, dtype="float16")
for kernel in plan(describe(strided.call("backward"))[0], H100).kernels:
    print(build(kernel, Target("cuda", 90, 32)).name)
"""
    assert "flagpool_filter_grad_gather" in succeeds("-c", program, TRITON_INTERPRET=None)
