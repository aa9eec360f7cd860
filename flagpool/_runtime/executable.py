"""A plan with its kernels: it allocates the results and launches the passes."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._internals import launching
from flagpool._ops.layouts import Layout
from flagpool._problem.operands import DST, DST_WINNERS, ROLES
from flagpool._runtime.binaries import BINARIES, Delayed
from flagpool._runtime.interpreter import interpret
from flagpool._schedule.plan import SCRATCH, Plan

NO_MEMORY = "no memory for the buffers between passes"
RESULTS = DST, DST_WINNERS  # their roles, in the order in which an operator returns them

Results = Tensor | tuple[Tensor, ...]


class Executable:
    def __init__(self, plan: Plan, results: tuple[Layout, ...]) -> None:
        self.plan, self.results, self.device = plan, results, results[0].device
        is_compiled = self.device.type == "cuda"
        self.binaries = [BINARIES[step.launch.kernel, self.device] for step in plan.steps if is_compiled]
        self.launchers: list[Callable[[Sequence[int]], None]] | None = None
        self._empty = allocator(self.device)
        self._index = self.device.index if is_compiled and torch.cuda.device_count() > 1 else None

    def request(self) -> None:
        """Starts to compile the kernels."""
        for binary in self.binaries:
            binary.request()

    def load(self, waits: bool) -> None:
        """Raises Declined if a kernel does not compile, or is not ready and nobody `waits`."""
        launches = [step.launch for step in self.plan.steps]
        if self.device.type != "cuda":
            self.launchers = [functools.partial(interpret, launch) for launch in launches]
            return
        for binary in self.binaries:
            binary.load(waits)
        self.launchers = [
            launching.launcher(binary.loaded, launch.programs, launch.scalars, self.device.index)
            for binary, launch in zip(self.binaries, launches, strict=True)
        ]

    def __call__(self, inputs: dict[int, Tensor], outs: Sequence[Tensor] = ()) -> Results:
        """The inputs are by role."""
        if self._index is not None and _internals.current_device() != self._index:  # Python gets no device guard
            with torch.cuda.device(self._index):
                return self(inputs, outs)
        empty, plan = self._empty, self.plan
        results = outs or [empty(layout.shape, layout.strides, layout.dtype) for layout in self.results]
        bases = [0] * len(ROLES)
        for role, tensor in inputs.items():
            bases[role] = address(tensor)
        for role, tensor in zip(RESULTS, results, strict=False):
            bases[role] = tensor.data_ptr()
        if plan.scratch_bytes:
            try:
                scratch = empty((plan.scratch_bytes,), (1,), torch.uint8)
            except torch.OutOfMemoryError:
                raise Delayed(NO_MEMORY) from None
            bases[SCRATCH] = scratch.data_ptr()
        assert self.launchers is not None
        for launch, step in zip(self.launchers, plan.steps, strict=True):
            launch([bases[tensor] + offset for tensor, offset in step.pointers] if plan.scratch_bytes else bases)
        return tuple(results) if len(results) > 1 else results[0]


def address(tensor: Tensor) -> int:
    """For reading."""
    return _internals.storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def allocator(device: torch.device) -> Callable[..., Tensor]:
    if device.type == "cuda":
        return _internals.empty_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
