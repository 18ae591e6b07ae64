"""Output buffering, client eviction and pipeline scheduling on TCP sockets."""

import contextlib
import random
import signal
import socket
import struct

import pytest

from harness import servers
from harness.calling import wait_until
from harness.differential import SocketClient, pack_command
from keyrail.commands.admin.parsing import parse_info
from keyrail.server.background import BackgroundServer
from keyrail.server.frontends.client_eviction import MIN_OUTPUT_MARGIN_BYTES, STALL_TIMEOUT_MS
from keyrail.server.frontends.output import OutputBuffer, OutputPool
from keyrail.server.settings import ServerSettings
from soak.pipelines import read_replies

WAIT_TIMEOUT_SECONDS = 60
MAX_MEMORY = 16 << 20
SLOW_INCREMENT = pack_command("EVAL", "for i = 1, 1e5 do end return redis.call('INCR', 'count')", 0)


@pytest.fixture
def server():
    settings = ServerSettings(maxmemory=MAX_MEMORY, maxmemory_policy="allkeys-lru")
    with BackgroundServer(settings) as server:
        yield server


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:

        def connect_client():
            client = stack.enter_context(contextlib.closing(SocketClient(server.port)))
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            return client

        yield connect_client


def get_info(client):
    return parse_info(client("INFO"))


def create_message(*parts):
    return repr(parts).encode().ljust(100_000)


def test_output_buffers_return_appended_data_and_release_memory():
    generator, pool = random.Random(0), OutputPool()
    buffers = {OutputBuffer(pool): bytearray() for _ in range(3)}
    for _ in range(2000):
        middle_bytes = generator.randbytes(generator.choice([0, 1]))
        data = generator.choice(
            [generator.randbytes(100), b"x" * 1500 + middle_bytes + b"x" * 1500]
        )
        for buffer, expected in buffers.items():
            buffer.append(data)
            expected += data
            size = generator.randrange(1, 3000)
            assert buffer.peek(size) == expected[:size]
            size = min(size, len(expected))
            buffer.consume(size)
            del expected[:size]
    for buffer, expected in buffers.items():
        buffer.consume(len(expected))
    assert pool.size == 0


def test_stalled_subscribers_share_one_copy_of_each_message(connect):
    publisher, subscribers = connect(), [connect() for _ in range(30)]
    for subscriber in subscribers:
        subscriber("SUBSCRIBE channel")
    messages = [create_message(number) for number in range(150)]
    assert {publisher("PUBLISH", "channel", message) for message in messages} == {30}
    info = get_info(publisher)
    assert 5_000_000 < info["mem_clients_normal"] < 16_000_000
    assert info["used_memory"] == info["used_memory_dataset"] + info["mem_clients_normal"]
    assert [subscribers[0].read()[2] for _ in messages] == messages
    for subscriber in subscribers:
        subscriber.close()
    wait_until(lambda: get_info(publisher)["mem_clients_normal"] == 0, WAIT_TIMEOUT_SECONDS)


def test_stalled_subscribers_are_disconnected_instead_of_evicting_keys(connect, caplog):
    publisher, reader = connect(), connect()
    for key in range(150):
        publisher("SET", key, create_message(key))
    reader("SUBSCRIBE 0")
    for channel in range(4):
        connect()("SUBSCRIBE", channel)
    for number in range(200):
        for channel in range(4):
            publisher("PUBLISH", channel, create_message(channel, number))
        assert reader.read()[2] == create_message(0, number)
        info = get_info(publisher)
        assert info["used_memory"] < MAX_MEMORY * 17 // 16 + MIN_OUTPUT_MARGIN_BYTES + 200_000
    assert info["evicted_clients"] == caplog.text.count("disconnected client") == 4
    assert publisher("DBSIZE") == 150


def test_client_with_large_reply_is_evicted_only_after_stall_timeout(server, connect):
    other_client, reader, stalled_client = connect(), connect(), connect()
    other_client("SET", "key", value := b"x" * 10_000_000)
    reader.send("MGET key key key key")
    assert list(read_replies(reader, 1)) == [[value] * 4]
    stalled_client.send("MGET key key key key")
    wait_until(
        lambda: get_info(other_client)["mem_clients_normal"] > 40_000_000, WAIT_TIMEOUT_SECONDS
    )
    assert get_info(other_client)["evicted_clients"] == 0

    def is_evicted():
        server.clock.advance(STALL_TIMEOUT_MS / 1000 + 1)
        return get_info(other_client)["evicted_clients"] == 1

    wait_until(is_evicted, WAIT_TIMEOUT_SECONDS)
    assert get_info(other_client)["mem_clients_normal"] == 0


