"""The error reply or disconnection for each client library while a gateway is unavailable."""

import re

import pytest
import redis

import keyrail
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply
from harness.postgres import (
    REFUSED,
    TIMEOUT_SECONDS,
    connect_when_ready,
    get_info,
    read_until_closed,
    send_command,
)

# The replies from a gateway that keyrail 0.2.0 classifies as `not_run` and retries.
NOT_RUN_IN_0_2_0 = re.compile(rb"LOADING \w+ is loading|MASTERDOWN keyrail")


def test_blocked_pop_gets_retryable_error_or_disconnection_per_client_library(start_gateway):
    gateway = start_gateway()
    first_commands = {
        "unnamed": "PING",
        "redis-py": "CLIENT SETINFO LIB-NAME redis-py",
        "keyrail": "CLIENT SETINFO LIB-NAME keyrail",
        "ioredis": "CLIENT SETINFO LIB-NAME ioredis(bullmq)",
        "unnamed ioredis": "info",
    }
    clients = {library: connect_when_ready(gateway) for library in first_commands}
    for library, client in clients.items():
        client(first_commands[library])
        client.send("BLPOP queue 0")
    wait_until(lambda: get_info(gateway)["blocked_clients"] == str(len(clients)), TIMEOUT_SECONDS)
    gateway.process.terminate()

    masterdown = (
        b"MASTERDOWN keyrail has lost or left its PostgreSQL store, and the command had no effect"
    )
    assert {library: read_until_closed(client) for library, client in clients.items()} == {
        "unnamed": [REFUSED],
        "redis-py": [REFUSED],
        "keyrail": [TaggedReply("-", masterdown)],
        "ioredis": [],
        "unnamed ioredis": [],
    }
    assert NOT_RUN_IN_0_2_0.match(REFUSED.value)


def test_handshake_at_the_end_of_an_epoch_gets_a_closed_connection(start_gateway, store_proxy):
    gateway = start_gateway("--max-memory=1", url=store_proxy.store_url)
    reader, connecting_client = connect_when_ready(gateway), connect_when_ready(gateway)
    reader("SET cold 1")

    def fail_load_during_handshake(data):
        if b".load(" not in data:
            return data
        connecting_client.send("HELLO 3")
        return None

    store_proxy.on_request = fail_load_during_handshake
    assert reader("GET cold") == REFUSED
    assert read_until_closed(connecting_client) == []


def test_standby_refuses_commands_and_makes_other_libraries_reconnect(start_gateway):
    connect_when_ready(start_gateway())
    standby = start_gateway()
    keyrail_client = SocketClient(standby.port)
    keyrail_client("CLIENT SETINFO LIB-NAME keyrail")
    assert read_until_closed(SocketClient(standby.port)) == []
    assert keyrail_client("GET a").value.startswith(b"MASTERDOWN keyrail is a standby")
    assert NOT_RUN_IN_0_2_0.match(send_command(standby, "GET a").value)

    with redis.Redis.from_url(standby.url) as client, pytest.raises(redis.BusyLoadingError):
        client.incr("n")
    with (
        keyrail.connect(standby.url, timeout=2) as db,
        pytest.raises(keyrail.Error) as exception_info,
    ):
        db.incr("n")
    assert exception_info.value.outcome == "not_run"
