"""A process that compiles kernels into Triton's cache. It is run as a script, and ends when it has been idle."""

import contextlib
import gc
import os
import pickle
import select
import sys
import types

_IDLE_SECONDS = 20

if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    # The package's own __init__ would import torch, which takes longer than a kernel.
    sys.modules["flagpool"] = package = types.ModuleType("flagpool")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    from flagpool._runtime.build import build

    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    gc.disable()  # it would slow each compile by a few percent, so it runs between them
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        job = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # the program meets the same error when it finds no binary
            build(*job)
        replies.write(b".")
        replies.flush()
        gc.collect()
