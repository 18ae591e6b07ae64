"""The state of one subscription that its callers and its connection's reader share.

Callers only append to `requests`, clear a request's `has_waiter`, read the inbox and set
`is_closed`. Everything else is written by the reader of `connection`, so no lock is needed.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.client.core import ClientCore
from keyrail.client.pubsub.messages import Inbox, Topic, build_topic
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey
from keyrail.errors import ArgumentError, UnsupportedError
from keyrail.transport import Call, ErrorValue, convert_unsupported


class PubSubRequest:
    """A request to add or remove `topics`, which are keyed by their full names on the server."""

    def __init__(self, call: Call[Any], topics: dict[bytes, Topic]) -> None:
        self.call = call
        self.topics = topics
        self.is_removal = "UNSUBSCRIBE" in call.spec.name
        self.is_restoration = False
        """Whether it repeats the confirmed topics after a disconnect, with no caller waiting."""
        self.was_sent = False
        self.is_done = False
        self.has_waiter = True


class SubscriberOwner(Protocol):
    """The connection that serves a subscriber."""

    def notify(self, subscriber: "Subscriber") -> None:
        """Process the requests of `subscriber`."""

    def notify_closed(self, subscriber: "Subscriber") -> None:
        """Release the topics of `subscriber`, which is closed."""

    async def wait_for_poll(self) -> None:
        """Wait until earlier notifications and the data that has arrived are processed."""


class Subscriber:
    """`command_prefix` is "" for channels, "P" for patterns or "S" for sharded channels."""

    def __init__(self, core: ClientCore, command_prefix: str, connection: SubscriberOwner) -> None:
        self.subscribe_spec = COMMAND_SPECS[f"{command_prefix}SUBSCRIBE"]
        self.unsubscribe_spec = COMMAND_SPECS[f"{command_prefix}UNSUBSCRIBE"]
        self.connection = connection
        self.inbox = Inbox(core.guard.scope)
        self.topics: dict[bytes, Topic] = {}
        """The confirmed topics. They are kept during a disconnect."""
        self.requests: deque[PubSubRequest] = deque()
        """The first is the only one that can be in flight."""
        self.is_closed = False
        self.last_error: ErrorValue | None = None
        """The latest connection error, or None if the server has confirmed a request since."""
        self.terminal_error: ErrorValue | None = None
        """Set when the reader has ended for good, as it does when the client is closed."""
        self._gap_reason = ""
        self._core = core

    def is_readable(self) -> object:
        """Return whether a read would end without waiting."""
        return self.inbox.items or self.is_closed or self.terminal_error

    def build_request(self, spec: CommandSpec, names: Sequence[AnyKey]) -> PubSubRequest:
        """Return a request for `names`. Raise PolicyError, ArgumentError or UnsupportedError."""
        call = self._core.guard.prepare_call(Command(spec, names, bool))
        call.address = self._core.router.name
        full_names = [name.encode(errors="surrogateescape") for name in call.args[1:]]
        topics = list(map(build_topic, names))
        if any(topic.is_server_channel for topic in topics):
            self._check_server_channels(spec)
        return PubSubRequest(call, dict(zip(full_names, topics, strict=True)))

    def get_next_request(self) -> PubSubRequest | None:
        """Return the oldest request that a caller still waits for."""
        while self.requests and not self.requests[0].has_waiter:
            self.requests.popleft()
        return self.requests[0] if self.requests else None

    def get_initial_request(self) -> PubSubRequest | None:
        """Return the first request for a new connection. Raises PolicyError if a permit expired."""
        while (request := self.get_next_request()) is not None and request.is_removal:
            for name in request.topics:  # the new connection is not subscribed to them
                self.topics.pop(name, None)
            self.complete_request(request, True)
        if not self.topics:
            return request
        names = [topic.original for topic in self.topics.values()]
        request = self.build_request(self.subscribe_spec, names)
        request.is_restoration = True
        return request

    def confirm_topics(self, request: PubSubRequest) -> None:
        self.topics.update(request.topics)
        self.last_error = None
        if request.is_restoration:
            self.inbox.add_gap(self._gap_reason)
        else:
            self.complete_request(request, True)

    def complete_request(self, request: PubSubRequest, reply: Any) -> None:
        """Give `reply` to the caller that waits for `request`, the oldest request."""
        self.requests.popleft()
        request.call.reply = reply
        if type(reply) is ErrorValue:
            request.call.reply = convert_unsupported(request.call)
        request.is_done = True
        self.inbox.waiters.notify_all()

    def record_disconnect(self, error: ErrorValue) -> None:
        if self.last_error is None:
            self._gap_reason = error.to_exception(None, "", list(self.topics)).reason
        self.last_error = error

    def report_permanent_error(self, error: ErrorValue) -> None:
        """Raise `error` from the waiting requests and, if any topic is affected, from one read."""
        while (request := self.get_next_request()) is not None:
            self.complete_request(request, error)
        if self.topics:
            command, address = self.subscribe_spec.name, self._core.router.name
            self.inbox.add_error(error.to_exception(command, address, list(self.topics)))

    def terminate(self, error: ErrorValue) -> None:
        self.terminal_error = self.last_error = error
        self.inbox.waiters.notify_all()

    def _check_server_channels(self, spec: CommandSpec) -> None:
        """Reject keyspace notifications with SSUBSCRIBE or on a Cluster, which omit events."""
        if self.subscribe_spec is COMMAND_SPECS["SSUBSCRIBE"]:
            reason = "keyspace notifications are not sharded; use subscribe or psubscribe"
            self._core.guard.refuse(spec, reason, ArgumentError)
        if self._core.router.settings.target.topology == "cluster":
            reason = (
                "each Cluster node sends keyspace notifications for its own keys only; subscribe "
                "through a redis:// client for each address in admin_by_primary()"
            )
            self._core.guard.refuse(spec, reason, UnsupportedError)
