"""One set of command, key and channel permissions."""

import copy
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.catalog.permissions import (
    CONTAINER_NAMES,
    FULL_ACCESS,
    READ_ACCESS,
    WRITE_ACCESS,
    get_key_flags,
    get_specs_by_category,
)
from keyrail.server.algorithms import glob
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import parse_integer

SYNTAX_REASON = "Syntax error"
_UNKNOWN_NAME_REASON = "Unknown command or category name in ACL"
_REDUNDANT_PATTERN_REASON = (
    "Adding a pattern after the * pattern (or the 'all{0}' flag) is not valid and does not have "
    "any effect. Try 'reset{0}' to start with an empty list of {1}"
)
_ALIASES = {
    b"allkeys": b"~*",
    b"allchannels": b"&*",
    b"allcommands": b"+@all",
    b"nocommands": b"-@all",
}
_KEY_RULE = re.compile(rb"(?:~|%(R|W|RW|WR)(?:~|\Z))([^\s\0]*)", re.IGNORECASE)
_CHANNEL_RULE = re.compile(rb"&([^\s\0]*)")
_FIRST_ARGUMENT = re.compile(rb"[^\s\0]+")
_ACCESS_BY_LETTERS = {b"R": READ_ACCESS, b"W": WRITE_ACCESS}
_PREFIX_BY_ACCESS = {READ_ACCESS: b"%R~", WRITE_ACCESS: b"%W~", FULL_ACCESS: b"~"}
_ALL_SPECS = frozenset(COMMAND_SPECS.values())
_SPECS_WITH_CHECKED_CHANNELS = frozenset(
    COMMAND_SPECS[name] for name in ("PUBLISH", "SPUBLISH", "SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE")
)


class RuleError(ValueError):
    """An ACL rule is invalid. The message is Redis's reason, and does not quote the rule."""


class Denial(NamedTuple):
    """Why a request is not allowed."""

    reason: Literal["command", "key", "channel"]
    argument_index: int = 0
    """The index in the request of the denied key or channel."""


COMMAND_DENIAL = Denial("command")


class Selector:
    """A new selector allows no command and no key. Its rules are applied in order."""

    def __init__(self, allows_all_channels: bool) -> None:
        self._allowed_specs = frozenset[CommandSpec]()
        self._allowed_first_arguments: dict[CommandSpec, frozenset[bytes]] = {}
        """For commands that are otherwise denied, such as `+select|0`."""
        self._command_rules = {b"@all": b"-"}  # the sign of each name, in the order of application
        self._allows_all_keys = False
        self._key_patterns: dict[bytes, tuple[int, glob.Matcher]] = {}
        self._allows_all_channels = allows_all_channels
        self._channel_patterns: dict[bytes, glob.Matcher] = {}

    def copy(self) -> Self:
        selector = copy.copy(self)
        vars(selector).update((name, copy.copy(value)) for name, value in vars(self).items())
        return selector

    @property
    def allows_everything(self) -> bool:
        return (
            self._allows_all_keys
            and self._allows_all_channels
            and len(self._allowed_specs) == len(_ALL_SPECS)
        )

    # Checking

    def find_denial(self, spec: CommandSpec, arguments: Sequence[bytes]) -> Denial | None:
        """Return why the request `arguments` of the command `spec` is denied, or None."""
        if spec not in self._allowed_specs and not _is_always_allowed(spec):
            first_arguments = self._allowed_first_arguments.get(spec, ())
            if len(arguments) < 2 or arguments[1].lower() not in first_arguments:
                return COMMAND_DENIAL
        if not self._allows_all_keys:
            flags, later_flags = get_key_flags(spec, arguments)
            for index in spec.keys.find_indexes(arguments):
                key, required_access = arguments[index], flags.required_access
                for access, matches_key in self._key_patterns.values():
                    if access & required_access == required_access and matches_key(key):
                        break
                else:
                    return None if _lacks_script_keys(spec, arguments) else Denial("key", index)
                flags = later_flags
        if spec in _SPECS_WITH_CHECKED_CHANNELS:
            for index in spec.channels.find_indexes(arguments):
                if not self.allows_channel(arguments[index], spec.has_patterns):
                    return Denial("channel", index)
        return None

    def allows_channel(self, name: bytes, is_pattern: bool) -> bool:
        """Return whether `name` is allowed. A pattern must equal one of the allowed patterns."""
        if self._allows_all_channels:
            return True
        if is_pattern:
            return name in self._channel_patterns
        return any(matches_channel(name) for matches_channel in self._channel_patterns.values())

    def can_read_all_keys(self) -> bool:
        access, _ = self._key_patterns.get(b"*", (0, None))
        return self._allows_all_keys or bool(access & READ_ACCESS)

    # Parsing

    def apply_rule(self, rule: bytes) -> None:
        """Apply one `rule`, such as b"+get" or b"~app:*". Raise RuleError if it is invalid."""
        rule = _ALIASES.get(rule.lower(), rule)
        if rule == b"~*" or rule.lower() == b"resetkeys":
            self._allows_all_keys, self._key_patterns = rule == b"~*", {}
        elif rule == b"&*" or rule.lower() == b"resetchannels":
            self._allows_all_channels, self._channel_patterns = rule == b"&*", {}
        elif match := _KEY_RULE.fullmatch(rule):
            if self._allows_all_keys:
                raise RuleError(_REDUNDANT_PATTERN_REASON.format("keys", "patterns"))
            access = _ACCESS_BY_LETTERS.get((match[1] or b"").upper(), FULL_ACCESS)
            previous_access, _ = self._key_patterns.get(match[2], (0, None))
            self._key_patterns[match[2]] = access | previous_access, _compile_pattern(match[2])
        elif match := _CHANNEL_RULE.fullmatch(rule):
            if self._allows_all_channels:
                raise RuleError(_REDUNDANT_PATTERN_REASON.format("channels", "channels"))
            self._channel_patterns[match[1]] = _compile_pattern(match[1])
        elif rule.startswith((b"+", b"-")):
            self._apply_command_rule(rule[:1], rule[1:].lower())
        else:
            raise RuleError(SYNTAX_REASON)

    def _apply_command_rule(self, sign: bytes, name: bytes) -> None:
        if specs := _find_specs(name):
            if sign == b"+":
                self._allowed_specs |= specs
            else:
                self._allowed_specs -= specs
            for spec in specs & self._allowed_first_arguments.keys():
                del self._allowed_first_arguments[spec]
        elif sign == b"+":
            spec, argument = _parse_first_argument_rule(name)
            previous_arguments = self._allowed_first_arguments.get(spec, frozenset())
            self._allowed_first_arguments[spec] = previous_arguments | {argument}
        else:
            raise RuleError(_UNKNOWN_NAME_REASON)
        self._command_rules = {  # drop the earlier rules that this one overrides entirely
            other_name: other_sign
            for other_name, other_sign in self._command_rules.items()
            if name not in (b"@all", other_name, other_name.partition(b"|")[0])
        } | {name: sign}

    # Formatting

    def format_commands(self) -> bytes:
        return b" ".join(sign + name for name, sign in self._command_rules.items())

    def format_keys(self) -> bytes:
        if self._allows_all_keys:
            return b"~*"
        return b" ".join(
            _PREFIX_BY_ACCESS[access] + pattern
            for pattern, (access, _) in self._key_patterns.items()
        )

    def format_channels(self) -> bytes:
        if self._allows_all_channels:
            return b"&*"
        return b" ".join(b"&" + pattern for pattern in self._channel_patterns)

    def format_rules(self) -> bytes:
        """Return the rules that recreate this selector, separated by spaces."""
        reset_rule = b"" if self._allows_all_channels else b"resetchannels"
        rules = self.format_keys(), reset_rule, self.format_channels(), self.format_commands()
        return b" ".join(filter(None, rules))


