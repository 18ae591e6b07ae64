"""Splits a long text into rows so that a local edit changes only a few of them.

With fixed chunk offsets, an insertion would change every later row. Instead, the chunks that still
match the start and the end of the new text are retained, and only the text between them is split
again.

Stored rows: one row per chunk, and the header lists the row IDs in text order. A text that fits in
one chunk has no rows and is stored as the header itself.
"""

import struct
from collections.abc import Iterable

from keyrail.server.values.base import Element

_CHUNK_BYTES = 16 << 10
_ID_BYTES = 4


class ChunkedText:
    __slots__ = ("header", "rows")

    def __init__(self, header: bytes = b"", elements: Iterable[Element] = ()) -> None:
        self.header = header
        self.rows: dict[bytes, bytes] = {}
        """The chunks by row ID, in text order."""
        if data_by_id := {element.id: element.data for element in elements}:
            self.rows = {
                row_id: data_by_id[row_id]
                for (row_id,) in struct.iter_unpack(f"{_ID_BYTES}s", header)
            }

    def get_text(self) -> bytes:
        return b"".join(self.rows.values()) if self.rows else self.header

    def replace_text(self, text: bytes) -> list[bytes]:
        """Replace the text, and return the IDs of the rows that were added, modified or removed."""
        old_rows = list(self.rows.items())
        if len(text) <= _CHUNK_BYTES:
            self.header, self.rows = text, {}
            return [row_id for row_id, _ in old_rows]
        first_changed_index, changed_stop, start, end = 0, len(old_rows), 0, len(text)
        while first_changed_index < changed_stop and text.startswith(
            old_rows[first_changed_index][1], start
        ):
            first_changed_index, start = (
                first_changed_index + 1,
                start + len(old_rows[first_changed_index][1]),
            )
        while first_changed_index < changed_stop and text.endswith(
            old_rows[changed_stop - 1][1], start, end
        ):
            changed_stop, end = changed_stop - 1, end - len(old_rows[changed_stop - 1][1])
        # Merge with an adjacent chunk to bound the chunk count.
        if 0 < end - start < _CHUNK_BYTES // 2:
            if first_changed_index:
                first_changed_index, start = (
                    first_changed_index - 1,
                    start - len(old_rows[first_changed_index - 1][1]),
                )
            else:
                changed_stop, end = changed_stop + 1, end + len(old_rows[changed_stop][1])
        new_rows = self._split_text(
            text[start:end], dict(old_rows[:first_changed_index] + old_rows[changed_stop:])
        )
        self.rows = dict(old_rows[:first_changed_index] + new_rows + old_rows[changed_stop:])
        self.header = b"".join(self.rows)
        return [row_id for row_id, _ in old_rows[first_changed_index:changed_stop] + new_rows]

    @staticmethod
    def _split_text(text: bytes, retained_rows: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
        """Split `text` into chunks of equal length, using the lowest IDs not in `retained_rows`."""
        chunk_count = -(-len(text) // _CHUNK_BYTES)
        ids = (number.to_bytes(_ID_BYTES) for number in range(len(retained_rows) + chunk_count))
        free_ids = (row_id for row_id in ids if row_id not in retained_rows)
        return [
            (
                next(free_ids),
                text[len(text) * index // chunk_count : len(text) * (index + 1) // chunk_count],
            )
            for index in range(chunk_count)
        ]
