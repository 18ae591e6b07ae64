"""The keys that clients WATCH."""

from keyrail.server.engine.context import EngineContext
from keyrail.server.engine.keyspace import Database, KeyspaceObserver
from keyrail.server.engine.session_state import SessionState


class WatchedKeys(KeyspaceObserver):
    def __init__(self, context: EngineContext) -> None:
        self.sessions_by_key: dict[tuple[Database, bytes], set[SessionState]] = {}
        self.keys_by_session: dict[SessionState, set[tuple[Database, bytes]]] = {}
        self.dirty_sessions: set[SessionState] = set()
        """The sessions whose next EXEC fails, because a watched key was modified."""
        self._context = context

    def watch_key(self, session: SessionState, key: bytes) -> None:
        session.db.peek(key)  # remove an expired key now, so that its removal is no modification
        self.sessions_by_key.setdefault((session.db, key), set()).add(session)
        self.keys_by_session.setdefault(session, set()).add((session.db, key))
        self._context.set_observer_enabled(self, True)

    def is_dirty(self, session: SessionState) -> bool:
        """Return whether a key that `session` watches was modified or has expired."""
        for db, key in self.keys_by_session.get(session, ()):
            db.peek(key)
        return session in self.dirty_sessions

    def unwatch_all(self, session: SessionState) -> None:
        if session in self.keys_by_session:
            for db_key in self.keys_by_session.pop(session):
                self.sessions_by_key[db_key].remove(session)
                if not self.sessions_by_key[db_key]:
                    del self.sessions_by_key[db_key]
            self.dirty_sessions.discard(session)
            self._context.set_observer_enabled(self, bool(self.sessions_by_key))

    def on_key_modified(self, db: Database, key: bytes) -> None:
        if (db, key) in self.sessions_by_key:
            self.dirty_sessions |= self.sessions_by_key[db, key]

    def before_flush(self, db: Database) -> None:
        self.before_swap(db, db)

    def before_swap(self, first_db: Database, second_db: Database) -> None:
        for db, key in self.sessions_by_key:
            if db in (first_db, second_db) and (key in first_db.data or key in second_db.data):
                self.on_key_modified(db, key)
