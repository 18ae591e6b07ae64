"""Parse client requests: arrays of bulk strings, and inline commands.

No memory is allocated based on a length header alone, and each byte is examined a bounded number of
times, however the input is fragmented. A read that begins at a request boundary first takes a fast
path, which splits it at every CRLF. That is valid as long as each argument has the length that its
header declares. The remainder (a value that contains CRLF, a partial request, an inline command or
a syntax error) is parsed incrementally. Before either, `pipelines` parses the short requests at
the start of a long read.
"""

import re

from keyrail.server.protocol.numbers import parse_integer
from keyrail.server.protocol.pipelines import MIN_PIPELINE_BYTES, parse_short_requests
from keyrail.server.protocol.replies import BULK_HEADERS
from keyrail.server.settings import ServerSettings

MAX_LINE_BYTES = 64 << 10
MAX_ARGUMENTS = 1 << 24
MAX_ARGUMENTS_BEFORE_AUTH = 10
MAX_BULK_BYTES_BEFORE_AUTH = 16 << 10
ARGUMENT_OVERHEAD_BYTES = 48
MAX_UNCHECKED_BYTES = 1 << 17
"""Smaller input takes the fast path, which does not check the configurable size limits."""

_LINE_COUNT_BY_HEADER = {b"*%d" % count: 2 * count for count in range(1, 1024)}
_INLINE_ARGUMENT = re.compile(
    rb"""\s*+([^\s"']*+)(?>"((?>\\.|[^"\\])*+)"|'((?>\\'|[^'])*+)')?+(?=\s|\Z)""", re.S
)
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.S)
_CONTROL_CHARACTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"a": b"\a"}


class _RequestSyntaxError(Exception):
    pass


class RequestParser:
    """An incremental parser. After a syntax error, `error` is the reply to send before closing."""

    def __init__(self, settings: ServerSettings) -> None:
        self.error = ""
        self._settings = settings
        self._buffer = bytearray()
        self._offset = 0
        self._arguments: list[bytes] = []
        self._remaining_arguments = 0  # of the current request
        self._bulk_length = -1  # of the argument whose header has been read
        self._request_size = 0
        self._authenticated = True

    @property
    def is_idle(self) -> bool:
        """Whether the input so far ends at a request boundary."""
        return not (self._buffer or self._remaining_arguments)

    def feed(self, data: bytes, authenticated: bool = True) -> list[list[bytes]]:
        """Return the requests that `data` completes.

        Unless `authenticated`, requests must be small, and each call returns only one, since it
        may be the AUTH that removes the limit. Feed b"" to get the next one.
        """
        requests: list[list[bytes]] = []
        if (
            authenticated
            and not self._buffer
            and not self._remaining_arguments
            and len(data) < MAX_UNCHECKED_BYTES
        ):
            data = _parse_complete_requests(data, requests)
            if not data:
                return requests
        self._authenticated = authenticated
        self._buffer += data
        try:
            if authenticated and self._read_request(requests) and len(data) < MAX_UNCHECKED_BYTES:
                # A long pipeline's reads begin in the middle of a request, which is now complete.
                remainder = _parse_complete_requests(bytes(self._buffer[self._offset :]), requests)
                self._offset = len(self._buffer) - len(remainder)
            while (authenticated or not requests) and self._read_request(requests):
                pass
        except _RequestSyntaxError as error:
            self.error = f"ERR Protocol error: {error}"
        del self._buffer[: self._offset]
        self._offset = 0
        return requests

    def _read_request(self, requests: list[list[bytes]]) -> bool:
        """Parse one request into `requests`. Return False if more input is needed."""
        if not self._remaining_arguments:
            if self._offset == len(self._buffer):
                return False
            if self._buffer[self._offset] != ord("*"):
                return self._read_inline_request(requests)
            if (line := self._read_line(b"\r", "mbulk count string")) is None:
                return False
            self._begin_request(parse_integer(line[1:]))
        while self._remaining_arguments:
            if not self._read_argument():
                return False
        if self._arguments:
            requests.append(self._arguments)
            self._arguments = []
        return True

    def _begin_request(self, argument_count: int | None) -> None:
        if argument_count is None or argument_count > MAX_ARGUMENTS:
            raise _RequestSyntaxError("invalid multibulk length")
        if argument_count > MAX_ARGUMENTS_BEFORE_AUTH and not self._authenticated:
            raise _RequestSyntaxError("unauthenticated multibulk length")
        self._remaining_arguments, self._request_size = max(argument_count, 0), 0

    def _read_argument(self) -> bool:
        if self._bulk_length < 0:
            if (line := self._read_line(b"\r", "bulk count string")) is None:
                return False
            self._bulk_length = self._parse_bulk_length(line)
        end = self._offset + self._bulk_length
        if end + 2 > len(self._buffer):
            return False
        self._arguments.append(bytes(memoryview(self._buffer)[self._offset : end]))
        self._offset, self._bulk_length = end + 2, -1
        self._remaining_arguments -= 1
        return True

    def _parse_bulk_length(self, line: bytes) -> int:
        if not line.startswith(b"$"):
            raise _RequestSyntaxError(f"expected '$', got '{line[:1].decode('latin-1') or ' '}'")
        length = parse_integer(line[1:])
        if length is None or not 0 <= length <= self._settings.proto_max_bulk_len:
            raise _RequestSyntaxError("invalid bulk length")
        if length > MAX_BULK_BYTES_BEFORE_AUTH and not self._authenticated:
            raise _RequestSyntaxError("unauthenticated bulk length")
        self._request_size += length + ARGUMENT_OVERHEAD_BYTES
        if self._request_size > self._settings.client_query_buffer_limit:
            raise _RequestSyntaxError("request exceeds client-query-buffer-limit")
        return length

    def _read_inline_request(self, requests: list[list[bytes]]) -> bool:
        if (line := self._read_line(b"\n", "inline request")) is None:
            return False
        if arguments := _split_inline_request(line):
            if arguments[0].lower() in (b"post", b"host:"):  # sent by a web browser
                raise _RequestSyntaxError("this is not an HTTP server")
            requests.append(arguments)
        return True

    def _read_line(self, terminator: bytes, description: str) -> bytes | None:
        start = self._offset
        end = self._buffer.find(terminator, start, start + MAX_LINE_BYTES)
        next_offset = end + (2 if terminator == b"\r" else 1)  # Redis does not check the LF
        if end >= 0 and next_offset <= len(self._buffer):
            self._offset = next_offset
            return bytes(self._buffer[start:end])
        if end < 0 and len(self._buffer) - start >= MAX_LINE_BYTES:
            raise _RequestSyntaxError(f"too big {description}")
        return None


