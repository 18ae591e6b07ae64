"""Convert between records and the engine's values. No other module here uses the value classes."""

import struct
from typing import Any

from keyrail.server.algorithms.json.text import parse_json, serialize_json
from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb import modules
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.records import (
    ConsumerRecord,
    GroupRecord,
    HashRecord,
    ListRecord,
    ModuleField,
    ModuleRecord,
    PendingRecord,
    Record,
    SetRecord,
    SortedSetRecord,
    StreamRecord,
)
from keyrail.server.settings import ServerSettings
from keyrail.server.values.base import LoadedValue
from keyrail.server.values.bloom import CHAIN_HEADER, SUB_FILTER_HEADER, BloomFilter
from keyrail.server.values.buffer import StringBuffer
from keyrail.server.values.document import MAX_DOCUMENT_BYTES, JsonDocument
from keyrail.server.values.hash import MAX_FIELD_EXPIRY_MS, Hash
from keyrail.server.values.list import List
from keyrail.server.values.set import Set
from keyrail.server.values.sorted_set import SortedSet
from keyrail.server.values.stream import StreamValue
from keyrail.server.values.stream_group import ConsumerGroup
from keyrail.server.values.stream_ids import MAX_ID

_JSON_ENCODING_VERSION = 3  # the document's text
_BLOOM_ENCODING_VERSION = 4
_BLOOM_HEADER_FIELD_COUNT = 4
_SUB_FILTER_FIELD_COUNT = 8
_OPCODE_BY_TYPE = {int: modules.UNSIGNED, float: modules.DOUBLE, bytes: modules.STRING}


def convert_to_record(value: LoadedValue) -> Record:
    """Return the contents of `value`. The record is valid only until `value` is modified."""
    match value:
        case bytes():
            return value
        case StringBuffer():
            return bytes(value.data)
        case List():
            return ListRecord(value.get_range(0, len(value)))
        case Set():
            return SetRecord(dict.fromkeys(value))
        case SortedSet():  # Redis inserts members fastest in descending order
            members = reversed(value.get_range(0, len(value)))
            return SortedSetRecord({member: score for score, member in members})
        case Hash():
            fields = value.members if value.next_element_expiry else ()
            expiry_times = {field: time for field in fields if (time := value.get_expiry(field))}
            return HashRecord(value.members, expiry_times)
        case StreamValue():
            entries = dict(value.log.iter_range(0, MAX_ID))
            groups = {name: _build_group_record(group) for name, group in value.groups.items()}
            return StreamRecord(
                entries, value.last_id, value.max_deleted_id, value.entries_added, groups
            )
        case JsonDocument():
            text = serialize_json(value.root[0][0])
            return _build_module_record(modules.JSON_TYPE_NAME, _JSON_ENCODING_VERSION, [text])
    assert isinstance(value, BloomFilter)
    return _build_bloom_record(value)


def convert_to_value(record: Record, settings: ServerSettings) -> LoadedValue:
    """Return a new value with the contents of `record`, which must not be empty.

    Raise RdbError, without an offset, if the engine lacks its type or it exceeds a limit.
    """
    match record:
        case bytes():
            return record
        case ListRecord(items):
            list_value = List()
            list_value.push(items, at_head=False)
            return list_value
        case SetRecord(members):
            return Set.from_members(members)
        case SortedSetRecord(scores):
            return SortedSet(zip(scores.values(), scores, strict=True))
        case HashRecord():
            return _build_hash(record)
        case StreamRecord():
            return _build_stream(record, settings)
    return _build_module_value(record)


def _build_hash(record: HashRecord) -> Hash:
    value = Hash()
    for field, data in record.fields.items():
        value.put(field, data)
    for field, expires_at in record.expiry_times.items():
        if expires_at > MAX_FIELD_EXPIRY_MS:
            raise RdbError(
                f"a hash field's expiry time must be at most {MAX_FIELD_EXPIRY_MS} ms, "
                f"not {expires_at}"
            )
        value.set_expiry(field, expires_at)
    return value


