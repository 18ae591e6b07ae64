"""Prevent a stack overflow in calls to vararg functions.

Unpatched Lua 5.1 reserves no stack space for the named parameters that a call to a function with
`...` omits, and writes past the end of the stack (CVE-2014-5461, which Redis patches). The stack's
spare slots cover three parameters. A function with more is therefore split into nested functions
with three each, without changing line numbers:

    function(a, b, c, d, ...) body end
    function(a, b, c, ...) return (function(d, ...) body end)(...) end
"""

import re
from collections.abc import Iterator

_MAX_NAMED_PARAMETERS = 3
_TOKEN = re.compile(
    rb"""(?:--)?\[(=*+)\[.*?\]\1\] | --[^\r\n]*+ | "(?>[^"\\]|\\.)*+" | '(?>[^'\\]|\\.)*+'
    | \b(?:function|if|do|end)\b | [:,)] | \.\.\.""",
    re.DOTALL | re.VERBOSE,
)


def split_long_parameter_lists(source: bytes) -> bytes:
    """Return `source`, which must be valid Lua, with its long vararg functions split."""
    parts: list[bytes] = []
    copied_offset = 0
    for token, replacement in _generate_edits(_TOKEN.finditer(source)):
        parts += source[copied_offset : token.start()], replacement
        copied_offset = token.end()
    return b"".join([*parts, source[copied_offset:]])


def _generate_edits(tokens: Iterator[re.Match[bytes]]) -> Iterator[tuple[re.Match[bytes], bytes]]:
    split_counts = []  # for each open block
    for token in tokens:
        if token[0] == b"function":
            commas = _find_split_commas(tokens)
            split_counts.append(len(commas))
            yield from ((comma, b",...) return (function(") for comma in commas)
        elif token[0] in (b"if", b"do"):
            split_counts.append(0)
        elif token[0] == b"end" and (split_count := split_counts.pop()):
            yield token, b"end" + b")(...) end" * split_count


def _find_split_commas(tokens: Iterator[re.Match[bytes]]) -> list[re.Match[bytes]]:
    """Consume a function's signature from `tokens`, and return the commas at which to split it."""
    separators, has_varargs = [], False  # one per name; a method's colon counts for `self`
    while (token := next(tokens))[0] != b")":
        has_varargs |= token[0] == b"..."
        if token[0] in (b",", b":"):
            separators.append(token)
    return separators[_MAX_NAMED_PARAMETERS - 1 : -1 : _MAX_NAMED_PARAMETERS] if has_varargs else []
