"""The keys of rate limiters and idempotent calls, `NAME:LABEL:ID`. This is a stored format.

The user's name comes first, so that a prefix policy or an ACL pattern can allow it.
"""

from keyrail.commands.base.key import KeyField, format_key_field
from keyrail.commands.base.scope import decode_name
from keyrail.errors import ArgumentError

KeyId = KeyField | bytes
"""The variable part of a key: text, bytes, an integer, a UUID, a date, an Enum or an IP address."""


def build_key_prefix(name: str, label: str) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"name must be a non-empty str (got {type(name).__name__})")
    return f"{str.__str__(name)}:{label}:"


def format_key_id(parameter_name: str, value: KeyId) -> str:
    """Return `value` as text, or raise an ArgumentError that names `parameter_name`."""
    if type(value) is str and value:
        return value
    return format_key_field(
        parameter_name, decode_name(value) if isinstance(value, bytes) else value
    )
