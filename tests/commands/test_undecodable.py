"""Stored data that another program wrote: binary field names, and malformed stream entries."""

import dataclasses

import pytest

import keyrail

BINARY_NAME, ESCAPED_NAME = b"\xac\xed", "\udcac\udced"


@dataclasses.dataclass
class Job:
    number: int


@pytest.mark.parametrize("field_count", [1, 3000])  # long replies have their own parser
@pytest.mark.parametrize(("value_type", "value"), [(str, "v"), (bytes, b"\xff"), (Job, Job(1))])
def test_non_utf8_hash_field_is_decoded_like_a_key_name(db, field_count, value_type, value):
    key = keyrail.typed("hash", value_type)
    expected = {f"field{index}": value for index in range(1, field_count)}
    db.hset(key, BINARY_NAME, value, expected)
    expected[ESCAPED_NAME] = value
    assert db.hgetall(key) == dict(db.hscan_iter(key)) == expected
    assert dict(db.hrandfield_with_values(key, field_count)) == expected
    assert set(db.hkeys(key)) == set(db.hrandfield_many(key, field_count)) == expected.keys()


def test_escaped_field_name_is_accepted_as_argument(db):
    db.hset("hash", BINARY_NAME, 1)
    field = db.hrandfield("hash")
    assert db.hset("hash", mapping={field: 2}) == 0
    assert db.hincrby("hash", field) == 3
    assert db.hmget("hash", [field, BINARY_NAME]) == ["3", "3"]
    assert dict(db.hscan_iter("hash", f"{field}*")) == {field: "3"}
    assert db.hdel("hash", field) == 1
    for write in (db.hset, db.hsetnx):
        with pytest.raises(keyrail.ArgumentError, match="UTF-8"):
            write("hash", "field", ESCAPED_NAME)  # a value that could not be read back


def test_non_utf8_stream_fields_and_consumers_are_escaped(db):
    db.xadd("stream", {BINARY_NAME: "v"}, "1-0")
    db.xadd("stream", {ESCAPED_NAME: "v"}, "2-0", maxlen=10)
    db.xgroup_create("stream", "group", 0)
    entries = db.xreadgroup("group", ESCAPED_NAME, {"stream": ">"})["stream"]
    assert [entry.fields for entry in entries] == [{ESCAPED_NAME: "v"}] * 2
    assert db.xrange(keyrail.typed("stream", bytes))[0].fields == {ESCAPED_NAME: b"v"}
    assert db.xpending("stream", "group").consumers == {ESCAPED_NAME: 2}
    assert db.xpending_range("stream", "group", "-", "+", 1)[0].consumer == ESCAPED_NAME
    with pytest.raises(keyrail.ArgumentError, match="UTF-8"):
        db.xadd("stream", {"field": ESCAPED_NAME})


def test_group_and_consumer_names_from_xinfo_are_accepted_as_arguments(db):
    db.xgroup_create("stream", BINARY_NAME, mkstream=True)
    db.xgroup_createconsumer("stream", BINARY_NAME, BINARY_NAME)
    (group,) = db.admin.xinfo_groups("stream")
    (consumer,) = db.admin.xinfo_consumers("stream", group.name)
    assert group.name == consumer.name == ESCAPED_NAME
    db.xgroup_delconsumer("stream", group.name, consumer.name)
    assert db.admin.xinfo_consumers("stream", group.name) == []


def decode_value_strictly(raw_value):
    assert raw_value == b"good", raw_value
    return "good"


@pytest.mark.parametrize("valid_count", [1, 300])
@pytest.mark.parametrize(
    ("value_type", "value"),
    [(Job, Job(1)), (int, 1), (str, "good"), (keyrail.Codec(str, decode_value_strictly), "good")],
)
def test_malformed_stream_entry_does_not_fail_other_entries(db, valid_count, value_type, value):
    key, malformed_fields = keyrail.typed("jobs", value_type), {"job": b"\xffsecret"}
    with db.batch() as batch:
        batch.xadd(key, {"job": value}, 1)
        batch.xadd("jobs", malformed_fields, 2)
        for index in range(valid_count):
            batch.xadd(key, {"job": value}, 3 + index)
        batch.xgroup_create(key, "group", 0)
    for first_entry, second_entry, *remaining_entries in [
        db.xreadgroup("group", "ann", {key: ">"})[key],
        db.xautoclaim(key, "group", "bob", 0, count=1000).entries,
        db.xclaim(key, "group", "ann", 0, range(1, 3 + valid_count)),
        db.xread({key: 0})[key],
        db.xrange(key),
        db.xrevrange(key)[::-1],
    ]:
        expected = [({"job": value}, None)] * (1 + valid_count)
        assert [
            (entry.fields, entry.error) for entry in (first_entry, *remaining_entries)
        ] == expected
        assert (second_entry.id, second_entry.error.reply) == ("2-0", malformed_fields)
        assert "secret" not in f"{second_entry} {second_entry.error}"
        for read in (dict, len, lambda fields: fields.get("job")):
            with pytest.raises(keyrail.DecodeError, match="cannot be decoded with"):
                read(second_entry.fields)
