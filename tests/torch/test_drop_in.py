"""Runs each of the twelve functions through what programs do around a pool, on stock and under `enable()`.

Whatever a scenario returns on stock, it must return under flagpool.
"""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import flagpool
from benchmark.workloads import memory_order
from tests.cases import DEVICE, HAS_JIT_TRACE, assert_ran, instrumented, library, operators_of
from tests.choosers import features, preferring

POOLS = {
    f"{op}{dims}d{label}": (f"{op}{dims}d", arguments)
    for dims in (1, 2, 3)
    for op, label, arguments in (
        ("avg_pool", "", (2,)),
        ("max_pool", "", (3, 2, 1)),
        ("adaptive_avg_pool", "", (2,)),
        ("adaptive_avg_pool", " to 1", (1,)),
        ("adaptive_max_pool", "", (2,)),
    )
}
COMPOSITES = [name for name in POOLS if name.startswith("max") or name.endswith("to 1")]
SMALL, LARGE = (
    {1: (1, 2, 6), 2: (1, 2, 4, 4), 3: (1, 2, 4, 4, 4)},
    {1: (16, 64, 8192), 2: (16, 64, 96, 96), 3: (4, 16, 48, 48, 48)},
)
each_size = pytest.mark.parametrize(
    "sizes", [pytest.param(SMALL, id="small"), pytest.param(LARGE, id="large", marks=pytest.mark.gpu)]
)


def pool_of(name, module=F):
    op, arguments = POOLS[name]
    return lambda x: getattr(module, op)(x, *arguments)


def input_of(name, sizes=SMALL, layout="contiguous"):
    shape = sizes[int(POOLS[name][0][-2])]
    x = torch.empty_permuted(shape, memory_order(layout, len(shape)), dtype=torch.float64, device=DEVICE)
    return x.normal_(generator=torch.Generator(DEVICE).manual_seed(0))


def gradient(y, x, **options):
    return torch.autograd.grad(y.square().sum(), x, **options)[0]


def editing_the_result(pool, x, switch):
    with switch():
        y = pool(x.requires_grad_())
        y += 1
        return gradient(y, x)


def editing_a_result_without_gradient(pool, x, switch):
    bias = torch.ones((), dtype=x.dtype, device=x.device, requires_grad=True)
    with switch(), torch.no_grad():
        y = pool(x.requires_grad_())
    y += bias
    return y.detach(), gradient(y, bias)


def editing_the_input(pool, x, switch):
    with switch():
        h = x.requires_grad_() * 2
        y = pool(h)
        h += y.mean()
        return gradient(h, x)


def view_ness(pool, x, switch):
    with switch():
        results = pool(x), pool(x.clone().requires_grad_())
    return [(y._is_view(), y.stride(), y.requires_grad) for y in results]


def detaching_in_place(pool, x, switch):
    with switch():
        return pool(x.requires_grad_()).detach_()


def saved_under_hooks(pool, x, switch):
    saved = []
    with switch(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()) or t, lambda t: t):
        return gradient(pool(x.requires_grad_()), x), saved


def backward_after_the_block(pool, x, switch):
    with switch():
        y = pool(x.requires_grad_())
    return gradient(y, x)


def checkpoint_on_then_off(pool, x, switch):
    with switch():
        y = checkpoint(lambda x: pool(x.sin()).cos(), x.requires_grad_(), use_reentrant=False)
    return gradient(y, x)


def checkpoint_off_then_on(pool, x, switch):
    y = checkpoint(lambda x: pool(x.sin()).cos(), x.requires_grad_(), use_reentrant=False)
    with switch():
        return gradient(y, x)


def double_backward(pool, x, switch):
    with switch():
        return gradient(gradient(pool(x.requires_grad_()), x, create_graph=True), x)


def two_backwards(pool, x, switch):
    with switch():
        total = pool(x.requires_grad_()).sum()
        return [torch.autograd.grad(total, x)[0] for _ in range(2)]


