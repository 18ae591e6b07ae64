"""Fetch one page of a scan, with a cursor that identifies the server process that issued it.

A server orders its keys and fields by a hash function that it seeds at startup. Its cursor is
therefore invalid on another server, and on the same server after a restart: continuing from it
would skip elements. The cursor that keyrail returns combines the node's cursor with a 32-bit
checksum of the server's run ID. If the checksum has changed, the scan restarts from the beginning.

The transport scans a Cluster, with a cursor that also tracks slot migrations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.client.core import ClientCore
from keyrail.commands.base.arguments import encode_options
from keyrail.commands.base.command import Command, R
from keyrail.commands.base.replies import parse_names
from keyrail.commands.base.scope import Scope, escape_glob
from keyrail.errors import ArgumentError
from keyrail.protocol.parse_hints import ParseHint, attach_parse_hint
from keyrail.transport import get_run_id_checksum

ScanCommandFactory = Callable[[int], Command[tuple[int, R]]]
"""Builds, from a node's cursor, the command that returns the next node cursor and a page."""

KeyPage = tuple[int, list[str]]
"""The next cursor and the keys of one page."""

_CHECKSUM_RANGE = 1 << 32


async def scan_keyspace(
    core: ClientCore, cursor: int, match: str | None, count: int, key_type: str | None
) -> KeyPage:
    """Return the next cursor and one page of the keys that the policy allows."""
    if not isinstance(cursor, int) or cursor < 0:
        actual_type = "a negative int" if isinstance(cursor, int) else type(cursor).__name__
        raise ArgumentError(f"cursor must be 0 or an int returned by scan, not {actual_type}")
    build_command = partial(_build_keyspace_scan, core.guard.scope, match, count, key_type)
    if core.router.settings.target.topology != "cluster":
        return await fetch_page(core, cursor, build_command)
    return await core.router.scan_cluster(
        cursor, lambda node_cursor: core.guard.prepare_call(build_command(node_cursor))
    )


async def build_scan_command(
    core: ClientCore, cursor: int, match: str | None, count: int, key_type: str | None
) -> Command[KeyPage] | None:
    """Return a single-command equivalent of `scan_keyspace`, for use in a transaction.

    Return None if the deployment has several primaries, which one command cannot scan.
    """
    node, *other_nodes = await core.get_primaries("SCAN")
    if other_nodes:
        return None
    run_id_checksum = await get_run_id_checksum(node, core.router.get_deadline())
    node_cursor = _decode_cursor(cursor, run_id_checksum)
    command = _build_keyspace_scan(core.guard.scope, match, count, key_type, node_cursor)

    def parse_reply(reply: list[Any]) -> KeyPage:
        next_node_cursor, keys = command.parse(reply)
        return _encode_cursor(next_node_cursor, run_id_checksum), keys

    return msgspec.structs.replace(command, parse=parse_reply)


async def fetch_page(
    core: ClientCore, cursor: int, build_command: ScanCommandFactory[R]
) -> tuple[int, R]:
    """Return the next cursor and one page of a collection or keyspace that is on one server."""
    node_cursor = cursor // _CHECKSUM_RANGE
    while True:
        call = core.guard.prepare_call(build_command(node_cursor))
        await core.router.send_call(call)
        next_node_cursor, page = call.result()
        if not (node_cursor or next_node_cursor):
            return 0, page
        node = core.router.find_node(call.address)
        run_id_checksum = await get_run_id_checksum(node, core.router.get_deadline()) if node else 0
        if not node_cursor or _decode_cursor(cursor, run_id_checksum):
            return _encode_cursor(next_node_cursor, run_id_checksum), page
        node_cursor = 0


def _encode_cursor(node_cursor: int, run_id_checksum: int) -> int:
    return node_cursor and node_cursor * _CHECKSUM_RANGE + run_id_checksum


def _decode_cursor(cursor: int, run_id_checksum: int) -> int:
    """Return the node cursor in `cursor`, or 0 if another server process issued it."""
    return cursor // _CHECKSUM_RANGE if cursor % _CHECKSUM_RANGE == run_id_checksum else 0


def _build_keyspace_scan(
    scope: Scope, match: str | None, count: int, key_type: str | None, node_cursor: int
) -> Command[KeyPage]:
    """Build a SCAN that returns the next node cursor and the keys that `scope` allows."""
    if not isinstance(match, str | None):
        raise ArgumentError(f"match must be text, not {type(match).__name__}")

    pattern = scope.build_pattern("*" if match is None else match)
    prefixes = scope.allowed_prefixes or ()
    if pattern.startswith(tuple(map(escape_glob, prefixes))):  # it matches only allowed keys
        prefixes = ()
    elif match is None and len(prefixes) == 1 and prefixes[0].startswith(scope.prefix):
        pattern, prefixes = escape_glob(prefixes[0]) + "*", ()

    def parse_reply(reply: list[Any]) -> KeyPage:
        keys = parse_names(reply[1])
        if prefixes:
            keys = [key for key in keys if key.startswith(prefixes)]
        prefix_length = len(scope.prefix)
        return int(reply[0]), [key[prefix_length:] for key in keys] if prefix_length else keys

    args = (node_cursor, *encode_options(match=pattern, count=count, type=key_type))
    return Command(
        COMMAND_SPECS["SCAN"], args, attach_parse_hint(parse_reply, ParseHint(text=True))
    )
