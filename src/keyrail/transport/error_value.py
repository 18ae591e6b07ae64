"""Errors as values. One becomes an exception only when a caller asks for a call's result.

This keeps tracebacks from chaining to an exception that holds user data.
"""

import os
from collections.abc import Sequence

import msgspec

from keyrail import errors
from keyrail.errors import Outcome
from keyrail.transport.redaction import redact_server_text


class ErrorValue(msgspec.Struct, frozen=True, gc=False):
    """The reply of a call that failed."""

    error_class: type[errors.Error]
    outcome: Outcome
    reason: str
    """For a ServerError, the server's own text, which may quote the command's arguments."""
    is_transient: bool = False
    """Whether a retry may succeed. Whether a retry is safe depends on `outcome`."""
    is_provisional: bool = False
    """Whether this error reply was classified by its text alone. See `error_resolution`."""
    is_queue_timeout: bool = False
    """Whether the deadline passed in a client-side queue, which says nothing about the server."""
    server_text: str = ""
    """The error reply that this error stands for, if `reason` is not that reply."""
    refused_index: int | None = None
    """For a discarded transaction, the index of the command that the server refused to queue."""

    @property
    def code(self) -> str:
        """The first word of an error reply, or "" for any other error."""
        return self.reason.partition(" ")[0] if self.error_class is errors.ServerError else ""

    @property
    def is_redirect(self) -> bool:
        return self.is_transient and self.code in ("MOVED", "ASK")

    def with_outcome(self, outcome: Outcome) -> "ErrorValue":
        return msgspec.structs.replace(self, outcome=outcome, is_provisional=False)

    def to_exception(
        self, command: str | None, address: str, args: Sequence[object] = ()
    ) -> errors.Error:
        """Return the exception for this error. Any of `args` in a server's text are redacted."""
        reason = (
            redact_server_text(self.reason, command, args)
            if self.error_class is errors.ServerError
            else self.reason
        )
        error = self.error_class(reason, outcome=self.outcome, command=command, address=address)
        if isinstance(error, errors.ServerError):
            code = reason.partition(" ")[0]
            error.code = code if code.isupper() else "ERR"
            error.detail = self.reason
        return error

    def __repr__(self) -> str:
        return f"<ErrorValue {self.error_class.__name__} {self.outcome}>"


class TransportError(Exception):
    """Propagates an ErrorValue to the code that assigns it to the affected calls."""

    def __init__(self, error_value: ErrorValue) -> None:
        super().__init__()
        self.value = error_value


def make_timeout_error(activity: str, outcome: Outcome = Outcome.NOT_RUN) -> ErrorValue:
    return ErrorValue(errors.DeadlineExceeded, outcome, f"the timeout expired while {activity}")


def make_queue_timeout_error(activity: str) -> ErrorValue:
    return msgspec.structs.replace(make_timeout_error(activity), is_queue_timeout=True)


def make_connection_error(
    error: BaseException | None, outcome: Outcome = Outcome.UNKNOWN
) -> ErrorValue:
    """Return the ErrorValue for the connection failure `error`.

    `outcome` is `not_run` if the connection could not be opened.
    """
    if verify_message := getattr(error, "verify_message", None):
        reason = f"the server's TLS certificate was refused: {verify_message}"
        return ErrorValue(errors.ConnectionFailed, Outcome.NOT_RUN, reason)
    if error is None:
        cause = "closed by the server"
    elif isinstance(error, ConnectionError) and error.errno:
        cause = os.strerror(error.errno)
    else:
        cause = getattr(error, "strerror", "") or str(error) or type(error).__name__
    activity = "could not connect" if outcome is Outcome.NOT_RUN else "the connection was lost"
    return ErrorValue(errors.ConnectionFailed, outcome, f"{activity}: {cause}", is_transient=True)


def get_certificate_remedy(reason: str) -> str | None:
    """Return advice for the certificate verification failure `reason`, if any is known."""
    return next((fix for text, fix in _REMEDY_BY_OPENSSL_TEXT.items() if text in reason), None)


def make_reply_size_error(max_reply_bytes: int) -> ErrorValue:
    reason = f"the reply size exceeds Policy.max_reply_bytes ({max_reply_bytes:,})"
    return ErrorValue(errors.ReplyTooLarge, Outcome.RAN, reason)


NOT_SENT = ErrorValue(errors.ArgumentError, Outcome.NOT_RUN, "the command has not been sent")
CLOSED = ErrorValue(errors.ClosedError, Outcome.NOT_RUN, "the client is closed")
ABANDONED = ErrorValue(
    errors.ClosedError, Outcome.UNKNOWN, "the call was interrupted before its reply arrived"
)
REPLY_TIMEOUT = make_timeout_error("waiting for the reply", Outcome.UNKNOWN)
CONNECTION_WAIT_TIMEOUT = make_timeout_error("waiting for a connection")
MALFORMED_REPLY = ErrorValue(
    errors.ConnectionFailed, Outcome.UNKNOWN, "the server's reply is not valid RESP"
)
NOT_PRIMARY = ErrorValue(
    errors.ConnectionFailed,
    Outcome.NOT_RUN,
    "the server is not the primary",
    is_transient=True,
)

CONFIRMATION_OPT_OUT_HINT = (
    "to write without confirmation, pass confirm_writes=False "
    "or add ?confirm_writes=false to the URL"
)
_UNKNOWN_ISSUER = (
    "set the URL option ssl_ca_certs to the issuer's certificate or, if the service publishes "
    "none, disable verification with ssl_cert_reqs=none"
)
_REMEDY_BY_OPENSSL_TEXT = {
    "mismatch": "set the URL option ssl_server_hostname to the name in the certificate",
    "Key Identifier": "add the URL option ssl_exclude_verify_flags=VERIFY_X509_STRICT",
    "self-signed": _UNKNOWN_ISSUER,
    "self signed": _UNKNOWN_ISSUER,
    "local issuer": _UNKNOWN_ISSUER,
}
