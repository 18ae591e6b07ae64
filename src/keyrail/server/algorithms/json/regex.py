"""Regular expressions for the JSONPath `=~` operator, matched in bounded time.

The `re` module can backtrack for an exponential time. Here, each node of the parsed expression maps
a set of start positions in the text to the set of possible end positions. A set of positions is a
bitmask in one integer. `re` is used only to find where a single character, character class or
anchor matches. Every operation is charged to the evaluator's step budget, and evaluation fails when
the budget is exhausted.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from keyrail.server.protocol.errors import CommandError

_MAX_PATTERN_LENGTH = 4096
_MAX_NESTING = 32
_FLAGS = re.compile(r"\(\?[ims]+\)")
_TOKEN = re.compile(
    r"""(?P<open> \( (?: \?: | \?P?<\w+> )? ) | (?P<close> \) ) | (?P<bar> \| )
      | (?P<repeat> (?: [*+?] | \{\d{1,9}(?:,\d{0,9})?\} ) \?? )
      | (?P<anchor> [$^] | \\[AzbB] )
      | (?P<character> \[ \^?+ \]?+ (?> \\. | (?!&&|--|~~|\|\|) [^][\\] )*+ \]
          | \\x[0-9a-fA-F]{2} | \\u[0-9a-fA-F]{4} | \\[^0-9Z] | [^[{\\] )
      | (?P<other> . )""",
    re.VERBOSE | re.DOTALL,
)
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class _RegexAtom(NamedTuple):
    regex: re.Pattern[str]
    width: int


class _RegexRepeat(NamedTuple):
    body: _RegexNode
    min_count: int
    max_count: int | None


# A list is an alternation of sequences.
_RegexNode: TypeAlias = "_RegexAtom | _RegexRepeat | list[list[_RegexNode]]"


class BoundedRegex:
    def __init__(self, source: str, consume_steps: Callable[[int], None]) -> None:
        """Parse `source`. Raises CommandError if its syntax is invalid or unsupported."""
        if len(source) > _MAX_PATTERN_LENGTH:
            raise _build_regex_error(f"is longer than {_MAX_PATTERN_LENGTH} characters")
        consume_steps(50 * len(source))
        self._consume_steps = consume_steps
        self._flags = flags[0] if (flags := _FLAGS.match(source)) else ""
        self._tree = self._parse_alternation(_TOKEN.finditer(source, len(self._flags)), 0)

    def _parse_alternation(self, tokens: Iterator[re.Match[str]], nesting: int) -> _RegexNode:
        alternatives: list[list[_RegexNode]] = [[]]
        for token in tokens:
            token_type, sequence = token.lastgroup, alternatives[-1]
            if token_type == "close" and nesting:
                return alternatives
            if token_type == "bar":
                alternatives.append([])
            elif token_type == "open" and nesting < _MAX_NESTING:
                sequence.append(self._parse_alternation(tokens, nesting + 1))
            elif token_type == "repeat" and sequence and not isinstance(sequence[-1], _RegexRepeat):
                sequence[-1] = _RegexRepeat(sequence[-1], *_parse_quantifier(token[0]))
            elif token_type in ("anchor", "character") and (regex := self._compile_atom(token[0])):
                sequence.append(_RegexAtom(regex, int(token_type == "character")))
            else:
                raise _build_regex_error(f"is wrong or not supported at position {token.start()}")
        if nesting:
            raise _build_regex_error("lacks a ')'")
        return alternatives

    def _compile_atom(self, atom: str) -> re.Pattern[str] | None:
        is_end_anchor = atom == r"\z" or (atom == "$" and "m" not in self._flags)
        try:
            return re.compile(self._flags + (r"\Z" if is_end_anchor else atom))
        except re.error:
            return None

    def has_match(self, text: str) -> bool:
        masks_by_atom: dict[_RegexAtom, int] = {}
        step_cost = 1 + len(text) // 2048

        def match_node(node: _RegexNode, starts: int) -> int:
            self._consume_steps(step_cost)
            if isinstance(node, _RegexAtom):
                if node not in masks_by_atom:
                    masks_by_atom[node] = self._build_match_mask(node, text)
                return (starts & masks_by_atom[node]) << node.width
            if isinstance(node, _RegexRepeat):
                return _match_repeat(node, starts, match_node)
            ends = 0
            for sequence in node:
                self._consume_steps(step_cost)
                positions = starts
                for child in sequence:
                    if not (positions := match_node(child, positions)):
                        break
                ends |= positions
            return ends

        return bool(match_node(self._tree, (2 << len(text)) - 1))

    def _build_match_mask(self, atom: _RegexAtom, text: str) -> int:
        bits = bytearray(b"0" * (len(text) + 1))
        for match in atom.regex.finditer(text):
            bits[~match.start()] = ord("1")
        mask = int(bits, 2)
        self._consume_steps(1 + len(text) // 32 + mask.bit_count() // 4)
        return mask


def _match_repeat(
    node: _RegexRepeat, starts: int, match_node: Callable[[_RegexNode, int], int]
) -> int:
    count = 0
    while starts and count < node.min_count:
        starts, count = match_node(node.body, starts), count + 1
    ends = starts
    while starts and count != node.max_count:
        starts, count = match_node(node.body, starts) & ~ends, count + 1
        ends |= starts
    return ends


def _parse_quantifier(quantifier: str) -> tuple[int, int | None]:
    if quantifier[0] in _QUANTIFIER_BOUNDS:
        return _QUANTIFIER_BOUNDS[quantifier[0]]
    bounds = quantifier.strip("{}?").split(",")
    if bounds[-1] and int(bounds[-1]) < int(bounds[0]):
        raise _build_regex_error("has a range of repeats that runs backwards")
    return int(bounds[0]), int(bounds[-1]) if bounds[-1] else None


def _build_regex_error(reason: str) -> CommandError:
    return CommandError(f"ERR invalid path: the regular expression {reason}")
