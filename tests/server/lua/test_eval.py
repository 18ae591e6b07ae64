"""EVAL and SCRIPT, against real Redis."""

# ruff: noqa: E501 - one script to a line

import hashlib

import pytest

from harness.differential import TaggedReply, normalize_to_types

RESULTS = r"""
return 3.9
return -3.9
return {1, 2, nil, 4}
return tostring(10/2)
return _VERSION
return {1e30, -1e30, 0/0, 1/0, 2^63, 2^53, -2^63, 0.5}
return 1e30
return 0/0
return true
return false
return
return 1, 2
return {true, false, {}, {{'a'}}, function() end, cjson.null, 'z'}
return cjson.null
return {{double=tonumber('-0')}, {double=1/0}, {double=0.1}, {double=5e-324}}
return type
return _G
return 'a\0b\255'
return {ok='fine'}
return {ok='a\r\nb\0c'}
return {ok=1}
return {err='CODE text'}
return {err=''}
return {err='\255'}
return {1, {err='inner'}, {ok='inner'}, 2}
return {'ignored', ok='a', err='b'}
return {double=1.5}
return {{double=3}, {double=1/0}, {double=1e100}}
return {big_number='123\r\n4'}
return {verbatim_string={format='mkd', string='text'}}
return {verbatim_string={format='a', string=''}}
return {verbatim_string={format='longer', string='text'}}
return {verbatim_string={format='txt'}}
return {map={a={map={[{1}]=2.5}}}}
return {map={}}
return {set={a=1}}
redis.setresp(3) return {true, false}
redis.setresp(3) return false
return setmetatable({}, {__index=function() error('never') end})
local t = {} for i = 1, 1000 do t[i] = i % 7 == 0 and {i, {}} or 'v' .. i end return t
local t = {} for i = 1, 32 do t[i] = i end return {t, t}
local function down(n) if n == 0 then return 'done' end return down(n - 1) end return down(1e5)
return 'hello' -- a comment
"""

ERRORS = r"""
error()
error('text')
error('text', 0)
error(1)
error({})
error({err='CODE text'})
error({err=1})
a = 1
return a
return _G[1]
return _G[{}]
local t = nil; return t.x
return 1 + {}
x x
return 'unfinished
assert(false)
assert(nil, 'why')
return #pairs(nil)
return string.rep('x', {})
return string.find('a', '[')
return string.format('%d', 'x')
return redis.nothing()
return unpack({}, 1, 1e6)
return unpack({1, 2, 3}, -2, 2147483647)
return {unpack({1, 2, 3}, 2)}
return {pcall(error, 'text')}
return {pcall(error, {err='text'})}
return {pcall(function() return missing end)}
return {pcall(function(...) return select('#', ...), ... end, 1, nil, 3)}
return {pcall(cjson.decode, '{')}
return {pcall(function() cjson.decode('{') end)}
return {pcall(nil)}
return {pcall(redis.call, 'nothing')}
return {xpcall(function() error('a') end, function(e) return e .. '!' end)}
return {xpcall(function() error('a') end, function() error('b') end)}
return {xpcall(function() redis.call('nothing') end, function(e) return e.err end)}
return {xpcall(function() return 1, 2 end, type)}
return {coroutine.resume(coroutine.create(function(a) error(a) end), 'text')}
local f = coroutine.wrap(function(a) coroutine.yield(a) return redis.call('ping') end) return {f(1), f()}
local f = coroutine.wrap(function() error('inside') end) f()
local f = coroutine.wrap(function() end) f() f()
return coroutine.resume(1)
return loadstring('return ...')(7)
return {loadstring('x x', 'name')}
return loadstring('return redis.call("ping")')()
return select(2, loadstring('x x', '=name'))
local parts = {'return ', '1'} return load(function() return table.remove(parts, 1) end)()
return load(1)
"""

