"""LCS, the longest common subsequence of two strings, computed with a bit-parallel algorithm.

Each row of the dynamic programming table is one integer, in which bit j is set if the row's value
increases from column j to column j + 1. A row is computed from the previous row with a few integer
operations.
"""

from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_int64, require_keyword
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.replies import Reply

_MAX_STRING_BYTES = 1 << 16
_MAX_TABLE_CELLS = 1 << 27


@command("LCS")
def lcs(session: Session, first_key: bytes, second_key: bytes, *arguments: bytes) -> Reply:
    try:
        first_string, second_string = (
            session.db.get_string(key) or b"" for key in (first_key, second_key)
        )
    except CommandError:
        raise CommandError("ERR The specified keys must contain string values") from None
    flags, min_match_length = set(), 0
    options = OptionReader(arguments)
    for option in options:
        if option == b"MINMATCHLEN":
            min_match_length = require_int64(options.read_value())
        else:
            flags.add(require_keyword(option, b"LEN", b"IDX", b"WITHMATCHLEN"))
    if {b"LEN", b"IDX"} <= flags:
        raise CommandError("ERR If you want both the length and indexes, please just use IDX.")
    if (
        max(len(first_string), len(second_string)) > _MAX_STRING_BYTES
        or len(first_string) * len(second_string) > _MAX_TABLE_CELLS
    ):
        raise CommandError("ERR String too long for LCS")
    runs = _find_common_runs(first_string, second_string)
    length = sum(run_length for _, _, run_length in runs)
    if b"LEN" in flags:
        return length
    if b"IDX" not in flags:
        return b"".join(first_string[i : i + run_length] for i, _, run_length in reversed(runs))
    field_count = 3 if b"WITHMATCHLEN" in flags else 2
    matches = [
        ([i, i + run_length - 1], [j, j + run_length - 1], run_length)[:field_count]
        for i, j, run_length in runs
        if run_length >= min_match_length
    ]
    return {b"matches": matches, b"len": length}


def _find_common_runs(first_string: bytes, second_string: bytes) -> list[tuple[int, int, int]]:
    """Return the contiguous runs of the longest common subsequence, in reverse order.

    Each run is (offset in `first_string`, offset in `second_string`, length).
    """
    masks_by_byte = [0] * 256
    for j, byte in enumerate(second_string):
        masks_by_byte[byte] |= 1 << j
    rows = [0]
    for byte in first_string:
        candidate_bits = rows[-1] | masks_by_byte[byte]
        rows.append(candidate_bits & ~(candidate_bits - (rows[-1] << 1 | 1)))

    def get_cell(i: int, j: int) -> int:
        return (rows[i] & (1 << j) - 1).bit_count()

    runs = []
    i, j = len(first_string), len(second_string)
    while i and j:
        run_length = 0
        while i and j and first_string[i - 1] == second_string[j - 1]:
            i, j, run_length = i - 1, j - 1, run_length + 1
        if run_length:
            runs.append((i, j, run_length))
        elif get_cell(i - 1, j) > get_cell(i, j - 1):
            i -= 1
        else:
            j -= 1
    return runs
