"""A lock with a lease and a fencing token.

The lock is a string key whose value is a random owner ID and whose TTL is the lease. redis-py uses
the same format, so the two locks are mutually exclusive. The last token is stored in an auxiliary
hash key.

A token is the server's time in microseconds, or the last token plus one if that is greater. Tokens
therefore increase even if the clock moves backward, or if the auxiliary key is lost to eviction, a
restart or a failover, which would reset a counter to 1.

An acquisition attempt with an unknown outcome is cancelled: the lock is released if the attempt
acquired it, and the server rejects the attempt if it arrives later.

With `auto_renew`, a `Lease` restarts the TTL in the background. The TTL of such a lock is never
shortened, so a renewal and an `extend` have the same effect in either order.
"""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from keyrail.client.core import ClientCore
from keyrail.client.primitives.companion_keys import build_companion_key
from keyrail.client.primitives.lease import Lease, get_poll_delay
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_milliseconds, to_seconds_or_zero
from keyrail.commands.base.key import AnyKey, get_key_name
from keyrail.commands.base.script import Script, build_internal_write, register_internal_script
from keyrail.errors import ArgumentError, Error, LockBusy, LockLost, Outcome, ServerError
from keyrail.serialization.codecs import Text
from keyrail.transport import OneShotEvent, Runtime, run_sync

DEFAULT_TTL_SECONDS = 30
_MIGRATION_ERROR_CODES = ("TRYAGAIN", "ASK", "MOVED")  # a call can time out at a redirect

# The companion expires five minutes after its token's time: the most that the clock may step back.
_READ_COMPANION = """
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local companion = redis.call('HMGET', KEYS[2], 'token', 'abandoned')
local token = tonumber(companion[1]) or 0
local function write_companion(field, value)
  redis.call('HSET', KEYS[2], field, value)
  redis.call('PEXPIREAT', KEYS[2], math.floor(math.max(token, now) / 1000) + 300000)
end
"""

# KEYS: the lock and its companion. ARGV: the owner, and the lease in milliseconds.
# Returns the token, or 0. keyrail 0.2 stored a lock as one hash, which outlives its lease.
_ACQUIRE = register_internal_script(f"""{_READ_COMPANION}
local key_type = redis.call('TYPE', KEYS[1]).ok
if key_type == 'string' or companion[2] == ARGV[1] then return 0 end
if key_type ~= 'none' then
  local stored = key_type == 'hash' and redis.call('HMGET', KEYS[1], 'keyrail:token', 'until')
  if not (stored and stored[1]) then
    return redis.error_reply('WRONGTYPE the lock has the name of a key that holds other data')
  end
  if (tonumber(stored[2]) or 0) * 1000 > now then return 0 end
  token = math.max(token, tonumber(stored[1]))
end
token = math.max(token + 1, now)
write_companion('token', token)
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return token
""")

# KEYS: the lock and its companion. ARGV: the owner. DEL is first, as a full server accepts it.
_ABANDON = register_internal_script(f"""{_READ_COMPANION}
if redis.pcall('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
write_companion('abandoned', ARGV[1])
return 0
""")

# KEYS: the lock. ARGV: the owner, and the new lease in milliseconds, or 0 to release.
# Returns 0 if the owner has lost the lock. A full server accepts every command here.
_SET_LEASE = register_internal_script("""
if redis.pcall('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then return redis.call('DEL', KEYS[1]) end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
""")

# KEYS: the lock. ARGV: the owner, and the minimum lease in milliseconds. Returns 0 as above.
_RENEW = register_internal_script("""
if redis.pcall('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if redis.call('PTTL', KEYS[1]) >= tonumber(ARGV[2]) then return 1 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
""")


class _LockLease(Lease):
    def __init__(
        self, core: ClientCore, ttl_ms: int, requested_at: float, owner: str, token: int
    ) -> None:
        super().__init__(core, ttl_ms / 1000, requested_at)
        self.owner = owner
        self.token = token


