"""Holds the Python kernels for ATen's convolution and its two backwards. They take the depthwise ones alone.

Autograd, autocast and `padding="same"` lie above them, and stay PyTorch's.
"""

import functools
import math
import threading
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._ops.calls import Call, Fallback, fits_int32
from flagpool._ops.filters import checked_windows, may_be_channels_last, output_shape
from flagpool._ops.operators import FILTERS, Operator
from flagpool._runtime import runner
from flagpool._runtime.counts import COUNTS
from flagpool._runtime.executable import Results
from flagpool._runtime.native import bindings
from flagpool._runtime.runner import Caller
from flagpool._torch.overrides import OverrideHandle
from flagpool._torch.state import Selection, bits_of

_BITS = {family.dims + 2: bits_of(family) for family in FILTERS}  # by the rank of the weight
_RECORDED = "a second derivative under a dispatch mode or saved-tensor hooks"

_thread = threading.local()


def _is_selected(selection: Selection, weight: Tensor, transposed: bool, groups: int) -> bool:
    """Return whether each output channel of a convolution reads one input channel, and the switch is on for it."""
    # torch.jit.trace records what ATen's own kernel calls, and would miss ours.
    if not selection.bits & _BITS.get(weight.dim(), 0) or torch.jit.is_tracing():
        return False
    is_depthwise = weight.size(0) == groups if transposed else weight.size(1) == 1
    return is_depthwise and not getattr(_thread, "is_in_double_backward", False)


class ConvolutionKernel:
    """The kernel of the forward or of the backward."""

    def __init__(self, operator: Operator, name: str) -> None:
        self._backward = operator.backward
        self._deciding = itemgetter(*map(operator.parameters().index, ("weight", "transposed", "groups")))
        self._callers = {
            family.dims + 2: Caller(f"aten::{name}", operator._replace(family=family), _parse) for family in FILTERS
        }

    def __call__(self, override: OverrideHandle, keys: torch.DispatchKeySet, *args: Any) -> Any:
        """Run a depthwise call on flagpool if the plan cache agrees, and leave every other one to ATen."""
        selection, (weight, transposed, groups) = override.selection(), self._deciding(args)
        if selection and not bindings.LIBRARY.has_started_building and weight.is_cuda:
            bindings.start_building()  # which is what takes the other convolutions out of Python again
        wants_ours = not self._backward or any(args[-1][:2])
        if not (selection and wants_ours and _is_selected(selection, weight, transposed, groups)):
            return override.fall_back(keys, *args)
        results = runner.run(self._callers[weight.dim()], args)
        if results is None:
            return override.fall_back(keys, *args)
        return _gradients(results, args[0], args[-1]) if self._backward else results


def _gradients(results: Results, grad_output: Tensor, output_mask: list[bool]) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias. The last is the sum that ATen itself would take."""
    computed = results if isinstance(results, tuple) else (results,)
    grad_bias = grad_output.sum([0, *range(2, grad_output.dim())]) if output_mask[2] else None
    return computed[0] if output_mask[0] else None, computed[-1] if output_mask[1] else None, grad_bias


def double_backward(override: OverrideHandle, keys: torch.DispatchKeySet, *args: Any) -> Any:
    """Return the gradients of a backward's grad_output, input and weight, given those of its three results.

    ATen's composite runs a dense convolution for each channel, for the weight's gradient, even if nobody wants it. Here
    each term is one depthwise call, which autograd can differentiate again.
    """
    grad_grad_input, grad_grad_weight, grad_grad_bias, grad_output, weight, image, *options, output_mask = args
    selection, (*_, transposed, _, groups) = override.selection(), options
    if not (selection and _is_selected(selection, weight, transposed, groups) and image.numel()):
        return _atens_double_backward(override, keys, *args)
    # A traced graph must not depend on the switch, nor what a checkpoint saves: it may recompute on the other side.
    if keys.has(torch.DispatchKey.Python) or (torch.is_grad_enabled() and _internals.has_saved_tensor_hooks()):
        COUNTS["convolution_backward", _RECORDED].in_python += 1
        return _atens_double_backward(override, keys, *args)

    def backward(image: Tensor, weight: Tensor, wanted: int) -> Tensor:
        mask = [place == wanted for place in range(3)]
        return torch.ops.aten.convolution_backward(grad_output, image, weight, None, *options, mask)[wanted]

    wants_grad_output, wants_input, wants_weight = output_mask
    terms, grad_input, grad_weight = [], None, None
    if grad_grad_input is not None:
        if wants_grad_output:
            terms.append(torch.convolution(grad_grad_input, weight.contiguous(), None, *options))
        if wants_weight:
            grad_weight = backward(grad_grad_input, weight, 1)
    if grad_grad_weight is not None:
        if wants_grad_output:
            terms.append(torch.convolution(image, grad_grad_weight.contiguous(), None, *options))
        if wants_input:  # the image is not read, and a contiguous stand-in sets the result's layout
            grad_input = backward(image.new_empty(image.shape), grad_grad_weight.contiguous(), 0)
    if grad_grad_bias is not None and wants_grad_output:
        terms.append(grad_grad_bias.reshape(-1, *[1] * (weight.dim() - 2)).expand(grad_output.shape))
    return functools.reduce(torch.add, terms) if terms else None, grad_input, grad_weight


def _atens_double_backward(override: OverrideHandle, keys: torch.DispatchKeySet, *args: Any) -> Any:
    """Run ATen's composite wholly on ATen. It swaps batch and channels, so at a batch of 1 its calls look depthwise."""
    try:
        _set_in_double_backward(True)
        return override.fall_back(keys, *args)
    finally:
        _set_in_double_backward(False)


def _set_in_double_backward(is_inside: bool) -> None:
    """Tell this thread's kernels, in Python and in C++, whether ATen's composite is running."""
    _thread.is_in_double_backward = is_inside
    if bindings.LIBRARY.functions:
        bindings.LIBRARY.functions.set_in_double_backward(is_inside)


def _parse(caller: Caller, args: list[Any], real_args: Sequence[Any]) -> Call:
    """Return the call, with the layout that ATen would give its results. That follows the backend which ATen picks."""
    call = runner.parse_aten(caller, args, real_args)
    try:
        windows = checked_windows(call)  # some invalid arguments crash the query for the backend
    except Fallback:
        return call
    if not may_be_channels_last(call):
        return call
    # The sizes bear on the layout only where offsets outgrow 32 bits. With these guards, one answer serves them all.
    fits_int32(sum((size - 1) * stride for size, stride in zip(call.input.shape, call.input.strides, strict=True)))
    fits_int32(math.prod(output_shape(call, windows)))
    return call._replace(is_channels_last=_aten_gives_channels_last(caller.operator.named(real_args)))


def _aten_gives_channels_last(arguments: dict[str, Any]) -> bool:
    """Return whether ATen's own kernel would give channels-last results for these arguments."""
    image, weight = arguments["input"], arguments["weight"]
    lists = [arguments[name] for name in ("stride", "padding", "dilation", "output_padding")]
    if weight.dim() == 3:  # ATen runs it as a 2D convolution of one contiguous row
        image = image if image.is_contiguous() else torch.empty_like(image, memory_format=torch.contiguous_format)
        image, weight = image.unsqueeze(2), weight.unsqueeze(2)
        lists = [[unit, *values] for unit, values in zip((1, 0, 1, 0), lists, strict=True)]
    options = *lists[:3], arguments["transposed"], lists[3], arguments["groups"]
    return _internals.convolution_format(image, weight, *options) != torch.contiguous_format
