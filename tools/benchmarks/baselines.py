"""Baselines that send the same requests over raw sockets, without validation or result types."""

import asyncio
import socket

import hiredis

from benchmarks import measure
from harness.servers import HOST


def _open_socket(port):
    sock = socket.create_connection((HOST, port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _measure_reply_size(port, packet):
    reader, size = hiredis.Reader(), 0
    with _open_socket(port) as sock:
        sock.sendall(packet)
        while reader.gets() is False:
            reader.feed(data := sock.recv(2**16))
            size += len(data)
    return size


def make_socket_baseline(port, *command, thread_count=1, pipeline_depth=1, is_slow=False):
    """Return a baseline that sends a pre-packed `command` and only counts the reply's bytes."""
    packet = hiredis.pack_command(command)
    size = _measure_reply_size(port, packet) * pipeline_depth
    idle_connections = [
        (_open_socket(port), bytearray(min(size, 2**18))) for _ in range(thread_count)
    ]

    def send_request():
        sock, buffer = idle_connections.pop()
        for _ in range(pipeline_depth):
            sock.sendall(packet)
        remaining_bytes = size
        while remaining_bytes:
            remaining_bytes -= sock.recv_into(buffer)
        idle_connections.append((sock, buffer))

    return {
        "bare socket": measure.make_sync_benchmark(
            send_request, thread_count, pipeline_depth, is_slow
        )
    }


def make_batch_baseline(port, *command, size):
    """Return a baseline that only packs `size` commands and parses their replies with hiredis."""
    sock, reader = _open_socket(port), hiredis.Reader()

    def send_request():
        sock.sendall(b"".join([hiredis.pack_command(command) for _ in range(size)]))
        replies = []
        while len(replies) < size:
            reader.feed(sock.recv(2**16))
            replies += iter(reader.gets, False)

    return {"bare hiredis": measure.make_sync_benchmark(send_request, 1, size)}


def make_asyncio_baseline(runner, port, *command):
    """Return a one-task baseline on a raw asyncio protocol. The reply must arrive in one chunk."""
    packet, loop = hiredis.pack_command(command), runner.get_loop()

    class ReplyProtocol(asyncio.Protocol):
        def data_received(self, data):
            self.reply.set_result(data)

    transport, protocol = runner.run(loop.create_connection(ReplyProtocol, sock=_open_socket(port)))

    def send_request():
        protocol.reply = loop.create_future()
        transport.write(packet)
        return protocol.reply

    return {"bare socket": measure.make_async_benchmark(runner, send_request, 1)}
