"""Read and write RDB files one key at a time, in memory proportional to the largest value.

After the header, each item starts with an opcode or with a value's type byte. Opcodes select the
database, set the next key's expiry time, or hold a function library. The checksum comes last, so a
file is known to be intact only once it has been read to its end.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from msgspec import Struct

from keyrail.server.rdb import constants as rdb
from keyrail.server.rdb import modules
from keyrail.server.rdb.errors import RdbError, describe_unknown_version
from keyrail.server.rdb.primitives import (
    CHECKSUM_BYTES,
    RdbReader,
    compute_checksum,
    encode_int64,
    encode_length,
    encode_string,
)
from keyrail.server.rdb.records import Record
from keyrail.server.rdb.values import is_empty, read_record

_HEADER = re.compile(rb"REDIS(\d{4})|VALKEY(\d{3})")
_HEADER_BYTES = 9
_FIRST_VERSION_WITH_CHECKSUM = 5
_CHUNK_BYTES = 1 << 20
_SKIPPED_LENGTH_COUNTS = {rdb.OPCODE_IDLE: 1, rdb.OPCODE_RESIZE_DB: 2, rdb.OPCODE_SLOT_INFO: 3}


class KeyItem(Struct, gc=False):
    db_index: int
    key: bytes
    expires_at: int | None
    type_byte: int
    record: Record
    offset: int
    """Where the value's body starts in the file."""
    size: int
    """The size of the value's body in the file."""


class LibraryItem(Struct, gc=False):
    source: bytes
    offset: int


class ModuleDataItem(Struct, gc=False):
    """Data of a module that belongs to no key, such as the definitions of search indexes."""

    type_name: str


