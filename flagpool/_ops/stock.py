"""What is known of PyTorch's own CUDA kernels: where they are wrong, and about how long they take."""

from flagpool._ops.calls import Call
from flagpool._ops.operators import Form
from flagpool._schedule.device import Device


def needs_no_help(call: Call) -> bool:
    """Whether the call can go to stock as it is. `_torch/stock.py` helps the others."""
    has_offsets = call.operator.backward and call.operator.form == Form.OFFSETS
    return not has_offsets and not (call.operator.name == "avg_pool2d_backward" and any(call.options.padding))


def is_clearly_slower(call: Call, seconds: float, device: Device) -> bool:
    return True
