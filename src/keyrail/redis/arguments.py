"""Convert redis-py's connection arguments to keyrail's settings.

Each argument is applied, has no effect that a program could depend on, or is refused.
"""

import copy
import inspect
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import Any
from urllib.parse import quote

import redis
from redis.credentials import CredentialProvider

from keyrail.errors import ConfigError
from keyrail.transport import (
    MAX_TIMEOUT_SECONDS,
    Address,
    ConnectionSettings,
    ConnectionTarget,
    CredentialsProvider,
    Limits,
    build_settings,
    parse_url,
    require_seconds,
)

Arguments = Mapping[str, Any]

KEYRAIL_ARGUMENTS = frozenset(
    {
        *("namespace", "policy", "permits", "observer", "deployment"),
        *("confirm_writes", "read_from", "read_from_replicas", "ssl_server_hostname"),
    }
)
"""The arguments that redis-py's own classes do not take."""

_TLS_TEXT_ARGUMENTS = (
    *("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile"),
    *("ssl_password", "ssl_ciphers", "ssl_server_hostname"),
)
_NO_OCSP = "keyrail does not check OCSP"
_NO_CACHE = "use keyrail.Cache with its local tier"
_REFUSED_ARGUMENTS = {
    "cache": _NO_CACHE,
    "cache_config": _NO_CACHE,
    "cache_factory": _NO_CACHE,
    "command_packer": "keyrail encodes commands itself",
    "redis_connect_func": "use credential_provider, client_name or db",
    "socket_type": "pass an IP address as host to select the address family",
    "ssl_ocsp_context": _NO_OCSP,
    "ssl_ocsp_expected_cert": _NO_OCSP,
    "ssl_validate_ocsp": _NO_OCSP,
    "ssl_validate_ocsp_stapled": _NO_OCSP,
}
_STOCK_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(redis.connection.AbstractConnection).parameters.items()
}
DEFAULT_PROTOCOL: int = redis.connection.DEFAULT_RESP_VERSION  # type: ignore[attr-defined]
_INTERNAL_TIMEOUT_SECONDS = 5.0  # for topology queries and handshakes, without a socket_timeout
_MAX_COUNTED_RETRIES = 1000
UNLIMITED_BYTES = 2**62


def refuse_arguments(arguments: Arguments, reasons: Mapping[str, str]) -> None:
    """Raise ConfigError if any of `arguments` that is named in `reasons` is set."""
    for name, reason in reasons.items():
        if arguments.get(name):
            raise ConfigError(f"keyrail.redis does not support the argument {name}: {reason}")


def require_supported_arguments(arguments: Arguments) -> None:
    """Raise ConfigError for any of `arguments` that keyrail would have to ignore."""
    refuse_arguments(arguments, _REFUSED_ARGUMENTS)
    parser_class = arguments.get("parser_class")
    if parser_class and not parser_class.__module__.startswith("redis."):
        refuse_arguments(arguments, {"parser_class": "keyrail parses replies itself"})
    if getattr(arguments.get("maint_notifications_config"), "enabled", None) is True:
        reason = "keyrail does not subscribe to maintenance notifications"
        refuse_arguments(arguments, {"maint_notifications_config": reason})


def get_socket_timeout(arguments: Arguments) -> float | None:
    """Return `socket_timeout`, or redis-py's default. None means no timeout."""
    return _get_seconds(arguments, "socket_timeout")


def get_protocol(arguments: Arguments) -> int:
    return int(arguments.get("protocol") or DEFAULT_PROTOCOL)


def create_settings(
    connection: Any, arguments: Arguments, max_connections: int, max_reply_bytes: int
) -> ConnectionSettings:
    """Return the settings for `arguments`, from which redis-py has built `connection`.

    Raises ConfigError.
    """
    target = _create_target(connection, arguments)
    timeout = get_socket_timeout(arguments) or _INTERNAL_TIMEOUT_SECONDS
    size = max_connections
    options = {
        "timeout": timeout,
        # redis-py's pool already limits the pinned connections, which count as `pubsub`.
        "limits": Limits(regular=size, confirmed=size, blocking=size, pubsub=2**31),
        "credentials": _adapt_credential_provider(connection),
        "confirm_writes": _parse_flag(arguments, "confirm_writes"),
        "read_from": arguments.get("read_from") or _get_default_read_from(arguments),
    }
    settings = build_settings(
        target, options, default_timeout=timeout, max_reply_bytes=max_reply_bytes
    )
    retry_seconds = _get_retry_seconds(connection.configured_retry)
    keepalive_options = arguments.get("socket_keepalive_options")
    return replace(
        settings,
        connect_timeout=_get_seconds(arguments, "socket_connect_timeout") or inf,
        # Under Sentinel and Cluster, retries are how a call waits for a failover.
        retry_seconds=retry_seconds if target.topology == "standalone" else retry_seconds + timeout,
        tcp_options=tuple(keepalive_options.items()) if type(keepalive_options) is dict else (),
    )


def _get_seconds(arguments: Arguments, name: str) -> float | None:
    seconds = arguments.get(name, _STOCK_DEFAULTS[name])
    if seconds is None or (isinstance(seconds, int | float) and seconds > MAX_TIMEOUT_SECONDS):
        return None
    return require_seconds(name, seconds)


