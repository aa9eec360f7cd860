"""Finds the plan for a call. The first call of a kind makes it; later ones only allocate and launch."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flagpool._ops import stock
from flagpool._ops.calls import INVALID, TENSORS, Call, Declined
from flagpool._ops.contract import backward_of, describe
from flagpool._ops.layouts import Layout
from flagpool._ops.operators import Form, Operator, Options
from flagpool._problem.operands import BIAS, SRC, SRC_WINNERS, VECTOR_BYTES, WEIGHTS
from flagpool._runtime.binaries import Delayed
from flagpool._runtime.executable import Executable, Results, address
from flagpool._runtime.ledger import UNLISTED, Entry, Ledger
from flagpool._runtime.native import replay
from flagpool._runtime.native.layout import SHARED
from flagpool._runtime.policy import Policy, is_capturing

NO_STORAGE = "a tensor whose storage was freed"

Observer = Callable[[Call, str | None, Tensor | None], None]  # is told each call, why it went to stock, and its weight

_log = logging.getLogger("flagpool")


@dataclass
class Runtime:
    policy: Policy = field(default_factory=Policy)
    waits: bool = True  # for a kernel to compile, rather than hand its calls back meanwhile
    refusal: str | None = None  # why every call is to be handed back
    observer: Observer | None = None

    @property
    def ledger(self) -> Ledger:
        return self.policy.ledger

    def observe(self, observer: Observer | None) -> None:
        self.observer, SHARED.is_watched = observer, observer is not None


RUNTIME = Runtime()


def layout(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address(tensor) % VECTOR_BYTES == 0)


def call_of(operator: Operator, arguments: dict[str, Any], keep_layout: bool, takes_masks: bool = False) -> Call:
    """From ATen's arguments, by name. The input of a backward may be just its layout."""
    tensors: dict[str, Any] = {
        name: layout(it) if isinstance(it, Tensor) else it for name, it in arguments.items() if name in TENSORS
    }
    return Call(operator, Options.among(arguments), **tensors, keep_layout=keep_layout, takes_masks=takes_masks)


_READ = {SRC_WINNERS: "winners", WEIGHTS: "weight", BIAS: "bias"}  # beside the source


def run(call: Call, arguments: dict[str, Any], outs: Sequence[Tensor] = (), name: str = "") -> Results | None:
    """None means that the caller must hand the call back. `name` is that of the operator in the dispatcher."""
    names = {SRC: "grad_output" if call.grad_output else "input"}
    names |= {role: each for role, each in _READ.items() if getattr(call, each)}
    inputs, entry = {role: arguments[each] for role, each in names.items()}, None
    try:
        if RUNTIME.refusal:
            raise Declined(RUNTIME.refusal)
        if outs:
            call = call._replace(outs=_fitted(call, outs))
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in (*inputs.values(), *outs)):
            raise Declined(NO_STORAGE)
        entry = RUNTIME.policy.entry(call, may_defer=_stock_can_stand_in(call, name))
        entry.runs += 1
        executable = _ready(entry, trains=inputs[SRC].requires_grad and torch.is_grad_enabled())
        results = executable(inputs, outs)
    except Declined as reason:
        _count(call, str(reason), inputs)
        is_final = entry and entry.reason is not None and name.startswith("aten::") and stock.needs_no_help(call)
        if entry and is_final and _awaits(name, entry):
            replay.remember_stock(entry.slot, entry.most_cells)
        return None
    _count(call, None, inputs)
    if _awaits(name, entry):
        passed = [each for each, value in arguments.items() if isinstance(value, Tensor)]
        places = {role: passed.index(each) for role, each in names.items()}
        replay.remember(entry.slot, executable, places)
        if (like := entry.resized_from) and _replay_can_resize(call, name) and RUNTIME.ledger.holds(like):
            replay.remember_patterns(like.slot, like.patterns, places)
    return results


def _replay_can_resize(call: Call, name: str) -> bool:
    """Only ATen can tell the layout of a filter's result, and a custom operator has sizes among its other arguments."""
    return name.startswith("aten::") and not call.weight and not RUNTIME.observer


def _stock_can_stand_in(call: Call, name: str) -> bool:
    """ATen's kernel knows no `keep_layout`. A custom operator restores that, but would have to make offsets."""
    if name.startswith("aten::"):
        return not (call.keep_layout and call.operator.family.dims == 3)
    return call.operator.form != Form.OFFSETS


def _awaits(name: str, entry: Entry) -> bool:
    """Whether a front waits to be told what to do with this call the next time."""
    return replay.missed(name) is not None and RUNTIME.ledger.holds(entry)


def _count(call: Call, handed_back: str | None, inputs: dict[int, Tensor]) -> None:
    if handed_back == UNLISTED:
        return
    if handed_back:
        _log.debug("handed back %s: %s", call, handed_back)
    RUNTIME.ledger.count(call, handed_back)
    if RUNTIME.observer:
        RUNTIME.observer(call, handed_back, inputs.get(WEIGHTS))


def _ready(entry: Entry, trains: bool) -> Executable:
    call, executable = entry.call, entry.executable
    if executable is None:
        raise Declined(entry.reason)
    if executable.launchers is None:
        executable.request()
        has_a_backward = not call.operator.backward and call.operator.form in (Form.ATEN, Form.OFFSETS)
        if trains and has_a_backward and entry.is_tailored and not call.outs:
            backward = RUNTIME.policy.entry(backward_of(call, executable.results), may_defer=False).executable
            if backward:
                backward.request()  # compiles while the forward pass runs
        try:
            executable.load(RUNTIME.waits or torch.are_deterministic_algorithms_enabled() or is_capturing(call))
        except Declined as reason:
            if not isinstance(reason, Delayed):
                entry.executable, entry.reason = None, str(reason)
            raise
        if executable.device.type == "cuda":
            replay.start_building()
    return executable


def _fitted(call: Call, outs: Sequence[Tensor]) -> tuple[Layout, ...]:
    """Resizes out tensors as ATen does."""
    pairs = list(zip(outs, describe(call)[1], strict=True))
    if any(out.dtype != wanted.dtype or out.device != wanted.device for out, wanted in pairs):
        raise Declined(INVALID)
    for out, (shape, strides, *_) in pairs:
        if out.shape != shape:
            if out.numel() and call.operator.family.warns_on_resize:
                message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
                warnings.warn(f"{message}, which does not match the required output shape {list(shape)}.", stacklevel=1)
            out.resize_(shape).as_strided_(shape, strides)
        elif any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
            raise Declined("an out tensor that overlaps itself")
    return tuple(map(layout, outs))
