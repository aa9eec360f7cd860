"""Native replay. With no GPU it runs on the CPU key, and its launches go to the interpreter."""

import contextlib
import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._runtime import replay, runner
from flagpool._runtime.interpreter import interpret
from flagpool._schedule import choose
from flagpool._torch import composites, custom_ops
from tests.cases import DEVICE, assert_ran, operators_of, placed, planning_only, succeeds
from tests.choosers import preferring
from tests.torch import test_compile, test_drop_in, test_switch

_launches = []


@ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_size_t,
    *[ctypes.c_uint] * 7,
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)
def _launch(function, programs, *rest):
    launch, extra = _launches[function], rest[-1]
    parameters = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
    numbers = struct.unpack(f"5Q{len(launch.scalars)}{'q' if launch.kernel.spec.wide else 'i'}", parameters)
    interpret(launch._replace(scalars=numbers[5:], programs=programs), numbers[:5])
    return 0


def _interpreted_step(executable, step):
    _launches.append(executable.plan.steps[step].launch)
    return len(_launches) - 1, 128, 0, replay.packed_parameters(executable, step)


@pytest.fixture
def native(monkeypatch):
    if replay.obstacle() in ("FLAGPOOL_NATIVE is 0", "there is no C++ compiler"):
        pytest.skip(replay.obstacle())
    replay.build()
    assert replay.path().exists(), replay.obstacle()
    if DEVICE == "cuda":
        assert replay.load()
    else:
        monkeypatch.setattr(replay, "library", None)
        monkeypatch.setattr(replay, "is_fresh", False)
        replay.connect(_launch, None, _interpreted_step)
    runner.forget()
    yield
    flagpool.disable()
    runner.forget()
    flagpool.report(reset=True)


def without_python():
    """Every one of the Python kernels starts here."""
    return mock.patch.object(composites._internals, "no_torch_function", side_effect=AssertionError("entered Python"))


def both_ways(pool, x):
    leaf = x.detach().requires_grad_()
    y = pool(leaf)
    with torch.inference_mode():
        inferred = pool(x) if DEVICE == "cuda" or x.dim() > 3 else None
    return y.detach(), torch.autograd.grad(y, leaf, y.detach())[0], inferred


@pytest.mark.parametrize("name", test_drop_in.POOLS)
def test_a_known_call_gives_the_same_bits_and_counts_without_python(native, name):
    pool, x = test_drop_in.pool_of(name), test_drop_in.input_of(name, layout="channels_last")
    with flagpool.enable():
        first = both_ways(pool, x)
        counts = flagpool.report(reset=True)
        broadcasts = name.endswith("to 1") and composites._mean_broadcasts()  # then that gradient needs no kernel
        with mock.patch.object(runner, "run", side_effect=AssertionError) if broadcasts else without_python():
            second = both_ways(pool, x)
    torch.testing.assert_close(second, first, rtol=0, atol=0, check_stride=True)
    assert dict(flagpool.report()) == dict(counts) != {}


@pytest.mark.parametrize("name", ["max_pool1d", "adaptive_avg_pool2d to 1"])
def test_replayed_composites_are_still_unseen(native, name):
    test_drop_in.test_as_stock(name, test_drop_in.SMALL)


def test_exports_are_still_the_same(native):
    test_drop_in.test_exported_graphs_are_the_same(contextlib.nullcontext, test_drop_in.SMALL)


def test_compiled_autograd_takes_a_replayed_forward(native):
    for _ in ("planned", "replayed"):
        flagpool.report(reset=True)
        test_compile.test_compiled_autograd_over_an_eager_forward()


@pytest.mark.parametrize("operator", custom_ops.DEFINED, ids=custom_ops.custom_name)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_custom_operator_is_replayed(native, operator, mode):
    op, forward = custom_ops.custom_op(operator), custom_ops.custom_op(operator._replace(backward=False))
    sizes = [[size] * operator.dims for size in (3, 2, 1)]
    options = (
        sizes[:1] if operator.adaptive else [*sizes, *([sizes[2], False] if operator.is_max else [False, True, 2])]
    )

    def arguments(x):
        if not operator.backward:
            return x, *options, False
        y, *winners = forward(x, *options, False) if operator.is_max else [forward(x, *options, False)]
        image = (x.shape, x.stride()) if operator.form == "offsets" else (x,)
        return y, *image, *options * (not operator.adaptive), *winners, False

    first, second = map(arguments, torch.randn(2, 1, 4, *[5] * operator.dims, device=DEVICE))
    expected = op(*second)
    flagpool.report(reset=True)
    with flagpool.enable(), mode():
        op(*first)
        with (
            without_python(),
            mock.patch.object(type(op), "redispatch", side_effect=AssertionError("Python's autograd")),
        ):
            results = op(*second)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert flagpool.report()[operator.name].ran == 2


