"""The `keyrail serve` command."""

import contextlib
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import Parameter

from keyrail import extras
from keyrail.serialization.text import describe_name
from keyrail.server.acl.table import AclError, UserTable
from keyrail.server.engine import configuration
from keyrail.server.factory import create_engine
from keyrail.server.frontends.tcp_server import (
    TcpServer,
    create_listener,
    is_loopback,
    new_event_loop,
)
from keyrail.server.logs import configure_logging, status_log
from keyrail.server.settings import ServerSettings

_RESERVED_FILE_DESCRIPTORS = 64
_DEFAULT_SAVE_SCHEDULE = "60 1"
_log = logging.getLogger("keyrail.server")


def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 6379,
    store: str = "memory",
    snapshot: Path | None = None,
    schema: str = "redis",
    unlogged: Annotated[bool, Parameter(negative=())] = False,
    announce: str | None = None,
    service_name: str = "keyrail",
    password_file: Path | None = None,
    acl_file: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    max_memory: str = "0",
    max_data: str = "0",
    max_memory_policy: Literal["noeviction", "allkeys-lru", "volatile-lru"] = "noeviction",
    metrics_port: int | None = None,
    metrics_host: str | None = None,
    config: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
) -> None:
    """Run the Redis-compatible server until SIGTERM or Ctrl-C.

    Parameters
    ----------
    host
        The address to listen on. A non-loopback address requires a password.
    port
        The TCP port. 0 picks a free one.
    store
        Where the data is stored: memory, or a postgresql:// URL.
    snapshot
        An RDB file for the memory store. It is loaded at start, and saved every minute while
        the data changes, on SAVE and BGSAVE, and at shutdown.
    schema
        The PostgreSQL schema. It is created on first start.
    unlogged
        Use unlogged tables, which are faster but are emptied if PostgreSQL crashes.
    announce
        With PostgreSQL, the HOST or HOST:PORT that Sentinel clients are given for this gateway.
    service_name
        With PostgreSQL, the service name that Sentinel clients ask for.
    password_file
        A file that holds the password. Without it, KEYRAIL_PASSWORD is read.
    acl_file
        A file of ACL users in Redis's format, such as the output of `keyrail acl`.
    tls_cert
        A PEM certificate chain. With it, the port accepts only TLS connections.
    tls_key
        The certificate's private key, unless it is in the same file.
    max_memory
        A limit on the data's size, such as 512mb; 0 disables it. With PostgreSQL, values over
        the limit are unloaded from memory, not deleted.
    max_data
        With PostgreSQL, a limit on the size of the stored rows, for use as a cache; 0 disables it.
    max_memory_policy
        At the limit: refuse writes, or evict the keys that were used least recently. With
        PostgreSQL, it applies to --max-data.
    metrics_port
        An HTTP port for Prometheus's /metrics, and for /health and /ready.
    metrics_host
        The address of that port, which needs no password. The default is 127.0.0.1.
    config
        NAME=VALUE, for any parameter of CONFIG SET. May be repeated.
    """
    configure_logging()
    if sys.platform != "win32":  # sent by a closing terminal, and by log rotation
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if store == "memory" and (unlogged or schema != "redis"):
        _exit_with_error("--schema and --unlogged need --store postgresql://...")
    if store == "memory" and (announce is not None or service_name != "keyrail"):
        _exit_with_error("--announce and --service-name need --store postgresql://...")
    if store != "memory" and not store.startswith(("postgresql://", "postgres://")):
        _exit_with_error("--store must be memory, or a URL that starts with postgresql://")
    if snapshot:
        config = (f"save={_DEFAULT_SAVE_SCHEDULE}", *config)
    settings = _parse_settings(
        f"maxmemory={max_memory}", f"maxmemory-policy={max_memory_policy}", *config
    )
    _check_snapshot_options(snapshot, store, settings)
    max_data_bytes = _parse_max_data(max_data, store)
    settings.requirepass = (
        _read_password_file(password_file) if password_file else _read_password_variable()
    )
    tls_context = _create_tls_context(tls_cert, tls_key)
    listener = _open_listener(host, port, "--port")
    metrics_listener = _open_metrics_listener(metrics_host, metrics_port)
    settings.acl_file, settings.requires_password = acl_file, not is_loopback(listener)
    _check_users(settings, host)
    _raise_open_file_limit(settings.maxclients + _RESERVED_FILE_DESCRIPTORS)

    def log_state(state: str) -> None:
        status_log.info("keyrail is %s on %s:%d", state, *listener.getsockname()[:2])

    if store == "memory":
        server = TcpServer(create_engine(settings), listener, new_event_loop(), tls_context)
        with (
            _serve_metrics(metrics_listener, lambda: server),
            _keep_snapshot(server, snapshot) if snapshot else contextlib.nullcontext(),
        ):
            _prepare_process(server.stop)
            log_state("ready")
            server.run()
        return
    try:
        from keyrail.server.postgres.config import PostgresConfig, StoreConfigError
        from keyrail.server.postgres.discovery.directory import GatewayDirectory
        from keyrail.server.postgres.service import PostgresService
    except ImportError:
        _exit_with_error(
            f"--store postgresql:// has no driver: {extras.get_install_hint('postgres')}"
        )
    try:
        directory = GatewayDirectory(listener.getsockname()[:2], announce, service_name)
        service = PostgresService(
            PostgresConfig(store, schema, unlogged, max_data_bytes),
            settings,
            directory,
            listener,
            tls_context,
            log_state,
        )
        _prepare_process(service.stop)
        with _serve_metrics(metrics_listener, service.get_role):
            service.run()
    except (StoreConfigError, AclError) as error:
        _log.critical("keyrail serve: %s", error)
        sys.exit(1)


