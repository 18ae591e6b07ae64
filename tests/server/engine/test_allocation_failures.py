"""When an allocation fails, the client gets an error or is disconnected. No reply is skipped."""

import contextlib
import resource
import sys
from types import SimpleNamespace

import pytest

from harness import servers
from harness.differential import SocketClient, pack_command
from keyrail.server.factory import create_engine
from keyrail.server.settings import ServerSettings
from soak import resources

MIB = 1 << 20
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses prlimit and /proc")


@contextlib.contextmanager
def connect_with_memory_limit(headroom_mib):
    with servers.create_keyrail_server() as server:
        client, other_client = SocketClient(server.port), SocketClient(server.port)
        other_client("PING")
        max_bytes = (
            resources.read_status_field(server.process.pid, "VmData") * 1024 + headroom_mib * MIB
        )
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (max_bytes, max_bytes))
        with contextlib.closing(client), contextlib.closing(other_client):
            yield client
            assert other_client("INCR other") == 1
        assert "Traceback" not in server.log_file.read_text()


@needs_linux
def test_large_reply_is_copied_only_once():
    with connect_with_memory_limit(100) as client:
        client("SET", "key", value := bytes(range(256)) * (40 * MIB // 256))
        client.send_bytes(
            pack_command("ECHO before") + pack_command("GET key") + pack_command("ECHO after")
        )
        assert [client.read() for _ in range(3)] == [b"before", value, b"after"]


@needs_linux
def test_allocation_failure_while_parsing_closes_connection():
    with connect_with_memory_limit(16) as client, pytest.raises((EOFError, ConnectionError)):
        client("SET", "key", bytes(32 * MIB))


def test_allocation_failure_while_flushing_closes_connection():
    def raise_memory_error(data):
        raise MemoryError

    engine, close_calls = create_engine(ServerSettings()), []
    peer = SimpleNamespace(
        write=raise_memory_error, close_after_flush=lambda: close_calls.append(True), unsent_bytes=0
    )
    engine.execute(session := engine.connect(peer), [[b"PING"]])
    engine.flush()
    assert session.closed
    assert close_calls
