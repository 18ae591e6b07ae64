"""Data that a command removes reaches the caller, even if it is oversized or undecodable."""

import pytest

import keyrail

ITEM = "x" * 300_000
POLICY = keyrail.Policy(max_reply_bytes=1000)


@pytest.mark.parametrize(
    ("write_call", "pop_call", "expected"),
    [
        (("set", ITEM), ("getdel",), ITEM),
        (("set", ITEM), ("getset", "new"), ITEM),
        (("rpush", ITEM), ("lpop",), ITEM),
        (("rpush", *[ITEM] * 3), ("rpop_many", 3), [ITEM] * 3),
        (("rpush", ITEM), ("blpop", 1), ("key", ITEM)),
        (("rpush", ITEM), ("lmpop",), ("key", [ITEM])),
        (("sadd", ITEM), ("spop",), ITEM),
        (("zadd", {ITEM: 1}), ("zpopmin",), [(ITEM, 1.0)]),
        (("zadd", {ITEM: 1}), ("bzpopmax", 1), ("key", ITEM, 1.0)),
    ],
    ids=lambda value: value[0] if type(value) is tuple else "",
)
def test_pop_reply_may_exceed_max_reply_bytes(connect, url, write_call, pop_call, expected):
    db = connect(url, policy=POLICY)
    getattr(db, write_call[0])("key", *write_call[1:])
    assert getattr(db, pop_call[0])("key", *pop_call[1:]) == expected


@pytest.mark.parametrize("mode", ["batch", "transaction"])
def test_batched_pop_may_exceed_max_reply_bytes_but_read_may_not(connect, url, mode):
    db = connect(url, policy=POLICY)
    db.rpush("key", ITEM, ITEM)
    with getattr(db, mode)() as batch:
        batch.ping()
        pop_result = batch.lpop("key")
    assert pop_result.result() == ITEM
    with getattr(db, mode)() as batch:
        _set_result, read_result = batch.set("other", "GET"), batch.lindex("key", 0)
    with pytest.raises(keyrail.ReplyTooLarge):
        read_result.result()


def test_undecodable_pop_reply_is_attached_to_the_error(db):
    items = [*[b"good"] * 500, b"secret\xff"]
    db.rpush("key", *items, b"secret")
    with pytest.raises(keyrail.DecodeError) as read_error:
        db.lrange("key", 0, -1)
    with pytest.raises(keyrail.DecodeError) as multi_pop_error:
        db.lpop_many("key", 501)
    with pytest.raises(keyrail.DecodeError) as pop_error:
        db.lpop(keyrail.typed("key", int))
    assert (read_error.value.reply, multi_pop_error.value.reply, pop_error.value.reply) == (
        None,
        items,
        b"secret",
    )
    assert "secret" not in f"{multi_pop_error.value} {pop_error.value!r}"


def test_value_over_max_reply_bytes_can_be_read_with_getrange(connect, url):
    db = connect(url, policy=keyrail.Policy(max_value_bytes=600, max_reply_bytes=1000))
    assert [db.append("key", character * 600) for character in "ab"] == [600, 1200]
    assert db.getrange("key", 0, 599) + db.getrange("key", 600, -1) == "a" * 600 + "b" * 600
