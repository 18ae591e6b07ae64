"""A TCP, TLS or Unix socket stream, for one thread at a time."""

import socket
import struct
import sys
from functools import partial
from time import monotonic

from keyrail.transport.connection.sockets import create_poller
from keyrail.transport.error_value import TransportError, make_connection_error
from keyrail.transport.runtime import get_wait_seconds
from keyrail.transport.threads.waker import SocketWaker

try:
    from keyrail.transport.threads import libc
except (ImportError, OSError, TypeError):  # a Python without ctypes, a static one, or Windows
    _LINUX = False
else:
    _LINUX = sys.platform == "linux"

_CHUNK_BYTES = 64 * 1024
_MAX_GIL_SEND_BYTES = 16 * 1024  # a larger copy would hold the GIL for too long
# Suspending and waking a thread takes longer than a nearby server needs to reply. So a sole caller
# first polls for its reply for this long, and backs off exponentially when that fails.
_SPIN_SECONDS = 80e-6
_MAX_READS_WITHOUT_SPIN = 1024
_RECEIVE_TIMEOUT = struct.pack("ll", 0, 2000)  # 2 ms
_BACKLOG_POLL_SECONDS = 0.01  # how late `wake` can take effect while a write is incomplete


class SocketStream:
    def __init__(self, sock: socket.socket, is_encrypted: bool) -> None:
        # Among busy threads each system call costs a GIL switch. So where the kernel can time out a
        # receive by itself, `recv` comes first, and `poll` is used only if the reply is slow.
        self._is_native = _LINUX and type(sock).__module__ == "socket"  # not TLS, and not gevent's
        self._flags = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) if self._is_native else 0
        sock.setblocking(self._is_native)
        if self._is_native:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
        self.is_sole_caller = False
        self._sock = sock
        self._encrypted = is_encrypted
        self._poll_readable = create_poller(sock)
        self._poll_readable_or_writable = create_poller(sock, writable=True)
        self._is_readable_now = (
            libc.create_readable_check(sock.fileno()) if _LINUX else partial(self._poll_readable, 0)
        )
        self._backlog: bytes | memoryview = b""
        self._waker: SocketWaker | None = None
        self._reads_until_spin = 0
        self._spin_penalty = 0
        self._would_block_errors: tuple[type[OSError], ...] = (BlockingIOError,)
        if is_encrypted:
            import ssl

            self._would_block_errors += (ssl.SSLWantReadError, ssl.SSLWantWriteError)

    @property
    def pollable_socket(self) -> socket.socket:
        return self._sock

    @property
    def unsent_bytes(self) -> int:
        # TLS may have sent part of a chunk that it reported as not written.
        return max(0, len(self._backlog) - (_CHUNK_BYTES if self._encrypted else 0))

    def write(self, data: bytes, deadline: float) -> None:
        """Send as much of the backlog, and then of `data`, as the socket accepts now."""
        if self._is_native and not self._backlog and (size := len(data)) <= _MAX_GIL_SEND_BYTES:
            if (sent_bytes := libc.send(self._sock.fileno(), data, size, self._flags)) == size:
                return
            data = data[max(sent_bytes, 0) :]  # after an error, the send below raises
        if data:
            data = bytes(self._backlog) + data if self._backlog else data
            self._backlog = data if len(data) <= _CHUNK_BYTES else memoryview(data)
        try:
            while backlog := self._backlog:
                chunk = backlog[:_CHUNK_BYTES] if self._encrypted else backlog
                self._backlog = backlog[self._sock.send(chunk, self._flags) :]
        except self._would_block_errors:
            pass
        except OSError as error:
            raise _convert_os_error(error) from None

    async def read(self, deadline: float) -> bytes:
        if (waker := self._waker) is None:
            return self.read_sync(deadline)
        while self._backlog:
            if data := self.read_sync(min(deadline, monotonic() + _BACKLOG_POLL_SECONDS)):
                return data
            if waker.poll(0) or monotonic() >= deadline:
                break
        else:
            waker.poll(max(0.0, deadline - monotonic()) * 1000)
        if self._is_readable_now():
            return self.read_sync(0.0)
        waker.reset()
        return b""

    def enable_wake(self) -> None:
        try:
            self._waker = SocketWaker(self._sock)
        except OSError as error:
            raise _convert_os_error(error) from None

    def wake(self) -> None:
        if (waker := self._waker) is not None:
            waker.wake()

    def read_sync(self, deadline: float) -> bytes:
        use_blocking_recv = self._is_native and not (self.is_sole_caller or self._backlog)
        while True:
            if use_blocking_recv or self._wait_readable(deadline):
                try:
                    data = self._sock.recv(_CHUNK_BYTES)
                except self._would_block_errors:
                    use_blocking_recv = False
                except OSError as error:
                    raise _convert_os_error(error) from None
                else:
                    if not data:
                        raise TransportError(make_connection_error(None))
                    return data
            if monotonic() >= deadline:
                return b""

    def is_closed_or_readable(self) -> bool:
        return bool(self._is_readable_now())

    def interrupt(self) -> None:
        try:
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)  # leaves the TLS state alone
        except OSError:
            pass

    def close(self) -> None:
        self.interrupt()  # a forked child may hold the descriptor too
        self._sock.close()
        self._waker = None

    def _wait_readable(self, deadline: float) -> object:
        """Wait until the socket may be readable, sending any backlog. Return whether it may be."""
        if self._backlog:
            self.write(b"", deadline)
        if self._backlog:
            self._poll_readable_or_writable(get_wait_seconds(deadline) * 1000)
            return self._poll_readable(0)
        if self.is_sole_caller and self._spin_until_readable():
            return True
        return self._poll_readable(get_wait_seconds(deadline) * 1000)

    def _spin_until_readable(self) -> bool:
        """Poll for up to `_SPIN_SECONDS` unless backing off. Return whether data has arrived."""
        if self._reads_until_spin:
            self._reads_until_spin -= 1
            return False
        poll_readable, end = self._poll_readable, monotonic() + _SPIN_SECONDS
        while not poll_readable(0):
            if monotonic() > end:
                self._spin_penalty = min(2 * self._spin_penalty + 1, _MAX_READS_WITHOUT_SPIN)
                self._reads_until_spin = self._spin_penalty
                return False
        self._spin_penalty //= 2
        return True


def _convert_os_error(error: OSError) -> BaseException:
    # An OSError without an errno came from a signal handler, so it propagates to the caller.
    return error if error.errno is None else TransportError(make_connection_error(error))
