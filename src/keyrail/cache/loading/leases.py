"""Leases, which allow one load per key across all processes and let invalidations cancel it.

A lease is an entry in the key that is being loaded. Its id names the lease, and its header says
when the lease expires. If the key holds a stale value, the lease entry keeps that value. A load has
three steps:

1. Acquire. Compare-and-swap the entry that the lookup read for a lease entry. Of all callers that
   read the same entry, only one succeeds. The others poll the key until it has a value.
2. Call the loader.
3. Commit or release. Compare-and-swap the lease entry for the value, or remove the lease if there
   is no value to store.

An invalidation or a `put` overwrites the lease entry, so step 3 fails and the outdated value is
never stored. A waiter takes over an expired lease in the same way, with twice its duration. No step
waits for replicas, because losing one in a failover costs only a miss.

A load that raises, or whose value cannot be stored, leaves a marker that the next lease preserves.
The processes that were waiting see it and load concurrently, instead of acquiring the lease one
after another.
"""

from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from keyrail.cache.concurrency.single_flight import InFlightLoad
from keyrail.cache.envelope import (
    EMPTY,
    LOAD_NOT_STORED,
    NO_REVISION,
    TOKEN_BYTES,
    Entry,
    build_tombstone,
    generate_write_id,
    inherit_generation,
)
from keyrail.cache.loading.tokens import TokenWriter
from keyrail.cache.lookup import Lookup
from keyrail.cache.outcomes import RECORDED, Reason, Status, WriteResult, make_unrecorded_result
from keyrail.cache.policy import Lifetime
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import writes
from keyrail.cache.storage.sender import to_call_exception
from keyrail.cache.storage.store import CacheStore, WriteReply, to_write_result
from keyrail.client import Call

_MAX_LEASE_ENTRY_SECONDS = 86_400.0
_MARKER_SECONDS = 2.0  # waiters poll at least every 50 ms