def _create_target(connection: Any, arguments: Arguments) -> ConnectionTarget:
    uses_tls = isinstance(connection, redis.SSLConnection | redis.asyncio.SSLConnection)
    if sentinel_pool := arguments.get("connection_pool"):
        target = _create_sentinel_target(sentinel_pool.service_name, sentinel_pool.sentinel_manager)
    elif deployment := arguments.get("deployment"):
        target = deployment
    elif hasattr(connection, "path"):
        target = ConnectionTarget("standalone", (Address(str(connection.path), scheme="unix"),))
    else:
        host = connection.host or "localhost"
        target = ConnectionTarget("standalone", (Address(host, int(connection.port)),))
    options = {**target.options, "protocol": str(get_protocol(arguments))}
    if uses_tls:
        options |= _get_tls_options(arguments)
    elif arguments.get("ssl_server_hostname"):
        raise ConfigError("ssl_server_hostname requires ssl=True or a rediss:// URL")
    driver = getattr(connection, "driver_info", connection)  # its own attributes before 7.2
    names = {
        "client_name": connection.client_name,
        "lib_name": getattr(driver, "formatted_name", None) or getattr(driver, "lib_name", None),
        "lib_version": getattr(driver, "lib_version", None),
    }
    return replace(
        target,
        tls=uses_tls,
        db=int(connection.db or 0),
        username=connection.username or "",
        password=connection.password or "",
        options=options | {option: _to_text(name or "") for option, name in names.items()},
    )


def _create_sentinel_target(service_name: str, manager: Any) -> ConnectionTarget:
    refuse_arguments(
        {name.lstrip("_"): value for name, value in vars(manager).items()},
        {
            "min_other_sentinels": "keyrail asks all sentinels, and follows the highest epoch",
            "force_master_ip": "set the address that Redis announces with replica-announce-ip",
        },
    )
    all_arguments = [sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels]
    if not all_arguments:
        raise ConfigError("sentinels must contain at least one (host, port) pair")
    sentinel_arguments = manager.sentinel_kwargs
    refuse_arguments(
        sentinel_arguments, {"credential_provider": "give sentinel_kwargs a username and password"}
    )
    options = {"sentinel_tls": "false"}
    if sentinel_arguments.get("ssl"):
        options = {"sentinel_tls": "true", **_get_tls_options(sentinel_arguments)}
    for name in ("username", "password"):
        if value := sentinel_arguments.get(name):
            options[f"sentinel_{name}"] = value
    addresses = tuple(Address(node["host"], int(node["port"])) for node in all_arguments)
    return ConnectionTarget("sentinel", addresses, service=service_name, options=options)


def _get_default_read_from(arguments: Arguments) -> str:
    is_replica_pool = not getattr(arguments.get("connection_pool"), "is_master", True)
    return (
        "replica" if is_replica_pool or _parse_flag(arguments, "read_from_replicas") else "primary"
    )


def _get_tls_options(arguments: Arguments) -> dict[str, str]:
    """Return the `ssl_` arguments in the form of URL options."""
    options = {name: arguments[name] for name in _TLS_TEXT_ARGUMENTS if arguments.get(name)}
    if arguments.get("ssl_cert_reqs", "required") in (None, "none", ssl.CERT_NONE):
        options["ssl_cert_reqs"] = "none"
    if not arguments.get("ssl_check_hostname", True):
        options["ssl_check_hostname"] = "false"
    if version := arguments.get("ssl_min_version"):
        options["ssl_min_version"] = str(int(version))
    for name in ("ssl_include_verify_flags", "ssl_exclude_verify_flags"):
        flags: Iterable[int] = arguments.get(name) or ()
        options[name] = " ".join(str(bit.name) for flag in flags for bit in ssl.VerifyFlags(flag))
    return options


def _parse_flag(arguments: Arguments, name: str) -> object:
    """Return the argument `name`, as a bool if it is the text of a URL option."""
    if isinstance(value := arguments.get(name), str):
        return parse_url(f"memory://?{name}={quote(value)}").get_flag(name, default=False)
    return value


def _get_retry_seconds(retry: Any) -> float:
    """Return the total backoff of the redis-py `Retry` object `retry`."""
    retry_count, backoff = retry._retries, copy.deepcopy(retry._backoff)
    if not 0 <= retry_count <= _MAX_COUNTED_RETRIES:
        return inf
    backoff.reset()
    return float(sum(backoff.compute(failures) for failures in range(1, retry_count + 1)))


def _adapt_credential_provider(connection: Any) -> CredentialsProvider | None:
    provider: CredentialProvider | None = connection.credential_provider
    if provider is None:
        return None

    def get_credentials() -> tuple[str, str]:
        return _to_account(provider.get_credentials())

    async def get_credentials_async() -> tuple[str, str]:
        return _to_account(await provider.get_credentials_async())

    default_method = CredentialProvider.get_credentials_async
    has_async_method = getattr(type(provider), "get_credentials_async", default_method)
    is_async = isinstance(connection, redis.asyncio.connection.AbstractConnection)
    if is_async and has_async_method is not default_method:
        return get_credentials_async
    return get_credentials


def _to_account(credentials: Iterable[str | bytes]) -> tuple[str, str]:
    *username, password = map(_to_text, credentials)
    return "".join(username), password


def _to_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
