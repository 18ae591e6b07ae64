"""The blocking client and pipeline. Any other name in this module is that of `redis.client`."""

from typing import Any, Self

import redis
from redis.event import AfterSingleConnectionInstantiationEvent, ClientType

from keyrail.redis.base.client import BasePipeline, BaseRedis, CompletedCall
from keyrail.redis.base.connection import BaseConnection
from keyrail.redis.connection import POOL_CLASSES, ConnectionPool
from keyrail.transport import run_sync


class Redis(BaseRedis, redis.Redis):
    """A `redis.Redis` on keyrail's transport. It never resends a write that may have run.

    It takes redis-py's arguments, and these keyword arguments. Every exception that a command
    raises has an `outcome`: see `keyrail.Outcome`.

    Args:
        namespace: A prefix that is added, with a colon, to every key and channel, and removed from
            the names in replies.
        policy: A `keyrail.Policy`. By default every command and size is allowed.
        permits: Permits from `keyrail.permit`, for scripts or commands that `policy` refuses.
        confirm_writes: Whether a write waits until replicas have received it. The default is True
            for Sentinel and Cluster, and False for a single server.
        read_from: "primary", the default, or "replica".
        observer: An object that is notified of every call, as in `keyrail.connect`.
        ssl_server_hostname: The name in the server's certificate, if it is not `host`.

    Raises:
        keyrail.ConfigError: An argument is invalid, or keyrail cannot apply it.
    """

    pool_classes = POOL_CLASSES
    completed_call_class = CompletedCall

    def __init__(self, *args: Any, single_connection_client: bool = False, **kwargs: Any) -> None:
        self._initialize(args, kwargs)
        if single_connection_client:
            self._single_connection_client = True
            self.connection = self.connection_pool.get_connection()
            self._event_dispatcher.dispatch(  # for a streaming credential provider
                AfterSingleConnectionInstantiationEvent(
                    self.connection, ClientType.SYNC, self.single_connection_lock
                )
            )

    @classmethod
    def from_url(cls, url: str, **kwargs: Any) -> Self:
        """Return a client for any keyrail URL, such as `memory://` or `redis+sentinel://`.

        `kwargs` are arguments of the constructor. As in redis-py, the URL overrides them.
        """
        is_single = kwargs.pop("single_connection_client", False)
        pool = ConnectionPool.from_url(url, **kwargs)
        client = cls(connection_pool=pool, single_connection_client=is_single)
        client.auto_close_connection_pool = True
        return client

    def execute_command(self, *args: Any, **options: Any) -> Any:
        if self.connection is not None:
            if not isinstance(self.connection, BaseConnection):  # the caller has assigned it
                return super().execute_command(*args, **options)
            with self.single_connection_lock:
                run_sync(self.connection.send_commands([args], may_defer=False))
                return self.parse_response(self.connection, args[0], **options)
        backend = self.connection_pool.backend
        call = backend.codec.build_call(args)
        if call.spec in backend.special_specs or backend.prefers_replicas:
            run_sync(self.connection_pool.send_special_call(backend, call))
        else:
            backend.router.send_call_sync(call, backend.timeout)
        return self._parse_call(backend, call, args[0], options)

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> "Pipeline":
        return Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class Pipeline(BasePipeline, redis.client.Pipeline):
    """A `redis.client.Pipeline` that occupies a connection only while it watches keys."""

    is_asynchronous = False
    completed_call_class = CompletedCall

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        return run_sync(self._execute_commands(bool(self.transaction), raise_on_error))


StrictRedis = Redis


def __getattr__(name: str) -> Any:
    return getattr(redis.client, name)
