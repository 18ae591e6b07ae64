"""A loopback TCP proxy that can delay or drop the traffic to one server, or close connections."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Self

from harness.servers import HOST

Filter = Callable[[bytes], bytes | None]
"""Receives a chunk and returns the bytes to forward, or None to disconnect. It may sleep."""


def forward_data(data: bytes) -> bytes:
    return data


def drop_data(data: bytes) -> bytes:
    return b""


def make_delay_filter(seconds: float) -> Filter:
    def delay_data(data: bytes) -> bytes:
        time.sleep(seconds)
        return data

    return delay_data


class FaultProxy:
    """Forwards each chunk through the filters `on_request` and `on_reply`.

    A test can replace either filter at any time. `requests` holds every byte that clients sent.
    """

    def __init__(self, upstream_port: int) -> None:
        self.upstream_port = upstream_port
        self.on_request: Filter = forward_data
        self.on_reply: Filter = forward_data
        self.requests = bytearray()
        self.accepted_count = 0
        self.port = 0
        self._clients: set[socket.socket] = set()
        self.listen()
        self.url = f"redis://{HOST}:{self.port}"

    @property
    def open_connections(self) -> int:
        return len(self._clients)

    def listen(self) -> None:
        self._listener = socket.create_server((HOST, self.port), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._accept_thread = _start_thread(self._accept_clients, self._listener)

    def refuse_connections(self) -> None:
        """Stop listening and close every connection. `listen` accepts connections again."""
        _shutdown_socket(self._listener)
        self._accept_thread.join()
        self._listener.close()
        self.close_connections()

    def drop_traffic(self) -> None:
        self.on_request = self.on_reply = drop_data

    def restore_traffic(self) -> None:
        self.on_request = self.on_reply = forward_data

    def close_connections(self) -> None:
        for client in list(self._clients):
            _shutdown_socket(client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.refuse_connections()

    def _accept_clients(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                self.accepted_count += 1
                self._clients.add(client)
                _start_thread(self._serve_client, client)

    def _serve_client(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError), socket.socket() as server:
            server.connect((HOST, self.upstream_port))
            reply_thread = _start_thread(
                _copy_stream, server, client, lambda data: self.on_reply(data)
            )
            _copy_stream(client, server, self._record_request)
            reply_thread.join()
        self._clients.discard(client)

    def _record_request(self, data: bytes) -> bytes | None:
        self.requests += data
        return self.on_request(data)


def _copy_stream(source: socket.socket, sink: socket.socket, chunk_filter: Filter) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 18)) and (filtered_data := chunk_filter(data)) is not None:
            sink.sendall(filtered_data)
    _shutdown_socket(source)
    _shutdown_socket(sink)


def _shutdown_socket(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
