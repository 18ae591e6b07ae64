"""A region's reads and writes, as coroutines that blocking and asyncio callers share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keyrail.cache import envelope
from keyrail.cache.concurrency.synchronization import next_sequence_number
from keyrail.cache.envelope import HEAD_BYTES, HEADER_BYTES, build_tombstone
from keyrail.cache.invalidation import (
    CommandFactory,
    build_invalidation_command,
    invalidate_failed_writes,
)
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.loading import tokens
from keyrail.cache.loading.background import BackgroundMissHandler
from keyrail.cache.loading.loader import LoaderConfig
from keyrail.cache.loading.miss import MissHandler
from keyrail.cache.loading.result_tags import fetch_tokens
from keyrail.cache.lookup import Lookup
from keyrail.cache.outcomes import (
    DISABLED,
    RECORDED,
    FetchResult,
    Reason,
    Status,
    WriteResult,
    make_unrecorded_result,
)
from keyrail.cache.policy import Lifetime
from keyrail.cache.region_state import COLD_REGION_MISS_COUNT, NOT_FRESH, RegionState
from keyrail.cache.storage import writes
from keyrail.cache.storage.pending_invalidations import ANY_REVISION, PendingInvalidation
from keyrail.cache.storage.store import CacheStore, to_write_result
from keyrail.client import run_sync
from keyrail.commands.base.durations import Duration
from keyrail.errors import ArgumentError


async def get_entry(
    region: RegionState,
    store: CacheStore,
    entry_keys: EntryKeys,
    loader: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    lifetime: Lifetime | None = None,
) -> Any:
    """Return the value on a hit, and otherwise a `Lookup` to pass to `unwrap_result`.

    On a miss, `loader(*args, **kwargs)` completes the `Lookup`, unless `loader` is None. `lifetime`
    overrides the region's. This is the hit path, so a hit allocates no `Lookup`.
    """
    local_tier = store.local
    if (
        local_tier
        and (value := region.decode_if_fresh(entry_keys, local_tier.read(entry_keys)))
        is not NOT_FRESH
    ):
        region.counters.hits += 1
        region.counters.local_hits += 1
        return value
    start_sequence = next_sequence_number()
    if (
        region.consecutive_misses >= COLD_REGION_MISS_COUNT
        and loader
        and (lookup := region.assume_miss(entry_keys, start_sequence))
    ):
        loader_config = LoaderConfig(partial(loader, *args, **kwargs), lifetime or region.lifetime)
        await _create_miss_handler(region, store, loader_config).run([lookup])
        if lookup.is_done:
            return lookup
    if local_tier:
        [raw_values] = await store.read_and_cache([entry_keys])
    else:
        raw_values = await store.read(entry_keys)
    if (value := region.decode_if_fresh(entry_keys, raw_values)) is not NOT_FRESH:
        region.record_hit(entry_keys)
        return value
    lookup = region.create_lookup(entry_keys, start_sequence, raw_values)
    if loader is not None:
        loader_config = LoaderConfig(partial(loader, *args, **kwargs), lifetime or region.lifetime)
        await _create_miss_handler(region, store, loader_config).run([lookup])
    return lookup


def get_entry_sync(
    region: RegionState,
    store: CacheStore,
    entry_keys: EntryKeys,
    loader: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Return the result of `get_entry` to a thread. A hit on the server creates no coroutine."""
    if store.local or (region.consecutive_misses >= COLD_REGION_MISS_COUNT and loader):
        return run_sync(get_entry(region, store, entry_keys, loader, args, kwargs))
    start_sequence = next_sequence_number()
    raw_values = store.read_sync(entry_keys)
    if (value := region.decode_if_fresh(entry_keys, raw_values)) is not NOT_FRESH:
        region.record_hit(entry_keys)
        return value
    lookup = region.create_lookup(entry_keys, start_sequence, raw_values)
    if loader is not None:
        loader_config = LoaderConfig(partial(loader, *args, **kwargs), region.lifetime)
        run_sync(_create_miss_handler(region, store, loader_config).run([lookup]))
    return lookup


def unwrap_result(result: Any) -> Any:
    """Return the value in a `result` of `get_entry`, or raise the loader's exception."""
    if type(result) is not Lookup:
        return result
    if result.error is not None:
        raise result.error
    return result.value


def to_fetch_result(result: Any) -> FetchResult[Any]:
    """Return a `result` of `get_entry` with its status, or raise the loader's exception."""
    if type(result) is Lookup:
        return FetchResult(unwrap_result(result), result.status, result.write)
    return FetchResult(result, Status.ABSENT if result is None else Status.FRESH)


