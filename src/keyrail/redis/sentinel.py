"""The blocking Sentinel manager. Any other name in this module is that of `redis.sentinel`."""

from typing import Any

import redis

from keyrail.redis.base.sentinel import BaseSentinel
from keyrail.redis.client import Redis
from keyrail.redis.connection import SentinelConnectionPool as SentinelConnectionPool


class Sentinel(BaseSentinel, redis.Sentinel):
    """A `redis.Sentinel` whose clients follow failovers, and have their writes confirmed."""

    client_class = Redis
    pool_class = SentinelConnectionPool


def __getattr__(name: str) -> Any:
    return getattr(redis.sentinel, name)
