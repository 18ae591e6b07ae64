"""The part of the keyspace that a client can access."""

import re

import msgspec

from keyrail.errors import ArgumentError

_GLOB_SYNTAX = re.compile(r"[*?\[\]\\]")


def escape_glob(text: str) -> str:
    """Return a glob pattern that matches exactly `text`."""
    return _GLOB_SYNTAX.sub(r"\\\g<0>", text)


def decode_name(name: bytes) -> str:
    """Decode a key or channel name. Invalid UTF-8 is escaped, so it can be encoded again."""
    return name.decode(errors="surrogateescape")


class Scope(msgspec.Struct, frozen=True):
    """The settings of a client on which a scoped command depends."""

    prefix: str
    """The namespace followed by a colon, or "" if there is no namespace."""
    allowed_prefixes: tuple[str, ...] | None
    """`Policy.allow_prefixes`."""
    writable: bool
    max_value_bytes: int

    def strip_namespace(self, name: bytes) -> str:
        """Decode a key or channel name from a reply, and remove the namespace."""
        return decode_name(name).removeprefix(self.prefix)

    def build_pattern(self, glob: str) -> str:
        """Return `glob` restricted to the namespace."""
        if not isinstance(glob, str):
            raise ArgumentError(f"pattern must be str, not {type(glob).__name__}")
        return escape_glob(self.prefix) + glob

    def allows_name(self, full_name: str) -> bool:
        """Return whether `full_name` is within the namespace and the allowed prefixes."""
        allowed_prefixes = self.allowed_prefixes or ""
        return full_name.startswith(self.prefix) and full_name.startswith(allowed_prefixes)
