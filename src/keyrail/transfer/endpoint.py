"""The interface of a copy's source and target, which servers and files both implement."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

MAX_BATCH_KEYS = 1024
MAX_BATCH_BYTES = 4 << 20

KeyDump: TypeAlias = tuple[bytes, bytes, int]
"""A key, its DUMP payload, and its expiry time in Unix milliseconds or 0. A tuple is fastest."""


class TransferError(Exception):
    """The copy cannot start or continue. The message contains no key, value or password."""


class KeyFailure(NamedTuple):
    key: bytes
    reason: str


class DumpBatch(NamedTuple):
    db_index: int
    dumps: list[KeyDump]
    failures: Sequence[KeyFailure] = ()
    """The keys that exist, but could not be read."""


class RestoreResult(NamedTuple):
    written_count: int
    existing_dumps: list[KeyDump]
    """Those that were not written because the target already has their key."""
    failures: list[KeyFailure]


class ModuleSample(NamedTuple):
    """One value of a module's type, with which to test whether the target has that module."""

    description: str
    payload: bytes


class Inventory(NamedTuple):
    key_counts: dict[int, int]
    """By the index of each database that is not empty. A server's may include expired keys."""
    module_samples: Sequence[ModuleSample] = ()
    uncopyable_data: Sequence[str] = ()
    """A description of each kind of data that is neither a key nor a function library."""


class Endpoint(Protocol):
    """Methods raise TransferError or keyrail.Error for a failure that is not about one key."""

    db_index: int | None
    """The database that the URL names, or None for all of them."""
    expiry_tolerance_ms: int
    """The largest error of an expiry time that is read from this endpoint."""

    def read_inventory(self) -> Inventory: ...

    def scan_dumps(self, db_indexes: Iterable[int]) -> Iterator[DumpBatch]:
        """Yield every key of `db_indexes` at least once."""

    def fetch_dumps(self, db_index: int, keys: Sequence[bytes]) -> Iterator[DumpBatch]:
        """Yield those of `keys` that exist."""

    def read_libraries(self) -> dict[bytes, bytes]:
        """Return the source of each function library, by name."""

    def begin_writes(
        self, db_indexes: Iterable[int], module_samples: Sequence[ModuleSample], replace: bool
    ) -> None:
        """Check, without changing any data, that the copy can be written.

        If `replace` is true, later writes overwrite existing data.
        """

    def write_dumps(self, db_index: int, dumps: list[KeyDump]) -> RestoreResult: ...

    def write_library(self, name: bytes, source: bytes) -> str | None:
        """Load a function library. Return the reason if that is not possible."""

    def finish_writes(self, failure_counts: Counter[str]) -> str | None:
        """Complete the writes. Return a description of any data that was lost meanwhile.

        `failure_counts` has the number of keys that were not copied, by reason.
        """

    def close(self) -> None: ...
