"""The body of a stream: nodes of entries, counters, consumer groups, and deduplication state.

A node is a base ID and a listpack. The listpack starts with the node's live and deleted entry
counts and a list of field names. Each entry then has flags, its ID as a difference from the base
ID, its content, and the number of items that it took. An entry that has the node's field names
stores only its values. A deleted entry stays in its node, with a flag.

A group lists its pending entries, and then each consumer lists the IDs of those that it owns. An
entry that XNACK released has no owner. It is given to a consumer with an empty name, which is how
Redis reports it, and its delivery time of 0 lets any consumer claim it at once.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.rdb.constants import (
    MIN_VERSION_BY_TYPE,
    STREAM_1,
    STREAM_2,
    STREAM_3,
    STREAM_4,
    STREAM_5,
    RdbDialect,
)
from keyrail.server.rdb.containers import decode_listpack, encode_listpack, read_container
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.primitives import RdbReader, encode_int64, encode_length, encode_string
from keyrail.server.rdb.records import (
    ConsumerRecord,
    DeduplicationRecord,
    GroupRecord,
    PendingRecord,
    StreamRecord,
)
from keyrail.server.values.stream_ids import ID_BYTES, MAX_ID_PART, SEQUENCE_BITS

_DELETED, _SAME_FIELDS = 1, 2
_UNKNOWN = -1
_MAX_NODE_ENTRIES = 100
_MAX_NODE_BYTES = 4096

_Entry = tuple[int, Sequence[bytes]]


def read_stream(reader: RdbReader, type_byte: int) -> StreamRecord:
    entries = _read_entries(reader)
    offset, length, last_id = reader.offset, reader.read_length(), _read_id(reader)
    stream = StreamRecord(entries, last_id, 0, length)
    if type_byte >= STREAM_2:
        _read_id(reader)  # the first entry's
        stream.max_deleted_id, stream.entries_added = _read_id(reader), reader.read_length()
    if length != len(entries) or not length <= stream.entries_added <= INT64_MAX:
        reason = (
            f"a stream has {len(entries)} entries, but states a length of {length} and "
            f"{stream.entries_added} entries added"
        )
        raise RdbError(reason, offset)
    if last_id < next(reversed(entries), 0):
        raise RdbError("a stream has an entry after its last ID", offset)
    for _ in range(reader.read_count()):
        offset, name = reader.offset, reader.read_string()
        if name in stream.groups:
            raise RdbError("a stream has two consumer groups with the same name", offset)
        stream.groups[name] = _read_group(reader, type_byte, stream)
    if type_byte >= STREAM_4:
        stream.deduplication = _read_deduplication(reader)
    return stream


def _read_id(reader: RdbReader) -> int:
    return reader.read_length() << SEQUENCE_BITS | reader.read_length()


def _read_raw_id(reader: RdbReader) -> int:
    return int.from_bytes(reader.read_bytes(ID_BYTES))


def _read_entries(reader: RdbReader) -> dict[int, Sequence[bytes]]:
    entries: dict[int, Sequence[bytes]] = {}
    previous_id = 0
    for _ in range(reader.read_count()):
        offset, base_id = reader.offset, reader.read_string()
        if len(base_id) != ID_BYTES:
            raise RdbError(f"a stream ID must have {ID_BYTES} bytes, not {len(base_id)}", offset)
        items = read_container(reader, decode_listpack)
        try:
            node_entries = list(_decode_node(int.from_bytes(base_id), iter(items)))
        except ValueError:  # its message can quote an item
            raise RdbError("a stream node has a malformed entry", offset) from None
        for entry_id, fields in node_entries:
            if entry_id <= previous_id:
                raise RdbError("a stream's entry IDs are not in ascending order", offset)
            entries[previous_id := entry_id] = fields
    return entries


def _decode_node(base_id: int, items: Iterator[bytes]) -> Iterator[_Entry]:
    """Yield the live entries among a node's `items`. Raise ValueError if they are malformed."""
    base_time, base_sequence = divmod(base_id, 1 << SEQUENCE_BITS)
    _, _, name_count = islice(items, 3)
    *names, _ = islice(items, int(name_count) + 1)
    for flag_text in items:
        flags, (time_difference, sequence_difference) = int(flag_text), islice(items, 2)
        if flags & _SAME_FIELDS:
            fields = tuple(chain(*zip(names, islice(items, len(names)), strict=True)))
        else:
            fields = tuple(islice(items, 2 * int(next(items, b""))))
        if not fields or next(items, None) is None:
            raise ValueError("an entry is empty or incomplete")
        if not flags & _DELETED:
            time = base_time + int(time_difference) & MAX_ID_PART
            sequence = base_sequence + int(sequence_difference) & MAX_ID_PART
            yield time << SEQUENCE_BITS | sequence, fields


