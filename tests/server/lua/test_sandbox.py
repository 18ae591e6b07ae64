"""The sandbox: which names a script can access, and that it cannot modify shared state."""

import pytest

from harness.engines import EngineDriver, FakeStore
from keyrail.server.engine.store import StoreFailure

HIDDEN_GLOBALS = "python io debug require package module dofile loadfile print getfenv setfenv "
HIDDEN_GLOBALS += "newproxy host import getinfo sethook"

MUTATING_SCRIPTS = """
redis = 1
_G.new = 1
redis.call = 1
string.find = 1
cjson.encode = 1
os.clock = 1
rawset(_G, 'new', 1)
rawset(table, 'insert', 1)
table.insert(math, 1)
setmetatable(_G, {})
setmetatable(bit, {})
getmetatable(_G).__index = {}
getmetatable('').__index = {}
getmetatable('').__index.rep = 1
select(2, pairs(redis)).call = 1
loadstring('new = 1')()
"""

# Visits everything reachable from the globals and a string, and lists the userdata among it.
FIND_USERDATA = """
local seen, userdata, tables = {}, {}, 0
local function visit(value)
  if value == nil or seen[value] then return end
  seen[value] = true
  if type(value) == 'userdata' then userdata[#userdata + 1] = tostring(value) end
  visit(getmetatable(value))
  if type(value) == 'table' then
    tables = tables + 1
    for key, member in pairs(value) do visit(key) visit(member) end
  end
end
visit({_G, '', redis.call('mget', 'a'), redis.pcall('x')})
return {tables, userdata}
"""

ERROR_HANDLERS = [
    "pcall(read_key)",
    "xpcall(read_key, function() redis.call('set', 'handler', 1) end)",
    "xpcall(error, read_key)",
    "coroutine.resume(coroutine.create(read_key))",
    "pcall(coroutine.wrap(read_key))",
    "load(read_key)",
]


def test_unsafe_globals_are_undefined(differential):
    for name in HIDDEN_GLOBALS.split():
        assert b"nonexistent global" in differential("EVAL", f"return {name}", 0).value
        assert (
            b"nonexistent global"
            in differential.keyrail_client("EVAL", f"loadstring('return {name}')()", 0).value
        )


def test_no_python_object_is_reachable(engine_client):
    table_count, userdata = engine_client("EVAL", FIND_USERDATA, 0)
    assert table_count > 12
    assert userdata == [b"userdata: (nil)"]  # cjson.null


def test_globals_equal_the_documented_list(engine_client):
    def get_member_names(table):
        script = (
            f"local all = {{}} for name in pairs({table}) do all[#all + 1] = name end return all"
        )
        return {name.decode() for name in engine_client("EVAL", script, 0)}

    expected = """_G _VERSION ARGV KEYS assert collectgarbage error gcinfo getmetatable ipairs load
        loadstring next pairs pcall rawequal rawget rawset select setmetatable tonumber tostring
        type unpack xpcall bit cjson cmsgpack coroutine math os redis server string struct table"""
    assert get_member_names("_G") == set(expected.split())
    assert get_member_names("os") == {"clock"}


@pytest.mark.parametrize("count", [3, 4, 6, 7, 20, 50])
def test_a_call_may_omit_many_parameters_before_varargs(differential, count):
    """Stock Lua overflows its stack on these calls, which crashes the process."""
    names = ", ".join(f"p{index}" for index in range(count))
    script = f"""
        local t = {{text = 'function(a, b, c, d, ...) end', [ [=[ end ]] ]=] ] = "do \\" if"}}
        function t:method({names}, --[[ ) ]] ...) -- if
          for _ = 1, 1 do if self ~= t then return -1 end end
          local function inner({names}, ...) return select('#', ...) end
          return {{p0 or 0, p{count - 1} or 0, inner(...), ...}}
        end
        local function old_style({names}, ...) return arg.n end
        for i = 1, 100 do coroutine.wrap(function() t:method() end)() end
        collectgarbage()
        return {{t.text, t:method(), t:method(unpack(ARGV)), old_style(unpack(ARGV)),
                 select(2, pcall(function(a, b, c, d, ...) error('line') end))}}
    """
    assert differential("EVAL", script, 0, *range(60))[2][1] == b"%d" % (count - 1)
    differential("EVAL", "return loadstring(KEYS[1], 'name')()", 1, script, *range(60))


def test_shared_tables_are_read_only(differential):
    for script in MUTATING_SCRIPTS.strip().splitlines():
        assert b"Attempt to modify a readonly table" in differential("EVAL", script, 0).value


def test_read_only_tables_support_rawget_and_next(differential):
    script = "return {type(rawget(_G, 'cjson')), next(os), type(select(2, next(os)))}"
    differential("EVAL", script, 0)


def test_bytecode_is_refused(engine_client):
    dump_expression = "string.dump(function() return 1 end)"
    assert engine_client("EVAL", f"return loadstring({dump_expression}) == nil", 0) == 1
    reader = (
        f"local t = {{{dump_expression}}} return load(function() return table.remove(t) end) == nil"
    )
    assert engine_client("EVAL", reader, 0) == 1
    assert (
        b"Error compiling script"
        in engine_client("EVAL", engine_client("EVAL", f"return {dump_expression}", 0), 0).value
    )


def test_server_is_an_alias_of_the_redis_table(engine_client):
    assert engine_client("EVAL", "return server.call('echo', 'a')", 0) == b"a"
    engine_client(
        "FUNCTION", "LOAD", "#!lua name=a\nserver.register_function('f', function() return 1 end)"
    )
    assert engine_client("FCALL f 0") == 1


@pytest.mark.parametrize("error_handler", ERROR_HANDLERS)
@pytest.mark.parametrize("failure", [StoreFailure, KeyboardInterrupt])
def test_store_failure_aborts_the_script_without_a_retry(error_handler, failure):
    class FailingStore(FakeStore):
        def load_value(self, db, key):
            raise failure

    driver = EngineDriver(store=FailingStore())
    client = driver.connect()
    client("SET stored 1")
    driver.engine.store.commit(driver.engine)
    driver.engine.store.unload_all(driver.engine)
    script = f"""
        local function read_key() redis.call('get', 'stored') end
        redis.call('incr', 'runs')
        {error_handler}
        redis.call('set', 'after', 1)
    """
    with pytest.raises(failure):
        client("EVAL", script, 0)
    check_script = "return redis.call('mget', 'runs', 'after', 'handler')"
    assert driver.connect()("EVAL", check_script, 0) == [b"1", None, None]