async def peek_entry(
    region: RegionState, asynchronous: bool, entry_keys: EntryKeys
) -> FetchResult[Any]:
    """Return the stored value of `entry_keys` with its status, without calling a loader."""
    if not region.core.enabled:
        return FetchResult(None, Status.UNAVAILABLE)
    result = await get_entry(region, region.get_store(asynchronous), entry_keys, None, (), {})
    if type(result) is Lookup:
        result.status = result.entry_status  # a stale entry is not refreshed
    return to_fetch_result(result)


async def refresh_entry(
    region: RegionState, asynchronous: bool, entry_keys: EntryKeys, loader: Callable[[], Any]
) -> Lookup:
    """Call `loader` under a lease and store its result. Return a `Lookup` for `unwrap_result`.

    Other callers are served the previous value meanwhile. If the write fails, that value is
    invalidated in the background.
    """
    store, name = region.get_store(asynchronous), entry_keys.name
    lookup = Lookup(entry_keys, next_sequence_number(), is_refresh=True)
    region.classify_entry(lookup, await store.read(entry_keys))
    try:
        await MissHandler(region, store, LoaderConfig(loader, region.lifetime)).run([lookup])
    finally:
        store.evict_local([name])
    if lookup.error is None and lookup.write is not None:
        await _invalidate_if_failed(
            region, store, [name], None, lookup.start_sequence, lookup.write
        )
    return lookup


async def read_entries(
    region: RegionState, store: CacheStore, batch: Sequence[EntryKeys], keys: Sequence[Any]
) -> list[Any]:
    """Return a value or a `Lookup` for each element of `batch`, without calling a loader.

    A hit gives its value, and a miss gives a `Lookup`.
    """
    start_sequence = next_sequence_number()
    decode_if_fresh = region.decode_if_fresh
    counters = region.counters
    results: list[Any] = [NOT_FRESH] * len(batch)
    missing_indexes: Sequence[int] = range(len(batch))
    missing_batch = batch
    if (local_tier := store.local) is not None:
        results = [decode_if_fresh(entry_keys, local_tier.read(entry_keys)) for entry_keys in batch]
        missing_indexes = [index for index, value in enumerate(results) if value is NOT_FRESH]
        missing_batch = [batch[index] for index in missing_indexes]
        counters.local_hits += len(batch) - len(missing_indexes)
    replies = await store.read_and_cache(missing_batch) if missing_batch else []
    hit_count = len(batch)
    for index, raw_values in zip(missing_indexes, replies, strict=True):
        if (value := decode_if_fresh(batch[index], raw_values)) is NOT_FRESH:
            value = region.create_lookup(batch[index], start_sequence, raw_values, keys[index])
            hit_count -= 1
        results[index] = value
    counters.hits += hit_count
    if hit_count:
        region.consecutive_misses = 0
    return results


async def get_entries(
    region: RegionState,
    store: CacheStore,
    batch: Sequence[EntryKeys],
    keys: Sequence[Any],
    loader: Callable[..., Any],
) -> list[Any]:
    """Return a `get_entry` result for each element of `batch`, with one `loader` call for all."""
    results = await read_entries(region, store, batch, keys)
    if lookups := [result for result in results if type(result) is Lookup]:
        loader_config = LoaderConfig(loader, region.lifetime, is_batch=True)
        await _create_miss_handler(region, store, loader_config).run(lookups)
    return results


async def put_entry(
    region: RegionState,
    asynchronous: bool,
    entry_keys: EntryKeys,
    value: Any,
    ttl: Duration | None,
    revision: object = None,
) -> WriteResult:
    """Store `value`, unless `revision` is not later than the stored entry's.

    `ttl` overrides the region's. If the write fails, the previous value is invalidated in the
    background.
    """
    if not region.core.enabled:
        return DISABLED
    store, lifetime = region.core.get_store(asynchronous), region.lifetime
    lifetime = lifetime.resolve_for_value(value) if ttl is None else lifetime.replace_ttl(ttl)
    payload, _ = region.serialize_value(entry_keys, value)
    if revision is None:
        packed_revision = envelope.NO_REVISION
    elif isinstance(revision, bool) or not isinstance(revision, int):
        return region.count_write(make_unrecorded_result(Reason.PROVIDER_POLICY))
    elif int(revision) not in envelope.REVISIONS:
        raise ArgumentError(
            "revision must be an integer from -2**63 to 2**63 - 1; "
            f"its magnitude has {revision.bit_length()} bits"
        )
    else:
        packed_revision = envelope.pack_revision(revision)
    start_sequence = next_sequence_number()
    anchors = entry_keys.tokens[len(entry_keys.tokens) - entry_keys.anchor_count :]
    names = [entry_keys.name, *anchors]  # the entries of equal keys are outdated too
    try:
        write_result = RECORDED
        for name in anchors:
            if write_result:
                _, build_command = _create_retry_factory(region, name, revision)
                write_result = to_write_result(await store.write(build_command()))
        if write_result:
            write_result = await _write_entry(
                region, store, entry_keys, payload, lifetime, packed_revision
            )
    finally:
        store.evict_local(names)
    await _invalidate_if_failed(region, store, names, revision, start_sequence, write_result)
    # A put with a revision may be older than the write that failed.
    if write_result and revision is None:
        region.core.retry_queue.cancel_if_overwritten(entry_keys.name, start_sequence)
    return region.count_write(write_result)


