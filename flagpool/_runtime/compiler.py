"""Gets kernels compiled, several at once, and off the program's own thread.

Each request has a thread, so Ctrl-C only ever stops the wait for one. That thread looks in Triton's cache, and on a
miss leaves the work to another process: most of compiling holds the GIL.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from flagpool import _internals
from flagpool._lowering.lower import Kernel
from flagpool._runtime.background import in_background
from flagpool._runtime.build import NotCached, Target, build

_MOST_WORKERS = 4  # each takes some 200 MB, and every rank of a job has its own


class _State:
    def __init__(self) -> None:
        # Never dropped: Triton may unload a kernel that a plan or a CUDA graph still points to.
        self.requests: dict[tuple[Kernel, int], Future[Any]] = {}
        self.workers: list[subprocess.Popen[bytes]] = []
        self.idle: list[subprocess.Popen[bytes]] = []
        self.turns = threading.Semaphore(min(_MOST_WORKERS, len(os.sched_getaffinity(0))))
        self.importing = threading.Lock()


_state = _State()


def request(kernel: Kernel, target: Target, device: int, here: bool = False) -> Future[Any]:
    """The compiled kernel, not yet loaded. `here` is for one that is waited for: no process need start first."""
    if (kernel, device) not in _state.requests:
        _state.requests.setdefault((kernel, device), in_background(_compiled, kernel, target, here))
    return _state.requests[kernel, device]


def _compiled(kernel: Kernel, target: Target, here: bool) -> Any:
    try:
        with _state.importing:  # Triton's modules import one another, which threads can deadlock on
            compiled = build(kernel, target, only_if_cached=True)
    except NotCached as missing:
        in_background(_internals.prepare_launcher, missing.source)
        if not here or _state.idle:  # in a large program, garbage collection slows a compile by a tenth
            _compile_elsewhere(kernel, target)
        compiled = build(kernel, target)
    _internals.prepare_launcher(compiled.src, compiled.metadata)
    return compiled


def _compile_elsewhere(kernel: Kernel, target: Target) -> None:
    """If that fails, the caller's own attempt either succeeds or says why not."""
    with _state.turns, contextlib.suppress(OSError):
        while True:
            try:
                worker, is_new = _state.idle.pop(), False
            except IndexError:
                worker, is_new = _start_worker(), True
            assert worker.stdin
            assert worker.stdout
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.write(pickle.dumps((kernel, target)))
                worker.stdin.flush()
            if worker.stdout.read(1):
                _state.idle.append(worker)
                return
            _stop(worker)
            if is_new or not threading.main_thread().is_alive():
                return


def _start_worker() -> subprocess.Popen[bytes]:
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), *sys.path]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    _state.workers.append(worker := subprocess.Popen(command, start_new_session=True, **pipes))
    return worker


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), worker:
        worker.kill()
        _state.workers.remove(worker)


@atexit.register
def _kill_workers() -> None:
    for worker in list(_state.workers):
        worker.kill()
        worker.wait()


def _forget_threads() -> None:
    """A forked child has none of them."""
    global _state
    finished = {key: future for key, future in _state.requests.items() if future.done()}
    _state = _State()
    _state.requests.update(finished)


os.register_at_fork(after_in_child=_forget_threads)
