"""Run a function once for each key, and give every caller its recorded result.

Each key is a hash with the request's `fingerprint` and a random `owner`. While the function runs,
the hash has no result and its TTL is a lease, which the owner renews. Completing adds `format` and
`result`, and replaces the lease with the record's TTL. Abandoning deletes the hash. Other callers
poll until there is a result, or until the hash is gone and they can become the owner.

Every script compares the owner first, which has two effects. A caller whose lease expired cannot
change its successor's record. And each script is idempotent, so it is resent after a lost reply.

The function runs again only if no result was recorded: it raised, its process died, or the server
was unreachable for a whole lease.
"""

import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar, overload

from keyrail.client.core import ClientCore
from keyrail.client.primitives.key_names import KeyId, build_key_prefix, format_key_id
from keyrail.client.primitives.lease import Lease, get_poll_delay
from keyrail.client.primitives.logs import get_logger
from keyrail.client.primitives.outages import run_idempotent
from keyrail.client.primitives.recorded_results import (
    UNRECORDED_FORMAT,
    ResultFormat,
    compute_request_digest,
)
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_milliseconds, to_seconds_or_zero
from keyrail.commands.base.key import resolve_codec
from keyrail.commands.base.script import Script, build_internal_write, register_internal_script
from keyrail.errors import (
    ArgumentError,
    Error,
    FingerprintMismatch,
    LockLost,
    Outcome,
    PolicyError,
    RequestInProgress,
)
from keyrail.serialization.codecs import Codec, Text
from keyrail.transport import get_raw_reply, run_sync

T = TypeVar("T")

DEFAULT_TTL_SECONDS = 86_400
DEFAULT_LEASE_SECONDS = 30
DEFAULT_WAIT_SECONDS = 60

_IN_PROGRESS, _ACQUIRED, _MISMATCH = range(3)

# In every script, KEYS is the record and ARGV starts with the owner.

# ARGV: the fingerprint, and the lease in milliseconds. Returns a status, or {format, result}.
_BEGIN = register_internal_script(f"""
local record = redis.call('HMGET', KEYS[1], 'owner', 'fingerprint', 'format', 'result')
if record[1] then
  if record[2] ~= ARGV[2] then return {_MISMATCH} end
  if record[3] then return {{record[3], record[4]}} end
  if record[1] ~= ARGV[1] then return {_IN_PROGRESS} end
end
redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'fingerprint', ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return {_ACQUIRED}
""")

_REQUIRE_RUNNING = """
local record = redis.call('HMGET', KEYS[1], 'owner', 'format')
if record[1] ~= ARGV[1] or record[2] then return 0 end
"""
# ARGV: the lease in milliseconds.
_RENEW = register_internal_script(
    f"{_REQUIRE_RUNNING}return redis.call('PEXPIRE', KEYS[1], ARGV[2])"
)
_ABANDON = register_internal_script(f"{_REQUIRE_RUNNING}return redis.call('DEL', KEYS[1])")

# ARGV: the fingerprint, the TTL in milliseconds, the format and the result. Returns 0 if the key
# has another owner. If it has none, recording the result still prevents a second run.
# DEL is first, because a full server lets a script continue once it has written.
_COMPLETE = register_internal_script("""
if (redis.call('HGET', KEYS[1], 'owner') or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1],
  'owner', ARGV[1], 'fingerprint', ARGV[2], 'format', ARGV[4], 'result', ARGV[5])
return redis.call('PEXPIRE', KEYS[1], ARGV[3])
""")


class _BaseIdempotency:
    def __init__(
        self, core: ClientCore, name: str, ttl: Duration, lease: Duration, wait: Duration
    ) -> None:
        self._core = core
        self._key_prefix = build_key_prefix(name, "keyrail-idempotency")
        self._ttl_ms = to_milliseconds(ttl)
        self._lease_ms = to_milliseconds(lease, "lease")
        self._wait_seconds = to_seconds_or_zero(wait, "wait")

    async def _run_once(
        self, key: KeyId, function: Callable[[], Any], fingerprint: object, returns: Any
    ) -> Any:
        if not callable(function):
            raise ArgumentError(
                f"function must be a callable with no arguments, not {type(function).__name__}"
            )
        result_format = ResultFormat(function, None if returns is None else resolve_codec(returns))
        attempt = _Attempt(
            self._core,
            self._key_prefix + format_key_id("key", key),
            compute_request_digest(fingerprint),
            self._lease_ms,
        )
        try:
            if (record := await attempt.begin(self._wait_seconds)) is None:
                result = await self._call_function(function)
        except BaseException as error:
            await attempt.abandon(error)
            raise
        if record is not None:
            return result_format.decode(*record)
        await attempt.complete(result, result_format, self._ttl_ms)
        return result

    async def _call_function(self, function: Callable[[], Any]) -> Any:
        result = function()
        if not inspect.isawaitable(result):
            return result
        if self._core.asynchronous:
            return await result
        if inspect.iscoroutine(result):
            result.close()
        raise ArgumentError(
            "function must not be an async def on a synchronous client; use connect_async"
        )


