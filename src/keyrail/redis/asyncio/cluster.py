"""The asyncio Cluster client. Any other name is that of `redis.asyncio.cluster`."""

from typing import Any, Self

import redis.asyncio

from keyrail.redis.asyncio.client import Redis
from keyrail.redis.asyncio.connection import ConnectionPool, SSLConnection
from keyrail.redis.base.cluster import BaseCluster


class RedisCluster(BaseCluster, redis.asyncio.RedisCluster):
    """The asyncio counterpart of `keyrail.redis.RedisCluster`.

    `get_nodes` and similar methods return the nodes as of the latest `initialize`.
    """

    client_class = Redis
    pool_class = ConnectionPool
    tls_connection_class = SSLConnection

    async def initialize(self, *args: Any, **options: Any) -> Self:
        await self._refresh_nodes()
        return self

    async def __aenter__(self) -> Self:
        return await self.initialize()

    async def __aexit__(self, *exception_info: object) -> None:
        await self.aclose()

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        if self._needs_target_nodes(args[0], options):
            return await self._execute_on_nodes(args, options)
        return await self._client.execute_command(*args, **options)

    async def aclose(self) -> None:
        for client in self._get_all_clients():
            await client.aclose()


def __getattr__(name: str) -> Any:
    return getattr(redis.asyncio.cluster, name)
