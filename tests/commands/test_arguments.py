"""Invalid or dangerous arguments raise an error that names them, before anything is sent."""

import enum
from dataclasses import replace

import numpy
import pytest

import keyrail
from tests.commands import cases
from tests.commands.building import OPERATIONS, prepare_call
from tests.commands.steps import CodecValue, op, to_plain


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (op.set("k", "v", 5, ex=5), "cannot be combined"),
        (op.set("k", "v", px=5, keepttl=True), "cannot be combined"),
        (op.set("k", "v", px=0.5), "px must be integer milliseconds"),
        (op.set("k", "v", ex=0), "more than 0"),
        (op.setex("k", None, "v"), "ttl must be seconds"),
        (op.psetex("k", None, "v"), "ttl_ms must be integer milliseconds"),
        (op.getex("k", 5, persist=True), "cannot be combined"),
        (op.setrange("k", "9999999999", "v"), "offset must be an integer"),
        (op.setrange("k", 0, 5), "str or bytes"),
        (op.setbit("k", -1, 1), "offset must be an integer"),
        (op.bitfield("k", "SET", "u8", 0, 1), "must be a tuple"),
        (op.bitfield("k", ("GET", "u8", 0, "SET", "u8", 2**31, 1)), "must be a tuple"),
        (op.bitfield("k", ("SET", "u8", b"999999999", 1)), "a non-negative offset"),
        (op.bitpos("k", 1, 3, mode="BIT"), "end is required"),
        (op.blpop("k", 0), "timeout must be finite and more than 0"),
        (op.xread({"k": 0}, block=0), "block must be integer milliseconds, 1 or more"),
        (op.xread({"k": 0}, block=1.5), "block must be integer milliseconds"),
        (op.xadd("k", {}), "at least one field"),
        (op.xadd("k", CodecValue("job")), "fields must be a mapping of field names to values"),
        (op.xread(["k"]), "streams must be a mapping"),
        (op.mset([("k", "v")]), "mapping must be a mapping"),
        (op.zadd("k", ["a"]), "members to scores"),
        (op.incrby("k", False), "cannot send bool"),
        (op.expire("k", 5, gt=True, lt=True), "cannot be combined"),
        (op.xadd("k", {"0": "*", "f": "v"}, "MAXLEN"), "id must be"),
        (op.xtrim("k"), "maxlen or minid"),
        (op.srandmember_many("k", -(10**12)), "count must be"),
        (op.zrange("k", 0, 1, byscore=True, bylex=True), "cannot be combined"),
        (op.zrange("k", 0, 1, offset=5), "byscore or bylex"),
        (op.geoadd("k", [1, 2]), "must be a multiple of 3"),
        (op.geosearch("k", "a"), "radius, or width and height"),
        (
            op.geosearch("k", "a", radius=1, withdist=True),
            "conflicting geo search options: withdist",
        ),
        (op.scan(-1), "cursor must be"),
        (op.scan(match=5), "match must be text"),
        (op.lock("k", 0), "more than 0"),
    ],
    ids=lambda leaf: getattr(leaf, "operation", ""),
)
def test_invalid_argument_raises_argument_error(step, message):
    with keyrail.connect("memory://") as db, pytest.raises(keyrail.ArgumentError, match=message):
        step.call(db, to_plain)


def test_key_family_ttl_applies_to_every_collection_type(db):
    key = keyrail.Key("{name}", int, ttl=100)
    db.sadd(key(name="set"), 1)
    db.zadd(key(name="zset"), {1: 1})
    db.xadd(key(name="stream"), {"f": 1})
    db.setbit(key(name="bits"), 1, 1)
    db.pfadd(key(name="count"), 1)
    db.geoadd(key(name="geo"), {1: (0, 0)})
    db.sunionstore(key(name="union"), [key(name="set")])
    db.setnx(key(name="string"), 1)
    assert [0 < db.ttl(name) <= 100 for name in db.scan_iter()] == [True] * 8


def test_multi_key_pop_decodes_with_codec_of_the_popped_key(db):
    numbers = keyrail.typed("numbers", int)
    db.rpush(numbers, 1)
    db.rpush("words", 1)
    assert [db.blpop([numbers, "words"], 1) for _ in range(2)] == [("numbers", 1), ("words", "1")]


@pytest.mark.parametrize(
    "invalid_value",
    [CodecValue("a"), [CodecValue("a")], {"a": CodecValue("a")}, None, 1.5, "a", ["a"]],
)
def test_an_argument_of_the_wrong_type_raises_only_keyrail_errors(invalid_value):
    rejected_count = 0
    for step in cases.STEPS:
        args = step.args
        variants = [
            replace(step, args=(*args[:i], invalid_value, *args[i + 1 :])) for i in range(len(args))
        ]
        variants += [
            replace(step, kwargs=step.kwargs | {name: invalid_value}) for name in step.kwargs
        ]
        for variant in variants:
            try:
                prepare_call(variant.call(OPERATIONS, to_plain))
            except keyrail.ArgumentError:
                rejected_count += 1
    assert rejected_count > 20


def to_int_enum(number):
    return enum.IntEnum("Number", {"MEMBER": number}).MEMBER


@pytest.mark.parametrize("convert", [to_int_enum, numpy.int64])
def test_every_integer_argument_may_be_an_int_enum_or_a_numpy_integer(convert):
    def convert_integers(leaf):
        return convert(leaf) if type(leaf) is int else to_plain(leaf)

    for step in cases.STEPS:
        expected = prepare_call(step.call(OPERATIONS, to_plain))
        assert prepare_call(step.call(OPERATIONS, convert_integers)).packet == expected.packet, step


def test_typed_key_accepts_enum_member_of_its_value_type(db):
    status = enum.Enum("Status", {"OPEN": "open"}, type=str).OPEN
    for value_type, member in [(int, to_int_enum(7)), (float, to_int_enum(7)), (str, status)]:
        key = keyrail.typed("k", value_type)
        db.set(key, member, px=to_int_enum(100_000))
        assert db.get(key) == member
