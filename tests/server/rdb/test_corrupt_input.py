"""Corrupt and unsupported input gets an error with its cause and offset, in bounded memory.

KEYRAIL_ATTEMPTS sets the number of mutations of each sample.
"""

import contextlib
import io
import json
import os
import random
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest

from harness.differential import SocketClient
from harness.sample_data import LIBRARY, OK, describe_key, run_checked
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.files import RdbFileReader
from keyrail.server.rdb.payloads import TRAILER_BYTES, append_trailer, get_payload_version
from keyrail.server.rdb.primitives import compute_checksum

ATTEMPT_COUNT = int(os.environ.get("KEYRAIL_ATTEMPTS", 200))
SAMPLE_REQUESTS = [
    "SET string " + "ab" * 50,
    "RPUSH list a 1 -5000 70000 ''",
    "SADD intset 1 2 70000",
    "SADD set a 1",
    "SADD table a " + "b" * 70,
    "ZADD zset 1.5 a 2 b inf c",
    "ZADD skiplist 1.5 a 2 " + "b" * 70,
    "HSET hash a 1 b 2",
    "HSET ttls a 1 b 2",
    "HSET large_ttls a 1 b " + "c" * 70,
    "HPEXPIREAT ttls 4000000000000 FIELDS 1 a",
    "HPEXPIREAT large_ttls 4000000000000 FIELDS 1 a",
    "XADD stream 1-1 a 1",
    "XADD stream 2-0 b 2 c 3",
    "XADD stream 3-0 a 4",
    "XGROUP CREATE stream g 0",
    "XREADGROUP GROUP g c COUNT 2 STREAMS stream >",
    "XDEL stream 1-1",
]
# Encodings of Redis 2 to 6, which no server in CI writes: the content, and what it holds.
ZIPLIST = struct.pack("<IIH", 20, 16, 3) + b"\x00\x01a" + b"\x03\xfe\x9c" + b"\x03\x01b" + b"\xff"
OLD_PAYLOADS = [
    (b"\x03\x02\x01a\x031.5\x01b\xff", [(b"b", float("-inf")), (b"a", 1.5)]),
    (b"\x09\x0b\x01\x01a\x02\x03bcxyz\xff", {b"a": (b"bc", -1)}),
    (b"\x0a\x14" + ZIPLIST, [b"a", b"-100", b"b"]),
    (b"\x0e\x02" + (b"\x14" + ZIPLIST) * 2, [b"a", b"-100", b"b"] * 2),
]
HUGE_LENGTH = b"\x81" + (1 << 62).to_bytes(8)


def build_file(content, header=b"REDIS0012"):
    data = header + content + b"\xff"
    return data + compute_checksum(data).to_bytes(8, "little")


def read_file(data):
    return list(RdbFileReader(io.BytesIO(data)))


def mutate_bytes(rng, data):
    mutant = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(mutant) or 1)
        special_byte = bytes([rng.choice(b"\x00\x01\x02\x3f\x7f\x80\x81\xc3\xf0\xf4\xfe\xff")])
        replacement = rng.choice([special_byte, special_byte, rng.randbytes(1), b"", HUGE_LENGTH])
        mutant[start : start + rng.choice([0, 1, 1, 1, 3])] = replacement
    return bytes(mutant)


@pytest.fixture
def real_client(latest_redis, latest_redis_client):
    with contextlib.closing(SocketClient(latest_redis.port)) as client:
        for request in SAMPLE_REQUESTS:
            run_checked(client, request)
        yield client


@pytest.fixture
def sample_file(real_client, latest_redis):
    for request in ("FUNCTION", "LOAD", "REPLACE", LIBRARY), ("EXPIRE set 999",), ("SAVE",):
        run_checked(real_client, *request)
    real_client("FUNCTION FLUSH")
    return (latest_redis.directory / "dump.rdb").read_bytes()


@pytest.mark.parametrize(("content", "expected"), OLD_PAYLOADS)
def test_old_encoding_is_restored_as_redis_restores_it(
    real_client, engine_client, content, expected
):
    for client in real_client, engine_client:
        assert client("RESTORE", "k", 0, append_trailer(content, 6)) == OK
        assert describe_key(client, "k")[2] == expected