def _is_always_allowed(spec: CommandSpec) -> bool:
    """Return whether `spec` is needed to connect. SENTINEL reveals only gateways' addresses."""
    return "no_auth" in spec.flags or spec.family == "sentinel"


def _lacks_script_keys(spec: CommandSpec, arguments: Sequence[bytes]) -> bool:
    """Return whether EVAL or FCALL has too few keys, for which Redis gives a syntax error."""
    return spec.family == "scripting" and (parse_integer(arguments[2]) or 0) > len(arguments) - 3


def _compile_pattern(pattern: bytes) -> glob.Matcher:
    try:
        return glob.compile_pattern(pattern)
    except CommandError as error:
        raise RuleError(error.message.removeprefix("ERR ")) from None


def _find_specs(name: bytes) -> frozenset[CommandSpec]:
    """Return the commands of the category, command or subcommand `name`. Empty if it is unknown."""
    if name == b"@all":
        return _ALL_SPECS
    if name.startswith(b"@"):
        return get_specs_by_category().get(name[1:].decode("latin-1"), frozenset())
    spec = _find_spec(name)
    if spec is not None and spec.name in CONTAINER_NAMES:
        return frozenset(other for other in _ALL_SPECS if other.name_parts[0] == name.upper())
    return frozenset([spec] if spec else [])


def _find_spec(name: bytes) -> CommandSpec | None:
    if b" " in name:
        return None
    return COMMAND_SPECS.get(name.upper().replace(b"|", b" ").decode("latin-1"))


def _parse_first_argument_rule(name: bytes) -> tuple[CommandSpec, bytes]:
    """Split `name`, such as b"select|0", into its command and the allowed first argument."""
    command_name, _, argument = name.rpartition(b"|")
    spec = _find_spec(command_name)
    if spec is None or spec.name in CONTAINER_NAMES:
        raise RuleError(_UNKNOWN_NAME_REASON)
    if len(spec.name_parts) > 1:
        raise RuleError("Allowing first-arg of a subcommand is not supported")
    if not _FIRST_ARGUMENT.fullmatch(argument):
        raise RuleError(SYNTAX_REASON)
    return spec, argument
