"""Codecs, which convert the values of a typed key to bytes and back.

The declared type alone selects the codec: none infers a type from the data, and none uses pickle.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from keyrail.errors import ArgumentError, ConfigError, DecodeError
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint
from keyrail.serialization.inspection import defines_equality, get_type_name
from keyrail.serialization.integers import to_integer
from keyrail.serialization.json_format import create_json_format
from keyrail.signals import reraise_if_signalled

T = TypeVar("T")

Text = str | bytes | int | float
"""The types that can be written under a plain key. They are decoded as `str`."""

_JSON_ERRORS = (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError)


class Codec(Generic[T]):
    """A pair of functions that convert the values of a key, channel or cache region.

    Args:
        encode: Converts a value to str, bytes, int or float. It should raise ArgumentError for a
            value that it cannot encode.
        decode: Converts stored bytes to a value. It should raise DecodeError for invalid data.
    """

    __slots__ = (
        "decode",
        "decode_list",
        "decode_optional",
        "decode_optional_list",
        "encode",
        "is_built_in",
    )

    def __init__(self, encode: Callable[[T], Text], decode: Callable[[bytes], T]) -> None:
        self.encode = encode
        self.decode = decode
        self.is_built_in = decode in (bytes.decode, bytes, _decode_integer, _decode_float)
        """Whether decoding is certain to run no application code."""
        # Reply parsers, created here so that a command does not allocate one.
        self.decode_optional: Callable[[bytes | None], T | None] = lambda raw_value: (
            None if raw_value is None else decode(raw_value)
        )
        self.decode_list: Callable[[list[bytes] | None], list[T]] = lambda raw_values: list(
            map(decode, raw_values or ())
        )
        self.decode_optional_list: Callable[[list[bytes | None]], list[T | None]] = (
            lambda raw_values: [
                None if raw_value is None else decode(raw_value) for raw_value in raw_values
            ]
        )
        if decode is bytes:
            self.decode_list, self.decode_optional_list = _decode_bytes_list, _decode_bytes_list
        elif decode is bytes.decode:
            self.decode_optional, self.decode_list = _decode_optional_text, _decode_text_list


def _decode_optional_text(raw_value: bytes | None) -> Any:
    return None if raw_value is None else raw_value.decode()


def _decode_bytes_list(raw_values: list[Any] | None) -> list[Any]:
    return raw_values or []


def _decode_text_list(raw_values: list[Any] | None) -> list[Any]:
    if raw_values and type(raw_values[0]) is str:  # the reader has already decoded them
        return raw_values
    return list(map(bytes.decode, raw_values or ()))


def _make_decoder(load: Callable[[bytes], T], type_name: str) -> Callable[[bytes], T]:
    """Wrap `load` so that it raises DecodeError, with a message that omits the stored value."""

    def decode_value(raw_value: bytes) -> T:
        try:
            return load(raw_value)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            reraise_if_signalled(error)
        # Raised outside the handler, because the original error may quote the value.
        raise DecodeError(f"the stored value is not a valid {type_name}")

    return decode_value


attach_parse_hint(_decode_text_list, ParseHint(text=True))
_decode_integer, _decode_float = _make_decoder(int, "int"), _make_decoder(float, "float")

TEXT: Codec[Any] = Codec(lambda value: value, bytes.decode)
"""The codec of plain keys. The guard rejects any value that is not `Text`."""


@functools.lru_cache(maxsize=1024)
def get_codec(value_type: Any) -> Codec[Any]:
    """Return the codec for `value_type`: Redis's own format for scalars, and otherwise JSON."""
    if value_type is str:
        return Codec(_make_scalar_encoder(str), bytes.decode)
    if value_type is bytes:
        return Codec(_make_scalar_encoder(bytes), bytes)
    if value_type is int:
        return Codec(_make_scalar_encoder(int), _decode_integer)
    if value_type is float:
        return Codec(_make_scalar_encoder(float, int), _decode_float)
    return create_json_codec(value_type)


def create_json_codec(value_type: Any) -> Codec[Any]:
    """Return a JSON codec for dataclasses, msgspec Structs, Pydantic models and containers.

    Its encoder decodes the JSON again, and raises ArgumentError unless the copy equals the value.
    Raise ConfigError if `value_type` is not JSON-serializable.
    """
    type_name = get_type_name(value_type)
    if (json_format := create_json_format(value_type)) is None:
        raise ConfigError(
            f"{type_name} is not JSON-serializable: use a dataclass, a msgspec Struct, "
            "a Pydantic model or built-in types, or pass a keyrail.Codec"
        )
    encode_verified_json = json_format.encode_verified_json

    def encode_json(value: Any) -> bytes:
        if result := encode_verified_json(value, _is_equal_copy, _JSON_ERRORS):
            return result[0]
        raise ArgumentError(
            f"value of type {type(value).__name__} does not round-trip to an equal {type_name}; "
            "check that every field has its declared type"
        )

    return Codec(encode_json, _make_decoder(json_format.decode, type_name))


def _is_equal_copy(value: object, decoded_copy: object) -> bool:
    """Return whether `decoded_copy` equals `value`; without `__eq__`, compare only the types."""
    return decoded_copy == value or (
        type(decoded_copy) is type(value) and not defines_equality(type(value))
    )


def _make_scalar_encoder(*allowed_types: type) -> Callable[[Any], Text]:
    """Return an encoder that passes values of `allowed_types` through, and rejects any other."""

    def encode_scalar(value: Text) -> Text:
        if type(value) in allowed_types:
            return value
        if int in allowed_types and (integer := to_integer(value)) is not None:
            return integer
        if isinstance(value, allowed_types) and not isinstance(value, bool):  # such as a StrEnum
            return value
        raise ArgumentError(
            f"value must be {allowed_types[0].__name__} for this key, not {type(value).__name__}"
        )

    return encode_scalar
