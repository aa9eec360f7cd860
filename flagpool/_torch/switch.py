"""`enable` and `disable`: a process-wide stack of requests, of which the latest holds."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from flagpool import _environment
from flagpool._ops.operators import FAMILIES, FAMILY_OF
from flagpool._torch import registration
from flagpool._torch.registration import Selection

Function = TypeVar("Function", bound=Callable[..., Any])


class _Request(NamedTuple):
    owner: object
    selection: Selection
    thread: int
    is_block: bool  # it ends with a `with` block, unlike a plain call


# Process-wide, because autograd runs a CUDA backward on a thread of its own.
_requests: list[_Request] = []


class Switch:
    """Takes effect at once. As a context manager or a decorator, it holds only inside the block or function."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        with registration.lock:
            # Only the latest plain call can matter again: if this one turns out to be a block or a decorator.
            self._request(_plain_calls_since(_latest(lambda request: request.is_block))[:-1], is_block=False)

    def __enter__(self) -> None:
        with registration.lock:
            self._request(self._own_plain_call(), is_block=True)

    def __exit__(self, *exception: object) -> None:
        with registration.lock:
            thread = threading.get_ident()
            block = _latest(lambda request: request.owner is self and request.is_block and request.thread == thread)
            if block < 0:  # a generator can be closed by another thread
                block = _latest(lambda request: request.owner is self and request.is_block)
            _settle(_without([block, *_plain_calls_since(block)]))

    def __call__(self, function: Function) -> Function:
        with registration.lock:
            _settle(_without(self._own_plain_call()))

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        def switched_generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _SwitchedSteps(self, function(*args, **kwargs)))

        return cast(Function, switched_generator if inspect.isgeneratorfunction(function) else switched)

    def _request(self, withdrawn: list[int], is_block: bool) -> None:
        _settle(_without(withdrawn), _Request(self, self._selection, threading.get_ident(), is_block))

    def _own_plain_call(self) -> list[int]:
        return [i for i, request in enumerate(_requests) if request.owner is self and not request.is_block]


class _SwitchedSteps:
    """A generator whose every step runs under a switch, while its caller's code between the steps does not."""

    def __init__(self, switch: Switch, generator: Any) -> None:
        self.send, self.throw, self.close = map(switch, (generator.send, generator.throw, generator.close))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.send(None)


def _latest(matches: Callable[[_Request], bool]) -> int:
    return max((i for i, request in enumerate(_requests) if matches(request)), default=-1)


def _plain_calls_since(start: int) -> list[int]:
    """Those of the calling thread."""
    thread = threading.get_ident()
    return [i for i, request in enumerate(_requests) if i > start and not request.is_block and request.thread == thread]


def _without(places: list[int]) -> list[_Request]:
    return [request for i, request in enumerate(_requests) if i not in places]


def _settle(kept: list[_Request], *added: _Request) -> None:
    """If this is interrupted, what was to be withdrawn still is, and what was to be added is not."""
    try:
        _requests[:] = [*kept, *added]
        registration.install(current())
    except BaseException:
        _requests[:] = kept
        registration.install(current())
        raise


def current() -> Selection:
    return _requests[-1].selection if _requests else Selection()


def enable(
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    keep_layout: bool = False,
    wait: bool = True,
) -> Switch:
    """Runs PyTorch's pooling on flagpool's kernels. A plain call, a context manager or a decorator.

    `include` and `exclude` take names from `torch.nn.functional`; a 1D pool shares its switch with the 2D one.
    `keep_layout` makes the 3D pools return channels-last results for channels-last input, in eager code only.
    With `wait=False`, a call whose kernel is still compiling goes to PyTorch, so its last bits depend on timing.
    """
    families = (FAMILIES if include is None else _families(include)) - _families(exclude or ())
    device_type = _environment.device_type()
    return Switch(
        Selection(families, bool(keep_layout), device_type, bool(wait)) if families and device_type else Selection()
    )


def disable() -> Switch:
    """Returns to PyTorch's own kernels. A plain call, a context manager or a decorator."""
    return Switch(Selection())


def is_enabled() -> bool:
    """Whether any of flagpool's operators is in PyTorch's dispatcher now."""
    with registration.lock:
        registration.install(current())  # in case a second interrupt stopped the repair after the first
        return bool(current().families) and not current().refusal


def _families(names: str | Iterable[str]) -> frozenset[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in listed if name not in FAMILY_OF]:
        raise ValueError(f"unknown pooling functions {unknown}; the known ones are {', '.join(FAMILY_OF)}")
    return frozenset(FAMILY_OF[name] for name in listed)
