"""Associate command handlers with the catalog's command specs.

    @command("GETRANGE", "SUBSTR")
    def getrange(session: Session, key: bytes, start: bytes, end: bytes) -> Reply: ...

A handler takes the session, followed by the arguments after the command's name and subcommand. It
returns a reply or raises CommandError. Dispatch checks the catalog's arity first. A request with
more arguments than the handler accepts is also an arity error.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.server.protocol.errors import CommandError, format_argument, make_arity_error
from keyrail.server.protocol.replies import Reply

Handler = Callable[..., Reply]
H = TypeVar("H", bound=Handler)

REGISTERED_HANDLERS: dict[str, Handler] = {}
"""The handlers of the modules imported so far. `factory.load_handlers` imports all of them."""
_UNLIMITED_ARGUMENTS = (1 << 30) - 1  # CPython compares larger integers more slowly
_CO_VARARGS = 0x04  # inspect.CO_VARARGS, without the cost of importing inspect


def command(*names: str) -> Callable[[H], H]:
    """Register the decorated function as the handler of the catalog commands `names`."""

    def register_handler(handler: H) -> H:
        for name in names:
            if name not in COMMAND_SPECS or name in REGISTERED_HANDLERS:
                raise ValueError(f"command {name} must be in the catalog and have only one handler")
            REGISTERED_HANDLERS[name] = handler
        return handler

    return register_handler


class CommandEntry:
    """A command's spec and handler, with one engine's statistics for it."""

    __slots__ = (
        "calls",
        "failed_calls",
        "handler",
        "hits",
        "max_arguments",
        "min_arguments",
        "misses",
        "name",
        "name_length",
        "readonly",
        "rejected_calls",
        "replies_immediately",
        "runs_script",
        "spec",
        "total_duration_ns",
    )

    def __init__(self, spec: CommandSpec, handler: Handler) -> None:
        self.spec = spec
        self.handler = handler
        self.name = spec.name.lower().replace(" ", "|")
        self.name_length = len(spec.name_parts)
        """How many arguments form the name: 2 for a subcommand, and otherwise 1."""
        self.readonly = "readonly" in spec.flags
        self.runs_script = spec.family == "scripting"
        self.replies_immediately = self.runs_script or not {"blocking", "noscript"} & spec.flags
        """Whether it neither blocks nor changes how the session's next requests are handled."""
        self.min_arguments = abs(spec.arity)
        code = handler.__code__
        if spec.arity > 0:
            self.max_arguments = spec.arity
        elif code.co_flags & _CO_VARARGS:
            self.max_arguments = _UNLIMITED_ARGUMENTS
        else:
            self.max_arguments = code.co_argcount - 1 + self.name_length
        self.reset_statistics()

    def check_arity(self, arguments: Sequence[bytes]) -> None:
        """Raise CommandError if the number of `arguments` violates the catalog's arity."""
        if len(arguments) < self.min_arguments or 0 < self.spec.arity < len(arguments):
            raise make_arity_error(self.name)

    def reset_statistics(self) -> None:
        self.calls = self.rejected_calls = self.failed_calls = 0
        self.total_duration_ns = self.hits = self.misses = 0


class CommandTable:
    """The commands that one engine supports."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self.entries = [
            CommandEntry(COMMAND_SPECS[name], handler) for name, handler in sorted(handlers.items())
        ]
        self.by_name_parts = {entry.spec.name_parts: entry for entry in self.entries}
        self.containers = {parts[0] for parts in self.by_name_parts if len(parts) > 1}
        """The names of the commands that have subcommands, such as b"CLIENT"."""
        self.by_name = {
            spelling: entry
            for entry in self.entries
            if (name := entry.spec.name_parts[0]) not in self.containers
            for spelling in (name, name.lower())
        }
        """The commands without subcommands, by upper-case and by lower-case name."""

    def add_unlisted_entry(self, entry: CommandEntry) -> None:
        """Add a command that is not in the catalog. COMMAND and INFO do not list it."""
        [name] = entry.spec.name_parts
        self.by_name[name] = self.by_name[name.lower()] = self.by_name_parts[name,] = entry

    def resolve_command(self, arguments: Sequence[bytes]) -> CommandEntry:
        """Return the command that the request `arguments` names, or raise CommandError."""
        if entry := self.by_name.get(arguments[0]):
            return entry
        name = arguments[0][:64].upper()
        if name in self.containers and len(arguments) > 1:
            if entry := self.by_name_parts.get((name, arguments[1][:64].upper())):
                return entry
            subcommand = format_argument(arguments[1])
            raise CommandError(f"ERR unknown subcommand '{subcommand}'. Try {name.decode()} HELP.")
        if entry := self.by_name_parts.get((name,)):
            return entry
        if name in self.containers:
            raise make_arity_error(name.decode().lower())
        raise _make_unknown_command_error(arguments)


def _make_unknown_command_error(arguments: Sequence[bytes]) -> CommandError:
    excerpt = ""
    for argument in arguments[1:50]:
        if len(excerpt) < 128:
            excerpt += f"'{format_argument(argument, 128 - len(excerpt))}' "
    name = format_argument(arguments[0])
    return CommandError(f"ERR unknown command '{name}', with args beginning with: {excerpt}")