def _read_group(reader: RdbReader, type_byte: int, stream: StreamRecord) -> GroupRecord:
    offset, last_id = reader.offset, _read_id(reader)
    if type_byte >= STREAM_2:
        entries_read = _to_signed(reader.read_length())
    else:
        entries_read = _estimate_entries_read(stream, last_id)
    group, pending_count = GroupRecord(last_id, entries_read), reader.read_count()
    deliveries = {
        _read_raw_id(reader): (reader.read_int64(), reader.read_length())
        for _ in range(pending_count)
    }

    def read_owned_ids(consumer_name: bytes) -> None:
        for _ in range(reader.read_count()):
            if (entry_id := _read_raw_id(reader)) not in deliveries:
                reason = "a consumer owns an entry that is not pending or has another owner"
                raise RdbError(reason, reader.offset - ID_BYTES)
            group.pending[entry_id] = PendingRecord(consumer_name, *deliveries.pop(entry_id))
            group.consumers.setdefault(consumer_name, ConsumerRecord(0, _UNKNOWN))

    for _ in range(reader.read_count()):
        name, seen_at = reader.read_string(), reader.read_int64()
        if name in group.consumers:
            raise RdbError("a consumer group has two consumers with the same name", offset)
        active_at = reader.read_int64() if type_byte >= STREAM_3 else seen_at
        group.consumers[name] = ConsumerRecord(seen_at, active_at)
        read_owned_ids(name)
    if type_byte >= STREAM_5:
        read_owned_ids(b"")
    if len(group.pending) != pending_count:
        raise RdbError("a consumer group has a pending entry without an owner", offset)
    if not _has_valid_numbers(group):
        raise RdbError("a consumer group has a time or a counter that is out of range", offset)
    return group


def _has_valid_numbers(group: GroupRecord) -> bool:
    return (
        group.entries_read >= _UNKNOWN
        and all(
            consumer.seen_at >= 0 and consumer.active_at >= _UNKNOWN
            for consumer in group.consumers.values()
        )
        and all(delivery.delivered_at >= 0 for delivery in group.pending.values())
    )


def _estimate_entries_read(stream: StreamRecord, last_delivered_id: int) -> int:
    """Return the counter that Redis gives a group from a version that did not store one."""
    if not stream.entries or last_delivered_id == stream.last_id:
        return stream.entries_added
    first_id = next(iter(stream.entries))
    return int(last_delivered_id == first_id) if last_delivered_id <= first_id else _UNKNOWN


def _read_deduplication(reader: RdbReader) -> DeduplicationRecord:
    state = DeduplicationRecord(reader.read_length(), reader.read_length())
    for _ in range(reader.read_count()):
        producer, id_count = reader.read_string(), reader.read_count()
        state.producers[producer] = {
            reader.read_string(): _read_id(reader) for _ in range(id_count)
        }
    state.added_count, state.duplicate_count = reader.read_length(), reader.read_length()
    return state


def remove_expired_ids(state: DeduplicationRecord, now_ms: int) -> None:
    """Remove the idempotent IDs whose entries are older than the retention time, as Redis does."""
    min_entry_id = (now_ms - 1000 * state.retention_seconds + 1) << SEQUENCE_BITS
    state.producers = {
        producer: live_ids
        for producer, entry_ids in state.producers.items()
        if (live_ids := {name: entry for name, entry in entry_ids.items() if entry >= min_entry_id})
    }


def select_stream_type(stream: StreamRecord, dialect: RdbDialect) -> int:
    """Return the type byte with which to encode `stream` for `dialect`.

    Raise RdbError if `stream` has idempotent IDs, and `dialect` cannot hold them.
    """
    state = stream.deduplication
    has_custom_settings = state.settings != DeduplicationRecord().settings
    if dialect.stores_deduplication and (state.producers or has_custom_settings):
        return STREAM_4
    if state.producers:
        raise RdbError(
            "a stream's idempotent IDs (XADD IDMP) need Redis 8.6: copy it again after they have "
            "expired, which takes the stream's IDMP-DURATION"
        )
    return max(
        type_byte
        for type_byte in (STREAM_1, STREAM_2, STREAM_3)
        if MIN_VERSION_BY_TYPE[type_byte] <= dialect.max_version
    )


