"""Builds a shared library: `python native_build.py LIBRARY COMMAND...`. As a script, it can outlive a program.

Of the processes that start at once, one builds and the others wait. The library appears whole or not at all. If the
compiler refuses, its words are left in LIBRARY.log, and nobody tries again until that file is removed.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    library, command = Path(sys.argv[1]), sys.argv[2:]
    log, partial = library.with_suffix(".log"), library.with_suffix(f".{os.getpid()}.partial")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the system releases it if this process is killed
        if not library.exists() and not log.exists():
            os.nice(5)
            done = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
            if done.returncode == 0:
                partial.replace(library)
            elif done.returncode > 0 and "signal" not in done.stderr:  # a compiler that was killed may yet succeed
                log.write_text(done.stderr)
