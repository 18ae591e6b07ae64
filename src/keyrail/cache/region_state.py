"""The state of one region: it derives key names, validates stored entries and packs new ones."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from time import monotonic
from typing import Any

from keyrail.cache import envelope
from keyrail.cache.concurrency.bulkhead import Bulkhead
from keyrail.cache.concurrency.single_flight import SingleFlightGroup
from keyrail.cache.concurrency.synchronization import next_sequence_number, reset_after_fork
from keyrail.cache.core import CacheCore
from keyrail.cache.envelope import (
    ABSENT,
    EMPTY,
    HEADER_BYTES,
    MAGIC,
    VALUE,
    Entry,
    was_written_before,
)
from keyrail.cache.keys.builder import REGION_TOKEN, EntryKeys, MemoizedHit, RawValues
from keyrail.cache.keys.identity import Identity, to_tuple
from keyrail.cache.keys.tags import check_tag_count
from keyrail.cache.lookup import Lookup
from keyrail.cache.outcomes import Reason, Stats, Status, WriteResult, make_unrecorded_result
from keyrail.cache.policy import CachePolicy, Lifetime
from keyrail.cache.serializers import ValueSerializer
from keyrail.cache.storage.result_tags import ResultTagSerializer
from keyrail.cache.storage.store import CacheStore
from keyrail.signals import reraise_if_signalled

NOT_FRESH: Any = object()
COLD_REGION_MISS_COUNT = 8
"""After this many `consecutive_misses`, a lookup may skip its first read. See `assume_miss`."""

_MAX_MEMOIZED_IDENTITIES = 4096
_MAX_MEMOIZED_IDENTITY_LENGTH = 256
_MAX_MEMOIZED_HIT_BYTES = 8 * 2**20
_MAX_MEMOIZED_PAYLOAD_BYTES = 16 * 2**10
_WARNING_INTERVAL_SECONDS = 60.0
_VALUE_PREFIX, _ABSENT_PREFIX = MAGIC + VALUE, MAGIC + ABSENT
_MISS = Status.MISS  # avoids the slow attribute lookup on an enum class
_read_header = envelope.HIT_FIELDS.unpack_from

logger = logging.getLogger("keyrail.cache")


class RegionState:
    """One region's policy, serializer, counters, in-flight loads and bulkhead in this process.

    If `has_token` is False, the region has no token, so it can be cleared only by deleting its
    keys.

    Checking a signature takes longer than decoding. So if `create_decoder` is passed, which checks
    a payload and returns a function that decodes it, each key's last hit is memoized. Every lookup
    still reads the server, and skips the checks only if the bytes are identical.
    """

    def __init__(
        self,
        core: CacheCore,
        name: str,
        policy: CachePolicy,
        create_serializer: Callable[[], ValueSerializer],
        *,
        has_token: bool = True,
        get_signature_text: Callable[[], str] | None = None,
        create_decoder: Callable[[bytes, str], Callable[[], Any]] | None = None,
    ) -> None:
        self.core = core
        self.name = name
        self.policy = policy
        self.lifetime = policy.lifetime
        self.has_result_tags = policy.result_tags is not None
        self.get_store: Callable[[bool], CacheStore] = (
            core.get_result_tag_store if self.has_result_tags else core.get_store
        )
        """Returns the asyncio (True) or blocking store that reads this region's entries."""
        self.clock = core.clock
        self.key_prefix = core.key_builder.get_region_prefix(name)
        self.tokens: tuple[str, ...] = (self.key_prefix + REGION_TOKEN,) if has_token else ()
        self.get_signature_text = get_signature_text
        """Set for a function's region, whose keys depend on the function's signature."""
        self.extended_token: tuple[bytes, float] = (b"", 0.0)
        """The region token that this process last extended, and its expiry time by `clock`."""
        self.created_token: tuple[bytes, int] = (b"", 0)
        """The region token that last replaced a missing one, and the sequence number then."""
        self.has_stored_value = False
        self.consecutive_misses = 0
        """The number of consecutive lookups that found no key, not counting expected hits."""
        self._create_serializer = create_serializer
        self._create_decoder = create_decoder
        self._memoized_hit_bytes = 0
        self._restarts = core.restarts
        self._entry_keys_by_identity: dict[Identity, EntryKeys] = {}
        self._max_memoized_count = max(_MAX_MEMOIZED_IDENTITIES, core.local_size)
        self._next_warning_times: dict[str, float] = {}
        self.reset()
        reset_after_fork.add(self)
        for token_name in self.tokens:
            core.restarts.add_region(token_name, self.lifetime.max_seconds)

    def reset(self) -> None:
        self.single_flight = SingleFlightGroup(self.policy)
        self.bulkhead = Bulkhead(self.policy)
        self.counters = Stats()

    @cached_property
    def serializer(self) -> ValueSerializer:
        """The serializer. It is created on first use, when forward references can be resolved."""
        serializer = self._create_serializer()
        if (get_tags := self.policy.result_tags) is None:
            return serializer
        return ResultTagSerializer(serializer, get_tags, self.core.key_builder)

    def is_token_extended(self, token: bytes | None, seconds: float) -> bool:
        """Return whether this process has made the region token `token` last `seconds` more."""
        extended_token, expiry_time = self.extended_token
        return token == extended_token and self.clock() + seconds < expiry_time

    def get_stats(self) -> Stats:
        return replace(self.counters, in_flight=len(self.single_flight.active_loads))

    def get_entry_keys(self, identity: Identity) -> EntryKeys:
        """Return the keys of the entry that `identity` denotes. Short identities are memoized."""
        entry_keys = self._entry_keys_by_identity.get(identity)
        if entry_keys is None:
            text = identity[0]
            if len(identity) == 1 and type(text) is str:
                entry_keys = EntryKeys(self.get_entry_name(text), self.tokens)
                identity_size = len(text)
            else:
                entry_keys = self._create_entry_keys(identity)
                identity_size = (
                    sum(len(text) for texts in identity for text in to_tuple(texts)) // 2
                )
            if identity_size <= _MAX_MEMOIZED_IDENTITY_LENGTH:
                if len(self._entry_keys_by_identity) >= self._max_memoized_count:
                    self._clear_memo()
                self._entry_keys_by_identity[identity] = entry_keys
        return entry_keys

    def get_batch_entry_keys(self, texts: Sequence[str]) -> list[EntryKeys]:
        """Return the result of `get_entry_keys((text,))` for each of `texts`."""
        batch: list[Any] = list(map(self._entry_keys_by_identity.get, zip(texts, strict=True)))
        return batch if all(batch) else list(map(self.get_entry_keys, zip(texts, strict=True)))

    def _clear_memo(self) -> None:
        self._entry_keys_by_identity.clear()
        self._memoized_hit_bytes = 0

    def get_entry_name(self, identity_text: str) -> str:
        return self.key_prefix + self.core.key_builder.compute_digest(
            self.key_prefix + identity_text
        )

    def _create_entry_keys(self, identity: Identity) -> EntryKeys:
        (identity_text, *anchors), *tag_groups = map(to_tuple, identity)
        tags = [tag for group in tag_groups for tag in group]
        check_tag_count(len(tags))
        tag_names = map(self.core.key_builder.get_tag_key, tags)
        tokens = (*self.tokens, *tag_names, *map(self.get_entry_name, anchors))
        return EntryKeys(self.get_entry_name(identity_text), tokens, len(anchors))

    def decode_if_fresh(self, entry_keys: EntryKeys, raw_values: Any) -> Any:
        """Return the value if `raw_values` is a fresh hit, and otherwise NOT_FRESH.

        This is the fast path. `classify_entry` distinguishes all the other cases.
        """
        if raw_values is None or raw_values[0] is None:
            return NOT_FRESH
        try:
            if self._restarts.restored_at and self._predates_restart(raw_values[0]):
                return NOT_FRESH
            hit = entry_keys.last_hit
            if hit is not None and hit.raw_values == raw_values and self.clock() < hit.soft_expiry:
                return hit.decode()
            raw_entry, serializer = raw_values[0], self.serializer
            magic_and_type, schema, soft_expiry, stamp_size = _read_header(raw_entry)
            payload_offset = HEADER_BYTES + stamp_size
            if (token_count := len(raw_values) - 1) < 2:
                stamp = raw_values[1] if token_count else b""
            else:
                tokens: Any = (
                    entry_keys.get_tokens(raw_values) if entry_keys.anchor_count else raw_values[1:]
                )
                stamp = b"".join(tokens)
            if (
                schema == serializer.schema
                and self.clock() < soft_expiry
                and raw_entry[HEADER_BYTES:payload_offset] == stamp
            ):
                if magic_and_type == _VALUE_PREFIX:
                    payload = raw_entry[payload_offset:]
                    if self._create_decoder is None or len(payload) > _MAX_MEMOIZED_PAYLOAD_BYTES:
                        return serializer.load(payload, entry_keys.name)
                    decode = self._create_decoder(payload, entry_keys.name)
                    self._memoize_hit(entry_keys, MemoizedHit(raw_values, soft_expiry, decode))
                    return decode()
                is_absent = magic_and_type == _ABSENT_PREFIX
                if is_absent and raw_entry[payload_offset:] == self._sign_absence(entry_keys.name):
                    return None
        except Exception as error:  # a key is missing, or the entry is unreadable
            reraise_if_signalled(error)
        return NOT_FRESH

    def _memoize_hit(self, entry_keys: EntryKeys, hit: MemoizedHit) -> None:
        # A hit that is replaced still counts. The decoder holds a second copy of the payload.
        self._memoized_hit_bytes += 2 * len(hit.raw_values[0] or b"")
        if self._memoized_hit_bytes > _MAX_MEMOIZED_HIT_BYTES:
            self._clear_memo()
        else:
            entry_keys.last_hit = hit

    async def reread_entries(self, store: CacheStore, lookups: Sequence[Lookup]) -> int:
        """Read and classify `lookups` again. Return a sequence number from before the read."""
        read_sequence = next_sequence_number()
        replies = await store.read_all([lookup.entry_keys for lookup in lookups])
        for lookup, raw_values in zip(lookups, replies, strict=True):
            self.classify_entry(lookup, raw_values)
        return read_sequence

    def classify_entry(self, lookup: Lookup, raw_values: RawValues | None) -> None:
        """Record the state of `raw_values` in `lookup`, which is done if the entry is fresh."""
        previous_lease_id, lookup.entry, lookup.lease_id = lookup.lease_id, None, None
        if raw_values is None:
            lookup.entry_status, lookup.tokens = Status.UNAVAILABLE, None
            return
        raw_entry, tokens = raw_values[0], lookup.entry_keys.get_tokens(raw_values)
        lookup.tokens = tokens
        if raw_entry is None:
            lookup.entry_status, lookup.head, lookup.revision = _MISS, b"", envelope.NO_REVISION
            return
        entry, lookup.head = envelope.unpack_entry(raw_entry), raw_entry[: envelope.HEAD_BYTES]
        lookup.revision = entry.revision if entry else envelope.NO_REVISION
        lookup.entry_status = _MISS if entry else Status.INCOMPATIBLE
        if entry is None or not lookup.entry_keys.is_stamp_current(entry.stamp, tokens):
            return
        if self._predates_restart(raw_entry):
            return
        lookup.entry = entry
        if previous_lease_id not in (None, entry.id) and entry.entry_type == EMPTY:
            lookup.loads_without_lease = entry.payload == envelope.LOAD_NOT_STORED
        if entry.lease_expiry:
            lookup.lease_id = entry.id
            if entry.id != previous_lease_id:
                lookup.lease_seen_time = monotonic()
        if entry.entry_type != EMPTY and (now := self.clock()) < entry.hard_expiry:
            self._decode_entry(lookup, entry, now)

    def _predates_restart(self, raw_entry: bytes) -> bool:
        restarts = self._restarts
        is_cleared = not restarts.cleared_tokens.isdisjoint(self.tokens)
        return not is_cleared and was_written_before(
            raw_entry, restarts.restored_at, not self.tokens
        )

    def _sign_absence(self, name: str) -> bytes:
        """Return the payload of a cached None in the key `name`: empty unless values are signed."""
        if not self.core.is_signed:
            return b""
        return self.core.key_builder.compute_digest(f"absent {name}").encode()

    def _decode_entry(self, lookup: Lookup, entry: Entry, now: float) -> None:
        serializer, lookup.entry_status = self.serializer, Status.INCOMPATIBLE
        name, has_value = lookup.entry_keys.name, entry.entry_type == VALUE
        is_forged = entry.entry_type == ABSENT and entry.payload != self._sign_absence(name)
        if entry.schema != serializer.schema or is_forged:
            return
        try:
            should_load = has_value and not lookup.is_refresh
            lookup.value = serializer.load(entry.payload, name) if should_load else None
        except Exception as error:
            reraise_if_signalled(error)
            return
        lookup.is_done = now < entry.soft_expiry and not lookup.is_refresh
        hit_status = Status.FRESH if has_value else Status.ABSENT
        lookup.entry_status = hit_status if lookup.is_done else Status.STALE

    def create_lookup(
        self,
        entry_keys: EntryKeys,
        start_sequence: int,
        raw_values: RawValues | None,
        key: object = None,
    ) -> Lookup:
        """Return a `Lookup` for `raw_values`, the first read of `entry_keys`, and count it."""
        lookup, counters = Lookup(entry_keys, start_sequence, key), self.counters
        if raw_values and raw_values[0] is None:
            lookup.tokens = (
                entry_keys.get_tokens(raw_values) if entry_keys.anchor_count else raw_values[1:]
            )
            lookup.entry_status = lookup.status = _MISS
            counters.misses += 1
            self.consecutive_misses += 1
            return lookup
        self.consecutive_misses = 0
        self.classify_entry(lookup, raw_values)
        status = lookup.entry_status
        # It becomes STALE only if the stale value is served.
        lookup.status = Status.REFRESHED if status is Status.STALE else status
        if lookup.is_done:
            counters.hits += 1
        elif status is Status.STALE:
            counters.stale += 1
        elif status is Status.UNAVAILABLE:
            counters.unavailable += 1
        else:
            counters.misses += 1
            counters.incompatible += status is Status.INCOMPATIBLE
        return lookup

    def record_hit(self, entry_keys: EntryKeys) -> None:
        """Count a hit of `entry_keys`, and reset `consecutive_misses` unless it was expected.

        Hits of a few popular keys say nothing about the keys that this process has not seen.
        """
        self.counters.hits += 1
        if self.consecutive_misses and (now := self.clock()) >= entry_keys.expected_expiry:
            self.consecutive_misses = 0
            entry_keys.expected_expiry = now + self.lifetime.ttl

    def assume_miss(self, entry_keys: EntryKeys, start_sequence: int) -> Lookup | None:
        """Return a `Lookup` that assumes a miss of `entry_keys`, which saves a read.

        Return None if no value has been stored yet, or if `entry_keys` has tags or is expected to
        hit.
        """
        if not self.has_stored_value:
            return None
        if entry_keys.tokens != self.tokens:  # the tags' tokens are not known without a read
            return None
        if self.clock() < entry_keys.expected_expiry:
            return None
        tokens = [self.extended_token[0]] * len(entry_keys.tokens)
        return Lookup(
            entry_keys,
            start_sequence,
            is_assumed_miss=True,
            tokens=tokens,
            entry_status=_MISS,
            status=_MISS,
        )

    def serialize_value(self, entry_keys: EntryKeys, value: Any) -> tuple[bytes, Any]:
        """Return the payload of `value` (empty for None), and the value that a hit deserializes."""
        return (b"", None) if value is None else self.serializer.dump(value, entry_keys.name)

    def pack_entry(
        self,
        name: str,
        payload: bytes,
        stamp: bytes,
        lifetime: Lifetime,
        write_id: bytes,
        packed_revision: bytes,
    ) -> tuple[bytes, float] | WriteResult:
        """Return an entry of `payload` and `stamp` with its TTL in seconds.

        If the entry must not be stored, return a `WriteResult` that says why.
        """
        soft_ttl, hard_ttl = lifetime.compute_ttls(name, not payload)
        if hard_ttl <= 0:
            return make_unrecorded_result(Reason.UNCACHEABLE)
        if (entry_size := HEADER_BYTES + len(stamp) + len(payload)) > self.core.max_entry_bytes:
            self.warn(
                "did not store an entry of %d bytes: it exceeds Policy.max_value_bytes", entry_size
            )
            return make_unrecorded_result(Reason.TOO_LARGE)
        now, entry_type, schema = self.clock(), VALUE if payload else ABSENT, self.serializer.schema
        header = envelope.pack_header(
            MAGIC,
            entry_type,
            write_id,
            packed_revision,
            schema,
            now + soft_ttl,
            now + hard_ttl,
            0.0,
            0.0,
            len(stamp),
        )
        return header + stamp + (payload or self._sign_absence(name)), hard_ttl

    def count_write(self, write_result: WriteResult) -> WriteResult:
        """Count `write_result` in the statistics, and return it."""
        if write_result.reason is None:
            self.counters.writes += 1
        else:
            self.counters.unrecorded += 1
        return write_result

    def warn(self, message: str, *args: object) -> None:
        """Log `message` for this region, at most once a minute for each distinct `message`."""
        if monotonic() >= self._next_warning_times.get(message, 0.0):
            self._next_warning_times[message] = monotonic() + _WARNING_INTERVAL_SECONDS
            logger.warning("Cache region %s " + message, self.name, *args)
