"""Build the name of an auxiliary key that a script can access together with a user's key.

The auxiliary name has the user's key as its prefix, so every namespace, prefix policy and ACL
pattern `prefix*` that allows the key allows both. Both keys hash to the same Cluster slot, on
every topology.

If possible, the auxiliary name reuses the key's hash tag, or uses the whole key as its hash tag,
which sharding proxies also support. That is impossible for a name such as "a{}b" or "a}". The
suffix is then chosen so that the whole name hashes to the key's slot. CRC16 is linear, so the last
two characters come from a lookup table.

These names are a stored format: all clients must compute the same auxiliary name for a key.
"""

from binascii import crc_hqx
from functools import cache
from itertools import count, product
from string import ascii_lowercase, digits

from keyrail.protocol.hash_slots import SLOT_COUNT, get_key_slot


def build_companion_key(namespace_prefix: str, name: str, label: str) -> str:
    """Return `name`, `label` and a suffix, joined by colons, without `namespace_prefix`."""
    full_name, stem = namespace_prefix + name, f"{name}:{label}:"
    if full_name and "{" not in full_name and "}" not in full_name:
        return f"{stem}{{{full_name}}}"
    try:
        full_stem = (namespace_prefix + stem).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return stem  # the guard refuses it
    slot = get_key_slot(full_name)
    if get_key_slot(full_stem) == slot:  # the name has a hash tag
        return stem
    return stem + _find_suffix(full_stem, slot)


def _find_suffix(stem: bytes, slot: int) -> str:
    """Return an alphanumeric suffix that makes `stem`, which has no hash tag, hash to `slot`."""
    stem_checksum, suffix_tails = crc_hqx(stem, 0), _index_suffix_tails_by_checksum()
    for number in count():
        padded_checksum = crc_hqx(b"%d\0\0" % number, stem_checksum)
        if suffix_tail := suffix_tails.get((padded_checksum ^ slot) % SLOT_COUNT):
            break
    return f"{number}{suffix_tail}"


@cache
def _index_suffix_tails_by_checksum() -> dict[int, str]:
    suffix_tails = map("".join, product(digits + ascii_lowercase, repeat=2))
    return {
        crc_hqx(suffix_tail.encode(), 0) % SLOT_COUNT: suffix_tail for suffix_tail in suffix_tails
    }
