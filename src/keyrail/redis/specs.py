"""Find the catalog's spec for the raw arguments of `execute_command`."""

import copy
from collections.abc import Sequence
from typing import Any

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.catalog.positions import to_keyword

UNKNOWN_SPEC = CommandSpec("unknown", "COMMAND -1 1:1 write R2 ordinary 0")
"""Any command that the catalog lacks. It is never resent, and Cluster routes it by its first
argument.
"""
UNKNOWN_SPEC.name = ""


def _adapt_spec(spec: CommandSpec) -> CommandSpec:
    """Return `spec`, or a copy that the transport sends on the connections of data commands."""
    is_server_local = spec.is_write and not (spec.keys or spec.channels or "write" in spec.flags)
    if not (is_server_local or spec.access is Access.ADMIN):
        return spec
    adapted_spec = copy.copy(spec)
    adapted_spec.access = Access.ORDINARY
    adapted_spec.is_write &= not is_server_local  # it is not replicated, so it is not confirmed
    return adapted_spec


SPECS = {name: _adapt_spec(spec) for name, spec in COMMAND_SPECS.items()}
_CONTAINER_NAMES = {name.partition(" ")[0] for name in SPECS if " " in name}


def get_specs(*names: str) -> frozenset[CommandSpec]:
    return frozenset(SPECS[name] for name in names)


SUBSCRIPTION_SPECS = frozenset(spec for name, spec in SPECS.items() if name.endswith("SUBSCRIBE"))
STREAMING_SPECS = SUBSCRIPTION_SPECS | get_specs(
    "MONITOR", "CLIENT REPLY", "CLIENT TRACKING", "SCRIPT DEBUG", "SYNC", "PSYNC"
)
"""After these, a connection no longer receives exactly one reply for each command."""
SESSION_SPECS = get_specs("AUTH", "SELECT", "QUIT", "RESET")
"""Commands that change their connection, and that a pool can apply to all its connections."""
STATEFUL_SPECS = (
    STREAMING_SPECS
    | SESSION_SPECS
    | get_specs("MULTI", "EXEC", "DISCARD", "WATCH", "HELLO", "ASKING", "CLIENT CACHING")
)
"""Commands that must not be sent on a shared connection."""
NESTED_ERROR_SPECS = frozenset(
    spec for name, spec in SPECS.items() if "." in name or spec.family == "scripting"
) | {UNKNOWN_SPEC}
"""Commands whose reply can contain errors as elements."""


def find_spec(args: Sequence[Any]) -> CommandSpec:
    """Return the spec of the command in `args`, each of whose elements is one argument."""
    name = to_keyword(args[0])
    if name in _CONTAINER_NAMES and len(args) > 1:
        name = f"{name} {to_keyword(args[1])}"
    spec = SPECS.get(name, UNKNOWN_SPEC)
    # The server will reject a command that lacks its key, but the transport must not look for it.
    return spec if len(args) > spec.keys.single_index else UNKNOWN_SPEC


SIMPLE_SPECS = {
    name: spec
    for name, spec in SPECS.items()
    if name.partition(" ")[0] not in _CONTAINER_NAMES
    and not (spec.is_blocking or spec.family == "scripting" or spec.keys.single_index > 1)
}
"""By name, the commands that need nothing but packing."""
