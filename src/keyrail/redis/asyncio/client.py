"""The asyncio client and pipeline. Any other name is that of `redis.asyncio.client`."""

from typing import Any, Self

import redis.asyncio

from keyrail.redis.asyncio.connection import POOL_CLASSES, ConnectionPool
from keyrail.redis.base.client import AsyncCompletedCall, BasePipeline, BaseRedis
from keyrail.redis.base.connection import BaseConnection


class Redis(BaseRedis, redis.asyncio.Redis):
    """A `redis.asyncio.Redis` on keyrail's transport, with the arguments of `keyrail.redis.Redis`.

    The commands of concurrent tasks are pipelined on one connection.
    """

    pool_classes = POOL_CLASSES
    completed_call_class = AsyncCompletedCall

    def __init__(self, **kwargs: Any) -> None:
        self._initialize((), kwargs)

    @classmethod
    def from_url(
        cls,
        url: str,
        single_connection_client: bool = False,
        auto_close_connection_pool: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Return a client for any keyrail URL. As in redis-py, the URL overrides `kwargs`."""
        pool = ConnectionPool.from_url(url, **kwargs)
        client = cls(connection_pool=pool, single_connection_client=single_connection_client)
        client.auto_close_connection_pool = auto_close_connection_pool is not False
        return client

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        if self.connection is not None or self.single_connection_client:
            await self.initialize()
            if not isinstance(self.connection, BaseConnection):  # the caller has assigned it
                return await super().execute_command(*args, **options)
            async with self._single_conn_lock:
                await self.connection.send_commands([args], may_defer=False)
                return await self.parse_response(self.connection, args[0], **options)
        backend = self.connection_pool.backend
        call = backend.codec.build_call(args)
        if call.spec in backend.special_specs or backend.prefers_replicas:
            await self.connection_pool.send_special_call(backend, call)
        else:
            await backend.router.send_call(call, backend.timeout)
        result = self._parse_call(backend, call, args[0], options)
        return await result if hasattr(result, "__await__") else result

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> "Pipeline":
        return Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class Pipeline(BasePipeline, redis.asyncio.client.Pipeline):
    """A `redis.asyncio.client.Pipeline` that occupies a connection only while it watches keys."""

    is_asynchronous = True
    completed_call_class = AsyncCompletedCall

    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        return await self._execute_commands(self.is_transaction, raise_on_error)


StrictRedis = Redis


def __getattr__(name: str) -> Any:
    return getattr(redis.asyncio.client, name)
