"""The stored format of an entry: a 67-byte header, the stamp, then the payload.

    offset  size
         0     3  "KR" and the format's version
         3     1  entry type
         4    12  id: unique to each write. While the key is leased, it is the lease id
        16     9  revision: 0 for none, or 1 and the number plus 2**63, so that bytes sort
        25     8  schema fingerprint
        33     8  soft expiry, in seconds since the Unix epoch
        41     8  hard expiry
        49     8  lease expiry, after which another caller may take over the load
        57     8  lease duration in seconds
        65     2  the stamp's length

The stamp is the concatenated tokens of the region, the tags and the anchors. Times are doubles, and
numbers are big-endian. The Lua scripts in `writes` depend on these offsets.

The first 6 bytes of the id are the time of the write in milliseconds, or are random in a lease. The
last 6 are the key's generation. A load keeps it, and an invalidation or a `put` replaces it. It is
the token of the entries for which this key is an anchor (see `keys`).
"""

import os
import random
import struct
import time
from functools import partial

import msgspec

MAGIC = b"KR\x01"
VALUE, ABSENT, EMPTY = b"v", b"n", b"x"
"""The entry types. An empty entry is a tombstone, or the lease of a key with no stale value."""
LOAD_NOT_STORED = b"!"
"""The payload of an empty entry after a load that raised, or whose value could not be stored."""

ID_BYTES = 12
TOKEN_BYTES = 8
_GENERATION_BYTES = 6
_GENERATION_BITS = 8 * _GENERATION_BYTES
_GENERATION_MASK = (1 << _GENERATION_BITS) - 1
HEAD_BYTES = 16
"""The size of the head (magic, entry type and id), which distinguishes any two writes."""
TYPE_OFFSET, EXPIRIES_OFFSET = 3, 33
NO_REVISION = bytes(9)
REVISIONS = range(-(2**63), 2**63)

_HEADER = struct.Struct(">3sc12s9s8sddddH")
HEADER_BYTES = _HEADER.size
pack_header = _HEADER.pack
HIT_FIELDS = struct.Struct(">4s21x8sd24xH")
"""The fields that a hit reads: magic with entry type, schema, soft expiry and stamp length."""
_RESTART_FIELDS = struct.Struct(">4x6s6xB32xd")
_get_real_time_ns = partial(time.time_ns)  # freezegun does not look inside a partial
_generator = random.Random()  # the application may seed the global one

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)


class Entry(msgspec.Struct, gc=False):
    """An unpacked entry. The module docstring describes the fields."""

    entry_type: bytes
    id: bytes
    revision: bytes = NO_REVISION
    schema: bytes = bytes(8)
    soft_expiry: float = 0.0
    hard_expiry: float = 0.0
    lease_expiry: float = 0.0
    lease_seconds: float = 0.0
    stamp: bytes = b""
    payload: bytes = b""

    @property
    def head(self) -> bytes:
        return MAGIC + self.entry_type + self.id

    def pack(self) -> bytes:
        header = pack_header(MAGIC, *msgspec.structs.astuple(self)[:-2], len(self.stamp))
        return header + self.stamp + self.payload

    def __repr__(self) -> str:
        return f"<Entry {self.entry_type.decode()}>"


def generate_write_id() -> bytes:
    """Return an id for one write. Ids are compared only within a key, so a batch may share one."""
    # `os.urandom` would release the GIL. The clock distinguishes clones of one process's memory.
    now_ns = _get_real_time_ns()
    generation = (_generator.getrandbits(_GENERATION_BITS) ^ now_ns) & _GENERATION_MASK
    return ((now_ns // 1_000_000) << _GENERATION_BITS | generation).to_bytes(ID_BYTES)


def get_timestamp_ms() -> int:
    return _get_real_time_ns() // 1_000_000


def was_written_before(raw_entry: bytes, timestamp_ms: int, exempt_revisions: bool) -> bool:
    """Return whether `raw_entry` was stored before `timestamp_ms`.

    `exempt_revisions` gives False for an entry with a revision, which Django's `set` always stores.
    The id of a leased entry has no timestamp.
    """
    written_at, revision_flag, lease_expiry = _RESTART_FIELDS.unpack_from(raw_entry)
    is_exempt = lease_expiry or (revision_flag and exempt_revisions)
    return not is_exempt and int.from_bytes(written_at) < timestamp_ms


def get_generation(raw_entry: bytes) -> bytes:
    """Return the generation in the id of `raw_entry`, an entry or head, padded to a token's size.

    Corrupt data that is too short to have one gives a shorter result.
    """
    return raw_entry[HEAD_BYTES - _GENERATION_BYTES : HEAD_BYTES] + bytes(
        TOKEN_BYTES - _GENERATION_BYTES
    )


def inherit_generation(write_id: bytes, head: bytes) -> bytes:
    """Return `write_id` with the generation of the entry that it replaces, given its `head`."""
    if len(head) != HEAD_BYTES:
        return write_id
    return write_id[:-_GENERATION_BYTES] + head[-_GENERATION_BYTES:]


def build_tombstone(revision: bytes = NO_REVISION) -> bytes:
    return pack_header(MAGIC, EMPTY, generate_write_id(), revision, b"", 0.0, 0.0, 0.0, 0.0, 0)


def unpack_entry(raw_entry: bytes) -> Entry | None:
    """Return the entry in `raw_entry`, or None if it is corrupt or has another format version."""
    if len(raw_entry) < HEADER_BYTES:
        return None
    magic, *fields, stamp_size = _HEADER.unpack_from(raw_entry)
    payload_offset = HEADER_BYTES + stamp_size
    if magic != MAGIC or payload_offset > len(raw_entry):
        return None
    entry = Entry(*fields)
    entry.stamp, entry.payload = raw_entry[HEADER_BYTES:payload_offset], raw_entry[payload_offset:]
    is_valid = entry.entry_type in (VALUE, ABSENT, EMPTY) and entry.lease_seconds >= 0
    return entry if is_valid else None


def pack_expiries(expiry: float) -> bytes:
    return struct.pack(">dd", expiry, expiry)


def pack_revision(revision: int) -> bytes:
    return b"\x01" + (revision - REVISIONS.start).to_bytes(8)
