"""Permits: exceptions to a policy, each with a scope, a reason and an expiry time.

A permit's fields are signed with a key that is generated when this module loads and never leaves
the process. A permit that was built by hand, altered or deserialized from another process is
therefore rejected. A forked child has its parent's key, and may use the permits that it inherits.
"""

import dataclasses
import hmac
import os
from functools import reduce
from math import inf
from time import time
from typing import Any, NamedTuple, TypedDict, Unpack

from keyrail.catalog import COMMAND_SPECS, Access, CommandSpec
from keyrail.client.policy.policy import Policy
from keyrail.commands.base.custom import CUSTOM_COMMAND_USAGE, CustomCommand
from keyrail.commands.base.durations import Duration, to_seconds
from keyrail.commands.base.script import Function, Script
from keyrail.errors import ConfigError, PolicyError
from keyrail.serialization.text import describe_name, describe_text

_SIGNING_KEY = os.urandom(32)

CODE_PERMIT_NAMES: dict[CommandSpec, str] = {
    spec: "FCALL" if spec.name.startswith("FCALL") else "EVAL"
    for spec in COMMAND_SPECS.values()
    if spec.family == "scripting" and spec.keys
}
"""The commands that run a script or a function, each with the permit name that covers its forms."""


class LimitOverrides(TypedDict, total=False):
    """The fields of `Policy` that a permit can raise."""

    max_value_bytes: int
    max_command_bytes: int
    max_reply_bytes: int
    max_batch_commands: int
    max_block_seconds: float


@dataclasses.dataclass(frozen=True)
class Permit:
    """A signed, expiring exception to a policy, from `keyrail.permit`, for `db.with_permit`.

    Attributes:
        operations: The names of the commands, scripts and functions that it allows.
        budgets: The `Policy` limits that it raises, as (name, value) pairs.
        reason: Why it was issued.
        expires_at: The expiry time, in seconds since the Unix epoch.
    """

    operations: tuple[str, ...]
    budgets: tuple[tuple[str, float], ...]
    reason: str
    expires_at: float
    signature: bytes = dataclasses.field(repr=False)


def permit(
    *operations: str | CustomCommand | Script[Any] | Function[Any],
    reason: str,
    ttl: Duration,
    **budgets: Unpack[LimitOverrides],
) -> Permit:
    """Issue a permit for commands or sizes that a client's policy would refuse.

    A permit never overrides `allow_write`, `allow_prefixes` or the server's ACL. It is valid only
    in this process and its forks. It is logged, with its reason, to the logger "keyrail.permits".

    Args:
        *operations: Command names such as "SMEMBERS", and `CustomCommand`, `Script` or `Function`
            objects. "EVAL" allows every script, and "FCALL" every function.
        reason: Why the permit is needed.
        ttl: How long the permit is valid, in seconds or as a `timedelta`.
        **budgets: Higher values for `max_value_bytes`, `max_command_bytes`, `max_reply_bytes`,
            `max_batch_commands` or `max_block_seconds`.

    Returns:
        A `Permit` to pass to `Client.with_permit`.

    Raises:
        ConfigError: `reason` is empty, there is neither an operation nor a limit, or one of them
            is invalid.
        ArgumentError: `ttl` is not a positive, finite duration.

    Example:
        >>> export = keyrail.permit("SMEMBERS", reason="nightly export", ttl=600)
        >>> db.with_permit(export).raw("SMEMBERS", "tags")
        []
    """
    import logging  # slow to import, and most programs need no permit

    if not (isinstance(reason, str) and reason.strip()):
        raise ConfigError(f"reason must be a non-empty str (got {describe_text(reason)})")
    if not (operations or budgets):
        raise ConfigError("permit() requires at least one operation or limit")
    names = tuple(
        map(_get_permit_name, operations)
    )  # first: permit("VADD", keys=0) needs its error
    if unknown_limits := budgets.keys() - LimitOverrides.__annotations__.keys():
        valid_limits = ", ".join(LimitOverrides.__annotations__)
        raise ConfigError(f"unknown limit {min(unknown_limits)!r}; valid limits are {valid_limits}")
    Policy(**budgets)  # validates the values
    ttl_seconds = to_seconds(ttl)
    limits: tuple[tuple[str, Any], ...] = tuple(budgets.items())
    fields = names, limits, reason, time() + ttl_seconds
    description = ", ".join([*names, *(f"{name}={value}" for name, value in limits)])
    logging.getLogger("keyrail.permits").info("%s for %g s: %s", description, ttl_seconds, reason)
    return Permit(*fields, _sign_fields(fields))


def _get_permit_name(operation: object) -> str:
    if isinstance(operation, Script):
        return f"EVAL {operation.sha}"
    if isinstance(operation, Function):
        return f"FCALL {operation.name}"
    if isinstance(operation, CustomCommand):
        return operation.spec.permit_name
    spec = COMMAND_SPECS.get(operation.upper()) if isinstance(operation, str) else None
    if spec is None:
        raise ConfigError(
            'operations must be Scripts, Functions or command names such as "SMEMBERS" '
            f"(got {describe_name(operation)}). " + CUSTOM_COMMAND_USAGE
        )
    if spec.access is Access.NONE:
        raise ConfigError(f"the client does not offer {spec.name}, even with a permit")
    return CODE_PERMIT_NAMES.get(spec, spec.name)


def _sign_fields(fields: object) -> bytes:
    return hmac.digest(_SIGNING_KEY, ascii(fields).encode(), "sha256")


class Grants(NamedTuple):
    """The union of some verified permits. It expires when the earliest of them does."""

    operations: frozenset[str]
    budgets: tuple[tuple[str, float], ...]
    expires_at: float

    def merge(self, other_grants: "Grants") -> "Grants":
        expires_at = min(self.expires_at, other_grants.expires_at)
        return Grants(
            self.operations | other_grants.operations,
            self.budgets + other_grants.budgets,
            expires_at,
        )

    def apply_limit_overrides(self, policy: Policy) -> Policy:
        overrides: dict[str, Any] = {}
        for name, value in self.budgets:
            overrides[name] = max(value, overrides.get(name, getattr(policy, name)))
        return dataclasses.replace(policy, **overrides)


NO_GRANTS = Grants(frozenset(), (), inf)


def verify_permits(*permits: Permit) -> Grants:
    """Return the union of `permits`. Raise PolicyError if one is invalid or has expired."""
    return reduce(Grants.merge, map(_verify_permit, permits), NO_GRANTS)


def _verify_permit(candidate: Permit) -> Grants:
    if not isinstance(candidate, Permit):
        raise PolicyError(f"expected a Permit from keyrail.permit, not {type(candidate).__name__}")
    signature = _sign_fields(
        (candidate.operations, candidate.budgets, candidate.reason, candidate.expires_at)
    )
    if type(candidate.signature) is not bytes or not hmac.compare_digest(
        candidate.signature, signature
    ):
        raise PolicyError("this permit was altered, or not issued by this process")
    if time() >= candidate.expires_at:
        raise PolicyError(
            f"this permit has expired ({time() - candidate.expires_at:,.3f} seconds ago)"
        )
    return Grants(frozenset(candidate.operations), candidate.budgets, candidate.expires_at)
