"""Socket options and polling, shared by the thread and asyncio runtimes."""

import select
import socket
from collections.abc import Callable, Iterable
from typing import Protocol

_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Socket(Protocol):
    @property
    def family(self) -> int: ...
    def fileno(self) -> int: ...
    def setsockopt(self, level: int, option: int, value: int, /) -> None: ...


def configure_socket(sock: Socket, tcp_options: Iterable[tuple[int, int]]) -> None:
    """Set TCP_NODELAY on `sock`, and enable keepalive to detect a dead peer within a minute."""
    if sock.family in (socket.AF_INET, socket.AF_INET6):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        for option, value in tcp_options:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


def create_poller(
    sock: Socket, writable: bool = False, other_sock: Socket | None = None
) -> Callable[[float], object]:
    """Return a function that takes a timeout in milliseconds and polls `sock`.

    Its result is true if either socket is readable or, with `writable`, if `sock` is writable.
    """
    descriptor = sock.fileno()
    readers = [descriptor] if other_sock is None else [descriptor, other_sock.fileno()]
    if not hasattr(select, "poll"):  # Windows
        writers = [descriptor] if writable else []
        return lambda ms: any(select.select(readers, writers, [], ms / 1000))
    poller = select.poll()
    poller.register(descriptor, select.POLLIN | (select.POLLOUT if writable else 0))
    if other_sock is not None:
        poller.register(other_sock.fileno(), select.POLLIN)
    return poller.poll
