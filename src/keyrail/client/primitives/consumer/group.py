"""The commands that one member sends to its consumer group. All of them can be sent twice."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands import stream_groups
from keyrail.commands.base.command import Command
from keyrail.commands.base.script import Script, build_internal_write, register_internal_script
from keyrail.commands.base.stream_headers import get_header_field
from keyrail.serialization.codecs import Text

R = TypeVar("R")

# In every script, KEYS is the stream, and ARGV starts with the group and the member's name.

# For a missing group it returns a table with `err` and no entries. Other errors are raised.
_LIST_PENDING = """
local function list_pending(...)
  local entries = redis.pcall('XPENDING', KEYS[1], ARGV[1], ...)
  if entries.err and not string.find(entries.err, 'NOGROUP') then
    redis.call('XPENDING', KEYS[1], ARGV[1], ...)
  end
  return entries
end
"""

# ARGV: the ID after which a new group starts. It also deletes the records of members that were
# killed: those with no entries that have been idle for an hour. An ACL may deny XINFO.
# The group is checked first, because a full server refuses XGROUP CREATE even if it exists.
_JOIN = register_internal_script(f"""{_LIST_PENDING}
if list_pending('-', '+', 1).err then
  redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], ARGV[3], 'MKSTREAM')
end
for _, fields in ipairs(redis.pcall('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
  local member = {{}}
  for index = 1, #fields, 2 do member[fields[index]] = fields[index + 1] end
  if member.pending == 0 and member.idle > 3600000 then
    redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], member.name)
  end
end
return 0
""")

# ARGV: `claim_after` in milliseconds, where the last search ended, and the maximum entry size.
# Returns {ID, delivery count, fields}, or nil. The fields are 0 if deleted, and 1 if too large.
_CLAIM = register_internal_script(f"""{_LIST_PENDING}
local pending = list_pending('IDLE', ARGV[3], ARGV[4], '+', 1)[1]
if not pending and ARGV[4] ~= '-' then pending = list_pending('IDLE', ARGV[3], '-', '+', 1)[1] end
if not pending then return false end
local entry = redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, pending[1])[1]
if not entry then return {{pending[1], pending[4] + 1, 0}} end
local size = 0
for _, text in ipairs(entry[2]) do size = size + #text + 16 end
return {{pending[1], pending[4] + 1, size > tonumber(ARGV[5]) and 1 or entry[2]}}
""")

# Entries that wait for a retry belong to this name, so that no member's heartbeat applies to them.
_RETRY_MEMBER = "keyrail-retry"

# XCLAIM removes a deleted entry from the pending list, which would hide that its job is unfinished.
_IS_DELETED = """
local function is_deleted(id) return #redis.call('XRANGE', KEYS[1], id, id) == 0 end
"""

ENTRY_DELETED = 2
"""The result of a retry whose entry is still owned, but is no longer in the stream."""

# ARGV: the entry's ID and delivery count, its next owner, and its new idle time in milliseconds.
# Returns 0 unless the member owns that delivery, or has already passed it to the next owner.
_TRANSFER = register_internal_script(f"""{_LIST_PENDING}{_IS_DELETED}
local pending = list_pending(ARGV[3], ARGV[3], 1)[1]
if not pending or pending[4] ~= tonumber(ARGV[4]) then return 0 end
if pending[2] ~= ARGV[2] then return pending[2] == ARGV[5] and 1 or 0 end
if is_deleted(ARGV[3]) then return {ENTRY_DELETED} end
return #redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[5], 0, ARGV[3], 'IDLE', ARGV[6], 'JUSTID')
""")

# ARGV: `claim_after` in milliseconds, a cap on delivery counts, and the IDs to keep. Makes the
# member's other entries claimable, and deletes its record if it has none left. Returns 0 if it must
# be sent again.
_LEAVE = register_internal_script(f"""{_LIST_PENDING}{_IS_DELETED}
local is_kept, page_size = {{}}, #ARGV + 1000
for index = 5, #ARGV do is_kept[ARGV[index]] = true end
local entries, kept_count = list_pending('-', '+', page_size, ARGV[2]), 0
for _, pending in ipairs(entries) do
  if is_kept[pending[1]] or is_deleted(pending[1]) then
    kept_count = kept_count + 1
  else
    redis.call('XCLAIM', KEYS[1], ARGV[1], '{_RETRY_MEMBER}', 0, pending[1],
      'IDLE', ARGV[3], 'RETRYCOUNT', math.min(pending[4], tonumber(ARGV[4])), 'JUSTID')
  end
