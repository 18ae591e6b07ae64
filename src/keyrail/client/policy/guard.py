"""The guard enforces the policy on every command. A command that it refuses is never sent.

For each command, the guard checks access (writes, permits, strict mode), adds the namespace to the
keys and channels, checks their prefixes, and packs the arguments into a `Call` within the size
limits. A write to a typed key with a `ttl` gets a follow-up PEXPIRE NX.

This is the hot path. The access check is cached for each command spec, a command whose only key is
its first argument skips the search for keys, and arguments are measured one by one only if the
whole packet is large enough to exceed a limit.
"""

import re
from collections.abc import Callable, Sequence
from time import time
from typing import Any, NoReturn, TypeVar

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec, Risk
from keyrail.catalog.options import OPTION_SPECS, PEXPIRE_CONDITION
from keyrail.client.policy.notifications import is_server_channel, split_notification_channel
from keyrail.client.policy.permits import CODE_PERMIT_NAMES, NO_GRANTS, Grants
from keyrail.client.policy.policy import Policy
from keyrail.commands.base.command import Command
from keyrail.commands.base.custom import CustomCommandSpec
from keyrail.commands.base.key import TypedKey, get_key_name
from keyrail.commands.base.scope import Scope, escape_glob
from keyrail.commands.base.script import INTERNAL_SCRIPT_SHAS
from keyrail.errors import ArgumentError, ConfigError, Error, PolicyError
from keyrail.protocol.packing import SHORT_ARGUMENT_LENGTH, pack_arguments, pack_short_command
from keyrail.signals import reraise_if_signalled
from keyrail.transport import Call, inline_ambiguous_script

R = TypeVar("R")
Args = tuple[Any, ...]

# Commands that can create a key although they lack the `denyoom` flag.
_MOVE_COMMANDS = {COMMAND_SPECS["RENAME"], COMMAND_SPECS["RENAMENX"], COMMAND_SPECS["SMOVE"]}
_SUBSCRIPTION_COMMANDS = {
    COMMAND_SPECS[name] for name in ("SUBSCRIBE", "UNSUBSCRIBE", "PSUBSCRIBE", "PUNSUBSCRIBE")
}
_FIELD_VALUE_COMMANDS = ("HSET", "HSETEX", "HSETNX", "XADD")  # they end in field, value pairs


