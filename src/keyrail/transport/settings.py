"""A client's connection settings, validated once at construction."""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from keyrail.catalog import Access
from keyrail.errors import ConfigError
from keyrail.transport.url import Address, ConnectionTarget
from keyrail.transport.url_options import TLS_OPTIONS

if TYPE_CHECKING:
    import ssl

CredentialsProvider = Callable[[], tuple[str, str] | Awaitable[tuple[str, str]]]
"""Returns a user name and a password. It is called for every new connection."""

ReadFrom = Literal["primary", "replica"]

MAX_TIMEOUT_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on a client's connections and queues, for each server.

    Pass it as `connect(url, limits=Limits(...))`. Every field is an integer of at least 1, and any
    other value raises ConfigError.
    """

    regular: int = 64
    """Connections shared by threads. asyncio pipelines these calls on one connection."""
    confirmed: int = 64
    """Connections for writes that replicas confirm. asyncio pipelines these on one, too."""
    blocking: int = 256
    """Connections for blocking commands, one for each waiting call."""
    transaction: int = 64
    """Connections for transactions that watch keys."""
    pubsub: int = 256
    """Connections that receive pushes. A client's subscriptions share up to three of them."""
    admin: int = 2
    """Connections for diagnostics."""
    max_in_flight: int = 4096
    """Unanswered calls on an asyncio connection. Further calls queue until their deadline."""
    max_waiting: int = 250_000
    """Calls queued for one pool. Further calls fail at once with Overloaded."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_count(f"Limits.{name}", value)


@dataclass(frozen=True)
class ConnectionSettings:
    target: ConnectionTarget
    timeout: float
    max_reply_bytes: int
    limits: Limits
    providers: Mapping[Access, CredentialsProvider] = field(default_factory=dict)
    tls: ssl.SSLContext | None = None
    sentinel_tls: ssl.SSLContext | None = None
    confirm_writes: bool = False
    read_from: ReadFrom = "primary"
    connect_timeout: float = math.inf
    """A limit on opening one connection, in addition to the deadline of the call."""
    retry_seconds: float = math.inf
    """How long a failing call is retried, within its deadline. The first retry is always made."""
    tcp_options: tuple[tuple[int, Any], ...] = ()
    """IPPROTO_TCP socket options and their values, which override keyrail's own."""

    def __post_init__(self) -> None:
        if match := re.search(r"[^!-~]", self.target.options.get("client_name", "")):
            raise ConfigError(
                "client_name must be ASCII, with no spaces "
                f"(invalid character at index {match.start()})"
            )

    def get_tls_hostname(self, address: Address) -> str:
        """Return the name that the certificate of the server at `address` must be valid for."""
        return self.target.options.get("ssl_server_hostname", address.host)


def build_settings(
    target: ConnectionTarget,
    options: Mapping[str, Any],
    *,
    default_timeout: float,
    max_reply_bytes: int,
) -> ConnectionSettings:
    """Combine the URL's options with the keyword `options` of `connect`, which take precedence.

    Raises ConfigError if `timeout`, `limits`, `credentials`, `ssl_context`, `confirm_writes` or
    `read_from` is invalid.
    """
    tls_context = resolve_tls_context(target, options.get("ssl_context"))
    timeout = options.get("timeout", resolve_timeout(target, default_timeout))
    return ConnectionSettings(
        target,
        require_seconds("timeout", timeout),
        max_reply_bytes,
        resolve_limits(target, options.get("limits")),
        resolve_credentials(options.get("credentials")),
        tls_context if target.tls else None,
        tls_context if target.sentinel_tls else None,
        resolve_confirm_writes(target, options.get("confirm_writes")),
        resolve_read_from(target, options.get("read_from")),
    )


def require_count(name: str, value: object) -> None:
    """Raise ConfigError unless `value`, the option called `name`, is an integer of at least 1."""
    if type(value) is not int or value < 1:
        actual_value = value if type(value) is int else type(value).__name__
        raise ConfigError(f"{name} must be an integer of at least 1, not {actual_value}")