def _parse_complete_requests(data: bytes, requests: list[list[bytes]]) -> bytes:
    """Append the leading requests without CRLF in an argument, and return the unparsed bytes."""
    if len(data) >= MIN_PIPELINE_BYTES and not (data := parse_short_requests(data, requests)):
        return data
    lines = data.split(b"\r\n")
    start, last_index = 0, len(lines) - 1
    while line_count := _LINE_COUNT_BY_HEADER.get(lines[start]):
        if (end := start + line_count) >= last_index:  # the request is incomplete
            break
        arguments, index = [], start
        while index < end:
            index += 2
            argument = lines[index]
            size = len(argument)
            if lines[index - 1] != (BULK_HEADERS[size] if size < 1024 else b"$%d" % size):
                return b"\r\n".join(lines[start:])
            arguments.append(argument)
        requests.append(arguments)
        start = end + 1
    return b"\r\n".join(lines[start:]) if start < last_index else lines[last_index]


def _split_inline_request(line: bytes) -> list[bytes]:
    if b'"' not in line and b"'" not in line:
        return line.split()
    arguments, offset, line = [], 0, line.rstrip()
    while offset < len(line):
        if not (match := _INLINE_ARGUMENT.match(line, offset)):
            raise _RequestSyntaxError("unbalanced quotes in request")
        unquoted_part, double_quoted_part, single_quoted_part = match.groups(b"")
        quoted_part = _ESCAPE.sub(_decode_escape, double_quoted_part) + single_quoted_part.replace(
            b"\\'", b"'"
        )
        arguments.append(unquoted_part + quoted_part)
        offset = match.end()
    return arguments


def _decode_escape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _CONTROL_CHARACTERS.get(match[2], match[2])
