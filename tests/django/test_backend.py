"""The Django backend. `make compat-django` runs Django's own backend tests on it."""

import pickle
import subprocess
import sys
import threading
import time
from decimal import Decimal
from subprocess import PIPE

import pytest
import redis
from django.conf import settings
from django.core.cache import CacheKeyWarning
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

import keyrail
from harness import servers
from harness.caching import get_results
from harness.calling import wait_until
from keyrail.cache import region_state
from keyrail.cache.storage import pending_invalidations
from keyrail.django import RedisCache, options


@pytest.fixture
def backend(open_backend, redis_url):
    return open_backend(redis_url)


def test_all_methods_return_expected_results_on_every_server_type(open_backend, url, callers):
    cache, run = open_backend(url), callers.run
    values = {"none": None, "true": True, "big": 2**70, "text": "é", "set": {Decimal(1)}}
    assert run(cache.set_many, values) == []
    assert repr(run(cache.get_many, [*values, "missing"])) == repr(values)
    assert [run(cache.get, key, "default") for key in ("none", "missing")] == [None, "default"]
    assert [run(cache.add, "n", start) for start in (2**62, 0)] == [True, False]
    assert [run(cache.incr, "n"), run(cache.decr, "n", 2**62 + 2)] == [2**62 + 1, -1]
    assert (run(cache.incr_version, "n"), run(cache.get, "n", version=2)) == (2, -1)
    assert [run(cache.touch, key, None) for key in ("text", "n")] == [True, False]
    assert [run(cache.delete, "none") for _ in range(2)] == [True, False]
    assert [run(cache.add, "none", 1), run(cache.has_key, "none")] == [True, True]
    assert [run(cache.get_or_set, "made", default) for default in (lambda: "a", "b")] == ["a", "a"]
    run(cache.delete_many, ["true", "big"])
    assert set(run(cache.get_many, values)) == {"none", "text", "set"}
    run(cache.clear)
    assert run(cache.get_many, values) == {}


@pytest.mark.parametrize("method_name", ["set", "add", "touch", "get_or_set"])
def test_timeout_argument_sets_key_ttl(backend, callers, redis_py_client, method_name):
    def write_key(timeout):
        redis_py_client.flushall()
        if method_name in ("set", "touch"):
            backend.set("k", "v", 100)
        callers.run(
            getattr(backend, method_name),
            *("k", "v")[: 1 if method_name == "touch" else 2],
            timeout,
        )

    write_key(None)
    assert (backend.get("k"), list(map(redis_py_client.ttl, redis_py_client.keys()))) == ("v", [-1])
    write_key(50.5)
    assert backend.get("k") == "v"
    assert 30_000 < redis_py_client.pttl(redis_py_client.randomkey()) <= 50_500
    for timeout in (0, -1):
        write_key(timeout)
        assert backend.get("k") is None
    for timeout in (0.05, 0.0004):
        write_key(timeout)
        wait_until(lambda: backend.get("k") is None and not redis_py_client.keys())


def test_clear_deletes_only_keys_with_own_prefix(open_backend, redis_url, redis_py_client, callers):
    wildcard_backend, plain_backend = open_backend(redis_url, "a*"), open_backend(redis_url, "ab")
    other_backends = [plain_backend, open_backend(redis_url, "a"), open_backend(redis_url, "a*:1")]
    redis_py_client.rpush("queue", "job")
    wildcard_backend.set_many({f"k{n}": n for n in range(2500)})
    wildcard_backend.set("k", 1, version=7)
    for cache in other_backends:
        cache.set("k", "kept")
    callers.run(wildcard_backend.clear)
    assert [cache.get("k") for cache in other_backends] == ["kept"] * 3
    assert (redis_py_client.dbsize(), redis_py_client.llen("queue")) == (4, 1)


def test_counters_are_atomic_and_keep_their_expiry(backend, callers, redis_py_client):
    backend.set("n", 0, 100)
    assert sorted(get_results([callers.submit_call(backend.incr, "n") for _ in range(50)])) == [
        *range(1, 51)
    ]
    assert 0 < redis_py_client.ttl(redis_py_client.randomkey()) <= 100
    backend.set_many({"text": "7", "top": 2**63 - 1})
    for key, error in [("missing", ValueError), ("text", TypeError), ("top", OverflowError)]:
        assert type(callers.submit_call(backend.incr, key).exception(30)) is error
    assert backend.get_many(["text", "top"]) == {"text": "7", "top": 2**63 - 1}


