"""Store values with result tags, so that an invalidation during the load still wins.

The token of an ordinary tag is read before the load. A result tag is known only afterwards, when
its token may already have been replaced. The tag log closes that gap:

    The load                              `invalidate_tag`
    1. Append a marker to the log.        A. Append the tag to the log, if the log exists.
    2. Call the loader.                   B. Replace the tag's token.
    3. Read the tokens of its tags.
    4. Read the log after the marker.

The value is stored with the tokens of step 3, unless step 4 finds one of its tags. If A precedes
step 1, the loader read the source after the change. Otherwise either step 3 precedes B, and the
stored token is outdated, or A precedes step 4, which finds the tag.

If `invalidate_tag` fails, A may be missing. Its retry therefore also replaces the token of
`RESULT_TAGS_TAG`, an ordinary tag of every entry with result tags.
"""

import os
from collections.abc import Sequence
from typing import Any

from keyrail.cache.concurrency.single_flight import InFlightLoad
from keyrail.cache.envelope import ID_BYTES
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.loading.leases import LeaseManager
from keyrail.cache.loading.tokens import TokenWriter
from keyrail.cache.outcomes import Reason, WriteResult, make_unrecorded_result
from keyrail.cache.policy import Lifetime
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import tag_log
from keyrail.cache.storage.result_tags import insert_tokens, list_digests
from keyrail.cache.storage.store import CacheStore, to_write_result
from keyrail.client import Call, ErrorValue


class ResultTagLeaseManager(LeaseManager):
    """Adds steps 1, 3 and 4 to the leases of one caller."""

    _marker: bytes | Call[Any] = b""
    """The marker of step 1, or the call that failed to append it."""

    async def acquire_leases(self, loads: Sequence[InFlightLoad]) -> list[InFlightLoad]:
        ready_loads = await super().acquire_leases(loads)
        if any(load.lease_entry for load in ready_loads):
            log_name, marker = self._region.core.key_builder.tag_log_key, os.urandom(ID_BYTES)
            seconds = max(self._get_lease_entry_ttl(), self._region.policy.load_timeout)
            command = tag_log.build_append_marker(log_name, marker, seconds)
            call = await self._store.write(command)
            # After a timeout, the server may append the marker after step 2 has begun.
            self._marker = call if type(call.reply) is ErrorValue else marker
        return ready_loads

    async def commit_or_release(self, loads: Sequence[InFlightLoad]) -> None:
        completed_loads = [load for load in loads if load.lease_entry and load.payload is not None]
        if completed_loads:
            await self._validate_loads(completed_loads)
        await super().commit_or_release(loads)

    async def _validate_loads(self, loads: Sequence[InFlightLoad]) -> None:
        """Insert tokens into the payloads of `loads`, and reject those that must not be stored."""
        region, store = self._region, self._store
        payloads = [load.payload or b"" for load in loads]
        if isinstance(marker := self._marker, Call):
            for load, payload in zip(loads, payloads, strict=True):
                load.rejection = to_write_result(marker) if list_digests(payload) else None
            return
        result = await fetch_tokens(region, store, payloads, self._get_max_lifetime(loads))
        if isinstance(result, WriteResult):
            for load in loads:
                load.rejection = result
            return
        log_name = region.core.key_builder.tag_log_key
        call = await store.write(tag_log.build_read_since_marker(log_name, marker))
        invalidated_digests = set(call.reply) if type(call.reply) is list else None
        rejection = (
            to_write_result(call)
            if type(call.reply) is ErrorValue
            else make_unrecorded_result(Reason.SUPERSEDED)
        )
        for load, payload in zip(loads, result, strict=True):
            load.payload, digests = payload, list_digests(payload)
            is_valid = invalidated_digests is not None and invalidated_digests.isdisjoint(digests)
            load.rejection = rejection if digests and not is_valid else None


async def fetch_tokens(
    region: RegionState, store: CacheStore, payloads: Sequence[bytes], lifetime: Lifetime
) -> list[bytes] | WriteResult:
    """Return `payloads` with the current tokens of their tags, or the result of a failed write.

    Each token is created if it is missing, and outlives an entry with `lifetime`.
    """
    token_writer, core = TokenWriter(region, store, lifetime), region.core
    tag_keys_by_index = {}
    for index, payload in enumerate(payloads):
        if len(payload) <= core.max_entry_bytes and (digests := list_digests(payload)):
            names = tuple(map(core.key_builder.get_tag_key_by_digest, digests))
            tag_keys_by_index[index] = tag_keys = EntryKeys("", names)
            token_writer.prepare_stamp(tag_keys, [None] * len(names))
    if token_writer.calls:
        await store.send(list(token_writer.calls.values()))
    if failed_call := await token_writer.apply_replies():
        return to_write_result(failed_call)
    results = list(payloads)
    for index, tag_keys in tag_keys_by_index.items():
        results[index] = insert_tokens(payloads[index], token_writer.get_stamp(tag_keys))
    return results
