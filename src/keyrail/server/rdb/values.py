"""Read a value of any encoding into a record, and encode a record for a given RDB version."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

from keyrail.server.rdb import constants as rdb
from keyrail.server.rdb.containers import (
    ContainerDecoder,
    decode_intset,
    decode_listpack,
    decode_ziplist,
    decode_zipmap,
    read_container,
)
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.modules import encode_module_record, read_module_record
from keyrail.server.rdb.primitives import (
    RdbReader,
    encode_double,
    encode_int64,
    encode_length,
    encode_string,
)
from keyrail.server.rdb.records import (
    HashRecord,
    ListRecord,
    Record,
    SetRecord,
    SortedSetRecord,
    StreamRecord,
)
from keyrail.server.rdb.streams import encode_stream, read_stream, select_stream_type

T = TypeVar("T")

_PLAIN_NODE, _PACKED_NODE = 1, 2
_SPECIAL_TEXT_SCORES = {253: b"nan", 254: b"inf", 255: b"-inf"}
_VALKEY_NO_EXPIRY = -1
_SINGLE_LISTPACK_TYPES = (
    rdb.HASH_LISTPACK,
    rdb.HASH_LISTPACK_WITH_TTLS,
    rdb.SET_LISTPACK,
    rdb.ZSET_LISTPACK,
)


def read_record(reader: RdbReader, type_byte: int, version: int) -> Record:
    """Read the body of a value of `type_byte`, which `version` wrote. Raise RdbError."""
    if type_byte == rdb.STRING:
        return reader.read_string()
    offset, read_body = reader.offset, _READERS.get(type_byte)
    is_valkey_type = type_byte == rdb.VALKEY_HASH_WITH_TTLS
    is_foreign = type_byte > rdb.STREAM_3 and is_valkey_type != (version == rdb.VALKEY_9_VERSION)
    if read_body is None or is_foreign:
        name = " (array)" if type_byte == rdb.ARRAY and not is_foreign else ""
        raise RdbError(f"value type {type_byte}{name} is not supported", offset)
    try:
        return read_body(reader)
    except RdbError as error:
        if error.offset is not None:
            raise
        raise RdbError(error.reason, offset) from None


def iter_listpacks(reader: RdbReader, type_byte: int) -> Iterator[bytes]:
    """Yield the listpacks in the body of a value of `type_byte`, without decoding their items."""
    if type_byte in rdb.STREAM_TYPES:
        for _ in range(reader.read_count()):
            reader.read_string()  # the node's base ID
            yield reader.read_string()
    elif type_byte == rdb.LIST_QUICKLIST_2:
        for _ in range(reader.read_count()):
            node_type, node = reader.read_length(), reader.read_string()
            if node_type == _PACKED_NODE:
                yield node
    elif type_byte in _SINGLE_LISTPACK_TYPES:
        if type_byte == rdb.HASH_LISTPACK_WITH_TTLS:
            reader.read_int64()
        yield reader.read_string()


def is_empty(record: Record) -> bool:
    """Return whether `record` is a collection without elements, which no key can hold."""
    match record:
        case ListRecord(items) | SetRecord(items) | SortedSetRecord(items) | HashRecord(items):
            return not items
    return False


def _read_strings(reader: RdbReader, strings_per_item: int = 1) -> list[bytes]:
    return [reader.read_string() for _ in range(reader.read_count() * strings_per_item)]


def _read_quicklist(reader: RdbReader, has_node_types: bool) -> ListRecord:
    items: list[bytes] = []
    decode = decode_listpack if has_node_types else decode_ziplist
    for _ in range(reader.read_count()):
        node_type = reader.read_length() if has_node_types else _PACKED_NODE
        if node_type == _PACKED_NODE:
            items += read_container(reader, decode)
        elif node_type == _PLAIN_NODE:
            items.append(reader.read_string())
        else:
            raise RdbError(f"a list node's type must be 1 or 2, not {node_type}", reader.offset - 1)
    return ListRecord(items)


def _read_sorted_set(reader: RdbReader, read_score: Callable[[RdbReader], float]) -> Record:
    pairs = [(reader.read_string(), read_score(reader)) for _ in range(reader.read_count())]
    return _build_sorted_set([member for member, _ in pairs], [score for _, score in pairs])


def _read_text_score(reader: RdbReader) -> float:
    size = reader.read_byte()
    return _parse_number(float, _SPECIAL_TEXT_SCORES.get(size) or reader.read_bytes(size))


def _read_hash_with_ttls(reader: RdbReader) -> HashRecord:
    """Each field follows its expiry time: 0 for none, or else 1 + its distance from a base time."""
    base_time, items, expiry_times = reader.read_int64(), [], {}
    for _ in range(reader.read_count()):
        distance, field = reader.read_length(), reader.read_string()
        items += [field, reader.read_string()]
        if distance:
            expiry_times[field] = base_time + distance - 1
    return _build_hash(items, expiry_times)


def _read_listpack_hash_with_ttls(reader: RdbReader) -> HashRecord:
    """Each field is followed by its value and its expiry time, which is 0 for none."""
    reader.read_int64()  # the earliest expiry time
    fields, values, times = _split_columns(read_container(reader, decode_listpack), 3)
    expiry_times = {
        field: _parse_number(int, time)
        for field, time in zip(fields, times, strict=True)
        if time != b"0"
    }
    return _build_hash(list(chain(*zip(fields, values, strict=True))), expiry_times)


def _read_valkey_hash_with_ttls(reader: RdbReader) -> HashRecord:
    items, expiry_times = [], {}
    for _ in range(reader.read_count()):
        items += [field := reader.read_string(), reader.read_string()]
        if (expires_at := reader.read_int64()) != _VALKEY_NO_EXPIRY:
            expiry_times[field] = expires_at
    return _build_hash(items, expiry_times)


def _build_set(members: list[bytes]) -> SetRecord:
    return SetRecord(_build_mapping(members, [None] * len(members)))


def _build_hash(items: list[bytes], expiry_times: dict[bytes, int] | None = None) -> HashRecord:
    if expiry_times and not all(0 < time < 1 << 63 for time in expiry_times.values()):
        raise RdbError("a hash field's expiry time must be a positive 64-bit integer")
    fields, values = _split_columns(items, 2)
    return HashRecord(_build_mapping(fields, values), expiry_times or {})


def _build_packed_sorted_set(items: list[bytes]) -> SortedSetRecord:
    members, scores = _split_columns(items, 2)
    return _build_sorted_set(members, [_parse_number(float, score) for score in scores])


def _build_sorted_set(members: list[bytes], scores: list[float]) -> SortedSetRecord:
    if any(map(math.isnan, scores)):
        raise RdbError("a sorted set has a score that is not a number")
    return SortedSetRecord(_build_mapping(members, scores))


def _build_mapping(members: list[bytes], values: Iterable[T]) -> dict[bytes, T]:
    mapping = dict(zip(members, values, strict=True))
    if len(mapping) < len(members):
        raise RdbError("a collection has the same member twice")
    return mapping


def _split_columns(items: list[bytes], column_count: int) -> Sequence[list[bytes]]:
    if len(items) % column_count:
        raise RdbError(f"a container must have a multiple of {column_count} items: {len(items)}")
    return [items[index::column_count] for index in range(column_count)]


def _parse_number(parse: Callable[[bytes], T], text: bytes) -> T:
    try:
        return parse(text)
    except ValueError:
        raise RdbError("a score or an expiry time is not a number") from None


def _make_container_reader(
    decode: ContainerDecoder, build_record: Callable[[list[bytes]], Record]
) -> Callable[[RdbReader], Record]:
    return lambda reader: build_record(read_container(reader, decode))


_READERS: dict[int, Callable[[RdbReader], Record]] = {
    rdb.LIST: lambda reader: ListRecord(_read_strings(reader)),
    rdb.LIST_ZIPLIST: _make_container_reader(decode_ziplist, ListRecord),
    rdb.LIST_QUICKLIST: partial(_read_quicklist, has_node_types=False),
    rdb.LIST_QUICKLIST_2: partial(_read_quicklist, has_node_types=True),
    rdb.SET: lambda reader: _build_set(_read_strings(reader)),
    rdb.SET_INTSET: _make_container_reader(decode_intset, _build_set),
    rdb.SET_LISTPACK: _make_container_reader(decode_listpack, _build_set),
    rdb.ZSET: partial(_read_sorted_set, read_score=RdbReader.read_double),
    rdb.ZSET_TEXT_SCORES: partial(_read_sorted_set, read_score=_read_text_score),
    rdb.ZSET_ZIPLIST: _make_container_reader(decode_ziplist, _build_packed_sorted_set),
    rdb.ZSET_LISTPACK: _make_container_reader(decode_listpack, _build_packed_sorted_set),
    rdb.HASH: lambda reader: _build_hash(_read_strings(reader, 2)),
    rdb.HASH_ZIPMAP: _make_container_reader(decode_zipmap, _build_hash),
    rdb.HASH_ZIPLIST: _make_container_reader(decode_ziplist, _build_hash),
    rdb.HASH_LISTPACK: _make_container_reader(decode_listpack, _build_hash),
    rdb.HASH_WITH_TTLS: _read_hash_with_ttls,
    rdb.HASH_LISTPACK_WITH_TTLS: _read_listpack_hash_with_ttls,
    rdb.VALKEY_HASH_WITH_TTLS: _read_valkey_hash_with_ttls,
    rdb.MODULE: read_module_record,
    **{type_byte: partial(read_stream, type_byte=type_byte) for type_byte in rdb.STREAM_TYPES},
}


def encode_record(
    record: Record, dialect: rdb.RdbDialect = rdb.DEFAULT_DIALECT
) -> tuple[int, bytes]:
    """Return the type byte and the body of `record`, for a server that reads `dialect`.

    Raise RdbError if `record` has field TTLs or idempotent IDs, and `dialect` cannot hold them.
    """
    if isinstance(record, bytes):
        return rdb.STRING, encode_string(record)
    type_byte, parts = _encode_collection(record, dialect)
    return type_byte, b"".join(parts)


def _encode_collection(record: Record, dialect: rdb.RdbDialect) -> tuple[int, Iterable[bytes]]:
    assert not isinstance(record, bytes)
    match record:
        case ListRecord(items):
            return rdb.LIST, [encode_length(len(items)), *map(encode_string, items)]
        case SetRecord(members):
            return rdb.SET, [encode_length(len(members)), *map(encode_string, members)]
        case SortedSetRecord(scores):
            pairs = (encode_string(name) + encode_double(score) for name, score in scores.items())
            return rdb.ZSET, [encode_length(len(scores)), *pairs]
        case HashRecord():
            return _encode_hash(record, dialect.max_version)
        case StreamRecord():
            type_byte = select_stream_type(record, dialect)
            return type_byte, encode_stream(record, type_byte, dialect.pads_back_lengths)
    return rdb.MODULE, encode_module_record(record)


def _encode_hash(record: HashRecord, max_version: int) -> tuple[int, Iterable[bytes]]:
    fields, expiry_times = record.fields, record.expiry_times
    parts = [encode_length(len(fields))]
    if not expiry_times:
        parts += map(encode_string, chain.from_iterable(fields.items()))
        return rdb.HASH, parts
    if max_version < rdb.REDIS_7_4_VERSION:
        raise RdbError("hash field TTLs need Redis 7.4 or Valkey 9")
    if max_version == rdb.VALKEY_9_VERSION:
        for field, value in fields.items():
            expires_at = expiry_times.get(field, _VALKEY_NO_EXPIRY)
            parts += encode_string(field), encode_string(value), encode_int64(expires_at)
        return rdb.VALKEY_HASH_WITH_TTLS, parts
    base_time = min(expiry_times.values())
    for field, value in fields.items():
        distance = expiry_times[field] - base_time + 1 if field in expiry_times else 0
        parts += encode_length(distance), encode_string(field), encode_string(value)
    return rdb.HASH_WITH_TTLS, [encode_int64(base_time), *parts]
