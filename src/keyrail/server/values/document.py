"""A JSON document, held in memory as a tree of Python objects.

The cost of an edit is proportional to the data that it adds and removes. The document is serialized
again only when a store reads its dirty set, which is once per commit.

Stored rows: the serialized text, split by `ChunkedText` so that an edit changes few rows.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Self

from keyrail.server.algorithms.json.evaluator import Node, PathEvaluator
from keyrail.server.algorithms.json.sizes import estimate_tree_size
from keyrail.server.algorithms.json.text import Json, parse_json, serialize_json
from keyrail.server.protocol.errors import CommandError
from keyrail.server.values.allocation import is_sparse
from keyrail.server.values.base import Element, Value
from keyrail.server.values.chunked_text import ChunkedText

MAX_DOCUMENT_BYTES = 128 << 20
_EMPTY_SIZE = 460
_NULL_SIZE = estimate_tree_size(b"null")
_EMPTY_ARRAY_SIZE = estimate_tree_size(b"[]")


class JsonDocument(Value):
    __slots__ = (
        "_chunked_text",
        "_dirty",
        "_serialized_edit_count",
        "_tree_size",
        "edit_count",
        "length",
        "root",
    )
    storage_type = "json"
    type_name = "ReJSON-RL"
    event_class = "d"

    def __init__(self) -> None:
        super().__init__()
        self.root: Node = ([None], 0, 0)
        self.length = len(b"null")
        """The length of the serialized text, in bytes."""
        self._tree_size = _NULL_SIZE
        self.edit_count = 0
        self._chunked_text = ChunkedText()
        self._serialized_edit_count = -1
        """The value of `edit_count` when `_chunked_text` was last updated."""

    def create_evaluator(self) -> PathEvaluator:
        return PathEvaluator(self.root, self.length)

    # Editing

    def check_growth(self, added_bytes: int) -> None:
        """Raise CommandError if `added_bytes` more text would exceed `MAX_DOCUMENT_BYTES`."""
        if self.length + added_bytes > MAX_DOCUMENT_BYTES:
            raise CommandError(f"ERR the document would exceed {MAX_DOCUMENT_BYTES} bytes")

    def set_node_value(self, node: Node, value: Json) -> None:
        """Replace the value at `node`, or add it as a new member of an object."""
        container, slot, _ = node
        text = serialize_json(value)
        length_change, size_change = len(text), estimate_tree_size(text)
        if node is self.root:
            length_change -= self.length
            size_change -= self._tree_size
        elif isinstance(slot, int) or slot in container:
            old_text = serialize_json(container[slot])
            length_change -= len(old_text)
            size_change -= estimate_tree_size(old_text)
        else:
            name_text = serialize_json(slot)
            length_change += len(name_text) + len(b":," if container else b":")
            size_change += estimate_tree_size(name_text)
        container[slot] = value
        self._record_edit(length_change, size_change)

    def remove_slots(self, container: Json, slots: Collection[Json]) -> None:
        """Remove `slots` from `container`: member names for an object, indexes for an array."""
        if type(container) is dict:
            parts = [part for name in slots for part in (name, container.pop(name))]
            length, size = _measure_items(parts)
            self._record_edit((not container) - length, -size)
            if is_sparse(container):  # rebuild in place, because the parent refers to it
                members = list(container.items())
                container.clear()
                container.update(members)
            return
        start, stop = min(slots), max(slots) + 1
        retained_items = [container[index] for index in range(start, stop) if index not in slots]
        self.splice_array(container, start, stop, retained_items)

    def splice_array(
        self, array: list[Json], start: int, stop: int, items: Sequence[Json] = ()
    ) -> None:
        """Replace `array[start:stop]` with `items`."""
        old_length, old_size = _measure_items(array[start:stop])
        new_length, new_size = _measure_items(items)
        had_items = bool(array)
        array[start:stop] = items
        self._record_edit(new_length - old_length + had_items - bool(array), new_size - old_size)

    def _record_edit(self, length_change: int, size_change: int) -> None:
        self.length += length_change
        self._tree_size += size_change
        self.edit_count += 1

    # Storage

    @property
    def dirty(self) -> set[bytes] | None:
        self._refresh_chunked_text()
        return self._dirty

    @dirty.setter
    def dirty(self, ids: set[bytes] | None) -> None:
        self._dirty = ids

    def _refresh_chunked_text(self) -> ChunkedText:
        if self._serialized_edit_count != self.edit_count:
            changed_ids = self._chunked_text.replace_text(serialize_json(self.root[0][0]))
            self._serialized_edit_count = self.edit_count
            if self._dirty is not None:
                self._dirty.update(changed_ids)
        return self._chunked_text

    def should_delete(self) -> bool:
        return False

    def estimate_size(self) -> int:
        has_text = self._serialized_edit_count >= 0
        return _EMPTY_SIZE + self._tree_size + (self.length if has_text else 0)

    def encode_header(self) -> bytes:
        return self._refresh_chunked_text().header

    def iter_elements(self) -> Iterator[Element]:
        return (Element(*row) for row in self._refresh_chunked_text().rows.items())

    def get_element(self, element_id: bytes) -> Element | None:
        rows = self._refresh_chunked_text().rows
        return Element(element_id, rows[element_id]) if element_id in rows else None

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        document = cls()
        document._chunked_text = ChunkedText(header, elements)
        text = document._chunked_text.get_text()
        document.root, document.length = ([parse_json(text)], 0, 0), len(text)
        document._tree_size = estimate_tree_size(text)
        document._serialized_edit_count = document.edit_count
        return document


def _measure_items(items: Sequence[Json]) -> tuple[int, int]:
    """Return the serialized length of `items`, with one comma each, and their memory usage."""
    if not items:
        return 0, 0
    text = serialize_json(items)
    return len(text) - 1, estimate_tree_size(text) - _EMPTY_ARRAY_SIZE
