"""A mutable string, used by commands that modify a string in place, such as APPEND and SETBIT.

Stored rows: one row per 1 KiB chunk, whose ID is the chunk's byte offset. There is no header.
"""

from collections.abc import Iterable, Iterator
from typing import Self

from keyrail.server.protocol.errors import CommandError
from keyrail.server.values.base import Element, Value

MAX_STRING_BYTES = 512 << 20
_CHUNK_BYTES = 1024


class StringBuffer(Value):
    __slots__ = ("data",)
    storage_type = "buffer"
    type_name = "string"
    event_class = "$"

    def __init__(self, data: bytes = b"") -> None:
        super().__init__()
        self.data = bytearray(data)

    def write(self, offset: int, data: bytes) -> None:
        """Write `data` at `offset`, filling any gap with zero bytes.

        Raises CommandError if the string would exceed `MAX_STRING_BYTES`.
        """
        end = offset + len(data)
        if end > MAX_STRING_BYTES:
            raise CommandError("ERR string exceeds maximum allowed size (proto-max-bulk-len)")
        if self.dirty is not None:
            first_chunk_offset = min(offset, len(self.data)) // _CHUNK_BYTES * _CHUNK_BYTES
            self.dirty.update(map(_encode_chunk_id, range(first_chunk_offset, end, _CHUNK_BYTES)))
        if offset > len(self.data):
            self.data += bytes(offset - len(self.data))
        self.data[offset:end] = data

    def should_delete(self) -> bool:
        return False

    def estimate_size(self) -> int:
        return 64 + self.data.__sizeof__()

    def iter_elements(self) -> Iterator[Element]:
        return map(self._build_chunk_row, range(0, len(self.data), _CHUNK_BYTES))

    def get_element(self, element_id: bytes) -> Element | None:
        offset = int.from_bytes(element_id)
        return self._build_chunk_row(offset) if offset < len(self.data) else None

    @classmethod
    def from_elements(cls, header: bytes, elements: Iterable[Element]) -> Self:
        return cls(b"".join(element.data for element in elements))

    def _build_chunk_row(self, offset: int) -> Element:
        return Element(_encode_chunk_id(offset), bytes(self.data[offset : offset + _CHUNK_BYTES]))


def _encode_chunk_id(offset: int) -> bytes:
    return offset.to_bytes(4)
