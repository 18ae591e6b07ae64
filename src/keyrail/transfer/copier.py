"""Copy the data of one endpoint to another, and verify the result."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from keyrail.errors import ServerError
from keyrail.server.rdb.errors import RdbError
from keyrail.transfer.compatibility import are_payloads_equal, has_expired
from keyrail.transfer.endpoint import DumpBatch, Endpoint, KeyDump, KeyFailure, TransferError

_MISSING = "missing from the target"
_MAX_DISTINCT_REASONS = 50


@dataclass
class CopyReport:
    """What a copy has done so far."""

    source_key_count: int = 0
    """Approximately how many keys are to be copied."""
    copied_count: int = 0
    unchanged_count: int = 0
    """The keys that the target already had, with the same value and expiry time."""
    library_count: int = 0
    verified_count: int | None = None
    """The keys that verification found equal, or None if it has not started."""
    failure_counts: Counter[str] = field(default_factory=Counter)
    """The keys that were not copied, by reason."""
    mismatch_counts: Counter[str] = field(default_factory=Counter)
    """The keys that verification found different, by reason."""
    errors: list[str] = field(default_factory=list)
    """The failures that are not about one key."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.failure_counts or self.mismatch_counts or self.errors)


class Copier:
    """One copy from `source` to `target`. Its methods raise TransferError or keyrail.Error.

    `on_failure` receives each key that is not copied or not equal, with its database's index.
    """

    def __init__(
        self,
        source: Endpoint,
        target: Endpoint,
        report: CopyReport,
        on_failure: Callable[[int, KeyFailure], None],
    ) -> None:
        self._source, self._target = source, target
        self._report = report
        self._on_failure = on_failure
        self._target_indexes: dict[int, int] = {}  # by the source's database index

    def copy_data(self, replace: bool) -> None:
        """Copy the function libraries and the keys. `replace` overwrites existing ones."""
        source, target, report = self._source, self._target, self._report
        inventory = source.read_inventory()
        self._select_databases(inventory.key_counts)
        target.begin_writes(self._target_indexes.values(), inventory.module_samples, replace)
        report.errors += inventory.uncopyable_data
        with self._record_library_refusal("copied"):
            for name, code in source.read_libraries().items():
                if reason := target.write_library(name, code):
                    report.errors.append(f"library {name.decode()} was not copied: {reason}")
                else:
                    report.library_count += 1
        self._process_batches(self._copy_batch)
        if loss_description := target.finish_writes(report.failure_counts):
            report.errors.append(loss_description)

    def verify_data(self) -> None:
        """Read both sides again after `copy_data`, and compare them."""
        report, key_counts = self._report, self._target.read_inventory().key_counts
        report.verified_count = 0
        with self._record_library_refusal("verified"):
            target_libraries = self._target.read_libraries()
            for name, code in self._source.read_libraries().items():
                if target_libraries.get(name) != code:
                    report.errors.append(f"library {name.decode()} differs on the target")
        self._process_batches(self._verify_batch)
        if self._source.db_index is not None or self._target.db_index is not None:
            key_counts = {
                index: key_counts.get(index, 0) for index in self._target_indexes.values()
            }
        mismatch_counts = report.mismatch_counts
        found_count = report.verified_count + mismatch_counts.total() - mismatch_counts[_MISSING]
        if (extra_count := sum(key_counts.values()) - found_count) > 0:
            report.notes.append(f"the target has {extra_count:,} more keys than the source")

    @contextlib.contextmanager
    def _record_library_refusal(self, action: str) -> Iterator[None]:
        """Go on with the keys if the block fails, as it does for an account without FUNCTION."""
        try:
            yield
        except ServerError as error:
            self._report.errors.append(f"function libraries were not {action}: {error}")

    def _select_databases(self, key_counts: dict[int, int]) -> None:
        """Choose the databases to copy, of those in `key_counts`, and the destination of each."""
        source_index, target_index = self._source.db_index, self._target.db_index
        indexes = sorted(key_counts) if source_index is None else [source_index]
        if target_index is not None and len(indexes) > 1:
            raise TransferError(
                f"the source has keys in databases {_format_indexes(indexes)}, but the target's "
                f"URL names database {target_index}: remove the number to copy them all"
            )
        if skipped_indexes := sorted(key_counts.keys() - indexes):
            self._report.notes.append(
                f"the source's URL names database {source_index}, so the keys in database "
                f"{_format_indexes(skipped_indexes)} were left out"
            )
        self._target_indexes = {
            index: index if target_index is None else target_index for index in indexes
        }
        self._report.source_key_count = sum(key_counts.get(index, 0) for index in indexes)

    def _process_batches(self, process_batch: Callable[[DumpBatch], None]) -> None:
        """Call `process_batch` for each batch in order, on a thread, while reading the next."""
        with ThreadPoolExecutor(1, "keyrail-copy") as executor:
            future: Future[None] | None = None
            for batch in self._source.scan_dumps(self._target_indexes):
                if future is not None:
                    future.result()
                future = executor.submit(process_batch, batch)
            if future is not None:
                future.result()

    def _copy_batch(self, batch: DumpBatch) -> None:
        report, target_index = self._report, self._target_indexes[batch.db_index]
        result = self._target.write_dumps(target_index, batch.dumps)
        report.copied_count += result.written_count
        conflicts = [
            KeyFailure(key, f"already exists: {reason} (--replace overwrites it)")
            for key, reason in self._find_differences(target_index, result.existing_dumps)
        ]
        report.unchanged_count += len(result.existing_dumps) - len(conflicts)
        failures = [*batch.failures, *result.failures, *conflicts]
        self._record_failures(report.failure_counts, batch.db_index, failures)

    def _verify_batch(self, batch: DumpBatch) -> None:
        report, target_index = self._report, self._target_indexes[batch.db_index]
        differences = list(self._find_differences(target_index, batch.dumps))
        report.verified_count = (report.verified_count or 0) + len(batch.dumps) - len(differences)
        failures = [*batch.failures, *differences]
        self._record_failures(report.mismatch_counts, batch.db_index, failures)

    def _find_differences(self, target_index: int, dumps: list[KeyDump]) -> Iterator[KeyFailure]:
        """Yield each key of `dumps` that is not the same in the target's database."""
        dumps_by_key = {dump[0]: dump for dump in dumps}
        for batch in self._target.fetch_dumps(target_index, list(dumps_by_key)) if dumps else ():
            for target_dump in batch.dumps:
                source_dump = dumps_by_key.pop(target_dump[0])
                if reason := self._describe_difference(source_dump, target_dump):
                    yield KeyFailure(target_dump[0], reason)
            for key, reason in batch.failures:
                del dumps_by_key[key]
                yield KeyFailure(key, f"not readable on the target: {reason}")
        for key, dump in dumps_by_key.items():
            if not has_expired(dump):
                yield KeyFailure(key, _MISSING)

    def _describe_difference(self, source_dump: KeyDump, target_dump: KeyDump) -> str | None:
        _, source_payload, source_expiry = source_dump
        _, target_payload, target_expiry = target_dump
        try:
            if not are_payloads_equal(source_payload, target_payload):
                return "the target has a different value"
        except RdbError as error:
            return f"not comparable: {error.reason}"
        tolerance_ms = self._source.expiry_tolerance_ms + self._target.expiry_tolerance_ms
        if abs(source_expiry - target_expiry) > tolerance_ms:
            return "the target has a different expiry time"
        return None

    def _record_failures(
        self, counts: Counter[str], db_index: int, failures: Iterable[KeyFailure]
    ) -> None:
        for failure in failures:
            is_listed = failure.reason in counts or len(counts) < _MAX_DISTINCT_REASONS
            counts[failure.reason if is_listed else "other reasons"] += 1
            self._on_failure(db_index, failure)


def _format_indexes(indexes: list[int]) -> str:
    return ", ".join(map(str, indexes[:16])) + (", ..." if len(indexes) > 16 else "")
