import asyncio
import subprocess
import sys
from unittest.mock import Mock

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import keyrail
from keyrail.integrations.otel import Telemetry

SECRET = "HUNTER" + "2"


class Collector:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def create_observer(self):
        return Telemetry(self.tracer_provider, self._meter_provider)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def get_data_points(self, name):
        (scope,) = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric for metric in scope.metrics if metric.name == name).data.data_points

    def dump_json(self):
        return "".join(
            record.to_json() for record in (*self.spans, self._reader.get_metrics_data())
        )


@pytest.fixture
def collector():
    return Collector()


def test_call_records_one_span_and_one_duration(connect, proxy, collector):
    db = connect(proxy.url + "/3", observer=collector.create_observer())
    db.get("k"), db.get("k")
    expected = {
        "db.system.name": "redis",
        "db.operation.name": "GET",
        "db.namespace": "3",
        "server.address": "127.0.0.1",
        "server.port": proxy.port,
        "keyrail.family": "string",
        "keyrail.outcome": "ok",
    }
    span_summaries = [(span.name, span.kind, dict(span.attributes)) for span in collector.spans]
    assert span_summaries == [("GET", SpanKind.CLIENT, expected)] * 2
    (point,) = collector.get_data_points("db.client.operation.duration")
    assert (point.count, point.attributes, point.sum > 0) == (2, expected, True)


def test_batches_transactions_and_scans_each_record_a_span(connect, url, collector):
    db = connect(url, observer=collector.create_observer())
    with db.batch():
        pass
    with db.batch() as batch:
        batch.get("a"), batch.get("b")
    with db.transaction() as transaction:
        transaction.get("a"), transaction.llen("b"), transaction.get("c")
    with db.transaction(watch="a") as transaction:
        transaction.incr("a")
    db.with_permit(keyrail.permit(reason="test", ttl=60, max_reply_bytes=2**30)).scan()
    assert [
        (
            span.name,
            span.attributes["keyrail.family"],
            span.attributes.get("db.operation.batch.size"),
        )
        for span in collector.spans
    ] == [
        ("PIPELINE GET", "string", 2),
        ("MULTI", "mixed", 3),
        ("MULTI INCR", "string", None),
        ("SCAN", "generic", None),
    ]


def test_error_spans_have_an_outcome_and_no_key_or_value(connect, proxy, collector):
    db = connect(proxy.url, namespace=SECRET, observer=collector.create_observer())
    db.set(SECRET, SECRET)
    pytest.raises(keyrail.ServerError, db.llen, SECRET)
    pytest.raises(
        keyrail.ServerError, db.eval, "return redis.error_reply(ARGV[1])", 0, SECRET + " x"
    )
    with pytest.raises(keyrail.ConflictError), db.transaction(watch=SECRET):
        db.delete(SECRET)
    proxy.on_reply = lambda _: None
    pytest.raises(keyrail.ConnectionFailed, db.incr, SECRET)
    pytest.raises(keyrail.PolicyError, db.raw, "SMEMBERS", SECRET)
    assert [
        (span.attributes["error.type"], span.attributes["keyrail.outcome"])
        for span in collector.spans
        if span.status.status_code is StatusCode.ERROR
    ] == [
        ("WRONGTYPE", "ran"),
        ("ERR", "ran"),
        ("ConflictError", "not_run"),
        ("ConnectionFailed", "unknown"),
    ]
    (refusals,) = collector.get_data_points("keyrail.guard.refusals")
    assert (refusals.value, refusals.attributes["db.operation.name"]) == (1, "SMEMBERS")
    assert SECRET not in collector.dump_json()


def test_a_reply_that_cannot_be_decoded_fails_its_span(connect, url, collector):
    db = connect(url, observer=collector.create_observer())
    db.set("k", SECRET)
    number = keyrail.typed("k", int)
    pytest.raises(keyrail.DecodeError, db.get, number)
    for block in (db.batch(), db.transaction(), db.transaction(watch="k")):
        with block as batch:
            valid_result, invalid_result = batch.get("k"), batch.get(number)
        assert valid_result.result() == SECRET
        pytest.raises(keyrail.DecodeError, invalid_result.result)
    assert [
        (span.status.status_code, span.attributes["error.type"], span.attributes["keyrail.outcome"])
        for span in collector.spans[1:]
    ] == [(StatusCode.ERROR, "DecodeError", "ran")] * 4
    assert SECRET not in collector.dump_json()


def test_an_observed_reply_is_decoded_once(connect, url, collector):
    db, decoded_values = connect(url, observer=collector.create_observer()), []
    db.set("k", "v")
    key = keyrail.typed("k", keyrail.Codec(bytes, lambda raw: decoded_values.append(raw) or [raw]))
    assert (db.get(key), decoded_values) == ([b"v"], [b"v"])


def test_sampler_receives_the_server_address(connect, proxy, collector):
    sampler = collector.tracer_provider.sampler = Mock(wraps=collector.tracer_provider.sampler)
    connect(proxy.url, observer=collector.create_observer()).get("k")
    sampled_attributes = sampler.should_sample.call_args.args[4]
    assert (sampled_attributes["server.address"], sampled_attributes["server.port"]) == (
        "127.0.0.1",
        proxy.port,
    )


async def test_cancelled_call_ends_its_child_span_with_unknown_outcome(proxy, collector):
    async with keyrail.connect_async(proxy.url, observer=collector.create_observer()) as db:
        tracer = collector.tracer_provider.get_tracer("app")
        with tracer.start_as_current_span("request") as request, pytest.raises(TimeoutError):
            await asyncio.wait_for(db.blpop("k", 30), 0.05)
    span = collector.spans[0]
    assert (span.parent, span.attributes["keyrail.outcome"]) == (request.context, "unknown")


def test_pool_metrics_are_summed_over_clients(connect, proxy, collector):
    first_db, second_db = (
        connect(proxy.url, observer=collector.create_observer()) for _ in range(2)
    )
    pool = {"db.client.connection.pool.name": f"127.0.0.1:{proxy.port}/transaction/ordinary"}
    with first_db.transaction(watch="k"), second_db.transaction(watch="k"):
        counts = [
            (point.attributes, point.value)
            for point in collector.get_data_points("db.client.connection.count")
        ]
    state = "db.client.connection.state"
    assert counts == [(pool | {state: "used"}, 2), (pool | {state: "idle"}, 0)]
    assert [point.value for point in collector.get_data_points("db.client.connection.max")] == [128]
    assert [
        point.value for point in collector.get_data_points("db.client.connection.pending_requests")
    ] == [0]


def test_client_without_observer_runs_no_observer_code():
    program = """
import pathlib, sys, keyrail
db = keyrail.connect("memory://")
files = set()
sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
db.set("k", "v"), db.get("k")
sys.setprofile(None)
assert {"router", "observer"} & {pathlib.Path(name).stem for name in files} == {"router"}
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("observer", [True, Telemetry])
def test_invalid_observer_raises_config_error(observer):
    pytest.raises(keyrail.ConfigError, keyrail.connect, "memory://", observer=observer)