def test_only_one_concurrent_add_succeeds(backend, callers):
    for _ in range(2):  # the second time, over a tombstone
        assert (
            sum(get_results([callers.submit_call(backend.add, "lock", n) for n in range(30)])) == 1
        )
        backend.delete("lock")


class UnpickleTrap:
    def __reduce__(self):
        return pytest.fail, ("an unsigned value was unpickled",)


def test_only_pickle_signed_for_its_key_is_unpickled(backend, real_redis):
    backend.set_many({"own": "secret", "foreign": "other"})
    own_name, other_name = (
        backend._region._state.get_entry_name(backend.make_key(key)) for key in ("own", "foreign")
    )
    with redis.Redis(port=real_redis.port) as binary_client:
        stored_entry, unsigned_pickle = binary_client.get(own_name), pickle.dumps(UnpickleTrap())
        for forged_entry in (
            unsigned_pickle,
            stored_entry[:100] + unsigned_pickle,
            stored_entry[:67] + unsigned_pickle,
            binary_client.get(other_name),
        ):
            binary_client.set(own_name, forged_entry)
            assert backend.get("own") is None
    assert backend.stats().incompatible == 4
    assert backend.add("own", "again")


def test_repeated_hit_is_a_new_copy_and_follows_the_stored_bytes(backend, real_redis, monkeypatch):
    state = backend._region._state
    backend.set("k", ["old"], 1000)
    backend.get("k").append("changed by the caller")
    assert backend.get("k") == ["old"]
    backend.set("k", ["new"], 1000)
    assert [backend.get("k"), backend.get_many(["k"])] == [["new"], {"k": ["new"]}]
    with monkeypatch.context() as patch:
        patch.setattr(state, "clock", lambda: time.time() + 2000)
        assert backend.get("k") is None
    name = state.get_entry_name(backend.make_key("k"))
    with redis.Redis(port=real_redis.port) as binary_client:
        binary_client.set(name, binary_client.get(name)[:100] + pickle.dumps(UnpickleTrap()))
    assert [backend.get("k"), backend.get("k")] == [None, None]


def test_memoized_hits_stay_within_their_size_limit(backend, monkeypatch):
    monkeypatch.setattr(region_state, "_MAX_MEMOIZED_HIT_BYTES", 20_000)
    entries = {str(index): "x" * 1000 for index in range(50)}
    backend.set_many(entries)
    memo, sizes = backend._region._state._entry_keys_by_identity, []
    for key, value in entries.items():
        assert backend.get(key) == value
        sizes.append(
            sum(len(keys.last_hit.raw_values[0]) for keys in memo.values() if keys.last_hit)
        )
    assert 0 < max(sizes) <= 20_000


@pytest.mark.parametrize("key_function", [None, lambda key, prefix, version: f"{key}/{version}"])
def test_batch_methods_use_the_same_keys_as_single_methods(backend, key_function):
    backend.key_func = key_function or backend.key_func
    for entries in ({"a": 1, "é": 2}, {"b": 3, 7: 4}):
        assert backend.set_many(entries, version=3) == []
        assert {key: backend.get(key, version=3) for key in entries} == entries
        assert backend.get_many(iter([*entries, *entries]), version=3) == entries
        backend.delete_many(iter(entries), version=3)
        assert not any(backend.has_key(key, version=3) for key in entries)


@pytest.mark.parametrize("key", ["a b", "a\n", "x" * 248])
def test_get_many_warns_about_a_key_that_django_considers_invalid(backend, key):
    with pytest.warns(CacheKeyWarning):
        backend.get_many(["valid", key])


def test_the_secret_key_can_be_rotated(open_backend, redis_url):
    open_backend(redis_url).set("k", "v")
    with override_settings(SECRET_KEY="second", SECRET_KEY_FALLBACKS=[settings.SECRET_KEY]):
        assert open_backend(redis_url).get("k") == "v"
    with override_settings(SECRET_KEY="second"):
        assert open_backend(redis_url).get("k") is None


