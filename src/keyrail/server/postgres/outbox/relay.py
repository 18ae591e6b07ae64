"""Run the outbox's transactions on the owner's event loop."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

from keyrail.catalog.outbox import get_outbox_refusal, is_administrative
from keyrail.server.engine import dispatch
from keyrail.server.engine.engine import Engine
from keyrail.server.engine.session import Session
from keyrail.server.frontends.tcp_server import TcpServer
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.outbox import attempts
from keyrail.server.postgres.outbox.reader import OutboxCommand, OutboxReader, OutboxTransaction
from keyrail.server.postgres.statements import (
    SqlFunction,
    SqlRow,
    encode_bytea_array,
    encode_int8_array,
)
from keyrail.server.postgres.store import CommandFailure, PostgresStore
from keyrail.server.protocol.errors import CommandError

SCRIPT_TIME_LIMIT_MS = 30_000  # a restart would not get rid of a script that never ends
_SLICE_SECONDS = 0.01
_PUT_RESULTS = SqlFunction(
    "put_outbox_results", encode_int8_array, encode_int8_array, encode_bytea_array
)
_log = logging.getLogger("keyrail.server")


class OutboxRelay:
    """The outbox's consumer for one epoch. It runs inside a `with` block."""

    def __init__(
        self,
        server: TcpServer,
        store: PostgresStore,
        run_or_end_epoch: Callable[[Callable[[], object]], None],
        commit_group: Callable[[], None],
    ) -> None:
        """`commit_group` commits the open group without a delay, and sends its replies."""
        self._server = server
        self._engine = server.engine
        self._store = store
        self._run_or_end_epoch = run_or_end_epoch
        self._commit_group = commit_group
        self._attempt_error: str | None = None
        self._session = _create_session(server.engine)
        self._reader = OutboxReader(store.connection.config, self._receive_batch)
        self._transactions: deque[OutboxTransaction] = deque()
        self._command_count = self._failure_count = 0
        store.get_outbox_info_fields = self._get_info_fields

    def __enter__(self) -> None:
        self._reader.start()

    def __exit__(self, *_: object) -> None:
        self._reader.stop(self._attempt_error)

    def _get_info_fields(self) -> dict[str, object]:
        return {
            "keyrail_outbox_reader": self._reader.mode,
            "keyrail_outbox_commands": self._command_count,
            "keyrail_outbox_failures": self._failure_count,
        }

    def _receive_batch(self, batch: list[OutboxTransaction], is_isolated: bool) -> None:
        """Pass `batch` from the reader's thread to the event loop."""
        self._transactions.extend(batch)
        action = self._begin_isolated_attempt if is_isolated else self._apply_slice
        with contextlib.suppress(RuntimeError):  # the loop is closed, because the epoch has ended
            self._server.loop.call_soon_threadsafe(self._run_or_end_epoch, action)

    def _postpone_if_paused(self, action: Callable[[], None]) -> bool:
        """During CLIENT PAUSE, schedule `action` for later and return True."""
        if is_paused := self._engine.client_pause is not None:
            self._server.loop.call_later(_SLICE_SECONDS, self._run_or_end_epoch, action)
        return is_paused

    def _begin_isolated_attempt(self) -> None:
        # Forces a commit without the transaction. If that fails, the attempt does not count.
        self._store.changes.is_pending = True
        self._apply_isolated_transaction()

    def _apply_isolated_transaction(self) -> None:
        """Apply one transaction in a commit of its own, so that a failure can be attributed."""
        self._commit_group()
        if self._postpone_if_paused(self._apply_isolated_transaction):
            return
        try:
            self._apply_transaction(self._transactions.popleft())
            self._commit_group()
        except BaseException as error:
            self._attempt_error = attempts.describe_failure(error, self._store.connection)
            raise
        self._reader.finish_batch()

    def _apply_slice(self) -> None:
        """Apply whole transactions for up to `_SLICE_SECONDS`, so that clients are served too."""
        if self._postpone_if_paused(self._apply_slice):
            return
        deadline = time.perf_counter() + _SLICE_SECONDS
        while self._transactions and time.perf_counter() < deadline:
            self._apply_transaction(self._transactions.popleft())
        if self._transactions:
            self._server.loop.call_soon(self._run_or_end_epoch, self._apply_slice)
        else:
            self._store.commit_callbacks.append(self._reader.finish_batch)
        self._server.schedule_flush()

    def _apply_transaction(self, transaction: OutboxTransaction) -> None:
        """Run the commands of `transaction` as EXEC would, and add its results to the commit."""
        failure_rows: list[SqlRow] = []
        try:
            with self._enter_session():
                for ordinal, command in enumerate(transaction.commands, 1):
                    error = transaction.error
                    if error is not None or (error := self._run_command(command)):
                        failure_rows.append((transaction.commit_order, ordinal, error))
        except CommandFailure as failure:
            self._mark_as_failed(transaction, failure)
            raise
        end_row = (transaction.commit_order, 0, b"")
        self._store.changes.record_rows(_PUT_RESULTS, [*failure_rows, end_row])
        Engine.execute(self._engine, self._session, [])  # serves the blocked clients
        self._command_count += len(transaction.commands)
        self._failure_count += len(failure_rows)

    @contextlib.contextmanager
    def _enter_session(self) -> Iterator[None]:
        """Limit the time of scripts, and allow writes: PostgreSQL already holds their data."""
        engine, settings = self._engine, self._engine.settings
        time_limit, was_out_of_memory = settings.script_time_limit, engine.is_out_of_memory
        settings.script_time_limit = time_limit or SCRIPT_TIME_LIMIT_MS
        engine.current_session, engine.is_out_of_memory = self._session, False
        engine.update_clock()
        try:
            yield
        finally:
            engine.current_session, engine.is_out_of_memory = None, was_out_of_memory
            settings.script_time_limit = time_limit

    def _run_command(self, command: OutboxCommand) -> bytes | None:
        """Run `command`, and return its error message if it fails."""
        try:  # another release may have accepted it
            entry = self._engine.commands.resolve_command(command.arguments)
            entry.check_arity(command.arguments)
            if refusal := get_outbox_refusal(entry.spec):
                raise CommandError(f"ERR the outbox cannot run {entry.spec.name}: {refusal}")
        except CommandError as error:
            return _encode_error(error)
        self._session.db = self._engine.databases[command.db_index]
        reply = dispatch.call_command(self._session, entry, command.arguments)
        return _encode_error(reply) if isinstance(reply, CommandError) else None

    def _mark_as_failed(self, transaction: OutboxTransaction, failure: CommandFailure) -> None:
        """Keep `transaction`, which is ending this epoch, from ending every later one too."""
        try:
            with PostgresConnection(self._store.connection.config, "outbox") as connection:
                attempts.mark_as_failed(connection, transaction.commit_order, failure.reply.message)
        except StoreUnavailableError as error:
            _log.warning("cannot mark an outbox transaction as failed: %s", error)


def _create_session(engine: Engine) -> Session:
    """Return a session that no ACL user limits, but whose scripts cannot administer the server."""
    session = Session(engine)
    session.user.apply_rules(
        [
            f"-{entry.name}".encode()
            for entry in engine.commands.entries
            if entry.spec.is_write and is_administrative(entry.spec)
        ]
    )
    return session


def _encode_error(error: CommandError) -> bytes:
    return error.message.encode("latin-1", "replace") or b"ERR"
