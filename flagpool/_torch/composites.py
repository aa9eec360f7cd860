"""Takes over ATen's composite operators, unseen.

`max_pool*` computes indices that nobody asked for, and `adaptive_avg_pool*` to one cell becomes `mean`. Both choices
are made above the leaf operators. So flagpool takes the composites too, but only for plain tensors in plain eager code.
For anything else it steps aside, and the composite runs as it always has.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flagpool import _environment, _internals
from flagpool._ops.contract import Declined, describe
from flagpool._ops.layouts import Layout
from flagpool._ops.operators import Operator
from flagpool._runtime import replay, runner
from flagpool._runtime.tallies import TALLIES
from flagpool._torch.stock import gradient_from_offsets

GRADIENT = "flagpool::_gradient"

_PASSED_THROUGH = [  # the keys that do nothing to a pool of plain tensors
    getattr(torch.DispatchKey, name)
    for name in ("AutogradCUDA", "AutocastCUDA", "AutocastCPU", "ADInplaceOrView", "BackendSelect")
]
_PLAIN_KEYS = functools.reduce(torch.DispatchKeySet.add, _PASSED_THROUGH, torch.DispatchKeySet(_PASSED_THROUGH[0]))
_BACKENDS = {"cuda": torch.DispatchKey.CUDA, "cpu": torch.DispatchKey.CPU}


def is_plain(keys: torch.DispatchKeySet | None, tensor: Tensor, device_type: str | None) -> bool:
    """Subclasses, modes, transforms, other layouts and lazy signs each leave a key of their own in the set."""
    if keys is None or device_type is None or (keys - _PLAIN_KEYS).highestPriorityTypeId() != _BACKENDS[device_type]:
        return False
    return forward_ad.unpack_dual(tensor).tangent is None


def composite(
    name: str, operator: Operator, device_type: str, keep_layout: bool, step_aside: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """A kernel for the composite of that name. `step_aside` takes the keys too."""

    def kernel(keys: torch.DispatchKeySet, image: Tensor, *options: Any) -> Tensor:
        with _internals.no_torch_function():
            result = None
            if not is_plain(keys, image, device_type):
                replay.remember_action(name, replay.STEP_ASIDE)
            elif name.endswith("1d"):
                result = _as_row(name, operator, image, options)
            else:
                result = take(operator, image, options, keep_layout, name)
            return step_aside(keys, image, *options) if result is None else result

    return kernel


def take(
    operator: Operator,
    image: Tensor,
    options: Sequence[Any],
    keep_layout: bool,
    name: str = "",
    takes_masks: bool = False,
) -> Tensor | None:
    """The pool of a plain tensor, or None if that is better left to the leaf operator or to `mean`."""
    trains = _needs_a_backward(image)
    if operator.is_max:
        # A checkpoint may recompute on the other side of the switch, so under hooks we save just what stock saves.
        form = "values" if not trains else None if _internals.has_saved_tensor_hooks() else "offsets"
    else:
        form = "mean" if all(size == 1 for size in options[0]) else None if trains else "aten"
    if form is None:
        replay.remember_action(name, replay.STEP_ASIDE)
        return None
    args = (image, *options)
    call = runner.call_of(operator._replace(form=form), args, keep_layout, takes_masks)
    done = runner.run(call, args, reports=form == "mean")  # otherwise the leaf meets the same reason, and reports it
    if done is None:
        return None
    results, executable = done
    saved = ""
    if trains:
        broadcasts = form == "mean" and not keep_layout and _mean_broadcasts()
        saved = json.dumps([call.operator, image.shape, image.stride(), options, keep_layout, broadcasts])
    runner.remember(name, args, operator, executable, returns=1, gradient=saved)
    values, offsets = results if isinstance(results, tuple) else (results, None)
    return _Node.apply(image, (values, offsets), saved) if trains else values


def _needs_a_backward(image: Tensor) -> bool:
    """Grad mode can be on where autograd is left out: in inference mode, and inside a custom operator."""
    if not (image.requires_grad and torch.is_grad_enabled()):
        return False
    keys = _internals.dispatch_keys(image)
    return not torch.is_inference_mode_enabled() if keys is None else keys.has(torch.DispatchKey.AutogradFunctionality)


def _as_row(name: str, operator: Operator, image: Tensor, options: Sequence[Any]) -> Tensor | None:
    """`max_pool1d` is `max_pool2d` on a single row. If it is invalid, it must raise its own error."""
    lists, ceil_mode = options[:4], options[4:]
    if image.dim() not in (2, 3) or any(len(values) > 1 for values in lists):
        return None
    row = image.unsqueeze(-2)
    planar = (
        *([for_row, *values] if values else [] for for_row, values in zip((1, 1, 0, 1), lists, strict=False)),
        *ceil_mode,
    )
    try:
        describe(runner.call_of(operator._replace(form="values"), (row, *planar), False))
    except Declined:
        return None
    if image.is_cpu and not (image.requires_grad and torch.is_grad_enabled()):  # where ATen has a kernel for rows
        return torch.ops.aten.max_pool2d.default(row, *planar).squeeze(-2).clone(memory_format=torch.contiguous_format)
    replay.remember_action(name, replay.AS_ROW)
    return torch.ops.aten.max_pool2d.default(row, *planar).squeeze(-2)


class _Node(torch.autograd.Function):
    """Gives results that are already there their backward. Like `mean`, it does not keep the input.

    In the old style: with `setup_context`, every call would bind its arguments by inspection.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, results: tuple[Tensor, Tensor | None], call: str) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.has_offsets = call, results[1] is not None
        if ctx.has_offsets:  # with nothing saved, a backward can run twice
            ctx.save_for_backward(results[1])
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None:
            return None, None, None
        offsets = ctx.saved_tensors[0] if ctx.has_offsets else None
        return torch.ops.flagpool._gradient(gradient, offsets, ctx.call), None, None


