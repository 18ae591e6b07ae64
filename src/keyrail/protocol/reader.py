"""Parse a server's replies, and enforce a size limit on each one.

hiredis does the parsing, but it reveals where a reply ended only when its buffer is empty or has
just been trimmed. So the reader keeps the chunks fed since the last known reply boundary, and uses
one of three paths.

Fast path: while those chunks total at most `max_reply_bytes`, no reply can exceed the limit, and
hiredis parses them with no further accounting.

Measured path: otherwise a `ReplySizeScanner` replays the kept chunks and measures replies one at a
time. An oversized reply is reported as soon as its size is known, and its bytes are discarded as
they arrive, so that the following replies are still parsed correctly.

Long-reply path (`long_replies`): used when the start of a long reply is known, which is at the
start of a chunk or after another long reply. A reply that spans a whole chunk is rewound to its
start so that it can use this path.

RESP3 attributes and pushes are treated as ordinary replies, and blob errors as malformed. Servers
send none of them, except pushes on a connection that subscribes or tracks keys.
"""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, Protocol

import hiredis

from keyrail.protocol.long_replies import (
    LONG_REPLY_HEADER,
    FastPathAborted,
    LongAggregate,
    LongString,
    count_trailing_bytes,
)
from keyrail.protocol.parse_hints import get_parse_hint
from keyrail.protocol.size_scanner import MalformedReply as MalformedReply
from keyrail.protocol.size_scanner import ReplySizeScanner
from keyrail.signals import reraise_if_signalled

MAX_POP_REPLY_BYTES = 513 * 2**20
"""The minimum size limit for the reply to a destructive read. Redis's largest value fits."""

_INCOMPLETE = object()
# hiredis shifts its whole buffer after every kilobyte of replies, so it is fed in slices.
_FEED_BYTES = 16 * 1024
_MAX_IDLE_BUFFER_BYTES = 512 * 1024
_SHORT_CHUNK_BYTES = 512  # no long reply fits in a chunk of this size


class PendingCall(Protocol):
    """The attributes that the reader uses of a call that awaits its reply."""

    @property
    def parse(self) -> object: ...
    @property
    def is_destructive_read(self) -> bool: ...


class _PendingCalls:
    """The calls that await replies. Few are ever inspected, so they are fetched lazily."""

    def __init__(self, calls: Iterable[PendingCall]) -> None:
        self._iterator = iter(calls)
        self._fetched: list[PendingCall] = []

    def get_next(self, replies: list[Any]) -> PendingCall | None:
        """Return the call for the first reply after `replies`, or None if no call is pending."""
        self._fetched += islice(self._iterator, len(replies) + 1 - len(self._fetched))
        return self._fetched[-1] if len(self._fetched) > len(replies) else None


