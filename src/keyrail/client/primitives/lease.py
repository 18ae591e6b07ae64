"""A lease on the server, its local expiry time, and its renewal in the background.

Locks, idempotent calls and stream deliveries all hold leases. The local expiry time is counted from
the moment before a request was sent, so it is never later than the server's. A holder that cannot
reach the server therefore knows of the loss no later than another client can acquire the lease.

One scheduler for each client and event loop renews every lease after a third of its TTL. A lease
that ends sooner costs one dict entry and no I/O. Leases that are due together are renewed in one
round trip, on a separate job, so that a slow server does not delay the scheduler.

The scheduler references leases weakly. If the application drops its last reference, nothing can
release the lease, so it is left to expire.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from keyrail.client.core import ClientCore
from keyrail.client.on_demand_job import OnDemandJob
from keyrail.client.primitives.logs import get_logger
from keyrail.commands.base.command import Command
from keyrail.errors import Error
from keyrail.transport import Call, Runtime, WaiterSet, get_backoff_delay

_RENEWALS_PER_TTL = 3  # a lease survives one renewal that times out
_EARLY_RENEWAL_FRACTION = 1 / 12  # of the TTL; it lets leases of similar age share a round trip
_MAX_IDLE_SECONDS = 1.0  # how long the scheduler outlives its last lease
_MAX_POLL_BACKOFF_STEP = 4


def get_poll_delay(poll_count: int) -> float:
    """Return the delay before polling another client's lease again: at most 80 ms."""
    return get_backoff_delay(min(poll_count, _MAX_POLL_BACKOFF_STEP))


class Lease:
    """Ownership for `ttl_seconds`, requested at the `time.monotonic()` value `requested_at`."""

    def __init__(self, core: ClientCore, ttl_seconds: float, requested_at: float) -> None:
        self.core = core
        self.ttl_seconds = ttl_seconds
        self.expires_at = requested_at + ttl_seconds
        self.is_revoked = False
        """Whether the server reported the loss, or renewal failed until `expires_at`."""
        self.renewal_command: Command[bool] | None = None
        self._on_lost: Callable[[], object] | None = None
        self._scheduler: _RenewalScheduler | None = None
        self._failure_count = 0

    @property
    def is_lost(self) -> bool:
        """Whether another client may own the lease."""
        return self.is_revoked or monotonic() >= self.expires_at

    @property
    def is_renewing(self) -> bool:
        return self._scheduler is not None

    def start_renewal(
        self, command: Command[bool], on_lost: Callable[[], object] | None = None
    ) -> None:
        """Run `command` periodically. It restarts the lease, or returns False if that is lost."""
        self.renewal_command, self._on_lost = command, on_lost
        self._scheduler = _get_scheduler(self.core.runtime)
        self._schedule_renewal(self.expires_at - self.ttl_seconds * (1 - 1 / _RENEWALS_PER_TTL))

    def stop_renewal(self) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is not None:
            scheduler.remove_lease(self)

    def handle_renewal(self, is_owner: bool | None, requested_at: float) -> bool:
        """Apply a renewal's result, or None for an error. Return whether to report a loss."""
        if is_owner:
            self._failure_count = 0
            self.expires_at = max(self.expires_at, requested_at + self.ttl_seconds)
            self._schedule_renewal(requested_at + self.ttl_seconds / _RENEWALS_PER_TTL)
        elif is_owner is None and not (self.is_lost or self.core.router.closed):
            self._failure_count += 1
            retry_at = monotonic() + get_backoff_delay(self._failure_count)
            self._schedule_renewal(min(retry_at, self.expires_at))
        elif self.is_renewing:  # a release also makes a concurrent renewal fail
            self.is_revoked = True
            return True
        return False

    def report_loss(self) -> None:
        if self._on_lost is not None:
            try:
                self._on_lost()
            except Exception:
                get_logger().exception("the on_lost callback raised an exception")

    def _schedule_renewal(self, due_at: float) -> None:
        if (scheduler := self._scheduler) is not None:
            scheduler.add_lease(self, due_at)


class _RenewalScheduler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._due_times: dict[weakref.ref[Lease], float] = {}
        self._wake_at = inf
        self._has_earlier_lease = False
        self._waiters = WaiterSet()
        self._job = OnDemandJob(runtime, self._due_times.__len__, self._wait_and_renew)

    def add_lease(self, lease: Lease, due_at: float) -> None:
        self._due_times[weakref.ref(lease)] = due_at
        self._job.start()
        if due_at < self._wake_at:
            self._has_earlier_lease = True
            self._waiters.notify_all()

    def remove_lease(self, lease: Lease) -> None:
        self._due_times.pop(weakref.ref(lease), None)

    async def _wait_and_renew(self) -> None:
        # While `_wake_at` is infinite, `add_lease` reports every lease that `min` may have missed.
        self._wake_at, self._has_earlier_lease = inf, False
        self._wake_at = min([monotonic() + _MAX_IDLE_SECONDS, *self._due_times.copy().values()])
        await self._waiters.wait(self._runtime, lambda: self._has_earlier_lease, self._wake_at)
        if monotonic() >= self._wake_at:
            self._start_due_renewals()

    def _start_due_renewals(self) -> None:
        now = monotonic()
        groups: defaultdict[tuple[ClientCore, float, bool], list[Lease]] = defaultdict(list)
        for reference, due_at in self._due_times.copy().items():
            lease = reference()
            if lease is None or due_at <= now + lease.ttl_seconds * _EARLY_RENEWAL_FRACTION:
                self._due_times.pop(reference, None)
                if lease is not None and lease.is_renewing:
                    groups[lease.core, lease.ttl_seconds, lease.is_lost].append(lease)
        for leases in groups.values():
            try:
                self._runtime.spawn(partial(_renew_leases, leases))
            except RuntimeError:  # out of threads
                _apply_results(leases, [None] * len(leases), now)


async def _renew_leases(leases: list[Lease]) -> None:
    """Renew `leases`, which have one core and one TTL, in one round trip."""
    core, requested_at = leases[0].core, monotonic()
    # The call ends by the first expiry, so that the loss is reported on time.
    remaining_seconds = min(lease.expires_at for lease in leases) - requested_at
    timeout = min(core.timeout, leases[0].ttl_seconds / _RENEWALS_PER_TTL, remaining_seconds)
    commands = [lease.renewal_command for lease in leases if lease.renewal_command is not None]
    results: list[bool | None] = [None] * len(leases)
    if timeout > 0:
        with suppress(Error):
            results = list(map(_get_result, await core.run_all(commands, timeout=timeout)))
    _apply_results(leases, results, requested_at)


def _get_result(call: Call[bool]) -> bool | None:
    try:
        return call.result()
    except Error:
        return None


def _apply_results(leases: list[Lease], results: list[bool | None], requested_at: float) -> None:
    lost_leases = [
        lease
        for lease, is_owner in zip(leases, results, strict=True)
        if lease.handle_renewal(is_owner, requested_at)
    ]
    for lease in lost_leases:  # last, so that a slow callback delays no renewal
        lease.report_loss()


# A scheduler references its runtime, so the ID is not reused while the entry exists.
_schedulers: "weakref.WeakValueDictionary[int, _RenewalScheduler]" = weakref.WeakValueDictionary()


def _get_scheduler(runtime: Runtime) -> _RenewalScheduler:
    return _schedulers.get(id(runtime)) or _schedulers.setdefault(
        id(runtime), _RenewalScheduler(runtime)
    )
