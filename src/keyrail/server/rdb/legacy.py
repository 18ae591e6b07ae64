"""Read the DUMP payloads of keyrail 0.2.0.

A payload is a value's storage type, header and sorted rows in MessagePack, followed by a format tag
and a CRC-32. The rows are those of PostgreSQL schema 1. They are decoded here, and not by the value
classes, so that the layout of stored rows can change.
"""

import struct
import zlib
from collections.abc import Iterator

import msgspec

from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb.conversion import convert_to_record
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.records import (
    ConsumerRecord,
    GroupRecord,
    HashRecord,
    ListRecord,
    PendingRecord,
    Record,
    SetRecord,
    SortedSetRecord,
    StreamRecord,
)
from keyrail.server.values.base import VALUE_CLASSES, Element

_FORMAT_TAG = b"keyrail1"
_TRAILER_BYTES = len(_FORMAT_TAG) + 4
_STREAM_HEADER = struct.Struct(">16s16sq")  # last ID, maximum deleted ID, entries added
_GROUP_ROW = struct.Struct(">16sq")  # last ID, entries read
_ENTRY, _GROUP, _CONSUMER = 1, 2, 3


def is_legacy_payload(payload: bytes) -> bool:
    if not payload.startswith(_FORMAT_TAG, max(len(payload) - _TRAILER_BYTES, 0)):
        return False
    return payload[-4:] == zlib.crc32(payload[:-_TRAILER_BYTES]).to_bytes(4)


def decode_legacy_payload(payload: bytes) -> Record:
    """Return the value in `payload`, without validating its contents. Raise RdbError."""
    try:
        return _build_record(
            *msgspec.msgpack.decode(
                payload[:-_TRAILER_BYTES], type=tuple[str, bytes, list[Element]]
            )
        )
    except (ArithmeticError, LookupError, ValueError, CommandError, struct.error):
        raise RdbError("the rows of a keyrail 0.2.0 payload are malformed", 0) from None


def _build_record(storage_type: str, header: bytes, rows: list[Element]) -> Record:
    if storage_type in ("hash", "set") and header:  # the insertion order of a small table
        rows = [rows[row_index] for row_index in header]
    match storage_type:
        case "":
            return header
        case "buffer":
            return b"".join(row.data for row in rows)
        case "list":
            return ListRecord([row.data for row in rows])
        case "set":
            return SetRecord(dict.fromkeys(row.id for row in rows))
        case "zset":
            return SortedSetRecord({row.id: row.number or 0.0 for row in rows})
        case "hash":
            expiry_times = {row.id: _get_time(row) for row in rows if row.number is not None}
            return HashRecord({row.id: row.data for row in rows}, expiry_times)
        case "stream":
            return _build_stream(header, rows)
        case "json" | "bloom":
            return convert_to_record(VALUE_CLASSES[storage_type].from_elements(header, rows))
    raise ValueError("unknown storage type")


def _build_stream(header: bytes, rows: list[Element]) -> StreamRecord:
    last_id, max_deleted_id, entries_added = _STREAM_HEADER.unpack(header)
    stream = StreamRecord({}, _parse_id(last_id), _parse_id(max_deleted_id), abs(entries_added))
    for row in rows:
        tag, id_suffix = row.id[0], row.id[1:]
        if tag == _ENTRY:
            stream.entries[_parse_id(id_suffix)] = tuple(_split_strings(row.data))
        elif tag == _GROUP:
            last_id, entries_read = _GROUP_ROW.unpack(row.data)
            stream.groups[id_suffix] = GroupRecord(_parse_id(last_id), entries_read)
        else:
            name = next(_split_strings(id_suffix), b"")
            group, id_suffix = stream.groups[name], id_suffix[4 + len(name) :]
            number = int.from_bytes(row.data[:8], signed=tag == _CONSUMER)
            if tag == _CONSUMER:
                group.consumers[id_suffix] = ConsumerRecord(_get_time(row), number)
            else:
                delivery = PendingRecord(row.data[8:], _get_time(row), number)
                group.pending[_parse_id(id_suffix)] = delivery
    return stream


def _parse_id(data: bytes) -> int:
    return int.from_bytes(struct.unpack("16s", data)[0])


def _get_time(row: Element) -> int:
    if row.number is None or not 0 <= row.number < 1 << 63:
        raise ValueError("a row's time is out of range")
    return int(row.number)


def _split_strings(data: bytes) -> Iterator[bytes]:
    """Yield the strings in `data`, each of which follows its 4-byte length."""
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start])
        yield data[start:end]
