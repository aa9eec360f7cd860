"""Trained and transposed depthwise layers are a drop-in, to the second derivative."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import flagpool
from benchmark import networks
from flagpool._schedule.traversals.weight_gradient import WeightGradient
from tests.cases import DEVICE, as_on_an_h100, assert_ran, instrumented, large_from, placed
from tests.filters import OPERATORS, Filter, check, strides_of
from tests.routes import without_python
from tests.torch.test_compile import _fresh_dynamo  # noqa: F401
from tests.torch.test_convolutions import randn

pytestmark = pytest.mark.usefixtures("every_call_is_large")
each_kind = pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])


def layer_of(kind, filters=2):
    return kind(2, 2 * filters, (3, 2), (2, 1), (1, 0), groups=2, device=DEVICE, dtype=torch.float64)


def gradients(layer, x, run=None):
    x = x.detach().requires_grad_()
    y = layer(x) if run is None else run(x)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("transposed", [False, True])
def test_every_output_mask_and_no_second_visit_to_python(transposed, route):
    x, weight = randn(2, 2, 5, 6), randn(*(2, 2) if transposed else (4, 1), 3, 2)
    options = [2, 1], [1, 0], [1, 2], transposed, [1, 1] if transposed else [0, 0], 2
    gradient = torch.convolution(x, weight, None, *options)
    for mask in itertools.product([False, True], repeat=3):
        arguments = gradient, x, weight, [4], *options, mask
        expected = torch.ops.aten.convolution_backward(*arguments)
        with flagpool.enable():
            planned = torch.ops.aten.convolution_backward(*arguments)
            with without_python() if route == "native" else contextlib.nullcontext():
                cached = torch.ops.aten.convolution_backward(*arguments)
        assert [calls.ran for calls in flagpool.report(reset=True).values()] == ([2] if any(mask[:2]) else [])
        for wanted, *ours, theirs in zip(mask, planned, cached, expected, strict=True):
            if wanted:
                torch.testing.assert_close(ours, [theirs] * 2, check_stride=True)


@each_kind
def test_new_sizes_of_a_trained_layer_are_right_and_stay_out_of_python(kind, route):
    layer = layer_of(kind)
    for number, height in enumerate((20, 22, 24, 26)):
        x = randn(2, 2, height, 7)
        with flagpool.enable(), without_python() if route == "native" and number == 3 else contextlib.nullcontext():
            ours = gradients(layer, x)
        assert_ran(*OPERATORS)
        torch.testing.assert_close(ours, gradients(layer, x), check_stride=True)


def test_a_layer_gives_the_same_bits_in_training_in_evaluation_and_in_a_checkpoint(route):
    layer, x = layer_of(nn.Conv2d).float(), randn(2, 2, 9, 8).float()
    with flagpool.enable():
        trained = gradients(layer, x)
        recomputed = gradients(layer, x, lambda x: checkpoint(layer, x, use_reentrant=False))
        with torch.inference_mode():
            evaluated = layer.eval()(x)
        frozen = layer.requires_grad_(False)(x)
    assert_ran(*OPERATORS)
    torch.testing.assert_close([recomputed, evaluated, frozen], [trained, trained[0], trained[0]], rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_second_derivatives_have_atens_values_and_strides(kind, layout, route):
    def second():
        y = layer(x)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    layer, x = layer_of(kind), placed(randn(2, 2, 5, 4), layout).requires_grad_()
    leaves = [x, *layer.parameters()]
    with flagpool.enable():
        ours = second()
    assert_ran(*OPERATORS)
    torch.testing.assert_close(ours, second())
    if DEVICE == "cuda":  # ATen's composite makes its operands contiguous only there
        assert strides_of(ours[0]) == strides_of(second()[0])


def test_a_gradient_penalty_through_a_fixed_blur_computes_no_weight_gradient():
    x, blur = randn(1, 4, 6, 6, requires_grad=True), randn(4, 1, 4, 4)
    with instrumented() as plans, flagpool.enable(), torch.profiler.profile() as profile:
        (slope,) = torch.autograd.grad(F.conv2d(x, blur, groups=4).sin().sum(), x, create_graph=True)
        torch.autograd.grad(slope.square().sum(), x)
    assert_ran(*OPERATORS)
    assert not any(isinstance(each.schedule.traversal, WeightGradient) for plan in plans for each in plan.passes)
    assert not any(event.name == "aten::_convolution" for event in profile.events())


def penalty(layer, x, create_graph=False):
    (slope,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), layer.weight, create_graph=create_graph)[0]


def test_the_second_derivative_of_a_dense_layer_keeps_its_bits_at_a_batch_of_one(route):
    layer, x = nn.Conv2d(3, 4, 3, device=DEVICE), randn(1, 3, 12, 12).float().requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with flagpool.enable():
            ours = penalty(layer, x)
        assert_ran()
        assert torch.equal(ours, penalty(layer, x))


def test_a_checkpoint_of_a_second_derivative_may_recompute_with_the_switch_off(route):
    layer, x = layer_of(nn.Conv2d), randn(2, 2, 5, 5, requires_grad=True)
    with flagpool.enable():
        ours = checkpoint(penalty, layer, x, True, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, penalty(layer, x, True))))


def test_a_second_derivative_that_is_left_to_aten_is_left_whole(route):
    x, weight, gradient = (randn(*shape, requires_grad=True) for shape in ((2, 3, 6, 6), (3, 1, 3, 3), (2, 3, 4, 4)))
    with flagpool.enable(), torch.autograd.graph.save_on_cpu():
        (slope,) = torch.autograd.grad(F.conv2d(x, weight, groups=3), x, gradient, create_graph=True)
        assert_ran(*OPERATORS)
        torch.autograd.grad(slope, gradient, x.detach(), create_graph=True)  # which repeats the forward's call
        reasons = {"a second derivative under a dispatch mode or saved-tensor hooks": 1}
        seen = {name: (calls.ran, calls.handed_back) for name, calls in flagpool.report(reset=True).items()}
        assert seen == {"convolution_backward": (0, reasons)}
        F.conv2d(x, weight, groups=3)
    assert_ran("convolution")


def test_a_traced_second_derivative_is_the_same_graph(route):
    layer, x = layer_of(nn.Conv2d), randn(2, 2, 5, 5, requires_grad=True)
    with flagpool.enable():
        ours = make_fx(lambda x: penalty(layer, x))(x).code
    assert ours == make_fx(lambda x: penalty(layer, x))(x).code


def test_a_nan_reaches_only_the_taps_that_meet_it():
    x, weight = torch.zeros(1, 1, 7, 9, device=DEVICE), torch.ones(1, 1, 3, 3, device=DEVICE, requires_grad=True)
    x[..., -1, -1] = torch.nan
    for seed in range(8):
        with instrumented(Filter((), (), wants="any", seed=seed).chooser), flagpool.enable():
            (gradient,) = torch.autograd.grad(F.conv2d(x, weight), weight, x.new_ones(1, 1, 5, 7))
        assert_ran(*OPERATORS)
        assert gradient.isnan().flatten().tolist() == [False] * 8 + [True]


def test_a_weight_gradient_of_many_chunks():
    plans = check(Filter((40, 1, 700), (3,), trained=True, wants=()))
    assert plans[-1].passes[-1].schedule.axes[-1].lanes > 1


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("shape", [(2, 1, 6, 8), (2, 4, 1, 1), (2, 1, 4, 4, 8)], ids=str)
def test_the_strides_of_a_transposed_weights_gradient_where_the_input_is_in_both_layouts(shape, layout):
    kernel = (3,) * (len(shape) - 2)
    check(
        Filter(shape, kernel, multiplier=3, layout=layout, weight_layout="channels_last", transposed=True, trained=True)
    )


def test_conv2d_names_its_transpose_too():
    with flagpool.enable(exclude="conv2d"):
        gradients(layer_of(nn.ConvTranspose2d), randn(1, 2, 4, 4))
    assert_ran()
    with flagpool.enable(include="conv2d"):
        gradients(layer_of(nn.ConvTranspose2d), randn(1, 2, 4, 4))
    assert_ran(*OPERATORS)


def test_a_layer_of_many_different_filters_does_not_try_separable_passes():
    x = torch.empty(64, 96, 56, 56)
    with as_on_an_h100() as plans, large_from(2**20), flagpool.enable():
        F.conv2d(x, torch.empty(96, 1, 7, 7), padding=3, groups=96)
        F.conv2d(x, torch.empty(1, 1, 7, 7).expand(96, 1, 7, 7), padding=3, groups=96)
    assert [plan.passes[0].strategy == "separability" for plan in plans] == [False, True]


@each_kind
@pytest.mark.sampled(2)
def test_compiled(kind):
    layer, x = layer_of(kind), randn(2, 2, 6, 5)
    with flagpool.enable():
        ours = gradients(layer, x, torch.compile(layer, fullgraph=True))
    assert_ran(*OPERATORS)
    torch.testing.assert_close(ours, gradients(layer, x))


def test_a_compiled_transpose_of_one_channel_gets_the_strides_that_inductor_expects():
    layer, x = nn.ConvTranspose2d(1, 4, 4, 2, 1, device=DEVICE, dtype=torch.float64), randn(2, 1, 4, 4)
    with flagpool.enable():
        ours = gradients(layer, x, torch.compile(layer, fullgraph=True))
    assert_ran(*OPERATORS)
    torch.testing.assert_close(ours, gradients(layer, x))


@pytest.mark.parametrize(
    ("shape", "filters", "side", "stride"), [((16, 3, 512, 512), 16, 31, 4), ((2, 2, 96, 96, 96), 32, 21, 2)]
)
def test_the_scratch_block_does_not_grow_with_the_filters_of_a_channel(shape, filters, side, stride):
    x, dims = torch.empty(shape), len(shape) - 2
    weight = torch.empty(shape[1] * filters, 1, *[side] * dims)
    with as_on_an_h100() as plans, flagpool.enable():
        y = getattr(F, f"conv{dims}d")(x, weight, stride=stride, groups=shape[1])
    (plan,) = plans
    assert plan.scratch_bytes <= 2 * max(x.nbytes, y.nbytes) + weight.nbytes + 2048


@pytest.mark.filterwarnings("error:Grad strides")
def test_distributed_data_parallel(tmp_path):
    layer, x = layer_of(nn.Conv2d).to(torch.float32, memory_format=torch.channels_last), randn(2, 2, 6, 5).float()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with flagpool.enable():
            model = nn.parallel.DistributedDataParallel(layer)
            model(x).sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_ran(*OPERATORS)
    exact = gradients(copy.deepcopy(layer).double(), x.double())[2:]
    torch.testing.assert_close([each.grad for each in layer.parameters()], [each.float() for each in exact])


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph(route):
    layer, x = layer_of(nn.Conv2d), randn(2, 2, 30, 30)
    with flagpool.enable(), torch.cuda.stream(torch.cuda.Stream()):
        gradients(layer, x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ours = gradients(layer, x)
    torch.cuda.synchronize()
    x.normal_()
    graph.replay()
    assert_ran(*OPERATORS)
    torch.testing.assert_close(ours, gradients(layer, x))


@pytest.mark.gpu
def test_a_weight_gradient_over_1e8_terms_is_at_least_as_accurate_as_pytorchs():
    def error(switch):
        with switch():
            result = torch.nn.grad.conv2d_weight(x, (2, 1, 3, 3), gradient, padding=1, groups=2)
        return (result[:, 0, 1, 1] - exact).abs().max()

    x, gradient = (torch.rand(100, 2, 1000, 1000, device="cuda") for _ in range(2))
    exact = (x.double() * gradient).sum((0, 2, 3))
    assert error(flagpool.enable) <= max(error(flagpool.disable), exact.max() * 2**-23)
    assert_ran("convolution_backward")


def test_a_small_x3d_trains_to_the_same_loss():
    def losses(model):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(10 if DEVICE == "cuda" else 2):
            optimizer.zero_grad()
            found.append(F.cross_entropy(model(x).flatten(1), labels))
            found[-1].backward()
            optimizer.step()
        return torch.stack(found).detach()

    model = networks.x3d(stages=((4, 2),), stem=4).to(DEVICE, torch.float64)
    x, labels = randn(2, 3, 4, 8, 8), torch.tensor([1, 3], device=DEVICE)
    with flagpool.enable(include="conv3d"):
        ours = losses(copy.deepcopy(model))
    assert_ran(*OPERATORS)
    torch.testing.assert_close(ours, losses(model))
    assert ours[-1] < ours[0]
