"""A consumer group: its last delivered ID, its consumers and its pending entries list (PEL).

A pending entry has been delivered to a consumer but not acknowledged. The group and each of its
consumers keep their pending IDs sorted, for range queries. `stream_rows` defines the stored rows.
"""

from collections.abc import Iterator

from sortedcontainers import SortedList

from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.values import stream_rows as rows
from keyrail.server.values.allocation import SORTED_LIST_OVERHEAD, is_sparse
from keyrail.server.values.base import Element
from keyrail.server.values.stream_ids import ID_BYTES

UNKNOWN = -1
"""The `entries_read` of a group if unknown, and the `active_at` of a consumer with no delivery."""

_BYTES_PER_GROUP = SORTED_LIST_OVERHEAD + 800
_BYTES_PER_CONSUMER = SORTED_LIST_OVERHEAD + 200
_BYTES_PER_PENDING_ENTRY = 220


class StreamConsumer:
    __slots__ = ("active_at", "name", "pending_ids", "seen_at")

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.seen_at = 0
        self.active_at = UNKNOWN
        self.pending_ids: SortedList[int] = SortedList()


class PendingDelivery:
    __slots__ = ("consumer", "delivered_at", "delivery_count")

    def __init__(self, consumer: StreamConsumer, delivered_at: int, delivery_count: int) -> None:
        self.consumer = consumer
        self.delivered_at = delivered_at
        self.delivery_count = delivery_count


class StreamAccounting:
    """The dirty set and the size estimate that a stream shares with its consumer groups.

    A reference from each group to the stream itself would create a reference cycle.
    """

    __slots__ = ("dirty", "size")

    def __init__(self) -> None:
        self.dirty: set[bytes] | None = None
        self.size = 0