def test_mutated_payload_is_rejected_or_gives_a_usable_value(real_client, engine_client):
    engine_client("JSON.SET json $ '{\"a\":[1,null]}'")
    engine_client("BF.INSERT bloom CAPACITY 2 ITEMS 1 2 3 4")
    payloads = [real_client("DUMP", key) for key in sorted(real_client("KEYS *"))]
    payloads += [engine_client("DUMP json"), engine_client("DUMP bloom")]
    payloads += [append_trailer(content, 6) for content, _ in OLD_PAYLOADS]
    rng = random.Random(1)
    for payload in payloads:
        for _ in range(ATTEMPT_COUNT):
            content = mutate_bytes(rng, payload[:-TRAILER_BYTES])
            check_restore(engine_client, append_trailer(content, get_payload_version(payload)))


def test_mutated_payload_of_release_0_2_0_is_rejected_or_gives_a_usable_value(engine_client):
    rng = random.Random(2)
    recordings = json.loads(Path(__file__).with_name("payloads_0_2_0.json").read_text())
    for recording in recordings.values():
        for _ in range(ATTEMPT_COUNT):
            body = mutate_bytes(rng, bytes.fromhex(recording["payload"])[:-12])
            check_restore(engine_client, body + b"keyrail1" + zlib.crc32(body).to_bytes(4))


def check_restore(client, payload):
    client("SET k unchanged")
    if (reply := client("RESTORE", "k", 0, payload, "REPLACE")) != OK:
        assert reply.value.startswith(b"ERR Bad data format: "), (payload, reply)
        assert client("GET k") == b"unchanged"
    elif second_payload := client("DUMP k"):  # none if all of a hash's fields have expired
        assert client("RESTORE", "copy", 0, second_payload, "REPLACE") == OK, payload


def test_mutated_file_raises_only_rdb_error(sample_file):
    rng = random.Random(3)
    for _ in range(ATTEMPT_COUNT * 10):
        if (mutant := mutate_bytes(rng, sample_file)) != sample_file:
            with pytest.raises(RdbError, match=r", at offset \d+$"):
                read_file(mutant)


def test_file_truncated_at_any_offset_is_reported_as_truncated(sample_file):
    assert len(read_file(sample_file)) == 12
    for size in range(len(sample_file)):
        with pytest.raises(RdbError, match=rf"truncated.* ends at {size}, at offset"):
            read_file(sample_file[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"*1\r\n$4\r\nPING\r\n", "not an RDB file.*offset 0"),
        (build_file(b"", b"REDIS0015"), "version 15 is not supported.*offset 5"),
        (build_file(b"", b"VALKEY081"), "version 81 is not supported.*offset 6"),
        (build_file(b"\x00\x01k\x01v").replace(b"v", b"w", 1), "checksum is wrong, at offset 15"),
        (build_file(b"") + b"*1\r\n", "4 bytes follow.*append-only.*offset 18"),
        (build_file(b"\x1c\x01k\x00", b"REDIS0014"), r"type 28 \(array\).*offset 12"),
        (build_file(b"\x16\x01k\x00"), "type 22 is not supported"),
        (build_file(b"\x18\x01k\x00", b"VALKEY080"), "type 24 is not supported"),
        (build_file(b"\xf3\x00", b"VALKEY080"), "unfinished slot import.*offset 9"),
        (build_file(b"\x02\x01k\x02\x01a\x01a"), "same member twice, at offset 12"),
        (build_file(b"\x03\x01k\x01\x01a\xfd"), "not a number, at offset 12"),
        (build_file(b"\x00\x01k" + HUGE_LENGTH), "truncated.*offset 21"),
        (build_file(b"\x01\x01k" + HUGE_LENGTH), "truncated.*offset 12"),
        (build_file(b"\x00\x01k\xc3\x02\x80\x3f\xff\xff\xff\x00a"), "LZF.*176 bytes.*offset 12"),
        (build_file(b"\x0b\x01k\x08\x08\x00\x00\x00\xff\xff\xff\x7f"), "invalid intset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_names_the_cause_and_offset_in_bounded_memory(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(RdbError, match=message):
            read_file(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_file_saved_without_a_checksum_is_read():
    [item] = read_file(b"REDIS0012\xf9\x05\xfd\x01\x00\x00\x00\x00\x01k\x01v\xff" + bytes(8))
    assert (item.key, item.record, item.expires_at) == (b"k", b"v", 1000)


def test_restore_names_an_unknown_module_type(engine_client):
    content = bytes.fromhex("07 81 4d20c1f9360f1006 0201 00")
    assert engine_client("RESTORE", "k", 0, append_trailer(content, 12)).value == (
        b"ERR Bad data format: unknown module type TSDB-TYPE (encoding version 6), at offset 0"
    )