class Guard:
    """Enforces one policy, namespace and set of permits. `address` is for error messages."""

    def __init__(
        self,
        policy: Policy,
        namespace: str | None,
        address: str,
        on_refusal: Callable[[Error], None] | None = None,
        grants: Grants = NO_GRANTS,
    ) -> None:
        if not isinstance(policy, Policy):
            raise ConfigError(f"policy must be a keyrail.Policy, not {type(policy).__name__}")
        self.policy = policy
        self.scope = Scope(
            build_namespace_prefix(namespace),
            policy.prefixes,
            policy.allow_write,
            policy.max_value_bytes,
        )
        self._prefix = self.scope.prefix
        self._allowed_prefixes = self.scope.allowed_prefixes
        self._max_unchecked_bytes = min(policy.max_value_bytes, policy.max_command_bytes)
        self._address = address
        self._on_refusal = on_refusal
        self._grants = grants
        self._requires_code_permit = policy.strict or self._allowed_prefixes is not None
        # For each allowed spec: the command name if its only key is first, otherwise b"".
        self._fast_path_names: dict[CommandSpec, bytes] = {}

    def prepare_call(self, command: Command[R]) -> Call[R]:
        """Check, namespace and pack `command`. Raise PolicyError or ArgumentError."""
        if command.bind is not None:
            command = command.bind(self.scope)
        spec, command_args = command.spec, command.args
        name = self._fast_path_names.get(spec)
        follow_up_calls: tuple[Call[Any], ...] = ()
        is_short, value = False, None
        if name and (
            type(key := command_args[0]) is str or (key := _get_name_without_ttl(spec, key))
        ):
            key = self._prefix + key
            if self._allowed_prefixes is not None and not key.startswith(self._allowed_prefixes):
                self.refuse(spec, "a key is outside Policy.allow_prefixes")
            if (arg_count := len(command_args)) == 1:
                args: Args = (name, key)
                is_short = len(key) < SHORT_ARGUMENT_LENGTH
            elif arg_count == 2:
                args = (name, key, value := command_args[1])
                is_string = type(value) is str or type(value) is bytes
                is_short = is_string and len(key) + len(value) < SHORT_ARGUMENT_LENGTH
            else:
                args = (name, key, *command_args[1:])
        else:
            if name is None:
                self._check_access(spec)
            if self._requires_code_permit and spec in CODE_PERMIT_NAMES:
                self._check_code_permit(spec, command_args[0])
            args, follow_up_calls = self._apply_namespace(spec, [*spec.name_parts, *command_args])
        try:
            if is_short:
                packet = pack_short_command(name, key, value)  # type: ignore[arg-type]
            else:
                packet = pack_arguments(args, self._max_unchecked_bytes)
        except (TypeError, ValueError) as error:
            reraise_if_signalled(error)
            packet = b""  # the exception may hold the value, so it is not chained
        if not packet or len(packet) > self._max_unchecked_bytes:
            packet = self._pack_with_size_checks(spec, args, packet)
        if (
            command.block_seconds
            or command.lua_source
            or follow_up_calls
            or not command.needs_confirmation
        ):
            return self._build_call_with_options(command, args, packet, follow_up_calls)
        return Call(spec, args, packet, command.parse)

    def with_policy(self, policy: Policy) -> "Guard":
        """Return a guard that enforces `policy`, with this guard's namespace and permits."""
        namespace = self._prefix or None
        return type(self)(policy, namespace, self._address, self._on_refusal, self._grants)

    def with_grants(self, grants: Grants) -> "Guard":
        """Return a guard that also allows the operations and the higher limits of `grants`."""
        grants = self._grants.merge(grants)
        policy, namespace = grants.apply_limit_overrides(self.policy), self._prefix or None
        return _ExpiringGuard(policy, namespace, self._address, self._on_refusal, grants)

    def refuse(
        self, spec: CommandSpec, reason: str, error_class: type[Error] = PolicyError
    ) -> NoReturn:
        """Report a refusal to the observer, and raise it as `error_class`."""
        error = error_class(reason, command=spec.name, address=self._address)
        if self._on_refusal is not None:
            self._on_refusal(error)
        raise error

    def _check_access(self, spec: CommandSpec) -> None:
        is_known = (
            COMMAND_SPECS.get(spec.name) is spec
            or spec in OPTION_SPECS
            or type(spec) is CustomCommandSpec
        )
        if spec.access is Access.NONE or not is_known:
            self.refuse(spec, "the client does not offer this command, even with a permit")
        if spec.is_write and not self.policy.allow_write:
            self.refuse(spec, "this is a write, and Policy.allow_write is off")
        if type(spec) is CustomCommandSpec:
            if spec.permit_name not in self._grants.operations:
                self.refuse(spec, "a CustomCommand needs keyrail.permit(command, ...)")
        elif (reason := self._get_permit_reason(spec)) and spec.name not in self._grants.operations:
            self.refuse(spec, f'{reason}, so it needs keyrail.permit("{spec.name}", ...)')
        self._fast_path_names[spec] = spec.name_parts[0] if spec.keys.single_index == 1 else b""

    def _get_permit_reason(self, spec: CommandSpec) -> str | None:
        if spec.access is Access.RAW:
            return "this is a raw command"
        if spec.access is Access.ADMIN and spec.is_write:
            return "this command modifies the server"
        if self.policy.strict and spec.risk is not Risk.R1 and spec not in CODE_PERMIT_NAMES:
            return f"its risk is {spec.risk} and Policy.strict is on"
        return None

    def _check_code_permit(self, spec: CommandSpec, sha_or_name: object) -> None:
        """Refuse the user's script or function `sha_or_name` if no permit covers it."""
        permit_name, permit_names = CODE_PERMIT_NAMES[spec], self._grants.operations
        is_internal = spec.name.startswith("EVALSHA") and str(sha_or_name) in INTERNAL_SCRIPT_SHAS
        is_permitted = permit_name in permit_names or f"{permit_name} {sha_or_name}" in permit_names
        if not (is_internal or is_permitted):
            reason = "code can reach keys outside Policy.allow_prefixes"
            reason = (
                reason if self._allowed_prefixes else "code has risk R2 and Policy.strict is on"
            )
            self.refuse(spec, f"{reason}, so it needs keyrail.permit(script_or_function, ...)")

    def _apply_namespace(
        self, spec: CommandSpec, args: list[Any]
    ) -> tuple[Args, tuple[Call[Any], ...]]:
        """Namespace and check each key and channel. Return the arguments and any expiry calls."""
        ttls_by_index: dict[int, tuple[str, int]] = {}
        prefix, allowed_prefixes, has_patterns = (
            self._prefix,
            self._allowed_prefixes,
            spec.has_patterns,
        )
        is_subscription = prefix and spec in _SUBSCRIPTION_COMMANDS
        if has_patterns and allowed_prefixes:
            allowed_prefixes = tuple(map(escape_glob, allowed_prefixes))
        for index in (spec.channels or spec.keys).find_indexes(args):
            name = args[index]
            if type(name) is not str:
                if type(name) is TypedKey and name.ttl_ms:
                    ttls_by_index[index] = name.name, name.ttl_ms
                name = self._get_key_name(spec, name)
            if is_subscription and is_server_channel(name):
                args[index] = self._qualify_server_channel(spec, name, allowed_prefixes)
                continue
            args[index] = name = self.scope.build_pattern(name) if has_patterns else prefix + name
            if allowed_prefixes and not name.startswith(allowed_prefixes):
                name_type = "channel" if spec.channels else "key"
                self.refuse(spec, f"a {name_type} is outside Policy.allow_prefixes")
        if not (ttls_by_index and _can_create_key(spec)):
            return tuple(args), ()
        ttls_by_key = dict(
            ttls_by_index[index]
            for index in _find_written_keys(spec, args)
            if index in ttls_by_index
        )
        expiry_commands = (
            Command(PEXPIRE_CONDITION, (*key_and_ttl, "NX"), bool)
            for key_and_ttl in ttls_by_key.items()
        )
        return tuple(args), tuple(map(self.prepare_call, expiry_commands))

    def _qualify_server_channel(
        self, spec: CommandSpec, name: str, allowed_prefixes: tuple[str, ...] | None
    ) -> str:
        """Return a notification channel's name, with the namespace before the key in it."""
        if (parts := split_notification_channel(name)) is None:
            reason = (
                "of the server's own channels, a namespace can confine only __keyspace@DB__:KEY "
                "and __keyevent@DB__:EVENT; for any other, use a client without a namespace"
            )
            self.refuse(spec, reason)
        channel_prefix, key = parts
        if key is None:  # the key is in each message, and the subscription checks it
            return channel_prefix
        key = self.scope.build_pattern(key) if spec.has_patterns else self._prefix + key
        if allowed_prefixes and not key.startswith(allowed_prefixes):
            self.refuse(spec, "a key is outside Policy.allow_prefixes")
        return channel_prefix + key

    def _get_key_name(self, spec: CommandSpec, name: object) -> str:
        try:
            return get_key_name(name)
        except ArgumentError as error:
            self.refuse(spec, error.reason, ArgumentError)

    def _pack_with_size_checks(self, spec: CommandSpec, args: Args, packet: bytes = b"") -> bytes:
        """Measure `args`, and then pack them if `packet` is empty. No oversized value is copied."""
        sizes = list(map(_get_byte_size, args))
        self._check_command_size(spec, sum(sizes))
        if (largest_bytes := max(sizes)) > (limit := self.policy.max_value_bytes):
            reason = (
                f"a value of {largest_bytes:,} bytes exceeds Policy.max_value_bytes ({limit:,})"
            )
            self.refuse(spec, reason)
        try:
            packet = packet or pack_arguments(args)
        except (TypeError, ValueError) as error:
            reraise_if_signalled(error)
        packet = packet or self._pack_non_utf8_names(spec, list(args))
        self._check_command_size(spec, len(packet))
        return packet

    def _pack_non_utf8_names(self, spec: CommandSpec, args: list[Any]) -> bytes:
        """Pack `args`, converting surrogate escapes in names back to their original bytes.

        Refuse any other argument that cannot be encoded.
        """
        name_indexes = _find_name_indexes(spec, args)
        for index, arg in enumerate(args):
            try:
                if index in name_indexes and isinstance(arg, str):
                    args[index] = arg.encode(errors="surrogateescape")
                pack_arguments([args[index]])
                continue
            except (TypeError, ValueError) as error:
                reraise_if_signalled(error)
                reason = _describe_encoding_error(arg, error)
            self.refuse(spec, reason, ArgumentError)
        return pack_arguments(args)

    def _check_command_size(self, spec: CommandSpec, total_bytes: int) -> None:
        if total_bytes > (limit := self.policy.max_command_bytes):
            self.refuse(
                spec,
                f"a command of {total_bytes:,} bytes exceeds Policy.max_command_bytes ({limit:,})",
            )

    def _build_call_with_options(
        self, command: Command[R], args: Args, packet: bytes, follow_up_calls: tuple[Call[Any], ...]
    ) -> Call[R]:
        spec, block_seconds = command.spec, command.block_seconds
        if block_seconds > (limit := self.policy.max_block_seconds):
            self.refuse(
                spec,
                f"a timeout of {block_seconds} s exceeds Policy.max_block_seconds ({limit:g})",
            )
        call = Call(
            spec,
            args,
            packet,
            command.parse,
            block_seconds,
            command.lua_source,
            follow_up_calls,
            command.needs_confirmation,
        )
        if command.lua_source:
            inline_ambiguous_script(call)
        return call


