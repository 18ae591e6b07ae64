"""Turn a server's error text into an exception message that contains no user data.

A server quotes keys and values in its errors without escaping them, so no closing quote can be
trusted: everything from the first opening quote on is removed. A script can also echo an argument
without quotes, so each argument is removed as well. The names of commands and options are not
secret, and stay. Where removing the data would hide the cause, the text is replaced.
"""

import re
from collections.abc import Sequence

from keyrail.catalog import COMMAND_SPECS

_MAX_TEXT_LENGTH = 500
_MAX_ARGUMENT_LENGTH = 64  # a server truncates a longer argument, so only this prefix is matched

_QUOTED = re.compile(r"""(?<!\w)['"`].*""", re.DOTALL)
_QUOTED_COMMAND = re.compile(
    r"""[^'"`]* (?:run the|arguments for|expire time in|needed for|error in|memory for) """
    r"'([\w.|-]+)'"
)
_COMMAND_DENIED = re.compile(r"NOPERM .*? no permissions to run the '([^']+)' command")
_NAME_DENIED = re.compile(r"NOPERM .*?[Nn]o permissions to access (?:a|one of the) (key|channel)")
# These have no variable part. Removing a key such as "key" from them would reveal that key.
_CONSTANT_TEXTS = {
    "ERR hash value is not an integer",
    "ERR index out of range",
    "ERR no such key",
    "ERR value is not a valid float",
    "ERR value is not an integer or out of range",
    "OOM command not allowed when used memory > 'maxmemory'.",
    "WRONGTYPE Operation against a key holding the wrong kind of value",
}
_OPTION_NAMES = {
    *("ANY", "BY", "BYLEX", "BYSCORE", "COUNT", "CREATE", "ENTRIESREAD", "FIELDS", "GET", "GROUP"),
    *("GT", "IDX", "INCR", "LIMIT", "LT", "MAXLEN", "MINID", "MKSTREAM", "NOT", "NOVALUES", "NX"),
    *("OVERFLOW", "RANK", "STORE", "WITHCOORD", "WITHDIST", "WITHHASH", "WITHSCORES", "XX"),
}
"""The options that a server names in its errors."""
_SCRIPT_COMMANDS = {"EVAL", "EVAL_RO", "EVALSHA", "EVALSHA_RO", "SCRIPT LOAD"}
_MISSING_GROUP = (
    "NOGROUP the stream or its consumer group does not exist; create it with xgroup_create"
)


def redact_server_text(text: str, command: str | None, args: Sequence[object]) -> str:
    """Return the message for `text`, the server's error reply to `command` with `args`."""
    if text in _CONSTANT_TEXTS:
        return text
    if text.startswith("NOGROUP No such "):
        return _MISSING_GROUP
    if match := _NAME_DENIED.match(text):
        return _describe_denied_name(match[1])
    if (match := _COMMAND_DENIED.match(text)) and (name := _find_command(match[1], command)):
        return _describe_denied_command(name)
    text = text[:_MAX_TEXT_LENGTH]
    match = _QUOTED_COMMAND.match(text)
    kept_length = match.end() if match and _find_command(match[1], command) else 0
    text = text[:kept_length] + _QUOTED.sub("'...'", text[kept_length:])
    return _remove_arguments(text, args)


def _find_command(quoted_name: str, failed_command: str | None) -> str | None:
    """Return the command that the server calls `quoted_name`, or None if it may be user data."""
    name = quoted_name.upper().replace("|", " ")
    if failed_command and failed_command.partition(" ")[0] == name:
        return failed_command  # Redis 6.2 omits the subcommand, and the catalog a CustomCommand
    return name if name in COMMAND_SPECS else None


def _describe_denied_command(name: str) -> str:
    reason = f"NOPERM the ACL account may not run {name}"
    if name in _SCRIPT_COMMANDS:
        return (
            f"{reason}; scripts, which ifeq=, locks and the cache use, need EVAL, EVALSHA and "
            "SCRIPT LOAD, as in the advanced account of `keyrail acl`"
        )
    return f"{reason}; add +{name.lower().replace(' ', '|')} to its rules"


def _describe_denied_name(name_type: str) -> str:
    rule = "~PATTERN" if name_type == "key" else "&PATTERN"
    return (
        f"NOPERM the ACL account may not access a {name_type} of this command; "
        f"add {rule} to its rules, with a pattern that includes any namespace"
    )


def _remove_arguments(text: str, args: Sequence[object]) -> str:
    words = {arg.decode(errors="replace") if isinstance(arg, bytes) else str(arg) for arg in args}
    prefixes = (word[:_MAX_ARGUMENT_LENGTH] for word in words - _OPTION_NAMES)
    for word in sorted(prefixes, key=len, reverse=True):
        if word and word in text:
            suffix_pattern = ".*" if len(word) == _MAX_ARGUMENT_LENGTH else r"(?!\w)"
            text = re.sub(rf"(?<!\w){re.escape(word)}{suffix_pattern}", "...", text)
    return text
