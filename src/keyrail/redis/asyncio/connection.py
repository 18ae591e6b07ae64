"""asyncio connections and pools. Any other name is that of `redis.asyncio.connection`."""

import asyncio
from collections.abc import Callable
from typing import Any

import redis.asyncio

from keyrail.redis import urls
from keyrail.redis.base.connection import BaseConnection, BaseSingleAttempt, unpack_commands
from keyrail.redis.base.pool import BasePool


def parse_url(url: str) -> dict[str, Any]:
    """Return the pool arguments that any keyrail `url` specifies. Raises ValueError."""
    return urls.parse_url(url, asynchronous=True)


class AsyncSingleAttempt(BaseSingleAttempt):
    async def call_with_retry(
        self, do: Callable[[], Any], fail: Callable[..., Any], *_: Any, **options: Any
    ) -> Any:
        return await self._run_once(do, fail, options)


class AsyncConnectionMixin(BaseConnection):
    is_asynchronous = True
    single_attempt_class = AsyncSingleAttempt

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        self._should_reconnect = False
        self.session.close()

    _force_disconnect = _close

    async def connect(self) -> None:
        await self._connect_session()

    async def connect_check_health(self, *args: Any, **options: Any) -> None:
        await self.connect()

    async def disconnect(self, *args: Any, **options: Any) -> None:
        self._close()

    async def send_command(self, *args: Any, **options: Any) -> None:
        await self.send_commands([args])

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        await self.send_commands(unpack_commands(command))

    async def can_read(self) -> bool:
        return await self.session.wait_for_reply(0)

    can_read_destructive = can_read

    async def read_response(
        self,
        disable_decoding: bool = False,
        timeout: float | None = None,
        *,
        disconnect_on_error: bool = True,
        push_request: bool = False,
    ) -> Any:
        must_reply = timeout is None
        if must_reply:
            timeout = self.session.get_read_timeout(self.socket_timeout)
        elif timeout == 0:
            await asyncio.sleep(0)  # a caller that polls in a loop must let replies arrive
        try:
            return await self._read_response(disable_decoding, timeout, push_request, must_reply)
        except redis.ResponseError:
            raise
        except BaseException:
            if disconnect_on_error:
                await self.disconnect(nowait=True)
            raise


class Connection(AsyncConnectionMixin, redis.asyncio.Connection):
    """A `redis.asyncio.Connection` on keyrail's transport."""


class SSLConnection(AsyncConnectionMixin, redis.asyncio.SSLConnection):
    """A `redis.asyncio.SSLConnection` on keyrail's transport."""


class UnixDomainSocketConnection(AsyncConnectionMixin, redis.asyncio.UnixDomainSocketConnection):
    """A `redis.asyncio.UnixDomainSocketConnection` on keyrail's transport."""


class SentinelManagedConnection(AsyncConnectionMixin, redis.asyncio.SentinelManagedConnection):
    """A connection to the current primary of a Sentinel service."""


class SentinelManagedSSLConnection(
    AsyncConnectionMixin, redis.asyncio.SentinelManagedSSLConnection
):
    """A TLS connection to the current primary of a Sentinel service."""


class AsyncPoolMixin(BasePool):
    is_asynchronous = True
    connection_classes = (
        Connection,
        SSLConnection,
        UnixDomainSocketConnection,
        SentinelManagedConnection,
        SentinelManagedSSLConnection,
    )

    async def disconnect(self, inuse_connections: bool = True) -> None:
        """Close the idle connections, or all of them. The pool reconnects when it is next used."""
        backend = self._detach_backend()
        await super().disconnect(inuse_connections)
        if backend and inuse_connections:
            await backend.router.close()


class ConnectionPool(AsyncPoolMixin, redis.asyncio.ConnectionPool):
    """A `redis.asyncio.ConnectionPool` that also takes the extra arguments of `Redis`."""


class BlockingConnectionPool(AsyncPoolMixin, redis.asyncio.BlockingConnectionPool):
    """A `redis.asyncio.BlockingConnectionPool` on keyrail's transport."""

    has_queue_timeout = True


class SentinelConnectionPool(AsyncPoolMixin, redis.asyncio.SentinelConnectionPool):
    """The pool of a Sentinel service. keyrail finds the primary, and confirms writes."""

    def owns_connection(self, connection: Any) -> bool:
        return True  # a connection follows the primary by itself


POOL_CLASSES: dict[type, type] = {
    redis.asyncio.SentinelConnectionPool: SentinelConnectionPool,
    redis.asyncio.BlockingConnectionPool: BlockingConnectionPool,
    redis.asyncio.ConnectionPool: ConnectionPool,
}


def __getattr__(name: str) -> Any:
    return getattr(redis.asyncio.connection, name)
