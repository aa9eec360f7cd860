"""What `import torch` calls, through an entry point, so that FLAGPOOL_ENABLE needs no launcher.

It is installed as the package `_flagpool_autostart`: as a part of flagpool, it would import all the rest every time.
"""

import os
import sys


def start() -> None:
    # If flagpool is what imports torch, it reads the variable itself when it is whole.
    if os.environ.get("FLAGPOOL_ENABLE") and "flagpool" not in sys.modules:
        try:
            import flagpool  # noqa: F401
        except Exception as error:
            print(f"flagpool could not start, and stays off: {error!r}", file=sys.stderr)
