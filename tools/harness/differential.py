"""Differential testing: send each command to keyrail and to Redis, and compare the replies.

Replies are compared as parsed RESP that preserves every type marker. Redis supplies the expected
reply, so tests do not contain expected values.
"""

import shlex
import socket
from collections.abc import Callable
from typing import NamedTuple

import hiredis

from harness.servers import HOST


class TaggedReply(NamedTuple):
    """A reply with its RESP type marker.

    Used for every type except bulk strings, integers, arrays and the protocol's default null.
    """

    marker: str
    value: object


class IncompleteReplyError(Exception):
    pass


def parse_reply(data: bytes, start: int = 0) -> tuple[object, int]:
    """Parse the reply at offset `start` of `data`. Return it and the offset of the next reply."""
    end = data.find(b"\r\n", start)
    if end < 0:
        raise IncompleteReplyError
    marker, line, next_offset = chr(data[start]), bytes(data[start + 1 : end]), end + 2
    if marker == ":":
        return int(line), next_offset
    if marker == "_" or (marker, line) == ("$", b"-1"):
        return None, next_offset
    if marker in "$=":
        if next_offset + int(line) + 2 > len(data):
            raise IncompleteReplyError
        text = bytes(data[next_offset : next_offset + int(line)])
        return text if marker == "$" else TaggedReply(marker, text), next_offset + int(line) + 2
    if marker not in "*%~>" or line == b"-1":
        return TaggedReply(marker, line), next_offset
    items = []
    for _ in range(int(line) * (2 if marker == "%" else 1)):
        item, next_offset = parse_reply(data, next_offset)
        items.append(item)
    return items if marker == "*" else TaggedReply(marker, items), next_offset


def pack_command(*arguments: object) -> bytes:
    """Encode a command. A single str is split with shell rules: `pack_command("SET k 'a b'")`."""
    if len(arguments) == 1 and isinstance(arguments[0], str):
        arguments = tuple(shlex.split(arguments[0]))
    return hiredis.pack_command(arguments)


class RespClient:
    """A minimal RESP client. Subclasses implement the transport."""

    def __init__(self) -> None:
        self.received = bytearray()

    def __call__(self, *arguments: object) -> object:
        self.send(*arguments)
        return self.read()

    def send(self, *arguments: object) -> None:
        self.send_bytes(pack_command(*arguments))

    def read(self) -> object:
        """Return the next reply or push message. Raises EOFError if the connection is closed."""
        while True:
            try:
                reply, end = parse_reply(self.received)
            except IncompleteReplyError:
                self.receive_bytes()
            else:
                del self.received[:end]
                return reply

    def send_bytes(self, data: bytes) -> None:
        raise NotImplementedError

    def receive_bytes(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class SocketClient(RespClient):
    def __init__(self, port: int) -> None:
        super().__init__()
        self.socket = socket.create_connection((HOST, port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_bytes(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive_bytes(self) -> None:
        try:
            data = self.socket.recv(1 << 20)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self.received += data

    def close(self) -> None:
        self.socket.close()


Normalizer = Callable[[object], object]


class DifferentialClient:
    """A connection to keyrail and a connection to Redis, whose replies must match.

    Calling the client or its `read` method asserts that they match and returns keyrail's reply.
    """

    def __init__(self, keyrail_client: RespClient, redis_client: RespClient) -> None:
        self.keyrail_client = keyrail_client
        self.redis_client = redis_client

    def __call__(self, *arguments: object, normalize: Normalizer | None = None) -> object:
        """Run a command on both servers, and compare the replies after applying `normalize`."""
        self.send(*arguments)
        return self.read(normalize, arguments)

    def run_commands(self, commands: str) -> None:
        """Run each line of `commands`. A `~` prefix compares that reply in any order."""
        for line in filter(None, map(str.strip, commands.splitlines())):
            self(
                line.removeprefix("~"), normalize=normalize_order if line.startswith("~") else None
            )

    def send(self, *arguments: object) -> None:
        self.redis_client.send(*arguments)
        self.keyrail_client.send(*arguments)

    def send_blocking_command(self, *arguments: object) -> None:
        """Send a blocking command and wait until it blocks. Use `read` to get its reply."""
        # Both requests arrive in one read, so Redis replies to PING only after it has run both.
        for client in (self.redis_client, self.keyrail_client):
            client.send_bytes(pack_command("PING") + pack_command(*arguments))
        self.read()

    def read(self, normalize: Normalizer | None = None, context: object = "a read") -> object:
        keyrail_reply, redis_reply = self.keyrail_client.read(), self.redis_client.read()
        is_equal = (
            normalize(keyrail_reply) == normalize(redis_reply)
            if normalize
            else keyrail_reply == redis_reply
        )
        assert is_equal, (
            f"{context!r:.300}\n keyrail: {keyrail_reply!r:.2000}\n redis:   {redis_reply!r:.2000}"
        )
        return keyrail_reply

    def drain_messages(self) -> int:
        """Read and compare all pending push messages, and return their count."""
        self.send("PING end")
        count = 0
        while self.read() not in (b"end", [b"pong", b"end"]):
            count += 1
        return count

    def close(self) -> None:
        self.keyrail_client.close()
        self.redis_client.close()


def normalize_order(reply: object) -> object:
    """Sort the items of `reply` if it is an array or a set."""
    if isinstance(reply, TaggedReply) and isinstance(reply.value, list):
        return TaggedReply(reply.marker, normalize_order(reply.value))
    return sorted(reply, key=repr) if isinstance(reply, list) else reply


def normalize_pair_order(reply: object) -> object:
    """Sort the key-value pairs of `reply`, which is a RESP3 map or a flat RESP2 array."""
    if isinstance(reply, TaggedReply) and isinstance(reply.value, list):
        return TaggedReply(reply.marker, normalize_pair_order(reply.value))
    if isinstance(reply, list):
        return normalize_order(list(zip(reply[::2], reply[1::2], strict=True)))
    return reply


def normalize_to_types(reply: object) -> object:
    """Reduce `reply` to its types, lengths and errors, to ignore times, IDs and random values."""
    if isinstance(reply, TaggedReply):
        return (
            reply
            if reply.marker == "-"
            else TaggedReply(reply.marker, normalize_to_types(reply.value))
        )
    return [normalize_to_types(item) for item in reply] if isinstance(reply, list) else type(reply)
