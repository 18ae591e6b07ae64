"""Single-flight: concurrent callers in one process share one load of a key.

The first caller that misses a key registers an `InFlightLoad` and becomes its leader. Later
callers, in any thread or event loop, wait for it, and each decodes its own copy of the payload. If
the leader is cancelled or passes its deadline, a waiter registers a new load and takes over.

A caller must never get a value from before an invalidation that completed before the call started.
So it accepts the result of a load only if one of these conditions holds:

- The loader call, or the read that found the value, started after the caller did. Sequence numbers
  order these events.
- The caller's own read found the lease of that load still in place, so no invalidation had occurred
  by then.

A caller whose read shows that the lease was replaced does not wait for the outdated load. It
replaces that load with a new one.
"""

import os
import threading
from collections.abc import Iterable, Sequence
from time import monotonic

import msgspec

from keyrail.cache.concurrency.bulkhead import LoadSlot
from keyrail.cache.concurrency.synchronization import CrossThreadEvent
from keyrail.cache.envelope import ID_BYTES, Entry
from keyrail.cache.lookup import Lookup
from keyrail.cache.outcomes import WriteResult
from keyrail.cache.policy import CachePolicy, Lifetime
from keyrail.errors import Overloaded

_OWNER_ID_BYTES = 3  # a collision costs one duplicate load
_MAX_CANCELLED_NAMES = 256


class InFlightLoad(msgspec.Struct, eq=False):
    """The load of one key. One caller, the leader, runs it and the other callers wait for it."""

    name: str
    lookup: Lookup
    """The leader's lookup. `slot` is also the leader's."""
    slot: LoadSlot
    lease_timeout: float
    """The seconds that the load may take before another caller takes over."""
    deadline: float
    """The monotonic time of that takeover. The leader extends it while it queues or polls."""
    waiters: set[CrossThreadEvent] = msgspec.field(default_factory=set)
    lease_id: bytes | None = None
    start_sequence: int = 0
    """A sequence number from before the loader call, or before the read that found the value."""
    is_finished: bool = False
    payload: bytes | None = None
    """The serialized result, which each waiter decodes. It is empty for None."""
    error: Exception | None = None

    # Only the leader uses the remaining fields.
    lease_entry: Entry | None = None
    """The entry that was written to acquire the lease, until it is committed or released."""
    lifetime: Lifetime | None = None
    """The lifetime of the value, if a ttl function computed it."""
    rejection: WriteResult | None = None
    """Why the value must not be stored, although the lease is held."""
    has_tried_to_acquire: bool = False
    delays_retry: bool = False
    """The load failed transiently, so other callers must wait `retry_pause` before they retry."""

    def is_current_for(self, lookup: Lookup) -> bool:
        """Return whether this load follows every invalidation that completed before `lookup`."""
        has_same_lease = self.lease_id is not None and self.lease_id == lookup.lease_id
        return self.start_sequence > lookup.start_sequence or has_same_lease

    def should_join(self, lookup: Lookup, slot: LoadSlot) -> bool:
        """Return whether `lookup`, whose caller holds `slot`, should wait for this load.

        It should if the lease is neither invalidated nor expired, and waiting cannot deadlock.
        """
        is_loading_under_lease = self.start_sequence and self.lease_id
        is_revoked = (
            is_loading_under_lease and lookup.tokens is not None and not self.is_current_for(lookup)
        )
        return not is_revoked and self.is_safe_to_wait_for(slot) and monotonic() < self.deadline

    def is_safe_to_wait_for(self, slot: LoadSlot) -> bool:
        """Return whether the holder of `slot` can wait for this load without a deadlock.

        A load that has its payload waits only for the server. The payload can arrive concurrently,
        so it is checked last.
        """
        return slot.may_wait_for(self.slot) or self.payload is not None


class SingleFlightGroup:
    """The in-flight loads of one region in this process."""

    def __init__(self, policy: CachePolicy) -> None:
        self.active_loads: dict[str, InFlightLoad] = {}
        self.cancelled_names: set[str] = set()
        """The names of the keys whose last load was cancelled with its caller."""
        self._policy = policy
        # Reentrant, because a finalizer may end a load while it is held.
        self._lock = threading.RLock()
        self._owner_id = os.urandom(_OWNER_ID_BYTES)

    def generate_lease_id(self) -> bytes:
        return self._owner_id + os.urandom(ID_BYTES - _OWNER_ID_BYTES)

    def owns_lease(self, lease_id: bytes) -> bool:
        """Return whether this group created `lease_id`, so that a later load need not wait."""
        return lease_id.startswith(self._owner_id)

    def join(
        self, lookups: Iterable[Lookup], slot: LoadSlot, led_loads: list[InFlightLoad]
    ) -> list[tuple[Lookup, InFlightLoad]]:
        """Return the existing loads that `lookups` must wait for. Raises Overloaded.

        For every other key, register a new load that the holder of `slot` leads. It is appended to
        `led_loads` before another caller can join it, so that it is finished even after an
        interrupt.
        """
        joined_loads, active_loads, now = [], self.active_loads, monotonic()
        with self._lock:
            for lookup in lookups:
                name, lease_timeout = lookup.entry_keys.name, self._policy.lease
                if (load := active_loads.get(name)) is None:
                    if len(active_loads) >= self._policy.max_flights:
                        if lookup.is_assumed_miss:
                            continue
                        raise Overloaded(
                            "the number of in-flight loads exceeds "
                            f"max_flights ({self._policy.max_flights})"
                        )
                elif lookup.is_assumed_miss or load.should_join(lookup, slot):
                    joined_loads.append((lookup, load))
                    continue
                elif load.start_sequence and load.deadline <= monotonic():
                    lease_timeout = 2 * load.lease_timeout
                load = InFlightLoad(name, lookup, slot, lease_timeout, now + lease_timeout)
                led_loads.append(load)
                active_loads[name] = load
        return joined_loads

    def finish(self, loads: Sequence[InFlightLoad]) -> None:
        """Unregister `loads`, with or without a result, and wake their waiters. Idempotent."""
        active_loads = self.active_loads
        with self._lock:
            for load in loads:
                load.is_finished = True
                if active_loads.get(load.name) is load:
                    del active_loads[load.name]
        for load in loads:
            if load.waiters:
                for waiter in list(load.waiters):
                    waiter.wake()

    def record_cancellation(self, loads: Sequence[InFlightLoad]) -> bool:
        """Record that `loads` were cancelled.

        Return whether the previous load of one of their keys was also cancelled.
        """
        names = {load.name for load in loads}
        is_repeated = not names.isdisjoint(self.cancelled_names)
        is_full = len(self.cancelled_names) >= _MAX_CANCELLED_NAMES
        self.cancelled_names = names if is_full else names | self.cancelled_names
        return is_repeated
