"""Find the keys or channels among a command's arguments. The command name is at index 0.

Arguments may be text, bytes or numbers. For a malformed command, only valid indexes are returned.
"""

from collections.abc import Callable, Sequence

IndexFinder = Callable[[Sequence[object]], Sequence[int]]


class KeyLocator:
    """A parsed `keys` column of the catalog. It is false if the command has no keys.

    Attributes:
        text: The unparsed text of the column.
        only: The index of the key if the command always has exactly one, otherwise 0.
        positions: A function from a command's arguments to the indexes of its keys.
    """

    __slots__ = ("find_indexes", "single_index", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self.single_index = int(text) if text.isdigit() else 0
        self.find_indexes: IndexFinder = _build_finder(text)

    def __bool__(self) -> bool:
        return self.text != "-"


def to_keyword(arg: object) -> str:
    """Return the start of `arg` in upper case, to compare with a keyword or parse as a count."""
    if isinstance(arg, str):
        return arg[:20].upper()
    if isinstance(arg, bytes | memoryview):
        return bytes(arg)[:20].upper().decode("latin-1")
    return str(arg)


def _build_finder(column: str) -> IndexFinder:
    if column in _FINDERS_BY_NAME:
        return _FINDERS_BY_NAME[column]
    if "," in column:
        finders = [_build_finder(part) for part in column.split(",")]
        return lambda args: [index for finder in finders for index in finder(args)]
    numbers = [int(number) for number in column.removeprefix("#").split(":")]
    if column.startswith("#"):
        return _build_count_finder(*numbers)
    if len(numbers) == 1:
        return _build_range_finder(numbers[0], numbers[0])
    return _build_range_finder(*numbers)


def _build_range_finder(first_index: int, last_index: int, step: int = 1) -> IndexFinder:
    if last_index < 0:
        return lambda args: range(first_index, len(args) + last_index + 1, step)
    indexes = range(first_index, last_index + 1, step)
    return lambda args: indexes if len(args) > last_index else range(first_index, len(args), step)


def _build_count_finder(count_index: int, step: int = 1) -> IndexFinder:
    def find_indexes(args: Sequence[object]) -> Sequence[int]:
        key_count = args[count_index] if count_index < len(args) else 0
        if type(key_count) is not int:
            text = to_keyword(key_count)
            key_count = int(text) if text.isascii() and text.isdigit() else 0
        return range(count_index + 1, min(count_index + 1 + key_count * step, len(args)), step)

    return find_indexes


def find_options(
    args: Sequence[object], start: int, value_counts: dict[str, int]
) -> list[tuple[str, int]]:
    """Return each option's keyword and the index after it, skipping the options' values."""
    options = []
    while start < len(args):
        keyword = to_keyword(args[start])
        options.append((keyword, start + 1))
        if keyword in ("STREAMS", "KEYS"):
            break
        start += 1 + value_counts.get(keyword, 0)
    return options


def _find_stream_keys(args: Sequence[object]) -> Sequence[int]:
    for keyword, index in find_options(args, 1, {"GROUP": 2, "COUNT": 1, "BLOCK": 1, "CLAIM": 1}):
        if keyword == "STREAMS":
            return range(index, index + (len(args) - index) // 2)
    return ()


def _find_source_and_destinations(
    args: Sequence[object], start: int, value_counts: dict[str, int]
) -> list[int]:
    options = find_options(args, start, value_counts)
    destinations = [index for keyword, index in options if keyword in ("STORE", "STOREDIST")]
    return [index for index in (1, *destinations) if index < len(args)]


def _find_migrate_keys(args: Sequence[object]) -> Sequence[int]:
    for keyword, index in find_options(args, 6, {"AUTH": 1, "AUTH2": 2}):
        if keyword == "KEYS":
            return range(index, len(args))
    return range(3, min(4, len(args)))


_FINDERS_BY_NAME: dict[str, IndexFinder] = {
    "-": lambda args: (),
    "streams": _find_stream_keys,
    "migrate": _find_migrate_keys,
    "sort": lambda args: _find_source_and_destinations(
        args, 2, {"BY": 1, "GET": 1, "LIMIT": 2, "STORE": 1}
    ),
    "georadius": lambda args: _find_source_and_destinations(args, 5, {"STORE": 1, "STOREDIST": 1}),
}
