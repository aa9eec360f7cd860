"""Puts flagpool's kernels into Inductor's graphs: under `enable()`, and with `backend="flagpool"`."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from flagpool import _environment, _internals
from flagpool._ops.layouts import FLOATS
from flagpool._ops.operators import FAMILIES, OPERATORS, Operator
from flagpool._torch.custom_ops import custom_op
from flagpool._torch.stock import aten_op, blank_like, with_defaults

_LARGEST_FUSED_WINDOW = 25  # Inductor unrolls windows up to this many cells
_WORTH_A_CALL = 2**23  # cells of a gradient, below which our kernel saves the GPU less than calling it costs the host
_POOLS = ("pool", "interpolate", "local_response_norm")  # a graph that names none of these is left alone
_NOT_FOLLOWED = "torch.compile does not reach flagpool on this version of torch, and compiles as it does without it"

STATE = ""  # the switch, as Dynamo guards on it
shortfall: str | None = None  # for the report


class _Graph(NamedTuple):
    """What the rules know of the graph that is being compiled."""

    device_type: str
    families: frozenset[str]
    trains: bool
    returns_indices: bool
    offsets: WeakKeyDictionary[torch.UntypedStorage, Tensor]  # by the indices that they stand for


_graph: _Graph | None = None


def follow(families: frozenset[str], device_type: str) -> None:
    global STATE, shortfall
    STATE = " ".join([device_type, *sorted(families)]) if families else ""
    if families and not _is_wrapped:
        shortfall = _NOT_FOLLOWED


def backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    compile = functools.partial(_internals.compile_with_inductor, graph, inputs, mode, options)
    device_type = _environment.device_type()
    return _with_rules(compile, graph, inputs, device_type, FAMILIES) if device_type else compile()


def _under_the_switch(compile: Callable[[], Any], graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    global shortfall
    if not any(word in module.code.lower() for module in _modules(graph) for word in _POOLS):
        return compile()
    state, is_guarded = STATE, _internals.guard_on(__name__, "STATE")
    if state and is_guarded:
        device_type, *families = state.split()
        return _with_rules(compile, graph, inputs, device_type, frozenset(families))
    if state:
        shortfall = _NOT_FOLLOWED
    return compile()


def _with_rules(
    compile: Callable[[], Any],
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    device_type: str,
    families: frozenset[str],
) -> Any:
    global _graph, shortfall
    swap = _internals.decomposing_by(table)
    if swap is None:
        shortfall = _NOT_FOLLOWED
        return compile()
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    pools = (node for module in _modules(graph) for node in module.graph.nodes if "max_pool" in node.name)
    returns_indices = any(
        isinstance(node.meta.get("example_value"), tuple) and "adaptive" not in node.name for node in pools
    )
    # The disk caches know nothing of our rules, and would mix these graphs up with plain Inductor's.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}flagpool {device_type} {sorted(families)} {_rules_digest()}"
    outer, _graph = _graph, _Graph(device_type, families, trains, returns_indices, WeakKeyDictionary())
    try:
        with swap, config.patch(cache_key_tag=tag):
            return compile()
    finally:
        _graph = outer


def _modules(graph: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    return [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]


@functools.cache
def _rules_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("_torch/*.py"), *package.glob("_ops/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def table() -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, with our rules before its own. It pickles this function, hence the plain name."""
    rules = _internals.inductor_decompositions()
    for operator in OPERATORS:
        if _graph and operator.family in _graph.families:
            rules[aten_op(operator)] = functools.partial(_rewritten, _graph, operator, rules.get(aten_op(operator)))
    return rules


def _rewritten(graph: _Graph, operator: Operator, own: Callable[..., Any] | None, *args: Any) -> Any:
    first = 1 + operator.backward
    tensors, options, indices = args[:first], args[first:], ()
    if operator.backward and operator.is_max:
        options, indices = options[:-1], options[-1:]
    if args[0].device.type == graph.device_type and args[0].dtype in FLOATS:
        options = _spelled_out(operator, options)
        if not _is_sized_by_data(tensors) and not _inductor_fuses_well(graph, operator, options, tensors[-1]):
            if operator.backward:
                tensors = (args[0], blank_like(args[1], args[0]))
            if operator.is_max and not operator.adaptive and not graph.returns_indices:
                return _without_indices(graph, operator, tensors, options, *indices)
            return custom_op(operator)(*tensors, *options, *indices, False)
        if any(len(values) != operator.dims for values in args[first:] if isinstance(values, list)):
            return aten_op(operator)(*tensors, *options, *indices)  # Inductor fails on a list that ATen would repeat
    return own(*args) if own else NotImplemented


def _spelled_out(operator: Operator, options: Sequence[Any]) -> tuple[Any, ...]:
    if operator.adaptive:
        return tuple(options)
    kernel, stride, *rest = with_defaults(operator, options)
    values = (kernel, stride or kernel, *rest)
    return tuple(
        (list(each) * operator.dims)[: operator.dims] if isinstance(each, Sequence) else each for each in values
    )


def _inductor_fuses_well(graph: _Graph, operator: Operator, options: Sequence[Any], image: Tensor) -> bool:
    """Small windows that it can merge into their neighbours. It is slow at the backward of those that overlap.

    Its 3D backwards are slow even if they do not, and its averages wrong under `ceil_mode`.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if operator.adaptive or (operator.dims == 3 and (operator.backward or operator.is_max)):
        return False
    kernel, stride, _, *rest = options
    dilation, ceil_mode = rest[:2] if operator.is_max else ([1], rest[0])
    has_few_cells = statically_known_true(image.numel() < _WORTH_A_CALL)
    is_slow = (operator.backward or graph.trains) if operator.is_max else (operator.backward and not has_few_cells)
    is_small = max(dilation) == 1 and not ceil_mode and math.prod(kernel) <= _LARGEST_FUSED_WINDOW
    return is_small and (kernel == stride or (operator.dims == 2 and not is_slow and max(kernel) <= 3))


def _is_sized_by_data(tensors: Sequence[Tensor]) -> bool:
    """The strides of our results could then not be told while tracing."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(tensors))


def _without_indices(
    graph: _Graph, operator: Operator, tensors: Sequence[Tensor], options: Sequence[Any], indices: Tensor | None = None
) -> Any:
    """The forward also makes indices, in a call of their own that Inductor drops unless something does read them."""
    if indices is None:
        indices = custom_op(operator)(*tensors, *options, False)[1]
        if not graph.trains:
            return custom_op(operator._replace(form="values"))(*tensors, *options, False), indices
        values, offsets = custom_op(operator._replace(form="offsets"))(*tensors, *options, False)
        graph.offsets[indices.untyped_storage()] = offsets
        return values, indices
    gradient, image = tensors
    if (offsets := graph.offsets.get(indices.untyped_storage())) is None or offsets.dim() != indices.dim():
        return custom_op(operator)(*tensors, *options, indices, False)
    return custom_op(operator._replace(form="offsets"))(gradient, image.shape, image.stride(), *options, offsets, False)


# From the start, so that what is compiled before the first `enable()` is compiled again after it.
_is_wrapped = _internals.wrap_inductor(_under_the_switch)
