"""Reply conversion to Lua values, and scripts with blocked clients or above `maxmemory`."""

import pytest

from harness.differential import DifferentialClient, SocketClient

DATA = """
    SET text a
    HSET hash field value
    RPUSH list a b c
    SADD set member
    ZADD zset 1.5 a 2 b
    XADD stream 1-1 field value
    XGROUP CREATE stream group 0
    GEOADD places 13.361389 38.115556 Palermo
"""

COMMANDS = """
    HGETALL hash
    HGETALL missing
    HMGET hash field missing
    HRANDFIELD hash 1 WITHVALUES
    HSCAN hash 0
    LRANGE list 0 -1
    LPOP missing 2
    BLPOP missing 0
    BLMOVE missing other LEFT LEFT 0
    SMEMBERS set
    SISMEMBER set member
    SMISMEMBER set member other
    ZSCORE zset a
    ZMSCORE zset b missing
    ZRANGE zset 0 -1 WITHSCORES
    ZRANK zset a WITHSCORE
    ZINCRBY zset 0.25 a
    ZMPOP 1 zset MAX
    ZPOPMIN zset
    XRANGE stream - +
    XREAD STREAMS stream 0
    XREAD STREAMS stream $
    XREADGROUP GROUP group reader STREAMS stream >
    XPENDING stream group
    XINFO GROUPS stream
    GEOPOS places missing
    GEOHASH places Palermo
    CONFIG GET maxmemory
    TYPE text
    EXPIRE text 100
    TTL text
"""

# Reports the Lua type of everything in the reply, so that no conversion can undo another.
DESCRIBE = """
local function describe(value)
  if type(value) ~= 'table' then return type(value) .. ' ' .. tostring(value) end
  local parts = {}
  for key, member in pairs(value) do
    if key ~= 'ignore_error_stats_update' then
      parts[#parts + 1] = describe(key) .. ': ' .. describe(member)
    end
  end
  table.sort(parts)
  return '{' .. table.concat(parts, ', ') .. '}'
end
redis.setresp(KEYS[1])
return describe(redis.pcall(unpack(ARGV)))
"""


@pytest.mark.parametrize("script_protocol", [2, 3])
def test_replies_convert_to_the_same_lua_values_as_in_redis(differential, script_protocol):
    differential.run_commands(DATA)
    for command in COMMANDS.strip().splitlines():
        differential("EVAL", DESCRIBE, 1, script_protocol, *command.split())


def test_info_reply_is_a_verbatim_string_under_resp3(differential):
    differential("EVAL", "return type(redis.call('info', 'server'))", 0)
    differential(
        "EVAL", "redis.setresp(3) return redis.call('info', 'server').verbatim_string.format", 0
    )


def test_blocked_client_is_served_only_after_the_script_ends(differential, connect_differential):
    waiter = connect_differential()
    waiter.send_blocking_command("BLPOP jobs 0")
    script = "redis.call('rpush', 'jobs', 'a') return redis.call('llen', 'jobs')"
    assert differential("EVAL", script, 0) == 1
    assert waiter.read() == [b"jobs", b"a"]
    assert differential("LLEN jobs") == 0


def test_blocked_client_is_not_served_while_the_script_is_busy(create_driver):
    driver = create_driver(busy_reply_threshold=0)
    script_client, waiter, other_client = driver.connect(), driver.connect(), driver.connect()
    reply_markers = []
    driver.engine.poll_clients = lambda: reply_markers.append(other_client("LPOP jobs").marker)
    waiter.send("BLPOP jobs 0")
    script = "redis.call('rpush', 'jobs', 'a') for i = 1, 1e5 do end "
    script += "return redis.call('llen', 'jobs')"
    assert script_client("EVAL", script, 0) == 1
    assert set(reply_markers) == {"-"}
    assert waiter.read() == [b"jobs", b"a"]


@pytest.mark.parametrize(
    "shebang", ["", "#!lua\n", "#!lua flags=allow-oom\n", "#!lua flags=no-writes\n"]
)
@pytest.mark.parametrize("calls", ["", "get", "set", "del set"])
def test_scripts_over_maxmemory_match_redis(create_driver, real_redis, shebang, calls):
    differential = DifferentialClient(create_driver().connect(), SocketClient(real_redis.port))
    arguments = {"get": "'k'", "set": "'k', 1", "del": "'other'"}
    body = " ".join(f"redis.call('{name}', {arguments[name]})" for name in calls.split())
    differential("SET k 1")
    differential("CONFIG SET maxmemory 1")
    try:
        differential("EVAL", shebang + body, 0)
    finally:
        differential("CONFIG SET maxmemory 0")
        differential.close()
