"""The standby role of a gateway without the lease: refuse commands, and run the election.

It still serves Sentinel clients, which ask any gateway for the owner's address.
"""

import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NoReturn

from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import Handler
from keyrail.server.engine.session import Session
from keyrail.server.engine.store import KeyspaceStore
from keyrail.server.factory import create_engine
from keyrail.server.frontends.tcp_server import ServerState
from keyrail.server.postgres import refusals
from keyrail.server.postgres.connection import StoreUnavailableError
from keyrail.server.postgres.discovery.directory import GatewayDirectory
from keyrail.server.postgres.discovery.sentinel import SWITCH_CHANNEL, SentinelResponder
from keyrail.server.postgres.election import OwnerElection, OwnerTerm
from keyrail.server.postgres.role import GatewayRole
from keyrail.server.protocol.replies import Reply
from keyrail.server.threads import start_daemon_thread

_ELECTION_INTERVAL_SECONDS = 0.15
_MAX_CONNECTION_AGE_SECONDS = 2
_REFUSAL_REASONS = {
    "standby": refusals.STANDBY,
    "loading": refusals.READING_KEYS,
    "disconnected": refusals.DISCONNECTED,
}
_log = logging.getLogger("keyrail.server")


class _StandbyStore(KeyspaceStore):
    """A store without keys, which provides the standby's INFO fields and error replies."""

    replication_role = "slave"
    is_loading = True

    def __init__(self, election: OwnerElection) -> None:
        self.election = election
        self.last_error = ""

    @property
    def role(self) -> ServerState:
        if self.election.is_loading:
            return "loading"
        return "disconnected" if self.last_error else "standby"

    def refuse_command(self, session: Session, *_: bytes) -> NoReturn:
        raise refusals.make_refusal(session, _REFUSAL_REASONS[self.role])

    def load_value(self, db: Database, key: bytes) -> NoReturn:
        raise AssertionError("load_value() must not be called on a standby, which has no keys")

    def can_unload(self, db: Database, key: bytes) -> NoReturn:
        raise AssertionError("can_unload() must not be called on a standby, which has no keys")

    def on_library_changed(self, name: bytes, source: bytes | None) -> NoReturn:
        raise AssertionError("on_library_changed() must not be called on a standby")

    def get_info_fields(self) -> Mapping[str, object]:
        return {
            "keyrail_store": "postgresql",
            "keyrail_role": self.role,
            "keyrail_schema": self.election.config.schema,
        }


class StandbyServer(GatewayRole):
    def __init__(
        self,
        election: OwnerElection,
        directory: GatewayDirectory,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._store = _StandbyStore(election)
        engine = create_engine(election.settings, store=self._store)
        for command in engine.commands.entries:
            if command.name in ("ping", "subscribe", "unsubscribe"):
                command.handler = self._restrict_to_sentinel_clients(command.handler)
            elif command.name.partition("|")[0] not in refusals.CONNECTION_COMMANDS:
                command.handler = self._store.refuse_command
        super().__init__(engine, listener, tls)
        self._sentinel = SentinelResponder(engine, directory)
        self._stopped = threading.Event()
        self.loop.call_soon(self._close_old_connections)

    def get_state(self) -> ServerState:
        return self._store.role

    def run_until_elected(self) -> OwnerTerm | None:
        """Serve until elected and return the term, or None if `stop` is called first.

        Raise StoreConfigError if the schema's format is newer than this release's.
        """
        term_future = Future[OwnerTerm | None]()
        start_daemon_thread(self._run_election, term_future)
        self.run()
        self._stopped.set()
        return term_future.result()

    def _restrict_to_sentinel_clients(self, handler: Handler) -> Handler:
        """Return `handler`, refused for others. A health check's PING must fail on a standby."""

        def run_or_refuse(session: Session, *arguments: bytes) -> Reply:
            if SWITCH_CHANNEL in arguments:
                self._sentinel.sessions.add(session)
            if session not in self._sentinel.sessions:
                self._store.refuse_command(session)
            return handler(session, *arguments)

        return run_or_refuse

    def _publish_owner_change(self) -> None:
        self._sentinel.publish_owner_change()
        self.schedule_flush()

    def _close_old_connections(self) -> None:
        """Make clients reconnect, so that a load balancer or DNS can route them to the owner.

        A client expects LOADING to end, so it may otherwise wait on one connection indefinitely.
        """
        self.loop.call_later(_MAX_CONNECTION_AGE_SECONDS / 2, self._close_old_connections)
        self.engine.update_clock()
        cutoff = self.engine.now - _MAX_CONNECTION_AGE_SECONDS * 1000
        for session in list(self.engine.sessions.values()):
            is_exempt = refusals.is_keyrail_client(session) or session in self._sentinel.sessions
            if session.created_at < cutoff and not is_exempt:
                self.engine.disconnect(session)
        self.schedule_flush()

    def _run_election(self, term_future: Future[OwnerTerm | None]) -> None:
        try:
            while (term := self._try_become_owner()) is None:
                if self._stopped.wait(_ELECTION_INTERVAL_SECONDS):
                    break
            term_future.set_result(term)
        except Exception as error:
            term_future.set_exception(error)
        self.stop()

    def _try_become_owner(self) -> OwnerTerm | None:
        error_message, term = "", None
        try:
            term = self._store.election.try_become_owner()
        except StoreUnavailableError as error:
            if (error_message := str(error)) != self._store.last_error:
                _log.warning("keyrail cannot use PostgreSQL: %s", error_message)
        self._store.last_error = error_message
        with contextlib.suppress(RuntimeError):  # the loop is closed, because `stop` was called
            self.loop.call_soon_threadsafe(self._publish_owner_change)
        return term