API = r"""
return redis.call()
return redis.pcall()
return redis.pcall({})
return redis.call('echo', nil)
return redis.call('echo', true)
return redis.call('nothing')
return redis.call('script', 'nothing')
return redis.call('script')
return redis.call('get')
return redis.call('get', 'a', 'b')
return redis.call('ping', 'a', 'b')
return redis.call('eval', 'return 1', 0)
return redis.call('EcHo', 'a')
redis.call('set', 'text', 'a') return redis.call('incr', 'text')
return redis.pcall('incr', 'text')
return type(redis.pcall('incr', 'text').err)
return redis.call('set', 'k', 'v').ok
return redis.call('type', 'k').ok
return redis.call('get', 'missing') == false
redis.setresp(3) return redis.call('get', 'missing') == nil
return redis.call('mget', 'k', 'missing', 'k')
redis.setresp(3) return redis.call('mget', 'k', 'missing', 'k')
redis.call('set', 'n', 1700000000000 * 4096) return redis.call('get', 'n')
local t = {} for i = 1, 7000 do t[i] = i end redis.call('mset', unpack(t)) return redis.call('mget', unpack(t))
local o = {} for i, v in ipairs{1e15, 4e18, 5e18, 1e22, 0.1, 1e-5, 1e-7, 1/0, -1/0, 1/3} do o[i] = redis.call('echo', v) end return o
return redis.call('echo', tonumber('-0'))
return redis.error_reply('one')
return redis.error_reply('CODE two words')
return redis.error_reply('-CODE text\r\n')
return redis.error_reply('')
return redis.error_reply(1)
return redis.status_reply('FINE')
return redis.status_reply()
return redis.sha1hex('text')
return redis.sha1hex(12)
return redis.sha1hex({})
return redis.sha1hex()
return redis.log(redis.LOG_DEBUG, 'a', {}, 1)
return redis.log(1)
return redis.log('a', 'b')
return redis.log(9, 'b')
return redis.setresp()
return redis.setresp(4)
return redis.set_repl(redis.REPL_NONE)
return redis.set_repl()
return redis.set_repl(9)
return redis.replicate_commands()
return {redis.breakpoint(), redis.debug('x')}
return redis.acl_check_cmd('get', 'k')
return redis.acl_check_cmd('script', 'load')
return redis.acl_check_cmd('nothing')
return redis.acl_check_cmd()
return {redis.LOG_WARNING, redis.REPL_ALL, redis.REPL_AOF, bit.rshift(redis.REDIS_VERSION_NUM, 8)}
math.randomseed(10) return {tostring(math.random()), math.random(1000), math.random(-5, 5)}
math.randomseed('-77') local t = {} for i = 1, 100 do t[i] = math.random(1e9) end return t
return math.random(0)
return math.random(2, 1)
return math.random(1, 2, 3)
"""

SHEBANGS = [
    *(
        "#!lua",
        '#!lua "\n',
        "#!other\n",
        "#!lua a\n",
        "#!lua flags=a\n",
        "#!lua flags=no-writes,\n",
    ),
    *("#!lua\nreturn 1", "#!lua flags=\nreturn 1", "#!lua\r\n\r\nerror('line')"),
    "#!lua flags=allow-oom,allow-stale,no-cluster,allow-cross-slot-keys\nreturn 1",
    "#!lua flags=no-writes\nreturn redis.call('get', 'k')",
    "#!lua flags=no-writes\nreturn redis.call('set', 'k', 1)",
    "return redis.call('set', 'k', 1)",
    "return redis.pcall('del', 'k')",
]


@pytest.mark.parametrize("scripts", [RESULTS, ERRORS, API], ids=["results", "errors", "api"])
def test_script_replies_match_redis(differential, scripts):
    for script in scripts.strip().splitlines():
        differential("EVAL", script, 0)


def test_errors_include_the_script_line_number(differential):
    differential("SET k text")
    differential("EVAL", "local a = 1\n\nreturn redis.call('incr', 'k')", 0)
    differential("EVAL", "local function f()\n return cjson.decode('x')\nend\nf()", 0)
    differential(
        "EVAL", "local call = redis.call\nlocal function f()\n call('incr', 'k')\nend\nf()", 0
    )


