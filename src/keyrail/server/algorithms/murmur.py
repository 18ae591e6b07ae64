"""MurmurHash64A, the hash function of Redis's HyperLogLogs and Bloom filters."""

import struct

MULTIPLIER = 0xC6A4A7935BD1E995
UINT64_MASK = (1 << 64) - 1
_unpack_words = struct.Struct("<Q").iter_unpack


def compute_murmur64a(data: bytes, seed: int) -> int:
    digest = seed ^ (len(data) * MULTIPLIER & UINT64_MASK)
    aligned_length = len(data) & ~7
    for (word,) in _unpack_words(data[:aligned_length]):
        word = word * MULTIPLIER & UINT64_MASK
        digest = (digest ^ (word ^ word >> 47) * MULTIPLIER) * MULTIPLIER & UINT64_MASK
    if aligned_length < len(data):
        tail = int.from_bytes(data[aligned_length:], "little")
        digest = (digest ^ tail) * MULTIPLIER & UINT64_MASK
    digest = (digest ^ digest >> 47) * MULTIPLIER & UINT64_MASK
    return digest ^ digest >> 47