class _BaseLock:
    def __init__(
        self,
        core: ClientCore,
        name: AnyKey,
        ttl: Duration,
        wait: Duration | None,
        auto_renew: bool = False,
        on_lost: Callable[[], object] | None = None,
    ) -> None:
        if on_lost is not None and not auto_renew:
            raise ArgumentError("on_lost requires auto_renew=True")
        if on_lost is not None and (not callable(on_lost) or inspect.iscoroutinefunction(on_lost)):
            raise ArgumentError(
                "on_lost must be a function with no arguments that is not an async def, such as "
                f"event.set or task.cancel (got {type(on_lost).__name__})"
            )
        self._core = core
        self._auto_renew = auto_renew
        self._on_lost = on_lost
        self._key = get_key_name(name)
        self._companion_key = build_companion_key(
            core.guard.scope.prefix, self._key, "keyrail-fence"
        )
        self._ttl_ms = to_milliseconds(ttl)
        self._wait_seconds = (
            self._ttl_ms / 1000 if wait is None else to_seconds_or_zero(wait, "wait")
        )
        # These are keyed by process ID, so that a forked child inherits no ownership.
        self._local_owners: dict[int, str] = {}
        """A mutex between the callers that share this object, which also records its owner."""
        self._leases: dict[int, _LockLease] = {}
        self._local_waiters: dict[tuple[int, OneShotEvent], Runtime] = {}
        """The callers that wait for that mutex, which may be on different event loops."""

    @property
    def token(self) -> int:
        """The fencing token, which is greater than that of every earlier holder.

        Raises:
            LockLost: The lock is not held.
        """
        return self._require_lease().token

    @property
    def owner_id(self) -> str | None:
        """The random value that this holder stored in the lock's key, or None if it is not held."""
        lease = self._leases.get(os.getpid())
        return None if lease is None else lease.owner

    @property
    def lost(self) -> bool:
        """Whether the lock was acquired, and its lease has ended without a release.

        Reading it performs no I/O. It is true no later than the lease expires on the server, even
        if the server is unreachable.
        """
        lease = self._leases.get(os.getpid())
        return lease is not None and lease.is_lost

    def _require_lease(self) -> _LockLease:
        if (lease := self._leases.get(os.getpid())) is None:
            raise LockLost("this lock is not held")
        return lease

    def _drop_lease(self) -> None:
        if (lease := self._leases.get(os.getpid())) is not None:
            lease.stop_renewal()
        self._leases.clear()
        self._core.router.primary_readers.discard(self)

    async def _run_script(self, script: Script[Any], *args: Text) -> int:
        keys = [self._key] if script is _SET_LEASE else [self._key, self._companion_key]
        return await self._core.run(build_internal_write(script, keys, args, int))

    def _build_renewal(self, owner: str, ttl_ms: int) -> Command[bool]:
        script = _RENEW if self._auto_renew else _SET_LEASE
        return build_internal_write(script, [self._key], (owner, ttl_ms), bool)

    async def _acquire_lock(self, wait: Duration | None) -> bool:
        deadline = monotonic() + (
            self._wait_seconds if wait is None else to_seconds_or_zero(wait, "wait")
        )
        owner, attempt_count = os.urandom(16).hex(), 0
        try:
            while True:
                has_mutex = self._local_owners.setdefault(os.getpid(), owner) is owner
                if has_mutex and await self._try_acquire(owner, deadline):
                    return True
                if (remaining_seconds := deadline - monotonic()) <= 0:
                    return False
                if has_mutex:  # the holder is another object, so only the server can be polled
                    delay = get_poll_delay(attempt_count)
                    await self._core.runtime.sleep(min(remaining_seconds, delay))
                    attempt_count += 1
                else:
                    await self._wait_for_mutex(deadline)
        except BaseException as error:
            await self._abandon_attempt(owner, error)
            raise

    async def _wait_for_mutex(self, deadline: float) -> None:
        pid, runtime = os.getpid(), self._core.runtime
        event = runtime.create_event()
        try:
            self._local_waiters[pid, event] = runtime
            if pid in self._local_owners:
                # The wait is bounded because a signal handler can interrupt `_release_mutex`.
                await event.wait(min(deadline, self._core.router.get_deadline()))
        except BaseException:  # a cancelled waiter may have consumed the notification
            self._local_waiters.pop((pid, event), None)
            self._wake_next_waiter()
            raise
        finally:
            self._local_waiters.pop((pid, event), None)

    def _release_mutex(self) -> None:
        self._local_owners.clear()
        self._wake_next_waiter()

    def _wake_next_waiter(self) -> None:
        for (pid, event), runtime in list(self._local_waiters.items()):
            if pid == os.getpid() and runtime.is_running:
                runtime.call_soon_threadsafe(event.set)
                return

    async def _try_acquire(self, owner: str, deadline: float) -> bool:
        """Try once to acquire the lock on the server. Release the mutex on failure."""
        requested_at = monotonic()
        try:
            token = await self._run_script(_ACQUIRE, owner, self._ttl_ms)
        except ServerError as error:
            # While a slot migrates, Cluster refuses a script unless one node has both its keys.
            is_migrating = error.code in _MIGRATION_ERROR_CODES and error.outcome is Outcome.NOT_RUN
            if not is_migrating or monotonic() >= deadline:
                raise
            token = 0
        if token:
            lease = _LockLease(self._core, self._ttl_ms, requested_at, owner, token)
            self._leases[os.getpid()] = lease
            if self._auto_renew:
                lease.start_renewal(self._build_renewal(owner, self._ttl_ms), self._on_lost)
            self._core.router.primary_readers.add(self)  # a replica may lack recent writes
        else:
            self._release_mutex()
        return bool(token)

    async def _abandon_attempt(self, owner: str, error: BaseException) -> None:
        """Cancel the acquisition attempt of `owner` after its call raised `error`."""
        if self._local_owners.get(os.getpid()) is not owner:
            return
        self._drop_lease()
        self._release_mutex()
        outcome = error.outcome if isinstance(error, Error) else None
        if outcome in (Outcome.NOT_RUN, Outcome.RAN) or type(error) is GeneratorExit:
            return
        sent_event = self._core.runtime.create_event()

        async def send_abandon() -> None:
            with suppress(Error):
                await self._run_script(_ABANDON, owner)
            sent_event.set()

        with suppress(RuntimeError):  # out of threads, or the interpreter is ending
            self._core.runtime.spawn(send_abandon)  # where a second cancellation cannot stop it
            if outcome is None:  # a call that failed has used its timeout
                await sent_event.wait(self._core.router.get_deadline())

    async def _extend_lease(self, ttl: Duration | None) -> None:
        ttl_ms = self._ttl_ms if ttl is None else to_milliseconds(ttl)
        lease, expires_at = self._require_lease(), monotonic() + ttl_ms / 1000
        if not self._auto_renew:  # a shorter lease may take effect although the call fails
            lease.expires_at = min(lease.expires_at, expires_at)
        if lease.is_revoked or not await self._core.run(self._build_renewal(lease.owner, ttl_ms)):
            lease.is_revoked = True
            raise LockLost(
                f"the lease expired before it was extended (ttl of the lock: {self._ttl_ms:,} ms)"
            )
        lease.expires_at = max(lease.expires_at, expires_at)

    async def _release_lock(self) -> None:
        lease, was_released = self._require_lease(), False
        try:
            self._drop_lease()
            was_released = bool(await self._run_script(_SET_LEASE, lease.owner, 0))
            self._release_mutex()
        except BaseException as error:
            await self._abandon_attempt(lease.owner, error)
            if not (lease.is_revoked and isinstance(error, Error)):
                raise
        if lease.is_revoked or not was_released:
            raise LockLost(
                "the lease expired before the lock was released"
                f" (ttl of the lock: {self._ttl_ms:,} ms)"
            )

    async def _enter_block(self) -> Self:
        if not await self._acquire_lock(None):
            raise LockBusy(f"the lock was not acquired within {self._wait_seconds:g} seconds")
        return self

    async def _exit_block(self, has_block_error: bool) -> None:
        try:
            await self._release_lock()
        except Error:
            if not has_block_error:  # otherwise the block's own exception propagates
                raise


