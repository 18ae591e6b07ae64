"""Find the primary through the sentinels, and follow failovers.

All sentinels are queried concurrently, and the highest configuration epoch wins, so a lagging or
partitioned sentinel cannot send the client back to a former primary. Each new connection also
checks the server's own role. When the primary changes, the connections to the former one are
closed, because it would keep answering for seconds.
"""

import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from keyrail.errors import DeadlineExceeded
from keyrail.transport.call import Call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import NOT_PRIMARY, ErrorValue, TransportError
from keyrail.transport.refresher import STABLE_TTL_SECONDS, UNSTABLE_TTL_SECONDS, query_nodes
from keyrail.transport.replication.info import AttachedReplicas
from keyrail.transport.replication.replica_count import (
    ReplicaStatus,
    make_unverified_status,
    make_write_blocked_error,
)
from keyrail.transport.replication.write_confirmer import ReplicaWriteConfirmer
from keyrail.transport.runtime import Runtime
from keyrail.transport.settings import ConnectionSettings
from keyrail.transport.topology.dynamic import DynamicTopology
from keyrail.transport.topology.sentinel.announcements import listen_for_events
from keyrail.transport.topology.sentinel.reports import Consensus, query_sentinel
from keyrail.transport.url import Address

_FAILOVER_IN_PROGRESS = make_write_blocked_error("a failover is in progress")
_SENTINEL_TIMEOUT_REASON = "the timeout expired while waiting for a sentinel to reply"
_RESUBSCRIBE_SECONDS = 1.0
_QUORUM_TIMEOUT_SECONDS = 0.25  # for more sentinels, once one has replied