def encode_stream(stream: StreamRecord, type_byte: int, pads_back_lengths: bool) -> list[bytes]:
    """Encode `stream` as `type_byte`, which is at most STREAM_4, without what that type lacks."""
    nodes = [_encode_node(entries, pads_back_lengths) for entries in _split_entries(stream)]
    parts = [encode_length(len(nodes)), *nodes]
    parts += encode_length(len(stream.entries)), _encode_id(stream.last_id)
    if type_byte >= STREAM_2:
        parts += _encode_id(next(iter(stream.entries), 0)), _encode_id(stream.max_deleted_id)
        parts.append(encode_length(stream.entries_added))
    parts.append(encode_length(len(stream.groups)))
    for name, group in stream.groups.items():
        parts += encode_string(name), *_encode_group(group, type_byte)
    if type_byte >= STREAM_4:
        parts += _encode_deduplication(stream.deduplication)
    return parts


def _encode_id(entry_id: int) -> bytes:
    return encode_length(entry_id >> SEQUENCE_BITS) + encode_length(entry_id & MAX_ID_PART)


def _split_entries(stream: StreamRecord) -> Iterator[list[_Entry]]:
    """Yield the entries of each node, within Redis's default limits for a node."""
    node_entries: list[_Entry] = []
    node_size = 0
    for entry in stream.entries.items():
        entry_size = sum(map(len, entry[1]))
        is_full = len(node_entries) == _MAX_NODE_ENTRIES or node_size + entry_size > _MAX_NODE_BYTES
        if node_entries and is_full:
            yield node_entries
            node_entries, node_size = [], 0
        node_entries.append(entry)
        node_size += entry_size
    if node_entries:
        yield node_entries


def _encode_node(entries: list[_Entry], pads_back_lengths: bool) -> bytes:
    base_id, names = entries[0][0], entries[0][1][::2]
    items: list[bytes | int] = [len(entries), 0, len(names), *names, 0]
    for entry_id, fields in entries:
        time_difference = (entry_id >> SEQUENCE_BITS) - (base_id >> SEQUENCE_BITS)
        differences = _to_signed(time_difference), _to_signed(entry_id - base_id)
        if fields[::2] == names:
            items += _SAME_FIELDS, *differences, *fields[1::2], len(names) + 3
        else:
            items += 0, *differences, len(fields) // 2, *fields, len(fields) + 4
    listpack = encode_listpack(items, pads_back_lengths)
    return encode_string(base_id.to_bytes(ID_BYTES)) + encode_string(listpack)


def _encode_group(group: GroupRecord, type_byte: int) -> list[bytes]:
    parts = [_encode_id(group.last_id)]
    if type_byte >= STREAM_2:
        parts.append(encode_length(group.entries_read & MAX_ID_PART))
    parts.append(encode_length(len(group.pending)))
    raw_ids_by_owner = defaultdict(list)
    for entry_id, (consumer_name, delivered_at, delivery_count) in sorted(group.pending.items()):
        raw_ids_by_owner[consumer_name].append(raw_id := entry_id.to_bytes(ID_BYTES))
        parts += raw_id, encode_int64(delivered_at), encode_length(delivery_count)
    parts.append(encode_length(len(group.consumers)))
    for name, consumer in group.consumers.items():
        parts += encode_string(name), encode_int64(consumer.seen_at)
        if type_byte >= STREAM_3:
            parts.append(encode_int64(consumer.active_at))
        parts += encode_length(len(raw_ids_by_owner[name])), *raw_ids_by_owner[name]
    return parts


def _encode_deduplication(state: DeduplicationRecord) -> list[bytes]:
    parts = [*map(encode_length, state.settings), encode_length(len(state.producers))]
    for producer, entry_ids in state.producers.items():
        parts += encode_string(producer), encode_length(len(entry_ids))
        for idempotent_id, entry_id in entry_ids.items():
            parts += encode_string(idempotent_id), _encode_id(entry_id)
    return [*parts, encode_length(state.added_count), encode_length(state.duplicate_count)]


def _to_signed(number: int) -> int:
    """Interpret the low 64 bits of `number` as a signed integer."""
    return (number + (1 << 63) & MAX_ID_PART) - (1 << 63)
