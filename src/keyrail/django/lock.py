"""The result of the backend's `lock`: keyrail's lock with django-redis's method signatures."""

from typing import Self

from keyrail.client import Client
from keyrail.commands.base.durations import to_seconds
from keyrail.errors import LockBusy

_UNLIMITED_WAIT_SECONDS = 10**9


class CacheLock:
    """A distributed lock with the methods of django-redis's lock. `RedisCache.lock` creates it."""

    def __init__(
        self,
        client: Client,
        name: str,
        timeout: float | None,
        blocking: bool,
        blocking_timeout: float | None,
    ) -> None:
        self._client = client
        self._name = name
        self._lock = (
            client.lock(name, auto_renew=True) if timeout is None else client.lock(name, timeout)
        )
        self._blocking = blocking
        self._blocking_timeout = blocking_timeout

    @property
    def token(self) -> int:
        """The fencing token. Raises keyrail.LockLost if the lock is not held."""
        return self._lock.token

    def acquire(
        self, *, blocking: bool | None = None, blocking_timeout: float | None = None
    ) -> bool:
        """Return whether the lock was acquired. The arguments override those of `lock`."""
        is_blocking = self._blocking if blocking is None else blocking
        wait = self._blocking_timeout if blocking_timeout is None else blocking_timeout
        if not is_blocking:
            return self._lock.acquire(0)
        return self._lock.acquire(_UNLIMITED_WAIT_SECONDS if wait is None else wait)

    def release(self) -> None:
        """Release the lock. Raises keyrail.LockLost if it was not held, or had expired."""
        self._lock.release()

    def locked(self) -> bool:
        """Return whether any process holds the lock, according to the server."""
        return bool(self._client.exists(self._name))

    def owned(self) -> bool:
        """Return whether this object holds the lock, according to the server."""
        owner_id = self._lock.owner_id
        return owner_id is not None and self._client.get(self._name) == owner_id

    def extend(self, additional_time: float, replace_ttl: bool = False) -> bool:
        """Add `additional_time` seconds to the time until the lock expires, and return True.

        With `replace_ttl`, it expires after `additional_time` instead. A lock without a `timeout`
        is never shortened.

        Raises:
            keyrail.ArgumentError: `additional_time` is not a positive number of seconds.
            keyrail.LockLost: The lock is not held, or has expired.
        """
        seconds = to_seconds(additional_time, "additional_time")
        if not replace_ttl:
            seconds += max(0, self._client.pttl(self._name)) / 1000
        self._lock.extend(seconds)
        return True

    def reacquire(self) -> bool:
        """Restart the lock's timeout and return True. Raises keyrail.LockLost if it is not held."""
        self._lock.extend()
        return True

    def __enter__(self) -> Self:
        if not self.acquire():
            wait = self._blocking_timeout if self._blocking else 0
            raise LockBusy(f"the lock was not acquired within {wait:g} seconds")
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._lock.__exit__(error_type)
