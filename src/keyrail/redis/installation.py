"""Make redis-py's own classes construct keyrail's subclasses.

The classes stay where they are, and each gets a `__new__`. So `isinstance` checks keep their
meaning, and it does not matter whether a library imported redis-py before `install` was called.
"""

from typing import Any

import redis.asyncio

from keyrail.redis import asyncio, client, cluster, connection, sentinel


def install() -> None:
    """Make every redis-py client, pool and Sentinel that is created from now on one of keyrail's.

    This reaches libraries that construct their own clients, and makes their URL settings accept any
    keyrail URL. It affects the whole process and cannot be undone. Calling it again has no effect.
    """
    replacements: dict[type, type] = {
        redis.Redis: client.Redis,
        redis.RedisCluster: cluster.RedisCluster,
        redis.Sentinel: sentinel.Sentinel,
        redis.asyncio.Redis: asyncio.Redis,
        redis.asyncio.RedisCluster: asyncio.RedisCluster,
        redis.asyncio.Sentinel: asyncio.Sentinel,
        **connection.POOL_CLASSES,
        **asyncio.connection.POOL_CLASSES,
    }

    def create_instance(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(replacements.get(cls, cls))

    for stock_class in replacements:
        stock_class.__new__ = staticmethod(create_instance)  # type: ignore[assignment]
    redis.connection.parse_url = connection.parse_url
    redis.asyncio.connection.parse_url = asyncio.connection.parse_url  # type: ignore[assignment]
