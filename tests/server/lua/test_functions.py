"""FCALL and FUNCTION, against real Redis."""

import pytest

from harness.differential import TaggedReply, normalize_order
from harness.engines import EngineDriver, FakeStore

SHOP = """#!lua name=shop
local calls = 0
redis.register_function('Count', function() calls = calls + 1 return calls end)
"""
TOOLS = """#!lua name=Tools
redis.register_function{
  function_name='echo', description='text', flags={'no-cluster', 'no-writes'},
  callback=function(keys, args) return {keys, args} end,
}
"""

BAD_SOURCES = [
    *("return 1", "#!lua", '#!lua "\n', "#!lua\n", "#!lua a\n", "#!lua name=a name=b\n"),
    *("#!other name=a\n", "#! name=a\n", "#!lua name=a-b\n", "#!lua name=\n"),
]
BAD_BODIES = """
x x
return 1
a = 1
local s = string
redis.call('ping')
redis.call = 1
local t = nil; return t.x
redis.register_function()
redis.register_function('f')
redis.register_function('f', 1)
redis.register_function({}, f)
redis.register_function('f', f, 1)
redis.register_function('a b', f)
redis.register_function('f', f) redis.register_function('f', f)
redis.register_function('Count', f)
redis.register_function{callback=f}
redis.register_function{function_name='f'}
redis.register_function{function_name={}}
redis.register_function{callback=1}
redis.register_function{description={}}
redis.register_function{flags=1}
redis.register_function{flags={'unknown'}}
redis.register_function{other=1}
redis.register_function{[true]=1}
"""


def build_library(body, flags=""):
    registration = f"function_name='f', flags={{{flags}}}, callback=function(keys, args)"
    return f"#!lua name=lib\nredis.register_function{{{registration}\n{body}\nend}}"


def test_function_load_call_list_and_delete_match_redis(differential):
    differential("FUNCTION", "LOAD", SHOP)
    differential("FUNCTION", "LOAD", SHOP)
    differential("FUNCTION", "LOAD", "LATER", SHOP)
    differential("FUNCTION", "LOAD", TOOLS)
    differential.run_commands("""
        FCALL count 0
        FCALL COUNT 0
        FCALL_RO count 0
        FCALL_RO echo 1 a b c
        FCALL echo x
        FCALL echo -1
        FCALL echo 1
        FCALL nothing 0
        ~FUNCTION LIST
        ~FUNCTION LIST WITHCODE
        FUNCTION LIST LIBRARYNAME t*
        FUNCTION LIST LIBRARYNAME
        FUNCTION LIST WITHCODE WITHCODE
        FUNCTION STATS
        FUNCTION KILL
        FLUSHALL
        FUNCTION DELETE tools
        FUNCTION DELETE Tools
        FCALL echo 0
    """)
    differential("FUNCTION", "LOAD", "REPLACE", SHOP)
    differential.run_commands("""
        FCALL count 0
        FUNCTION FLUSH later
        FUNCTION flush SYNC ASYNC
        FUNCTION FLUSH
        FCALL count 0
        FUNCTION STATS
    """)


def test_failed_load_keeps_the_existing_library(differential):
    differential("FUNCTION", "LOAD", SHOP)
    differential("FUNCTION", "LOAD", build_library("return math.max(1, 2)"))
    bodies = BAD_BODIES.strip().splitlines()
    for source in BAD_SOURCES + [
        f"#!lua name=lib\nlocal function f() end\n{body}" for body in bodies
    ]:
        assert differential("FUNCTION", "LOAD", "REPLACE", source).marker == "-"
        assert differential("FCALL f 0") == 2


@pytest.mark.parametrize("flags", ["", "'no-writes'"])
@pytest.mark.parametrize(
    "body",
    [
        "return redis.call('set', keys[1], args[1])",
        "return redis.call('incr', 'text')",
        "error('text')",
        "return KEYS",
        "return redis.register_function('g', type)",
        "return redis.replicate_commands()",
        "return cjson.encode(cmsgpack.unpack(cmsgpack.pack(args)))",
    ],
)
def test_fcall_and_fcall_ro_match_redis(differential, body, flags):
    differential("SET text a")
    differential("FUNCTION", "LOAD", build_library(body, flags))
    differential("FCALL f 1 k v")
    differential("FCALL_RO f 1 k v")


def test_function_dumps_are_interchangeable_with_redis(differential):
    differential("FUNCTION", "LOAD", SHOP + "-- compressible\n" * 2000)
    differential("FUNCTION", "LOAD", TOOLS)
    differential("FUNCTION", "LOAD", "#!lua name=tiny\nredis.register_function(1,redis.log)")
    libraries = differential("FUNCTION LIST WITHCODE", normalize=normalize_order)
    for dump in (
        differential.keyrail_client("FUNCTION DUMP"),
        differential.redis_client("FUNCTION DUMP"),
    ):
        differential("FUNCTION FLUSH")
        assert differential("FUNCTION", "RESTORE", dump) == TaggedReply("+", b"OK")
        assert normalize_order(
            differential("FUNCTION LIST WITHCODE", normalize=normalize_order)
        ) == normalize_order(libraries)


@pytest.mark.parametrize("policy", [[], ["APPEND"], ["replace"], ["FLUSH"], ["x"], ["x", "y"]])
@pytest.mark.parametrize("existing_library", [TOOLS, SHOP, SHOP.replace("shop", "other")])
def test_function_restore_policies_match_redis(differential, policy, existing_library):
    differential("FUNCTION", "LOAD", SHOP)
    dump = differential.redis_client("FUNCTION DUMP")
    differential("FUNCTION FLUSH")
    differential("FUNCTION", "LOAD", existing_library)
    for payload in b"junk", dump[:-1], b"x" + dump, dump:
        differential("FUNCTION", "restore", payload, *policy)
        differential("FUNCTION LIST", normalize=normalize_order)


def test_functions_survive_a_restart_through_the_store():
    class RecordingStore(FakeStore):
        def on_library_changed(self, name, source):
            saved_sources[name] = source

    saved_sources = {}
    client = EngineDriver(store=RecordingStore()).connect()
    for source in SHOP, TOOLS, build_library("return 'old'"):
        client("FUNCTION", "LOAD", source)
    client("FUNCTION", "LOAD", "REPLACE", build_library("return 'new'"))
    client("FUNCTION DELETE shop")

    restarted_driver = EngineDriver()
    client = restarted_driver.connect()
    client("FUNCTION", "LOAD", SHOP)  # the stored libraries replace this one
    restarted_driver.engine.libraries = {
        name: source for name, source in saved_sources.items() if source
    }
    assert client("FCALL f 0") == b"new"
    assert client("FCALL echo 0") == [[], []]
    assert client("FCALL count 0") == TaggedReply("-", b"ERR Function not found")
