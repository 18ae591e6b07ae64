"""Blocking connections and pools. Any other name in this module is that of `redis.connection`."""

from collections.abc import Callable
from typing import Any

import redis

from keyrail.redis.base.connection import BaseConnection, BaseSingleAttempt, unpack_commands
from keyrail.redis.base.pool import BasePool
from keyrail.redis.urls import parse_url as parse_url
from keyrail.transport import run_sync

_DEFAULT_TIMEOUT: Any = redis.connection.SENTINEL  # type: ignore[attr-defined]


class SingleAttempt(BaseSingleAttempt):
    def call_with_retry(
        self, do: Callable[[], Any], fail: Callable[..., Any], *_: Any, **options: Any
    ) -> Any:
        return run_sync(self._run_once(do, fail, options))


class BlockingConnectionMixin(BaseConnection):
    is_asynchronous = False
    single_attempt_class = SingleAttempt

    @property
    def _sock(self) -> Any:
        """kombu and Celery poll this private attribute."""
        return self.session.socket

    @_sock.setter
    def _sock(self, value: None) -> None:
        """Ignore the None that redis-py's `__init__` assigns."""

    def connect(self) -> None:
        run_sync(self._connect_session())

    def connect_check_health(self, *args: Any, **options: Any) -> None:
        self.connect()

    def disconnect(self, *args: Any, **options: Any) -> None:
        self._should_reconnect = False
        self.session.close()

    def send_command(self, *args: Any, **options: Any) -> None:
        run_sync(self.send_commands([args]))

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        run_sync(self.send_commands(unpack_commands(command)))

    def can_read(self, timeout: float | None = 0) -> bool:
        if not (self.session.is_connected or self.session.has_reply):
            self.connect()
        try:
            return run_sync(self.session.wait_for_reply(timeout))
        except redis.ConnectionError:
            self.disconnect()
            raise

    def read_response(
        self,
        disable_decoding: bool = False,
        *,
        timeout: float | None = _DEFAULT_TIMEOUT,
        disconnect_on_error: bool = True,
        push_request: bool = False,
    ) -> Any:
        if timeout is _DEFAULT_TIMEOUT:
            timeout = self.session.get_read_timeout(self.socket_timeout)
        try:
            return run_sync(self._read_response(disable_decoding, timeout, push_request, True))
        except redis.ResponseError:
            raise
        except BaseException:
            if disconnect_on_error:
                self.disconnect()
            raise


class Connection(BlockingConnectionMixin, redis.Connection):
    """A `redis.Connection` on keyrail's transport."""


class SSLConnection(BlockingConnectionMixin, redis.SSLConnection):
    """A `redis.SSLConnection` on keyrail's transport."""


class UnixDomainSocketConnection(BlockingConnectionMixin, redis.UnixDomainSocketConnection):
    """A `redis.UnixDomainSocketConnection` on keyrail's transport."""


class SentinelManagedConnection(BlockingConnectionMixin, redis.SentinelManagedConnection):
    """A connection to the current primary of a Sentinel service."""


class SentinelManagedSSLConnection(BlockingConnectionMixin, redis.SentinelManagedSSLConnection):
    """A TLS connection to the current primary of a Sentinel service."""


class BlockingPoolMixin(BasePool):
    is_asynchronous = False
    connection_classes = (
        Connection,
        SSLConnection,
        UnixDomainSocketConnection,
        SentinelManagedConnection,
        SentinelManagedSSLConnection,
    )

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Close the idle connections, or all of them. The pool reconnects when it is next used."""
        backend = self._detach_backend()
        if not inuse_connections:
            super().disconnect(inuse_connections=False)
            return
        super().disconnect()
        if backend:
            backend.router.abort()


class ConnectionPool(BlockingPoolMixin, redis.ConnectionPool):
    """A `redis.ConnectionPool` that also takes the extra arguments of `keyrail.redis.Redis`."""


class BlockingConnectionPool(BlockingPoolMixin, redis.BlockingConnectionPool):
    """A `redis.BlockingConnectionPool` on keyrail's transport."""

    has_queue_timeout = True


class SentinelConnectionPool(BlockingPoolMixin, redis.SentinelConnectionPool):
    """The pool of a Sentinel service. keyrail finds the primary, and confirms writes."""

    def owns_connection(self, connection: Any) -> bool:
        return bool(connection.pid == self.pid)  # a connection follows the primary by itself


POOL_CLASSES: dict[type, type] = {
    redis.SentinelConnectionPool: SentinelConnectionPool,
    redis.BlockingConnectionPool: BlockingConnectionPool,
    redis.ConnectionPool: ConnectionPool,
}


def __getattr__(name: str) -> Any:
    return getattr(redis.connection, name)
