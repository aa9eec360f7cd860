import threading
import time

import pytest
import torch
import torch.nn.functional as F

import flagpool
from flagpool._ops.operators import OPERATORS
from flagpool._torch import switch as _switch
from tests.cases import DEVICE, assert_ran, succeeds


def pools_on_flagpool(function=F.avg_pool3d):
    flagpool.report(reset=True)
    function(torch.ones(1, 2, 2, 2, device=DEVICE), 2)
    return bool(flagpool.report(reset=True))


def test_plain_calls():
    flagpool.enable()
    assert (flagpool.is_enabled(), pools_on_flagpool()) == (True, True)
    flagpool.enable()
    flagpool.disable()
    assert (flagpool.is_enabled(), pools_on_flagpool()) == (False, False)


def test_blocks_nest_and_survive_exceptions():
    with flagpool.enable():
        with pytest.raises(KeyError), flagpool.disable():  # noqa: PT012
            assert not pools_on_flagpool()
            with flagpool.enable():
                assert pools_on_flagpool()
            raise KeyError
        assert pools_on_flagpool()
    assert not pools_on_flagpool()


def test_a_block_undoes_the_plain_calls_inside_it_and_restores_those_before():
    flagpool.enable()
    with flagpool.disable():
        flagpool.enable(include="max_pool2d")
        flagpool.disable()
    assert pools_on_flagpool()
    flagpool.disable()


def test_a_decorator_holds_only_inside_the_function():
    @flagpool.enable()
    def countdown(n):
        return flagpool.is_enabled() and (n == 0 or countdown(n - 1)) and pools_on_flagpool()

    assert not flagpool.is_enabled()
    assert countdown(2)
    assert countdown.__name__ == "countdown"


def test_a_decorated_generator_is_enabled_only_while_it_runs():
    @flagpool.enable()
    def states():
        received = yield flagpool.is_enabled()
        yield received and flagpool.is_enabled()

    generator = states()
    assert (next(generator), flagpool.is_enabled(), generator.send(True), list(generator)) == (True, False, True, [])


def test_blocks_of_two_threads_may_end_in_any_order():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with flagpool.enable():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=other)
    with flagpool.enable():
        thread.start()
        entered.wait()
    still_on = flagpool.is_enabled()
    leave.set()
    thread.join()
    assert (still_on, flagpool.is_enabled()) == (True, False)


def test_include_and_exclude():
    with flagpool.enable(include=["avg_pool3d", "max_pool1d"], exclude=["max_pool1d"]):
        assert (pools_on_flagpool(), pools_on_flagpool(F.max_pool2d)) == (True, False)
        with flagpool.enable(exclude="avg_pool3d"):
            assert (pools_on_flagpool(), pools_on_flagpool(F.max_pool2d)) == (False, True)
    with pytest.raises(ValueError, match=r"'avgpool'.*adaptive_avg_pool1d.*max_pool3d"):
        flagpool.enable(include=["avgpool"])


def test_the_dispatcher_is_restored_exactly():
    names = {name for o in OPERATORS for name in (o.name, o.family, o.out_overload) if name}

    def tables():
        return {name: torch._C._dispatch_dump_table(f"aten::{name}") for name in names}

    before = tables()
    with flagpool.enable():
        assert tables() != before
    assert tables() == before


def test_no_warning_and_no_heavy_import():
    program = """
import sys, torch, flagpool
with flagpool.enable():
    assert "triton" not in sys.modules and "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
"""
    assert succeeds("-W", "error", "-c", program + "print('fine')") == "fine\n"


@pytest.mark.parametrize(
    ("prelude", "environment"),
    [
        ("", {"FLAGPOOL_DISABLE": "1", "TRITON_INTERPRET": "1"}),
        ("", {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": None}),
        ("import sys; sys.modules['triton'] = None", {"TRITON_INTERPRET": "1"}),
    ],
    ids=["disabled", "no GPU", "no Triton"],
)
def test_enable_is_harmless(prelude, environment):
    program = f"""{prelude}
import torch, flagpool
with flagpool.enable():
    print(torch.nn.functional.avg_pool3d(torch.ones(1, 2, 2, 2), 2).item(), len(flagpool.report()))
"""
    assert succeeds("-W", "error", "-c", program, **environment) == "1.0 0\n"


def test_report():
    x = torch.ones(1, 2, 2, 2, device=DEVICE)
    with flagpool.enable():
        F.avg_pool3d(x, 2)
        F.avg_pool3d(x, 2)
        with pytest.raises(RuntimeError):
            F.avg_pool3d(x, 3)
    report = flagpool.report(reset=True)
    assert (report["avg_pool3d"].ran, report["avg_pool3d"].handed_back) == (2, {"invalid arguments": 1})
    assert str(report).splitlines()[1].split() == ["avg_pool3d", "2", "1", "invalid", "arguments", "(1)"]
    assert not flagpool.report()


def test_eight_threads_pool_while_another_toggles():
    x = torch.arange(8.0, device=DEVICE).view(1, 2, 2, 2)
    done, errors = threading.Event(), []

    def pool():
        try:
            while not done.is_set():
                assert F.avg_pool3d(x, 2).item() == F.adaptive_avg_pool3d(x, 1).item() == 3.5
                time.sleep(0 if DEVICE == "cuda" else 0.2)  # the interpreter would starve the other threads
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=pool) for _ in range(8)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10_000 if DEVICE == "cuda" else 1_000):
            flagpool.enable()
            time.sleep(0)
            flagpool.disable()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not errors
    assert_ran("avg_pool3d", "_adaptive_avg_pool3d")
    assert len(_switch._requests) < 8