def _gradient(keys: torch.DispatchKeySet, gradient: Tensor, offsets: Tensor | None, saved: str) -> Tensor:
    """It stays on flagpool after the switch is off. Where it must itself be differentiated or traced, ATen takes it."""
    fields, shape, strides, options, keep_layout, broadcasts = json.loads(saved)
    operator = Operator(*fields)._replace(backward=True)
    with _internals.no_torch_function():
        image = Layout(tuple(shape), tuple(strides), gradient.dtype, gradient.device)
        cells = math.prod(shape[-operator.dims :])
        if broadcasts:
            TALLIES[operator.name].ran += 1
            return (gradient / cells).expand(shape)
        if is_plain(keys, gradient, _environment.device_type()) and not (
            gradient.requires_grad and torch.is_grad_enabled()
        ):
            args = (gradient, image) if offsets is None else (gradient, image, *options, offsets)
            if done := runner.run(runner.call_of(operator, args, keep_layout), args, reports=offsets is None):
                runner.remember(GRADIENT, (gradient, offsets), operator, done[1])
                return done[0]  # type: ignore[return-value]
        if offsets is None:
            return gradient.expand(shape) / cells
        return gradient_from_offsets(operator, gradient, image, options, offsets)


@functools.cache
def _mean_broadcasts() -> bool:
    """Whether the gradient of `mean` is a broadcast view, as it is in torch 2.16. No kernel can beat that."""
    mean = torch.zeros(2, device="cpu", requires_grad=True).mean(0)
    return mean.grad_fn(mean.detach()).stride() == (0,)  # type: ignore[misc, operator]


_library = torch.library.Library("flagpool", "FRAGMENT")
_library.define("_gradient(Tensor grad_output, Tensor? offsets, str call) -> Tensor")
_library.impl("_gradient", _internals.hidden_from_dynamo(_gradient), "CompositeImplicitAutograd", with_keyset=True)
