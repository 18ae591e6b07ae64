"""The lease that makes one gateway the owner of a schema.

Writes are fenced by the epoch. Every commit checks that its epoch is still open, and acquiring the
lease closes all earlier epochs, so a former owner cannot commit, whatever its clock says.

Reads are served from memory, so they depend on timing. The owner considers the lease valid for
LEASE_VALIDITY_SECONDS from the time at which it sent the last successful renewal. A standby takes
over only after it has observed no renewal for the longer TAKEOVER_TIMEOUT_SECONDS. The old owner
has therefore stopped serving before the new one starts. Each measures a duration on its own
monotonic clock, so the clocks need not be synchronized.

A thread renews the lease on a dedicated connection, so that a long script or commit does not let it
expire. The `watchdog` process renews it while a command holds the GIL and blocks that thread.
"""

import functools
import sys
import threading
import time
from collections.abc import Callable

from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.watchdog import NO_EPOCH, Watchdog
from keyrail.server.threads import start_daemon_thread

RENEWAL_INTERVAL_SECONDS = 0.5
LEASE_VALIDITY_SECONDS = 2.7
TAKEOVER_TIMEOUT_SECONDS = 3.0
_GRACE_PERIOD_SECONDS = 1.5  # how long replies wait for a late renewal

# After ALTER ROLE ... SET role, only the login role may inspect or terminate its own backends.
_USE_LOGIN_ROLE = "set local role none"

if sys.platform == "linux":  # where `monotonic` stops while the machine is suspended
    _read_clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    _read_clock = time.monotonic


class OwnerLease:
    """The owner's side of the lease: a renewal thread, and the time until which it is valid."""

    def __init__(
        self,
        connection: PostgresConnection,
        epoch: int,
        store_application_name: str,
        watchdog: Watchdog,
    ) -> None:
        """Start renewing the lease of `epoch` on `connection`, which is closed when renewal stops.

        `store_application_name` identifies the store's connection in pg_stat_activity.
        """
        self.epoch = epoch
        self.on_renewal: Callable[[PostgresConnection], None] = lambda connection: None
        """Called on the renewal thread after each renewal, with that thread's connection."""
        self._valid_until = 0.0
        self._is_store_active = False
        self._failure_reason = ""
        self._condition = threading.Condition()
        self._watchdog = watchdog
        # renew_lease's own activity check needs an exact name, but a pooler can add a suffix.
        statements = (
            f"select {{schema}}.renew_lease({epoch}, null); {_USE_LOGIN_ROLE};"
            "select exists (select from pg_stat_activity "
            f"where starts_with(application_name, '{store_application_name}') and state = 'active' "
            "and coalesce(wait_event_type, '') not in ('Client', 'Lock'))"
        )
        watchdog.send_heartbeat(epoch)
        start_daemon_thread(self._run_renewals, connection, statements)

    def is_valid(self) -> bool:
        """Return whether the lease is valid now, so that `ensure_valid` would not block."""
        return not self._failure_reason and _read_clock() < self._valid_until

    def ensure_valid(self) -> None:
        """Wait until the lease is valid. Raise StoreUnavailableError if it is lost or times out."""
        if not self.is_valid():
            with self._condition:
                if not self._condition.wait_for(self._is_valid_or_lost, _GRACE_PERIOD_SECONDS):
                    self.invalidate("the lease expired before it could be renewed")
            if self._failure_reason:
                raise StoreUnavailableError(self._failure_reason)

    def is_store_active(self) -> bool:
        """Return whether PostgreSQL was executing a statement of the store at the last renewal."""
        self.ensure_valid()
        return self._is_store_active

    def invalidate(self, reason: str) -> None:
        """Mark the lease as lost for `reason`, and stop renewing it."""
        with self._condition:
            if not self._failure_reason:
                self._failure_reason = reason
                self._watchdog.send_heartbeat(NO_EPOCH)
            self._condition.notify_all()

    def _is_valid_or_lost(self) -> bool:
        return bool(self._failure_reason) or _read_clock() < self._valid_until

    def _run_renewals(self, connection: PostgresConnection, statements: str) -> None:
        try:
            while not self._failure_reason:
                sent_at = _read_clock()
                renewal_result, _, is_active = connection.execute_script(statements)
                if renewal_result is None:
                    raise StoreUnavailableError(
                        f"this gateway's epoch {self.epoch} has been closed"
                    )
                with self._condition:
                    if self._failure_reason:
                        break
                    self._watchdog.send_heartbeat(self.epoch)
                    self._valid_until = sent_at + LEASE_VALIDITY_SECONDS
                    self._is_store_active = is_active == "t"
                    self._condition.notify_all()
                self.on_renewal(connection)
                with self._condition:
                    delay = sent_at + RENEWAL_INTERVAL_SECONDS - _read_clock()
                    self._condition.wait_for(lambda: self._failure_reason, delay)
        except StoreUnavailableError as error:
            self.invalidate(str(error))
        finally:
            connection.close()


class LeaseMonitor:
    """A standby's side of the lease: it measures the time since the last observed renewal."""

    def __init__(self) -> None:
        self._renewal_mark = ""
        self._mark_changed_at = 0.0

    @property
    def was_released(self) -> bool:
        """Whether the lease was released, rather than expired, at the last `try_acquire`."""
        return self._renewal_mark == "0"

    def try_acquire(self, connection: PostgresConnection) -> int | None:
        """Acquire the lease and return the new epoch, or None while another gateway may hold it.

        Raise StoreUnavailableError if `connection` fails.
        """
        lease_mark = connection.execute("select {schema}.lease_mark()") or ""
        if lease_mark != self._renewal_mark:
            self._renewal_mark, self._mark_changed_at = lease_mark, _read_clock()
        if (
            not self.was_released
            and _read_clock() - self._mark_changed_at < TAKEOVER_TIMEOUT_SECONDS
        ):
            return None
        _terminate_transactions(connection, f"open and {{schema}}.lease_mark() = {int(lease_mark)}")
        epoch = connection.execute(f"select {{schema}}.take_lease({int(lease_mark)})")
        return None if epoch is None else int(epoch)


def resign_epoch(connection: PostgresConnection, epoch: int) -> int | None:
    """Close `epoch` permanently, and release the lease if that epoch holds it.

    Return the sequence number of its last commit, or None if PostgreSQL has no record of `epoch`.
    Raise StoreUnavailableError if `connection` fails.
    """
    _terminate_transactions(connection, f"epoch = {epoch}")
    sequence = connection.execute(f"select {{schema}}.resign({epoch})")
    return None if sequence is None else int(sequence)


def _terminate_transactions(connection: PostgresConnection, epoch_condition: str) -> None:
    """Terminate the open transactions of the epochs that match the SQL `epoch_condition`.

    This must precede locking the lease row: `delete_expired_keys` may hold that row while it waits
    for the same transaction.
    """
    transaction_ids = connection.execute(
        "select array_agg(backend_xid) from {schema}.epochs join pg_stat_activity "
        f"on backend_xid = epochs.xmax where {epoch_condition}"
    )
    if transaction_ids is not None:
        connection.execute(
            f"{_USE_LOGIN_ROLE}; select pg_terminate_backend(pid) from pg_stat_activity "
            f"where backend_xid = any ('{transaction_ids}') and usename = session_user "
            "and starts_with(application_name, 'keyrail ')"
        )
