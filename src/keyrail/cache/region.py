"""`Region`: a named group of cache entries, for use without the decorator."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from keyrail.cache import invalidation, operations
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.keys.identity import InvalidationTargets
from keyrail.cache.keys.scheme import KeyScheme
from keyrail.cache.loading.loader import validate_loader_result
from keyrail.cache.lookup import Lookup
from keyrail.cache.operations import unwrap_result
from keyrail.cache.outcomes import DISABLED, FetchResult, Stats, WriteResult
from keyrail.cache.policy import CachePolicy
from keyrail.cache.region_state import RegionState
from keyrail.client import run_sync
from keyrail.commands.base.durations import Duration
from keyrail.errors import ArgumentError

K = TypeVar("K")
T = TypeVar("T")


class Region(Generic[T]):
    """A named group of entries with one value type and one policy. `Cache.region` creates it.

    The methods whose names start with "a" are the asyncio counterparts of the blocking ones, and
    also accept async loaders. A read never raises because the server is unavailable: it calls the
    loader instead.
    """

    def __init__(self, state: RegionState, scheme: KeyScheme) -> None:
        self._state = state
        self._core = state.core
        self._scheme = scheme
        self._identify = scheme.identify

    @property
    def name(self) -> str:
        """The name that was passed to `Cache.region`."""
        return self._state.name

    @property
    def policy(self) -> CachePolicy:
        """The options of the region."""
        return self._state.policy

    def stats(self) -> Stats:
        """Return a snapshot of this process's counters for the region."""
        return self._state.get_stats()

    def get(self, key: K, loader: Callable[[K], T | None]) -> T | None:
        """Return the cached value for `key`, or else call `loader(key)` and cache its result.

        Concurrent callers in all processes share one call of the loader.

        Args:
            key: Plain data that identifies the entry.
            loader: Returns the value, or None if there is none. Its exceptions propagate to every
                caller that shares the load in this process, and are not cached.

        Raises:
            ArgumentError: The key or the value cannot be encoded without loss.
            Overloaded: `max_queue`, `max_flights` or `max_waiters` was exceeded.
            DeadlineExceeded: `queue_timeout` or `load_timeout` elapsed.
        """
        value: T | None = unwrap_result(self._get_entry(key, loader))
        return value

    async def aget(self, key: K, loader: Callable[[K], Awaitable[T | None] | T | None]) -> T | None:
        """Return the cached or loaded value for `key`, from asyncio. See `get`."""
        value: T | None = unwrap_result(await self._aget_entry(key, loader))
        return value

    def fetch(self, key: K, loader: Callable[[K], T | None]) -> FetchResult[T | None]:
        """Return the value as `get` does, with the lookup's status and the result of its write."""
        return operations.to_fetch_result(self._get_entry(key, loader))

    async def afetch(
        self, key: K, loader: Callable[[K], Awaitable[T | None] | T | None]
    ) -> FetchResult[T | None]:
        """Return the value with its status and write result, from asyncio. See `fetch`."""
        return operations.to_fetch_result(await self._aget_entry(key, loader))

    def peek(self, key: object) -> FetchResult[T | None]:
        """Return what is cached for `key`, without loading anything.

        Returns:
            The value with the status FRESH or STALE, or else None with the status ABSENT (a cached
                None), MISS, INCOMPATIBLE or UNAVAILABLE.
        """
        return run_sync(operations.peek_entry(self._state, False, self._get_entry_keys(key)))

    async def apeek(self, key: object) -> FetchResult[T | None]:
        """Return what is cached for `key`, from asyncio. See `peek`."""
        return await operations.peek_entry(self._state, True, self._get_entry_keys(key))

    def get_many(
        self, keys: Iterable[K], loader: Callable[[list[K]], Mapping[K, T | None]]
    ) -> dict[K, T]:
        """Return the values of `keys`, calling `loader` once for those that are not cached.

        Args:
            keys: Hashable keys.
            loader: Takes a list of keys and returns a mapping. A key that it omits or maps to None
                is cached as absent.

        Returns:
            The values that are not None, by key, in the order of `keys`.

        Raises:
            ArgumentError: A key or a value cannot be encoded, or `loader` returns no mapping.
            Overloaded: `max_queue`, `max_flights` or `max_waiters` was exceeded.
            DeadlineExceeded: `queue_timeout` or `load_timeout` elapsed.
        """
        keys, batch = self._prepare_batch(keys)
        if self._core.enabled:
            coroutine = operations.get_entries(
                self._state, self._state.get_store(False), batch, keys, loader
            )
            return _collect_values(keys, run_sync(coroutine))
        return _collect_loaded_values(keys, loader(list(keys)) if keys else {})

    async def aget_many(
        self,
        keys: Iterable[K],
        loader: Callable[[list[K]], Awaitable[Mapping[K, T | None]] | Mapping[K, T | None]],
    ) -> dict[K, T]:
        """Return the values of `keys`, from asyncio. See `get_many`."""
        keys, batch = self._prepare_batch(keys)
        if self._core.enabled:
            coroutine = operations.get_entries(
                self._state, self._state.get_store(True), batch, keys, loader
            )
            return _collect_values(keys, await coroutine)
        values = await _await_if_needed(loader(list(keys))) if keys else {}
        return _collect_loaded_values(keys, values)

    def put(
        self, key: object, value: T | None, *, ttl: Duration | None = None, revision: object = None
    ) -> WriteResult:
        """Store `value` under `key`, and discard the result of any in-flight load.

        Args:
            key: Plain data that identifies the entry.
            value: The value, or None to cache its absence.
            ttl: How long the value is fresh, instead of the region's `ttl` or `negative_ttl`.
            revision: If it is an integer, the value is stored only if it is greater than the
                revision of the stored entry.

        Returns:
            A result that is true only if the value was stored. Check it, because an outage does not
                raise.

        Raises:
            ArgumentError: The key or the value cannot be encoded, `ttl` is not positive, or
                `revision` needs more than 64 bits.
        """
        entry_keys = self._get_entry_keys(key)
        return run_sync(operations.put_entry(self._state, False, entry_keys, value, ttl, revision))

    async def aput(
        self, key: object, value: T | None, *, ttl: Duration | None = None, revision: object = None
    ) -> WriteResult:
        """Store `value` under `key`, from asyncio. See `put`."""
        entry_keys = self._get_entry_keys(key)
        return await operations.put_entry(self._state, True, entry_keys, value, ttl, revision)

    def invalidate(self, *keys: object) -> WriteResult:
        """Invalidate `keys`, the keys that equal them, and each element of a collection.

        No call that starts afterwards returns a value that was loaded before.

        Returns:
            A result that is true unless the cache is disabled.

        Raises:
            ArgumentError: A key cannot be encoded.
            keyrail.Error: The server did not confirm the invalidation. It is retried in the
                background until the server responds.
        """
        return run_sync(self._invalidate_keys(False, keys))

    async def ainvalidate(self, *keys: object) -> WriteResult:
        """Invalidate `keys`, from asyncio. See `invalidate`."""
        return await self._invalidate_keys(True, keys)

    def clear(self) -> WriteResult:
        """Invalidate all of the region's entries with one write.

        See `invalidate` for the result.
        """
        return run_sync(invalidation.clear_region(self._state, False))

    async def aclear(self) -> WriteResult:
        """Invalidate all of the region's entries, from asyncio. See `clear`."""
        return await invalidation.clear_region(self._state, True)

    def __repr__(self) -> str:
        return f"<Region {self.name}>"

    async def _invalidate_keys(self, asynchronous: bool, keys: Sequence[object]) -> WriteResult:
        targets = self._get_targets(*keys)
        return await invalidation.invalidate_keys(self._state, asynchronous, targets, len(keys))

    def _get_targets(self, *keys: object) -> InvalidationTargets:
        targets = InvalidationTargets()
        for key in keys:
            self._scheme.add_targets(targets, [key])
        return targets

    def _get_entry_keys(self, key: object) -> EntryKeys:
        return self._state.get_entry_keys(self._identify(key))

    def _prepare_batch(self, keys: Iterable[K]) -> tuple[list[K], list[EntryKeys]]:
        if isinstance(keys, str | bytes):
            raise ArgumentError(f"keys must be a list of keys, not {type(keys).__name__}")
        keys_by_identity = {self._identify(key): key for key in keys}
        try:
            distinct_keys = set(keys_by_identity.values())
        except TypeError as error:
            raise ArgumentError(
                f"keys must be hashable, because get_many returns a dict ({error})"
            ) from None
        if len(distinct_keys) < len(keys_by_identity):
            type_names = sorted({type(key).__name__ for key in keys_by_identity.values()})
            raise ArgumentError(
                "keys must not contain equal items that differ in type, such as 1 and 1.0; "
                f"their types are {', '.join(type_names)}"
            )
        batch = list(map(self._state.get_entry_keys, keys_by_identity))
        return list(keys_by_identity.values()), batch

    def _get_entry(self, key: object, loader: Callable[[Any], object]) -> Any:
        state, entry_keys = self._state, self._get_entry_keys(key)
        if not self._core.enabled:
            return Lookup(entry_keys, 0, value=loader(key), write=DISABLED)
        store = state.get_store(False)
        return operations.get_entry_sync(state, store, entry_keys, loader, (key,), {})

    async def _aget_entry(self, key: object, loader: Callable[[Any], object]) -> Any:
        state, entry_keys = self._state, self._get_entry_keys(key)
        if not self._core.enabled:
            return Lookup(entry_keys, 0, value=await _await_if_needed(loader(key)), write=DISABLED)
        return await operations.get_entry(
            state, state.get_store(True), entry_keys, loader, (key,), {}
        )


def _collect_values(keys: list[K], results: Iterable[Any]) -> dict[K, Any]:
    values = [unwrap_result(result) if type(result) is Lookup else result for result in results]
    return {key: value for key, value in zip(keys, values, strict=True) if value is not None}


def _collect_loaded_values(keys: list[K], values: Any) -> dict[K, Any]:
    validate_loader_result(values, keys)
    return _collect_values(keys, map(values.get, keys))


async def _await_if_needed(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
