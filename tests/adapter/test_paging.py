"""Pages are full, and the adapter reads little more than it returns."""

import pytest

import keyrail
from keyrail.adapter import Adapter, paging

MAX_OUTPUT_BYTES = 64 * 1024


@pytest.fixture
def adapter(real_redis, redis_py_client):
    with Adapter(real_redis.url, allow_write=True, max_output_bytes=MAX_OUTPUT_BYTES) as adapter:
        yield adapter


@pytest.fixture
def measure_bytes_read(redis_py_client):
    """A function that calls its argument, and returns the result and the bytes that Redis sent."""

    def measure_bytes_read(function):
        initial_bytes = redis_py_client.info("stats")["total_net_output_bytes"]
        result = function()
        return result, redis_py_client.info("stats")["total_net_output_bytes"] - initial_bytes

    return measure_bytes_read


def read_pages(adapter, verb, args):
    pages = [adapter.call(verb, args)]
    while isinstance(pages[-1], dict) and (next_call := pages[-1]["next"]):
        pages.append(adapter.call(next_call["verb"], next_call["args"]))
    return pages


def store_items(client, items):
    with client.pipeline(transaction=False) as pipeline:
        for index, item in enumerate(items):
            pipeline.rpush("list", item).zadd("zset", {item: index}).xadd("stream", {"v": item})
            pipeline.hset("hash", str(index), item).sadd("set", item)
        pipeline.xgroup_create("stream", "g", "0").execute()


def test_empty_pattern_or_type_matches_everything(adapter, redis_py_client):
    store_items(redis_py_client, ["a"])
    step = {"verb": "scan", "args": {"match": ""}}
    pages = [adapter.call("scan", {"match": "", "type": ""})]
    pages += adapter.call("transaction", [[step]])["results"]
    assert [len(page["keys"]) for page in pages] == [5, 5]
    assert adapter.call("hscan", {"key": "hash", "match": ""})["fields"] == {"0": "a"}
    assert adapter.call("sscan", {"key": "set", "match": ""})["members"] == ["a"]


def test_unknown_type_is_refused_with_valid_types(adapter, redis_py_client):
    redis_py_client.zadd("z", {"a": 1})
    assert adapter.call("scan", {"type": "ZSET"})["keys"] == ["z"]
    with pytest.raises(keyrail.ArgumentError, match="one of string, hash, list, set, zset, stream"):
        adapter.call("scan", {"type": "sorted_set"})


def test_sparse_scan_continues_until_page_fills_or_time_limit_ends(
    real_redis, redis_py_client, monkeypatch, measure_bytes_read
):
    allowed_keys = {"app:1", "app:2", "agent:3", "agent:4", "agent:5"}
    redis_py_client.execute_command("DEBUG", "POPULATE", 50_000)
    redis_py_client.mset(dict.fromkeys([*allowed_keys, "age:6"], 1))
    redis_py_client.hset("app:1h", mapping=dict.fromkeys(range(5000), 1))
    monkeypatch.setattr(paging, "SCAN_TIME_LIMIT_SECONDS", 60)
    with Adapter(real_redis.url, allow_prefixes=["app:", "agent:"]) as adapter:
        (page,), byte_count = measure_bytes_read(
            lambda: read_pages(adapter, "scan", {"type": "string"})
        )
        assert (set(page["keys"]), byte_count < 50_000) == (allowed_keys, True)
        (page,) = read_pages(adapter, "hscan", {"key": "app:1h", "match": "499?"})
        assert len(page["fields"]) == 10
        monkeypatch.setattr(paging, "SCAN_TIME_LIMIT_SECONDS", 0)
        pages = read_pages(adapter, "scan", {"type": "string"})
        assert {key for page in pages for key in page["keys"]} == allowed_keys
        assert len(pages) > 10


def test_pages_of_small_items_have_requested_count(adapter, redis_py_client):
    store_items(redis_py_client, [f"{index:070}" for index in range(700)])
    for verb, args, result_key in [
        ("lrange", {"key": "list"}, "items"),
        ("zrange", {"key": "zset", "start": -9000}, "members"),
        ("xrevrange", {"key": "stream"}, "entries"),
    ]:
        pages = read_pages(adapter, verb, {**args, "count": 300})
        assert [len(page[result_key]) for page in pages] == [300, 300, 100]
    for verb, key, result_key in [("hscan", "hash", "fields"), ("sscan", "set", "members")]:
        pages = read_pages(adapter, verb, [key])
        assert all(100 <= len(page[result_key]) < 150 for page in pages[:-1])
        assert sum(len(page[result_key]) for page in pages) == 700


