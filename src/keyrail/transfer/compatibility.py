"""Convert DUMP payloads for the target, and compare payloads from different servers."""

import functools
import time
from collections.abc import Callable

from keyrail.server.algorithms.json.text import are_values_equal, parse_json
from keyrail.server.protocol.errors import CommandError
from keyrail.server.rdb import constants as rdb
from keyrail.server.rdb import payloads
from keyrail.server.rdb.containers import AMBIGUOUS_STRING_SIZES
from keyrail.server.rdb.errors import RdbError
from keyrail.server.rdb.modules import JSON_TYPE_NAME
from keyrail.server.rdb.primitives import MAX_LZF_RATIO
from keyrail.server.rdb.records import (
    DeduplicationRecord,
    HashRecord,
    ModuleRecord,
    Record,
    StreamRecord,
)
from keyrail.server.rdb.streams import remove_expired_ids
from keyrail.server.rdb.values import is_empty
from keyrail.transfer.endpoint import KeyDump, KeyFailure

WRITABLE_VERSIONS = (
    rdb.REDIS_7_4_VERSION,
    rdb.VALKEY_9_VERSION,
    rdb.REDIS_7_2_VERSION,
    rdb.REDIS_7_0_VERSION,
    rdb.REDIS_6_VERSION,
)
"""The versions that a payload can be converted to, best first."""
_MIN_AMBIGUOUS_PAYLOAD_BYTES = AMBIGUOUS_STRING_SIZES[0] // MAX_LZF_RATIO
_TYPES_WITH_DEDUPLICATION = (rdb.STREAM_4, rdb.STREAM_5)


class PayloadConverter:
    """Adapts payloads to one target, whose callbacks are asked each question only once."""

    def __init__(
        self,
        accepts_version: Callable[[int], bool],
        pads_back_lengths: Callable[[], bool],
        stores_deduplication: Callable[[], bool],
    ) -> None:
        self.accepts_version = functools.cache(accepts_version)
        self._pads_back_lengths = functools.cache(pads_back_lengths)
        self._stores_deduplication = functools.cache(stores_deduplication)
        self._accepted_version_fields: set[bytes] = set()

    def convert_dumps(self, dumps: list[KeyDump], failures: list[KeyFailure]) -> list[KeyDump]:
        """Return `dumps` as the target reads them. Append those that it cannot to `failures`."""
        converted_dumps, accepted_fields = [], self._accepted_version_fields
        for dump in dumps:
            key, payload, expires_at = dump
            if (
                payload[payloads.VERSION_SLICE] in accepted_fields
                and payload[0] not in _TYPES_WITH_DEDUPLICATION
                and not _may_be_ambiguous(payload)
            ):
                converted_dumps.append(dump)
                continue
            try:
                converted_dumps.append((key, self.convert_payload(payload), expires_at))
            except RdbError as error:
                failures.append(KeyFailure(key, error.reason))
        return converted_dumps

    def convert_payload(self, payload: bytes) -> bytes:
        """Return `payload`, with as little change as the target needs. Raise RdbError."""
        type_byte, version = payload[0], payloads.get_payload_version(payload)
        is_known = version in rdb.KNOWN_VERSIONS
        paddings = (
            payloads.find_paddings(payload) if is_known and _may_be_ambiguous(payload) else ()
        )
        # keyrail's server accepts such a payload, but would discard its idempotent IDs.
        may_lose_ids = (
            type_byte in _TYPES_WITH_DEDUPLICATION
            and version in (rdb.REDIS_8_6_VERSION, rdb.REDIS_8_8_VERSION)
            and not self._stores_deduplication()
        )
        if not may_lose_ids and all(padding == self._pads_back_lengths() for padding in paddings):
            if self.accepts_version(version):
                self._accepted_version_fields.add(payload[payloads.VERSION_SLICE])
                return payload
            min_version = rdb.MIN_VERSION_BY_TYPE.get(type_byte, version)
            if is_known and min_version < version and self.accepts_version(min_version):
                return payloads.append_trailer(payload[: -payloads.TRAILER_BYTES], min_version)
        record = payloads.decode_payload(payload)
        if isinstance(record, StreamRecord):
            remove_expired_ids(record.deduplication, get_time_ms())
        max_version = next(filter(self.accepts_version, WRITABLE_VERSIONS))
        dialect = rdb.RdbDialect(
            max_version, self._pads_back_lengths(), self._stores_deduplication()
        )
        return payloads.encode_payload(record, dialect)


def _may_be_ambiguous(payload: bytes) -> bool:
    return payload[0] != rdb.STRING and len(payload) >= _MIN_AMBIGUOUS_PAYLOAD_BYTES


def are_payloads_equal(first_payload: bytes, second_payload: bytes) -> bool:
    """Return whether two payloads hold the same value, in any encodings. Raise RdbError."""
    if first_payload[: -payloads.TRAILER_BYTES] == second_payload[: -payloads.TRAILER_BYTES]:
        return True
    now = get_time_ms()
    first = _decode_live_record(first_payload, now)
    second = _decode_live_record(second_payload, now)
    if isinstance(first, StreamRecord) and isinstance(second, StreamRecord):
        return _are_streams_equal(first, second, min(first_payload[0], second_payload[0]))
    return first == second or _are_documents_equal(first, second)


def _are_streams_equal(first: StreamRecord, second: StreamRecord, oldest_type: int) -> bool:
    """Compare the idempotent IDs, and everything else that `oldest_type` can hold."""
    first_state, second_state = first.deduplication, second.deduplication
    if first_state.producers != second_state.producers:
        return False
    if oldest_type >= rdb.STREAM_4 and first_state.settings != second_state.settings:
        return False
    first.deduplication = second.deduplication = DeduplicationRecord()
    if oldest_type >= rdb.STREAM_3:
        return first == second
    dialect = rdb.RdbDialect(rdb.MIN_VERSION_BY_TYPE[oldest_type])
    first_record, second_record = (
        payloads.decode_payload(payloads.encode_payload(stream, dialect))
        for stream in (first, second)
    )
    return first_record == second_record


def has_expired(dump: KeyDump) -> bool:
    """Return whether the key of `dump`, or every field of its hash, has expired by now."""
    _, payload, expires_at = dump
    now = get_time_ms()
    if 0 < expires_at <= now:
        return True
    try:
        return payload[0] > rdb.STREAM_3 and is_empty(_decode_live_record(payload, now))
    except RdbError:
        return False


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def _decode_live_record(payload: bytes, now: int) -> Record:
    """Decode `payload` without what has expired at `now`, which servers remove at other times."""
    record = payloads.decode_payload(payload)
    if isinstance(record, StreamRecord):
        remove_expired_ids(record.deduplication, now)
    elif isinstance(record, HashRecord):
        for field, expires_at in list(record.expiry_times.items()):
            if expires_at <= now:
                del record.fields[field], record.expiry_times[field]
    return record


def _are_documents_equal(*records: Record) -> bool:
    """Compare JSON documents as values, because servers spell the same number differently."""
    texts = [
        field.value
        for record in records
        if isinstance(record, ModuleRecord) and record.type_name == JSON_TYPE_NAME
        for field in record.fields
        if len(record.fields) == 1 and isinstance(field.value, bytes)
    ]
    try:
        return len(texts) == 2 and are_values_equal(parse_json(texts[0]), parse_json(texts[1]))
    except CommandError:
        return False