def an_undefined_gradient(pool, x, switch):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    with switch():
        Stop.apply(pool(x.requires_grad_())).sum().backward()
    return x.grad


def grad_mode_inside_inference_mode(pool, x, switch):
    x.requires_grad_()
    with switch(), torch.inference_mode(), torch.enable_grad():
        y = pool(x)
    return y, y.requires_grad


def batched_gradients(pool, x, switch):
    with switch():
        y = pool(x.requires_grad_())
        return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def forward_mode(pool, x, switch):
    with switch(), forward_ad.dual_level():
        dual = pool(forward_ad.make_dual(x.requires_grad_(), x.detach().cos()))
        y = pool(x)
        over_backward = torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach().sin()))[0]
        return [tuple(forward_ad.unpack_dual(each)) for each in (dual, over_backward)]


def function_transforms(pool, x, switch):
    with switch():
        per_sample = torch.vmap(torch.func.grad(lambda x: pool(x).square().sum()))(torch.stack([x, x.cos()]))
        return per_sample, torch.func.functionalize(pool)(x)


def inference_mode(pool, x, switch):
    with switch(), torch.inference_mode():
        y = pool(x.clone())
    return y, y.is_inference()


def traced_by_make_fx(pool, x, switch):
    with switch():
        graph = make_fx(lambda x: gradient(pool(x), x))(x.requires_grad_())
    return graph.code, graph(x)


def traced_by_jit(pool, x, switch):
    with switch():
        traced = torch.jit.trace(pool, x.requires_grad_(), check_trace=False)
        return [node.kind() for node in traced.graph.nodes()], gradient(traced(x), x)


def subclass(pool, x, switch):
    seen = []

    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    leaf = x.as_subclass(Counting).requires_grad_()
    with switch():
        y = pool(leaf)
        dx = torch.autograd.grad(y, leaf, y)[0]
    return list(seen), type(y).__name__, dx.as_subclass(torch.Tensor)


def copy_on_write(pool, x, switch):
    lazy = torch._lazy_clone(x)
    with switch():
        return pool(lazy), torch._C._is_cow_tensor(lazy)


SCENARIOS = [
    editing_the_result,
    editing_a_result_without_gradient,
    editing_the_input,
    view_ness,
    detaching_in_place,
    saved_under_hooks,
    backward_after_the_block,
    checkpoint_on_then_off,
    checkpoint_off_then_on,
    double_backward,
    two_backwards,
    an_undefined_gradient,
    grad_mode_inside_inference_mode,
    batched_gradients,
    forward_mode,
    function_transforms,
    inference_mode,
    traced_by_make_fx,
    *[traced_by_jit] * HAS_JIT_TRACE,
    subclass,
    copy_on_write,
]
UNDER_A_TRANSFORM = (function_transforms, traced_by_make_fx)  # where a global average is left to `mean`


def assert_same(ours, stock):
    if isinstance(stock, torch.Tensor):
        torch.testing.assert_close(ours, stock)
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        assert ours == stock


def run_scenarios(name, pool, sizes, layout):
    """Returns how many of them work on stock: only a program that works has to keep working."""
    worked = 0
    for scenario in SCENARIOS:
        try:
            stock = scenario(pool, input_of(name, sizes, layout), contextlib.nullcontext)
        except RuntimeError:
            continue
        flagpool.report(reset=True)
        try:
            assert_same(scenario(pool, input_of(name, sizes, layout), flagpool.enable), stock)
            calls = flagpool.report().values()
            assert not any(entry.handed_back for entry in calls)
            assert any(entry.ran for entry in calls) or (name.endswith("to 1") and scenario in UNDER_A_TRANSFORM)
        except Exception as error:
            raise AssertionError(f"{scenario.__name__}, {layout}") from error
        worked += 1
    return worked


quietly = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@quietly
@each_size
@pytest.mark.parametrize("name", POOLS)
def test_as_stock(name, sizes):
    assert run_scenarios(name, pool_of(name), sizes, "contiguous") >= len(SCENARIOS) - 5
    if name in COMPOSITES or DEVICE == "cuda":
        run_scenarios(name, pool_of(name), sizes, "channels_last")


