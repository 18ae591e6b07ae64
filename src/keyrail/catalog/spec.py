"""The specification of one command. The header of core.txt explains each column."""

import functools
from enum import StrEnum

from keyrail.catalog.positions import KeyLocator


class Risk(StrEnum):
    """The cost class of a command.

    R1 has a bounded cost. R2 has a cost that grows with the data, holds a connection or runs code.
    R3 is server diagnostics.
    """

    R1 = "R1"
    R2 = "R2"
    R3 = "R3"


class Access(StrEnum):
    """The access level of a command. Each level can have its own ACL account.

    Attributes:
        ORDINARY: Typed data commands, transactions and publish/subscribe.
        ADVANCED: Scripts and functions.
        RAW: Commands that are available only through `raw`, with a permit.
        ADMIN: The diagnostics under `db.admin`.
        NONE: Commands that the client does not let users send.
    """

    ORDINARY = "ordinary"
    ADVANCED = "advanced"
    RAW = "raw"
    ADMIN = "admin"
    NONE = "none"


_parse_positions = functools.cache(KeyLocator)


class CommandSpec:
    """One command or subcommand, parsed from a line of the catalog. Specs compare by identity."""

    __slots__ = (
        "access",
        "arity",
        "capability",
        "channels",
        "family",
        "flags",
        "has_patterns",
        "is_blocking",
        "is_destructive_read",
        "is_internal",
        "is_retryable",
        "is_write",
        "keys",
        "name",
        "name_parts",
        "risk",
        "since",
    )

    def __init__(self, family: str, line: str) -> None:
        name, arity, key_column, effect, risk, access, since, *flags = line.split()
        self.name = name.replace("|", " ")
        self.name_parts = tuple(self.name.encode().split())
        self.family = family
        self.arity = int(arity)
        self.keys = _parse_positions("-" if key_column[0] in "@*" else key_column)
        self.channels = _parse_positions(key_column[1:] if key_column[0] in "@*" else "-")
        self.has_patterns = key_column[0] == "*"
        self.is_write = effect == "write"
        self.is_retryable = effect == "read"
        self.risk = Risk(risk)
        self.access = Access(access)
        self.since = since
        self.capability = flags.pop() if flags and flags[-1].isupper() else None
        self.is_internal = "internal" in flags
        self.is_destructive_read = "destructive_read" in flags
        self.flags = frozenset(flags) - {"internal", "destructive_read"}
        self.is_blocking = "blocking" in flags

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
