"""Load an engine's data from its snapshot file, and write it there."""

import fcntl
import glob
import logging
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from keyrail.server.engine.engine import Engine
from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb.conversion import convert_to_record, convert_to_value
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.files import KeyItem, LibraryItem, RdbFileReader, RdbFileWriter
from keyrail.server.rdb.records import StreamRecord
from keyrail.server.rdb.values import encode_record
from keyrail.server.values.base import UnloadedValue

_log = logging.getLogger("keyrail.server")


class SnapshotError(Exception):
    """The snapshot file cannot be used. The message names the file and the cause."""


def lock_snapshot(path: Path) -> BinaryIO:
    """Reserve `path` until the returned file is closed, and remove unfinished saves.

    Two servers would overwrite each other's data. Raise SnapshotError if another one has the lock,
    or if the directory is not writable.
    """
    try:
        if path.exists() and not path.is_file():
            raise SnapshotError(f"the snapshot {path} must be a regular file")
        lock_file = path.with_name(f".{path.name}.lock").open("ab")
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lock_file.close()
            raise
        for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
            if temporary_path.stem.removeprefix(f".{path.name}.").isdigit():
                temporary_path.unlink(missing_ok=True)
    except BlockingIOError:
        raise SnapshotError(f"another server is using the snapshot {path}") from None
    except OSError as error:
        raise SnapshotError(f"cannot write to {path.parent}: {error.strerror}") from None
    return lock_file


def load_snapshot(engine: Engine, path: Path) -> None:
    """Load `path`, if it exists, into the empty `engine`.

    Raise SnapshotError if any part cannot be loaded. The engine must then be discarded.
    """
    has_idempotent_ids = False
    try:
        with path.open("rb") as stream:
            for item in RdbFileReader(stream):
                if isinstance(item, KeyItem):
                    _load_key(engine, item)
                    if isinstance(item.record, StreamRecord):
                        has_idempotent_ids |= bool(item.record.deduplication.producers)
                elif isinstance(item, LibraryItem):
                    _load_library(engine, item)
                else:
                    _log.warning("%s has data of module %s, which is ignored", path, item.type_name)
    except FileNotFoundError:
        return
    except OSError as error:
        raise SnapshotError(f"cannot read the snapshot {path}: {error.strerror}") from None
    except RdbError as error:
        raise SnapshotError(f"cannot load the snapshot {path}: {error}") from None
    if has_idempotent_ids:
        _log.warning("%s has streams with idempotent IDs (XADD IDMP), which are ignored", path)
    engine.apply_settings()  # enforces maxmemory
    key_count = sum(len(db.data) for db in engine.databases)
    _log.info("loaded %d keys from the snapshot %s", key_count, path)


def _load_key(engine: Engine, item: KeyItem) -> None:
    if item.expires_at is not None and item.expires_at < engine.now:
        return
    if item.db_index >= (database_count := len(engine.databases)):
        reason = f"a database number must be below {database_count}, not {item.db_index}"
        raise RdbError(reason, item.offset)
    db = engine.databases[item.db_index]
    if item.key in db.data:
        raise RdbError("a database has the same key twice", item.offset)
    try:
        db.put(item.key, convert_to_value(item.record, engine.settings), "")
    except RdbError as error:
        raise RdbError(error.reason, item.offset) from None
    if item.expires_at is not None:
        db.set_expiry(item.key, item.expires_at, "")


def _load_library(engine: Engine, item: LibraryItem) -> None:
    try:
        engine.scripting.load_library(item.source, replace=False)
    except CommandError as error:
        raise RdbError(f"a function library is invalid ({error.message})", item.offset) from None


def write_snapshot(engine: Engine, path: Path, should_commit: Callable[[], bool]) -> None:
    """Write all data of `engine`, and then atomically replace `path` if `should_commit()`.

    Raise OSError, with `path` unchanged, if the file cannot be written.
    """
    with RdbFileWriter(path) as writer:
        for source in engine.libraries.values():
            writer.write_library(source)
        for db in engine.databases:
            for key, value in db.data.items():
                assert not isinstance(value, UnloadedValue)
                type_byte, body = encode_record(convert_to_record(value))
                writer.write_key(db.index, key, db.expires.get(key), type_byte, body)
        writer.finish()
        if should_commit():
            writer.commit()
