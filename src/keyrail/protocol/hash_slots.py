"""Map keys to Redis Cluster hash slots."""

from binascii import crc_hqx

SLOT_COUNT = 16384
_OPENING_BRACE = ord("{")


def get_key_slot(key: str | bytes) -> int:
    """Return the hash slot of `key`, as CLUSTER KEYSLOT does."""
    name = key.encode("utf-8", "surrogateescape") if isinstance(key, str) else key
    return crc_hqx(get_hash_tag(name) if _OPENING_BRACE in name else name, 0) % SLOT_COUNT


def get_hash_tag(key: str | bytes) -> bytes:
    """Return the part of `key` that is hashed: its `{tag}` if it has one, otherwise all of it."""
    name = key.encode("utf-8", "surrogateescape") if isinstance(key, str) else key
    tag, closing_brace, _ = name.partition(b"{")[2].partition(b"}")
    return tag if tag and closing_brace else name
