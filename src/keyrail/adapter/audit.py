"""The audit log: one JSON line for each call, written when the call ends.

A record never contains a value or an error message, and contains keys only on request. The file is
opened for each record, in append mode, so several processes can share it and it can be rotated.

A failed write must not hide the result of a call that has already run, which may be the only copy
of a popped item. The record is kept in memory instead, and later calls are refused until it has
been written.
"""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import msgspec

from keyrail.adapter.errors import AuditLogError, TransactionError
from keyrail.adapter.output import Json, name_to_json
from keyrail.adapter.verb import get_verb
from keyrail.errors import ArgumentError, ConfigError, Error, Outcome

MAX_LOGGED_KEY_LENGTH = 1024
_KEY_PARAMETERS = ("key", "channel", "prefix")

_log = logging.getLogger("keyrail.adapter")


class AuditLog:
    """Appends records to the file `path`. Raises ConfigError if the file cannot be opened."""

    def __init__(self, path: str | os.PathLike[str], *, includes_keys: bool) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"audit_log must be a path, not {type(path).__name__}")
        self._path = os.path.abspath(os.path.expanduser(path))
        self._includes_keys = includes_keys
        self._unwritten_lines: deque[bytes] = deque()  # at most one for each concurrent call
        try:
            os.close(self._open_file())
        except OSError as error:
            raise ConfigError(f"audit_log: cannot open {self._path}: {error.strerror}") from None

    @contextmanager
    def record_call(self, verb_name: object, args: object) -> Iterator[None]:
        """Record the outcome of the call in the block.

        Raises AuditLogError instead of running the block if an earlier record cannot be written.
        """
        if failure_reason := self._flush_lines():
            raise AuditLogError(f"calls are refused until audit_log is writable: {failure_reason}")
        timestamp, start_time = datetime.now(UTC), monotonic()
        call_error: BaseException | None = None
        try:
            yield
        except BaseException as error:
            call_error = error
            raise
        finally:
            record = {
                "time": timestamp,
                **self._describe_call(verb_name, args, _describe_outcome(call_error)),
                "duration_ms": round((monotonic() - start_time) * 1000, 3),
            }
            if record["verb"] == "transaction":
                record["steps"] = self._describe_steps(args, call_error)
            self._unwritten_lines.append(msgspec.json.encode(record) + b"\n")
            if failure_reason := self._flush_lines():
                _log.error("cannot write to audit_log %s: %s", self._path, failure_reason)

    def _describe_call(self, verb_name: object, args: object, outcome_fields: Json) -> Json:
        record: Json = {"verb": None, **outcome_fields}
        with suppress(ArgumentError):  # an unknown verb or an invalid key could be any text
            verb = get_verb(verb_name)
            record["verb"] = verb.name
            for parameter in verb.parameters if self._includes_keys else ():
                if parameter.name in _KEY_PARAMETERS:
                    name = verb.bind_parameter(parameter, args)[:MAX_LOGGED_KEY_LENGTH]
                    with suppress(UnicodeError):
                        record[parameter.name] = name_to_json(name)
        return record

    def _describe_steps(self, args: object, error: BaseException | None) -> list[Json]:
        verb = get_verb("transaction")
        try:
            steps: list[Any] = verb.bind_parameter(verb.parameters[0], args)
        except ArgumentError:
            return []
        if isinstance(error, TransactionError):
            outcomes = [
                {"outcome": step["outcome"], "code": step.get("error", {}).get("code")}
                for step in error.steps
            ]
        else:
            outcomes = [_describe_outcome(error)] * len(steps)
        return [
            self._describe_call(verb_name, step_args, outcome_fields)
            for (verb_name, step_args), outcome_fields in zip(steps, outcomes, strict=False)
        ]

    def _flush_lines(self) -> str | None:
        """Write the pending lines. Return the reason for a failure, or None on success."""
        while self._unwritten_lines:
            try:
                line = self._unwritten_lines.popleft()
            except IndexError:  # another thread took the last line
                break
            try:
                descriptor = self._open_file()
                try:
                    while line:
                        line = line[os.write(descriptor, line) :]
                finally:
                    os.close(descriptor)
            except OSError as error:
                self._unwritten_lines.appendleft(line)
                return error.strerror or type(error).__name__
        return None

    def _open_file(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _describe_outcome(error: BaseException | None) -> Json:
    if error is None:
        return {"outcome": Outcome.RAN, "code": None}
    if isinstance(error, Error):
        return {"outcome": error.outcome, "code": error.code}
    code = Error.code if isinstance(error, Exception) else "CANCELLED"
    return {"outcome": Outcome.UNKNOWN, "code": code}
