"""Writes that bound a key's lifetime from above (`max_ttl`) or below (deletion is denied).

Both bounds depend on the key's current state, so each write is a script that reads that state and
writes atomically. A write that fails or changes nothing also leaves the key's TTL unchanged.
"""

from collections.abc import Sequence
from typing import Any

from keyrail.catalog.capabilities import describe_missing_command
from keyrail.commands.base.command import Command
from keyrail.commands.base.script import build_internal_write, register_internal_script
from keyrail.errors import PolicyError, UnsupportedError

MAX_EXPIRING_WRITE_ARGUMENTS = 7_000  # Lua's `unpack` fails at about 8,000

# ARGV: the maximum TTL in milliseconds, the command's name, then its arguments after the key.
_WRITE_WITH_MAX_TTL = register_internal_script("""
local key, max_ttl, command, reply = KEYS[1], ARGV[1], ARGV[2], nil
if command == 'XGROUP CREATE' then
  local existed = redis.call('EXISTS', key) == 1
  reply = redis.pcall('XGROUP', 'CREATE', key, unpack(ARGV, 3))
  if existed then return reply end
else
  reply = redis.pcall(command, key, unpack(ARGV, 3))
end
if type(reply) == 'table' and reply.err and reply.err:find('Unknown.* command') then
  return 'unsupported'
end
-- An error, or a JSON path without a match: nothing was written.
if not reply or reply == '[]' or reply == '[null]' then return reply end
if type(reply) == 'table' and not (reply.ok or reply[1]) then return reply end
local ttl = redis.call('PTTL', key)
if ttl < 0 or ttl > tonumber(max_ttl) then redis.call('PEXPIRE', key, max_ttl) end
-- A Lua number would round a counter above 2^53.
if command:find('^INCR') or command:find('^DECR') then return redis.call('GET', key) end
return reply
""")

# ARGV: 1 for a dry run, the new TTL and the maximum TTL in milliseconds (0 for none), then for SET
# the value, the condition and the expected value. Without a value, it runs PEXPIRE.
_WRITE_WITHOUT_DELETING = register_internal_script("""
local key, ttl, max_ttl = KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local value, condition = ARGV[4], ARGV[5]
local key_type = redis.call('TYPE', key).ok
if key_type == 'none' then
  if condition ~= '' then return 0 end
else
  if value and key_type ~= 'string' then return -1 end
  if condition == 'IFEQ' and redis.call('GET', key) ~= ARGV[6] then return 0 end
  local remaining = redis.call('PTTL', key)
  if ttl > 0 and ttl ~= max_ttl and (remaining < 0 or ttl < remaining) then return -2 end
end
if ARGV[1] == '1' then return 1 end
if not value then return redis.call('PEXPIRE', key, ARGV[2]) end
if ttl > 0 then redis.call('SET', key, value, 'PX', ARGV[2]) else redis.call('SET', key, value) end
return 1
""")
_REASON_BY_REPLY = {
    -1: "set would replace a key that is not a string",
    -2: "ttl would make an existing key expire sooner",
}


def add_max_ttl(command: Command[Any], max_ttl_ms: int) -> Command[Any]:
    """Return a command that runs `command`, and then lowers its key's TTL to `max_ttl_ms`.

    Raises PolicyError if `command` has more than MAX_EXPIRING_WRITE_ARGUMENTS arguments.
    """
    key, *args = command.args
    if len(args) > MAX_EXPIRING_WRITE_ARGUMENTS:
        raise PolicyError(
            f"under max_ttl a write takes at most {MAX_EXPIRING_WRITE_ARGUMENTS:,} names, values "
            f"and scores, not {len(args):,}; split it into several calls"
        )

    def parse_reply(reply: object) -> Any:
        if reply == b"unsupported":  # the capability probe does not see a command inside a script
            raise UnsupportedError(describe_missing_command(command.spec))
        return command.parse(reply)

    script_args = (max_ttl_ms, command.spec.name, *args)
    return build_internal_write(_WRITE_WITH_MAX_TTL, [key], script_args, parse_reply)


def build_non_deleting_write(
    key: str, ttl_ms: int, max_ttl_ms: int, set_args: Sequence[object], *, is_dry_run: bool
) -> Command[bool]:
    """Return a SET, or a PEXPIRE if `set_args` is empty, that cannot cause a key's deletion.

    Its parser raises PolicyError if it would have replaced another type or shortened the key's TTL.
    A TTL of `max_ttl_ms` is always allowed, because every write applies it.

    Args:
        key: The key.
        ttl_ms: The new TTL, or 0 for none.
        max_ttl_ms: The adapter's `max_ttl`, or 0 for none.
        set_args: The value, the condition ("", "XX" or "IFEQ"), and for IFEQ the expected value.
        is_dry_run: Only check whether the write is allowed.
    """
    script_args = (int(is_dry_run), ttl_ms, max_ttl_ms, *set_args)
    return build_internal_write(_WRITE_WITHOUT_DELETING, [key], script_args, _parse_write_reply)


def _parse_write_reply(reply: int) -> bool:
    if reason := _REASON_BY_REPLY.get(reply):
        raise PolicyError(f"{reason}, and deny_verbs forbids deleting keys")
    return bool(reply)
