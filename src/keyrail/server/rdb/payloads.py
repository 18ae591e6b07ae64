"""The payloads of DUMP and FUNCTION DUMP: content, a 2-byte version, and a checksum of both."""

import io
from collections.abc import Iterable, Iterator

from keyrail.server.rdb import constants as rdb
from keyrail.server.rdb import legacy
from keyrail.server.rdb.containers import iter_paddings
from keyrail.server.rdb.errors import RdbError, RdbTrailerError, describe_unknown_version
from keyrail.server.rdb.primitives import CHECKSUM_BYTES, RdbReader, compute_checksum, encode_string
from keyrail.server.rdb.records import Record
from keyrail.server.rdb.values import encode_record, is_empty, iter_listpacks, read_record

TRAILER_BYTES = 2 + CHECKSUM_BYTES
VERSION_SLICE = slice(-TRAILER_BYTES, -CHECKSUM_BYTES)
INVALID_TRAILER_REPLY = "ERR DUMP payload version or checksum are wrong"
INVALID_CONTENT_REPLY = "ERR Bad data format"


def encode_payload(record: Record, dialect: rdb.RdbDialect = rdb.DEFAULT_DIALECT) -> bytes:
    """Return a payload of `record` for a server that reads `dialect`. Raise RdbError.

    It states the oldest possible version, so that as many servers as possible accept it.
    """
    type_byte, body = encode_record(record, dialect)
    return append_trailer(bytes([type_byte]) + body, rdb.MIN_VERSION_BY_TYPE[type_byte])


def decode_payload(payload: bytes) -> Record:
    """Return the value in `payload`. Raise RdbTrailerError or RdbError."""
    if legacy.is_legacy_payload(payload):
        return decode_payload(encode_payload(legacy.decode_legacy_payload(payload)))  # validates it
    reader = _open_payload(payload)
    record = read_record(reader, reader.read_byte(), get_payload_version(payload))
    if reader.offset < reader.size:
        raise RdbError(f"{reader.size - reader.offset} bytes follow the value", reader.offset)
    if is_empty(record):
        raise RdbError("the collection is empty", 1)
    return record


def find_paddings(payload: bytes) -> set[bool]:
    """Return the results of `iter_paddings` for the listpacks in `payload`. Raise RdbError."""
    reader = _open_payload(payload)
    listpacks = iter_listpacks(reader, reader.read_byte())
    return {is_padded for listpack in listpacks for is_padded in iter_paddings(listpack)}


def encode_library_payload(sources: Iterable[bytes]) -> bytes:
    content = b"".join(bytes([rdb.OPCODE_FUNCTION]) + encode_string(source) for source in sources)
    return append_trailer(content, rdb.REDIS_7_0_VERSION)


def decode_library_payload(payload: bytes, max_source_bytes: int) -> Iterator[bytes]:
    """Yield the source of each function library in `payload`. Raise RdbTrailerError or RdbError."""
    reader = _open_payload(payload)
    reader.max_decompressed_bytes = max_source_bytes
    while reader.offset < reader.size:
        if reader.read_byte() != rdb.OPCODE_FUNCTION:
            raise RdbError("given type is not a function")
        yield reader.read_string()


def get_payload_version(payload: bytes) -> int:
    return int.from_bytes(payload[VERSION_SLICE], "little")


def append_trailer(content: bytes, version: int) -> bytes:
    data = content + version.to_bytes(2, "little")
    return data + compute_checksum(data).to_bytes(CHECKSUM_BYTES, "little")


def _open_payload(payload: bytes) -> RdbReader:
    """Check the trailer of `payload`, and return a reader of its content."""
    size = len(payload) - TRAILER_BYTES
    checksum = int.from_bytes(payload[-CHECKSUM_BYTES:], "little")
    if size < 0 or checksum != compute_checksum(memoryview(payload)[:-CHECKSUM_BYTES]):
        raise RdbTrailerError("the checksum is wrong", max(len(payload) - CHECKSUM_BYTES, 0))
    if (version := get_payload_version(payload)) not in rdb.KNOWN_VERSIONS:
        raise RdbTrailerError(describe_unknown_version(version), size)
    return RdbReader(io.BytesIO(payload), size)