class RdbFileReader:
    """Reads the seekable `stream` from its start. The constructor and iteration raise RdbError."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._reader = RdbReader(stream, stream.seek(0, os.SEEK_END))
        stream.seek(0)
        if not (header := _HEADER.fullmatch(self._reader.read_bytes(_HEADER_BYTES))):
            raise RdbError("this is not an RDB file: it starts with neither REDIS nor VALKEY", 0)
        self.version = int(header[1] or header[2])
        if self.version not in rdb.KNOWN_VERSIONS:
            raise RdbError(describe_unknown_version(self.version), 5 if header[1] else 6)

    def __iter__(self) -> Iterator[KeyItem | LibraryItem | ModuleDataItem]:
        """Yield the items in order, including expired keys. Then verify the checksum."""
        reader, db_index, expires_at = self._reader, 0, None
        while (opcode := reader.read_byte()) != rdb.OPCODE_EOF:
            if opcode < rdb.OPCODE_KEY_METADATA:
                key, offset = reader.read_string(), reader.offset
                record = read_record(reader, opcode, self.version)
                if opcode == rdb.STRING or not is_empty(record):  # old versions wrote empty ones
                    size = reader.offset - offset
                    yield KeyItem(db_index, key, expires_at, opcode, record, offset, size)
                expires_at = None
            elif opcode == rdb.OPCODE_EXPIRY_MS:
                expires_at = reader.read_int64()
            elif opcode == rdb.OPCODE_EXPIRY_SECONDS:
                expires_at = int.from_bytes(reader.read_bytes(4), "little") * 1000
            elif opcode == rdb.OPCODE_SELECT_DB:
                db_index = reader.read_length()
            elif opcode == rdb.OPCODE_FUNCTION:
                offset = reader.offset
                yield LibraryItem(reader.read_string(), offset)
            elif opcode == rdb.OPCODE_MODULE_AUX:
                module_data = modules.read_module_record(reader)
                if any(field.opcode == modules.STRING for field in module_data.fields):
                    yield ModuleDataItem(module_data.type_name)  # an unused module saves numbers
            else:
                self._skip_hint(opcode)
        self._verify_end()

    def read_body(self, item: KeyItem) -> bytes:
        """Return the encoded value of `item`, which must be the item that was yielded last."""
        self._stream.seek(item.offset)
        return self._stream.read(item.size)

    def _skip_hint(self, opcode: int) -> None:
        """Skip the operands of an `opcode` that only describes the server or helps it to load."""
        reader = self._reader
        if opcode == rdb.OPCODE_AUX:
            reader.read_string()
            reader.read_string()
        elif opcode == rdb.OPCODE_FREQUENCY:
            reader.read_byte()
        elif opcode in _SKIPPED_LENGTH_COUNTS:
            for _ in range(_SKIPPED_LENGTH_COUNTS[opcode]):
                reader.read_length()
        elif opcode == rdb.OPCODE_KEY_METADATA:
            is_valkey = self.version == rdb.VALKEY_9_VERSION
            content = "an unfinished slot import" if is_valkey else "a module's key metadata"
            raise RdbError(f"opcode {opcode} ({content}) is not supported", reader.offset - 1)
        else:
            raise RdbError(f"opcode {opcode} is not supported", reader.offset - 1)

    def _verify_end(self) -> None:
        reader, offset = self._reader, self._reader.offset
        if self.version >= _FIRST_VERSION_WITH_CHECKSUM:
            checksum = int.from_bytes(reader.read_bytes(CHECKSUM_BYTES), "little")
            if checksum and checksum != _compute_file_checksum(self._stream, offset):  # 0: disabled
                raise RdbError("the file is corrupt: its checksum is wrong", offset)
        if reader.offset < reader.size:
            reason = f"{reader.size - reader.offset} bytes follow the end of the RDB data"
            raise RdbError(f"{reason}, as in an append-only file", reader.offset)


class RdbFileWriter:
    """Writes a temporary file, which replaces `path` only in `commit`. Methods raise OSError.

    Use it as a context manager, which removes the temporary file unless it was committed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._temporary_path = get_temporary_path(path, os.getpid())
        self._temporary_path.unlink(missing_ok=True)
        descriptor = os.open(self._temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._stream = os.fdopen(descriptor, "w+b", _CHUNK_BYTES)
        self._stream.write(bytes(_HEADER_BYTES))
        self._db_index: int | None = None
        self._version = rdb.REDIS_6_VERSION

    def write_library(self, source: bytes) -> None:
        self._version = max(self._version, rdb.REDIS_7_0_VERSION)
        self._stream.write(bytes([rdb.OPCODE_FUNCTION]) + encode_string(source))

    def write_key(
        self, db_index: int, key: bytes, expires_at: int | None, type_byte: int, body: bytes
    ) -> None:
        """Write a key that is not yet in its database. `type_byte` must be one of Redis's."""
        write = self._stream.write
        if db_index != self._db_index:
            self._db_index = db_index
            write(bytes([rdb.OPCODE_SELECT_DB]) + encode_length(db_index))
        if expires_at is not None:
            write(bytes([rdb.OPCODE_EXPIRY_MS]) + encode_int64(expires_at))
        if type_byte > rdb.STREAM_1:
            self._version = max(self._version, rdb.MIN_VERSION_BY_TYPE[type_byte])
        write(b"%c%b" % (type_byte, encode_string(key)))
        write(body)

    def finish(self) -> None:
        """Complete the temporary file and flush it to disk.

        The header states the oldest version that has every type written, for the most servers.
        """
        stream = self._stream
        stream.write(bytes([rdb.OPCODE_EOF]))
        size = stream.tell()
        stream.seek(0)
        stream.write(b"REDIS%04d" % self._version)
        stream.write(_compute_file_checksum(stream, size).to_bytes(CHECKSUM_BYTES, "little"))
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()

    def commit(self) -> None:
        """Atomically replace `path` with the finished file, which keeps the old file's mode."""
        if self._path.exists():
            self._temporary_path.chmod(stat.S_IMODE(self._path.stat().st_mode))
        self._temporary_path.replace(self._path)
        if os.name == "posix":  # the new name is durable only once the directory is flushed
            descriptor = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary_path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a full disk refuses the buffered data again
            self._stream.close()


def get_temporary_path(path: Path, process_id: int) -> Path:
    """Return where the process `process_id` writes the next version of `path`."""
    return path.with_name(f".{path.name}.{process_id}.tmp")


def _compute_file_checksum(stream: BinaryIO, size: int) -> int:
    """Return the checksum of the first `size` bytes of `stream`, and leave it positioned there."""
    stream.seek(0)
    checksum = 0
    for offset in range(0, size, _CHUNK_BYTES):
        checksum = compute_checksum(stream.read(min(_CHUNK_BYTES, size - offset)), checksum)
    return checksum
