"""A blocking connection to PostgreSQL, with a timeout on every wait.

Calls block because the engine loads values synchronously, and because a group's replies must wait
for its commit in any case. They use libpq directly, with parameters that `statements` has encoded.
Only `send_statement` can return early, so that PostgreSQL executes the start of a transaction while
the gateway builds the remainder.
"""

import contextlib
import ipaddress
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Self

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.statements import SqlRow

STALL_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1

# PostgreSQL's defaults, which a role or database may override for its application.
# They are restored in each transaction, because a pooler does not preserve session settings.
_REQUIRED_SETTINGS = {
    "transaction_isolation": "read committed",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "transaction_timeout": "0",
    "client_min_messages": "notice",
}

# The SQLSTATE prefixes of errors that a statement's data cannot cause: a read-only server, a
# deadlock, a changed schema or privilege, a full disk, a lock, an operator's action and I/O errors.
_EXTERNAL_SQLSTATES = (b"25", b"40", b"42", b"53100", b"55", b"57", b"58")


class StoreUnavailableError(Exception):
    """A statement failed or timed out. The message contains no key, value or password."""


class PostgresConnection:
    """A libpq connection that replaces `{schema}` in each statement with the quoted schema name.

    Every method that contacts PostgreSQL can raise StoreUnavailableError. After that, only `close`
    may be called.
    """

    def __init__(self, config: PostgresConfig, name: str) -> None:
        """Connect. `name` follows "keyrail " in the `application_name` of pg_stat_activity."""
        self.config = config
        self.is_server_active: Callable[[], bool] = lambda: False
        """Polled while waiting. True resets the stall timer, and an exception ends the wait."""
        self.on_wait: Callable[[], None] = lambda: None
        """Called every `wait_interval_seconds` while a long statement is being sent."""
        self.wait_interval_seconds = _POLL_INTERVAL_SECONDS
        self.last_used_at = time.monotonic()
        self.in_transaction = False
        """Whether `send_statement` has begun a transaction that is not yet committed."""
        self.has_external_failure = False
        """Whether a statement has failed for a reason that is independent of its data."""
        fixed_parameters = {"application_name": f"keyrail {name}", "client_encoding": "UTF8"}
        with _translate_errors():
            conninfo = psycopg.conninfo.make_conninfo("", **config.parameters | fixed_parameters)
            self._connection = psycopg.connect(conninfo)
        self._has_unreplicated_commit = False
        self._stalled_seconds = 0.0
        self._connection.add_notice_handler(self._handle_notice)
        self._libpq = self._connection.pgconn
        self._socket = self._libpq.socket
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self.wait_for_input: Callable[[float], bool] | None = None
        """Replaces `wait_until_ready` while a result is awaited, to do other work meanwhile."""
        self._setting_overrides: list[str] = []
        try:
            self._setting_overrides = self._build_setting_overrides()
        except StoreUnavailableError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def fileno(self) -> int:
        return self._socket

    def wait_until_ready(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether the socket is ready."""
        return bool(self._selector.select(timeout))

    @property
    def backend_pid(self) -> int:
        """The process ID that the server, or a pooler, reported at login."""
        return self._libpq.backend_pid

    def get_local_host(self) -> str | None:
        """Return the IP address of this end of the connection, or None for a Unix socket."""
        with socket.socket(fileno=socket.dup(self._socket)) as duplicate:
            address = duplicate.getsockname()
        return str(address[0]).partition("%")[0] if isinstance(address, tuple) else None

    def wait_for_notification(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether a notification has arrived."""
        with _translate_errors():
            has_notification = bool(list(iter(self._libpq.notifies, None)))
            if not has_notification and self._selector.select(timeout):
                self._libpq.consume_input()
                return bool(list(iter(self._libpq.notifies, None)))
        return has_notification

    def get_transport(self) -> str:
        """Return "tls", "local" for a Unix socket or a loopback address, or else "plaintext"."""
        if self._libpq.ssl_in_use:
            return "tls"
        address = self._libpq.hostaddr.decode()  # empty for a Unix socket
        return "local" if not address or ipaddress.ip_address(address).is_loopback else "plaintext"

    def execute(self, statements: str) -> str | None:
        """Call `execute_script`, and return the value of the last statement."""
        return self.execute_script(statements)[-1]

    def execute_script(self, statements: str) -> list[str | None]:
        """Execute `statements`, and return the first value of each as text, or None if it has none.

        The statements are one message and one transaction, so the server never waits for this
        process while it holds their locks.
        """
        with _translate_errors():
            self._libpq.send_query(
                self._encode_statement(";".join([*self._setting_overrides, statements]))
            )
            results = self._read_results()[len(self._setting_overrides) :]
        values = [result.get_value(0, 0) if result.ntuples else None for result in results]
        return [None if value is None else value.decode() for value in values]

    def query(self, statement: str, parameters: Sequence[bytes] = ()) -> list[SqlRow]:
        """Execute `statement` and return its rows. `parameters` and rows are in binary format.

        The statement joins the transaction that `send_statement` has begun, if there is one.
        """
        with _translate_errors():
            result = self._execute_and_sync(statement, parameters, commit=not self.in_transaction)
        row_indexes = range(result.ntuples)
        columns = [
            map(result.get_value, row_indexes, repeat(column)) for column in range(result.nfields)
        ]
        return list(zip(*columns, strict=True))

    def send_statement(
        self, statement: str, parameters: Sequence[bytes] = (), *, is_last: bool = False
    ) -> None:
        """Add `statement` to the transaction, beginning one if necessary, and commit if `is_last`.

        Only the last statement waits for results, so a later call raises an earlier one's error.
        """
        with _translate_errors():
            if is_last:
                self._execute_and_sync(statement, parameters, commit=True)
            else:
                self._begin_transaction()
                self._queue_statement(statement, parameters)
                self._flush_output()

    def _build_setting_overrides(self) -> list[str]:
        """Return a SET LOCAL statement for each setting that differs from `_REQUIRED_SETTINGS`."""
        expressions = ",".join(f"current_setting('{name}', true)" for name in _REQUIRED_SETTINGS)
        [current_values] = self.query(f"select {expressions}")
        settings = zip(_REQUIRED_SETTINGS.items(), current_values, strict=True)
        # A value is None if this version of PostgreSQL has no such setting.
        return [
            f"set local {name} = '{required_value}'"
            for (name, required_value), value in settings
            if value not in (None, required_value.encode())
        ]

    def _encode_statement(self, statement: str) -> bytes:
        return statement.replace("{schema}", self.config.quoted_schema).encode()

    def _execute_and_sync(
        self, statement: str, parameters: Sequence[bytes], commit: bool
    ) -> PGresult:
        if self._setting_overrides:  # otherwise a single statement needs no BEGIN or COMMIT
            self._begin_transaction()
        self._queue_statement(statement, parameters)
        if is_committing := commit and self.in_transaction:
            self._queue_statement("commit")
            self.in_transaction = False
        self._libpq.pipeline_sync()
        return self._read_results()[-2 if is_committing else -1]

    def _begin_transaction(self) -> None:
        if not self.in_transaction:
            self.in_transaction = True
            for statement in ("begin", *self._setting_overrides):
                self._queue_statement(statement)

    def _queue_statement(self, statement: str, parameters: Sequence[bytes] = ()) -> None:
        formats = [pq.Format.BINARY] * len(parameters)
        self._libpq.enter_pipeline_mode()
        self._libpq.send_query_params(
            self._encode_statement(statement), parameters, None, formats, pq.Format.BINARY
        )

    def _flush_output(self) -> None:
        if self._libpq.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while self._libpq.flush():
                self.on_wait()
                self._wait_for_socket(self.wait_until_ready)
            self._selector.modify(self._socket, selectors.EVENT_READ)

    def _read_results(self) -> list[PGresult]:
        """Read all pending results, because a commit can fail after its statement has succeeded."""
        self._flush_output()
        results: list[PGresult] = []
        while True:
            while self._libpq.is_busy():
                self._wait_for_socket(self.wait_for_input or self.wait_until_ready)
            if (result := self._libpq.get_result()) is None:
                if not self._libpq.pipeline_status:
                    break
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                self._libpq.exit_pipeline_mode()
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
                self.has_external_failure = sqlstate.startswith(_EXTERNAL_SQLSTATES)
                # Only the primary message: the details can quote keys and values.
                message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY)
                raise StoreUnavailableError(
                    (message or b"connection lost").decode(errors="replace")
                )
            else:
                results.append(result)
        if self._has_unreplicated_commit:
            raise StoreUnavailableError("a commit's wait for the synchronous replica was cancelled")
        self.last_used_at = time.monotonic()
        return results

    def _handle_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        """Detect a cancelled wait for a synchronous replica. The commit itself reports success."""
        self._has_unreplicated_commit |= notice.source_function == "SyncRepWaitForLSN"

    def _wait_for_socket(self, wait: Callable[[float], bool]) -> None:
        """Call `wait` for one interval, and raise if PostgreSQL has stalled for too long.

        The interval is short because TLS can buffer input that the socket does not report.
        """
        started_at = time.monotonic()
        if wait(self.wait_interval_seconds) or self.is_server_active():
            self._stalled_seconds = 0.0
        else:
            # Capped, so that the time for which this process was suspended does not count.
            self._stalled_seconds += min(time.monotonic() - started_at, _POLL_INTERVAL_SECONDS)
            if self._stalled_seconds > STALL_TIMEOUT_SECONDS:
                self.has_external_failure = True
                raise StoreUnavailableError(
                    f"no response from PostgreSQL for {STALL_TIMEOUT_SECONDS:g} s"
                )
        self._libpq.consume_input()


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert driver errors and MemoryError to StoreUnavailableError."""
    try:
        yield
    except psycopg.Error as error:
        raise StoreUnavailableError(" ".join(str(error).partition("\n")[0].split())) from None
    except MemoryError:  # unread results would be mistaken for those of the next statement
        raise StoreUnavailableError("the gateway ran out of memory during a statement") from None
