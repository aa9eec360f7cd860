import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def in_background(function: Callable[..., Any], *args: Any) -> Future[Any]:
    """On a thread that Ctrl-C does not reach, and that does not hold up the program's exit, as an executor's would."""
    future: Future[Any] = Future()

    def fulfil() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=fulfil, name="flagpool", daemon=True).start()
    except RuntimeError:  # Python is shutting down, and starts no more threads
        fulfil()
    return future
