"""Kill gateways and PostgreSQL while clients run transactions, without retries."""

import contextlib
import itertools
import random
import threading
import time

import pytest

from harness import postgres
from harness.calling import wait_until
from harness.differential import SocketClient, TaggedReply, pack_command
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, send_command

SCRIPT = """
    redis.call('RPUSH', ARGV[1] .. ':log', ARGV[2])
    redis.call('HSET', ARGV[1] .. ':seen', ARGV[2], 1)
    return redis.call('INCR', 'total')
"""


class TransactionWriter(threading.Thread):
    """Each transaction logs its number in a list and a hash, and adds 1 to a shared total."""

    def __init__(self, name, gateways, uses_script):
        super().__init__(name=name, daemon=True)
        self.gateways, self.uses_script = gateways, uses_script
        self.totals = {}  # by acknowledged number
        self.unknown_numbers = set()
        self.is_stopping = False

    def run(self):
        numbers = itertools.count()
        for gateway in itertools.cycle(self.gateways):
            with contextlib.suppress(OSError, EOFError):
                client = SocketClient(gateway.port)
                with contextlib.closing(client):
                    while not self.is_stopping and self.run_transaction(client, next(numbers)):
                        pass
            if self.is_stopping:
                return
            time.sleep(0.01)

    def run_transaction(self, client, number):
        commands = [("EVAL", SCRIPT, 0, self.name, number)]
        if not self.uses_script:
            log_command, marker_command = (
                f"RPUSH {self.name}:log {number}",
                f"HSET {self.name}:seen {number} 1",
            )
            commands = [
                (line,) for line in ("MULTI", log_command, marker_command, "INCR total", "EXEC")
            ]
        self.unknown_numbers.add(number)
        client.send_bytes(b"".join(pack_command(*command) for command in commands))
        reply = [client.read() for _ in commands][-1]
        self.unknown_numbers.remove(number)
        if isinstance(reply, TaggedReply):
            return False
        self.totals[number] = reply if self.uses_script else reply[-1]
        return True


def run_crash_loop(build, targets):
    rng = random.Random(len(targets))
    with postgres.PostgresCluster(build) as cluster, contextlib.ExitStack() as stack:
        memory_option = "--max-memory=200kb"
        gateways = [
            stack.enter_context(postgres.create_gateway(cluster.url, memory_option))
            for _ in range(2)
        ]
        writers = [
            TransactionWriter(f"w{index}", gateways, uses_script=index % 2) for index in range(6)
        ]

        def wait_for_writes():
            target_count = sum(len(writer.totals) for writer in writers) + rng.randrange(30, 200)
            wait_until(
                lambda: sum(len(writer.totals) for writer in writers) > target_count,
                TIMEOUT_SECONDS,
            )

        for writer in writers:
            writer.start()
            stack.callback(setattr, writer, "is_stopping", True)
        for target in targets:
            wait_for_writes()
            postgres.crash_and_restart(cluster, postgres.wait_for_owner(gateways), target)
        wait_for_writes()
        for writer in writers:
            writer.is_stopping = True
            writer.join()
        for gateway in gateways:
            gateway.process.terminate()
            gateway.process.wait()
            assert "Traceback" not in gateway.log_file.read_text()
        gateways[0].start()
        verify_writes(connect_when_ready(gateways[0]), writers)


def verify_writes(client, writers):
    stored_count = 0
    for writer in writers:
        log = list(map(int, client("LRANGE", f"{writer.name}:log", 0, -1)))
        assert log == sorted(set(log)), "a write was duplicated or reordered"
        assert writer.totals.keys() <= set(log), "an acknowledged write was lost"
        assert set(log) <= writer.totals.keys() | writer.unknown_numbers, (
            "a refused write was stored"
        )
        assert sorted(map(int, client("HKEYS", f"{writer.name}:seen"))) == log, (
            "a transaction was partially stored"
        )
        stored_count += len(log)
    assert int(client("GET total")) == stored_count
    totals = [total for writer in writers for total in writer.totals.values()]
    assert len(set(totals)) == len(totals), "two owners incremented the same value of `total`"


def test_acknowledged_writes_survive_each_type_of_crash():
    run_crash_loop(postgres.BUILDS[1], ["postgresql", "gateway", "both"])


@pytest.mark.lanes
@pytest.mark.timeout(300)
@pytest.mark.parametrize("build", postgres.BUILDS)
@pytest.mark.parametrize("seed", range(5))
def test_acknowledged_writes_survive_random_crash_sequences(build, seed):
    targets = ["gateway"] * 4 + ["postgresql"] * 4 + ["both"] * 2
    run_crash_loop(build, random.Random(seed).sample(targets, 10))


def test_crash_truncates_unlogged_tables_and_preserves_logged_tables(build):
    with (
        postgres.PostgresCluster(build) as cluster,
        postgres.create_gateway(cluster.url, "--unlogged") as gateway,
    ):
        connect_when_ready(gateway)("RPUSH list x")
        cluster.stop()
        cluster.start()
        wait_until(lambda: send_command(gateway, "DBSIZE") == 0, TIMEOUT_SECONDS)
        connect_when_ready(gateway)("RPUSH list y")
        gateway.process.terminate()
        gateway.process.wait()
        gateway.command.remove("--unlogged")
        gateway.start()
        connect_when_ready(gateway)
        cluster.stop()
        cluster.start()
        assert cluster.run_sql("select value from redis.lists") == [("y",)]
