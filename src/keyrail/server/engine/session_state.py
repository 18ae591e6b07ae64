"""The part of a client's session that the engine's subsystems use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from keyrail.server.acl.user import User
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import CommandEntry
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.base import Value


class Peer(Protocol):
    """The transport of a session: a TCP connection, or an embedded connection."""

    address: str
    local_address: str
    fd: int
    unsent_bytes: int
    """How many bytes were passed to `write` and are still buffered."""

    @property
    def write(self) -> Callable[[bytes], None]: ...

    def close_after_flush(self) -> None:
        """Close the connection after sending as much buffered output as possible."""


@dataclass(slots=True)
class TrackingOptions:
    """One client's CLIENT TRACKING options."""

    mode: bytes = b""  # or BCAST, OPTIN, OPTOUT
    noloop: bool = False
    redirect_id: int = 0
    prefixes: list[bytes] = field(default_factory=list)
    has_caching_override: bool = False  # CLIENT CACHING inverts the mode for the next command
    is_redirect_broken: bool = False


@dataclass(slots=True, eq=False)
class BlockedCommand:
    """A blocking command that is waiting for a key. `Session.block` describes the fields."""

    session: SessionState
    command: CommandEntry
    db_keys: list[tuple[Database, bytes]]
    value_type: type[Value] | None
    try_execute: Callable[[], Reply]
    timeout_reply: Reply
    arguments: Sequence[bytes] = ()
    """The request, which is authorized again if its user changes. Dispatch sets it."""


class SessionState(ABC):
    """A client's state, without a reference to the engine. `Session` implements the output."""

    def __init__(
        self, client_id: int, peer: Peer | None, db: Database, user: User, now: int
    ) -> None:
        self.id = client_id
        self.peer = peer
        self.db = db
        self.resp3 = False
        self.user = user
        self.authenticated = user.is_open
        self.can_block = peer is not None
        self.closed = False
        self.close_after_reply = False

        self.name = self.library_name = self.library_version = b""
        self.created_at = self.last_active_at = now
        self.last_command: CommandEntry | None = None

        self.output: list[bytes] = []
        self.output_size = 0  # excludes the small replies that dispatch's fast path appends
        self.deferred_pushes: list[Reply] = []
        self.replies_to_skip: float = 0  # CLIENT REPLY; infinite for OFF

        self.blocked_command: BlockedCommand | None = None
        self.backlog: deque[list[bytes]] = deque()
        """The requests that arrived while the session was blocked."""
        self.backlog_size = 0

        self.transaction: list[tuple[CommandEntry, list[bytes]]] | None = None
        self.transaction_size = 0
        self.transaction_failed = False
        self.subscription_count = 0
        self.is_import_source = False  # CLIENT IMPORT-SOURCE
        self.no_evict = False  # CLIENT NO-EVICT
        self.no_touch = False  # CLIENT NO-TOUCH
        self.tracking: TrackingOptions | None = None

        self.needs_slow_path = not self.authenticated
        """Whether the next request needs dispatch's full checks. Only this class assigns it."""

    def request_slow_path(self) -> None:
        """Send the next request through dispatch's full checks. This is always safe."""
        self.needs_slow_path = True

    def update_slow_path(self) -> None:
        """Return to the fast path after a request, unless the session is in a special mode."""
        self.needs_slow_path = bool(
            self.blocked_command
            or self.closed
            or self.subscription_count
            or self.tracking
            or self.replies_to_skip
            or self.transaction is not None
            or not self.authenticated
        )

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue encoded `data` for the next `Engine.flush`."""

    @abstractmethod
    def push(self, message: Reply) -> None:
        """Queue an out-of-band `message`, after the reply if this client's command caused it."""

    @abstractmethod
    def send_deferred_pushes(self) -> None:
        """Queue the messages that `push` deferred."""

    @abstractmethod
    def finish_blocked_command(self, reply: Reply) -> None:
        """Queue the `reply` of the command that was blocked, and schedule the backlog."""
