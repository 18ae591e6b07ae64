"""The default serializers. A payload is a CRC-32 and then a body, and is never a pickle."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any
from zlib import crc32

from keyrail.errors import ArgumentError, ConfigError, DecodeError
from keyrail.serialization.adapters import get_adapter
from keyrail.serialization.builtin_types import BUILTIN_CONVERSIONS, UnsupportedValueError
from keyrail.serialization.class_registry import ClassRegistry, ScopeProvider
from keyrail.serialization.equality import StrictComparator
from keyrail.serialization.inspection import (
    computes_state_when_decoded,
    get_full_name,
    is_class,
    uses_pydantic,
)
from keyrail.serialization.json_format import (
    UNTYPED_JSON,
    create_json_format,
    remove_msgspec_caches,
)
from keyrail.serialization.legacy_format import LegacyFormat
from keyrail.serialization.library_types import requires_pickle
from keyrail.serialization.tagged_format import MARKER, TaggedFormat
from keyrail.serialization.type_graph import TypeGraph, compute_fingerprint
from keyrail.serialization.typed_copy import compile_copier
from keyrail.signals import reraise_if_signalled

# JSON that passed the strict comparison starts with a space, which keyrail 0.2 skips.
_JSON_MARKER = b" "
_JSON_BYTE, _TAGGED_BYTE = _JSON_MARKER[0], MARKER[0]
_MAX_JSON_FAILURES = 2
_JSON_RETRY_INTERVAL = 32
_PICKLE_REMEDY = (
    "Pass pickle=True and a secret to Cache(), return plain data, or use a keyrail.Codec"
)


class SafeSerializer:
    """Serializes a value as JSON of `value_type` if it round-trips, else in the tagged format.

    Entries of another `version` are incompatible. `get_scope` returns the variables whose classes a
    payload may reference in addition to those within `value_type`.
    """

    def __init__(self, value_type: Any, version: object, get_scope: ScopeProvider = dict) -> None:
        self._graph = graph = TypeGraph()
        self.schema = compute_fingerprint(version, graph.describe(value_type))
        json = create_json_format(value_type, graph)
        self._value_type, self._has_typed_json = value_type, json is not None
        self._json = json or UNTYPED_JSON
        self._decode_json = self._json.decode
        self._comparator = StrictComparator(
            may_contain_bytes=not graph.classes.isdisjoint((bytes, bytearray, memoryview))
        )
        registry = ClassRegistry(graph, get_scope)
        self._tagged = TaggedFormat(registry)
        self._legacy = LegacyFormat(self._json, graph, registry)
        # Such code can compute a different state on a later hit, for example from the date.
        self._prefers_tagged = any(map(computes_state_when_decoded, graph.classes))
        self._tagged_count = 0
        """The number of consecutive values that were not written as JSON."""

    def check_declared_type(self) -> None:
        """Raise ConfigError if the declared type is a class that cannot be stored.

        Type arguments are not checked: a value of `dict | Response` may be serializable.
        """
        cls: Any = self._value_type
        if is_class(cls) and (
            requires_pickle(cls) or (not self._has_typed_json and _is_opaque_class(cls))
        ):
            raise ConfigError(f"{get_full_name(cls)} cannot be serialized safely. {_PICKLE_REMEDY}")

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        """Return the payload and what it decodes to, a copy of `value`. Raises ArgumentError."""
        # A JSON attempt that fails doubles the cost, and a function's values tend to be alike.
        if self._prefers_tagged or self._tagged_count % _JSON_RETRY_INTERVAL >= _MAX_JSON_FAILURES:
            with suppress(ArgumentError):
                return self._dump_tagged(value)
        return self.dump_json(value) or self._dump_tagged(value)

    def load(self, payload: bytes, name: str) -> Any:
        body = payload[4:]
        if not payload.startswith(crc32(body).to_bytes(4)):
            raise DecodeError(
                f"the entry's checksum does not match (payload of {len(payload):,} bytes)"
            )
        if (marker := body[0]) == _JSON_BYTE:
            return self._decode_json(body)
        return self._tagged.decode(body) if marker == _TAGGED_BYTE else self._legacy.decode(body)

    @staticmethod
    def is_json_payload(payload: bytes) -> bool:
        """Return whether `payload` is a result of `dump_json`."""
        return payload.startswith(_JSON_MARKER, 4)

    def dump_json(self, value: object) -> tuple[bytes, Any] | None:
        """Return the result of `dump`, or None unless JSON restores `value` exactly."""
        if type(value) is bytes:  # base64 would make it a third larger
            return None
        result = self._encode_matching_value(value) or self._json.encode_verified_json(
            value, self._comparator.is_equal
        )
        if result is None:
            return None
        text, copy = result
        self._tagged_count = 0
        return _add_checksum(_JSON_MARKER + text), copy

    def _encode_matching_value(self, value: object) -> tuple[bytes, Any] | None:
        """Return the JSON and a copy of `value`, or None unless it matches the declared type."""
        if self._copy_value is None:
            return None
        try:
            copy = self._copy_value(value)
            return self._json.encode(copy), copy  # another thread may change `value` meanwhile
        except Exception as error:
            reraise_if_signalled(error)
            return None

    @cached_property
    def _copy_value(self) -> Callable[[Any], Any] | None:
        """Compiled on the first miss, so that a process that only has hits does not pay for it."""
        if not self._has_typed_json:
            return _compile_untyped_copier()
        if uses_pydantic(self._value_type):
            return None
        copy_value = compile_copier(self._value_type)
        remove_msgspec_caches(self._graph.classes)
        return copy_value

    def _dump_tagged(self, value: object) -> tuple[bytes, Any]:
        self._tagged_count += 1
        remedy = _PICKLE_REMEDY
        try:
            body = self._tagged.encode(value)
            return _add_checksum(body), self._tagged.decode(body)
        except UnsupportedValueError as error:
            cause, remedy = f"{error}, which cannot be serialized safely", error.remedy or remedy
        except RecursionError:
            cause = "a reference cycle, or nesting deeper than the recursion limit"
        except Exception as error:
            reraise_if_signalled(error)
            cause = f"an object that raised {type(error).__name__} when it was copied"
        # Raised outside the handlers, because the original errors can quote the value.
        raise ArgumentError(
            f"cannot cache a value of type {type(value).__name__}: found {cause}. {remedy}"
        )


def _is_opaque_class(value_type: Any) -> bool:
    """Return whether `value_type` is a concrete class that no supported value is an instance of."""
    if value_type is Any or get_adapter(value_type):
        return False
    if inspect.isabstract(value_type) or getattr(value_type, "_is_protocol", False):
        return False
    subclasses: list[Any] = type.__subclasses__(value_type)
    return not any(map(get_adapter, subclasses)) and not any(
        issubclass(cls, value_type) for cls in BUILTIN_CONVERSIONS
    )


class CodecSerializer:
    """Serializes values with the application's `Codec`."""

    # keyrail 0.2 stored the repr of a buffer that `encode` returned, under the usual checksum.
    # A body that really looks like this is written with another initial checksum value.
    _BUFFER_REPR = re.compile(rb"<memory at 0x|bytearray\(b['\"]")

    def __init__(
        self, encode: Callable[[Any], object], decode: Callable[[bytes], Any], version: object
    ) -> None:
        self._encode, self._decode = encode, decode
        self.schema = compute_fingerprint(version, "codec")

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        body = _convert_to_bytes(self._encode(value))
        return self._compute_checksum(body) + body, self._decode(body)

    def load(self, payload: bytes, name: str) -> Any:
        body = payload[4:]
        if not payload.startswith(self._compute_checksum(body)):
            raise DecodeError(
                f"the entry's checksum does not match (payload of {len(payload):,} bytes)"
            )
        return self._decode(body)

    def _compute_checksum(self, body: bytes) -> bytes:
        return crc32(body, 1 if self._BUFFER_REPR.match(body) else 0).to_bytes(4)


def _convert_to_bytes(encoded_value: Any) -> bytes:
    if type(encoded_value) is bytes:
        return encoded_value
    if isinstance(encoded_value, str):
        return str.encode(encoded_value)
    if isinstance(encoded_value, int | float):
        return str(encoded_value).encode()
    try:
        return memoryview(encoded_value).tobytes()
    except TypeError:
        raise ArgumentError(
            f"the Codec's encode returned {type(encoded_value).__name__}; "
            "it must return a bytes-like object, str, int or float"
        ) from None


@cache
def _compile_untyped_copier() -> Callable[[Any], Any] | None:
    return compile_copier(Any)


def _add_checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4) + body
