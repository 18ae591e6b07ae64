"""SLOWLOG and LATENCY, which report the commands that `CommandMonitor` has recorded."""

from itertools import islice

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_integer_in_range
from keyrail.server.protocol.replies import OK, Reply


@command("SLOWLOG GET")
def slowlog_get(session: Session, count: bytes = b"10") -> Reply:
    max_count = require_integer_in_range(
        count, -1, error="ERR count should be greater than or equal to -1"
    )
    return list(
        islice(session.engine.command_monitor.slowlog, None if max_count < 0 else max_count)
    )


@command("SLOWLOG LEN")
def slowlog_len(session: Session) -> Reply:
    return len(session.engine.command_monitor.slowlog)


@command("SLOWLOG RESET")
def slowlog_reset(session: Session) -> Reply:
    session.engine.command_monitor.slowlog.clear()
    return OK


@command("LATENCY LATEST")
def latency_latest(session: Session) -> Reply:
    return [
        [event, *history.spikes[-1], history.max_ms]
        for event, history in session.engine.command_monitor.latency_by_event.items()
    ]


@command("LATENCY HISTORY")
def latency_history(session: Session, event: bytes) -> Reply:
    history = session.engine.command_monitor.latency_by_event.get(event)
    return list(history.spikes) if history else []


@command("LATENCY RESET")
def latency_reset(session: Session, *events: bytes) -> Reply:
    histories = session.engine.command_monitor.latency_by_event
    return sum(histories.pop(event, None) is not None for event in events or list(histories))