class LeaseManager:
    """Acquires, commits and releases the leases of one caller."""

    __slots__ = ("_lifetime", "_region", "_store")

    def __init__(self, region: RegionState, store: CacheStore, lifetime: Lifetime) -> None:
        self._region = region
        self._store = store
        self._lifetime = lifetime

    def is_held_by_other_process(self, lookup: Lookup) -> bool:
        """Return whether `lookup` must wait for an unexpired lease of another process."""
        entry = lookup.entry
        if entry is None or lookup.lease_id is None or not self._store.is_writable:
            return False
        if lookup.loads_without_lease:
            return False
        is_own_lease = self._region.single_flight.owns_lease(lookup.lease_id)
        return not (is_own_lease or self._is_expired(lookup, entry))

    async def acquire_leases(self, loads: Sequence[InFlightLoad]) -> list[InFlightLoad]:
        """Try to acquire the leases of `loads`, and return the loads that may call the loader.

        A load proceeds without a lease if the server is unavailable or refuses the write. It does
        not proceed if another caller changed the entry or a token first.
        """
        store, requests = self._store, []
        for load in loads:
            if load.lookup.loads_without_lease and load.lookup.lease_id:
                load.lookup.write = make_unrecorded_result(Reason.SUPERSEDED)
            elif store.is_writable and load.lookup.tokens is not None:
                requests.append(load)
            else:
                reason = Reason.UNAVAILABLE if store.is_writable else Reason.REFUSED
                load.lookup.write = make_unrecorded_result(reason)
        if not requests:
            return list(loads)
        token_writer = TokenWriter(self._region, store, self._lifetime)
        swaps = self._build_acquire_swaps(requests, token_writer)
        replies = await store.compare_and_swap(swaps, False, token_writer.calls.values())
        if token_writer.calls:
            replies = await _reject_outdated_stamps(token_writer, requests, replies)
        if replies.count(1) == len(replies):
            return list(loads)
        pairs = zip(requests, replies, strict=True)
        conflicts = {
            load for load, reply in pairs if reply != 1 and self._record_failed_acquire(load, reply)
        }
        return [load for load in loads if load not in conflicts]

    async def acquire_without_read(self, load: InFlightLoad) -> bool:
        """Acquire the lease of `load` if its key is missing and the region token is unchanged."""
        entry_keys, tokens = load.lookup.entry_keys, load.lookup.tokens
        region = self._region
        stamp, seconds = region.extended_token[0], self._lifetime.max_seconds + region.policy.lease
        # Only the regular path extends the token's TTL, so use it when that is due.
        if tokens and not region.is_token_extended(tokens[0], seconds):
            return False
        lease_id = self._region.single_flight.generate_lease_id()
        swaps = [self._build_acquire_swap(load, lease_id, stamp, self._get_lease_entry_ttl())]
        if tokens:
            swaps.append((entry_keys.tokens[0], stamp, b"", writes.COMPARE_ONLY))
        if (await self._store.compare_and_swap(swaps, False)).count(1) == len(swaps):
            return True
        load.lease_entry = load.lease_id = None
        return False

    async def commit_or_release(self, loads: Sequence[InFlightLoad]) -> None:
        """Store the values of `loads`, and release the leases of those that have no value."""
        write_id, leased_loads, swaps = generate_write_id(), [], []
        for load in loads:
            if load.lease_entry:
                swaps.append(self._build_commit_swap(load, load.lease_entry, write_id))
                leased_loads.append(load)
        if not leased_loads:
            return
        # A refresh replaces a valid value, which a failover must not restore.
        confirm = leased_loads[0].lookup.is_refresh
        if self._lifetime.get_ttl is None:
            replies = await self._store.compare_and_swap(swaps, confirm)
        else:
            token_writer = self._extend_tokens(leased_loads)
            replies = await self._store.compare_and_swap(
                swaps, confirm, token_writer.calls.values()
            )
            await token_writer.apply_replies()
        expiry = self._region.clock() + self._lifetime.ttl
        for load, reply in zip(leased_loads, replies, strict=True):
            load.lease_entry = None
            if load.lookup.write is not None or load.payload is None:
                continue
            if reply == 1:
                load.lookup.write, self._region.has_stored_value = RECORDED, True
                load.lookup.entry_keys.expected_expiry = expiry
            else:
                load.lookup.write = self._get_write_result(reply)

    def _extend_tokens(self, loads: Sequence[InFlightLoad]) -> TokenWriter:
        """Return a writer that makes the tokens of `loads` outlive their computed lifetimes."""
        lifetime = self._get_max_lifetime(loads)
        token_writer = TokenWriter(self._region, self._store, lifetime)
        for load in loads if lifetime is not self._lifetime else ():
            stamp = load.lease_entry.stamp if load.lease_entry else b""
            offsets = range(0, len(stamp), TOKEN_BYTES)
            tokens = [stamp[offset : offset + TOKEN_BYTES] for offset in offsets]
            token_writer.prepare_stamp(load.lookup.entry_keys, tokens)
        return token_writer

    def _get_max_lifetime(self, loads: Sequence[InFlightLoad]) -> Lifetime:
        lifetimes = [self._lifetime, *(load.lifetime for load in loads if load.lifetime)]
        return max(lifetimes, key=lambda lifetime: lifetime.max_seconds)

    def _get_lease_entry_ttl(self) -> float:
        """Return the TTL of a lease entry. It exceeds the lease, so that a late load is stored."""
        return min(self._lifetime.max_seconds, _MAX_LEASE_ENTRY_SECONDS) + self._region.policy.lease

    def _is_expired(self, lookup: Lookup, entry: Entry) -> bool:
        # The second condition holds even if the holder's clock is far ahead of this process's.
        observed_seconds = monotonic() - lookup.lease_seen_time
        return self._region.clock() >= entry.lease_expiry or observed_seconds >= entry.lease_seconds

    def _build_acquire_swaps(
        self, loads: Sequence[InFlightLoad], token_writer: TokenWriter
    ) -> list[writes.Swap]:
        lease_id = self._region.single_flight.generate_lease_id()
        entry_ttl = self._get_lease_entry_ttl()
        created_token, created_sequence = self._region.created_token
        swaps: list[writes.Swap] = []
        # The previous lease entry if its key was missing, to reuse for the next such key.
        template = None
        for load in loads:
            lookup, tokens = load.lookup, load.lookup.tokens or ()
            if (
                created_sequence > lookup.start_sequence
                and tokens[0] is None
                and not load.has_tried_to_acquire
            ):
                # Otherwise every caller that queued before the token existed would fail to acquire.
                tokens = [created_token, *tokens[1:]]
            stamp = token_writer.prepare_stamp(lookup.entry_keys, tokens)
            is_new_key = not (lookup.head or load.has_tried_to_acquire)
            if (
                is_new_key
                and template
                and template.stamp == stamp
                and template.lease_seconds == load.lease_timeout
            ):
                load.lease_id = lease_id
                load.lease_entry = template
                load.has_tried_to_acquire = True
                swaps.append((load.name, *swaps[-1][1:]))
            else:
                swaps.append(self._build_acquire_swap(load, lease_id, stamp, entry_ttl))
                template = load.lease_entry if is_new_key else None
        return swaps

    def _build_acquire_swap(
        self, load: InFlightLoad, lease_id: bytes, stamp: bytes, entry_ttl: float
    ) -> writes.Swap:
        """Return the swap that acquires the lease of `load`, and record the lease in `load`."""
        lookup, previous_entry = load.lookup, load.lookup.entry
        lease_id = inherit_generation(lease_id, lookup.head)
        if previous_entry and lookup.lease_id and self._is_expired(lookup, previous_entry):
            # Otherwise a loader that is slower than the lease would be superseded every time.
            load.lease_timeout = max(
                load.lease_timeout, min(2 * previous_entry.lease_seconds, entry_ttl)
            )
        if previous_entry and lookup.entry_status is Status.STALE:
            entry = replace(previous_entry, id=lease_id)
            entry_ttl = max(entry_ttl, entry.hard_expiry - self._region.clock())
        else:
            entry = Entry(EMPTY, lease_id, lookup.revision)
        entry.stamp, entry.lease_seconds = stamp, load.lease_timeout
        if previous_entry and previous_entry.entry_type == EMPTY:
            entry.payload = previous_entry.payload
        entry.lease_expiry = self._region.clock() + load.lease_timeout
        is_new_key = not (lookup.head or load.has_tried_to_acquire)
        load.lease_id = lease_id
        load.lease_entry = entry
        load.has_tried_to_acquire = True
        lookup.write = None
        head = writes.NO_KEY if is_new_key else lookup.head
        return writes.build_swap(load.name, head, entry.pack(), max(entry_ttl, load.lease_timeout))

    def _record_failed_acquire(self, load: InFlightLoad, reply: WriteReply) -> bool:
        """Record in `load` that acquiring its lease failed with `reply`.

        Return True if another caller's token or lease caused the failure.
        """
        load.lease_entry = load.lease_id = None
        reason = self._get_write_result(reply).reason
        if reason is None or reason is Reason.SUPERSEDED:
            return True
        load.lookup.write = make_unrecorded_result(reason)
        return False

    def _build_commit_swap(
        self, load: InFlightLoad, lease_entry: Entry, write_id: bytes
    ) -> writes.Swap:
        """Return the swap that replaces `lease_entry` with the value, or releases the lease."""
        region = self._region
        payload = load.payload if load.rejection is None else None
        head, revision, stamp = lease_entry.head, lease_entry.revision, lease_entry.stamp
        write_id = inherit_generation(write_id, head)
        load.lookup.write = load.rejection
        if payload is not None:
            packed_entry = region.pack_entry(
                load.name, payload, stamp, load.lifetime or self._lifetime, write_id, revision
            )
            if not isinstance(packed_entry, WriteResult):
                return load.name, head, packed_entry[0], writes.encode_ttl(packed_entry[1])
            load.lookup.write = packed_entry
        now = region.clock()
        # A refresh that returned a new value must not leave the previous one fresh.
        is_replaced = load.lookup.is_refresh and load.payload is not None
        if payload is None and not is_replaced and now < lease_entry.hard_expiry:
            remaining_seconds = lease_entry.hard_expiry - now
            delay = min(region.policy.retry_pause, remaining_seconds) if load.delays_retry else 0.0
            stale_entry = replace(
                lease_entry, id=write_id, lease_seconds=delay, lease_expiry=delay and now + delay
            )
            return writes.build_swap(load.name, head, stale_entry.pack(), remaining_seconds)
        if payload is not None or load.error is not None:  # otherwise it was cancelled
            marker = Entry(EMPTY, write_id, revision, stamp=stamp, payload=LOAD_NOT_STORED)
            seconds = _MARKER_SECONDS if revision == NO_REVISION else region.policy.lease
            return writes.build_swap(load.name, head, marker.pack(), seconds)
        replacement = b"" if revision == NO_REVISION else build_tombstone(revision)
        return writes.build_swap(load.name, head, replacement, region.policy.lease)

    def _get_write_result(self, reply: WriteReply) -> WriteResult:
        write_result = to_write_result(reply)
        if write_result.reason is Reason.REFUSED and isinstance(reply, Call):
            self._region.warn("cannot store values. %s", to_call_exception(reply))
        return write_result


async def _reject_outdated_stamps(
    token_writer: TokenWriter, loads: Sequence[InFlightLoad], replies: Sequence[WriteReply]
) -> list[WriteReply]:
    """Return `replies`, with 0 for each lease whose stamp differs from the server's tokens."""
    if failed_call := await token_writer.apply_replies():
        return [failed_call] * len(replies)
    verified_replies = list(replies)
    for index, load in enumerate(loads):
        is_acquired, entry = replies[index] == 1, load.lease_entry
        if is_acquired and entry and entry.stamp != token_writer.get_stamp(load.lookup.entry_keys):
            verified_replies[index] = 0
    return verified_replies
