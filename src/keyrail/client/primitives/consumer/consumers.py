"""The public consumer classes, and the client methods that create them."""

from collections.abc import AsyncIterator, Iterable, Iterator
from math import inf
from time import monotonic
from typing import Any, Generic, Self, overload

from keyrail.client.core import ClientCore
from keyrail.client.primitives.consumer.delivery import AsyncDelivery, Delivery
from keyrail.client.primitives.consumer.member import ConsumerOptions, FetchedEntry, GroupMember
from keyrail.commands.base.durations import Duration, to_seconds_or_zero
from keyrail.commands.base.key import AnyKey, T, TypedKey
from keyrail.commands.entries import EntryId
from keyrail.transport import run_sync

DEFAULT_CLAIM_AFTER_SECONDS = 30
DEFAULT_MAX_DELIVERIES = 5
DEFAULT_BACKOFF_SECONDS = 1


class _BaseConsumer(Generic[T]):
    def __init__(self, member: GroupMember) -> None:
        self._member = member

    @property
    def name(self) -> str:
        """The consumer's unique name in the group, as `xpending` reports it."""
        return self._member.name

    @property
    def connected(self) -> bool:
        """Whether the latest attempt to read reached the server."""
        return self._member.is_connected and not self._member.is_closed

    def stop(self) -> None:
        """End iteration within half a second, and make `get` return None.

        Deliveries in progress can still be settled. It performs no I/O, so it is safe in a signal
        handler and from any thread.
        """
        self._member.is_stopped = True

    async def _join_group(self) -> Self:
        self._member.require_open()
        await self._member.join_group()
        return self

    async def _fetch_entry(self, timeout: Duration | None) -> FetchedEntry | None:
        deadline = inf if timeout is None else monotonic() + to_seconds_or_zero(timeout, "timeout")
        self._member.require_open()
        return await self._member.fetch_entry(deadline)


class Consumer(_BaseConsumer[T]):
    """A member of a consumer group, with at-least-once delivery. Create it with `db.consumer`.

    Entering it creates the stream and the group, or raises if the server is unavailable. Threads
    may share it.

    Example:
        >>> with db.consumer("jobs", "mailers") as consumer:
        ...     for delivery in consumer:
        ...         with delivery:
        ...             send_mail(delivery.fields["address"])
    """

    def get(self, timeout: Duration | None = None) -> Delivery[T] | None:
        """Wait for the next entry. During an outage it keeps trying, and does not raise.

        Args:
            timeout: The maximum wait, in seconds or as a `timedelta`. None waits indefinitely,
                and 0 does not wait.

        Returns:
            A `Delivery`, or None if `timeout` expired or `stop` was called.

        Raises:
            AuthError: The server rejected the credentials.
            ServerError: The server refused a command, for example with WRONGTYPE or NOPERM.
            ClosedError: The consumer or its client is closed.
        """
        entry = run_sync(self._fetch_entry(timeout))
        return None if entry is None else Delivery(self._member, entry)

    def close(self) -> None:
        """Stop, release unsettled entries to other consumers, and leave the group.

        A delivery whose `with` block is running keeps its entry. During an outage nothing is
        raised, and the entries are claimed after `claim_after`.
        """
        run_sync(self._member.close())

    def __iter__(self) -> Iterator[Delivery[T]]:
        return self

    def __next__(self) -> Delivery[T]:
        if (entry := run_sync(self._member.fetch_entry(inf))) is None:
            raise StopIteration
        return Delivery(self._member, entry)

    def __enter__(self) -> Self:
        return run_sync(self._join_group())

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        run_sync(self._member.close(error_type))


class AsyncConsumer(_BaseConsumer[T]):
    """The asyncio version of `Consumer`. The tasks of one event loop may share it."""

    async def get(self, timeout: Duration | None = None) -> AsyncDelivery[T] | None:
        """Wait for the next entry, or return None after `timeout`. See `Consumer.get`."""
        entry = await self._fetch_entry(timeout)
        return None if entry is None else AsyncDelivery(self._member, entry)

    async def aclose(self) -> None:
        """Stop, release unsettled entries, and leave the group. See `Consumer.close`."""
        await self._member.close()

    def __aiter__(self) -> AsyncIterator[AsyncDelivery[T]]:
        return self

    async def __anext__(self) -> AsyncDelivery[T]:
        if (entry := await self._member.fetch_entry(inf)) is None:
            raise StopAsyncIteration
        return AsyncDelivery(self._member, entry)

    async def __aenter__(self) -> Self:
        return await self._join_group()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self._member.close(error_type)