class Lock(_BaseLock):
    """A distributed lock with an expiring lease and a fencing token. Create it with `db.lock`.

    A `with` block acquires the lock, or raises `LockBusy`, and releases it at the end. If the lease
    expired during the block, the end of the block raises `LockLost`. The lock is not re-entrant.

    Example:
        >>> with db.lock("report", ttl=30) as lock:
        ...     write_report(fencing_token=lock.token)
    """

    def acquire(self, wait: Duration | None = None) -> bool:
        """Try to acquire the lock.

        Args:
            wait: The maximum wait time, in seconds or as a `timedelta`. 0 makes one attempt. The
                default is the lock's own `wait`.

        Returns:
            True if the lock was acquired, and False if it was still held after `wait`.
        """
        return run_sync(self._acquire_lock(wait))

    def extend(self, ttl: Duration | None = None) -> None:
        """Restart the lease. The fencing token does not change.

        Args:
            ttl: The new duration of the lease. The default is the lock's own `ttl`. With
                `auto_renew`, a lease that has more time left is not shortened.

        Raises:
            LockLost: The lock is not held, or its lease has expired.
        """
        run_sync(self._extend_lease(ttl))

    def release(self) -> None:
        """Release the lock.

        Raises:
            LockLost: The lock was not held, or its lease had expired.
        """
        run_sync(self._release_lock())

    def __enter__(self) -> Self:
        return run_sync(self._enter_block())

    def __exit__(self, error_type: object, *_: object) -> None:
        leases = {**self._leases}  # no call, since a signal handler can raise after one
        try:
            run_sync(self._exit_block(error_type is not None))
        except BaseException as error:  # a signal handler may raise before the release has begun
            if lease := leases.get(os.getpid()):
                run_sync(self._abandon_attempt(lease.owner, error))
            raise


