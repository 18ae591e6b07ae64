"""Expiry of individual hash fields. Each result has one item per field, in argument order."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_exclusive_flags, prefix_with_count
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.durations import (
    AbsoluteTime,
    Duration,
    Millis,
    encode_expiry,
    require_milliseconds,
    require_timestamp_ms,
    to_milliseconds,
    to_timestamp_ms,
)
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import parse_integers
from keyrail.commands.hashes import hset


def hexpire(
    key: AnyKey,
    ttl: Duration,
    *fields: str,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[list[int]]:
    """Set the TTL of `fields`, and return one status code per field.

    The code is 1 if the TTL was set, 0 if the condition is not met, or -2 if the field is missing.
    The conditions are `nx` (the field has no TTL), `xx` (it has one), `gt` and `lt` (the new TTL is
    greater or less than the current one).
    """
    conditions = encode_exclusive_flags(nx=nx, xx=xx, gt=gt, lt=lt)
    return _build_field_command("HPEXPIRE", key, fields, to_milliseconds(ttl), *conditions)


def hpexpire(
    key: AnyKey,
    ttl_ms: Millis,
    *fields: str,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[list[int]]:
    """Set the TTL of `fields` in milliseconds. The results are those of `hexpire`."""
    conditions = encode_exclusive_flags(nx=nx, xx=xx, gt=gt, lt=lt)
    return _build_field_command(
        "HPEXPIRE", key, fields, require_milliseconds(ttl_ms, "ttl_ms"), *conditions
    )


def hexpireat(
    key: AnyKey,
    when: AbsoluteTime,
    *fields: str,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[list[int]]:
    """Expire `fields` at `when`, as `hexpire` does. A past time deletes a field and returns 2."""
    conditions = encode_exclusive_flags(nx=nx, xx=xx, gt=gt, lt=lt)
    return _build_field_command(
        "HPEXPIREAT", key, fields, to_timestamp_ms(when, "when"), *conditions
    )


def hpexpireat(
    key: AnyKey,
    when: int | datetime,
    *fields: str,
    nx: bool = False,
    xx: bool = False,
    gt: bool = False,
    lt: bool = False,
) -> Command[list[int]]:
    """Expire `fields` at `when`, in Unix milliseconds. The results are those of `hexpireat`."""
    conditions = encode_exclusive_flags(nx=nx, xx=xx, gt=gt, lt=lt)
    return _build_field_command(
        "HPEXPIREAT", key, fields, require_timestamp_ms(when, "when"), *conditions
    )


def hpersist(key: AnyKey, *fields: str) -> Command[list[int]]:
    """Remove the TTL of `fields`, and return one status code per field.

    The code is 1 if the TTL was removed, -1 if the field had none, or -2 if the field is missing.
    """
    return _build_field_command("HPERSIST", key, fields)


def httl(key: AnyKey, *fields: str) -> Command[list[int]]:
    """Return each field's remaining TTL in seconds, -1 if it has none, or -2 if it is missing."""
    return _build_field_command("HTTL", key, fields)


def hpttl(key: AnyKey, *fields: str) -> Command[list[int]]:
    """Return each field's remaining TTL in milliseconds, or -1 or -2 as `httl` does."""
    return _build_field_command("HPTTL", key, fields)


def hexpiretime(key: AnyKey, *fields: str) -> Command[list[int]]:
    """Return each field's expiry time in Unix seconds, or -1 or -2 as `httl` does."""
    return _build_field_command("HEXPIRETIME", key, fields)


def hpexpiretime(key: AnyKey, *fields: str) -> Command[list[int]]:
    """Return each field's expiry time in Unix milliseconds, or -1 or -2 as `httl` does."""
    return _build_field_command("HPEXPIRETIME", key, fields)


def _build_field_command(
    command_name: str, key: AnyKey, fields: Sequence[str], *args: object
) -> Command[list[int]]:
    if not fields:
        return build_noop_command([])
    return Command(
        COMMAND_SPECS[command_name],
        (key, *args, "FIELDS", *prefix_with_count(fields)),
        parse_integers,
    )


def hgetdel(key: KeyOf[T], *fields: str) -> Command[list[T | None]]:
    """Delete `fields`, and return the value of each, or None for a missing field."""
    args = (key, "FIELDS", *prefix_with_count(fields))
    if not fields:
        return build_noop_command([])
    return Command(COMMAND_SPECS["HGETDEL"], args, get_key_codec(key).decode_optional_list)


def hgetex(
    key: KeyOf[T],
    *fields: str,
    ttl: Duration | None = None,
    persist: bool = False,
    ex: Duration | None = None,
    px: Millis | None = None,
    exat: AbsoluteTime | None = None,
    pxat: int | datetime | None = None,
) -> Command[list[T | None]]:
    """Return each field's value or None, and set its TTL, or remove the TTL with `persist`."""
    args = (
        key,
        *encode_expiry(ttl, ex, px, exat, pxat, persist=persist),
        "FIELDS",
        *prefix_with_count(fields),
    )
    if not fields:
        return build_noop_command([])
    return Command(COMMAND_SPECS["HGETEX"], args, get_key_codec(key).decode_optional_list)


def hsetex(
    key: KeyOf[T],
    field: str | None = None,
    value: T | None = None,
    mapping: Mapping[str, T] | None = None,
    *,
    ttl: Duration | None = None,
    fnx: bool = False,
    fxx: bool = False,
    keepttl: bool = False,
    ex: Duration | None = None,
    px: Millis | None = None,
    exat: AbsoluteTime | None = None,
    pxat: int | datetime | None = None,
) -> Command[bool]:
    """Store fields with a TTL, and return False if the condition is not met.

    `fnx` requires that none of the fields exists, and `fxx` that all of them exist.
    """
    items = hset(key, field, value, mapping).args[1:]
    options = (
        *encode_exclusive_flags(fnx=fnx, fxx=fxx),
        *encode_expiry(ttl, ex, px, exat, pxat, keepttl=keepttl),
    )
    args = (key, *options, "FIELDS", len(items) // 2, *items)
    return Command(COMMAND_SPECS["HSETEX"], args, bool) if items else build_noop_command(True)
