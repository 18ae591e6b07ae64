"""Operations on the numbers, strings, arrays and objects inside a JSON document.

Each returns None if `path` is missing or refers to a value of another type. A missing key raises
ServerError.
"""

from typing import Any

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import AnyKey
from keyrail.commands.json.paths import AnyPath, encode_single_path, require_array_index
from keyrail.commands.json.values import dump_json, get_single_match, load_json, parse_single_match
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import TEXT


def numincrby(key: AnyKey, path: AnyPath, amount: float) -> Command[int | float | None]:
    """Add `amount` to the number at `path`. Return the result, or None if it is not a number."""
    args = (key, encode_single_path(path), _encode_number(amount))
    return Command(COMMAND_SPECS["JSON.NUMINCRBY"], args, parse_single_match)


def nummultby(key: AnyKey, path: AnyPath, factor: float) -> Command[int | float | None]:
    """Multiply the number at `path` by `factor`. Return the result, or None if not a number."""
    args = (key, encode_single_path(path), _encode_number(factor))
    return Command(COMMAND_SPECS["JSON.NUMMULTBY"], args, parse_single_match)


def toggle(key: AnyKey, path: AnyPath) -> Command[bool | None]:
    """Negate the boolean at `path` and return the result, or None if it is not a boolean."""
    return Command(COMMAND_SPECS["JSON.TOGGLE"], (key, encode_single_path(path)), _parse_boolean)


def strappend(key: AnyKey, path: AnyPath, text: str) -> Command[int | None]:
    """Append `text` to the string at `path` and return its length in bytes.

    Return None if there is no string at `path`.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"text must be str, not {type(text).__name__}")
    args = (key, encode_single_path(path), dump_json(text))
    return Command(COMMAND_SPECS["JSON.STRAPPEND"], args, get_single_match)


def strlen(key: AnyKey, path: AnyPath = "$") -> Command[int | None]:
    """Return the length in bytes of the string at `path`, or None if it is not a string."""
    return Command(COMMAND_SPECS["JSON.STRLEN"], (key, encode_single_path(path)), get_single_match)


def arrappend(key: AnyKey, path: AnyPath, *values: object) -> Command[int | None]:
    """Append `values` to the array at `path`. Return its length, or None if it is not an array."""
    if not values:
        return arrlen(key, path)
    args = (key, encode_single_path(path), *map(dump_json, values))
    return Command(COMMAND_SPECS["JSON.ARRAPPEND"], args, get_single_match)


def arrinsert(key: AnyKey, path: AnyPath, index: int, *values: object) -> Command[int | None]:
    """Insert `values` before `index`. Return the new length, or None if `path` is not an array."""
    if not values:
        return arrlen(key, path)
    args = (key, encode_single_path(path), require_array_index(index), *map(dump_json, values))
    return Command(COMMAND_SPECS["JSON.ARRINSERT"], args, get_single_match)


def arrindex(key: AnyKey, path: AnyPath, value: object, start: int = 0) -> Command[int | None]:
    """Return the first index of `value` from `start` on, or -1; None if `path` is not an array."""
    args = (key, encode_single_path(path), dump_json(value), require_array_index(start))
    return Command(COMMAND_SPECS["JSON.ARRINDEX"], args, get_single_match)


def arrlen(key: AnyKey, path: AnyPath = "$") -> Command[int | None]:
    """Return the length of the array at `path`, or None if it is not an array."""
    return Command(COMMAND_SPECS["JSON.ARRLEN"], (key, encode_single_path(path)), get_single_match)


def arrpop(key: AnyKey, path: AnyPath = "$", index: int = -1) -> Command[Any]:
    """Remove and return the element at `index`, which is clamped to the array's bounds.

    Return None if the array is empty or there is no array at `path`.
    """
    args = (key, encode_single_path(path), require_array_index(index))
    return Command(COMMAND_SPECS["JSON.ARRPOP"], args, _parse_popped_value)


def arrtrim(key: AnyKey, path: AnyPath, start: int, stop: int) -> Command[int | None]:
    """Trim the array at `path` to `start` through `stop` inclusive, and return its length.

    Return None if there is no array at `path`.
    """
    args = (key, encode_single_path(path), require_array_index(start), require_array_index(stop))
    return Command(COMMAND_SPECS["JSON.ARRTRIM"], args, get_single_match)


def objkeys(key: AnyKey, path: AnyPath = "$") -> Command[list[str] | None]:
    """Return the member names of the object at `path`, or None if it is not an object."""
    return Command(
        COMMAND_SPECS["JSON.OBJKEYS"], (key, encode_single_path(path)), _parse_member_names
    )


def objlen(key: AnyKey, path: AnyPath = "$") -> Command[int | None]:
    """Return the member count of the object at `path`, or None if it is not an object."""
    return Command(COMMAND_SPECS["JSON.OBJLEN"], (key, encode_single_path(path)), get_single_match)


def _encode_number(value: object) -> bytes:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ArgumentError(f"the operand must be int or float, not {type(value).__name__}")
    return dump_json(value)


def _parse_boolean(reply: list[int | None]) -> bool | None:
    return None if (value := get_single_match(reply)) is None else bool(value)


def _parse_popped_value(reply: list[bytes | None]) -> Any:
    return None if (text := get_single_match(reply)) is None else load_json(text)


def _parse_member_names(reply: list[list[bytes] | None]) -> list[str] | None:
    return None if (names := get_single_match(reply)) is None else TEXT.decode_list(names)
