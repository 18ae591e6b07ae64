"""The messages of a subscription, and the queue that holds them until they are read."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from keyrail.client.policy.notifications import is_server_channel, localize_notification
from keyrail.commands.base.key import AnyKey, get_key_codec, get_key_name
from keyrail.commands.base.scope import Scope, decode_name
from keyrail.errors import DecodeError, Error
from keyrail.serialization.codecs import TEXT
from keyrail.signals import reraise_if_signalled
from keyrail.transport import WaiterSet

T_co = TypeVar("T_co", covariant=True)

MAX_UNREAD_BYTES = 32 * 1024 * 1024
"""The limit of one subscription's queue."""
MIN_UNREAD_BYTES = 1024 * 1024
"""A queue may always grow to this size. A larger one is backlogged."""
MAX_BACKLOG_BYTES = 1024 * 1024 * 1024
"""The backlogged queues of one connection are each limited to an equal share of this."""

_MESSAGE_OVERHEAD_BYTES = 128  # the approximate memory use of a message without its data

Push = list[bytes]
"""A message from the server: its type, the subscribed name, a pattern's channel, and the data."""


class Message(msgspec.Struct, Generic[T_co], frozen=True, gc=False):
    """A published message.

    Attributes:
        channel: The channel's name, without the namespace.
        data: The payload, as text or as the type of the subscribed key.
        pattern: The pattern that matched, for a `psubscribe` subscription. Otherwise None.
    """

    channel: str
    data: T_co
    pattern: str | None = None


class Gap(msgspec.Struct, frozen=True):
    """Marks a point in a subscription at which messages may have been lost.

    Every message that is published after the `Gap` is received will be delivered, so this is the
    time to reload any state that the messages update.

    Attributes:
        reason: The cause, such as a lost connection.
    """

    reason: str


class Topic(NamedTuple):
    """A subscribed channel or pattern. `original` is the name or typed key that the user passed."""

    original: AnyKey
    name: str
    decode: Callable[[bytes], Any]
    is_server_channel: bool
    """Whether the server itself publishes to it, as for keyspace notifications."""


def build_topic(channel_key: AnyKey) -> Topic:
    name, codec = get_key_name(channel_key), get_key_codec(channel_key)
    is_from_server = is_server_channel(name)
    # The data of a notification can be a key, which need not be UTF-8.
    decode = decode_name if is_from_server and codec is TEXT else codec.decode
    return Topic(channel_key, name, decode, is_from_server)


def compute_queued_bytes(pushes: list[Push]) -> int:
    return sum([len(push[-1]) for push in pushes]) + _MESSAGE_OVERHEAD_BYTES * len(pushes)


class Inbox:
    """The unread messages, gaps and errors of one subscription, in order.

    The connection's reader adds items, and any number of callers remove them. A message is decoded
    by the caller that removes it, so a slow codec delays no other subscription, and subscriptions
    to one channel share the undecoded data.
    """

    def __init__(self, scope: Scope) -> None:
        self.items: deque[tuple[Topic | None, int, Any]] = deque()
        """Each is a topic, `_added_bytes` when it was added, and a push. A gap or an error has no
        topic. The first item therefore gives the unread size, and callers update no counter.
        """
        self.waiters = WaiterSet()
        self._scope = scope
        self._added_bytes = 0

    def add_messages(
        self, topic: Topic, pushes: list[Push], size_bytes: int, backlogged_inboxes: "set[Inbox]"
    ) -> None:
        """Queue `pushes`, or a gap if the queue is full. Update `backlogged_inboxes`."""
        if topic.is_server_channel and self._scope.prefix:
            pushes = [push for push in pushes if localize_notification(self._scope, *push[-2:])]
            if not (size_bytes := compute_queued_bytes(pushes)):
                return
        items, offset = self.items, self._added_bytes
        try:
            unread_bytes = offset - items[0][1] if items else 0
        except IndexError:  # a caller has just removed the last item
            unread_bytes = 0
        max_bytes = MAX_UNREAD_BYTES
        if unread_bytes > MIN_UNREAD_BYTES:
            backlogged_inboxes.add(self)
            max_bytes = min(max_bytes, MAX_BACKLOG_BYTES // len(backlogged_inboxes))
        elif backlogged_inboxes:
            backlogged_inboxes.discard(self)
        if unread_bytes > max_bytes:
            self.add_gap(f"over {max(max_bytes, MIN_UNREAD_BYTES):,} bytes of messages were unread")
            return
        self._added_bytes += size_bytes
        if len(pushes) == 1:
            items.append((topic, offset, pushes[0]))
        else:
            items.extend(zip(repeat(topic), repeat(offset), pushes))
        self.waiters.notify_all()

    def add_gap(self, reason: str) -> None:
        self._add_unless_repeated(Gap(reason))

    def add_error(self, error: Error) -> None:
        """Make one read raise `error`."""
        self._add_unless_repeated(error)

    def pop_item(self) -> Message[Any] | Gap | None:
        """Return the oldest item, or None. Raise a queued error, or DecodeError."""
        try:
            try:
                topic, _, item = self.items.popleft()
            except IndexError:
                return None
            if topic is not None:
                item = self._decode_message(topic, item)
        except BaseException:  # from a signal handler, so the message may be lost
            self.items.appendleft((None, self._added_bytes, Gap("a read was interrupted")))
            raise
        if isinstance(item, Error):
            raise item
        return item  # type: ignore[no-any-return]

    def _add_unless_repeated(self, item: Gap | Error) -> None:
        with suppress(IndexError):
            if type(self.items[-1][2]) is type(item):
                return
        self.items.append((None, self._added_bytes, item))
        self.waiters.notify_all()

    def _decode_message(self, topic: Topic, push: Push) -> Message[Any] | DecodeError:
        _, name, decode, is_from_server = topic
        payload, channel = push[-1], None
        if is_from_server and self._scope.prefix:
            channel, payload = localize_notification(self._scope, *push[-2:]) or (None, payload)
        try:
            data = decode(payload)
        except Exception as error:  # a codec's own error may quote the message
            reraise_if_signalled(error)
            return DecodeError("the message payload cannot be decoded with the channel's codec")
        if len(push) == 3:
            return Message(name, data)
        return Message(channel or self._scope.strip_namespace(push[2]), data, name)
