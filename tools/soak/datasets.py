"""Datasets of every type and several sizes, for checking the server's memory accounting.

Each dataset maps a sequence number to commands that add a little data, either under a new key or
to a collection that several consecutive numbers share.
"""

import json
from collections.abc import Callable

Command = tuple[str | int | float, ...]


def _create_members(number: int, count: int) -> list[str]:
    return [f"member:{number}:{index}" for index in range(count)]


def _create_pairs(number: int, count: int) -> list[str]:
    return [part for member in _create_members(number, count) for part in (member, "value")]


def _create_scored_members(number: int, count: int, score: float = 1.5) -> list[str | float]:
    return [part for member in _create_members(number, count) for part in (score, member)]


def _create_json_set(number: int, document: object) -> list[Command]:
    return [("JSON.SET", f"json:{number}", "$", json.dumps(document))]


def _create_order(number: int) -> object:
    items = [
        {"sku": f"sku-{number}-{item_index}", "quantity": item_index, "price": item_index + 0.99}
        for item_index in range(5)
    ]
    customer = {"name": f"Customer {number}", "tags": ["new", "eu"], "address": {}}
    return {"id": number, "paid": True, "note": None, "customer": customer, "items": items}


DATASETS: dict[str, Callable[[int], list[Command]]] = {
    "short strings": lambda n: [("SET", f"string:{n}", f"value:{n}")],
    "long strings": lambda n: [("SET", f"string:{n}", "x" * 20_000)],
    "strings with TTLs": lambda n: [("SET", f"string:{n}", "x" * 50, "PX", 3_600_000 + n * 7)],
    "long keys, rewritten": lambda n: [
        ("SET", key := f"{n:01000}", "first"),
        ("EXPIRE", key, 3600),
        ("SET", key, "second", "KEEPTTL"),
    ],
    "appended strings": lambda n: [("APPEND", f"buffer:{n // 20}", "x" * 500)],
    "HyperLogLogs": lambda n: [("PFADD", f"sketch:{n}", "first", "second")],
    "short lists": lambda n: [("RPUSH", f"list:{n}", "item")],
    "long lists": lambda n: [("LPUSH", f"list:{n // 50}", *_create_members(n, 20))],
    "small sets, sampled": lambda n: [("SADD", key := f"set:{n}", "ab"), ("SRANDMEMBER", key)],
    "large sets, scanned": lambda n: [
        ("SADD", key := f"set:{n // 50}", *_create_members(n, 20)),
        ("SSCAN", key, 0),
    ],
    "sets, mostly removed": lambda n: [
        ("SADD", key := f"set:{n}", *(members := _create_members(n, 50))),
        ("SRANDMEMBER", key),
        ("SREM", key, *members[5:]),
    ],
    "small hashes": lambda n: [("HSET", f"hash:{n}", *_create_pairs(n, 3))],
    "large hashes": lambda n: [("HSET", f"hash:{n // 50}", *_create_pairs(n, 20))],
    "small hashes with field TTLs": lambda n: [
        ("HSET", key := f"hash:{n}", "field", "value"),
        ("HEXPIRE", key, 3600, "FIELDS", 1, "field"),
    ],
    "large hashes with field TTLs": lambda n: [
        ("HSET", key := f"hash:{n // 50}", *_create_pairs(n, 10)),
        ("HEXPIRE", key, 3600, "FIELDS", 10, *_create_members(n, 10)),
    ],
    "small sorted sets": lambda n: [("ZADD", f"zset:{n}", *_create_scored_members(n, 1))],
    "large sorted sets, rescored": lambda n: [
        ("ZADD", key := f"zset:{n // 50}", *_create_scored_members(n, 10)),
        ("ZRANDMEMBER", key) if n // 50 % 2 else ("ZCARD", key),
        ("ZADD", key, *_create_scored_members(n, 10, score=n)),
    ],
    "empty streams with a group": lambda n: [
        ("XGROUP", "CREATE", key := f"stream:{n}", "group", "$", "MKSTREAM"),
        ("XGROUP", "CREATECONSUMER", key, "group", "consumer"),
    ],
    "short streams": lambda n: [("XADD", f"stream:{n}", "*", "field", "value")],
    "long streams, unacknowledged": lambda n: [
        ("XGROUP", "CREATE", key := f"stream:{n}", "group", "$", "MKSTREAM"),
        *[("XADD", key, "*", *_create_pairs(n, 2))] * 200,
        ("XREADGROUP", "GROUP", "group", "consumer", "STREAMS", key, ">"),
    ],
    "Bloom filters": lambda n: [("BF.ADD", f"bloom:{n}", "item")],
    "JSON orders": lambda n: _create_json_set(n, _create_order(n)),
    "JSON empty containers": lambda n: _create_json_set(n, [[], {}, [[]], {"a": {}}] * 10),
    "JSON numbers": lambda n: _create_json_set(n, [n + index / 4 for index in range(100)]),
    "JSON maps": lambda n: _create_json_set(n, dict.fromkeys(_create_members(n, 50), True)),
    "JSON text": lambda n: _create_json_set(n, ["Some text, [quoted]. " * 100, "x" * 500 + "😀"]),
}
