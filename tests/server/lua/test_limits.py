"""Time and memory: BUSY, the KILL commands, and the bounds on the heap and the cache."""

import gc
import hashlib
import itertools
import sys
import time
import uuid
from types import SimpleNamespace

import pytest

import keyrail
from harness import servers
from harness.differential import SocketClient, TaggedReply, pack_command
from keyrail.server.lua import execution

OK = TaggedReply("+", b"OK")
MEMORY_LIMIT_BYTES = 8 << 20
OUT_OF_MEMORY = TaggedReply(
    "-", b"ERR Lua reached its memory limit of %d bytes" % MEMORY_LIMIT_BYTES
)

SPIN = "local function spin() while true do end end "
ENDLESS_SCRIPTS = [
    "spin()",
    "while true do pcall(spin) end",
    "while true do xpcall(spin, spin) end",
    "xpcall(error, spin)",
    "while true do coroutine.resume(coroutine.create(spin)) end",
    "while true do pcall(coroutine.wrap(spin)) end",
    "while true do load(spin) end",
    "while true do pcall(redis.call, 'ping') end",
    "local function deep() while true do pcall(deep) end end deep()",
    "local function f(n) for i = 1, n do coroutine.wrap(f)(n - 1) end end f(30)",
    "table.sort({1, 2}, spin)",
    "string.rep('a', 1e5):find('.-.-.-.-b')",
    "string.rep('a', 1e5):gsub('a*a*a*b', '')",
    "string.rep('a', 50):match(string.rep('a?', 50) .. string.rep('a', 50))",
    "for _ in string.rep('(', 3e6):gmatch('%b()') do end",
    "string.rep('a', 2e6):find(string.rep('a', 1e6) .. 'b', 1, true)",
    "while true do string.rep('', 2e9) end",
]

MEMORY_EXHAUSTING_SCRIPTS = [
    "return #string.rep('x', 1e9)",
    "local t = {} for i = 1, 1e9 do t[i] = {i} end",
    "local s = 'x' while true do s = s .. s end",
    "local t = {} for i = 1, 1e9 do t[i] = redis.call('echo', i .. string.rep('x', 1000)) end",
    "local t = {} for i = 1, 1e9 do t[i] = redis.call('mget', 'a', 'b', 'c', 'd', 'e') end",
    "local t = {} for i = 1, 1e9 do t[i] = redis.pcall('nothing') end",
    "local t = {'x'} for i = 1, 50 do t = {t, t} end return cjson.encode(t)",
    "local t pcall(function() while true do t = {t} end end) return redis.call('time')",
]


def send_on_first_poll(driver, *commands):
    """Send `commands` from another client when a script first polls; return the reply list."""
    other_client, replies, unsent_commands = driver.connect(), [], list(commands)

    def send_unsent_commands():
        while unsent_commands:
            replies.append(other_client(unsent_commands.pop(0)))

    driver.engine.poll_clients = send_unsent_commands
    return replies


@pytest.mark.parametrize("script", ENDLESS_SCRIPTS)
def test_script_kill_stops_every_infinite_loop(create_driver, script):
    driver = create_driver(busy_reply_threshold=5)
    client, replies = driver.connect(), send_on_first_poll(driver, "PING", "SCRIPT KILL")
    assert client("EVAL", SPIN + script, 0).value.startswith(b"ERR Script killed by user")
    assert replies[0].value.startswith(b"BUSY ")
    assert replies[1] == OK
    assert client("EVAL", "return 1", 0) == 1


def test_script_kill_is_rejected_after_write_and_time_limit_aborts_script(create_driver):
    driver = create_driver(busy_reply_threshold=0, script_time_limit=300)
    client, replies = driver.connect(), send_on_first_poll(driver, "SCRIPT KILL")
    reply = client("EVAL", SPIN + "redis.call('set', 'k', 1) while true do pcall(spin) end", 0)
    assert reply.value.startswith(b"ERR Script stopped at its time limit of 300 ms")
    assert replies[0].value.startswith(b"UNKILLABLE ")
    assert client("GET k") == b"1"


