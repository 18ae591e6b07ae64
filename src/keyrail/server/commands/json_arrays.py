"""JSON array commands."""

from collections.abc import Sequence

from keyrail.server.algorithms.json.evaluator import Node
from keyrail.server.algorithms.json.paths import is_legacy_path, parse_path
from keyrail.server.algorithms.json.text import Json, are_values_equal, parse_json, serialize_json
from keyrail.server.commands.json_access import (
    DocumentEdit,
    build_missing_path_error,
    check_depth,
    find_values,
    get_document,
    get_missing_key_reply,
    parse_reply_format,
    require_first_value,
)
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_int64, to_slice_bounds
from keyrail.server.protocol.errors import CommandError, make_arity_error
from keyrail.server.protocol.replies import Reply

_NOT_ARRAY = "not an array"


def _parse_index(argument: bytes) -> int:
    return require_int64(argument, "Couldn't parse as integer")


@command("JSON.ARRLEN")
def json_arrlen(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return get_missing_key_reply(path)
    lengths = [len(value) if type(value) is list else None for value in find_values(document, path)]
    if not path.legacy:
        return lengths
    if not lengths or lengths[0] is None:
        raise build_missing_path_error(path.original, _NOT_ARRAY if lengths else "")
    return lengths[0]


@command("JSON.ARRINDEX")
def json_arrindex(
    session: Session,
    key: bytes,
    path_text: bytes,
    item: bytes,
    start: bytes = b"0",
    stop: bytes = b"0",
) -> Reply:
    path, search_value = parse_path(path_text), parse_json(item)
    bounds = _parse_index(start), _parse_index(stop)
    document = get_document(session, key)
    if document is None:
        raise build_missing_path_error(path.original)
    values = find_values(document, path)
    if path.legacy:
        return _find_item_index(require_first_value(values, path, list), search_value, *bounds)
    return [
        _find_item_index(value, search_value, *bounds) if type(value) is list else None
        for value in values
    ]


def _find_item_index(array: list[Json], search_value: Json, start: int, stop: int) -> int:
    start, stop, _ = slice(min(start, len(array) - 1), stop or None).indices(len(array))
    try:
        while not are_values_equal(
            array[start := array.index(search_value, start, stop)], search_value
        ):
            start += 1
    except ValueError:
        return -1
    return start


@command("JSON.ARRAPPEND")
def json_arrappend(session: Session, key: bytes, path: bytes, *texts: bytes) -> Reply:
    edit, lengths = _insert_into_arrays(session, key, path, None, texts)
    return edit.build_reply(lengths, _NOT_ARRAY, edit.path.original)


@command("JSON.ARRINSERT")
def json_arrinsert(session: Session, key: bytes, path: bytes, index: bytes, *texts: bytes) -> Reply:
    edit, lengths = _insert_into_arrays(session, key, path, _parse_index(index), texts)
    return edit.build_reply(lengths, _NOT_ARRAY)


def _insert_into_arrays(
    session: Session, key: bytes, path: bytes, index: int | None, texts: Sequence[bytes]
) -> tuple[DocumentEdit, list[Reply]]:
    items = [parse_json(text) for text in texts]
    edit = DocumentEdit(session, key, path, list)
    if index and any(abs(index) > len(container[slot]) for container, slot, _ in edit.nodes):
        raise CommandError("ERR index out of bounds")
    text = serialize_json(items)
    edit.document.check_growth(len(edit.nodes) * len(text))
    check_depth(edit.nodes, items, text)

    def insert_items(node: Node, array: list[Json]) -> int:
        insert_index = len(array) if index is None else index
        edit.document.splice_array(
            array, insert_index, insert_index, parse_json(text) if len(edit.nodes) > 1 else items
        )
        return len(array)

    return edit, edit.apply(insert_items)


@command("JSON.ARRPOP")
def json_arrpop(session: Session, key: bytes, *arguments: bytes) -> Reply:
    formatter = None
    if len(arguments) > 1 and arguments[0].upper() == b"FORMAT":
        formatter, arguments = parse_reply_format(session, arguments[1], b"STRINGS"), arguments[2:]
    if len(arguments) > 2:
        raise make_arity_error("json.arrpop")
    path, index = arguments + (b".", b"-1")[len(arguments) :]
    if formatter and is_legacy_path(path):
        raise CommandError("Legacy paths are supported only with FORMAT STRINGS")
    position, edit = _parse_index(index), DocumentEdit(session, key, path, list)

    def pop_item(node: Node, array: list[Json]) -> Reply:
        if not array:
            return None
        pop_index = max(position + len(array), 0) if position < 0 else min(position, len(array) - 1)
        reply = (formatter or serialize_json)(array[pop_index])
        edit.document.splice_array(array, pop_index, pop_index + 1)
        return reply

    return edit.build_reply(edit.apply(pop_item), _NOT_ARRAY)


@command("JSON.ARRTRIM")
def json_arrtrim(session: Session, key: bytes, path: bytes, start: bytes, stop: bytes) -> Reply:
    start_index, stop_index = _parse_index(start), _parse_index(stop)
    edit = DocumentEdit(session, key, path, list)

    def trim_array(node: Node, array: list[Json]) -> int:
        slice_start, slice_stop = to_slice_bounds(
            start_index, max(stop_index, -len(array)), len(array)
        )
        edit.document.splice_array(array, slice_stop, len(array))
        edit.document.splice_array(array, 0, slice_start)
        return len(array)

    return edit.build_reply(edit.apply(trim_array), _NOT_ARRAY)
