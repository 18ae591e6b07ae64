"""Start the server's background threads, also just after it has run out of memory."""

import threading
import time
from collections.abc import Callable

_START_TIMEOUT_SECONDS = 5.0
_RETRY_DELAY_SECONDS = 0.02


def start_daemon_thread(target: Callable[..., object], *args: object) -> None:
    """Run `target(*args)` in a daemon thread. Raise RuntimeError if none can be started in time.

    At the process's limit on address space or threads, a new thread fits only after an old one has
    exited, such as one of the previous owner term.
    """
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        try:
            return threading.Thread(target=target, args=args, daemon=True).start()
        except RuntimeError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_DELAY_SECONDS)
