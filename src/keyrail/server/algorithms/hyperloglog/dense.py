"""The dense HyperLogLog encoding: 6 bits per register, least significant bit first.

With the bytes reversed this is the bit packing of Base64, so the `base64` module converts all
registers in one call.
"""

import base64
import string

from keyrail.server.algorithms.hyperloglog.sketch import REGISTER_COUNT

BODY_BYTES = REGISTER_COUNT * 6 // 8

_ALPHABET = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode()
_BASE64_TO_RANKS = bytes.maketrans(_ALPHABET, bytes(range(64)))
_RANKS_TO_BASE64 = bytes.maketrans(bytes(range(64)), _ALPHABET)


def decode_registers(body: bytes) -> bytes:
    return base64.b64encode(body[::-1]).translate(_BASE64_TO_RANKS)[::-1]


def encode_registers(registers: bytes) -> bytes:
    return base64.b64decode(registers[::-1].translate(_RANKS_TO_BASE64))[::-1]


def build_patch(
    data: bytearray, body_offset: int, index: int, rank: int
) -> tuple[int, bytes] | None:
    """Return the (offset, bytes) to write to `data` to increase register `index` to `rank`.

    The registers start at `body_offset`. Returns None if the register is already at least `rank`.
    """
    offset, shift = divmod(body_offset * 8 + index * 6, 8)
    old_bytes = data[offset : offset + 2]
    window = int.from_bytes(old_bytes, "little")
    increase = rank - (window >> shift & 63)
    if increase <= 0:
        return None
    return offset, (window + (increase << shift)).to_bytes(len(old_bytes), "little")
