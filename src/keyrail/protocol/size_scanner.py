"""Find where a reply ends and how large it is, without building its value."""

import re

_LENGTH = re.compile(rb"-?\d+\r\n")
_BLOB_TYPES = b"$=!"
_ELEMENTS_PER_ITEM = {ord("*"): 1, ord("~"): 1, ord(">"): 1, ord("%"): 2, ord("|"): 2}
_MAX_HEADER_BYTES = 32


class MalformedReply(Exception):
    """The stream is not valid RESP."""


class ReplySizeScanner:
    """Scans one reply at a time, however the stream is split into chunks."""

    def __init__(self) -> None:
        self.size = 0
        """The current reply's bytes so far, counting a string in full once it is announced."""
        self._remaining_elements = 0  # nested aggregates add to this count
        self._bytes_to_skip = 0
        self._header = b""

    def advance(self, data: bytes, start: int) -> int | None:
        """Consume `data[start:]`. Return the offset where the reply ends, or None if incomplete.

        Raises MalformedReply if a length is not an integer.
        """
        if not (self._remaining_elements or self._bytes_to_skip):
            self.size, self._remaining_elements = 0, 1
        while True:
            start, self._bytes_to_skip = (
                start + self._bytes_to_skip,
                max(0, start + self._bytes_to_skip - len(data)),
            )
            if self._bytes_to_skip:
                return None
            if not self._remaining_elements:
                return start
            end = data.find(b"\n", start) + 1
            self.size += (end or len(data)) - start
            header = self._header + data[start : min(end or len(data), start + _MAX_HEADER_BYTES)]
            if not end:
                self._header = header[:_MAX_HEADER_BYTES]
                return None
            start, self._header = end, b""
            self._consume_header(header)

    def _consume_header(self, header: bytes) -> None:
        self._remaining_elements -= 1
        if header[0] in _BLOB_TYPES:
            if (length := _parse_length(header)) >= 0:
                self._bytes_to_skip = length + 2
                self.size += self._bytes_to_skip
        elif header[0] in _ELEMENTS_PER_ITEM:
            self._remaining_elements += (
                max(0, _parse_length(header)) * _ELEMENTS_PER_ITEM[header[0]]
            )


def _parse_length(header: bytes) -> int:
    if not _LENGTH.fullmatch(header, 1):
        raise MalformedReply
    return int(header[1:])
