"""A fake of Envoy 1.37's Redis proxy, for machines that cannot run the real one.

`make lanes` runs the same tests against both, which keeps the fake accurate.
"""

import contextlib
import socket
import socketserver
import threading
import zlib
from collections.abc import Sequence
from typing import Any, Self

import hiredis

from harness.servers import HOST
from keyrail.catalog import COMMAND_SPECS

_UPSTREAM_FAILURE = hiredis.ReplyError("upstream failure")
_UNSUPPORTED_COMMANDS = {
    *("CLIENT", "COMMAND", "DBSIZE", "WAIT", "EVAL_RO", "EVALSHA_RO", "FCALL", "FCALL_RO"),
    *("FUNCTION", "SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "SPUBLISH", "XGROUP"),
    *(name for name, row in COMMAND_SPECS.items() if row.is_blocking or row.capability),
}
_SUMMED_COMMANDS = {"DEL", "UNLINK", "EXISTS", "TOUCH"}
_BROADCAST_COMMANDS = {"SCRIPT", "SELECT", "INFO", "HELLO", "CONFIG", "FLUSHALL", "FLUSHDB"}
_INCOMPLETE = object()


class FakeEnvoy:
    """Listens on `port` and `url` inside a `with` block. See `envoy.create_envoy`."""

    def __init__(self, upstream_ports: Sequence[int], password: str, timeout: float) -> None:
        def serve_client(sock: socket.socket, *_: object) -> Any:
            _ProxySession(upstream_ports, password, timeout).serve(sock)

        self._server = _ThreadingServer((HOST, 0), serve_client)
        self.port = self._server.server_address[1]
        self.url = f"redis://{HOST}:{self.port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()


class _ThreadingServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


class _RespSocket:
    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.reader = hiredis.Reader(notEnoughData=_INCOMPLETE)

    def read_value(self) -> Any:
        while (value := self.reader.gets()) is _INCOMPLETE:
            if not (data := self.sock.recv(1 << 16)):
                raise ConnectionResetError
            self.reader.feed(data)
        return value


class _ProxySession:
    """One client connection."""

    def __init__(self, upstream_ports: Sequence[int], password: str, timeout: float) -> None:
        self._ports = upstream_ports
        self._password = password.encode()
        self._timeout = timeout
        self._upstreams: dict[int, _RespSocket] = {}
        self._is_authenticated = not password
        self._in_transaction = False
        self._transaction_port = 0
        self._is_exec_pending = False
        """EXEC was in the same read as this command, so Envoy would still await its reply."""

    def serve(self, sock: socket.socket) -> None:
        client = _RespSocket(sock)
        with contextlib.suppress(OSError):
            while True:
                self._is_exec_pending &= client.reader.has_data()
                sock.sendall(_encode_reply(self._execute_request(client.read_value())))
        for upstream in self._upstreams.values():
            upstream.sock.close()

    def _execute_request(self, request: list[bytes]) -> Any:
        name, args = request[0].decode().upper(), request[1:]
        if name in _UNSUPPORTED_COMMANDS:
            first_argument = b"".join(args[:1]).decode(errors="replace").replace("\n", " ")
            return _make_error(
                f"ERR unknown command '{name}', with args beginning with: {first_argument}"
            )
        if name == "AUTH":
            self._is_authenticated = args[-1] == self._password
            return "OK" if self._is_authenticated else _make_error("ERR invalid password")
        if not self._is_authenticated:
            return _make_error("NOAUTH Authentication required.")
        if name in ("PING", "ECHO"):
            return "PONG" if name == "PING" else args[0]
        if name == "HELLO" and args[:1] == [b"3"]:
            return _make_error("NOPROTO unsupported protocol version")
        if name in ("MULTI", "EXEC", "DISCARD") or self._in_transaction:
            return self._execute_in_transaction(name, request)
        return self._route_request(name, request)

    def _execute_in_transaction(self, name: str, request: list[bytes]) -> Any:
        if name == "MULTI":
            if self._in_transaction or self._is_exec_pending:
                return _make_error("MULTI calls can not be nested")
            self._in_transaction, self._transaction_port = True, 0
            return "OK"
        if not self._in_transaction:
            return _make_error(f"{name} without MULTI")
        if name in ("EXEC", "DISCARD"):
            self._in_transaction, self._is_exec_pending = False, bool(self._transaction_port)
            if not self._transaction_port:
                return [] if name == "EXEC" else "OK"
        elif name in ("EVAL", "EVALSHA", *_BROADCAST_COMMANDS):
            return _make_error(f"'{name}' command is not supported within transaction")
        elif not self._transaction_port:  # the first key chooses the shard of all the others
            self._transaction_port = self._get_port(request[1])
            if self._forward_request(self._transaction_port, [b"MULTI"]) is _UPSTREAM_FAILURE:
                return _UPSTREAM_FAILURE
        return self._forward_request(self._transaction_port, request)

    def _route_request(self, name: str, request: list[bytes]) -> Any:
        args = request[1:]
        if name in ("ROLE", "SCAN", *_BROADCAST_COMMANDS):
            replies = [self._forward_request(port, request) for port in self._ports]
            if name == "SCAN":
                return _summarize_errors(replies) or [item for reply in replies for item in reply]
            if _UPSTREAM_FAILURE in replies:
                return _UPSTREAM_FAILURE
            return replies if name == "ROLE" else replies[0]
        if name in ("WATCH", "UNWATCH"):  # on a connection that the transaction will not use
            return "OK"
        if not args:
            return _make_error("invalid request")
        if name == "MGET":
            return [self._forward_request(self._get_port(key), [b"GET", key]) for key in args]
        if name == "MSET":
            pairs = zip(args[::2], args[1::2], strict=True)
            replies = [
                self._forward_request(self._get_port(pair[0]), [b"SET", *pair]) for pair in pairs
            ]
            return _summarize_errors(replies) or "OK"
        if name in _SUMMED_COMMANDS:
            replies = [
                self._forward_request(self._get_port(key), [request[0], key]) for key in args
            ]
            return _summarize_errors(replies) or sum(replies)
        if name in ("EVAL", "EVALSHA"):
            if len(args) < 3:
                return _make_error(f"wrong number of arguments for '{name}' command")
            return self._forward_request(self._get_port(args[2]), request)
        return self._forward_request(self._get_port(args[0]), request)

    def _get_port(self, key: bytes) -> int:
        hash_tag, is_closed, _ = key.partition(b"{")[2].partition(b"}")
        return self._ports[zlib.crc32((is_closed and hash_tag) or key) % len(self._ports)]

    def _forward_request(self, port: int, request: list[bytes]) -> Any:
        try:
            if port not in self._upstreams:
                sock = socket.create_connection((HOST, port), self._timeout)
                self._upstreams[port] = _RespSocket(sock)
            self._upstreams[port].sock.sendall(_encode_reply(request))
            return self._upstreams[port].read_value()
        except OSError:
            if upstream := self._upstreams.pop(port, None):
                upstream.sock.close()
            return _UPSTREAM_FAILURE


def _make_error(text: str) -> hiredis.ReplyError:
    return hiredis.ReplyError(text)


def _summarize_errors(replies: list[Any]) -> hiredis.ReplyError | None:
    error_count = sum(isinstance(reply, hiredis.ReplyError) for reply in replies)
    return _make_error(f"finished with {error_count} error(s)") if error_count else None


def _encode_reply(value: Any) -> bytes:
    """Encode `value` as RESP2. hiredis parses simple strings to bytes, so they become bulk."""
    if value is None:
        return b"$-1\r\n"
    if isinstance(value, bytes):
        return b"$%d\r\n%b\r\n" % (len(value), value)
    if isinstance(value, list):
        return b"*%d\r\n%b" % (len(value), b"".join(map(_encode_reply, value)))
    prefix = {int: ":", str: "+", hiredis.ReplyError: "-"}[type(value)]
    return f"{prefix}{value}\r\n".encode()