class _Attempt:
    """One caller's attempt to own the record at `key`."""

    def __init__(self, core: ClientCore, key: str, digest: str, lease_ms: int) -> None:
        self._core = core
        self._key = key
        self._digest = digest
        self._lease_ms = lease_ms
        self._owner = os.urandom(16).hex()
        self._lease: Lease | None = None
        self._may_own_record = False

    async def begin(self, wait_seconds: float) -> tuple[bytes, bytes] | None:
        """Return the recorded format and result, or None once this attempt owns the record."""
        core, deadline, poll_count = self._core, monotonic() + wait_seconds, 0
        command = self._build_command(_BEGIN, get_raw_reply, self._digest, self._lease_ms)
        while True:
            self._may_own_record, requested_at = True, monotonic()
            reply = await run_idempotent(core, command, core.router.get_deadline())
            if reply == _ACQUIRED:
                self._lease = Lease(core, self._lease_ms / 1000, requested_at)
                self._lease.start_renewal(self._build_command(_RENEW, bool, self._lease_ms))
                return None
            self._may_own_record = False
            if reply == _MISMATCH:
                raise FingerprintMismatch("the key was first used with a different fingerprint")
            if reply != _IN_PROGRESS:
                return reply[0], reply[1]
            if (remaining_seconds := deadline - monotonic()) <= 0:
                raise RequestInProgress(
                    f"another call with this key was still running after wait={wait_seconds:g} s"
                )
            await core.runtime.sleep(min(remaining_seconds, get_poll_delay(poll_count)))
            poll_count += 1

    async def abandon(self, error: BaseException) -> None:
        """Free the key after `error`. If that fails, the key is free when the lease expires."""
        if self._lease is not None:
            self._lease.stop_renewal()
        failed_to_begin = self._lease is None and isinstance(error, Error)
        if (
            not self._may_own_record
            or type(error) is GeneratorExit
            or (failed_to_begin and getattr(error, "outcome", None) is Outcome.NOT_RUN)
        ):
            return
        core, command = self._core, self._build_command(_ABANDON, bool)

        async def send_abandon() -> None:
            with suppress(Error):
                await run_idempotent(core, command, core.router.get_deadline())

        if failed_to_begin:  # the caller has already waited for a whole timeout
            with suppress(RuntimeError):  # out of threads, or the interpreter is ending
                core.runtime.spawn(send_abandon)
        else:
            await self._run_shielded(send_abandon())

    async def complete(self, result: object, result_format: ResultFormat, ttl_ms: int) -> None:
        """Record `result`. Any error raised has the outcome `ran`, and `result` as its `reply`."""
        assert self._lease is not None
        try:
            command, problem = self._build_completion(result, result_format, ttl_ms)
            deadline = max(self._lease.expires_at, self._core.router.get_deadline())
            is_owner = await self._run_shielded(self._send_completion(command, deadline))
        finally:
            self._lease.stop_renewal()
        error: Error
        if not is_owner:
            error = LockLost("the lease expired while the function ran, and another call took over")
        elif problem:
            error = ArgumentError(
                f"the function ran, but its result of type {type(result).__name__} cannot be "
                f"recorded: {problem}",
                outcome=Outcome.RAN,
            )
        else:
            return
        error.reply = result
        raise error

    def _build_completion(
        self, result: object, result_format: ResultFormat, ttl_ms: int
    ) -> tuple[Command[bool], str]:
        """Return the command, and the reason why it records no result, or ""."""
        problem = "return plain data, or pass its type or a keyrail.Codec as returns="
        if (record := result_format.encode(result)) is not None:
            command = self._build_command(_COMPLETE, bool, self._digest, ttl_ms, *record)
            try:
                self._core.guard.prepare_call(command)
                return command, ""
            except (PolicyError, ArgumentError) as error:
                problem = error.reason
        args = (self._digest, ttl_ms, UNRECORDED_FORMAT, b"")
        return self._build_command(_COMPLETE, bool, *args), problem

    async def _send_completion(self, command: Command[bool], deadline: float) -> bool:
        """Return False if the key has another owner."""
        try:
            return await run_idempotent(self._core, command, deadline)
        except Error as error:
            # Raising would make the application repeat the request, and so run the function twice.
            get_logger().error("a result may be unrecorded, so its call can run again: %s", error)
            return True

    async def _run_shielded(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of `coroutine`, which continues if the calling task is cancelled."""
        if not self._core.asynchronous:
            return await coroutine
        import asyncio  # already loaded, and slow to import for a blocking client

        task = asyncio.ensure_future(coroutine)
        _shielded_tasks.add(task)
        task.add_done_callback(_shielded_tasks.discard)
        return await asyncio.shield(task)

    def _build_command(
        self, script: Script[Any], parse: Callable[[Any], T], *args: Text
    ) -> Command[T]:
        return build_internal_write(script, (self._key,), (self._owner, *args), parse)


_shielded_tasks: set[object] = set()  # an event loop references its tasks only weakly


class Idempotency(_BaseIdempotency):
    """Runs a function once for each key. Create it with `db.idempotency`.

    Example:
        >>> payments = db.idempotency("payments", ttl=86400)
        >>> receipt = payments.run(request_id, lambda: charge(order), fingerprint=request_body)
    """

    def run(
        self,
        key: KeyId,
        function: Callable[[], T],
        *,
        fingerprint: object = None,
        returns: type[T] | Codec[T] | None = None,
    ) -> T:
        """Return the recorded result for `key`, or call `function` and record its result.

        A concurrent call with the same `key` waits for that result. If `function` raises, nothing
        is recorded, the exception propagates, and the next call runs its own function.

        Args:
            key: Identifies the request, such as the value of an `Idempotency-Key` header.
            function: A callable with no arguments.
            fingerprint: The request's content, as str, bytes or JSON-serializable data. Only its
                SHA-256 digest is stored.
            returns: The result's type or `Codec`, as for a `Key`. The result is then stored as
                JSON, which stays readable when the type gains a field with a default.

        Raises:
            FingerprintMismatch: `key` was first used with a different `fingerprint`.
            RequestInProgress: Another call with `key` was still running after `wait`.
            LockLost: `function` ran, but its lease expired and another call took over.
            ArgumentError: An argument is invalid or, if the outcome is `ran`, the result cannot be
                recorded. Later calls then raise DecodeError, and do not run their function.
            DecodeError: The recorded result cannot be decoded.
            Error: The server is unavailable, so `function` was not called.
        """
        result: T = run_sync(self._run_once(key, function, fingerprint, returns))
        return result


class AsyncIdempotency(_BaseIdempotency):
    """The asyncio version of `Idempotency`."""

    @overload
    async def run(
        self,
        key: KeyId,
        function: Callable[[], Awaitable[T]],
        *,
        fingerprint: object = None,
        returns: type[T] | Codec[T] | None = None,
    ) -> T: ...
    @overload
    async def run(
        self,
        key: KeyId,
        function: Callable[[], T],
        *,
        fingerprint: object = None,
        returns: type[T] | Codec[T] | None = None,
    ) -> T: ...
    async def run(
        self,
        key: KeyId,
        function: Callable[[], Any],
        *,
        fingerprint: object = None,
        returns: Any = None,
    ) -> Any:
        """Return the recorded result for `key`, or await `function`. See `Idempotency.run`."""
        return await self._run_once(key, function, fingerprint, returns)


class IdempotencyMethods:
    _core: ClientCore

    def idempotency(
        self,
        name: str,
        ttl: Duration = DEFAULT_TTL_SECONDS,
        *,
        lease: Duration = DEFAULT_LEASE_SECONDS,
        wait: Duration = DEFAULT_WAIT_SECONDS,
    ) -> Idempotency:
        """Return a set of idempotency keys, without any I/O.

        Args:
            name: The prefix of its keys.
            ttl: How long a result is kept, in seconds or as a `timedelta`.
            lease: How long a key stays reserved after its caller dies. It is renewed while the
                function runs, so it does not limit the function's duration.
            wait: How long a call waits for a concurrent call with the same key.

        Raises:
            ArgumentError: An argument has the wrong type or is out of range.
        """
        return Idempotency(self._core, name, ttl, lease, wait)


class AsyncIdempotencyMethods:
    _core: ClientCore

    def idempotency(
        self,
        name: str,
        ttl: Duration = DEFAULT_TTL_SECONDS,
        *,
        lease: Duration = DEFAULT_LEASE_SECONDS,
        wait: Duration = DEFAULT_WAIT_SECONDS,
    ) -> AsyncIdempotency:
        """Return a set of idempotency keys, without any I/O. See `Client.idempotency`."""
        return AsyncIdempotency(self._core, name, ttl, lease, wait)
