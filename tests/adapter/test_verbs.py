"""Tests of every verb, in a temporary namespace. They must not access any key outside it."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness.calling import wait_until
from keyrail.adapter import TransactionError, describe

pytestmark = pytest.mark.integration
MAX_OUTPUT_BYTES = 4096


@pytest.fixture
def call(create_caller, scratch):
    return create_caller(
        scratch.url,
        namespace=scratch.namespace,
        allow_write=True,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )


def iterate_pages(call, verb, *args):
    page = call(verb, *args)
    yield page
    while page["truncated"]:
        next_call = json.loads(json.dumps(page["next"]))
        yield (page := call(next_call["verb"], **next_call["args"]))
    assert page["next"] is None


def read_all_pages(call, result_key, verb, *args):
    pages = list(iterate_pages(call, verb, *args))
    assert all(len(json.dumps(page)) < 3 * MAX_OUTPUT_BYTES for page in pages)
    items_by_page = (
        page[result_key].items() if result_key == "fields" else page[result_key] for page in pages
    )
    return [item for page_items in items_by_page for item in page_items]


def read_full_value(call, value):
    """Return the bytes of `value`, following its next calls if it is truncated."""
    if isinstance(value, str):
        return value.encode()
    if "base64" in value:
        return base64.b64decode(value["base64"])
    assert value["truncated"] is True
    remainder = call(value["next"]["verb"], **value["next"]["args"])
    return read_full_value(call, value["value"]) + read_full_value(call, remainder)


def test_string_and_key_verbs_return_documented_results(call):
    assert call("ping") is True
    assert call("get", "k") is None
    assert call("set", "k", "v", 300) == {"ok": True}
    assert (call("GET", "k"), call("type", "k"), call("type", "no")) == ("v", "string", "none")
    assert 200 < call("ttl", "k") <= 300
    assert call("expire", "k", "900.5") == {"ok": True}
    assert call("ttl", "k") > 800
    assert call("expire", "no", 1) == {"ok": False}
    assert [call("delete", "k"), call("delete", "k")] == [{"deleted": 1}, {"deleted": 0}]
    counts = [call("incr", "n"), call("incr", "n", 10), call("decr", "n"), call("decr", "n", "-3")]
    assert counts == [1, 11, 10, 13]
    assert isinstance(call("info", "server")["redis_version"], str)
    assert len(json.dumps(call("info", "all"))) < 2 * MAX_OUTPUT_BYTES


def test_hash_and_list_verbs_return_documented_results(call):
    assert [call("hset", "h", "f", value) for value in (1, "")] == [{"updated": 1}, {"updated": 0}]
    assert (call("hget", "h", "f"), call("hget", "h", "g")) == ("", None)
    assert call("hmget", "h", ["f", "g"]) == call("hmget", "h", '["f", "g"]') == ["", None]
    assert call("hdel", "h", "f") == {"deleted": 1}
    assert [call("rpush", "l", "b"), call("lpush", "l", "a"), call("rpush", "l", 3)] == [1, 2, 3]
    assert (call("llen", "l"), call("lindex", "l", -1)) == (3, "3")
    assert [call("lpop", "l"), call("rpop", "l"), call("rpop", "no")] == ["a", "3", None]


def test_stream_verbs_return_documented_results(call):
    ids = [call("xadd", "s", {"n": n, "b": b"\xff"})["id"] for n in range(3)]
    entries = [
        {"id": entry_id, "fields": {"n": str(n), "b": {"base64": "/w=="}}}
        for n, entry_id in enumerate(ids)
    ]
    assert read_all_pages(call, "entries", "xrange", "s", "-", "+", 2) == entries
    assert read_all_pages(call, "entries", "xread", "s", ids[0], 1) == entries[1:]
    assert call("xread", "s", "$", 1, 0.01)["entries"] == []
    assert call("xgroup_create", "s", "g") == {"ok": True}
    assert call("xreadgroup", "s", "g", "me", 2)["entries"] == entries[:2]
    assert call("xack", "s", "g", ids[0]) == {"acknowledged": 1}
    assert call("xreadgroup", key="s", group="g", consumer="me", after="0")["entries"] == [
        entries[1]
    ]
    call("xadd", "s", '{"price": 1.50}', 1)
    assert [entry["fields"] for entry in call("xrange", "s")["entries"]] == [{"price": "1.50"}]


def test_conditional_set_and_delete_write_only_if_condition_holds(call):
    def set_value(value, **options):
        return call("set", key="k", value=value, **options)["ok"]

    assert [set_value("a", xx=True), set_value("a", ifeq="")] == [False, False]
    assert [set_value("", nx=True, ttl=100), set_value("b", nx=True)] == [True, False]
    assert [set_value("b", ifeq="x"), set_value(b"\xff", ifeq="", ttl=900)] == [False, True]
    assert call("ttl", "k") > 800
    assert call("delete", "k", "") == {"deleted": 0}
    steps = build_steps(("set", "k", "c", None, False, True), ("delete", "k", "c"))
    assert call("transaction", steps)["results"] == [True, 1]


def test_multi_field_set_and_sorted_set_verbs_return_documented_results(call):
    assert call("hset", "h", {"a": 1, "b": b"\xff"}) == {"updated": 2}
    assert call("hset", key="h", fields={"a": 2, "c": 3}) == {"updated": 1}
    assert call("hmget", "h", ["a", "b"]) == ["2", {"base64": "/w=="}]
    assert call("sadd", "s", ["a", "b", {"base64": "/w=="}]) == {"added": 3}
    assert call("srem", "s", ["a", b"\xff", "no"]) == {"removed": 2}
    assert call("sscan", "s")["members"] == ["b"]
    members = [{"member": {"base64": "/w=="}, "score": "-inf"}, {"member": "a", "score": 1.5}]
    assert [call("zadd", "z", members), call("zadd", "z", {"b": 2})] == [{"added": 2}, {"added": 1}]
    assert call("zrem", "z", "b") == {"removed": 1}
    assert call("zrange", "z")["members"] == members


@pytest.mark.parametrize(("verb", "step"), [("xrange", 1), ("xrevrange", -1)])
def test_stream_range_pages_keep_their_direction_and_both_bounds(call, verb, step):
    ids = [call("xadd", "s", {"n": n})["id"] for n in range(7)]
    expected_ids = ids[1:-1][::step]
    entries = read_all_pages(call, "entries", verb, "s", expected_ids[0], expected_ids[-1], 2)
    assert [entry["id"] for entry in entries] == expected_ids


def test_pending_entries_are_listed_and_claimed(call, scratch):
    ids = [call("xadd", "s", {"n": n})["id"] for n in range(5)]
    newest_first = read_all_pages(call, "entries", "xrevrange", "s", "+", ids[1], 3)
    assert [entry["id"] for entry in newest_first] == ids[:0:-1]
    call("xgroup_create", "s", "g")
    call("xreadgroup", "s", "g", "first")
    assert call("xpending", key="s", group="g", min_idle_s=3600)["entries"] == []
    assert call("xautoclaim", "s", "g", "second", 3600)["entries"] == []
    claimed_entries = read_all_pages(
        call, "entries", "xautoclaim", "s", "g", "second", 0, ids[2], 2
    )
    assert claimed_entries == newest_first[2::-1]
    pending_entries = read_all_pages(call, "entries", "xpending", "s", "g", "-", "+", 2)
    assert [(entry["consumer"], entry["delivery_count"]) for entry in pending_entries] == [
        *[("first", 1)] * 2,
        *[("second", 2)] * 3,
    ]
    assert len(call("xpending", key="s", group="g", consumer="first")["entries"]) == 2
    scratch.db.xdel("s", ids[0])
    page = call("xautoclaim", "s", "g", "third", 0)
    assert [entry["id"] for entry in page["entries"]] == ids[1:]
    assert page["deleted"] == ids[:1] or call("info", "server")["redis_version"].startswith("6.")


def test_subscribe_stops_at_timeout_message_count_or_output_limit(call):
    assert call("publish", "c", "unheard") == {"subscribers": 0}
    assert call("subscribe", "c", 0.01) == {"channel": "c", "messages": []}
    with ThreadPoolExecutor() as pool:
        count_limited_future = pool.submit(call, "subscribe", "c", 30, 2)
        wait_until(lambda: call("publish", "c", b"\xff") and count_limited_future.done())
        size_limited_future = pool.submit(call, "subscribe", "d", 30, 100)
        wait_until(lambda: call("publish", "d", "x" * 3000) and size_limited_future.done())
    assert count_limited_future.result() == {"channel": "c", "messages": [{"base64": "/w=="}] * 2}
    assert size_limited_future.result() == {
        "channel": "d",
        "messages": ["x" * 3000] * 2,
        "truncated": True,
    }


def build_steps(*calls):
    return [{"verb": verb, "args": args} for verb, *args in calls]


def test_transaction_returns_unwrapped_step_results(call):
    transaction_steps = build_steps(
        ("set", "{t}k", "done"),
        ("get", "{t}k"),
        ("hset", "{t}h", "f", "v"),
        ("delete", "{t}k"),
        ("ping",),
    )
    expected = {"ok": True, "results": [True, "done", 1, 1, True]}
    assert call("transaction", transaction_steps) == expected
    call("delete", "{t}h")
    assert call("transaction", json.dumps(transaction_steps)) == expected


def test_transaction_error_reports_outcome_of_each_step(call):
    with pytest.raises(TransactionError, match="step 2") as exc_info:
        call(
            "transaction", build_steps(("set", "{t}k", "text"), ("lpop", "{t}k"), ("incr", "{t}n"))
        )
    report = describe(exc_info.value)
    assert (report["code"], report["outcome"]) == ("TRANSACTION_FAILED", "ran")
    first_step, second_step, third_step = report["steps"]
    assert first_step == {"verb": "set", "outcome": "ran", "result": True}
    assert (second_step["error"]["code"], third_step["result"]) == ("WRONGTYPE", 1)


def test_text_and_binary_values_round_trip_unchanged(call, scratch):
    for text in ['{"a": 1}', '{"base64": "/w=="}', "007", "1.50", "true", "", " \r\n", "é😀\0"]:
        call("set", "k", text)
        assert call("get", "k") == scratch.db.get("k") == text
    call("set", b"\xfe", b"\xff\x00")
    value = call("get", {"base64": "/g=="})
    assert value == {"base64": "/wA="}
    call("set", "k", value)
    assert scratch.db.get(keyrail.typed("k", bytes)) == b"\xff\x00"
    assert {"base64": "/g=="} in read_all_pages(call, "keys", "scan")


@pytest.mark.parametrize(
    "value", ["é😀".encode() * 3000, bytes(range(256)) * 70], ids=["text", "binary"]
)
def test_truncated_value_is_readable_through_next_calls(call, value):
    call("set", "k", value)
    call("hset", "h", "f", value)
    for item in ("first", value):
        call("rpush", "l", item)
    stubs = [
        call("get", "k"),
        call("hget", "h", "f"),
        call("hmget", "h", ["f"])[0],
        call("hscan", "h")["fields"]["f"],
        call("lrange", "l")["items"][1],
        call("lrange", "l", -5, -1)["items"][1],
        call("transaction", build_steps(("get", "k")))["results"][0],
    ]
    for stub in stubs:
        assert len(json.dumps(stub)) < MAX_OUTPUT_BYTES
        assert read_full_value(call, stub) == value
    assert read_full_value(call, call("getrange", "k", 6, 5999)) == value[6:6000]
    assert read_full_value(call, call("getrange", "k", -6, -1)) == value[-6:]


def test_truncated_set_member_has_hint_instead_of_next_call(call, scratch):
    scratch.db.sadd("s", "x" * 2 * MAX_OUTPUT_BYTES)
    (stub,) = read_all_pages(call, "members", "sscan", "s")
    assert (stub["truncated"], stub["next"]) == (True, None)
    assert "max_output_bytes" in stub["hint"]


def test_popped_item_is_not_truncated(call):
    call("rpush", "l", "x" * 3 * MAX_OUTPUT_BYTES)
    assert call("lpop", "l") == "x" * 3 * MAX_OUTPUT_BYTES


def test_transaction_steps_share_one_output_budget(call):
    call("set", "k", "x" * 3000)
    first_result, *stubs = call("transaction", build_steps(*[("get", "k")] * 5))["results"]
    assert first_result == "x" * 3000
    assert [read_full_value(call, stub) for stub in stubs] == [b"x" * 3000] * 4
    assert sum(len(stub["value"]) for stub in stubs) < MAX_OUTPUT_BYTES - 3000


def test_paging_returns_every_item(call, scratch):
    items = [f"{n:04}" + "x" * (n * 37 % 300) for n in range(300)]
    with scratch.db.batch() as batch:
        batch.rpush("l", *items)
        batch.sadd("s", *items)
        batch.hset("h", mapping={item[:4]: item for item in items})
        batch.zadd("z", {item: n or "-inf" for n, item in enumerate(items)})
        for item in items:
            batch.xadd("x", {"v": item})
            batch.set(f"k:{item}", 1)
    assert read_all_pages(call, "items", "lrange", "l") == items
    assert read_all_pages(call, "items", "lrange", "l", 10, 250, 7) == items[10:251]
    assert read_all_pages(call, "items", "lrange", "l", -999, -3) == items[:-2]
    scored_members = [{"member": item, "score": n or "-inf"} for n, item in enumerate(items)]
    assert read_all_pages(call, "members", "zrange", "z") == scored_members
    assert set(read_all_pages(call, "members", "sscan", "s")) == set(items)
    assert dict(read_all_pages(call, "fields", "hscan", "h")) == {item[:4]: item for item in items}
    assert set(read_all_pages(call, "keys", "scan", 0, "k:*")) == {f"k:{item}" for item in items}
    assert set(read_all_pages(call, "keys", "scan", 0, None, None, "hash")) == {"h"}
    call("xgroup_create", "x", "g")
    for read_call in (("xrange", "x"), ("xreadgroup", "x", "g", "me", 300)):
        assert [
            entry["fields"]["v"] for entry in read_all_pages(call, "entries", *read_call)
        ] == items
