"""Messages for command lines that cannot be parsed.

They repeat a mistyped command, option name, choice or number. Any other argument may be a misplaced
password, and is left out.
"""

import re
from typing import Literal, get_origin

import cyclopts

from keyrail.serialization.text import is_name

_NUMBER = re.compile(r"-?[\d.,]{1,9}[A-Za-z]{0,3}")


def describe_usage_error(error: cyclopts.CycloptsError) -> str:
    """Return the message of `error`, without any argument that may be secret."""
    if isinstance(error, cyclopts.UnusedCliTokensError):
        return "There are more arguments than this command takes. See its --help."
    if isinstance(error, cyclopts.UnknownOptionError):
        return _describe_unknown_option(error)
    message, tokens = str(error), error.root_input_tokens or []
    if isinstance(error, cyclopts.UnknownCommandError) and tokens[0].startswith("-"):
        return "Put the command before its options. See keyrail --help."
    if _is_rejected_value_public(error):
        return message
    if isinstance(error, cyclopts.CoercionError) and error.token:
        return message.replace(f'"{error.token.value}"', '"..."', 1)  # the choices follow it
    for token in set(tokens).difference(error.command_chain or ()):
        for value in (token, token.partition("=")[2]):
            message = message.replace(f'"{value}"', '"..."')
    return message


def _describe_unknown_option(error: cyclopts.UnknownOptionError) -> str:
    token = error.token.keyword or error.token.value
    if token.startswith("--"):
        return str(error).replace(token, token.partition("=")[0])
    shown_name = f": {token}" if re.fullmatch("-[A-Za-z]", token) else ""
    return (
        f"Unknown option{shown_name}. Options start with two hyphens. "
        "Put -- before an argument that starts with a hyphen."
    )


def _is_rejected_value_public(error: cyclopts.CycloptsError) -> bool:
    if isinstance(error, cyclopts.UnknownCommandError):
        return is_name((error.unused_tokens or [""])[0])
    if isinstance(error, cyclopts.CoercionError) and error.token:
        if get_origin(error.target_type) is Literal:
            return is_name(error.token.value)
        return _NUMBER.fullmatch(error.token.value) is not None
    if isinstance(error, cyclopts.ValidationError) and error.argument:
        return all(_NUMBER.fullmatch(token.value) for token in error.argument.tokens)
    return False
