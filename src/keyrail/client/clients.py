"""The blocking and the asyncio client. Their command methods are generated in `facades`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Self, TypeVar

from keyrail.client.batch import AsyncBatch, Batch, CommandBuffer
from keyrail.client.capabilities import Capabilities, CapabilitiesRequest, get_capabilities
from keyrail.client.core import ClientCore
from keyrail.client.facades import AsyncCommands, SyncCommands
from keyrail.client.migration_hints import add_migration_hints
from keyrail.client.pinned import create_pinned_cores
from keyrail.client.policy.permits import Permit, verify_permits
from keyrail.client.policy.policy import Policy
from keyrail.client.policy.validation import validate_command
from keyrail.client.primitives.consumer.consumers import AsyncConsumerMethods, ConsumerMethods
from keyrail.client.primitives.idempotency import AsyncIdempotencyMethods, IdempotencyMethods
from keyrail.client.primitives.lock import AsyncLockMethods, LockMethods
from keyrail.client.primitives.rate_limiter import AsyncRateLimiterMethods, RateLimiterMethods
from keyrail.client.pubsub.subscription import AsyncSubscribeMethods, SubscribeMethods
from keyrail.client.transaction import (
    DEFAULT_ATTEMPTS,
    WatchedKeys,
    create_transaction_buffer,
    retry_transaction,
)
from keyrail.commands.base.command import Command
from keyrail.commands.base.durations import Duration, to_seconds
from keyrail.errors import ArgumentError
from keyrail.transport import LaneStats, get_lane_stats, run_sync

if TYPE_CHECKING:
    from keyrail.client.facades import AsyncAdminCommands, SyncAdminCommands

R = TypeVar("R")


class _BaseClient:
    def __init__(self, core: ClientCore) -> None:
        self._core = core

    @property
    def policy(self) -> Policy:
        """The `Policy` that this client enforces, including limits that permits have raised."""
        return self._core.guard.policy

    def with_permit(self, *permits: Permit) -> Self:
        """Return a client that may also do what `permits` allow.

        Once any of the permits expires, the returned client refuses every command. It is closed
        when this client is.

        Args:
            *permits: Permits from `keyrail.permit`.

        Raises:
            PolicyError: A permit has expired, was altered or was issued by another process.
        """
        return type(self)(self._core.with_grants(verify_permits(*permits)))

    def with_timeout(self, timeout: Duration) -> Self:
        """Return a client that shares this client's connections, with another timeout.

        It is cheap enough to create for one call, and is closed when this client is.

        Args:
            timeout: The limit for each call, in seconds or as a `timedelta`.

        Raises:
            ArgumentError: `timeout` is not a positive, finite duration.
        """
        return type(self)(self._core.with_timeout(to_seconds(timeout, "timeout")))

    def pool_stats(self) -> list[LaneStats]:
        """Return the connection counts of each pool that has been used, without any I/O."""
        return get_lane_stats(self._core.router)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._core.router.name}>"


class Client(
    _BaseClient,
    SubscribeMethods,
    LockMethods,
    RateLimiterMethods,
    IdempotencyMethods,
    ConsumerMethods,
    SyncCommands,
):
    """A blocking Redis or Valkey client. Create it with `keyrail.connect`.

    Share one client between threads; it also works after a fork. Redis commands are methods, such
    as `get` and `hset`. Diagnostics are under `admin`, and module commands under `json`, `search`,
    `timeseries` and so on. A failed command raises a `keyrail.Error`, whose `outcome` says whether
    the command ran.
    """

    def run(self, command: Command[R]) -> R:
        """Run a `Command` object, such as one built by a function in `keyrail.commands`.

        Returns:
            The command's parsed reply.

        Raises:
            ArgumentError: `command` is not a `Command`, or its arguments are invalid.
            PolicyError: The policy forbids the command, or only its own method can enforce it.
        """
        return self._core.run_blocking(validate_command(self._core.guard, command))

    def batch(self) -> Batch:
        """Return a `Batch`, which sends its commands in one round trip when its block ends.

        A batch is not atomic: other clients' commands may run between its commands.
        """
        return Batch(CommandBuffer(self._core, atomic=False))

    def transaction(self, watch: WatchedKeys | None = None) -> Batch:
        """Return a `Batch` that runs in MULTI/EXEC, with no other client's command in between.

        If one command fails, the others are not rolled back.

        Args:
            watch: One or more keys. If one changes after the block has begun, no command runs,
                and the end of the block raises `ConflictError`.
        """
        return Batch(create_transaction_buffer(self._core, watch))

    def watch(
        self, keys: WatchedKeys, body: Callable[[Batch], R], *, attempts: int = DEFAULT_ATTEMPTS
    ) -> R:
        """Run an optimistic transaction, and retry it after each conflict.

        Args:
            keys: One or more keys to watch.
            body: A function that reads through this client, and queues its writes on the
                transaction that it receives. It is called once for each attempt.
            attempts: The maximum number of attempts.

        Returns:
            The value that `body` returned in the successful attempt.

        Raises:
            ConflictError: A watched key changed in every attempt.
            ArgumentError: `keys` is empty, `attempts` is below 1, or `body` is an `async def`.
        """

        async def run_attempt(buffer: CommandBuffer) -> R:
            with Batch(buffer) as transaction:
                result = body(transaction)
                if inspect.iscoroutine(result):
                    result.close()
                    raise ArgumentError(
                        "body must not be an async def on a synchronous client; use connect_async"
                    )
                return result

        return run_sync(retry_transaction(self._core, keys, attempts, run_attempt))

    @property
    def capabilities(self) -> Capabilities:
        """The optional features that the server has, as `Capabilities`.

        The first access queries the server, and raises a `keyrail.Error` if that fails.
        """
        return run_sync(get_capabilities(self._core))

    def admin_by_primary(self) -> "dict[str, SyncAdminCommands]":
        """Return the `admin` commands of each primary, keyed by its address."""
        cores = run_sync(create_pinned_cores(self._core))
        return {address: Client(core).admin for address, core in cores.items()}

    def close(self) -> None:
        """Refuse new calls, wait up to a second for those in flight, and close all connections."""
        run_sync(self._core.close())

    def __enter__(self) -> Self:
        """Reopen the client if it is closed. Exiting the block closes it."""
        self._core.reopen()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(
    _BaseClient,
    AsyncSubscribeMethods,
    AsyncLockMethods,
    AsyncRateLimiterMethods,
    AsyncIdempotencyMethods,
    AsyncConsumerMethods,
    AsyncCommands,
):
    """An asyncio Redis or Valkey client. Create it with `keyrail.connect_async`.

    It has the methods of `Client`, as coroutines. Share one client between tasks and event loops.
    """

    async def run(self, command: Command[R]) -> R:
        """Run a `Command` object and return its parsed reply. See `Client.run`."""
        return await self._core.run(validate_command(self._core.guard, command))

    def batch(self) -> AsyncBatch:
        """Return an `AsyncBatch`, which sends its commands in one round trip. It is not atomic."""
        return AsyncBatch(CommandBuffer(self._core, atomic=False))

    def transaction(self, watch: WatchedKeys | None = None) -> AsyncBatch:
        """Return an `AsyncBatch` that runs in MULTI/EXEC. See `Client.transaction`."""
        return AsyncBatch(create_transaction_buffer(self._core, watch))

    async def watch(
        self,
        keys: WatchedKeys,
        body: Callable[[AsyncBatch], Awaitable[R]],
        *,
        attempts: int = DEFAULT_ATTEMPTS,
    ) -> R:
        """Run an optimistic transaction whose `body` is an `async def`. See `Client.watch`."""

        async def run_attempt(buffer: CommandBuffer) -> R:
            async with AsyncBatch(buffer) as transaction:
                if not inspect.isawaitable(result := body(transaction)):
                    raise ArgumentError(
                        "body must be an async def on an asyncio client"
                        f" (it returned {type(result).__name__})"
                    )
                return await result

        return await retry_transaction(self._core, keys, attempts, run_attempt)

    @property
    def capabilities(self) -> Awaitable[Capabilities]:
        """The optional features that the server has. Use it as `await db.capabilities`."""
        return CapabilitiesRequest(self._core)

    async def admin_by_primary(self) -> "dict[str, AsyncAdminCommands]":
        """Return the `admin` commands of each primary, keyed by its address."""
        cores = await create_pinned_cores(self._core)
        return {address: AsyncClient(core).admin for address, core in cores.items()}

    async def aclose(self) -> None:
        """Refuse new calls, wait up to a second for those in flight, and close all connections."""
        await self._core.close()

    async def __aenter__(self) -> Self:
        """Reopen the client if it is closed. Exiting the block closes it."""
        self._core.reopen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


add_migration_hints(Client)
add_migration_hints(AsyncClient, close="await aclose()")


def get_core(client: Client | AsyncClient) -> ClientCore:
    """Return the core of `client`, for the layers that are built on it, such as the cache."""
    return client._core