async def _invalidate_if_failed(
    region: RegionState,
    store: CacheStore,
    names: Sequence[str],
    revision: int | None,
    start_sequence: int,
    write_result: WriteResult,
) -> None:
    """Queue the removal of the values in `names` if `write_result` says that they may remain."""
    if write_result.reason in (Reason.UNAVAILABLE, Reason.REFUSED):
        retries = {
            name: PendingInvalidation(
                start_sequence, *_create_retry_factory(region, name, revision)
            )
            for name in names
        }
        refused_names = names if write_result.reason is Reason.REFUSED else []
        is_queued = await invalidate_failed_writes(region.core, store, retries, refused_names)
        outcome = "will be removed" if is_queued else "may remain"
        region.warn(f"could not confirm a put (%s), so the older value {outcome}.", write_result)


async def _write_entry(
    region: RegionState,
    store: CacheStore,
    entry_keys: EntryKeys,
    payload: bytes,
    lifetime: Lifetime,
    packed_revision: bytes,
) -> WriteResult:
    if region.has_result_tags:
        result = await fetch_tokens(region, store, [payload], lifetime)
        if isinstance(result, WriteResult):
            return result
        [payload] = result
    token_keys = EntryKeys(entry_keys.tokens[0], entry_keys.tokens[1:])
    if (stored_tokens := await store.read(token_keys)) is None:
        return make_unrecorded_result(Reason.UNAVAILABLE)
    token_writer = tokens.TokenWriter(region, store, lifetime)
    name, write_id = entry_keys.name, envelope.generate_write_id()
    stamp = token_writer.prepare_stamp(entry_keys, entry_keys.get_tokens([None, *stored_tokens]))
    packed_entry = region.pack_entry(name, payload, stamp, lifetime, write_id, packed_revision)
    raw_entry, seconds = get_entry_or_tombstone(region, packed_entry, packed_revision)
    call = await store.write(
        writes.build_upsert(name, raw_entry, seconds), token_writer.calls.values()
    )
    write_result = to_write_result(await token_writer.apply_replies() or call)
    if isinstance(packed_entry, WriteResult):
        return packed_entry if write_result else write_result
    if write_result and stamp != token_writer.get_stamp(entry_keys):
        # Another caller created a token first, so store the entry again with that token.
        raw_entry = (
            raw_entry[:HEADER_BYTES]
            + token_writer.get_stamp(entry_keys)
            + raw_entry[HEADER_BYTES + len(stamp) :]
        )
        swap = writes.build_swap(name, raw_entry[:HEAD_BYTES], raw_entry, seconds)
        [reply] = await store.compare_and_swap([swap], True)
        return to_write_result(reply)
    return write_result


def get_entry_or_tombstone(
    region: RegionState, packed_entry: tuple[bytes, float] | WriteResult, packed_revision: bytes
) -> tuple[bytes, float]:
    """Return `packed_entry`, or a tombstone and its TTL if the value could not be packed.

    A value that cannot be stored must still replace the previous one.
    """
    if isinstance(packed_entry, WriteResult):
        return build_tombstone(packed_revision), region.policy.lease
    return packed_entry


def _create_miss_handler(
    region: RegionState, store: CacheStore, loader_config: LoaderConfig
) -> MissHandler:
    handler_class = BackgroundMissHandler if region.policy.background else MissHandler
    return handler_class(region, store, loader_config)


def _create_retry_factory(
    region: RegionState, name: str, revision: int | None
) -> tuple[bytes, CommandFactory]:
    """Return the highest revision that a `put` of `revision` replaces, and a command factory.

    The command removes the entry in the key `name`. Its tombstone rejects earlier revisions, but
    accepts a retry of the same `put`.
    """
    if revision is None:
        return ANY_REVISION, partial(build_invalidation_command, region, name)
    is_min_revision = revision == envelope.REVISIONS.start
    max_revision = envelope.NO_REVISION if is_min_revision else envelope.pack_revision(revision - 1)
    return max_revision, lambda: writes.build_removal(
        name, max_revision, build_tombstone(max_revision), region.policy.lease
    )
