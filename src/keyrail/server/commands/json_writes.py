"""JSON commands that write and delete values of any type."""

from keyrail.server.algorithms.json.evaluator import Node, collect_descendants
from keyrail.server.algorithms.json.paths import Path, parse_path
from keyrail.server.algorithms.json.text import Json, parse_json
from keyrail.server.commands.json_access import check_depth, get_document, order_deepest_first
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_keyword
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, make_arity_error
from keyrail.server.protocol.replies import OK, Reply
from keyrail.server.values.document import JsonDocument

_MISSING = object()


@command("JSON.SET")
def json_set(session: Session, key: bytes, path: bytes, text: bytes, *arguments: bytes) -> Reply:
    condition = b""
    options = OptionReader(arguments)
    for option in options:
        if option == b"FORMAT":
            require_keyword(options.read_value(), b"JSON", b"STRING", error="ERR wrong format")
        elif condition:
            raise CommandError(SYNTAX_ERROR)
        else:
            condition = require_keyword(option, b"NX", b"XX")
    value = parse_json(text)
    document, nodes = _resolve_write_targets(session, key, parse_path(path), condition)
    for node, copy in _prepare_writes(document, nodes, value, text):
        document.set_node_value(node, copy)
    return _finish_write(session, key, document, nodes)


@command("JSON.MERGE")
def json_merge(session: Session, key: bytes, path: bytes, text: bytes) -> Reply:
    patch = parse_json(text)
    document, nodes = _resolve_write_targets(session, key, parse_path(path))
    document.check_growth(len(text))  # a merge can add to the existing text even at the root
    is_new = session.db.peek(key) is None
    for node, copy in _prepare_writes(document, nodes, patch, text):
        if is_new or _get_current_value(node) is _MISSING:
            document.set_node_value(node, copy)
        else:
            _apply_merge_patch(document, node, copy)
    return _finish_write(session, key, document, nodes)


@command("JSON.MSET")
def json_mset(session: Session, *arguments: bytes) -> Reply:
    """Apply each `key path value` write in order, and roll back all writes if one fails.

    Each write depends on the earlier ones, so they cannot be validated in advance.
    """
    if len(arguments) % 3:
        raise make_arity_error("json.mset")
    writes, undo_log, argument_iterator = [], [], iter(arguments)
    try:
        for key, path, text in zip(
            argument_iterator, argument_iterator, argument_iterator, strict=True
        ):
            value = parse_json(text)
            document, nodes = _resolve_write_targets(session, key, parse_path(path))
            for node, copy in _prepare_writes(document, nodes, value, text):
                undo_log.append((document, node, _get_current_value(node)))
                document.set_node_value(node, copy)
            writes.append((key, document, nodes))
    except BaseException:
        for document, node, value in reversed(undo_log):
            if value is _MISSING:
                document.remove_slots(node[0], [node[1]])
            else:
                document.set_node_value(node, value)
        raise
    for write in writes:
        _finish_write(session, *write)
    return OK


def _resolve_write_targets(
    session: Session, key: bytes, path: Path, condition: bytes = b""
) -> tuple[JsonDocument, list[Node]]:
    """Return the document at `key` and the nodes to write for `path`.

    The document is a new one if `key` does not exist. `condition` is NX, XX or empty.
    """
    document = get_document(session, key)
    if document is None:
        if path.steps and condition != b"XX":
            raise CommandError("ERR new objects must be created at the root")
        document = JsonDocument()
        return document, [] if condition == b"XX" else [document.root]
    existing_nodes = document.create_evaluator().find_nodes(path.steps)
    if condition == b"XX" or (existing_nodes and not condition):
        return document, existing_nodes
    return document, _find_new_member_nodes(document, path)


def _prepare_writes(
    document: JsonDocument, nodes: list[Node], value: Json, text: bytes
) -> list[tuple[Node, Json]]:
    """Pair each of `nodes` with its own copy of `value`, in write order.

    Raises CommandError if the writes would exceed the document's size or depth limit.
    """
    if len(nodes) == 1 and nodes[0] is document.root:
        document.check_growth(len(text) - document.length)
    else:
        document.check_growth(len(nodes) * len(text))
        check_depth(nodes, value, text)
    return [
        (nodes[index], parse_json(text) if index else value) for index in order_deepest_first(nodes)
    ]


def _finish_write(session: Session, key: bytes, document: JsonDocument, nodes: list[Node]) -> Reply:
    if not nodes:
        return None
    session.db.mark_modified(key, document, session.engine.command.name)
    return OK


def _get_current_value(node: Node) -> Json:
    container, slot, _ = node
    return container.get(slot, _MISSING) if type(container) is dict else container[slot]


def _find_new_member_nodes(document: JsonDocument, path: Path) -> list[Node]:
    """Return the node for the object member that `path` would add to `document`.

    The result is empty unless the parent object exists and does not contain that member.
    """
    if not all(isinstance(step, (str, int)) for step in path.steps):
        raise CommandError("Err wrong static path")
    if document.create_evaluator().find_nodes(path.steps):
        return []
    *steps, name = path.steps
    if not isinstance(name, str):
        raise CommandError("ERR array index out of range")
    parents = document.create_evaluator().find_nodes(steps)
    return [
        (container[slot], name, depth + 1)
        for container, slot, depth in parents
        if type(container[slot]) is dict
    ]


def _apply_merge_patch(document: JsonDocument, node: Node, patch: Json) -> None:
    """Apply `patch` to the value at `node`, as specified by RFC 7396."""
    container, slot, depth = node
    if type(patch) is not dict:
        document.set_node_value(node, patch)
        return
    if type(_get_current_value(node)) is not dict:
        document.set_node_value(node, {})
    members = container[slot]
    for name, value in patch.items():
        if value is not None:
            _apply_merge_patch(document, (members, name, depth + 1), value)
        elif name in members:
            document.remove_slots(members, [name])


@command("JSON.DEL", "JSON.FORGET")
def json_del(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return 0
    if not path.steps:
        session.db.remove_key(key, document.event_class, "json.del")
        return 1
    matches = document.create_evaluator().find_nodes(path.steps)
    # Only the path `$` deletes the root.
    nodes = _filter_outermost_nodes([node for node in matches if node is not document.root])
    slots_by_container: dict[int, tuple[Json, set[str | int]]] = {}
    for container, slot, _ in nodes:
        slots_by_container.setdefault(id(container), (container, set()))[1].add(slot)
    for container, slots in slots_by_container.values():
        document.remove_slots(container, slots)
    if slots_by_container:
        session.db.mark_modified(key, document, "json.del")
    return sum(len(slots) for _, slots in slots_by_container.values())


def _filter_outermost_nodes(nodes: list[Node]) -> list[Node]:
    """Return the nodes that are not descendants of any other node in `nodes`."""
    if len({depth for _, _, depth in nodes}) < 2:
        return nodes
    outermost_nodes, descendant_slots = [], set[tuple[int, str | int]]()
    for node in sorted(nodes, key=lambda node: node[2]):
        if (id(node[0]), node[1]) not in descendant_slots:
            outermost_nodes.append(node)
            descendants: list[Node] = []
            collect_descendants(node, descendants)
            descendant_slots.update((id(container), slot) for container, slot, _ in descendants)
    return outermost_nodes