end
if #entries == page_size and kept_count < page_size then return 0 end
if kept_count == 0 and not entries.err then
  redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], ARGV[2])
end
return 1
""")

DELETED_REASON = "the entry was deleted from the stream"
_UNAVAILABLE_REASONS = (
    DELETED_REASON,
    "the entry exceeds Policy.max_reply_bytes",
)
_CLAIM_REPLY_OVERHEAD_BYTES = 128


class RawEntry(NamedTuple):
    """One delivery of an entry, before decoding."""

    id: str
    delivery_count: int
    flat_fields: list[bytes]
    """Alternating names and values. It is empty if there is an `unavailable_reason`."""
    unavailable_reason: str = ""


class GroupCommands(NamedTuple):
    """Builds the commands of the member `member_name`."""

    stream: str
    group: str
    member_name: str
    claim_after_ms: int

    def build_join(self, start_id: str) -> Command[int]:
        return self._build_script(_JOIN, int, start_id)

    def build_read(self, block_ms: int) -> Command[RawEntry | None]:
        """Read one new entry, and wait for up to `block_ms`, which may be 0."""
        block_args = ("BLOCK", block_ms) if block_ms else ()
        args = ("GROUP", self.group, self.member_name, "COUNT", 1, *block_args, "STREAMS")
        spec = COMMAND_SPECS["XREADGROUP"]
        return Command(spec, (*args, self.stream, ">"), _parse_new_entry, block_ms / 1000)

    def build_claim(self, after_id: str | None, max_reply_bytes: int) -> Command[RawEntry | None]:
        """Claim the next idle entry. The search starts at `after_id` and wraps around."""
        start = "-" if after_id is None else f"({after_id}"
        max_bytes = max_reply_bytes - _CLAIM_REPLY_OVERHEAD_BYTES
        return self._build_script(
            _CLAIM, _parse_claimed_entry, self.claim_after_ms, start, max_bytes
        )

    def build_heartbeat(self, entry: RawEntry) -> Command[bool]:
        args = (entry.id, entry.delivery_count, self.member_name, 0)
        return self._build_script(_TRANSFER, bool, *args)

    def build_retry(self, entry: RawEntry, delay_ms: int) -> Command[int]:
        args = (entry.id, entry.delivery_count, _RETRY_MEMBER, self.claim_after_ms - delay_ms)
        return self._build_script(_TRANSFER, int, *args)

    def build_ack(self, entry: RawEntry) -> Command[int]:
        return stream_groups.xack(self.stream, self.group, entry.id)

    def build_leave(self, max_delivery_count: int, kept_ids: Iterable[str]) -> Command[bool]:
        return self._build_script(_LEAVE, bool, self.claim_after_ms, max_delivery_count, *kept_ids)

    def _build_script(
        self, script: Script[Any], parse: Callable[[Any], R], *args: Text
    ) -> Command[R]:
        all_args = (self.group, self.member_name, *args)
        return build_internal_write(script, (self.stream,), all_args, parse)


def build_dead_letter(
    dead_letter: str, flat_fields: list[bytes], headers: Mapping[str, Text]
) -> Command[str]:
    """Append the original fields, byte for byte, and `headers` to the stream `dead_letter`."""
    args: list[Text] = [dead_letter, "*", *flat_fields]
    for name, value in headers.items():
        args += get_header_field(name), value
    return Command(COMMAND_SPECS["XADD"], args, bytes.decode)


def _parse_new_entry(reply: dict[bytes, Any] | list[Any] | None) -> RawEntry | None:
    if not reply:
        return None
    entries = next(iter(reply.values())) if isinstance(reply, dict) else reply[0][1]
    return RawEntry(entries[0][0].decode(), 1, entries[0][1]) if entries else None


def _parse_claimed_entry(reply: list[Any] | None) -> RawEntry | None:
    if not reply:
        return None
    entry_id, delivery_count, fields = reply
    if isinstance(fields, int):
        return RawEntry(entry_id.decode(), delivery_count, [], _UNAVAILABLE_REASONS[fields])
    return RawEntry(entry_id.decode(), delivery_count, fields)
