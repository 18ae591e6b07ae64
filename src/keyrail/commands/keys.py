"""Operations on keys of any type, including expiry."""

from datetime import datetime
from typing import Any

from msgspec import UNSET

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import PEXPIRE_CONDITION, PEXPIREAT_CONDITION
from keyrail.commands.base.arguments import encode_flags
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.conditions import build_ifeq_command, encode_expected_value
from keyrail.commands.base.durations import (
    AbsoluteTime,
    Duration,
    Millis,
    require_milliseconds,
    require_timestamp_ms,
    to_milliseconds,
    to_timestamp_ms,
)
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.replies import parse_ok
from keyrail.errors import ArgumentError


def delete(*keys: AnyKey, ifeq: Any = UNSET) -> Command[int]:
    """Delete `keys` and return how many existed. With `ifeq`, delete one key only if it matches."""
    if ifeq is UNSET:
        return Command(COMMAND_SPECS["DEL"], keys, int) if keys else build_noop_command(0)
    if len(keys) != 1:
        raise ArgumentError(f"delete with ifeq requires exactly one key, not {len(keys)}")
    return build_ifeq_command(keys[0], encode_expected_value(keys[0], ifeq), (), int)


def unlink(*keys: AnyKey) -> Command[int]:
    """Delete `keys` as `delete` does, but let the server free the memory in the background."""
    return Command(COMMAND_SPECS["UNLINK"], keys, int) if keys else build_noop_command(0)


def exists(*keys: AnyKey) -> Command[int]:
    """Return the number of `keys` that exist."""
    return Command(COMMAND_SPECS["EXISTS"], keys, int) if keys else build_noop_command(0)


def type(key: AnyKey) -> Command[str]:
    """Return the key's type, such as "string" or "hash", or "none" if it does not exist."""
    return Command(COMMAND_SPECS["TYPE"], (key,), bytes.decode)


def touch(*keys: AnyKey) -> Command[int]:
    """Update the last access time of `keys`, and return the number that exist."""
    return Command(COMMAND_SPECS["TOUCH"], keys, int) if keys else build_noop_command(0)


def rename(src: AnyKey, dst: AnyKey) -> Command[bool]:
    """Rename `src` to `dst`, overwriting `dst`. Raise ServerError if `src` does not exist."""
    return Command(COMMAND_SPECS["RENAME"], (src, dst), parse_ok)


def renamenx(src: AnyKey, dst: AnyKey) -> Command[bool]:
    """Rename `src` to `dst` unless `dst` exists, and return whether it was renamed."""
    return Command(COMMAND_SPECS["RENAMENX"], (src, dst), bool)


def copy(source: AnyKey, destination: AnyKey, *, replace: bool = False) -> Command[bool]:
    """Copy a key. Return False if `source` is missing or `destination` exists without `replace`."""
    return Command(
        COMMAND_SPECS["COPY"], (source, destination, *encode_flags(replace=replace)), bool
    )


def expire(
    key: AnyKey,
    ttl: Duration,
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[bool]:
    """Set the key's TTL. Return False if the key does not exist or the condition is not met.

    The conditions are `nx` (the key has no TTL), `xx` (it has one), `gt` and `lt` (the new TTL is
    greater or less than the current one).
    """
    if not (nx or xx or gt or lt):
        return Command(COMMAND_SPECS["PEXPIRE"], (key, to_milliseconds(ttl)), bool)
    conditions = _encode_conditions(nx, xx, gt, lt)
    return Command(PEXPIRE_CONDITION, (key, to_milliseconds(ttl), *conditions), bool)


def _encode_conditions(nx: bool, xx: bool, gt: bool, lt: bool) -> list[str]:
    if (nx and (xx or gt or lt)) or (gt and lt):
        raise ArgumentError(
            "nx cannot be combined with xx, gt or lt, nor gt with lt"
            f" (got {nx=}, {xx=}, {gt=}, {lt=})"
        )
    return encode_flags(nx=nx, xx=xx, gt=gt, lt=lt)


def expireat(
    key: AnyKey,
    when: AbsoluteTime,
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[bool]:
    """Expire the key at `when`, with the options of `expire`. A past time deletes the key."""
    return pexpireat(key, to_timestamp_ms(when, "when"), nx=nx, xx=xx, gt=gt, lt=lt)


def pexpire(
    key: AnyKey,
    ttl_ms: Millis,
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[bool]:
    """Set the key's TTL in milliseconds, with the options and result of `expire`."""
    return expire(key, require_milliseconds(ttl_ms, "ttl_ms") / 1000, nx=nx, xx=xx, gt=gt, lt=lt)


def pexpireat(
    key: AnyKey,
    when: int | datetime,
    *,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[bool]:
    """Expire the key at `when`, in Unix milliseconds, with the options and result of `expire`."""
    conditions = _encode_conditions(nx, xx, gt, lt)
    spec = PEXPIREAT_CONDITION if conditions else COMMAND_SPECS["PEXPIREAT"]
    return Command(spec, (key, require_timestamp_ms(when, "when"), *conditions), bool)


def persist(key: AnyKey) -> Command[bool]:
    """Remove the key's TTL, and return whether it had one."""
    return Command(COMMAND_SPECS["PERSIST"], (key,), bool)


def ttl(key: AnyKey) -> Command[int]:
    """Return the remaining TTL in seconds, -1 if the key has none, or -2 if it does not exist."""
    return Command(COMMAND_SPECS["TTL"], (key,), int)


def pttl(key: AnyKey) -> Command[int]:
    """Return the remaining TTL in milliseconds, or -1 or -2 as `ttl` does."""
    return Command(COMMAND_SPECS["PTTL"], (key,), int)


def expiretime(key: AnyKey) -> Command[int]:
    """Return the key's expiry time in Unix seconds, or -1 or -2 as `ttl` does."""
    return Command(COMMAND_SPECS["EXPIRETIME"], (key,), int)


def pexpiretime(key: AnyKey) -> Command[int]:
    """Return the key's expiry time in Unix milliseconds, or -1 or -2 as `ttl` does."""
    return Command(COMMAND_SPECS["PEXPIRETIME"], (key,), int)
