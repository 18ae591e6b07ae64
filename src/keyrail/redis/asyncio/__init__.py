"""`redis.asyncio` on keyrail's transport. Any name that is not defined here is redis-py's own."""

from typing import Any

import redis.asyncio

from keyrail.redis.asyncio.client import Redis, StrictRedis
from keyrail.redis.asyncio.cluster import RedisCluster
from keyrail.redis.asyncio.connection import (
    BlockingConnectionPool,
    Connection,
    ConnectionPool,
    SentinelConnectionPool,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from keyrail.redis.asyncio.sentinel import Sentinel

__all__ = [
    "BlockingConnectionPool",
    "Connection",
    "ConnectionPool",
    "Redis",
    "RedisCluster",
    "SSLConnection",
    "Sentinel",
    "SentinelConnectionPool",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "StrictRedis",
    "UnixDomainSocketConnection",
    "from_url",
]


def from_url(url: str, **kwargs: Any) -> Redis:
    """Return a client for any keyrail URL. `kwargs` are arguments of `Redis`."""
    return Redis.from_url(url, **kwargs)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return getattr(redis.asyncio, name)
