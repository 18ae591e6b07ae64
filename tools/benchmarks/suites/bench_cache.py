"""Benchmark hits, misses and batches of a 300 B value in each cache library, on real Redis."""

import asyncio
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import aiocache
import aiocache.serializers
import cashews
import dogpile.cache
from django.conf import settings
from django.core.cache import caches

import keyrail
from benchmarks import measure
from harness.proxies.fault_proxy import FaultProxy
from harness.servers import HOST, create_real_server

TTL_SECONDS, BATCH_SIZE, LARGE_KEY_COUNT = 3600, 100, 20_000
VALUE = {"id": 42, "name": "Ann Example", "roles": ["staff", "editor"], "about": "x" * 225}
DJANGO_BACKENDS = {
    "Django": "django.core.cache.backends.redis.RedisCache",
    "django-redis": "django_redis.cache.RedisCache",
}
FAULTS = {"refuse": FaultProxy.refuse_connections, "black_hole": FaultProxy.drop_traffic}


@dataclass
class CachedProduct:
    id: int
    name: str
    price: float
    tags: list[str]


PRODUCTS = [CachedProduct(n, f"product {n}", n / 4, ["a", "b"]) for n in range(1000)]


def load_product(id: int) -> dict:
    return VALUE


async def aload_product(id: int) -> dict:
    return VALUE


def load_products(id: int) -> list[CachedProduct]:
    return PRODUCTS


def load_products_by_id(ids):
    return dict.fromkeys(ids, VALUE)


def repeat_one_key():
    return itertools.repeat(1)


def generate_new_keys():
    return itertools.count(time.time_ns())


def cycle_1000_keys():
    return itertools.cycle(range(1000))


def alternate_new_and_cached_keys():
    return itertools.chain.from_iterable(zip(generate_new_keys(), repeat_one_key(), strict=False))


def cycle_many_keys():
    return itertools.cycle(range(LARGE_KEY_COUNT))


def bind_keys(key_factory, function):
    next_key = key_factory().__next__
    return lambda: function(next_key())


class CacheLibraries:
    """The same functions, cached by each library with its default settings."""

    def __init__(self, server, runner):
        self.runner = runner
        self.keyrail = keyrail.Cache(server.url)
        self.keyrail_local = keyrail.Cache(server.url, namespace="local", local=10_000)
        self.cashews, self.cashews_local = cashews.Cache(), cashews.Cache()
        self.cashews.setup(server.url)
        self.cashews_local.setup(server.url, client_side=True)
        self.dogpile = dogpile.cache.make_region().configure(
            "dogpile.cache.redis",
            TTL_SECONDS,
            {"url": server.url, "redis_expiration_time": TTL_SECONDS},
        )
        self.aiocached = aiocache.cached(
            TTL_SECONDS,
            cache=aiocache.Cache.REDIS,
            endpoint=HOST,
            port=server.port,
            serializer=aiocache.serializers.PickleSerializer(),
        )
        backends = {
            name: {
                "BACKEND": backend,
                "LOCATION": server.url,
                "KEY_PREFIX": name,
                "TIMEOUT": TTL_SECONDS,
            }
            for name, backend in DJANGO_BACKENDS.items()
        }
        settings.configure(SECRET_KEY="benchmark", CACHES=backends)

    def make_async_benchmarks(self, key_factory, task_count, **options):
        name = f"aload{len(options)}"
        functions = {
            "keyrail": self.keyrail.cached(ttl=TTL_SECONDS, name=name, **options)(aload_product),
            "cashews": self.cashews(TTL_SECONDS, key=f"{name}:{{id}}", **options)(aload_product),
            "aiocache": self.aiocached(aload_product),
        }
        return self._warm_and_make_benchmarks(functions, key_factory, task_count)

    def make_local_tier_benchmarks(self):
        functions = {
            "keyrail": self.keyrail_local.cached(ttl=TTL_SECONDS)(aload_product),
            "cashews client-side": self.cashews_local(TTL_SECONDS, key="local:{id}")(aload_product),
        }
        return self._warm_and_make_benchmarks(functions, cycle_1000_keys, 64)

    def _warm_and_make_benchmarks(self, functions, key_factory, task_count):
        if key_factory not in (generate_new_keys, alternate_new_and_cached_keys):
            for function in functions.values():
                self.runner.run(warm_cache(function, key_factory))
        return {
            name: measure.make_async_benchmark(
                self.runner, bind_keys(key_factory, function), task_count
            )
            for name, function in functions.items()
        }

    def make_sync_benchmarks(self, key_factory, function=load_product, thread_count=1):
        def wrap_backend(backend):
            name = function.__name__
            return lambda id: backend.get_or_set(f"{name}:{id}", lambda: function(id))

        functions = {
            "keyrail": self.keyrail.cached(ttl=TTL_SECONDS)(function),
            "dogpile.cache": self.dogpile.cache_on_arguments()(function),
            **{name: wrap_backend(caches[name]) for name in DJANGO_BACKENDS},
        }
        return {
            name: measure.make_sync_benchmark(bind_keys(key_factory, cached_function), thread_count)
            for name, cached_function in functions.items()
        }

    def make_batch_benchmarks(self, key_factory):
        def make_batch_factory():
            key_iterator = key_factory()
            return lambda: [f"{next(key_iterator)}:{n}" for n in range(BATCH_SIZE)]

        region = self.keyrail.region("many", dict, ttl=TTL_SECONDS)
        next_keyrail_batch, next_dogpile_batch = make_batch_factory(), make_batch_factory()
        calls = {
            "keyrail": lambda: region.get_many(next_keyrail_batch(), load_products_by_id),
            "dogpile.cache": lambda: self.dogpile.get_or_create_multi(
                next_dogpile_batch(), lambda *ids: [VALUE] * len(ids)
            ),
        }
        return {
            name: measure.make_sync_benchmark(call, operations_per_call=BATCH_SIZE)
            for name, call in calls.items()
        }


