"""A program that uses all that has been released. Add to it; never change what is here."""

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._cli import main
from tests.cases import DEVICE

WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"
AVERAGE = f"{WINDOW}, bool ceil_mode, bool count_include_pad, int? divisor_override"
MAX = f"{WINDOW}, SymInt[] dilation, bool ceil_mode"
FORWARD, BACKWARD = "Tensor input", "Tensor grad_output, Tensor input"
SCHEMAS = {
    "avg_pool{}d": f"({FORWARD}, {AVERAGE}, bool keep_layout) -> Tensor",
    "avg_pool{}d_backward": f"({BACKWARD}, {AVERAGE}, bool keep_layout) -> Tensor",
    "_adaptive_avg_pool{}d": f"({FORWARD}, SymInt[] output_size, bool keep_layout) -> Tensor",
    "_adaptive_avg_pool{}d_backward": f"({BACKWARD}, bool keep_layout) -> Tensor",
    "max_pool{}d_with_indices": f"({FORWARD}, {MAX}, bool keep_layout) -> (Tensor, Tensor)",
    "max_pool{}d_with_indices_backward": f"({BACKWARD}, {MAX}, Tensor indices, bool keep_layout) -> Tensor",
    "adaptive_max_pool{}d": f"({FORWARD}, SymInt[] output_size, bool keep_layout) -> (Tensor, Tensor)",
    "adaptive_max_pool{}d_backward": f"({BACKWARD}, Tensor indices, bool keep_layout) -> Tensor",
}
NAMES = [f"{kind}_pool{dims}d" for kind in ("avg", "max", "adaptive_avg", "adaptive_max") for dims in (1, 2, 3)]


def test_schemas():
    for pattern, schema in SCHEMAS.items():
        for name in map(pattern.format, (2, 3)):
            assert str(getattr(torch.ops.flagpool, name).default._schema) == f"flagpool::{name}{schema}"


def test_the_switch_the_functions_and_the_report():
    @flagpool.enable(include=NAMES, exclude=(), keep_layout=False, wait=True)
    def step():
        assert flagpool.is_enabled()
        for name in NAMES:
            x = torch.randn(1, 1, *[2] * int(name[-2]), device=DEVICE, requires_grad=True)
            kwargs = (
                {"output_size": 2}
                if "adaptive" in name
                else {"kernel_size": 2, "stride": None, "padding": 0, "ceil_mode": False}
            )
            kwargs |= {"return_indices": False} if "max" in name else {}
            kwargs |= (
                {"dilation": 1}
                if name.startswith("max")
                else {"count_include_pad": True}
                if name.startswith("avg")
                else {}
            )
            kwargs |= {"divisor_override": None} if name in ("avg_pool2d", "avg_pool3d") else {}
            y = getattr(flagpool.functional, name)(input=x, **kwargs)
            y.sum().backward()
            with flagpool.disable():
                torch.testing.assert_close(y, getattr(F, name)(x, 2))

    step()
    calls = flagpool.report(reset=True)
    assert set(calls) == {pattern.format(dims) for pattern in SCHEMAS for dims in (2, 3)}
    assert all(entry.ran > 0 and dict(entry.handed_back) == {} for entry in calls.values())
    assert isinstance(flagpool.__version__, str)
    assert callable(flagpool.compare)


def test_flags(capsys):
    with pytest.raises(SystemExit):
        main(["run", "-h"])
    shown = capsys.readouterr().out
    assert all(
        flag in shown
        for flag in ("--report", "-m", "--compare", "--include", "--exclude", "--keep-layout", "--no-wait")
    )
