"""Expand one tag template for one call.

`invalidate_tag` takes a string, so an entry gets every string that a caller may write for its
arguments: the argument as an f-string formats it, an enum member's value, a number without trailing
zeros, and one tag for each element of a collection.
"""

from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from itertools import product
from math import prod
from typing import Any

from keyrail.cache.keys.canonical import encode_canonical
from keyrail.cache.keys.encoding import COLLECTION_TYPES, MAPPING_TYPES
from keyrail.cache.keys.identity import Texts, encode_argument
from keyrail.cache.keys.templates import Template
from keyrail.errors import ArgumentError

MAX_TAGS_PER_ENTRY = 8000  # the stamp's length is stored in 16 bits, and a token has 8 bytes

_SINGLE_TEXT_TYPES = frozenset({type(None), bool, int, str})


def create_tag_formatter(template: Template) -> Callable[..., Texts]:
    """Return a function from the values of `template`'s fields to their tags."""
    format_tag, have_single_text = template.format_string.format, _SINGLE_TEXT_TYPES.issuperset

    def format_tags(*values: object) -> Texts:
        if have_single_text(map(type, values)):
            return format_tag(*values)
        for value, label in zip(values, template.labels, strict=True):
            encode_argument(value, label)  # the text of any other type may be a memory address
        texts = list(map(_list_field_texts, values))
        check_tag_count(prod(map(len, texts)))
        return tuple(format_tag(*combination) for combination in product(*texts))

    return format_tags


def check_tag_count(tag_count: int) -> None:
    if tag_count > MAX_TAGS_PER_ENTRY:
        raise ArgumentError(
            f"tags= expands to {tag_count:,} tags for one entry, and the limit is "
            f"{MAX_TAGS_PER_ENTRY:,}. Pass fewer elements, or tag the entry with a parent id"
        )


def _list_field_texts(value: Any) -> list[str]:
    if isinstance(value, set | frozenset):  # its own text differs from process to process
        return sorted({text for element in value for text in _list_field_texts(element)})
    texts = _list_texts(value)
    if type(value) in COLLECTION_TYPES or type(value) in MAPPING_TYPES:
        texts += [text for element in value for text in _list_field_texts(element)]
    return list(dict.fromkeys(texts))


def _list_texts(value: object) -> list[str]:
    texts = [format(value)]
    if isinstance(value, Enum):
        texts.append(format(value.value))
    elif isinstance(value, bytes):
        texts.append(value.decode(errors="surrogateescape"))
    elif isinstance(value, float | Decimal):
        canonical_value = encode_canonical(value)
        texts.append(
            format(canonical_value[1] if isinstance(canonical_value, tuple) else canonical_value)
        )
    elif isinstance(value, tuple) and type(value) is not tuple:
        texts.append(format(tuple(value)))
    return texts
