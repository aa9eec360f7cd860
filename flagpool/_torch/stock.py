"""PyTorch's own operators, for the calls that flagpool hands back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagpool._ops.layouts import Layout, innermost_channels
from flagpool._ops.offsets import to_indices
from flagpool._ops.operators import Operator
from flagpool._problem.strides import dense_strides


def aten_op(operator: Operator) -> Any:
    return getattr(torch.ops.aten, operator.name).default


def outline(tensor: Tensor) -> Layout:
    """The layout of a tensor that need not have memory."""
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def blank_like(image: Tensor, gradient: Tensor) -> Tensor:
    """A backward reads only the layout of its input. Given the tensor, a compiler would save it or compute it again."""
    return gradient.new_empty_strided(image.shape, image.stride())


def safely(operator: Operator, stock: Callable[..., Any], *args: Any, **outs: Tensor) -> Any:
    """Stock CUDA's `avg_pool2d_backward` is wrong for padded channels-last input, so it never gets any."""
    if operator.name != "avg_pool2d_backward" or innermost_channels(operator, outline(args[1]), False) is None:
        return stock(*args, **outs)
    result = stock(args[0], args[1].contiguous(), *args[2:], **outs)
    return result if outs else result.contiguous(memory_format=torch.channels_last)


def gradient_from_offsets(
    operator: Operator, gradient: Tensor, image: Layout, options: Sequence[Any], offsets: Tensor
) -> Tensor:
    """Through ATen's own backward, which every transform and subclass knows. It reads only the layout of its input."""
    strides = dense_strides(image.shape, innermost_channels(operator, image, False))
    stand_in = offsets.new_empty_strided(image.shape, strides, dtype=image.dtype)
    indices = to_indices(offsets, image.shape[-operator.dims :], options)
    return aten_op(operator)(gradient, stand_in, *with_defaults(operator, options), indices)


def with_defaults(operator: Operator, options: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher leaves out the trailing arguments that have their default values."""
    if operator.adaptive:
        return tuple(options)
    defaults = ([], [0], [1], False) if operator.is_max else ([], [0], False, True, None)
    return (*options, *defaults[len(options) - 1 :])
