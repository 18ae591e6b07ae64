"""Storage of JSON documents and Bloom filters, and how the server advertises their modules."""

import contextlib
import json
import random

import pytest
import redis

import keyrail
from harness import postgres
from harness.differential import DifferentialClient, SocketClient
from harness.engines import StoreCheckingDriver
from keyrail.server.values.chunked_text import ChunkedText

LARGE_DOCUMENT = json.dumps(
    {"users": [{"id": user_id, "name": "x" * 80} for user_id in range(3000)], "count": 9}
)


def count_changed_rows(driver, key, *command):
    def get_rows():
        return dict(driver.engine.store.records[0, key][2])

    old_rows = get_rows()
    driver.connect()(*command)
    new_rows = get_rows()
    return sum(old_rows.get(row_id) != new_rows.get(row_id) for row_id in old_rows | new_rows)


def test_small_edit_of_large_document_writes_at_most_three_rows():
    driver = StoreCheckingDriver(unload=True)
    driver.connect()("JSON.SET", "d", "$", LARGE_DOCUMENT)
    assert len(driver.engine.store.records[0, b"d"][2]) > 15
    for command in (
        "JSON.NUMINCRBY d $.count 1",
        "JSON.ARRINSERT d $.users 0 {}",
        "JSON.DEL d $.users[1500]",
        "JSON.ARRAPPEND d $.users {}",
    ):
        assert 1 <= count_changed_rows(driver, b"d", command) <= 3


def test_bloom_add_marks_only_modified_chunks_dirty():
    driver = StoreCheckingDriver(unload=False)
    client = driver.connect()
    client("BF.RESERVE f 0.01 200000")
    assert not driver.engine.store.records[0, b"f"][2]
    client("BF.MADD", "f", *range(1000))
    assert len(driver.engine.store.records[0, b"f"][2]) > 250
    bloom = driver.engine.databases[0].data[b"f"]
    bloom.add(b"new")
    assert 1 <= len(bloom.dirty) <= 8


def test_chunked_text_reports_changed_rows_and_bounds_chunk_count(monkeypatch):
    monkeypatch.setattr("keyrail.server.values.chunked_text._CHUNK_BYTES", 16)
    rng, chunked_text, text, stored_rows = random.Random(1), ChunkedText(), b"", {}
    for _ in range(3000):
        offset, removed_length = rng.randint(0, len(text)), rng.choice([0, 1, 5, 60])
        inserted_bytes = bytes(rng.choices(b"ab", k=rng.choice([0, 1, 5, 60])))
        text = text[:offset] + inserted_bytes + text[offset + removed_length :]
        for row_id in chunked_text.replace_text(text):
            stored_rows[row_id] = chunked_text.rows.get(row_id)
        assert {row_id: data for row_id, data in stored_rows.items() if data} == chunked_text.rows
        assert chunked_text.get_text() == text
        assert len(chunked_text.rows) <= len(text) // 8


@pytest.mark.parametrize("copy_command", ["COPY", "DUMP"])
def test_json_and_bloom_copies_are_complete_and_independent(engine_client, copy_command):
    engine_client("JSON.SET", "d", "$", LARGE_DOCUMENT)
    engine_client("BF.MADD", "f", *range(300))
    for key in ("d", "f"):
        if copy_command == "COPY":
            engine_client("COPY", key, key + "2")
        else:
            engine_client("RESTORE", key + "2", 0, engine_client("DUMP", key))
    engine_client("JSON.CLEAR d")
    engine_client("BF.ADD f new")
    assert json.loads(engine_client("JSON.GET d2")) == json.loads(LARGE_DOCUMENT)
    assert engine_client("BF.MEXISTS", "f2", "new", *range(300)) == [0] + [1] * 300


def test_json_and_bloom_values_persist_across_postgresql_restarts(postgresql, real_redis):
    with (
        contextlib.closing(
            postgres.RestartingEngineDriver(postgresql(postgres.BUILDS[0]))
        ) as driver,
        contextlib.closing(SocketClient(real_redis.port)) as redis_client,
    ):
        # keyrail restarts from its tables after each command.
        differential = DifferentialClient(driver.connect(), redis_client)
        differential("FLUSHALL")
        differential("JSON.SET", "d", "$", LARGE_DOCUMENT)
        differential("BF.MADD", "f", *range(2000))
        differential.run_commands("""
            JSON.ARRINSERT d $.users 7 '"é\\u0000"'
            JSON.NUMINCRBY d $.count 0.5
            RENAME d e
            JSON.DEL e $.users[1000:2900]
            JSON.GET e
            JSON.ARRTRIM e $.users 5 8
            JSON.GET e
            TYPE e
            BF.ADD f new
            BF.INFO f
            BF.RESERVE empty 0.001 100000
            BF.ADD empty x
            BF.SCANDUMP empty 1
        """)
        differential("BF.MEXISTS", "f", "new", *range(1000, 3000))


def test_server_advertises_only_json_and_bloom_modules(keyrail_server_process):
    with redis.Redis(port=keyrail_server_process.port, decode_responses=True) as client:
        assert [module["name"] for module in client.module_list()] == ["ReJSON", "bf"]
        names = client.command_list()
        assert {name.split(".")[0] for name in names if "." in name} == {"json", "bf"}
        assert set(client.command_list(module="bf")) == {
            command_name for command_name in names if command_name.startswith("bf.")
        }
    with keyrail.connect(keyrail_server_process.url, timeout=10) as db:
        extensions = {"JSON", "SEARCH", "TIME_SERIES", "PROBABILISTIC"}
        assert db.capabilities.available & extensions == {"JSON"}  # PROBABILISTIC needs five types


def test_redis_py_json_and_bloom_clients_parse_server_replies(keyrail_server_process, protocol):
    with redis.Redis(port=keyrail_server_process.port, protocol=protocol) as client:
        client.flushall()
        documents = client.json()
        assert documents.set("d", ".", {"tags": ["a"], "n": 1})
        assert documents.arrappend("d", "$.tags", "b") == [2]
        assert documents.get("d") == {"tags": ["a", "b"], "n": 1}
        assert documents.debug("MEMORY", "d") > 0
        assert client.bf().create("f", 0.01, 1000)
        assert client.bf().madd("f", "a", "a") == [1, 0]
