"""Server restarts, failed invalidations, failing loads, and local delays that are not outages."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import keyrail
from harness import servers
from harness.caching import get_results
from harness.calling import wait_until
from harness.django_backends import create_backend
from harness.proxies.fault_proxy import make_delay_filter
from keyrail.cache.concurrency.exceptions import copy_exception
from keyrail.cache.storage import admission, pending_invalidations


def send_command(server, *command):
    with redis.Redis(port=server.port, retry=Retry(NoBackoff(), 0)) as client:
        return client.execute_command(*command)


def is_serving(server):
    return not send_command(server, "INFO", "persistence")["loading"]


def restart_server(server):
    server.kill()
    server.start()
    wait_until(lambda: is_serving(server))


INVALIDATIONS = {
    "key": lambda cache, region: region.invalidate(1),
    "equal key": lambda cache, region: region.invalidate(1.0),
    "tag": lambda cache, region: cache.invalidate_tag("user:1"),
    "region": lambda cache, region: region.clear(),
    "cache": lambda cache, region: cache.clear(),
}


def create_region(cache):
    return cache.region("users", ttl=600, tags=["user:{id}"])


@pytest.mark.parametrize("name", ["key", "tag", "region"])
@pytest.mark.parametrize("reader", ["same process", "new process", "local tier"])
def test_invalidation_survives_restart_from_older_snapshot(open_cache, callers, name, reader):
    with servers.create_real_server() as server:
        cache = open_cache(server.url, local=10 * (reader == "local tier"))
        region = create_region(cache)
        for _ in range(2):  # the second snapshot contains the marker of the first restart
            assert callers.run(region.get, 1, lambda key: "granted") == "granted"
            send_command(server, "SAVE")
            INVALIDATIONS[name](cache, region)
            restart_server(server)
            reader_region = (
                create_region(open_cache(server.url)) if reader == "new process" else region
            )
            calls = [
                callers.submit_call(reader_region.get, 1, lambda key: "revoked") for _ in range(10)
            ]
            assert get_results(calls) == ["revoked"] * 10
            reader_region.invalidate(1)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        ("redis-7.4", ["--appendonly", "yes"]),
        *(pytest.param(b, [], marks=pytest.mark.lanes) for b in ("redis-6.2", "valkey-9.1")),
    ],
)
def test_restart_clears_each_region_once_and_preserves_django_values(open_cache, build, options):
    with servers.create_real_server(*options, build=build) as server:
        cache = open_cache(server.url)
        backend = create_backend(server.url)
        for name in ("early", "late"):
            cache.region(name, ttl=600).get(1, lambda key: "old")
        backend.set("session", "kept")
        backend.get_or_set("permission", "old")
        cache.region("shortened", ttl=600).get(1, lambda key: "old")
        send_command(server, "SAVE")
        restart_server(server)
        for value in ("first process", "second process"):
            cache = open_cache(server.url)
            for name in ("early", "late"):  # the second is defined after the restart was noticed
                assert cache.region(name, ttl=600).get(1, lambda key, v=value: v) == "first process"
        assert backend.get("session") == "kept"
        assert [backend.get_or_set("permission", value) for value in ("new", "newer")] == [
            "new"
        ] * 2
        wait_until(lambda: send_command(server, "INFO", "server")["uptime_in_seconds"] > 1)
        assert open_cache(server.url).region("shortened", ttl=0.5).get(1, str) == "1"


def test_read_only_cache_does_not_serve_restored_entries(open_cache):
    with servers.create_real_server() as server:
        writer = create_region(open_cache(server.url))
        writer.get(1, lambda key: "old")
        send_command(server, "SAVE")
        restart_server(server)
        reader = create_region(open_cache(server.url, policy=keyrail.Policy(allow_write=False)))
        assert reader.fetch(1, str).status == "unavailable"
        writer.get(1, lambda key: "new")
        assert reader.get(1, str) == "new"


def test_reconnect_without_restart_clears_nothing(open_cache, proxy):
    region = create_region(open_cache(proxy.url))
    region.get(1, lambda key: "kept")
    proxy.close_connections()
    assert region.get(1, str) == "kept"


def test_restart_detector_retains_one_hello_reply_after_reconnects(open_cache, proxy):
    cache = open_cache(proxy.url)
    region = create_region(cache)
    for _ in range(20):
        proxy.close_connections()
        assert region.get(1, str) == "1"
    assert proxy.accepted_count >= 20
    assert len(cache._core.restarts.checked_hellos) == 1


def test_server_without_info_is_used_with_one_warning(open_cache, caplog):
    with servers.create_real_server("--rename-command", "INFO", "") as server:
        region = create_region(open_cache(server.url))
        assert [region.fetch(1, str).status for _ in range(2)] == ["miss", "fresh"]
    assert caplog.text.count("older snapshot") == 1


@pytest.mark.parametrize("name", INVALIDATIONS)
def test_failed_invalidation_is_retried_when_server_recovers(open_cache, proxy, second_cache, name):
    cache = open_cache(keyrail.connect(proxy.url, timeout=0.3), timeout=0.3)
    local_region, remote_region = create_region(cache), create_region(second_cache)
    remote_region.get(1, lambda key: "old")
    proxy.drop_traffic()
    with pytest.raises(keyrail.Error):
        INVALIDATIONS[name](cache, local_region)
    proxy.restore_traffic()
    assert local_region.get(1, lambda key: "new") == "new"
    wait_until(lambda: remote_region.get(1, lambda key: "new") == "new")
    wait_until(lambda: local_region.fetch(1, str).status == "fresh")


@pytest.mark.parametrize("by_tag", [False, True])
def test_full_retry_queue_falls_back_to_clear(open_cache, proxy, second_cache, monkeypatch, by_tag):
    monkeypatch.setattr(pending_invalidations, "MAX_PENDING", 2)
    cache = open_cache(proxy.url, timeout=0.3)
    remote_region = create_region(second_cache)
    keys = range(10)
    remote_region.get_many(keys, lambda ids: dict.fromkeys(ids, "old"))
    proxy.refuse_connections()
    tags = [f"user:{key}" for key in keys]
    with pytest.raises(keyrail.Error):
        cache.invalidate_tag(*tags) if by_tag else create_region(cache).invalidate(*keys)
    proxy.listen()
    wait_until(lambda: not remote_region.get_many(keys, lambda ids: {}))


async def test_cancelled_invalidation_is_retried(open_cache, proxy, second_cache):
    local_region = create_region(open_cache(proxy.url, timeout=1))
    remote_region = create_region(second_cache)
    remote_region.get(1, lambda key: "old")
    proxy.drop_traffic()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(local_region.ainvalidate(1), 0.05)
    proxy.restore_traffic()
    wait_until(lambda: remote_region.get(1, lambda key: "new") == "new")


def test_retried_invalidation_applies_to_other_signature(open_cache, proxy, second_cache):
    loader = ["old"]
    old_cached_function = second_cache.cached(ttl=600, name="user")(lambda id: loader[0])
    new_cached_function = open_cache(proxy.url, timeout=0.3).cached(ttl=600, name="user")(
        lambda id, deleted=0: 1
    )
    old_cached_function(1)
    loader[0] = "new"
    proxy.refuse_connections()
    with pytest.raises(keyrail.Error):
        new_cached_function.invalidate(1)
    proxy.listen()
    wait_until(lambda: old_cached_function(1) == "new")


@pytest.mark.parametrize(
    "outcome", [KeyError("gone"), "x" * 2**21, None], ids=["raises", "too large", "not kept"]
)
def test_waiting_processes_load_concurrently_after_unstored_load(
    open_cache, redis_url, callers, outcome
):
    regions = [open_cache(redis_url).region("r", ttl=60, negative_ttl=0) for _ in range(8)]
    first_loader = callers.create_loader(outcome)
    resume_event = first_loader.suspend_next_load()
    calls = [callers.submit_call(regions[0].get, 1, first_loader.load)]
    first_loader.wait_for_calls(1)
    loaders = [callers.create_loader("loaded") for _ in regions[1:]]
    resume_events = [loader.suspend_next_load() for loader in loaders]
    for region, loader in zip(regions[1:], loaders, strict=True):
        calls.append(callers.submit_call(region.get, 1, loader.load))
        wait_until(lambda region=region: region.stats().in_flight)
    resume_event.set()
    wait_until(lambda: all(loader.running for loader in loaders), timeout=8)  # within one lease
    late_region = open_cache(redis_url).region("r", ttl=60)
    late_call = callers.submit_call(late_region.get, 1, lambda key: "loaded again")
    wait_until(lambda: late_region.stats().in_flight)
    for resume_event in resume_events:
        resume_event.set()
    assert get_results([*calls[1:], late_call]) == ["loaded"] * 8


def test_shared_error_traceback_has_only_loader_and_caller_frames(cache, callers):
    region, loader = cache.region("r", ttl=60), callers.create_loader(KeyError("gone"))
    resume_event = loader.suspend_next_load()
    calls = [callers.submit_call(region.get, 1, loader.load) for _ in range(100)]
    wait_until(
        lambda: (
            sum(len(load.waiters) for load in region._state.single_flight.active_loads.values())
            == 99
        )
    )
    resume_event.set()
    errors = [call.exception(30) for call in calls]
    assert len(set(map(id, errors))) == 100
    for error in errors:
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        assert (names.count("aget" if callers.asynchronous else "get"), names[-1]) == (
            1,
            "_finish_load",
        )
        assert ("_call_loader" in names) == (error is loader.value)


class StatusError(Exception):
    __slots__ = ("status",)

    def __init__(self, message, *, status):
        super().__init__(f"{status}: {message}")
        self.status, self.message = status, message


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def capture_exception(function, *args):
    with pytest.raises(Exception) as exception_info:  # noqa: PT011  (any class is expected)
        function(*args)
    return exception_info.value


@pytest.mark.parametrize(
    "error",
    [
        StatusError("no", status=404),
        FrozenError(3),
        ConnectionResetError(104, "reset"),
        capture_exception(os.stat, "/missing"),
        capture_exception(b"\xff".decode),
        capture_exception(pydantic.TypeAdapter(int).validate_python, "x"),
        ExceptionGroup("two", [KeyError(1), OSError()]),
        keyrail.ServerError("ERR no", command="GET"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_copied_exception_has_same_state(error):
    BaseException.__setattr__(error, "__cause__", ValueError())
    error_copy = copy_exception(error)
    assert error_copy is not error
    assert (type(error_copy), str(error_copy), vars(error_copy)) == (
        type(error),
        str(error),
        vars(error),
    )
    for name in ("args", "status", "errno", "filename", "exceptions", "__cause__", "__traceback__"):
        assert getattr(error_copy, name, None) == getattr(error, name, None)


def test_threads_that_wait_for_a_connection_do_not_load(open_cache, proxy, cache):
    cache.region("r", ttl=600).put(1, "cached")
    limits = keyrail.Limits(regular=2)
    region = open_cache(proxy.url, timeout=1, limits=limits).region("r", ttl=600)
    proxy.on_reply = make_delay_filter(0.05)  # 100 calls on 2 connections take 2.5 timeouts
    with ThreadPoolExecutor(100) as threads:
        assert set(threads.map(region.get, [1] * 100, [str] * 100)) == {"cached"}


def test_pool_wait_on_shared_client_is_not_treated_as_outage(open_cache, proxy, cache):
    cache.region("r", ttl=600).put(1, "cached")
    client = keyrail.connect(proxy.url, timeout=30, limits=keyrail.Limits(regular=1))
    region = open_cache(client, timeout=0.5).region("r", ttl=600)
    proxy.on_reply = make_delay_filter(0.05)
    with client, ThreadPoolExecutor(30) as threads:
        for _ in range(30):
            threads.submit(client.get, "other")
        assert region.get(1, str) == "cached"


@pytest.mark.parametrize(
    ("max_waiting", "error"), [(1, keyrail.Overloaded), (100, keyrail.DeadlineExceeded)]
)
def test_admission_queue_enforces_size_limit_and_timeout(
    open_cache, proxy, monkeypatch, max_waiting, error
):
    monkeypatch.setattr(admission, "MAX_WAIT_SECONDS", 30 if max_waiting == 1 else 0.05)
    limits = keyrail.Limits(regular=1, max_waiting=max_waiting)
    cache = open_cache(proxy.url, limits=limits)
    region, reply_event = cache.region("r", ttl=600), threading.Event()
    proxy.on_reply = lambda data: reply_event.wait(30) and data
    with ThreadPoolExecutor(2) as threads:
        threads.submit(region.get, 1, str), threads.submit(region.get, 1, str)
        wait_until(lambda: len(cache._core._admission_queue.callers) >= 1 + (max_waiting == 1))
        with pytest.raises(error, match="connection"):
            region.get(2, pytest.fail)
        reply_event.set()


GREENLET_SCRIPT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, keyrail
keyrail.Cache(sys.argv[1], timeout=10).region("r", ttl=600).get_many(
    range(10_000), lambda keys: dict.fromkeys(keys, "cached")
)
region = keyrail.Cache(sys.argv[1]).region("r", ttl=600)
print({call.get() for call in [gevent.spawn(region.get, key, str) for key in range(10_000)]})
"""


