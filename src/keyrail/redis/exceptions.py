"""Convert keyrail's errors to redis-py's exception classes, each with an `outcome`.

Any other name in this module is that of `redis.exceptions`.
"""

from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis._parsers import BaseParser

from keyrail import errors
from keyrail.errors import Outcome
from keyrail.transport import Call, ErrorValue


class PolicyError(exceptions.NoPermissionError, errors.PolicyError):
    """The client's policy or namespace does not allow the command, so nothing was sent."""

    outcome = Outcome.NOT_RUN


_EXCEPTION_CLASSES: dict[type[errors.Error], type[Exception]] = {
    errors.ArgumentError: exceptions.DataError,
    errors.AuthError: exceptions.AuthenticationError,
    errors.ClosedError: exceptions.ConnectionError,
    errors.ConflictError: exceptions.WatchError,
    errors.ConnectionFailed: exceptions.ConnectionError,
    errors.CrossSlotError: exceptions.ClusterCrossSlotError,
    errors.DeadlineExceeded: exceptions.TimeoutError,
    errors.Overloaded: exceptions.ConnectionError,
    errors.PolicyError: PolicyError,
    errors.Unconfirmed: exceptions.ConnectionError,
}


def build_exception(error: ErrorValue, command: str = "", address: str = "") -> Exception:
    """Return the exception that redis-py raises for `error`, with its `outcome`.

    An error reply keeps the server's own text, because libraries match on it.
    """
    exception: Any
    server_text = error.reason if error.error_class is errors.ServerError else error.server_text
    if server_text:
        exception = BaseParser.parse_error(server_text)
    elif error.error_class is errors.UnsupportedError and command:
        exception = exceptions.ResponseError(f"unknown command '{command}': {error.reason}")
    else:
        exception_class = _EXCEPTION_CLASSES.get(error.error_class, exceptions.ResponseError)
        subject = " at ".join(filter(None, [command, address]))
        exception = exception_class(f"{subject}: {error.reason}" if subject else error.reason)
    exception.outcome = error.outcome
    return exception  # type: ignore[no-any-return]


def build_call_exception(call: Call[Any]) -> Exception:
    """Return the exception for the failed `call`."""
    return build_exception(call.reply, call.spec.name, call.address)


def convert_error(error: errors.Error) -> Exception:
    """Return the redis-py exception for `error`, which the guard or the router raised."""
    error_value = ErrorValue(type(error), error.outcome, getattr(error, "detail", error.reason))
    return build_exception(error_value, error.command or "", error.address or "")


def build_refusal(command: str, reason: str) -> Exception:
    """Return the exception for a `command` that this client cannot run, for `reason`."""
    return build_exception(ErrorValue(errors.ArgumentError, Outcome.NOT_RUN, reason), command)


def merge_batch_outcomes(calls: Sequence[Call[Any]]) -> None:
    """Change `not_run` to `unknown` in the connection errors of a partly executed batch.

    Such an error is raised for the whole pipeline, which is then not safe to repeat.
    """
    failed_calls = [
        call
        for call in calls
        if type(call.reply) is ErrorValue and call.reply.outcome is Outcome.NOT_RUN
    ]
    if len(failed_calls) < len(calls):
        for call in failed_calls:
            if not isinstance(build_call_exception(call), exceptions.ResponseError):
                call.reply = call.reply.with_outcome(Outcome.UNKNOWN)


def __getattr__(name: str) -> Any:
    return getattr(exceptions, name)
