"""Python's side of the library: it loads it, and tells it what was done with a call."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from flagpool._autostart import is_set
from flagpool._internals import launching
from flagpool._lowering.lower import Launch
from flagpool._ops.operators import Form
from flagpool._problem.operands import ROLES
from flagpool._runtime.background import in_background
from flagpool._runtime.executable import RESULTS, Executable
from flagpool._runtime.native import layout, library
from flagpool._runtime.native.layout import Memory
from flagpool._runtime.resizing import Pattern
from flagpool._schedule.plan import SCRATCH

_POINTER_BYTES = 8


class Loaded(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    unused_pointers: int = 0  # that Triton adds after the kernel's own parameters
    starts_early: bool = False


@dataclass
class State:
    functions: Any = None  # the library, once it is loaded
    loaded_step: Callable[[Executable, int], Loaded | None] | None = None
    has_started_building: bool = False
    has_failed: bool = False  # a build
    has_news: bool = False  # a build has ended, and nobody has looked at its result


STATE = State()


def obstacle() -> str | None:
    """Why the library cannot be had, as far as that is known without building it."""
    if not is_set("FLAGPOOL_NATIVE", default=True):
        return "FLAGPOOL_NATIVE is off"
    if torch.version.hip:
        return "it does not support ROCm"
    if _driver() and not hasattr(_driver(), "cuFuncGetParamInfo"):
        return "it needs a driver for CUDA 12.4 or later"
    return library.obstacle()


def build() -> None:
    """Returns when the library is there, or cannot be."""
    if not obstacle():
        library.build()
    STATE.has_failed, STATE.has_news = obstacle() is not None, True


def start_building() -> None:
    if not STATE.has_started_building and not STATE.functions and threading.main_thread().is_alive():
        STATE.has_started_building = True
        in_background(build)


def load() -> bool:
    """Loads the library for CUDA, if it has been built. That starts no CUDA context."""
    STATE.has_news = False
    if not STATE.functions and _driver() and not obstacle() and (functions := library.opened()):
        stream_of = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
        connect(functions, (_driver().cuLaunchKernelEx, stream_of, _driver().cuStreamIsCapturing), _loaded_on_cuda)
    return bool(STATE.functions)


def connect(functions: Any, driver: tuple[Any, ...], loaded_step: Callable[[Executable, int], Loaded | None]) -> None:
    """`driver` has the functions that `layout.Driver` names."""
    for name, (result, *parameters) in layout.FUNCTIONS.items():
        getattr(functions, name).restype, getattr(functions, name).argtypes = result, parameters
    functions.attach(layout.SHARED, layout.Driver(*(ctypes.cast(each, ctypes.c_void_p) for each in driver)))
    STATE.loaded_step, STATE.functions = loaded_step, functions


def missed(name: str) -> Form | None:
    """If this thread's call of that operator came through a front that waits to `remember` it: the form it wants."""
    form = STATE.functions.missed(name.encode()) if STATE.functions else -1
    return Form(form) if form >= 0 else None


def remember(slot: int, executable: Executable, inputs: dict[int, int]) -> None:
    """For the call that was `missed`. `inputs` gives each role's place among the tensors that were passed."""
    if plan := _plan(slot, executable, inputs):
        STATE.functions.remember(plan, 1)


def remember_patterns(slot: int, patterns: Sequence[Pattern], inputs: dict[int, int]) -> None:
    """Likewise, for all the new sizes of its kind."""
    plans = [_plan(slot, executable, inputs) for _, executable in patterns]
    for plan, (tape, _) in zip(plans, patterns, strict=True):
        if plan is None:
            return
        plan.line_count, plan.lines = len(tape.lines), (layout.Line * len(tape.lines))(*tape.lines)
        plan.register_count = len(tape.registers)
        plan.registers = (ctypes.c_int64 * len(tape.registers))(*tape.registers)
    STATE.functions.remember((layout.Plan * len(plans))(*plans), len(plans))


def _plan(slot: int, executable: Executable, inputs: dict[int, int]) -> Any:
    assert STATE.loaded_step
    memories = {role: Memory.INPUTS + place for role, place in inputs.items()} | {SCRATCH: Memory.SCRATCH}
    memories |= {role: Memory.RESULTS + place for place, role in enumerate(RESULTS)}
    steps = (layout.Step * len(executable.plan.steps))()
    for i, (launch, pointers) in enumerate(executable.plan.steps):
        if (loaded := STATE.loaded_step(executable, i)) is None:
            return None
        parameters = _parameters(launch, loaded.unused_pointers)
        steps[i] = layout.Step(
            function=loaded.function,
            programs=launch.programs,
            threads=loaded.threads,
            shared_bytes=loaded.shared_bytes,
            starts_early=loaded.starts_early,
            pointers=tuple([(memories.get(tensor, Memory.NOWHERE), offset) for tensor, offset in pointers]),
            parameters=parameters,
            parameter_bytes=len(parameters),
            scalars=len(launch.scalars),
            scalar_bytes=8 if launch.kernel.spec.wide else 4,
        )
    results = executable.results
    return layout.Plan(
        slot=slot,
        scratch_bytes=executable.plan.scratch_bytes,
        dims=len(results[0].shape),
        shape=tuple(results[0].shape),
        strides=results[0].strides,
        results=len(results),
        dtypes=tuple([list(layout.DTYPES).index(result.dtype) for result in results]),
        step_count=len(steps),
        steps=steps,
    )


def remember_stock(slot: int, most_cells: int) -> None:
    """Likewise: the call goes to the kernel beneath."""
    STATE.functions.remember(layout.Plan(slot=slot, results=0, most_cells=most_cells), 1)


def forget(slot: int) -> None:
    if STATE.functions:
        STATE.functions.forget(slot)


def _parameters(launch: Launch, unused_pointers: int) -> bytes:
    scalars = f"{len(launch.scalars)}{'q' if launch.kernel.spec.wide else 'i'}"
    return struct.pack(f"{_POINTER_BYTES * len(ROLES)}x{scalars}{_POINTER_BYTES * unused_pointers}x", *launch.scalars)


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1") if torch.backends.cuda.is_built() else None
    except OSError:
        return None


def _loaded_on_cuda(executable: Executable, step: int) -> Loaded | None:
    launch = executable.plan.steps[step].launch
    facts = launching.plain_launch(executable.binaries[step].loaded) if executable.binaries else None
    return facts and checked(facts, len(launch.scalars), launch.kernel.spec.wide)


@functools.cache
def checked(facts: launching.PlainLaunch, scalars: int, wide: bool) -> Loaded | None:
    """None unless the binary takes what we would pass: our arguments, then only pointers that it does not use."""
    found, sizes = _places(facts.function), [_POINTER_BYTES] * len(ROLES) + [8 if wide else 4] * scalars
    unused = len(found) - len(sizes)
    sizes += [_POINTER_BYTES] * unused
    if not 0 <= unused <= 2 or found != [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]:
        return None
    return Loaded(facts.function, 32 * facts.warps, facts.shared_bytes, unused, facts.starts_early)


def _places(function: int) -> list[tuple[int, int]]:
    """The offset and size of each parameter, as the driver sees them."""
    found: list[tuple[int, int]] = []
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    while not _driver().cuFuncGetParamInfo(
        ctypes.c_void_p(function), ctypes.c_size_t(len(found)), ctypes.byref(offset), ctypes.byref(size)
    ):
        found.append((offset.value, size.value))
    return found