async def warm_cache(function, key_factory):
    distinct_keys = list(set(itertools.islice(key_factory(), LARGE_KEY_COUNT)))
    for start in range(0, len(distinct_keys), 50):
        await asyncio.gather(*map(function, distinct_keys[start : start + 50]))


def benchmark_hits(table, libraries):
    table.add_row("hit, asyncio, 64 tasks", libraries.make_async_benchmarks(cycle_1000_keys, 64))
    table.add_row("hit on one key, 64 tasks", libraries.make_async_benchmarks(repeat_one_key, 64))
    table.add_row(
        "hit with a tag, 64 tasks",
        libraries.make_async_benchmarks(cycle_1000_keys, 64, tags=["user:{id}"]),
    )
    table.add_row(
        f"hit among {LARGE_KEY_COUNT:,} keys, 64 tasks",
        libraries.make_async_benchmarks(cycle_many_keys, 64),
    )
    table.add_row("hit, local tier", libraries.make_local_tier_benchmarks())
    table.add_row("hit, one blocking caller", libraries.make_sync_benchmarks(repeat_one_key))
    table.add_row("hit, 8 threads", libraries.make_sync_benchmarks(repeat_one_key, thread_count=8))
    table.add_row(
        "hit, 1,000 dataclasses", libraries.make_sync_benchmarks(repeat_one_key, load_products)
    )
    table.add_row(
        f"get_many of {BATCH_SIZE}, hits", libraries.make_batch_benchmarks(repeat_one_key)
    )


def benchmark_misses(table, libraries):
    table.add_row("miss, asyncio, 64 tasks", libraries.make_async_benchmarks(generate_new_keys, 64))
    table.add_row("miss, asyncio, one task", libraries.make_async_benchmarks(generate_new_keys, 1))
    table.add_row("miss, one blocking caller", libraries.make_sync_benchmarks(generate_new_keys))
    table.add_row(
        "misses and hits in turn, one task",
        libraries.make_async_benchmarks(alternate_new_and_cached_keys, 1),
    )
    table.add_row(
        "misses and hits in turn, blocking",
        libraries.make_sync_benchmarks(alternate_new_and_cached_keys),
    )
    table.add_row(
        "miss, 1,000 dataclasses", libraries.make_sync_benchmarks(generate_new_keys, load_products)
    )
    table.add_row(
        f"get_many of {BATCH_SIZE}, misses", libraries.make_batch_benchmarks(generate_new_keys)
    )


def measure_outage(server, fault, asynchronous, caller_count=500, max_loads=32):
    """Request distinct keys with a 100 ms loader during `fault`.

    Return the maximum number of concurrent loads, and the p99 latency in seconds.
    """
    running_keys, concurrency_samples, latencies = set(), [], []

    @contextlib.contextmanager
    def track_load(key):
        running_keys.add(key)
        concurrency_samples.append(len(running_keys))
        yield
        running_keys.remove(key)

    def load_value_with_delay(key):
        with track_load(key):
            time.sleep(0.1)

    async def aload_value_with_delay(key):
        with track_load(key):
            await asyncio.sleep(0.1)

    def get_entry(key):
        region.get(key, load_value_with_delay)
        latencies.append(time.perf_counter() - start)

    async def aget_entry(key):
        await region.aget(key, aload_value_with_delay)
        latencies.append(time.perf_counter() - start)

    async def run_tasks():
        await asyncio.gather(*map(aget_entry, range(caller_count)))

    with FaultProxy(server.port) as proxy, keyrail.Cache(proxy.url) as cache:
        FAULTS[fault](proxy)
        region = cache.region("outage", ttl=TTL_SECONDS, max_loads=max_loads)
        start = time.perf_counter()
        if asynchronous:
            asyncio.run(run_tasks())
        else:
            with ThreadPoolExecutor(caller_count) as executor:
                list(executor.map(get_entry, range(caller_count)))
    return max(concurrency_samples), sorted(latencies)[caller_count * 99 // 100]


def benchmark_outages(server):
    print("\n| Outage, 500 callers, max_loads=32 | Most loads at once | p99 s |\n|---|--:|--:|")
    for fault, caller_type in itertools.product(FAULTS, ["threads", "tasks"]):
        max_concurrency, p99 = measure_outage(server, fault, caller_type == "tasks")
        print(f"| {fault}, {caller_type} | {max_concurrency} | {p99:.2f} |", flush=True)


def run_suite():
    with create_real_server() as server, asyncio.Runner() as runner:
        table, libraries = measure.ComparisonTable(), CacheLibraries(server, runner)
        benchmark_hits(table, libraries)
        benchmark_misses(table, libraries)
        runner.run(libraries.cashews_local.close())
        libraries.keyrail_local.close()
        benchmark_outages(server)
