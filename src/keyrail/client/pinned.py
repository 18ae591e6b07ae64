"""Direct the admin commands to one primary, since each primary has its own diagnostics."""

from keyrail.client.core import ClientCore
from keyrail.commands.base.command import Command, R
from keyrail.errors import ConnectionFailed, Outcome
from keyrail.transport import Node, run_sync


class PinnedCore(ClientCore):
    """A view of `parent` that sends commands without keys to the primary at `address`."""

    def __init__(self, parent: ClientCore, address: str) -> None:
        super().__init__(
            parent.guard,
            parent.router.settings,
            asynchronous=parent.asynchronous,
            observer=parent.observer,
            parent=parent,
        )
        self._address = address

    async def get_primaries(self, command_name: str) -> list[Node]:
        primaries = await super().get_primaries(command_name)
        if nodes := [node for node in primaries if node.name == self._address]:
            return nodes
        reason = "this node is no longer a primary"
        raise ConnectionFailed(
            reason, outcome=Outcome.NOT_RUN, command=command_name, address=self._address
        )

    async def run(self, command: Command[R], timeout: float = 0.0) -> R:
        if command.spec.keys:  # only the node that owns the key can answer
            return await super().run(command, timeout)
        call = self.guard.prepare_call(command)
        await self.router.send_to_node((await self.get_primaries(command.spec.name))[0], [call])
        return call.result()

    def run_blocking(self, command: Command[R], timeout: float = 0.0) -> R:
        return run_sync(self.run(command, timeout))


async def create_pinned_cores(core: ClientCore) -> dict[str, ClientCore]:
    """Return a `PinnedCore` for each primary, keyed by address."""
    return {node.name: PinnedCore(core, node.name) for node in await core.get_primaries("INFO")}