def test_a_replayed_custom_operator_is_still_differentiable(native):
    x = torch.randn(1, 2, 4, 4, device=DEVICE, requires_grad=True)
    with flagpool.enable():
        for trains in (False, True, False, True):
            with torch.set_grad_enabled(trains):
                y = torch.ops.flagpool.avg_pool2d(x, [2, 2], [2, 2], [0, 0], False, True, None, False)
            assert y.requires_grad == trains
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 0.25))


def test_compiled_code_is_replayed(native):
    def model(x):
        return F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 7, 1, 3)

    x, compiled = torch.randn(1, 2, 8, 8, device=DEVICE), torch.compile(model, fullgraph=True)
    with flagpool.enable():
        test_compile.both_ways(compiled, -x)
        with without_python():
            results = test_compile.both_ways(compiled, x)
    assert [calls.ran for calls in flagpool.report().values()] == [2] * 4
    test_compile.assert_matches_the_cpu(results, model, x)


@pytest.mark.parametrize("indices", [False, True])
def test_passes(native, indices):
    def pool(x):
        return F.max_pool2d(x, 7, 1, 3, return_indices=True)[0] if indices else F.max_pool2d(x, 7, 1, 3)

    x = torch.randn(1, 2, 9, 9, device=DEVICE)
    with choose.overridden(preferring("by_axes")), flagpool.enable():
        both_ways(pool, x)
        with without_python():
            ours = both_ways(pool, -x)
    assert_ran(*operators_of("max_pool2d"))
    torch.testing.assert_close(ours, both_ways(pool, -x))


def test_calls_that_differ_in_anything_do_not_share_a_plan(native):
    values = torch.randn(1, 4, 4, 4, 4)
    inputs = [
        placed(values, "contiguous"),
        placed(values, "channels_last"),
        placed(values, "contiguous", offset=1),
        placed(values.double(), "contiguous"),
    ]
    windows = [(2,), (2, 1), (2, 2, 1, False, False), (2, 2, 1, False, True, 1)]
    calls = [(x, windows[0]) for x in inputs] + [(inputs[0], window) for window in windows[1:]]
    for keep_layout in (False, True, False):
        with flagpool.enable(keep_layout=keep_layout):
            results = [F.avg_pool3d(x, *window) for x, window in calls]
        torch.testing.assert_close(results, [F.avg_pool3d(x, *window) for x, window in calls])
        assert results[1].is_contiguous() != keep_layout
    with flagpool.enable(exclude="avg_pool3d"):
        F.avg_pool3d(inputs[0], 2)
    assert flagpool.report()["avg_pool3d"].ran == 3 * len(calls)


