"""Descriptions of text arguments for error messages."""

import re

_NAME = re.compile(r"[A-Za-z][A-Za-z_.|-]{0,29}")


def describe_text(value: object) -> str:
    """Return the type of `value`, and its length if it is a str. Its content may be secret."""
    type_name = type(value).__name__
    return f"{type_name} of length {len(value)}" if isinstance(value, str) else type_name


def is_name(value: object) -> bool:
    """Return whether `value` has the form of a command or option name, which is not secret.

    A URL, a whole command line and most passwords, passed in a name's position, do not.
    """
    return isinstance(value, str) and _NAME.fullmatch(value) is not None


def describe_name(value: object) -> str:
    """Return `value` in quotes if it has the form of a name, or else as `describe_text` does."""
    return repr(value) if is_name(value) else describe_text(value)
