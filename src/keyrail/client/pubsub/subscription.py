"""The public subscription classes, and the client methods that create them."""

import weakref
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from math import inf
from time import monotonic
from typing import Any, Generic, Self, overload

from keyrail.client.core import ClientCore
from keyrail.client.pubsub.listener import PubSubListener
from keyrail.client.pubsub.messages import Gap, Message
from keyrail.commands.base.arguments import to_list
from keyrail.commands.base.durations import Duration, to_seconds_or_zero
from keyrail.commands.base.key import AnyKey, KeyOf, T, TypedKey
from keyrail.transport import run_sync


class _BaseSubscription(Generic[T]):
    def __init__(self, core: ClientCore, command_prefix: str, names: Sequence[AnyKey]) -> None:
        self._listener = PubSubListener(core, command_prefix)
        self._initial_names = _flatten_names(names)
        weakref.finalize(self, self._listener.close).atexit = False

    @property
    def connected(self) -> bool:
        """Whether the server has confirmed the subscription, and no failure is known since."""
        return self._listener.is_connected

    async def _subscribe_initial_names(self) -> None:
        await self._listener.add_topics(self._initial_names)
        self._initial_names = []

    async def _open_subscription(self) -> Self:
        try:
            await self._subscribe_initial_names()
        except BaseException:
            self._listener.close()
            raise
        return self

    async def _get_message(self, timeout: Duration | None) -> Message[T] | Gap | None:
        deadline = inf if timeout is None else monotonic() + to_seconds_or_zero(timeout, "timeout")
        if self._initial_names:
            await self._subscribe_initial_names()
        item = await self._listener.get_message(deadline)
        self._listener.require_open()
        return item


def _flatten_names(names: Sequence[AnyKey]) -> list[AnyKey]:
    return [name for argument in names for name in to_list(argument)]


