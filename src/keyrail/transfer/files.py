"""An RDB file as the source or the target of a copy.

A source is read to its end before any key is copied, so a corrupt file changes nothing. A target is
a temporary file until the copy has finished.

SCAN can return a key twice, and Redis refuses a file that repeats one. The written keys are
therefore recorded in a temporary SQLite database, whose memory use is constant. For verification,
another one maps each key to the position of its value.
"""

import contextlib
import functools
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from keyrail.server.lua.shebang import parse_library
from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb import constants as rdb
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.files import KeyItem, LibraryItem, RdbFileReader, RdbFileWriter
from keyrail.server.rdb.payloads import TRAILER_BYTES, append_trailer
from keyrail.server.rdb.records import ModuleRecord
from keyrail.transfer.compatibility import PayloadConverter, get_time_ms
from keyrail.transfer.endpoint import (
    MAX_BATCH_BYTES,
    MAX_BATCH_KEYS,
    DumpBatch,
    Inventory,
    KeyDump,
    KeyFailure,
    ModuleSample,
    RestoreResult,
    TransferError,
)

_MAX_MODULE_TYPES = 64
_MAX_DATABASES = 1 << 16


class FileEndpoint:
    """An `Endpoint` for the file at `path`."""

    db_index: int | None = None
    expiry_tolerance_ms = 0

    def __init__(self, path: Path) -> None:
        self._path = path
        self._resources = contextlib.ExitStack()
        self._libraries: dict[bytes, bytes] = {}
        self._converter = PayloadConverter(
            accepts_version=lambda version: version <= rdb.REDIS_7_4_VERSION,
            pads_back_lengths=lambda: True,
            stores_deduplication=lambda: True,  # only such a stream raises the file's version
        )

    # Reading

    def read_inventory(self) -> Inventory:
        """Validate the whole file. This must precede the other reads."""
        key_counts, now = Counter[int](), get_time_ms()
        samples: dict[tuple[str, int], ModuleSample] = {}
        module_names: set[str] = set()
        self._libraries = {}
        with self._convert_errors("read"):
            for item in (reader := RdbFileReader(self._stream)):
                if isinstance(item, LibraryItem):
                    self._libraries[_parse_library_name(item)] = item.source
                elif not isinstance(item, KeyItem):
                    module_names.add(item.type_name)
                elif item.expires_at is None or item.expires_at > now:
                    key_counts[item.db_index] += 1
                    if isinstance(record := item.record, ModuleRecord):
                        description = (
                            f"module type {record.type_name}, at offset {item.offset} of "
                            f"{self._path}"
                        )
                        payload = _build_payload(item.type_byte, reader.read_body(item))
                        module_key = record.type_name, record.encoding_version
                        samples.setdefault(module_key, ModuleSample(description, payload))
                    _check_counts(len(key_counts), len(samples), item.offset)
        uncopyable_data = [
            f"data of module {name} that is not in keys, such as search indexes, cannot be copied"
            for name in sorted(module_names)[:_MAX_MODULE_TYPES]
        ]
        return Inventory(dict(key_counts), list(samples.values()), uncopyable_data)

    def scan_dumps(self, db_indexes: Iterable[int]) -> Iterator[DumpBatch]:
        batch, size, now, db_indexes = DumpBatch(0, []), 0, get_time_ms(), set(db_indexes)
        with self._convert_errors("read"):
            for item in (reader := RdbFileReader(self._stream)):
                if not isinstance(item, KeyItem) or item.db_index not in db_indexes:
                    continue
                if item.expires_at is not None and item.expires_at <= now:
                    continue
                is_full = len(batch.dumps) == MAX_BATCH_KEYS or size > MAX_BATCH_BYTES
                payload = _build_payload(item.type_byte, reader.read_body(item))
                if is_full or item.db_index != batch.db_index:
                    if batch.dumps:
                        yield batch
                    batch, size = DumpBatch(item.db_index, []), 0
                batch.dumps.append((item.key, payload, item.expires_at or 0))
                size += len(payload)
        if batch.dumps:
            yield batch

    def fetch_dumps(self, db_index: int, keys: Sequence[bytes]) -> Iterator[DumpBatch]:
        query = "select type, offset, size, expiry from keys where db = ? and key = ?"
        with self._convert_errors("read"):
            for key in keys:
                if row := self._value_index.execute(query, (db_index, key)).fetchone():
                    type_byte, offset, size, expires_at = row
                    self._stream.seek(offset)
                    payload = _build_payload(type_byte, self._stream.read(size))
                    yield DumpBatch(db_index, [(key, payload, expires_at or 0)])

    def read_libraries(self) -> dict[bytes, bytes]:
        return self._libraries

    @functools.cached_property
    def _stream(self) -> BinaryIO:
        """The file. It stays open, so that every pass reads the same version of it."""
        if self._path.exists() and not self._path.is_file():
            raise TransferError(f"{self._path} must be a regular file")
        return self._resources.enter_context(self._path.open("rb"))

    @functools.cached_property
    def _value_index(self) -> sqlite3.Connection:
        database = self._create_key_table("db, key, type, offset, size, expiry")
        database.executemany(
            "insert into keys values (?, ?, ?, ?, ?, ?)",
            (
                (item.db_index, item.key, item.type_byte, item.offset, item.size, item.expires_at)
                for item in RdbFileReader(self._stream)
                if isinstance(item, KeyItem)
            ),
        )
        return database

    # Writing

    def begin_writes(
        self, db_indexes: Iterable[int], module_samples: Sequence[ModuleSample], replace: bool
    ) -> None:
        with self._convert_errors("write"):
            if self._path.exists() and not self._path.is_file():
                raise TransferError(f"{self._path} must be a regular file")
            if self._path.exists() and not replace:
                raise TransferError(f"{self._path} exists: pass --replace to overwrite it")
            self._writer = self._resources.enter_context(RdbFileWriter(self._path.resolve()))
            self._written_keys = self._create_key_table("db, key")

    def write_dumps(self, db_index: int, dumps: list[KeyDump]) -> RestoreResult:
        failures: list[KeyFailure] = []
        written_count, execute = 0, self._written_keys.cursor().execute
        with self._convert_errors("write"):
            for key, payload, expires_at in self._converter.convert_dumps(dumps, failures):
                if execute("insert or ignore into keys values (?, ?)", (db_index, key)).rowcount:
                    body = payload[1:-TRAILER_BYTES]
                    self._writer.write_key(db_index, key, expires_at or None, payload[0], body)
                    written_count += 1
        return RestoreResult(written_count, [], failures)

    def write_library(self, name: bytes, source: bytes) -> str | None:
        with self._convert_errors("write"):
            self._writer.write_library(source)
        return None

    def finish_writes(self, failure_counts: Counter[str]) -> str | None:
        with self._convert_errors("write"):
            if failure_counts and self._path.exists():  # it may have the only copy of those keys
                [(reason, _)] = failure_counts.most_common(1)
                raise TransferError(
                    f"{self._path} was not replaced, because {failure_counts.total():,} of the "
                    f"keys could not be copied ({reason}): use a new path to write the others"
                )
            self._writer.finish()
            self._writer.commit()
        return None

    def close(self) -> None:
        self._resources.close()

    def _create_key_table(self, columns: str) -> sqlite3.Connection:
        database = sqlite3.connect("", check_same_thread=False)  # on disk, and deleted on close
        self._resources.callback(database.close)
        database.execute(f"create table keys ({columns}, primary key (db, key)) without rowid")
        return database

    @contextlib.contextmanager
    def _convert_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else type(error).__name__
            raise TransferError(f"cannot {verb} {self._path}: {reason}") from None
        except sqlite3.Error as error:
            raise TransferError(f"cannot write a temporary index of the keys: {error}") from None
        except RdbError as error:
            raise TransferError(f"cannot {verb} {self._path}: {error}") from None


def _build_payload(type_byte: int, body: bytes) -> bytes:
    return append_trailer(b"%c%b" % (type_byte, body), rdb.MIN_VERSION_BY_TYPE[type_byte])


def _parse_library_name(item: LibraryItem) -> bytes:
    try:
        return parse_library(item.source)[0]
    except CommandError:
        raise RdbError("a function library has no valid name", item.offset) from None


def _check_counts(database_count: int, module_type_count: int, offset: int) -> None:
    if database_count > _MAX_DATABASES or module_type_count > _MAX_MODULE_TYPES:
        limits = f"{_MAX_DATABASES} databases and {_MAX_MODULE_TYPES} module types"
        raise RdbError(f"a file must have at most {limits}", offset)
