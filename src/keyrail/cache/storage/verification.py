"""Accept a read only from the current primary, and only if no restart has undone invalidations.

Under Sentinel a former primary keeps responding for seconds after a failover. A process that was
idle or suspended, or an event loop that was not running, has not learned of the failover yet. So a
reply is accepted only while the view of the sentinels is current, and is otherwise read again.
"""

from collections.abc import Sequence
from typing import Any
from weakref import ref

from keyrail.cache.storage.restarts import RestartDetector
from keyrail.client import (
    NOT_PRIMARY,
    Call,
    ClientCore,
    ErrorValue,
    Node,
    TransportError,
    fail_calls,
)

_MAX_READ_ATTEMPTS = 3


class ReadVerifier:
    """Verifies replies to reads, and repeats the reads that may be outdated.

    The parameter `generation` is always the value of `restarts.generation` before the calls were
    sent.
    """

    def __init__(self, client: ClientCore, restarts: RestartDetector) -> None:
        self.client = client
        self.restarts = restarts
        router, topology = client.router, client.router.settings.target.topology
        # The two lookups differ only under Sentinel, and the second saves a call on each hit.
        self._get_node = (
            router.get_current_node if topology == "sentinel" else router.get_known_node
        )
        self._is_standalone = topology == "standalone"
        self.verified_state: tuple[object, object] = (None, None)
        """`Node.latest_hello` and `restarts.checked_hellos` when a standalone server last passed.

        Until either changes, a thread's reads from that server need no `are_final`.
        """

    def are_final(self, calls: Sequence[Call[Any]], generation: int) -> bool:
        """Return whether all of `calls` succeeded, and no read among them needs `verify`."""
        restarts, verified_address = self.restarts, None
        for call in calls:
            if type(call.reply) is ErrorValue:
                return False
            if call.spec.is_write or call.address == verified_address:
                continue
            node = self._get_node(call)
            latest_hello, checked_hellos = Node.latest_hello, restarts.checked_hellos
            if (
                node is None
                or node.name != call.address
                or generation != restarts.generation
                or checked_hellos.get(ref(node)) is not node.hello
            ):
                return False
            verified_address = call.address
            if self._is_standalone:
                self.verified_state = latest_hello, checked_hellos
        return True

    async def verify(self, calls: Sequence[Call[Any]], generation: int, timeout: float) -> None:
        """Repeat the reads in `calls` whose replies may be outdated, within `timeout`.

        A read that cannot be verified fails.
        """
        for attempt in range(1, _MAX_READ_ATTEMPTS + 1):
            calls = [
                call for call in calls if not (call.spec.is_write or type(call.reply) is ErrorValue)
            ]
            if not calls or not (
                calls := await self._list_outdated_calls(calls, generation, timeout)
            ):
                return
            fail_calls(calls, NOT_PRIMARY)
            if attempt < _MAX_READ_ATTEMPTS:
                generation = self.restarts.generation
                await self.client.router.send_calls(calls, False, timeout)

    async def _list_outdated_calls(
        self, calls: Sequence[Call[Any]], generation: int, timeout: float
    ) -> Sequence[Call[Any]]:
        nodes = await self.client.router.get_current_nodes(timeout)
        nodes_by_address = {node.name: node for node in nodes}
        for address in {call.address for call in calls} & nodes_by_address.keys():
            try:
                await self.restarts.check_for_restart(
                    self.client, nodes_by_address[address], timeout
                )
            except TransportError as error:
                fail_calls([call for call in calls if call.address == address], error.value)
        was_cleared = generation != self.restarts.generation
        return [
            call
            for call in calls
            if type(call.reply) is not ErrorValue
            and (was_cleared or call.address not in nodes_by_address)
        ]
