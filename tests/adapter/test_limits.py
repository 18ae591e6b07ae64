import json
import threading
import time
from unittest.mock import Mock

import pytest

import keyrail
from harness.calling import wait_until
from keyrail.adapter import Adapter, TransactionError
from keyrail.adapter.verb import REQUIRED, VERBS
from keyrail.client.policy import guard

SAMPLE_ARGUMENTS = {
    "ids": ["1-1"],
    "index": 0,
    "ttl": 9,
    "path": "$",
    "value": "1",
    "min_idle_s": 0,
}
WRITE_VERBS = {
    *("set", "delete", "incr", "decr", "expire", "hset", "hdel", "lpush", "rpush", "lpop", "rpop"),
    *("publish", "xadd", "xgroup_create", "xreadgroup", "xack", "xautoclaim"),
    *("sadd", "srem", "zadd", "zrem"),
    *("json_set", "json_merge", "json_delete", "json_incr", "json_append"),
}
TRANSACTION_VERBS = [
    name
    for name, verb in VERBS.items()
    if name not in ("subscribe", "transaction") and not verb.spec.capability
]


def build_arguments(verb, name):
    samples = {**SAMPLE_ARGUMENTS, "key": name, "channel": name, "fields": ["f"]}
    samples |= {"fields": {"f": "v"}} if verb == "xadd" else {}
    samples |= {"members": {"m": 1}} if verb == "zadd" else {}
    if verb == "hset":
        return [name, "f", "v"]
    return [
        samples.get(parameter.name, "v")
        for parameter in VERBS[verb].parameters
        if parameter.default is REQUIRED
    ]


def test_refused_verb_opens_no_connection(create_caller, proxy):
    reader = create_caller(proxy.url, allow_prefixes=["app:"])
    writer = create_caller(proxy.url, allow_prefixes="app:", allow_write=True)
    keyed_verbs = [
        name
        for name, verb in VERBS.items()
        if {"key", "channel"} & {parameter.name for parameter in verb.parameters}
    ]
    attempts = [(reader, verb, build_arguments(verb, "app:k")) for verb in WRITE_VERBS]
    attempts += [(writer, verb, build_arguments(verb, "other:k")) for verb in keyed_verbs]
    for call, verb, args in attempts:
        allowed_steps = [{"verb": "scan"}, {"verb": "get", "args": ["app:k"]}]
        transaction_call = ("transaction", [*allowed_steps, {"verb": verb, "args": args}])
        for attempt in [(verb, *args), transaction_call][: 1 + (verb != "subscribe")]:
            with pytest.raises(keyrail.PolicyError) as refusal:
                call(*attempt)
            assert (refusal.value.code, refusal.value.outcome) == ("REFUSED", "not_run")
    assert (proxy.accepted_count, proxy.requests) == (0, b"")


def test_write_verbs_require_allow_write():
    assert set(VERBS) - set(Adapter("memory://").verbs) >= WRITE_VERBS
    assert set(Adapter("memory://", allow_write=True).verbs) == set(VERBS)


def test_transaction_accepts_all_verbs_except_subscribe_and_transaction(
    create_caller, real_redis, redis_py_client
):
    call = create_caller(real_redis.url, allow_write=True)
    for key in ("xreadgroup", "xpending", "xautoclaim"):
        redis_py_client.xgroup_create(key, "v", mkstream=True)
    steps = [{"verb": verb, "args": build_arguments(verb, verb)} for verb in TRANSACTION_VERBS]
    results = dict(zip(TRANSACTION_VERBS, call("transaction", steps)["results"], strict=True))
    assert {"hset", "set"} & set(results["scan"]["keys"]) == {"hset"}  # scan ran between the two
    assert results["info"]["tcp_port"] == real_redis.port


def test_popped_item_over_max_reply_bytes_is_returned_in_full(
    create_caller, real_redis, redis_py_client
):
    call, item = create_caller(real_redis.url, allow_write=True), "x" * (17 << 20)
    redis_py_client.rpush("l", item, item)
    assert call("lpop", "l") == item
    assert call("transaction", [{"verb": "rpop", "args": ["l"]}])["results"] == [item]


def test_scan_returns_only_keys_with_allowed_prefix(create_caller, real_redis, redis_py_client):
    redis_py_client.mset({"app:1": 1, "a*p:1": 1, "secret": 1})
    assert create_caller(real_redis.url, allow_prefixes=["a*p:"])("scan", 0, "*")["keys"] == [
        "a*p:1"
    ]


