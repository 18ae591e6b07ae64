"""The owner role: the server that a gateway runs while it holds the lease.

It executes the requests of every ready client, commits their changes, and only then sends replies.
Requests that arrive during the commit form the next group, unless they can be answered from
committed data (see `early_replies`). A group without writes needs no commit, only a valid lease.
Between groups, the owner advances the loads that deferred commands wait for (see `loading`).

Any failure ends the epoch. The last group gets its replies if it was committed, errors if it was
not, and no reply if that cannot be determined. Every connection is then closed, because a client's
transaction, subscriptions and tracking state cannot carry over to the next epoch.
"""

import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable

from keyrail.server.engine.store import StoreFailure
from keyrail.server.frontends.tcp_connection import TcpConnection
from keyrail.server.frontends.tcp_server import ServerState
from keyrail.server.postgres import lease
from keyrail.server.postgres.commit_scheduler import CommitScheduler
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.early_replies import POLL_INTERVAL_SECONDS, EarlyReplier
from keyrail.server.postgres.election import OwnerTerm
from keyrail.server.postgres.group_commit import GroupCommitEngine
from keyrail.server.postgres.outbox.relay import OutboxRelay
from keyrail.server.postgres.role import GatewayRole
from keyrail.server.postgres.store import CommandFailure
from keyrail.server.protocol.errors import CommandError

_IN_DOUBT_TIMEOUT_SECONDS = 5.0
_RETRY_DELAY_SECONDS = 0.1
_MAX_IDLE_SECONDS = 2.0
_log = logging.getLogger("keyrail.server")


