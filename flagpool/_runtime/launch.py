"""Compiles a lowered problem and launches it, on a GPU or in Triton's interpreter."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from flagpool import _internals
from flagpool._internals import Kernel
from flagpool._kernels.spec import KernelSpec
from flagpool._lowering.lower import Launch
from flagpool._ops.contract import Declined
from flagpool._problem.problem import VECTOR_BYTES

Pointers = tuple[tuple[torch.dtype, bool], ...]  # for each operand, its element type and whether it is aligned
Source = tuple[KernelSpec, int, Pointers]  # what a kernel is built from, with the count of its numbers

_TRITON_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int64: "i64",
}
_interpreter = threading.Lock()  # it keeps the running program's state in globals
_warned = False


def kernels(launches: Sequence[Launch], operands: Sequence[Pointers], device: torch.device) -> list[Kernel]:
    """One for each launch, on the given operands. On a GPU, `device` must be the current one."""
    if device.type == "cpu":
        return [functools.partial(_interpret, launch) for launch in launches]
    sources = [
        (launch.tile, len(launch.numbers), pointers) for launch, pointers in zip(launches, operands, strict=True)
    ]
    loaded = _loaded(tuple(sources), device.index)
    if isinstance(loaded, str):
        raise Declined(loaded)
    return [
        _internals.launcher(compiled, launch.programs, launch.numbers, device.index)
        for compiled, launch in zip(loaded, launches, strict=True)
    ]


def build(tile: KernelSpec, numbers: int, operands: Pointers, target: Any) -> Any:
    """Calling the kernel would compile it too, but once more for each integer that is 1 or a multiple of 16."""
    import triton

    tile = dataclasses.replace(tile, ptx=target.backend == "cuda")
    types = ["*" + _TRITON_TYPES[dtype] for dtype, _ in operands] + ["constexpr"]
    signature: dict[str, Any] = dict(zip(("src", "dst", "indices"), types, strict=False))
    constants: dict[str, Any] = {"SPEC": tile} if len(operands) > 2 else {"indices": None, "SPEC": tile}
    integer = "u64" if tile.short else "i64" if tile.wide else "i32"  # Python converts a large u64 faster than an i64
    signature.update(numbers=(integer,) * numbers, SPEC="constexpr")
    alignment = {(i,): [["tt.divisibility", VECTOR_BYTES]] for i, (_, aligned) in enumerate(operands) if aligned}
    source = triton.compiler.ASTSource(_function(tile), signature, constants, alignment)
    return triton.compile(source, target, {"num_warps": tile.warps, "sanitize_overflow": False})


@functools.cache  # Triton may unload a kernel that is dropped, though a plan or a CUDA graph still points to it
def _loaded(sources: tuple[Source, ...], device: int) -> list[Any] | str:
    """The kernels, loaded on the current device, or the reason why there are none."""
    global _warned
    try:
        built = _built_together(sources)
        for compiled in built.values():
            compiled[1, 1, 1]  # builds Triton's launcher and loads the binary, either of which can fail
    except Exception as error:
        if "out of memory" in str(error):  # passes, so it must not be remembered
            raise torch.OutOfMemoryError(f"CUDA out of memory while loading a pooling kernel: {error}") from error
        if not _warned:
            _warned = True
            message = f"flagpool could not compile a kernel, and hands such calls back to PyTorch: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return f"the kernel did not compile ({type(error).__name__})"
    return [built[source] for source in sources]


def _built_together(sources: Sequence[Source]) -> dict[Source, Any]:
    """Much of compiling runs outside the GIL, so the passes of a call need not wait for one another."""
    import triton

    target = triton.runtime.driver.active.get_current_target()  # a new thread would ask the first GPU
    first, *others = dict.fromkeys(sources)
    # Triton swaps the warning filters as it works, which threads would leave in disorder.
    with warnings.catch_warnings(), ThreadPoolExecutor() as pool:
        futures = {source: pool.submit(build, *source, target) for source in others}
        return {first: build(*first, target), **{source: future.result() for source, future in futures.items()}}


def _interpret(launch: Launch, src: Tensor, dst: Tensor, indices: Tensor | None) -> None:
    import numpy

    with _interpreter, numpy.errstate(all="ignore"):
        _function(launch.tile)[(launch.programs,)](src, dst, indices, launch.numbers, launch.tile)


def _function(tile: KernelSpec) -> Any:
    from flagpool._kernels.gather import gather
    from flagpool._kernels.walk import walk

    return walk if tile.walk_axis >= 0 else gather
