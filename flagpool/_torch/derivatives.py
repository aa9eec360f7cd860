"""The derivatives of the custom operators, and the choice of how `flagpool.functional` makes a call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from flagpool import _environment, _internals
from flagpool._ops.layouts import FLOATS
from flagpool._ops.offsets import to_indices
from flagpool._ops.operators import Operator
from flagpool._torch import composites
from flagpool._torch.custom_ops import DEFINED, compute, custom_name, custom_op, library
from flagpool._torch.stock import aten_op, blank_like


def pooled(operator: Operator, image: Tensor, *options: Any) -> Tensor:
    """A differentiable call that keeps the layout, and returns no indices."""
    is_mean = operator.adaptive and not operator.is_max and all(isinstance(n, int) and n == 1 for n in options[0])
    is_mean = is_mean and len(options[0]) == operator.dims and image.dtype in FLOATS
    needs_no_indices = operator.is_max and not operator.adaptive
    if torch.compiler.is_compiling():
        if needs_no_indices and not _internals.is_exporting() and not _is_transformed(image):
            if image.requires_grad and torch.is_grad_enabled():
                return custom_op(operator._replace(form="offsets"))(image, *options, True)[0]
            return custom_op(operator._replace(form="values"))(image, *options, True)
    elif (is_mean or needs_no_indices) and _is_plain(image):
        with _internals.no_torch_function():
            result = composites.take(operator, image, options, True, takes_masks=needs_no_indices)
        if result is not None:
            return result
    if is_mean:
        return image.mean(list(range(-operator.dims, 0)), keepdim=True)
    results = apply(operator, image, *options, True)
    return results[0] if operator.is_max else results


def apply(operator: Operator, *args: Any) -> Any:
    """A differentiable call with the arguments of the custom operator. In eager code it gains forward AD and vmap."""
    if torch.onnx.is_in_onnx_export() or (torch.compiler.is_compiling() and _is_transformed(args[0])):
        return aten_op(operator)(*args[:-1])
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return custom_op(operator)(*args)
    if _internals.is_functionalizing():  # which has no rule for an autograd.Function
        return aten_op(operator)(*args[:-1])
    return _Eager.apply(operator, *args)


def _is_transformed(tensor: Tensor) -> bool:
    """In compiled code a custom operator would lose a tangent, and a wrapped tensor hides that it needs a gradient."""
    if not tensor.is_floating_point():
        return False
    return _internals.is_transforming() or forward_ad.unpack_dual(tensor).tangent is not None


def _is_plain(tensor: Tensor) -> bool:
    return composites.is_plain(_internals.dispatch_keys(tensor), tensor, _environment.device_type())


def _remember(operator: Operator, ctx: Any, inputs: Sequence[Any], output: Any) -> list[Tensor]:
    """Sets up `ctx`, and returns the tensors that it saved: the forward's input and, for max, its indices."""
    *arguments, ctx.keep_layout = inputs
    image, *ctx.options = arguments[operator.backward :]
    saved = [image]
    if operator.is_max:
        saved.append(ctx.options.pop() if operator.backward else output[1])
    if operator.adaptive and operator.backward:
        ctx.options = [list(inputs[0].shape[-operator.dims :])]
    ctx.operator, ctx.arguments = operator, len(inputs)
    ctx.save_for_backward(*saved)
    return saved


def _linear(ctx: Any, vector: Tensor, backward: bool) -> Tensor:
    """With the indices fixed, a pool is linear. This applies it, or its transpose, to a vector."""
    operator = ctx.operator._replace(backward=backward)
    image, *indices = ctx.saved_tensors
    if backward:
        image = blank_like(image, vector) if get_proxy_mode() else image
        return apply(operator, vector, image, *([] if operator.adaptive else ctx.options), *indices, ctx.keep_layout)
    if not indices:
        return apply(operator, vector, *ctx.options, ctx.keep_layout)
    return _at(vector, indices[0], operator.dims)


def _at(vector: Tensor, indices: Tensor, dims: int) -> Tensor:
    """The vmap of `torch.autograd.functional` has no rule for `flatten`."""
    cells, winners = (each.reshape(*each.shape[:-dims], math.prod(each.shape[-dims:])) for each in (vector, indices))
    return cells.gather(-1, winners).view(indices.shape)


def _gradients(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(ctx, gradient, not ctx.operator.backward), *[None] * (ctx.arguments - 1)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(operator: Operator, *args: Any) -> Any:
        if all(_is_plain(arg) for arg in args if isinstance(arg, Tensor)):  # the dispatcher would have nothing to do
            return compute(operator, *args)
        return custom_op(operator)(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_forward(*_remember(inputs[0], ctx, inputs[1:], output))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if not ctx.operator.is_max or ctx.operator.backward:
            return _linear(ctx, tangents[1], ctx.operator.backward)
        with _internals.forward_ad_on():  # or an outer transform would take what `gather` gives for a constant
            return _linear(ctx, tangents[1], backward=False), None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], operator: Operator, *args: Any) -> tuple[Any, Any]:
        """Folds the mapped dimension into the first one, which is never pooled."""
        stacked = [
            (arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0))
            if isinstance(arg, Tensor)
            else arg
            for arg, dim in zip(args, in_dims[1:], strict=True)
        ]
        results = apply(operator, *(arg.flatten(0, 1) if isinstance(arg, Tensor) else arg for arg in stacked))
        if isinstance(results, Tensor):
            return results.unflatten(0, stacked[0].shape[:2]), 0
        return tuple(result.unflatten(0, stacked[0].shape[:2]) for result in results), (0, 0)


def _register(operator: Operator) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _remember(operator, ctx, inputs, output)

    def keep_offsets(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        image, *ctx.options = inputs
        ctx.input = image.shape, image.stride()
        ctx.save_for_backward(output[1])

    def route(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *options, keep_layout = ctx.options
        backward = custom_op(operator._replace(backward=True))
        return backward(gradient, *ctx.input, *options, *ctx.saved_tensors, keep_layout), *[None] * len(ctx.options)

    def keep_routes(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _, _, _, *ctx.options, offsets, _ = inputs
        ctx.arguments = len(inputs)
        ctx.save_for_backward(offsets)

    def pick(ctx: Any, vector: Tensor) -> tuple[Tensor | None, ...]:
        indices = to_indices(ctx.saved_tensors[0], vector.shape[-operator.dims :], ctx.options)
        return _at(vector, indices, operator.dims), *[None] * (ctx.arguments - 1)

    name = f"flagpool::{custom_name(operator)}"
    if operator.form == "aten":
        torch.library.register_autograd(name, _gradients, setup_context=setup_context, lib=library)
    elif operator.form == "offsets":
        backward, keep = (pick, keep_routes) if operator.backward else (route, keep_offsets)
        torch.library.register_autograd(name, backward, setup_context=keep, lib=library)


for _operator in DEFINED:
    _register(_operator)