class OwnerServer(GatewayRole):
    engine: GroupCommitEngine

    def __init__(
        self, term: OwnerTerm, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        super().__init__(term.engine, listener, tls)
        self._lease = term.lease
        self._store = term.engine.postgres_store
        self._has_epoch_ended = False
        self._command_failure: CommandFailure | None = None
        self._acknowledged_commit_count = 0
        self._is_load_step_scheduled = False
        self._scheduler = CommitScheduler()
        self._early_replier = EarlyReplier(self.engine, self._lease)
        self.is_execution_deferred = True
        self.intercept_input = self._early_replier.answer_input
        self.engine.on_progress = self._store.connection.on_wait = self._early_replier.poll_if_due
        self._store.connection.wait_for_input = self._early_replier.wait_for_store
        self._store.connection.wait_interval_seconds = POLL_INTERVAL_SECONDS
        self.loop.call_soon(self._check_health)

    def run(self) -> None:
        outbox_relay = OutboxRelay(self, self._store, self._run_or_end_epoch, self._commit_group)
        with contextlib.closing(self._early_replier), outbox_relay, self._store.settings_monitor:
            super().run()

    def get_state(self) -> ServerState:
        state = super().get_state()
        return "disconnected" if state == "ready" and not self._lease.is_valid() else state

    def add_connection(self, connection: TcpConnection) -> None:
        super().add_connection(connection)
        self._early_replier.add_connection(connection)

    def remove_connection(self, connection: TcpConnection) -> None:
        super().remove_connection(connection)
        self._early_replier.remove_connection(connection)

    def schedule_flush(self) -> None:
        if not self._is_flush_scheduled:
            self._early_replier.start_group()
            super().schedule_flush()
        if self.has_deferred_input:
            self._early_replier.poll_if_due()
        request_count = self.engine.request_count
        if request_count >= self._scheduler.partial_batch_threshold and not self.engine.busy_error:
            self._scheduler.record_partial_batch(request_count)
            self._run_or_end_epoch(self._send_partial_batch)

    def flush(self) -> None:
        if self._has_epoch_ended:
            self.engine.refuse_pending_requests(self._command_failure)
            self._command_failure = None  # that client's later requests can be retried
            super().flush()
        elif self.engine.busy_error:
            self._send_busy_replies()
        else:
            self._run_or_end_epoch(self._process_group)

    def run_timers(self) -> None:
        self._run_or_end_epoch(self._run_engine_timers)

    def step_down(self) -> None:
        self.flush()
        self._end_epoch()
        super().step_down()

    def _run_engine_timers(self) -> None:
        with contextlib.suppress(CommandError):  # a corrupt value; its readers get an error
            super().run_timers()

    def _send_partial_batch(self) -> None:
        self.engine.execute_queued_requests()
        self._store.send_partial_batch(self.engine)

    def _process_group(self) -> None:
        """Execute the queued requests, then either commit and reply, or delay the commit."""
        self.engine.execute_queued_requests()
        if (
            self._store.has_writes
            and not self._is_stopping
            and self._scheduler.should_delay_commit(
                self.engine.request_count, self.has_deferred_input
            )
        ):
            self.loop.call_soon(self.flush)
        else:
            self._commit_group()

    def _commit_group(self) -> None:
        """Execute the queued requests, commit any changes, and send the replies."""
        engine, store = self.engine, self._store
        engine.execute_queued_requests()
        if not (has_writes := store.has_writes):
            self._lease.ensure_valid()
        else:
            self._early_replier.release_read_replies()
            store.commit(engine, engine.request_count)  # also verifies the epoch
            engine.unload_values()
        for session in engine.group_requests:
            if not any(session.output) and isinstance(session.peer, TcpConnection):
                session.peer.check_for_reset()
        self._scheduler.finish_group(has_writes, store.loader.reader.query_count)
        super().flush()
        self._acknowledged_commit_count = store.commit_count
        if engine.has_background_work and not self._is_load_step_scheduled:
            self._is_load_step_scheduled = True
            self.loop.call_soon(self._run_or_end_epoch, self._run_load_step)

    def _run_load_step(self) -> None:
        self._is_load_step_scheduled = False
        self.engine.run_load_step()
        self.schedule_flush()

    def _send_busy_replies(self) -> None:
        try:
            self._lease.ensure_valid()
        except StoreUnavailableError as failure:
            raise StoreFailure(str(failure)) from None  # aborts the script
        self.engine.send_busy_replies()

    def _check_health(self) -> None:
        """Detect a failure while no request arrives, and keep the store's connection active."""
        self.loop.call_later(lease.RENEWAL_INTERVAL_SECONDS, self._check_health)
        self.schedule_flush()
        if time.monotonic() - self._store.connection.last_used_at > _MAX_IDLE_SECONDS:
            self._run_or_end_epoch(self._store.verify_last_commit)

    def _run_or_end_epoch(self, action: Callable[[], object]) -> None:
        """Call `action` unless the epoch has ended, and end the epoch if it raises."""
        if self._has_epoch_ended:
            return
        try:
            action()
        except CommandFailure as failure:
            self._command_failure = failure
            self._end_epoch(str(failure), logging.ERROR)
        except (StoreUnavailableError, StoreFailure) as failure:
            self._end_epoch(f"cannot use PostgreSQL: {failure}", logging.WARNING)
        except SystemExit:  # stopped in the middle of a script
            self._end_epoch()
        except Exception as error:
            self._end_epoch(f"unexpected {type(error).__name__}", logging.ERROR)
            _log.exception("the exception that ended epoch %d:", self._store.epoch)

    def _end_epoch(self, reason: str = "received a stop signal", level: int = logging.INFO) -> None:
        """Stop serving, log `reason` at `level`, and answer the last group."""
        if self._has_epoch_ended:
            return
        self._has_epoch_ended = True
        self.stop()
        self._lease.invalidate("the epoch has ended")
        self._early_replier.remove_store_connection()
        self._store.connection.wait_for_input = None
        store = self._store
        _log.log(
            level,
            "stepping down as the owner of schema %s, epoch %d, after %d commits: %s",
            store.connection.config.schema,
            store.epoch,
            store.commit_count,
            reason,
        )
        is_committed: bool | None = store.commit_count > self._acknowledged_commit_count
        if store.in_doubt:
            is_committed = self._resolve_in_doubt_commit()
        if is_committed:
            self.engine.flush()
        elif is_committed is None:
            _log.warning("keyrail cannot determine whether its last commit took effect")
            self.engine.abandon_group()
        self.flush()

    def _resolve_in_doubt_commit(self) -> bool | None:
        """Return whether the in-doubt commit took effect, or None if that cannot be determined.

        The epoch is closed first, so that the commit cannot take effect afterwards.
        """
        store, deadline = self._store, time.monotonic() + _IN_DOUBT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with (
                contextlib.suppress(StoreUnavailableError),
                PostgresConnection(store.connection.config, "fence") as connection,
            ):
                last_sequence = lease.resign_epoch(connection, store.epoch)
                return None if last_sequence is None else last_sequence == store.sequence
            time.sleep(_RETRY_DELAY_SECONDS)
        return None
