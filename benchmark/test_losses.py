"""Losses that write their windows as convolutions, with their gradient. The libraries are unmodified."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import flagpool
from benchmark import losses, timing
from flagpool._runtime import rule

ATEN_SETTINGS = {"cudnn.benchmark": {"benchmark": True}, "no TF32": {"allow_tf32": False}}


@pytest.fixture(scope="module")
def other_process():
    """Return a pool of one process, in which to time cuDNN's other settings."""
    # PyTorch keeps its first choice of a kernel for each call, and `cudnn.benchmark` does not revisit that.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def _ms_with(flags, name):
    """Return the milliseconds that a loss and its gradient take PyTorch with these settings of cuDNN."""
    make, shape, _ = losses.LOSSES[name]
    step = functools.partial(losses.gradient, make(), *losses.pair(shape, "cuda"))
    with torch.backends.cudnn.flags(enabled=True, **flags):
        step()
        seconds = timing.wall(step, turns=1)
        seconds = seconds if seconds > 0.2 else timing.wall(step, turns=11)
    torch.cuda.empty_cache()
    return round(seconds * 1e3, 2)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_loss(record, pytestconfig, other_process, name):
    make, shape, _ = losses.LOSSES[name]
    loss, (x, y) = make(), losses.pair(shape, "cuda")
    step = functools.partial(losses.gradient, loss, x, y)
    flagpool.report(reset=True)
    with flagpool.enable():
        step()
    assert [calls.ran > 0 for calls in flagpool.report().values()] == [True] * 2
    if timing.wall(step, turns=1) > 0.2:  # there is no need to take turns, and no time
        aten, ours = timing.wall(step, turns=1), flagpool.enable()(timing.wall)(step, turns=21)
        speed_up = aten / ours
    else:
        aten, ours, speed_up = timing.paired(step, step, 21, flagpool.enable)
    row = {"PyTorch ms": round(aten * 1e3, 2), "flagpool ms": round(ours * 1e3, 2), "speed-up": round(speed_up, 2)}
    for title, flags in ATEN_SETTINGS.items() if "cudnn" in pytestconfig.getoption("--peers") else ():
        row[f"ms with {title}"] = other_process.submit(_ms_with, flags, name).result()

    # PyTorch's float64 would take minutes over whole volumes.
    small = losses.pair([*shape[:2], *(min(side, 32) for side in shape[2:])], "cuda")
    theirs = losses.error(losses.gradient(loss, *small), loss, *small)
    flagpool.report(reset=True)
    with mock.patch.object(rule, "LARGE", 0), flagpool.enable():  # or calls this small would be PyTorch's
        gradient = losses.gradient(loss, *small)
    assert [calls.ran > 0 and not calls.handed_back for calls in flagpool.report().values()] == [True] * 2
    error = losses.error(gradient, loss, *small)
    assert error < 1e-3
    record({"table": "losses", "loss": name, **row, "PyTorch's error": f"{theirs:.0e}", "flagpool's": f"{error:.0e}"})