def _parse_max_data(text: str, store: str) -> int:
    try:
        max_bytes = configuration.parse_memory_size(text)
    except ValueError:
        _exit_with_error(f"--max-data must be a size such as 500mb or 10gb, not {text!r}")
    if max_bytes and store == "memory":
        _exit_with_error("--max-data needs --store postgresql://...: in memory, use --max-memory")
    return max_bytes


def _check_snapshot_options(snapshot: Path | None, store: str, settings: ServerSettings) -> None:
    if settings.save and not snapshot:
        _exit_with_error("--config save=... needs --snapshot FILE")
    if snapshot and store != "memory":
        _exit_with_error("--snapshot needs --store memory: load a file with `keyrail copy` instead")
    if snapshot and not hasattr(os, "fork"):
        _exit_with_error(f"--snapshot needs fork(), which {sys.platform} does not have")


@contextlib.contextmanager
def _keep_snapshot(server: TcpServer, path: Path) -> Iterator[None]:
    """Load `path` into the engine of `server`, and save it during and after the block."""
    from keyrail.server.snapshots.saver import SnapshotSaver  # these need a POSIX system
    from keyrail.server.snapshots.storage import SnapshotError

    try:
        saver = SnapshotSaver(server, path)
    except SnapshotError as error:
        _exit_with_error(str(error))
    try:
        yield
    finally:
        is_saved = saver.close()
    if not is_saved:
        sys.exit(1)


def _prepare_process(stop_callback: Callable[[], None]) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_callback())
    gc.freeze()


def _exit_with_error(message: str) -> NoReturn:
    sys.exit(f"keyrail serve: {message}")


def _parse_settings(*assignments: str) -> ServerSettings:
    settings = ServerSettings()
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if name == "requirepass":
            _exit_with_error(
                "--config must not set a password, because other users can read the command line: "
                "use KEYRAIL_PASSWORD or --password-file"
            )
        if not separator or name not in configuration.PARAMETER_NAMES:
            valid_names = ", ".join(configuration.FIELD_BY_PARAMETER)
            _exit_with_error(
                f"--config must be NAME=VALUE, where NAME is one of: {valid_names}"
                f" (got {describe_name(name) if separator else 'no equals sign'})"
            )
        try:
            configuration.set_parameters(settings, {name: os.fsencode(value)})
        except configuration.ParameterError as error:
            _exit_with_error(f"{name}: {error}")
    return settings


def _check_users(settings: ServerSettings, host: str) -> None:
    """Exit if the ACL file is invalid, or if remote clients would need no password."""
    try:
        default_user = UserTable(settings).default_user
    except AclError as error:
        _exit_with_error(str(error))
    if settings.requires_password and default_user.is_open:
        _exit_with_error(
            f"listening on {host} needs a password: set KEYRAIL_PASSWORD, or use --password-file "
            "or --acl-file"
        )
    if settings.requirepass and not default_user.verify_password(settings.requirepass):
        _log.warning(
            "ignoring KEYRAIL_PASSWORD or --password-file: %s defines the default user",
            settings.acl_file,
        )


def _read_password_variable() -> bytes:
    password = os.environ.get("KEYRAIL_PASSWORD", "")
    if password != password.strip("\r\n"):
        _exit_with_error("KEYRAIL_PASSWORD starts or ends with a line break: remove it")
    if password != password.strip():
        _log.warning("KEYRAIL_PASSWORD starts or ends with whitespace, which clients must send too")
    return os.fsencode(password)


def _read_password_file(path: Path) -> bytes:
    try:
        password = path.read_text("utf-8-sig").rstrip("\n")
    except OSError as error:
        _exit_with_error(f"cannot read {path}: {error.strerror}")
    except UnicodeError:
        _exit_with_error(f"{path} is not UTF-8 text; save it as UTF-8")
    if not password or "\n" in password:
        _exit_with_error(f"{path} must contain the password on one line")
    if password != password.strip():
        _exit_with_error(
            f"the password in {path} starts or ends with whitespace: remove it, or use "
            "KEYRAIL_PASSWORD if it is part of the password"
        )
    return password.encode()


def _create_tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None:
        return _exit_with_error("--tls-key requires --tls-cert") if key else None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key)
    except OSError as error:
        _exit_with_error(f"cannot load the TLS certificate {cert} and its key: {error.strerror}")
    return context


def _open_listener(host: str, port: int, port_option: str) -> socket.socket:
    if not 0 <= port < 1 << 16:
        _exit_with_error(f"{port_option} must be from 0 to 65535, not {port}")
    try:
        return create_listener(host, port)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        _exit_with_error(f"cannot listen on {host}:{port}: {reason}")


def _open_metrics_listener(host: str | None, port: int | None) -> socket.socket | None:
    if port is None:
        return _exit_with_error("--metrics-host needs --metrics-port") if host else None
    return _open_listener(host or "127.0.0.1", port, "--metrics-port")


def _serve_metrics(
    listener: socket.socket | None, get_server: Callable[[], TcpServer | None]
) -> contextlib.AbstractContextManager[None]:
    if listener is None:
        return contextlib.nullcontext()
    from keyrail.server.metrics.endpoint import serve_metrics  # imports http.server, which is slow

    _log.info("serving metrics on %s:%d", *listener.getsockname()[:2])
    return serve_metrics(listener, get_server)


def _raise_open_file_limit(file_count: int) -> None:
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft_limit < file_count:
            new_limit = file_count if hard_limit < 0 else min(file_count, hard_limit)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
