"""A plan with its kernels: it allocates the results and launches the passes."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._ops.contract import Declined
from flagpool._ops.layouts import Layout
from flagpool._runtime import compiler
from flagpool._runtime.build import Target
from flagpool._runtime.interpreter import interpret
from flagpool._schedule.device import H100, Device
from flagpool._schedule.plan import Plan

COMPILING = "its kernel is still compiling"
NO_MEMORY = "no memory for the buffers between passes"

# The interpreter takes as long over a large tile as over a small one, so it is planned for with few, wide warps.
_INTERPRETER = Device(16, 256, 2**25, 400)

Results = Tensor | tuple[Tensor, ...]

seconds_waited = 0.0  # for kernels, by all threads
_warned = False


@functools.cache
def hardware(device: torch.device) -> tuple[Device, Target]:
    if device.type != "cuda":
        return _INTERPRETER, Target("cuda", 90, 32)
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else 10 * facts.major + facts.minor
    target = Target("hip" if torch.version.hip else "cuda", arch, facts.warp_size)
    # Older versions of torch do not tell. The clock is in kHz, and each of its edges moves as many bits as the bus has.
    bandwidth = round(getattr(facts, "memory_clock_rate", 0) * getattr(facts, "memory_bus_width", 0) / 4e6, -2)
    bandwidth = bandwidth or H100.gigabytes_per_second * facts.multi_processor_count / H100.multiprocessors
    return Device(facts.multi_processor_count, facts.warp_size, facts.L2_cache_size, bandwidth), target


class Executable:
    def __init__(self, plan: Plan, results: tuple[Layout, ...]) -> None:
        self.plan, self.results, self.device = plan, results, results[0].device
        self.binaries: list[Any] = []
        self.launchers: list[Callable[[Sequence[int]], None]] | None = None
        self._empty = allocator(self.device)
        self._index = self.device.index if self.device.type == "cuda" and torch.cuda.device_count() > 1 else None

    def request(self, waits: bool = False) -> list[Future[Any]]:
        """Starts to compile the kernels."""
        if self.device.type != "cuda":
            return []
        kernels, target = [step.launch.kernel for step in self.plan.steps], hardware(self.device)[1]
        return [
            compiler.request(kernel, target, self.device.index, waits and not i) for i, kernel in enumerate(kernels)
        ]

    def load(self, waits: bool) -> None:
        """Raises Declined if a kernel does not compile, or is not ready and nobody `waits`."""
        launches = [step.launch for step in self.plan.steps]
        if self.device.type != "cuda":
            self.launchers = [functools.partial(interpret, launch) for launch in launches]
            return
        futures, start = self.request(waits), time.perf_counter()
        if not waits and not all(future.done() for future in futures):
            raise Declined(COMPILING)
        try:
            self.binaries = [future.result() for future in futures]
            with torch.cuda.device(self.device):
                self.launchers = [
                    _internals.launcher(binary, launch.programs, launch.scalars, self.device.index)
                    for binary, launch in zip(self.binaries, launches, strict=True)
                ]
        except Exception as error:
            raise _refusal(error) from error
        finally:
            global seconds_waited
            seconds_waited += time.perf_counter() - start

    def __call__(self, src: Tensor, winners: Tensor | None = None, outs: Sequence[Tensor] = ()) -> Results:
        if self._index is not None and _internals.current_device() != self._index:  # Python gets no device guard
            with torch.cuda.device(self._index):
                return self(src, winners, outs)
        empty, plan = self._empty, self.plan
        results = outs or [empty(layout.shape, layout.strides, layout.dtype) for layout in self.results]
        bases = [_internals.address(src), results[0].data_ptr(), 0, 0, 0]
        if winners is not None:
            bases[2] = _internals.address(winners)
        elif len(results) > 1:
            bases[3] = results[1].data_ptr()
        if plan.scratch_bytes:
            try:
                scratch = empty((plan.scratch_bytes,), (1,), torch.uint8)
            except torch.OutOfMemoryError:
                raise Declined(NO_MEMORY) from None
            bases[4] = scratch.data_ptr()
        assert self.launchers is not None
        for launch, step in zip(self.launchers, plan.steps, strict=True):
            launch([bases[tensor] + offset for tensor, offset in step.pointers] if plan.scratch_bytes else bases)
        return tuple(results) if len(results) > 1 else results[0]


def allocator(device: torch.device) -> Callable[..., Tensor]:
    if device.type == "cuda":
        return _internals.empty_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _refusal(error: Exception) -> Exception:
    global _warned
    if "out of memory" in str(error):  # passes, so it must not be remembered
        return torch.OutOfMemoryError(f"CUDA out of memory while loading a pooling kernel: {error}")
    if not _warned:
        _warned = True
        message = f"flagpool could not compile a kernel, and hands such calls back to PyTorch: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return Declined(f"the kernel did not compile ({type(error).__name__})")
