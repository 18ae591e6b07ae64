"""Apply a namespace and a policy to redis-py's commands.

The native client offers only some commands, and its operations confine patterns and replies
themselves. Here any command can arrive as raw arguments, so this guard decides from the catalog:

- A command that names its keys or channels is allowed, and they get the namespace.
- A command that selects names by a pattern gets the namespace in that pattern.
- A command without keys is refused if it modifies the server, or could reveal other keys.
- A command that the catalog lacks is refused, unless the policy would allow any write to any key.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from time import time
from typing import Any

from redis.asyncio.lock import Lock as AsyncLock
from redis.lock import Lock

from keyrail.catalog import COMMAND_SPECS, CommandSpec, Risk
from keyrail.catalog.positions import find_options, to_keyword
from keyrail.catalog.reply_names import REPLY_NAME_MAPPERS
from keyrail.client.policy.guard import Guard
from keyrail.client.policy.notifications import (
    is_server_channel,
    localize_notification,
    split_notification_channel,
)
from keyrail.client.policy.permits import CODE_PERMIT_NAMES, Permit, verify_permits
from keyrail.client.policy.policy import Policy
from keyrail.client.policy.validation import check_value_growth
from keyrail.commands.base.command import Command
from keyrail.commands.base.scope import decode_name, escape_glob
from keyrail.errors import ArgumentError, Error
from keyrail.redis.arguments import UNLIMITED_BYTES
from keyrail.redis.specs import STREAMING_SPECS, SUBSCRIPTION_SPECS, UNKNOWN_SPEC
from keyrail.transport import Call, get_raw_reply

NO_LIMITS = Policy(
    max_value_bytes=UNLIMITED_BYTES,
    max_command_bytes=UNLIMITED_BYTES,
    max_reply_bytes=UNLIMITED_BYTES,
    max_batch_commands=UNLIMITED_BYTES,
)
"""The policy of a client that has only a namespace. Its `max_block_seconds` is not applied."""

_PATTERN_COMMANDS = ("KEYS", "SCAN", "PUBSUB CHANNELS", "PUBSUB SHARDCHANNELS")
_REVEALING_COMMANDS = ("RANDOMKEY", "SLOWLOG GET", "SELECT", "MOVE")
_HARMLESS_COMMANDS = ("CLIENT GETNAME", "WAITAOF")  # the catalog assumes that they write
_GROWING_COMMANDS = ("SETRANGE", "SETBIT", "BITFIELD")
_COUNTED_SEARCH_OPTIONS = ("FIELDS", "INFIELDS", "INKEYS", "PARAMS", "RETURN")
_LOCK_SCRIPT_SHAS = {
    hashlib.sha1(source.encode()).hexdigest()
    for lock_class in (Lock, AsyncLock)
    for name, source in vars(lock_class).items()
    if name.startswith("LUA_")
}
_MESSAGE_TYPES = (b"message", b"pmessage", b"smessage")


class RawCommandGuard(Guard):
    """A `Guard` for commands that arrive as raw arguments."""

    def __init__(
        self,
        policy: Policy | None,
        namespace: str | None,
        address: str,
        on_refusal: Callable[[Error], None] | None,
        permits: Iterable[Permit],
    ) -> None:
        grants = verify_permits(*permits)
        super().__init__(policy or NO_LIMITS, namespace, address, on_refusal, grants)
        if grants.budgets:
            policy = grants.apply_limit_overrides(self.policy)
            super().__init__(policy, namespace, address, on_refusal, grants)
        self.is_confined = bool(self._prefix or self._allowed_prefixes)
        """Whether some keys are out of this client's reach."""
        self._encoded_prefix = self._prefix.encode()

    def prepare_raw_call(
        self, spec: CommandSpec, args: tuple[Any, ...], block_seconds: float
    ) -> Call[Any]:
        """Check, namespace and pack `args`. Raises PolicyError or ArgumentError."""
        if time() >= self._grants.expires_at:
            self.refuse(spec, "this client's permit has expired")
        if spec is UNKNOWN_SPEC:
            return self._prepare_unknown_call(args)
        command_args, parse = list(args[len(spec.name_parts) :]), get_raw_reply
        if spec in CODE_PERMIT_NAMES and not command_args:
            self.refuse(spec, "wrong number of arguments", ArgumentError)
        if spec.name in _GROWING_COMMANDS and self.policy is not NO_LIMITS:
            self._check_growth(spec, command_args)
        if self.is_confined:
            self._confine_arguments(spec, command_args)
            if spec.name in REPLY_NAME_MAPPERS:
                parse = partial(self._localize_reply, spec.name)
        checked_seconds = 0.0 if self.policy is NO_LIMITS else block_seconds
        call = self.prepare_call(Command(spec, command_args, parse, checked_seconds))
        call.block_seconds = block_seconds
        return call

    def check_batch_size(self, spec: CommandSpec, command_count: int) -> None:
        if command_count > (limit := self.policy.max_batch_commands):
            reason = f"{command_count:,} commands exceed Policy.max_batch_commands ({limit:,})"
            self.refuse(spec, reason)

    def localize_push(self, push: list[Any]) -> list[Any] | None:
        """Return the pub/sub `push` without the namespace, or None if it is about another key."""
        if len(push) < 3 or not self.is_confined:
            return push
        push_type, *names, data = push
        if push_type in _MESSAGE_TYPES and is_server_channel(decode_name(names[-1])):
            if (notification := localize_notification(self.scope, names[-1], data)) is None:
                return None
            data = notification[1]
        has_pattern = push_type.startswith(b"p")
        local_names = (
            name and self._localize_channel(name, is_pattern=has_pattern and index == 0)
            for index, name in enumerate(names)
        )
        return [push_type, *local_names, data]

    def _localize_channel(self, name: bytes, is_pattern: bool) -> bytes:
        text = decode_name(name)
        head, tail = split_notification_channel(text) or ("", text)
        prefix = escape_glob(self._prefix) if is_pattern else self._prefix
        return (head + (tail or "").removeprefix(prefix)).encode(errors="surrogateescape")

    def _localize_reply(self, command_name: str, reply: Any) -> Any:
        if not reply or type(reply) is bytes:  # such as QUEUED
            return reply
        if self._allowed_prefixes and command_name in _PATTERN_COMMANDS:
            names = reply[1] if command_name == "SCAN" else reply
            names[:] = [name for name in names if self.scope.allows_name(decode_name(name))]
        prefix = self._encoded_prefix
        return REPLY_NAME_MAPPERS[command_name](reply, lambda name: name.removeprefix(prefix))

    def _check_access(self, spec: CommandSpec) -> None:
        original_spec = COMMAND_SPECS[spec.name]
        is_write = original_spec.is_write and spec.name not in _HARMLESS_COMMANDS
        is_permitted = spec.name in self._grants.operations
        has_names = spec.keys or spec.channels or spec.name in _PATTERN_COMMANDS
        is_scoped_flush = spec.name == "FLUSHDB" and self.is_confined
        if is_write and not self.policy.allow_write:
            self.refuse(spec, "this is a write, and Policy.allow_write is off")
        if (
            (is_write and not (has_names or is_scoped_flush or is_permitted))
            or spec.name == "MIGRATE"
            or spec in STREAMING_SPECS - SUBSCRIPTION_SPECS
        ):
            self.refuse(
                spec, "it affects the whole server; use a client with no namespace or policy"
            )
        if self.is_confined and (
            spec.name in _REVEALING_COMMANDS or (spec.family == "timeseries" and not has_names)
        ):
            self.refuse(spec, "it can reach keys outside the namespace or Policy.allow_prefixes")
        is_exempt = is_permitted or spec in CODE_PERMIT_NAMES or spec.name == "SCRIPT LOAD"
        if self.policy.strict and spec.risk is not Risk.R1 and not is_exempt:
            self.refuse(spec, f"its risk is {spec.risk} and Policy.strict is on")
        self._fast_path_names[spec] = spec.name_parts[0] if spec.keys.single_index == 1 else b""

    def _check_code_permit(self, spec: CommandSpec, sha_or_name: object) -> None:
        name = decode_name(sha_or_name) if isinstance(sha_or_name, bytes) else sha_or_name
        if not (spec.name == "EVALSHA" and name in _LOCK_SCRIPT_SHAS):
            super()._check_code_permit(spec, name)

    def _prepare_unknown_call(self, args: tuple[Any, ...]) -> Call[Any]:
        if self.is_confined or self.policy.strict or not self.policy.allow_write:
            reason = "the command's keys and effects are unknown, so they cannot be checked"
            self.refuse(UNKNOWN_SPEC, reason)
        return Call(
            UNKNOWN_SPEC, args, self._pack_with_size_checks(UNKNOWN_SPEC, args), get_raw_reply
        )

    def _check_growth(self, spec: CommandSpec, args: list[Any]) -> None:
        option_end = 2 if spec.name == "SETRANGE" else len(args)  # its last argument is a value
        options = [_parse_option(to_keyword(arg)) for arg in args[1:option_end]]
        if len(args) >= 3:
            check_value_growth(self.scope, spec, [args[0], *options, *args[option_end:]])

    def _confine_arguments(self, spec: CommandSpec, args: list[Any]) -> None:
        """Confine those of `args` that select keys, but that the catalog does not list as keys."""
        if spec.name == "SCAN":
            options = find_options(args, 1, {"MATCH": 1, "COUNT": 1, "TYPE": 1})
            indexes = [index for keyword, index in options if keyword == "MATCH"]
            for index in (index for index in indexes if index < len(args)):
                args[index] = self._build_pattern(args[index])
            if not indexes:
                args[1:1] = "MATCH", self._build_pattern("*")
        elif spec.name in _PATTERN_COMMANDS:
            args[:1] = [self._build_pattern(args[0] if args else "*")]
        elif spec.keys.text == "sort":  # a pattern without "*" refers to no key
            for keyword, index in find_options(
                args, 1, {"BY": 1, "GET": 1, "LIMIT": 2, "STORE": 1}
            ):
                if (
                    keyword in ("BY", "GET")
                    and index < len(args)
                    and b"*" in _to_bytes(args[index])
                ):
                    args[index] = self._qualify_key_pattern(spec, args[index])
        elif spec.name == "FT.CREATE":
            self._confine_index(spec, args)
        elif spec.name == "FT.SEARCH":
            self._qualify_search_keys(args)
        elif spec.name == "FLUSHDB":  # it is sent as SCAN and UNLINK, so no server validates it
            if list(map(to_keyword, args)) not in ([], ["ASYNC"], ["SYNC"]):
                self.refuse(spec, "its only option is ASYNC or SYNC", ArgumentError)
        elif spec.name == "COPY" and "DB" in map(to_keyword, args[2:]):
            self.refuse(spec, "the DB option would write to another database")

    def _confine_index(self, spec: CommandSpec, args: list[Any]) -> None:
        """Give the index the namespace in each PREFIX, or as its PREFIX if it has none."""
        keywords = [to_keyword(arg) for arg in args]
        start = 3 if keywords[1:2] == ["ON"] else 1
        if keywords[start : start + 1] != ["PREFIX"]:
            args[start:start], keywords[start:start] = ("PREFIX", 1, ""), ("PREFIX", "1", "")
        count_text = "".join(keywords[start + 1 : start + 2])
        end = start + 2 + int(count_text) if count_text.isdecimal() else 0
        if not end or "PREFIX" in takewhile("SCHEMA".__ne__, keywords[end:]):
            self.refuse(spec, "PREFIX and its count must come once, directly after the ON option")
        prefixes = args[start + 2 : end] or [""]  # with PREFIX 0, the server indexes every key
        args[start + 1 : end] = [
            len(prefixes),
            *(self._qualify_key_pattern(spec, prefix) for prefix in prefixes),
        ]

    def _qualify_search_keys(self, args: list[Any]) -> None:
        """Add the namespace to each key of the INKEYS option in the `args` of FT.SEARCH."""
        index = 2  # after the index name and the query
        while index + 1 < len(args):
            keyword, count_text = to_keyword(args[index]), to_keyword(args[index + 1])
            if keyword in _COUNTED_SEARCH_OPTIONS and count_text.isdecimal():
                start, index = index + 2, index + 2 + int(count_text)
                if keyword == "INKEYS":
                    args[start:index] = [
                        self._encoded_prefix + _to_bytes(key) for key in args[start:index]
                    ]
            else:
                index += 1

    def _build_pattern(self, glob: object) -> bytes:
        return escape_glob(self._prefix).encode() + _to_bytes(glob)

    def _qualify_key_pattern(self, spec: CommandSpec, pattern: object) -> bytes:
        qualified_pattern = self._encoded_prefix + _to_bytes(pattern)
        if not self.scope.allows_name(decode_name(qualified_pattern.partition(b"*")[0])):
            self.refuse(spec, "a key pattern is outside the namespace or Policy.allow_prefixes")
        return qualified_pattern


def _to_bytes(arg: object) -> bytes:
    return arg if isinstance(arg, bytes) else str(arg).encode()


def _parse_option(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text.lower()
