"""Switches flagpool on for a whole process. The environment carries that, and its options, to every child."""

import atexit
import json
import multiprocessing.util
import os
import sys
from typing import Any

from flagpool._compare import Recording
from flagpool._interpreter import is_set
from flagpool._report import report
from flagpool._torch.switch import enable

_OPTIONS = "_FLAGPOOL_RUN"

_options: dict[str, Any] = {}
_recording: Recording | None = None
_has_spoken = False


def start_here_and_in_children(arguments: dict[str, Any], reports: bool, compares: bool) -> None:
    """`arguments` are those of `enable`."""
    options = {"enable": arguments, "reports": reports, "compares": compares, "launcher": os.getpid()}
    os.environ.update({"FLAGPOOL_ENABLE": "1", _OPTIONS: json.dumps(options)})
    start_if_asked()


def start_if_asked() -> None:
    global _options, _recording
    if not is_set("FLAGPOOL_ENABLE"):
        return
    _options = json.loads(os.environ.get(_OPTIONS, "{}"))
    enable(**_options.get("enable", {}))
    if _options.get("compares") and _recording is None:
        _recording = Recording()
        _recording.start()
    if _options.get("reports") or _recording:
        atexit.register(_speak)
        os.register_at_fork(after_in_child=_start_afresh)
        # A forked worker leaves through os._exit, and runs only the finalizers that it has registered itself.
        multiprocessing.util.register_after_fork(
            _speak, lambda _: multiprocessing.util.Finalize(None, _speak, exitpriority=0)
        )


def _start_afresh() -> None:
    report(reset=True)
    if _recording:
        _recording.counts.clear()


def _speak() -> None:
    """A child that made no pooling call, as a data loader's does not, says nothing."""
    global _has_spoken
    if _has_spoken:
        return
    _has_spoken, is_launcher = True, _options.get("launcher") == os.getpid()
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    label = f"flagpool in process {os.getpid()}" + (f", rank {rank}" if rank else "")
    if _options.get("reports") and (report() or is_launcher):
        sys.stderr.write(f"{label}:\n{report()}\n")  # at once, so that the rows of two processes do not mix
    if _recording and (_recording.counts or is_launcher):
        sys.stderr.write(f"{label}:\n{_recording.finish('in all')}\n")
