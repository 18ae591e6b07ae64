"""Parse the first line of a script (`#!lua flags=no-writes`) or a library (`#!lua name=shop`).

Each parser also returns the remaining code. It keeps the newline, so line numbers do not change.
"""

import re

from keyrail.server.engine.scripting import SCRIPT_FLAGS
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.requests import RequestParser
from keyrail.server.settings import ServerSettings

_MAX_LINE_BYTES = 64 << 10


def parse_script(source: bytes) -> tuple[frozenset[bytes] | None, bytes]:
    """Return the flags (None without a shebang) and the code of the script `source`.

    Raise CommandError if the shebang is invalid.
    """
    if not source.startswith(b"#!"):
        return None, source
    tokens, code = _split_shebang(
        source, "ERR Invalid script shebang", "ERR Invalid engine in script shebang"
    )
    if tokens[0] != b"#!lua":
        raise CommandError(f"ERR Unexpected engine in script shebang: {format_argument(tokens[0])}")
    flags = []
    for token in tokens[1:]:
        if not token.startswith(b"flags="):
            raise CommandError(f"ERR Unknown lua shebang option: {format_argument(token)}")
        for flag in token.removeprefix(b"flags=").split(b",") if token != b"flags=" else ():
            if flag not in SCRIPT_FLAGS:
                raise CommandError(
                    f"ERR Unexpected flag in script shebang: {format_argument(flag)}"
                )
            flags.append(flag)
    return frozenset(flags), code


def parse_library(source: bytes) -> tuple[bytes, bytes]:
    """Return the name and code of the library `source`.

    Raise CommandError if the shebang is invalid.
    """
    if not source.startswith(b"#!"):
        raise CommandError("ERR Missing library metadata")
    tokens, code = _split_shebang(
        source, "ERR Invalid library metadata", "ERR Invalid library metadata"
    )
    name = None
    for token in tokens[1:]:
        if token[:5].lower() != b"name=":
            raise CommandError(f"ERR Invalid metadata value given: {format_argument(token)}")
        if name is not None:
            raise CommandError("ERR Invalid metadata value, name argument was given multiple times")
        name = token[5:]
    if name is None:
        raise CommandError("ERR Library name was not given")
    if not re.fullmatch(rb"\w+", name):
        raise CommandError(
            "ERR Library names can only contain letters, numbers, or underscores(_) and must be "
            "at least one character long"
        )
    if tokens[0].lower() != b"#!lua":
        raise CommandError(f"ERR Engine '{format_argument(tokens[0][2:])}' not found")
    return name, code


def _split_shebang(
    source: bytes, unterminated_error: str, quoting_error: str
) -> tuple[list[bytes], bytes]:
    end = source.find(b"\n", 0, _MAX_LINE_BYTES)
    if end < 0:
        raise CommandError(unterminated_error)
    lines = RequestParser(ServerSettings()).feed(
        source[: end + 1]
    )  # same quoting as inline commands
    if not lines:
        raise CommandError(quoting_error)
    return lines[0], source[end:]
