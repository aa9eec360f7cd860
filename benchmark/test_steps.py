"""Whole training steps with fused Adam, stock against flagpool. The losses must agree."""

import functools
import statistics
import time

import pytest
import torch
import torch.nn.functional as F

import flagpool
from benchmark import timing
from examples import registration, ssim


def classifier(model, shape):
    model, x = model.cuda(), torch.randn(shape, device="cuda")
    labels = torch.randint(400, shape[:1], device="cuda")

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(model(x), labels)

    return list(model.parameters()), loss


def s3d():
    return classifier(pytest.importorskip("torchvision").models.video.s3d(), (8, 3, 64, 224, 224))


def poolformer():
    return classifier(pytest.importorskip("timm").create_model("poolformer_s12"), (128, 3, 224, 224))


PROGRAMS = {  # with the learning rate, and how closely the losses must agree
    "registration, local NCC": (registration.problem, 1e-3, 1e-3),
    "3D SSIM fit": (ssim.problem, 1e-2, 1e-3),
    "S3D": (s3d, 1e-5, 3e-2),
    "PoolFormer-S12": (poolformer, 1e-5, 3e-2),
}


def train(problem, rate, steps=12):
    """The losses, the median milliseconds of a step after the first three, and those for which the GPU is busy."""
    torch.manual_seed(0)
    parameters, loss = problem()
    optimizer, losses, times = torch.optim.Adam(parameters, lr=rate, fused=True), [], []

    def step():
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()

    for _ in range(steps):
        if timing.THROTTLE.is_on():
            timing.THROTTLE.wait()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    busy = timing.without_the_host(step)
    return [value.item() for value in losses], round(statistics.median(times[3:]) * 1e3, 2), round(busy * 1e3, 2)


@pytest.mark.parametrize("name", PROGRAMS)
def test_step(record, name):
    problem, rate, tolerance = PROGRAMS[name]
    run = functools.partial(train, problem, rate)
    stock_losses, stock, _ = run()
    flagpool.report(reset=True)
    with flagpool.enable():
        losses, ours, busy = run()
    assert flagpool.report()
    assert not any(calls.handed_back for calls in flagpool.report().values())
    assert losses == pytest.approx(stock_losses, rel=tolerance)
    row = {"PyTorch ms": stock, "flagpool ms": ours, "speed-up": round(stock / ours, 2), "flagpool GPU ms": busy}
    record({"table": "steps", "program": name, **row})
