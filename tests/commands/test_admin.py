import inspect
from datetime import UTC, datetime, timedelta

import pytest
import redis

import keyrail
from harness.calling import wait_until
from harness.servers import create_real_server, find_free_port
from keyrail.client.registry import GROUPS, iterate_operations
from keyrail.commands.admin import parsing, records, server

SECRET = "hunter" + "2"
LIBRARY = f"""#!lua name=shop
redis.register_function{{function_name='peek', flags={{'no-writes'}},
  callback=function() return '{SECRET}' end}}"""
OTHER_BUILDS = ["redis-7.2", "redis-8.8", "valkey-9.1"]
ARGUMENTS = {"key": "stream", "groupname": "g", "event": "command", "slot": 0}


@pytest.fixture(
    scope="module",
    params=["redis-7.4", *(pytest.param(build, marks=pytest.mark.lanes) for build in OTHER_BUILDS)],
)
def populated_node(request):
    """A one-node Cluster with data for each diagnostic, and a secret that none may expose."""
    options = (
        f"--cluster-enabled yes --cluster-port {find_free_port()} --enable-debug-command local "
        "--slowlog-log-slower-than 0 --slowlog-max-len 100000 --latency-monitor-threshold 1"
    )
    with create_real_server(*options.split(), build=request.param) as node:
        direct_client = node.direct = redis.Redis(port=node.port, decode_responses=True)
        direct_client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: direct_client.cluster("INFO")["cluster_state"] == "ok")
        direct_client.config_set("masterauth", SECRET)
        direct_client.xadd("app:stream", {SECRET: SECRET}, id="5-0")
        direct_client.xgroup_create("app:stream", "g", "0")
        direct_client.xreadgroup("g", "c", {"app:stream": ">"})
        direct_client.rpush(SECRET, *[SECRET] * 100)
        direct_client.function_load(LIBRARY)
        direct_client.execute_command("DEBUG", "SLEEP", 0.01)
        yield node


@pytest.fixture(params=[2, 3])
def admin(request, connect, populated_node):
    policy = keyrail.Policy(allow_write=False, allow_prefixes="app:")
    return connect(
        f"{populated_node.url}?protocol={request.param}", namespace="app", policy=policy
    ).admin


def test_diagnostic_results_do_not_contain_secrets(admin):
    diagnostics = [
        operation
        for operation in iterate_operations(GROUPS["admin"])
        if operation.__name__ != "function_load"
    ]
    assert len(diagnostics) > 30
    for operation in diagnostics:
        args = [
            ARGUMENTS[name] for name in inspect.signature(operation).parameters if name in ARGUMENTS
        ]
        if operation.__name__ == "object_freq":  # it needs an LFU policy
            pytest.raises(keyrail.ServerError, admin.object_freq, *args)
        else:
            assert SECRET not in repr(getattr(admin, operation.__name__)(*args))
    assert SECRET not in repr([admin.slowlog_get(-1), admin.info("everything")])


def test_server_diagnostics_return_typed_records(admin, populated_node):
    now = datetime.now(UTC)
    assert abs(admin.time() - now) < timedelta(minutes=1)
    assert admin.lastsave() <= now
    assert (admin.info()["tcp_port"], admin.info("keyspace")["db0"]["keys"]) == (
        populated_node.port,
        2,
    )
    (push_entry,) = (record for record in admin.slowlog_get(-1) if record.command == "RPUSH")
    assert (push_entry.arguments, push_entry.at <= now, admin.slowlog_len() > 0) == (
        101,
        True,
        True,
    )
    assert "CONFIG SET" in {record.command for record in admin.slowlog_get(-1)}
    assert {record.name: record.worst_ms for record in admin.latency_latest()}["command"] >= 10
    assert max(latency_ms for _, latency_ms in admin.latency_history("command")) >= 10
    histogram = admin.latency_histogram("xadd")["xadd"]
    assert (histogram.calls, list(histogram.microseconds.values())) == (1, [1])
    assert admin.memory_stats()["keys.count"] == admin.dbsize() == 2
    own_connection = admin.client_info()
    assert (own_connection.lib_name, own_connection.user, own_connection.cmd) == (
        "keyrail",
        admin.acl_whoami(),
        "client|info",
    )
    assert own_connection.id in [record.id for record in admin.client_list("normal")]
    peek_info = records.FunctionInfo("peek", None, ["no-writes"])
    assert admin.function_list("sh*") == [records.Library("shop", "LUA", [peek_info])]
    assert admin.function_stats() == records.FunctionStats(None, 1, 1)


