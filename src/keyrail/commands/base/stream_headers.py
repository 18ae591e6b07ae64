"""Text headers beside the typed fields of a stream entry.

The header NAME is stored as the field `header:NAME`, so a reader needs no list of names. The W3C
trace headers are stored under their own names, which is how other libraries write them. This is a
stored format.
"""

from collections.abc import Collection, Mapping
from typing import Any

from keyrail.commands.base.arguments import require_mapping
from keyrail.commands.base.replies import iterate_pairs
from keyrail.commands.base.scope import decode_name
from keyrail.errors import ArgumentError, DecodeError
from keyrail.serialization.codecs import Codec
from keyrail.signals import reraise_if_signalled

TRACE_HEADERS = frozenset(["traceparent", "tracestate", "baggage"])

_PREFIX = "header:"


def get_header_field(header_name: str) -> str:
    return header_name if header_name in TRACE_HEADERS else _PREFIX + header_name


def encode_headers(headers: Mapping[str, str], field_names: Collection[str]) -> list[str]:
    """Return `headers` as alternating field names and values, or raise ArgumentError."""
    args = []
    for name, value in require_mapping(headers, "headers", "names to text").items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise ArgumentError(
                f"headers must map str to str, not {type(name).__name__} to {type(value).__name__}"
            )
        if (field := get_header_field(name)) in field_names:
            raise ArgumentError("a name in headers is also in fields; pass it only once")
        args += [field, value]
    return args


def decode_fields_and_headers(
    flat_fields: list[bytes], codec: Codec[Any], text_fields: Collection[str] = TRACE_HEADERS
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return an entry's fields and its headers, or raise DecodeError.

    Each of `text_fields` is a header, and is also a field if `codec` can decode it.
    """
    fields, headers = {}, {}
    for raw_name, value in iterate_pairs(flat_fields):
        name = decode_name(raw_name)
        has_prefix = name.startswith(_PREFIX)
        if is_header := has_prefix or name in text_fields:
            headers[name.removeprefix(_PREFIX)] = value.decode(errors="replace")
        if has_prefix:
            continue
        try:
            fields[name] = codec.decode(value)
            continue
        except Exception as error:  # a codec or a model's validator may raise anything
            reraise_if_signalled(error)
            # Any other exception's text may quote the value.
            detail = error.reason if isinstance(error, DecodeError) else type(error).__name__
        if not is_header:
            raise DecodeError(f"a stream entry cannot be decoded with its key's codec ({detail})")
    return fields, headers
