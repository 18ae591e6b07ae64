"""One server: its executors, and how connections to it are opened."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from functools import partial
from time import monotonic
from typing import Any, ClassVar, Protocol

from msgspec.structs import replace

from keyrail.catalog import Access, CommandSpec
from keyrail.errors import AuthError, ConnectionFailed, DeadlineExceeded, Outcome, ServerError
from keyrail.protocol.info import parse_info_fields
from keyrail.signals import reraise_if_signalled
from keyrail.transport.call import Call, build_internal_call
from keyrail.transport.confirmation import WriteConfirmer
from keyrail.transport.connection.connection import Connection
from keyrail.transport.connection.handshake import Credentials, perform_handshake
from keyrail.transport.connection.pool import Pool
from keyrail.transport.error_value import (
    CLOSED,
    NOT_PRIMARY,
    ErrorValue,
    TransportError,
    get_certificate_remedy,
    make_timeout_error,
)
from keyrail.transport.retry_policy import get_backoff_delay
from keyrail.transport.runtime import ByteStream, Executor, Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.url import Address

_RETIRE_GRACE_SECONDS = 0.2


class PoolType(StrEnum):
    """The purpose of an executor. Each value is also the name of its size in `Limits`."""

    REGULAR = "regular"
    CONFIRMED = "confirmed"
    BLOCKING = "blocking"
    TRANSACTION = "transaction"
    PUBSUB = "pubsub"
    ADMIN = "admin"


class ReplicaSelector(Protocol):
    """Chooses among the replicas of one primary. `topology.replica_set` implements it."""

    def select(self) -> "Node | None": ...

    def exclude(self, replica: "Node") -> None: ...

    async def wait_until_current(self, deadline: float) -> None: ...


class Node:
    """One server. Upper layers use `name`, `address`, `hello`, `is_proxy` and the queries."""

    latest_hello: ClassVar[object] = None
    """The `hello` of the newest connection in this process, to any node."""

    def __init__(
        self,
        address: Address,
        settings: ConnectionSettings,
        runtime: Runtime,
        must_be_primary: bool = False,
        is_replica: bool = False,
    ) -> None:
        self.address = address
        self.name = str(address)
        self.db = settings.target.db
        self.hello: dict[bytes, Any] = {}
        self.executor_cache: tuple[dict[CommandSpec, Executor], dict[CommandSpec, Executor]] = (
            {},
            {},
        )
        """The executor for each command that needs no checks before sending, indexed by
        `Call.confirm`.
        """
        self.executors: dict[tuple[PoolType, Access], Executor] = {}
        self.write_confirmer: WriteConfirmer | None = None
        """Set on a primary if the client has `confirm_writes`."""
        self.replica_set: ReplicaSelector | None = None
        """Chooses among `replica_nodes`, once the client has asked to read from a replica."""
        self.replica_nodes: dict[Address, Node] = {}
        self._must_be_primary = must_be_primary
        self._needs_readonly = is_replica and settings.target.topology == "cluster"
        self.retired = False
        self.settings = settings
        self.runtime = runtime
        self._closed = False
        self._connect_failure_count = 0
        self._backoff: tuple[float, ErrorValue] = (0.0, CLOSED)

    def get_executor(self, pool_type: PoolType, access: Access = Access.ORDINARY) -> Executor:
        """Return the executor for `pool_type`, creating it on first use.

        Access levels share connections unless they have their own credentials.
        """
        key = pool_type, access if access in self.settings.providers else Access.ORDINARY
        executor = self.executors.get(key) or self.executors.setdefault(
            key, self._create_executor(*key)
        )
        if self._closed:
            executor.close()
        return executor

    def get_pool(self, pool_type: PoolType, access: Access = Access.ORDINARY) -> Pool:
        """Return an executor whose connections can be checked out: blocking, transaction or
        pub/sub.
        """
        executor = self.get_executor(pool_type, access)
        assert isinstance(executor, Pool)
        return executor

    @property
    def is_proxy(self) -> bool:
        """Whether the peer is a proxy such as Envoy. False until the first connection."""
        return b"proxy" in self.hello

    async def exchange(self, calls: Sequence[Call[Any]], deadline: float) -> None:
        """Send `calls` once on an admin connection, and set the `reply` of each."""
        await self.get_executor(PoolType.ADMIN).exchange(calls, deadline)

    async def query(
        self, calls: Sequence[Call[Any]], deadline: float, access: Access = Access.ORDINARY
    ) -> list[Any]:
        """Send `calls` once on an admin connection, and return their replies.

        A permanent error reply is returned as an ErrorValue. Any other failure raises
        TransportError, with the outcome `not_run`.
        """
        await self.get_executor(PoolType.ADMIN, access).exchange(calls, deadline)
        replies = [call.reply for call in calls]
        for reply in replies:
            if type(reply) is not ErrorValue:
                continue
            if reply.is_transient or reply.error_class is not ServerError:
                is_transient = reply.is_transient or reply.error_class is DeadlineExceeded
                raise TransportError(
                    ErrorValue(reply.error_class, Outcome.NOT_RUN, reply.reason, is_transient)
                )
        return replies

    async def query_info(self, deadline: float) -> dict[str, str]:
        """Return the fields of INFO, read on a regular connection, or {} if INFO is refused.

        Raises TransportError after a transient error, a timeout or a connection failure.
        """
        call = build_internal_call("INFO")
        await self.get_executor(PoolType.REGULAR).exchange([call], deadline)
        if type(reply := call.reply) is ErrorValue and (
            reply.is_transient or reply.error_class in (DeadlineExceeded, ConnectionFailed)
        ):
            raise TransportError(reply)
        return parse_info_fields(call.reply)

    def set_replicas(self, addresses: Collection[Address]) -> None:
        """Set `replica_nodes` from `addresses`. They are retired and closed with this node."""
        previous_replicas = self.replica_nodes
        self.replica_nodes = {
            address: previous_replicas.get(address)
            or Node(address, self.settings, self.runtime, is_replica=True)
            for address in addresses
        }
        for address, replica in (previous_replicas | self.replica_nodes).items():
            if self._closed:
                replica.close()
            elif self.retired or address not in addresses:
                replica.retire()

    def recycle_connections(self) -> None:
        """Make later calls use new connections."""
        for executor in list(self.executors.values()):
            executor.recycle_connections()

    def retire(self) -> None:
        """Stop using this node. It is disconnected after a grace period for calls in flight."""
        self.retired = True
        self.recycle_connections()
        self.set_replicas(())
        if self.is_in_use:
            self.runtime.spawn(self._disconnect_after_grace)

    def close(self) -> None:
        """Reject new calls, and end blocking calls and subscriptions. Other calls may finish."""
        self._closed = True
        for (pool_type, _), executor in list(self.executors.items()):
            executor.close()
            if pool_type in (PoolType.BLOCKING, PoolType.PUBSUB):
                executor.abort()

    def abort(self) -> None:
        """Close the node, and fail the calls in flight."""
        self.close()
        for executor in list(self.executors.values()):
            executor.abort()

    async def wait_until_idle(self, deadline: float) -> None:
        """After `close`, wait until no call is in flight or `deadline` passes."""
        for (pool_type, _), executor in list(self.executors.items()):
            if pool_type is not PoolType.PUBSUB:  # a subscription does not end by itself
                await self._wait_for_executor(executor, deadline)

    async def _wait_for_executor(self, executor: Executor, deadline: float) -> None:
        while executor.is_busy and monotonic() < deadline:
            await executor.idle_waiters.wait(self.runtime, lambda: not executor.is_busy, deadline)

    @property
    def is_in_use(self) -> bool:
        return any(
            executor.is_busy or executor.get_usage().waiting
            for executor in list(self.executors.values())
        )

    async def _disconnect_after_grace(self) -> None:
        try:
            await self.runtime.sleep(_RETIRE_GRACE_SECONDS)
        finally:
            for executor in list(self.executors.values()):
                executor.disconnect_all()

    def _create_executor(self, pool_type: PoolType, access: Access) -> Executor:
        limits = self.settings.limits
        connect, size = partial(self._connect_with_backoff, access), getattr(limits, pool_type)
        if pool_type in (PoolType.REGULAR, PoolType.ADMIN):
            return self.runtime.create_shared_executor(connect, size, self.settings)
        if self.write_confirmer is None:
            return Pool(self.runtime, connect, size, limits.max_waiting)
        if pool_type is PoolType.CONFIRMED:
            return self.runtime.create_confirmed_executor(
                connect, size, self.settings, self.write_confirmer
            )
        return Pool(self.runtime, connect, size, limits.max_waiting, self.write_confirmer.exchange)

    async def _connect_with_backoff(self, access: Access, deadline: float) -> Connection:
        # However many callers are retrying, a server that is down sees one attempt per backoff
        # delay.
        backoff_until, error_value = self._backoff
        if self.retired or (monotonic() < backoff_until and self.settings.retry_seconds):
            raise TransportError(NOT_PRIMARY if self.retired else error_value)
        try:
            connection = await self._connect(
                await self._get_credentials(access, deadline), deadline
            )
        except TransportError as error:
            if error.value.is_transient:
                self._backoff = (
                    monotonic() + get_backoff_delay(self._connect_failure_count),
                    error.value,
                )
                self._connect_failure_count += 1
            raise
        self._connect_failure_count = 0
        return connection

    async def _connect(self, credentials: Credentials, deadline: float) -> Connection:
        connect_deadline = min(deadline, monotonic() + self.settings.connect_timeout)
        stream = await self._open_stream(connect_deadline)
        try:
            connection = Connection(stream, self.settings.max_reply_bytes)
            self.hello = await perform_handshake(
                connection, self.settings.target, credentials, deadline
            )
            Node.latest_hello = self.hello
            if self.retired or (
                self._must_be_primary and not await self._is_primary(connection, deadline)
            ):
                raise TransportError(NOT_PRIMARY)
            if self._needs_readonly:
                await _enable_replica_reads(connection, deadline)
        except BaseException:
            stream.close()
            raise
        return connection

    async def _open_stream(self, deadline: float) -> ByteStream:
        try:
            return await self.runtime.open_stream(self.address, self.settings, deadline)
        except TransportError as error:
            if self.settings.tls is not None:
                error_value = error.value
                if remedy := get_certificate_remedy(error_value.reason):
                    error.value = replace(
                        error_value, reason=f"{error_value.reason.rstrip('.')}; {remedy}"
                    )
            raise

    async def _is_primary(self, connection: Connection, deadline: float) -> bool:
        if self.hello:
            return self.hello.get(b"role", b"master") in (b"master", b"primary")
        await connection.exchange([role := build_internal_call("ROLE")], deadline)
        # If ROLE is refused, trust the sentinels.
        return connection.is_reusable and (
            type(role.reply) is ErrorValue or role.reply[0] == b"master"
        )

    async def _get_credentials(self, access: Access, deadline: float) -> Credentials:
        provider = self.settings.providers.get(access)
        if provider is None:
            return Credentials(self.settings.target.username, self.settings.target.password)
        try:
            username, password = await self.runtime.run_in_thread(provider, deadline)
            return Credentials(username + "", password + "")  # TypeError unless both are str
        except TimeoutError as error:
            reraise_if_signalled(error)
            error_value = make_timeout_error("waiting for credentials")
        except Exception as error:
            reraise_if_signalled(error)
            reason = (
                "the credentials function failed to return (username, password): "
                f"{type(error).__name__}"
            )
            error_value = ErrorValue(AuthError, Outcome.NOT_RUN, reason)
        raise TransportError(error_value)


async def _enable_replica_reads(connection: Connection, deadline: float) -> None:
    """Send READONLY on `connection`, so that a cluster replica does not redirect reads."""
    await connection.exchange([call := build_internal_call("READONLY")], deadline)
    if type(call.reply) is ErrorValue:
        raise TransportError(call.reply.with_outcome(Outcome.NOT_RUN))