def test_memory_urls_stop_a_script_after_30_seconds(monkeypatch):
    seconds = itertools.count(0, 7)  # each reading of the clock advances it
    monkeypatch.setattr(execution, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    with keyrail.connect(f"memory://{uuid.uuid4().hex}", timeout=60) as db:
        with pytest.raises(keyrail.ServerError, match="time limit of 30000 ms") as error:
            db.eval("redis.call('set', KEYS[1], 'kept') while true do end", 1, "k")
        assert (error.value.outcome, db.get("k")) == ("ran", "kept")


def test_keys_do_not_expire_during_a_script(create_driver):
    driver = create_driver(busy_reply_threshold=0)
    client, other_client = driver.connect(), driver.connect()
    driver.engine.poll_clients = lambda: (time.sleep(0.005), other_client("PING"))
    script = (
        "redis.call('set', 'k', 1, 'px', 1) for i = 1, 1e5 do end return redis.call('get', 'k')"
    )
    assert client("EVAL", script, 0) == b"1"


@pytest.mark.parametrize(
    ("start_command", "kill_family", "other_family"),
    [("EVAL 'while true do end' 0", "SCRIPT", "FUNCTION"), ("fcall F 0 a", "FUNCTION", "SCRIPT")],
)
def test_busy_and_kill_over_tcp_reply_as_in_redis(start_command, kill_family, other_family):
    def collect_replies(server):
        script_client, admin_client = SocketClient(server.port), SocketClient(server.port)
        script_client("CONFIG SET busy-reply-threshold 10")
        source = "#!lua name=a\nredis.register_function('f', function() while true do end end)"
        script_client("FUNCTION", "LOAD", source)
        script_client.send_bytes(pack_command(start_command) + pack_command("PING"))
        while (busy_reply := admin_client("PING")).marker != "-":
            pass
        stats = admin_client("FUNCTION STATS")
        stats = stats[1][:-1] if isinstance(stats, list) else stats  # without the duration
        kill_replies = admin_client(f"{other_family} KILL"), admin_client(f"{kill_family} KILL")
        # Redis names SCRIPT KILL for a function too. We name the right command, as Valkey does.
        script_error = script_client.read().value.replace(b"FUNCTION", b"SCRIPT")
        return (
            busy_reply,
            stats,
            kill_replies,
            script_error,
            script_client.read(),
            admin_client("PING"),
        )

    with (
        servers.create_keyrail_server() as keyrail_server,
        servers.create_real_server() as redis_server,
    ):
        assert collect_replies(keyrail_server) == collect_replies(redis_server)


def test_loading_a_library_has_a_time_limit(engine_client):
    reply = engine_client("FUNCTION", "LOAD", "#!lua name=a\nwhile true do end")
    assert reply.value == b"ERR Error registering functions: ERR FUNCTION LOAD timeout"


@pytest.mark.parametrize("script", MEMORY_EXHAUSTING_SCRIPTS)
def test_lua_heap_is_limited_and_usable_after_exhaustion(create_driver, script):
    driver = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES)
    client = driver.connect()
    assert client("EVAL", script, 0) == OUT_OF_MEMORY
    assert client("EVAL", "return #string.rep('x', 1e6)", 0) == 1_000_000


def test_values_too_large_for_the_heap_are_refused(create_driver):
    client = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES).connect()
    large_value = b"x" * MEMORY_LIMIT_BYTES
    client("SET", "large", large_value)
    assert client("EVAL", "return 1", 0, large_value) == OUT_OF_MEMORY
    assert client("EVAL", "return 1", 0, *range(400_000)) == OUT_OF_MEMORY
    assert client("EVAL", "return redis.pcall('get', 'large')", 0) == OUT_OF_MEMORY
    assert client("EVAL", "return redis.pcall('mget', 'large')", 0) == OUT_OF_MEMORY
    assert client("EVAL", "return 1", 0) == 1


def test_lua_memory_limit_can_be_changed_at_run_time(driver, engine_client):
    script = "return #string.rep('x', 1e7)"
    assert engine_client("EVAL", script, 0) == 10_000_000
    driver.engine.settings.lua_memory_limit = MEMORY_LIMIT_BYTES
    assert engine_client("EVAL", script, 0) == OUT_OF_MEMORY
    driver.engine.settings.lua_memory_limit = 100 << 20
    assert engine_client("EVAL", script, 0) == 10_000_000


def test_reply_with_shared_tables_is_limited_in_size(create_driver):
    client = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES).connect()
    script = "local t = {string.rep('x', 1000)} for i = 1, 60 do t = {t, t} end return t"
    assert b"larger than the Lua memory limit" in client("EVAL", script, 0).value


