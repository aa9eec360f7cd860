"""torch.compile and torch.export under `enable()`, and the backend "flagpool"."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._ops.operators import OPERATORS
from flagpool._torch.compile import backend
from flagpool._torch.custom_ops import custom_op
from tests.cases import DEVICE, assert_ran, operators_of, placed
from tests.test_errors import arguments

LOOSE = {"check_device": False, "check_dtype": False, "rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield


class Net(torch.nn.Module):
    def forward(self, x):
        x = F.adaptive_avg_pool3d(F.avg_pool3d(x, 3, 1, 1), (3, 4, 5))
        return x + F.adaptive_avg_pool3d(x, 1)


def both_ways(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y, x, y)[0]


def assert_matches_the_cpu(results, model, x):
    torch.testing.assert_close(results, both_ways(model, x.cpu().double()), **LOOSE)


def test_inductor_under_enable_has_no_graph_break():
    x = placed(torch.randn(1, 2, 4, 5, 6), "channels_last")
    with flagpool.enable():
        results = both_ways(torch.compile(Net(), fullgraph=True), x)
    assert {"avg_pool3d", "_adaptive_avg_pool3d"} <= flagpool.report().keys()  # the calls that Inductor leaves to ATen
    assert_matches_the_cpu(results, Net(), x)


def test_dynamo_does_not_trace_an_override_reached_from_a_skipped_frame():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return F.avg_pool3d(x, 2)

    def recording(graph, _):
        graphs.append(graph)
        return graph

    with flagpool.enable():
        y = torch.compile(lambda x: skipped(x), backend=recording)(torch.ones(1, 2, 2, 2, device=DEVICE))
    assert_ran("avg_pool3d")
    assert (y.item(), graphs) == (1, [])


def test_export_under_enable():
    x = torch.randn(1, 2, 4, 5, 6, device=DEVICE)
    with flagpool.enable():
        exported = torch.export.export(Net(), (x,)).run_decompositions().module()
        enabled = exported(x)
    torch.testing.assert_close((enabled, exported(x)), (Net()(x), Net()(x)))


def mixed(x):
    """Inductor's own backward of the first pool is wrong. It keeps the last, whose small windows are disjoint.

    They are side by side because Inductor in torch 2.13 cannot size them in a chain with dynamic shapes.
    """
    pools = F.avg_pool3d(x, 3, 2, ceil_mode=True), F.max_pool3d(x, 2, 1), F.avg_pool2d(x[:, 0], 2)
    return torch.cat([pooled.flatten() for pooled in pools])


def test_backend_does_not_share_cache_entries_with_inductor():
    x = torch.randn(1, 2, 4, 4, 4, device=DEVICE, requires_grad=True)
    for compiler in ("inductor", backend):
        torch.compiler.reset()
        both_ways(torch.compile(lambda x: F.avg_pool3d(x, 2), backend=compiler), x)
    assert_ran("avg_pool3d_backward")


def test_backend_with_dynamic_shapes_and_a_warm_cache():
    x = torch.randn(2, 2, 6, 8, 10, device=DEVICE)
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        compiled = torch.compile(mixed, backend=backend, fullgraph=True, dynamic=True)
        for image in (x, torch.randn(3, 3, 8, 12, 14, device=DEVICE)):
            results = both_ways(compiled, image)
            assert_ran(*operators_of("avg_pool3d"), *operators_of("max_pool3d"))
            assert_matches_the_cpu(results, mixed, image)


def test_backend_is_found_through_its_entry_point():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="flagpool"):
        pytest.skip("flagpool is not installed")
    x = torch.randn(1, 2, 4, 4, 4, device=DEVICE)
    y = torch.compile(lambda x: F.avg_pool3d(x, 3, 1, 1), backend="flagpool", mode="default")(x)
    assert_ran("avg_pool3d")
    torch.testing.assert_close(y, F.avg_pool3d(x, 3, 1, 1))


def test_functional_compiles_into_one_graph():
    def model(x, functions=flagpool.functional):
        return functions.adaptive_avg_pool3d(functions.max_pool3d(x, 2, 1), (2, None, 3))

    x = placed(torch.randn(1, 4, 4, 5, 6), "channels_last")
    results = both_ways(torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True), x)
    assert_ran(*operators_of("max_pool3d"), *operators_of("adaptive_avg_pool3d"))
    assert_matches_the_cpu(results, lambda x: model(x, F), x)


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_opcheck(operator):
    first, *rest = arguments(operator)
    torch.library.opcheck(custom_op(operator), (placed(first, "channels_last").clone().requires_grad_(), *rest, True))
    assert flagpool.report()[operator.name].ran
