"""Verbs for JSON documents. Paths have the same syntax as in `db.json`."""

from typing import Any

from keyrail.adapter.argument_types import Document, Name, Number, Offset, Text
from keyrail.adapter.errors import NoSuchPath
from keyrail.adapter.output import OutputBudget, map_result, replace_parser
from keyrail.adapter.paging import plan_value_read
from keyrail.adapter.verb import Plan, verb
from keyrail.commands.base.command import Command
from keyrail.commands.json import documents, elements
from keyrail.commands.json.values import load_json


def encode_document(
    budget: OutputBudget, key: str, path: str, text: bytes | None, offset: int = 0
) -> object:
    """Return the JSON `text` as data if it fits in `budget`, or else as a stub of the text.

    If `offset` is not 0, `text` is the remainder from that byte, and is returned as text.
    """
    encoded_text = budget.encode_value_from_offset(offset, text, "json_get", key=key, path=path)
    is_complete = offset == 0 and isinstance(encoded_text, str)
    return load_json(text) if text and is_complete else encoded_text


@verb("JSON.GET")
def json_get(
    budget: OutputBudget, key: Name, path: Text = "$", offset: Offset = 0
) -> Command[Any] | Plan:
    """Return a JSON document, or its value at a path such as $.items[0].name, or null.

    With a byte offset, return the remainder of its JSON text.
    """
    command = replace_parser(
        documents.get_all(key, path), lambda text: encode_document(budget, key, path, text, offset)
    )
    plan = plan_value_read(budget, command, offset, is_json_array=True)  # a path has one match
    return plan if offset else plan.step


@verb("JSON.SET", result_key="ok")
def json_set(budget: OutputBudget, key: Name, path: Text, value: Document) -> Command[Any]:
    """Store a JSON value at `path`; $ is the whole document. The parent of `path` must exist."""
    return _require_path_match(documents.set(key, path, load_json(value)), "has no parent")


@verb("JSON.MERGE", result_key="ok")
def json_merge(budget: OutputBudget, key: Name, path: Text, value: Document) -> Command[Any]:
    """Merge a JSON value into the value at `path`. A null member deletes that member."""
    return _require_path_match(documents.merge(key, path, load_json(value)), "has no parent")


@verb("JSON.DEL", result_key="deleted")
def json_delete(budget: OutputBudget, key: Name, path: Text) -> Command[Any]:
    """Delete the value at `path`; $ is the whole document."""
    return documents.delete(key, path)


@verb("JSON.NUMINCRBY")
def json_incr(budget: OutputBudget, key: Name, path: Text, by: Number = 1) -> Command[Any]:
    """Add `by` to the number at `path`, and return the new number."""
    return _require_path_match(elements.numincrby(key, path, by), "does not match a number")


@verb("JSON.ARRAPPEND")
def json_append(budget: OutputBudget, key: Name, path: Text, value: Document) -> Command[Any]:
    """Append a JSON value to the array at `path`, and return the array's new length."""
    return _require_path_match(
        elements.arrappend(key, path, load_json(value)), "does not match an array"
    )


def _require_path_match(command: Command[Any], reason: str) -> Command[Any]:
    """Make `command` raise NoSuchPath on a null reply, which means that nothing was written."""

    def check_result(result: object) -> object:
        if result is None or result is False:
            raise NoSuchPath(f"nothing was written: the path {reason} in this document")
        return result

    return map_result(command, check_result)