def test_deep_recursion_returns_error_reply(engine_client):
    for script in (
        "local function f() return 1 + f() end f()",
        "cmsgpack.unpack(string.rep('\\145', 1e6))",
        "string.rep('a', 3e5):find(string.rep('a?', 3e5))",
        "return " + "{" * 10_000,
    ):
        assert engine_client("EVAL", script, 0).marker == "-"


def test_script_load_returns_oom_when_script_cache_is_full(create_driver):
    client = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES).connect()
    padding = "-- " + "x" * 100_000
    assert [client("EVAL", f"return {index} {padding}", 0) for index in range(20)] == list(
        range(20)
    )
    replies = [client("SCRIPT", "LOAD", f"return {index} {padding}") for index in range(20)]
    assert client("EVALSHA", replies[0], 0) == 0
    assert replies[-1].value.startswith(b"OOM cached scripts would exceed")
    client("SCRIPT FLUSH")
    assert client("SCRIPT", "LOAD", f"return 0 {padding}") == replies[0]


def test_script_larger_than_the_source_limit_is_refused(create_driver):
    client = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES).connect()
    assert client("EVAL", "return 1 --".ljust(MEMORY_LIMIT_BYTES // 16 - 512), 0) == 1
    assert client("EVAL", "return 1 --".ljust(MEMORY_LIMIT_BYTES // 16), 0).value.startswith(
        b"OOM cached"
    )


def test_the_least_recently_evaluated_of_501_scripts_is_evicted(engine_client):
    loaded_script_reply = engine_client("SCRIPT", "LOAD", "return 'loaded'")
    for index in [*range(500), 0, 500]:
        engine_client("EVAL", f"return {index}", 0)
    shas = [hashlib.sha1(b"return %d" % index).hexdigest() for index in (0, 1, 2)]
    assert engine_client("SCRIPT", "EXISTS", loaded_script_reply, *shas) == [1, 1, 0, 1]


def test_function_load_returns_oom_above_total_source_limit(create_driver):
    def load_library(name, size):
        code = f"#!lua name={name}\nredis.register_function('{name}', function() return 1 end)"
        return client("FUNCTION", "LOAD", code.ljust(size))

    client = create_driver(lua_memory_limit=MEMORY_LIMIT_BYTES).connect()
    assert load_library("a", MEMORY_LIMIT_BYTES // 32) == b"a"
    assert load_library("b", MEMORY_LIMIT_BYTES // 32 + 1).value.startswith(
        b"OOM function libraries would exceed"
    )
    assert load_library("b", MEMORY_LIMIT_BYTES // 32) == b"b"
    assert [client("FCALL a 0"), client("FCALL b 0")] == [1, 1]


@pytest.mark.parametrize(
    ("script", "call_count"),
    [
        ("redis.call('set', KEYS[1], ARGV[1]) return {redis.call('mget', KEYS[1]), 1}", 50_000),
        ("coroutine.wrap(pcall)(error, ARGV[1]) return redis.call('incr', 'a', ARGV[1])", 10_000),
    ],
)
def test_repeated_script_calls_do_not_leak_memory(driver, engine_client, script, call_count):
    # On a busy machine the slow log would fill, which allocates over 1,000 blocks.
    driver.engine.settings.slowlog_log_slower_than = -1
    sha = engine_client("SCRIPT", "LOAD", script)

    def measure_usage_after(count):
        for batch_start in range(0, count, 500):
            numbers = range(batch_start, batch_start + 500)
            engine_client.send_bytes(
                b"".join(pack_command("EVALSHA", sha, 1, "k", number) for number in numbers)
            )
            engine_client.received.clear()
        heap = driver.engine.scripting.scripts.interpreter.heap
        heap.collect_garbage()
        gc.collect()
        return heap.used_bytes, sys.getallocatedblocks()

    (lua_before, python_before), (lua_after, python_after) = (
        measure_usage_after(1000),
        measure_usage_after(call_count),
    )
    assert lua_after - lua_before < call_count
    assert python_after - python_before < call_count // 10


def test_lua_heap_shrinks_after_a_large_script(driver, engine_client):
    engine_client("EVAL", "local t = {} for i = 1, 3e5 do t[i] = {} end", 0)
    assert driver.engine.scripting.get_memory_info()["used_memory_lua"] < 1 << 20
