"""OpenTelemetry spans and metrics, following its semantic conventions for database clients.

Every attribute is a server address or comes from a fixed list, so none can contain a key or value.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from time import perf_counter
from typing import Any
from weakref import WeakSet

import msgspec

from keyrail import extras
from keyrail.catalog import COMMAND_SPECS
from keyrail.client import Call, LaneStats, Router, get_call_error, get_lane_stats
from keyrail.errors import Error, Outcome
from keyrail.version import VERSION

try:
    from opentelemetry import metrics, trace
except ImportError:
    raise ImportError(extras.get_install_hint("otel")) from None

Attributes = dict[str, str | int]
MetricReader = Callable[[LaneStats], dict[str | None, int]]
"""Returns one pool's values for a metric, keyed by connection state or by None."""

_DURATION_BUCKETS_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
_OUTCOMES_BY_SEVERITY = (Outcome.UNKNOWN, Outcome.RAN, Outcome.NOT_RUN)
# A script can return any text as an error code, including a stored value.
_KNOWN_ERROR_CODES = re.compile(
    "ASK|BUSY(GROUP|KEY)?|CLUSTERDOWN|CROSSSLOT|EXECABORT|LOADING|MASTERDOWN|MISCONF|MOVED"
    "|NO(AUTH|GROUP|PERM|REPLICAS|SCRIPT)|OOM|READONLY|TRYAGAIN|UNBLOCKED|WRONGTYPE"
)
_POOL_METRICS: dict[str, tuple[str, MetricReader]] = {
    "count": ("{connection}", lambda stats: {"used": stats.used, "idle": stats.idle}),
    "max": ("{connection}", lambda stats: {None: stats.limit}),
    "pending_requests": ("{request}", lambda stats: {None: stats.waiting}),
}


class Telemetry:
    """An observer that records spans and metrics. Pass it as `observer=` to any number of clients.

    Args:
        tracer_provider: The provider for spans. The default is the global one.
        meter_provider: The provider for metrics. The default is the global one.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("keyrail", VERSION, tracer_provider)
        meter = metrics.get_meter("keyrail", VERSION, meter_provider)
        self._duration_histogram = meter.create_histogram(
            "db.client.operation.duration",
            "s",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_SECONDS,
        )
        self._refusal_counter = meter.create_counter("keyrail.guard.refusals", "{command}")
        self._routers = _get_router_set(meter_provider)
        for name, (unit, read_metric) in _POOL_METRICS.items():
            callback = partial(_observe_pools, self._routers, read_metric)
            meter.create_observable_up_down_counter(
                f"db.client.connection.{name}", [callback], unit
            )

    def attach(self, router: Router) -> None:
        self._routers.add(router)

    def observe(self, router: Router, calls: Sequence[Call[Any]], atomic: bool) -> "_ActiveSpan":
        target, call_count = router.settings.target, len(calls)
        # The node is known before the call only for a standalone server.
        address = router.name if target.topology == "standalone" else None
        name, family = _describe_operation(calls, atomic)
        labels = _build_initial_labels(name, family, target.db, address)
        attributes = labels | {"db.operation.batch.size": call_count} if call_count > 1 else labels
        span = self._tracer.start_span(name, kind=trace.SpanKind.CLIENT, attributes=attributes)
        return _ActiveSpan(
            span, self._duration_histogram, labels, calls, router.name, perf_counter()
        )

    def record_refusal(self, error: Error) -> None:
        spec = COMMAND_SPECS.get(error.command or "")
        labels = (
            _build_labels(spec.name, spec.family) if spec else _build_labels("_OTHER", "_OTHER")
        )
        self._refusal_counter.add(1, labels | _build_error_labels(error.outcome, type(error)))


class _ActiveSpan(msgspec.Struct):
    """A started span. Leaving its `with` block ends it and records its duration."""

    span: trace.Span
    duration_histogram: metrics.Histogram
    labels: Attributes
    calls: Sequence[Call[Any]]
    target_name: str
    start_time: float

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        final_labels = (
            _build_error_labels(Outcome.UNKNOWN, exception_type)
            if exception_type
            else _build_outcome_labels(self.calls)
        )
        if "server.address" not in self.labels:
            final_labels |= _build_server_labels(self.calls[0].address or self.target_name)
        self.duration_histogram.record(perf_counter() - self.start_time, self.labels | final_labels)
        self.span.set_attributes(final_labels)
        if "error.type" in final_labels:
            self.span.set_status(trace.StatusCode.ERROR)
        self.span.end()


@lru_cache(maxsize=16)
def _get_router_set(provider: metrics.MeterProvider | None) -> WeakSet[Router]:
    """Return the set of routers that all observers with this `provider` share.

    A meter keeps only the first callback of an instrument, so that callback must see every client.
    """
    return WeakSet()


def _observe_pools(
    routers: WeakSet[Router], read_metric: MetricReader, _: metrics.CallbackOptions
) -> Iterable[metrics.Observation]:
    totals: Counter[tuple[str, str | None]] = Counter()
    for router in list(routers):
        for stats in () if router.closed else get_lane_stats(router):
            for state, value in read_metric(stats).items():
                totals[f"{stats.address}/{stats.lane}/{stats.access}", state] += value
    for (pool, state), value in totals.items():
        labels = {"db.client.connection.pool.name": pool}
        yield metrics.Observation(
            value, labels | ({"db.client.connection.state": state} if state else {})
        )


def _describe_operation(calls: Sequence[Call[Any]], atomic: bool) -> tuple[str, str]:
    """Return the operation name and the command family for the span of `calls`."""
    first_spec = calls[0].spec
    if len(calls) == 1 and not atomic:
        return first_spec.name, first_spec.family
    specs = {call.spec for call in calls}
    name = ("MULTI" if atomic else "PIPELINE") + f" {first_spec.name}" * (len(specs) == 1)
    return name, first_spec.family if all(
        spec.family == first_spec.family for spec in specs
    ) else "mixed"


def _build_labels(operation: str, family: str) -> Attributes:
    return {"db.system.name": "redis", "db.operation.name": operation, "keyrail.family": family}


@lru_cache(maxsize=1024)
def _build_initial_labels(operation: str, family: str, db: int, address: str | None) -> Attributes:
    """Return the attributes that are set when a span starts, and so are visible to a sampler."""
    server = _build_server_labels(address) if address else {}
    return _build_labels(operation, family) | {"db.namespace": str(db)} | server


def _build_outcome_labels(calls: Sequence[Call[Any]]) -> Attributes:
    errors = list(filter(None, map(get_call_error, calls)))
    if not errors:
        return {"keyrail.outcome": "ok"}
    worst_error = min(errors, key=lambda error: _OUTCOMES_BY_SEVERITY.index(error.outcome))
    labels = _build_error_labels(worst_error.outcome, worst_error.error_class)
    if worst_error.code:
        code = worst_error.code if _KNOWN_ERROR_CODES.fullmatch(worst_error.code) else "ERR"
        labels |= {"db.response.status_code": code, "error.type": code}
    return labels


def _build_error_labels(outcome: Outcome, error_class: type[BaseException]) -> Attributes:
    return {"keyrail.outcome": str(outcome), "error.type": error_class.__name__}


@lru_cache(maxsize=1024)
def _build_server_labels(address: str) -> Attributes:
    host, _, port = address.rpartition(":")
    if "://" in address or "," in address or not port.isdigit():
        return {"server.address": address}
    return {"server.address": host.strip("[]"), "server.port": int(port)}
