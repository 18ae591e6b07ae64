"""Elect the owner of a schema among its gateways.

Gateways never contact each other: the `lease` row in PostgreSQL decides. Each gateway that is not
the owner calls `try_become_owner` periodically, which does the following.

1. Create the schema if it does not exist.
2. Close this gateway's previous epoch, if it had one, and log any commits that PostgreSQL lost.
3. Acquire the lease if it is released or expired (see `lease`). This is a compare-and-set, so only
   one candidate succeeds. The same transaction closes all earlier epochs and opens a new one.
4. Start renewing the lease, migrate the schema, and read the key names into a new engine.
5. Register as the owner, so that every gateway directs Sentinel clients here (see `discovery`).

The result is an OwnerTerm. No data carries over between terms, because another owner may have
written in between.

Each gateway reads its own ACL file, so one with an old copy could restore a revoked user. Before it
serves, each owner therefore records its file's digest. A gateway whose file has since been replaced
skips step 3. A file that no owner has loaded counts as new.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from keyrail.server.acl.table import AclError, compute_digest, read_lines
from keyrail.server.postgres import lease, schema
from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.group_commit import GroupCommitEngine
from keyrail.server.postgres.outbox.catalog import store_outbox_catalog
from keyrail.server.postgres.store import PostgresStore
from keyrail.server.postgres.watchdog import Watchdog
from keyrail.server.settings import ServerSettings

_log = logging.getLogger("keyrail.server")


class OwnerTerm(NamedTuple):
    """The resources that belong to one epoch."""

    engine: GroupCommitEngine
    lease: lease.OwnerLease

    def close(self) -> None:
        self.lease.invalidate("the epoch has ended")
        self.engine.postgres_store.expiry_job.stop()
        self.engine.postgres_store.connection.close()


class OwnerElection:
    def __init__(self, config: PostgresConfig, settings: ServerSettings) -> None:
        self.config = config
        self.settings = settings
        self.is_loading = False
        """Whether the lease has been acquired and the key names are being read."""
        self.watchdog = Watchdog(config)
        self.register_gateway: Callable[[PostgresConnection, int], None] = lambda *_: None
        """Called periodically with a connection and the owned epoch, or 0. The service sets it."""
        self._lease_monitor = lease.LeaseMonitor()
        self._connection: PostgresConnection | None = None
        self._epoch: int | None = None  # the last acquired, until it is known to be closed
        self._commit_count = 0  # confirmed commits of that epoch
        self._has_outdated_acl_file = False

    def try_become_owner(self) -> OwnerTerm | None:
        """Return a new term, or None while another gateway may be the owner.

        Any earlier term must have stopped serving. Raise StoreUnavailableError or StoreConfigError.
        """
        connection = self._connection or PostgresConnection(self.config, "lease")
        self._connection = None
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(connection)
            schema.ensure_schema(connection)
            self._close_epoch(connection)
            if self._check_acl_file(connection):
                self._epoch = self._lease_monitor.try_acquire(connection)
            if self._epoch is None:
                self.register_gateway(connection, 0)
            cleanup.pop_all()
        if self._epoch is None:
            self._connection = connection
            return None
        _log.info(
            "acquired the lease of schema %s as epoch %d: %s",
            self.config.schema,
            self._epoch,
            "it was free" if self._lease_monitor.was_released else "its owner stopped renewing it",
        )
        return self._start_term(connection, self._epoch)

    def end_term(self, term: OwnerTerm) -> None:
        """Close `term`, and record its commit count for comparison with PostgreSQL's."""
        term.close()
        self._commit_count = term.engine.postgres_store.commit_count

    def release_lease(self) -> None:
        """Release the lease if PostgreSQL is reachable, so that a standby need not wait."""
        if self._epoch is not None:
            try:
                with PostgresConnection(self.config, "fence") as connection:
                    self._close_epoch(connection)
            except StoreUnavailableError as error:
                _log.warning("could not release the lease, which will expire instead: %s", error)

    def _close_epoch(self, connection: PostgresConnection) -> None:
        if self._epoch is not None:
            stored_count = lease.resign_epoch(connection, self._epoch) or 0
            if (lost_count := self._commit_count - stored_count) > 0:
                _log.error("PostgreSQL has lost the last %d of keyrail's commits", lost_count)
            _log.info("closed epoch %d of schema %s", self._epoch, self.config.schema)
            self._epoch, self._commit_count = None, 0

    def _check_acl_file(self, connection: PostgresConnection) -> bool:
        """Return False if the ACL file is outdated, and log each change of that result."""
        if not connection.execute("select to_regclass('{schema}.acl_files')"):  # before format 2
            return True
        path = self.settings.acl_file
        try:
            digest = None if path is None else compute_digest(read_lines(path))
        except AclError:
            return True  # `_start_term` reports it, unless the file is only being replaced
        is_outdated = _is_acl_file_outdated(connection, digest)
        if is_outdated and not self._has_outdated_acl_file:
            _log.error("%s", self._describe_outdated_acl_file())
        elif self._has_outdated_acl_file and not is_outdated:
            _log.info("%s is no longer outdated, so this gateway can become the owner", path)
        self._has_outdated_acl_file = is_outdated
        return not is_outdated

    def _record_acl_file(
        self, connection: PostgresConnection, digest: str | None, epoch: int
    ) -> None:
        """Record that `epoch` uses the file with `digest`. Raise AclError if that is outdated."""
        if _is_acl_file_outdated(connection, digest):  # it changed after `_check_acl_file`
            raise AclError(self._describe_outdated_acl_file())
        if digest is not None:
            connection.execute(f"select {{schema}}.record_acl_file('{digest}', {epoch})")

    def _describe_outdated_acl_file(self) -> str:
        prefix = f"this gateway cannot become the owner of schema {self.config.schema}"
        if self.settings.acl_file is None:
            return (
                f"{prefix} without --acl-file, because an earlier owner had one: pass the current "
                "file, or an empty file to remove its users"
            )
        return (
            f"{prefix}, because a newer ACL file has replaced {self.settings.acl_file}: update it, "
            "or to restore its users on purpose, add a line `# revision N` with a new number"
        )

    def _start_term(self, connection: PostgresConnection, epoch: int) -> OwnerTerm:
        connection_name = f"store {secrets.token_hex(4)}"
        started_at = time.monotonic()
        owner_lease = lease.OwnerLease(
            connection, epoch, f"keyrail {connection_name}", self.watchdog
        )
        self.is_loading = True
        try:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(owner_lease.invalidate, "the epoch did not begin")
                store_connection = cleanup.enter_context(
                    PostgresConnection(self.config, connection_name)
                )
                store_connection.is_server_active = owner_lease.is_store_active
                schema.upgrade_schema(store_connection)
                store_outbox_catalog(store_connection)
                engine = GroupCommitEngine(self.settings, PostgresStore(store_connection, epoch))
                self._record_acl_file(store_connection, engine.users.file_digest, epoch)
                engine.postgres_store.expiry_job.start(store_connection)
                self.register_gateway(store_connection, epoch)
                owner_lease.on_renewal = lambda connection: self.register_gateway(connection, epoch)
                cleanup.pop_all()
        finally:
            self.is_loading = False
        key_count = sum(len(db.data) for db in engine.databases)
        _log.info("read the names of %d keys in %.2f s", key_count, time.monotonic() - started_at)
        return OwnerTerm(engine, owner_lease)


def _is_acl_file_outdated(connection: PostgresConnection, digest: str | None) -> bool:
    argument = "null" if digest is None else f"'{digest}'"
    return connection.execute(f"select {{schema}}.is_acl_file_outdated({argument})") == "t"
