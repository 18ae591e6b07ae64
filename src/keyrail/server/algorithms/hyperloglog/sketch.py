"""HyperLogLog hashing, merging and cardinality estimation, with one byte per register."""

import math

from keyrail.server.algorithms.murmur import compute_murmur64a
from keyrail.server.protocol.numbers import INT64_MAX

_INDEX_BITS = 14
_RANK_BITS = 64 - _INDEX_BITS
REGISTER_COUNT = 1 << _INDEX_BITS

_SEED = 0xADC83B19
_HIGH_BITS = int.from_bytes(b"\x80" * REGISTER_COUNT)


def hash_element(element: bytes) -> tuple[int, int]:
    """Return the register index and the rank of `element`."""
    digest = compute_murmur64a(element, _SEED)
    rank_bits = digest >> _INDEX_BITS | 1 << _RANK_BITS
    return digest & (REGISTER_COUNT - 1), (rank_bits & -rank_bits).bit_length()


def merge_registers(first_registers: bytes, second_registers: bytes) -> bytes:
    """Return the element-wise maximum of `first_registers` and `second_registers`.

    One integer subtraction compares all pairs of registers.
    """
    first_bits, second_bits = int.from_bytes(first_registers), int.from_bytes(second_registers)
    # The high bit is borrowed where `first_registers` is lower.
    comparison_bits = ((first_bits | _HIGH_BITS) - second_bits) & _HIGH_BITS
    first_mask = comparison_bits - (comparison_bits >> 7)
    return (second_bits ^ ((first_bits ^ second_bits) & first_mask)).to_bytes(REGISTER_COUNT)


def build_histogram(registers: bytes) -> list[int]:
    """Return a list whose item at index `rank` counts the `registers` that have that rank."""
    counts, remaining_count = [0] * 64, REGISTER_COUNT
    for rank in range(64):
        counts[rank] = registers.count(rank)
        if not (remaining_count := remaining_count - counts[rank]):
            break
    return counts


def estimate_cardinality(counts: list[int]) -> int:
    """Estimate the cardinality from the histogram `counts`.

    Uses Otmar Ertl's improved raw estimator (arXiv:1702.01284).
    """
    total = REGISTER_COUNT * _compute_tau(1 - counts[_RANK_BITS + 1] / REGISTER_COUNT)
    for rank in range(_RANK_BITS, 0, -1):
        total = (total + counts[rank]) / 2
    total += REGISTER_COUNT * _compute_sigma(counts[0] / REGISTER_COUNT)
    if not total:
        return INT64_MAX
    return min(int(REGISTER_COUNT**2 / (2 * math.log(2)) / total + 0.5), INT64_MAX)


def _compute_sigma(x: float) -> float:
    """Return x + the sum over k >= 1 of x^(2^k) 2^(k-1)."""
    if x == 1:
        return math.inf
    total, weight = x, 1
    while (next_total := total + (x := x * x) * weight) != total:
        total, weight = next_total, weight * 2
    return total


def _compute_tau(x: float) -> float:
    """Return (1 - x - the sum over k >= 1 of (1 - x^(2^-k))^2 2^-k) / 3."""
    if x in (0, 1):
        return 0
    total, weight = 1 - x, 0.5
    while (next_total := total - (1 - (x := math.sqrt(x))) ** 2 * weight) != total:
        total, weight = next_total, weight / 2
    return total / 3
