"""Build the cache's write commands, most of which are Lua scripts.

The caller of a command that names several keys decides whether the server allows that. The scripts
take every offset and marker of the stored format from `envelope`.
"""

import math
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

from keyrail.cache.envelope import (
    EMPTY,
    EXPIRIES_OFFSET,
    HEAD_BYTES,
    HEADER_BYTES,
    MAGIC,
    NO_REVISION,
    TOKEN_BYTES,
    TYPE_OFFSET,
    build_tombstone,
    pack_expiries,
)
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import get_raw_reply
from keyrail.commands.base.command import Command
from keyrail.commands.base.script import Script, register_internal_script

Swap = tuple[str, bytes, bytes, bytes]
"""A compare-and-swap: the key name, the expected head, the new value and the encoded TTL.

An empty new value deletes the key.
"""

ANY_HEAD = b"?"
"""An expected head that matches any value. It also represents a value that is too large to read."""
NO_KEY = b"the key is missing"
"""An expected head that matches only a missing key. It is longer than any real head."""
COMPARE_ONLY = b"-"
"""A TTL that makes a swap compare the head and write nothing."""

_UNUSED_TOKEN_SECONDS = 10.0
_MAX_INT64_LENGTH = 20
_SET, _EVALSHA = COMMAND_SPECS["SET"], COMMAND_SPECS["EVALSHA"]

_LUA_MAGIC = f"KR\\{MAGIC[2]}"
_LUA_EMPTY = EMPTY.decode()
_LUA_TYPE_RANGE = f"{TYPE_OFFSET + 1}, {TYPE_OFFSET + 1}"

# A key of another type reads as empty, and is overwritten like any corrupt entry.
_PRELUDE = f"""
local old_header = redis.pcall('GETRANGE', KEYS[1], '0', '{HEADER_BYTES - 1}')
if type(old_header) ~= 'string' then old_header = '' end
local is_entry = #old_header == {HEADER_BYTES}
  and old_header:sub(1, {len(MAGIC)}) == '{_LUA_MAGIC}'
local function store(entry)
  if ARGV[2] == '0' then redis.call('SET', KEYS[1], entry)
  else redis.call('SET', KEYS[1], entry, 'PX', ARGV[2]) end
  return 1
end
"""

# ARGV has three columns: new entries, TTLs and expected heads. A column has one item for each key.
# If all its items are equal, and so are those of each later column, it has only one.
_COMPARE_AND_SWAP = register_internal_script(f"""
local call, pcall, results, count = redis.call, redis.pcall, {{}}, #KEYS
local has_entries, has_ttls, has_heads = #ARGV > 3, #ARGV > count + 2, #ARGV > 2 * count + 1
local new_entry, ttl, head = ARGV[#ARGV - 2], ARGV[#ARGV - 1], ARGV[#ARGV]
for index = 1, count do
  local key = KEYS[index]
  if has_entries then new_entry = ARGV[index] end
  if has_ttls then ttl = ARGV[count + index] end
  if has_heads then head = ARGV[2 * count + index] end
  local matches = head == '{ANY_HEAD.decode()}'
  if head == '{NO_KEY.decode()}' then
    if ttl == '0' then matches = call('SET', key, new_entry, 'NX')
    else matches = call('SET', key, new_entry, 'PX', ttl, 'NX') end
  else
    if not matches then
      local old_head = pcall('GETRANGE', key, '0', '{HEAD_BYTES - 1}')
      matches = head == old_head or (head == '' and type(old_head) ~= 'string')
    end
    if matches and ttl ~= '{COMPARE_ONLY.decode()}' then
      if new_entry == '' then call('DEL', key)
      elseif ttl == '0' then call('SET', key, new_entry)
      else call('SET', key, new_entry, 'PX', ttl) end
    end
  end
  results[index] = matches and 1 or 0
end
return results
""")

