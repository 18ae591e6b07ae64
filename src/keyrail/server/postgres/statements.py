"""Encode calls of the schema's SQL functions. Rows are sent as one binary array per column."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

MAX_STATEMENT_BYTES = 32 << 20  # PostgreSQL accepts at most 1 GB in a message
_MAX_ROWS_PER_CALL = 50_000

SqlRow = tuple[Any, ...]
ColumnEncoder = Callable[[Sequence[Any]], bytes]

_BYTEA, _INT8, _FLOAT8 = 17, 20, 701
_NULL = b"\xff" * 4
# Dimension count, has-nulls flag, element type OID, length, lower bound.
_pack_array_header = struct.Struct("!iiiii").pack
_pack_length = struct.Struct("!i").pack
_pack_int8 = struct.Struct("!iq").pack
_pack_float8 = struct.Struct("!id").pack


def encode_bytea_array(items: Sequence[bytes]) -> bytes:
    parts = [_pack_array_header(1, 0, _BYTEA, len(items), 1)] * (2 * len(items) + 1)
    parts[1::2] = map(_pack_length, map(len, items))
    parts[2::2] = items
    return b"".join(parts)


def encode_int8_array(items: Sequence[int | None]) -> bytes:
    body = [_NULL if item is None else _pack_int8(8, item) for item in items]
    return _pack_array_header(1, 1, _INT8, len(items), 1) + b"".join(body)


def encode_float8_array(items: Sequence[float | None]) -> bytes:
    body = [_NULL if item is None else _pack_float8(8, item) for item in items]
    return _pack_array_header(1, 1, _FLOAT8, len(items), 1) + b"".join(body)


class SqlCall(NamedTuple):
    function: str
    parameters: list[bytes]


def build_call(function: str, *integer_arguments: int, arrays: Iterable[bytes] = ()) -> SqlCall:
    return SqlCall(function, [*(number.to_bytes(8) for number in integer_arguments), *arrays])


class SqlFunction:
    """A SQL function whose parameters are some integers, followed by one array per column."""

    def __init__(self, function: str, *column_encoders: ColumnEncoder) -> None:
        self._function = function
        self._column_encoders = column_encoders

    def build_calls(self, rows: Sequence[SqlRow], *integer_arguments: int) -> Iterator[SqlCall]:
        """Yield as many calls as are needed to pass `rows` within the size limits."""
        if 0 < len(rows) <= _MAX_ROWS_PER_CALL:
            columns = list(zip(self._column_encoders, zip(*rows, strict=True), strict=True))
            size = sum(
                sum(map(len, items)) for encode, items in columns if encode is encode_bytea_array
            )
            if size <= MAX_STATEMENT_BYTES or len(rows) == 1:
                arrays = [encode(items) for encode, items in columns]
                yield build_call(self._function, *integer_arguments, arrays=arrays)
                return
        if rows:
            yield from self.build_calls(rows[: len(rows) // 2], *integer_arguments)
            yield from self.build_calls(rows[len(rows) // 2 :], *integer_arguments)


class Statement(NamedTuple):
    text: str
    parameters: list[bytes]
    is_last: bool


@functools.lru_cache(maxsize=1024)
def _format_call(function: str, first_position: int, parameter_count: int) -> str:
    positions = range(first_position, first_position + parameter_count)
    return f"{{schema}}.{function}({','.join(f'${position}' for position in positions)})"


def build_statements(calls: Iterable[SqlCall]) -> Iterator[Statement]:
    """Yield the SELECT statements that make `calls` in order. Usually one is sufficient."""
    expressions: list[str] = []
    parameters: list[bytes] = []
    size = 0
    for function, call_parameters in calls:
        size += (call_size := sum(map(len, call_parameters)))
        if expressions and size > MAX_STATEMENT_BYTES:
            yield Statement(f"select {','.join(expressions)}", parameters, is_last=False)
            expressions, parameters, size = [], [], call_size
        expressions.append(_format_call(function, len(parameters) + 1, len(call_parameters)))
        parameters += call_parameters
    yield Statement(f"select {','.join(expressions)}", parameters, is_last=True)
