import enum
import pickle
import traceback

import pytest

import keyrail
from keyrail import Key, Policy

MIB = 2**20


@pytest.mark.parametrize(
    ("policy", "call", "policy_field"),
    [
        (Policy(allow_write=False), lambda db: db.set("k", "v"), "allow_write"),
        (Policy(allow_write=False), lambda db: db.lpop("k"), "allow_write"),
        (Policy(allow_write=False), lambda db: db.getex("k", 1), "allow_write"),
        (Policy(allow_prefixes="app:"), lambda db: db.get("apple"), "allow_prefixes"),
        (Policy(allow_prefixes=["app:"]), lambda db: db.get(b"x"), "allow_prefixes"),
        (Policy(allow_prefixes=["app:"]), lambda db: db.mget(["app:a", "b"]), "allow_prefixes"),
        (Policy(allow_prefixes=["app:"]), lambda db: db.blpop(["app:a", "b"], 1), "allow_prefixes"),
        (Policy(allow_prefixes=["app:"]), lambda db: db.eval("return 1", 0), "allow_prefixes"),
        (Policy(), lambda db: db.set("k", "x" * (MIB + 1)), "max_value_bytes"),
        (Policy(), lambda db: db.rpush("k", "a", "é" * (MIB // 2 + 1)), "max_value_bytes"),
        (Policy(max_command_bytes=99), lambda db: db.rpush("k", *"x" * 20), "max_command_bytes"),
        (Policy(), lambda db: db.blpop("k", 4000), "max_block_seconds"),
    ],
)
def test_refusal_names_the_policy_field_and_sends_nothing(
    connect, proxy, policy, call, policy_field
):
    with pytest.raises(keyrail.PolicyError, match=f"Policy.{policy_field}") as exc_info:
        call(connect(proxy.url, policy=policy))
    assert (exc_info.value.outcome, exc_info.value.address) == (
        "not_run",
        f"127.0.0.1:{proxy.port}",
    )
    assert exc_info.value.command.isupper()
    assert proxy.accepted_count == 0


def test_allowed_prefixes_match_the_namespaced_key(connect, real_redis, redis_py_client):
    db = connect(real_redis.url, namespace="shop", policy=Policy(allow_prefixes=["shop:cart:"]))
    db.mset({"cart:1": "a", b"cart:\xff": "b"})
    assert redis_py_client.exists("shop:cart:1", b"shop:cart:\xff") == redis_py_client.dbsize() == 2
    with pytest.raises(keyrail.PolicyError):
        db.get("shop:cart:1")


@pytest.mark.parametrize(
    "fields",
    [
        *({"allow_prefixes": prefixes} for prefixes in ([], "", ["a", ""], [b"a"], 7)),
        {"allow_write": "false"},
        {"max_value_bytes": 0},
        {"max_reply_bytes": 1.5},
    ],
)
def test_invalid_policy_field_raises_config_error(fields):
    with pytest.raises(keyrail.ConfigError, match=next(iter(fields))):
        Policy(**fields)


def test_value_of_exactly_max_value_bytes_is_accepted(connect, url):
    assert connect(url).set("k", "x" * MIB)
    db = connect(url, policy=Policy(max_value_bytes=3 * MIB))
    db.set("k", "x" * 3 * MIB)
    assert len(db.get("k")) == 3 * MIB


def test_reply_over_max_reply_bytes_fails_only_its_own_command(connect, url):
    db = connect(url, policy=Policy(max_reply_bytes=100_000))
    db.rpush("list", *["x" * 100] * 2000)
    with db.batch() as batch:
        large_result, small_result = batch.lrange("list", 0, -1), batch.llen("list")
    with pytest.raises(keyrail.ReplyTooLarge, match="max_reply_bytes") as exc_info:
        large_result.result()
    assert (exc_info.value.outcome, small_result.result()) == ("ran", 2000)
    with pytest.raises(keyrail.ReplyTooLarge):
        db.lrange("list", 0, -1)
    assert db.llen("list") == 2000


@pytest.mark.parametrize(
    "call",
    [
        lambda db: db.set("k", None),
        lambda db: db.set("k", True),
        lambda db: db.set("k", {"a": 1}),
        lambda db: db.set("k", "\ud800"),
        lambda db: db.get(None),
        lambda db: db.get(7),
        lambda db: db.get(Key("user:{id}")),
        lambda db: db.set("k", "v", ttl=0),
        lambda db: db.set("k", "v", ttl="60"),
        lambda db: db.set("k", "v", ttl=float("nan")),
        lambda db: db.blpop("k", timeout=0),
    ],
)
def test_invalid_argument_raises_argument_error_before_connecting(connect, proxy, call):
    with pytest.raises(keyrail.ArgumentError) as exc_info:
        call(connect(proxy.url))
    assert exc_info.value.outcome == "not_run"
    assert proxy.accepted_count == 0


def test_string_enum_key_is_sent_as_its_value(db):
    names = enum.Enum("Name", {"A": "a"}, type=str)
    db.set(names.A, "1")
    assert db.get("a") == "1"


SECRET = "hunter" + "2"


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        (lambda db: db.get(SECRET), "ran"),
        (lambda db: db.get(keyrail.typed(SECRET, int)), "ran"),
        (lambda db: db.get(keyrail.typed(SECRET, list[int])), "ran"),
        (lambda db: db.lpush(SECRET, SECRET), "ran"),
        (lambda db: db.eval("return redis.call(ARGV[1])", 0, SECRET), "ran"),
        (lambda db: db.eval("error(KEYS[1] .. ' is ' .. ARGV[1])", 1, SECRET, SECRET), "ran"),
        (lambda db: db.eval("return redis.error_reply(ARGV[1])", 0, SECRET.upper()), "ran"),
        (lambda db: db.set(SECRET, SECRET + "\ud800"), "not_run"),
        (lambda db: db.set(keyrail.typed(SECRET, list[int]), [SECRET]), "not_run"),
    ],
)
def test_errors_contain_no_key_or_value_and_client_stays_usable(db, call, outcome):
    db.set(SECRET, SECRET.encode() + b"\xff")
    with pytest.raises(keyrail.Error) as exc_info:
        call(db)
    error = exc_info.value
    assert (error.outcome, error.__context__, error.__cause__) == (outcome, None, None)
    assert SECRET not in (repr(error) + "".join(traceback.format_exception(error))).lower()
    unpickled_error = pickle.loads(pickle.dumps(error))
    assert (type(unpickled_error), str(unpickled_error), unpickled_error.outcome) == (
        type(error),
        str(error),
        outcome,
    )
    assert db.incr("n") == 1


def test_non_contiguous_memoryview_is_sent_as_its_selected_bytes(db):
    view = memoryview(b"abcdef")[::2]
    db.set("alone", view)
    db.set("timed", view, ttl=60)
    db.mset({"many": view})
    assert db.mget(["alone", "timed", "many"]) == ["ace"] * 3
    with pytest.raises(keyrail.PolicyError, match="max_value_bytes"):
        db.set("large", memoryview(bytes(2**21)))
