"""redis-py's API on keyrail's transport: `from keyrail import redis`.

The classes here subclass redis-py's, and reuse its command methods and response callbacks. Any name
that this package does not define, such as `ConnectionError`, is redis-py's own.

    Redis, Pipeline     build a `Call` for each command, and send it through the pool's backend
    ConnectionPool      holds the backend, and lends `Connection` objects as redis-py's does
    Backend             a router, and a codec with the optional guard
    Connection          redis-py's send and read methods, on a `PinnedSession`
    PinnedSession       a pinned connection, for WATCH, subscriptions and libraries that need one
"""

from typing import Any

from keyrail.extras import require_extra

require_extra("redis")

import redis

from keyrail.redis import asyncio
from keyrail.redis.client import Redis, StrictRedis
from keyrail.redis.cluster import RedisCluster
from keyrail.redis.connection import (
    BlockingConnectionPool,
    Connection,
    ConnectionPool,
    SentinelConnectionPool,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from keyrail.redis.exceptions import PolicyError
from keyrail.redis.installation import install
from keyrail.redis.sentinel import Sentinel

__all__ = [
    "BlockingConnectionPool",
    "Connection",
    "ConnectionPool",
    "PolicyError",
    "Redis",
    "RedisCluster",
    "SSLConnection",
    "Sentinel",
    "SentinelConnectionPool",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "StrictRedis",
    "UnixDomainSocketConnection",
    "asyncio",
    "from_url",
    "install",
]


def from_url(url: str, **kwargs: Any) -> Redis:
    """Return a client for any keyrail URL. `kwargs` are arguments of `Redis`."""
    return Redis.from_url(url, **kwargs)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return getattr(redis, name)
