"""Whether kernels run in Triton's interpreter. The processes that compile import this, and so it needs no torch."""

import os


def interpreting() -> bool:
    return is_set("TRITON_INTERPRET")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
