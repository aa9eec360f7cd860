"""What every plan must be: quick to make, quick to compile, legal, and modest with memory."""

import gc
import math
import random
import time

import pytest

from benchmark import workloads
from benchmark.workloads import Workload
from flagpool._lowering.schedule import ONE_CELL, PLAIN, AxisSchedule, Schedule
from flagpool._ops.contract import describe
from flagpool._problem.operands import DST
from flagpool._problem.reductions import MAX, MEAN
from flagpool._schedule import choose, single
from flagpool._schedule.device import H100, Device
from flagpool._schedule.plan import plan
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.traversals import shared
from flagpool._schedule.traversals.scatter import Scatter
from flagpool._schedule.traversals.shared import Shared
from flagpool._schedule.traversals.slide import Slide
from flagpool._schedule.traversals.walk import Walk
from flagpool._schedule.validate import IllegalSchedule
from tests.cases import specs

MI300 = Device(304, 64, 4 * 2**20, 5300)


def problems_of(workload):
    return [describe(workload.call(direction))[0] for direction in workload.directions]


def plans_of(workload, device=H100):
    return [plan(problem, device) for problem in problems_of(workload)]


def small_clips():
    rng = random.Random(1)
    return [(2, 16, rng.randint(8, 40), rng.randint(14, 64), rng.randint(14, 64)) for _ in range(200)]


def single_volumes():
    rng = random.Random(2)
    return [(1, 1, rng.randint(20, 160), rng.randint(60, 260), rng.randint(60, 260)) for _ in range(200)]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shapes", [single_volumes, workloads.scan_shapes, small_clips])
