"""Finds the plan for a call. The first call of a kind makes it; later ones only allocate and launch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._ops.contract import INVALID, Call, Declined, backward_of, describe
from flagpool._ops.layouts import Layout
from flagpool._ops.operators import Operator
from flagpool._problem.operands import VECTOR_BYTES
from flagpool._runtime import replay
from flagpool._runtime.executable import COMPILING, Executable, Results, hardware
from flagpool._runtime.tallies import TALLIES
from flagpool._schedule.plan import Plan, plan

MAX_PLANS = 4096

waits = True  # for a kernel to compile, rather than hand its calls back meanwhile
refusal: str | None = None  # why every call is to be handed back
observer: Callable[[Call, str | None], None] | None = None  # is told of each call, and of why it was handed back

_plans: dict[tuple[Any, ...], Executable | str] = {}  # or the reason why there is none


def layout(tensor: Tensor) -> Layout:
    aligned = _internals.address(tensor) % VECTOR_BYTES == 0
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned)


def call_of(operator: Operator, args: Sequence[Any], keep_layout: bool, takes_masks: bool = False) -> Call:
    """From ATen's arguments. The input of a backward may be just its layout."""
    if not operator.backward:
        return Call(operator, (layout(args[0]),), tuple(args[1:]), keep_layout, takes_masks)
    gradient, image, *options = args
    tensors = [layout(gradient), image if isinstance(image, Layout) else layout(image)]
    if operator.is_max:
        tensors.append(layout(options.pop()))
    return Call(operator, tuple(tensors), tuple(options), keep_layout)


def run(
    call: Call, args: Sequence[Any], outs: Sequence[Tensor] = (), reports: bool = True
) -> tuple[Results, Executable] | None:
    """None means that the caller must hand the call back. It is counted either way, unless nobody `reports` that."""
    operator = call.operator
    try:
        if refusal:
            raise Declined(refusal)
        if outs:
            call = call._replace(outs=_fitted(call, outs))
        executable = _ready(call, trains=args[0].requires_grad and torch.is_grad_enabled())
        results = executable(args[0], args[-1] if operator.backward and operator.is_max else None, outs)
    except Declined as reason:
        if reports:
            count_hand_back(call, str(reason))
        return None
    TALLIES[operator.name].ran += 1
    if observer:
        observer(call, None)
    return results, executable


def count_hand_back(call: Call, reason: str) -> None:
    TALLIES[call.operator.name].handed_back[reason] += 1
    if observer:
        observer(call, reason)


def remember(
    name: str, args: Sequence[Any], operator: Operator, executable: Executable, returns: int = 0, gradient: str = ""
) -> None:
    """Lets replay take the next such call of the operator `name`, which `returns` so many results, or else all."""
    if replay.library is not None and not observer:  # an observer has to see every call
        last = max(i for i, argument in enumerate(args) if isinstance(argument, Tensor))
        winners = last if operator.backward and operator.is_max else 0
        replay.remember_launch(name, operator.name, executable, returns or len(executable.results), winners, gradient)


def forget() -> None:
    _plans.clear()
    replay.forget()


def _ready(call: Call, trains: bool) -> Executable:
    executable = _planned(call)
    if executable.launchers is None:
        must_wait = waits or torch.are_deterministic_algorithms_enabled() or _is_capturing(executable.device)
        executable.request(must_wait)
        if trains and not call.operator.backward and call.operator.form != "values" and not call.outs:
            _planned(backward_of(call, executable.results)).request()  # compiles while the forward pass runs
        try:
            executable.load(must_wait)
        except Declined as reason:
            if str(reason) != COMPILING:
                _plans[_key(call)] = str(reason)
            raise
        if executable.device.type == "cuda":
            replay.start_building()
    return executable


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _key(call: Call) -> tuple[Any, ...]:
    return call[0], call[1], repr(call[2]), *call[3:]  # the options hold lists


def _planned(call: Call) -> Executable:
    """Threads that meet the same new call each plan it, since Ctrl-C or a fork could strand a lock."""
    key = _key(call)
    found = _plans.get(key)
    if found is None:
        try:
            problem, results = describe(call)
            found = Executable(plan(problem, hardware(results[0].device)[0]) if problem else Plan(), results)
        except Declined as reason:
            found = str(reason)
        if len(_plans) >= MAX_PLANS:
            forget()
        _plans[key] = found
    if isinstance(found, str):
        raise Declined(found)
    return found


def _fitted(call: Call, outs: Sequence[Tensor]) -> tuple[Layout, ...]:
    """Resizes out tensors as ATen does."""
    pairs = list(zip(outs, describe(call)[1], strict=True))
    if any(out.dtype != wanted.dtype or out.device != wanted.device for out, wanted in pairs):
        raise Declined(INVALID)
    for out, (shape, strides, *_) in pairs:
        if out.shape != shape:
            if out.numel() and call.operator.warns_on_resize:
                message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
                warnings.warn(f"{message}, which does not match the required output shape {list(shape)}.", stacklevel=1)
            out.resize_(shape).as_strided_(shape, strides)
        elif any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
            raise Declined("an out tensor that overlaps itself")
    return tuple(map(layout, outs))
