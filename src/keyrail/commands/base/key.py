"""Typed keys: a key name together with the codec of its values.

A `Key` is a template that describes a family of keys. Calling it with field values renders a
`TypedKey`. Fields are escaped where necessary, so that two different sets of field values never
render the same name, and only the `tag` field affects the Cluster slot.
"""

import string
from datetime import date
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload
from uuid import UUID

import msgspec

from keyrail.commands.base.durations import Duration, to_milliseconds
from keyrail.commands.base.scope import decode_name
from keyrail.errors import ArgumentError, ConfigError
from keyrail.serialization.codecs import TEXT, Codec, get_codec
from keyrail.serialization.integers import to_integer

T = TypeVar("T")

KeyField = str | int | UUID | date | Enum | IPv4Address | IPv6Address

_TEXT_FIELD_TYPES = (str, UUID, IPv4Address, IPv6Address)


class TypedKey(msgspec.Struct, Generic[T], frozen=True, eq=False, gc=False):
    """A key name with its codec and default TTL. Create one by calling a `Key`, or with `typed`.

    It compares equal to its name, because results such as those of `xread` and `blpop` identify
    keys by name.
    """

    name: str
    codec: Codec[T]
    ttl_ms: int = 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TypedKey):
            return msgspec.structs.astuple(self) == msgspec.structs.astuple(other)
        return self.name == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return "<TypedKey>"


if TYPE_CHECKING:

    class DictByName(dict[str, T]):
        """A dict that type checkers allow to be indexed by a `TypedKey` as well as by name."""

        def __getitem__(self, key: str | TypedKey[Any], /) -> T: ...
        @overload  # type: ignore[override]
        def get(self, key: str | TypedKey[Any], /) -> T | None: ...
        @overload
        def get(self, key: str | TypedKey[Any], default: T, /) -> T: ...
        def get(self, key: object, default: object = None, /) -> object: ...

else:
    DictByName = dict


KeyOf = str | bytes | TypedKey[T]
"""A key whose values are `T`. The values of a plain key are `str`."""

AnyKey = str | bytes | TypedKey[Any]


def get_key_codec(key: KeyOf[T]) -> Codec[T]:
    return key.codec if type(key) is TypedKey else TEXT


def get_key_name(key: object) -> str:
    """Return the name of a key or channel, without the namespace, or raise ArgumentError."""
    if type(key) is TypedKey:
        key = key.name
    if isinstance(key, bytes):
        return decode_name(key)
    if not isinstance(key, str):
        raise ArgumentError(
            f"a key must be str, bytes or a Key called with its fields, not {type(key).__name__}"
        )
    return str.__str__(key)


class Key(Generic[T]):
    """A family of keys that hold one value type: `Key("user:{id}", User)(id=42)`.

    Args:
        template: The key name, with a `{field}` placeholder for each variable part.
        kind: str, bytes, int, float, a JSON-serializable type, or a `Codec`. It applies to a
            string's value and to a collection's elements.
        ttl: The default TTL, in seconds or as a timedelta. `set` resets a key's TTL to it, and
            other writes apply it if the key has no TTL.
        tag: The name of the field that determines the Cluster slot.

    Raises:
        ConfigError: If the template is invalid or could render ambiguous names, or if `kind` is not
            JSON-serializable.
        ArgumentError: If `ttl` is not a positive duration.
    """

    @overload
    def __init__(
        self, template: str, kind: type[T], *, ttl: Duration | None = None, tag: str | None = None
    ) -> None: ...
    @overload
    def __init__(
        self, template: str, kind: Codec[T], *, ttl: Duration | None = None, tag: str | None = None
    ) -> None: ...
    @overload
    def __init__(
        self: "Key[str]", template: str, *, ttl: Duration | None = None, tag: str | None = None
    ) -> None: ...
    def __init__(
        self, template: str, kind: Any = str, *, ttl: Duration | None = None, tag: str | None = None
    ) -> None:
        self.template = template
        self.codec: Codec[T] = resolve_codec(kind)
        self._ttl_ms = 0 if ttl is None else to_milliseconds(ttl)
        self._prefix, parts = _parse_template(template, tag)
        self._fields = {field for field, _ in parts}
        # Each part is (field, suffix, separator). The last field's separator is empty.
        self._parts = [(field, suffix, suffix * (field != parts[-1][0])) for field, suffix in parts]
        self._tag = tag

    def __call__(self, /, **fields: KeyField) -> TypedKey[T]:
        """Return the typed key for these values of the template's fields.

        A value that would change the slot or collide with another key's name is escaped.

        Raises:
            ArgumentError: If a field is missing, unknown, empty or of an unsupported type.
        """
        if fields.keys() != self._fields:
            expected_fields = ", ".join(sorted(self._fields)) or "none"
            raise ArgumentError(
                f"the keyword arguments must match the fields of {self!r}: {expected_fields}"
                f" (got {sorted(fields)})"
            )
        name = self._prefix
        for field, suffix, separator in self._parts:
            text = format_key_field(field, fields[field])
            is_reserved = ":" in text or "{" in text or "}" in text
            if is_reserved or (separator and _overlaps_separator(text, separator)):
                text = _escape_field(field, text, separator, field == self._tag)
            name += text + suffix
        return TypedKey(name, self.codec, self._ttl_ms)

    def __repr__(self) -> str:
        return f"Key({self.template!r})"


