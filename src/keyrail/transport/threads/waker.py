"""Let any thread end another thread's wait for a socket, without closing that socket."""

import socket
from contextlib import suppress

from keyrail.transport.connection.sockets import Socket, create_poller


class SocketWaker:
    """A socket pair that is polled together with `sock`.

    It is closed by its finalizer only. An explicit close could race with `wake`, which would then
    write to a reused file descriptor.
    """

    _pair: tuple[socket.socket, ...] = ()

    def __init__(self, sock: Socket) -> None:
        self._pair = self._reader, self._writer = socket.socketpair()
        for end in self._pair:
            end.setblocking(False)
        self.poll = create_poller(sock, other_sock=self._reader)

    def wake(self) -> None:
        """Make `poll` return, until `reset` is called."""
        with suppress(BlockingIOError):  # the buffer is full of earlier calls
            self._writer.send(b"\0")

    def reset(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)

    def __del__(self) -> None:
        for end in self._pair:
            end.close()
