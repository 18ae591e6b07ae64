"""A value of every type and encoding, and a description of a server's data by ordinary commands.

The description never uses DUMP, so it checks the RDB code independently. A client is a RESP2
`RespClient`.
"""

import random

from harness.differential import TaggedReply
from keyrail.server.rdb.containers import AMBIGUOUS_STRING_SIZES

OK = TaggedReply("+", b"OK")
EXPIRES_AT = 4_000_000_000_123
AMBIGUOUS_STREAM_KEY = b"stream:ambiguous"
LIBRARY = b"#!lua name=shop\nredis.register_function('answer', function() return 42 end)"

# The boundaries of every integer and string encoding in a listpack, a ziplist and an RDB string.
_INTEGERS = [0, 12, 13, 2**63 - 1, -(2**63), "007", "-0", 2**63]
_INTEGERS += [
    sign * 2**bits + offset
    for bits in (7, 12, 15, 23, 31)
    for sign in (1, -1)
    for offset in (-1, 0)
]
_STRING_SIZES = (0, 1, 63, 64, 125, 126, 253, 254, 4095, 4096, 16377, 16378, 16379, 16384, 70_000)
_STRINGS = [random.Random(size).randbytes(size) for size in _STRING_SIZES]
_SCORES = ["inf", "-inf", 0, 1, -5000, 1.5, 0.1, 1e300, 5e-324, 2**53]
_MAX_ID_PART = 2**64 - 1


def run_checked(client, *arguments):
    """Return the reply to `arguments`, and fail if it is an error."""
    reply = client(*arguments)
    assert not (isinstance(reply, TaggedReply) and reply.marker == "-"), (arguments[:2], reply)
    return reply


def write_sample_data(client, *, has_field_ttls=True):
    """Write the samples to the selected database, without changing the server's configuration."""
    for arguments in _iter_sample_commands():
        run_checked(client, *arguments)
    if has_field_ttls:
        for key, value in ("hash:ttls:small", "v"), ("hash:ttls:large", "v" * 100):
            run_checked(client, "HSET", key, "a", value, "b", 2, "c", 3)
            run_checked(client, "HPEXPIREAT", key, EXPIRES_AT, "FIELDS", 1, "b")
            run_checked(client, "HPEXPIREAT", key, EXPIRES_AT + 2**33, "FIELDS", 1, "c")


def _iter_sample_commands():
    names = [f"member:{index}" for index in range(700)]
    for index, value in enumerate([*_INTEGERS, *_STRINGS, "compressible" * 5000]):
        yield "SET", f"string:{index}", value
    yield "SET", b"\xff\x00 key\r\n", "binary key"
    yield "SET", "", "empty key"
    yield "SET", 12345, "integer key"
    yield "SET", "long" * 100, "compressible key"
    yield "SETRANGE", "string:buffer", 3000, "end"
    yield "PFADD", "hyperloglog", *names
    yield "RPUSH", "list:small", *_INTEGERS
    yield "RPUSH", "list:large", *_STRINGS, *names * 5
    yield "SADD", "set:int16", -3, 5
    yield "SADD", "set:int32", -3, 2**20
    yield "SADD", "set:int64", -(2**63), 5
    yield "SADD", "set:small", "a", *_INTEGERS
    yield "SADD", "set:large", *_STRINGS, *names
    for key, members in ("small", _INTEGERS), ("large", [*_STRINGS, *names]):
        for index, member in enumerate(members[:30]):
            yield "ZADD", f"zset:{key}", _SCORES[index % len(_SCORES)], member
        yield "HSET", f"hash:{key}", *(item for member in members for item in (member, member))
    yield "GEOADD", "geo", 13.361389, 38.115556, "Palermo"
    yield from _iter_stream_commands()
    for key in "string:0", "list:small", "set:small", "zset:small", "hash:small", "stream:jobs":
        yield "PEXPIREAT", key, EXPIRES_AT


