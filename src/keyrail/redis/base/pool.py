"""What the blocking and asyncio connection pools share.

A pool has two roles. Its `backend` carries the commands of all its clients, on keyrail's shared
connections. And as in redis-py it lends connection objects, to callers that need one of their own.
"""

import weakref
from functools import cached_property
from typing import Any, ClassVar, Self

from keyrail.errors import AuthError, ConfigError
from keyrail.redis.arguments import KEYRAIL_ARGUMENTS, require_supported_arguments
from keyrail.redis.backend import Backend
from keyrail.redis.base.connection import BaseConnection, StockClass, adapt_connection_class
from keyrail.redis.urls import parse_url
from keyrail.transport import Call, ErrorValue

_adopted_pools: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class BasePool(StockClass):
    """Adds a backend to the redis-py pool class that follows it in the bases."""

    is_asynchronous: ClassVar[bool]
    connection_classes: ClassVar[tuple[type, ...]]
    has_queue_timeout: ClassVar[bool] = False

    def __init__(self, *args: Any, **arguments: Any) -> None:
        require_supported_arguments(arguments)
        if "timeout" in arguments and not self.has_queue_timeout:  # keyrail's URL option
            arguments["socket_timeout"] = arguments.pop("timeout")
        super().__init__(*args, **arguments)
        self.connection_class: type = adapt_connection_class(
            self.connection_class, *self.connection_classes
        )
        # Created now, so that invalid arguments raise here.
        self._initial_arguments = dict(self.connection_kwargs)
        self._initial_backend: Backend | None = self._create_backend(self._initial_arguments)

    @classmethod
    def from_url(cls, url: str, **arguments: Any) -> Self:
        """Return a pool for any keyrail URL. As in redis-py, the URL overrides `arguments`."""
        url_arguments = parse_url(url, asynchronous=cls.is_asynchronous)
        if "connection_class" in arguments:
            url_arguments.pop("connection_class", None)
        return cls(**arguments | url_arguments)

    @cached_property
    def backend(self) -> Backend:
        """The backend for `connection_kwargs` as they were at the first use since `disconnect`."""
        backend, self._initial_backend = self._initial_backend, None
        if backend is None or self._initial_arguments != self.connection_kwargs:
            backend = self._create_backend(dict(self.connection_kwargs))
        return backend

    def make_connection(self) -> Any:
        connection = super().make_connection()
        connection.pool_reference = weakref.ref(self)
        return connection

    def release(self, connection: Any) -> Any:
        """Return `connection` to the pool. Close it if its settings may differ from the pool's."""
        if isinstance(connection, BaseConnection) and connection.session.has_changed_settings:
            connection.session.has_changed_settings = False
            connection.session.close()
        return super().release(connection)

    def set_retry(self, retry: Any) -> None:
        super().set_retry(retry)
        self._detach_backend()

    def re_auth_callback(self, token: Any) -> Any:
        self._detach_backend()  # new connections ask the provider for its current token
        return super().re_auth_callback(token)

    async def send_special_call(self, backend: Backend, call: Call[Any]) -> None:
        """Send `call` through `backend`. Apply a successful SELECT or AUTH to all connections."""
        await backend.send_call(call)
        name, args = call.spec.name, call.args
        if name == "AUTH" and len(args) > 1:
            username = args[1] if len(args) > 2 else None
            changes = {"username": username, "password": args[-1], "credential_provider": None}
            if type(call.reply) is ErrorValue and call.reply.error_class is AuthError:
                # The handshake failed for lack of the very credentials that `call` has.
                await self._create_backend(self.connection_kwargs | changes).send_call(call)
        elif name == "SELECT" and call.reply == b"OK":
            changes = {"db": int(args[1])}
        else:
            return
        if call.reply == b"OK":
            self.connection_kwargs.update(changes)
            self._detach_backend()

    def _create_backend(self, arguments: dict[str, Any]) -> Backend:
        connection = self.connection_class(**arguments)
        return connection.create_backend(self.max_connections)  # type: ignore[no-any-return]

    def _detach_backend(self) -> Backend | None:
        """Make later calls use a new backend. The old one closes once nothing uses it."""
        backend: Backend | None = self.__dict__.pop("backend", None)
        return backend


def adopt_pool(pool: Any, pool_classes: dict[type, type], overrides: dict[str, Any]) -> Any:
    """Return a keyrail pool with the configuration of `pool`, plus the arguments `overrides`.

    `pool_classes` maps redis-py's pool classes, most specific first, to their replacements. A
    redis-py `pool` is not modified, and all clients that are given it share one replacement.
    """
    if overrides:
        return _copy_pool(pool, pool_classes, overrides)
    if isinstance(pool, BasePool):
        return pool
    if pool not in _adopted_pools:
        _adopted_pools[pool] = _copy_pool(pool, pool_classes, {})
    return _adopted_pools[pool]


def split_keyrail_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments that redis-py does not take from `arguments`, and return them."""
    return {name: arguments.pop(name) for name in arguments.keys() & KEYRAIL_ARGUMENTS}


def _copy_pool(pool: Any, pool_classes: dict[type, type], overrides: dict[str, Any]) -> Any:
    stock_class = next((base for base in pool_classes if isinstance(pool, base)), None)
    if stock_class is None or any(
        name in vars(base) and not base.__module__.startswith(("redis.", "keyrail."))
        for base in type(pool).__mro__
        for name in ("get_connection", "make_connection")
    ):
        raise ConfigError(
            f"keyrail.redis cannot use a connection_pool of type {type(pool).__name__}: "
            "it must be one of redis-py's, or not override get_connection or make_connection"
        )
    require_supported_arguments({"cache": getattr(pool, "cache", None)})
    arguments = {
        name: value
        for name, value in pool.connection_kwargs.items()
        if not name.endswith("_handler")  # these refer to `pool`
    }
    for name in ("timeout", "service_name", "sentinel_manager", "is_master"):
        if hasattr(pool, name):
            arguments[name] = getattr(pool, name)
    return pool_classes[stock_class](
        connection_class=pool.connection_class,
        max_connections=pool.max_connections,
        **arguments | overrides,
    )
