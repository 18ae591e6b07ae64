"""Create a client. All options are validated here, and connections open on first use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Never, TypedDict

from msgspec import UNSET, UnsetType

from keyrail.catalog import Access
from keyrail.client.clients import AsyncClient, Client
from keyrail.client.core import ClientCore
from keyrail.client.migration_hints import require_known_options
from keyrail.client.policy.guard import Guard
from keyrail.client.policy.policy import Policy
from keyrail.errors import ConfigError
from keyrail.transport import (
    ConnectionSettings,
    CredentialsProvider,
    Limits,
    Observer,
    ReadFrom,
    build_settings,
    parse_url,
)

if TYPE_CHECKING:
    import ssl

DEFAULT_TIMEOUT_SECONDS = 2.0


class ConnectionOptions(TypedDict, total=False):
    """The options of `connect` that a cache passes on unchanged when it is given a URL."""

    policy: Policy | None
    limits: Limits | None
    credentials: CredentialsProvider | Mapping[Access, CredentialsProvider] | None
    ssl_context: ssl.SSLContext | None
    observer: Observer | None
    confirm_writes: bool | None


class ClientOptions(ConnectionOptions, total=False):
    """All the keyword options of `connect`."""

    namespace: str | None
    timeout: float
    read_from: ReadFrom | None


def connect(
    url: str | None = None,
    *,
    namespace: str | None = None,
    timeout: float | UnsetType = UNSET,
    policy: Policy | None = None,
    limits: Limits | None = None,
    credentials: CredentialsProvider | Mapping[Access, CredentialsProvider] | None = None,
    ssl_context: ssl.SSLContext | None = None,
    observer: Observer | None = None,
    confirm_writes: bool | None = None,
    read_from: ReadFrom | None = None,
    **unknown_options: Never,
) -> Client:
    """Create a blocking client for a Redis or Valkey deployment.

    No connection is opened until the first command. Create one client and share it between
    threads. An argument overrides the corresponding option in the URL.

    Args:
        url: The server's URL. The default is the environment variable KEYRAIL_URL. The schemes are
            `redis://[USER:PASSWORD@]HOST[:PORT][/DB]` or `valkey://`; `rediss://` or `valkeys://`
            for TLS; `unix:///PATH`; `redis+sentinel://`; `redis+cluster://`; and `memory://` for
            an engine in this process.
        namespace: A prefix that is added, with a colon, to every key and channel, and removed from
            the names in replies.
        timeout: The limit in seconds for a whole call: queueing, connecting, sending, reading and
            retries. A blocking command's own timeout is added to it. The default is the URL's
            `socket_timeout` or `timeout`, or else 2 seconds. It cannot be disabled.
        policy: Which commands, keys and sizes the client allows. The default is `Policy()`.
        limits: The sizes of the connection pools and queues. The default is `Limits()`.
        credentials: A function that returns `(username, password)`, replacing those in the URL. It
            is called for each new connection, so that passwords can rotate. A mapping from
            `Access` to such functions gives each access level its own account.
        ssl_context: The TLS context. By default the certificate and host name are verified.
        observer: An object that is notified of every call, such as
            `keyrail.integrations.otel.Telemetry()`.
        confirm_writes: Whether a write waits until replicas have received it. The default is True
            for Sentinel and Cluster, and False for a single server.
        read_from: "primary", the default, or "replica" to send reads to a synced replica when
            there is one. Such reads may be slightly stale.
        **unknown_options: Always rejected. For an option of redis-py, such as `host` or
            `decode_responses`, the error names the keyrail equivalent.

    Returns:
        A `Client`. Use it as a context manager, or call `close()` when it is no longer needed.

    Raises:
        ConfigError: The URL is missing or invalid, or an option is unknown or invalid.

    Example:
        >>> with keyrail.connect("memory://", namespace="shop") as db:
        ...     db.set("greeting", "hello", ttl=60)
        True
    """
    require_known_options(unknown_options, ClientOptions.__annotations__)
    options = ClientOptions(
        namespace=namespace,
        policy=policy,
        limits=limits,
        credentials=credentials,
        ssl_context=ssl_context,
        observer=observer,
        confirm_writes=confirm_writes,
        read_from=read_from,
    )
    if timeout is not UNSET:
        options["timeout"] = timeout
    return Client(create_core(url, options, asynchronous=False))


def connect_async(
    url: str | None = None,
    *,
    namespace: str | None = None,
    timeout: float | UnsetType = UNSET,
    policy: Policy | None = None,
    limits: Limits | None = None,
    credentials: CredentialsProvider | Mapping[Access, CredentialsProvider] | None = None,
    ssl_context: ssl.SSLContext | None = None,
    observer: Observer | None = None,
    confirm_writes: bool | None = None,
    read_from: ReadFrom | None = None,
    **unknown_options: Never,
) -> AsyncClient:
    """Create an asyncio client. This function opens no connection and is not awaited.

    The arguments are those of `keyrail.connect`, except that a `credentials` function may also be
    an `async def`. Create one client and share it between tasks and event loops.

    Returns:
        An `AsyncClient`. Use it with `async with`, or await `aclose()` when it is no longer needed.

    Raises:
        ConfigError: The URL is missing or invalid, or an option is unknown or invalid.
    """
    require_known_options(unknown_options, ClientOptions.__annotations__)
    options = ClientOptions(
        namespace=namespace,
        policy=policy,
        limits=limits,
        credentials=credentials,
        ssl_context=ssl_context,
        observer=observer,
        confirm_writes=confirm_writes,
        read_from=read_from,
    )
    if timeout is not UNSET:
        options["timeout"] = timeout
    return AsyncClient(create_core(url, options, asynchronous=True))


def create_core(url: str | None, options: ClientOptions, *, asynchronous: bool) -> ClientCore:
    """Validate `url` and `options`, and return a core that has not connected yet."""
    require_known_options(options, ClientOptions.__annotations__)
    target = parse_url(url)
    observer = options.get("observer")
    if observer is not None and (isinstance(observer, type) or not isinstance(observer, Observer)):
        raise ConfigError(
            "observer must be an Observer instance such as integrations.otel.Telemetry(), "
            f"not {type(observer).__name__}"
        )
    policy = options.get("policy")
    policy = Policy() if policy is None else policy
    on_refusal = observer.record_refusal if observer else None
    guard = Guard(policy, options.get("namespace"), str(target), on_refusal)
    settings = build_settings(
        target,
        options,
        default_timeout=DEFAULT_TIMEOUT_SECONDS,
        max_reply_bytes=policy.max_reply_bytes,
    )
    return ClientCore(guard, settings, asynchronous=asynchronous, observer=observer)


def restore_core(
    policy: Policy, namespace: str | None, settings: ConnectionSettings, observer: Observer | None
) -> ClientCore:
    """Return a blocking core from the picklable parts of a core in another process."""
    return ClientCore(
        Guard(policy, namespace, str(settings.target)),
        settings,
        asynchronous=False,
        observer=observer,
    )
