"""Django's cache interface, as an adapter over `keyrail.cache.key_value`.

This module builds keys, resolves timeouts and routes session keys to the strict view.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from math import inf
from typing import Any, NoReturn

from django.core.cache.backends.base import (
    DEFAULT_TIMEOUT,
    MEMCACHE_MAX_KEY_LENGTH,
    BaseCache,
    default_key_func,
)

from keyrail.cache.key_value import KeyValueRegion, Stats, unwrap_result
from keyrail.client import run_sync
from keyrail.django import sessions
from keyrail.django.lock import CacheLock
from keyrail.django.options import get_or_create_region

Version = int | None

_MISSING = object()


class RedisCache(BaseCache):
    """A Django cache backend that stores signed pickles in Redis or Valkey.

    While the server is unavailable, reads miss, and `set` and `set_many` remove their keys once it
    responds again. The other writes raise keyrail.Error. Sessions that are stored only in the cache
    are never dropped: a request that uses one fails instead.

    The methods whose names start with "a" are native asyncio counterparts, and use no thread. In
    all methods, `timeout` is the TTL in seconds, or None for no expiry, and `version` overrides the
    VERSION setting.

    Args:
        location: The LOCATION setting: a URL, or a list whose first element is used. If it is
            empty, the KEYRAIL_URL environment variable is used.
        params: The other settings of the cache. OPTIONS accepts the `namespace`, `secret`, `local`,
            `timeout` and connection options of `keyrail.Cache`, and the `lease`, `queue_timeout`,
            `load_timeout` and `max_*` options of `CachePolicy`.

    Raises:
        ImproperlyConfigured: The location or an option is invalid.
    """

    def __init__(self, location: str | Sequence[str], params: dict[str, Any]) -> None:
        super().__init__(params)
        if isinstance(timeout := params.get("timeout", params.get("TIMEOUT")), float):
            self.default_timeout = timeout  # the base class truncates it to an integer
        self._region = get_or_create_region(location, self.key_prefix, params.get("OPTIONS", {}))
        self._sessions = sessions.create_session_view(self._region)
        self._is_session = sessions.SessionKeyMatcher().matches

    def get(self, key: Any, default: Any = None, version: Version = None) -> Any:
        """Return the value of `key`, or `default` if it is missing or the server is unavailable."""
        full_key = self.make_and_validate_key(key, version)
        if self._is_session(key):
            return run_sync(sessions.get_session(self._sessions, False, full_key, default))
        return self._region.get_blocking(full_key, default)

    async def aget(self, key: Any, default: Any = None, version: Version = None) -> Any:
        """Return the value of `key`, from asyncio. See `get`."""
        full_key = self.make_and_validate_key(key, version)
        if self._is_session(key):
            return await sessions.get_session(self._sessions, True, full_key, default)
        return await self._region.get_async(full_key, default)

    def has_key(self, key: Any, version: Version = None) -> bool:
        """Return whether `key` has a value. Raises keyrail.Error if a session cannot be read."""
        return _is_present(self.get(key, _MISSING, version))

    async def ahas_key(self, key: Any, version: Version = None) -> bool:
        """Return whether `key` has a value, from asyncio. See `has_key`."""
        return _is_present(await self.aget(key, _MISSING, version))

    def get_many(self, keys: Iterable[Any], version: Version = None) -> dict[Any, Any]:
        """Return the values of those `keys` that have one, with one round trip per node."""
        keys = list(dict.fromkeys(keys))
        return run_sync(self._region.get_many(False, self._make_keys(keys, version), keys))

    async def aget_many(self, keys: Iterable[Any], version: Version = None) -> dict[Any, Any]:
        """Return the values of `keys`, from asyncio. See `get_many`."""
        keys = list(dict.fromkeys(keys))
        return await self._region.get_many(True, self._make_keys(keys, version), keys)

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        """Return the value of `key`, or else store and return `default`.

        A callable `default` runs once for the concurrent callers in all processes. Its result is
        not stored if the key is set or deleted while it runs.

        Raises:
            keyrail.Overloaded: `max_queue`, `max_flights` or `max_waiters` was exceeded.
            keyrail.DeadlineExceeded: `queue_timeout` or `load_timeout` elapsed.
        """
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return unwrap_result(run_sync(self._region.get_or_set(False, full_key, default, seconds)))

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> Any:
        """Run `get_or_set` from asyncio. `default` may also be an async function."""
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return unwrap_result(await self._region.get_or_set(True, full_key, default, seconds))

    def set(  # type: ignore[override]  # the result is None unless `nx` is passed
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        *,
        nx: bool = False,
    ) -> bool | None:
        """Store `value` under `key`. If that fails, the previous value is removed instead.

        With `nx`, it is the same as `add`, and returns whether `value` was stored.

        Raises:
            keyrail.Error: The write failed, and either `key` is a session or the removal of the
                previous value cannot be queued.
        """
        if nx:
            return self.add(key, value, timeout, version)
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        if self._is_session(key):
            run_sync(self._sessions.set_or_raise(False, full_key, value, seconds))
        else:
            run_sync(self._region.set(False, full_key, value, seconds))
        return None

    async def aset(  # type: ignore[override]
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: Version = None,
        *,
        nx: bool = False,
    ) -> bool | None:
        """Store `value` under `key`, from asyncio. See `set`."""
        if nx:
            return await self.aadd(key, value, timeout, version)
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        if self._is_session(key):
            await self._sessions.set_or_raise(True, full_key, value, seconds)
        else:
            await self._region.set(True, full_key, value, seconds)
        return None

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> list[Any]:
        """Store the items of `data` as `set` does. Return the keys not known to be stored."""
        return run_sync(self._set_many(False, data, timeout, version))

    async def aset_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> list[Any]:
        """Store the items of `data`, from asyncio. See `set_many`."""
        return await self._set_many(True, data, timeout, version)

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        """Atomically store `value` unless `key` has one, and return whether it was stored.

        Raises:
            keyrail.Error: The server did not confirm the write.
        """
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return run_sync(self._get_region(key).add(False, full_key, value, seconds))

    async def aadd(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        """Store `value` unless `key` has one, from asyncio. See `add`."""
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return await self._get_region(key).add(True, full_key, value, seconds)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None) -> bool:
        """Set the TTL of `key` to `timeout`, and return whether it has a value.

        Raises:
            keyrail.Error: The server did not confirm the write.
        """
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return run_sync(self._region.touch(False, full_key, seconds))

    async def atouch(
        self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: Version = None
    ) -> bool:
        """Set the TTL of `key`, from asyncio. See `touch`."""
        full_key, seconds = self.make_and_validate_key(key, version), self._to_seconds(timeout)
        return await self._region.touch(True, full_key, seconds)

    def ttl(self, key: Any, version: Version = None) -> int | None:
        """Return the seconds until `key` expires: 0 if it is missing, and None if it never does.

        Raises:
            keyrail.Error: The server is unavailable.
        """
        return run_sync(self._get_ttl(False, key, version))

    async def attl(self, key: Any, version: Version = None) -> int | None:
        """Return the seconds until `key` expires, from asyncio. See `ttl`."""
        return await self._get_ttl(True, key, version)

    def expire(self, key: Any, timeout: Any, version: Version = None) -> bool:
        """Set the TTL of `key` to `timeout`, which may be a timedelta. See `touch`."""
        return self.touch(key, timeout, version)

    async def aexpire(self, key: Any, timeout: Any, version: Version = None) -> bool:
        """Set the TTL of `key`, from asyncio. See `expire`."""
        return await self.atouch(key, timeout, version)

    def persist(self, key: Any, version: Version = None) -> bool:
        """Remove the TTL of `key`, and return whether it had one. Raises like `touch`."""
        return run_sync(self._persist(False, key, version))

    async def apersist(self, key: Any, version: Version = None) -> bool:
        """Remove the TTL of `key`, from asyncio. See `persist`."""
        return await self._persist(True, key, version)

    def lock(
        self,
        key: Any,
        version: Version = None,
        timeout: float | None = None,
        *,
        blocking: bool = True,
        blocking_timeout: float | None = None,
    ) -> CacheLock:
        """Return a distributed lock, which excludes django-redis's lock of the same `key` too.

        Args:
            key: The lock's name. It is unrelated to the cached value of that key.
            version: Overrides the VERSION setting.
            timeout: Seconds after which the lock expires. With None, it is renewed while this
                process holds it, and expires 30 seconds after the process dies.
            blocking: Whether `acquire` and `with` wait for the lock.
            blocking_timeout: The maximum wait in seconds, or None for no limit.
        """
        name = self._region.add_namespace(self.make_and_validate_key(key, version))
        return CacheLock(self._region.create_client(), name, timeout, blocking, blocking_timeout)

    def keys(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise NotImplementedError, as `iter_keys` and `delete_pattern` do."""
        raise NotImplementedError(
            "keys, iter_keys and delete_pattern are not supported, because the server holds only "
            "digests of keys. Use delete_many, a cache alias with its own KEY_PREFIX and clear(), "
            "or the tags of keyrail.Cache"
        )

    iter_keys = delete_pattern = keys

    def incr(self, key: Any, delta: int = 1, version: Version = None) -> int:
        """Atomically add `delta` to the value of `key`, keeping its TTL, and return the sum.

        Raises:
            ValueError: `key` has no value.
            TypeError: The value or `delta` is not a signed 64-bit integer.
            OverflowError: The sum does not fit in a signed 64-bit integer.
            keyrail.Error: The server did not confirm the write.
        """
        full_key = self.make_and_validate_key(key, version)
        return run_sync(self._region.increment(False, full_key, delta))

    async def aincr(self, key: Any, delta: int = 1, version: Version = None) -> int:
        """Add `delta` to the value of `key`, from asyncio. See `incr`."""
        return await self._region.increment(True, self.make_and_validate_key(key, version), delta)

    def delete(self, key: Any, version: Version = None) -> bool:
        """Delete `key`, and return whether it had a value.

        Raises:
            keyrail.Error: The server did not confirm the deletion. It is retried in the background,
                and preserves a value that is set in the meantime.
        """
        full_key = self.make_and_validate_key(key, version)
        return run_sync(self._get_region(key).delete_many(False, [full_key]))

    async def adelete(self, key: Any, version: Version = None) -> bool:
        """Delete `key`, from asyncio. See `delete`."""
        full_key = self.make_and_validate_key(key, version)
        return await self._get_region(key).delete_many(True, [full_key])

    def delete_many(self, keys: Iterable[Any], version: Version = None) -> None:
        """Delete `keys`, with one round trip per node. Raises like `delete`."""
        run_sync(self._region.delete_many(False, self._make_keys(list(keys), version)))

    async def adelete_many(self, keys: Iterable[Any], version: Version = None) -> None:
        """Delete `keys`, from asyncio. See `delete_many`."""
        await self._region.delete_many(True, self._make_keys(list(keys), version))

    def clear(self) -> None:
        """Delete only the entries of this KEY_PREFIX, in every version. Raises like `delete`."""
        run_sync(self._region.clear(False))

    async def aclear(self) -> None:
        """Delete the entries of this KEY_PREFIX, from asyncio. See `clear`."""
        await self._region.clear(True)

    async def aclose(self, **kwargs: Any) -> None:
        """Do nothing, like `close`, because connections are reused across requests."""

    def validate_key(self, key: Any) -> None:
        """Run Django's validation of `key`, unless a faster check shows that it is valid."""
        if len(key) > MEMCACHE_MAX_KEY_LENGTH or not _has_valid_characters(key):
            super().validate_key(key)

    def stats(self) -> Stats:
        """Return a snapshot of this process's counters for the cache."""
        return self._region.get_stats()

    def _get_region(self, key: Any) -> KeyValueRegion:
        return self._sessions if self._is_session(key) else self._region

    def _make_keys(self, keys: list[Any], version: Version) -> list[str]:
        """Return the result of `make_and_validate_key` for each of `keys`."""
        if self._has_default_key_format() and set(map(type, keys)) == {str}:
            # Django's own format only adds a prefix, so the keys can be validated together.
            prefix = self.make_key("", version)
            has_valid_lengths = len(prefix) + max(map(len, keys)) <= MEMCACHE_MAX_KEY_LENGTH
            if has_valid_lengths and _has_valid_characters(prefix + "".join(keys)):
                return [prefix + key for key in keys]
        return [self.make_and_validate_key(key, version) for key in keys]

    def _has_default_key_format(self) -> bool:
        """Return False if KEY_FUNCTION is set, or a subclass may have overridden a key method."""
        return self.key_func is default_key_func and type(self) is RedisCache

    def _to_seconds(self, timeout: Any) -> float:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        if type(seconds) is timedelta:
            return seconds.total_seconds()
        return inf if seconds is None else float(seconds)

    async def _get_ttl(self, asynchronous: bool, key: Any, version: Version) -> int | None:
        seconds = await self._region.get_ttl(asynchronous, self.make_and_validate_key(key, version))
        if seconds is None:
            return 0
        return None if seconds == inf else max(1, round(seconds))

    async def _persist(self, asynchronous: bool, key: Any, version: Version) -> bool:
        if not await self._get_ttl(asynchronous, key, version):
            return False
        return await self._region.touch(asynchronous, self.make_and_validate_key(key, version), inf)

    async def _set_many(
        self, asynchronous: bool, data: Mapping[Any, Any], timeout: Any, version: Version
    ) -> list[Any]:
        keys, values, seconds = list(data), list(data.values()), self._to_seconds(timeout)
        full_keys = self._make_keys(keys, version)
        unstored_indexes = await self._region.set_many(asynchronous, full_keys, values, seconds)
        return [keys[index] for index in unstored_indexes]


def _has_valid_characters(text: str) -> bool:
    return " " not in text and text.isprintable()


def _is_present(value: object) -> bool:
    if type(value) is sessions.UnavailableSession:
        value.raise_error()
    return value is not _MISSING