def test_ten_thousand_greenlets_on_a_warm_cache_load_nothing(redis_url):
    output = subprocess.check_output([sys.executable, "-c", GREENLET_SCRIPT, redis_url], text=True)
    assert output == "{'cached'}\n"


async def test_blocked_event_loop_is_not_treated_as_outage(open_cache, redis_url):
    region = open_cache(redis_url, timeout=0.5).region("r", ttl=600)
    await region.aget(1, lambda key: "cached")
    # After concurrent calls, the next one is queued instead of being written immediately.
    await asyncio.gather(region.aput(2, "other"), region.aput(3, "other"))
    read = asyncio.ensure_future(region.aget(1, str))
    asyncio.get_running_loop().call_soon(time.sleep, 0.8)
    assert await read == "cached"


@pytest.mark.parametrize("name", INVALIDATIONS)
@pytest.mark.parametrize("local", [0, 10])
def test_invalidation_evicts_local_tiers_of_other_caches_in_process(
    open_cache, proxy, redis_url, name, local
):
    reader = create_region(open_cache(proxy.url, local=10))
    cache = open_cache(redis_url, local=local)  # the same server, at another address
    wait_until(lambda: reader.get(1, lambda key: "old") and reader.stats().local_hits)
    proxy.on_reply = make_delay_filter(0.2)  # delays the server's invalidation message
    INVALIDATIONS[name](cache, create_region(cache))
    assert reader.get(1, lambda key: "new") == "new"


@pytest.mark.parametrize("local", [0, 10])
async def test_context_manager_reopens_closed_cache(redis_url, local):
    cache = keyrail.Cache(redis_url, local=local, timeout=10)
    region = cache.region("r", ttl=600)
    for status in ("miss", "fresh"):
        async with cache:
            with cache:
                assert region.fetch(1, str).status == status
            assert await region.aget(1, str) == "1"
        with pytest.raises(keyrail.ClosedError):
            region.get(1, str)
