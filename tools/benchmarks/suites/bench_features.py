"""Benchmark the options and methods that the other suites leave out, on Redis 8.8.

If no peer has the feature, the peer is the nearest equivalent that an application would write.
"""

import asyncio
import itertools
import json
import warnings
from functools import partial

import cashews
import dogpile.cache
import glide
import glide_sync
import redis
from django.conf import settings
from django.core.cache import caches

import keyrail
import keyrail.redis
from benchmarks import measure
from benchmarks.django_environment import build_cache_settings
from benchmarks.peers import Peers
from benchmarks.suites import bench_cache
from benchmarks.web import TTL_SECONDS, VALUE
from harness.calling import wait_until
from harness.servers import HOST, create_real_server
from keyrail.adapter import Adapter

BUILD, SECRET = "redis-8.8", "a secret of sufficient length for the benchmark"
TEXTS = {"100 B": "x" * 100, "100 kB": "x" * 100_000}
LOADERS = {"300 B": bench_cache.load_product, "1,000 dataclasses": bench_cache.load_products}
VCARD = keyrail.CustomCommand("VCARD", keys=0)


class FeatureTable(measure.ComparisonTable):
    """A table whose rows take keyrail's call, and each peer's call by the peer's name."""

    def __init__(self, runner):
        super().__init__()
        self.runner = runner

    def add_sync_row(self, case, own_call, peer_calls):
        make_benchmark = partial(measure.make_sync_benchmark, is_slow=True)
        self._add_calls(f"{case}, one caller", make_benchmark, own_call, peer_calls)

    def add_async_row(self, case, own_call, peer_calls):
        make_benchmark = partial(measure.make_async_benchmark, self.runner, is_slow=True)
        self._add_calls(f"{case}, 64 tasks", make_benchmark, own_call, peer_calls)

    def _add_calls(self, case, make_benchmark, own_call, peer_calls):
        calls = {measure.KEYRAIL: own_call, **peer_calls}
        self.add_row(case, {name: make_benchmark(call) for name, call in calls.items()})


def build_client_cases(db, replica_db, peers, glide_module):
    """Return keyrail's call and the peers' calls for each case. The clients may be asyncio ones."""
    permitted_db = db.with_permit(keyrail.permit(VCARD, reason="benchmark", ttl=3600))
    redis_py_client, glide_client = peers["redis-py"], peers["glide"]
    peer_reads = {name: partial(peers[name].get, "100 B") for name in ("redis-py", "glide")}
    cases = {
        f"set with ifeq, {size}": (
            partial(db.set, size, text, ifeq=text),
            {
                "redis-py": partial(redis_py_client.set, size, text, ifeq=text),
                "glide": partial(glide_client.set, size, text, glide_module.OnlyIfEqual(text)),
            },
        )
        for size, text in TEXTS.items()
    }
    return cases | {
        "with_timeout and get": (lambda: db.with_timeout(1).get("100 B"), peer_reads),
        "get from a replica": (partial(replica_db.get, "100 B"), peer_reads),
        "a custom command": (
            partial(permitted_db.raw, VCARD, "vectors"),
            {
                "redis-py": partial(redis_py_client.execute_command, "VCARD", "vectors"),
                "glide": partial(glide_client.custom_command, ["VCARD", "vectors"]),
            },
        ),
    }


def benchmark_client(table, server, replica):
    with Peers(server, table.runner) as peers, redis.Redis(HOST, replica.port) as replica_client:
        peers.sync["redis-py"].mset(TEXTS)
        wait_until(lambda: replica_client.exists(*TEXTS) == len(TEXTS))
        urls = server.url, f"{server.url}?read_from=replica"
        cases = build_client_cases(*map(keyrail.connect, urls), peers.sync, glide_sync)
        for case, calls in cases.items():
            table.add_sync_row(case, *calls)
        clients = list(map(keyrail.connect_async, urls))
        for case, calls in build_client_cases(*clients, peers.aio, glide).items():
            table.add_async_row(case, *calls)
        for client in clients:
            table.runner.run(client.aclose())


def hold_lock(create_lock):
    with create_lock():
        pass


def benchmark_primitives(table, server):
    db, peer = keyrail.connect(server.url), redis.Redis(HOST, server.port)
    peer_call = partial(hold_lock, partial(peer.lock, "lock", timeout=30))
    for case, options in {"lock": {}, "lock with auto_renew": {"auto_renew": True}}.items():
        own_call = partial(hold_lock, partial(db.lock, "lock", ttl=30, **options))
        table.add_sync_row(case, own_call, {"redis-py": peer_call})
    requests, new_keys = db.idempotency("requests"), map(str, itertools.count())

    def run_once_with_redis_py(key):
        if result := peer.set(key, "", ex=30, nx=True, get=True):
            return json.loads(result)
        peer.set(key, json.dumps(VALUE), ex=TTL_SECONDS)
        return VALUE

    for case, keys in {"new": new_keys, "repeated": itertools.repeat("key")}.items():
        table.add_sync_row(
            f"idempotency, a {case} key",
            lambda keys=keys: requests.run(next(keys), lambda: VALUE),
            {"redis-py SET NX": lambda keys=keys: run_once_with_redis_py(next(keys))},
        )
    for case, options in {"": {}, " and a namespace": {"namespace": "shop"}}.items():
        own_call, peer_call = (
            partial(client.set, "key", TEXTS["100 B"], ex=60)
            for client in (keyrail.redis.Redis(HOST, server.port, **options), peer)
        )
        table.add_sync_row(f"`r.set` with ex{case}", own_call, {"redis-py": peer_call})


