"""Invalidation messages for client-side caches (CLIENT TRACKING).

In the default mode, the server records which clients have read each key name, in any database, and
notifies them once when the key is modified. In broadcast mode, it notifies every client that has a
matching prefix, with one message for all keys that a command modified under that prefix.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable

from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.engine.session_state import SessionState, TrackingOptions
from keyrail.server.protocol.replies import PushMessage

_MIN_TRACKED_KEYS = 10_000
_BYTES_PER_KEY = 400


class InvalidationTracker(KeyspaceObserver):
    def __init__(self, context: EngineContext) -> None:
        self.sessions: dict[int, SessionState] = {}
        """The sessions that have tracking enabled, by client ID."""
        self.client_ids_by_key: OrderedDict[bytes, set[int]] = OrderedDict()
        self.client_ids_by_prefix: dict[bytes, set[int]] = {}
        self._prefix_lengths: Counter[int] = Counter()
        self._pending_broadcasts: dict[tuple[int, bytes], dict[bytes, None]] = {}
        """The modified keys for each client ID and prefix."""
        self._context = context

    def enable_tracking(self, session: SessionState, options: TrackingOptions) -> None:
        self._remove_prefixes(session)
        session.tracking = options
        session.request_slow_path()
        self.sessions[session.id] = session
        for prefix in options.prefixes:
            self.client_ids_by_prefix.setdefault(prefix, set()).add(session.id)
            self._prefix_lengths[len(prefix)] += 1
        self._context.set_observer_enabled(self, True)

    def disable_tracking(self, session: SessionState) -> None:
        if session.tracking:
            self._remove_prefixes(session)
            session.tracking = None
            del self.sessions[session.id]
            if not self.sessions:
                self.client_ids_by_key.clear()
                self._context.set_observer_enabled(self, False)

    def record_reads(
        self, session: SessionState, options: TrackingOptions, keys: Iterable[bytes]
    ) -> None:
        """Record that `session` has read `keys`, unless its `options` exclude this command."""
        if options.mode == b"BCAST" or options.has_caching_override != (options.mode == b"OPTIN"):
            return
        for key in keys:
            self.client_ids_by_key.setdefault(key, set()).add(session.id)
        self.enforce_key_limit()

    def enforce_key_limit(self) -> None:
        """Invalidate the oldest keys beyond `tracking-table-max-keys` or 1/8 of `maxmemory`."""
        settings = self._context.settings
        max_keys = settings.tracking_table_max_keys or sys.maxsize
        if settings.maxmemory:
            max_keys = min(max_keys, _MIN_TRACKED_KEYS + settings.maxmemory // 8 // _BYTES_PER_KEY)
        while len(self.client_ids_by_key) > max_keys:
            self._notify_readers(next(iter(self.client_ids_by_key)), None)

    def send_broadcasts(self) -> None:
        while self._pending_broadcasts:
            broadcasts, self._pending_broadcasts = self._pending_broadcasts, {}
            for (client_id, _), keys in broadcasts.items():
                self._send_invalidation(client_id, list(keys))

    def invalidate_all(self) -> None:
        self.client_ids_by_key.clear()
        for client_id in tuple(self.sessions):
            self._send_invalidation(client_id, None)

    def on_key_modified(self, db: Database, key: bytes) -> None:
        self._invalidate_key(key, self._context.current_session)

    def on_key_expired_or_evicted(self, db: Database, key: bytes) -> None:
        self._invalidate_key(key, None)

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        self.invalidate_all()

    def _invalidate_key(self, key: bytes, writer: SessionState | None) -> None:
        if key in self.client_ids_by_key:
            self._notify_readers(key, writer)
        for length in self._prefix_lengths:
            if length > len(key):
                continue
            prefix = key[:length]
            for client_id in self.client_ids_by_prefix.get(prefix, ()):
                if not _is_suppressed_by_noloop(client_id, writer):
                    self._pending_broadcasts.setdefault((client_id, prefix), {})[key] = None
                    self._context.request_slow_path()

    def _notify_readers(self, key: bytes, writer: SessionState | None) -> None:
        for client_id in self.client_ids_by_key.pop(key):
            session = self.sessions.get(client_id)
            is_broadcast_mode = session and session.tracking and session.tracking.prefixes
            if not is_broadcast_mode and not _is_suppressed_by_noloop(client_id, writer):
                self._send_invalidation(client_id, [key])

    def _send_invalidation(self, client_id: int, keys: list[bytes] | None) -> None:
        """Invalidate `keys`, or all keys if it is None, on a client or its redirection target."""
        session = self.sessions.get(client_id)
        if session is None or session.tracking is None:
            return
        redirect_id = session.tracking.redirect_id
        target = self._context.sessions.get(redirect_id) if redirect_id else session
        if target is None:
            session.tracking.is_redirect_broken = True
            if session.resp3:
                session.push(PushMessage([b"tracking-redir-broken", redirect_id]))
        elif target.resp3:
            target.push(PushMessage([b"invalidate", keys]))
        elif redirect_id and target.subscription_count:
            target.push(PushMessage([b"message", b"__redis__:invalidate", keys]))

    def _remove_prefixes(self, session: SessionState) -> None:
        for prefix in session.tracking.prefixes if session.tracking else ():
            self.client_ids_by_prefix[prefix].remove(session.id)
            if not self.client_ids_by_prefix[prefix]:
                del self.client_ids_by_prefix[prefix]
            self._prefix_lengths = self._prefix_lengths - Counter([len(prefix)])


def _is_suppressed_by_noloop(client_id: int, writer: SessionState | None) -> bool:
    """Return whether `client_id` is the `writer` of the key and has the NOLOOP option."""
    return bool(writer and writer.id == client_id and writer.tracking and writer.tracking.noloop)
