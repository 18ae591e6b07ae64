"""JSON commands that read values of any type."""

from keyrail.server.algorithms.json.paths import Path, is_legacy_path, parse_path
from keyrail.server.algorithms.json.sizes import estimate_tree_size
from keyrail.server.algorithms.json.text import TYPE_NAMES, Json, format_json, serialize_json
from keyrail.server.commands.json_access import (
    build_missing_path_error,
    find_values,
    get_document,
    parse_reply_format,
    require_first_value,
    to_scalar_reply,
)
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import OptionReader, require_keyword
from keyrail.server.protocol.errors import make_arity_error
from keyrail.server.protocol.replies import Reply
from keyrail.server.values.document import JsonDocument


@command("JSON.GET")
def json_get(session: Session, key: bytes, *arguments: bytes) -> Reply:
    spacing = {b"INDENT": b"", b"NEWLINE": b"", b"SPACE": b""}
    paths, formatter = [], None
    options = OptionReader(arguments)
    for option in options:
        if option in spacing:
            spacing[option] = options.read_value(make_arity_error("json.get").message)
        elif option == b"FORMAT":
            formatter = parse_reply_format(session, options.read_value(), b"STRING")
        elif option != b"NOESCAPE":
            paths.append(options.last_argument)
    document = get_document(session, key)
    if document is None:
        return None
    evaluator, paths = document.create_evaluator(), paths or [b"."]
    values_by_path = [evaluator.find_values(parse_path(path).steps) for path in paths]
    if formatter:
        return [[formatter(value) for value in values] for values in values_by_path]
    return format_json(_build_get_result(paths, values_by_path), *spacing.values())


def _build_get_result(paths: list[bytes], values_by_path: list[list[Json]]) -> Json:
    """Return the JSON.GET result for `paths`, whose matches are in `values_by_path`.

    For one path, the result is its matches. For several, it is an object that maps each path to its
    matches. If all `paths` are legacy paths, only the first match of each is used.
    """
    if all(map(is_legacy_path, paths)):
        if not all(values_by_path):
            missing_path = parse_path(paths[values_by_path.index([])])
            raise build_missing_path_error(
                missing_path.original if len(paths) > 1 else missing_path.normalized
            )
        values_by_path = [values[0] for values in values_by_path]
    return (
        values_by_path[0]
        if len(paths) == 1
        else dict(zip(map(bytes.decode, paths), values_by_path, strict=True))
    )


@command("JSON.MGET")
def json_mget(session: Session, *arguments: bytes) -> Reply:
    path = parse_path(arguments[-1])
    replies: list[Reply] = []
    texts: dict[bytes, Reply] = {}  # a repeated key is serialized only once
    for key in arguments[:-1]:
        if key not in texts:
            document = session.db.lookup(key)
            texts[key] = (
                _serialize_matches(document, path) if isinstance(document, JsonDocument) else None
            )
        replies.append(texts[key])
    return replies


def _serialize_matches(document: JsonDocument, path: Path) -> bytes | None:
    values = find_values(document, path)
    if not path.legacy:
        return serialize_json(values)
    return serialize_json(values[0]) if values else None


@command("JSON.TYPE")
def json_type(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    reply: Reply = None
    if document is not None:
        names = [TYPE_NAMES[type(value)].encode() for value in find_values(document, path)]
        reply = next(iter(names), None) if path.legacy else names
    return [reply] if session.resp3 else reply


@command("JSON.RESP")
def json_resp(session: Session, key: bytes, path_text: bytes = b".") -> Reply:
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return None
    values = find_values(document, path)
    if not path.legacy:
        return [_to_resp_reply(value) for value in values]
    if not values:
        raise build_missing_path_error(path.normalized)
    return _to_resp_reply(values[0])


def _to_resp_reply(value: Json) -> Reply:
    """Convert `value` to a JSON.RESP reply.

    An object or array becomes a list whose first item is `{` or `[`, respectively.
    """
    if type(value) is dict:
        return ["{", *(_to_resp_reply(part) for member in value.items() for part in member)]
    if type(value) is list:
        return ["[", *map(_to_resp_reply, value)]
    return str(value).lower() if type(value) is bool else to_scalar_reply(value)


@command("JSON.DEBUG")
def json_debug(
    session: Session, subcommand: bytes, key: bytes | None = None, path_text: bytes = b"."
) -> Reply:
    unknown_error = "ERR unknown subcommand - try `JSON.DEBUG HELP`"
    if require_keyword(subcommand, b"MEMORY", b"HELP", error=unknown_error) == b"HELP":
        return [b"MEMORY <key> [path] - estimate the bytes that a value takes", b"HELP"]
    if key is None:
        raise make_arity_error("json.debug")
    document, path = get_document(session, key), parse_path(path_text)
    if document is None:
        return 0 if path.legacy else []
    sizes = [estimate_tree_size(serialize_json(value)) for value in find_values(document, path)]
    return require_first_value(sizes, path, int) if path.legacy else sizes
