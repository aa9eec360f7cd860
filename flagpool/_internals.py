"""Every private name of torch and Triton that flagpool uses, each with a public fallback."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# tests/test_internals.py holds these versions to the calling convention that `launcher` assumes.
DIRECT_LAUNCH_VERSIONS = ("3.5", "3.6", "3.7", "3.8", "3.9")

_driver = threading.Lock()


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
no_torch_function: Callable[[], Any] = _private("_C.DisableTorchFunction") or contextlib.nullcontext
_raw_stream: Callable[[int], int] | None = _private("_C._cuda_getCurrentRawStream")
_storage_address: Callable[[Tensor], int] | None = _private("_C._data_address")


def _address(tensor: Tensor) -> int:
    if _storage_address is None:
        return tensor.data_ptr()
    return _storage_address(tensor) + tensor.storage_offset() * tensor.element_size()  # type: ignore[return-value]


# For reading. `data_ptr` would give a copy-on-write tensor memory of its own.
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address)


def has_saved_tensor_hooks() -> bool:
    top = _private("_C._autograd._top_saved_tensors_default_hooks")
    return top is None or top(True) is not None


def dispatch_keys(tensor: Tensor) -> torch.DispatchKeySet | None:
    """Those that a call on the tensor would have now."""
    names = ("keys", "tls_local_include_set", "tls_local_exclude_set")
    of, included, excluded = (_private(f"_C._dispatch_{name}") for name in names)
    return (of(tensor) | included()) - excluded() if of and included and excluded else None


def keys_after(key: torch.DispatchKey, keys: torch.DispatchKeySet) -> torch.DispatchKeySet:
    after = _private("_C._dispatch_keyset_full_after")
    return keys & after(key) if after else keys.remove(key)


def has_kernel(name: str, key: str) -> bool:
    """Whether one is registered at that very key. If there is no telling, there may be."""
    has = _private("_C._dispatch_has_kernel_for_dispatch_key")
    return has is None or has(name, key)


def was_registered_in(file: str, kernel: Any) -> bool:
    """Whether its library was made there. If the kernel does not say where, it may have been."""
    return "registered at" not in repr(kernel) or file in repr(kernel)


def forget_dispatch(op: Any) -> None:
    """Tracers dispatch in Python, and remember which keys an operator had kernels for."""
    getattr(op, "_dispatch_cache", {}).clear()


def is_exporting() -> bool:
    """The Dynamo of torch 2.11 takes the public function for True whatever it is tracing for."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def is_transforming() -> bool:
    """Whether a transform of torch.func is active. Dynamo can trace this."""
    return hasattr(torch._C, "_are_functorch_transforms_active") and torch._C._are_functorch_transforms_active()


def forward_ad_on() -> contextlib.AbstractContextManager[Any]:
    """PyTorch switches it off around the `jvp` of an autograd.Function."""
    switch = _private("autograd.forward_ad._set_fwd_grad_enabled")
    return switch(True) if switch else contextlib.nullcontext()


def is_functionalizing() -> bool:
    stack = _private("_C._functorch.get_interpreter_stack")
    return any(level.key().name == "Functionalize" for level in (stack and stack()) or ())


def launcher(compiled: Any, programs: int, scalars: tuple[int, ...], device: int) -> Callable[[Sequence[int]], None]:
    """Loads a compiled kernel on the current device, and launches it on the current stream, with these addresses."""
    public, raw_stream = compiled[programs, 1, 1], _raw_stream
    if _triton_version() not in DIRECT_LAUNCH_VERSIONS or raw_stream is None or _is_instrumented(compiled):
        return lambda addresses: public(*addresses, scalars, None)
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    return lambda addresses: run(
        programs, 1, 1, raw_stream(device), function, metadata, None, None, None, *addresses, scalars, None
    )


def plain_launch(compiled: Any) -> tuple[int, int, int] | None:
    """A loaded kernel's handle, warps and shared memory, if cuLaunchKernel needs no more than that."""
    try:
        facts = compiled.metadata
        needs = facts.global_scratch_size, facts.profile_scratch_size, facts.launch_cooperative_grid, facts.launch_pdl
        is_plain = not any(needs) and facts.num_ctas == 1 and not _is_instrumented(compiled)
        return (compiled.function, facts.num_warps, facts.shared) if is_plain else None
    except AttributeError:
        return None


def prepare_launcher(source: Any, metadata: Any = None) -> None:
    """Triton runs the C compiler for its driver, and up to 3.6 for a launcher. Neither need wait for the kernel.

    With no metadata this fails, but only once both are cached. Loading the kernel meets any other error again.
    """
    import triton

    with contextlib.suppress(Exception), _driver:
        triton.runtime.driver.active.launcher_cls(source, metadata)


@contextlib.contextmanager
def interpreter_ignoring_overflow() -> Iterator[None]:
    """As the compiled kernels do. Looking for it would take two thirds of the interpreter's time."""
    from triton.runtime import interpreter

    builder: Any = getattr(interpreter, "interpreter_builder", None)
    options = getattr(builder, "options", None)
    if not hasattr(options, "sanitize_overflow"):
        yield
        return
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    try:
        yield
    finally:
        builder.options = options


def _is_instrumented(compiled: Any) -> bool:
    return bool(getattr(compiled.metadata, "instrumentation_mode", ""))


def _triton_version() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def allow_overrides(library: torch.library.Library) -> None:
    """Without this, another library must pass `allow_override` to register for an operator that ours has."""
    (_private("library._impls") or set()).difference_update(getattr(library, "_op_impls", ()))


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


def wrap_inductor(around: Callable[[Callable[[], Any], torch.fx.GraphModule, Sequence[Any]], Any]) -> bool:
    """Has plain torch.compile call `around(compile, graph, inputs)`, if it can, without importing Dynamo."""
    wrapper = _private("_TorchCompileInductorWrapper")
    if wrapper is None:
        return False
    stock = wrapper.__call__

    @functools.wraps(stock)
    def call(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        compile = functools.partial(stock, self, graph, inputs, *args, **kwargs)
        return around(compile, graph, inputs) if type(self) is wrapper else compile()  # the subclass is AOTInductor

    wrapper.__call__ = call
    return True


def guard_on(module: str, attribute: str) -> bool:
    """Makes Dynamo compile the current frame again when a global changes. It builds guards after the backend."""
    try:
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource
        from torch._dynamo.symbolic_convert import InstructionTranslator

        source = AttrSource(InstructionTranslator.current_tx().import_source(module), attribute)
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    except Exception:
        return False
    return True


def compile_with_inductor(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any] | None
) -> Any:
    try:
        from torch._inductor import list_mode_options
        from torch._inductor.compile_fx import compile_fx
    except ImportError:
        return torch.compile(graph, mode=mode, options=options)
    return compile_fx(graph, inputs, config_patches={**(list_mode_options(mode) if mode else {}), **(options or {})})


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())


def decomposing_by(table: Callable[[], dict[Any, Callable[..., Any]]]) -> contextlib.AbstractContextManager[Any] | None:
    """A block in which Inductor calls `table` for its decompositions, if this torch allows it.

    Its argument `decompositions=` would turn the disk caches off. Dynamo compiles one graph at a time, so no other
    sees the swap.
    """
    from unittest import mock

    try:
        from torch._inductor import compile_fx, decomposition
    except ImportError:
        return None
    has_table = all(hasattr(module, "select_decomp_table") for module in (compile_fx, decomposition))
    return mock.patch.object(compile_fx, "select_decomp_table", table) if has_table else None