class ReplyReader:
    """Parses chunks of a stream into replies.

    An error reply becomes `make_error(text)`, and a reply over `max_reply_bytes` becomes
    `oversized_reply`.
    """

    def __init__(
        self, max_reply_bytes: int, make_error: Callable[[str], Any], oversized_reply: object
    ) -> None:
        self.is_mid_reply = False
        self.is_discarding = False
        """The reply in progress was reported as oversized, and more of it is still to arrive."""
        self._max_reply_bytes = max_reply_bytes
        self._make_error = make_error
        self._oversized_reply = oversized_reply
        self._reset_parser()
        self._long_reply: LongString | LongAggregate | None = None
        self._scanner: ReplySizeScanner | None = None
        self._size_limit = max_reply_bytes  # for the reply being measured; 0 once it is rejected
        self._incomplete_chunk_count = 0  # consecutive chunks that completed no reply

    def feed(self, data: bytes, pending_calls: Iterable[PendingCall] = ()) -> list[Any]:
        """Return the replies that `data` completes. Raises MalformedReply.

        `pending_calls` are the calls that await replies, oldest first.
        """
        replies: list[Any] = []
        try:
            size = len(data)
            if (
                self.is_mid_reply
                or size > self._max_reply_bytes
                or (size > _SHORT_CHUNK_BYTES and LONG_REPLY_HEADER.match(data))
            ):
                self._feed_slow_path(data, _PendingCalls(pending_calls), replies)
            elif 0 < size <= _FEED_BYTES:  # one slice needs no boundary tracking
                parser = self._parser
                parser.feed(data)
                while (reply := parser.gets()) is not _INCOMPLETE:
                    replies.append(reply)
                    if not parser.has_data():
                        return replies
                self._buffer_chunk(data, len(replies))
            else:
                self._parse_chunk(data, replies)
        except (hiredis.ProtocolError, TypeError, MemoryError) as error:  # bad map key or length
            reraise_if_signalled(error)
            raise MalformedReply from None
        return replies

    def _feed_slow_path(
        self, data: bytes, pending_calls: _PendingCalls, replies: list[Any]
    ) -> None:
        if (
            self._incomplete_chunk_count == 1
            and self._buffered_chunks
            and _has_parse_hint(pending_calls.get_next(replies))
        ):
            data = self._rewind_reply() + data
        if not (self._buffered_chunks or self._scanner):
            data = self._read_long_replies(data, pending_calls, replies)
        if self._scanner is None and self._buffered_bytes + len(data) <= self._max_reply_bytes:
            self._parse_chunk(data, replies)
        else:
            self._parse_measured_replies(data, pending_calls, replies)
        self.is_mid_reply = bool(self._buffered_chunks or self._scanner or self._long_reply)
        self.is_discarding = not self._size_limit
        self._incomplete_chunk_count = (
            self._incomplete_chunk_count + 1 if self.is_mid_reply and not replies else 0
        )

    def _reset_parser(self) -> None:
        self._parser = hiredis.Reader(replyError=self._make_error, notEnoughData=_INCOMPLETE)
        self._parser.setmaxbuf(_MAX_IDLE_BUFFER_BYTES)
        self._buffered_chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._buffered_reply_count = 0  # replies that end within the buffered chunks

    def _rewind_reply(self) -> bytes:
        """Discard the parser's state for the incomplete reply, and return that reply's bytes."""
        buffered_data = b"".join(self._buffered_chunks)
        incomplete_bytes = count_trailing_bytes(self._buffered_reply_count, [buffered_data])
        self._reset_parser()
        return buffered_data[-incomplete_bytes:]

    def _read_long_replies(
        self, data: bytes, pending_calls: _PendingCalls, replies: list[Any]
    ) -> bytes:
        """Append the long replies at the start of `data` to `replies`. Return the other bytes."""
        start = 0
        while True:
            if self._long_reply is None:
                header = LONG_REPLY_HEADER.match(data, start)
                self._long_reply = header and self._begin_long_reply(
                    header, pending_calls.get_next(replies)
                )
                if not (header and self._long_reply):
                    return data[start:]
                start = header.end()
            try:
                end = self._long_reply.advance(data, start)
            except FastPathAborted:
                chunks, self._long_reply = self._long_reply.chunks, None
                return b"".join(chunks)
            if end is None:
                return b""
            replies.append(self._long_reply.get_reply())
            start, self._long_reply = end, None

    def _begin_long_reply(
        self, header: re.Match[bytes], call: PendingCall | None
    ) -> LongString | LongAggregate | None:
        if header["bytes"]:
            is_within_limit = len(header[0]) + int(header["bytes"]) + 2 <= self._max_reply_bytes
            return LongString(header) if is_within_limit else None
        if call and (hint := get_parse_hint(call.parse)):
            return LongAggregate(header, hint, self._max_reply_bytes, self._make_error)
        return None

    def _parse_chunk(self, data: bytes, replies: list[Any]) -> None:
        parser, size, fed_bytes, boundary = self._parser, len(data), 0, 0
        reply, boundary_reply_count = None, len(replies)
        while fed_bytes < size:
            feed_size = _FEED_BYTES if size - fed_bytes > _FEED_BYTES else size - fed_bytes
            parser.feed(data, fed_bytes, feed_size)
            fed_bytes += feed_size
            buffered_size = parser.len() if self._buffered_chunks else 0
            while (reply := parser.gets()) is not _INCOMPLETE:
                replies.append(reply)
                if not parser.has_data():
                    break
                if (
                    buffered_size and parser.len() < buffered_size
                ):  # trimmed at the end of this reply
                    boundary, buffered_size = fed_bytes - parser.len(), 0
                    boundary_reply_count = len(replies)
        if boundary or (self._buffered_chunks and size and reply is not _INCOMPLETE):
            self._buffered_chunks, self._buffered_bytes, self._buffered_reply_count = [], 0, 0
            self.is_mid_reply = False
        if reply is _INCOMPLETE:
            self._buffer_chunk(data[boundary:], len(replies) - boundary_reply_count)

    def _buffer_chunk(self, chunk: bytes, reply_count: int) -> None:
        """Keep `chunk`, which completed `reply_count` replies and ends inside another."""
        self._buffered_chunks.append(chunk)
        self._buffered_bytes += len(chunk)
        self._buffered_reply_count += reply_count
        self.is_mid_reply = True

    def _parse_measured_replies(
        self, data: bytes, pending_calls: _PendingCalls, replies: list[Any]
    ) -> None:
        scanner = self._scanner = self._scanner or self._create_scanner()
        start = 0
        while start < len(data):
            end = scanner.advance(data, start)
            if self._size_limit:
                self._parse_within_limit(data[start:end], scanner.size, pending_calls, replies)
            if end is None:
                return
            start, self._size_limit = end, self._max_reply_bytes
            if len(data) - start <= self._max_reply_bytes:
                self._scanner = None
                self._reset_parser()  # frees a buffer that may be very large
                self._parse_chunk(data[start:], replies)
                return

    def _parse_within_limit(
        self, chunk: bytes, size: int, pending_calls: _PendingCalls, replies: list[Any]
    ) -> None:
        """Parse `chunk` of a reply that has `size` bytes so far, unless that exceeds the limit."""
        if (
            size > self._size_limit
            and (call := pending_calls.get_next(replies))
            and call.is_destructive_read
        ):
            self._size_limit = max(self._max_reply_bytes, MAX_POP_REPLY_BYTES)
        if size > self._size_limit:
            self._size_limit = 0
            self._reset_parser()
            replies.append(self._oversized_reply)
        else:
            self._parser.feed(chunk)
            if (reply := self._parser.gets()) is not _INCOMPLETE:
                replies.append(reply)

    def _create_scanner(self) -> ReplySizeScanner:
        """Return a scanner that has consumed the buffered chunks, and release them."""
        scanner = ReplySizeScanner()
        for chunk in self._buffered_chunks:
            start: int | None = 0
            while start is not None and start < len(chunk):
                start = scanner.advance(chunk, start)
        self._buffered_chunks, self._buffered_bytes, self._buffered_reply_count = [], 0, 0
        return scanner


def _has_parse_hint(call: PendingCall | None) -> bool:
    return call is not None and get_parse_hint(call.parse) is not None
