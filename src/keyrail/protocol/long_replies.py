"""Parse one long reply faster than hiredis does by itself.

hiredis copies a long string several times, and fills a dict at a third of the speed of `zip`. The
small lists that it creates for pairs also outlive the cycle collector's young generations, which
triggers full collections.

So the chunks of a long string are joined here, once. The header of a long aggregate is replaced by
synthetic headers that present it to hiredis as a series of flat segments, and each segment is
parsed and freed before the next is read. hiredis still frames every element from the server's own
bytes, so no value can be mistaken for RESP. Each segment has its own `hiredis.Reader`, fed from the
offset where the previous segment ended. hiredis reveals that offset by trimming its buffer, which
it does once it has consumed a kilobyte.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import hiredis

from keyrail.errors import DecodeError
from keyrail.protocol.parse_hints import ParsedResult, ParseHint
from keyrail.signals import reraise_if_signalled

LONG_REPLY_HEADER = re.compile(
    rb"""\$ (?P<bytes> \d{6,9} ) \r\n                   # a string of 100 kB or more
       | [*~%] (?P<count> [2-9]\d\d | \d{4,9}          # 200 elements or more
                        | (?<=%) 1\d\d                 # which is 100 pairs
                        | 2 (?= \r\n\$\d+\r\n\d+\r\n\*\d{3} )  # a cursor and a page
               ) \r\n""",
    re.VERBOSE,
)
"""Matches the header of a long reply. For smaller replies the fast path saves nothing."""

# Both lengths are even, so no pair is split. The collector runs after 700 new lists.
_STRING_SEGMENT_LENGTH, _ARRAY_SEGMENT_LENGTH = 2048, 256
_FEED_BYTES = 16 * 1024
_PADDING_REPLY = b"+" + b"." * 1024 + b"\r\n"
_CONVERSION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    StopIteration,
    DecodeError,
)


class FastPathAborted(Exception):
    """The reply is too large or does not fit its hint, so `chunks` must be parsed normally."""


class LongString:
    """A long bulk string, collected as chunks and joined once."""

    def __init__(self, header: re.Match[bytes]) -> None:
        self.chunks: list[bytes | memoryview] = [header[0]]
        self._length = int(header["bytes"])
        self._received_bytes = 0

    def advance(self, data: bytes, start: int) -> int | None:
        """Consume `data[start:]`. Return the offset where the reply ends, or None if incomplete."""
        end = start + self._length - self._received_bytes
        self.chunks.append(memoryview(data)[start : max(start, end)])
        self._received_bytes += len(data) - start
        return end + 2 if end + 2 <= len(data) else None

    def get_reply(self) -> bytes:
        return b"".join(self.chunks[1:])


class LongAggregate:
    """A long array, set or map, parsed in segments according to a `ParseHint`."""

    def __init__(
        self,
        header: re.Match[bytes],
        hint: ParseHint,
        max_reply_bytes: int,
        make_error: Callable[[str], Any],
    ) -> None:
        self.chunks: list[bytes | memoryview] = [header[0]]
        self._hint, self._make_error = hint, make_error
        self._remaining_bytes = max_reply_bytes - len(header[0])
        self._remaining_elements = int(header["count"]) * (2 if header[0].startswith(b"%") else 1)
        is_nested = header.string.startswith(b"*", header.end())
        segment_length = _ARRAY_SEGMENT_LENGTH if is_nested else _STRING_SEGMENT_LENGTH
        self._max_segment_length = segment_length if hint.items else self._remaining_elements
        self._result: Any = {} if hint.keyed else []
        self._begin_segment()

    def advance(self, data: bytes, start: int) -> int | None:
        """Consume `data[start:]`, as `LongString.advance` does. Raises FastPathAborted."""
        self.chunks.append(memoryview(data)[start:])
        while self._remaining_elements and start < len(data):
            consumed_bytes = self._feed_segment(data, start, min(len(data) - start, _FEED_BYTES))
            start += consumed_bytes
            self._remaining_bytes -= consumed_bytes
            if self._remaining_bytes < 0:
                raise FastPathAborted
        return None if self._remaining_elements else start

    def get_reply(self) -> Any:
        return ParsedResult(self._result) if self._hint.items else self._result

    def _begin_segment(self) -> None:
        self._segment_length = min(self._remaining_elements, self._max_segment_length)
        self._fed_chunks: list[memoryview] = []
        encoding = "utf-8" if self._hint.text else None
        self._parser = hiredis.Reader(replyError=self._make_error, encoding=encoding)
        self._parser.feed(b"*%d\r\n" % self._segment_length)

    def _feed_segment(self, data: bytes, start: int, size: int) -> int:
        """Feed `size` bytes of `data[start:]` to the segment. Return the count consumed."""
        parser = self._parser
        parser.feed(data, start, size)
        self._fed_chunks.append(memoryview(data)[start : start + size])
        buffered_bytes = parser.len()
        try:
            segment = parser.gets()
        except (hiredis.ProtocolError, UnicodeDecodeError, TypeError) as error:
            reraise_if_signalled(error)
            raise FastPathAborted from None
        if not segment:
            return size
        if not parser.has_data():
            unread_bytes = 0
        elif (unread_bytes := parser.len()) == buffered_bytes:
            unread_bytes = count_trailing_bytes(self._segment_length, self._fed_chunks)
        try:
            self._store_segment(segment)
        except _CONVERSION_ERRORS as error:
            reraise_if_signalled(error)
            raise FastPathAborted from None
        self._remaining_elements -= self._segment_length
        if self._remaining_elements:
            self._begin_segment()
        return size - unread_bytes

    def _store_segment(self, segment: list[Any]) -> None:
        if self._hint.items is None:
            self._result = segment
        elif self._hint.keyed:
            self._result.update(self._hint.items(segment))
        else:
            self._result += self._hint.items(segment)


def count_trailing_bytes(reply_count: int, chunks: Iterable[bytes | memoryview]) -> int:
    """Return the number of bytes in `chunks` after the first `reply_count` complete replies."""
    parser = hiredis.Reader()
    parser.feed(b"".join([b"*%d\r\n" % (reply_count + 1), _PADDING_REPLY, *chunks]))
    parser.gets()
    return parser.len()
