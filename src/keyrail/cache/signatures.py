"""Detect that two versions of a cached function share a region, as during a deployment.

If `user(id)` becomes `user(id, deleted=False)`, the versions compute different keys for the same
call, and neither can invalidate the other's entries by key. So before a process loads under a
region token, it records that token with a digest of its signature. An invalidation reads the
records, and clears the region if another signature has used the current token. Clearing replaces
the token, so invalidations are precise again as soon as the other version stops loading.
"""

from typing import Any

from keyrail.cache.envelope import TOKEN_BYTES
from keyrail.cache.keys.builder import REGION_SIGNATURES
from keyrail.cache.region_state import RegionState
from keyrail.cache.storage import writes
from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command

_MAX_RECORDS = 32
_DIGEST_BYTES = 8
_RECORD_BYTES = TOKEN_BYTES + _DIGEST_BYTES


def get_key_name(region: RegionState) -> str:
    return region.key_prefix + REGION_SIGNATURES


def build_record_command(region: RegionState, token: bytes, seconds: float) -> Command[Any]:
    record = _build_record(region, token)
    return writes.build_prepend_record(get_key_name(region), record, seconds, _MAX_RECORDS)


def build_read_commands(region: RegionState) -> list[Command[Any]]:
    """Return the commands that read the token and the signature records of `region`.

    Pass their replies to `has_other_signature`. Each command has one key, so it is valid on
    Cluster.
    """
    names = (region.tokens[0], get_key_name(region))
    return [
        Command(COMMAND_SPECS["MGET"], (name,), lambda reply: reply[0] or b"") for name in names
    ]


def build_conditional_clear(region: RegionState) -> Command[Any]:
    """Return one command that clears `region` if another signature has used its token.

    It is for a caller that cannot read replies. It has two keys, so it is not valid on Cluster.
    """
    digest = _build_record(region, b"")
    return writes.build_rotation_if_shared(region.tokens[0], get_key_name(region), digest)


def has_other_signature(region: RegionState, token: bytes, records: bytes) -> bool:
    """Return whether `records` show that another signature may have used `token` in `region`."""
    own_record = _build_record(region, token)
    offsets = range(0, len(records), _RECORD_BYTES)
    return len(token) == TOKEN_BYTES and any(
        records.startswith(token, offset) and not records.startswith(own_record, offset)
        for offset in offsets
    )


def _build_record(region: RegionState, token: bytes) -> bytes:
    """Return `token` followed by a digest of the signature, which depends on the cache's secret."""
    assert region.get_signature_text is not None
    digest = region.core.key_builder.compute_digest(region.key_prefix + region.get_signature_text())
    return token + bytes.fromhex(digest)[:_DIGEST_BYTES]
