"""An error names its command, its options and a remedy that works, but no key or value."""

import pytest

import keyrail
from keyrail.transport.redaction import redact_server_text


@pytest.mark.parametrize(
    ("text", "args", "expected"),
    [
        ("ERR invalid expire time in 'set' command", ["k"], None),
        ("ERR wrong number of arguments for 'xinfo|stream' command", [], None),
        ("ERR wrong number of arguments for 'vadd' command", [], None),
        ("OOM command not allowed when used memory > 'maxmemory'.", ["k"], None),
        ("ERR GT, LT, and/or NX options at the same time are not compatible", ["GT", "NX"], None),
        ("WRONGTYPE Operation against a key holding the wrong kind of value", ["key", "a"], None),
        (
            "ERR ACL failure in script: User app has no permissions to run the 'set' command",
            [],
            None,
        ),
        ("ERR wrong number of arguments for 'hunter' command", [], "for '...'"),
        ("ERR Path 'get' hunter 'x' does not exist", [], "ERR Path '...'"),
        ("ERR Path 'x run the 'get' hunter' is bad", [], "ERR Path '...'"),
        ("ERR cannot run the 'get' command on 'hunter'", [], "the 'get' command on '...'"),
        ("ERR run the 'get' hunter", ["run the 'get' hunter"], "ERR ..."),
        ("NOPERM User app has no permissions to run the 'hunter' command", [], "run the '...'"),
        ("NOPERM User app has no permissions to access the 'hunter' key", [], "access the '...'"),
        ("ERR HUNTER is not valid", [b"HUNTER"], "ERR ... is not valid"),
    ],
)
def test_command_and_option_names_are_kept_and_user_data_is_removed(text, args, expected):
    message = redact_server_text(text, "VADD", args)
    assert message.endswith(expected or text)
    assert "hunter" not in message.lower()


@pytest.mark.parametrize(
    ("quoted_name", "command", "rule"),
    [("config", "CONFIG GET", "+config|get"), ("vadd", "VADD", "+vadd"), ("wait", None, "+wait")],
)
def test_denied_command_is_named_with_its_rule(quoted_name, command, rule):
    text = (
        f"NOPERM this user has no permissions to run the '{quoted_name}' command or its subcommand"
    )
    assert redact_server_text(text, command, []).endswith(f"; add {rule} to its rules")


def test_remedies_for_acl_refusals_work(connect, real_redis, redis_py_client):
    def add_rules(*rules):
        redis_py_client.execute_command("ACL", "SETUSER", "remedies", *rules)

    add_rules("reset", "on", ">password", "+@connection", "+publish")
    try:
        db = connect(real_redis.url.replace("//", "//remedies:password@"), namespace="shop")
        with pytest.raises(keyrail.ServerError, match=r"may not run GET; add \+get to its rules"):
            db.get("name")
        add_rules("+get")
        with pytest.raises(keyrail.ServerError, match="access a key of this command; add ~PATTERN"):
            db.get("name")
        with pytest.raises(keyrail.ServerError, match=r"access a channel .* add &PATTERN"):
            db.publish("news", "hello")
        add_rules("~shop:*", "&shop:*")
        assert (db.get("name"), db.publish("news", "hello")) == (None, 0)
    finally:
        redis_py_client.acl_deluser("remedies")


def test_remedy_for_a_missing_consumer_group_works(db):
    db.xadd("hunter", {"job": "1"})
    with pytest.raises(keyrail.ServerError, match=r"consumer group .* xgroup_create") as caught:
        db.xreadgroup("mailers", "worker", {"hunter": ">"})
    assert (caught.value.code, "hunter" in str(caught.value)) == ("NOGROUP", False)
    db.xgroup_create("hunter", "mailers", "0")
    assert db.xreadgroup("mailers", "worker", {"hunter": ">"})


def test_remedies_for_binary_replies_work(db):
    db.set("image", b"\xff")
    db.sadd("images", b"\xff")
    with pytest.raises(keyrail.DecodeError, match=r"keyrail\.typed\(name, bytes\)"):
        db.get("image")
    assert db.get(keyrail.typed("image", bytes)) == b"\xff"

    db = db.with_permit(keyrail.permit("DUMP", "SMEMBERS", reason="test", ttl=600))
    with pytest.raises(keyrail.DecodeError, match="returns=bytes") as caught:
        db.raw("DUMP", "image")
    assert caught.value.__context__ is None
    assert b"\xff" in db.raw("DUMP", "image", returns=bytes)
    with pytest.raises(keyrail.DecodeError, match=r"returns=list\[bytes\]"):
        db.raw("SMEMBERS", "images", returns=list[str])
    assert db.raw("SMEMBERS", "images", returns=list[bytes]) == [b"\xff"]

    source = "return redis.call('GET', KEYS[1])"
    with pytest.raises(keyrail.DecodeError, match=r"Script .* returns=bytes"):
        db.eval(source, 1, "image")
    assert db.evalsha(keyrail.Script(source, returns=bytes), ["image"]) == b"\xff"
