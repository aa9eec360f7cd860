"""Puts flagpool's operators into PyTorch's dispatcher, and takes them out again."""

import functools
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flagpool import _internals
from flagpool._ops.operators import OPERATORS, Operator
from flagpool._runtime.runner import runner
from flagpool._torch.global_average import adaptive_average
from flagpool._torch.stock import safely


class Selection(NamedTuple):
    families: frozenset[str] = frozenset()
    keep_layout: bool = False
    device_type: str = ""


# A thread that has looked up an override, and waits for the GIL to run it, crashes if the override is freed
# meanwhile. A handle keeps it alive, so handles outlive their registration by far longer than such a wait.
_GRACE_SECONDS = 10.0
_retired: deque[tuple[float, list[Any]]] = deque()
_handles: list[Any] = []
_library: torch.library.Library | None = None
_installed = Selection()


def installed() -> Selection:
    return _installed


def install(selection: Selection) -> None:
    """Makes the dispatcher hold just this selection. The caller serialises calls."""
    global _installed, _library
    if selection == _installed:
        return
    _uninstall()
    if not selection.families:
        return
    _library, _installed = torch.library.Library("aten", "IMPL"), selection
    key = selection.device_type.upper()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for operator in (operator for operator in OPERATORS if operator.family in selection.families):
            _override_leaves(_library, operator, key, selection.keep_layout)
            if operator.adaptive and not operator.is_max and not operator.backward:
                _override_composite(_library, operator, key, selection.keep_layout)


def _override_leaves(library: torch.library.Library, operator: Operator, key: str, keep_layout: bool) -> None:
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))  # none is left after it, so calls need not carry them
    for name in filter(None, (operator.name, operator.out_overload)):
        stock = functools.partial(_kernel(name, key).call_boxed, keys)
        _register(library, name, key, runner(operator, keep_layout, functools.partial(safely, operator, stock)))


def _override_composite(library: torch.library.Library, operator: Operator, backend: str, keep_layout: bool) -> None:
    def override(stock: Any) -> Callable[..., Any]:
        def average(keys: Any, image: torch.Tensor, output_size: list[int]) -> Any:
            result = adaptive_average(operator, image, output_size, keep_layout)
            return stock.call_boxed(keys, image, output_size) if result is None else result

        return average

    # Both are fetched first, because registering at one key changes what the other holds.
    for key, stock in [(key, _kernel(operator.family, key)) for key in (f"Autograd{backend}", backend)]:
        _register(library, operator.family, key, override(stock), with_keyset=True)


def _register(
    library: torch.library.Library, name: str, key: str, override: Callable[..., Any], with_keyset: bool = False
) -> None:
    library.impl(name, _internals.hidden_from_dynamo(override), key, with_keyset=with_keyset, allow_override=True)
    _handles.append(_kernel(name, key))


def _kernel(name: str, key: str) -> Any:
    return torch.library.get_kernel(f"aten::{name}", key)


def _uninstall() -> None:
    global _handles, _installed, _library
    if _library is not None:
        now = time.monotonic()
        while _retired and _retired[0][0] < now - _GRACE_SECONDS:
            _retired.popleft()
        _retired.append((now, _handles))
        _internals.unregister(_library)
    _handles, _installed, _library = [], Selection(), None