class ConsumerMethods:
    _core: ClientCore

    @overload
    def consumer(
        self,
        stream: str | bytes,
        group: str,
        *,
        claim_after: Duration = ...,
        max_deliveries: int = ...,
        dead_letter: AnyKey | None = ...,
        backoff: Duration = ...,
        start_id: EntryId = ...,
        headers: Iterable[str] = ...,
    ) -> Consumer[str]: ...
    @overload
    def consumer(
        self,
        stream: TypedKey[T],
        group: str,
        *,
        claim_after: Duration = ...,
        max_deliveries: int = ...,
        dead_letter: AnyKey | None = ...,
        backoff: Duration = ...,
        start_id: EntryId = ...,
        headers: Iterable[str] = ...,
    ) -> Consumer[T]: ...
    def consumer(
        self,
        stream: AnyKey,
        group: str,
        *,
        claim_after: Duration = DEFAULT_CLAIM_AFTER_SECONDS,
        max_deliveries: int = DEFAULT_MAX_DELIVERIES,
        dead_letter: AnyKey | None = None,
        backoff: Duration = DEFAULT_BACKOFF_SECONDS,
        start_id: EntryId = "0",
        headers: Iterable[str] = (),
    ) -> Consumer[Any]:
        """Return a consumer of `stream`, without any I/O. Use it in a `with` block.

        Args:
            stream: The stream's key. With a typed key, fields are decoded to its type.
            group: The consumer group. Each entry is processed by one of its consumers.
            claim_after: How long an entry has no heartbeat before another consumer claims it, in
                seconds or as a `timedelta`. Use one value for the whole group.
            max_deliveries: How often an entry is delivered before it is dead-lettered.
            dead_letter: The stream for failed and malformed entries. The default is the name of
                `stream` followed by ":dead".
            backoff: The delay after the first `nack`. It doubles with each delivery, up to
                `claim_after`, and is reduced by up to half at random.
            start_id: The ID after which a new group starts: "0" for all entries, "$" for new ones.
            headers: Fields that are text headers although `xadd(headers=)` did not write them.

        Raises:
            ArgumentError: An argument has the wrong type or is out of range.
            PolicyError: The policy forbids reading `stream` in a group, or writing `dead_letter`.
        """
        options = ConsumerOptions(
            claim_after, max_deliveries, dead_letter, backoff, start_id, headers
        )
        return Consumer(GroupMember(self._core, stream, group, options))


class AsyncConsumerMethods:
    _core: ClientCore

    @overload
    def consumer(
        self,
        stream: str | bytes,
        group: str,
        *,
        claim_after: Duration = ...,
        max_deliveries: int = ...,
        dead_letter: AnyKey | None = ...,
        backoff: Duration = ...,
        start_id: EntryId = ...,
        headers: Iterable[str] = ...,
    ) -> AsyncConsumer[str]: ...
    @overload
    def consumer(
        self,
        stream: TypedKey[T],
        group: str,
        *,
        claim_after: Duration = ...,
        max_deliveries: int = ...,
        dead_letter: AnyKey | None = ...,
        backoff: Duration = ...,
        start_id: EntryId = ...,
        headers: Iterable[str] = ...,
    ) -> AsyncConsumer[T]: ...
    def consumer(
        self,
        stream: AnyKey,
        group: str,
        *,
        claim_after: Duration = DEFAULT_CLAIM_AFTER_SECONDS,
        max_deliveries: int = DEFAULT_MAX_DELIVERIES,
        dead_letter: AnyKey | None = None,
        backoff: Duration = DEFAULT_BACKOFF_SECONDS,
        start_id: EntryId = "0",
        headers: Iterable[str] = (),
    ) -> AsyncConsumer[Any]:
        """Return a consumer of `stream`, for `async with`. See `Client.consumer`."""
        options = ConsumerOptions(
            claim_after, max_deliveries, dead_letter, backoff, start_id, headers
        )
        return AsyncConsumer(GroupMember(self._core, stream, group, options))
