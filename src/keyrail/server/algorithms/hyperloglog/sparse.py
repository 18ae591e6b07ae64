"""The sparse HyperLogLog encoding: run-length opcodes, used while most registers are zero.

    ZERO    00nnnnnn            n + 1 zero registers
    XZERO   01nnnnnn nnnnnnnn   n + 1 zero registers
    VAL     1rrrrrnn            n + 1 registers of rank r + 1

A client can SET arbitrary bytes, so the run lengths are validated and never trusted.
"""

import re
from bisect import bisect_right
from collections import Counter
from itertools import accumulate, islice, repeat
from operator import sub

from keyrail.server.algorithms.hyperloglog.sketch import REGISTER_COUNT
from keyrail.server.protocol.errors import CommandError

MAX_RANK = 32
EMPTY_BODY = (0x4000 | REGISTER_COUNT - 1).to_bytes(2)

_CORRUPT = "INVALIDOBJ Corrupted HLL object detected"
_OPCODE = re.compile(rb"[\x40-\x7f].|.", re.DOTALL)
_XZERO_OPCODE = re.compile(rb"([\x40-\x7f].)", re.DOTALL)
_EQUAL_RANK_RUN = re.compile(rb"\x00+|(.)\1{0,3}", re.DOTALL)
_VALID_RANKS = bytes(range(MAX_RANK + 1))
_ZERO_OPCODES = bytes(range(0x80))
_RUN_LENGTHS = bytes((opcode & (3 if opcode & 0x80 else 63)) + 1 for opcode in range(256))


def decode_registers(body: bytes) -> bytes:
    registers, index = bytearray(REGISTER_COUNT), 0
    if len(body) > 2 * REGISTER_COUNT:
        raise CommandError(_CORRUPT)
    for rank, length in map(_decode_opcode, _OPCODE.findall(body)):
        if rank:
            registers[index : index + length] = rank.to_bytes() * length
        index += length
    if index != REGISTER_COUNT:
        raise CommandError(_CORRUPT)
    return bytes(registers)


def build_histogram(body: bytes) -> list[int]:
    """Return the number of registers of each rank in `body`, without decoding every register."""
    if (
        len(body) > 2 * REGISTER_COUNT
        or sum(_count_registers(segments := _XZERO_OPCODE.split(body))) != REGISTER_COUNT
    ):
        raise CommandError(_CORRUPT)
    counts = [0] * 64
    val_opcodes = b"".join(segments[::2]).translate(None, _ZERO_OPCODES)
    for opcode, occurrence_count in Counter(val_opcodes).items():
        rank, length = _decode_opcode(opcode.to_bytes())
        counts[rank] += length * occurrence_count
    counts[0] = REGISTER_COUNT - sum(counts)
    return counts


def encode_registers(registers: bytes, max_bytes: int) -> bytes | None:
    """Encode `registers`, or return None if the result would exceed `MAX_RANK` or `max_bytes`."""
    if registers.translate(None, _VALID_RANKS):
        return None
    runs = islice(_EQUAL_RANK_RUN.finditer(registers), max_bytes + 1)
    body = b"".join([_encode_opcode(run[0][0], len(run[0])) for run in runs])
    return body if len(body) <= max_bytes else None


def increase_register(body: bytes, index: int, rank: int) -> bytes | None:
    """Return `body` with register `index` set to `rank`, or None if it is already >= `rank`."""
    start, offset_in_run, follows_one_byte_opcode = _locate_register(body, index)
    stop = start + (2 if body[start] >> 6 == 1 else 1)
    old_rank, length = _decode_opcode(body[start:stop])
    if old_rank >= rank:
        return None
    runs = [(old_rank, offset_in_run), (rank, 1), (old_rank, length - offset_in_run - 1)]
    if follows_one_byte_opcode:
        start -= 1
        runs.insert(0, _decode_opcode(body[start : start + 1]))
    while len(runs) < 6 and body[stop : stop + 1] >= b"\x80":
        runs.append(_decode_opcode(body[stop : stop + 1]))
        stop += 1
    return body[:start] + _encode_runs(runs) + body[stop:]


def _locate_register(body: bytes, index: int) -> tuple[int, int, bool]:
    """Find the opcode that contains register `index`.

    Returns the opcode's offset in `body`, the register's offset in the run, and whether the
    previous opcode is one byte long.
    """
    segments = _XZERO_OPCODE.split(body)
    end_indexes = [0, *accumulate(_count_registers(segments))]
    if index >= end_indexes[-1]:
        raise CommandError(_CORRUPT)
    segment_index = bisect_right(end_indexes, index) - 1
    start, index = len(b"".join(segments[:segment_index])), index - end_indexes[segment_index]
    if segment_index % 2:
        return start, index, bool(segments[segment_index - 1])
    end_indexes = [0, *accumulate(segments[segment_index].translate(_RUN_LENGTHS))]
    offset = bisect_right(end_indexes, index) - 1
    return start + offset, index - end_indexes[offset], offset > 0


def _count_registers(segments: list[bytes]) -> list[int]:
    """Return the number of registers that each segment covers.

    `segments` alternates between a sequence of one-byte opcodes and one XZERO opcode.
    """
    register_counts = [0] * len(segments)
    register_counts[::2] = map(sum, map(bytes.translate, segments[::2], repeat(_RUN_LENGTHS)))
    register_counts[1::2] = map(sub, map(int.from_bytes, segments[1::2]), repeat(0x4000 - 1))
    return register_counts


def _encode_runs(runs: list[tuple[int, int]]) -> bytes:
    merged_runs = [(0, 0)]
    for rank, length in runs:
        if rank and rank == merged_runs[-1][0] and merged_runs[-1][1] + length <= 4:
            length += merged_runs.pop()[1]
        if length:
            merged_runs.append((rank, length))
    return b"".join(_encode_opcode(rank, length) for rank, length in merged_runs[1:])


def _decode_opcode(opcode: bytes) -> tuple[int, int]:
    """Return the rank and the run length of `opcode`."""
    first_byte = opcode[0]
    if len(opcode) == 2:
        return 0, ((first_byte & 63) << 8 | opcode[1]) + 1
    return first_byte // 4 - 31 if first_byte & 0x80 else 0, _RUN_LENGTHS[first_byte]


def _encode_opcode(rank: int, length: int) -> bytes:
    if rank:
        return ((rank + 31) * 4 + length - 1).to_bytes()
    return (length - 1).to_bytes() if length <= 64 else (0x4000 | length - 1).to_bytes(2)
