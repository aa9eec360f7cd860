"""Puts flagpool's operators into PyTorch's dispatcher, and takes them out again."""

import contextlib
import functools
import os
import re
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from flagpool import _internals
from flagpool._ops.operators import OPERATORS, Operator
from flagpool._runtime import replay, runner
from flagpool._torch import compile as compiling
from flagpool._torch.composites import GRADIENT, composite
from flagpool._torch.custom_ops import DEFINED, custom_name, custom_op
from flagpool._torch.leaves import leaf


class Selection(NamedTuple):
    families: frozenset[str] = frozenset()
    keep_layout: bool = False
    device_type: str = ""
    waits: bool = True
    refusal: str | None = None  # why the overrides only watch


lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
was_ever_installed = False

# A thread that has looked up an override, and waits for the GIL to run it, crashes if the override is freed
# meanwhile. A handle keeps it alive, so handles outlive their registration by far longer than such a wait. Time
# alone is no measure of that: the whole process can be suspended, or starved of CPU, while a thread waits.
_GRACE_SECONDS, _GRACE_CHANGES = 10.0, 256
_retired: deque[tuple[float, list[Any]]] = deque()
_handles: list[Any] = []
_library: torch.library.Library | None = None
_installed: Selection | None = Selection()  # None while it changes, and after an interrupt
_replayable: list[tuple[str, str]] = []  # the names and keys of the overrides that replay is not yet in front of
_rerouted: list[Any] = []  # operators for which Python's dispatcher may have cached a choice of kernel
_exit_hooks: list[Any] = []


@_internals.hidden_from_dynamo
def install(selection: Selection) -> None:
    """Makes the dispatcher hold just this selection, whatever an interrupted call has left there."""
    global _installed, _library, was_ever_installed
    with lock:
        if selection == _installed:
            return
        _installed = None
        _uninstall()
        runner.waits, runner.refusal = selection.waits, selection.refusal
        compiling.follow(frozenset() if selection.refusal else selection.families, selection.device_type)
        if selection.families:
            _library, was_ever_installed = torch.library.Library("aten", "IMPL"), True
            # At exit torch unregisters the library, and replay must go just before it does.
            _exit_hooks.append(weakref.finalize(_library, replay.withdraw))
            with _overriding_quietly():
                for operator in (operator for operator in OPERATORS if operator.family in selection.families):
                    _override_leaves(operator, selection)
                    if not operator.backward and operator.adaptive != operator.is_max:
                        _override_composites(operator, selection)
            _internals.allow_overrides(_library)
            _offer_own_operators(selection)
            _put_replay_in_front(selection)
        _installed = selection


@contextlib.contextmanager
def _overriding_quietly() -> Iterator[None]:
    """`catch_warnings` would also make Python forget which warnings it has already shown."""
    ignored = ("ignore", re.compile("(?s).*Overriding a previously registered kernel"), UserWarning, None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, ignored)
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignored]


def _override_leaves(operator: Operator, selection: Selection) -> None:
    key = selection.device_type.upper()
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))  # none is left after it, so calls need not carry them
    for name in filter(None, (operator.name, operator.out_overload)):
        stock = functools.partial(_stock_kernel(f"aten::{name}", key), keys)
        _register(f"aten::{name}", key, leaf(operator, selection.keep_layout, stock), replays=name == operator.name)


def _override_composites(operator: Operator, selection: Selection) -> None:
    """At the autograd key, and for inference mode at BackendSelect: a backend's would make exports keep them whole."""
    autograd, select = f"Autograd{selection.device_type.upper()}", torch.DispatchKey.BackendSelect
    for short in (operator.family, *["max_pool1d"] * (operator.family == "max_pool2d")):
        name, op = f"aten::{short}", getattr(torch.ops.aten, short).default
        _rerouted.append(op)

        def pass_on(keys: torch.DispatchKeySet, *args: Any, op: Any = op) -> Any:
            return op.redispatch(_internals.keys_after(select, keys), *args)

        # Replay steps aside straight to ATen's composite, so it stays out of the way of another library's kernel.
        is_aten = not any(_internals.has_kernel(name, key) for key in (autograd, selection.device_type.upper()))
        for key, step_aside in ((autograd, _stock_kernel(name, autograd)), (select.name, pass_on)):
            kernel = composite(name, operator, selection.device_type, selection.keep_layout, step_aside)
            _register(name, key, kernel, replays=is_aten, with_keyset=True)
        _internals.forget_dispatch(op)


def _offer_own_operators(selection: Selection) -> None:
    """To replay. Compiled graphs call the custom operators, and would otherwise enter Python twice for each."""
    backend = selection.device_type.upper()
    _replayable.append((GRADIENT, f"Autograd{backend}"))
    _rerouted.append(torch.ops.flagpool._gradient.default)
    for operator in (operator for operator in DEFINED if operator.family in selection.families):
        keys = [backend] if operator.form == "values" else [backend, f"Autograd{backend}"]
        _replayable.extend((f"flagpool::{custom_name(operator)}", key) for key in keys)
        _rerouted.append(custom_op(operator))


def _stock_kernel(name: str, key: str) -> Callable[..., Any]:
    """The kernel that is about to be overridden. If it is another library's, it can go before ours does."""
    kernel = torch.library.get_kernel(name, key)

    def call(*args: Any, **outs: Any) -> Any:
        try:
            return kernel.call_boxed(*args, **outs)
        except RuntimeError as error:
            if "SafeKernelFunction has been invalidated" not in str(error):
                raise
        with lock:
            selection = _installed or Selection()
            install(Selection())
            uncovered = torch.library.get_kernel(name, key)
            install(selection)
        return uncovered.call_boxed(*args, **outs)

    return call


def _register(name: str, key: str, override: Callable[..., Any], replays: bool, with_keyset: bool = False) -> None:
    def kernel(*args: Any, **outs: Any) -> Any:
        if replay.is_fresh:  # not on the thread that built it: a program must not find the tables changing under it
            with lock:
                _put_replay_in_front(_installed or Selection())
        return override(*args, **outs)

    assert _library is not None
    _library.impl(name, _internals.hidden_from_dynamo(kernel), key, with_keyset=with_keyset, allow_override=True)
    _handles.append(torch.library.get_kernel(name, key))
    if replays:
        _replayable.append((name, key))


def _put_replay_in_front(selection: Selection) -> None:
    if (selection.device_type == "cuda" and replay.load()) or replay.library is not None:
        while _replayable:
            name, key = _replayable.pop()
            # While replay was being built, another library may have put its own kernel on top of ours.
            is_own = name.startswith("flagpool::")
            if is_own or _internals.was_registered_in(__file__, torch.library.get_kernel(name, key)):
                replay.front(name, key, selection.keep_layout)
                _handles.append(torch.library.get_kernel(name, key))


def _uninstall() -> None:
    global _handles, _library
    now = time.monotonic()
    while len(_retired) > _GRACE_CHANGES and _retired[0][0] < now - _GRACE_SECONDS:
        _retired.popleft()
    _retired.append((now, _handles))
    for hook in _exit_hooks:
        hook.detach()
    _exit_hooks.clear()
    replay.withdraw()
    if _library is not None:
        _internals.unregister(_library)
    _handles, _library = [], None
    for op in _rerouted:
        _internals.forget_dispatch(op)
    _rerouted.clear()
    _replayable.clear()
