"""Resolve a host name and connect a socket, trying each of its addresses in order."""

import socket
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any

from keyrail.transport.runtime import Runtime
from keyrail.transport.url import Address

SocketConnector = Callable[[socket.socket, Any, float], Awaitable[None]]
"""Connects a socket to one resolved address, with a timeout in seconds."""


async def connect_socket(
    runtime: Runtime, address: Address, deadline: float, connect: SocketConnector
) -> socket.socket:
    """Return a socket connected to `address`, or raise OSError. No other socket is left open."""
    candidates = await _resolve_address(runtime, address, deadline)
    while True:
        family, *_, socket_address = candidates.pop(0)
        try:
            # An address that hangs must leave time for the others.
            return await _connect_candidate(
                family,
                socket_address,
                get_remaining_seconds(deadline) / (len(candidates) + 1),
                connect,
            )
        except OSError:
            if not candidates:
                raise


def get_remaining_seconds(deadline: float) -> float:
    """Return the seconds until `deadline`. Raise TimeoutError if it has passed."""
    if (timeout := deadline - monotonic()) <= 0:
        raise TimeoutError
    return timeout


async def _resolve_address(runtime: Runtime, address: Address, deadline: float) -> list[Any]:
    if address.scheme == "unix":
        return [(socket.AF_UNIX, address.host)]
    get_address_info = partial(
        socket.getaddrinfo, address.host, address.port, type=socket.SOCK_STREAM
    )
    try:
        return list(get_address_info(flags=socket.AI_NUMERICHOST))
    except socket.gaierror:
        # The resolver takes no timeout.
        return list(await runtime.run_in_thread(get_address_info, deadline))


async def _connect_candidate(
    family: int, socket_address: Any, timeout: float, connect: SocketConnector
) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        await connect(sock, socket_address, timeout)
    except BaseException:
        sock.close()
        raise
    return sock
