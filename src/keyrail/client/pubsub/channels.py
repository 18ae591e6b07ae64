"""The channels of one connection to a server, and the subscribers that reference each of them.

The server answers requests in order, with one acknowledgement for each name or with one error. A
subscriber starts or stops receiving a channel exactly at the reply to its own request, so it gets
the same messages as it would on a connection of its own. For that reason SUBSCRIBE is sent even for
a channel that is already subscribed, and a removal first waits for the reply to a PING.

UNSUBSCRIBE is sent when a channel has no receiver and no SUBSCRIBE for it is in flight.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.client.pubsub.messages import Inbox, Push, Topic, compute_queued_bytes
from keyrail.client.pubsub.subscriber import PubSubRequest, Subscriber
from keyrail.errors import ConnectionFailed, Outcome, ReplyTooLarge
from keyrail.transport import (
    MALFORMED_REPLY,
    Call,
    ErrorValue,
    PushConnection,
    TransportError,
    build_internal_call,
)

ReplyHandler = Callable[[Any], None]

SLOT_MOVED = ErrorValue(
    ConnectionFailed, Outcome.UNKNOWN, "the channels' slot moved", is_transient=True
)
_MESSAGE_TYPES = (b"message", b"pmessage", b"smessage")
# Transient errors that concern one request. After any other, the connection is replaced.
_REQUEST_ERROR_CODES = ("MOVED", "ASK", "CLUSTERDOWN", "BUSY")
_get_subscribed_name = itemgetter(1)


class _SentCall:
    def __init__(self, call: Call[Any], on_reply: ReplyHandler | None) -> None:
        self.call = call
        self.on_reply = on_reply
        self.remaining_reply_count = max(1, len(call.args) - 1)


class ChannelTable:
    """It exists as long as `push_connection`. Its methods raise TransportError if that is lost.

    `on_slot_moved` receives each subscriber of a sharded channel that the server has unsubscribed.
    """

    def __init__(
        self,
        push_connection: PushConnection,
        command_prefix: str,
        on_slot_moved: Callable[[Subscriber], None],
    ) -> None:
        self.push_connection = push_connection
        self._unsubscribe_spec = COMMAND_SPECS[f"{command_prefix}UNSUBSCRIBE"]
        self._on_slot_moved = on_slot_moved
        self._receivers: dict[bytes, dict[Subscriber, Topic]] = {}
        """Has an entry, which may be empty, for each name that the server has acknowledged."""
        self._pending_counts: Counter[bytes] = Counter()
        self._sent_calls: deque[_SentCall] = deque()
        self._backlogged_inboxes: set[Inbox] = set()

    def subscribe(
        self, subscriber: Subscriber, request: PubSubRequest, on_reply: ReplyHandler
    ) -> None:
        """Send `request`. If it succeeds, `subscriber` is a receiver when `on_reply` is called."""

        def handle_reply(reply: Any) -> None:
            for name, topic in request.topics.items():
                self._pending_counts[name] -= 1
                if not self._pending_counts[name]:
                    del self._pending_counts[name]
                if type(reply) is not ErrorValue:
                    receivers = self._receivers.setdefault(name, {})
                    if not subscriber.is_closed:
                        receivers[subscriber] = topic
            on_reply(reply)
            self._unsubscribe_unused(request.topics, None)

        self._pending_counts.update(request.topics.keys())
        self._send_call(request.call, handle_reply)

    def unsubscribe(
        self, subscriber: Subscriber, request: PubSubRequest, on_reply: ReplyHandler
    ) -> None:
        """Remove the topics of `request` after the messages that were published before it."""

        def handle_pong(reply: Any) -> None:
            names = [name for name in request.topics if subscriber.topics.pop(name, None)]
            self._remove_receiver(subscriber, names)
            if not self._unsubscribe_unused(names, on_reply):
                on_reply(reply)

        self._send_call(build_internal_call("PING"), handle_pong)

    def remove_subscriber(self, subscriber: Subscriber) -> None:
        """Stop delivering to `subscriber` now. It keeps its `topics`."""
        self._backlogged_inboxes.discard(subscriber.inbox)
        self._remove_receiver(subscriber, subscriber.topics)
        self._unsubscribe_unused(subscriber.topics, None)

    def handle_replies(self, replies: list[Any]) -> None:
        pushes: list[Push] = []
        for reply in replies:
            if isinstance(reply, list) and reply and reply[0] in _MESSAGE_TYPES:
                pushes.append(reply)
                continue
            self._deliver_messages(pushes)
            pushes = []
            if type(reply) is ErrorValue and reply.error_class is ReplyTooLarge:
                self._report_oversized_message()
            else:
                self._handle_acknowledgement(reply)
        self._deliver_messages(pushes)

    def _deliver_messages(self, pushes: list[Push]) -> None:
        backlogged_inboxes = self._backlogged_inboxes
        for name, group in groupby(pushes, _get_subscribed_name):
            if receivers := self._receivers.get(name):
                size_bytes = compute_queued_bytes(run := list(group))
                for subscriber, topic in receivers.items():
                    subscriber.inbox.add_messages(topic, run, size_bytes, backlogged_inboxes)

    def _report_oversized_message(self) -> None:
        """Queue a gap for every subscriber, because the channel was discarded with the message."""
        for receivers in self._receivers.values():
            for subscriber in receivers:
                subscriber.inbox.add_gap("a message was over Policy.max_reply_bytes")

    def _handle_acknowledgement(self, reply: Any) -> None:
        """Apply `reply` to the oldest unanswered call, and complete that after its last reply."""
        sent_call = self._sent_calls[0] if self._sent_calls else None
        is_error = type(reply) is ErrorValue
        if isinstance(reply, list) and reply[:1] == [b"sunsubscribe"]:
            if sent_call is None:
                self._handle_moved_slot(reply[1])
                return
            call = sent_call.call
            expected_name = call.args[-sent_call.remaining_reply_count]
            if call.spec is not self._unsubscribe_spec or reply[1] != expected_name:
                raise TransportError(SLOT_MOVED)  # later replies could be matched wrongly
        if sent_call is None:
            raise TransportError(reply if is_error else MALFORMED_REPLY)
        if is_error and reply.is_transient and reply.code not in _REQUEST_ERROR_CODES:
            raise TransportError(reply)
        sent_call.remaining_reply_count -= 1
        if is_error or not sent_call.remaining_reply_count:
            self._sent_calls.popleft()
            if sent_call.on_reply is not None:
                sent_call.on_reply(reply)

    def _handle_moved_slot(self, name: bytes) -> None:
        for subscriber in self._receivers.pop(name, {}):
            # Its other channels have the same slot, so the server unsubscribes them too.
            self._remove_receiver(subscriber, subscriber.topics)
            self._backlogged_inboxes.discard(subscriber.inbox)
            self._on_slot_moved(subscriber)

    def _remove_receiver(self, subscriber: Subscriber, names: Iterable[bytes]) -> None:
        for name in names:
            self._receivers.get(name, {}).pop(subscriber, None)

    def _unsubscribe_unused(self, names: Iterable[bytes], on_reply: ReplyHandler | None) -> bool:
        """Unsubscribe from those of `names` that nothing references. Return whether any was."""
        unused_names = [
            name
            for name in names
            if self._receivers.get(name) == {} and name not in self._pending_counts
        ]
        if unused_names:
            for name in unused_names:
                del self._receivers[name]
            self._send_call(build_internal_call(self._unsubscribe_spec, *unused_names), on_reply)
        return bool(unused_names)

    def _send_call(self, call: Call[Any], on_reply: ReplyHandler | None) -> None:
        self._sent_calls.append(_SentCall(call, on_reply))
        self.push_connection.send(call)
