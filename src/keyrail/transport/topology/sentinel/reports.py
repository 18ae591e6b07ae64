"""Parse one sentinel's report about a service, and combine the reports of several."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from keyrail.catalog import CommandSpec
from keyrail.errors import AuthError, ConfigError, Outcome
from keyrail.transport.call import build_internal_call
from keyrail.transport.connection.node import Node
from keyrail.transport.error_value import ErrorValue, TransportError
from keyrail.transport.replication.info import AttachedReplicas
from keyrail.transport.replication.replica_count import ReplicaStatus
from keyrail.transport.url import Address

# No data node knows this command, so the catalog, which is compared with one, leaves it out.
_SENTINEL = CommandSpec("sentinel", "SENTINEL -2 - read R3 none 2.8")
_SUBCOMMANDS = ("MASTER", "GET-MASTER-ADDR-BY-NAME", "REPLICAS", "SENTINELS")
_DOWN_FLAGS = frozenset({"s_down", "o_down", "disconnected"})
# A sentinel will not promote a replica that has not answered a PING for 5 s. One second less lets
# writes resume within 5 s; only a manual failover can choose the replica during that second.
_MAX_PING_SILENCE_MS = 4000
_CREDENTIALS_HINT = "; sentinels take the URL options sentinel_username and sentinel_password"


class SentinelEntry:
    """A sentinel's entry for a primary, a replica or another sentinel."""

    def __init__(self, pairs: list[bytes]) -> None:
        words = [word.decode(errors="replace") for word in pairs]
        self.fields = dict(zip(words[::2], words[1::2], strict=True))
        self.address = Address(self.fields["ip"], int(self.fields["port"]))
        self.flags = set(self.fields["flags"].split(","))
        self.is_up = not self.flags & _DOWN_FLAGS

    @property
    def priority(self) -> int:
        """The replica priority. The lowest is promoted first, except that 0 never is."""
        return int(self.fields["slave-priority"])

    @property
    def is_promotable(self) -> bool:
        return self.priority != 0

    @property
    def offset(self) -> int:
        return int(self.fields["slave-repl-offset"])

    @property
    def is_linked(self) -> bool:
        return self.fields["role-reported"] == "slave" and self.fields["master-link-status"] == "ok"

    def is_synced(
        self, non_primaries: Collection[Address], attached_replicas: AttachedReplicas
    ) -> bool:
        """Return whether this replica is synced with the primary, under any of its addresses."""
        fields = self.fields
        source = Address(fields["master-host"], int(fields["master-port"]))
        # A sentinel also disconnects from a hung replica, long before it declares it down. One
        # that has exited is told apart by having lost its connection to the primary too.
        is_running = self.is_up or (bool(attached_replicas.stalled) and "s_down" not in self.flags)
        return is_running and self.is_linked and source not in non_primaries


def _select_required_replicas(
    synced_replicas: list[SentinelEntry], attached_replicas: AttachedReplicas
) -> list[SentinelEntry]:
    """Return those of the `synced_replicas` in one sentinel's report that must confirm a write.

    A sentinel promotes by priority, then by offset. So a hung replica is left out only while a
    responsive one, which will have the higher offset, has the best priority.
    """
    max_offset = max(
        (
            candidate.offset
            for candidate in synced_replicas
            if candidate.address not in attached_replicas.stalled
        ),
        default=0,
    )
    responsive_replicas = [
        replica
        for replica in synced_replicas
        if int(replica.fields["last-ok-ping-reply"]) <= _MAX_PING_SILENCE_MS
        # A replica that answers sentinels may still be cut off from its primary.
        and not (replica.address in attached_replicas.stalled and replica.offset < max_offset)
    ]
    best_priority = min(
        (candidate.priority for candidate in synced_replicas if candidate.is_promotable), default=0
    )
    has_successor = any(candidate.priority == best_priority for candidate in responsive_replicas)
    return responsive_replicas if has_successor else synced_replicas


class SentinelReport(NamedTuple):
    source_address: Address
    primary: Address
    former_primary: Address | None
    """The primary that it has just replaced, if that failover has not ended."""
    epoch: int
    is_primary_reachable: bool
    """Whether this sentinel can reach the primary."""
    is_promoting: bool
    """Whether it is about to promote a replica, or has done so without confirmation yet."""
    replicas: list[SentinelEntry]
    unannounced_count: int
    """The number of promotable replicas that it does not list, due to `replica-announced no`."""
    peers: dict[str, Address]
    """The other sentinels, by id."""


