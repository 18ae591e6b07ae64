"""The exception hierarchy. Every error reports whether its command ran."""

from enum import StrEnum
from typing import Any


class Outcome(StrEnum):
    """Whether a failed command was executed.

    Attributes:
        NOT_RUN: The command did not run and never will. It is safe to send it again.
        UNKNOWN: The command may have run, or may still run. Check before repeating a write.
        RAN: The server executed the command. Its reply was an error, too large or undecodable.
    """

    NOT_RUN = "not_run"
    UNKNOWN = "unknown"
    RAN = "ran"


class Error(Exception):
    """The base class of all keyrail errors. Its message contains no key, value or password.

    Attributes:
        reason: The description of the failure, without the command and the address.
        outcome: Whether the command ran: see `Outcome`.
        command: The name of the command that failed, or None.
        address: The address of the server, or None.
        code: A stable identifier of the type of failure, such as "TIMEOUT".
        reply: If a pop failed after its reply had arrived, the elements that it removed, decoded if
            possible. Otherwise None. It is never included in the message.
    """

    code = "ERROR"
    outcome = Outcome.UNKNOWN
    reply: Any = None

    def __init__(
        self,
        reason: str,
        *,
        outcome: Outcome | None = None,
        command: str | None = None,
        address: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.outcome = outcome or self.outcome
        self.command = command
        self.address = address

    def __str__(self) -> str:
        subject = " at ".join(filter(None, [self.command, self.address]))
        return f"{subject}: {self.reason} ({self.outcome})" if subject else self.reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason,), self.__dict__


class ConfigError(Error, ValueError):
    """A URL, option or definition is invalid. The outcome is `not_run`."""

    code = "BAD_CONFIG"
    outcome = Outcome.NOT_RUN


class ArgumentError(Error, ValueError, TypeError):
    """An argument is out of range, or cannot be encoded without loss. The outcome is `not_run`."""

    code = "BAD_ARGUMENT"
    outcome = Outcome.NOT_RUN


class PolicyError(Error):
    """The client's `Policy` does not allow the command, so nothing was sent.

    The message names the `Policy` field or the permit that would allow it.
    """

    code = "REFUSED"
    outcome = Outcome.NOT_RUN


class UnsupportedError(Error):
    """The server lacks the command, or an option that the call uses."""

    code = "UNSUPPORTED"
    outcome = Outcome.NOT_RUN


class AuthError(Error):
    """The server rejected the credentials, or the `credentials` function failed."""

    code = "AUTH_FAILED"
    outcome = Outcome.NOT_RUN


class ConnectionFailed(Error, ConnectionError):
    """The server could not be reached, or the connection was lost.

    Check `outcome` before repeating a write.
    """

    code = "CONNECTION_FAILED"


class DeadlineExceeded(Error, TimeoutError):
    """The call did not finish within its timeout. Check `outcome` before repeating a write."""

    code = "TIMEOUT"


class Overloaded(Error):
    """A queue is at its limit, such as `Limits.max_waiting`. The outcome is `not_run`."""

    code = "OVERLOADED"
    outcome = Outcome.NOT_RUN


class ClosedError(Error):
    """The client, subscription, cache or adapter has been closed."""

    code = "CLOSED"


class ServerError(Error):
    """The server replied with an error.

    Attributes:
        code: The first word of the reply, such as "WRONGTYPE".
        detail: The full text of the reply. It can quote keys and values, so it is never included
            in the message.
    """

    code = "ERR"
    detail = ""


class ReplyTooLarge(Error):
    """The reply exceeded `Policy.max_reply_bytes`, and was discarded while it was read."""

    code = "REPLY_TOO_LARGE"
    outcome = Outcome.RAN


class DecodeError(Error):
    """The reply could not be decoded as the expected type. The command did run."""

    code = "UNDECODABLE"
    outcome = Outcome.RAN


class ConflictError(Error):
    """A watched key changed, so the transaction did not run."""

    code = "CONFLICT"
    outcome = Outcome.NOT_RUN


class Unconfirmed(Error):
    """Replicas did not confirm a write.

    If `outcome` is `unknown`, the primary executed the write, but a failover may lose it.
    """


class CrossSlotError(Error):
    """An atomic operation uses keys in different Cluster slots, so nothing was sent."""

    outcome = Outcome.NOT_RUN


class LockBusy(Error):
    """A lock could not be acquired within its `wait` time, so its `with` block did not run."""

    code = "LOCK_BUSY"
    outcome = Outcome.NOT_RUN


class LockLost(Error):
    """A lock is not held. If its lease expired, another holder may have run concurrently."""

    code = "LOCK_LOST"
    outcome = Outcome.RAN


class RequestInProgress(Error):
    """Another call with the same idempotency key was still running after the `wait` time."""

    code = "IN_PROGRESS"
    outcome = Outcome.NOT_RUN


class FingerprintMismatch(Error):
    """An idempotency key was reused with a different request fingerprint."""

    code = "FINGERPRINT_MISMATCH"
    outcome = Outcome.NOT_RUN
