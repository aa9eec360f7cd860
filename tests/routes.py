"""The two routes of a call: through Python, and through native replay.

With no GPU, replay stands at the CPU's key, and its launches go to the interpreter.
"""

import contextlib
import ctypes
import struct
from unittest import mock

import pytest

import flagpool
from flagpool import _internals
from flagpool._problem.operands import ROLES
from flagpool._runtime.interpreter import interpret
from flagpool._runtime.native import library, replay
from flagpool._runtime.runner import RUNTIME
from flagpool._torch import switch
from flagpool._torch.custom_ops import DEFINED, custom_name
from flagpool._torch.registration import REGISTRY
from tests.cases import DEVICE

_launches = []
_LAUNCH = ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)


@ctypes.CFUNCTYPE(ctypes.c_int, *_LAUNCH)
def _launch(config, function, _, extra):
    launch, programs, count = _launches[function], config[0], len(ROLES)
    parameters = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
    numbers = struct.unpack(f"{count}Q{len(launch.scalars)}{'q' if launch.kernel.spec.wide else 'i'}", parameters)
    interpret(launch._replace(scalars=numbers[count:], programs=programs), numbers[:count])
    return 0


def _interpreted_step(executable, step):
    _launches.append(executable.plan.steps[step].launch)
    return replay.Loaded(len(_launches) - 1, 128, 0)


def connect():
    if DEVICE == "cuda":
        assert replay.load(), replay.obstacle()
    else:
        replay.connect(library.opened(), (_launch, None, None), _interpreted_step)


def unregister():
    """Leaves the dispatcher as it was before the first `enable()`."""
    flagpool.disable()
    RUNTIME.ledger.clear()
    switch._selection.cache_clear()
    for group in REGISTRY.groups.values():
        for override in group.overrides:
            override.remove()
    for backend in REGISTRY.fronted:
        names = [f"flagpool::{custom_name(operator)}" for operator in DEFINED]
        places = [(name, key) for name in names for key in (backend, f"Autograd{backend}")]
        for name, key in [*places, ("aten::mean.dim", "BackendSelect")]:
            replay.STATE.functions.withdraw(name.encode(), key.encode())
    REGISTRY.retired += REGISTRY.groups.values()
    REGISTRY.groups, REGISTRY.ready, REGISTRY.fronted = {}, set(), set()


REGISTRY.retired = []  # their kernels must outlive any thread that is about to run one


@contextlib.contextmanager
def through(route):
    """Starts and ends with nothing registered."""
    if route == "native":
        if replay.obstacle() in ("FLAGPOOL_NATIVE is off", "there is no C++ compiler"):
            pytest.skip(replay.obstacle())
        replay.build()
    unregister()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(replay, "STATE", replay.State(has_started_building=True)))
        stack.callback(unregister)
        if route == "native":
            connect()
        else:
            stack.enter_context(mock.patch.dict("os.environ", FLAGPOOL_NATIVE="0"))
        yield route


def without_python():
    """Every one of the Python kernels starts here."""
    return mock.patch.object(_internals, "no_torch_function", side_effect=AssertionError("entered Python"))
