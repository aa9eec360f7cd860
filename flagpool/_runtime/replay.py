"""Builds and loads `replay.cpp`, and tells it what Python did with a call. Without it, everything still works."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flagpool import _internals
from flagpool._runtime.background import in_background
from flagpool._runtime.executable import Executable
from flagpool._runtime.tallies import TALLIES

LAUNCH, STEP_ASIDE, AS_ROW = range(3)
_MOST_PLANS = 8192
_SOURCE = Path(__file__).with_name("replay.cpp")
_SCALAR_TYPES = ["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]  # in c10's order
_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_SCALAR_TYPES)}
_DTYPE_CODES |= {torch.bool: 11, torch.bfloat16: 15, torch.uint16: 27}
_POINTERS = 5

Loaded = tuple[int, int, int, bytes]  # a kernel's handle, its threads, its shared memory and its parameters

library: Any = None
is_fresh = False  # a build has finished, and nobody has yet tried to load it
_loaded_step: Callable[[Executable, int], Loaded | None]
_has_started = False
_load_error: str | None = None


def obstacle() -> str | None:
    """Why the library cannot be had, as far as that is known without building it."""
    if os.environ.get("FLAGPOOL_NATIVE") == "0":
        return "FLAGPOOL_NATIVE is 0"
    if torch.version.hip:
        return "it does not support ROCm"
    if is_built():
        return _load_error
    if os.path.exists(path().with_suffix(".log")):
        return f"the build failed; see {path().with_suffix('.log')}"
    return _load_error if _compiler() else "there is no C++ compiler"


@functools.cache
def path() -> Path:
    system = platform.machine(), platform.libc_ver()  # machines can share a home
    identity = f"{torch.__version__} {torch.version.git_version} {system} {_flags()}".encode() + _SOURCE.read_bytes()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "flagpool" / f"replay-{hashlib.sha256(identity).hexdigest()[:16]}.so"


def is_built() -> bool:
    return os.path.exists(path())  # which, unlike `Path.exists`, does not raise in a home that is someone else's


def build() -> None:
    """Returns when the library is there, or cannot be."""
    global is_fresh, _load_error
    if obstacle() or is_built():
        return
    torch_root = Path(torch.__file__).parent
    includes = [f"-I{torch_root / 'include'}", f"-I{torch_root / 'include/torch/csrc/api/include'}"]
    command = [*_compiler(), str(_SOURCE), *_flags(), *includes, f"-L{torch_root / 'lib'}", "-lc10", "-ltorch_cpu"]
    script = [sys.executable, "-I", str(_SOURCE.with_name("native_build.py")), str(path())]
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*script, *command], start_new_session=True, **quiet)
    except OSError as error:
        _load_error = str(error)
    is_fresh = is_built()


def start_building() -> None:
    global _has_started
    if not _has_started and library is None:
        _has_started = True
        if threading.main_thread().is_alive():
            in_background(build)


def load() -> bool:
    """Loads the library for CUDA, if it has been built. That starts no CUDA context."""
    global is_fresh, _load_error
    is_fresh = False
    if library is None and not obstacle() and is_built():
        try:
            driver, runtime = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libtorch_cuda.so")
            loaded_step = functools.partial(
                _loaded_on_cuda, functools.cache(functools.partial(_parameters, driver.cuFuncGetParamInfo))
            )
            connect(driver.cuLaunchKernel, runtime.aoti_torch_get_current_cuda_stream, loaded_step)
        except (OSError, AttributeError) as error:
            _load_error = f"it did not load: {error}"
    return library is not None


def connect(launch: Any, stream_of: Any, loaded_step: Callable[[Executable, int], Loaded | None]) -> None:
    """`launch` has the signature of cuLaunchKernel."""
    global library, _loaded_step
    loaded = ctypes.PyDLL(str(path()))  # keeps the GIL, which is what guards the dispatcher's tables against Python
    loaded.use_launcher(launch, stream_of)
    loaded.take_tally.restype = ctypes.c_int64
    _loaded_step, library = loaded_step, loaded


def front(name: str, key: str, variant: int) -> None:
    """Puts replay on top of the Python kernel that an operator has now. Variants do not share what they remember."""
    library.front(name.encode(), key.encode(), ctypes.c_int64(variant))


def withdraw() -> None:
    if library is not None:
        library.withdraw()


def forget() -> None:
    if library is not None:
        library.forget()


def collect_tallies() -> int:
    """Moves the counts of replayed calls into the report's, and returns their sum."""
    counts = [library.take_tally(index) if library else 0 for index in range(len(TALLIES))]
    for tally, count in zip(TALLIES.values(), counts, strict=True):
        tally.ran += count
    return sum(counts)