@quietly
@pytest.mark.parametrize(
    "shape",
    [pytest.param((1, 1, 7, 6), id="small"), pytest.param((16, 64, 7, 1024), id="large", marks=pytest.mark.gpu)],
)
def test_as_stock_in_passes(shape):
    """Each column has only three windows, which the backward reads in one iteration of a loop."""
    with instrumented(preferring("by_axes", "looped blocks"), guarded=False) as plans:
        worked = run_scenarios("max_pool2d", lambda x: F.max_pool2d(x, (5, 3), 1), {2: shape}, "contiguous")
    assert worked >= len(SCENARIOS) - 5
    backward = [each for plan in plans for each in plan.passes if each.problem.reduction.routes]
    assert {"handed-on winners", "looped blocks"} <= set().union(*map(features, backward))


@pytest.mark.parametrize("patched", [True, False], ids=["enable", "functional"])
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_does_not_keep_its_input(name, patched, deterministic):
    x = input_of(name).requires_grad_()
    with flagpool.enable() if patched else contextlib.nullcontext():
        h = x * 2
        y = pool_of(name, F if patched else flagpool.functional)(h)
    storage = weakref.ref(h.untyped_storage())
    h += 1
    del h
    gc.collect()
    assert storage() is None
    ours = gradient(y, x)  # after the block, and in deterministic mode
    assert flagpool.report()[operators_of(POOLS[name][0])[0]].ran == 1
    on_the_cpu = x.detach().cpu().requires_grad_()
    torch.testing.assert_close(ours.cpu(), gradient(pool_of(name)(on_the_cpu * 2), on_the_cpu))


class Every(torch.nn.Module):
    def __init__(self, names=tuple(POOLS), module=F):
        super().__init__()
        self.pools = [(int(POOLS[name][0][-2]), pool_of(name, module)) for name in names]

    def forward(self, *inputs):
        return [pool(inputs[dims - 1]) for dims, pool in self.pools]


def inputs_of_each_rank(sizes):
    return tuple(input_of(f"avg_pool{dims}d", sizes).float() for dims in (1, 2, 3))


@each_size
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode], ids=["grad mode", "inference mode"])
def test_exported_graphs_are_the_same(mode, sizes):
    def exported():
        with mode():
            program = torch.export.export(Every(), inputs)
            return [each.graph_module.code for each in (program, program.run_decompositions())], program.module()

    inputs = inputs_of_each_rank(sizes)
    before, _ = exported()
    with flagpool.enable():
        during, module = exported()
        assert not flagpool.report()
        results = module(*inputs)
    assert_ran(*{operators_of(op)[0] for op, _ in POOLS.values()})
    assert before == during == exported()[0]
    torch.testing.assert_close(results, Every()(*inputs))


@pytest.mark.filterwarnings("ignore")
def test_onnx_graphs_are_the_same():
    names = [name for name in POOLS if name in COMPOSITES or not name.startswith("adaptive")]  # ONNX has no others

    def exported(module):
        program = torch.onnx.export(Every(names, module).eval(), inputs_of_each_rank(SMALL), dynamo=True, verbose=False)
        return [(node.op_type, str(node.attribute)) for node in program.model_proto.graph.node]

    with flagpool.enable():
        ours = exported(F)
    assert ours == exported(F)
    assert {"MaxPool", "AveragePool", "ReduceMean"} <= {op for op, _ in exported(flagpool.functional)}


def test_monai_meta_tensors():
    meta_tensor = library("monai.data").MetaTensor
    x = input_of("max_pool3d")
    with flagpool.enable():
        ours = F.max_pool3d(meta_tensor(x).requires_grad_(), 2)
        ours.sum().backward()
    assert_ran(*operators_of("max_pool3d"))
    assert isinstance(ours, meta_tensor)
    assert torch.equal(ours.as_tensor(), F.max_pool3d(x, 2))