class ConsumerGroup:
    __slots__ = (
        "_accounting",
        "_row_id_prefix",
        "consumers",
        "entries_read",
        "last_id",
        "name",
        "pending",
        "pending_ids",
    )

    def __init__(self, name: bytes, accounting: StreamAccounting) -> None:
        self.name = name
        self.last_id = 0
        self.entries_read = UNKNOWN
        self.consumers: dict[bytes, StreamConsumer] = {}
        self.pending: dict[int, PendingDelivery] = {}
        self.pending_ids: SortedList[int] = SortedList()  # the sorted keys of `pending`
        self._row_id_prefix = rows.prefix_with_length(name)
        self._accounting = accounting
        accounting.size += _BYTES_PER_GROUP + 2 * len(name)

    def set_position(self, last_id: int, entries_read: int) -> None:
        self.last_id, self.entries_read = last_id, entries_read
        if self._accounting.dirty is not None:
            self._accounting.dirty.add(rows.GROUP + self.name)

    def touch_consumer(self, name: bytes, now: int) -> StreamConsumer:
        """Set the seen time of the consumer `name` to `now`, creating the consumer if needed."""
        consumer = self.consumers.get(name)
        if consumer is None:
            consumer = self.consumers[name] = StreamConsumer(name)
            self._accounting.size += _BYTES_PER_CONSUMER + len(name)
        consumer.seen_at = now
        self._mark_consumer_dirty(name)
        return consumer

    def mark_consumer_active(self, consumer: StreamConsumer, now: int) -> None:
        consumer.active_at = now
        self._mark_consumer_dirty(consumer.name)

    def deliver_entry(
        self, entry_id: int, consumer: StreamConsumer, delivered_at: int, delivery_count: int
    ) -> None:
        """Add `entry_id` to the PEL of `consumer`, removing it from any previous consumer's."""
        previous_delivery = self.pending.get(entry_id)
        if previous_delivery is None:
            self.pending_ids.add(entry_id)
            consumer.pending_ids.add(entry_id)
            self._accounting.size += _BYTES_PER_PENDING_ENTRY
        elif previous_delivery.consumer is not consumer:
            previous_delivery.consumer.pending_ids.remove(entry_id)
            consumer.pending_ids.add(entry_id)
        self.pending[entry_id] = PendingDelivery(
            consumer, delivered_at, min(delivery_count, INT64_MAX)
        )
        self._mark_pending_dirty(entry_id)

    def acknowledge_entry(self, entry_id: int) -> bool:
        """Remove `entry_id` from the PEL, and return whether it was pending."""
        pending_delivery = self.pending.pop(entry_id, None)
        if pending_delivery is None:
            return False
        if is_sparse(self.pending):
            self.pending = dict(self.pending)
        self.pending_ids.remove(entry_id)
        pending_delivery.consumer.pending_ids.remove(entry_id)
        self._accounting.size -= _BYTES_PER_PENDING_ENTRY
        self._mark_pending_dirty(entry_id)
        return True

    def delete_consumer(self, name: bytes) -> int:
        """Delete the consumer `name` and its pending entries. Return the number of entries."""
        pending_count = sum(map(self.acknowledge_entry, list(self.consumers[name].pending_ids)))
        del self.consumers[name]
        self._accounting.size -= _BYTES_PER_CONSUMER + len(name)
        self._mark_consumer_dirty(name)
        return pending_count

    def delete_contents(self) -> None:
        """Delete all consumers, and mark every row of the group dirty so that it is removed."""
        for name in list(self.consumers):
            self.delete_consumer(name)
        self.set_position(0, UNKNOWN)
        self._accounting.size -= _BYTES_PER_GROUP + 2 * len(self.name)

    def _mark_consumer_dirty(self, name: bytes) -> None:
        if self._accounting.dirty is not None:
            self._accounting.dirty.add(rows.CONSUMER + self._row_id_prefix + name)

    def _mark_pending_dirty(self, entry_id: int) -> None:
        if self._accounting.dirty is not None:
            self._accounting.dirty.add(self.encode_pending_row_id(entry_id))

    # Stored rows

    def encode_pending_row_id(self, entry_id: int) -> bytes:
        return rows.PENDING + self._row_id_prefix + entry_id.to_bytes(ID_BYTES)

    def iter_elements(self) -> Iterator[Element]:
        yield self.build_group_row()
        yield from map(self._build_consumer_row, self.consumers)
        yield from map(self._build_pending_row, self.pending)

    def build_group_row(self) -> Element:
        data = self.last_id.to_bytes(ID_BYTES) + rows.pack_integer(self.entries_read)
        return Element(rows.GROUP + self.name, data)

    def get_child_row(self, tag: bytes, id_suffix: bytes) -> Element | None:
        """Return the row of a consumer or a pending entry, or None if it has been removed.

        `id_suffix` is the part of the row ID after the group name.
        """
        if tag == rows.CONSUMER:
            return self._build_consumer_row(id_suffix) if id_suffix in self.consumers else None
        entry_id = int.from_bytes(id_suffix)
        return self._build_pending_row(entry_id) if entry_id in self.pending else None

    def restore_group_row(self, data: bytes) -> None:
        self.set_position(int.from_bytes(data[:ID_BYTES]), rows.unpack_integer(data[ID_BYTES:]))

    def restore_child_row(self, tag: bytes, id_suffix: bytes, row: Element) -> None:
        if row.number is None or not 0 <= row.number <= INT64_MAX:
            raise ValueError(
                f"consumer group row timestamp must be from 0 to {INT64_MAX}, not {row.number}"
            )
        timestamp_ms, stored_integer = int(row.number), rows.unpack_integer(row.data)
        if tag == rows.CONSUMER:
            self.mark_consumer_active(self.touch_consumer(id_suffix, timestamp_ms), stored_integer)
        else:
            consumer = self.consumers[row.data[rows.INTEGER_BYTES :]]
            self.deliver_entry(int.from_bytes(id_suffix), consumer, timestamp_ms, stored_integer)

    def _build_consumer_row(self, name: bytes) -> Element:
        consumer = self.consumers[name]
        data = rows.pack_integer(consumer.active_at)
        return Element(rows.CONSUMER + self._row_id_prefix + name, data, float(consumer.seen_at))

    def _build_pending_row(self, entry_id: int) -> Element:
        pending_delivery = self.pending[entry_id]
        data = rows.pack_integer(pending_delivery.delivery_count) + pending_delivery.consumer.name
        row_id = self.encode_pending_row_id(entry_id)
        return Element(row_id, data, float(pending_delivery.delivered_at))
