"""Region and tag tokens: random values that an invalidation replaces.

An entry's stamp is the concatenation of its tokens at the time of its load. A token lives only as
long as the entries that carry it, so tags need no other storage. A missing token is always replaced
by a new random value and never restored, so eviction can lose entries but cannot undo an
invalidation.
"""

import os
from collections.abc import Sequence
from typing import Any

from keyrail.cache import signatures
from keyrail.cache.concurrency.synchronization import next_sequence_number
from keyrail.cache.envelope import TOKEN_BYTES, build_tombstone, get_generation
from keyrail.cache.keys.builder import EntryKeys
from keyrail.cache.policy import Lifetime
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import writes
from keyrail.cache.storage.store import CacheStore
from keyrail.client import Call, ErrorValue
from keyrail.commands.base.command import Command


class TokenWriter:
    """Creates or extends the tokens of new entries, in the same round trip as the entries.

    Call `prepare_stamp` for each entry, send `calls` before the writes, and then call
    `apply_replies`.
    """

    def __init__(self, region: RegionState, store: CacheStore, lifetime: Lifetime) -> None:
        self._region = region
        self._store = store
        self._ttl_seconds = lifetime.max_seconds + region.policy.lease
        self._region_token_expiry = region.clock() + 2 * self._ttl_seconds
        self._tokens: dict[str, bytes] = {}
        self._stamps_by_tokens: dict[tuple[str, ...], bytes] = {}
        self._region_token_was_missing = False
        self.calls: dict[str, Call[Any]] = {}

    def prepare_stamp(self, entry_keys: EntryKeys, stored_tokens: Sequence[bytes | None]) -> bytes:
        """Return the stamp for `entry_keys`, given the `stored_tokens` that the lookup read.

        The stamp changes only if another caller creates a missing token first.
        """
        if (stamp := self._stamps_by_tokens.get(entry_keys.tokens)) is None:
            first_anchor = len(stored_tokens) - entry_keys.anchor_count
            pairs = zip(entry_keys.tokens, stored_tokens, strict=True)
            for index, (name, token) in enumerate(pairs):
                if name not in self._tokens:
                    self._ensure_token(name, token, is_anchor=index >= first_anchor)
            stamp = self._stamps_by_tokens[entry_keys.tokens] = self.get_stamp(entry_keys)
        return stamp

    def get_stamp(self, entry_keys: EntryKeys) -> bytes:
        return b"".join(map(self._tokens.__getitem__, entry_keys.tokens))

    async def apply_replies(self) -> Call[Any] | None:
        """Update the tokens from the replies and return None, or return a call that failed."""
        for call in self.calls.values():
            if type(call.reply) is ErrorValue:
                return call
        region = self._region
        for name in self._tokens.keys() & self.calls.keys():
            expected = self._tokens[name]
            token = self._tokens[name] = _get_token(self.calls[name].reply)
            if name in region.tokens:
                if token == expected:  # otherwise the signature was recorded with the wrong token
                    region.extended_token = token, self._region_token_expiry
                if self._region_token_was_missing:
                    region.created_token = token, next_sequence_number()
        return None

    def _ensure_token(self, name: str, stored_token: bytes | None, is_anchor: bool) -> None:
        region, seconds = self._region, self._ttl_seconds
        is_region_token = name in region.tokens
        # Each extension invalidates the token in every local tier, so extend it rarely.
        if is_region_token and stored_token and region.is_token_extended(stored_token, seconds):
            self._tokens[name] = stored_token
            return
        new_value = build_tombstone() if is_anchor else os.urandom(TOKEN_BYTES)
        is_usable = stored_token is not None and len(stored_token) == TOKEN_BYTES
        new_token = _get_token(new_value)
        token = self._tokens[name] = stored_token if stored_token and is_usable else new_token
        if is_region_token:
            seconds *= 2
            self._region_token_was_missing = stored_token is None
        is_corrupt = stored_token is not None and not is_usable
        command = writes.build_get_or_create(name, new_value, seconds, replace=is_corrupt)
        self._add_call(name, command)
        if is_region_token and region.get_signature_text:
            command = signatures.build_record_command(region, token, seconds)
            self._add_call(signatures.get_key_name(region), command)

    def _add_call(self, name: str, command: Command[Any]) -> None:
        command.needs_confirmation = False  # losing it in a failover costs only misses
        self.calls[name] = self._store.prepare_call(command)


def _get_token(raw_value: bytes) -> bytes:
    """Return the token in `raw_value`, which is either a token or the head of an anchor entry."""
    return raw_value if len(raw_value) == TOKEN_BYTES else get_generation(raw_value)
