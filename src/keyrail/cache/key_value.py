"""The cache's internal API for framework backends: a region with plain key-value operations.

The Django backend imports only this module of the cache.

These entries have no region token. A framework may store values without expiry and keep sessions
in its cache, so `clear` deletes the keys themselves, leases included, and the eviction of a token
cannot empty the region.

Each write stores its time as the entry's revision. The invalidation that follows a failed write
can then preserve every value that was written later.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

from keyrail.cache import envelope, operations
from keyrail.cache.cache import Cache, get_cache_core
from keyrail.cache.concurrency.exceptions import copy_exception, snapshot_exception
from keyrail.cache.concurrency.synchronization import next_sequence_number
from keyrail.cache.invalidation import CommandFactory, execute_or_defer, invalidate_failed_writes
from keyrail.cache.keys.builder import EntryKeys, RawValues
from keyrail.cache.lookup import Lookup
from keyrail.cache.operations import get_entry, get_entry_sync, unwrap_result
from keyrail.cache.outcomes import Reason, Stats, WriteResult
from keyrail.cache.policy import CachePolicy, Lifetime
from keyrail.cache.region_state import NOT_FRESH, RegionState
from keyrail.cache.serializers import ValueSerializer
from keyrail.cache.storage import writes
from keyrail.cache.storage.pending_invalidations import PendingInvalidation, is_retryable
from keyrail.cache.storage.sender import to_call_exception
from keyrail.cache.storage.store import ALL_KEYS, CacheStore, WriteReply, to_write_result
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import Call, Client, scan_iter
from keyrail.commands.base.command import Command
from keyrail.commands.base.scope import escape_glob
from keyrail.commands.keys import unlink
from keyrail.errors import ArgumentError, Error

__all__ = [
    "INT64_RANGE",
    "Cache",
    "CachePolicy",
    "KeyValueRegion",
    "Stats",
    "StrictKeyValueRegion",
    "copy_exception",
    "snapshot_exception",
    "unwrap_result",
]

INT64_RANGE = range(-(2**63), 2**63)


class KeyValueSerializer(ValueSerializer, Protocol):
    """A serializer whose payload for an integer in `INT64_RANGE` is its decimal digits."""

    def serialize(self, value: Any, name: str) -> bytes:
        """Return the payload of `value` for the key `name`, or b"" if `value` is None.

        Unlike `dump`, it does not also return a copy of `value`.
        """

    def create_decoder(self, payload: bytes, name: str) -> Callable[[], Any]:
        """Return a function that equals `load(payload, name)`, but does not repeat its checks."""


class KeyValueRegion:
    """Values under string keys, each with its own TTL.

    In every coroutine, `asynchronous` says whether the caller awaits it or passes it to `run_sync`.
    `ttl_seconds` is the TTL, where infinity means no expiry and 0 or less means already expired.

    While the server is unavailable, reads miss and `set_many` invalidates its keys later. The other
    writes raise keyrail.Error.
    """

    def __init__(
        self, state: RegionState, serializer: KeyValueSerializer, min_timeout: float = 0.0
    ) -> None:
        self._state = state
        self._core = state.core
        self._serializer = serializer
        self._min_timeout = min_timeout

    @classmethod
    def create(
        cls, cache: Cache, name: str, policy: CachePolicy, serializer: KeyValueSerializer
    ) -> Self:
        """Return a new region of `cache`. Only the load limits and the lease of `policy` apply."""
        core = get_cache_core(cache)
        state = RegionState(
            core,
            name,
            policy,
            lambda: serializer,
            has_token=False,
            create_decoder=serializer.create_decoder,
        )
        return cls(state, serializer)

    def create_strict_view(
        self, min_timeout: float, make_size_error: Callable[[int, int], Exception]
    ) -> "StrictKeyValueRegion":
        """Return a view of the same entries whose operations fail instead of degrading."""
        return StrictKeyValueRegion(self._state, self._serializer, min_timeout, make_size_error)

    def get_stats(self) -> Stats:
        return self._state.get_stats()

    def get_blocking(self, key: str, default: Any) -> Any:
        """Return the value of `key`, or `default`. This is the fast path for blocking callers."""
        state = self._state
        entry_keys = state.get_entry_keys((key,))
        result = get_entry_sync(state, self._core.blocking_store, entry_keys, None, (), {})
        return default if type(result) is Lookup else result

    async def get_async(self, key: str, default: Any) -> Any:
        """Return the value of `key`, or `default`. This is the fast path for asyncio callers."""
        state = self._state
        entry_keys = state.get_entry_keys((key,))
        result = await get_entry(state, self._core.async_store, entry_keys, None, (), {})
        return default if type(result) is Lookup else result

    async def get_many(
        self, asynchronous: bool, keys: Sequence[str], result_keys: Sequence[Any]
    ) -> dict[Any, Any]:
        """Return the values of `keys` under the corresponding `result_keys`, omitting misses."""
        state, store = self._state, self._get_store(asynchronous)
        results = await operations.read_entries(
            state, store, state.get_batch_entry_keys(keys), keys
        )
        pairs = zip(result_keys, results, strict=True)
        return {key: result for key, result in pairs if type(result) is not Lookup}

    async def get_or_set(
        self, asynchronous: bool, key: str, default: Any, ttl_seconds: float
    ) -> Any:
        """Return a result for `unwrap_result`: the value of `key`, or else `default`, stored.

        A callable `default` is a loader. A value that was set while it ran takes precedence.
        """
        store, entry_keys = self._get_store(asynchronous), self._state.get_entry_keys((key,))
        ttl_seconds, loader = (
            max(0.0, ttl_seconds),
            default if callable(default) else lambda: default,
        )
        lifetime = Lifetime(ttl_seconds, ttl_seconds)
        result = await get_entry(self._state, store, entry_keys, loader, (), {}, lifetime)
        write_result = result.write if type(result) is Lookup else None
        if write_result is not None and write_result.reason is Reason.SUPERSEDED:
            return await self._get_value(store, entry_keys, result)
        return result

    async def set(self, asynchronous: bool, key: str, value: Any, ttl_seconds: float) -> None:
        """Store `value` under `key` for `ttl_seconds`. This is the fast path of `set_many`."""
        store, name = self._get_store(asynchronous), self._state.get_entry_keys((key,)).name
        start_sequence, revision = next_sequence_number(), _make_timestamp_revision()
        raw_entry, ttl, is_dropped = self._pack_replacement(
            name, value, Lifetime(ttl_seconds, ttl_seconds), envelope.generate_write_id(), revision
        )
        try:
            reply = await store.overwrite(name, raw_entry, ttl)
        finally:
            store.evict_local((name,))
        if reply != 1 or self._core.retry_queue.pending:
            failed_indexes = await self._update_retry_queue(
                store, [name], [reply], start_sequence, revision
            )
            is_dropped |= bool(failed_indexes)
        self._state.counters.writes += not is_dropped
        self._state.counters.unrecorded += is_dropped

    async def set_many(
        self, asynchronous: bool, keys: Sequence[str], values: Sequence[Any], ttl_seconds: float
    ) -> list[int]:
        """Store `values` under `keys` for `ttl_seconds`. Return the indexes of failed writes."""
        state, store = self._state, self._get_store(asynchronous)
        start_sequence, revision = next_sequence_number(), _make_timestamp_revision()
        names = [entry_keys.name for entry_keys in state.get_batch_entry_keys(keys)]
        lifetime, write_id = Lifetime(ttl_seconds, ttl_seconds), envelope.generate_write_id()
        swaps, unstored_indexes = [], []
        for index, name in enumerate(names):
            raw_entry, ttl, is_dropped = self._pack_replacement(
                name, values[index], lifetime, write_id, revision
            )
            if is_dropped:
                unstored_indexes.append(index)
            swaps.append(writes.build_swap(name, writes.ANY_HEAD, raw_entry, ttl))
        try:
            replies = await store.compare_and_swap(swaps, True)
        finally:
            store.evict_local(names)
        if self._core.retry_queue.pending or replies.count(1) < len(replies):
            failed_indexes = await self._update_retry_queue(
                store, names, replies, start_sequence, revision
            )
            unstored_indexes = sorted({*unstored_indexes, *failed_indexes})
        state.counters.writes += len(keys) - len(unstored_indexes)
        state.counters.unrecorded += len(unstored_indexes)
        return unstored_indexes

    async def add(self, asynchronous: bool, key: str, value: Any, ttl_seconds: float) -> bool:
        """Store `value` unless `key` already has one, and return whether it was stored."""
        store, entry_keys = self._get_store(asynchronous), self._state.get_entry_keys((key,))
        if ttl_seconds <= 0:
            return await self._get_value(store, entry_keys, NOT_FRESH) is NOT_FRESH
        name = entry_keys.name
        if (
            raw_entry := self._pack_entry(name, self._serialize_value(name, value), ttl_seconds)
        ) is None:
            return False
        await self._flush_pending(store, name)
        expected_head = writes.NO_KEY
        while not await store.swap_or_raise(
            writes.build_swap(name, expected_head, raw_entry, ttl_seconds)
        ):
            raw_values = await _read_or_raise(store, name)
            if self._state.decode_if_fresh(entry_keys, raw_values) is not NOT_FRESH:
                return False
            # The key holds a tombstone, a lease or corrupt data.
            expected_head = (raw_values[0] or b"")[: envelope.HEAD_BYTES]
        return True

    async def touch(self, asynchronous: bool, key: str, ttl_seconds: float) -> bool:
        """Set the TTL of `key` to `ttl_seconds`, and return whether it has a value."""
        if ttl_seconds <= 0:
            return await self.delete_many(asynchronous, [key])
        store, name = self._get_store(asynchronous), self._state.get_entry_keys((key,)).name
        await self._flush_pending(store, name)
        command = writes.build_touch(name, self._state.clock(), ttl_seconds)
        return await store.execute_or_raise([command], [name]) == [1]

    async def get_ttl(self, asynchronous: bool, key: str) -> float | None:
        """Return the seconds until the value of `key` expires, or None if it has no value.

        Raises keyrail.Error if the server is unavailable.
        """
        store, entry_keys = self._get_store(asynchronous), self._state.get_entry_keys((key,))
        await self._flush_pending(store, entry_keys.name)
        lookup = Lookup(entry_keys, 0)
        self._state.classify_entry(lookup, await _read_or_raise(store, entry_keys.name))
        if lookup.entry is None or not lookup.is_done:
            return None
        return max(0.0, lookup.entry.soft_expiry - self._state.clock())

    def create_client(self) -> Client:
        """Return a blocking client that shares the cache's connections. It adds no namespace."""
        return Client(self._core.blocking_store.client)

    def add_namespace(self, key: str) -> str:
        return self._core.key_builder.namespace_prefix + key

    async def increment(self, asynchronous: bool, key: str, delta: int) -> int:
        """Add `delta` to the value of `key` atomically, and return the sum.

        Raises ValueError if `key` is missing, TypeError if it holds no integer, and OverflowError.
        """
        if not isinstance(delta, int) or int(delta) not in INT64_RANGE:
            actual_value = (
                "one outside that range" if isinstance(delta, int) else type(delta).__name__
            )
            raise ArgumentError(
                f"delta must be an integer from -2**63 to 2**63 - 1, not {actual_value}"
            )
        store, name = self._get_store(asynchronous), self._state.get_entry_keys((key,)).name
        await self._flush_pending(store, name)
        [reply] = await store.execute_or_raise([writes.build_increment(name, int(delta))], [name])
        if reply == b"missing":
            raise ValueError("Key not found")
        if reply == b"type":
            raise TypeError("the stored value must be a signed 64-bit integer to be incremented")
        if reply == b"overflow":
            raise OverflowError("the stored value plus delta overflows a signed 64-bit integer")
        return int(reply)

    async def delete_many(self, asynchronous: bool, keys: Sequence[str]) -> bool:
        """Delete `keys`, and return whether any had a value.

        A deletion that fails raises and is retried later, preserving values set in the meantime.
        """
        state, store = self._state, self._get_store(asynchronous)
        revision, ttl_seconds = _make_timestamp_revision(), state.policy.lease
        names = [state.get_entry_keys((key,)).name for key in keys]
        factories = {name: partial(writes.build_delete, name, ttl_seconds) for name in names}

        def get_retry(name: str) -> tuple[bytes, CommandFactory]:
            return revision, partial(writes.build_removal, name, revision)

        replies = await execute_or_defer(self._core, store, factories, get_retry=get_retry)
        state.counters.invalidations += len(factories)
        return any(replies)

    async def clear(self, asynchronous: bool) -> None:
        """Delete every key of the region. A failure is raised and retried as in `delete_many`."""
        store = self._get_store(asynchronous)
        build_retry = partial(writes.build_removal, max_revision=_make_timestamp_revision())
        with self._core.defer_on_failure(ALL_KEYS, partial(self._remove_all_keys, build_retry)):
            await self._remove_all_keys(unlink, store)

    def _get_store(self, asynchronous: bool) -> CacheStore:
        return self._core.get_store(asynchronous, self._min_timeout)

    async def _get_value(self, store: CacheStore, entry_keys: EntryKeys, default: Any) -> Any:
        result = await get_entry(self._state, store, entry_keys, None, (), {})
        return default if type(result) is Lookup else result

    def _serialize_value(self, name: str, value: Any) -> bytes:
        return self._serializer.serialize(value, name)

    def _pack_entry(self, name: str, payload: bytes, ttl_seconds: float) -> bytes | None:
        """Return an entry of `payload` with a TTL of `ttl_seconds`, or None if it is too large.

        Its revision is the current time.
        """
        write_id, revision = envelope.generate_write_id(), _make_timestamp_revision()
        lifetime = Lifetime(ttl_seconds, ttl_seconds)
        packed_entry = self._state.pack_entry(name, payload, b"", lifetime, write_id, revision)
        return None if isinstance(packed_entry, WriteResult) else packed_entry[0]

    def _pack_replacement(
        self, name: str, value: Any, lifetime: Lifetime, write_id: bytes, revision: bytes
    ) -> tuple[bytes, float, bool]:
        """Return the entry that a set stores, its TTL, and whether `value` was too large for it."""
        payload = self._serializer.serialize(value, name)
        packed_entry = self._state.pack_entry(name, payload, b"", lifetime, write_id, revision)
        raw_entry, ttl = operations.get_entry_or_tombstone(self._state, packed_entry, revision)
        return raw_entry, ttl, type(packed_entry) is WriteResult and lifetime.ttl > 0

    async def _flush_pending(self, store: CacheStore, name: str) -> None:
        """Complete the pending invalidations that cover `name`, before its value is used."""
        if self._core.retry_queue.pending:
            await self._core.retry_queue.flush(store, [name, ALL_KEYS])

    async def _update_retry_queue(
        self,
        store: CacheStore,
        names: Sequence[str],
        replies: Sequence[WriteReply],
        start_sequence: int,
        revision: bytes,
    ) -> list[int]:
        """Invalidate the keys in `names` whose `replies` are errors, and return their indexes.

        Raises a write's error if the previous value cannot be invalidated either.
        """
        errors, retries, refused_names = {}, {}, []
        for index, (name, reply) in enumerate(zip(names, replies, strict=True)):
            if not isinstance(reply, Call):
                self._core.retry_queue.cancel_if_overwritten(name, start_sequence)
                continue
            errors[index] = error = to_call_exception(reply)
            if is_retryable(error):
                build_retry = partial(writes.build_removal, name, revision)
                retries[name] = PendingInvalidation(start_sequence, revision, build_retry)
                if to_write_result(reply).reason is Reason.REFUSED:
                    refused_names.append(name)
        is_queued = await invalidate_failed_writes(self._core, store, retries, refused_names)
        for error in errors.values():
            if not (is_queued and is_retryable(error)):
                raise error
        if errors:
            message = "could not confirm a set, so the older value will be removed. %s"
            self._state.warn(message, next(iter(errors.values())))
        return list(errors)

    async def _remove_all_keys(
        self, build_command: Callable[[str], Command[Any]], store: CacheStore
    ) -> None:
        async for page in scan_iter(store.client, escape_glob(self._state.key_prefix) + "*"):
            names = list(page)
            await store.execute_or_raise(list(map(build_command, names)), names)


