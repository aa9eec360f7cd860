"""PyTorch's own samples and error inputs, from the installed torch. The interpreter runs a few of each."""

import contextlib
import functools
import importlib.util
import math
import random
import sys
import unittest
from unittest import mock

import pytest
import torch

import flagpool
from flagpool._runtime import rule
from tests.cases import DEVICE, DTYPES, assert_rounded_once, instrumented
from tests.choosers import preferring

PARTS = 4 if DEVICE == "cuda" else 1  # so that parallel workers can share an operator's compiles
each_op = pytest.mark.parametrize("name", flagpool.functional.__all__)
each_part = pytest.mark.parametrize("part", range(PARTS))


@pytest.fixture(autouse=True)
def _every_sample_is_taken(every_call_is_large, monkeypatch):
    """Lift the rule's limits, since an operator has hundreds of small samples, with as many windows."""
    monkeypatch.setattr(rule, "WINDOWS", math.inf)


@functools.cache
def opinfo(name):
    # PyTorch's test helpers import expecttest, which their samples do not use.
    if "expecttest" not in sys.modules and importlib.util.find_spec("expecttest") is None:
        sys.modules["expecttest"] = mock.Mock(TestCase=unittest.TestCase)
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return next(op for op in op_db if op.name == f"nn.functional.{name}")


def samples(name, dtype, part, few):
    every = list(opinfo(name).sample_inputs(DEVICE, dtype, requires_grad=True))
    if DEVICE == "cuda":
        return every[len(every) * part // PARTS : len(every) * (part + 1) // PARTS]  # neighbours share kernels
    small = [sample for sample in every if 0 < sample.input.numel() <= 1500] or every[:1]
    return random.Random(str(dtype)).sample(small, min(few, len(small)))


def pooled(name, sample, x):
    results = opinfo(name).op(x, *sample.args, **sample.kwargs)
    return results if isinstance(results, tuple) else (results, None)


def assert_kernels_ran():
    calls = flagpool.report().values()
    assert sum(entry.ran for entry in calls)
    assert {reason for entry in calls for reason in entry.handed_back} <= {"an output size of 0"}


@each_part
@pytest.mark.parametrize("dtype", DTYPES)
@each_op
@pytest.mark.sampled(5)
def test_samples(name, dtype, part):
    chosen = samples(name, getattr(torch, dtype), part, few=1)
    for i, sample in enumerate(chosen):
        is_forced = DEVICE == "cpu" or i % 50 == 0  # as planned, nearly all would take the one tiny kernel
        exact_x = sample.input.detach().cpu().double().requires_grad_()
        exact_y, exact_indices = pooled(name, sample, exact_x)
        with instrumented(preferring()) if is_forced else contextlib.nullcontext(), flagpool.enable():
            y, indices = pooled(name, sample, sample.input)
            gradient = torch.randn_like(y)
            (dx,) = torch.autograd.grad(y, sample.input, gradient)
        assert indices is None or torch.equal(indices.cpu(), exact_indices)
        assert_rounded_once(y.detach(), exact_y.detach(), torch.tensor(9.0))
        assert_rounded_once(dx, torch.autograd.grad(exact_y, exact_x, gradient.cpu().double())[0], torch.tensor(9.0))
    if any(sample.input.numel() for sample in chosen):
        assert_kernels_ran()


@each_part
@each_op
@pytest.mark.sampled(5)
def test_gradcheck_and_gradgradcheck(name, part):
    chosen = samples(name, torch.float64, part, few=1)
    with flagpool.enable():
        for sample in chosen:

            def function(x, sample=sample):
                return pooled(name, sample, x)[0]

            assert torch.autograd.gradcheck(function, sample.input, fast_mode=True, check_forward_ad=True)
            assert torch.autograd.gradgradcheck(function, sample.input, fast_mode=True)
    if any(sample.input.numel() for sample in chosen):
        assert_kernels_ran()


@each_op
def test_error_inputs(name):
    if opinfo(name).error_inputs_func is None:
        pytest.skip("PyTorch has no error inputs for it")
    for error in opinfo(name).error_inputs(DEVICE):
        with flagpool.enable(), pytest.raises(error.error_type, match=error.error_regex):
            pooled(name, error.sample_input, error.sample_input.input)
