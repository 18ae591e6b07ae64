"""Clear the regions whose invalidations a server restart may have undone.

A server that restarts from a snapshot brings back entries that were invalidated after the snapshot
was taken. A restart closes every connection, so after each new connection to a node the cache reads
that node's INFO before it accepts a reply from it. If the node loaded its data from disk more
recently than a region's entries expire, the region's token is replaced. A marker key that contains
the node's run id tells the other processes that this has been done.

Django's entries have no token, and its sessions must survive. So in a region that was not cleared,
a loaded value is a miss if its timestamp is earlier than the restart.

A replica that was promoted received its data from a live primary, so a failover clears nothing.
"""

import logging
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any
from weakref import ref

from keyrail.cache.concurrency.synchronization import reset_after_fork
from keyrail.cache.envelope import get_timestamp_ms
from keyrail.cache.storage import writes
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import (
    ClientCore,
    ErrorValue,
    Node,
    TransportError,
    WaiterSet,
    make_timeout_error,
)
from keyrail.commands.base.command import Command
from keyrail.errors import Outcome, PolicyError

_RUN_ID_LENGTH = 16
_CANNOT_CLEAR = ErrorValue(
    PolicyError,
    Outcome.NOT_RUN,
    "the server restarted from a snapshot, and this client may not clear the restored entries",
)

logger = logging.getLogger("keyrail.cache")


class RestartDetector:
    def __init__(self) -> None:
        self.generation = 0
        """Increases after regions are cleared. A read that began before that is repeated."""
        self.restored_at = 0
        """When a node last loaded its data from disk, in milliseconds since the Unix epoch.

        INFO reports uptime in whole seconds, so this can be up to 2 seconds late.
        """
        self.cleared_tokens: set[str] = set()
        """The token keys of the regions that have been cleared since `restored_at`."""
        self._seen_run_ids: set[str] = set()
        self._lifetimes: dict[str, float] = {}
        """The longest lifetime of each region's entries, by the key of the region's token."""
        self.checked_hellos: dict[ref[Node], object] = {}
        """The `hello` of each node at its last check. A new connection replaces a node's `hello`.

        This is a plain dict because reads consult it, and a WeakKeyDictionary is slower.
        """
        self._confirmed_markers: set[str] = set()
        self._has_warned = False
        self.reset()
        reset_after_fork.add(self)

    def reset(self) -> None:
        self._checks_in_progress: dict[Node, WaiterSet] = {}

    def add_region(self, token_name: str, max_lifetime: float) -> None:
        if max_lifetime > self._lifetimes.get(token_name, 0.0):
            self._lifetimes[token_name] = max_lifetime
            self.checked_hellos = {}

    async def check_for_restart(self, client: ClientCore, node: Node, timeout: float) -> None:
        """Return once no entry that `node` restored is still valid. Raises TransportError.

        One caller checks the node, and concurrent callers wait for it.
        """
        checks, own_check = self._checks_in_progress, WaiterSet()
        deadline = monotonic() + 2 * timeout
        try:
            while self.checked_hellos.get(ref(node)) is not node.hello:
                if (active_check := checks.setdefault(node, own_check)) is own_check:
                    checked_hellos, hello = self.checked_hellos, node.hello
                    await self._check_node(client, node, timeout)
                    _discard_collected_nodes(checked_hellos)
                    checked_hellos[ref(node)] = hello
                    return
                if monotonic() >= deadline:
                    raise TransportError(
                        make_timeout_error("checking whether the server restarted")
                    )
                is_finished = partial(self._is_finished, node, active_check)
                await active_check.wait(client.runtime, is_finished, deadline)
        finally:
            if checks.get(node) is own_check:
                del checks[node]
                own_check.notify_all()

    def _is_finished(self, node: Node, check: WaiterSet) -> bool:
        return self._checks_in_progress.get(node) is not check

    async def _check_node(self, client: ClientCore, node: Node, timeout: float) -> None:
        fields = await node.query_info(monotonic() + timeout)
        if node.is_proxy or not {"run_id", "uptime_in_seconds"} <= fields.keys():
            self._log_warning_once(node)
        elif _may_have_loaded_snapshot(fields):
            uptime = int(fields["uptime_in_seconds"]) - 1
            run_id_prefix = fields["run_id"][:_RUN_ID_LENGTH]
            if run_id_prefix not in self._seen_run_ids:
                started_at = get_timestamp_ms() - 1000 * max(0, uptime)
                self.restored_at = max(self.restored_at, started_at)
                self.cleared_tokens = set()
                self._seen_run_ids.add(run_id_prefix)
            markers = {
                name: marker
                for name, lifetime in list(self._lifetimes.items())
                if uptime < lifetime
                and (marker := f"{name}:{run_id_prefix}") not in self._confirmed_markers
            }
            if markers:
                await self._clear_regions(client, markers, timeout)

    async def _clear_regions(
        self, client: ClientCore, markers: dict[str, str], timeout: float
    ) -> None:
        """Rotate the token of each region whose marker key is missing, and write the marker.

        `markers` maps the key name of each region's token to that of its marker.
        """
        read_commands = [
            Command(COMMAND_SPECS["MGET"], (marker,), list) for marker in markers.values()
        ]
        replies = await _execute_commands(client, read_commands, timeout)
        names = [name for name, reply in zip(markers, replies, strict=True) if reply[0] is None]
        if names and not client.guard.policy.allow_write:
            raise TransportError(_CANNOT_CLEAR)
        await _execute_commands(client, list(map(writes.build_token_rotation, names)), timeout)
        commands = [
            writes.build_replace(markers[name], b"1", self._lifetimes[name]) for name in names
        ]
        await _execute_commands(client, commands, timeout)
        self.generation += 1
        self.cleared_tokens.update(markers)
        self._confirmed_markers.update(markers.values())

    def _log_warning_once(self, node: Node) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The cache cannot read the run id of %s from INFO, so it cannot detect when the "
                "server restarts from an older snapshot. Allow INFO, or turn persistence off.",
                node.name,
            )


def _discard_collected_nodes(checked_hellos: dict[ref[Node], object]) -> None:
    for reference in list(checked_hellos):
        if reference() is None:
            checked_hellos.pop(reference, None)


def _may_have_loaded_snapshot(fields: dict[str, str]) -> bool:
    if fields.get("total_net_repl_input_bytes", "0") != "0":
        return False
    # Redis 6.2 does not report what it loaded. keyrail's own stores never lose a write.
    default = "0" if "keyrail_version" in fields else "unknown"
    return (
        fields.get("rdb_last_load_keys_loaded", default) != "0" or fields.get("aof_enabled") == "1"
    )


async def _execute_commands(
    client: ClientCore, commands: Sequence[Command[Any]], timeout: float
) -> list[Any]:
    for command in commands:
        # The replicas of a restarted primary are still resynchronizing.
        command.needs_confirmation = False
    calls = list(map(client.guard.prepare_call, commands))
    await client.router.send_calls(calls, False, timeout)
    for call in calls:
        if type(call.reply) is ErrorValue:
            raise TransportError(call.reply)
    return [call.reply for call in calls]
