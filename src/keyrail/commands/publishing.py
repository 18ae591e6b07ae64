"""Publishing. A channel is named like a key, and a typed channel encodes its messages."""

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.command import Command
from keyrail.commands.base.key import KeyOf, T, get_key_codec


def publish(channel: KeyOf[T], message: T) -> Command[int]:
    """Publish `message`, and return the number of connections to that server that received it."""
    return Command(COMMAND_SPECS["PUBLISH"], (channel, get_key_codec(channel).encode(message)), int)


def spublish(channel: KeyOf[T], message: T) -> Command[int]:
    """Publish `message` to a sharded channel, which on a Cluster is local to one shard."""
    return Command(
        COMMAND_SPECS["SPUBLISH"], (channel, get_key_codec(channel).encode(message)), int
    )
