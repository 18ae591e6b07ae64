"""COMMAND and the HELP subcommands, whose replies are built from the catalog."""

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.catalog.permissions import get_acl_categories, get_key_flags
from keyrail.server.algorithms import glob
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.modules import MODULE_OF_FAMILY
from keyrail.server.protocol.arguments import require_keyword
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError, format_argument
from keyrail.server.protocol.replies import Reply, SetReply

_FIRST_KEY_BY_FINDER = {"georadius": "1", "migrate": "3", "sort": "1"}


@command(
    *(
        f"{name} HELP"
        for name in (
            *(
                "ACL",
                "CLIENT",
                "COMMAND",
                "CONFIG",
                "FUNCTION",
                "LATENCY",
                "MEMORY",
                "MODULE",
                "PUBSUB",
            ),
            *("SCRIPT", "SLOWLOG", "XGROUP", "XINFO"),
        )
    )
)
def help_(session: Session) -> Reply:
    container = COMMAND_SPECS[session.engine.command.spec.name.split()[0]]
    heading = f"{container.name} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:"
    return [heading, *(spec.name.split()[1] for spec in _get_subcommands(session, container))]


@command("COMMAND", "COMMAND INFO")
def command_info(session: Session, *names: bytes) -> Reply:
    return [
        _describe_command(session, spec) if spec else None for spec in _select_specs(session, names)
    ]


@command("COMMAND DOCS")
def command_docs(session: Session, *names: bytes) -> Reply:
    return _build_command_docs(session, [spec for spec in _select_specs(session, names) if spec])


@command("COMMAND COUNT")
def command_count(session: Session) -> Reply:
    return len(_select_specs(session, ()))


@command("COMMAND LIST")
def command_list(session: Session, *arguments: bytes) -> Reply:
    specs = list(_get_specs_by_name(session).values())
    if arguments:
        if len(arguments) != 3 or arguments[0].upper() != b"FILTERBY":
            raise CommandError(SYNTAX_ERROR)
        filter_type = require_keyword(arguments[1], b"MODULE", b"ACLCAT", b"PATTERN")
        value = arguments[2].lower()
        if filter_type == b"PATTERN":
            specs = [spec for spec in specs if glob.compile_pattern(value)(_format_name(spec))]
        elif filter_type == b"MODULE":
            specs = [spec for spec in specs if MODULE_OF_FAMILY.get(spec.family) == arguments[2]]
        else:
            specs = [spec for spec in specs if format_argument(value) in get_acl_categories(spec)]
    return [_format_name(spec) for spec in specs]


@command("COMMAND GETKEYS")
def command_getkeys(session: Session, *arguments: bytes) -> Reply:
    return _find_keys(session, arguments)[1]


@command("COMMAND GETKEYSANDFLAGS")
def command_getkeysandflags(session: Session, *arguments: bytes) -> Reply:
    spec, keys = _find_keys(session, arguments)
    first_flags, later_flags = get_key_flags(spec, arguments)
    return [
        [key, SetReply((later_flags if index else first_flags).names)]
        for index, key in enumerate(keys)
    ]


def _find_keys(session: Session, arguments: tuple[bytes, ...]) -> tuple[CommandSpec, list[bytes]]:
    try:
        spec = session.engine.commands.resolve_command(list(arguments)).spec
    except CommandError:
        raise CommandError("ERR Invalid command specified") from None
    if not spec.keys:
        raise CommandError("ERR The command has no key arguments")
    if len(arguments) < abs(spec.arity) or 0 < spec.arity < len(arguments):
        raise CommandError("ERR Invalid number of arguments specified for command")
    keys = [arguments[index] for index in spec.keys.find_indexes(arguments)]
    if not keys and spec.family != "scripting":
        raise CommandError("ERR Invalid arguments specified for command")
    if spec.name == "SORT":
        del keys[1:-1]  # only the last STORE counts
    return spec, keys


def _format_name(spec: CommandSpec) -> bytes:
    return b"|".join(spec.name_parts).lower()


def _get_specs_by_name(session: Session) -> dict[bytes, CommandSpec]:
    table = session.engine.commands
    specs = [COMMAND_SPECS[name.decode()] for name in table.containers]
    specs += [entry.spec for entry in table.entries]
    return {_format_name(spec): spec for spec in specs}


def _select_specs(session: Session, names: tuple[bytes, ...]) -> list[CommandSpec | None]:
    specs = _get_specs_by_name(session)
    if names:
        return [specs.get(name.lower()) for name in names]
    return [spec for spec in specs.values() if len(spec.name_parts) == 1]


def _get_subcommands(session: Session, container: CommandSpec) -> list[CommandSpec]:
    if container.name_parts[0] not in session.engine.commands.containers:
        return []
    return [
        entry.spec
        for entry in session.engine.commands.entries
        if entry.spec.name_parts[:-1] == container.name_parts
    ]


def _describe_command(session: Session, spec: CommandSpec) -> Reply:
    is_sharded = spec.channels and spec.name.startswith(("SPUB", "SSUB", "SUNSUB"))
    fixed_keys, _, movable_keys = (spec.channels if is_sharded else spec.keys).text.partition(",")
    if fixed_keys in _FIRST_KEY_BY_FINDER:  # one key, and perhaps more in an option
        fixed_keys, movable_keys = _FIRST_KEY_BY_FINDER[fixed_keys], fixed_keys
    key_range = [int(number) for number in fixed_keys.split(":")] if fixed_keys[0].isdigit() else []
    first_key_index = last_key_index = key_step = 0
    if key_range:  # "first", "first:last" or "first:last:step"
        first_key_index = key_range[0]
        last_key_index = key_range[1] if len(key_range) > 1 else first_key_index
        key_step = key_range[2] if len(key_range) > 2 else 1
    flags = sorted(spec.flags)
    if spec.keys and (movable_keys or not key_range):
        flags.append("movablekeys")
    categories = SetReply(f"@{name}" for name in sorted(get_acl_categories(spec)))
    subcommands = [
        _describe_command(session, subcommand) for subcommand in _get_subcommands(session, spec)
    ]
    fields = (
        _format_name(spec),
        spec.arity,
        SetReply(flags),
        first_key_index,
        last_key_index,
        key_step,
    )
    return [*fields, categories, SetReply(), SetReply(), subcommands or SetReply()]


def _build_command_docs(session: Session, specs: list[CommandSpec]) -> Reply:
    documents: dict[bytes, dict[bytes, Reply]] = {}
    for spec in specs:
        fields = documents[_format_name(spec)] = {
            b"since": spec.since.encode(),
            b"group": spec.family.encode(),
        }
        if subcommands := _get_subcommands(session, spec):
            fields[b"subcommands"] = _build_command_docs(session, subcommands)
    return documents
