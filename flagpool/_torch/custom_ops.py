"""The operators as `torch.ops.flagpool.*`, which torch.compile can put in a graph, and their derivatives.

Each has the arguments of its ATen twin, none of them optional, and then `keep_layout`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagpool import _environment
from flagpool._ops.contract import innermost_channels
from flagpool._ops.operators import OPERATORS, Operator
from flagpool._runtime.runner import runner
from flagpool._torch.stock import aten_op, safely

_library = torch.library.Library("flagpool", "DEF")


def custom_op(operator: Operator) -> Any:
    return getattr(torch.ops.flagpool, operator.name).default


def compute(operator: Operator, *args: Any) -> Any:
    """Runs the kernels, or else the stock operator. Either way the results have the same strides."""
    if args[0].device.type != _environment.device_type():
        return _through_aten(operator, *args)
    return _runner(operator, args[-1])(*args[:-1])


@functools.cache
def _runner(operator: Operator, keep_layout: bool) -> Callable[..., Any]:
    return runner(operator, keep_layout, lambda *args: _through_aten(operator, *args, keep_layout))


def _through_aten(operator: Operator, *args: Any) -> Any:
    *arguments, keep_layout = args
    image = args[operator.backward]
    results = safely(operator, aten_op(operator), *arguments)
    channels = innermost_channels(operator, image, keep_layout)
    order = sorted(range(image.dim()), key=lambda dim: dim == channels)

    def laid_out(result: Tensor) -> Tensor:
        shape = image.shape if operator.backward else result.shape
        return torch.empty_permuted(shape, order, dtype=result.dtype, device=result.device).copy_(result.reshape(shape))

    return tuple(map(laid_out, results)) if isinstance(results, tuple) else laid_out(results)


def _schema(operator: Operator) -> str:
    window = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"
    if operator.adaptive:
        options = [] if operator.backward else ["SymInt[] output_size"]
    elif operator.is_max:
        options = [window, "SymInt[] dilation, bool ceil_mode"]
    else:
        options = [window, "bool ceil_mode, bool count_include_pad, int? divisor_override"]
    indices = ["Tensor indices"] * (operator.is_max and operator.backward)
    arguments = [*["Tensor grad_output"] * operator.backward, "Tensor input", *options, *indices, "bool keep_layout"]
    returns = "(Tensor, Tensor)" if operator.is_max and not operator.backward else "Tensor"
    return f"{operator.name}({', '.join(arguments)}) -> {returns}"


def apply(operator: Operator, *args: Any) -> Any:
    """A differentiable call. Eager code skips the dispatcher, and gains forward AD and vmap."""
    if torch.compiler.is_compiling():
        return custom_op(operator)(*args)
    return _Eager.apply(operator, *args)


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
        return apply(operator, vector, image, *([] if operator.adaptive else ctx.options), *indices, ctx.keep_layout)
    if not indices:
        return apply(operator, vector, *ctx.options, ctx.keep_layout)
    return vector.flatten(-operator.dims).gather(-1, indices[0].flatten(-operator.dims)).view(indices[0].shape)


def _gradients(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(ctx, gradient, not ctx.operator.backward), *[None] * (ctx.arguments - 1)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(operator: Operator, *args: Any) -> Any:
        is_plain = all(type(arg) in (Tensor, torch.nn.Parameter) for arg in args if isinstance(arg, Tensor))
        return compute(operator, *args) if is_plain else custom_op(operator)(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_forward(*_remember(inputs[0], ctx, inputs[1:], output))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, *gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        tangent = _linear(ctx, tangents[1], ctx.operator.backward)
        return (tangent, None) if ctx.operator.is_max and not ctx.operator.backward else tangent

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


def _define(operator: Operator) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _remember(operator, ctx, inputs, output)

    name = f"flagpool::{operator.name}"
    _library.define(_schema(operator), tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(operator.name, functools.partial(compute, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(name, functools.partial(_through_aten, operator), lib=_library)
    torch.library.register_autograd(name, _gradients, setup_context=setup_context, lib=_library)


for _operator in OPERATORS:
    _define(_operator)