async def query_sentinel(sentinel: Node, service: str, deadline: float) -> SentinelReport:
    """Return the report of `sentinel` about `service`. Raises TransportError."""
    try:
        calls = [build_internal_call(_SENTINEL, subcommand, service) for subcommand in _SUBCOMMANDS]
        entry, primary_address, replicas, peers = replies = await sentinel.query(calls, deadline)
    except TransportError as error:
        error_value = error.value
        hint = _CREDENTIALS_HINT if error_value.error_class is AuthError else ""
        reason = f"sentinel {sentinel.name}: {error_value.reason}{hint}"
        raise TransportError(
            ErrorValue(
                error_value.error_class, error_value.outcome, reason, error_value.is_transient
            )
        ) from None
    for refusal in replies:
        if type(refusal) is ErrorValue:
            raise TransportError(_make_config_error(sentinel, refusal))
    primary_entry = SentinelEntry(entry)
    primary = Address(primary_address[0].decode(), int(primary_address[1]))
    # The sentinel that leads a failover returns the new address well before it updates its entry.
    is_promoted = primary_entry.address != primary
    return SentinelReport(
        sentinel.address,
        primary,
        primary_entry.address if is_promoted else None,
        int(primary_entry.fields["config-epoch"]),
        is_primary_reachable=is_promoted or primary_entry.is_up,
        is_promoting="failover_in_progress" in primary_entry.flags and not is_promoted,
        replicas=[
            replica for replica in map(SentinelEntry, replicas) if replica.address != primary
        ],
        unannounced_count=int(primary_entry.fields["num-slaves"]) - len(replicas),
        peers={peer.fields["runid"]: peer.address for peer in map(SentinelEntry, peers)},
    )


def _make_config_error(sentinel: Node, refusal: ErrorValue) -> ErrorValue:
    if "No such master" in refusal.reason:
        reason = "does not monitor the service specified in the URL"
    elif "unknown command" in refusal.reason:
        reason = "is not a sentinel"
    else:
        reason = f"refused SENTINEL: {refusal.to_exception(None, '').reason}"
    return ErrorValue(ConfigError, Outcome.NOT_RUN, f"{sentinel.name} {reason}")


class Consensus:
    """The reports that name the most recently elected primary."""

    def __init__(self, reports: Sequence[SentinelReport]) -> None:
        self._all_reports = reports
        # One sentinel may have two addresses. It is identified by the set of peers that it lists.
        reports_by_epoch = sorted(reports, key=lambda report: report.epoch)
        reports = list({frozenset(report.peers): report for report in reports_by_epoch}.values())
        votes = Counter(report.primary for report in reports)
        latest_report = max(reports, key=lambda report: (report.epoch, votes[report.primary]))
        self.primary, self.epoch = latest_report.primary, latest_report.epoch
        self.reports = [report for report in reports if report.primary == self.primary]
        self.outdated_count = sum(
            report.epoch < self.epoch and report.primary != self.primary for report in reports
        )
        self.majority = (max(len(report.peers) for report in reports) + 1) // 2 + 1
        self.is_promoting = any(report.is_promoting for report in self.reports)
        self.replicas = [replica for report in self.reports for replica in report.replicas]
        unannounced_count = max(0, *(report.unannounced_count for report in self.reports))
        has_promotable_replica = unannounced_count or any(
            replica.is_promotable for replica in self.replicas
        )
        self.max_replica_count = (
            len({replica.address for replica in self.replicas}) + unannounced_count
            if has_promotable_replica
            else 0
        )

    def list_other_sentinels(self, seeds: Sequence[Address]) -> list[Address]:
        """Return the known sentinels that did not reply at one of the addresses `seeds`."""
        seed_reports = [report for report in self._all_reports if report.source_address in seeds]
        peers = {
            name: address for report in self._all_reports for name, address in report.peers.items()
        }
        return [
            address
            for name, address in peers.items()
            if all(name in report.peers for report in seed_reports)
        ]

    @property
    def has_majority(self) -> bool:
        # A sentinel that has not yet heard of this primary has at least elected no other.
        return (
            sum(report.is_primary_reachable for report in self.reports) + self.outdated_count
            >= self.majority
        )

    def build_replica_status(
        self, attached_replicas: AttachedReplicas, verify_primary: Callable[[], Awaitable[bool]]
    ) -> ReplicaStatus:
        """Return the status of the replicas. A replica counts if any sentinel would count it."""
        non_primaries = {replica.address for replica in self.replicas}
        non_primaries.update(
            report.former_primary for report in self.reports if report.former_primary
        )
        synced_addresses: set[Address] = set()
        for sentinel_report in self.reports:
            synced_replicas = [
                replica
                for replica in sentinel_report.replicas
                if replica.is_synced(non_primaries, attached_replicas)
                and replica.address not in attached_replicas.syncing
            ]
            synced_addresses.update(
                replica.address
                for replica in _select_required_replicas(synced_replicas, attached_replicas)
            )
        promotable_replicas = [replica for replica in self.replicas if replica.is_promotable]
        has_unlisted_replica = attached_replicas.live_count > len(
            {replica.address for replica in self.replicas}
        )
        return ReplicaStatus(
            # WAIT does not say who answered, so replicas that cannot be promoted must answer too.
            max(len(synced_addresses), attached_replicas.live_count)
            if promotable_replicas or has_unlisted_replica
            else 0,
            max_count=self.max_replica_count,
            is_unstable=any(
                replica.address not in synced_addresses and "s_down" not in replica.flags
                for replica in promotable_replicas
            ),
            replica_claims_primary=any(
                replica.is_up and replica.fields["role-reported"] == "master"
                for replica in promotable_replicas
            ),
            verify_primary=verify_primary,
        )
