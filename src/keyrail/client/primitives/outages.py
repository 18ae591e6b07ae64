"""Distinguish an outage from other errors, and repeat idempotent commands during one."""

from collections.abc import Callable
from time import monotonic

from keyrail.client.core import ClientCore
from keyrail.commands.base.command import Command, R
from keyrail.errors import (
    ConnectionFailed,
    DeadlineExceeded,
    Error,
    Outcome,
    ServerError,
    Unconfirmed,
)
from keyrail.transport import get_backoff_delay

# A caller sees ASK, MOVED or NOSCRIPT if its timeout expires before the transport's retry.
_UNAVAILABLE_CODES = frozenset(
    {"ASK", "MOVED", "NOSCRIPT", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "READONLY", "UNBLOCKED"}
    | {"BUSY", "LOADING", "MISCONF", "NOREPLICAS", "OOM"}
)


def is_outage(error: Error) -> bool:
    """Return whether `error` is caused by the state of the server or network, not by the call."""
    if not isinstance(error, ServerError):
        return isinstance(error, ConnectionFailed | DeadlineExceeded | Unconfirmed)
    return (
        error.outcome is Outcome.UNKNOWN  # such as a proxy's failure
        or error.detail.startswith("ERR max number of clients")
        # Redis 6.2 puts the code of an error in a script after the script's location.
        or not _UNAVAILABLE_CODES.isdisjoint([error.code, *_find_nested_codes(error.detail)])
    )


def _find_nested_codes(detail: str) -> list[str]:
    is_script_error = detail.startswith("ERR Error running script")
    return [word.lstrip("-") for word in detail.split()] if is_script_error else []


async def run_idempotent(
    core: ClientCore,
    command: Command[R],
    deadline: float,
    is_cancelled: Callable[[], bool] = bool,
) -> R:
    """Run `command`, and repeat it during an outage until `deadline` or `is_cancelled()`.

    The transport never resends a write whose outcome is unknown. This function does, so `command`
    must be safe to run twice.
    """
    failure_count, may_have_run = 0, False
    while True:
        try:
            return await core.run(command)
        except Error as error:
            if may_have_run and error.outcome is Outcome.NOT_RUN:
                error.outcome = Outcome.UNKNOWN
            delay = get_backoff_delay(failure_count)
            if not is_outage(error) or monotonic() + delay >= deadline or is_cancelled():
                raise
            may_have_run = error.outcome is Outcome.UNKNOWN
        failure_count += 1
        await core.runtime.sleep(delay)
