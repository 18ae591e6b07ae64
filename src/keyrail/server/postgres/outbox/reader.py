"""A thread that reads committed transactions from the outbox, one batch at a time.

PostgreSQL commits the transactions that send a notification one at a time, which would limit the
application's commit rate. So of the transactions that commit concurrently, only one notifies. The
reader finds the others by polling after each notification, with exponential backoff.

A pooler may run each statement on another server connection, where LISTEN would deliver the
notifications to other clients. Behind one, the reader only polls.
"""

import logging
import threading
import time
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import psycopg
from psycopg.adapt import Transformer

from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.outbox import attempts
from keyrail.server.postgres.outbox.unread_ranges import UnreadRanges
from keyrail.server.postgres.statements import encode_int8_array
from keyrail.server.threads import start_daemon_thread

_MAX_BATCH_COMMANDS = 1000
_MAX_BATCH_BYTES = 8 << 20
_MIN_BACKOFF_SECONDS = 0.002
_MAX_BACKOFF_SECONDS = 0.5
_ACTIVE_POLL_SECONDS = 0.01
_IDLE_POLL_SECONDS = 0.1
_IDLE_AFTER_SECONDS = 60.0
_RECONNECT_DELAY_SECONDS = 0.5
_READ_BATCH = (
    f"select * from {{schema}}.read_outbox({_MAX_BATCH_COMMANDS}, {_MAX_BATCH_BYTES}, $1, $2)"
)
_log = logging.getLogger("keyrail.server")


class OutboxCommand(NamedTuple):
    db_index: int
    arguments: list[bytes]


class OutboxTransaction(NamedTuple):
    commit_order: int
    error: bytes | None
    """If it is not None, the commands must be recorded as failed instead of run."""
    commands: list[OutboxCommand]


class OutboxReader:
    def __init__(
        self, config: PostgresConfig, on_batch: Callable[[list[OutboxTransaction], bool], None]
    ) -> None:
        """`on_batch` is called on the reader's thread, which then waits for `finish_batch`.

        Its second argument is whether the batch is one isolated transaction (see `attempts`).
        """
        self.mode = "disconnected"
        """For INFO: "listening", "polling" or "disconnected"."""
        self._config = config
        self._on_batch = on_batch
        self._stopped = threading.Event()
        self._finished_batches = threading.Semaphore(0)
        self._attempt_lock = threading.Lock()  # held until an attempt's result is stored
        self._attempt_error: str | None = None
        self._last_error = ""
        self._unread = UnreadRanges()
        array_oid = psycopg.postgres.types["bytea"].array_oid
        self._decode_array = Transformer().get_loader(array_oid, psycopg.pq.Format.BINARY).load

    def start(self) -> None:
        start_daemon_thread(self._run_until_stopped)

    def stop(self, attempt_error: str | None) -> None:
        """Stop reading. `attempt_error` is set if an isolated transaction has ended the epoch."""
        self._attempt_error = attempt_error
        self._stopped.set()
        self.finish_batch()
        with self._attempt_lock:  # the next epoch must read the final attempt count
            pass

    def finish_batch(self) -> None:
        """Report that the deletion of the last batch is committed, so it cannot be read again."""
        self._finished_batches.release()

    def _run_until_stopped(self) -> None:
        while not self._stopped.is_set():
            try:
                with PostgresConnection(self._config, "outbox") as connection:
                    self._read_batches(connection)
            except (StoreUnavailableError, MemoryError) as error:
                self.mode = "disconnected"
                message = str(error) or "out of memory"
                # If PostgreSQL itself has failed, the epoch ends meanwhile and reports the reason.
                if not self._stopped.wait(_RECONNECT_DELAY_SECONDS) and message != self._last_error:
                    _log.warning("cannot read the outbox, and will keep trying: %s", message)
                self._last_error = message

    def _read_batches(self, connection: PostgresConnection) -> None:
        is_listening = _try_listen(connection)
        self.mode = "listening" if is_listening else "polling"
        self._isolate_failed_batch(connection)
        last_active_at = time.monotonic()
        while not self._stopped.is_set():
            if batch := self._read_batch(connection, self._unread.ranges):
                self._submit_batch(batch, is_isolated=False)
                last_active_at = time.monotonic()
                continue
            delay = get_poll_delay(time.monotonic() - last_active_at, is_listening)
            if connection.wait_for_notification(delay):
                last_active_at = time.monotonic()

    def _isolate_failed_batch(self, connection: PostgresConnection) -> None:
        """Count an attempt of the oldest batch, or apply it by transaction if it has had one."""
        transactions = attempts.read_pending_transactions(connection, _MAX_BATCH_COMMANDS)
        if transactions and not transactions[0].attempt_count:
            attempts.begin_attempt(connection, transactions[0])
            return
        for transaction in transactions:
            with self._attempt_lock:
                if not self._stopped.is_set():
                    attempts.begin_attempt(connection, transaction)
                    self._run_isolated_attempt(connection, transaction)

    def _run_isolated_attempt(
        self, connection: PostgresConnection, transaction: attempts.PendingTransaction
    ) -> None:
        commit_order = transaction.commit_order
        try:
            batch = self._read_batch(connection, [range(commit_order, commit_order + 1)])
        except (StoreUnavailableError, MemoryError) as error:
            message = attempts.describe_failure(error, connection)
            attempts.end_attempt(self._config, transaction, message)
            raise
        if batch and not self._submit_batch(batch, is_isolated=True):
            attempts.end_attempt(self._config, transaction, self._attempt_error)

    def _submit_batch(self, batch: list[OutboxTransaction], is_isolated: bool) -> bool:
        """Wait until `batch` is committed and return True, or return False if the epoch ends."""
        self._on_batch(batch, is_isolated)
        self._finished_batches.acquire()
        if self._stopped.is_set():
            return False
        self._unread.remove(transaction.commit_order for transaction in batch)
        return True

    def _read_batch(
        self, connection: PostgresConnection, ranges: list[range]
    ) -> list[OutboxTransaction]:
        bounds = zip(*((span.start, span.stop) for span in ranges), strict=True)
        rows = connection.query(_READ_BATCH, list(map(encode_int8_array, bounds)))
        self._last_error = ""
        batch = []
        for (commit_order, error), command_rows in groupby(rows, itemgetter(0, 1)):
            commands = [
                OutboxCommand(int.from_bytes(db_index), self._decode_array(arguments))
                for _, _, db_index, arguments in command_rows
            ]
            batch.append(OutboxTransaction(int.from_bytes(commit_order), error, commands))
        return batch


def get_poll_delay(idle_seconds: float, is_listening: bool) -> float:
    """Return the seconds until the next read, `idle_seconds` after a batch or a notification."""
    if is_listening:
        return min(max(idle_seconds, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
    return _ACTIVE_POLL_SECONDS if idle_seconds < _IDLE_AFTER_SECONDS else _IDLE_POLL_SECONDS


def _try_listen(connection: PostgresConnection) -> bool:
    """Subscribe to the outbox's notifications, and return False if they are unavailable."""
    # A pooler reports a process ID of its own at login.
    channel = connection.execute(
        "select {schema}.get_outbox_channel() where {schema}.outbox_uses_notify() "
        f"and pg_backend_pid() = {connection.backend_pid}"
    )
    if channel is not None:
        connection.execute(f"listen {channel}")
    return channel is not None
