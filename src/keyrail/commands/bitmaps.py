"""Strings as bit arrays. A write may not extend a value beyond `Policy.max_value_bytes`."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.options import BITCOUNT_BIT, BITOP_SET_OPERATORS, BITPOS_BIT
from keyrail.commands.base.arguments import to_pairs
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.replies import parse_integers
from keyrail.commands.base.value_size import limit_value_size, require_offset
from keyrail.errors import ArgumentError
from keyrail.serialization.integers import describe_number, to_integer
from keyrail.serialization.text import describe_text

RangeUnit = Literal["BYTE", "BIT"]
BitOffset = int | str
"""An offset in bits, or text such as "#3" for the fourth integer of the given width."""
BitOperation = (
    tuple[Literal["GET"], str, BitOffset]
    | tuple[Literal["SET", "INCRBY"], str, BitOffset, int]
    | tuple[Literal["OVERFLOW"], Literal["WRAP", "SAT", "FAIL"]]
)

BITFIELD_LENGTHS = {"GET": 3, "SET": 4, "INCRBY": 4, "OVERFLOW": 2}


def setbit(key: AnyKey, offset: int, value: int) -> Command[int]:
    """Set the bit at `offset` to 0 or 1, and return its previous value."""
    args = (key, offset, int(value) if type(value) is bool else value)
    return limit_value_size(
        Command(COMMAND_SPECS["SETBIT"], args, int), require_offset(offset) // 8 + 1
    )


def getbit(key: AnyKey, offset: int) -> Command[int]:
    """Return the bit at `offset`, or 0 if `offset` is beyond the end of the value."""
    return Command(COMMAND_SPECS["GETBIT"], (key, offset), int)


def bitcount(key: AnyKey, start: int = 0, end: int = -1, mode: RangeUnit = "BYTE") -> Command[int]:
    """Return the number of 1 bits from `start` to `end` inclusive."""
    if _is_byte_mode(mode):
        return Command(COMMAND_SPECS["BITCOUNT"], (key, start, end), int)
    return Command(BITCOUNT_BIT, (key, start, end, mode), int)


def bitpos(
    key: AnyKey, bit: int, start: int = 0, end: int | None = None, mode: RangeUnit = "BYTE"
) -> Command[int]:
    """Return the offset of the first `bit`, or -1. Without `end`, the value is zero-padded."""
    if _is_byte_mode(mode):
        return Command(
            COMMAND_SPECS["BITPOS"], (key, bit, start, *(() if end is None else (end,))), int
        )
    if end is None:
        raise ArgumentError('end is required when mode is "BIT"')
    return Command(BITPOS_BIT, (key, bit, start, end, mode), int)


def _is_byte_mode(mode: RangeUnit) -> bool:
    """Return whether `mode` is the default, which is omitted because Redis 6.2 accepts no unit."""
    return str(mode).upper() == "BYTE"


def bitop(
    operation: Literal["AND", "OR", "XOR", "NOT", "DIFF", "DIFF1", "ANDOR", "ONE"],
    dest: AnyKey,
    *keys: AnyKey,
) -> Command[int]:
    """Store the bitwise `operation` of `keys` in `dest`, and return its length in bytes."""
    is_set_operator = str(operation).upper() in ("DIFF", "DIFF1", "ANDOR", "ONE")
    spec = BITOP_SET_OPERATORS if is_set_operator else COMMAND_SPECS["BITOP"]
    return Command(spec, (operation, dest, *keys), int)


def bitfield(key: AnyKey, *operations: BitOperation) -> Command[list[int | None]]:
    """Read and write packed integers with `operations` such as `("GET", "u8", 0)`.

    Other examples are `("INCRBY", "i5", "#2", 1)` and `("OVERFLOW", "SAT")`.

    Returns:
        One result for each GET, SET and INCRBY, which is None if OVERFLOW FAIL prevented it.
    """
    size_bytes = max(map(_compute_required_bytes, operations), default=0)
    args = (key, *(part for operation in operations for part in operation))
    return limit_value_size(Command(COMMAND_SPECS["BITFIELD"], args, list), size_bytes)


def _compute_required_bytes(operation: tuple[Any, ...]) -> int:
    """Validate `operation`, and return the value length that it requires, or 0 for a read."""
    subcommand = (
        str(operation[0]).upper() if isinstance(operation, tuple | list) and operation else ""
    )
    if not subcommand or len(operation) != BITFIELD_LENGTHS.get(subcommand):
        raise ArgumentError(
            "each item of operations must be a tuple of a subcommand and its arguments, such as "
            f'("SET", "u8", 0, 255); the tuple lengths are {BITFIELD_LENGTHS} '
            f"(got {type(operation).__name__})"
        )
    if subcommand not in ("SET", "INCRBY"):
        return 0
    raw_offset = operation[2] if (index := to_integer(operation[2])) is None else index
    if not (match := re.fullmatch(r"[iu](\d+) (#?)(\d+)", f"{operation[1]} {raw_offset}")):
        raise ArgumentError(
            'each item of operations requires an encoding ("i" or "u" and a bit width, such as '
            '"u8") and a non-negative offset (in bits, such as 16, or in fields, such as "#2")'
            f" (got {describe_text(operation[1])} and {describe_number(operation[2])})"
        )
    width, offset = int(match[1]), int(match[3])
    return ((offset * width if match[2] else offset) + width + 7) // 8


def bitfield_ro(
    key: AnyKey, encoding: str, offset: BitOffset, items: Iterable[tuple[str, BitOffset]] = ()
) -> Command[list[int]]:
    """Read the packed integer of `encoding` at `offset`, then one for each pair in `items`."""
    fields = ((encoding, offset), *to_pairs(items, "items", "encodings to offsets"))
    get_args = (part for field in fields for part in ("GET", *field))
    return Command(COMMAND_SPECS["BITFIELD_RO"], (key, *get_args), parse_integers)
