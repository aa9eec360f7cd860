"""PyTorch's own operators, for the calls that flagpool hands back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flagpool._ops.contract import innermost_channels
from flagpool._ops.operators import Operator


@functools.cache
def aten_op(operator: Operator) -> Any:
    return getattr(torch.ops.aten, operator.name).default


def safely(operator: Operator, stock: Callable[..., Any], *args: Any, **outs: Tensor) -> Any:
    """Stock CUDA's `avg_pool2d_backward` is wrong for padded channels-last input, so it never gets any."""
    if operator.name != "avg_pool2d_backward" or innermost_channels(operator, args[1], False) is None:
        return stock(*args, **outs)
    result = stock(args[0], args[1].contiguous(), *args[2:], **outs)
    return result if outs else result.contiguous(memory_format=torch.channels_last)
