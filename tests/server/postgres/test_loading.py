"""Loading and unloading of values, and the number of rows that each command writes."""

import pytest

from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info, run_pipeline


def read_info(client):
    lines = client("INFO").decode().split()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def test_data_five_times_the_memory_limit_stays_readable(start_gateway):
    client = connect_when_ready(
        start_gateway("--max-memory=1mb", "--max-memory-policy=allkeys-lru")
    )
    values = [b"%04d" % number * 500 for number in range(1500)]
    run_pipeline(client, [("SET", number, value) for number, value in enumerate(values)])
    run_pipeline(
        client, [("HSET", f"h{number}", "f", value) for number, value in enumerate(values)]
    )
    assert run_pipeline(client, [("GET", number) for number in range(1500)]) == values
    assert run_pipeline(client, [("HGET", f"h{number}", "f") for number in range(1500)]) == values
    assert client("DBSIZE") == 3000
    assert int(read_info(client)["used_memory"]) <= 1 << 20


def test_collection_larger_than_the_memory_limit_is_not_reloaded_for_each_use(start_gateway):
    client = connect_when_ready(start_gateway("--max-memory=100kb"))
    client("RPUSH", "queue", *range(5000))
    for number in range(20):
        client("SET", number, "x" * 20_000)
        client("LPOP queue")
    assert int(read_info(client)["keyrail_loaded_elements"]) < 200


def test_startup_loads_no_value_and_a_group_loads_in_one_query(start_gateway):
    gateway = start_gateway()
    run_pipeline(connect_when_ready(gateway), [("SET", number, number) for number in range(300)])
    gateway.process.terminate()
    client = connect_when_ready(start_gateway())
    run_pipeline(
        client, [("TYPE", 0), ("EXPIRE", 1, 100), ("SET", 2, 2), ("DEL", 299), ("KEYS", "*")]
    )
    assert read_info(client)["keyrail_loaded_keys"] == "0"
    commands = [("GET", number) for number in range(100)] + [
        ("SET", number, number) for number in range(200, 250)
    ]
    assert run_pipeline(client, commands)[:100] == [b"%d" % number for number in range(100)]
    assert client("MGET", *range(100, 200)) == [b"%d" % number for number in range(100, 200)]
    fields = read_info(client)
    assert (fields["keyrail_loads"], fields["keyrail_loaded_keys"]) == ("2", "199")
    assert (fields["keyrail_store"], fields["keyrail_commits"]) == ("postgresql", "2")
    assert fields["keyrail_commit_batch_size"] == "77.5"
    assert float(fields["keyrail_commit_latency_ms"]) > 0


@pytest.mark.timeout(300)
@pytest.mark.parametrize("size", [2000, pytest.param(1_000_000, marks=pytest.mark.lanes)])
def test_small_change_to_a_large_value_writes_at_most_one_element(start_gateway, run_sql, size):
    client = connect_when_ready(start_gateway())
    client.socket.settimeout(240)
    client("RPUSH", "list", *range(size))
    client("HSET", "hash", *range(2000))
    client("ZADD", "zset", *range(2000))
    client("SETRANGE text 100000 x")
    run_pipeline(client, [("XADD", "stream", "*", "f", "v")] * 500)
    changes = ["RPUSH list x", "LPUSH list x", "LINSERT list BEFORE 1000 x", "HSET hash 0 x"]
    changes += ["ZINCRBY zset 1 1", "SETBIT text 7 1", "XADD stream * f v"]
    count_query = (
        "select count(*) from redis.stored_elements where xmin = (select xmin from redis.epochs)"
    )
    for command, row_count in [*((change, 1) for change in changes), ("RENAME list other", 0)]:
        client(command)
        assert run_sql(count_query) == [(row_count,)], command


def test_expiry_change_does_not_resend_a_long_string(start_gateway, store_proxy, run_sql):
    client = connect_when_ready(start_gateway(url=store_proxy.store_url))
    client("SET", "session", "x" * 10_000)
    store_proxy.requests.clear()
    client("GETEX session PXAT 9000000000000")
    assert run_sql("select expires_ms from redis.stored_keys") == [(9_000_000_000_000,)]
    assert len(store_proxy.requests) < 10_000
    run_pipeline(client, [("PERSIST", "session"), ("SET", "session", "short", "KEEPTTL")])
    assert run_sql("select value, expires_at from redis.strings") == [("short", None)]


def test_unloaded_keys_and_fields_expire(start_gateway, restarting_client, run_sql):
    restarting_client.send_bytes(
        b"RPUSH list x\nPEXPIRE list 200\nHSET h a 1 b 2\nHPEXPIRE h 200 FIELDS 1 a\n"
    )
    run_sql("select redis.resign(epoch) from redis.lease")
    connect_when_ready(start_gateway())
    wait_until(
        lambda: run_sql("select handle from redis.stored_elements") == [(b"b",)], TIMEOUT_SECONDS
    )
    assert run_sql("select handle from redis.stored_keys") == [(b"h",)]


@pytest.mark.parametrize(
    ("add_command", "scan_command"), [("HSET", "HSCAN"), ("SADD", "SSCAN"), ("ZADD", "ZSCAN")]
)
def test_scan_completes_when_its_value_is_changed_and_unloaded_between_pages(
    start_gateway, add_command, scan_command
):
    gateway = start_gateway("--max-memory=2mb")
    client = connect_when_ready(gateway)
    members = [b"%d" % index for index in range(2000)]
    client(
        add_command, "scanned", *(argument for member in members for argument in (member, member))
    )
    filler_keys = [f"filler{index}" for index in range(5)]
    run_pipeline(client, [("SET", key, "x" * 500_000) for key in filler_keys])
    cursor, returned_members = 0, set()
    for page_index in range(20):
        loads_before = get_info(gateway)["keyrail_loads"]
        cursor, page = client(scan_command, "scanned", cursor, "COUNT", 200)
        assert get_info(gateway)["keyrail_loads"] != loads_before
        returned_members.update(page)
        if cursor == b"0":
            break
        client(add_command, "scanned", 5000 + page_index, 5000 + page_index)
        for key in filler_keys:
            client("STRLEN", key)
    assert cursor == b"0"
    assert returned_members >= set(members)