class StrictKeyValueRegion(KeyValueRegion):
    """A view for values whose only copy is in the cache, so that a false miss would lose data.

    Its calls have a timeout of at least `min_timeout`. `get_or_raise` and `set_or_raise` bypass the
    local tier and the circuit breakers, and leave the stored value unchanged if they fail. A value
    that is too large raises `make_size_error(size, limit)`.
    """

    def __init__(
        self,
        state: RegionState,
        serializer: KeyValueSerializer,
        min_timeout: float,
        make_size_error: Callable[[int, int], Exception],
    ) -> None:
        super().__init__(state, serializer, min_timeout)
        self._make_size_error = make_size_error

    async def get_or_raise(self, asynchronous: bool, key: str, default: Any) -> Any:
        """Return the server's value of `key`, or `default`. Raises keyrail.Error."""
        state, store = self._state, self._get_store(asynchronous)
        entry_keys = state.get_entry_keys((key,))
        try:
            await self._flush_pending(store, entry_keys.name)
            raw_values = await _read_or_raise(store, entry_keys.name)
        except Error:
            state.counters.unavailable += 1
            raise
        if (value := state.decode_if_fresh(entry_keys, raw_values)) is NOT_FRESH:
            state.counters.misses += 1
            return default
        state.counters.hits += 1
        return value

    async def set_or_raise(
        self, asynchronous: bool, key: str, value: Any, ttl_seconds: float
    ) -> None:
        """Store `value` under `key`. Raises keyrail.Error."""
        if ttl_seconds <= 0:
            await self.delete_many(asynchronous, [key])
            return
        store, name = self._get_store(asynchronous), self._state.get_entry_keys((key,)).name
        start_sequence = next_sequence_number()
        raw_entry = self._pack_entry(name, self._serialize_value(name, value), ttl_seconds)
        assert raw_entry is not None  # `_serialize_value` has checked the size
        await store.swap_or_raise(writes.build_swap(name, writes.ANY_HEAD, raw_entry, ttl_seconds))
        self._core.retry_queue.cancel_if_overwritten(name, start_sequence)
        self._state.counters.writes += 1

    def _serialize_value(self, name: str, value: Any) -> bytes:
        payload = super()._serialize_value(name, value)
        if (entry_size := envelope.HEADER_BYTES + len(payload)) > self._core.max_entry_bytes:
            raise self._make_size_error(entry_size, self._core.max_entry_bytes)
        return payload


async def _read_or_raise(store: CacheStore, name: str) -> RawValues:
    replies = await store.execute_or_raise([Command(COMMAND_SPECS["MGET"], (name,), list)], ())
    raw_values: RawValues = replies[0]
    return raw_values


def _make_timestamp_revision() -> bytes:
    return envelope.pack_revision(time.time_ns())
