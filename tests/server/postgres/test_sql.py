"""The SQL views, the rejection of direct writes, and key expiry without a gateway."""

import signal
from datetime import UTC, datetime

import psycopg
import pytest

from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready

YEAR_2100 = datetime(2100, 1, 1, tzinfo=UTC)
MS_2100 = int(YEAR_2100.timestamp() * 1000)
COUNT_KEYS = "select count(*) from redis.stored_keys"


def test_sql_views_return_stored_values_of_each_type(restarting_client, run_sql):
    for command in [
        f"SET text é PXAT {MS_2100}",
        "SETRANGE long 1500 end",
        "RPUSH list b c",
        "LPUSH list a",
        "HSET hash f v",
        f"HPEXPIREAT hash {MS_2100} FIELDS 1 f",
        "SADD set m",
        "ZADD zset 1.5 m",
        "XADD stream 18446744073709551615-7 f v g ''",
        "XGROUP CREATE stream g 0",
        "XREADGROUP GROUP g ann STREAMS stream >",
        "JSON.SET short $ [1]",
        f"""JSON.SET large $ '["a", "{"b" * 50_000}"]'""",
        f"""JSON.SET large $[0] '"{"a" * 30_000}"'""",
        "SWAPDB 0 3",
    ]:
        restarting_client(command)
    restarting_client("SET", b"\xff", b"\0", "PXAT", 2**63 - 1)
    max_id = "18446744073709551615-7"
    for query, expected_rows in {
        "db, value, expires_at from redis.strings where handle = 'text'": [(3, "é", YEAR_2100)],
        "value_bytes from redis.strings where key = 'long'": [(bytes(1500) + b"end",)],
        "key, value, key_bytes, value_bytes, expires_at::text from redis.strings where db = 0": [
            (None, None, b"\xff", b"\0", "infinity")
        ],
        "index, value from redis.lists order by 1": [(0, "a"), (1, "b"), (2, "c")],
        "field, value, field_expires_at from redis.hashes": [("f", "v", YEAR_2100)],
        "key, member from redis.sets": [("set", "m")],
        "member, score from redis.sorted_sets": [("m", 1.5)],
        "id, fields from redis.streams": [(max_id, ["f", "v", "g", ""])],
        "group_name, last_delivered_id from redis.stream_groups": [("g", max_id)],
        "group_name, id, consumer, deliveries from redis.stream_pending": [("g", max_id, "ann", 1)],
        "value from redis.json_documents order by key": [(["a" * 30_000, "b" * 50_000],), ([1],)],
        "type from redis.keys where key = 'long'": [("string",)],
    }.items():
        assert run_sql(f"select {query}") == expected_rows, query


def test_views_hide_expired_keys_and_fields(restarting_client, run_sql):
    restarting_client.send_bytes(
        b"SET text x PX 50\nRPUSH list x\nPEXPIRE list 50\nHSET all a 1\nHSET some a 1 b 2\n"
        b"HPEXPIRE all 50 FIELDS 1 a\nHPEXPIRE some 50 FIELDS 1 a\n"
    )
    wait_until(lambda: run_sql("select key from redis.keys") == [("some",)], TIMEOUT_SECONDS)
    wait_until(lambda: run_sql("select field from redis.hashes") == [("b",)], TIMEOUT_SECONDS)
    assert run_sql("select key from redis.strings union select key from redis.lists") == []
    assert run_sql(COUNT_KEYS) == [(4,)]


def test_direct_writes_are_refused_with_a_reason(restarting_client, run_sql, schema):
    restarting_client("HSET hash f v")
    tables = run_sql("select tablename from pg_tables where schemaname = %s", schema)
    views = run_sql("select viewname from pg_views where schemaname = %s", schema)
    statements = [f"insert into redis.{name} default values" for (name,) in tables + views]
    statements += [
        f"{verb} redis.{table}" for (table,) in tables for verb in ("delete from", "truncate")
    ]
    statements += ["update redis.hashes set value = 'x'", "update redis.stored_keys set value = ''"]
    for statement in statements:
        with pytest.raises(psycopg.Error, match="written only by keyrail") as exception_info:
            run_sql(statement)
        assert "Redis command" in exception_info.value.diag.message_hint
    assert restarting_client("HGET hash f") == b"v"


def write_expired_keys(client, run_sql, count):
    lines = (f"RPUSH k{index} x\nPEXPIRE k{index} 100\n" for index in range(count))
    client.send_bytes("".join([*lines, "SET kept x EX 1000\n"]).encode())
    wait_until(lambda: run_sql("select key from redis.keys") == [("kept",)], TIMEOUT_SECONDS)


def test_sql_expiry_respects_its_batch_size_and_round_limit(
    restarting_client, run_sql, cluster, schema
):
    write_expired_keys(restarting_client, run_sql, 20)
    run_sql("select redis.resign(epoch) from redis.lease")
    alive_query = (
        "select redis.ensure_alive('kept'), redis.ensure_alive(%s), redis.ensure_alive('k1', 5)"
    )
    assert (run_sql(alive_query, b"k0"), run_sql(COUNT_KEYS)) == ([(True, False, False)], [(20,)])
    with psycopg.connect(cluster.url) as session:
        session.execute("set keyrail.ttl_delete_batch_size = 3")
        session.execute("set keyrail.ttl_delete_max_rounds = 2")
        session.execute(f"call {schema}.delete_expired_keys()")
        session.commit()
        assert run_sql(COUNT_KEYS) == [(14,)]
        session.execute(f"select {schema}.ensure_alive(k) from concat('k', 19) k")
        with pytest.raises(psycopg.Error, match="written only by keyrail"):
            session.execute(f"delete from {schema}.stored_keys")
    with pytest.raises(psycopg.Error, match="ttl_delete_max_rounds must be a whole number"):
        run_sql("set keyrail.ttl_delete_max_rounds = 'ten'; call redis.delete_expired_keys()")
    run_sql("call redis.delete_expired_keys()")
    assert (run_sql(COUNT_KEYS), run_sql("select count(*) from redis.stored_elements")) == (
        [(1,)],
        [(0,)],
    )


def test_sql_expiry_skips_a_live_owner_and_fences_a_suspended_owner(start_gateway, run_sql):
    gateway = start_gateway("--config=import-mode=yes")  # which keeps it from expiring keys itself
    client = connect_when_ready(gateway)
    write_expired_keys(client, run_sql, 2)
    run_sql("call redis.delete_expired_keys(); select redis.ensure_alive('k0')")
    assert (run_sql(COUNT_KEYS), run_sql("select open from redis.epochs")) == ([(3,)], [(True,)])
    gateway.process.send_signal(signal.SIGSTOP)
    wait_until(
        lambda: run_sql("call redis.delete_expired_keys()") or run_sql(COUNT_KEYS) == [(1,)],
        TIMEOUT_SECONDS,
    )
    gateway.process.send_signal(signal.SIGCONT)
    assert connect_when_ready(gateway)("DBSIZE") == 1
