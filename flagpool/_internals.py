"""Every private name of torch and Triton that flagpool uses, each with a public fallback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[[Tensor, Tensor, Tensor | None], None]  # takes src, dst and indices

# tests/test_internals.py holds these versions to the calling conventions that `launcher` assumes.
DIRECT_LAUNCH_VERSIONS = ("3.5", "3.6", "3.8")
C_LAUNCH_VERSIONS = ("3.5", "3.6")


def _private(path: str) -> Any:
    """An attribute of torch, or None if this version lacks it."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _empty_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


empty_cuda: Callable[..., Tensor] = _private("_C._dynamo.guards._empty_strided_cuda") or _empty_cuda
current_device: Callable[[], int] = _private("_C._cuda_getDevice") or torch.cuda.current_device
adaptive_averages: dict[int, Callable[..., Tensor]] = {  # by dimensions; `torch.ops` costs microseconds more
    dims: _private(f"_adaptive_avg_pool{dims}d") or getattr(torch.ops.aten, f"_adaptive_avg_pool{dims}d")
    for dims in (2, 3)
}
_raw_stream: Callable[[int], int] | None = _private("_C._cuda_getCurrentRawStream")


def launcher(compiled: Any, programs: int, numbers: tuple[int, ...], device: int) -> Kernel:
    """The cheapest way to launch a compiled kernel on the current stream. Loads it on the current device."""
    import triton

    public = compiled[programs, 1, 1]
    version, raw_stream = ".".join(triton.__version__.split(".")[:2]), _raw_stream
    if version not in DIRECT_LAUNCH_VERSIONS or raw_stream is None:
        return lambda src, dst, indices: public(src, dst, indices, numbers, None)

    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    # Both pass addresses. Given tensors, Triton would ask the driver about each.
    def through_python(src: Tensor, dst: Tensor, indices: Tensor | None) -> None:
        addresses = src.data_ptr(), dst.data_ptr(), None if indices is None else indices.data_ptr()
        run(programs, 1, 1, raw_stream(device), function, metadata, None, None, None, *addresses, numbers, None)

    if version not in C_LAUNCH_VERSIONS or torch.version.hip or run.global_scratch_size or run.profile_scratch_size:
        return through_python
    c_launch = run.launch

    def launch(src: Tensor, dst: Tensor, indices: Tensor | None) -> None:
        # Spelled out, since unpacking a tuple is dear here.
        c_launch(
            programs, 1, 1, raw_stream(device), function,
            False, False, None, None,  # not cooperative, not chained, and no scratch memory
            metadata, None, None, None,  # no hooks
            src.data_ptr(), dst.data_ptr(), None if indices is None else indices.data_ptr(), numbers, None,
        )  # fmt: skip

    return launch


def unregister(library: torch.library.Library) -> None:
    """Without the private method, a library is unregistered when its last reference goes."""
    if hasattr(library, "_destroy"):
        library._destroy()


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps torch.compile from tracing a function or its callees. The public way costs a microsecond a call."""
    frames = _private("_C._dynamo.eval_frame")
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    return function


def compile_with_inductor(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    rewrites: dict[Any, Callable[..., Any]],
    mode: str | None,
    options: dict[str, Any] | None,
) -> Any:
    """Inductor, with `rewrites` tried before its own decompositions. A rewrite passes with NotImplemented."""
    try:
        from torch._inductor import list_mode_options
        from torch._inductor.compile_fx import compile_fx
        from torch._inductor.decomposition import select_decomp_table
    except ImportError:
        return torch.compile(graph, mode=mode, options=options)

    def either(rewrite: Callable[..., Any], own: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        result = rewrite(*args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented and own else result

    table = dict(select_decomp_table())
    table.update({op: functools.partial(either, rewrite, table.get(op)) for op, rewrite in rewrites.items()})
    patches = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    return compile_fx(graph, inputs, config_patches=patches, decompositions=table)
