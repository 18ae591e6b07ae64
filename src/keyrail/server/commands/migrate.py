"""MIGRATE, which sends keys to another server with RESTORE.

As in Redis, the server does nothing else until the target has replied or the timeout has expired,
so no client can modify a key between its DUMP and its deletion. A key is deleted only after the
target has acknowledged it: a failure can leave it on both servers, but never on neither.
"""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from keyrail.protocol.packing import pack_arguments
from keyrail.server.commands.dump import dump_key
from keyrail.server.engine.keyspace import Database
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_int64, require_keyword
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.replies import OK, Reply

_DEFAULT_TIMEOUT_MS = 1000
_MAX_TIMEOUT_MS = 86_400_000
_MAX_REPLY_BYTES = 1024
_KEYS_PER_ROUND_TRIP = 100  # few enough that their replies fit in the socket's buffer
_WRITE_BYTES = 64 << 10


@dataclass(slots=True)
class _MigrateOptions:
    keys: Sequence[bytes]
    keeps_keys: bool = False
    restore_flags: tuple[bytes, ...] = ()
    credentials: tuple[bytes, ...] = ()


class _TargetConnection:
    """A blocking connection whose `timeout` applies to each read and write.

    Its methods raise CommandError with the code IOERR.
    """

    def __init__(self, host: bytes, port: int, timeout: float) -> None:
        try:
            self._socket = socket.create_connection((host.decode(), port), timeout)
        except (OSError, ValueError, OverflowError):
            raise CommandError("IOERR error or timeout connecting to the client") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")

    def send_request(self, *arguments: bytes) -> None:
        data = memoryview(pack_arguments(arguments))
        try:
            for offset in range(0, len(data), _WRITE_BYTES):
                self._socket.sendall(data[offset : offset + _WRITE_BYTES])
        except OSError:
            raise CommandError("IOERR error or timeout writing to target instance") from None

    def read_error(self) -> CommandError | None:
        """Read one reply. Return the error for MIGRATE's caller, or None if the reply is OK."""
        try:
            line = self._replies.readline(_MAX_REPLY_BYTES)
        except OSError:
            line = b""
        if line == b"+OK\r\n":
            return None
        if not (line.startswith(b"-") and line.endswith(b"\r\n")):
            raise CommandError("IOERR error or timeout reading to target instance")
        text = format_argument(line[1:-2], _MAX_REPLY_BYTES)
        return CommandError(f"ERR Target instance replied with error: {text}")

    def run_request(self, *arguments: bytes) -> None:
        self.send_request(*arguments)
        if error := self.read_error():
            raise error

    def close(self) -> None:
        self._replies.close()
        self._socket.close()


@command("MIGRATE")
def migrate(
    session: Session,
    host: bytes,
    port: bytes,
    key: bytes,
    db_index: bytes,
    timeout: bytes,
    *arguments: bytes,
) -> Reply:
    options, db = _parse_options(key, arguments), session.db
    timeout_ms = min(require_int64(timeout), _MAX_TIMEOUT_MS)
    require_int64(db_index)
    keys = [key for key in dict.fromkeys(options.keys) if db.peek(key) is not None]
    if not keys:
        return "NOKEY"
    timeout_seconds = (timeout_ms if timeout_ms > 0 else _DEFAULT_TIMEOUT_MS) / 1000
    connection = _TargetConnection(host, require_int64(port), timeout_seconds)
    with contextlib.closing(connection):
        # Each is awaited first: after a failed SELECT, RESTORE would write to the wrong database.
        if options.credentials:
            connection.run_request(b"AUTH", *options.credentials)
        connection.run_request(b"SELECT", db_index)
        errors = [
            _move_keys(db, keys[start : start + _KEYS_PER_ROUND_TRIP], connection, options)
            for start in range(0, len(keys), _KEYS_PER_ROUND_TRIP)
        ]
    if error := next(filter(None, errors), None):
        raise error
    return OK


def _parse_options(key: bytes, arguments: Sequence[bytes]) -> _MigrateOptions:
    options, reader = _MigrateOptions([key]), OptionReader(arguments)
    for option in reader:
        require_keyword(option, b"COPY", b"REPLACE", b"AUTH", b"AUTH2", b"KEYS")
        if option == b"COPY":
            options.keeps_keys = True
        elif option == b"REPLACE":
            options.restore_flags = (option,)
        elif option == b"AUTH":
            options.credentials = (reader.read_value(),)
        elif option == b"AUTH2":
            options.credentials = (reader.read_value(), reader.read_value())
        elif key:
            raise CommandError(
                "ERR When using MIGRATE KEYS option, the key argument must be set to the empty "
                "string"
            )
        else:
            options.keys = reader.read_remaining()
    return options


def _move_keys(
    db: Database, keys: list[bytes], connection: _TargetConnection, options: _MigrateOptions
) -> CommandError | None:
    """Restore `keys` on the target, and delete those that it accepts. Return its first error."""
    sent_keys, first_error = [], None
    for key in keys:
        if (payload := dump_key(db, key)) is not None:
            ttl_ms = max(db.expires[key] - db.context.now, 1) if key in db.expires else 0
            connection.send_request(
                b"RESTORE", key, b"%d" % ttl_ms, payload, *options.restore_flags
            )
            sent_keys.append(key)
    for key in sent_keys:
        error = connection.read_error()
        first_error = first_error or error
        if error is None and not options.keeps_keys:
            db.delete(key)
    return first_error
