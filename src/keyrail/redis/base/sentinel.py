"""What the blocking and asyncio Sentinel managers share."""

from typing import Any, ClassVar

from keyrail.redis.base.connection import StockClass


class BaseSentinel(StockClass):
    """Makes the redis-py Sentinel class that follows it in the bases return keyrail's clients."""

    client_class: ClassVar[Any]
    pool_class: ClassVar[Any]

    def __init__(self, *args: Any, **arguments: Any) -> None:
        super().__init__(*args, **arguments)
        self.sentinels: list[Any] = [
            self.client_class(connection_pool=sentinel.connection_pool)
            for sentinel in self.sentinels
        ]
        for sentinel in self.sentinels:
            sentinel.auto_close_connection_pool = True

    def master_for(
        self,
        service_name: str,
        redis_class: Any = None,
        connection_pool_class: Any = None,
        **arguments: Any,
    ) -> Any:
        """Return a client for the primary of `service_name`. Replicas confirm its writes."""
        classes = redis_class or self.client_class, connection_pool_class or self.pool_class
        return super().master_for(service_name, *classes, **arguments)

    def slave_for(
        self,
        service_name: str,
        redis_class: Any = None,
        connection_pool_class: Any = None,
        **arguments: Any,
    ) -> Any:
        """Return a client that reads from a synced replica, if there is one."""
        classes = redis_class or self.client_class, connection_pool_class or self.pool_class
        return super().slave_for(service_name, *classes, **arguments)

    replica_for = slave_for
