"""Options that are newer than their command, so that a supported server may lack them.

An operation that uses such an option builds its command with the `OptionSpec` instead of the
command's own spec. The capability probe then checks it like an optional command, before sending.
"""

from keyrail.catalog import COMMAND_SPECS, CommandSpec


class OptionSpec(CommandSpec):
    """The spec of `command`, with the `capability` and `since` version of one of its options."""

    __slots__ = ("command", "description", "emulation", "indicator")

    def __init__(
        self,
        command: str,
        description: str,
        capability: str,
        since: str,
        indicator: str,
        emulation: str | None = None,
    ) -> None:
        self.command = COMMAND_SPECS[command]
        for attribute in CommandSpec.__slots__:
            setattr(self, attribute, getattr(self.command, attribute))
        self.capability, self.since = capability, since
        self.description = description
        """The option as the caller passes it, for error messages."""
        self.indicator = COMMAND_SPECS[indicator]
        """A server has the option if COMMAND INFO lists this command with the catalog's arity."""
        self.emulation = emulation
        """Lua with the same effect and reply. KEYS[1] is the key, and ARGV the other arguments."""


# ARGV: the time in milliseconds, then the conditions. PTTL is -1 for a key with no expiry.
_CONDITIONAL_EXPIRY_LUA = """
local current, requested = redis.call('PTTL', KEYS[1]), tonumber(ARGV[1])
if command == 'PEXPIREAT' then
  local time = redis.call('TIME')
  requested = requested - time[1] * 1000 - math.floor(time[2] / 1000)
end
local expires = current >= 0
local conditions = {
  NX = not expires, XX = expires,
  GT = expires and requested > current, LT = not expires or requested < current,
}
for index = 2, #ARGV do
  if not conditions[ARGV[index]] then return 0 end
end
return redis.call(command, KEYS[1], ARGV[1])
"""


def _build_expiry_spec(command: str) -> OptionSpec:
    emulation = f"local command = '{command}'{_CONDITIONAL_EXPIRY_LUA}"
    return OptionSpec(command, "nx, xx, gt or lt", "EXPIRE_CONDITIONS", "7.0", command, emulation)


PEXPIRE_CONDITION = _build_expiry_spec("PEXPIRE")
PEXPIREAT_CONDITION = _build_expiry_spec("PEXPIREAT")
SET_NX_GET = OptionSpec("SET", "nx in getset", "SET_NX_GET", "7.0", "PEXPIRETIME")
BITCOUNT_BIT = OptionSpec("BITCOUNT", 'mode="BIT"', "BIT_RANGES", "7.0", "PEXPIRETIME")
BITPOS_BIT = OptionSpec("BITPOS", 'mode="BIT"', "BIT_RANGES", "7.0", "PEXPIRETIME")
XADD_AUTO_SEQUENCE = OptionSpec(
    "XADD", 'an id such as "5-*"', "STREAM_AUTO_SEQUENCE", "7.0", "PEXPIRETIME"
)
XGROUP_CREATE_ENTRIES_READ = OptionSpec(
    "XGROUP CREATE", "entries_read", "STREAM_ENTRIES_READ", "7.0", "PEXPIRETIME"
)
XGROUP_SETID_ENTRIES_READ = OptionSpec(
    "XGROUP SETID", "entries_read", "STREAM_ENTRIES_READ", "7.0", "PEXPIRETIME"
)
INFO_SECTIONS = OptionSpec("INFO", "several sections", "INFO_SECTIONS", "7.0", "PEXPIRETIME")
ZRANK_WITHSCORE = OptionSpec("ZRANK", "WITHSCORE", "RANK_WITH_SCORE", "7.2", "ZRANK")
ZREVRANK_WITHSCORE = OptionSpec("ZREVRANK", "WITHSCORE", "RANK_WITH_SCORE", "7.2", "ZREVRANK")
XADD_REF_POLICY = OptionSpec("XADD", "ref_policy", "STREAM_TRIM_REF_POLICY", "8.2", "XDELEX")
XTRIM_REF_POLICY = OptionSpec("XTRIM", "ref_policy", "STREAM_TRIM_REF_POLICY", "8.2", "XDELEX")
BITOP_SET_OPERATORS = OptionSpec(
    "BITOP", "DIFF, DIFF1, ANDOR or ONE", "BITOP_SET_OPERATORS", "8.2", "XDELEX"
)

OPTION_SPECS = tuple(value for value in list(globals().values()) if isinstance(value, OptionSpec))
