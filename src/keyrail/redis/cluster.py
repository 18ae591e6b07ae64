"""The blocking Cluster client. Any other name in this module is that of `redis.cluster`."""

from typing import Any

import redis

from keyrail.redis.base.cluster import BaseCluster
from keyrail.redis.client import Redis
from keyrail.redis.connection import ConnectionPool, SSLConnection
from keyrail.transport import run_sync


class RedisCluster(BaseCluster, redis.RedisCluster):
    """A `redis.RedisCluster` that keyrail routes. Replicas confirm its writes by default.

    It takes redis-py's arguments, and the extra ones of `keyrail.redis.Redis`. It connects at its
    first command.
    """

    client_class = Redis
    pool_class = ConnectionPool
    tls_connection_class = SSLConnection

    def execute_command(self, *args: Any, **options: Any) -> Any:
        if self._needs_target_nodes(args[0], options):
            return run_sync(self._execute_on_nodes(args, options))
        return self._client.execute_command(*args, **options)

    def close(self) -> None:
        for client in self._get_all_clients():
            client.close()

    disconnect_connection_pools = close

    def _get_slot_ranges(self) -> list[tuple[range, list[Any]]]:
        run_sync(self._refresh_nodes())
        return self._slot_ranges


def __getattr__(name: str) -> Any:
    return getattr(redis.cluster, name)