class _ExpiringGuard(Guard):
    """A guard with permits. It is a subclass so that other guards never read the clock."""

    def prepare_call(self, command: Command[R]) -> Call[R]:
        if time() >= self._grants.expires_at:
            self.refuse(command.spec, "this client's permit has expired")
        return super().prepare_call(command)


def build_namespace_prefix(namespace: str | None) -> str:
    """Return the key prefix for `namespace`, or "" for None. Raise ConfigError if it is invalid."""
    if namespace is None:
        return ""
    if not isinstance(namespace, str) or not re.fullmatch(r"[^{}]*[^{}:]:?", namespace):
        raise ConfigError(
            "namespace must be None, or a non-empty str without braces that has at most one "
            f"trailing colon (got {type(namespace).__name__})"
        )
    return namespace.removesuffix(":") + ":"


def _get_name_without_ttl(spec: CommandSpec, key: object) -> str | None:
    """Return a typed key's name, or None if it is untyped or the command may need an expiry."""
    return key.name if type(key) is TypedKey and not (key.ttl_ms and spec.is_write) else None


def _can_create_key(spec: CommandSpec) -> bool:
    return (
        "denyoom" in spec.flags
        or spec in _MOVE_COMMANDS
        or (spec.is_write and spec in CODE_PERMIT_NAMES)
    )


