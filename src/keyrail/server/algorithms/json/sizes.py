"""Estimates the memory usage of a JSON value as Python objects.

Depending on its structure, a value uses from one to over twenty times the length of its text.
Counting tokens in the text is much faster than traversing the objects. The estimate is additive: a
container's size is a constant plus the sizes of its items and names, so an edit measures only the
data that it adds and removes. The estimate ignores CPython's sharing of names and small integers.
"""

import sys
from itertools import filterfalse

_BYTES_PER_SLOT = 12  # an object member has two slots
_BYTES_PER_OBJECT = 168
_BYTES_PER_ARRAY = 88
_BYTES_PER_STRING = 56
_BYTES_PER_NUMBER = 32
_IGNORED_BYTES = bytes(set(range(256)) - set(b"{[,:nts"))


def estimate_tree_size(text: bytes) -> int:
    """Return the memory usage in bytes of a value, including its slot in a container.

    `text` must be the output of `serialize_json`.
    """
    if text[0] in b"-0123456789":
        return _BYTES_PER_SLOT + _BYTES_PER_NUMBER
    if b"\\" in text:  # remove escapes, so that every remaining quote delimits a string
        text = text.replace(b"\\\\", b"_").replace(b'\\"', b"_")
    if text[0] in b'"' and text.isascii():
        return _BYTES_PER_SLOT + _BYTES_PER_STRING + len(text) - 2
    parts = text.split(b'"')
    structure = b'"'.join(parts[::2])
    string_count = len(parts) // 2
    size = _BYTES_PER_STRING * string_count + len(text) - len(structure) - string_count
    if not text.isascii():  # non-ASCII strings have wider characters and cache their UTF-8
        size += sum(map(sys.getsizeof, map(bytes.decode, filterfalse(bytes.isascii, parts))))

    tokens = structure.translate(None, _IGNORED_BYTES)
    object_count, array_count = tokens.count(b"{"), tokens.count(b"[")
    separator_count = tokens.count(b",") + tokens.count(b":")
    container_count = object_count + array_count
    constant_count = len(tokens) - container_count - separator_count  # (n)ull, (t)rue, fal(s)e
    empty_count = structure.count(b"{}") + structure.count(b"[]")
    slot_count = 1 + separator_count + container_count - empty_count
    number_count = slot_count - container_count - string_count - constant_count
    size += _BYTES_PER_OBJECT * object_count + _BYTES_PER_ARRAY * array_count
    return size + _BYTES_PER_SLOT * slot_count + _BYTES_PER_NUMBER * number_count