class SentinelTopology(DynamicTopology):
    """The topology of a Sentinel service.

    The base class holds the sentinels' nodes. Each new primary gets a new `Node`.
    """

    def __init__(self, settings: ConnectionSettings, runtime: Runtime) -> None:
        super().__init__(settings, runtime)
        self._service = settings.target.service
        self._sentinel_settings = _derive_sentinel_settings(settings)
        self._sentinels = list(settings.target.addresses)
        self._majority = len(self._sentinels) // 2 + 1
        self._primary: Node | None = None
        self._epoch = self._max_replica_count = 0
        self._replica_addresses: set[Address] = set()
        self._update_lock = threading.Lock()  # taken only in the background, and never over a wait
        self._next_subscribe_times: dict[Address, float] = {}
        """The earliest time at which to subscribe to each sentinel again."""

    def get_nodes(self) -> list[Node]:
        return [*filter(None, [self._primary]), *super().get_nodes()]

    def get_known_node(self, call: Call[Any]) -> Node | None:
        self.refresher.refresh_if_due()
        return self._primary

    async def get_primaries(self, deadline: float) -> list[Node]:
        self._require_open()
        self.refresher.refresh_if_due()
        while (primary := self._primary) is None:
            try:
                await self.refresher.wait_until_current(deadline)
            except TransportError as error:
                if (error_value := error.value).error_class is not DeadlineExceeded:
                    raise
                raise TransportError(
                    ErrorValue(
                        error_value.error_class,
                        error_value.outcome,
                        _SENTINEL_TIMEOUT_REASON,
                        error_value.is_transient,
                    )
                ) from None
        return [primary]

    async def list_replicas(
        self, primary: Node, primary_info: dict[str, str], deadline: float
    ) -> list[Address]:
        return list(self._replica_addresses)

    async def list_all_replicas(
        self, primaries: list[Node], deadline: float
    ) -> list[Address] | None:
        return [replica.address for replica in (await self.query_sentinels()).replicas]

    def get_current_node(self, call: Call[Any]) -> Node | None:
        return self._primary if self.refresher.refresh_if_due() else None

    async def get_current_nodes(self, deadline: float) -> list[Node]:
        # While no sentinel answers, the last known primary is the best information there is.
        if self.refresher.error is None:
            with suppress(TransportError):
                await self.refresher.wait_until_current(deadline)
        self.refresher.refresh_if_due()
        return list(filter(None, [self._primary]))

    async def query_sentinels(self, limit_wait: bool = False) -> Consensus:
        """Query the sentinels and apply their reports. Raises TransportError if none replies.

        With `limit_wait`, a majority is awaited only briefly after the first reply.
        """
        deadline = monotonic() + self.settings.timeout / (2 if self._primary else 1)
        query = partial(query_sentinel, service=self._service, deadline=deadline)
        sentinels = [self.get_node(address) for address in self._sentinels]
        quorum_timeout = (
            min(_QUORUM_TIMEOUT_SECONDS, self.settings.timeout / 8) if limit_wait else inf
        )
        query_results = await query_nodes(
            self.runtime, sentinels, query, self._majority, deadline, quorum_timeout
        )
        if not query_results.results:
            raise TransportError(query_results.error)
        consensus = Consensus(query_results.results)
        with self._update_lock:
            self._apply_consensus(consensus)
        return consensus

    async def _refresh_state(self) -> float:
        is_first_refresh = self._primary is None
        consensus = await self.query_sentinels(limit_wait=is_first_refresh)
        return (
            UNSTABLE_TTL_SECONDS
            if is_first_refresh and len(consensus.reports) < consensus.majority
            else STABLE_TTL_SECONDS
        )

    def _create_node(self, address: Address) -> Node:
        return Node(address, self._sentinel_settings, self.runtime)

    def _apply_consensus(self, consensus: Consensus) -> None:
        self._majority = consensus.majority
        seeds = self.settings.target.addresses
        self._sentinels = list(dict.fromkeys([*seeds, *consensus.list_other_sentinels(seeds)]))
        self._retain_nodes(self._sentinels)
        now = monotonic()
        for address in self._sentinels:
            if self._next_subscribe_times.get(address, 0) <= now and not self.closed:
                self._next_subscribe_times[address] = inf
                self.runtime.spawn(partial(self._listen_to_sentinel, address))
        # Epochs start again when a deployment is rebuilt, and then most sentinels will say so.
        if consensus.epoch >= self._epoch or len(consensus.reports) >= consensus.majority:
            self._epoch, self._max_replica_count = consensus.epoch, consensus.max_replica_count
            self._replica_addresses = {
                replica.address
                for replica in consensus.replicas
                if replica.is_up and replica.is_linked
            }
            if self._primary is None or self._primary.address != consensus.primary:
                self._set_primary(consensus.primary)

    def _set_primary(self, address: Address) -> None:
        node = Node(address, self.settings, self.runtime, must_be_primary=True)
        if self.settings.confirm_writes:
            node.write_confirmer = ReplicaWriteConfirmer(
                node, partial(self._get_replica_status, node)
            )
        former_primary, self._primary = self._primary, node
        if self.closed:
            node.close()
        if former_primary is not None:
            former_primary.retire()

    async def _get_replica_status(
        self, node: Node, attached_replicas: AttachedReplicas
    ) -> ReplicaStatus:
        consensus = await self._query_consensus(node, limit_wait=True)
        if consensus is None:
            return make_unverified_status(attached_replicas.live_count, self._max_replica_count)

        async def verify_primary() -> bool:
            """Return whether a majority of sentinels agrees. Only here is a majority required."""
            full_consensus = (
                consensus if consensus.has_majority else await self._query_consensus(node)
            )
            if full_consensus is None or not full_consensus.has_majority:
                return False
            full_status = full_consensus.build_replica_status(attached_replicas, verify_primary)
            return (full_status.synced_count, full_status.replica_claims_primary) == (
                status.synced_count,
                status.replica_claims_primary,
            )

        status = consensus.build_replica_status(attached_replicas, verify_primary)
        return status

    async def _query_consensus(self, node: Node, limit_wait: bool = False) -> Consensus | None:
        """Return the consensus if it names `node` as the primary, otherwise None.

        Raises TransportError if writes must not be sent.
        """
        try:
            consensus = await self.query_sentinels(limit_wait)
        except TransportError:
            consensus = None
        if node is not self._primary:
            raise TransportError(NOT_PRIMARY)
        if consensus is None:
            return None
        if consensus.primary != node.address:  # the first to reply may be outdated
            return await self._query_consensus(node) if limit_wait else None
        if consensus.is_promoting:
            raise TransportError(_FAILOVER_IN_PROGRESS)
        return consensus

    async def _listen_to_sentinel(self, address: Address) -> None:
        try:
            await listen_for_events(
                self.get_node(address), self._service, self.settings.timeout, self._handle_event
            )
        finally:
            self._next_subscribe_times[address] = monotonic() + _RESUBSCRIBE_SECONDS

    def _handle_event(self) -> None:
        if (primary := self._primary) is not None and primary.write_confirmer is not None:
            primary.write_confirmer.invalidate()
        self.request_refresh()


def _derive_sentinel_settings(settings: ConnectionSettings) -> ConnectionSettings:
    options = settings.target.options
    target = replace(
        settings.target,
        db=0,
        username=options.get("sentinel_username", ""),
        password=options.get("sentinel_password", ""),
        options=options | {"protocol": "2"},
    )
    return replace(settings, target=target, providers={}, tls=settings.sentinel_tls)
