"""Invalidate keys, tags, a region or the whole cache.

An invalidation that fails raises, and is also added to the `InvalidationRetryQueue`, which retries
it until the server responds. Until then this process does not read the keys that it covers.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from keyrail.cache import signatures
from keyrail.cache.concurrency.synchronization import next_sequence_number
from keyrail.cache.core import CacheCore
from keyrail.cache.envelope import build_tombstone
from keyrail.cache.keys.builder import REGION_TOKEN, RESULT_TAGS_TAG
from keyrail.cache.keys.identity import InvalidationTargets
from keyrail.cache.outcomes import DISABLED, RECORDED, WriteResult
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import tag_log, writes
from keyrail.cache.storage.pending_invalidations import (
    ANY_REVISION,
    InvalidationTask,
    PendingInvalidation,
    is_retryable,
)
from keyrail.cache.storage.sender import to_call_exception
from keyrail.cache.storage.store import ALL_KEYS, CacheStore
from keyrail.client import ErrorValue, scan_iter
from keyrail.commands.base.command import Command
from keyrail.commands.base.scope import escape_glob
from keyrail.errors import Error

CommandFactory = Callable[[], Command[Any]]

logger = logging.getLogger("keyrail.cache")


async def invalidate_keys(
    region: RegionState, asynchronous: bool, targets: InvalidationTargets, key_count: int = 1
) -> WriteResult:
    """Overwrite the keys in `targets` with tombstones, and count `key_count` invalidations.

    Raises the client's error unless the server confirmed every target.
    """
    core = region.core
    if not core.enabled or targets.clears_region:
        return await clear_region(region, asynchronous)
    factories = create_command_factories(region, targets)
    store = core.get_store(asynchronous)
    fallback = region.tokens[0], partial(_rotate_or_raise, region.tokens)
    if region.get_signature_text is None:
        await execute_or_defer(core, store, factories, fallback=fallback)
    else:
        signature_check = partial(_clear_other_signatures, region)
        with core.defer_on_failure(signatures.get_key_name(region), signature_check):
            read_commands = signatures.build_read_commands(region)
            replies = await execute_or_defer(
                core, store, factories, read_commands, fallback=fallback
            )
            await _clear_other_signatures(region, store, replies[len(factories) :])
    region.counters.invalidations += key_count
    return RECORDED


async def invalidate_tags(core: CacheCore, asynchronous: bool, tags: Iterable[str]) -> WriteResult:
    """Replace the tokens of `tags`, and record them in the tag log (see `loading.result_tags`).

    Raises the client's error unless the server confirmed every write.
    """
    if not core.enabled:
        return DISABLED
    store, key_builder = core.get_store(asynchronous), core.key_builder
    if not (digests := list(map(key_builder.get_tag_digest, tags))):
        return RECORDED
    names = list(map(key_builder.get_tag_key_by_digest, digests))
    append_command = tag_log.build_append_tags(key_builder.tag_log_key, digests)
    shared_name = key_builder.get_tag_key(RESULT_TAGS_TAG)
    with core.defer_on_failure(shared_name, partial(_rotate_or_raise, [shared_name])):
        *_, has_log = await _rotate_tokens(core, store, names, [append_command])
        # The tokens must change after the append. Without a log, one round trip is enough.
        if has_log:
            await _rotate_tokens(core, store, names)
    return RECORDED


async def clear_region(region: RegionState, asynchronous: bool) -> WriteResult:
    if not region.core.enabled:
        return DISABLED
    await _rotate_tokens(region.core, region.core.get_store(asynchronous), region.tokens)
    region.counters.invalidations += 1
    return RECORDED


async def clear_all_regions(core: CacheCore, asynchronous: bool) -> WriteResult:
    if not core.enabled:
        return DISABLED
    task: InvalidationTask = partial(_clear_all_regions, core)
    with core.defer_on_failure(ALL_KEYS, task):
        await task(core.get_store(asynchronous))
    return RECORDED


def create_command_factories(
    region: RegionState, targets: InvalidationTargets
) -> dict[str, CommandFactory]:
    """Return a factory of the command that invalidates each key in `targets`, by key name."""
    factories: dict[str, CommandFactory] = {}
    for text in targets.keys | targets.possible_keys:
        name = region.get_entry_name(text)
        only_if_exists = text not in targets.keys
        factories[name] = partial(build_invalidation_command, region, name, only_if_exists)
    return factories


def build_invalidation_command(
    region: RegionState, name: str, only_if_exists: bool = False
) -> Command[Any]:
    if only_if_exists:
        return writes.build_upsert(
            name, build_tombstone(), region.policy.lease, writes.UPDATE_IF_EXISTS
        )
    return writes.build_upsert(name, build_tombstone(), region.policy.lease)


async def execute_or_defer(
    core: CacheCore,
    store: CacheStore,
    factories: Mapping[str, CommandFactory],
    extra_commands: Sequence[Command[Any]] = (),
    get_retry: Callable[[str], tuple[bytes, CommandFactory]] | None = None,
    fallback: tuple[str, InvalidationTask] | None = None,
) -> list[Any]:
    """Send an invalidation for each key name in `factories`, then `extra_commands`; return results.

    Raises the first error, after queueing a retry for each key that failed. By default the retry is
    the same command. `get_retry` returns a different one, with the highest revision that it
    removes. If the queue is full, `fallback` is queued instead: the region's token name or
    ALL_KEYS, and the task that invalidates all keys in that scope.
    """
    start_sequence, retry_queue = next_sequence_number(), core.retry_queue
    commands = [build_command() for build_command in factories.values()]
    calls = list(map(store.prepare_call, [*commands, *extra_commands]))
    try:
        await store.send_invalidations(calls, factories)
    finally:  # also after a cancellation, when the calls have no replies
        dropped_count = 0
        for name, call in zip(factories, calls, strict=False):
            if type(call.reply) is not ErrorValue:
                if retry_queue.pending:
                    retry_queue.cancel_if_overwritten(name, start_sequence)
            elif is_retryable(to_call_exception(call)):
                max_revision, factory = (
                    get_retry(name) if get_retry else (ANY_REVISION, factories[name])
                )
                dropped_count += not core.defer_invalidation(
                    name, PendingInvalidation(start_sequence, max_revision, factory)
                )
        if dropped_count and not (fallback and core.defer_task(*fallback, start_sequence)):
            logger.error("Failed cache invalidations that will not be retried: %d", dropped_count)
    return [call.result() for call in calls]


async def invalidate_failed_writes(
    core: CacheCore,
    store: CacheStore,
    retries: Mapping[str, PendingInvalidation],
    refused_names: Iterable[str],
) -> bool:
    """Invalidate the previous values of the keys whose writes failed.

    `retries` has an invalidation to queue for each key name. Those in `refused_names` are also sent
    immediately, because a server that refused a write is responding. Return whether all were
    queued.
    """
    is_queued = store.is_writable and all(
        core.defer_invalidation(name, invalidation) for name, invalidation in retries.items()
    )
    with suppress(Error):
        await core.retry_queue.flush(store, refused_names)
    return is_queued


async def _rotate_tokens(
    core: CacheCore,
    store: CacheStore,
    names: Iterable[str],
    extra_commands: Sequence[Command[Any]] = (),
) -> list[Any]:
    factories = {name: partial(writes.build_token_rotation, name) for name in names}
    fallback = ALL_KEYS, partial(_clear_all_regions, core)
    return await execute_or_defer(core, store, factories, extra_commands, fallback=fallback)


async def _rotate_or_raise(names: Sequence[str], store: CacheStore) -> None:
    await store.execute_or_raise(list(map(writes.build_token_rotation, names)), names)


async def _clear_other_signatures(
    region: RegionState, store: CacheStore, replies: Sequence[bytes] = ()
) -> None:
    replies = replies or await store.execute_or_raise(signatures.build_read_commands(region), ())
    if signatures.has_other_signature(region, *replies):
        await _rotate_tokens(region.core, store, region.tokens)


async def _clear_all_regions(core: CacheCore, store: CacheStore) -> None:
    root = core.key_builder.root_prefix
    pages = scan_iter(store.client, f"{escape_glob(root)}*:{REGION_TOKEN}")
    names = [name async for page in pages for name in page]
    # A name with more separators belongs to a nested namespace.
    await _rotate_tokens(core, store, [name for name in names if name.count(":", len(root)) == 1])