def benchmark_cache_methods(table, server):
    cache = keyrail.Cache(server.url)
    pickling_cache = keyrail.Cache(server.url, namespace="pickle", secret=SECRET, pickle=True)
    region = dogpile.cache.make_region().configure(
        "dogpile.cache.redis", TTL_SECONDS, {"url": server.url}
    )
    for size, loader in LOADERS.items():
        function, peer_function = (
            cache.cached(ttl=TTL_SECONDS)(loader),
            region.cache_on_arguments()(loader),
        )
        pickled_function = pickling_cache.cached(ttl=TTL_SECONDS)(loader)
        cases = {
            "put": (partial(function.put, loader(1)), partial(peer_function.set, loader(1))),
            "peek": (function.peek, peer_function.get),
            "refresh": (function.refresh, peer_function.refresh),
            "hit with pickle=True": (pickled_function, peer_function),
        }
        for case, (own_method, peer_method) in cases.items():
            calls = partial(own_method, 1), {"dogpile.cache": partial(peer_method, 1)}
            table.add_sync_row(f"cache {case}, {size}", *calls)
    calls = partial(function.invalidate, 1), {"dogpile.cache": partial(peer_function.invalidate, 1)}
    table.add_sync_row("cache invalidate", *calls)


def benchmark_result_tags(table, server):
    cache, peer = keyrail.Cache(server.url), cashews.Cache()
    peer.setup(server.url)
    for tag_count in (1, 100):
        tags, name = [f"user:{id}" for id in range(tag_count)], f"tagged{tag_count}"
        decorators = (
            cache.cached(ttl=TTL_SECONDS, name=name, result_tags=lambda _, tags=tags: tags),
            peer(TTL_SECONDS, key=f"{name}:{{id}}", tags=tags),
        )
        functions = [decorate(bench_cache.aload_product) for decorate in decorators]
        for function in functions:
            table.runner.run(bench_cache.warm_cache(function, bench_cache.cycle_1000_keys))
        own_call, peer_call = (
            bench_cache.bind_keys(bench_cache.cycle_1000_keys, function) for function in functions
        )
        table.add_async_row(
            f"cache hit, result_tags of {tag_count}", own_call, {"cashews": peer_call}
        )


def benchmark_django_redis_methods(table, server):
    names = ("keyrail", "django-redis")
    backends = {name: build_cache_settings(name, server.url) for name in names}
    settings.configure(SECRET_KEY=SECRET, CACHES=backends)
    cases = {
        "expire": lambda cache: cache.expire("key", 60),
        "ttl": lambda cache: cache.ttl("key"),
        "lock": lambda cache: hold_lock(partial(cache.lock, "lock", timeout=30)),
    }
    for name in names:
        caches[name].set("key", VALUE)
    for case, call in cases.items():
        own_call, peer_call = (partial(call, caches[name]) for name in names)
        table.add_sync_row(f"Django {case}", own_call, {"django-redis": peer_call})


def benchmark_verbs(table, server):
    adapter = Adapter(server.url, allow_write=True)
    peer = redis.Redis(HOST, server.port, decode_responses=True)
    for count in (1, 500):
        scores = {f"member{index}": index for index in range(count)}
        fields = dict.fromkeys(scores, TEXTS["100 B"])
        for _ in range(count):
            peer.xadd("stream", {"field": TEXTS["100 B"]})
        cases = {
            "hset": (["hash", fields], partial(peer.hset, "hash", mapping=fields)),
            "zadd": (["zset", scores], partial(peer.zadd, "zset", scores)),
            "xrevrange": (
                ["stream", "+", "-", count],
                partial(peer.xrevrange, "stream", count=count),
            ),
        }
        for verb, (args, peer_call) in cases.items():
            own_call = partial(adapter.call, verb, args)
            table.add_sync_row(f"the verb {verb} of {count}", own_call, {"redis-py": peer_call})


def run_suite():
    warnings.filterwarnings("ignore", ".*experimental usage")  # redis-py, about ifeq
    with create_real_server(build=BUILD) as server, asyncio.Runner() as runner:
        table = FeatureTable(runner)
        replica_options = "--replicaof", HOST, str(server.port)
        with create_real_server(*replica_options, build=BUILD) as replica:
            benchmark_client(table, server, replica)
        for benchmark in (
            benchmark_primitives,
            benchmark_cache_methods,
            benchmark_result_tags,
            benchmark_django_redis_methods,
            benchmark_verbs,
        ):
            benchmark(table, server)
