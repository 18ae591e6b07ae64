"""Type conversions of ids, so that an invalidation matches an id of another type.

An id is an integer or a UUID in the database, text in a URL and bytes in a message, and JSON turns
a tuple into a list. These values are not equal, so they have separate entries, but an invalidation
of one is meant for all of them.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import islice, product
from math import prod
from typing import Any
from uuid import UUID

from keyrail.serialization.inspection import is_record

_INTEGER = re.compile(r"-?[0-9]{1,40}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")
_MAX_COMBINATIONS = 16


def list_conversions(value: object) -> list[object]:
    """Return `value`, followed by its distinct conversions."""
    candidates: list[object] = [value]
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        sequence_types = dict.fromkeys([type(value), tuple])
        is_record_like = len(value) <= _MAX_COMBINATIONS  # as opposed to a list of many ids
        combinations = combine_conversions(value) if is_record_like else _convert_values(value)
        candidates += [convert(items) for items in combinations for convert in sequence_types]
    elif isinstance(value, datetime):  # it satisfies an annotation of `date`, but equals no date
        candidates.append(value.date())
    elif isinstance(value, float):  # 19.99 does not equal Decimal("19.99")
        candidates.append(Decimal(str(float(value))))
    elif isinstance(value, Decimal) and value.is_finite():
        candidates.append(float(value))
    else:
        candidates += [_parse_text(value), _format_as_text(value)]
        candidates += [value.hex] if isinstance(value, UUID) else []
    return list({repr(candidate): candidate for candidate in candidates}.values())


def combine_conversions(values: Sequence[object]) -> list[Sequence[object]]:
    """Return the Cartesian product of the conversions of each element of `values`.

    If there are too many, return those that convert all values in the same way, and some of those
    that convert one value.
    """
    conversions = list(map(list_conversions, values))
    if prod(map(len, conversions)) <= _MAX_COMBINATIONS:
        return list(product(*conversions))
    single_conversions = (
        [*values[:index], converted_value, *values[index + 1 :]]
        for index, options in enumerate(conversions)
        for converted_value in options[1:]
    )
    return [*_convert_values(values), *islice(single_conversions, _MAX_COMBINATIONS)]


def is_key_collection(value: object) -> bool:
    """Return whether `value` could be several keys, such as the argument of `get_many`."""
    is_single_value = isinstance(value, str | bytes | bytearray) or is_record(type(value))
    return isinstance(value, Iterable) and not is_single_value


def _convert_values(values: Sequence[object]) -> list[Sequence[object]]:
    return [values, list(map(_parse_text, values)), list(map(_format_as_text, values))]


def _parse_text(value: Any) -> object:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str):
        if _UUID.fullmatch(value):
            return UUID(value)
        return int(value) if _INTEGER.fullmatch(value) else value
    return _convert_items(_parse_text, value)


def _format_as_text(value: Any) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if type(value) is int or isinstance(value, UUID):
        return str(value)
    return _convert_items(_format_as_text, value)


def _convert_items(convert: Callable[[Any], object], value: Any) -> object:
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
