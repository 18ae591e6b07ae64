"""Functions, and the types of keys and results that they share with scripts."""

import dataclasses

import pydantic
import pytest

import keyrail
from keyrail import Function, Key, Script

LIBRARY = """#!lua name=counting
redis.register_function('add',
  function(keys, args) return redis.call('INCRBY', keys[1], args[1]) end)
redis.register_function{function_name='read', flags={'no-writes'},
  callback=function(keys) return redis.call('GET', keys[1]) end}"""
ADD, READ = Function("add", int), Function("read", int | None)


@dataclasses.dataclass
class User:
    name: str


class Model(pydantic.BaseModel):
    name: str


def load_library(db):
    loader = db.with_permit(keyrail.permit("FUNCTION LOAD", reason="deploy", ttl=60))
    return loader.admin.function_load(LIBRARY, replace=True)


def test_function_load_requires_a_permit(connect, proxy):
    with pytest.raises(keyrail.PolicyError, match="FUNCTION LOAD"):
        connect(proxy.url).admin.function_load(LIBRARY)
    assert proxy.accepted_count == 0


def test_a_function_runs_in_the_namespace(db):
    assert load_library(db) == "counting"
    assert db.fcall(ADD, ["n"], [2]) == 2
    with db.transaction() as transaction:
        results = [transaction.fcall(ADD, ["n"], [3]), transaction.fcall(READ, ["none"])]
    assert ([pending_result.result() for pending_result in results], db.get("n")) == (
        [5, None],
        "5",
    )
    assert pytest.raises(keyrail.ServerError, db.fcall, Function("nope")).value.outcome == "not_run"


def test_read_only_policy_blocks_function_writes_despite_permit(connect, url):
    load_library(connect(url))
    reader = connect(url, policy=keyrail.Policy(allow_write=False, allow_prefixes="n"))
    pytest.raises(keyrail.PolicyError, reader.fcall, READ, ["n"])
    reader = reader.with_permit(keyrail.permit(ADD, READ, reason="test", ttl=60))
    pytest.raises(keyrail.ServerError, reader.fcall, ADD, ["n"], [1])
    assert reader.fcall(READ, ["n"]) is None


def test_script_keys_must_match_declared_key_families(db):
    user, friend = Key("user:{id}", User, tag="id"), Key("user:{id}:friend", User, tag="id")
    script = Script("return redis.call('GET', KEYS[1])", User | None, keys=[user, friend])
    db.set(user(id=1), User("Ann"))
    assert db.evalsha(script, [user(id=1), friend(id=1)]) == User("Ann")
    assert db.evalsha(script, [user(id=2), friend(id=2)]) is None
    mistyped_key = keyrail.typed("user:1", int)
    for keys in (
        [user(id=1)],
        [friend(id=1), user(id=1)],
        ["user:1", friend(id=1)],
        [mistyped_key, friend(id=1)],
    ):
        pytest.raises(keyrail.ArgumentError, db.evalsha, script, keys)


@pytest.mark.parametrize(
    ("lua", "returns", "expected"),
    [
        ("cjson.encode({name='Ann'})", Model, Model(name="Ann")),
        ("{1, {cjson.encode({name='Ann'})}}", tuple[int, list[User]], (1, [User("Ann")])),
        ("{'a', '1', 'b', 2}", dict[str, int], {"a": 1, "b": 2}),
        ("{map={a='\\255'}}", dict[str, bytes], {"a": b"\xff"}),
        ("cjson.encode({a=1})", dict[str, int], {"a": 1}),
        ("{true, false}", list[bool], [True, False]),
        ("false", bool | None, None),
    ],
)
def test_script_result_is_converted_to_declared_type(connect, url, lua, returns, expected):
    assert connect(url).evalsha(Script(f"return {lua}", returns)) == expected


@pytest.mark.parametrize(
    ("lua", "returns"),
    [("'no'", bool), ("{1, 2, 3}", tuple[int, int]), ("'{}'", User), ("{'odd'}", dict[str, str])],
)
def test_result_of_wrong_type_raises_decode_error(lua, returns):
    with pytest.raises(keyrail.DecodeError):
        keyrail.connect("memory://").evalsha(Script(f"return {lua}", returns))


@pytest.mark.parametrize(
    "create_definition",
    [
        lambda: Script(b"return 1"),
        lambda: Script("return 1", "int"),
        lambda: Script("return 1", keys=["plain"]),
        lambda: Function("f", object()),
    ],
)
def test_invalid_script_or_function_definition_raises_config_error(create_definition):
    pytest.raises(keyrail.ConfigError, create_definition)
