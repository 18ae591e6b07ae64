"""The asyncio Sentinel manager. Any other name is that of `redis.asyncio.sentinel`."""

from typing import Any

import redis.asyncio

from keyrail.redis.asyncio.client import Redis
from keyrail.redis.asyncio.connection import SentinelConnectionPool as SentinelConnectionPool
from keyrail.redis.base.sentinel import BaseSentinel


class Sentinel(BaseSentinel, redis.asyncio.Sentinel):
    """The asyncio counterpart of `keyrail.redis.Sentinel`."""

    client_class = Redis
    pool_class = SentinelConnectionPool


def __getattr__(name: str) -> Any:
    return getattr(redis.asyncio.sentinel, name)
