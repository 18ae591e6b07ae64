"""A command on a large collection reads what it uses, and a long load delays no other client."""

import contextlib
import signal
import socket

import psycopg
import pytest

from harness.calling import wait_until
from harness.differential import TaggedReply
from harness.postgres import (
    REFUSED,
    TIMEOUT_SECONDS,
    connect_when_ready,
    get_info,
    read_until_closed,
    run_pipeline,
)

OK = TaggedReply("+", b"OK")
SIZE = 3000
PAGE_ROWS = 32  # at the memory limit of the `gateway` fixture


@pytest.fixture
def gateway(start_gateway):
    return start_gateway("--max-memory=256kb", "--unlogged")


@pytest.fixture
def client(gateway):
    return connect_when_ready(gateway)


def unload_values(client):
    client("SET", "filler", "x" * 300_000)


def get_loaded_element_count(gateway):
    return int(get_info(gateway)["keyrail_loaded_elements"])


def assert_cold_replies(gateway, client, expected_replies, max_page_count):
    """Run each command on unloaded values, and check its reply and the rows that it loads."""
    for command, expected_reply in expected_replies:
        unload_values(client)
        initial_count = get_loaded_element_count(gateway)
        assert client(command) == expected_reply, command
        loaded_count = get_loaded_element_count(gateway) - initial_count
        assert loaded_count <= max_page_count * PAGE_ROWS, command


def add_sorted_set(client, key="zset"):
    client("ZADD", key, *(part for index in range(SIZE) for part in (index, f"m{index}")))
    unload_values(client)


@contextlib.contextmanager
def receive_together(gateway):
    """Make the gateway receive, in one group and in order, the requests sent inside the block."""
    gateway.process.send_signal(signal.SIGSTOP)
    yield
    gateway.process.send_signal(signal.SIGCONT)


def test_commands_on_a_cold_list_load_at_most_two_pages(gateway, client, run_sql):
    client("RPUSH", "list", *range(SIZE))
    expected_replies = [
        ("LLEN list", SIZE),
        ("LPOP list", b"0"),
        ("RPOP list 2", [b"2999", b"2998"]),
        ("LPUSH list first", SIZE - 2),
        ("LMOVE list list LEFT RIGHT", b"first"),
        ("BLPOP list 0", [b"list", b"1"]),
        ("LINDEX list 1500", b"1502"),
        ("LSET list 1000 new", OK),
        ("LRANGE list -2 -1", [b"2997", b"first"]),
        ("LREM list 1 3", 1),
        ("RENAME list other", OK),
        ("LTRIM other 998 1000", OK),
        ("LRANGE other 0 -1", [b"1001", b"new", b"1003"]),
    ]
    assert_cold_replies(gateway, client, expected_replies, max_page_count=2)
    assert run_sql("select count(*) from redis.stored_elements") == [(3,)]


def test_commands_on_a_cold_stream_load_neither_its_entries_nor_its_pending_entries(
    gateway, client, run_sql
):
    run_pipeline(client, [("XADD", "s", index, "f", "v") for index in range(1, SIZE + 1)])
    client("XGROUP CREATE s g 0")
    client("XREADGROUP GROUP g ann COUNT 2000 STREAMS s >")
    expected_replies = [
        ("XLEN s", SIZE),
        ("XADD s 5000 f v", b"5000-0"),
        ("XREADGROUP GROUP g bob COUNT 1 STREAMS s >", [[b"s", [[b"2001-0", [b"f", b"v"]]]]]),
        ("XACK s g 1500 2001 2002", 2),
        ("XACK s g 1500", 0),
        ("XREVRANGE s + - COUNT 1", [[b"5000-0", [b"f", b"v"]]]),
        ("XDEL s 2500", 1),
        ("XTRIM s MINID 1001", 1000),
        ("XTRIM s MAXLEN ~ 750", 1199),
        ("XTRIM s MAXLEN 10", 791),
    ]
    # The groups come with one scan page, which is four pages long, of pending entries.
    assert_cold_replies(gateway, client, expected_replies, max_page_count=7)
    assert client("XPENDING s g") == [1999, b"1-0", b"2000-0", [[b"ann", b"1999"]]]
    assert run_sql("select count(*) from redis.streams") == [(10,)]


