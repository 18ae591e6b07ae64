"""Preprocess a workflow's Redis steps so that AINL passes their arguments on unchanged.

This works around four limitations of AINL 1.8.1:

- It splits a step at spaces and newlines, so it passes only `[` of a JSON list. Each JSON literal
  is therefore converted to one quoted string. AINL cannot see the variables in that string, so it
  gets a second marker, and `substitute_variables` replaces them when the step runs.
- It does not record which arguments were quoted, so "007" arrives as 7, and "count" as the variable
  of that name. Each quoted argument therefore gets a marker, which the adapter removes.
- It decodes only some of JSON's escapes in a double-quoted argument. The others are decoded here.
- It cannot parse a step without arguments, such as `R redis.ping`. Such a step gets a null.

Line numbers are preserved.
"""

import json
import re
from collections.abc import Callable

from keyrail.adapter.output import bytes_to_json
from keyrail.errors import ArgumentError

QUOTE_MARKER = "\ufdd0keyrail\ufdef"
"""Delimited by noncharacters, which Unicode reserves for internal use. A single noncharacter would
not be enough: stored text, which reaches a step through a variable, could start with one."""
TEMPLATE_MARKER = QUOTE_MARKER * 2
"""Starts a JSON literal that contains variables."""

_TOKEN = re.compile(
    r"""(?P<newline>\n)|(?P<space>[ \t]+|#.*)"""
    r"""|(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|(?P<word>[^ \t\n#"']+|.)"""
)
_STEP_START = re.compile(r"redis(\.\w+)?")
_TOKENS_BEFORE_STEP = ("R", "=", "\n")  # in the compact syntax, a step may start its line
_NO_ARGUMENTS = re.compile(r"[ \t]*(->|#|$)", re.MULTILINE)
_LITERAL = re.compile(r"""\[|\{\s*["}]""")  # not a bare key such as {tag}:name
_VARIABLE = re.compile(r""".\$[A-Za-z_]\w*.""")
_JSON_STRING = re.compile(r"""(?P<string>"(?:\\.|[^"\\])*")(?P<colon>\s*:)?""")
_JSON_STRING_OR_BRACKET = re.compile(rf"{_JSON_STRING.pattern}|[][{{}}]")
_ESCAPES = re.compile(r"(?P<json>(?:\\u[0-9A-Fa-f]{4}|\\[bf/])+)|\\.")
_JSON_DECODER = json.JSONDecoder(parse_int=str)


def prepare(source: str) -> str:
    """Preprocess one workflow file for AINL's compiler. Included files are not read.

    Args:
        source: The workflow's text.

    Returns:
        The text to compile.

    Raises:
        ArgumentError: A literal in a Redis step is not valid JSON, or an escape is invalid.
    """
    source = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    output: list[str] = []
    offset, previous_token, is_in_step, pending_newlines = 0, "", False, 0
    while token := _TOKEN.match(source, offset):
        token_type, token_text, end = token.lastgroup, token[0], token.end()
        if token_type == "newline":
            token_text, is_in_step, pending_newlines = "\n" * (1 + pending_newlines), False, 0
        elif token_type == "string" and is_in_step and not _VARIABLE.fullmatch(token_text):
            if token_text[0] == '"':
                token_text = _decode_escapes(source, offset, end)
            token_text = token_text[0] + QUOTE_MARKER + token_text[1:]
        elif token_type == "word" and is_in_step and _LITERAL.match(source, offset):
            end = _find_literal_end(source, offset)
            token_text, pending_newlines = (
                _quote_literal(source[offset:end]),
                pending_newlines + source.count("\n", offset, end),
            )
        elif (
            token_type == "word"
            and previous_token in _TOKENS_BEFORE_STEP
            and _STEP_START.fullmatch(token_text)
        ):
            is_in_step = True
            if "." in token_text and _NO_ARGUMENTS.match(source, end):
                token_text += " null"
        elif token_text.startswith("->"):
            is_in_step = False
        output.append(token_text)
        offset, previous_token = end, previous_token if token_type == "space" else token[0]
    return "".join(output)


def _find_literal_end(source: str, start: int) -> int:
    try:
        return _JSON_DECODER.raw_decode(source, start)[1]
    except json.JSONDecodeError as error:
        location, reason = f"line {error.lineno}, column {error.colno}", error.msg
    except RecursionError:
        line = source.count("\n", 0, start) + 1
        location, reason = f"line {line}", "it nests too deeply"
    raise ArgumentError(f"{location}: a literal in a redis step is not valid JSON ({reason})")


def _decode_escapes(source: str, start: int, end: int) -> str:
    """Return the string token `source[start:end]`, with only the escapes that AINL decodes."""

    def decode_escape(escape: re.Match[str]) -> str:
        if not escape["json"]:
            return escape[0]
        text: str = json.loads(f'"{escape[0]}"')
        if any("\ud800" <= character <= "\udfff" for character in text):
            line = source.count("\n", 0, start) + 1
            raise ArgumentError(f"line {line}: a \\u escape is half of a surrogate pair")
        return _escape_text(text)

    return _ESCAPES.sub(decode_escape, source[start:end])


def _escape_text(text: str) -> str:
    for character, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r")):
        text = text.replace(character, escape)
    return text


def _quote_literal(literal: str) -> str:
    has_variables = any(map(_is_variable, _JSON_STRING.finditer(literal)))
    return f'"{TEMPLATE_MARKER if has_variables else QUOTE_MARKER}{_escape_text(literal)}"'


def _is_variable(json_string: re.Match[str]) -> bool:
    """Return whether `json_string` is a value, not a member's name, of the form "$name"."""
    return not json_string["colon"] and bool(_VARIABLE.fullmatch(json_string["string"]))


def substitute_variables(literal: str, get_variable: Callable[[str, int], object]) -> str:
    """Replace each "$name" in the JSON text `literal` by the JSON of `get_variable(name, depth)`.

    `depth` is the number of arrays and objects that enclose the variable.
    Raises ArgumentError if a variable's value is not JSON data.
    """
    depth = 0

    def encode_variable(token: re.Match[str]) -> str:
        nonlocal depth
        if not token["string"]:
            depth += 1 if token[0] in "[{" else -1
            return token[0]
        if not _is_variable(token):
            return token[0]
        value = get_variable(name := token["string"][2:-1], depth)
        try:
            return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_encode_bytes)
        except (TypeError, ValueError):
            raise ArgumentError(f"the variable {name} must hold JSON data") from None

    return _JSON_STRING_OR_BRACKET.sub(encode_variable, literal)


def _encode_bytes(value: object) -> object:
    if not isinstance(value, bytes):
        raise TypeError(type(value).__name__)
    return bytes_to_json(value)