class AsyncLock(_BaseLock):
    """The asyncio version of `Lock`, for `async with`."""

    async def acquire(self, wait: Duration | None = None) -> bool:
        """Return whether the lock was acquired within `wait`. See `Lock.acquire`."""
        return await self._acquire_lock(wait)

    async def extend(self, ttl: Duration | None = None) -> None:
        """Restart the lease with `ttl`, or raise LockLost. See `Lock.extend`."""
        await self._extend_lease(ttl)

    async def release(self) -> None:
        """Release the lock. Raise LockLost if it was not held, or its lease had expired."""
        await self._release_lock()

    async def __aenter__(self) -> Self:
        return await self._enter_block()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self._exit_block(error_type is not None)


class LockMethods:
    _core: ClientCore

    def lock(
        self,
        name: AnyKey,
        ttl: Duration = DEFAULT_TTL_SECONDS,
        *,
        wait: Duration | None = None,
        auto_renew: bool = False,
        on_lost: Callable[[], object] | None = None,
    ) -> Lock:
        """Return a distributed lock, which is not yet acquired.

        Args:
            name: The lock's key.
            ttl: The duration of the lease, in seconds or as a `timedelta`. The lock is released
                when it expires, unless it is renewed or the holder calls `extend`.
            wait: How long `acquire` and `with` wait for the lock. The default is `ttl`.
            auto_renew: Whether to restart the lease in the background after each third of `ttl`,
                until the lock is released.
            on_lost: Called once, with no arguments, if renewal fails until the lease expires or
                finds that the lock is gone. It runs on a background thread or task.

        Raises:
            ArgumentError: An argument is invalid.
        """
        return Lock(self._core, name, ttl, wait, auto_renew, on_lost)


class AsyncLockMethods:
    _core: ClientCore

    def lock(
        self,
        name: AnyKey,
        ttl: Duration = DEFAULT_TTL_SECONDS,
        *,
        wait: Duration | None = None,
        auto_renew: bool = False,
        on_lost: Callable[[], object] | None = None,
    ) -> AsyncLock:
        """Return a distributed lock, which is not yet acquired. See `Client.lock`."""
        return AsyncLock(self._core, name, ttl, wait, auto_renew, on_lost)