def test_get_or_set_loads_once_for_all_backend_objects(open_backend, redis_url, callers):
    loader = callers.create_loader(seconds=0.02)
    caches = [open_backend(redis_url, max_loads=1 + n % 2) for n in range(30)]
    calls = [
        callers.submit_call(cache.get_or_set, "k", lambda: loader.load("k")) for cache in caches
    ]
    assert (get_results(calls), len(loader.calls), len(options._regions)) == (["v1"] * 30, 1, 2)


@pytest.mark.parametrize("change", [("delete", "k"), ("clear",), ("set", "k", "v2")])
def test_get_or_set_does_not_undo_concurrent_write(backend, callers, change):
    loader = callers.create_loader()
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(backend.get_or_set, "k", lambda: loader.load("k"))
    loader.wait_for_calls(1)
    callers.run(getattr(backend, change[0]), *change[1:])
    resume_event.set()
    get_results([slow_call])
    assert backend.get("k", "v2") == "v2"


def test_oversized_value_removes_previous_value(backend, caplog):
    backend.set("k", "old")
    assert backend.set_many({"k": "x" * 2**20, "fine": 1}) == ["k"]
    assert (backend.get("k"), "max_value_bytes" in caplog.text) == (None, True)


def test_outage_makes_reads_miss_and_delete_add_incr_touch_raise(open_backend, callers, caplog):
    cache = open_backend(f"redis://{servers.HOST}:{servers.find_free_port()}", timeout=0.02)
    assert callers.run(cache.get, "k", "default") == callers.run(cache.get_or_set, "k", "default")
    assert callers.run(cache.set_many, {"k": 1}) == ["k"]
    assert "could not confirm a set" in caplog.text
    for call in [(cache.delete, "k"), (cache.add, "k", 1), (cache.incr, "k"), (cache.touch, "k")]:
        assert isinstance(callers.submit_call(*call).exception(30), keyrail.Error)


def test_failed_set_invalidates_previous_value(open_backend, proxy, backend, callers):
    cache = open_backend(proxy.url, timeout=0.05)
    backend.set_many({"k": "old", "n": 1, "later": "old"})
    proxy.refuse_connections()
    assert callers.run(cache.set_many, {"k": "new", "n": 5, "later": "new"}) == ["k", "n", "later"]
    backend.set("later", "newest")
    proxy.listen()
    assert callers.run(cache.get_many, ["k", "n"]) == {}
    assert callers.run(cache.get_or_set, "k", "loaded", 0) == "loaded"
    assert isinstance(
        callers.submit_call(cache.incr, "n").exception(30), ValueError | keyrail.Error
    )
    wait_until(lambda: not cache._region._core.retry_queue.pending)
    assert backend.get_many(["k", "n", "later"]) == {"later": "newest"}


def test_failed_single_set_is_counted_and_invalidates_previous_value(
    open_backend, proxy, backend, callers
):
    cache = open_backend(proxy.url)
    for value in ("first", "old"):  # the second write is a plain SET
        callers.run(cache.set, "k", value)
    proxy.refuse_connections()
    callers.run(cache.set, "k", "new")
    assert (cache.stats().writes, cache.stats().unrecorded) == (2, 1)
    proxy.listen()
    wait_until(lambda: not cache._region._core.retry_queue.pending)
    assert backend.get("k") is None


def test_set_refused_at_maxmemory_removes_previous_value(backend, redis_py_client):
    backend.set_many({"k": "old", "gone": 1})
    redis_py_client.config_set("maxmemory", 1)
    try:
        backend.set("k", "new")
        assert backend.get("k") is None
        wait_until(lambda: redis_py_client.dbsize() == 1)
        assert (backend.delete("gone"), backend.get("gone")) == (True, None)
    finally:
        redis_py_client.config_set("maxmemory", 0)


def test_failed_set_raises_when_retry_queue_is_full(open_backend, monkeypatch):
    monkeypatch.setattr(pending_invalidations, "MAX_PENDING", 1)
    cache = open_backend(f"redis://{servers.HOST}:{servers.find_free_port()}", timeout=0.02)
    cache.set("a", 1), cache.set("a", 2)
    with pytest.raises(keyrail.Error):
        cache.set("b", 1)


