"""Resolve the server's URL from arguments and environment variables.

There are three sources, in order of precedence: arguments, the AINL_REDIS_ variables, and
KEYRAIL_URL. Each supplies either a URL or individual options (host, port and so on). A URL is
complete, so the sources after it are ignored. Individual options override those of a later source's
URL. The exception is the host: it discards that URL, whose password belongs to another server.
"""

import os
from collections.abc import Mapping
from typing import TypedDict
from urllib.parse import quote

from keyrail.client import Address, parse_url
from keyrail.errors import ConfigError
from keyrail.serialization.text import describe_text

_BOOLEANS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "on"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n", "off"], False),
}


class UrlOverrides(TypedDict, total=False):
    host: str | None
    port: int | None
    db: int | None
    username: str | None
    password: str | None
    ssl: bool | None


_VARIABLE_BY_OPTION = {name: f"AINL_REDIS_{name.upper()}" for name in UrlOverrides.__annotations__}
_VARIABLE_BY_OPTION["username"] = "AINL_REDIS_USER"


def read_variable(name: str) -> str | None:
    """Return the environment variable `name`, or None if it is unset or blank.

    Raises ConfigError if a value other than the password starts with a quotation mark.
    """
    variable_value = os.environ.get(name, "").strip()
    if variable_value.startswith(("'", '"')) and name != _VARIABLE_BY_OPTION["password"]:
        raise ConfigError(
            f"{name} starts with a quotation mark; remove the quotes around its value"
        )
    return variable_value or None


def _read_url_variable(name: str) -> str | None:
    """Return the URL in the environment variable `name`. Raises ConfigError if it is invalid."""
    if url := read_variable(name):
        try:
            parse_url(url)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error.reason}") from None
    return url


def resolve_server_url(url: str | None, arguments: UrlOverrides) -> str:
    """Return the URL to connect to. Raises ConfigError if the settings are invalid or absent."""
    for name in arguments.keys() - _VARIABLE_BY_OPTION.keys():
        raise ConfigError(f"the adapter has no setting named {name}")
    if url is not None:
        return url
    overrides = {name: value for name, value in arguments.items() if value is not None}
    base_url = None if "host" in overrides else _read_url_variable("AINL_REDIS_URL")
    if base_url is None:
        environment_options = _read_environment_options(excluded_options=overrides)
        overrides |= environment_options
        if "host" not in overrides and "port" not in environment_options:
            base_url = _read_url_variable("KEYRAIL_URL")
    if base_url is None and not overrides:
        raise ConfigError(
            "url and host are not set: pass one, "
            "or set AINL_REDIS_URL, AINL_REDIS_HOST or KEYRAIL_URL"
        )
    if base_url and not overrides:
        return base_url
    return _override_url(base_url or "redis://127.0.0.1", overrides)


def _read_environment_options(excluded_options: Mapping[str, object]) -> dict[str, object]:
    options: dict[str, object] = {}
    for option, variable_name in _VARIABLE_BY_OPTION.items():
        if option in excluded_options or (variable_value := read_variable(variable_name)) is None:
            continue
        if option == "ssl" and variable_value.lower() not in _BOOLEANS:
            raise ConfigError(
                f"{variable_name} must be true or false, yes or no, on or off, 1 or 0"
                f" (got {describe_text(variable_value)})"
            )
        if option in ("port", "db") and not variable_value.isdecimal():
            raise ConfigError(
                f"{variable_name} must be a non-negative decimal integer"
                f", not {describe_text(variable_value)}"
            )
        options[option] = _BOOLEANS[variable_value.lower()] if option == "ssl" else variable_value
        if option == "password":  # keep spaces, but strip a Windows line ending
            options[option] = os.environ[variable_name].rstrip("\r\n")
    return options


def _override_url(url: str, overrides: Mapping[str, object]) -> str:
    """Return `url` with the connection options in `overrides` replacing its own."""
    target = parse_url(url)
    address = target.addresses[0]
    if not isinstance(tls := overrides.get("ssl", target.tls), bool):
        raise ConfigError(f"ssl must be True or False, not {type(tls).__name__}")
    is_standalone_tcp = target.topology == "standalone" and address.scheme == "tcp"
    if ("port" in overrides and not is_standalone_tcp) or (tls and address.scheme != "tcp"):
        raise ConfigError(
            "the port or ssl setting does not apply to the URL scheme in the environment"
        )
    username = _percent_encode(overrides.get("username", target.username))
    password = _percent_encode(overrides.get("password", target.password))
    credentials = f"{username}:{password}@" if username or password else ""
    query_options = {**target.options, "db": overrides.get("db", target.db)}
    query = "&".join(f"{name}={_percent_encode(value)}" for name, value in query_options.items())
    if address.scheme != "tcp":
        location = quote(address.host) if address.scheme == "unix" else address.host
        return f"{address.scheme}://{credentials}{location}?{query}"
    scheme = "rediss" if tls else "redis"
    if is_standalone_tcp:
        return f"{scheme}://{credentials}{_format_address(address, overrides)}?{query}"
    return f"{scheme}+{target.topology}://{credentials}{target}/{quote(target.service)}?{query}"


def _format_address(default_address: Address, overrides: Mapping[str, object]) -> str:
    host = str(overrides.get("host", default_address.host)).strip(" []")
    if not host or host.count(":") == 1 or set(host) & set("/@?"):
        raise ConfigError(
            "host must be a hostname or an IP address, without a port or a scheme"
            f" (got {describe_text(host)})"
        )
    port = _percent_encode(overrides.get("port", default_address.port))
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _percent_encode(value: object) -> str:
    return quote(str(value), safe="", errors="surrogateescape")
