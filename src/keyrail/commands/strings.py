"""Strings and counters."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from msgspec import UNSET, UnsetType

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import SET_NX_GET
from keyrail.commands.base.arguments import encode_exclusive_flags, require_mapping, to_list
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.conditions import build_ifeq_command, encode_expected_value
from keyrail.commands.base.durations import (
    AbsoluteTime,
    Duration,
    Millis,
    encode_expiry,
    require_milliseconds,
    to_milliseconds,
    to_seconds,
)
from keyrail.commands.base.key import AnyKey, KeyOf, T, TypedKey, get_key_codec
from keyrail.commands.base.replies import parse_ok
from keyrail.commands.base.value_size import limit_value_size, require_offset
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import TEXT

_GET, _SET = COMMAND_SPECS["GET"], COMMAND_SPECS["SET"]


def get(key: KeyOf[T]) -> Command[T | None]:
    """Return the key's value, or None if the key does not exist."""
    return Command(_GET, (key,), (TEXT if type(key) is str else get_key_codec(key)).decode_optional)


def set(
    key: KeyOf[T],
    value: T,
    ttl: Duration | None = None,
    *,
    nx: bool = False,
    xx: bool = False,
    keepttl: bool = False,
    ex: Duration | None = None,
    px: Millis | None = None,
    exat: AbsoluteTime | None = None,
    pxat: int | datetime | None = None,
    ifeq: T | UnsetType = UNSET,
) -> Command[bool]:
    """Store `value`. Return False if the condition `nx`, `xx` or `ifeq` is not met.

    Args:
        key: The key.
        value: The value, which a typed key encodes with its codec.
        ttl: The TTL, in seconds or as a timedelta.
        nx: Store only if the key does not exist.
        xx: Store only if the key exists.
        keepttl: Keep the key's current TTL.
        ex: A synonym of `ttl`.
        px: The TTL in milliseconds.
        exat: The expiry time, in Unix seconds or as an aware datetime.
        pxat: The expiry time, in Unix milliseconds or as an aware datetime.
        ifeq: Store only if the key currently has this value.

    Raises:
        ArgumentError: If several conditions or several expiry options are combined.
    """
    if ifeq is not UNSET:
        encode_exclusive_flags(ifeq=True, nx=nx, xx=xx)
        expected_value = encode_expected_value(key, ifeq)
        unconditional_command = set(
            key, value, ttl, keepttl=keepttl, ex=ex, px=px, exat=exat, pxat=pxat
        )
        return build_ifeq_command(key, expected_value, unconditional_command.args[1:], bool)
    if ex is None and px is None and exat is None and pxat is None and not keepttl:
        if ttl is None and not nx and not xx and type(key) is str:
            return Command(_SET, (key, value), parse_ok)
        expiry_args: list[str | int] = [] if ttl is None else ["PX", to_milliseconds(ttl)]
    elif ttl is None and px is None and exat is None and pxat is None and not keepttl:
        return set(key, value, ex, nx=nx, xx=xx)
    else:
        expiry_args = encode_expiry(ttl, ex, px, exat, pxat, keepttl=keepttl)
    args: list[Any] = [key, value, *expiry_args]
    if type(key) is TypedKey:
        args[:2] = key if keepttl else key.name, key.codec.encode(value)
        if key.ttl_ms and not expiry_args:  # SET applies the family's TTL itself
            args += "PX", key.ttl_ms
    if nx or xx:
        args += encode_exclusive_flags(nx=nx, xx=xx)
    return Command(_SET, args, parse_ok)


def getset(
    key: KeyOf[T],
    value: T,
    ttl: Duration | None = None,
    *,
    nx: bool = False,
    xx: bool = False,
    keepttl: bool = False,
) -> Command[T | None]:
    """Store `value` as `set` does, and return the previous value, or None if there was none."""
    command = set(key, value, ttl, nx=nx, xx=xx, keepttl=keepttl)
    return Command(
        SET_NX_GET if nx else _SET, [*command.args, "GET"], get_key_codec(key).decode_optional
    )


def setnx(key: KeyOf[T], value: T) -> Command[bool]:
    """Store `value` only if the key does not exist, and return whether it was stored."""
    return set(key, value, nx=True)


def setex(key: KeyOf[T], ttl: Duration, value: T) -> Command[bool]:
    """Store `value` with a TTL of `ttl` seconds."""
    return set(key, value, to_seconds(ttl))


def psetex(key: KeyOf[T], ttl_ms: Millis, value: T) -> Command[bool]:
    """Store `value` with a TTL of `ttl_ms` milliseconds."""
    return set(key, value, px=require_milliseconds(ttl_ms, "ttl_ms"))


def getdel(key: KeyOf[T]) -> Command[T | None]:
    """Delete the key, and return its value, or None if it did not exist."""
    return Command(COMMAND_SPECS["GETDEL"], (key,), get_key_codec(key).decode_optional)


