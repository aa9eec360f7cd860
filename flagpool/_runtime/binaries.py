"""Each kernel on each GPU, from the request to compile it until it is loaded, or given up on."""

import os
import time
import warnings
from concurrent.futures import Future
from typing import Any

import torch

from flagpool._internals import launching
from flagpool._lowering.lower import Kernel
from flagpool._ops.calls import Declined
from flagpool._runtime import compiler
from flagpool._runtime.background import in_background
from flagpool._runtime.build import summary
from flagpool._runtime.hardware import hardware

COMPILING = "its kernel is still compiling"
_RETRIES = (1, 16, 256, 4096)  # the calls after a failure that try again: a full disk takes a while to be noticed
_UNKNOWN_GPU = "is not defined for option 'gpu-name'"  # the words of NVIDIA's assembler


class Delayed(Declined):
    """A later call may succeed."""


class Binary:
    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self.kernel, self.device = kernel, device
        self.loaded: Any = None
        self.future: Future[Any] | None = None
        self._failure: str | None = None
        self._refusals = 0

    def request(self) -> None:
        if not self.future and not self._failure and self.device not in BINARIES.untargetable:
            self._compile(trusts_cache=True)

    def load(self, waits: bool) -> None:
        """Raises Declined if it does not compile, or is not ready and nobody `waits`."""
        if self.loaded:
            return
        if self.device in BINARIES.untargetable:
            raise Declined("Triton cannot compile for this GPU")
        self.request()
        if not self.future:
            self._refusals += 1
            if self._refusals not in _RETRIES:
                raise (Delayed if self._refusals < _RETRIES[-1] else Declined)(self._failure)
            self._compile(trusts_cache=False)
        future, start = self.future, time.perf_counter()
        if not future or not (waits or future.done()):
            raise Delayed(COMPILING)
        try:
            with torch.cuda.device(self.device):
                launching.load(future.result())
            self.loaded = future.result()
        except Exception as error:
            raise self._failed(error) from error
        finally:
            BINARIES.seconds_waited += time.perf_counter() - start

    def _compile(self, trusts_cache: bool) -> None:
        self.future = in_background(compiler.compiled, self.kernel, hardware(self.device).target, trusts_cache)

    def _failed(self, error: Exception) -> Exception:
        if "out of memory" in str(error):
            return torch.OutOfMemoryError(f"CUDA out of memory while loading a pooling kernel: {error}")
        words = str(error) if isinstance(error, compiler.CompileError) else summary(error)
        if not BINARIES.has_warned:
            BINARIES.has_warned = True
            message = f"flagpool could not compile a kernel, and hands such calls back to PyTorch: {words}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if _UNKNOWN_GPU in words:
            BINARIES.untargetable.add(self.device)
        self.future, self._failure = None, f"the kernel did not compile ({words.partition(':')[0]})"
        return Delayed(self._failure)


class Binaries(dict[tuple[Kernel, torch.device], Binary]):
    """None is ever dropped: a CUDA graph may point to it."""

    def __init__(self) -> None:
        self.untargetable: set[torch.device] = set()
        self.has_warned = False
        self.seconds_waited = 0.0  # by all threads

    def __missing__(self, key: tuple[Kernel, torch.device]) -> Binary:
        return self.setdefault(key, Binary(*key))

    def forget_threads(self) -> None:
        """A forked child has none of them."""
        for binary in self.values():
            binary.future = binary.future if binary.loaded else None


BINARIES = Binaries()
os.register_at_fork(after_in_child=BINARIES.forget_threads)
