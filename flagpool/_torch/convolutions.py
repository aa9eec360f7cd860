"""The kernel for ATen's convolution and its backward. It takes filters, and leaves every other convolution alone.

Autograd, autocast and `padding="same"` lie above it, and stay PyTorch's.
"""

from typing import Any

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._ops.operators import FILTERS, Operator
from flagpool._problem.strides import suggests_channels_last
from flagpool._runtime import runner
from flagpool._runtime.native import replay
from flagpool._torch.overrides import Place


def convolution(backward: bool, place: Place, keys: torch.DispatchKeySet, *args: Any) -> Any:
    if torch.jit.is_tracing():  # which records what ATen's own kernel calls, and would miss ours
        return place.stock(keys, *args)
    arguments = Operator(FILTERS[0], backward).named(args)
    weight, selection = arguments["weight"], place.selection()
    wants_input, wants_weight, wants_bias = arguments.get("output_mask", (True, False, False))
    is_filter = weight.dim() - 2 in (1, 2, 3) and weight.shape[1] == 1 and not arguments["transposed"]
    if selection and weight.is_cuda:
        replay.start_building()  # which is what takes the other convolutions out of Python again
    if not (selection and is_filter and wants_input) or wants_weight or weight.requires_grad:
        return place.stock(keys, *args)
    family = FILTERS[weight.dim() - 3]
    if family not in selection.families:
        return place.stock(keys, *args)
    call = runner.call_of(Operator(family, backward), arguments, False)
    result = runner.run(call._replace(is_channels_last=_is_channels_last(arguments)), arguments, name=place.name)
    if result is None:
        return place.stock(keys, *args)
    if not backward:
        return result
    return result, None, place.stock(keys, *args[:-1], [False, False, True])[2] if wants_bias else None


def _is_channels_last(arguments: dict[str, Any]) -> bool:
    """Whether stock's result would be. That follows the layouts of input and weight, and the backend that it picks."""
    image: Tensor = arguments["input"]
    weight: Tensor = arguments["weight"]
    window = [arguments[name] for name in ("stride", "padding", "dilation")]
    if image.dim() != weight.dim():
        return False
    if weight.dim() == 3:  # as a 2D convolution of one contiguous row
        image = image if image.is_contiguous() else torch.empty_like(image, memory_format=torch.contiguous_format)
        image, weight = image.unsqueeze(2), weight.unsqueeze(2)
        window = [[unit, *values] for unit, values in zip((1, 0, 1), window, strict=True)]
    if not any(suggests_channels_last(tensor.shape, tensor.stride()) for tensor in (image, weight)):
        return False
    try:
        return _internals.convolution_format(image, weight, window, arguments["groups"]) != torch.contiguous_format
    except RuntimeError:  # the call is invalid, and will be handed back
        return False
