"""Keep the local tier coherent with CLIENT TRACKING invalidation messages from every primary.

Each primary has a push connection in broadcast tracking mode and a thread that reads it, even if
the cache serves only asyncio callers. The connection sends a PING at a fixed interval. The server
queues the invalidation message for a write before it acknowledges the write, so the reply to a PING
shows that every earlier write has been reported. The tier is used until `MAX_STALENESS_SECONDS`
after the oldest of the primaries' last heartbeats, and is cleared when any connection is lost.

NOLOOP would not suppress the messages for this process's own writes, which use other connections.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Protocol

from keyrail.client import (
    ClientCore,
    ErrorValue,
    Node,
    PushConnection,
    TransportError,
    build_internal_call,
    run_sync,
)
from keyrail.commands.base.scope import decode_name

HEARTBEAT_INTERVAL_SECONDS = 0.25
MAX_STALENESS_SECONDS = 1.0
"""The longest that a silently broken connection, or a new primary, can hide a change."""

_CHANNEL = "__redis__:invalidate"

logger = logging.getLogger("keyrail.cache")


class TrackedTier(Protocol):
    """The part of `LocalTier` that the listener updates."""

    trusted_until: float

    def evict(self, names: Iterable[str]) -> None: ...
    def clear(self) -> None: ...


class InvalidationListener:
    """Runs until it is stopped, its client is closed or its tier is garbage collected."""

    def __init__(
        self, core: ClientCore, root_prefix: str, get_tier: Callable[[], TrackedTier | None]
    ) -> None:
        self._router = core.router
        self._namespace = core.guard.scope.prefix
        self._prefix = self._namespace + root_prefix
        self._get_tier = get_tier
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._last_heartbeats: dict[Node, float] = {}
        """For each primary, when its last acknowledged PING was sent, or 0.0 if there is none."""
        self.node_names: set[str] = set()
        self._has_warned = False
        _start_thread(self._supervise_threads)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()
        self._update_tier(should_clear=True)

    def _supervise_threads(self) -> None:
        """Keep one listening thread running for each current primary."""
        threads: dict[Node, threading.Thread] = {}
        while not (self._stopped.is_set() or self._router.closed or self._get_tier() is None):
            try:
                nodes = run_sync(self._router.get_primaries(self._router.get_deadline()))
            except TransportError:
                nodes = []
            with self._lock:
                if self._last_heartbeats.keys() != set(nodes):
                    previous_heartbeats = self._last_heartbeats
                    self._last_heartbeats = {
                        node: previous_heartbeats.get(node, 0.0) for node in nodes
                    }
                    self.node_names = {node.name for node in nodes}
                    self._update_tier(should_clear=True)
            threads = {node: thread for node, thread in threads.items() if thread.is_alive()}
            for node in set(nodes) - threads.keys():
                threads[node] = _start_thread(self._listen_to_node, node)
            self._stopped.wait(MAX_STALENESS_SECONDS)
        self.stop()

    def _listen_to_node(self, node: Node) -> None:
        connection = PushConnection(
            node,
            ping_interval=HEARTBEAT_INTERVAL_SECONDS,
            reply_timeout=MAX_STALENESS_SECONDS,
            requires_pong=True,
        )
        try:
            run_sync(self._enable_tracking(connection))
            run_sync(self._read_invalidations(connection))
        except TransportError as error:
            if error.value.code and not error.value.is_transient and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The local tier is disabled because the server refused tracking. %s",
                    error.value.to_exception("CLIENT TRACKING", node.name),
                )
        finally:
            self._record_heartbeat(node, 0.0)
            connection.close()

    async def _enable_tracking(self, connection: PushConnection) -> None:
        await connection.open(self._router.get_deadline())
        client_id = await connection.query(
            build_internal_call("CLIENT ID"), self._router.get_deadline()
        )
        tracking_options = ("ON", "BCAST", "PREFIX", self._prefix)
        if connection.node.hello.get(b"proto") == 3:
            connection.send(build_internal_call("CLIENT TRACKING", *tracking_options))
        else:  # RESP2 has no pushes, so the connection redirects pub/sub messages to itself
            connection.send(
                build_internal_call("CLIENT TRACKING", *tracking_options, "REDIRECT", client_id)
            )
            connection.send(build_internal_call("SUBSCRIBE", _CHANNEL))

    async def _read_invalidations(self, connection: PushConnection) -> None:
        node, heartbeat_time = connection.node, 0.0
        while not self._stopped.is_set() and node in self._last_heartbeats:
            for reply in await connection.receive(monotonic() + HEARTBEAT_INTERVAL_SECONDS):
                if type(reply) is ErrorValue:
                    raise TransportError(reply)
                if isinstance(reply, list) and reply[0] in (b"invalidate", b"message"):
                    self._apply_invalidation(reply[-1])
            # A heartbeat counts only after the messages that preceded it have been applied.
            if connection.last_ping_time != heartbeat_time:
                heartbeat_time = connection.last_ping_time
                self._record_heartbeat(node, heartbeat_time)

    def _apply_invalidation(self, names: Any) -> None:
        if (tier := self._get_tier()) is None:
            return
        if isinstance(names, list):
            tier.evict(decode_name(name).removeprefix(self._namespace) for name in names)
        else:  # the database was flushed
            tier.clear()

    def _record_heartbeat(self, node: Node, heartbeat_time: float) -> None:
        """Record a heartbeat of `node`, or that it is disconnected if `heartbeat_time` is 0.0."""
        with self._lock:
            if node in self._last_heartbeats:
                stayed_connected = heartbeat_time and self._last_heartbeats[node]
                self._last_heartbeats[node] = heartbeat_time
                self._update_tier(should_clear=not stayed_connected)

    def _update_tier(self, should_clear: bool) -> None:
        with self._lock:
            if (tier := self._get_tier()) is None:
                return
            if should_clear:
                tier.trusted_until = 0.0
                tier.clear()
            oldest_heartbeat = min(self._last_heartbeats.values(), default=0.0)
            if oldest_heartbeat and not self._stopped.is_set():
                tier.trusted_until = oldest_heartbeat + MAX_STALENESS_SECONDS


def _start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="keyrail-tracking", daemon=True)
    thread.start()
    return thread