def remember_action(name: str, action: int) -> None:
    """For the call of that operator which this thread is in, if it came through replay."""
    if library is not None:
        _remember(name, [action, *[0] * 8], b"", "")


def remember_launch(
    name: str, tally: str, executable: Executable, returns: int, winners: int = 0, gradient: str = ""
) -> None:
    """Likewise. `winners` is the position of the argument that holds them, if there is one."""
    if library is None or not library.missed(name.encode()):
        return
    plan, (shape, strides, *_) = executable.plan, executable.results[0]
    dtypes = [_DTYPE_CODES[layout.dtype] for layout in executable.results]
    items = [LAUNCH, list(TALLIES).index(tally), returns, winners, plan.scratch_bytes]
    items += [len(shape), *shape, len(strides), *strides, len(dtypes), *dtypes, len(plan.steps)]
    parameters = b""
    for i, step in enumerate(plan.steps):
        if (loaded := _loaded_step(executable, i)) is None:
            return
        function, threads, shared, packed = loaded
        items += [function, step.launch.programs, threads, shared, *sum(step.pointers, ()), len(packed)]
        parameters += packed
    _remember(name, items, parameters, gradient)


def packed_parameters(executable: Executable, step: int) -> bytes:
    launch = executable.plan.steps[step].launch
    return struct.pack(
        f"{8 * _POINTERS}x{len(launch.scalars)}{'q' if launch.kernel.spec.wide else 'i'}", *launch.scalars
    )


def _remember(name: str, items: list[int], parameters: bytes, gradient: str) -> None:
    library.remember(
        name.encode(), array("q", items).tobytes(), parameters, gradient.encode(), ctypes.c_size_t(_MOST_PLANS)
    )


def _loaded_on_cuda(
    parameters: Callable[[int], list[tuple[int, int]]], executable: Executable, step: int
) -> Loaded | None:
    """None unless the binary takes what we would pass: our arguments, then only pointers that it does not use."""
    facts = _internals.plain_launch(executable.binaries[step]) if executable.binaries else None
    if facts is None:
        return None
    function, warps, shared = facts
    launch, found = executable.plan.steps[step].launch, parameters(function)
    sizes = [8] * _POINTERS + [8 if launch.kernel.spec.wide else 4] * len(launch.scalars)
    unused = len(found) - len(sizes)
    sizes += [8] * unused
    if not 0 <= unused <= 2 or found != [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]:
        return None
    return function, 32 * warps, shared, packed_parameters(executable, step) + bytes(8 * unused)


def _parameters(get_info: Any, function: int) -> list[tuple[int, int]]:
    """The offset and size of each, as the driver sees them."""
    found: list[tuple[int, int]] = []
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    while not get_info(
        ctypes.c_void_p(function), ctypes.c_size_t(len(found)), ctypes.byref(offset), ctypes.byref(size)
    ):
        found.append((offset.value, size.value))
    return found


def _compiler() -> list[str]:
    """Its command, which may be `ccache g++`. Empty if there is none."""
    named = os.environ.get("CXX", "").strip() or "c++"
    command = [named] if shutil.which(named) else named.split()
    return command if shutil.which(command[0]) else []


def _flags() -> list[str]:
    abi, named = int(torch.compiled_with_cxx11_abi()), int(hasattr(torch.Tensor, "has_names"))
    return [
        "-shared",
        "-fPIC",
        "-O2",
        "-std=c++2a",
        "-w",
        f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
        f"-DFLAGPOOL_NAMED_TENSORS={named}",
    ]
