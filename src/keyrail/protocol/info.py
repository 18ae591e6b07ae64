"""Parse the `name:value` text that INFO and CLUSTER INFO return."""

import re
from collections.abc import Iterator

_REPLICA_FIELD = re.compile(r"slave\d+")


def iterate_info_fields(reply: bytes) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each field in order, including repeated names.

    Section headers are skipped, and bytes that are not UTF-8 become backslash escapes.
    """
    text = reply.decode(errors="backslashreplace")
    for line in text.split("\r\n" if "\r\n" in text else "\n"):
        name, colon, value = line.partition(":")
        if colon and name and name[0] != "#":
            yield name, value


def parse_info_fields(reply: object) -> dict[str, str]:
    """Return the fields of an INFO reply by name, or an empty dict if `reply` is an error."""
    return dict(iterate_info_fields(reply)) if isinstance(reply, bytes) else {}


def parse_assignments(text: str, separator: str) -> dict[str, str]:
    """Parse text such as `a=1,b=2`. Items without `=` are skipped."""
    items = (item.partition("=") for item in text.split(separator))
    return {name: value for name, equals_sign, value in items if equals_sign}


def parse_replica_fields(fields: dict[str, str]) -> list[dict[str, str]]:
    """Return the attributes (ip, port, state, offset, lag) of each replica in a primary's INFO."""
    return [
        parse_assignments(value, ",")
        for name, value in fields.items()
        if _REPLICA_FIELD.fullmatch(name)
    ]
