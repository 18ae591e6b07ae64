"""When a group is committed and answered, and that its rows equal the values in memory."""

import random
import signal
import socket
import struct
import types

import pytest

from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, run_pipeline
from keyrail.server.postgres import commit_scheduler


def test_commit_is_delayed_while_pipelines_remain_but_within_a_bound(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 1 + elapsed_ms / 1000)
    monkeypatch.setattr(commit_scheduler, "time", clock)
    scheduler = commit_scheduler.CommitScheduler()
    for elapsed_ms, request_count, has_deferred_input, expected in [
        (0, 1, False, True),
        (0.5, 1, False, False),
        (0.6, 2, False, True),
        (5, 3, False, False),
        (19, 3, True, True),
        (21, 900, True, False),
    ]:
        is_delayed = scheduler.should_delay_commit(request_count, has_deferred_input)
        assert is_delayed == expected, elapsed_ms


@pytest.mark.parametrize("max_memory", ["0", pytest.param("16kb", marks=pytest.mark.lanes)])
def test_rows_match_a_list_and_a_stream_that_change_at_both_ends(
    start_gateway, run_sql, max_memory
):
    client = connect_when_ready(start_gateway(f"--max-memory={max_memory}", "--unlogged"))
    rng, entry_number = random.Random(0), 0
    client("XGROUP CREATE stream group 0 MKSTREAM")
    for _ in range(30):
        commands = []
        for _ in range(rng.randint(1, 5)):
            count = rng.choice([1, 3, 4, 9])
            numbers = range(entry_number + 1, (entry_number := entry_number + count) + 1)
            commands += rng.choice(
                [
                    [(rng.choice(["LPUSH", "RPUSH"]), "list", *numbers, *numbers)],
                    [(rng.choice(["LPOP", "RPOP"]), "list", count)],
                    [("RPOP list",), ("RPOP list",), ("RPUSH", "list", *numbers)],
                    [("XADD", "stream", number, "f", "v") for number in numbers],
                    [("XTRIM", "stream", "MAXLEN", count - 1)],
                    [("XDEL", "stream", *range(max(entry_number - 20, 0), entry_number))],
                    [("XREADGROUP GROUP group worker COUNT 2 STREAMS stream >",)],
                ]
            )
        run_pipeline(client, [("MULTI",), *commands, ("EXEC",)])
        [stored_state] = run_sql(
            "select array(select data from redis.live_elements where key = 'list' order by id), "
            "array(select convert_to(id, 'UTF8') from redis.streams order by id_bytes), "
            "(select count(*) from redis.stream_pending)"
        )
        assert stored_state == (
            client("LRANGE list 0 -1"),
            [entry_id for entry_id, _ in client("XRANGE stream - +")],
            client("XPENDING stream group")[0],
        )


def test_reset_that_arrives_with_a_blocking_command_disconnects_the_client(start_gateway):
    gateway = start_gateway()
    client, worker = connect_when_ready(gateway), connect_when_ready(gateway)
    gateway.process.send_signal(signal.SIGSTOP)
    worker.send("BLPOP jobs 0")
    worker.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    worker.close()
    gateway.process.send_signal(signal.SIGCONT)
    wait_until(lambda: b"connected_clients:1\r\n" in client("INFO clients"), TIMEOUT_SECONDS)
    assert (client("RPUSH jobs job"), client("LLEN jobs")) == (1, 1)