def typed(name: str, kind: type[T] | Codec[T]) -> TypedKey[T]:
    """Return a typed key with exactly this name, for example one that a scan returned.

    Args:
        name: The key name, without the namespace.
        kind: The value type or `Codec`, as for `Key`.

    Raises:
        ConfigError: If `kind` is not JSON-serializable.
    """
    return TypedKey(name, resolve_codec(kind))


def resolve_codec(type_or_codec: Any) -> Codec[Any]:
    return type_or_codec if isinstance(type_or_codec, Codec) else get_codec(type_or_codec)


def _parse_template(template: str, tag: str | None) -> tuple[str, list[tuple[str, str]]]:
    """Return the text before the first field, and a (field, following text) pair per field."""
    try:
        segments = list(string.Formatter().parse(template))
    except ValueError:
        brace_counts = f"{template.count('{')} opening, {template.count('}')} closing"
        raise ConfigError(f"template has an unmatched brace ({brace_counts})") from None
    literals = [""]
    fields: list[str] = []
    for literal, field, format_spec, conversion in segments:
        if "{" in literal or "}" in literal:
            raise ConfigError(
                "template cannot contain literal braces; pass tag='field'"
                f" (found in the literal text after {len(fields)} fields)"
            )
        literals[-1] += literal
        if field is None:
            continue
        if not field.isidentifier() or format_spec or conversion or field in fields:
            raise ConfigError(
                f"template field {field!r} is invalid: template fields must be distinct "
                "identifiers with no format spec or conversion, such as {id}"
            )
        if fields and literals[-1] in ("", "}"):
            raise ConfigError(
                f"template must have a separator between adjacent fields: {fields[-1]}, {field}"
            )
        literals[-1] += "{" * (field == tag)
        literals.append("}" * (field == tag))
        fields.append(field)
    if tag is not None and tag not in fields:
        raise ConfigError(f"tag must be one of the template fields {fields}, not {tag!r}")
    return literals[0], list(zip(fields, literals[1:], strict=True))


def format_key_field(field: str, value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, Enum):
        return format_key_field(field, value.value)
    if isinstance(value, _TEXT_FIELD_TYPES) or type(value) is date:
        if text := str(value):
            return text
        raise ArgumentError(f"the field {field} must not be empty")
    if (integer := to_integer(value)) is not None:
        return str(integer)
    raise ArgumentError(
        f"the field {field} must be str, int, UUID, date, Enum or an IP address, "
        f"not {type(value).__name__}"
    )


def _overlaps_separator(text: str, separator: str) -> bool:
    """Return whether `separator` first occurs before the end of `text`, making a name ambiguous."""
    return (text + separator).index(separator) < len(text)


def _escape_field(field: str, text: str, separator: str, is_tag: bool) -> str:
    """Return a marker followed by `text`, percent-encoded. This is a stored format.

    Without a marker, "a:b" would collide with the field "a%3Ab", which needs no escaping. A brace
    is the only character that occurs in no unescaped field and in no template. Cluster ignores "{"
    inside a hash tag and "}" outside one, so the marker does not change the slot.
    """
    reserved_characters = "%:{}" + separator[:1]
    escaped_text = ("{" if is_tag else "}") + "".join(
        "".join(map("%{:02X}".format, character.encode()))
        if character in reserved_characters
        else character
        for character in text
    )
    if separator and _overlaps_separator(escaped_text, separator):
        raise ArgumentError(
            f"the field {field} cannot be escaped before the separator {separator!r}; use ':'"
        )
    return escaped_text
