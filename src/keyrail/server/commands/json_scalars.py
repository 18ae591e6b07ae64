"""JSON commands for numbers, strings, booleans and objects."""

import math
import operator
from collections.abc import Callable

from keyrail.server.algorithms.json.evaluator import Node
from keyrail.server.algorithms.json.paths import parse_path
from keyrail.server.algorithms.json.text import Json, parse_json, serialize_json
from keyrail.server.commands.json_access import (
    DocumentEdit,
    build_missing_path_error,
    build_wrong_type_error,
    find_values,
    get_document,
    get_missing_key_reply,
    require_first_value,
)
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.errors import CommandError, format_argument
from keyrail.server.protocol.numbers import INT64_MAX, INT64_MIN
from keyrail.server.protocol.replies import Reply

_ArithmeticOperation = Callable[[float, float], float]


def _compute_power(base: float, exponent: float) -> float:
    if isinstance(base, int) and exponent >= 0:
        return int(base ** min(exponent, 64 + exponent % 2))  # a larger exponent also overflows
    return math.pow(base, exponent)


_OPERATIONS: dict[str, _ArithmeticOperation] = {
    "json.numincrby": operator.add,
    "json.nummultby": operator.mul,
    "json.numpowby": _compute_power,
}


@command("JSON.NUMINCRBY", "JSON.NUMMULTBY", "JSON.NUMPOWBY")
def json_numincrby(session: Session, key: bytes, path: bytes, text: bytes) -> Reply:
    operation = _OPERATIONS[session.engine.command.name]
    edit = DocumentEdit(session, key, path, int, float)
    operand = parse_json(text) if edit.nodes else 0
    if type(operand) not in (int, float):
        raise CommandError("bad input number")

    def update_number(node: Node, number: float) -> float:
        result = _apply_operation(operation, number, operand)
        edit.document.set_node_value(node, result)
        return result

    if len(edit.nodes) > 1:  # check first, so that an overflow leaves every value unchanged
        for container, slot, _ in edit.nodes:
            _apply_operation(operation, container[slot], operand)
    results = edit.apply(update_number)
    if session.resp3:
        return results
    return serialize_json(edit.build_reply(results, "does not contains a number"))


def _apply_operation(operation: _ArithmeticOperation, number: float, operand: float) -> float:
    if not all(isinstance(value, int) and value <= INT64_MAX for value in (number, operand)):
        number, operand = float(number), float(operand)
    try:
        result = operation(number, operand)
    except (OverflowError, ValueError):
        result = math.nan
    if isinstance(result, int) and not INT64_MIN <= result <= INT64_MAX:
        raise CommandError("ERR numeric overflow")
    if not math.isfinite(result):
        raise CommandError("ERR result is not a number")
    return result


@command("JSON.TOGGLE")
def json_toggle(session: Session, key: bytes, path: bytes) -> Reply:
    edit = DocumentEdit(session, key, path, bool)

    def toggle_boolean(node: Node, value: bool) -> Reply:
        edit.document.set_node_value(node, not value)
        return serialize_json(not value) if edit.path.legacy else int(not value)

    return edit.build_reply(edit.apply(toggle_boolean), "not a bool")


@command("JSON.STRAPPEND")
def json_strappend(session: Session, key: bytes, path: bytes, text: bytes | None = None) -> Reply:
    if text is None:
        path, text = b".", path
    edit = DocumentEdit(session, key, path, str)
    suffix = parse_json(text) if edit.nodes else ""
    if type(suffix) is not str:
        raise build_wrong_type_error(str, format_argument(serialize_json(suffix)))
    edit.document.check_growth(len(edit.nodes) * len(text))

    def append_suffix(node: Node, string: str) -> int:
        edit.document.set_node_value(node, new_string := string + suffix)
        return len(new_string.encode())

    return edit.build_reply(edit.apply(append_suffix), "not a string")


@command("JSON.CLEAR")
def json_clear(session: Session, key: bytes, path: bytes = b".") -> Reply:
    edit = DocumentEdit(session, key, path, dict, list, int, float)

    def clear_value(node: Node, value: Json) -> bool:
        if value:
            edit.document.set_node_value(node, type(value)() if type(value) in (list, dict) else 0)
        return bool(value)

    return edit.apply(clear_value).count(True)


@command("JSON.STRLEN")
def json_strlen(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return get_missing_key_reply(path)
    values = find_values(document, path)
    if path.legacy:
        return len(require_first_value(values, path, str).encode())
    return [len(value.encode()) if type(value) is str else None for value in values]


@command("JSON.OBJLEN")
def json_objlen(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    values = [] if document is None else find_values(document, path)
    if path.legacy:
        return len(require_first_value(values, path, dict)) if values else None
    if document is None:
        raise build_missing_path_error(path.normalized, "not an object")
    return [len(value) if type(value) is dict else None for value in values]


@command("JSON.OBJKEYS")
def json_objkeys(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return get_missing_key_reply(path)
    names = [
        [name.encode() for name in value] if type(value) is dict else None
        for value in find_values(document, path)
    ]
    if not path.legacy:
        return names
    if names and names[0] is None:
        raise build_missing_path_error(path.normalized, "not an object")
    return names[0] if names else None
