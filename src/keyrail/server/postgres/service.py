"""`keyrail serve` on PostgreSQL: alternate between standby and owner, each with a new engine."""

import gc
import logging
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from keyrail.server.postgres.config import PostgresConfig, StoreConfigError
from keyrail.server.postgres.connection import StoreUnavailableError
from keyrail.server.postgres.discovery.directory import GatewayDirectory
from keyrail.server.postgres.discovery.sentinel import SentinelResponder
from keyrail.server.postgres.election import OwnerElection, OwnerTerm
from keyrail.server.postgres.owner import OwnerServer
from keyrail.server.postgres.role import GatewayRole
from keyrail.server.postgres.standby import StandbyServer
from keyrail.server.postgres.store import FIXED_SETTINGS
from keyrail.server.postgres.watchdog import NO_EPOCH
from keyrail.server.settings import ServerSettings

R = TypeVar("R", bound=GatewayRole)
_log = logging.getLogger("keyrail.server")


class PostgresService:
    def __init__(
        self,
        config: PostgresConfig,
        settings: ServerSettings,
        directory: GatewayDirectory,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        announce: Callable[[str], None],
    ) -> None:
        """`announce` is called with "ready" or "standing by" at each change of role."""
        if settings.maxmemory_policy != "noeviction" and not config.max_data_bytes:
            reason = FIXED_SETTINGS["maxmemory-policy"]
            _log.warning("ignoring --max-memory-policy %s: %s", settings.maxmemory_policy, reason)
            settings.maxmemory_policy = "noeviction"
        self._election = OwnerElection(config, settings)
        self._election.register_gateway = directory.refresh
        self._directory = directory
        self._listener = listener
        self._tls = tls
        self._announce = announce
        self._role: GatewayRole | None = None
        self._is_stopping = False

    def run(self) -> None:
        """Serve until `stop` is called.

        Raise StoreConfigError if the configuration is unusable, or if the first connection fails.
        """
        try:
            self._election.watchdog.send_heartbeat(NO_EPOCH)  # starts it before a takeover
            term = self._run_first_election()
            while not self._is_stopping:
                if term := term or self._run_standby():
                    self._run_owner(term)
                term = self._role = None
                if not self._is_stopping:
                    gc.collect()  # free the old engine's data before the next one loads
        finally:
            self._election.release_lease()
            self._election.watchdog.close()

    def get_role(self) -> GatewayRole | None:
        """Return the current role, or None between roles. This is thread-safe."""
        return self._role

    def stop(self) -> None:
        """Make `run` return. This is safe to call from a signal handler."""
        self._is_stopping = True
        if self._role is not None:
            self._role.stop()

    def _run_first_election(self) -> OwnerTerm | None:
        try:
            return self._election.try_become_owner()
        except StoreUnavailableError as error:
            raise StoreConfigError(f"cannot use PostgreSQL: {error}") from None

    def _run_standby(self) -> OwnerTerm | None:
        standby = StandbyServer(self._election, self._directory, self._listener, self._tls)
        return self._activate_role(standby, "standing by").run_until_elected()

    def _run_owner(self, term: OwnerTerm) -> None:
        try:
            SentinelResponder(term.engine, self._directory)
            self._activate_role(OwnerServer(term, self._listener, self._tls), "ready").run()
        finally:
            self._election.end_term(term)
            self._directory.mark_owner_down()

    def _activate_role(self, role: R, state: str) -> R:
        self._role = role
        if self._is_stopping:
            role.stop()
        else:
            self._announce(state)
        return role