def test_key_diagnostics_return_typed_records(admin):
    assert admin.xinfo_stream("stream") == records.StreamInfo(1, 1, 1, "5-0", "5-0", "0-0")
    assert admin.xinfo_groups("stream") == [records.GroupInfo("g", 1, 1, "5-0", 1, 0)]
    assert [
        (consumer.name, consumer.pending) for consumer in admin.xinfo_consumers("stream", "g")
    ] == [("c", 1)]
    assert (admin.object_encoding("stream"), admin.object_encoding("none")) == ("stream", None)
    assert (admin.memory_usage("stream") > 0, admin.memory_usage("none")) == (True, None)


def test_cluster_diagnostics_return_typed_records(admin, populated_node):
    (node,), (shard,) = admin.cluster_nodes(), admin.cluster_shards()
    assert (node.id, node.primary, node.connected) == (admin.cluster_myid(), None, True)
    assert node.slots == shard.slots == [range(16384)]
    assert [(shard_node.id, shard_node.port) for shard_node in shard.nodes] == [
        (node.id, populated_node.port)
    ]
    assert admin.cluster_info()["cluster_slots_ok"] == 16384
    slot = admin.cluster_keyslot("stream")
    assert (slot, admin.cluster_countkeysinslot(slot)) == (
        populated_node.direct.cluster("KEYSLOT", "app:stream"),
        1,
    )


def test_channel_diagnostics_are_restricted_to_namespace_and_prefixes(connect, url):
    policy = keyrail.Policy(allow_prefixes="a*:open")
    admin = connect(url, namespace="a*", policy=policy).admin
    with connect(url).subscribe("a*:open", "a*:shut", "ab:open"):
        assert admin.pubsub_channels() == ["open"]
        assert admin.pubsub_numsub("open", "opener") == {"open": 1, "opener": 0}
    for operation in (admin.pubsub_numsub, admin.memory_usage, admin.xinfo_stream):
        pytest.raises(keyrail.PolicyError, operation, "shut")


def test_info_returns_a_mapping_on_every_server(db):
    db.set("k", "v")
    info = db.admin.info()
    assert (info["role"], info["db0"]["keys"], type(info["redis_version"])) == ("master", 1, str)


def test_info_parser_keeps_numeric_looking_text_fields_as_str():
    lines = b"# Server\r\nrun_id:123\r\nx_version:7.10\r\nsha:007\r\nratio:1.50\r\nos:a b:c\r\n"
    lines += b"module:name=a,ver=1\r\nmodule:name=b,ver=2\r\npath:/\xff\r\n"
    assert parsing.parse_info(lines) == {
        "run_id": "123",
        "x_version": "7.10",
        "sha": "007",
        "ratio": 1.5,
        "os": "a b:c",
        "module_a": {"name": "a", "ver": 1},
        "module_b": {"name": "b", "ver": 2},
        "path": "/\\xff",
    }


def test_function_stats_omits_arguments_of_running_function():
    running_function = {b"name": b"f", b"command": [b"fcall", SECRET.encode()], b"duration_ms": 7}
    stats = server.function_stats().parse({b"running_script": running_function, b"engines": {}})
    assert stats.running == records.RunningFunction("f", 7)


def test_admin_by_primary_returns_an_admin_client_per_primary(populated_node):
    with keyrail.connect(populated_node.url, namespace="app") as db:
        ((address, admin),) = db.admin_by_primary().items()
        assert address.endswith(f":{admin.info()['tcp_port']}")
        assert admin.xinfo_stream("stream").length == 1
