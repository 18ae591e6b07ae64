"""Validate a `Command` that was passed to `run`, and so may have been built by hand.

The operations enforce some rules by how they build a command: a blocking command declares its
timeout, a scan matches only the namespace, and a diagnostic reply is reduced to a record. This
module checks such rules from the arguments, or refers the caller to the command's own method.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from keyrail.catalog import Access, CommandSpec
from keyrail.catalog.blocking import find_timeout_indexes, get_timeout_scale
from keyrail.catalog.positions import to_keyword
from keyrail.client.policy.guard import Guard
from keyrail.commands import bitmaps, strings
from keyrail.commands.base.arguments import require_sample_size
from keyrail.commands.base.command import Command, R
from keyrail.commands.base.durations import MIN_BLOCK_SECONDS
from keyrail.commands.base.scope import Scope
from keyrail.commands.base.script import compute_script_sha
from keyrail.errors import ArgumentError

# The operations of these families enforce the policy on key prefixes, labels and retention.
_METHOD_ONLY_FAMILIES = ("search", "timeseries")


def validate_command(guard: Guard, command: Command[R]) -> Command[R]:
    """Return `command`, bound to the guard's scope. Raise PolicyError or ArgumentError."""
    if not isinstance(command, Command):
        raise ArgumentError(
            f"command must be a Command, not {type(command).__name__}; "
            "use raw() to send a command by name"
        )
    while command.bind is not None:
        command = command.bind(guard.scope)
    spec, args = command.spec, command.args
    if spec.access is Access.NONE:
        return command  # the guard refuses it, with a more specific message
    if not _is_self_contained(spec):
        guard.refuse(spec, "run cannot enforce the policy for this command; call its method")
    arg_count = len(spec.name_parts) + len(args)
    if arg_count < abs(spec.arity) or 0 < spec.arity < arg_count:
        guard.refuse(
            spec, f"wrong number of arguments: {arg_count}, for arity {spec.arity}", ArgumentError
        )
    if spec.is_blocking and not _get_block_seconds(spec, args) <= command.block_seconds:
        guard.refuse(
            spec,
            "the timeout must be finite and at most Command.block_seconds"
            f" ({command.block_seconds})",
        )
    if command.lua_source and not (
        spec.name.startswith("EVALSHA") and compute_script_sha(command.lua_source) == args[0]
    ):
        guard.refuse(spec, "Command.lua_source does not match the SHA-1 in its arguments")
    if spec.name == "COPY" and "DB" in map(to_keyword, args[2:]):
        guard.refuse(spec, "the DB option would write to another database")
    if spec.name.endswith(("RANDFIELD", "RANDMEMBER")) and len(args) > 1:
        require_sample_size(args[1])
    check_value_growth(guard.scope, spec, args)
    return command


def check_value_growth(scope: Scope, spec: CommandSpec, args: Sequence[Any]) -> None:
    """Raise PolicyError if an offset in `args` would grow a value past `Policy.max_value_bytes`."""
    size_checked_command = _build_size_checked_command(spec, args)
    if size_checked_command is not None and size_checked_command.bind is not None:
        size_checked_command.bind(scope)


def _is_self_contained(spec: CommandSpec) -> bool:
    """Return whether the command names every key it uses and leaves no connection state."""
    is_typed = spec.access in (Access.ORDINARY, Access.ADVANCED)
    is_typed &= spec.family not in _METHOD_ONLY_FAMILIES
    is_stateless = spec.is_write or spec.is_retryable
    has_explicit_names = bool(spec.keys or spec.channels or spec.family == "connection")
    return is_typed and is_stateless and has_explicit_names


def _get_block_seconds(spec: CommandSpec, args: Sequence[Any]) -> float:
    """Return the longest time for which the server may block the command, or `inf` if unlimited."""
    all_args, scale = (*spec.name_parts, *args), get_timeout_scale(spec)
    timeouts: list[Any] = [all_args[index] for index in find_timeout_indexes(spec, all_args)]
    # The server treats 0 as no timeout, and may round a very small number of seconds down to 0.
    min_timeout = MIN_BLOCK_SECONDS if scale == 1 else 0
    for timeout in timeouts:
        if not (isinstance(timeout, int | float) and timeout > 0 and timeout >= min_timeout):
            return inf
    return float(max(timeouts, default=0) / scale)


def _build_size_checked_command(spec: CommandSpec, args: Sequence[Any]) -> Command[Any] | None:
    """Rebuild a command that can grow a value through its operation, or return None.

    Binding the returned command checks the resulting size against `Policy.max_value_bytes`.
    """
    if spec.name == "SETRANGE":
        return strings.setrange(*args)
    if spec.name == "SETBIT":
        return bitmaps.setbit(*args)
    if spec.name != "BITFIELD":
        return None
    subcommands: list[Any] = []
    index = 1
    while index < len(args):
        length = bitmaps.BITFIELD_LENGTHS.get(to_keyword(args[index]), 1)
        subcommands.append(tuple(args[index : index + length]))
        index += length
    return bitmaps.bitfield(args[0], *subcommands)
