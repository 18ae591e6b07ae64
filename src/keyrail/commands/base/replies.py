"""Reply parsers that return the same result under RESP2 and RESP3."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

from keyrail.commands.base.scope import decode_name
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint
from keyrail.serialization.codecs import TEXT, Codec

T = TypeVar("T")
ParserFactory = TypeVar("ParserFactory", bound=Callable[..., Any])


def cache_per_codec(make_parser: ParserFactory) -> ParserFactory:
    """Memoize `make_parser`, so that a command does not allocate a parser on every call."""
    return cast(ParserFactory, lru_cache(maxsize=1024)(make_parser))


def parse_ok(reply: object) -> bool:
    """Return True for OK, and False for the null reply of a condition that was not met."""
    return reply is not None


def parse_optional_int(reply: int | None) -> int | None:
    return reply


def parse_optional_float(reply: bytes | float | None) -> float | None:
    return None if reply is None else float(reply)


def parse_integers(reply: list[int]) -> list[int]:
    return reply


def iterate_pairs(reply: dict[Any, Any] | list[Any]) -> Iterable[tuple[Any, Any]]:
    """Return the items of a map reply, which RESP2 sends as a flat array."""
    return reply.items() if isinstance(reply, dict) else zip(reply[::2], reply[1::2], strict=True)


def split_columns(reply: dict[Any, Any] | list[Any]) -> tuple[list[Any], list[Any]]:
    """Split the pairs in `reply` into a column of first elements and one of second elements.

    `reply` is a map, an array of pairs, or a flat array.
    """
    if isinstance(reply, dict):
        return list(reply), list(reply.values())
    if reply and type(reply[0]) is list:
        return [pair[0] for pair in reply], [pair[1] for pair in reply]
    return reply[::2], reply[1::2]


def parse_names(reply: list[Any]) -> list[str]:
    """Decode key or field names as `decode_name` does."""
    try:
        return TEXT.decode_list(reply)
    except UnicodeDecodeError:
        return list(map(decode_name, reply))


attach_parse_hint(parse_names, ParseHint(text=True))


def parse_optional_name(reply: bytes | None) -> str | None:
    return None if reply is None else decode_name(reply)


def decode_field_pairs(codec: Codec[T], reply: Any) -> Iterable[tuple[str, T]]:
    """Return (field name, decoded value) pairs."""
    fields, values = split_columns(reply)
    return zip(parse_names(fields), codec.decode_list(values), strict=True)


@cache_per_codec
def make_field_parser(codec: Codec[T]) -> Callable[[Any], dict[str, T]]:
    """Return a parser that converts a reply to a dict of field names and decoded values."""
    decode = codec.decode

    def parse_field_values(reply: Any) -> dict[str, T]:
        if type(reply) is dict:
            try:
                return {field.decode(): decode(value) for field, value in reply.items()}
            except UnicodeDecodeError:
                pass  # the slow path accepts any field name, and raises again for a value
        return dict(decode_field_pairs(codec, reply))

    parse_items = partial(decode_field_pairs, codec) if codec.is_built_in else None
    return attach_parse_hint(
        parse_field_values, ParseHint(decode is bytes.decode, parse_items, keyed=True)
    )


@cache_per_codec
def make_scored_parser(codec: Codec[T]) -> Callable[[list[Any]], list[tuple[T, float]]]:
    """Return a parser that converts a reply to a list of (decoded member, score) pairs."""
    is_text = codec.decode is bytes.decode
    decoded_type = str if is_text else bytes if codec.decode is bytes else None

    def parse_scored_members(reply: list[Any]) -> list[tuple[T, float]]:
        first_item = reply[0] if reply else None
        if (
            type(first_item) is list
            and type(first_item[0]) is decoded_type
            and type(first_item[1]) is float
        ):
            return list(map(tuple, reply))
        members, scores = split_columns(reply)
        return list(zip(codec.decode_list(members), map(float, scores), strict=True))

    return attach_parse_hint(
        parse_scored_members,
        ParseHint(is_text, parse_scored_members if codec.is_built_in else None),
    )
