"""Key and channel diagnostics, restricted to the namespace and the allowed prefixes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from keyrail.catalog import COMMAND_SPECS, CommandSpec
from keyrail.commands.admin.parsing import R, decode_strings, parse_fields, parse_record
from keyrail.commands.admin.records import ConsumerInfo, GroupInfo, StreamInfo
from keyrail.commands.base.arguments import encode_options
from keyrail.commands.base.command import Command, build_scoped_command
from keyrail.commands.base.key import AnyKey
from keyrail.commands.base.replies import iterate_pairs, parse_optional_int
from keyrail.commands.base.scope import Scope, decode_name


def memory_usage(key: AnyKey, samples: int | None = None) -> Command[int | None]:
    """Return the approximate size of `key` in bytes, or None if it does not exist."""
    args = (key, *encode_options(samples=samples))
    return Command(COMMAND_SPECS["MEMORY USAGE"], args, parse_optional_int)


def object_encoding(key: AnyKey) -> Command[str | None]:
    """Return the internal encoding of the value, such as "listpack", or None if there is none."""
    return Command(COMMAND_SPECS["OBJECT ENCODING"], (key,), decode_strings)


def object_freq(key: AnyKey) -> Command[int | None]:
    """Return the key's access counter. The server keeps one only under an LFU eviction policy."""
    return Command(COMMAND_SPECS["OBJECT FREQ"], (key,), parse_optional_int)


def object_idletime(key: AnyKey) -> Command[int | None]:
    """Return the number of seconds since the key was last accessed."""
    return Command(COMMAND_SPECS["OBJECT IDLETIME"], (key,), parse_optional_int)


def object_refcount(key: AnyKey) -> Command[int | None]:
    """Return the server's reference count for the value."""
    return Command(COMMAND_SPECS["OBJECT REFCOUNT"], (key,), parse_optional_int)


def xinfo_stream(key: AnyKey) -> Command[StreamInfo]:
    """Return the stream's length and IDs, without its entries."""
    return Command(
        COMMAND_SPECS["XINFO STREAM"], (key,), lambda reply: parse_record(StreamInfo, reply)
    )


def xinfo_groups(key: AnyKey) -> Command[list[GroupInfo]]:
    """Return the stream's consumer groups."""
    return Command(COMMAND_SPECS["XINFO GROUPS"], (key,), partial(_parse_named_records, GroupInfo))


def xinfo_consumers(key: AnyKey, groupname: str) -> Command[list[ConsumerInfo]]:
    """Return the consumers of the group `groupname`."""
    parse = partial(_parse_named_records, ConsumerInfo)
    return Command(COMMAND_SPECS["XINFO CONSUMERS"], (key, groupname), parse)


def _parse_named_records(record_type: type[R], reply: list[Any]) -> list[R]:
    """Parse records, decoding each `name` like a key name so that stream operations accept it."""
    return [
        parse_record(record_type, item, name=decode_name(parse_fields(item)["name"]))
        for item in reply
    ]


def pubsub_channels(pattern: str = "*") -> Command[list[str]]:
    """Return the sorted names of the channels that match `pattern` and have subscribers."""
    return _build_channels_command(COMMAND_SPECS["PUBSUB CHANNELS"], pattern)


def pubsub_shardchannels(pattern: str = "*") -> Command[list[str]]:
    """Return the sorted names of the sharded channels that match `pattern` and have subscribers."""
    return _build_channels_command(COMMAND_SPECS["PUBSUB SHARDCHANNELS"], pattern)


def _build_channels_command(spec: CommandSpec, pattern: str) -> Command[list[str]]:
    def bind_scope(scope: Scope) -> Command[list[str]]:
        def parse_channel_names(reply: list[bytes]) -> list[str]:
            return sorted(
                scope.strip_namespace(name)
                for name in reply
                if scope.allows_name(decode_name(name))
            )

        return Command(spec, (scope.build_pattern(pattern),), parse_channel_names)

    return build_scoped_command(spec, bind_scope)


def pubsub_numsub(*channels: AnyKey) -> Command[dict[str, int]]:
    """Return the subscriber count of each channel."""
    return _build_numsub_command(COMMAND_SPECS["PUBSUB NUMSUB"], channels)


def pubsub_shardnumsub(*channels: AnyKey) -> Command[dict[str, int]]:
    """Return the subscriber count of each sharded channel."""
    return _build_numsub_command(COMMAND_SPECS["PUBSUB SHARDNUMSUB"], channels)


def _build_numsub_command(spec: CommandSpec, channels: Sequence[AnyKey]) -> Command[dict[str, int]]:
    def bind_scope(scope: Scope) -> Command[dict[str, int]]:
        def parse_subscriber_counts(reply: Any) -> dict[str, int]:
            return {scope.strip_namespace(name): count for name, count in iterate_pairs(reply)}

        return Command(spec, channels, parse_subscriber_counts)

    return build_scoped_command(spec, bind_scope)


def pubsub_numpat() -> Command[int]:
    """Return the number of subscribed patterns, across all namespaces."""
    return Command(COMMAND_SPECS["PUBSUB NUMPAT"], (), int)
