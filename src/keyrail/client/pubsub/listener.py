"""The caller's side of a subscription. Several threads or tasks may use it at once."""

from collections.abc import Callable, Sequence
from os import getpid
from time import monotonic
from typing import Any

from keyrail.client.core import ClientCore
from keyrail.client.pubsub.connection import get_shared_connection
from keyrail.client.pubsub.messages import Gap, Message
from keyrail.client.pubsub.subscriber import PubSubRequest, Subscriber
from keyrail.commands.base.key import AnyKey
from keyrail.errors import ClosedError, Outcome
from keyrail.transport import REPLY_TIMEOUT, ErrorValue, list_first_items


class PubSubListener:
    """`command_prefix` is "" for channels, "P" for patterns or "S" for sharded channels."""

    def __init__(self, core: ClientCore, command_prefix: str) -> None:
        connection = get_shared_connection(core.router, core.asynchronous, command_prefix)
        self._subscriber = Subscriber(core, command_prefix, connection)
        self._inbox = self._subscriber.inbox
        self._core = core
        self._runtime = core.runtime
        self._is_sharded = command_prefix == "S"
        self._pid = getpid()

    @property
    def last_error(self) -> ErrorValue | None:
        """The latest connection error, or None if the subscription has been restored since."""
        return self._subscriber.last_error

    @property
    def is_connected(self) -> bool:
        subscriber = self._subscriber
        return bool(subscriber.topics) and not (subscriber.last_error or subscriber.is_closed)

    async def get_message(self, deadline: float) -> Message[Any] | Gap | None:
        """Return the next message or gap, or None at `deadline` or once the listener is closed."""
        inbox, subscriber = self._inbox, self._subscriber
        if self._pid != getpid():  # the queue is a copy of the parent's
            self._require_same_runtime()
        while not subscriber.is_closed:
            if inbox.items and (item := inbox.pop_item()) is not None:
                return item
            self._require_same_runtime()
            if monotonic() < deadline and subscriber.terminal_error is None:
                await inbox.waiters.wait(self._runtime, subscriber.is_readable, deadline)
                continue
            if self.is_connected:
                await subscriber.connection.wait_for_poll()  # the socket may hold a message
            if not await self._wait_until(inbox.items.__len__, deadline):
                break
        return None

    async def add_topics(self, names: Sequence[AnyKey]) -> None:
        """Subscribe to `names`, and wait for the server's confirmation."""
        if not names:
            return
        subscriber = self._subscriber
        if self._is_sharded:  # repeating a subscribed channel makes a second slot an error
            topics = list_first_items(subscriber.topics.values(), 1)
            names = [*(topic.original for topic in topics), *names]
        await self._send_request(subscriber.build_request(subscriber.subscribe_spec, names))

    async def remove_topics(self, names: Sequence[AnyKey]) -> None:
        """Unsubscribe from `names`, and wait for the server's confirmation."""
        if names:
            subscriber = self._subscriber
            await self._send_request(subscriber.build_request(subscriber.unsubscribe_spec, names))

    def require_open(self) -> None:
        if self._subscriber.is_closed:
            raise ClosedError("the subscription is closed", outcome=Outcome.NOT_RUN)

    def close(self) -> None:
        """Discard unread messages and unsubscribe. It is safe from any thread or a finalizer."""
        self._subscriber.is_closed = True
        self._inbox.items.clear()
        if self._pid == getpid():
            self._runtime.call_soon_threadsafe(self._notify_closed)

    async def close_and_wait(self) -> None:
        """Close, and wait until the reader has sent UNSUBSCRIBE or closed the connection."""
        self.close()
        if self._core.runtime is self._runtime:
            self._notify_closed()
            await self._subscriber.connection.wait_for_poll()

    def _notify_closed(self) -> None:
        self._inbox.waiters.notify_all()
        self._subscriber.connection.notify_closed(self._subscriber)

    async def _send_request(self, request: PubSubRequest) -> None:
        self._require_same_runtime()
        self.require_open()
        subscriber = self._subscriber
        try:
            if subscriber.terminal_error is None:
                subscriber.requests.append(request)
                subscriber.connection.notify(subscriber)
            await self._wait_until(lambda: request.is_done, self._core.router.get_deadline())
        finally:
            request.has_waiter = False
        self.require_open()
        if request.is_done:
            request.call.result()
            return
        outcome = Outcome.UNKNOWN if request.was_sent else Outcome.NOT_RUN
        error = (self.last_error or REPLY_TIMEOUT).with_outcome(outcome)
        call = request.call
        raise error.to_exception(call.spec.name, call.address, call.args[1:])

    def _require_same_runtime(self) -> None:
        if self._core.runtime is not self._runtime:
            reason = (
                "a subscription is usable only in the process and the event loop that opened it"
            )
            raise ClosedError(reason, outcome=Outcome.NOT_RUN)

    async def _wait_until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Return whether `condition` became true before `deadline` and before `close`."""
        subscriber = self._subscriber

        def is_done() -> object:
            return condition() or subscriber.is_closed or subscriber.terminal_error

        while not subscriber.is_closed:
            if condition():
                return True
            if (error := subscriber.terminal_error) is not None:
                raise error.to_exception(subscriber.subscribe_spec.name, self._core.router.name)
            if monotonic() >= deadline:
                await self._runtime.sleep(0)  # a caller that polls must let the reader run
                break
            await self._inbox.waiters.wait(self._runtime, is_done, deadline)
        return False
