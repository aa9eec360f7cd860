"""What every plan must be: quick to compile, legal, and modest with memory."""

import math
import random

import pytest

from benchmark import workloads
from benchmark.filters import Filter
from benchmark.workloads import Workload
from flagpool._lowering.schedule import ONE_ELEMENT, PLAIN, AxisSchedule, Schedule
from flagpool._ops.contract import describe
from flagpool._problem.operands import DST, SRC
from flagpool._problem.reductions import FILTER_GRAD, MAX, MEAN
from flagpool._problem.strides import dense_strides
from flagpool._schedule import choose
from flagpool._schedule.device import H100, Device
from flagpool._schedule.plan import plan
from flagpool._schedule.single import Candidate, Pass
from flagpool._schedule.traversals import exchange, walk
from flagpool._schedule.traversals.exchange import Exchange
from flagpool._schedule.traversals.scatter import Scatter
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


@pytest.mark.parametrize(("device", "count"), [(H100, 600), (MI300, 100)], ids=["H100", "MI300"])
def test_no_window_unrolls_without_bound_and_buffers_stay_small(device, count):
    for workload in workloads.of_any_size(count):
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


def test_the_stride_of_a_lone_element_bears_on_no_choice():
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


@pytest.mark.parametrize("name", ["project-excite-keep-w+cl", "project-excite-keep-d+cl", "cbam-global-max+cl"])
def test_a_large_reduction_over_innermost_channels_reads_whole_cache_lines(name):
    problem, _ = describe(workloads.named(name).call("forward"))
    (only,) = choose.choose(problem, H100).passes
    assert only.schedule.planes * problem.itemsize(SRC) == 128
    assert only.schedule.warps <= 16


@pytest.mark.parametrize(("depth", "is_walked"), [(12, False), (15, False), (40, True)])
def test_the_backward_of_a_max_is_not_walked_mostly_through_padding(depth, is_walked):
    pool = Workload("max_pool2d", (64, 1024, depth, 16), {"kernel_size": 11, "stride": 1})
    assert bool(walk.options(describe(pool.call("backward"))[0])) == is_walked


def test_a_window_far_longer_than_its_input_needs_no_large_buffer():
    workload = Workload(
        "avg_pool1d", (8192, 16, 40), {"kernel_size": 1024, "stride": 1, "padding": 512}, dtype="float16"
    )
    assert [made.scratch_bytes for made in plans_of(workload)] == [0, 0]


WALKS = ["s3d-inception-max", "s3d-inception-max+cl", "large-k3s1+cl", "hard-56"]
LONG_INNER_BLOCKS = ["convnext-3", "convnext-3+cl", "mednext-up"]  # of their weight gradients


@pytest.mark.parametrize("name", WALKS + LONG_INNER_BLOCKS)
@pytest.mark.parametrize("device", [H100, H100._replace(gigabytes_per_second=4800)], ids=["H100", "faster memory"])
def test_the_search_finds_what_only_a_smaller_block_elsewhere_has_room_for(name, device):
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
    assert first.schedule.consecutive or first.problem.axes[-1].strides.src == 1


@pytest.mark.parametrize("multiplier", [1, 8])
def test_a_contiguous_gradient_of_a_channels_last_layer_is_copied_first(multiplier):
    call = Filter([32, 96, 56, 56], [7, 7], [3, 3], multiplier=multiplier, layout="channels_last").call("backward")
    contiguous = call.grad_output._replace(strides=dense_strides(call.grad_output.shape))
    plain, mixed = (choose.choose(describe(each)[0], H100) for each in (call, call._replace(grad_output=contiguous)))
    assert [each.problem.reduction for each in mixed.passes] == [MEAN, FILTER_GRAD]
    assert mixed.passes[1].schedule == plain.passes[0].schedule


def test_a_copy_that_runs_only_for_weights_that_are_not_separable_shares_the_memory_of_the_passes():
    call = Filter([16, 4, 128, 128], [15, 15], [7, 7], stride=2, multiplier=4, layout="channels_last").call("forward")
    problem, _ = describe(call._replace(input=call.input._replace(strides=dense_strides(call.input.shape))))
    made = plan(problem, H100)
    assert [each.strategy for each in made.passes[-3:]] == ["redo", "weights", "redo"]
    assert made.scratch_bytes < 2.01 * problem.bytes_written


def test_the_filters_of_a_channel_are_loaded_as_vectors():
    call = Filter([8, 128, 16, 16, 16], [3] * 3, [1] * 3, multiplier=8, layout="channels_last").call("backward")
    weights, gather = plan(describe(call)[0], H100).passes
    assert (weights.strategy, gather.schedule.vector) == ("weights", 4)


@pytest.mark.parametrize(("side", "taps"), [(5, 0), (7, 4)])
def test_only_a_long_window_loops_over_half_a_sector_of_filters(side, taps):
    layer = Filter([8, 96, 80, 80], [side] * 2, [side // 2] * 2, multiplier=8, layout="channels_last")
    (only,) = choose.choose(describe(layer.call("backward"))[0], H100).passes
    assert only.schedule.axes[-1].taps == taps


def test_a_thread_repeats_its_block_along_the_batch_to_share_its_weights():
    layer = Filter([32, 1024, 17, 17], [15, 15], [7, 7], stride=4)
    direct = choose.choose(describe(layer.call("forward"))[0], H100).passes[-1]
    assert (direct.schedule.plane_axis, direct.schedule.planes > 1) == (0, True)


def test_a_weight_gradient_reads_many_innermost_filters_along_their_memory():
    layer = Filter([1, 1024, 56, 56], [7, 7], [3, 3], multiplier=8, layout="channels_last")
    (only,) = choose.choose(describe(layer.call("weight gradient"))[0], H100).passes
    assert only.problem.axes[only.schedule.plane_axis].strides.dst == 1


SLIDING = Workload("max_pool2d", (1, 2, 9, 12), {"kernel_size": 3, "stride": 1, "padding": 1})
LOOPED = (PLAIN, ONE_ELEMENT, ONE_ELEMENT)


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
        (Schedule((PLAIN, AxisSchedule(4, 2), PLAIN), traversal=Slide()), "an element in common"),
        (Schedule(LOOPED, exchange=Exchange(1), rows=16), "fit in a tile"),
        (Schedule(LOOPED, traversal=Scatter(64)), "a scatter writes"),
    ],
)
def test_an_illegal_schedule_raises(schedule, fault):
    with (
        choose.overridden(lambda problem, _: Candidate(0, "", (Pass("", problem, schedule),))),
        pytest.raises(IllegalSchedule, match=fault),
    ):
        plans_of(SLIDING)


@pytest.mark.parametrize("reduction", [MEAN, MAX], ids=["mean", "max"])
def test_the_rounds_of_an_exchange_bring_a_whole_window(reduction):
    for taps in range(2, 300):
        run, ends = [0], []
        for each in exchange.rounds_for(taps, reduction):
            fetched = [[tap + shift for tap in run] for shift in each.shifts]
            ends += fetched.pop() if each.fetches_an_end else []
            run = sum(fetched, run)
        in_order = list(dict.fromkeys(run + ends))  # a maximum may meet an element twice, but must meet them in order
        assert (in_order if reduction.selects else sorted(run + ends)) == list(range(taps))
