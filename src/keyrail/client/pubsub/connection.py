"""A connection that many subscriptions share, and the background job that reads it.

A client has one for channels, one for patterns and one for sharded channels, in each process or
event loop, and on a Cluster for each node. It is open only while it has subscribers.

Only the reader touches the socket and the state below. A caller changes its own `Subscriber`, puts
that in the reader's mailbox, and wakes the reader. The reader never waits for a caller and runs no
application code, so a slow subscription only fills its own queue. A subscriber is in one state:

    new       its next request selects the node; on a Cluster it may move to another connection
    attached  it receives messages, and has at most one request in flight
    deferred  it lost its connection or was refused, and becomes new again after a backoff

A new subscriber that has confirmed topics first resubscribes to them. Its `Gap` is queued only when
the server has confirmed that. A consumer that reloads its state on a `Gap`, and then applies the
messages after it, therefore misses no update.
"""

from collections import deque
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from keyrail.client.on_demand_job import OnDemandJob
from keyrail.client.pubsub.channels import SLOT_MOVED, ChannelTable
from keyrail.client.pubsub.subscriber import PubSubRequest, Subscriber
from keyrail.errors import ClosedError, CrossSlotError, DeadlineExceeded, Error, Outcome
from keyrail.transport import (
    ErrorValue,
    Node,
    OneShotEvent,
    PushConnection,
    Router,
    TransportError,
    WaiterSet,
    build_internal_call,
    get_backoff_delay,
)

_MAX_SUBSCRIBERS_PER_CYCLE = 500  # messages are read between the cycles of a mass resubscription
_MAX_REPLIES_PER_POLL = 1000
_MAX_POLL_WAIT_SECONDS = 0.25
_CLIENT_CLOSED = ErrorValue(ClosedError, Outcome.NOT_RUN, "the client is closed")
_READER_ENDED = ErrorValue(ClosedError, Outcome.NOT_RUN, "the subscription's reader has ended")


