"""Load a function library, which is the only write among the admin commands."""

from keyrail.catalog import COMMAND_SPECS
from keyrail.client.core import ClientCore
from keyrail.commands.base.arguments import encode_flags
from keyrail.commands.base.command import Command


async def function_load(core: ClientCore, source: str, *, replace: bool = False) -> str:
    """Load a function library on every primary, and return its name. It needs a permit.

    If one primary fails, those that were loaded before it keep the library. Call this again with
    `replace=True`.
    """
    command = Command(
        COMMAND_SPECS["FUNCTION LOAD"], (*encode_flags(replace=replace), source), bytes.decode
    )
    core.guard.prepare_call(command)  # raises PolicyError before any connection is opened
    name = ""
    for node in await core.get_primaries(command.spec.name):
        call = core.guard.prepare_call(command)
        await core.router.send_to_node(node, [call])
        name = call.result()
    return name
