import pytest

import keyrail
from harness import servers


def test_scan_filters_by_namespace_pattern_and_type(connect, url):
    db, other_db = connect(url, namespace="a*"), connect(url, namespace="ab")
    names = {f"k{number}" for number in range(60)}
    db.mset(dict.fromkeys(names, 1))
    db.sadd("k-set", 1)
    other_db.set("k-theirs", 1)
    assert set(db.scan_iter(count=7)) == names | {"k-set"}
    assert set(db.scan_iter("k5?")) == {f"k5{number}" for number in range(10)}
    assert list(db.scan_iter(type="set")) == ["k-set"]
    cursor, scanned_elements = db.scan(count=7)
    while cursor:
        cursor, page = db.scan(cursor, count=7)
        scanned_elements += page
    assert set(scanned_elements) == names | {"k-set"}


def test_scan_omits_keys_outside_allowed_prefixes(connect, url):
    connect(url).mset({"app:in:1": 1, "app:out": 1, "in:2": 1})
    db = connect(url, namespace="app", policy=keyrail.Policy(allow_prefixes=["app:in:", "in:"]))
    assert list(db.scan_iter()) == ["in:1"]


def test_scanned_non_utf8_key_can_be_read(db):
    db.set(b"\xff\x00", "x")
    assert [db.get(name) for name in db.scan_iter()] == ["x"]


def test_collection_scans_return_all_decoded_elements(db):
    numbers, key = range(300), keyrail.Key("{name}", int)
    db.hset(key(name="h"), mapping={str(number): number for number in numbers})
    db.sadd(key(name="s"), *numbers)
    db.zadd(key(name="z"), {number: number / 2 for number in numbers})
    assert dict(list(db.hscan_iter(key(name="h"), count=70))) == {
        str(number): number for number in numbers
    }
    assert set(db.sscan_iter(key(name="s"), "1?")) == set(range(10, 20))
    assert dict(list(db.zscan_iter(key(name="z"), count=70))) == {
        number: number / 2 for number in numbers
    }
    assert list(db.sscan_iter("absent")) == []


def test_page_may_have_more_elements_than_count(connect, real_redis, redis_py_client):
    db, fields = connect(real_redis.url), {str(number): "v" for number in range(501)}
    db.hset("h", mapping=fields)  # Redis keeps it as a listpack, and returns it in one page
    assert db.hscan("h", count=500) == (0, fields)
    assert dict(list(db.hscan_iter("h", count=500))) == fields


def test_page_size_is_reduced_to_fit_max_reply_bytes(connect, real_redis, redis_py_client):
    db = connect(real_redis.url, policy=keyrail.Policy(max_reply_bytes=20_000))
    fields = {str(number): "v" * 1000 for number in range(100)}
    db.hset("h", mapping=fields)
    assert dict(list(db.hscan_iter("h"))) == fields
    db.hset("h", "huge", "v" * 30_000)
    with pytest.raises(keyrail.ReplyTooLarge):
        list(db.hscan_iter("h"))


SCAN_FACTORIES = {
    "keys": lambda db: db.scan_iter("k*", count=20),
    "hash": lambda db: (field for field, _ in db.hscan_iter("h", count=20)),
    "set": lambda db: db.sscan_iter("s", count=20),
    "sorted set": lambda db: (member for member, _ in db.zscan_iter("z", count=20)),
}


@pytest.mark.parametrize("node_cursor", [5, 2**20 + 5])
def test_cursor_from_release_0_1_restarts_the_scan(db, node_cursor):
    db.mset(names := dict.fromkeys(map(str, range(100)), 1))
    cursor, scanned_elements = db.scan(node_cursor * 2**16 + 12345, count=10)
    while cursor:
        cursor, page = db.scan(cursor, count=10)
        scanned_elements += page
    assert set(scanned_elements) == names.keys()


def test_scan_returns_every_element_across_a_server_restart(connect):
    names = dict.fromkeys((f"k{number}" for number in range(600)), 1)
    with servers.create_real_server("--appendonly", "yes", "--appendfsync", "always") as server:
        db = connect(server.url)
        db.mset(names)
        db.hset("h", mapping=names)
        db.sadd("s", *names)
        db.zadd("z", names)
        scans = {scan_type: scan(db) for scan_type, scan in SCAN_FACTORIES.items()}
        scanned_elements = {
            scan_type: {next(scan) for _ in range(300)} for scan_type, scan in scans.items()
        }
        server.kill()
        server.start()
        for scan_type, scan in scans.items():
            assert scanned_elements[scan_type].union(scan) == names.keys(), scan_type


@pytest.mark.parametrize(
    ("namespace", "allowed", "expected"),
    [
        (None, ["a:[x]"], ["a:[x]1"]),
        ("a", ["a:[x]"], ["[x]1"]),
        ("a", ["a"], ["[x]1", "x1"]),
        ("a", ["b:"], []),
        ("a", ["b:", "a:x"], ["x1"]),
    ],
)
@pytest.mark.parametrize("match", [None, "*1"])
def test_scan_returns_keys_in_both_namespace_and_allowed_prefixes(
    connect, url, namespace, allowed, match, expected
):
    connect(url).mset(dict.fromkeys(["a:[x]1", "a:x1", "ab1", "b:1"], 1))
    db = connect(url, namespace=namespace, policy=keyrail.Policy(allow_prefixes=allowed))
    assert sorted(db.scan_iter(match)) == expected


@pytest.mark.parametrize(("match", "expected"), [("a:[x]*", []), (r"a:\[x\]*", ["a:[x]1"])])
def test_glob_that_equals_the_prefix_text_matches_no_disallowed_key(connect, url, match, expected):
    connect(url).mset({"a:[x]1": 1, "a:x1": 1})
    db = connect(url, policy=keyrail.Policy(allow_prefixes="a:[x]"))
    assert list(db.scan_iter(match)) == expected
