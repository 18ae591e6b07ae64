"""An unexpected exception inside a write never leaves uncommitted state visible."""

import resource
import sys
from pathlib import Path

import pytest

import keyrail
from harness.differential import TaggedReply, pack_command
from harness.postgres import connect_when_ready, get_info

MEMBER_RAISES = """
from keyrail.server.values.table import MemberTable
put = MemberTable.put

def put_or_raise(table, member, *data):
    if member == b"out-of-memory":
        raise MemoryError
    if member == b"bug":
        raise ZeroDivisionError
    return put(table, member, *data)

MemberTable.put = put_or_raise
"""
READ_RAISES = """
from keyrail.server.values.set import Set

def raise_memory_error(*_):
    raise MemoryError

Set.__iter__ = raise_memory_error
"""
UNLOADING_RAISES = """
from keyrail.server.postgres.group_commit import GroupCommitEngine
unload_values = GroupCommitEngine.unload_values

def raise_after_commit(engine):
    if engine.store.commit_count:
        raise MemoryError
    return unload_values(engine)

GroupCommitEngine.unload_values = raise_after_commit
"""
THREAD_START_RAISES = """
import itertools, threading
start, attempt_numbers = threading.Thread.start, itertools.count(1)

def start_at_third_attempt(thread):
    if next(attempt_numbers) % 3:
        raise RuntimeError("can't start new thread")
    start(thread)

threading.Thread.start = start_at_third_attempt
"""
OUT_OF_MEMORY = TaggedReply(
    "-",
    b"EXECABORT Transaction discarded because of: "
    b"OOM the gateway could not allocate memory for 'sadd'",
)


@pytest.mark.parametrize(
    "commands",
    [
        ["SADD set new out-of-memory"],
        ["MULTI", "SET other 1", "SADD set new out-of-memory", "EXEC"],
        ["""EVAL "return redis.pcall('SADD', 'set', 'new', 'out-of-memory')" 0"""],
    ],
    ids=["command", "transaction", "script"],
)
def test_write_that_runs_out_of_memory_is_rolled_back(start_gateway, run_sql, commands):
    gateway = start_gateway(prelude=MEMBER_RAISES)
    client = connect_when_ready(gateway)
    client("SADD set old")
    client.send_bytes(b"".join(map(pack_command, commands)))
    assert [client.read() for _ in commands] == [OUT_OF_MEMORY] * len(commands)
    client = connect_when_ready(gateway)
    assert (client("SMEMBERS set"), client("DBSIZE")) == ([b"old"], 1)
    assert client("SADD set new") == 1
    assert run_sql("select member from redis.sets order by 1") == [("new",), ("old",)]
    assert "could not allocate memory for 'sadd'" in gateway.log_file.read_text()


def test_write_that_raises_an_internal_error_is_not_run_and_not_retried(start_gateway):
    gateway = start_gateway(prelude=MEMBER_RAISES)
    connect_when_ready(gateway)("SADD set old")
    with (
        keyrail.connect(gateway.url, timeout=30) as db,
        pytest.raises(keyrail.Error) as exception_info,
    ):
        db.sadd("set", "new", "bug")
    assert exception_info.value.outcome == "not_run"
    assert connect_when_ready(gateway)("SMEMBERS set") == [b"old"]
    log = gateway.log_file.read_text()
    assert (log.count("Traceback"), log.count("stepping down")) == (1, 1)
    gateway.log_file.write_text("")  # the fixture rejects a traceback


def test_read_that_runs_out_of_memory_does_not_end_the_epoch(
    start_gateway, restarting_client, run_sql
):
    restarting_client("SADD set member")
    run_sql("select redis.resign(epoch) from redis.lease")
    gateway = start_gateway(prelude=READ_RAISES)
    client = connect_when_ready(gateway)
    epoch = get_info(gateway)["keyrail_epoch"]
    assert client("SMEMBERS set").value.startswith(b"OOM")
    assert client("INCR n") == 1
    assert get_info(gateway)["keyrail_epoch"] == epoch


def test_exception_after_a_commit_does_not_refuse_the_committed_write(start_gateway):
    gateway = start_gateway(prelude=UNLOADING_RAISES)
    assert connect_when_ready(gateway)("INCR n") == 1
    assert connect_when_ready(gateway)("GET n") == b"1"
    assert "unexpected MemoryError" in gateway.log_file.read_text()
    gateway.log_file.write_text("")  # the fixture rejects a traceback


def test_gateway_becomes_the_owner_again_when_threads_cannot_start_at_once(start_gateway):
    gateway = start_gateway(prelude=MEMBER_RAISES + THREAD_START_RAISES)
    assert connect_when_ready(gateway)("SADD set out-of-memory") == OUT_OF_MEMORY
    assert connect_when_ready(gateway)("SADD set member") == 1


@pytest.mark.lanes
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_sadd_that_exceeds_the_address_space_limit_is_rolled_back(start_gateway, run_sql):
    """A dict of 349,525 entries is full, so the 526th new member needs a table of 20 MB."""
    gateway = start_gateway()
    client = connect_when_ready(gateway)
    for start in range(0, 349_000, 1000):
        client("SADD", "set", *range(start, start + 1000))
    pid = gateway.process.pid
    size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    original_limits = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (size + (8 << 20), original_limits[1]))
    assert client("SADD", "set", *range(349_000, 350_000)) == OUT_OF_MEMORY

    client = connect_when_ready(gateway)
    resource.prlimit(pid, resource.RLIMIT_AS, original_limits)
    assert client("SCARD set") == 349_000
    assert client("SADD set 349000") == 1
    assert run_sql("select count(*) from redis.sets") == [(349_001,)]
