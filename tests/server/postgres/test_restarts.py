"""All data survives a restart. `make lanes` reruns every differential test in the same way."""

import contextlib
import os
from typing import ClassVar

import pytest

from harness import postgres
from harness.differential import pack_command
from harness.sequences import compare_sequences
from keyrail.server.postgres import statements
from keyrail.server.values.base import VALUE_CLASSES, Element, Value

LIBRARY = "#!lua name=lib\nredis.register_function('echo', function(k, a) return a[1] end)"


@pytest.fixture
def keyrail_backend(postgresql):
    with contextlib.closing(
        postgres.RestartingEngineDriver(postgresql(postgres.BUILDS[1]))
    ) as driver:
        yield driver


@pytest.fixture
def protocol():
    return 3


def test_random_commands_match_redis_across_restarts(connect_differential):
    words = {"k": "abc", "x": ["x", "y", "''", "z" * 600], "n": [0, 1, 2, -1], "db": [0, 1]}
    templates = """
        SET {k} {x}
        SET s{k} {x} PXAT 9000000000000000000
        APPEND s{k} {x}
        SETRANGE s{k} 2000 {x}
        GET s{k}
        LPUSH l{k} {x} {x}
        LINSERT l{k} AFTER {x} {x}
        RPOPLPUSH l{k} l{k}
        LREM l{k} {n} {x}
        LRANGE l{k} 0 -1
        HSET h{k} {x} {x}
        HDEL h{k} {x}
        HPEXPIREAT h{k} 9000000000000 FIELDS 1 {x}
        HPEXPIRETIME h{k} FIELDS 2 x y
        ~HKEYS h{k}
        SADD t{k} {x} {x}
        SMOVE t{k} t{k} {x}
        ~SMEMBERS t{k}
        ZADD z{k} {n} {x} -inf {x}
        ZPOPMAX z{k}
        ZRANGE z{k} 0 -1 WITHSCORES
        PFADD p {x}
        PFCOUNT p
        RENAME l{k} l{k}
        RENAME h{k} {k}
        COPY z{k} {k} REPLACE
        MOVE l{k} {db}
        TYPE {k}
        DEL {k} t{k}
        PEXPIREAT l{k} 9000000000000
        PERSIST l{k}
        PEXPIRETIME l{k}
        PEXPIRETIME s{k}
        SELECT {db}
        SWAPDB 0 1
        ~KEYS *
    """
    compare_sequences(connect_differential, templates, words, examples=15)


def test_stream_groups_and_functions_survive_restarts(differential):
    differential("FUNCTION", "LOAD", LIBRARY)
    differential.run_commands("""
        FCALL echo 0 hello
        XADD s 1-1 f v
        XADD s 2-1 f v g w
        XADD s 3-1 f v
        XGROUP CREATE s g 0
        XREADGROUP GROUP g ann COUNT 2 STREAMS s >
        XCLAIM s g bob 0 2-1
        XACK s g 1-1
        XDEL s 3-1
        XPENDING s g
        XINFO GROUPS s
        XADD s 3-1 f v
        XREADGROUP GROUP g bob STREAMS s 0
        FUNCTION DELETE lib
        FCALL echo 0 hello
    """)


@pytest.mark.parametrize(
    "steps",
    [
        "RENAME a c; RENAME b a; RENAME c b; RPUSH a 9; LPOP b",
        "MOVE a 1; FLUSHDB; RPUSH a 7",
        "RPUSH a 9; SWAPDB 0 1; FLUSHDB; RPUSH a 8; SWAPDB 0 1; RPOP b",
        "DEL a b; FLUSHDB",
        "FLUSHALL; RPUSH b 1",
        "SET a text; RENAME b a; SET b text; APPEND b more",
        "COPY a c; RPUSH c 5; DEL a; RENAME c a; PEXPIREAT b 9000000000000",
    ],
)
def test_values_moved_in_one_commit_are_stored_without_orphan_elements(
    differential, keyrail_backend, steps
):
    differential.run_commands(
        "RPUSH a 1 2 3\nRPUSH b 4 5\nMULTI\n" + steps.replace(";", "\n") + "\nEXEC"
    )
    expected_count = 0
    for db in (0, 1):
        differential("SELECT", db)
        for key in "abc":
            differential("PEXPIRETIME", key)
            items, text = differential("LRANGE", key, 0, -1), differential("GET", key)
            expected_count += len(items) if isinstance(items, list) else isinstance(text, bytes)
    row_count = keyrail_backend.engine.store.connection.execute(
        "select count(*) from {schema}.stored_elements"
    )
    assert int(row_count) == expected_count


def test_keys_and_fields_of_any_length_and_content_are_stored(differential):
    random_name = os.urandom(20_000)
    for name in (
        b"",
        b"\0\xff'",
        random_name[:511],
        random_name[:512],
        random_name,
        random_name + b"1",
        random_name + b"2",
    ):
        differential("HSET", name, name, name, name + b"x", b"")
        differential("HDEL", name, name + b"x")
        differential("PEXPIREAT", name, 9_000_000_000_000)
        differential("HGETALL", name)
    differential("DEL", random_name + b"1")
    differential.run_commands("~KEYS *")


def test_group_larger_than_one_statement_is_stored(differential, monkeypatch):
    monkeypatch.setattr(statements, "MAX_STATEMENT_BYTES", 10_000)
    values = [os.urandom(size) for size in (30_000, *[500] * 100)]
    differential.run_commands("MULTI")
    differential("RPUSH", "list", *values)
    differential("MSET", *(argument for pair in enumerate(values) for argument in pair))
    differential.run_commands("EXEC\nLRANGE list 0 -1")
    differential("MGET", *range(len(values)))


def test_scan_completes_when_its_value_is_reloaded_for_every_page(keyrail_backend):
    client = keyrail_backend.connect()
    client("SADD", "set", *range(300))
    cursor, members = b"0", []
    for _ in range(6):
        cursor, page = client("SSCAN", "set", cursor, "COUNT", 50)
        members += page
    assert (cursor, sorted(map(int, members))) == (b"0", list(range(300)))


def test_unknown_storage_type_is_preserved_and_loads_once_registered(keyrail_backend, monkeypatch):
    class UnknownValue(Value):
        type_name, event_class = "Novel-RL", "d"
        rows: ClassVar = [Element(b"", b"", 0.0), Element(b"\0", b"data", None)]

        def should_delete(self):
            return False

        def estimate_size(self):
            return 1

        def encode_header(self):
            return b"\0head"

        def iter_elements(self):
            return reversed(self.rows)

        @classmethod
        def from_elements(cls, header, elements):
            assert (header, list(elements)) == (b"\0head", cls.rows)
            return cls()

    UnknownValue.storage_type = "novel"
    client, db = keyrail_backend.connect(), keyrail_backend.engine.databases[0]
    db.put(b"k", UnknownValue(), "")
    keyrail_backend.flush_output()
    assert client("TYPE k").value == b"Novel-RL"
    assert b"later release" in client("TOUCH k").value
    monkeypatch.setitem(VALUE_CLASSES, "novel", UnknownValue)
    client.send_bytes(pack_command("TOUCH k") + pack_command("DEL k"))
    assert [client.read(), client.read()] == [1, 1]