class Subscription(_BaseSubscription[T]):
    """A subscription to channels or patterns, from `subscribe`, `psubscribe` or `ssubscribe`.

    It yields each `Message` in order, and a `Gap` wherever messages may have been lost. After a
    disconnect it reconnects and resubscribes. Threads may share it.

    Example:
        >>> with db.subscribe("news") as subscription:
        ...     for item in subscription:
        ...         reload() if isinstance(item, keyrail.Gap) else apply(item.data)
    """

    def __init__(self, core: ClientCore, command_prefix: str, names: Sequence[AnyKey]) -> None:
        super().__init__(core, command_prefix, names)
        run_sync(self._open_subscription())

    def get(self, timeout: Duration | None = None) -> Message[T] | Gap | None:
        """Wait for the next message. A lost connection is reported as a `Gap`, not raised.

        Args:
            timeout: The maximum wait, in seconds or as a `timedelta`. None waits indefinitely,
                and 0 returns only what has already arrived.

        Returns:
            A `Message` or a `Gap`, or None if `timeout` expired.

        Raises:
            DecodeError: One message could not be decoded. The subscription continues.
            AuthError: The server rejected the credentials on reconnection.
            ServerError: The server refused to restore the subscription.
            ClosedError: The subscription or its client is closed.
        """
        return run_sync(self._get_message(timeout))

    def add(self, *names: KeyOf[T]) -> None:
        """Subscribe to more channels, or more patterns, and wait for the server's confirmation."""
        run_sync(self._listener.add_topics(_flatten_names(names)))

    def remove(self, *names: KeyOf[T]) -> None:
        """Unsubscribe from `names`. Messages that have already arrived are still delivered."""
        run_sync(self._listener.remove_topics(_flatten_names(names)))

    def close(self) -> None:
        """Unsubscribe and discard unread messages. Any iteration over it ends."""
        run_sync(self._listener.close_and_wait())

    def __iter__(self) -> Iterator[Message[T] | Gap]:
        return self

    def __next__(self) -> Message[T] | Gap:
        if (item := run_sync(self._listener.get_message(inf))) is None:
            raise StopIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscription(_BaseSubscription[T]):
    """The asyncio version of `Subscription`. It starts when awaited, entered or first read."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self._open_subscription().__await__()

    async def get(self, timeout: Duration | None = None) -> Message[T] | Gap | None:
        """Wait for the next message, as `Subscription.get` does. Cancellation loses no message."""
        return await self._get_message(timeout)

    async def add(self, *names: KeyOf[T]) -> None:
        """Subscribe to more channels, or more patterns, and wait for the server's confirmation."""
        await self._subscribe_initial_names()
        await self._listener.add_topics(_flatten_names(names))

    async def remove(self, *names: KeyOf[T]) -> None:
        """Unsubscribe from `names`. Messages that have already arrived are still delivered."""
        await self._subscribe_initial_names()
        await self._listener.remove_topics(_flatten_names(names))

    async def aclose(self) -> None:
        """Unsubscribe and discard unread messages. Any iteration over it ends."""
        await self._listener.close_and_wait()

    def __aiter__(self) -> AsyncIterator[Message[T] | Gap]:
        return self

    async def __anext__(self) -> Message[T] | Gap:
        if self._initial_names:
            await self._subscribe_initial_names()
        if (item := await self._listener.get_message(inf)) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        return await self._open_subscription()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class SubscribeMethods:
    _core: ClientCore

    @overload
    def subscribe(self, *channels: str | bytes) -> Subscription[str]: ...
    @overload
    def subscribe(self, *channels: TypedKey[T]) -> Subscription[T]: ...
    def subscribe(self, *channels: AnyKey) -> Subscription[Any]:
        """Subscribe to `channels`. Every message published after this returns is delivered.

        Args:
            *channels: Channel names. With typed keys, messages are decoded to the key's type.

        Returns:
            A `Subscription`, which has its own queue and shares a connection with the client's
            other subscriptions. Close it, or use it in a `with` block.

        Raises:
            PolicyError: A channel is outside `Policy.allow_prefixes`.
            Error: The server could not be reached, or refused the subscription.
        """
        return Subscription(self._core, "", channels)

    @overload
    def psubscribe(self, *patterns: str | bytes) -> Subscription[str]: ...
    @overload
    def psubscribe(self, *patterns: TypedKey[T]) -> Subscription[T]: ...
    def psubscribe(self, *patterns: AnyKey) -> Subscription[Any]:
        """Subscribe to the channels that match the glob `patterns`. See `subscribe`."""
        return Subscription(self._core, "P", patterns)

    @overload
    def ssubscribe(self, *channels: str | bytes) -> Subscription[str]: ...
    @overload
    def ssubscribe(self, *channels: TypedKey[T]) -> Subscription[T]: ...
    def ssubscribe(self, *channels: AnyKey) -> Subscription[Any]:
        """Subscribe to sharded `channels`, which must share a Cluster slot. See `subscribe`."""
        return Subscription(self._core, "S", channels)


class AsyncSubscribeMethods:
    _core: ClientCore

    @overload
    def subscribe(self, *channels: str | bytes) -> AsyncSubscription[str]: ...
    @overload
    def subscribe(self, *channels: TypedKey[T]) -> AsyncSubscription[T]: ...
    def subscribe(self, *channels: AnyKey) -> AsyncSubscription[Any]:
        """Return a subscription to `channels`, which starts when it is awaited or entered."""
        return AsyncSubscription(self._core, "", channels)

    @overload
    def psubscribe(self, *patterns: str | bytes) -> AsyncSubscription[str]: ...
    @overload
    def psubscribe(self, *patterns: TypedKey[T]) -> AsyncSubscription[T]: ...
    def psubscribe(self, *patterns: AnyKey) -> AsyncSubscription[Any]:
        """Subscribe to the channels that match the glob `patterns`. See `subscribe`."""
        return AsyncSubscription(self._core, "P", patterns)

    @overload
    def ssubscribe(self, *channels: str | bytes) -> AsyncSubscription[str]: ...
    @overload
    def ssubscribe(self, *channels: TypedKey[T]) -> AsyncSubscription[T]: ...
    def ssubscribe(self, *channels: AnyKey) -> AsyncSubscription[Any]:
        """Subscribe to sharded `channels`, which must share a Cluster slot. See `subscribe`."""
        return AsyncSubscription(self._core, "S", channels)
