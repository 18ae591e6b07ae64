"""The queries that read stored values. Each result is bounded, apart from one large element."""

import hashlib
import struct
import sys
from collections.abc import Callable, Iterator, Sequence

from keyrail.server.engine.store import StoreFailure
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.postgres.statements import SqlRow, build_call, encode_bytea_array
from keyrail.server.values.base import Element

_MIN_PAGE_BYTES = 1 << 10
_MAX_PAGE_BYTES = 256 << 10
_PAGES_PER_MEMORY_LIMIT = 16
_PAGE_BYTES_PER_ROW = 512  # limits the rows of a page, each of which takes microseconds to decode
_PAGES_PER_SCAN_QUERY = 4
_MAX_ELEMENTS_PER_STEP = 512  # adding a member to a value costs several times its decoding
_MAX_SKIPPED_ROWS_PER_QUERY = 50_000
_MAX_PREFETCH_BYTES = 64 << 20
_MAX_HANDLE = b"\xff" * 512
_unpack_float8 = struct.Struct("!d").unpack


class ConnectionBusy(BaseException):
    """Aborts an early reply that needs a query."""


class RowReader:
    """Every method that reads raises StoreFailure if the connection fails, or ConnectionBusy."""

    def __init__(
        self, connection: PostgresConnection, get_last_commit: Callable[[], tuple[int, int]]
    ) -> None:
        """`get_last_commit` returns the epoch and sequence number that PostgreSQL must have."""
        self.max_memory = 0
        """The engine's `maxmemory`, which scales pages down. The loader keeps it current."""
        self.is_busy = False
        """Whether a query must not be sent now. `early_replies` sets it."""
        self.query_count = self.element_count = 0
        self._connection = connection
        self._get_last_commit = get_last_commit

    @property
    def page_bytes(self) -> int:
        page_bytes = (
            self.max_memory // _PAGES_PER_MEMORY_LIMIT if self.max_memory else _MAX_PAGE_BYTES
        )
        return min(max(page_bytes, _MIN_PAGE_BYTES), _MAX_PAGE_BYTES)

    def read_values(self, space_id: int, keys: Sequence[bytes]) -> list[SqlRow]:
        """Return the rows of the SQL function `load`."""
        max_total_bytes = min(self.max_memory // 4 or _MAX_PREFETCH_BYTES, _MAX_PREFETCH_BYTES)
        limits = max_total_bytes, self.page_bytes
        return self._call_function("load", (space_id, *limits), [encode_bytea_array(keys)])

    def read_elements(self, value_id: int, element_ids: Sequence[bytes]) -> list[Element]:
        """Return those of the elements `element_ids` that exist."""
        rows = self._call_function("read_elements", [value_id], [encode_bytea_array(element_ids)])
        self.element_count += len(rows)
        return list(map(_to_element, rows))

    def read_page(
        self,
        value_id: int,
        low_id: bytes,
        high_id: bytes,
        reverse: bool,
        is_scan: bool,
        max_count: int = sys.maxsize,
    ) -> tuple[list[SqlRow], bool]:
        """Return the (ID, data, number) rows of one page, and whether more rows can follow."""
        max_bytes = self.page_bytes * (_PAGES_PER_SCAN_QUERY if is_scan else 1)
        max_count = min(max_count, max_bytes // _PAGE_BYTES_PER_ROW)
        integers = value_id, max_count, max_bytes, reverse
        rows = self._call_function("read_range", integers, [low_id, high_id])
        self.element_count += len(rows)
        is_full = (
            len(rows) == max_count or sum(len(row[0]) + len(row[1]) for row in rows) >= max_bytes
        )
        return rows, is_full

    def iter_pages(
        self, value_id: int, low_id: bytes
    ) -> Iterator[tuple[Iterator[Element], bytes | None]]:
        """Yield the pages of elements from `low_id` on, each with its last ID if more can follow.

        A query runs only when its page is requested. Elements are created one at a time: a list of
        them would survive young garbage collections, and so trigger full ones, which visit every
        member of every loaded value.
        """
        has_more = True
        while has_more:
            rows, has_more = self.read_page(
                value_id, low_id, _MAX_HANDLE, False, is_scan=True, max_count=_MAX_ELEMENTS_PER_STEP
            )
            if has_more:
                low_id = _to_handle(rows[-1][0]) + b"\0"
            yield map(_to_element, rows), rows[-1][0] if has_more else None

    def skip_elements(
        self, value_id: int, low_id: bytes, high_id: bytes, max_count: int, reverse: bool
    ) -> tuple[int, bytes]:
        """Implement `ElementSource.skip_elements`, for IDs that are integers of one length."""
        total_count, last_id = 0, b""
        while total_count < max_count:
            overlap = bool(total_count)  # a later query starts at the last ID of the previous one
            limit = min(max_count - total_count, _MAX_SKIPPED_ROWS_PER_QUERY) + overlap
            [(count, handle)] = self._call_function(
                "skip_range", (value_id, limit, reverse), [low_id, high_id]
            )
            total_count, last_id = total_count + int.from_bytes(count) - overlap, handle or b""
            if int.from_bytes(count) < limit:
                break
            low_id, high_id = (low_id, last_id) if reverse else (last_id, high_id)
        return total_count, last_id

    def _call_function(
        self, function: str, integers: Sequence[int], other_parameters: list[bytes]
    ) -> list[SqlRow]:
        if self.is_busy:
            raise ConnectionBusy
        call = build_call(function, *self._get_last_commit(), *integers, arrays=other_parameters)
        placeholders = ",".join(f"${number + 1}" for number in range(2, len(call.parameters)))
        self.query_count += 1
        try:
            return self._connection.query(
                f"select * from {{schema}}.{function}({placeholders}) "
                "where {schema}.require_commit($1, $2)",
                call.parameters,
            )
        except StoreUnavailableError as error:
            raise StoreFailure(str(error)) from None


def decode_number(number: bytes | None) -> float | None:
    return None if number is None else _unpack_float8(number)[0]


def _to_element(row: SqlRow) -> Element:
    return Element(row[0], row[1], decode_number(row[2]))


def _to_handle(element_id: bytes) -> bytes:
    """Compute the SQL function `handle`."""
    if len(element_id) < 512:
        return element_id
    return element_id[:480] + hashlib.sha256(element_id).digest()
