"""Commands that test the connection."""

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command
from keyrail.commands.base.replies import parse_ok


def ping() -> Command[bool]:
    """Return True when the server replies."""
    return Command(COMMAND_SPECS["PING"], (), parse_ok)


def echo(text: str) -> Command[str]:
    """Send `text` to the server and return the reply, which is the same text."""
    return Command(COMMAND_SPECS["ECHO"], (text,), bytes.decode)