def test_the_local_tier_reads_its_own_writes(open_backend, redis_url):
    cache = open_backend(redis_url, local=10)
    changes = [lambda: cache.incr("k"), lambda: cache.delete("k"), cache.clear]
    for change in changes:
        cache.set("k", 1)
        hit_count = cache.stats().local_hits
        wait_until(
            lambda hit_count=hit_count: cache.get("k") == 1 and cache.stats().local_hits > hit_count
        )
        change()
        assert cache.get("k") != 1


async def test_async_methods_use_no_thread(backend):
    threads = set(threading.enumerate())
    await backend.aset("k", 1)
    assert [await backend.adecr("k"), await backend.ahas_key("k")] == [0, True]
    await backend.aclose()
    assert set(threading.enumerate()) <= threads


@pytest.mark.usefixtures("open_backend")
def test_location_formats_are_accepted_and_unknown_option_is_rejected(redis_url, monkeypatch):
    monkeypatch.setenv("KEYRAIL_URL", redis_url)
    RedisCache("", {"OPTIONS": {"MAX_ENTRIES": 5, "timeout": 10}}).set("k", "v")
    for location in ([redis_url, "redis://replica"], f"{redis_url},redis://replica"):
        assert RedisCache(location, {"OPTIONS": {"timeout": 10}}).get("k") == "v"
    with pytest.raises(ImproperlyConfigured, match="CLIENT_CLASS"):
        RedisCache(redis_url, {"OPTIONS": {"CLIENT_CLASS": "django_redis.client.DefaultClient"}})


EXIT_SCRIPT = """
import atexit, sys
from django.conf import settings
settings.configure(SECRET_KEY="first")
from keyrail.cache.storage import pending_invalidations
from keyrail.django import RedisCache

pending_invalidations.SHUTDOWN_TIMEOUT_SECONDS = float(sys.argv[2])
print(RedisCache(sys.argv[1], {"OPTIONS": {"timeout": 0.2}}).set_many({"k": "new"}))
atexit.register(print, "exiting", flush=True)
"""


@pytest.mark.parametrize("server_returns", [True, False])
def test_process_exit_waits_for_pending_invalidations(proxy, backend, server_returns):
    backend.set("k", "old")
    proxy.refuse_connections()
    command = [sys.executable, "-c", EXIT_SCRIPT, proxy.url, "30" if server_returns else "0.05"]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["['k']\n", "exiting\n"]
        if server_returns:
            proxy.listen()
        assert ("their writes failed: 1" in process.stderr.read()) != server_returns
    assert backend.get("k") == (None if server_returns else "old")


def test_get_or_set_returns_stored_value_instead_of_default(backend, callers):
    default = [1]
    assert callers.run(backend.get_or_set, "copied", default) is not default
    assert callers.run(backend.get_or_set, "k", lambda: backend.set("k", "won") or "lost") == "won"


def test_default_timeout_accepts_float(open_backend, redis_url):
    assert RedisCache(redis_url, {"TIMEOUT": 0.5}).default_timeout == 0.5


@pytest.mark.parametrize("start", [0, -1, 10**13 - 1, -(10**12) + 1, 10**13, 2**53 + 1])
def test_incr_is_exact_for_large_integers(open_backend, url, start):
    cache = open_backend(url)
    for delta in (0, 1, -1, 10**13 - 1, -(10**12) + 1, 2**53 + 1):
        cache.set("n", start)
        assert cache.incr("n", delta) == cache.get("n") == start + delta


@pytest.mark.parametrize("method", ["delete", "clear"])
def test_failed_deletion_is_retried_and_preserves_later_values(
    open_backend, proxy, backend, method
):
    cache = open_backend(f"{proxy.url}?socket_timeout=0.2", timeout=0.2)
    backend.set_many({"old": 1, "later": 1})
    proxy.refuse_connections()
    for key in ("old", "later"):
        with pytest.raises(keyrail.Error):
            cache.delete(key) if method == "delete" else cache.clear()
    backend.set("later", 2)
    proxy.listen()
    assert cache.get("old") is None
    wait_until(lambda: not cache._region._core.retry_queue.pending)
    assert backend.get_many(["old", "later"]) == {"later": 2}
