"""One delivery of a stream entry, and the ways to settle it."""

from collections.abc import Awaitable, Callable
from typing import Generic, Self

from keyrail.client.primitives.consumer.member import FetchedEntry, GroupMember, is_job_failure
from keyrail.client.primitives.logs import get_logger
from keyrail.client.primitives.outages import is_outage
from keyrail.commands.base.durations import Duration
from keyrail.commands.base.key import T
from keyrail.errors import ArgumentError, Error
from keyrail.transport import run_sync


class _BaseDelivery(Generic[T]):
    def __init__(self, member: GroupMember, entry: FetchedEntry) -> None:
        self.id: str = entry.raw.id
        self.fields: dict[str, T] = entry.fields
        self.headers: dict[str, str] = entry.headers
        self.delivery_count: int = entry.raw.delivery_count
        self._member = member
        self._entry = entry.raw
        self._lease = entry.lease
        self._is_settled = False

    @property
    def lost(self) -> bool:
        """Whether another consumer may have claimed the entry. Reading it performs no I/O."""
        return not self._is_settled and self._lease.is_lost

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} delivery_count={self.delivery_count}>"

    async def _finish_once(self, send: Callable[[], Awaitable[None]]) -> None:
        """Await `send` unless the delivery is settled. After an error it can be settled again."""
        if not self._is_settled:
            try:
                await send()
            finally:
                self._lease.stop_renewal()
            self._is_settled = True

    async def _acknowledge(self) -> None:
        await self._finish_once(lambda: self._member.acknowledge(self._entry))

    async def _schedule_retry(self, delay: Duration | None, cause: str = "nack()") -> None:
        delay_seconds = self._member.resolve_delay(delay)
        await self._finish_once(
            lambda: self._member.schedule_retry(self._entry, delay_seconds, cause)
        )

    async def _reject(self, reason: str) -> None:
        if not isinstance(reason, str):
            raise ArgumentError(f"reason must be str, not {type(reason).__name__}")
        await self._finish_once(lambda: self._member.reject(self._entry, reason))

    def _enter_block(self) -> Self:
        self._member.running_ids.add(self.id)
        return self

    async def _exit_block(self, error_type: type[BaseException] | None) -> None:
        try:
            if error_type is None:
                await self._acknowledge()
            elif error_type is GeneratorExit:  # a coroutine that is being closed cannot await
                self._lease.stop_renewal()
            elif not is_job_failure(error_type) and self._member.is_last_delivery(self._entry):
                self._lease.stop_renewal()  # `close` releases it, or else a claim dead-letters it
            else:
                await self._schedule_retry(None, error_type.__name__)
        except Error as error:
            if error_type is None and not is_outage(error):
                raise
            get_logger().warning("entry %s may be delivered again: %s", self.id, error)
        finally:
            self._member.running_ids.discard(self.id)


class Delivery(_BaseDelivery[T]):
    """An entry that a `Consumer` has received. Settle it with `ack`, `nack` or `reject`.

    A `with` block acknowledges the entry, or calls `nack` if the block raises. The exception
    propagates. Only the first settlement has an effect. Until then, heartbeats keep other consumers
    from claiming the entry, for as long as this object is referenced.

    Attributes:
        id: The entry's ID, which is the same in every delivery.
        fields: The entry's fields, decoded with the stream key's codec.
        headers: The entry's text headers, such as `traceparent`.
        delivery_count: 1 for the first delivery, and one more for each later one.
    """

    def ack(self) -> None:
        """Mark the entry as processed, so that it is not delivered to this group again.

        Raises:
            Error: The server was unavailable for `claim_after`. The entry may be delivered again.
        """
        run_sync(self._acknowledge())

    def nack(self, delay: Duration | None = None) -> None:
        """Deliver the entry again later or, after `max_deliveries`, dead-letter it.

        It has no effect if another consumer has claimed the entry.

        Args:
            delay: The time until the next delivery, from 0 to `claim_after`. The default is the
                consumer's `backoff`, which doubles with each delivery.

        Raises:
            ArgumentError: `delay` is out of range.
            Error: The server is unavailable. The entry is delivered again after `claim_after`.
        """
        run_sync(self._schedule_retry(delay))

    def reject(self, reason: str = "reject()") -> None:
        """Move the entry to the dead-letter stream now, unless another consumer has claimed it.

        Args:
            reason: The text for the `dead-letter-reason` header.

        Raises:
            Error: The server is unavailable. The entry is delivered again after `claim_after`.
        """
        run_sync(self._reject(reason))

    def __enter__(self) -> Self:
        return self._enter_block()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        run_sync(self._exit_block(error_type))


class AsyncDelivery(_BaseDelivery[T]):
    """The asyncio version of `Delivery`, for `async with`."""

    async def ack(self) -> None:
        """Mark the entry as processed. See `Delivery.ack`."""
        await self._acknowledge()

    async def nack(self, delay: Duration | None = None) -> None:
        """Deliver the entry again later, or dead-letter it. See `Delivery.nack`."""
        await self._schedule_retry(delay)

    async def reject(self, reason: str = "reject()") -> None:
        """Move the entry to the dead-letter stream now. See `Delivery.reject`."""
        await self._reject(reason)

    async def __aenter__(self) -> Self:
        return self._enter_block()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self._exit_block(error_type)
