"""The names of the cache's keys on the server. They contain digests, never arguments or tags."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from keyrail.cache.envelope import TOKEN_BYTES, get_generation
from keyrail.client import Call
from keyrail.errors import ConfigError
from keyrail.serialization.signing import Signer

REGION_TOKEN = "region"
REGION_SIGNATURES = "signatures"
RESULT_TAGS_TAG = "\0result tags"
"""A tag of every entry that has result tags."""
DIGEST_BYTES = 16

RawValues = list[bytes | None]
"""The stored values of an `EntryKeys`: the entry, followed by its tokens."""


class MemoizedHit(msgspec.Struct, frozen=True, gc=False):
    """The result of validating `raw_values`, which holds whenever a read returns the same bytes."""

    raw_values: RawValues
    soft_expiry: float
    decode: Callable[[], Any]
    """Returns a new copy of the value."""


class EntryKeys(msgspec.Struct, eq=False, gc=False):
    """The keys that one lookup reads: the entry's key, and the keys of its tokens."""

    name: str
    tokens: tuple[str, ...]
    """The keys of the region token, the tag tokens and the anchors (see `keys`), in this order."""
    anchor_count: int = 0
    reads: "Sequence[Call[Any]]" = ()
    """The prepared calls that read all of these keys. Each lookup sends copies of them."""
    expected_expiry: float = 0.0
    """Until this time a lookup probably hits, because this process stored or found the entry."""
    last_hit: MemoizedHit | None = None

    def get_tokens(self, raw_values: RawValues) -> RawValues:
        """Return the value of each token in `raw_values`. An anchor's token is its generation."""
        first_anchor = len(raw_values) - self.anchor_count
        generations = [
            raw_value and get_generation(raw_value) for raw_value in raw_values[first_anchor:]
        ]
        return raw_values[1:first_anchor] + generations

    def is_stamp_current(self, stamp: bytes, tokens: RawValues) -> bool:
        """Return whether an entry with `stamp` is valid while the server holds `tokens`."""
        if self.anchor_count and len(stamp) < TOKEN_BYTES * len(tokens):
            # keyrail 0.2 stored this entry without anchors.
            tokens = tokens[: -self.anchor_count]
        return None not in tokens and stamp == b"".join(filter(None, tokens))


class KeyBuilder:
    """Builds key names from HMAC digests. All of them start with `root_prefix`."""

    def __init__(self, prefix: str, secret: str | bytes | None) -> None:
        if secret is not None and not (secret and isinstance(secret, str | bytes)):
            actual_value = "empty" if isinstance(secret, str | bytes) else type(secret).__name__
            raise ConfigError(
                f"secret must be a non-empty str or bytes, or None, not {actual_value}"
            )
        self.namespace_prefix = prefix
        self.root_prefix = prefix + "cache:"
        self.tag_log_key = self.root_prefix + "#:log"
        self._sign = Signer(secret.encode() if isinstance(secret, str) else secret or b"").sign

    def compute_digest(self, text: str) -> str:
        return self._sign(text.encode("utf-8", "surrogatepass"))[:DIGEST_BYTES].hex()

    def get_region_prefix(self, region_name: str) -> str:
        """Return the prefix of a region's keys.

        It contains `region_name`. If that is long or has special characters, it is reduced and a
        digest is appended.
        """
        label = re.sub(r"[^A-Za-z0-9_.-]", "", region_name)[-64:]
        if label != region_name:
            label += "~" + self.compute_digest(region_name)[:16]
        return f"{self.root_prefix}{label}:"

    def get_tag_key(self, tag: str) -> str:
        return self.get_tag_key_by_digest(self.get_tag_digest(tag))

    def get_tag_digest(self, tag: str) -> bytes:
        return bytes.fromhex(self.compute_digest("#" + tag))

    def get_tag_key_by_digest(self, digest: bytes) -> str:
        return f"{self.root_prefix}#:{digest.hex()}"