# A server at maxmemory refuses a script's first write unless it is a deletion, and then allows all
# later writes of the script.
_BYPASS_MAXMEMORY = "redis.call('DEL', KEYS[1])"

_REPLACE = register_internal_script(
    f"{_BYPASS_MAXMEMORY} return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])"
)

_UPSERT_BODY = f"""
local new_entry = ARGV[1]
local revision_start, revision_end = {HEAD_BYTES + 1}, {HEAD_BYTES + len(NO_REVISION)}
if new_entry:sub({_LUA_TYPE_RANGE}) == '{_LUA_EMPTY}' and new_entry:byte(revision_start) == 0 then
  {_BYPASS_MAXMEMORY}
end
if not is_entry or old_header:byte(revision_start) ~= 1 then return store(new_entry) end
if new_entry:byte(revision_start) == 0 then
  return store(new_entry:sub(1, revision_start - 1) .. old_header:sub(revision_start, revision_end)
    .. new_entry:sub(revision_end + 1))
end
for index = revision_start, revision_end do
  if new_entry:byte(index) > old_header:byte(index) then return store(new_entry) end
  if new_entry:byte(index) < old_header:byte(index) then return 0 end
end
return old_header:sub(1, revision_start - 1) == new_entry:sub(1, revision_start - 1)
  and store(new_entry) or 0
"""
_UPSERT = register_internal_script(_PRELUDE + _UPSERT_BODY)
UPDATE_IF_EXISTS = register_internal_script(
    f"{_PRELUDE}if old_header == '' then return 0 end{_UPSERT_BODY}"
)

# PEXPIRE's GT option and SET with both NX and GET need Redis 7.
_EXTEND_TTL = """
local ttl = redis.call('PTTL', KEYS[1])
if ttl >= 0 and ttl < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
"""

_GET_OR_CREATE = register_internal_script(f"""
local head = redis.pcall('GETRANGE', KEYS[1], '0', '{HEAD_BYTES - 1}')
if type(head) ~= 'string' or #head ~= tonumber(ARGV[3]) then
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  return ARGV[1]:sub(1, {HEAD_BYTES})
end
{_EXTEND_TTL}
return head
""")

_PREPEND_RECORD = register_internal_script(f"""
local records = redis.pcall('GET', KEYS[1])
if type(records) ~= 'string' then
  return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
elseif not records:find(ARGV[1], 1, true) then
  redis.call('SET', KEYS[1], (ARGV[1] .. records):sub(1, #ARGV[1] * ARGV[3]), 'KEEPTTL')
end
{_EXTEND_TTL}
return 1
""")

# KEYS: a token, and its records. ARGV: the new token, its TTL, and the caller's signature.
_ROTATE_IF_SHARED = register_internal_script(f"""
local stored = redis.call('MGET', KEYS[1], KEYS[2])
local records, record_size = stored[2] or '', {TOKEN_BYTES} + #ARGV[3]
for offset = 1, #records, record_size do
  local record = records:sub(offset, offset + record_size - 1)
  if record:sub(1, {TOKEN_BYTES}) == stored[1] and record ~= stored[1] .. ARGV[3] then
    {_BYPASS_MAXMEMORY}
    return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
  end
end
return 0
""")

_REMOVE_UP_TO = register_internal_script(f"""{_PRELUDE}
for index = 1, is_entry and #ARGV[3] or 0 do
  local stored_byte = old_header:byte({HEAD_BYTES} + index)
  if stored_byte > ARGV[3]:byte(index) then return 0 end
  if stored_byte < ARGV[3]:byte(index) then break end
end
{_BYPASS_MAXMEMORY}
return ARGV[1] == '' and 1 or store(ARGV[1])
""")

_HAS_VALUE = (
    f"{_PRELUDE}local has_value = is_entry and old_header:sub({_LUA_TYPE_RANGE}) ~= '{_LUA_EMPTY}'"
)

