import random
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.profiler import DeviceType

import flagpool
from benchmark.workloads import Workload
from flagpool._compare import repeating
from flagpool._compare.comparison import Comparison, Forecast, Row
from flagpool._compare.repeating import Times
from flagpool._compare.step import Sighting, Work, filled, from_events, profiled, seconds
from flagpool._torch.stock import outline
from tests.cases import DEVICE, placed, succeeds


def test_compare_lists_each_distinct_call_and_leaves_everything_as_it_was(deterministic):
    steps = []

    def step():
        steps.append((torch.rand(1, device=DEVICE), random.random(), numpy.random.rand()))
        x = placed(torch.randn(1, 4, 6, 6), "channels_last").requires_grad_()
        (F.max_pool2d(x, 2).sum() + F.max_pool2d(x, 2).sum() + F.adaptive_avg_pool2d(x[..., :2], 1).sum()).backward()
        F.avg_pool2d(x[:, :1, :2, :2].detach(), 2, divisor_override=2**32 + 1)

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[2]
        return flagpool.is_enabled(), str(flagpool.report()), generators

    with flagpool.enable():
        F.avg_pool2d(torch.ones(1, 2, 2, device=DEVICE), 2)
    before = state()
    heading, *lines = str(flagpool.compare(step)).splitlines()
    assert (len(steps), state()) == (1, before)
    assert torch.equal(torch.rand(1, device=DEVICE), steps[0][0])
    assert torch.are_deterministic_algorithms_enabled()

    rows = {line.split()[0]: line.split() for line in lines}
    assert heading.split()[:6] == ["operator", "shape", "layout", "dtype", "arguments", "count"]
    assert rows["max_pool2d_with_indices"][1:6] == ["1x4x6x6", "channels-last", "float32", "2x2", "2"]
    assert {"max_pool2d_with_indices_backward", "_adaptive_avg_pool2d"} <= set(rows)
    assert " ".join(rows["avg_pool2d"]).endswith("a divisor beyond 32 bits")
    if DEVICE == "cuda":
        assert all(float(cell) > 0 for cell in rows["max_pool2d_with_indices"][6:9])
        assert any(line.startswith("Pools and filters take") for line in lines)
        assert lines[-1].startswith("The step will be")
    else:
        assert lines[-1].startswith("Nothing was timed")


def test_stock_is_timed_on_the_recorded_strides_unless_they_would_crash_it():
    lone_channel = torch.empty(1, 4, 5, 6).transpose(0, 1)
    assert repeating._filled(outline(lone_channel)).stride() == (30, 30, 6, 1)
    for x in (torch.empty(4, 5, 6, 1).permute(0, 3, 1, 2), torch.empty(2, 3, 8, 8)[..., ::2], torch.empty(3, 5, 6)):
        assert repeating._filled(outline(x)).stride() == x.stride()


def test_a_step_that_raises_leaves_everything_as_it_was():
    with pytest.raises(ZeroDivisionError):
        flagpool.compare(lambda: F.avg_pool2d(torch.ones(1, 2, 2, device=DEVICE), 2).item() / 0)
    assert (flagpool.is_enabled(), len(flagpool.report())) == (False, 0)


def test_without_a_gpu_it_lists_the_calls_largest_first():
    program = """
import torch, flagpool, torch.nn.functional as F
print(flagpool.compare(lambda: F.avg_pool3d(F.max_pool3d(torch.ones(1, 1, 8, 8, 8), 2), 2)), flagpool.is_enabled())
"""
    _, first, second, last = succeeds("-c", program, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="").splitlines()
    assert (first.split()[:2], second.split()[:2]) == (
        ["max_pool3d_with_indices", "1x1x8x8x8"],
        ["avg_pool3d", "1x1x4x4x4"],
    )
    assert "GPU" in last
    assert last.endswith(" False")


def test_calls_that_differ_only_in_size_share_a_row():
    images = [torch.ones(1, 2, side, 4, device=DEVICE) for side in (4, 6, 6, 8)]
    _, row, *_ = str(flagpool.compare(lambda: [F.avg_pool2d(x, 2) for x in images])).splitlines()
    assert row.split()[:6] == ["avg_pool2d", "1x2x(4-8)x4", "contiguous", "float32", "2x2", "4"]


MS = 1e-3
CALL = Workload("avg_pool2d", [8, 8, 64, 64], {"kernel_size": 2}).call("forward")
POOL = Sighting(0, (CALL, None))


