"""The requests of the clients whose current command waits for a load."""

from dataclasses import dataclass, field
from typing import TypeAlias

from keyrail.server.engine.session import Session
from keyrail.server.postgres.loading.scheduler import LoadScheduler
from keyrail.server.protocol.requests import ARGUMENT_OVERHEAD_BYTES, RequestParser

QueuedInput: TypeAlias = tuple[Session, RequestParser, list[list[bytes]], bytes]
"""The last item is input left unparsed: before AUTH, each request sets the limits for the next."""

_RESTARTABLE_FAMILIES = {
    *("string", "generic", "hash", "list", "set", "sorted-set", "stream"),
    *("bitmap", "hyperloglog", "geo", "json", "bloom"),
}
_UNRESTARTABLE_COMMANDS = {"json.mset", "migrate"}


def is_restartable(session: Session, is_lookup: bool) -> bool:
    """Return whether the command of `session` cannot have changed anything yet.

    These commands look up all their keys before their first change. Apart from stream commands,
    they also finish reading first. `is_lookup` is whether a lookup needs the load.
    """
    command = session.last_command
    return (
        command is not None
        and command.spec.family in _RESTARTABLE_FAMILIES
        and command.name not in _UNRESTARTABLE_COMMANDS
        and (is_lookup or command.readonly or command.spec.family != "stream")
        and not session.blocked_command
    )


@dataclass(slots=True)
class DeferredInput:
    """One client's unanswered input. The first request is the deferred command."""

    value_ids: list[int]
    """The values that the command has waited for. They stay loaded until it has finished."""
    inputs: list[QueuedInput] = field(default_factory=list)
    request_count: int = 0
    size: int = 0

    def append(self, queued_input: QueuedInput) -> None:
        self.inputs.append(queued_input)
        self.request_count += len(requests := queued_input[2])
        for arguments in requests:
            self.size += sum(map(len, arguments)) + ARGUMENT_OVERHEAD_BYTES * len(arguments)

    def get_first_request(self) -> list[bytes]:
        return self.inputs[0][2][0]

    def is_ready(self, scheduler: LoadScheduler) -> bool:
        return self.value_ids[-1] not in scheduler.loads