_DELETE = register_internal_script(f"""{_HAS_VALUE}
{_BYPASS_MAXMEMORY}
store(ARGV[1])
return has_value and 1 or 0
""")

_TOUCH = register_internal_script(f"""{_HAS_VALUE}
if not has_value then return 0 end
redis.call('SETRANGE', KEYS[1], {EXPIRIES_OFFSET}, ARGV[1])
if ARGV[2] == '0' then redis.call('PERSIST', KEYS[1])
else redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 1
""")

# Lua's numbers are doubles. If they could round the sum, the script temporarily stores the digits
# without the header and uses INCRBY.
_INCREMENT = register_internal_script(f"""
local old_entry = redis.pcall('GETRANGE', KEYS[1], '0', '{HEADER_BYTES + _MAX_INT64_LENGTH}')
if type(old_entry) ~= 'string' or #old_entry < {HEADER_BYTES} then return 'missing' end
if not old_entry:find('^{_LUA_MAGIC}[^{_LUA_EMPTY}]') then return 'missing' end
local header, digits = old_entry:sub(1, {HEADER_BYTES}), old_entry:sub({HEADER_BYTES + 1})
if not digits:find('^%-?%d+$') then return 'type' end
if #digits < 14 and #ARGV[1] < 14 then
  digits = tostring(digits + ARGV[1])
  redis.call('SET', KEYS[1], header .. digits, 'KEEPTTL')
  return digits
end
redis.call('SET', KEYS[1], digits, 'KEEPTTL')
local sum = redis.pcall('INCRBY', KEYS[1], ARGV[1])
digits = redis.call('GET', KEYS[1])
redis.call('SET', KEYS[1], header .. digits, 'KEEPTTL')
return type(sum) == 'number' and digits or 'overflow'
""")


def build_swap(name: str, head: bytes, raw_value: bytes, seconds: float) -> Swap:
    """Return a swap that stores `raw_value` for `seconds` if the key `name` starts with `head`.

    An empty `raw_value` deletes the key.
    """
    return name, head, raw_value, encode_ttl(seconds)


def build_swap_command(swaps: Sequence[Swap], confirm: bool, allow_plain_set: bool) -> Command[Any]:
    """Return one command for all of `swaps`. If `confirm` is False, it does not wait for replicas.

    The reply is a list with 1 or 0 for each swap. If `allow_plain_set` is True, a single swap that
    needs no comparison uses SET instead, whose reply is None if it wrote nothing.
    """
    name, head, raw_value, ttl = swaps[0]
    args: Sequence[object] = (name, raw_value, ttl, head)
    if len(swaps) > 1:
        names, heads, raw_values, ttls = zip(*swaps, strict=True)
        columns = [raw_values, ttls, heads]
        for index in reversed(range(len(columns))):
            if columns[index].count(columns[index][0]) < len(swaps):
                break
            columns[index] = columns[index][:1]
        args = (*names, *chain.from_iterable(columns))
    elif allow_plain_set and raw_value and head in (ANY_HEAD, NO_KEY):
        command = build_set(name, raw_value, ttl)
        command.needs_confirmation = confirm
        if head == NO_KEY:
            command.args = (*command.args, "NX")
        return command
    args = (_COMPARE_AND_SWAP.sha, len(swaps), *args)
    return Command(
        _EVALSHA, args, get_raw_reply, lua_source=_COMPARE_AND_SWAP.lua, needs_confirmation=confirm
    )


def build_set(name: str, raw_value: bytes, ttl: bytes) -> Command[Any]:
    """Return a plain SET, where `ttl` is a result of `encode_ttl`."""
    args = (name, raw_value) if ttl == b"0" else (name, raw_value, b"PX", ttl)
    return Command(_SET, args, get_raw_reply)


def build_upsert(
    name: str, raw_value: bytes, seconds: float, script: Script[Any] = _UPSERT
) -> Command[Any]:
    """Return a command that stores `raw_value`, or replies 0 if its revision is not later.

    An entry without a revision inherits the stored one.
    """
    return build_script_command(script, name, raw_value, encode_ttl(seconds))


