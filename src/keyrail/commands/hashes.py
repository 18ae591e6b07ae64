"""Hashes. Field names are text, like key names; values are encoded with the key's codec."""

from collections.abc import Iterable, Mapping
from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import require_mapping, require_sample_size, to_list
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import (
    decode_field_pairs,
    make_field_parser,
    parse_names,
    parse_optional_name,
)
from keyrail.errors import ArgumentError

_HSET = COMMAND_SPECS["HSET"]


def hget(key: KeyOf[T], field: str) -> Command[T | None]:
    """Return the value of `field`, or None if it is missing."""
    return Command(COMMAND_SPECS["HGET"], (key, field), get_key_codec(key).decode_optional)


def hmget(key: KeyOf[T], fields: Iterable[str], *more: str) -> Command[list[T | None]]:
    """Return the value of each field in argument order, or None for a missing field."""
    field_names = [*to_list(fields), *more]
    if not field_names:
        return build_noop_command([])
    return Command(
        COMMAND_SPECS["HMGET"], (key, *field_names), get_key_codec(key).decode_optional_list
    )


def hgetall(key: KeyOf[T]) -> Command[dict[str, T]]:
    """Return all fields and their values."""
    return Command(COMMAND_SPECS["HGETALL"], (key,), make_field_parser(get_key_codec(key)))


def hset(
    key: KeyOf[T],
    field: str | None = None,
    value: T | None = None,
    mapping: Mapping[str, T] | None = None,
) -> Command[int]:
    """Store `field` and `value`, or all of `mapping`, and return the number of new fields."""
    if type(key) is str and mapping is None and field is not None and value is not None:
        return Command(_HSET, (key, field, value), int)
    encode = get_key_codec(key).encode
    args: list[Any] = [key]
    if field is not None and value is not None:
        args += field, encode(value)
    elif field is not None or value is not None or mapping is None:
        raise ArgumentError("either field and value, or mapping, is required")
    if mapping is not None:
        for field_name, field_value in require_mapping(
            mapping, "mapping", "fields to values"
        ).items():
            args += field_name, encode(field_value)
    return Command(_HSET, args, int) if len(args) > 1 else build_noop_command(0)


def hsetnx(key: KeyOf[T], field: str, value: T) -> Command[bool]:
    """Store `field` only if it does not exist, and return whether it was stored."""
    return Command(COMMAND_SPECS["HSETNX"], (key, field, get_key_codec(key).encode(value)), bool)


def hdel(key: AnyKey, *fields: str) -> Command[int]:
    """Delete `fields`, and return the number that existed."""
    return Command(COMMAND_SPECS["HDEL"], (key, *fields), int) if fields else build_noop_command(0)


def hexists(key: AnyKey, field: str) -> Command[bool]:
    """Return whether `field` exists."""
    return Command(COMMAND_SPECS["HEXISTS"], (key, field), bool)


def hlen(key: AnyKey) -> Command[int]:
    """Return the number of fields."""
    return Command(COMMAND_SPECS["HLEN"], (key,), int)


def hkeys(key: AnyKey) -> Command[list[str]]:
    """Return all field names."""
    return Command(COMMAND_SPECS["HKEYS"], (key,), parse_names)


def hvals(key: KeyOf[T]) -> Command[list[T]]:
    """Return all values."""
    return Command(COMMAND_SPECS["HVALS"], (key,), get_key_codec(key).decode_list)


def hincrby(key: AnyKey, field: str, amount: int = 1) -> Command[int]:
    """Add `amount` to an integer field, which defaults to 0, and return the new value."""
    return Command(COMMAND_SPECS["HINCRBY"], (key, field, amount), int)


def hincrbyfloat(key: AnyKey, field: str, amount: float) -> Command[float]:
    """Add `amount` to a floating-point field, which defaults to 0, and return the new value."""
    return Command(COMMAND_SPECS["HINCRBYFLOAT"], (key, field, amount), float)


def hstrlen(key: AnyKey, field: str) -> Command[int]:
    """Return the length of the field's value in bytes, or 0 if the field is missing."""
    return Command(COMMAND_SPECS["HSTRLEN"], (key, field), int)


def hrandfield(key: AnyKey) -> Command[str | None]:
    """Return a random field name, or None if the hash is empty."""
    return Command(COMMAND_SPECS["HRANDFIELD"], (key,), parse_optional_name)


def hrandfield_many(key: AnyKey, count: int) -> Command[list[str]]:
    """Return up to `count` distinct random field names. A negative `count` allows duplicates."""
    return Command(COMMAND_SPECS["HRANDFIELD"], (key, require_sample_size(count)), parse_names)


def hrandfield_with_values(key: KeyOf[T], count: int) -> Command[list[tuple[str, T]]]:
    """Return random (field, value) pairs. `count` has the same meaning as in `hrandfield_many`."""
    args, codec = (key, require_sample_size(count), "WITHVALUES"), get_key_codec(key)
    return Command(
        COMMAND_SPECS["HRANDFIELD"], args, lambda reply: list(decode_field_pairs(codec, reply))
    )