def compared(step, planning):
    """The pool takes the GPU 5 ms on stock, and 1 ms on flagpool."""
    forecast = Forecast(Work(0, 5 * MS), *[Work(planning, MS)] * 2)
    comparison = Comparison([Row({CALL: 1}, None, Times(5 * MS, MS, MS), {CALL: forecast})], None)
    comparison.of_a_step(step, preparing=2.0 - 1e-9)
    return comparison


@pytest.mark.parametrize(
    ("step", "planning", "last_line"),
    [
        ([POOL, Work(MS, 5 * MS)], 0, ("1.67x as fast (4.00 ms faster)", "repaid in 500 steps")),
        ([POOL, Work(3 * MS, 5 * MS)], 0, ("1.25x as fast (2.00 ms faster)", "repaid in 1,000 steps")),
        ([POOL, Work(19 * MS, MS)], 0, ("about as fast", "never repaid")),
        ([POOL, Work(19 * MS, MS)], 5 * MS, ("0.80x as fast (5.00 ms slower)", "never repaid")),
        ([Work(0, 5 * MS), POOL], 5 * MS, ("1.67x as fast (4.00 ms faster)", "repaid in 500 steps")),
        ([Work(0, 5 * MS, is_awaited=True), POOL], 5 * MS, ("0.91x as fast (1.00 ms slower)", "never repaid")),
    ],
    ids=[
        "bound by the GPU",
        "and then by the host",
        "bound by the host",
        "which has to plan",
        "planning behind queued work",
        "but not after a wait",
    ],
)
def test_the_last_line_counts_the_host(step, planning, last_line):
    *_, share, last = str(compared(step, planning)).splitlines()
    on_stock = max(10 * MS, sum(work.host for work in step if work != POOL) + MS)
    assert share.startswith(f"Pools and filters take 5.00 ms, {5 * MS / on_stock:.0%}")
    assert share.endswith(f"saves the GPU 4.00 ms, and costs the host {planning / MS:.2f} ms.")
    assert last == "The step will be {}, and the 2.0 s of compiling are {}.".format(*last_line)


def test_with_no_profile_the_step_is_just_its_calls():
    assert compared(None, planning=0).speed_up == pytest.approx(5)


def event(name, number, start, end, where=DeviceType.CPU):
    span = SimpleNamespace(start=start, end=end)
    return SimpleNamespace(name=name, id=number, time_range=span, device_type=where, is_user_annotation=False)


def opening(end):
    return [event("cudaDeviceSynchronize", 0, -3000, -2990), event("cudaDeviceSynchronize", 1, 0, end)]


@pytest.mark.gpu
def test_a_sighting_falls_between_the_launches_around_it():
    def order():
        x, sightings = torch.zeros(8, device="cuda"), []

        def step():
            for call in range(4):
                x.neg_()
                time.sleep(1e-3)
                sightings.append(Sighting(time.perf_counter(), call))
                time.sleep(1e-3)

        return [type(each) for each in profiled(step, sightings)[:8]]

    assert any(order() == [Work, Sighting] * 4 for _ in range(3))  # a busy host can delay the reading of the clock


def test_a_graph_counts_with_all_its_kernels():
    kernels = [("relu", 20, 50), ("relu", 40, 60), ("flagpool_mean_gather", 70, 80)]
    events = [*opening(5), event("cudaGraphLaunch", 2, 10, 15)]
    (work,) = from_events(events + [event(name, 2, *span, DeviceType.CUDA) for name, *span in kernels], [])
    assert work.gpu == pytest.approx(50e-6)


def test_a_profile_leaves_out_what_the_recording_cost_and_what_happens_only_once():
    launches = {110: "relu", 120: "relu", 400: "flagpool_mean_gather", 460: "relu", 470: "relu", 9000: "cudnn"}
    events = [*opening(100), event("cudaStreamSynchronize", 2, 9010, 9020)]
    for at, name in launches.items():
        events += [event("cudaLaunchKernel", at, at, at + 2), event(name, at, at + 3, at + 8, DeviceType.CUDA)]
    works = filled(from_events(events, [Sighting(330e-6, "pool")]), {"pool": Work(7e-6, 20e-6)})
    in_microseconds = [(round(it.host * 1e6), round(it.gpu * 1e6), it.is_awaited) for it in works]
    assert in_microseconds == [(10, 5, 0), (10, 5, 0), (7, 20, 0), (0, 5, 0), (10, 5, 0), (40, 5, 0), (0, 0, 1)]
    assert seconds(works) == pytest.approx(82e-6)
