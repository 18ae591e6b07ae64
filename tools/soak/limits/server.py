"""The limits of `keyrail serve`, over raw sockets. See docs/reference/server-limits.md."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

from harness import postgres, servers
from harness.differential import SocketClient, TaggedReply, pack_command
from soak.limits.registry import WAIT_TIMEOUT_SECONDS, LimitEnforced, register_limit
from soak.memory_cap import MIB

GIB = 1 << 30
Connect = Callable[[], "RaisingClient"]


class RaisingClient(SocketClient):
    """A client that raises LimitEnforced for an error reply or a closed connection."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        self.socket.settimeout(WAIT_TIMEOUT_SECONDS)

    def send_bytes(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the next read reports the reason
            super().send_bytes(data)

    def read(self) -> object:
        try:
            reply = super().read()
        except EOFError:
            raise LimitEnforced("connection closed by the server before a reply") from None
        if isinstance(reply, TaggedReply) and reply.marker == "-":
            raise LimitEnforced(reply.value.decode())
        return reply

    def discard_reply(self, size: int) -> None:
        """Read and discard `size` bytes of a reply that is too large to keep."""
        while size > 0:
            self.received.clear()
            try:
                self.receive_bytes()
            except EOFError:
                raise LimitEnforced("connection closed by the server before a reply") from None
            if self.received.startswith(b"-ERR"):
                self.read()
            size -= len(self.received)

    def send_large_request(self, leading_arguments: tuple[str, ...], sizes: list[int]) -> None:
        """Send `leading_arguments`, then arguments of the given `sizes`, generated in chunks."""
        self.send_bytes(
            b"*%d\r\n" % (len(leading_arguments) + len(sizes))
            + pack_command(*leading_arguments, b"")[4:-6]
        )
        for size in sizes:
            self.send_bytes(b"$%d\r\n" % size)
            for start in range(0, size, MIB):
                self.send_bytes(b"x" * min(MIB, size - start))
            self.send_bytes(b"\r\n")


@contextlib.contextmanager
def _start_server(*options: str, password: str = "") -> Iterator[Connect]:
    """Start a server and yield a connect function; check that another client is unaffected."""
    environment = os.environ | {"KEYRAIL_PASSWORD": password}
    with servers.create_keyrail_server(*options, env=environment) as server:
        unaffected_client = RaisingClient(server.port)
        if password:
            unaffected_client("AUTH", password)
        try:
            yield partial(RaisingClient, server.port)
        finally:
            log = server.log_file.read_text()
            assert "Traceback" not in log, log
            unaffected_client.send("INCR unaffected")
            assert SocketClient.read(unaffected_client) == 1


def _register_server_limit(
    name: str, bound: int, error_pattern: str, password: str = "", **options: int
) -> Callable:
    def register_attempt(attempt: Callable[[Connect, int], None]) -> Callable:
        @register_limit(f"Server {name}", bound, error_pattern, **options)
        def run_attempt(size: int) -> None:
            with _start_server(password=password) as connect:
                attempt(connect, size)

        return attempt

    return register_attempt


@_register_server_limit("clients", 10_000, "max number of clients")
def _open_clients(connect: Connect, count: int) -> None:
    clients = []
    for _ in range(count - 1):
        clients.append(connect())
        clients[-1]("PING")


@_register_server_limit(
    "argument", 512 * MIB, "invalid bulk length|connection closed", cap_mib=1280
)
def _send_large_argument(connect: Connect, size: int) -> None:
    client = connect()
    client.send_large_request(("SET", "key"), [size])
    client.read()
    client.send("GET key")
    client.discard_reply(size)


@register_limit(
    "Server argument, on PostgreSQL",
    512 * MIB,
    "invalid bulk length|connection closed",
    cap_mib=4096,
)
def _store_large_argument(size: int) -> None:
    with postgres.PostgresCluster() as cluster, postgres.create_gateway(cluster.url) as server:
        postgres.connect_when_ready(server).close()
        client = RaisingClient(server.port)
        client.send_large_request(("SET", "key"), [size])
        client.read()
        server.kill()
        server.start()
        postgres.connect_when_ready(server).close()
        assert RaisingClient(server.port)("GETRANGE key -2 -1") == b"xx"


@_register_server_limit(
    "arguments in a request", 1 << 24, "invalid multibulk length|connection closed", cap_mib=1536
)
def _send_many_arguments(connect: Connect, count: int) -> None:
    client = connect()
    client.send_bytes(b"*%d\r\n$5\r\nRPUSH\r\n" % count + b"$1\r\nx\r\n" * (count - 1))
    assert client.read() == count - 2


@_register_server_limit("inline command", 64 << 10, "too big inline request")
def _send_inline_command(connect: Connect, size: int) -> None:
    client = connect()
    client.send_bytes(b"ECHO ".ljust(size - 2, b"x") + b"\r\n")
    assert client.read() == b"x" * (size - 7)


_QUERY_LIMIT = {
    "bound": GIB,
    "error_pattern": "query.buffer|connection closed",
    "margin": MIB,
    "cap_mib": 1280,
}


@_register_server_limit("request", **_QUERY_LIMIT)
def _send_large_request(connect: Connect, size: int) -> None:
    client = connect()
    client.send_large_request(("RPUSH", "key"), [MIB] * (size // MIB))
    assert client.read() == size // MIB


@_register_server_limit("MULTI queue", **_QUERY_LIMIT)
def _queue_transaction(connect: Connect, size: int) -> None:
    client = connect()
    client("MULTI")
    for _ in range(size // MIB):
        client("SET", "key", b"x" * MIB)
    assert len(client("EXEC")) == size // MIB


@_register_server_limit("requests behind a blocked one", **_QUERY_LIMIT)
def _queue_behind_blocked_command(connect: Connect, size: int) -> None:
    client, other_client = connect(), connect()
    client.send("BLPOP list 0")
    for _ in range(size // MIB):
        client.send("SET", "key", b"x" * MIB)
    _wait_for_input_processing(other_client)
    other_client("RPUSH list item")
    for _ in range(1 + size // MIB):
        client.read()


def _wait_for_input_processing(other_client: RaisingClient) -> None:
    """Make round trips on `other_client` until the server has read all other clients' input.

    The server reads 64 KiB per socket in each event loop iteration.
    """
    for _ in range(1000):
        other_client("PING")


@_register_server_limit(
    "unread output", GIB, "output buffer|connection closed", margin=16 * MIB, cap_mib=1280
)
def _leave_output_unread(connect: Connect, size: int) -> None:
    client, other_client = connect(), connect()
    client("SET", "key", b"x" * MIB)
    client.send_bytes(pack_command("GET key") * (size // MIB))
    _wait_for_input_processing(other_client)
    client.discard_reply(size)


@_register_server_limit(
    "unread output of a subscriber", 32 * MIB, "output buffer|connection closed", margin=8 * MIB
)
def _leave_messages_unread(connect: Connect, size: int) -> None:
    client, other_client = connect(), connect()
    client("SUBSCRIBE channel")
    for _ in range(size // MIB):
        other_client("PUBLISH", "channel", b"x" * MIB)
    client.discard_reply(size)


@_register_server_limit("reply", GIB, "reply", margin=MIB, cap_mib=2304)
def _request_large_reply(connect: Connect, size: int) -> None:
    client = connect()
    client("SET", "key", b"x" * MIB)
    client.send("MGET", *["key"] * (size // MIB))
    client.discard_reply(size)


def _send_before_auth(client: RaisingClient, *request: object) -> None:
    try:
        client(*request)
    except LimitEnforced as error:
        if "NOAUTH" not in str(error):
            raise


@_register_server_limit("arguments before AUTH", 10, "unauthenticated multibulk", password="secret")
def _send_many_arguments_before_auth(connect: Connect, count: int) -> None:
    _send_before_auth(connect(), "DEL", *["key"] * (count - 1))


@_register_server_limit("argument before AUTH", 16 << 10, "unauthenticated bulk", password="secret")
def _send_large_argument_before_auth(connect: Connect, size: int) -> None:
    _send_before_auth(connect(), "GET", "x" * size)


@_register_server_limit("glob pattern", 128 << 10, "pattern is too long")
def _match_long_pattern(connect: Connect, size: int) -> None:
    client = connect()
    client("SET", "x" * size, 1)
    assert len(client("KEYS", "*" + "x" * (size - 1))) == 1


@_register_server_limit("glob stretch", 512, "pattern is too long")
def _match_long_pattern_segment(connect: Connect, size: int) -> None:
    client = connect()
    client("SET", "x" * 100_000, 1)
    assert len(client("KEYS", f"*{'?' * size}*")) == 1


def _compute_lcs(other_size: int, connect: Connect, size: int) -> None:
    client = connect()
    client("MSET", "a", ("ab" * size)[:size], "b", "b" * other_size)
    assert client("LCS a b LEN") == min(size // 2, other_size)


_register_server_limit("LCS string", 64 << 10, "too long for LCS")(partial(_compute_lcs, 1))
_register_server_limit("LCS product, as one side by 8,192", 16_384, "too long for LCS")(
    partial(_compute_lcs, 8192)
)


@register_limit("Server --max-memory, set to 64 MiB", 64 * MIB, "^OOM", margin=2 * MIB)
def _fill_memory(size: int) -> None:
    with servers.create_keyrail_server("--max-memory", "64mb") as server:
        client = RaisingClient(server.port)
        for index in range(size // MIB):
            client("SET", index, b"x" * MIB)


@_register_server_limit("scripts cached by EVAL", 500, "^NOSCRIPT")
def _cache_scripts(connect: Connect, count: int) -> None:
    client = connect()
    for index in range(count):
        assert client("EVAL", f"return {index}", 0) == index
    assert client("EVALSHA", "06d3d9b2060dd51343d5f19f0e531f15c507e3d1", 0) == 0


@_register_server_limit("nesting of a script's result", 128, "stack limit")
def _return_nested_tables(connect: Connect, depth: int) -> None:
    reply = connect()("EVAL", "local t = 7 for _ = 1, ARGV[1] do t = {t} end return t", 0, depth)
    while isinstance(reply, list):
        [reply] = reply
    if reply != 7:
        raise LimitEnforced(reply)


@_register_server_limit("lua-memory-limit", GIB, "memory", margin=64 * MIB, cap_mib=1280)
def _allocate_lua_memory(connect: Connect, size: int) -> None:
    source = "local s, t = string.rep('x', 2^20), {} for n = 1, ARGV[1] do t[n] = n .. s end"
    assert connect()("EVAL", f"{source} return #t", 0, size // MIB) == size // MIB


@_register_server_limit("JSON document", 128 * MIB, "would exceed", cap_mib=1024)
def _set_large_document(connect: Connect, size: int) -> None:
    client = connect()
    client("JSON.SET", "key", "$", b'"%b"' % (b"x" * (size - 2)))
    assert client("JSON.STRLEN key") == size - 2


@_register_server_limit("JSON nesting", 128, "128|deep|recursion")
def _set_nested_document(connect: Connect, depth: int) -> None:
    client, text = connect(), b"[" * depth + b"]" * depth
    client("JSON.SET", "key", "$", text)
    assert client("JSON.GET key") == text


@_register_server_limit("JSON path", 64 << 10, "path")
def _get_long_path(connect: Connect, size: int) -> None:
    client, name = connect(), "x" * (size - 2)
    client("JSON.SET", "key", "$", f'{{"{name}":1}}')
    assert client("JSON.GET", "key", f"$.{name}") == b"[1]"
