"""Read, write and delete JSON documents and their parts.

The codec of a typed key applies to the whole document, not to values at other paths.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, overload

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_exclusive_flags, to_list, to_pairs
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, T, TypedKey
from keyrail.commands.base.replies import parse_ok
from keyrail.commands.json.paths import AnyPath, encode_path, encode_single_path
from keyrail.commands.json.values import (
    dump_json,
    dump_json_at_path,
    get_document_codec,
    get_single_match,
    load_json,
    parse_single_match,
)
from keyrail.errors import ArgumentError

JsonType = Literal["null", "boolean", "integer", "number", "string", "array", "object"]

_GET, _SET = COMMAND_SPECS["JSON.GET"], COMMAND_SPECS["JSON.SET"]


def set(
    key: AnyKey, path: AnyPath, value: object, *, nx: bool = False, xx: bool = False
) -> Command[bool]:
    """Store `value` at `path`, where "$" is the whole document.

    Returns:
        False if the parent of `path` is missing, or if `nx` (only if absent) or `xx` (only if
        present) is not met.

    Raises:
        ArgumentError: If `value` is not JSON-serializable or does not round-trip.
    """
    json_path = encode_single_path(path)
    conditions = encode_exclusive_flags(nx=nx, xx=xx) if nx or xx else ()
    args = (key, json_path, dump_json_at_path(key, json_path, value), *conditions)
    return Command(_SET, args, parse_ok)


@overload
def get(key: TypedKey[T], path: Literal["$"] = "$") -> Command[T | None]: ...
@overload
def get(key: AnyKey, path: AnyPath = "$") -> Command[Any]: ...
def get(key: AnyKey, path: AnyPath = "$") -> Command[Any]:
    """Return the document, or the value at `path`. Return None if it is missing or null."""
    if path == "$" or (json_path := encode_single_path(path)) == "$":
        return Command(_GET, (key,), get_document_codec(key).decode_optional)
    return Command(_GET, (key, json_path), parse_single_match)


def get_all(key: AnyKey, path: AnyPath) -> Command[list[Any]]:
    """Return every value that matches `path`, which may use `each()`."""
    return Command(_GET, (key, encode_path(path)), lambda reply: load_json(reply) if reply else [])


@overload
def mget(keys: Iterable[TypedKey[T]], path: Literal["$"] = "$") -> Command[list[T | None]]: ...
@overload
def mget(keys: Iterable[AnyKey], path: AnyPath = "$") -> Command[list[Any]]: ...
def mget(keys: Iterable[AnyKey], path: AnyPath = "$") -> Command[list[Any]]:
    """Return the value at `path` for each key. On a Cluster, the keys must share a slot."""
    key_list, json_path = to_list(keys), encode_single_path(path)
    if not key_list:
        return build_noop_command([])
    if json_path != "$":
        return Command(
            COMMAND_SPECS["JSON.MGET"],
            (*key_list, json_path),
            lambda reply: list(map(parse_single_match, reply)),
        )

    def parse_documents(reply: list[bytes | None]) -> list[Any]:
        keys_and_texts = zip(key_list, reply, strict=True)
        return [get_document_codec(key).decode_optional(text) for key, text in keys_and_texts]

    return Command(
        COMMAND_SPECS["JSON.MGET"], (*key_list, "."), parse_documents
    )  # "." is the root, not in an array


def mset(documents: Mapping[Any, object] | Iterable[tuple[AnyKey, object]]) -> Command[bool]:
    """Store whole documents atomically. On a Cluster, the keys must share a slot."""
    items = to_pairs(documents, "documents", "keys to documents")
    args = [part for key, value in items for part in (key, "$", dump_json_at_path(key, "$", value))]
    return Command(COMMAND_SPECS["JSON.MSET"], args, parse_ok) if args else build_noop_command(True)


def merge(key: AnyKey, path: AnyPath, patch: object) -> Command[bool]:
    """Apply an RFC 7396 merge patch to the value at `path`. None in `patch` removes a member.

    Returns:
        False if the parent of `path` is missing.
    """
    return Command(
        COMMAND_SPECS["JSON.MERGE"], (key, encode_single_path(path), dump_json(patch)), parse_ok
    )


def delete(key: AnyKey, path: AnyPath = "$") -> Command[int]:
    """Delete the document, or the values at `path`, and return the number deleted."""
    json_path = encode_path(path)
    if json_path.endswith("[*]"):  # the server would skip "ab" after deleting "a"
        raise ArgumentError(
            "path cannot end with each(): to remove every element or member, clear their parent"
        )
    return Command(COMMAND_SPECS["JSON.DEL"], (key, json_path), int)


def clear(key: AnyKey, path: AnyPath = "$") -> Command[int]:
    """Empty the arrays and objects at `path`, zero its numbers, and return the number changed."""
    return Command(COMMAND_SPECS["JSON.CLEAR"], (key, encode_path(path)), int)


def type(key: AnyKey, path: AnyPath = "$") -> Command[JsonType | None]:
    """Return the JSON type of the value at `path`, or None if it is missing."""
    return Command(COMMAND_SPECS["JSON.TYPE"], (key, encode_single_path(path)), _parse_type_name)


def _parse_type_name(reply: Any) -> Any:
    while isinstance(reply, list):  # RESP3 adds a level of nesting
        reply = get_single_match(reply)
    return reply and reply.decode()
