"""The `ElementSource` of a paged or partial value in PostgreSQL."""

from collections.abc import Iterable, Iterator

from keyrail.server.engine.keyspace import Database
from keyrail.server.postgres.changes import DirtyElements
from keyrail.server.postgres.loading.reader import RowReader
from keyrail.server.postgres.loading.scheduler import LoadScheduler
from keyrail.server.protocol.errors import DAMAGED_VALUE, CommandError
from keyrail.server.values.base import Element, ElementSource, MemberCollection, Value

_ROWS_PER_QUERY_COST = 50  # a scan loads about this many rows in the time of one point query
_MEMORY_PER_STORED_BYTE = 4  # with a margin, so that an optional load displaces little


class StoredElements(ElementSource):
    dirty: DirtyElements

    def __init__(
        self,
        reader: RowReader,
        scheduler: LoadScheduler,
        value_id: int,
        element_count: int,
        stored_bytes: int,
        next_element_expiry: int,
    ) -> None:
        super().__init__(DirtyElements(value_id), element_count, stored_bytes, next_element_expiry)
        self.location: tuple[Database, bytes] | None = None
        """Where the value was last looked up. A reference to the value would form a cycle."""
        self._reader = reader
        self._scheduler = scheduler
        self._value_id = value_id
        self._point_query_count = 0

    # Paged values

    def read_page(
        self, low_id: bytes, high_id: bytes, reverse: bool, is_scan: bool
    ) -> tuple[list[bytes], list[bytes]]:
        rows, _ = self._reader.read_page(self._value_id, low_id, high_id, reverse, is_scan)
        if reverse:
            rows.reverse()
        return [row[0] for row in rows], [row[1] for row in rows]

    def skip_elements(
        self, low_id: bytes, high_id: bytes, max_count: int, reverse: bool
    ) -> tuple[int, bytes]:
        return self._reader.skip_elements(self._value_id, low_id, high_id, max_count, reverse)

    def can_retain(self, size: int) -> bool:
        return not self._reader.max_memory or size * 2 < self._reader.max_memory

    def defer_load(self, steps: Iterator[None]) -> None:
        self._scheduler.defer_command(self._value_id, self._guard_steps(steps), is_lookup=False)

    def report_growth(self) -> None:
        if location := self._get_current_location():
            location[0].update_size(location[1])

    # Partial values

    def load_elements(self, value: Value, element_ids: Iterable[bytes]) -> None:
        missing_ids = [
            element_id for element_id in set(element_ids) if self._is_unknown(value, element_id)
        ]
        if not missing_ids:
            return
        self._restore_elements(value, self._reader.read_elements(self._value_id, missing_ids))
        # Once point queries have cost as much as loading the rest would, do that instead.
        self._point_query_count += 1
        if (
            isinstance(value, MemberCollection)
            and self._point_query_count * _ROWS_PER_QUERY_COST > self.unloaded_count > 0
            and self.can_retain(value.estimate_stored_size() * _MEMORY_PER_STORED_BYTE)
        ):
            self._scheduler.start_load(
                self._value_id, self._guard_steps(self.iter_load_steps(value))
            )

    def load_remaining_elements(self, value: Value, may_defer: bool) -> None:
        steps = self.iter_load_steps(value)
        if may_defer:
            self._scheduler.defer_command(self._value_id, self._guard_steps(steps), is_lookup=True)
        for _ in steps:
            pass

    def iter_load_steps(self, value: Value) -> Iterator[bytes]:
        """Load all that the partial `value` lacks. Yield the last ID of each page but the last."""
        for elements, last_id in self._reader.iter_pages(self._value_id, value.first_partial_id):
            self._restore_elements(value, elements)
            if location := self._get_current_location():
                location[0].pin_large_value(location[1])
            if not value.is_partial:
                return
            if last_id is not None:
                yield last_id
            elif isinstance(value, MemberCollection):
                raise CommandError(DAMAGED_VALUE)  # it has fewer rows than its length
            else:
                value.finish_loading()
            if not value.is_partial:  # another command may have finished the load
                return

    def _is_unknown(self, value: Value, element_id: bytes) -> bool:
        """Return whether only the store can tell the state of `element_id`."""
        return element_id not in self.dirty and value.get_element(element_id) is None

    def _restore_elements(self, value: Value, elements: Iterable[Element]) -> None:
        row_bytes = value.estimate_row_bytes()
        for element in elements:
            if value.is_partial and self._is_unknown(value, element.id):
                try:
                    value.restore_element(element)
                except (LookupError, ValueError):
                    raise CommandError(DAMAGED_VALUE) from None
                finally:
                    self.dirty.discard(element.id)
        loaded_bytes = value.estimate_row_bytes() - row_bytes
        self.unloaded_bytes = max(self.unloaded_bytes - loaded_bytes, 0)
        if not value.is_partial:
            value.finish_loading()
        self.report_growth()

    def _guard_steps(self, steps: Iterator[object]) -> Iterator[None]:
        """Run `steps` until they end, or until the value is no longer at its `location`."""
        while self._get_current_location() and next(steps, self) is not self:
            yield

    def _get_current_location(self) -> tuple[Database, bytes] | None:
        if self.location is None:
            return None
        value = self.location[0].data.get(self.location[1])
        return self.location if isinstance(value, Value) and value.dirty is self.dirty else None