@pytest.mark.parametrize("command", ["EVAL", "EVAL_RO"])
def test_shebang_flags_match_redis(differential, command):
    for script in SHEBANGS:
        differential(command, script, 0)


@pytest.mark.parametrize("key_count", [0, 1, 2, 900, 9000])
@pytest.mark.parametrize("argument_count", [0, 3, 9000])
def test_keys_and_argv_of_any_length_match_redis(differential, key_count, argument_count):
    differential("EVAL", "return {KEYS, ARGV}", key_count, *range(key_count + argument_count))


def test_script_can_write_undeclared_keys(differential):
    differential("EVAL", "return redis.call('set', 'job:' .. ARGV[1], 'x')", 0, 7)
    assert differential("GET job:7") == b"x"


def test_select_in_a_script_does_not_affect_the_caller(differential):
    differential.run_commands("""
        SELECT 2
        EVAL "redis.call('set', 'a', 1) redis.call('select', 3) redis.call('set', 'b', 1)" 0
        EXISTS a b
        EVAL "return redis.call('exists', 'a')" 0
        SELECT 3
        EXISTS b
    """)


def test_script_subcommands_and_evalsha_match_redis(differential):
    sha = hashlib.sha1(b"return ARGV[1]").hexdigest()
    differential.run_commands(f"""
        EVALSHA {sha} 0
        SCRIPT LOAD 'return ARGV[1]'
        SCRIPT LOAD 'x x'
        SCRIPT EXISTS {sha} {sha.upper()} nothing
        EVALSHA {sha} 0 a
        EVALSHA_RO {sha.upper()} 0 a
        EVALSHA {sha} 2 a
        EVALSHA {sha} -1
        EVALSHA {sha} x
        EVALSHA short x
        SCRIPT KILL
        SCRIPT DEBUG NO
        SCRIPT DEBUG maybe
        SCRIPT FLUSH later
        SCRIPT FLUSH SYNC ASYNC
        EVAL 'cjson.encode_number_precision(3)' 0
        SCRIPT FLUSH async
        EVALSHA {sha} 0
        EVAL 'return cjson.encode(1/3)' 0
        EVAL 'return ARGV[1]' 0 a
        EVALSHA {sha} 0 b
    """)


def test_only_evaluated_scripts_are_evicted_least_recently_used_first(differential):
    shas = [hashlib.sha1(b"return %d" % number).hexdigest() for number in range(510)]
    differential("SCRIPT LOAD 'return 0'")
    for number in range(1, 510):
        differential("EVAL", f"return {number}", 0)
        differential("EVALSHA", shas[1], 0)
    assert sum(differential("SCRIPT", "EXISTS", *shas)) == 501


def test_cyclic_result_is_truncated_with_a_stack_limit_error(engine_client):
    reply = engine_client("EVAL", "local t = {} t[1] = t return t", 0)
    while isinstance(reply, list):
        (reply,) = reply
    assert reply == TaggedReply("-", b"ERR reached lua stack limit")


def test_os_library_contains_only_clock(differential):
    differential("EVAL", "local t = {} for name in pairs(os) do t[#t + 1] = name end return t", 0)
    differential("EVAL", "return os.clock()", 0, normalize=normalize_to_types)


def test_read_only_scripts_may_not_publish(differential):
    differential("EVAL_RO", "return redis.call('publish', 'channel', 'text')", 0)
    differential("EVAL", "return redis.call('publish', 'channel', 'text')", 0)


def test_scripts_in_a_transaction_match_redis(differential):
    differential.run_commands("""
        MULTI
        EVAL "return redis.call('incr', 'n')" 0
        EVAL "redis.call('incr', 'n') error('text')" 0
        EVAL "return {{big_number='1'}, {map={a=redis.call('get', 'n')}}}" 0
        EXEC
        EVAL "return redis.call('multi')" 0
    """)


def test_script_write_aborts_a_watching_transaction(differential, connect_differential):
    differential("WATCH k")
    connect_differential()("EVAL", "redis.call('set', 'k', 1)", 0)
    differential.run_commands("MULTI\nPING\nEXEC")
