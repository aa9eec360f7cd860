"""The operators as `torch.ops.flagpool.*`, which torch.compile can put in a graph.

Each has the arguments of its ATen twin, none of them optional, and then `keep_layout`. The private ones are the forms
of `max_pool` without indices; their backward takes the size and strides of the input, and not the tensor.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from flagpool import _environment, _internals
from flagpool._ops.contract import offsets_dtype
from flagpool._ops.layouts import MASKS, Layout, innermost_channels
from flagpool._ops.offsets import to_offsets
from flagpool._ops.operators import OPERATORS, Operator
from flagpool._runtime import runner
from flagpool._torch.stock import aten_op, gradient_from_offsets, outline, safely

_FIXED_MAX = [operator for operator in OPERATORS if operator.is_max and not operator.adaptive]
DEFINED = (
    *OPERATORS,
    *(operator._replace(form="offsets") for operator in _FIXED_MAX),
    *(operator._replace(form="values") for operator in _FIXED_MAX if not operator.backward),
)

library = torch.library.Library("flagpool", "DEF")


def custom_name(operator: Operator) -> str:
    if operator.form == "aten":
        return operator.name
    return f"_{operator.family}_{operator.form}" + "_backward" * operator.backward


def custom_op(operator: Operator) -> Any:
    return getattr(torch.ops.flagpool, custom_name(operator)).default


def compute(operator: Operator, *args: Any) -> Any:
    """Runs the kernels, or else the stock operator. Either way the results have the same strides."""
    with _internals.no_torch_function():
        *arguments, keep_layout = _with_layout(operator, args)
        if args[0].device.type == _environment.device_type():
            call = runner.call_of(operator, arguments, keep_layout, takes_masks=_is_fixed_max_forward(operator))
            if done := runner.run(call, arguments):
                runner.remember(f"flagpool::{custom_name(operator)}", args, operator, done[1])
                return done[0]
        return _through_aten(operator, False, *args)


def _is_fixed_max_forward(operator: Operator) -> bool:
    return operator.is_max and not operator.adaptive and not operator.backward


def _with_layout(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if operator.form == "aten" or not operator.backward:
        return args
    gradient, shape, strides, *rest = args
    return gradient, Layout(tuple(shape), tuple(strides), gradient.dtype, gradient.device), *rest


def _through_aten(operator: Operator, is_fake: bool, *args: Any) -> Any:
    *arguments, keep_layout = _with_layout(operator, args)
    first, image = arguments[0], arguments[operator.backward]
    image = image if isinstance(image, Layout) else outline(image)
    if operator.backward and operator.form == "offsets":
        results = [
            first.new_empty(image.shape)
            if is_fake
            else gradient_from_offsets(operator, first, image, arguments[2:-1], arguments[-1])
        ]
    elif _is_fixed_max_forward(operator):
        results = _max_through_aten(operator, is_fake, *arguments)
    else:
        stock = safely(operator, aten_op(operator), *arguments)
        results = list(stock) if isinstance(stock, tuple) else [stock]

    channels = innermost_channels(operator, image, keep_layout)
    order = sorted(range(len(image.shape)), key=lambda dim: dim == channels)
    shape = image.shape if operator.backward else results[0].shape
    copies = [
        torch.empty_permuted(shape, order, dtype=t.dtype, device=first.device).copy_(t.reshape(shape)) for t in results
    ]
    return tuple(copies) if len(copies) > 1 else copies[0]


def _max_through_aten(operator: Operator, is_fake: bool, image: Tensor, *options: Any) -> list[Tensor]:
    """Only the CPU has stock kernels for masks, and none for bool."""
    is_mask = image.dtype in MASKS and not (is_fake or image.is_meta)
    source = image.to("cpu", torch.uint8 if image.dtype == torch.bool else image.dtype) if is_mask else image
    values, winners = aten_op(operator)(source, *options)
    if operator.form == "offsets" and is_fake:
        winners = winners.to(offsets_dtype(operator.dims, *options))
    elif operator.form == "offsets":
        winners = to_offsets(winners, image.shape[-operator.dims :], options)
    return [values.to(image.dtype), winners][: 1 if operator.form == "values" else 2]


def _schema(operator: Operator) -> str:
    window = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"
    if operator.adaptive:
        options = [] if operator.backward else ["SymInt[] output_size"]
    elif operator.is_max:
        options = [window, "SymInt[] dilation, bool ceil_mode"]
    else:
        options = [window, "bool ceil_mode, bool count_include_pad, int? divisor_override"]
    tensors, winners = ["Tensor input"], []
    if operator.backward and operator.form == "offsets":
        tensors, winners = ["Tensor grad_output, SymInt[] input_size, SymInt[] input_stride"], ["Tensor offsets"]
    elif operator.backward:
        tensors, winners = ["Tensor grad_output, Tensor input"], ["Tensor indices"] * operator.is_max
    returns = (
        "(Tensor, Tensor)" if operator.is_max and not operator.backward and operator.form != "values" else "Tensor"
    )
    return f"{custom_name(operator)}({', '.join([*tensors, *options, *winners, 'bool keep_layout'])}) -> {returns}"


def _define(operator: Operator) -> None:
    name = custom_name(operator)
    library.define(_schema(operator), tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, functools.partial(compute, operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"flagpool::{name}", functools.partial(_through_aten, operator, True), lib=library)


for _operator in DEFINED:
    _define(_operator)
