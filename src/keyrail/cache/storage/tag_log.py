"""The commands of the tag log: a list of the tags that were invalidated during running loads.

A load with result tags appends a marker before it starts, and afterwards reads what follows the
marker. The log exists only while it has records, and only a load creates it. Every way to lose a
record also loses the earlier markers, and a load that cannot find its marker stores nothing.
"""

from collections.abc import Sequence
from typing import Any

from keyrail.cache.storage.writes import build_script_command, encode_ttl
from keyrail.commands.base.command import Command
from keyrail.commands.base.script import register_internal_script

MAX_RECORDS = 50_000

_TRIM = f"redis.call('LTRIM', KEYS[1], -{MAX_RECORDS}, -1)"

_APPEND_MARKER = register_internal_script(f"""
if type(redis.pcall('LLEN', KEYS[1])) ~= 'number' then redis.call('DEL', KEYS[1]) end
redis.call('RPUSH', KEYS[1], ARGV[1])
{_TRIM}
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return 1
""")

# A server at maxmemory refuses RPUSH, but accepts DEL.
_APPEND_TAGS = register_internal_script(f"""
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
if #ARGV == 0 then return redis.call('DEL', KEYS[1]) end
for index = 1, #ARGV do
  if type(redis.pcall('RPUSH', KEYS[1], ARGV[index])) ~= 'number' then
    return redis.call('DEL', KEYS[1])
  end
end
{_TRIM}
return 1
""")

_READ_SINCE_MARKER = register_internal_script("""
local index = redis.pcall('LPOS', KEYS[1], ARGV[1], 'RANK', '-1')
if type(index) ~= 'number' then return 0 end
local records = redis.call('LRANGE', KEYS[1], index + 1, -1)
redis.call('LREM', KEYS[1], -1, ARGV[1])
return records
""")


def build_append_marker(name: str, marker: bytes, seconds: float) -> Command[Any]:
    """Return a command that appends `marker` to the log `name`, which then lives for `seconds`."""
    command = build_script_command(_APPEND_MARKER, name, marker, encode_ttl(seconds))
    command.needs_confirmation = False
    return command


def build_append_tags(name: str, digests: Sequence[bytes]) -> Command[Any]:
    """Return a command that appends `digests` to the log `name`. It replies 0 if there is none."""
    return build_script_command(_APPEND_TAGS, name, *digests if len(digests) < MAX_RECORDS else ())


def build_read_since_marker(name: str, marker: bytes) -> Command[Any]:
    """Return a command that removes `marker` from the log `name`.

    The reply is a list of the later records, or 0 if the marker is missing.
    """
    command = build_script_command(_READ_SINCE_MARKER, name, marker)
    command.needs_confirmation = False
    return command
