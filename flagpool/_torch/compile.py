"""`torch.compile(backend="flagpool")`: Inductor, with flagpool's kernels for the pools that it handles badly."""

import functools
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from flagpool import _environment, _internals
from flagpool._ops.contract import FLOATS
from flagpool._ops.operators import OPERATORS, Operator
from flagpool._torch.custom_ops import custom_op
from flagpool._torch.stock import aten_op

_LARGEST_FUSED_WINDOW = 25  # Inductor unrolls windows up to this many cells


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    rewrites: dict[Any, Any] = {aten_op(operator): functools.partial(_rewritten, operator) for operator in OPERATORS}
    # The compile caches know nothing of rewrites, and would mix these graphs up with plain Inductor's.
    rules = hashlib.sha256(
        b"".join(Path(__file__).with_name(name).read_bytes() for name in ("compile.py", "custom_ops.py"))
    )
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}flagpool-{_environment.device_type()}-{rules.hexdigest()}"):
        return _internals.compile_with_inductor(graph, inputs, rewrites, mode, options)


def _rewritten(operator: Operator, *args: Any) -> Any:
    if args[0].device.type != _environment.device_type() or args[0].dtype not in FLOATS:
        return NotImplemented
    if not operator.adaptive and not operator.backward:
        defaults = ([], [0], [1], False) if operator.is_max else ([], [0], False, True, None)
        args += defaults[len(args) - 2 :]
    return NotImplemented if _inductor_fuses_well(operator, args) else custom_op(operator)(*args, False)


def _inductor_fuses_well(operator: Operator, args: Sequence[Any]) -> bool:
    """Small disjoint windows. Its 3D backwards are slow even there, and its averages wrong under `ceil_mode`."""
    if operator.adaptive or (operator.dims == 3 and (operator.backward or operator.is_max)):
        return False
    kernel, stride, _, *rest = args[1 + operator.backward :]
    dilation, ceil_mode = rest[:2] if operator.is_max else ([1], rest[0])
    kernel, stride = ((list(values) * operator.dims)[: operator.dims] for values in (kernel, stride or kernel))
    return kernel == stride and max(dilation) == 1 and not ceil_mode and math.prod(kernel) <= _LARGEST_FUSED_WINDOW
