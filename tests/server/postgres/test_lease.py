"""The owner keeps its lease during a long command or commit."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psycopg
import pytest

from harness import postgres
from harness.calling import wait_until
from harness.differential import pack_command
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the watchdog reads /proc")

# ECHO makes one C call that holds the GIL, for the given number of seconds on any machine.
ECHO_HOLDS_GIL = """
import re, signal
from keyrail.server.engine.registry import CommandTable

def hold_gil(session, seconds):
    def interrupt(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(int(seconds))
    try:
        re.match("(a*)*b", "a" * 100)
    except TimeoutError:
        return seconds

initialize = CommandTable.__init__

def replace_echo(table, handlers):
    initialize(table, handlers)
    table.by_name[b"ECHO"].handler = hold_gil

CommandTable.__init__ = replace_echo
"""


def start_standby(start_gateway):
    standby = start_gateway()
    wait_until(lambda: get_info(standby).get("keyrail_role") == "standby", TIMEOUT_SECONDS)
    return standby


def get_child_pids(gateway):
    tasks = Path(f"/proc/{gateway.process.pid}/task").iterdir()
    return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@linux_only
def test_command_that_holds_the_gil_keeps_the_lease_until_the_owner_is_stopped(start_gateway):
    owner = start_gateway(prelude=ECHO_HOLDS_GIL)
    client = connect_when_ready(owner)
    standby = start_standby(start_gateway)
    client.send_bytes(pack_command("INCR n") + pack_command("ECHO 5") + pack_command("INCR n"))
    assert [client.read() for _ in range(3)] == [1, b"5", 2]
    assert get_info(standby)["keyrail_role"] == "standby"

    [watchdog_pid] = get_child_pids(owner)
    client.send("ECHO 600")
    owner.process.send_signal(signal.SIGSTOP)
    assert connect_when_ready(standby)("GET n") == b"2"
    owner.kill()
    wait_until(lambda: not is_running(watchdog_pid), TIMEOUT_SECONDS)


@linux_only
def test_owner_that_hangs_with_the_gil_held_loses_the_lease(start_gateway):
    sleep_with_gil = "import ctypes; ctypes.PyDLL(None).sleep(600)"
    owner = start_gateway(
        prelude=ECHO_HOLDS_GIL.replace('re.match("(a*)*b", "a" * 100)', sleep_with_gil)
    )
    client = connect_when_ready(owner)
    standby = start_standby(start_gateway)
    assert client("INCR n") == 1
    client.send("ECHO 600")
    assert connect_when_ready(standby)("GET n") == b"1"
    owner.kill()


@linux_only
@pytest.mark.lanes
@pytest.mark.timeout(300)
def test_script_that_reads_unloaded_list_with_hash_collisions_keeps_the_lease(start_gateway):
    """Lua 5.1 hashes only some bytes of a long string, so these items all collide."""
    items = [b"x" * 200 + b"%08d" % index + b"y" * 242 for index in range(20_000)]
    previous_owner = start_gateway()
    connect_when_ready(previous_owner)("RPUSH", "list", *items)
    previous_owner.process.terminate()
    client = connect_when_ready(start_gateway())
    standby = start_standby(start_gateway)
    client.socket.settimeout(240)
    assert client("EVAL", "return #redis.call('LRANGE', KEYS[1], 0, -1)", 1, "list") == 20_000
    assert get_info(standby)["keyrail_role"] == "standby"


@linux_only
@pytest.mark.lanes
def test_watchdog_is_restarted_after_it_exits(start_gateway):
    owner = start_gateway()
    client = connect_when_ready(owner)
    [watchdog_pid] = get_child_pids(owner)
    os.kill(watchdog_pid, signal.SIGKILL)
    wait_until(lambda: set(get_child_pids(owner)) - {watchdog_pid}, TIMEOUT_SECONDS)
    assert "the lease watchdog exited with status -9" in owner.log_file.read_text()
    assert client("INCR n") == 1


@pytest.fixture
def set_role_url(cluster, schema):
    """The URL of a login role whose sessions switch to the role that owns the schema."""
    cluster.run_sql(
        f"create role {schema}_owner; create schema {schema} authorization {schema}_owner;"
        f"create role {schema} login noinherit in role {schema}_owner;"
        f"alter role {schema} set role = {schema}_owner",
        role="postgres",
    )
    return cluster.build_url(schema)


def assert_slow_commit_succeeds(gateway, cluster, schema):
    client = connect_when_ready(gateway)
    epoch = get_info(gateway)["keyrail_epoch"]
    cluster.add_commit_trigger(schema, "perform pg_sleep(7)")
    assert client("INCR n") == 1
    assert get_info(gateway).get("keyrail_epoch") == epoch


def test_slow_commit_keeps_the_lease_after_set_role(start_gateway, cluster, schema, set_role_url):
    assert_slow_commit_succeeds(start_gateway(url=set_role_url), cluster, schema)


def test_slow_commit_keeps_the_lease_when_pgbouncer_extends_application_name(
    start_gateway, cluster, schema
):
    with postgres.PgBouncer(cluster, application_name_add_host="1") as bouncer:
        assert_slow_commit_succeeds(start_gateway(url=bouncer.url), cluster, schema)


def test_takeover_after_set_role_terminates_the_open_commit_of_a_stopped_owner(
    start_gateway, cluster, schema, set_role_url
):
    owner = start_gateway(url=set_role_url)
    client = connect_when_ready(owner)
    with psycopg.connect(cluster.build_url("postgres")) as blocker:
        blocker.execute(f"lock table {schema}.stored_elements in share mode")
        client.send("RPUSH list x")
        wait_until(
            lambda: cluster.run_sql("select 1 from pg_locks where not granted"), TIMEOUT_SECONDS
        )
        owner.process.send_signal(signal.SIGSTOP)
        assert connect_when_ready(start_gateway(url=set_role_url))("EXISTS list") == 0