def build_removal(
    name: str, max_revision: bytes, replacement: bytes = b"", seconds: float = 0
) -> Command[Any]:
    """Return a command that removes the entry `name` unless its revision exceeds `max_revision`.

    A non-empty `replacement` is stored instead, for `seconds`.
    """
    ttl = encode_ttl(seconds)
    return build_script_command(_REMOVE_UP_TO, name, replacement, ttl, max_revision)


def build_token_rotation(name: str) -> Command[Any]:
    """Return a command that replaces the token in the key `name`.

    Deleting a missing key would replicate nothing, so replicas could not confirm the invalidation.
    """
    return build_replace(name, os.urandom(TOKEN_BYTES), _UNUSED_TOKEN_SECONDS)


def build_rotation_if_shared(name: str, records_name: str, signature: bytes) -> Command[Any]:
    """Return a command that replaces the token `name` if another signature has recorded it."""
    new_token, ttl = os.urandom(TOKEN_BYTES), encode_ttl(_UNUSED_TOKEN_SECONDS)
    args = (_ROTATE_IF_SHARED.sha, 2, name, records_name, new_token, ttl, signature)
    return Command(_EVALSHA, args, get_raw_reply, lua_source=_ROTATE_IF_SHARED.lua)


def build_replace(name: str, raw_value: bytes, seconds: float) -> Command[Any]:
    """Return a command that sets `name` to `raw_value` for `seconds`, even at maxmemory.

    Invalidations use it, because the server must not refuse them.
    """
    return build_script_command(_REPLACE, name, raw_value, encode_ttl(seconds))


def build_get_or_create(name: str, raw_value: bytes, seconds: float, replace: bool) -> Command[Any]:
    """Return a command that stores `raw_value` if `replace`, or the key is missing or corrupt.

    Otherwise it extends the key's TTL. The reply is the first `HEAD_BYTES` of the key's value.
    """
    head_size = -1 if replace else min(len(raw_value), HEAD_BYTES)
    return build_script_command(_GET_OR_CREATE, name, raw_value, encode_ttl(seconds), head_size)


def build_prepend_record(
    name: str, record: bytes, seconds: float, max_records: int
) -> Command[Any]:
    """Return a command that prepends `record` to the key `name` and extends its TTL to `seconds`.

    The key keeps the latest `max_records` distinct records.
    """
    return build_script_command(_PREPEND_RECORD, name, record, encode_ttl(seconds), max_records)


def build_delete(name: str, seconds: float) -> Command[Any]:
    """Return a command that stores a tombstone in `name` for `seconds`.

    The reply is 1 if the key had a value.
    """
    return build_script_command(_DELETE, name, build_tombstone(), encode_ttl(seconds))


def build_touch(name: str, now: float, seconds: float) -> Command[Any]:
    """Return a command that makes the value of `name` expire `seconds` after `now`.

    The reply is 0 if the key has no value.
    """
    return build_script_command(_TOUCH, name, pack_expiries(now + seconds), encode_ttl(seconds))


def build_increment(name: str, delta: int) -> Command[Any]:
    """Return a command that adds `delta` to an entry with no stamp and a decimal payload.

    The reply is the sum, or one of "missing", "type" and "overflow".
    """
    return build_script_command(_INCREMENT, name, delta)


def encode_ttl(seconds: float) -> bytes:
    """Return `seconds` as decimal milliseconds, or b"0" for no expiry."""
    return b"%d" % (math.ceil(seconds * 1000) or 1) if seconds < math.inf else b"0"


def build_script_command(script: Script[Any], name: str, *args: bytes | int) -> Command[Any]:
    return Command(_EVALSHA, (script.sha, 1, name, *args), get_raw_reply, lua_source=script.lua)
