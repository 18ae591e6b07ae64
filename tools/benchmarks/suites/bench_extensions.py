"""Benchmark JSON, search, time series and Bloom filters against redis-py, on the real modules."""

import asyncio
import contextlib
from functools import partial

import redis
import redis.asyncio
from redis.commands.search.query import Query

import keyrail
from benchmarks import measure
from harness.modules import create_module_server
from keyrail.extensions import HashIndex, NumericField, TagField, TextField

POLICY = keyrail.Policy(allow_prefixes=["bench:"])
SMALL_DOCUMENT = {"id": 42, "name": "Ann Example", "active": True, "score": 4.5, "tags": ["a", "b"]}
LARGE_DOCUMENT = {"people": [{**SMALL_DOCUMENT, "id": id} for id in range(200)]}
TITLE, BRAND, PRICE = TextField("title"), TagField("brand"), NumericField("price")
INDEX = HashIndex("all", "bench:product:", [TITLE, BRAND, PRICE])


def populate_database(db):
    db.json.mset({"bench:small": SMALL_DOCUMENT, "bench:large": LARGE_DOCUMENT})
    db.timeseries.create("bench:series", retention=86_400)
    db.timeseries.madd(("bench:series", 1000 * n, n / 7) for n in range(1000))
    db.bloom.reserve("bench:bloom", 0.01, 10_000)
    with db.batch() as batch:
        for n in range(2000):
            fields = {"title": f"teapot model{n % 50}", "brand": f"brand{n % 4}", "price": n}
            batch.hset(f"bench:product:{n}", mapping=fields)
    db.search.ensure(INDEX)


def build_keyrail_cases(db):
    def search_index():
        return db.search.search(INDEX, TITLE.matches("model7") & BRAND.equals("brand1"))

    return build_cases(db.json, search_index, db.timeseries, db.bloom, root="$")


def build_redis_py_cases(client):
    index = client.ft("bench:product:#all")

    def search_index():
        query = Query("@title:($word) @brand:{$brand}").with_scores().dialect(2)
        return index.search(query, {"word": "model7", "brand": "brand1"})

    return build_cases(client.json(), search_index, client.ts(), client.bf(), root=".")


def build_cases(json, search, series, bloom, root):
    return {
        "JSON get, 80 B": partial(json.get, "bench:small"),
        "JSON set, 80 B": partial(json.set, "bench:small", root, SMALL_DOCUMENT),
        "JSON get, 15 KB": partial(json.get, "bench:large"),
        "JSON set, 15 KB": partial(json.set, "bench:large", root, LARGE_DOCUMENT),
        "search, 10 hits": search,
        "range, 10 samples": partial(series.range, "bench:series", 0, 9000),
        "range, 1,000 samples": partial(series.range, "bench:series", "-", "+"),
        "Bloom exists": partial(bloom.exists, "bench:bloom", "item"),
    }


def track_server_cpu(benchmark, admin_client, utilizations):
    """Wrap `benchmark` to append the server's CPU utilization in each round to `utilizations`.

    A value near 1 means that the server is the bottleneck.
    """

    def get_cpu_seconds():
        cpu_info = admin_client.info("cpu")
        return cpu_info["used_cpu_sys"] + cpu_info["used_cpu_user"]

    def run_round():
        initial_cpu_seconds, result = get_cpu_seconds(), benchmark()
        utilizations.append((get_cpu_seconds() - initial_cpu_seconds) / result.seconds)
        return result

    return run_round


def run_suite():
    with contextlib.ExitStack() as stack:
        server, runner = map(stack.enter_context, (create_module_server(), asyncio.Runner()))
        db = stack.enter_context(keyrail.connect(server.url, policy=POLICY))
        redis_py = stack.enter_context(redis.Redis(port=server.port))
        async_db = keyrail.connect_async(server.url, policy=POLICY)
        async_redis_py = redis.asyncio.Redis(port=server.port)
        for client in (async_db, async_redis_py):
            stack.callback(lambda client=client: runner.run(client.aclose()))
        populate_database(db)
        table, utilizations_by_case = measure.ComparisonTable(), {}
        peer_cases = build_redis_py_cases(async_redis_py)
        for name, call in build_keyrail_cases(async_db).items():
            keyrail_benchmark = track_server_cpu(
                measure.make_async_benchmark(runner, call),
                redis_py,
                utilizations_by_case.setdefault(name, []),
            )
            benchmarks = {
                measure.KEYRAIL: keyrail_benchmark,
                "redis-py": measure.make_async_benchmark(runner, peer_cases[name]),
            }
            table.add_row(f"{name}, asyncio, 64 tasks", benchmarks)
        keyrail_cases, peer_cases = build_keyrail_cases(db), build_redis_py_cases(redis_py)
        for name in ("JSON get, 80 B", "search, 10 hits"):
            calls = {measure.KEYRAIL: keyrail_cases[name], "redis-py": peer_cases[name]}
            benchmarks = {
                library: measure.make_sync_benchmark(call) for library, call in calls.items()
            }
            table.add_row(f"{name}, one blocking caller", benchmarks)
        summaries = (
            f"{name} {sum(samples) / len(samples):.0%}"
            for name, samples in utilizations_by_case.items()
        )
        print("\nThe server's CPU under keyrail's 64 tasks:", "; ".join(summaries))
