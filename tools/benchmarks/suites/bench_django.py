"""Benchmark Django's cache backends with a 300 B value, on real Redis.

The suite runs itself again in the environment that `django_environment` describes.
"""

import asyncio
import itertools
import platform
import subprocess
import time
from functools import partial

from django.conf import settings
from django.core.cache import caches

from benchmarks import measure
from benchmarks.django_environment import BACKENDS, build_cache_settings, get_environment_variables
from benchmarks.web import VALUE
from harness import packages
from harness.servers import create_real_server

BATCH_SIZE, LARGE_KEY_COUNT = 100, 20_000
ENTRIES = {f"k{index}": VALUE for index in range(LARGE_KEY_COUNT)}
BATCHES = [
    list(ENTRIES)[start : start + BATCH_SIZE] for start in range(0, LARGE_KEY_COUNT, BATCH_SIZE)
]


def add_sync_row(table, case, call, **options):
    benchmarks = {
        name: measure.make_sync_benchmark(partial(call, caches[name]), **options)
        for name in BACKENDS
    }
    table.add_row(f"Django {case}", benchmarks)


def add_async_row(table, runner, case, call):
    benchmarks = {
        name: measure.make_async_benchmark(runner, partial(call, caches[name])) for name in BACKENDS
    }
    table.add_row(f"Django {case}, 64 tasks", benchmarks)


def benchmark_backends(runner):
    table, unused_keys = measure.ComparisonTable(), itertools.count(time.time_ns())
    next_key, next_batch = itertools.cycle(BATCHES[0]).__next__, itertools.cycle(BATCHES).__next__
    first_entries = dict.fromkeys(BATCHES[0], VALUE)
    add_row = partial(add_sync_row, table)
    add_batch_row = partial(add_row, operations_per_call=BATCH_SIZE)
    add_row("get", lambda cache: cache.get(next_key()))
    add_row("set", lambda cache: cache.set(next_key(), VALUE))
    add_async_row(table, runner, "aget", lambda cache: cache.aget(next_key()))
    add_async_row(table, runner, "aset", lambda cache: cache.aset(next_key(), VALUE))
    add_row("get, 8 threads", lambda cache: cache.get(next_key()), thread_count=8)
    add_batch_row(f"get_many of {BATCH_SIZE}", lambda cache: cache.get_many(BATCHES[0]))
    add_batch_row(
        f"get_many of {BATCH_SIZE} among {LARGE_KEY_COUNT:,} keys",
        lambda cache: cache.get_many(next_batch()),
    )
    add_batch_row(f"set_many of {BATCH_SIZE}", lambda cache: cache.set_many(first_entries))
    add_row("incr", lambda cache: cache.incr("counter"))
    add_row("delete", lambda cache: cache.delete("missing"))
    add_row(
        "get_or_set, miss", lambda cache: cache.get_or_set(f"k{next(unused_keys)}", lambda: VALUE)
    )


def configure_backends(url):
    backends = {name: build_cache_settings(name, url) for name in BACKENDS}
    settings.configure(SECRET_KEY="benchmark", CACHES=backends)
    for name in BACKENDS:
        caches[name].set("counter", 0)
        for keys in BATCHES:
            caches[name].set_many(dict.fromkeys(keys, VALUE))
        assert caches[name].get_many(BATCHES[-1]) == dict.fromkeys(BATCHES[-1], VALUE)


def run_suite():
    command = [packages.install_django_backends(), "-u", "-m", __name__]
    subprocess.run(command, env=get_environment_variables(), check=True)


if __name__ == "__main__":
    print(f"Every backend runs on Python {platform.python_version()}.\n")
    with create_real_server() as server, asyncio.Runner() as runner:
        configure_backends(server.url)
        benchmark_backends(runner)
