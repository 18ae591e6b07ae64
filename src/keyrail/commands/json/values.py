"""Conversion of values to and from JSON text. Values that the server would alter are rejected."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from keyrail.commands.base.key import AnyKey, TypedKey
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import Codec, Text, create_json_codec

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_BINARY_TYPES = (bytes, bytearray, memoryview)
_STRING_CODEC = create_json_codec(str)

load_json: Callable[[bytes], Any] = msgspec.json.Decoder().decode


def dump_json(value: object) -> bytes:
    """Encode `value` as JSON, or raise ArgumentError if JSON cannot represent it exactly."""
    try:
        text = msgspec.json.encode(value)
        if load_json(text) != value:  # tuples and dataclasses are fine; NaN and bytes are not
            json.dumps(msgspec.to_builtins(value, builtin_types=_BINARY_TYPES), allow_nan=False)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        pass  # their messages may quote the value
    else:
        return _reject_large_integers(text)
    raise ArgumentError(
        f"value of type {type(value).__name__} is not JSON-serializable: it is or contains bytes, "
        "NaN, infinity, invalid Unicode or an unsupported type"
    )


_UNTYPED_CODEC: Codec[Any] = Codec(dump_json, load_json)


def get_document_codec(key: AnyKey) -> Codec[Any]:
    """Return the codec for the whole document stored under `key`."""
    if type(key) is not TypedKey:
        return _UNTYPED_CODEC
    return _STRING_CODEC if key.codec.decode is bytes.decode else key.codec


def dump_json_at_path(key: AnyKey, path: str, value: object) -> Text:
    """Encode `value` for `path`. A whole document is encoded with the codec of a typed `key`."""
    if type(key) is not TypedKey or path != "$":
        return dump_json(value)
    text = get_document_codec(key).encode(value)
    return _reject_large_integers(text if isinstance(text, bytes) else str(text).encode())


def get_single_match(matches: list[Any] | None) -> Any:
    """Return the result for a path that matches at most one value, or None if it matched none."""
    return matches[0] if matches else None


def parse_single_match(reply: bytes | list[Any] | None) -> Any:
    """Return `get_single_match` of a reply that may be JSON text."""
    return get_single_match(load_json(reply) if isinstance(reply, bytes) else reply)


def _reject_large_integers(text: bytes) -> bytes:
    """Return `text`, or raise ArgumentError if it contains an integer beyond 64 bits."""
    if _LONG_NUMBER in text.translate(_DIGITS_TO_ZERO):
        try:
            json.loads(text, parse_int=_require_64_bits)
        except (json.JSONDecodeError, UnicodeError, RecursionError):
            pass  # the server rejects invalid JSON itself
    return text


def _require_64_bits(digits: str) -> None:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
        raise ArgumentError(
            "a JSON integer must fit in 64 bits, or the server rounds it; store it as str"
            f" (got {len(digits.lstrip('-'))} digits)"
        )