def _find_written_keys(spec: CommandSpec, args: Sequence[Any]) -> Sequence[int]:
    """Return the indexes of the keys that a write modifies, without those that it only reads."""
    positions = spec.keys.find_indexes(args)
    if spec.name.endswith(("STORE", "MERGE", "BITOP")):
        return positions[:1]
    return positions[1:] if spec.name in ("COPY", "SORT") else positions


def _find_name_indexes(spec: CommandSpec, args: Sequence[Any]) -> set[int]:
    """Return the indexes of possible names: keys, channels, patterns, fields, groups, consumers."""
    indexes = set((spec.channels or spec.keys).find_indexes(args))
    if spec.name in _FIELD_VALUE_COMMANDS:
        indexes.update(range(len(args) - 2, 0, -2))
    elif spec.family in ("hash", "stream") or spec.name == "SCAN":
        indexes.update(range(len(args)))
    return indexes


def _get_byte_size(arg: object) -> int:
    if isinstance(arg, str):
        return len(arg) if arg.isascii() else len(arg.encode(errors="replace"))
    return memoryview(arg).nbytes if isinstance(arg, bytes | memoryview) else 0


def _describe_encoding_error(arg: object, error: Exception) -> str:
    if isinstance(error, TypeError):
        return f"cannot send {type(arg).__name__}: use str, bytes, int or float, or a typed Key"
    return f"this {type(arg).__name__} cannot be written as UTF-8 text"
