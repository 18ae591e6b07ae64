"""Document lookup, errors and reply formatting shared by the JSON commands.

Most commands return a list of results for a JSONPath, and a single result for a legacy path.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from keyrail.server.algorithms.json.evaluator import Node
from keyrail.server.algorithms.json.paths import Path, parse_path
from keyrail.server.algorithms.json.text import (
    DEPTH_LIMIT_ERROR,
    MAX_DEPTH,
    TYPE_NAMES,
    Json,
    measure_depth,
    serialize_json,
)
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import require_keyword
from keyrail.server.protocol.errors import CommandError
from keyrail.server.protocol.numbers import INT64_MAX
from keyrail.server.protocol.replies import Reply, to_boolean_reply
from keyrail.server.values.document import JsonDocument

_NO_KEY = "ERR could not perform this operation on a key that doesn't exist"
_MAX_MATCHES_PER_VALUE = 16


def get_document(session: Session, key: bytes) -> JsonDocument | None:
    value = session.db.lookup(key)
    if value is None or isinstance(value, JsonDocument):
        return value
    raise CommandError("Existing key has wrong Redis type")


def get_missing_key_reply(path: Path) -> Reply:
    """Return None, the reply for a missing key, if `path` is a legacy path.

    Raises CommandError if `path` is a JSONPath.
    """
    if not path.legacy:
        raise CommandError(_NO_KEY)
    return None


def check_depth(nodes: Sequence[Node], value: Json, text: bytes) -> None:
    """Raise CommandError if writing `value` at any of `nodes` would exceed `MAX_DEPTH`.

    `text` is the serialized form of `value`.
    """
    remaining_depth = MAX_DEPTH - max([depth for _, _, depth in nodes], default=0)
    if measure_depth(value, text, remaining_depth) > remaining_depth:
        raise CommandError(DEPTH_LIMIT_ERROR)


def find_values(document: JsonDocument, path: Path) -> list[Json]:
    return document.create_evaluator().find_values(path.steps)


def build_missing_path_error(path: str, type_error: str = "") -> CommandError:
    return CommandError(f"ERR Path '{path}' does not exist" + (type_error and f" or {type_error}"))


def build_wrong_type_error(expected_type: type, actual_type: str) -> CommandError:
    detail = f"expected {TYPE_NAMES[expected_type]} but found {actual_type}"
    return CommandError(f"WRONGTYPE wrong type of path value - {detail}")


def require_first_value(values: list[Json], path: Path, expected_type: type) -> Json:
    """Return the first of `values`, which is the result for a legacy `path`.

    Raises CommandError if `values` is empty or its first item is not of `expected_type`.
    """
    if not values:
        raise build_missing_path_error(path.normalized)
    if type(values[0]) is not expected_type:
        raise build_wrong_type_error(expected_type, TYPE_NAMES[type(values[0])])
    return values[0]


def _expand_value(value: Json) -> Reply:
    """Convert `value` recursively to native RESP3 types."""
    if type(value) is dict:
        return {name.encode(): _expand_value(member) for name, member in value.items()}
    return (
        [_expand_value(item) for item in value] if type(value) is list else to_scalar_reply(value)
    )


def _expand_top_level_value(value: Json) -> Reply:
    return serialize_json(value) if type(value) in (str, list, dict) else to_scalar_reply(value)


_FORMATTERS = {b"EXPAND": _expand_value, b"EXPAND1": _expand_top_level_value}


def parse_reply_format(
    session: Session, format_name: bytes, default_format: bytes
) -> Callable[[Json], Reply] | None:
    """Return the formatter for `format_name`, or None if it equals `default_format`."""
    if not session.resp3:
        raise CommandError("ERR FORMAT argument is not supported on RESP2")
    return _FORMATTERS.get(
        require_keyword(format_name, default_format, *_FORMATTERS, error="ERR wrong reply format")
    )


def to_scalar_reply(value: str | float | None) -> Reply:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bool):
        return to_boolean_reply(value)
    return float(value) if value and value > INT64_MAX else value


def order_deepest_first(nodes: Sequence[Node]) -> Sequence[int]:
    """Return the indexes of `nodes`, deepest node first.

    In this order, modifying a node cannot detach a node that has not been processed yet.
    """
    indexes = range(len(nodes))
    return sorted(indexes, key=lambda index: -nodes[index][2]) if len(nodes) > 1 else indexes


class DocumentEdit:
    """An edit of every value of the specified types that a path matches. The key must exist."""

    __slots__ = ("_key", "_matches", "_session", "_value_types", "document", "nodes", "path")

    def __init__(self, session: Session, key: bytes, path: bytes, *value_types: type) -> None:
        document = get_document(session, key)
        if document is None:
            raise CommandError(_NO_KEY)
        self._session = session
        self._key = key
        self._value_types = value_types
        self.document = document
        self.path = parse_path(path)
        self._matches = document.create_evaluator().find_nodes(self.path.steps)
        self.nodes = [node for node in self._matches if type(node[0][node[1]]) in value_types]
        """The matches whose type is in `value_types`."""
        # Repeated appends to one string would take quadratic time.
        if len(self.nodes) > _MAX_MATCHES_PER_VALUE:
            match_counts = Counter((id(container), slot) for container, slot, _ in self.nodes)
            if max(match_counts.values()) > _MAX_MATCHES_PER_VALUE:
                raise CommandError(
                    f"ERR the path matches one value over {_MAX_MATCHES_PER_VALUE} times"
                )

    def apply(self, edit_value: Callable[[Node, Json], Reply]) -> list[Reply]:
        """Call `edit_value` for each match and return the results, with None for other types.

        If a call raises, the earlier edits remain in effect and the key is still marked as
        modified.
        """
        results: list[Reply] = [None] * len(self._matches)
        session, document = self._session, self.document
        initial_edit_count = document.edit_count
        try:
            for index in order_deepest_first(self._matches):
                container, slot, _ = node = self._matches[index]
                if type(container[slot]) in self._value_types:
                    results[index] = edit_value(node, container[slot])
        finally:
            if document.edit_count != initial_edit_count:
                session.db.mark_modified(self._key, document, session.engine.command.name)
        return results

    def build_reply(self, results: list[Reply], type_error: str, path: str = "") -> Reply:
        """Return `results` for a JSONPath, or the last edited value's result for a legacy path."""
        if not self.path.legacy:
            return results
        if not self.nodes:
            raise build_missing_path_error(path or self.path.normalized, type_error)
        return dict(zip(map(id, self._matches), results, strict=True))[id(self.nodes[-1])]