def getex(
    key: KeyOf[T],
    ttl: Duration | None = None,
    *,
    persist: bool = False,
    ex: Duration | None = None,
    px: Millis | None = None,
    exat: AbsoluteTime | None = None,
    pxat: int | datetime | None = None,
) -> Command[T | None]:
    """Return the key's value or None, and set its TTL, or remove the TTL with `persist`."""
    expiry_args = encode_expiry(ttl, ex, px, exat, pxat, persist=persist)
    return Command(COMMAND_SPECS["GETEX"], (key, *expiry_args), get_key_codec(key).decode_optional)


def mget(keys: KeyOf[T] | Iterable[KeyOf[T]], *more: KeyOf[T]) -> Command[list[T | None]]:
    """Return the value of each key in argument order, or None for a missing key."""
    key_list = to_list(keys)
    key_list += more
    if not key_list:
        return build_noop_command([])
    if TypedKey not in map(type, key_list):
        return Command(COMMAND_SPECS["MGET"], key_list, TEXT.decode_optional_list)
    codecs = list(map(get_key_codec, key_list))
    if codecs.count(codecs[0]) == len(codecs):
        return Command(COMMAND_SPECS["MGET"], key_list, codecs[0].decode_optional_list)

    def parse_values(reply: list[bytes | None]) -> list[T | None]:
        return [
            codec.decode_optional(raw_value) for codec, raw_value in zip(codecs, reply, strict=True)
        ]

    return Command(COMMAND_SPECS["MGET"], key_list, parse_values)


def mset(mapping: Mapping[KeyOf[T], T]) -> Command[bool]:
    """Store every key and value of `mapping`."""
    args = _encode_mapping(mapping)
    return Command(COMMAND_SPECS["MSET"], args, parse_ok) if args else build_noop_command(True)


def msetnx(mapping: Mapping[KeyOf[T], T]) -> Command[bool]:
    """Store `mapping` only if none of its keys exists, and return whether it was stored."""
    args = _encode_mapping(mapping)
    return Command(COMMAND_SPECS["MSETNX"], args, bool) if args else build_noop_command(True)


def _encode_mapping(mapping: Mapping[KeyOf[T], T]) -> list[Any]:
    items = require_mapping(mapping, "mapping", "keys to values").items()
    return [part for key, value in items for part in (key, get_key_codec(key).encode(value))]


def incr(key: AnyKey, amount: int = 1) -> Command[int]:
    """Add `amount` to a counter, which defaults to 0, and return the new value."""
    if amount == 1:
        return Command(COMMAND_SPECS["INCR"], (key,), int)
    return Command(COMMAND_SPECS["INCRBY"], (key, amount), int)


def decr(key: AnyKey, amount: int = 1) -> Command[int]:
    """Subtract `amount` from a counter, which defaults to 0, and return the new value."""
    if amount == 1:
        return Command(COMMAND_SPECS["DECR"], (key,), int)
    return Command(COMMAND_SPECS["DECRBY"], (key, amount), int)


def incrby(key: AnyKey, amount: int = 1) -> Command[int]:
    """Add `amount` to a counter and return the new value. This is a synonym of `incr`."""
    return incr(key, amount)


def decrby(key: AnyKey, amount: int = 1) -> Command[int]:
    """Subtract `amount` from a counter and return the new value. This is a synonym of `decr`."""
    return decr(key, amount)


def incrbyfloat(key: AnyKey, amount: float) -> Command[float]:
    """Add `amount` to a floating-point counter, which defaults to 0, and return the new value."""
    return Command(COMMAND_SPECS["INCRBYFLOAT"], (key, amount), float)


def append(key: AnyKey, value: str | bytes) -> Command[int]:
    """Append `value` to the string, and return the new length in bytes."""
    return Command(COMMAND_SPECS["APPEND"], (key, value), int)


def strlen(key: AnyKey) -> Command[int]:
    """Return the length of the value in bytes, or 0 if the key does not exist."""
    return Command(COMMAND_SPECS["STRLEN"], (key,), int)


def getrange(key: KeyOf[T], start: int, end: int) -> Command[T]:
    """Return the bytes from offset `start` to `end` inclusive, decoded with the key's codec."""
    return Command(COMMAND_SPECS["GETRANGE"], (key, start, end), get_key_codec(key).decode)


def setrange(key: AnyKey, offset: int, value: str | bytes) -> Command[int]:
    """Write `value` at byte `offset`, padding with zeros, and return the new length in bytes."""
    if not isinstance(value, str | bytes):
        raise ArgumentError(f"value must be str or bytes, not {type(value).__name__}")
    size_bytes = len(value.encode(errors="replace") if isinstance(value, str) else value)
    return limit_value_size(
        Command(COMMAND_SPECS["SETRANGE"], (key, offset, value), int),
        require_offset(offset) + size_bytes,
    )
