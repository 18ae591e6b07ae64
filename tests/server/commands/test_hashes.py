import contextlib
import itertools

import pytest

from harness import servers
from harness.differential import DifferentialClient, SocketClient, normalize_pair_order
from harness.sequences import compare_sequences

PLACEHOLDER_VALUES = {
    "key": ["a", "a", "a", "b", "text"],
    "field": ["f", "g", "h", "''"],
    "value": [1, -5, 1.5, "x", "''", "inf", "' 1'", "1e3", 2**63 - 1],
    "count": [0, 1, 2, 9, -1, -6, "x"],
    "seconds": [0, 1, 4000000000, 4000000000, 4000000001, 4100000000, -1, "x", 2**46],
    "condition": ["", "", "NX", "xx", "GT", "LT", "BAD"],
    "fields": ["FIELDS 1 f", "fields 2 g h", "FIELDS 3 f f g"] * 4
    + ["FIELDS 0 f", "FIELDS 2 f", "FIELDS x f", "FIELD 1 f", "FIELDS 1 f g"],
    "entries": ["FIELDS 1 f 1", "fields 2 g 2 h 3", "FIELDS 2 f 4 f 5"] * 3 + ["FIELDS 2 f 1"],
    "option": [
        "",
        "",
        "",
        "FNX",
        "fxx",
        "KEEPTTL",
        "PERSIST",
        "EXAT 4000000000",
        "PXAT 1",
        "EX -1",
    ],
}
CHECKS = "HGETALL a\nHGETALL b\nHPEXPIRETIME a FIELDS 3 f g h"


def test_random_hash_commands_match_redis(connect_differential):
    templates = """
        HSET {key} {field} {value} {field} {value}
        HSET {key} {field} {value} {field}
        HMSET {key} {field} {value}
        HMSET {key} {field} {value} {field}
        HSETNX {key} {field} {value}
        HDEL {key} {field} {field}
        HGET {key} {field}
        HMGET {key} {field} {field}
        HGETALL {key}
        HKEYS {key}
        HVALS {key}
        HLEN {key}
        HEXISTS {key} {field}
        HSTRLEN {key} {field}
        HINCRBY {key} {field} {value}
        HINCRBYFLOAT {key} {field} {value}
        HSCAN {key} 0
        HSCAN {key} 0 MATCH [fg] COUNT {count} NOVALUES
        ?HRANDFIELD {key}
        ?HRANDFIELD {key} {count}
        ?HRANDFIELD {key} {count} WITHVALUES
        HRANDFIELD {key} {count} WITHSCORES
    """
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup="SET text 1", checks=CHECKS
    )


def test_random_hash_field_expiry_commands_match_redis(connect_differential):
    # Redis reorders a small hash by expiry time, so no template depends on field order.
    templates = """
        HSET {key} {field} 1 {field} 2
        HSET {key} {field} 1
        HINCRBY {key} {field} 1
        HINCRBYFLOAT {key} {field} 1
        HDEL {key} {field}
        HEXPIREAT {key} {seconds} {condition} {fields}
        HPEXPIREAT {key} {seconds}001 {condition} {fields}
        HEXPIRE {key} 0 {condition} {fields}
        HPEXPIRE {key} 0 {fields}
        HPERSIST {key} {fields}
        HEXPIRETIME {key} {fields}
        HPEXPIRETIME {key} {fields}
        ?HTTL {key} {fields}
        ?HPTTL {key} {fields}
        HMGET {key} f g h
        COPY a b REPLACE
    """
    checks = "HPEXPIRETIME a FIELDS 3 f g h\nHPEXPIRETIME b FIELDS 3 f g h"
    compare_sequences(
        connect_differential, templates, PLACEHOLDER_VALUES, setup="SET text 1", checks=checks
    )


def test_hsetex_hgetex_and_hgetdel_match_redis_8(driver):
    templates = """
        HSETEX {key} {option} {option} {entries}
        HSETEX {key} {entries} {option}
        HGETEX {key} {option} {fields} {option}
        HGETDEL {key} {fields}
        HPEXPIRETIME {key} FIELDS 3 f g h
        HMGET {key} f g h
    """
    with (
        servers.create_real_server(build="redis-8.8") as redis_server,
        contextlib.ExitStack() as exit_stack,
    ):

        def create_differential_client():
            differential = DifferentialClient(driver.connect(), SocketClient(redis_server.port))
            return exit_stack.enter_context(contextlib.closing(differential))

        compare_sequences(
            create_differential_client, templates, PLACEHOLDER_VALUES, setup="SET text 1"
        )


def test_hrandfield_with_extreme_count_matches_redis(differential):
    differential("HSET a f 1")
    differential("HRANDFIELD a -9223372036854775808")
    differential("HRANDFIELD a -4611686018427387904 WITHVALUES")
    differential("HRANDFIELD a 9223372036854775807")


def test_large_hash_matches_redis_before_and_after_deletion(differential):
    differential("HSET", "a", *range(2000))
    differential("HGETALL a", normalize=normalize_pair_order)
    differential("HDEL", "a", *range(6, 2000))
    differential("HGETALL a", normalize=normalize_pair_order)


def test_httl_reports_relative_field_expiry(engine_client):
    engine_client("HSET a f 1 g 1")
    engine_client("HEXPIRE a 1000 FIELDS 1 f")
    engine_client("HGETEX a PX 2000000 FIELDS 1 g")
    assert engine_client("HTTL a FIELDS 2 f g") == pytest.approx([1000, 2000], abs=50)
    assert engine_client("HPTTL a FIELDS 2 f g") == pytest.approx(
        [1_000_000, 2_000_000], abs=50_000
    )


def test_hash_fields_expire_actively_without_access(driver, engine_client):
    subscriber = driver.connect()
    engine_client("HSET a soon 1 later 2")
    engine_client("HEXPIRE a 100 FIELDS 1 soon")
    engine_client("HEXPIRE a 1000 FIELDS 1 later")
    engine_client("RENAME a b")
    engine_client("CONFIG SET notify-keyspace-events KA")
    subscriber("SUBSCRIBE __keyspace@0__:b")
    driver.advance_clock(101)
    assert driver.engine.databases[0].data[b"b"].members == {b"later": b"2"}
    driver.advance_clock(1000)
    assert not driver.engine.databases[0].data
    assert [subscriber.read()[2] for _ in range(3)] == [b"hexpired", b"hexpired", b"del"]


def test_expired_field_is_removed_on_access_before_active_expiry(
    driver, engine_client, monkeypatch
):
    monkeypatch.setattr(driver, "run_timers", lambda: None)
    engine_client("HSET a soon 1 kept 2")
    engine_client("HEXPIRE a 100 FIELDS 1 soon")
    driver.advance_clock(101)
    assert engine_client("HGETALL a") == [b"kept", b"2"]
    assert engine_client("HINCRBY a soon 5") == 5
    assert engine_client("HTTL a FIELDS 1 soon") == [-1]


def test_hscan_returns_all_retained_fields_during_deletions(engine_client):
    engine_client("HSET", "a", *(number for number in range(1000) for _ in "kv"))
    cursor, scanned_fields, fields_to_delete = (
        b"0",
        set(),
        (number for number in range(1000) if number % 5),
    )
    while True:
        cursor, page = engine_client("HSCAN", "a", cursor)
        assert page[::2] == page[1::2]
        scanned_fields.update(map(int, page))
        engine_client("HDEL", "a", "none", *itertools.islice(fields_to_delete, 20))
        if cursor == b"0":
            break
    assert scanned_fields >= set(range(0, 1000, 5))