def _iter_stream_commands():
    for index in range(1, 251):
        fields = ("job", index) if index % 7 else ("other", "", "other", _INTEGERS[index % 28])
        yield "XADD", "stream:jobs", f"{index * 5000}-{index % 3}", *fields
    yield "XGROUP", "CREATE", "stream:jobs", "workers", 0
    yield "XGROUP", "CREATE", "stream:jobs", "latest", "$"
    yield "XGROUP", "CREATE", "stream:jobs", "middle", "300000-0"
    yield "XGROUP", "CREATECONSUMER", "stream:jobs", "workers", "idle"
    for consumer in "first", "second":
        yield "XREADGROUP", "GROUP", "workers", consumer, "COUNT", 5, "STREAMS", "stream:jobs", ">"
    yield "XACK", "stream:jobs", "workers", "10000-2"
    yield "XCLAIM", "stream:jobs", "workers", "second", 0, "15000-0", "RETRYCOUNT", 70_000
    yield "XDEL", "stream:jobs", "5000-1", "20000-1", "1250000-1"  # the first two are pending
    for index, value in enumerate(_STRINGS):
        key = AMBIGUOUS_STREAM_KEY if len(value) in AMBIGUOUS_STRING_SIZES else "stream:sizes"
        yield "XADD", key, f"1-{index}", "value", value
    for entry_id in f"0-{_MAX_ID_PART}", "1-0", f"{_MAX_ID_PART}-{_MAX_ID_PART}":
        yield "XADD", "stream:ids", entry_id, "a", "b"
    yield "XGROUP", "CREATE", "stream:empty", "workers", "$", "MKSTREAM"


def write_module_data(client):
    run_checked(client, "JSON.SET", "json", "$", '{"a":[1,-2.5,1e20,null,true],"é":{"b":"\\n"}}')
    run_checked(client, "BF.RESERVE", "bloom:scaled", 0.01, 50, "EXPANSION", 3)
    run_checked(client, "BF.RESERVE", "bloom:fixed", 0.001, 5000, "NONSCALING")
    for key in "bloom:scaled", "bloom:fixed":
        run_checked(client, "BF.MADD", key, *range(300))


def describe_database(client):
    """Return the type, expiry time and contents of each key in the selected database."""
    return {key: describe_key(client, key) for key in run_checked(client, "KEYS", "*")}


def describe_key(client, key):
    type_name = client("TYPE", key).value.decode()
    expires_at = client("PEXPIRETIME", key)
    if not isinstance(expires_at, int):  # Redis 6.2: round the time to a day
        ttl_ms, now_ms = client("PTTL", key), int(client("TIME")[0]) * 1000
        expires_at = ttl_ms if ttl_ms < 0 else (now_ms + ttl_ms) // 86_400_000
    return type_name, expires_at, _DESCRIBERS[type_name](client, key)


def _describe_hash(client, key):
    fields = _pair_items(run_checked(client, "HGETALL", key))
    times = client("HPEXPIRETIME", key, "FIELDS", len(fields), *fields)
    times = times if isinstance(times, list) else [-1] * len(fields)
    return dict(zip(fields, zip(fields.values(), times, strict=True), strict=True))


def _describe_stream(client, key):
    """Return XINFO STREAM FULL, less the fields that Redis 7.4 lacks or that are derived."""
    stream = _pair_items(run_checked(client, "XINFO", "STREAM", key, "FULL", "COUNT", 0))
    names = b"length last-generated-id max-deleted-entry-id entries-added entries"
    group_names = b"name last-delivered-id entries-read pending consumers"
    groups = [_pair_items(group) for group in stream[b"groups"]]
    return (
        {name: stream.get(name) for name in names.split()},
        [{name: group.get(name) for name in group_names.split()} for group in groups],
    )


def _describe_bloom_filter(client, key):
    info = _pair_items(run_checked(client, "BF.INFO", key))
    del info[TaggedReply("+", b"Size")]
    return info, run_checked(client, "BF.MEXISTS", key, *range(3000))


def _pair_items(items):
    return dict(zip(items[::2], items[1::2], strict=True))


_DESCRIBERS = {
    "string": lambda client, key: client("GET", key),
    "list": lambda client, key: client("LRANGE", key, 0, -1),
    "set": lambda client, key: sorted(client("SMEMBERS", key)),
    "zset": lambda client, key: [
        (member, float(score))
        for member, score in _pair_items(client("ZRANGE", key, 0, -1, "WITHSCORES")).items()
    ],
    "hash": _describe_hash,
    "stream": _describe_stream,
    "ReJSON-RL": lambda client, key: client("JSON.GET", key),
    "MBbloom--": _describe_bloom_filter,
}