def require_seconds(name: str, value: object) -> float:
    """Return `value`, the option called `name`, as a timeout in seconds. Raises ConfigError."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConfigError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value) or not 0 < value <= MAX_TIMEOUT_SECONDS:
        raise ConfigError(
            f"{name} must be more than 0 and at most {MAX_TIMEOUT_SECONDS} seconds, not {value}"
        )
    return float(value)


def resolve_credentials(
    credentials: CredentialsProvider | Mapping[Access, CredentialsProvider] | None,
) -> dict[Access, CredentialsProvider]:
    if credentials is None:
        return {}
    providers = credentials if isinstance(credentials, Mapping) else {Access.ORDINARY: credentials}
    for level, provider in providers.items():
        if level not in list(Access):
            level_names = ", ".join(member.name for member in Access)
            cause = f"a key of type {type(level).__name__} is not in keyrail.Access: {level_names}"
        elif callable(provider):
            continue
        elif providers is credentials:
            cause = f"the value for Access.{Access(level).name} is {type(provider).__name__}"
        else:
            cause = f"got {type(credentials).__name__}"
        raise ConfigError(
            "credentials must be a function that returns (username, password), "
            f"or a mapping from access levels to such functions ({cause})"
        )
    return {Access(level): provider for level, provider in providers.items()}


def resolve_timeout(target: ConnectionTarget, default: float) -> float:
    """Return the timeout in the URL options of `target`, or `default` if there is none."""
    for name in ("socket_timeout", "timeout"):
        if name in target.options:
            return require_seconds(f"the URL option {name}", float(target.options[name]))
    return default


def resolve_limits(target: ConnectionTarget, argument: object) -> Limits:
    if isinstance(argument, Limits):
        return argument
    if argument is not None:
        raise ConfigError(f"limits must be a keyrail.Limits, not {type(argument).__name__}")
    if size := int(target.options.get("max_connections", 0)):
        return Limits(regular=size, confirmed=size, blocking=size, transaction=size, pubsub=size)
    return Limits()


def resolve_confirm_writes(target: ConnectionTarget, argument: object) -> bool:
    if argument is None:
        return target.confirms_writes
    if not isinstance(argument, bool):
        raise ConfigError(
            f"confirm_writes must be True, False or None, not {type(argument).__name__}"
        )
    return argument


def resolve_read_from(target: ConnectionTarget, argument: object) -> ReadFrom:
    if argument is None:
        default = "replica" if target.get_flag("read_from_replicas", default=False) else "primary"
        argument = target.options.get("read_from", default)
    if argument not in ("primary", "replica"):
        actual_value = repr(argument) if isinstance(argument, str) else type(argument).__name__
        raise ConfigError(f'read_from must be "primary" or "replica", not {actual_value}')
    return "replica" if argument == "replica" else "primary"


def resolve_tls_context(target: ConnectionTarget, argument: object) -> ssl.SSLContext | None:
    """Return the `ssl_context` argument, or a context built from the URL, or None without TLS."""
    uses_tls = target.tls or target.sentinel_tls
    # A context has no setting for the host name, so that option can accompany one.
    context_options = target.options.keys() & (TLS_OPTIONS.keys() - {"ssl_server_hostname"})
    if argument is not None and (context_options or not uses_tls):
        cause = f"sets {', '.join(sorted(context_options))}" if uses_tls else "has no TLS"
        raise ConfigError(
            "ssl_context requires a rediss:// URL with no ssl_ options except ssl_server_hostname"
            f" (the URL {cause})"
        )
    if not uses_tls:
        return None
    import ssl  # slow to import, and most clients do without it

    from keyrail.transport.tls import create_tls_context

    if not isinstance(argument, ssl.SSLContext | None):
        raise ConfigError(f"ssl_context must be an ssl.SSLContext, not {type(argument).__name__}")
    return argument or create_tls_context(target.options)
