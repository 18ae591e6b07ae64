"""Keep the output that clients have not read within the memory limit.

Unread output can use the part of `maxmemory` that the data leaves free, plus a margin. Above that,
the clients with the most unread output are disconnected. Output never causes a key eviction or an
OOM error, and a client that is reading its own replies is never disconnected here.
"""

import logging
from collections.abc import Collection

from keyrail.server.engine.engine import Engine
from keyrail.server.frontends.output import OutputPool
from keyrail.server.frontends.tcp_connection import TcpConnection

MIN_OUTPUT_MARGIN_BYTES = 4 << 20
STALL_TIMEOUT_MS = 10_000
_log = logging.getLogger("keyrail.server")


def evict_clients(engine: Engine, pool: OutputPool, connections: Collection[TcpConnection]) -> bool:
    """Close some of `connections`, which have unsent output, if `pool` exceeds its limit.

    Return whether any connection was closed.
    """
    if engine.memory_tracker is None:
        return False
    maxmemory = engine.settings.maxmemory
    free_bytes = max(maxmemory - engine.memory_tracker.used_bytes, 0)
    max_output_bytes = free_bytes + MIN_OUTPUT_MARGIN_BYTES + maxmemory // 16
    if pool.size <= max_output_bytes:
        return False
    candidates = []
    for connection in connections:
        if _is_evictable(engine, connection):
            candidates.append(connection)
        else:
            max_output_bytes += connection.output.size
    candidates.sort(key=lambda candidate: candidate.unsent_bytes, reverse=True)
    evicted_count = 0
    for connection in candidates:
        if pool.size <= max_output_bytes:
            break
        _log.warning(
            "disconnected client %s, which has %d bytes of unread output: the output of all "
            "clients does not fit in maxmemory (%d bytes)",
            *(connection.address, connection.unsent_bytes, maxmemory),
        )
        evicted_count += 1
        engine.disconnect(connection.session)
        connection.close()
    engine.stats.evicted_clients += evicted_count
    return evicted_count > 0


def _is_evictable(engine: Engine, connection: TcpConnection) -> bool:
    session = connection.session
    if session.no_evict:
        return False
    if engine.now - max(connection.last_sent_at, session.last_active_at) > STALL_TIMEOUT_MS:
        return True
    is_subscriber = session.subscription_count or session in engine.command_monitor.monitors
    if session.closed:  # its subscriptions are gone, and it may be reading its last replies
        is_subscriber = connection.was_subscribed
    # A single large message does not show that the subscriber is slow.
    return bool(is_subscriber) and len(connection.output.chunks) > 1
