"""The connection parameters and schema of the PostgreSQL store."""

import contextlib
import os
import re

import psycopg
from psycopg.conninfo import conninfo_to_dict

_DEFAULT_PARAMETERS = {
    "connect_timeout": ("PGCONNECT_TIMEOUT", "3"),
    "target_session_attrs": ("PGTARGETSESSIONATTRS", "read-write"),
}


class StoreConfigError(Exception):
    """The store cannot be used with this configuration. The message contains no password."""


class PostgresConfig:
    def __init__(
        self, url: str, schema: str = "redis", unlogged: bool = False, max_data_bytes: int = 0
    ) -> None:
        """Parse `url`. Raise StoreConfigError if `url` or `schema` is invalid."""
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
            raise StoreConfigError(
                "--schema must have 1 to 63 lower-case letters, digits and underscores, "
                f"and must not start with a digit or pg_ (got {len(schema)} characters)"
            )
        self.schema = schema
        self.quoted_schema = f'"{schema}"'
        self.unlogged = unlogged
        self.max_data_bytes = max_data_bytes
        self.parameters = {
            name: os.environ.get(variable, value)
            for name, (variable, value) in _DEFAULT_PARAMETERS.items()
        } | _parse_url(url)


def _parse_url(url: str) -> dict[str, str]:
    # With an unescaped @ or /, or no host, libpq parses part of the password as the host or port,
    # which its error messages include.
    authority, _, path = url.partition("://")[2].partition("/")
    if authority.count("@") < 2 and "@" not in path and not re.search("password=.*@", authority):
        with contextlib.suppress(psycopg.Error, UnicodeError):  # their messages quote the URL
            parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
            if re.fullmatch(r"[\d,\s]*", parameters.get("port", "")):
                return parameters
    raise StoreConfigError(
        "--store is not a valid PostgreSQL URL. The port must be an integer, and each "
        "option must be a libpq parameter. In a user name or password, percent-encode "
        "@ as %40, / as %2F, % as %25 and a space as %20"
    )
