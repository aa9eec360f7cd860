"""Invalid calls raise what PyTorch raises and reach no kernel. Out tensors behave as PyTorch's do."""

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._ops.operators import OPERATORS
from flagpool._runtime import launch as _launch
from flagpool._torch.stock import aten_op
from tests.cases import DEVICE, assert_ran, instrumented, placed

aten = torch.ops.aten


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def outcome(call):
    try:
        return call().shape
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error).splitlines()[0]


def assert_left_to_stock(call):
    with instrumented() as tiles, flagpool.enable():
        ours = outcome(call)
    assert not tiles
    assert ours == outcome(call)
    return ours


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), (2, 2)),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, (2, 2)),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, 2, []),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 0),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, 0),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, 2, -1),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, 2, 2),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 5, 1, 2),  # the padding would cover it
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, 2**31),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4), 2, divisor_override=0),
        lambda: F.avg_pool3d(randn(4, 4, 4), 2),
        lambda: F.avg_pool3d(randn(1, 0, 4, 4, 4), 2),
        lambda: F.avg_pool3d(randn(1, 4, 4, 4).to(torch.complex64), 2),
        lambda: F.avg_pool2d(randn(4), 2),
        lambda: F.avg_pool2d(randn(1, 4, 4), 5),
        lambda: F.max_pool2d(randn(1, 4, 4), 2, dilation=0),
        lambda: F.max_pool2d(randn(1, 4, 4), 3, dilation=2),
        lambda: F.max_pool3d(randn(1, 1, 1, 4, 4, 4), 2),
        lambda: F.adaptive_avg_pool3d(randn(1, 4, 4, 4), (2, -1, 2)),
        lambda: F.adaptive_avg_pool3d(randn(1, 1, 4, 0, 4), 2),
        lambda: F.adaptive_avg_pool3d(randn(1, 4, 4, 4).long(), 1),
        lambda: F.adaptive_max_pool2d(randn(4, 4), 2),
        lambda: aten.adaptive_max_pool2d(randn(1, 4, 4), [2])[0],
    ],
)
def test_invalid_forward(call):
    assert isinstance(assert_left_to_stock(call)[0], type)


def arguments(operator):
    """A valid call, from 4 cells a side to 2."""
    image, pooled = randn(2, 3, *[4] * operator.dims), randn(2, 3, *[2] * operator.dims)
    if operator.adaptive:
        options = [[2] * operator.dims]
    else:
        options = [[2], [2], [0], [1], False] if operator.is_max else [[2], [2], [0], False, True, None]
    if not operator.backward:
        return [image, *options]
    indices = [aten_op(operator._replace(backward=False))(image, *options)[1]] if operator.is_max else []
    return [pooled, image, *([] if operator.adaptive else options), *indices]


BACKWARDS = [operator for operator in OPERATORS if operator.backward]
SPOILERS = {
    "batch": lambda t: t[:1],
    "channels": lambda t: t[:, :2],
    "rank": lambda t: t[0],
    "width": lambda t: t[..., :1],
    "dtype": lambda t: t.double(),
    "device": lambda t: t.cpu(),
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize("operator", BACKWARDS, ids=lambda operator: operator.name)
def test_a_wrong_gradient_raises_and_reaches_no_kernel(operator, fault):
    if fault == "device" and DEVICE == "cpu":
        pytest.skip("needs a GPU")
    # Any size is a valid output size for an adaptive average.
    places = [0] * (fault != "width" or not operator.adaptive or operator.is_max) + [-1] * operator.is_max
    errors = (RuntimeError, IndexError)
    if fault == "dtype" and operator.adaptive and not operator.is_max:
        errors += (ValueError,)  # PyTorch's own, in torch 2.16
    for place in places:
        args = arguments(operator)
        args[place] = SPOILERS[fault](args[place])
        with instrumented() as tiles, flagpool.enable(), pytest.raises(errors):
            aten_op(operator)(*args)
        assert not tiles


WITH_OUT = [operator for operator in OPERATORS if operator.out_overload]


def call_with_outs(operator, args, outs):
    name, overload = operator.out_overload.split(".")
    results = getattr(getattr(aten, name), overload)(*args, **dict(zip((overload, "indices"), outs, strict=False)))
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("layout", ["empty", "contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("operator", WITH_OUT, ids=lambda operator: operator.name)
def test_out_tensors(operator, layout):
    args = arguments(operator)
    expected = aten_op(operator)(*args)
    expected = expected if isinstance(expected, tuple) else (expected,)
    outs = [t.new_empty(0) if layout == "empty" else placed(torch.zeros_like(t), layout) for t in expected]
    with flagpool.enable():
        results = call_with_outs(operator, args, outs)
    assert_ran(operator.name)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    torch.testing.assert_close(results, expected)


def test_a_wrong_out_is_resized_with_a_warning_or_rejected():
    x, out = randn(1, 4, 4, 4), randn(3)
    with flagpool.enable(), pytest.warns(UserWarning, match="was resized"):
        aten.avg_pool3d.out(x, [2], out=out)
    assert_ran("avg_pool3d")
    torch.testing.assert_close(out, F.avg_pool3d(x, 2))
    assert assert_left_to_stock(lambda: aten.avg_pool3d.out(x, [2], out=out.double()))[0] is RuntimeError


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_a_named_tensor_raises_because_pytorch_passes_none_to_a_python_kernel():
    x = randn(1, 4, 4).refine_names("C", "H", "W")
    with flagpool.enable(), pytest.raises(RuntimeError, match="Named tensors"):
        F.max_pool2d(x, 2)
    with flagpool.enable(exclude="max_pool2d"):
        assert F.max_pool2d(x, 2).names == x.names


@pytest.mark.gpu
@pytest.mark.filterwarnings("always:flagpool could not compile")
def test_a_kernel_that_does_not_compile_warns_once_and_is_handed_back(monkeypatch, recwarn):
    def broken(*_):
        raise OSError("no C compiler")

    monkeypatch.setattr(_launch, "build", broken)
    monkeypatch.setattr(_launch, "_warned", False)
    monkeypatch.setattr(_launch, "_loaded", _launch._loaded.__wrapped__)
    x = randn(1, 4, 4, 4)
    with instrumented(), flagpool.enable():
        results = [F.avg_pool3d(x, kernel) for kernel in (2, 3)]
    assert ["no C compiler" in str(warning.message) for warning in recwarn] == [True]
    assert flagpool.report()["avg_pool3d"].handed_back == {"the kernel did not compile (OSError)": 2}
    torch.testing.assert_close(results, [F.avg_pool3d(x, kernel) for kernel in (2, 3)])
