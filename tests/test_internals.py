"""The private names of torch and Triton, and their fallbacks."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

import flagpool
from flagpool import _internals
from tests.cases import Case, check

VERSION = ".".join(triton.__version__.split(".")[:2])


def recording_kernel(calls):
    """Triton's real Python launch path, down to a C launcher that only records its arguments."""
    launcher = object.__new__(CudaLauncher)
    vars(launcher).update(
        launch=lambda *args: calls.append(args),
        launch_cooperative_grid=False,
        launch_pdl=False,
        **dict.fromkeys(("global_scratch_size", "profile_scratch_size", "gsan_enabled"), 0),
        **dict.fromkeys(("global_scratch_align", "profile_scratch_align", "num_ctas"), 1),
        **dict.fromkeys(("arg_annotations", "kernel_signature")),
    )

    class Loaded(CompiledKernel):
        __init__ = __del__ = _init_handles = launch_metadata = lambda *_: None

    kernel = Loaded()
    vars(kernel).update(_run=launcher, function=77, packed_metadata=(4, 1, 0), metadata=SimpleNamespace())
    return kernel


@pytest.mark.skipif(VERSION not in _internals.DIRECT_LAUNCH_VERSIONS, reason="this Triton takes the public path")
def test_the_fast_launch_passes_what_the_public_one_does(monkeypatch):
    monkeypatch.setattr(_internals, "_raw_stream", lambda device: 99)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(), raising=False)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    calls, addresses = [], [16, 32, 0, 48, 0]
    kernel = recording_kernel(calls)
    _internals.launcher(kernel, 5, (6, 7), 0)(addresses)
    kernel[5, 1, 1](*addresses, (6, 7), None, stream=99)
    assert len(calls) == 2
    assert calls[0] == calls[1]


@pytest.mark.gpu
def test_the_public_launch(monkeypatch):
    monkeypatch.setattr(_internals, "DIRECT_LAUNCH_VERSIONS", ())
    check(Case("max_pool2d", (2, 3, 8, 8), {"kernel_size": 2}))
    check(Case("avg_pool2d", (2, 3, 8, 8), {"kernel_size": 2}))


def test_a_torch_without_the_private_names(monkeypatch):
    monkeypatch.setattr(_internals, "_private", lambda path: None)
    check(Case("max_pool2d", (2, 3, 8, 8), {"kernel_size": 2}))
    check(Case("avg_pool2d", (2, 3, 8, 8), {"kernel_size": 2}))


def test_unregistering_fallback(monkeypatch):
    monkeypatch.delattr(torch.library.Library, "_destroy")
    before = torch._C._dispatch_dump_table("aten::avg_pool3d")
    with flagpool.enable():
        assert torch._C._dispatch_dump_table("aten::avg_pool3d") != before
    assert torch._C._dispatch_dump_table("aten::avg_pool3d") == before
