"""BITFIELD, which treats a string as an array of integers of arbitrary width."""

from collections.abc import Sequence
from typing import NamedTuple

from keyrail.server.commands.bitmaps import parse_bit_offset, read_bits
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_int64,
    require_integer_in_range,
    require_keyword,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.buffer import StringBuffer

_ARGUMENT_COUNTS = {b"GET": 2, b"SET": 3, b"INCRBY": 3, b"OVERFLOW": 1}
_BAD_OVERFLOW = "ERR Invalid OVERFLOW type specified"
_BAD_TYPE = (
    "ERR Invalid bitfield type. Use something like i16 u8. "
    "Note that u64 is not supported but i64 is."
)


class _BitfieldOperation(NamedTuple):
    name: bytes
    offset: int
    width: int
    min_value: int
    operand: int
    overflow: bytes

    def read_field(self, data: bytes | bytearray) -> int:
        return self._wrap_value(read_bits(data, self.offset, self.width))

    def compute_new_value(self, old_value: int) -> int | None:
        """Return the value that replaces `old_value`, or None on overflow with OVERFLOW FAIL."""
        number = old_value + self.operand if self.name == b"INCRBY" else self.operand
        if self.name == b"SET" and not self.min_value:
            number %= 1 << 64  # Redis reinterprets a negative operand as unsigned
        wrapped_value = self._wrap_value(number)
        if wrapped_value == number or self.overflow == b"WRAP":
            return wrapped_value
        if self.overflow == b"FAIL":
            return None
        return self.min_value if number < self.min_value else self._wrap_value(self.min_value - 1)

    def write_field(self, buffer: StringBuffer, old_value: int, new_value: int) -> None:
        start, stop = self.offset >> 3, self.end_offset
        shift = stop * 8 - self.offset - self.width
        changed_bits = (old_value ^ new_value) % (1 << self.width) << shift
        window = int.from_bytes(buffer.data[start:stop]) ^ changed_bits
        buffer.write(start, window.to_bytes(stop - start))

    @property
    def end_offset(self) -> int:
        """The minimum string length, in bytes, that contains the field."""
        return (self.offset + self.width + 7) >> 3

    def _wrap_value(self, number: int) -> int:
        return (number - self.min_value) % (1 << self.width) + self.min_value


@command("BITFIELD", "BITFIELD_RO")
def bitfield(session: Session, key: bytes, *arguments: bytes) -> Reply:
    db, operations = session.db, _parse_operations(arguments)
    required_length = max(
        (operation.end_offset for operation in operations if operation.name != b"GET"), default=0
    )
    if required_length and session.engine.command.readonly:
        raise CommandError("ERR BITFIELD_RO only supports the GET subcommand")
    data = db.get_string_view(key) or b""
    needs_growth = required_length > len(data)
    buffer, event = None, ""  # created lazily, because creating a buffer can copy the string
    if needs_growth:
        buffer = db.get_string_buffer(key)
        buffer.write(required_length, b"")
    replies: list[int | None] = []
    for operation in operations:
        old_value = operation.read_field(buffer.data if buffer else data)
        new_value = (
            old_value if operation.name == b"GET" else operation.compute_new_value(old_value)
        )
        replies.append(
            old_value if operation.name == b"SET" and new_value is not None else new_value
        )
        if (
            operation.name != b"GET"
            and new_value is not None
            and (needs_growth or new_value != old_value)
        ):
            buffer, event = buffer or db.get_string_buffer(key), "setbit"
            operation.write_field(buffer, old_value, new_value)
    if buffer:
        db.mark_modified(key, buffer, event)
    return replies


def _parse_operations(arguments: Sequence[bytes]) -> list[_BitfieldOperation]:
    operations, overflow = [], b"WRAP"
    options = OptionReader(arguments)
    for name in options:
        if name not in _ARGUMENT_COUNTS or options.remaining_count < _ARGUMENT_COUNTS[name]:
            raise CommandError(SYNTAX_ERROR)
        if name == b"OVERFLOW":
            overflow = require_keyword(
                options.read_value(), b"WRAP", b"SAT", b"FAIL", error=_BAD_OVERFLOW
            )
            continue
        width, min_value = _parse_field_type(options.read_value())
        offset_argument = options.read_value()
        offset = (
            parse_bit_offset(offset_argument[1:], width)
            if offset_argument.startswith(b"#")
            else parse_bit_offset(offset_argument)
        )
        operand = 0 if name == b"GET" else require_int64(options.read_value())
        operations.append(_BitfieldOperation(name, offset, width, min_value, operand, overflow))
    return operations


def _parse_field_type(argument: bytes) -> tuple[int, int]:
    """Parse `argument`, a type such as `i16` or `u8`, into its bit width and minimum value."""
    if not argument.startswith((b"i", b"u")):
        raise CommandError(_BAD_TYPE)
    signed = argument.startswith(b"i")
    width = require_integer_in_range(argument[1:], 1, 63 + signed, _BAD_TYPE)
    return width, -(1 << (width - 1)) if signed else 0
