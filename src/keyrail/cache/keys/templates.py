"""Key and tag templates, such as "user:{id}", parsed into Python expressions."""

import re
from collections.abc import Callable, Sized
from string import Formatter

from keyrail.errors import ArgumentError, ConfigError

_NAME = r"[^\W\d]\w*"
_FIELD = re.compile(rf"({_NAME}|\d*)((?:\.{_NAME}|\[[^\]]+\])*)")
_SUBSCRIPT = re.compile(r"\[([^\]]+)\]")
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


class Template:
    """A key or tag template, with a Python expression for each field.

    `get_variable` validates the name that starts a field, and returns the variable that it refers
    to. The expressions contain only those variables and validated field paths. Other text is
    quoted.
    """

    def __init__(self, text: str, get_variable: Callable[[str], str], formatter: str) -> None:
        if not isinstance(text, str):
            raise ConfigError(
                'key and each tag must be a str template, such as "user:{id}", '
                f"not {type(text).__name__}"
            )
        self.text = text
        self.expressions: list[str] = []
        self.labels: list[str] = []
        """Each field's path, for error messages."""
        self.variables: set[str] = set()
        self.format_string = ""
        """The template with a positional placeholder for each expression."""
        try:
            segments = list(Formatter().parse(text))
        except ValueError as error:
            raise ConfigError(f"cannot parse the template {text!r}: {error}") from None
        for literal, field, spec, conversion in segments:
            self.format_string += literal.replace("{", "{{").replace("}", "}}")
            if field is None:
                continue
            path = _FIELD.fullmatch(field)
            if path is None or "{" in (spec or ""):
                raise ConfigError(f"cannot parse the field {{{field}}} of the template {text!r}")
            self.variables.add(variable := get_variable(path[1]))
            expression = variable + _SUBSCRIPT.sub(_quote_subscript, path[2])
            if spec or conversion:
                placeholder = f"{{{'!' + conversion if conversion else ''}:{spec}}}"
                expression = f"{formatter}({placeholder!r}, {expression}, {field!r})"
            self.expressions.append(expression)
            self.labels.append(field)
            self.format_string += "{}"


def format_tag_field(placeholder: str, value: object, label: str) -> str:
    """Format `value` with `placeholder`, which has a conversion or a format spec.

    Raises ArgumentError, naming the field `label`, if the text contains a memory address.
    """
    text = placeholder.format(value)
    if not isinstance(value, str | bytes) and _MEMORY_ADDRESS.search(text):
        raise _make_field_error(label, value, "contains a memory address")
    return text


def format_key_field(placeholder: str, value: object, label: str) -> str:
    """Format `value` as `format_tag_field` does, and also reject masked or truncated text."""
    if hasattr(value, "get_secret_value"):
        raise _make_field_error(label, value, "is the same for every value")
    text = format_tag_field(placeholder, value, label)
    if isinstance(value, list | tuple | set | frozenset | dict):
        for element in value.values() if isinstance(value, dict) else value:
            format_key_field("{!r}", element, label)
    elif isinstance(value, Sized):
        is_abbreviated = "..." in text and not isinstance(value, str | bytes)
        if is_abbreviated or hasattr(value, "__array__"):
            raise _make_field_error(label, value, "may be truncated")
    return text


def _make_field_error(label: str, value: object, problem: str) -> ArgumentError:
    return ArgumentError(
        f"the parameter {label} holds a {type(value).__name__}, whose text {problem}. "
        "Name an attribute or another parameter that identifies it, such as an id or a digest"
    )


def _quote_subscript(subscript: re.Match[str]) -> str:
    index = subscript[1]
    return f"[{int(index) if index.isdecimal() else index!r}]"