@pytest.mark.sampled(6)
def test_200_input_sizes_need_at_most_40_kernels(shapes, dtype):
    calls = (
        ("avg_pool3d", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("adaptive_avg_pool3d", {"output_size": (4, 7, 7)}),
    )
    plans = [
        each
        for shape in shapes()
        for op, kwargs in calls
        for each in plans_of(Workload(op, shape, kwargs, dtype=dtype))
    ]
    assert len(set(specs(plans))) <= 40


def random_workloads(count, times=1):
    """Of any size, unlike those that can be run."""
    rng = random.Random(times)
    sides = [1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 24, 31, 32, 33, 56, 100, 128, 257, 1024]
    for _ in range(count):
        is_max, adaptive, dims = rng.random() < 0.4, rng.random() < 0.4, rng.choice([1, 2, 2, 3, 3])
        spatial = [side * rng.choice([1, times]) for side in rng.choices(sides, k=dims)]
        if adaptive:
            kwargs = {"output_size": [rng.choice([1, size, rng.choice(sides[:14]) * times]) for size in spatial]}
        else:
            lengths = [
                rng.choice([rng.choice(sides[:5]), rng.choice(sides) * times, size - rng.randint(1, 15)])
                for size in spatial
            ]
            kernel = [min(max(length, 1), size) for length, size in zip(lengths, spatial, strict=True)]
            kwargs = {"kernel_size": kernel, "stride": [rng.choice([1, 1, 2, 3, 8, k]) for k in kernel]}
            kwargs |= {"padding": [rng.choice([0, k // 2]) for k in kernel], "ceil_mode": rng.random() < 0.5}
            dilation = [rng.choice([1, 1, 2]) if 2 * k < n else 1 for k, n in zip(kernel, spatial, strict=True)]
            kwargs |= (
                {"dilation": dilation, "return_indices": rng.random() < 0.3}
                if is_max
                else {"count_include_pad": rng.random() < 0.5}
            )
        shape = (rng.choice([1, 2, 64]), rng.choice([1, 3, 4, 24, 64, 124]), *spatial)
        layout = rng.choice(["contiguous", "channels_last", {"permute": rng.sample(range(dims + 2), dims + 2)}])
        op = f"{'adaptive_' * adaptive}{'max' if is_max else 'avg'}_pool{dims}d"
        if math.prod(shape) < 2**36:
            yield Workload(op, shape, kwargs, layout, rng.choice(["float16", "float32", "float64"]))


@pytest.mark.parametrize(("device", "count"), [(H100, 600), (MI300, 100)], ids=["H100", "MI300"])
def test_no_window_unrolls_without_bound_and_buffers_stay_small(device, count):
    for workload in random_workloads(count):
        for problem in problems_of(workload):
            made = plan(problem, device)
            for spec in specs([made]):
                loads = math.prod(map(len, spec.memory.loads.offsets))
                terms = sum(len(group) for stage in spec.block.stages for group in stage.groups if len(group) > 1)
                assert loads <= 48, workload
                assert terms <= 400, workload
                assert loads * terms <= 25_000, workload  # compile time follows the product
                assert spec.tile.warps * device.warp_size <= min(max(spec.tile.height * spec.tile.width, 64), 1024), (
                    workload
                )
            largest = max(problem.inputs, problem.outputs) * max(problem.itemsize(DST), 4)
            assert made.scratch_bytes <= 2 * largest + 2048, workload  # each buffer is rounded up


def test_no_plan_takes_over_50_ms_or_20_usual_ones():
    def seconds(problem):
        single.best.cache_clear()
        start = time.thread_time()
        plan(problem, H100)
        return time.thread_time() - start

    quadratic_once = Workload("avg_pool1d", (1, 1, 16000), {"kernel_size": 15985, "stride": 1})
    usual = problems_of(Workload("max_pool2d", (256, 64, 112, 112), {"kernel_size": 3, "stride": 2, "padding": 1}))[0]
    gc.disable()
    try:
        for workload in (quadratic_once, *random_workloads(300, times=10)):
            for problem in problems_of(workload):
                times = (seconds(problem) for _ in range(3))  # a shared CPU has slow moments, and slow hours
                assert any(each < 0.05 or each < 20 * seconds(usual) for each in times), workload
    finally:
        gc.enable()


def test_the_stride_of_a_lone_cell_bears_on_no_choice():
    def schedules(shape, strides):
        call = Workload("avg_pool2d", shape, {"kernel_size": shape[2:]}, dtype="float16").call("backward")
        problem, _ = describe(call._replace(grad_output=call.grad_output._replace(strides=strides)))
        return [each.schedule for each in plan(problem, H100).passes]

    # The gradients of the two layouts differ only in such strides.
    for shape in ((256, 2048, 7, 7), (64, 960, 13, 13), (32, 96, 56, 56)):
        assert schedules(shape, (shape[1], 1, shape[1], shape[1])) == schedules(shape, (shape[1], 1, 1, 1))


@pytest.mark.parametrize("shape", [(64, 8, 91, 17, 17), (8, 6, 1, 513, 513), (2, 3, 192, 192, 192)], ids=str)
def test_a_global_average_reads_a_few_innermost_channels_together(shape):
    forward, _ = plans_of(Workload("adaptive_avg_pool3d", shape, {"output_size": 1}, "channels_last"))
    first = forward.passes[0]
    assert first.problem.axes[first.schedule.plane_axis].strides.src == 1
    assert first.schedule.planes >= shape[1]


def test_a_window_far_longer_than_its_input_needs_no_large_buffer():
    workload = Workload(
        "avg_pool1d", (8192, 16, 40), {"kernel_size": 1024, "stride": 1, "padding": 512}, dtype="float16"
    )
    assert [made.scratch_bytes for made in plans_of(workload)] == [0, 0]


@pytest.mark.parametrize("op", ["avg_pool3d", "max_pool3d"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("size", [(96, 96, 96), (91, 109, 91)], ids=str)
def test_a_sliding_window_costs_far_less_than_its_cells(op, size, layout):
    def estimates(side):
        workload = Workload(op, (1, 16, *size), {"kernel_size": side, "stride": 1, "padding": side // 2}, layout)
        return [choose.choose(problem, H100).seconds for problem in problems_of(workload)]

    for short, long in zip(estimates(7), estimates(31), strict=True):  # with 87 times the cells
        assert long < 31 / 7 * short


@pytest.mark.parametrize("name", ["s3d-inception-max", "s3d-inception-max+cl", "large-k3s1+cl", "hard-56"])
@pytest.mark.parametrize("device", [H100, H100._replace(gigabytes_per_second=4800)], ids=["H100", "faster memory"])
def test_the_search_finds_a_walk_that_only_a_smaller_block_has_room_for(name, device):
    for problem in problems_of(workloads.named(name)):
        assert choose.choose(problem, device).seconds < 1.05 * choose.candidates(problem, device)[0].seconds


@pytest.mark.parametrize(
    ("op", "shape", "side", "order"),
    [("avg_pool2d", [64, 2, 256, 256], 2, [0, 2, 3, 1]), ("max_pool3d", [32, 48, 45, 28, 28], 8, [0, 2, 4, 1, 3])],
)
def test_a_permuted_input_is_read_along_its_memory(op, shape, side, order):
    """Threads along the result's rows would each use a few bytes of a sector, and take up to four times as long."""
    workload = workloads.Workload(op, shape, {"kernel_size": side}, {"permute": order})
    first = choose.choose(next(iter(problems_of(workload))), H100).passes[0]
    assert first.schedule.neighbours or first.problem.axes[-1].strides.src == 1


SLIDING = Workload("max_pool2d", (1, 2, 9, 12), {"kernel_size": 3, "stride": 1, "padding": 1})
LOOPED = (PLAIN, ONE_CELL, ONE_CELL)


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (Schedule((PLAIN, PLAIN)), "each axis"),
        (Schedule(LOOPED, rows=96), "powers of two"),
        (Schedule(LOOPED, plane_axis=1, planes=2), "untouched axis"),
        (Schedule((PLAIN, PLAIN, AxisSchedule(8)), vector=8), "not aligned"),
        (Schedule((PLAIN, PLAIN, AxisSchedule(2)), vector=4), "start on a vector"),
        (Schedule((PLAIN, AxisSchedule(2, 2), PLAIN)), "tell their windows apart"),
        (Schedule(LOOPED, traversal=Walk(4)), "takes no loop"),
        (Schedule((PLAIN, AxisSchedule(4, 2), PLAIN), traversal=Slide()), "a cell in common"),
        (Schedule(LOOPED, sharing=Shared(1), rows=16), "fit in a tile"),
        (Schedule(LOOPED, traversal=Scatter(64)), "a scatter routes"),
    ],
)
def test_an_illegal_schedule_raises(schedule, fault):
    with (
        choose.overridden(lambda problem, _: Candidate(0, "", (Pass("", problem, schedule),))),
        pytest.raises(IllegalSchedule, match=fault),
    ):
        plans_of(SLIDING)


@pytest.mark.parametrize("reduction", [MEAN, MAX], ids=lambda it: it.name)
def test_the_rounds_of_an_exchange_bring_a_whole_window(reduction):
    for taps in range(2, 300):
        run, ends = [0], []
        for each in shared.rounds_for(taps, reduction):
            fetched = [[tap + shift for tap in run] for shift in each.shifts]
            ends += fetched.pop() if each.fetches_an_end else []
            run = sum(fetched, run)
        in_order = list(dict.fromkeys(run + ends))  # a maximum may meet a cell twice, but must meet them in order
        assert (in_order if reduction.selects else sorted(run + ends)) == list(range(taps))
