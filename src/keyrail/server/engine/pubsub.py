"""Pub/sub subscriptions and message delivery."""

from keyrail.server.algorithms import glob
from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.session_state import SessionState
from keyrail.server.protocol.replies import PushMessage, encode_reply


class SubscriptionTable:
    """All subscriptions of one type: channels, patterns or shard channels."""

    def __init__(self) -> None:
        self.subscribers: dict[bytes, dict[SessionState, None]] = {}
        self._names_by_session: dict[SessionState, dict[bytes, None]] = {}

    def get_names(self, session: SessionState) -> list[bytes]:
        return list(self._names_by_session.get(session, ()))

    def count_subscriptions(self, session: SessionState) -> int:
        return len(self._names_by_session.get(session, ()))

    def subscribe(self, session: SessionState, name: bytes) -> None:
        names = self._names_by_session.setdefault(session, {})
        if name not in names:
            names[name] = self.subscribers.setdefault(name, {})[session] = None
            session.subscription_count += 1
            session.request_slow_path()

    def unsubscribe(self, session: SessionState, name: bytes) -> None:
        if name in self._names_by_session.get(session, ()):
            del self._names_by_session[session][name], self.subscribers[name][session]
            session.subscription_count -= 1
            if not self._names_by_session[session]:
                del self._names_by_session[session]
            if not self.subscribers[name]:
                del self.subscribers[name]


class PatternSubscriptionTable(SubscriptionTable):
    """Compiles each pattern once, and keeps its matcher while the pattern has a subscriber."""

    def __init__(self) -> None:
        super().__init__()
        self.matchers: dict[bytes, glob.Matcher] = {}

    def subscribe(self, session: SessionState, name: bytes) -> None:
        if name not in self.matchers:
            self.matchers[name] = glob.compile_pattern(name)
        super().subscribe(session, name)

    def unsubscribe(self, session: SessionState, name: bytes) -> None:
        super().unsubscribe(session, name)
        if name not in self.subscribers:
            self.matchers.pop(name, None)

    def find_matching_patterns(self, channel: bytes) -> list[bytes]:
        return [
            pattern
            for pattern, matches_pattern in self.matchers.items()
            if matches_pattern(channel)
        ]


class PubSubBroker:
    def __init__(self, context: EngineContext) -> None:
        self.channels = SubscriptionTable()
        self.patterns = PatternSubscriptionTable()
        self.shard_channels = SubscriptionTable()
        self._context = context

    def publish(self, channel: bytes, message: bytes) -> int:
        """Send `message` to channel and pattern subscribers. Return the number of deliveries."""
        delivery_count = self._send_message(self.channels, channel, [b"message", channel, message])
        if self.patterns.matchers:
            for pattern in self.patterns.find_matching_patterns(channel):
                fields = [b"pmessage", pattern, channel, message]
                delivery_count += self._send_message(self.patterns, pattern, fields)
        return delivery_count

    def publish_to_shard(self, channel: bytes, message: bytes) -> int:
        return self._send_message(self.shard_channels, channel, [b"smessage", channel, message])

    def unsubscribe_all(self, session: SessionState) -> None:
        for table in (self.channels, self.patterns, self.shard_channels):
            for name in table.get_names(session):
                table.unsubscribe(session, name)

    def _send_message(self, table: SubscriptionTable, name: bytes, fields: list[bytes]) -> int:
        """Encode `fields` once, send them to the subscribers of `name`, and return their number."""
        sessions = tuple(table.subscribers.get(name, ()))  # a write can disconnect a subscriber
        if sessions:
            resp2_data = encode_reply(fields, False)
            resp3_data = b">" + resp2_data[1:]
            for session in sessions:
                if session is self._context.current_session:
                    session.push(PushMessage(fields))
                else:
                    session.write(resp3_data if session.resp3 else resp2_data)
        return len(sessions)
