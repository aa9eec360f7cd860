"""Differentiable pooling functions with the signatures of `torch.nn.functional`. They patch nothing.

A channels-last input gives channels-last results. Tensors that the kernels cannot take go to PyTorch's own.
The `max_pool` functions also take bool and integer tensors.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from flagpool._ops.operators import Operator
from flagpool._torch import derivatives as _derivatives

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]

_Size = int | Sequence[int]
_OutputSize = int | Sequence[int | None]
_HALVES = (torch.float16, torch.bfloat16)


def avg_pool1d(
    input: Tensor,
    kernel_size: _Size,
    stride: _Size | None = None,
    padding: _Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """See `torch.nn.functional.avg_pool1d`."""
    if has_torch_function_unary(input):
        return _overridden(avg_pool1d, input, kernel_size, stride, padding, ceil_mode, count_include_pad)
    return _run(False, False, 1, input, *_window(1, kernel_size, stride, padding), ceil_mode, count_include_pad, None)


def _average(name: str) -> Callable[..., Tensor]:
    def pool(
        input: Tensor,
        kernel_size: _Size,
        stride: _Size | None = None,
        padding: _Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if has_torch_function_unary(input):
            return _overridden(
                pool, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
            )
        dims = _dims(name)
        window = _window(dims, kernel_size, stride, padding)
        divisor = None if divisor_override is None else _integer(divisor_override)
        return _run(False, False, dims, input, *window, ceil_mode, count_include_pad, divisor)

    return _named(name, pool)


def _max(name: str) -> Callable[..., Any]:
    def pool(
        input: Tensor,
        kernel_size: _Size,
        stride: _Size | None = None,
        padding: _Size = 0,
        dilation: _Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if has_torch_function_unary(input):
            return _overridden(pool, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
        dims = _dims(name)
        window = _window(dims, kernel_size, stride, padding)
        return _run(True, False, dims, input, *window, _listed(dims, dilation, 1), ceil_mode, indices=return_indices)

    return _named(name, pool)


def _adaptive_average(name: str) -> Callable[..., Tensor]:
    def pool(input: Tensor, output_size: _OutputSize) -> Tensor:
        if has_torch_function_unary(input):
            return _overridden(pool, input, output_size)
        dims = _dims(name)
        return _run(False, True, dims, input, _output_size(dims, input, output_size))

    return _named(name, pool)


def _adaptive_max(name: str) -> Callable[..., Any]:
    def pool(input: Tensor, output_size: _OutputSize, return_indices: bool = False) -> Any:
        if has_torch_function_unary(input):
            return _overridden(pool, input, output_size, return_indices)
        dims = _dims(name)
        return _run(True, True, dims, input, _output_size(dims, input, output_size), indices=return_indices)

    return _named(name, pool)


def _dims(name: str) -> int:
    """From the name, because torch.compile would make a captured integer symbolic."""
    return int(name[-2])


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"See `torch.nn.functional.{name}`."
    return function


def _overridden(function: Callable[..., Any], input: Tensor, *options: Any) -> Any:
    """A subclass sees one call, as it does of PyTorch's functions."""
    return handle_torch_function(function, (input,), input, *options)


def _run(is_max: bool, adaptive: bool, dims: int, input: Tensor, *options: Any, indices: bool = False) -> Any:
    """A 1D pool is the 2D one on a single row."""
    if input.dim() - dims not in (1, 2):
        raise RuntimeError(f"expected a {dims + 1}D or {dims + 2}D input, but got one of shape {list(input.shape)}")
    if dims == 1:
        results = _run(is_max, adaptive, 2, input.unsqueeze(-2), *options, indices=indices)
        return (results[0].squeeze(-2), results[1].squeeze(-2)) if indices else results.squeeze(-2)
    pool = Operator(is_max, adaptive, dims, False)
    if input.is_quantized or input.is_mkldnn or input.is_complex():  # PyTorch serves these above its leaf operators
        stock = getattr(torch.nn.functional, pool.family)
        return stock(input, *options, return_indices=True) if indices else stock(input, *options)
    if dims == 3 and input.is_cpu and input.dtype in _HALVES and torch.is_autocast_enabled("cpu"):
        input = input.float()  # the only pools that autocast touches
    return _derivatives.apply(pool, input, *options, True) if indices else _derivatives.pooled(pool, input, *options)


def _window(dims: int, kernel_size: _Size, stride: _Size | None, padding: _Size) -> list[list[int]]:
    has_stride = stride is not None and (not isinstance(stride, Sequence) or len(stride) > 0)
    return [
        _listed(dims, kernel_size, 1),
        _listed(dims, stride if has_stride else kernel_size, 1),
        _listed(dims, padding, 0),
    ]


def _output_size(dims: int, input: Tensor, output_size: _OutputSize) -> list[int]:
    if isinstance(output_size, Sequence) and len(output_size) == dims and input.dim() >= dims:
        output_size = [input.shape[i - dims] if size is None else size for i, size in enumerate(output_size)]
    return _listed(dims, output_size, 1)


def _listed(dims: int, value: Any, for_row: int) -> list[Any]:
    """An argument as ATen takes it. `for_row` is its value along the single row of a 1D pool."""
    values = value if isinstance(value, Sequence) else [value] * dims
    return [for_row] * (dims == 1) + [_integer(v) for v in values]


def _integer(value: Any) -> int | SymInt:
    return value if isinstance(value, (int, SymInt)) else operator.index(value)


avg_pool2d = _average("avg_pool2d")
avg_pool3d = _average("avg_pool3d")
max_pool1d = _max("max_pool1d")
max_pool2d = _max("max_pool2d")
max_pool3d = _max("max_pool3d")
adaptive_avg_pool1d = _adaptive_average("adaptive_avg_pool1d")
adaptive_avg_pool2d = _adaptive_average("adaptive_avg_pool2d")
adaptive_avg_pool3d = _adaptive_average("adaptive_avg_pool3d")
adaptive_max_pool1d = _adaptive_max("adaptive_max_pool1d")
adaptive_max_pool2d = _adaptive_max("adaptive_max_pool2d")
adaptive_max_pool3d = _adaptive_max("adaptive_max_pool3d")