def _build_group_record(group: ConsumerGroup) -> GroupRecord:
    consumers = {
        name: ConsumerRecord(consumer.seen_at, consumer.active_at)
        for name, consumer in group.consumers.items()
    }
    pending = {
        entry_id: PendingRecord(
            delivery.consumer.name, delivery.delivered_at, delivery.delivery_count
        )
        for entry_id, delivery in group.pending.items()
    }
    return GroupRecord(group.last_id, group.entries_read, consumers, pending)


def _build_stream(record: StreamRecord, settings: ServerSettings) -> StreamValue:
    stream = StreamValue()
    for entry_id, fields in record.entries.items():
        stream.append(entry_id, fields, settings)
    stream.set_metadata(record.last_id, record.max_deleted_id, record.entries_added)
    for group_name, group_record in record.groups.items():
        group = stream.add_group(group_name)
        group.set_position(group_record.last_id, group_record.entries_read)
        for name, (seen_at, active_at) in group_record.consumers.items():
            group.mark_consumer_active(group.touch_consumer(name, seen_at), active_at)
        for entry_id, (name, delivered_at, delivery_count) in group_record.pending.items():
            group.deliver_entry(entry_id, group.consumers[name], delivered_at, delivery_count)
    return stream


def _build_module_record(type_name: str, encoding_version: int, values: list[Any]) -> ModuleRecord:
    fields = [ModuleField(_OPCODE_BY_TYPE[type(value)], value) for value in values]
    return ModuleRecord(type_name, encoding_version, fields)


def _build_bloom_record(bloom: BloomFilter) -> ModuleRecord:
    values: list[Any] = list(CHAIN_HEADER.unpack_from(bloom.encode_header()))
    for part in bloom.sub_filters:
        bits = bytes(memoryview(bloom.data)[part.start : part.start + part.length])
        values += part.capacity, part.error_rate, part.hash_count, part.bits_per_item
        values += part.length * 8, 0, bits, part.item_count
    return _build_module_record(modules.BLOOM_TYPE_NAME, _BLOOM_ENCODING_VERSION, values)


def _build_module_value(record: ModuleRecord) -> LoadedValue:
    name, version = record.type_name, record.encoding_version
    if (name, version) == (modules.JSON_TYPE_NAME, _JSON_ENCODING_VERSION):
        build_value = _build_document
    elif (name, version) == (modules.BLOOM_TYPE_NAME, _BLOOM_ENCODING_VERSION):
        build_value = _build_bloom_filter
    else:
        raise RdbError(f"unknown module type {name} (encoding version {version})")
    try:
        return build_value([field.value for field in record.fields])
    except (CommandError, TypeError, ValueError, struct.error):  # a message can quote the value
        raise RdbError(f"a value of module type {name} is malformed or too large") from None


def _build_document(values: list[Any]) -> LoadedValue:
    [text] = values
    if len(text) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"a document must have at most {MAX_DOCUMENT_BYTES} bytes")
    document = JsonDocument()
    document.set_node_value(document.root, parse_json(text))
    return document


def _build_bloom_filter(values: list[Any]) -> LoadedValue:
    """Rebuild the header of BF.SCANDUMP from `values`, so that the filter validates it."""
    header, bit_arrays = CHAIN_HEADER.pack(*values[:_BLOOM_HEADER_FIELD_COUNT]), []
    for start in range(_BLOOM_HEADER_FIELD_COUNT, len(values), _SUB_FILTER_FIELD_COUNT):
        fields = values[start : start + _SUB_FILTER_FIELD_COUNT]
        capacity, error_rate, hash_count, bits_per_item, bit_count, shift, bits, item_count = fields
        header += SUB_FILTER_HEADER.pack(
            len(bits), bit_count, item_count, error_rate, bits_per_item, hash_count, capacity, shift
        )
        bit_arrays.append(bits)
    bloom = BloomFilter.from_elements(header, ())
    bloom.write(0, b"".join(bit_arrays))
    return bloom