class SharedConnection:
    """`node_name` is "" outside a Cluster. In a Cluster, the connection for "" only routes."""

    def __init__(
        self, router: Router, is_asynchronous: bool, command_prefix: str, node_name: str
    ) -> None:
        self._is_asynchronous = is_asynchronous
        self._router = router
        self._runtime = router.get_runtime()
        self._command_prefix = command_prefix
        self._node_name = node_name
        self._is_cluster = router.settings.target.topology == "cluster"
        self._mailbox: deque[Subscriber] = deque()
        self._poll_events: deque[OneShotEvent] = deque()
        self._mailbox_waiters = WaiterSet()
        self._job = OnDemandJob(self._runtime, self._has_work, self._run_cycle)
        self._subscribers: set[Subscriber] = set()
        self._attached: set[Subscriber] = set()
        self._awaiting_reply: set[Subscriber] = set()
        self._deferred: set[Subscriber] = set()
        self._push_connection: PushConnection | None = None  # set while connecting, too
        self._channels: ChannelTable | None = None
        self._last_error: ErrorValue | None = None
        self._failure_count = 0
        self._retry_at = 0.0

    def notify(self, subscriber: Subscriber) -> None:
        self._mailbox.append(subscriber)
        self._job.start()
        self._wake_reader()

    def notify_closed(self, subscriber: Subscriber) -> None:
        if subscriber in self._subscribers:  # so the reader is running, and no thread is started
            self.notify(subscriber)

    async def wait_for_poll(self) -> None:
        if self._channels is not None:
            self._poll_events.append(event := self._runtime.create_event())
            self._wake_reader()
            if self._channels is not None:  # otherwise the reader may have ended
                await event.wait(monotonic() + _MAX_POLL_WAIT_SECONDS)

    def _wake_reader(self) -> None:
        if (channels := self._channels) is not None:
            channels.push_connection.wake()
        else:
            self._mailbox_waiters.notify_all()

    def _has_work(self) -> bool:
        return bool(self._subscribers or self._mailbox)

    async def _run_cycle(self) -> None:
        poll_events = [self._poll_events.popleft() for _ in range(len(self._poll_events))]
        try:
            try:
                await self._process_mailbox()
                if self._has_work():
                    await self._read_replies(is_polling=bool(poll_events))
            except TransportError as error:
                self._handle_disconnect(error.value)
            if not self._subscribers:
                self._disconnect()
        except GeneratorExit:  # the event loop is being garbage collected
            raise
        except BaseException:
            self._terminate(_CLIENT_CLOSED if self._router.closed else _READER_ENDED)
            raise
        for event in poll_events:
            event.set()

    async def _process_mailbox(self) -> None:
        if self._deferred and monotonic() >= self._retry_at:
            self._mailbox.extend(self._deferred)
            self._deferred.clear()
        for _ in range(min(len(self._mailbox), _MAX_SUBSCRIBERS_PER_CYCLE)):
            if (subscriber := self._mailbox.popleft()).connection is self:
                await self._process_subscriber(subscriber)

    async def _process_subscriber(self, subscriber: Subscriber) -> None:
        self._subscribers.add(subscriber)  # before `is_closed` is read; see `notify_closed`
        if subscriber.is_closed:
            self._remove_subscriber(subscriber)
        elif subscriber in self._awaiting_reply or subscriber in self._deferred:
            return
        elif subscriber not in self._attached:
            await self._attach_subscriber(subscriber)
        elif (request := subscriber.get_next_request()) is not None:
            self._send_request(subscriber, request)
        elif not subscriber.topics:
            self._remove_subscriber(subscriber)

    async def _read_replies(self, is_polling: bool) -> None:
        deadline = self._retry_at if self._deferred else inf
        if (channels := self._channels) is None:
            if self._deferred:
                await self._mailbox_waiters.wait(self._runtime, self._mailbox.__len__, deadline)
            return
        if is_polling or self._mailbox or self._poll_events:
            deadline = 0.0
        reply_count = 0
        while replies := await channels.push_connection.receive(deadline):
            channels.handle_replies(replies)
            reply_count += len(replies)
            if not is_polling or reply_count >= _MAX_REPLIES_PER_POLL:
                break
        if self._is_asynchronous:  # buffered data would otherwise keep other tasks from running
            await self._runtime.sleep(0)

    async def _attach_subscriber(self, subscriber: Subscriber) -> None:
        try:
            request = subscriber.get_initial_request()
        except Error as error:
            self._refuse_subscriber(
                subscriber, ErrorValue(type(error), error.outcome, error.reason)
            )
            return
        if request is None:
            self._remove_subscriber(subscriber)
        elif self._channels is None and self._last_error and monotonic() < self._retry_at:
            self._defer_subscriber(subscriber, self._last_error)
        elif await self._select_node(subscriber, request):
            self._attached.add(subscriber)
            self._send_request(subscriber, request)

    async def _select_node(self, subscriber: Subscriber, request: PubSubRequest) -> bool:
        """Connect and return True if `request` belongs on this connection."""
        if self._channels is not None and not self._is_cluster:
            return True
        deadline = monotonic() + self._router.settings.timeout
        try:
            node = await self._router.route_call(request.call, deadline)
        except TransportError as error:
            if error.value.error_class is CrossSlotError:
                subscriber.complete_request(request, error.value)
                self._mailbox.append(subscriber)
            elif self._channels is not None:  # the other subscribers are not affected
                self._defer_subscriber(subscriber, error.value)
            else:
                raise
            return False
        if self._is_cluster and node.name != self._node_name:
            self._remove_subscriber(subscriber)
            connection = get_shared_connection(
                self._router, self._is_asynchronous, self._command_prefix, node.name
            )
            subscriber.connection = connection
            connection.notify(subscriber)
            return False
        if self._channels is None:
            await self._connect(node, deadline)
        return True

    async def _connect(self, node: Node, deadline: float) -> None:
        timeout = self._router.settings.timeout
        connection = PushConnection(node, ping_interval=timeout, reply_timeout=timeout)
        self._push_connection = connection
        await connection.open(deadline)
        connection.enable_wake()
        on_slot_moved = partial(self._defer_subscriber, error=SLOT_MOVED)
        self._channels = ChannelTable(connection, self._command_prefix, on_slot_moved)

    def _send_request(self, subscriber: Subscriber, request: PubSubRequest) -> None:
        assert self._channels is not None
        self._awaiting_reply.add(subscriber)
        request.was_sent = True
        send = self._channels.unsubscribe if request.is_removal else self._channels.subscribe
        send(subscriber, request, partial(self._handle_reply, subscriber, request))

    def _handle_reply(self, subscriber: Subscriber, request: PubSubRequest, reply: Any) -> None:
        assert self._channels is not None
        self._awaiting_reply.discard(subscriber)
        self._mailbox.append(subscriber)  # for its next request, or to remove it if it is closed
        if request.is_removal:
            subscriber.complete_request(request, True)
        elif type(reply) is not ErrorValue:
            self._last_error, self._failure_count = None, 0
            subscriber.confirm_topics(request)
        elif reply.is_transient:
            self._router.report_error(self._channels.push_connection.node, request.call, reply)
            self._channels.remove_subscriber(subscriber)
            self._defer_subscriber(subscriber, reply)
        elif request.is_restoration:
            self._refuse_subscriber(subscriber, reply)
        else:
            subscriber.complete_request(request, reply)

    def _refuse_subscriber(self, subscriber: Subscriber, error: ErrorValue) -> None:
        self._defer_subscriber(subscriber, error)
        subscriber.report_permanent_error(error)

    def _defer_subscriber(self, subscriber: Subscriber, error: ErrorValue) -> None:
        if not self._deferred and monotonic() >= self._retry_at:
            self._schedule_retry()
        subscriber.record_disconnect(error)
        self._attached.discard(subscriber)
        self._deferred.add(subscriber)

    def _schedule_retry(self) -> None:
        delay = get_backoff_delay(self._failure_count) if self._failure_count else 0.0
        self._retry_at = monotonic() + delay
        self._failure_count += 1

    def _remove_subscriber(self, subscriber: Subscriber) -> None:
        for subscribers in (self._subscribers, self._attached, self._deferred):
            subscribers.discard(subscriber)
        if subscriber.is_closed and self._channels is not None:
            self._channels.remove_subscriber(subscriber)

    def _handle_disconnect(self, error: ErrorValue) -> None:
        """Close the connection, and defer every subscriber."""
        if self._router.closed:
            self._terminate(_CLIENT_CLOSED)
            return
        if self._push_connection is not None:
            ping = build_internal_call("PING")
            self._router.report_error(self._push_connection.node, ping, error)
        self._disconnect()
        self._last_error = error
        self._schedule_retry()
        self._deferred.update(self._subscribers)
        is_permanent = not (error.is_transient or error.error_class is DeadlineExceeded)
        for subscriber in self._subscribers:
            subscriber.record_disconnect(error)
            if is_permanent:
                subscriber.report_permanent_error(error)

    def _disconnect(self) -> None:
        if self._push_connection is not None:
            self._push_connection.close()
        self._push_connection = self._channels = None
        self._attached.clear()
        self._awaiting_reply.clear()
        while self._poll_events:
            self._poll_events.popleft().set()

    def _terminate(self, error: ErrorValue) -> None:
        self._disconnect()
        while self._mailbox:
            self._subscribers.add(self._mailbox.popleft())
        self._deferred.clear()
        while self._subscribers:
            if (subscriber := self._subscribers.pop()).connection is self:
                subscriber.terminate(error)


# A connection references its runtime, so the runtime's ID is not reused while the entry exists.
_connections: "WeakValueDictionary[tuple[int, str, str], SharedConnection]" = WeakValueDictionary()


def get_shared_connection(
    router: Router, is_asynchronous: bool, command_prefix: str, node_name: str = ""
) -> SharedConnection:
    """Return the connection of `router` for the caller's process or event loop."""
    key = (id(router.get_runtime()), command_prefix, node_name)
    return _connections.get(key) or _connections.setdefault(
        key, SharedConnection(router, is_asynchronous, command_prefix, node_name)
    )
