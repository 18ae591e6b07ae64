"""The stored form of result tags, and reads that validate them.

Result tags are computed from a value, so a reader cannot know them before it has the entry. They
are therefore stored in front of the serialized value, with the tokens that they had:

    size
       4  the number of tags, N
  16 * N  the digest of each tag
   8 * N  the token of each tag

A read takes a second round trip to compare those tokens with the server's. See
`loading/result_tags.py` for how they are recorded.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from keyrail.cache.envelope import TOKEN_BYTES, VALUE, unpack_entry
from keyrail.cache.keys.builder import DIGEST_BYTES, EntryKeys, KeyBuilder, RawValues
from keyrail.cache.serializers import ValueSerializer
from keyrail.cache.storage.sender import CallSender
from keyrail.cache.storage.store import CacheStore
from keyrail.client import run_sync
from keyrail.errors import ArgumentError

_COUNT_BYTES = 4


class ResultTagSerializer:
    """Prepends the tags of a value to its payload. Their tokens are zero until `insert_tokens`."""

    def __init__(
        self,
        serializer: ValueSerializer,
        get_tags: Callable[[Any], Iterable[str]],
        key_builder: KeyBuilder,
    ) -> None:
        self.schema = sha256(b"result tags" + serializer.schema).digest()[: len(serializer.schema)]
        self._serializer = serializer
        self._get_tags = get_tags
        self._key_builder = key_builder

    def dump(self, value: Any, name: str) -> tuple[bytes, Any]:
        payload, stored_value = self._serializer.dump(value, name)
        digests = list(map(self._key_builder.get_tag_digest, self._list_tags(value)))
        tag_count = len(digests)
        parts = tag_count.to_bytes(_COUNT_BYTES), *digests, bytes(TOKEN_BYTES * tag_count), payload
        return b"".join(parts), stored_value

    def load(self, payload: bytes, name: str) -> Any:
        return self._serializer.load(payload[_locate_tokens(payload).stop :], name)

    def _list_tags(self, value: Any) -> Iterable[str]:
        result: object = self._get_tags(value)
        if not isinstance(result, Iterable):
            raise ArgumentError(
                f"result_tags must return a list of str, not {type(result).__name__}"
            )
        tags = [result] if isinstance(result, str) else list(result)
        for tag in tags:
            if not isinstance(tag, str):
                raise ArgumentError(
                    f"each tag that result_tags returns must be a str, not {type(tag).__name__}"
                )
        return dict.fromkeys(tags)


class ResultTagStore(CacheStore):
    """A store whose reads return an entry without its stamp if a result tag was invalidated.

    It has no local tier.
    """

    def __init__(
        self, sender: CallSender, outdated: Mapping[str, object], key_builder: KeyBuilder
    ) -> None:
        super().__init__(sender, None, outdated)
        self._key_builder = key_builder

    async def read_all(self, batch: Sequence[EntryKeys]) -> list[RawValues | None]:
        rows = await super().read_all(batch)
        entries, tag_batch = {}, []
        for index, row in enumerate(rows):
            entry = unpack_entry(row[0]) if row and row[0] else None
            if entry and entry.entry_type == VALUE and (digests := list_digests(entry.payload)):
                first_name, *other_names = map(self._key_builder.get_tag_key_by_digest, digests)
                tag_batch.append(EntryKeys(first_name, tuple(other_names)))
                entries[index] = entry, row or []
        token_rows = await super().read_all(tag_batch) if tag_batch else []
        for (index, (entry, row)), tokens in zip(entries.items(), token_rows, strict=True):
            if tokens is None:
                rows[index] = None
            elif b"".join(filter(None, tokens)) != entry.payload[_locate_tokens(entry.payload)]:
                # The header remains, so that a lease can replace the entry and keep its revision.
                row[0] = replace(entry, stamp=b"", payload=b"").pack()
        return rows

    def read_sync(self, entry_keys: EntryKeys) -> RawValues | None:
        return run_sync(self._read_entry_directly(entry_keys))

    async def _read_entry_directly(self, entry_keys: EntryKeys) -> RawValues | None:
        return (await self.read_all([entry_keys]))[0]


def list_digests(payload: bytes) -> list[bytes]:
    """Return the digests of the tags in `payload`, or [] if it has another format."""
    token_range = _locate_tokens(payload)
    if token_range.stop > len(payload):
        return []
    offsets = range(_COUNT_BYTES, token_range.start, DIGEST_BYTES)
    return [payload[offset : offset + DIGEST_BYTES] for offset in offsets]


def insert_tokens(payload: bytes, tokens: bytes) -> bytes:
    """Return `payload` with `tokens`, the concatenated tokens of its tags."""
    token_range = _locate_tokens(payload)
    return payload[: token_range.start] + tokens + payload[token_range.stop :]


def _locate_tokens(payload: bytes) -> slice:
    tag_count = int.from_bytes(payload[:_COUNT_BYTES])
    start_offset = _COUNT_BYTES + DIGEST_BYTES * tag_count
    return slice(start_offset, start_offset + TOKEN_BYTES * tag_count)
