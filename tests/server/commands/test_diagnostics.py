"""The statistics that monitoring tools and `db.admin` read."""

import inspect
import sys
import time
import uuid

import pytest
import redis

import keyrail
from harness.differential import SocketClient, normalize_to_types
from keyrail.commands.admin import cluster, keyspace, server
from keyrail.server.background import BackgroundServer
from keyrail.server.settings import ServerSettings

# The sources of the metrics in redis_exporter's dashboards, less those of replication and AOF.
EXPORTER_FIELDS = """
    uptime_in_seconds connected_clients blocked_clients maxclients used_memory used_memory_rss
    used_memory_peak maxmemory mem_fragmentation_ratio total_system_memory total_commands_processed
    instantaneous_ops_per_sec total_connections_received rejected_connections total_net_input_bytes
    total_net_output_bytes keyspace_hits keyspace_misses expired_keys evicted_keys pubsub_channels
    used_cpu_sys used_cpu_user used_cpu_sys_children used_cpu_user_children connected_slaves
"""
ADMIN_ARGUMENTS = {"key": "stream", "groupname": "group", "event": "command", "slot": 0}
UNSUPPORTED_ADMIN_PREFIXES = ("cluster_", "object_", "latency_histogram")


def test_info_has_the_fields_that_redis_exporter_reads(keyrail_server_process, redis_py_client):
    with redis.Redis(port=keyrail_server_process.port) as client:
        fields = client.info()
    redis_fields = redis_py_client.info()
    for name in EXPORTER_FIELDS.split():
        assert (name, type(fields[name])) == (name, type(redis_fields[name]))


def test_info_lists_the_same_modules_as_module_list(keyrail_server_process):
    with redis.Redis(port=keyrail_server_process.port, decode_responses=True) as client:
        expected_modules = [
            {"name": item["name"], "ver": item["ver"]} for item in client.module_list()
        ]
        assert client.info()["modules"] == expected_modules


def test_info_counts_network_bytes(keyrail_server_process):
    with redis.Redis(port=keyrail_server_process.port) as client:
        client.config_resetstat()
        client.set("k", "x" * 100_000)
        client.mget("k", "k")
        fields = client.info("stats")
    assert fields["total_net_input_bytes"] == pytest.approx(100_000, abs=500)
    assert fields["total_net_output_bytes"] == pytest.approx(200_000, abs=500)


def read_info_field(client, name):
    return int(client("INFO").partition(b"\n%b:" % name.encode())[2].split()[0])


def test_command_rate_is_the_average_since_the_previous_info(driver, engine_client):
    assert read_info_field(engine_client, "instantaneous_ops_per_sec") == 0
    for _ in range(2000):
        engine_client("PING")
    driver.advance_clock(1000)
    assert read_info_field(engine_client, "instantaneous_ops_per_sec") == 2


def test_peak_memory_outlasts_the_data(engine_client):
    engine_client("SET", "k", "x" * 100_000)
    used_bytes = read_info_field(engine_client, "used_memory")
    engine_client("DEL k")
    assert read_info_field(engine_client, "used_memory_peak") == used_bytes > 100_000
    stats = engine_client("MEMORY STATS")
    assert stats[:2] == [b"peak.allocated", used_bytes]


def test_memory_doctor_reports_a_missing_or_nearly_reached_limit(engine_client):
    assert b"no memory limit" in engine_client("MEMORY DOCTOR")
    engine_client("CONFIG SET maxmemory 100000")
    assert b"No memory problem" in engine_client("MEMORY DOCTOR")
    engine_client("SET", "k", "x" * 95_000)
    assert b"of the 100000 bytes" in engine_client("MEMORY DOCTOR")


def test_malloc_stats_and_lolwut_describe_this_server(engine_client):
    assert int(engine_client("MEMORY MALLOC-STATS").split()[2]) == pytest.approx(
        sys.getallocatedblocks(), rel=0.1
    )
    assert engine_client("LOLWUT").startswith(f"keyrail {keyrail.__version__}".encode())


def test_replicaof_accepts_only_no_one(engine_client):
    assert engine_client("REPLICAOF no one").value == b"OK"
    assert b"keyrail copy" in engine_client("REPLICAOF host 1").value


def test_latency_commands_match_redis(differential):
    script = "local t = os.clock() while os.clock() - t < 0.03 do end"
    differential.run_commands("CONFIG SET latency-monitor-threshold 20\n LATENCY RESET nosuch")
    try:
        differential("EVAL", script, 0)
        [event] = differential(
            "LATENCY LATEST", normalize=lambda events: [normalize_to_types(events[0])]
        )
        assert event[0] == b"command"
        assert differential("LATENCY HISTORY command", normalize=normalize_to_types) == [event[1:3]]
        differential.run_commands("LATENCY RESET command\n LATENCY HISTORY command")
    finally:
        differential("CONFIG SET latency-monitor-threshold 0")


def test_timeout_closes_only_idle_connections():
    with BackgroundServer(ServerSettings(timeout=1)) as background_server:
        subscriber, blocked_client, idle_client = (
            SocketClient(background_server.port) for _ in range(3)
        )
        subscriber("SUBSCRIBE channel")
        blocked_client.send("BLPOP list 0")
        started_at = time.monotonic()
        idle_client("PING")
        with pytest.raises(EOFError):
            idle_client.read()
        assert time.monotonic() - started_at > 1
        client = SocketClient(background_server.port)
        assert (client("PUBLISH channel message"), client("RPUSH list item")) == (1, 1)
        assert blocked_client.read() == [b"list", b"item"]


@pytest.mark.parametrize("is_served", [False, True], ids=["memory", "served"])
def test_every_admin_call_works_or_raises_unsupported_error(keyrail_server_process, is_served):
    url = keyrail_server_process.url if is_served else f"memory://{uuid.uuid4().hex}"
    operations = {
        name: function
        for module in (cluster, keyspace, server)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }
    unsupported_names = set()
    with keyrail.connect(url, namespace=uuid.uuid4().hex, timeout=10) as db:
        db.xgroup_create("stream", "group", mkstream=True)
        for name, function in operations.items():
            arguments = map(ADMIN_ARGUMENTS.get, inspect.signature(function).parameters)
            try:
                getattr(db.admin, name)(*(value for value in arguments if value is not None))
            except keyrail.UnsupportedError:
                unsupported_names.add(name)
    assert len(operations) > 30
    assert unsupported_names == {
        name for name in operations if name.startswith(UNSUPPORTED_ADMIN_PREFIXES)
    }
