"""Convert the engine's statistics to Prometheus metrics.

The engine is not thread-safe, so a scrape asks the server's event loop to read it, and waits
briefly. If the loop is blocked, the scrape returns the previous reading of the same server, and
`keyrail_statistics_age_seconds` shows how old it is. Commands do no extra work for metrics: the
values are those of INFO.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.registry import Collector

from keyrail.server.commands.info import collect_info_fields
from keyrail.server.engine.engine import Engine
from keyrail.server.engine.stats import COMMIT_BUCKET_SECONDS, DENIAL_FIELD_BY_REASON
from keyrail.server.frontends.tcp_server import ServerState, TcpServer
from keyrail.version import VERSION

READ_TIMEOUT_SECONDS = 1.0

# By INFO field: the name after "keyrail_", which ends with "_total" for a counter, and the help.
_METRIC_BY_INFO_FIELD = {
    "connected_clients": ("connected_clients", "Open client connections."),
    "blocked_clients": ("blocked_clients", "Clients that wait in a blocking command."),
    "pubsub_clients": ("subscribed_clients", "Clients that have a subscription."),
    "maxclients": ("max_clients", "The limit on client connections."),
    "total_connections_received": ("connections_total", "Accepted connections."),
    "rejected_connections": ("rejected_connections_total", "Connections refused at maxclients."),
    "evicted_clients": ("evicted_clients_total", "Clients closed because of their unread output."),
    "total_net_input_bytes": ("received_bytes_total", "Bytes read from clients."),
    "total_net_output_bytes": ("sent_bytes_total", "Bytes of replies and messages to clients."),
    "used_memory": ("memory_used_bytes", "The estimated size of loaded data and unread output."),
    "used_memory_dataset": ("memory_dataset_bytes", "The estimated size of loaded data."),
    "maxmemory": ("memory_max_bytes", "The limit on the size of loaded data, or 0."),
    "keyspace_hits": ("keyspace_hits_total", "Reads of keys that exist."),
    "keyspace_misses": ("keyspace_misses_total", "Reads of keys that do not exist."),
    "expired_keys": ("expired_keys_total", "Keys removed at the end of their TTL."),
    "evicted_keys": ("evicted_keys_total", "Keys removed at the memory limit."),
    "total_error_replies": ("error_replies_total", "Error replies."),
    "keyrail_loads": ("store_loads_total", "Queries that loaded values from PostgreSQL."),
    "rdb_last_save_time": ("snapshot_timestamp_seconds", "When the last snapshot was saved."),
    "rdb_changes_since_last_save": ("snapshot_unsaved_changes", "Changes since the last snapshot."),
}
_ROLE_BY_STATE = {"ready": "owner", "busy": "owner"}
_ROLES = ("owner", "standby", "loading", "disconnected", "stopping")


class ServerCollector(Collector):
    def __init__(self, get_server: Callable[[], TcpServer | None]) -> None:
        self._get_server = get_server
        self._lock = threading.Lock()
        # The keys are weak, so that a former role's data can be freed.
        self._readers = weakref.WeakKeyDictionary[TcpServer, _EngineReader]()

    def get_state(self) -> ServerState:
        server = self._get_server()
        return "loading" if server is None else server.get_state()

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("keyrail_build", "The version of keyrail.", {"version": VERSION})
        state = self.get_state()
        yield GaugeMetricFamily("keyrail_ready", "1 if /ready passes.", int(state == "ready"))
        roles = GaugeMetricFamily("keyrail_role", "1 for the current role.", labels=["role"])
        for role in _ROLES:
            roles.add_metric([role], int(role == _ROLE_BY_STATE.get(state, state)))
        yield roles
        if (server := self._get_server()) is not None and server.loop.is_running():
            with self._lock:
                reader = self._readers.setdefault(server, _EngineReader())
            yield from reader.read_metrics(server)


class _EngineReader:
    """Reads one server's engine on its event loop, with at most one read scheduled."""

    def __init__(self) -> None:
        self._metrics: list[Metric] = []
        self._read_at = time.monotonic()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._lock = threading.Lock()

    def read_metrics(self, server: TcpServer) -> list[Metric]:
        with self._lock, contextlib.suppress(RuntimeError):  # the loop closes when a role ends
            if self._is_idle.is_set():
                self._is_idle.clear()
                server.loop.call_soon_threadsafe(self._read_engine, server.engine)
        self._is_idle.wait(READ_TIMEOUT_SECONDS)
        age = GaugeMetricFamily(
            "keyrail_statistics_age_seconds",
            "The age of the other statistics, which grows while the server is blocked.",
            time.monotonic() - self._read_at,
        )
        return [age, *self._metrics]

    def _read_engine(self, engine: Engine) -> None:
        try:
            self._metrics = [
                *_build_info_metrics(engine),
                *_build_command_metrics(engine),
                *_build_keyspace_metrics(engine),
                *([_build_commit_histogram(engine)] if engine.store else []),
            ]
            self._read_at = time.monotonic()
        finally:
            self._is_idle.set()


def _build_info_metrics(engine: Engine) -> Iterator[Metric]:
    fields = collect_info_fields(engine, "Server", "Clients", "Memory", "Persistence", "Stats")
    for field, (name, description) in _METRIC_BY_INFO_FIELD.items():
        if isinstance(value := fields.get(field), int):
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"keyrail_{name}", description, value)
    denials = CounterMetricFamily(
        "keyrail_acl_denials_total",
        "Failed authentications and denied requests.",
        labels=["reason"],
    )
    for reason, field in DENIAL_FIELD_BY_REASON.items():
        denials.add_metric([reason], getattr(engine.stats, field))
    yield denials


def _build_command_metrics(engine: Engine) -> Iterator[Metric]:
    entries = [entry for entry in engine.commands.entries if entry.calls or entry.rejected_calls]
    for name, description, attribute, scale in (
        ("commands_total", "Commands that ran.", "calls", 1),
        ("commands_failed_total", "Commands that ran and returned an error.", "failed_calls", 1),
        ("commands_rejected_total", "Commands refused before they ran.", "rejected_calls", 1),
        ("commands_duration_seconds_total", "Time spent in commands.", "total_duration_ns", 1e9),
    ):
        family = CounterMetricFamily(f"keyrail_{name}", description, labels=["command"])
        for entry in entries:
            family.add_metric([entry.name], getattr(entry, attribute) / scale)
        yield family


def _build_keyspace_metrics(engine: Engine) -> Iterator[Metric]:
    keys = GaugeMetricFamily("keyrail_keys", "Keys in a database.", labels=["db"])
    expiring_keys = GaugeMetricFamily("keyrail_expiring_keys", "Keys with a TTL.", labels=["db"])
    for db in engine.databases:
        if db.data or db.index == 0:
            keys.add_metric([str(db.index)], len(db.data))
            expiring_keys.add_metric([str(db.index)], len(db.expires))
    yield from (keys, expiring_keys)


def _build_commit_histogram(engine: Engine) -> Metric:
    bounds = [*map(str, COMMIT_BUCKET_SECONDS), "+Inf"]
    cumulative_counts = itertools.accumulate(engine.stats.commits.counts)
    return HistogramMetricFamily(
        "keyrail_commit_latency_seconds",
        "The wait for each PostgreSQL commit.",
        list(zip(bounds, cumulative_counts, strict=True)),
        engine.stats.commits.total_seconds,
    )
