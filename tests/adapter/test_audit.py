import asyncio
import json
import stat
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

import keyrail
from keyrail.adapter import Adapter


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}"


def read_records(log_path):
    return list(map(json.loads, log_path.read_text().splitlines()))


def summarize_records(records):
    return [(record["verb"], record["outcome"], record["code"]) for record in records]


def test_log_records_every_call_without_keys_or_values(create_caller, memory_url, log_path):
    call = create_caller(memory_url, allow_write=True, deny_verbs="delete", audit_log=log_path)
    call("SET", "secret-key", "secret-value")
    call("get", "secret-key")
    failing_steps = [{"verb": "ping"}, {"verb": "llen", "args": ["secret-key"]}]
    for attempt in [
        ("delete", "secret-key"),
        ("llen", "secret-key"),
        ("secret-verb",),
        ("set", "secret-key"),
        ("transaction", failing_steps),
        ("transaction", [{"verb": "ping"}, {"verb": "secret-verb"}]),
        ("transaction", "secret"),
    ]:
        with pytest.raises(keyrail.Error):
            call(*attempt)
    records = read_records(log_path)
    assert summarize_records(records) == [
        ("set", "ran", None),
        ("get", "ran", None),
        ("delete", "not_run", "REFUSED"),
        ("llen", "ran", "WRONGTYPE"),
        (None, "not_run", "BAD_ARGUMENT"),
        ("set", "not_run", "BAD_ARGUMENT"),
        ("transaction", "ran", "TRANSACTION_FAILED"),
        *[("transaction", "not_run", "BAD_ARGUMENT")] * 2,
    ]
    assert summarize_records(records[6]["steps"]) == [
        ("ping", "ran", None),
        ("llen", "ran", "WRONGTYPE"),
    ]
    assert datetime.fromisoformat(records[0]["time"]).tzinfo is not None
    assert "secret" not in log_path.read_text()
    assert stat.S_IMODE(log_path.stat().st_mode) == 0o600


def test_keys_are_logged_on_request(cli, memory_url, log_path):
    flags = ("--redis-url", memory_url, "--audit-log", log_path, "--audit-keys")
    steps = [{"verb": "set", "args": ["a\nb", "secret"]}, {"verb": "get", "args": {"key": "c"}}]
    cli("call", "transaction", json.dumps(steps), "--redis-allow-write", *flags)
    cli("call", "publish", "news", "secret", *flags)
    cli("call", "get", "\udcff", *flags)
    transaction, refused_publish, binary_get = read_records(log_path)
    assert [step["key"] for step in transaction["steps"]] == ["a\nb", "c"]
    assert (refused_publish["channel"], binary_get["key"]) == ("news", {"base64": "/w=="})
    assert "secret" not in log_path.read_text()


def test_workflow_subscription_is_logged_and_can_be_denied(cli, tmp_path, memory_url, log_path):
    (path := tmp_path / "flow.ainl").write_text('L1:\n  R redis.subscribe "c" 0 ->m\n  J m\n')
    args = ("run", path, "--enable-adapter", "redis", "--runtime-async", "--redis-url", memory_url)
    assert cli(*args, "--audit-log", log_path).status == 0
    assert cli(*args, "--audit-log", log_path, "--deny-verb", "subscribe").status == 3
    assert [record["code"] for record in read_records(log_path)] == [None, "REFUSED"]


async def test_cancelled_call_is_logged_with_unknown_outcome(memory_url, log_path):
    async with Adapter(memory_url, audit_log=log_path) as adapter:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(adapter.call_async("subscribe", ["c", 60]), 0.01)
    assert summarize_records(read_records(log_path)) == [("subscribe", "unknown", "CANCELLED")]


def test_unwritable_log_keeps_result_and_refuses_calls_until_it_recovers(memory_url, log_path):
    with Adapter(memory_url, allow_write=True, audit_log=log_path) as adapter:
        adapter.call("rpush", ["jobs", "a"])
        log_path.unlink()
        log_path.mkdir()
        assert adapter.call("lpop", ["jobs"]) == "a"
        with pytest.raises(keyrail.Error) as exc_info:
            adapter.call("rpush", ["jobs", "b"])
        assert (exc_info.value.code, exc_info.value.outcome) == ("AUDIT_FAILED", "not_run")
        log_path.rmdir()
        assert adapter.call("llen", ["jobs"]) == 0
    assert [record["verb"] for record in read_records(log_path)] == ["lpop", "llen"]


def test_concurrent_calls_each_write_one_complete_line(memory_url, log_path):
    with Adapter(memory_url, audit_log=log_path) as adapter, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(adapter.call, ["ping"] * 400))
    assert summarize_records(read_records(log_path)) == [("ping", "ran", None)] * 400