def test_client_with_no_evict_is_not_evicted(server, connect):
    other_client, exempt_client, stalled_client = connect(), connect(), connect()
    other_client("SET", "key", value := b"x" * 10_000_000)
    exempt_client("CLIENT NO-EVICT ON")
    exempt_client.send("MGET key key key key key")  # the larger output would be evicted first
    stalled_client.send("MGET key key key key")
    wait_until(
        lambda: get_info(other_client)["mem_clients_normal"] > 90_000_000, WAIT_TIMEOUT_SECONDS
    )

    def is_evicted():
        server.clock.advance(STALL_TIMEOUT_MS / 1000 + 1)
        return get_info(other_client)["evicted_clients"] > 0

    wait_until(is_evicted, WAIT_TIMEOUT_SECONDS)
    assert list(read_replies(exempt_client, 1)) == [[value] * 5]
    assert get_info(other_client)["evicted_clients"] == 1


def test_request_is_served_during_another_clients_pipeline(connect):
    writer, other_client = connect(), connect()
    other_client.send_bytes(pack_command("PING") + pack_command("BLPOP started 0"))
    other_client.read()
    writer.send_bytes(pack_command("RPUSH started 1") + SLOW_INCREMENT * 600)
    other_client.read()
    assert int(other_client("GET count")) < 600
    assert [writer.read() for _ in range(601)] == [1, *range(1, 601)]


def test_pipeline_completes_after_client_closes(connect):
    writer, other_client = connect(), connect()
    writer.send_bytes(SLOW_INCREMENT * 300)
    writer.close()
    wait_until(lambda: other_client("GET count") == b"300", WAIT_TIMEOUT_SECONDS)


def test_every_pipelined_command_is_rejected_while_script_is_busy(connect):
    script_client, other_client = connect(), connect()
    script_client("CONFIG SET busy-reply-threshold 1")
    script_client.send("EVAL 'while true do end' 0")
    wait_until(lambda: other_client("PING").value.startswith(b"BUSY"), WAIT_TIMEOUT_SECONDS)
    other_client.send_bytes(pack_command("INCR count") * 2000 + pack_command("SCRIPT KILL"))
    assert [other_client.read().value[:4] for _ in range(2001)] == [b"BUSY"] * 2000 + [b"OK"]


def reset_connection(client):
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def test_requests_received_with_tcp_reset_run_before_disconnection():
    increments = pack_command("INCR count") * 1000
    inputs = [pack_command("INCR count"), increments, pack_command("BLPOP queue 0"), b"*2\r\n"]
    inputs.append(pack_command("CLIENT REPLY OFF") + increments)
    with (
        servers.create_keyrail_server() as server,
        contextlib.closing(SocketClient(server.port)) as admin,
    ):
        clients = [SocketClient(server.port) for _ in inputs]
        wait_until(
            lambda: get_info(admin)["connected_clients"] == 1 + len(clients), WAIT_TIMEOUT_SECONDS
        )
        server.process.send_signal(signal.SIGSTOP)
        for client, data in zip(clients, inputs, strict=True):
            client.send_bytes(data)
            reset_connection(client)
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: get_info(admin)["connected_clients"] == 1, WAIT_TIMEOUT_SECONDS)
        admin("RPUSH queue job")
        assert (admin("GET count"), admin("LLEN queue")) == (b"2001", 1)


def test_tcp_reset_frees_unread_output_immediately(connect):
    subscriber, publisher = connect(), connect()
    subscriber("SUBSCRIBE channel")
    publisher("PUBLISH", "channel", b"x" * (12 << 20))
    wait_until(lambda: get_info(publisher)["mem_clients_normal"], WAIT_TIMEOUT_SECONDS)
    reset_connection(subscriber)
    wait_until(lambda: get_info(publisher)["connected_clients"] == 1, WAIT_TIMEOUT_SECONDS)
    assert get_info(publisher)["mem_clients_normal"] == 0


def test_last_reply_before_quit_is_delivered_at_maxmemory(connect):
    client, value = connect(), b"x" * (15 << 20)
    client("SET", "large", value)
    client.send_bytes(pack_command("GET large") + pack_command("QUIT"))
    assert next(read_replies(client, 1)) == value