@pytest.mark.parametrize(
    ("verb", "args", "expected_message"),
    [
        ("flushall", [], "unknown verb"),
        (None, [], "unknown verb"),
        ("get", [], "key is missing. Usage: get key"),
        ("get", "key", "list or a mapping"),
        ("get", {"name": "k"}, "unknown name"),
        ("delete", ["a", "b", "c"], "too many"),
        ("delete", ["k", None], "ifeq cannot be null"),
        ("set", {"key": "k", "value": "v", "ifeq": None}, "ifeq cannot be null"),
        ("set", {"key": "k", "value": "v", "nx": True, "xx": True}, "nx"),
        ("set", {"key": "k", "value": "v", "nx": True, "ifeq": "v"}, "ifeq"),
        ("hset", ["k", "f"], "fields is not valid JSON"),
        ("hset", ["k", "f", None], "either field and value, or fields"),
        ("hset", ["k", "f", "v", {"a": 1}], "either field and value, or fields"),
        ("sadd", ["k", []], "non-empty list"),
        ("zadd", ["k", ["a"]], "mapping of members to scores"),
        ("zadd", ["k", {"a": "nan"}], "has a score that must be a number"),
        ("xautoclaim", ["k", "g", "c", -1], "at least 0 seconds"),
        ("vector_search", ["p:", "i", [1, "x"]], "has a component that must be a number"),
        ("set", ["k", None], "value is missing"),
        ("set", ["k", True], "value must be text"),
        ("set", ["k", {"a": 1}], "pass it as text"),
        ("set", ["k", {"base64": "?"}], "base64"),
        ("set", ["k", "\ud800"], "UTF-8"),
        ("subscribe", ["\ud800"], "UTF-8"),
        ("set", ["k", "v", 0], "ttl must be"),
        ("set", ["k", "v", "soon"], "ttl must be a number"),
        ("incr", ["k", 1.5], "by must be an integer"),
        ("incr", ["k", 2**63], "by must be an integer"),
        ("hmget", ["k", []], "non-empty list"),
        ("lrange", ["k", -5, 3], "both ends"),
        ("subscribe", ["c", 61], "from 0 to 60"),
        ("subscribe", ["c", "nan"], "must be a number"),
        ("subscribe", ["c", 1, 10_001], "from 1 to 10,000"),
        ("xadd", ["k", '{"a": 1, "a": 2}'], "repeats a name"),
        ("transaction", [[]], "non-empty list"),
        ("transaction", ["["], "line 1, column 2"),
        ("transaction", ["[" * 100_000], "nests too deeply"),
        ("transaction", [[{"verb": "ping"}, {"verb": "ping", "arg": []}]], "step 2 is not"),
        ("transaction", [[{"verb": "subscribe", "args": ["c"]}]], "cannot contain subscribe"),
        ("transaction", [[{"verb": "transaction"}]], "cannot contain transaction"),
        ("transaction", [[{"verb": "incr", "args": ["n"]}, {"verb": "get"}]], "step 2: key is"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_arguments_raise_argument_error_before_connecting(
    proxy, verb, args, expected_message
):
    with pytest.raises(keyrail.ArgumentError, match=expected_message) as error:
        Adapter(proxy.url, allow_write=True).call(verb, args)
    assert (error.value.code, error.value.outcome, proxy.accepted_count) == (
        "BAD_ARGUMENT",
        "not_run",
        0,
    )


@pytest.mark.parametrize("connect", [keyrail.connect, keyrail.connect_async])
def test_client_policy_and_adapter_limits_are_both_enforced(
    create_caller, connect, real_redis, redis_py_client
):
    redis_py_client.mset({"n:a:1": "1", "n:a:2": "2", "n:b:1": "3", "n:c:1": "4"})
    policy = keyrail.Policy(allow_write=False, allow_prefixes=["n:a:", "n:b:"])
    client = connect(real_redis.url, namespace="n", policy=policy)
    call = create_caller(client, allow_write=True, allow_prefixes=["n:a:1", "n:c:"])
    assert (call("get", "a:1"), call("scan")["keys"]) == ("1", ["a:1"])
    refused_calls = [("set", "a:1", "x"), ("get", "a:2"), ("get", "b:1"), ("get", "c:1")]
    for attempt in [*refused_calls, ("subscribe", "b:1")]:
        with pytest.raises(keyrail.PolicyError):
            call(*attempt)
    with pytest.raises(keyrail.PolicyError):
        create_caller(connect(real_redis.url))("set", "k", "v")
    with pytest.raises(keyrail.PolicyError, match="strict"):
        create_caller(connect(real_redis.url, policy=keyrail.Policy(strict=True)))("lrange", "k")
    with pytest.raises(keyrail.ConfigError, match="no key matches both"):
        Adapter(client, allow_prefixes="z:")


def test_permit_of_borrowed_client_applies_until_it_expires(monkeypatch):
    permit = keyrail.permit("LRANGE", reason="test", ttl=600)
    with keyrail.connect("memory://", policy=keyrail.Policy(strict=True)) as client:
        adapter = Adapter(client.with_permit(permit), allow_prefixes="permit:")
        assert adapter.call("lrange", ["permit:list"])["items"] == []
        monkeypatch.setattr(guard, "time", lambda: time.time() + 601)
        with pytest.raises(keyrail.PolicyError, match="expired"):
            adapter.call("lrange", ["permit:list"])


def test_command_on_borrowed_client_is_packed_once(monkeypatch):
    with keyrail.connect("memory://") as client:
        adapter = Adapter(client, allow_prefixes="packed:")
        pack_spy = Mock(wraps=guard.pack_short_command)
        monkeypatch.setattr(guard, "pack_short_command", pack_spy)
        adapter.call("get", ["packed:key"])  # the first GET takes the guard's slow path
        pack_spy.reset_mock()
        assert adapter.call("get", ["packed:key"]) is None
        assert pack_spy.call_count == 1


async def test_close_closes_own_connections_but_not_borrowed_client(proxy):
    with keyrail.connect(proxy.url) as client:
        async with Adapter(client) as adapter:
            assert adapter.call("ping") is await adapter.call_async("ping") is True
        assert client.ping()
        with pytest.raises(keyrail.ClosedError):
            adapter.call("ping")
    async with keyrail.connect_async(proxy.url) as client:
        with Adapter(client) as adapter:
            assert adapter.call("ping") is await adapter.call_async("ping") is True
        assert await client.ping()
    async with Adapter(proxy.url) as adapter:
        assert adapter.call("ping") is await adapter.call_async("ping") is True
    wait_until(lambda: proxy.open_connections == 0)


def test_transaction_with_lost_reply_has_unknown_outcome_and_is_not_retried(
    create_caller, proxy, redis_py_client
):
    call = create_caller(proxy.url, allow_write=True)
    proxy.on_reply = lambda data: None if b"*1\r\n:1" in data else data
    with pytest.raises(TransactionError) as exc_info:
        call("transaction", [{"verb": "incr", "args": ["n"]}])
    assert exc_info.value.outcome == exc_info.value.steps[0]["outcome"] == "unknown"
    assert redis_py_client.get("n") == "1"


def test_subscribe_raises_if_connection_is_lost_before_any_message(create_caller, proxy):
    def disconnect_after_subscribe(data):
        if b"subscribe" in data:
            proxy.on_request = lambda _: None
            proxy.on_reply = lambda _: None
            threading.Timer(0.05, proxy.close_connections).start()
        return data

    proxy.on_reply = disconnect_after_subscribe
    with pytest.raises(keyrail.Error):
        create_caller(proxy.url, timeout_s=2)("subscribe", "c", 1.5)


def test_binary_long_and_duplicate_field_names_are_returned_within_output_limit(
    real_redis, redis_py_client
):
    binary_name, long_name = {"base64": "/w=="}, "n" * 50_000
    redis_py_client.hset("h", mapping={"plain": "1", b"\xff": "x" * 2000, long_name: "3"})
    redis_py_client.execute_command("XADD", "s", "1-1", "a", "1", b"\xff", "2", "a", "3")
    redis_py_client.xadd("s", {f"f{n}": "x" * 100 for n in range(1000)})
    with Adapter(real_redis.url, max_output_bytes=1024) as adapter:
        pages = [adapter.call("hscan", ["h"])]
        while next_call := pages[-1]["next"]:
            pages.append(adapter.call(next_call["verb"], next_call["args"]))
        assert max(len(str(page)) for page in pages) < 2048
        assert {"plain": "1"} in [page["fields"] for page in pages]
        other_fields = [field for page in pages for field in page.get("other_fields", [])]
        assert any(field["value"] == "3" and field["name"]["truncated"] for field in other_fields)
        stub = next(field["value"] for field in other_fields if field["name"] == binary_name)
        assert set(adapter.call("hget", stub["next"]["args"])["value"]) == {"x"}
        for verb in ("xrange", "xread"):
            page = adapter.call(verb, ["s"])
            irregular_entry, large_entry = page["entries"]
            assert irregular_entry["fields"] == {"a": "1"}
            assert irregular_entry["other_fields"] == [
                {"name": binary_name, "value": "2"},
                {"name": "a", "value": "3"},
            ]
            assert (large_entry["truncated"], len(str(page)) < 2048) == (True, True)


def test_default_output_limit_truncates_large_results(create_caller, real_redis, redis_py_client):
    redis_py_client.mset({f"key:{n}": n for n in range(10_000)})
    redis_py_client.setrange("5MB", 5_000_000, "x")
    redis_py_client.setrange("over the reply budget", 17 << 20, "x")
    redis_py_client.rpush("list", *["x" * 900_000] * 20)
    call = create_caller(real_redis.url)
    for args in [("scan",), ("get", "5MB"), ("get", "over the reply budget"), ("lrange", "list")]:
        result = call(*args)
        assert result["truncated"] is True
        assert len(json.dumps(result).replace("\\u0000", "0")) < 1.01 * 2**20
        assert call(result["next"]["verb"], **result["next"]["args"]) != result