def test_the_number_of_plans_is_bounded(native, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_PLANS", 2)
    x = torch.ones(1, 2, 2, device=DEVICE)
    with flagpool.enable():
        for divisor in (1, 2, 3):
            F.avg_pool2d(x, 2, divisor_override=divisor)
        with without_python():
            assert F.avg_pool2d(x, 2, divisor_override=3).item() == pytest.approx(4 / 3)
            with pytest.raises(AssertionError, match="entered Python"):
                F.avg_pool2d(x, 2, divisor_override=1)


def test_toggling_under_threads(native):
    test_switch.test_eight_threads_pool_while_another_toggles()
    test_switch.test_the_dispatcher_is_restored_exactly()


def test_a_new_thread_replays_too(native):
    x = torch.ones(1, 2, 2, device=DEVICE)
    with flagpool.enable():
        F.avg_pool2d(x, 2)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(F.avg_pool2d, x, 2).result().item() == 1
    assert flagpool.report()["avg_pool2d"].ran == 2


def test_deterministic_mode_fills_no_result(native, deterministic):
    x = torch.ones(1, 2, 2, device=DEVICE)
    with flagpool.enable():
        F.avg_pool2d(x, 2)
        with without_python(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            F.avg_pool2d(x, 2)
    assert [event.name for event in profile.events() if "::" in event.name] == ["aten::avg_pool2d"]


@pytest.mark.filterwarnings("ignore")
def test_a_build_that_ends_late_leaves_another_librarys_kernel_on_top(native):
    x, key = torch.ones(1, 2, 2, device=DEVICE), DEVICE.upper()
    with mock.patch.object(replay, "library", None), mock.patch.object(replay, "load", return_value=False):
        flagpool.enable()
    ours = torch.library.get_kernel("aten::avg_pool2d", key)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("avg_pool2d", lambda *args: 2 * ours.call_boxed(*args), key, with_keyset=True)
        replay.is_fresh = True
        F.max_pool2d(x, 2)
        assert [F.avg_pool2d(x, 2).item() for _ in range(3)] == [2] * 3
    assert F.avg_pool2d(x, (1, 2)).sum().item() == 2


def test_pooling_while_the_interpreter_exits(native):
    program = f"""
import atexit
atexit.register(lambda: print(F.max_pool2d(torch.ones(1, 4, 4, device="{DEVICE}"), 2).sum().item()))
import torch, torch.nn.functional as F, flagpool
from flagpool._runtime import replay
replay.load() if "{DEVICE}" == "cuda" else replay.connect(None, None, None)
flagpool.enable()
"""
    assert succeeds("-c", program) == "4.0\n"


@pytest.mark.skipif(not hasattr(torch.Tensor, "has_names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    ],
    ids=["global average", "max", "max with indices"],
)
def test_named_tensors(native, pool):
    def named():
        y = pool(x.refine_names("N", "C", "H", "W"))
        return y.names, (y.rename(None), torch.autograd.grad(y.rename(None).sum(), x)[0].rename(None))

    x = torch.randn(1, 2, 4, 4, device=DEVICE, requires_grad=True)
    with flagpool.enable():
        names, results = named()
    assert names == named()[0]
    torch.testing.assert_close(results, named()[1])


@pytest.mark.parametrize(
    ("layout", "is_trusted"),
    [
        ([8] * 5 + [4] * 32 + [8] * 2, True),
        ([8] * 5 + [4] * 32, True),
        ([8] * 5 + [4] * 32 + [8] * 3, False),
        ([8] * 5 + [8] * 32, False),
        ([8] * 4 + [4] * 32 + [8] * 2, False),
        ([], False),
    ],
)
def test_a_kernel_with_other_parameters_is_not_replayed(layout, is_trusted):
    with planning_only() as plans, flagpool.enable():
        F.avg_pool1d(torch.ones(1, 4), 4)
    facts = dict.fromkeys(("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"), 0)
    binary = SimpleNamespace(function=7, metadata=SimpleNamespace(num_ctas=1, num_warps=4, shared=0, **facts))
    executable = SimpleNamespace(plan=plans[0], binaries=[binary])
    found = [(sum(layout[:i]), size) for i, size in enumerate(layout)]
    loaded = replay._loaded_on_cuda(lambda function: found, executable, 0)
    assert (loaded and len(loaded[3])) == (sum(layout) if is_trusted else None)
    del binary.metadata.launch_pdl  # as in a Triton that we do not know
    assert replay._loaded_on_cuda(lambda function: found, executable, 0) is None


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    """Makes a compiler of a shell script, whose last argument is `$out`."""
    monkeypatch.setattr(replay, "path", lambda: tmp_path / "cache" / "replay.so")
    monkeypatch.setattr(replay, "is_fresh", False)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    monkeypatch.delenv("FLAGPOOL_NATIVE", raising=False)

    def make(script):
        (tmp_path / "cxx").write_text(f"#!/bin/sh\nfor out; do :; done\necho run >> {tmp_path}/runs\n{script}\n")
        (tmp_path / "cxx").chmod(0o755)
        return lambda: len((tmp_path / "runs").read_text().split())

    return make


def test_many_ranks_build_once(fake_compiler):
    runs = fake_compiler('sleep 0.3; echo whole > "$out"')
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: replay.build(), range(4)))
    assert (runs(), replay.path().read_text()) == (1, "whole\n")


def test_the_compiler_may_have_arguments(fake_compiler, monkeypatch, tmp_path):
    fake_compiler('echo "$1" > "$out"')
    monkeypatch.setenv("CXX", f"{tmp_path / 'cxx'} g++")
    replay.build()
    assert replay.path().read_text() == "g++\n"


def test_a_killed_build_leaves_nothing_in_the_way(fake_compiler):
    fake_compiler('echo half > "$out"; kill -9 $PPID $$')
    replay.build()
    assert (replay.path().exists(), replay.obstacle()) == (False, None)
    fake_compiler('echo whole > "$out"')
    replay.build()
    assert replay.path().read_text() == "whole\n"


def test_a_failed_build_says_why_and_is_not_repeated(fake_compiler):
    assert replay.obstacle() == "there is no C++ compiler"
    runs = fake_compiler("echo too old >&2; exit 1")
    replay.build()
    replay.build()
    assert runs() == 1
    assert "the build failed" in replay.obstacle()
    assert replay.path().with_suffix(".log").read_text() == "too old\n"


def test_a_cache_that_cannot_be_reached_is_no_error(fake_compiler, monkeypatch):
    fake_compiler("exit 1")
    monkeypatch.setattr(replay, "path", lambda: Path("/", "x" * 300, "replay.so"))  # root may search any folder
    monkeypatch.setattr(replay, "library", None)
    monkeypatch.setattr(replay, "_load_error", None)
    replay.build()
    assert not replay.load()
    assert "too long" in replay.obstacle()