@pytest.mark.parametrize(
    "sizes", [[60_000] * 200, [9000] * 300, [20, 20, 30_000] * 100], ids=["60kB", "9kB", "mixed"]
)
def test_paging_reads_small_multiple_of_collection(
    adapter, redis_py_client, measure_bytes_read, sizes
):
    items = [f"{index:04}".ljust(size, "x") for index, size in enumerate(sizes)]
    store_items(redis_py_client, items)
    for verb, args, result_key in [
        ("lrange", {"key": "list"}, "items"),
        ("lrange", {"key": "list", "start": -5000, "count": 10_000}, "items"),
        ("zrange", {"key": "zset"}, "members"),
        ("xrange", {"key": "stream"}, "entries"),
        ("xrevrange", {"key": "stream"}, "entries"),
        ("xread", {"key": "stream"}, "entries"),
        ("xreadgroup", {"key": "stream", "group": "g", "consumer": "c", "count": 500}, "entries"),
        ("hscan", {"key": "hash"}, "fields"),
        ("sscan", {"key": "set"}, "members"),
    ]:
        pages, byte_count = measure_bytes_read(lambda: read_pages(adapter, verb, args))  # noqa: B023
        assert sum(len(page[result_key]) for page in pages) == len(items), verb
        assert byte_count < 3.5 * sum(sizes), verb
        assert len(pages) < 2 * sum(sizes) / MAX_OUTPUT_BYTES, verb
        if verb == "lrange":
            assert [item for page in pages for item in page["items"]] == items


@pytest.mark.parametrize("allows_scripts", [True, False])
def test_large_field_or_item_is_read_in_slices_if_scripts_are_allowed(
    real_redis, redis_py_client, measure_bytes_read, allows_scripts
):
    value = "é0123456789" * 100_000
    redis_py_client.hset("hash", "f", value)
    redis_py_client.rpush("list", value)
    rules = ["reset", "on", ">password", "~*", "+@all", *["-@scripting"] * (not allows_scripts)]
    redis_py_client.execute_command("ACL", "SETUSER", "pager", *rules)
    url = real_redis.url.replace("//", "//pager:password@")
    try:
        with Adapter(url, max_output_bytes=MAX_OUTPUT_BYTES) as adapter:
            for request in [("hget", ["hash", "f"]), ("lindex", ["list", 0])]:
                (*stubs, remainder), byte_count = measure_bytes_read(
                    lambda: read_pages(adapter, *request)  # noqa: B023
                )
                assert "".join(stub["value"] for stub in stubs) + remainder == value
                assert (byte_count < 2.1 * len(value.encode())) == allows_scripts
            assert adapter.call("hget", ["hash", "f", 10**30]) == ""
            assert adapter.call("hget", ["hash", "missing", 1]) is None
    finally:
        redis_py_client.acl_deluser("pager")


def test_xautoclaim_skips_active_entries_and_omits_no_claimed_entry(adapter, redis_py_client):
    ids = [redis_py_client.xadd("s", {"v": "x" * (40_000 if n > 296 else 1)}) for n in range(300)]
    redis_py_client.xgroup_create("s", "g", "0")
    redis_py_client.xreadgroup("g", "dead", {"s": ">"})
    redis_py_client.xclaim("s", "g", "dead", 0, ids[-3:], idle=3_600_000, justid=True)
    page = adapter.call("xautoclaim", ["s", "g", "me", 3000])
    assert ([entry["id"] for entry in page["entries"]], page["next"]) == (ids[-3:], None)
    next_call = page["entries"][-1]["next"]
    (entry,) = adapter.call(next_call["verb"], next_call["args"])["entries"]
    assert entry == {"id": ids[-1], "fields": {"v": "x" * 40_000}}


def test_scan_requests_less_after_reply_exceeds_max_reply_bytes(real_redis, redis_py_client):
    fields = {str(index): "x" * 5000 for index in range(40)}
    redis_py_client.hset("hash", mapping=fields)
    with keyrail.connect(real_redis.url, policy=keyrail.Policy(max_reply_bytes=50_000)) as client:
        pages = read_pages(Adapter(client), "hscan", ["hash"])
    assert {name for page in pages for name in page["fields"]} == fields.keys()
