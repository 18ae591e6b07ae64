"""Subscribe to one sentinel's events.

The client subscribes to every sentinel, because only the one that leads a failover announces it
before the promotion.
"""

from collections.abc import Callable
from math import inf
from time import monotonic

from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.connection.push_connection import PushConnection
from keyrail.transport.error_value import ErrorValue, TransportError

_EVENTS = (
    "+try-failover",
    "+promoted-slave",
    "+switch-master",
    "+slave",
    "+sdown",
    "-sdown",
    "+role-change",
    "-role-change",
)
_PING_INTERVAL_SECONDS = 5.0


async def listen_for_events(
    sentinel: Node, service: str, timeout: float, on_event: Callable[[], None]
) -> None:
    """Call `on_event` for each event that names `service`. Return when the connection fails."""
    service_name = service.encode()
    connection = PushConnection(
        sentinel, ping_interval=_PING_INTERVAL_SECONDS, reply_timeout=timeout
    )
    try:
        await connection.open(monotonic() + timeout)
        connection.send(build_internal_call("SUBSCRIBE", *_EVENTS))
        while ErrorValue not in map(type, replies := await connection.receive(inf)):
            messages = (reply[2].split() for reply in replies if reply[0] == b"message")
            if any(service_name in words for words in messages):
                on_event()
    except TransportError:
        pass
    finally:
        connection.close()
