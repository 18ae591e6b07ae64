"""`raw` and `run`, the two ways to send a command that has no method."""

import pytest

import keyrail
from keyrail import Policy
from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.client.primitives.lock import _ACQUIRE
from keyrail.commands import bitmaps, hashes, lists, scripting, streams, strings
from keyrail.commands.base.command import Command, build_scoped_command

RAW_COMMANDS = [name for name, spec in COMMAND_SPECS.items() if spec.access is Access.RAW]


def permit_raw_commands(db):
    return db.with_permit(keyrail.permit(*RAW_COMMANDS, reason="a test", ttl=600))


def test_raw_commands_require_a_permit_and_use_the_namespace(connect, url):
    connect(url).sadd("a", "outside")
    db = connect(url, namespace="app")
    db.sadd("a", 2, 1)
    db.zadd("z", {"x": 1.5})
    with pytest.raises(keyrail.PolicyError, match=r'permit\("SMEMBERS"'):
        db.raw("smembers", "a")
    db = permit_raw_commands(db)
    assert db.raw("smembers", "a", returns=set[int]) == {1, 2}
    assert db.raw("ZUNION", 2, "z", "none", "WITHSCORES", returns=dict[str, float]) == {"x": 1.5}
    assert db.raw("SORT_RO", "a", "LIMIT", 0, 5, b"desc", "GET", "#") == ["2", "1"]
    assert type(db.raw("DUMP", "a", returns=bytes)) is bytes
    with db.batch() as batch:
        sort_result = batch.raw("SORT", "a", "BY", "nosort", "STORE", "sorted")
    assert sort_result.result() == connect(url).llen("app:sorted") == 2


def test_raw_reply_over_max_reply_bytes_raises(connect, url):
    db = permit_raw_commands(connect(url, policy=Policy(max_reply_bytes=10_000)))
    db.sadd("s", *range(5000))
    with pytest.raises(keyrail.ReplyTooLarge):
        db.raw("SMEMBERS", "s")


@pytest.mark.parametrize(
    "argv",
    [
        ["GET", "k"],
        ["FLUSHALL"],
        ["KEYS", "*"],
        ["CONFIG", "SET", "dir", "."],
        ["NONSENSE"],
        ["SORT", "k", "BY", "weight:*"],
        ["SORT_RO", "k", b"get", "user:*->name"],
        ["SORT", "k", "GET", "#", "GET", "*"],
        ["SORT", "k", memoryview(b"GET"), "*"],
        ["SORT", "k", "STORE"],
        ["ZUNION", "two", "a", "b"],
        ["SMEMBERS"],
    ],
)
def test_raw_rejects_disallowed_command_without_connecting(connect, proxy, argv):
    with pytest.raises((keyrail.PolicyError, keyrail.ArgumentError)):
        permit_raw_commands(connect(proxy.url)).raw(*argv)
    assert proxy.accepted_count == 0


@pytest.mark.parametrize(
    ("name", "alternative"),
    [("smembers", "sscan_iter"), ("keys", "scan_iter"), ("sort", "raw"), ("info", "admin.info")],
)
def test_missing_method_error_names_the_alternative(name, alternative):
    db = keyrail.connect("memory://")
    for client in (db, keyrail.connect_async("memory://"), db.batch()):
        with pytest.raises(AttributeError, match=f"use .*{alternative}"):
            getattr(client, name)


def build_command(name, *args, **options):
    return Command(COMMAND_SPECS[name], args, repr, **options)


@pytest.mark.parametrize(
    "command",
    [
        build_command("FLUSHALL"),
        Command(CommandSpec("generic", "FLUSHALL -1 1 read R1 ordinary 1.0"), ["SYNC"], repr),
        build_scoped_command(
            COMMAND_SPECS["GET"],
            lambda _: build_scoped_command(COMMAND_SPECS["GET"], lambda _: build_command("MULTI")),
        ),
        build_command("SCAN", 0),
        build_command("SELECT", 1),
        build_command("MULTI"),
        build_command("WATCH", "k"),
        build_command("SUBSCRIBE", "news"),
        build_command("SLOWLOG GET"),
        build_command("XINFO STREAM", "k"),
        build_command("CONFIG GET", "requirepass"),
        build_command("SCRIPT LOAD", "return 1"),
        build_command("SORT", "k", "GET", "*"),
        build_command("GET"),
        build_command("BLPOP", "k", 0, block_seconds=1),
        build_command("BLPOP", "k", 5),
        build_command("BLMPOP", 9000, 1, "k", "LEFT", block_seconds=1),
        build_command("XREAD", b"block", 0, "STREAMS", "k", "$", block_seconds=1),
        build_command(
            "XREADGROUP", "GROUP", "g", "c", "BLOCK", 2000, "STREAMS", "k", ">", block_seconds=1
        ),
        build_command("EVAL", "return 1", 0),
        build_command("EVAL", _ACQUIRE.sha, 0),
        build_command("EVALSHA", "0" * 40, 0),
        build_command("EVALSHA", _ACQUIRE.sha, 0, lua_source="return redis.call('FLUSHALL')"),
        build_command("FCALL", _ACQUIRE.sha, 0),
        build_command("GET", "k", lua_source="return 1"),
        build_command("SETRANGE", "k", 2**28, "x"),
        build_command("COPY", "a", "b", "DB", 1),
        build_command("SETBIT", "k", 2**31, 1),
        build_command("BITFIELD", "k", "GET", "u8", 0, "SET", "u8", "#99999999", 1),
        build_command("SRANDMEMBER", "k", -(10**9)),
    ],
    ids=repr,
)
def test_manually_built_command_cannot_bypass_the_guard(connect, proxy, command):
    db = permit_raw_commands(
        connect(proxy.url, namespace="app", policy=Policy(allow_prefixes="app:"))
    )
    with pytest.raises((keyrail.PolicyError, keyrail.ArgumentError)):
        db.run(command)
    with pytest.raises((keyrail.PolicyError, keyrail.ArgumentError)), db.batch() as batch:
        batch.run(command)
    assert proxy.accepted_count == 0


def test_keys_get_namespace_when_numkeys_is_a_memoryview(connect, real_redis, redis_py_client):
    redis_py_client.rpush("other", "theirs")
    db = connect(real_redis.url, namespace="app")
    assert db.run(build_command("LMPOP", memoryview(b"1"), "other", "LEFT")) == "None"


def test_run_accepts_commands_built_by_operations(db):
    assert db.run(strings.setrange("s", 2, "x")) == 3
    assert db.run(bitmaps.setbit("b", 9, 1)) == 0
    assert db.run(bitmaps.bitfield("b", ("OVERFLOW", "SAT"), ("INCRBY", "u8", "#2", 3))) == [3]
    assert db.run(lists.blpop("l", 0.007)) is None
    assert db.run(streams.xread({"BLOCK": "0"}, block=7)) == db.run(streams.xread({"x": "0"})) == {}
    assert db.run(hashes.hrandfield_many("none", -3)) == []
    assert db.run(scripting.eval("return 1", 0)) == 1