def test_point_commands_on_cold_hashes_and_sets_load_only_their_members(gateway, client):
    client("HSET", "hash", *(index // 2 for index in range(2 * SIZE)))
    client("SADD", "set", *range(SIZE))
    add_sorted_set(client)
    expected_replies = [
        ("HMGET hash 7 none", [b"7", None]),
        ("HSET hash 7 a new b", 1),
        ("HINCRBY hash 8 1", 9),
        ("HDEL hash 9 none", 1),
        ("HLEN hash", SIZE),
        ("SADD set 1 new", 1),
        ("SREM set 2", 1),
        ("SMISMEMBER set 1 2", [1, 0]),
        ("SCARD set", SIZE),
        ("ZINCRBY zset 1 m5", b"6"),
        ("ZREM zset m6", 1),
        ("ZCARD zset", SIZE - 1),
        ("MGET hash set", [None, None]),
    ]
    assert_cold_replies(gateway, client, expected_replies, max_page_count=1)
    assert get_loaded_element_count(gateway) == 9


def test_hash_with_few_long_values_keeps_its_insertion_order(client):
    client("HSET", "hash", "z", "x" * 100_000, "a", 1)
    unload_values(client)
    client("HSET hash m 1")
    unload_values(client)
    assert client("HKEYS hash") == [b"z", b"a", b"m"]


def test_partial_set_is_deleted_with_its_last_member(client, run_sql):
    client("SADD", "set", *range(SIZE))
    for start in (0, SIZE // 2):
        unload_values(client)
        assert client("EXISTS set") == 1
        assert client("SREM", "set", *range(start, start + SIZE // 2)) == SIZE // 2
    assert client("EXISTS set") == 0
    assert run_sql("select count(*) from redis.stored_elements") == [(0,)]


def test_unloaded_field_of_a_partial_hash_expires(client, run_sql):
    client("HSET", "hash", *range(2 * SIZE))
    client("HPEXPIRE hash 500 FIELDS 1 0")
    unload_values(client)
    client("HPEXPIRE hash 9000000 FIELDS 1 2")
    client("HPERSIST hash FIELDS 1 2")
    query = "select count(*) from redis.stored_elements"
    wait_until(lambda: run_sql(query) == [(SIZE - 1,)], TIMEOUT_SECONDS)
    assert client("HMGET hash 0 2") == [None, b"3"]


def test_busy_hash_that_fits_in_memory_is_loaded_completely(start_gateway):
    gateway = start_gateway("--max-memory=4mb", "--unlogged")
    client = connect_when_ready(gateway)
    client("HSET", "hash", *range(2 * SIZE))
    client("SET", "filler", "x" * (5 << 20))
    run_pipeline(client, [("HGET", "hash", "none")] * 100)
    wait_until(lambda: get_loaded_element_count(gateway) == SIZE, TIMEOUT_SECONDS)
    query_count = get_info(gateway)["keyrail_loads"]
    assert client("HGET hash none") is None
    assert get_info(gateway)["keyrail_loads"] == query_count


def test_busy_lists_that_exceed_the_memory_limit_together_are_not_reloaded(gateway, client):
    for key in "abc":
        client("RPUSH", key, *["x" * 100] * 500)  # 41% of the limit
    for _ in range(100):
        assert run_pipeline(client, [("LPOP", key) for key in "abc"]) == [b"x" * 100] * 3
    assert 0 < get_loaded_element_count(gateway) <= 3 * (100 + PAGE_ROWS)


def test_scan_of_a_list_larger_than_the_memory_limit_stays_within_it(client):
    client("RPUSH", "list", *(f"{index % 100:0100}" for index in range(SIZE)))
    unload_values(client)
    transaction = [("MULTI",), ("LREM", "list", 0, f"{7:0100}"), ("INFO", "memory"), ("EXEC",)]
    removed_count, memory_info = run_pipeline(client, transaction)[-1]
    used_bytes = int(memory_info.split(b"used_memory_dataset:")[1].split()[0])
    assert (removed_count, used_bytes < 256 << 10) == (SIZE // 100, True)
    expected_items = [b"%0100d" % (index % 100) for index in range(SIZE) if index % 100 != 7]
    assert client("LRANGE list 0 -1") == expected_items


def test_writes_run_while_another_command_waits_for_a_complete_load(gateway, client):
    add_sorted_set(client)
    writer = connect_when_ready(gateway)
    with receive_together(gateway):
        client.send_bytes(b"INCR n\r\nZRANK zset m2000\r\nINCR n\r\n")
        writer.send_bytes(b"ZADD zset -1 a -1 b -1 m2999\r\nZREM zset m999\r\n")
    assert [writer.read(), writer.read()] == [2, 1]
    assert [client.read() for _ in range(3)] == [1, 2002, 2]
    assert client("ZCARD zset") == SIZE + 1


@pytest.mark.parametrize(
    ("change", "expected_reply"),
    [("DEL zset", None), ("FLUSHALL", None), ("SWAPDB 0 1", None), ("RENAME other zset", 5)],
)
def test_deferred_command_sees_a_replacement_of_its_value(gateway, client, change, expected_reply):
    add_sorted_set(client, "other")
    client("ZADD", "zset", *(part for index in range(SIZE) for part in (-index, f"m{index}")))
    unload_values(client)
    writer = connect_when_ready(gateway)
    with receive_together(gateway):
        client.send("ZRANK zset m5")
        writer.send(change)
    assert client.read() == expected_reply


def test_deferred_command_keeps_all_of_its_values_until_it_has_run(gateway, client):
    for key in "ab":
        add_sorted_set(client, key)
    assert client("ZINTERCARD 2 a b") == SIZE
    assert get_loaded_element_count(gateway) == 2 * SIZE
    unload_values(client)
    assert client("ZRANK b m5") == 5  # the last large value stays loaded, and the other does not
    assert client("ZRANK a m5") == 5
    assert get_loaded_element_count(gateway) == 3 * SIZE


def test_deferred_write_runs_after_its_client_has_half_closed(client):
    add_sorted_set(client)
    client.send_bytes(b"ZPOPMIN zset\r\nZCARD zset\r\n")
    client.socket.shutdown(socket.SHUT_WR)
    assert read_until_closed(client) == [[b"m0", b"0"], SIZE - 1]


def test_deferred_requests_are_refused_when_the_epoch_ends(start_gateway, store_proxy):
    gateway = start_gateway("--max-memory=256kb", url=store_proxy.store_url)
    client = connect_when_ready(gateway)
    add_sorted_set(client)
    store_proxy.requests.clear()
    store_proxy.on_request = lambda data: (
        None
        if b".read_range(" in data and store_proxy.requests.count(b".read_range(") > 3
        else data
    )
    client.send_bytes(b"INCR n\r\nZPOPMIN zset\r\nINCR n\r\n")
    assert read_until_closed(client) == [1, REFUSED, REFUSED]
    store_proxy.restore_traffic()
    assert run_pipeline(connect_when_ready(gateway), [("ZCARD", "zset"), ("GET", "n")]) == [
        SIZE,
        b"1",
    ]


def test_script_loads_a_complete_value_without_running_twice(client):
    add_sorted_set(client)
    script = "redis.call('INCR', 'runs') return redis.call('ZRANK', KEYS[1], 'm2000')"
    assert client("EVAL", script, 1, "zset") == 2000
    assert client("GET runs") == b"1"


def test_large_bitmap_loads_in_the_background_and_keeps_a_concurrent_write(gateway, client):
    client("SETRANGE", "bitmap", 0, b"\x01" * 100_000)
    client("SETBIT bitmap 0 1")
    unload_values(client)
    writer = connect_when_ready(gateway)
    with receive_together(gateway):
        client.send("BITCOUNT bitmap")
        writer.send_bytes(b"MULTI\r\nSETBIT bitmap 1 1\r\nEXEC\r\n")
    assert client.read() == 100_002


@pytest.mark.parametrize("command", ["ZRANK zset m5", "LRANGE list 0 -1"])
def test_missing_rows_of_a_large_value_cause_an_error_reply(client, cluster, schema, command):
    client("RPUSH", "list", *range(SIZE))
    add_sorted_set(client)
    cluster.run_sql(
        f"set keyrail.writing = 'on'; delete from {schema}.stored_elements "
        "where data = '500' or handle = 'm500'"
    )
    assert b"the stored value is damaged" in client(command).value
    assert client("DEL list zset") == 2


def test_sql_reads_one_member_and_the_end_of_a_stream_through_the_index(
    client, cluster, schema, run_sql
):
    add_sorted_set(client)
    client("HSET", "hash", *range(2 * SIZE), "f" * 600, "long")
    run_pipeline(client, [("XADD", "s", index, "f", index) for index in range(1, SIZE + 1)])
    client("XGROUP CREATE s g 0")
    expected_rows = {
        "score from {}.sorted_sets where db = 0 and handle = 'zset' and member_bytes = 'm7'": [
            (7,)
        ],
        f"value from {{}}.hashes where handle = 'hash' and field_bytes = '{'f' * 600}'": [
            ("long",)
        ],
        "id, fields from {}.last_stream_entries('s', 2)": [
            ("3000-0", ["f", "3000"]),
            ("2999-0", ["f", "2999"]),
        ],
    }
    run_sql("analyze redis.stored_keys, redis.stored_elements")
    for query, rows in expected_rows.items():
        with psycopg.connect(cluster.url) as connection:
            assert connection.execute(f"select {query.format(schema)}").fetchall() == rows
            [(read_count,)] = connection.execute(
                "select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables "
                f"where relid = '{schema}.stored_elements'::regclass"
            )
        assert 0 < read_count < 20, query
