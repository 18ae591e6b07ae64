"""Benchmark each command family, pub/sub and large replies, against real Redis.

The rates for large replies, scans and receiving count items, not calls.
"""

import asyncio
from functools import partial

import glide
import redis
import redis.asyncio

import keyrail
from benchmarks import measure
from benchmarks.peers import Peers
from harness.servers import HOST, create_real_server

VALUE, LARGE_SIZE, BURST_SIZE = "x" * 100, 100_000, 1000
FIELDS = {f"field{n}": f"value{n}" for n in range(10)}
CHANNEL = "bench:channel"


def populate_database(db):
    for size, element_count in [("small", 100), ("large", LARGE_SIZE)]:
        scores = {f"member:{n}": n + 0.5 for n in range(element_count)}
        db.hset(f"bench:{size}:hash", mapping=FIELDS if size == "small" else scores)
        db.sadd(f"bench:{size}:set", *scores)
        db.zadd(f"bench:{size}:zset", scores)
        db.rpush(f"bench:{size}:list", *scores)
        with db.batch() as batch:
            for n in range(element_count // 10):
                batch.xadd(f"bench:{size}:stream", {"kind": "click", "user": n, "page": "/home"})
    db.mset({f"bench:key:{n}": VALUE for n in range(10_000)})
    db.set("bench:large:string", "x" * 1024 * 1024)
    db.geoadd("bench:geo", {"a": (1, 1), "b": (2, 2)})


def build_family_cases():
    """Return keyrail's method and arguments for each case, with overrides for peers that differ."""

    def build_list_argument_case(name, key, *items):
        return name, (key, *items), dict.fromkeys(["glide", "coredis"], (name, (key, list(items))))

    zset, entry = "bench:small:zset", {"kind": "click", "page": "/home"}
    return {
        "strings: INCR": ("incr", ("bench:counter",), {}),
        "keys: EXPIRE": ("expire", ("bench:counter", 1000), {}),
        "hashes: HGETALL of 10": ("hgetall", ("bench:small:hash",), {}),
        "lists: LRANGE of 10": ("lrange", ("bench:small:list", 0, 9), {}),
        "sets: SADD": build_list_argument_case("sadd", "bench:small:set", "member:1"),
        "sorted sets: ZADD": ("zadd", (zset, {"member:1": 1.5}), {}),
        "sorted sets: ZRANGE of 10": (
            "zrange",
            (zset, 0, 9),
            {"glide": ("zrange", (zset, glide.RangeByIndex(0, 9)))},
        ),
        "streams: XADD": (
            "xadd",
            ("bench:stream", entry),
            {"glide": ("xadd", ("bench:stream", list(entry.items())))},
        ),
        "bitmaps: SETBIT": ("setbit", ("bench:bits", 1000, 1), {}),
        "HyperLogLog: PFADD": (
            "pfadd",
            ("bench:seen", "a"),
            {"glide": ("pfadd", ("bench:seen", ["a"]))},
        ),
        "geo: GEODIST": ("geodist", ("bench:geo", "a", "b"), {}),
        "pub/sub: PUBLISH": ("publish", (CHANNEL, VALUE), {"glide": ("publish", (VALUE, CHANNEL))}),
    }


def benchmark_tasks(table, peers):
    for case, (name, args, overrides) in build_family_cases().items():
        table.add_row(f"{case}, 64 tasks", peers.make_async_benchmarks(name, args, **overrides))


def benchmark_threads(table, peers):
    for case, (name, args, overrides) in build_family_cases().items():
        table.add_row(
            f"{case}, 8 threads",
            peers.make_sync_benchmarks(name, args, thread_count=8, **overrides),
        )


def benchmark_large_replies(table, peers):
    """Compare text results with redis-py, and bytes results with glide too: it has no text mode."""
    db, bytes_client, glide_client = peers.sync.values()
    text_client = peers.enter_context(redis.Redis(HOST, peers.port, decode_responses=True))
    full_range, start, end = glide.RangeByIndex(0, -1), glide.MinId(), glide.MaxId()
    keys = [f"bench:key:{n}" for n in range(10_000)]
    cases = {
        "GET of 1 MiB": ("string", "get", (), {}, ("get",)),
        "HGETALL of 100,000": ("hash", "hgetall", (), {}, ("hgetall",)),
        "LRANGE of 100,000": ("list", "lrange", (0, -1), {}, ("lrange", 0, -1)),
        "XRANGE of 10,000": ("stream", "xrange", (), {}, ("xrange", start, end)),
        "ZRANGE of 100,000 with scores": (
            "zset",
            "zrange_with_scores",
            (0, -1),
            {"withscores": True},
            ("zrange_withscores", full_range),
        ),
    }
    for case, (key_type, name, args, options, (glide_name, *glide_args)) in cases.items():
        key, peer_method = f"bench:large:{key_type}", name.removesuffix("_with_scores")
        compare_text_and_bytes(
            table,
            case,
            partial(getattr(db, name), key, *args),
            partial(getattr(text_client, peer_method), key, *args, **options),
            partial(getattr(db, name), keyrail.typed(key, bytes), *args),
            partial(getattr(bytes_client, peer_method), key, *args, **options),
            partial(getattr(glide_client, glide_name), key, *glide_args),
        )
    binary_keys = [keyrail.typed(key, bytes) for key in keys]
    mgets = [
        (db, keys),
        (text_client, keys),
        (db, binary_keys),
        (bytes_client, keys),
        (glide_client, keys),
    ]
    compare_text_and_bytes(
        table, "MGET of 10,000", *(partial(client.mget, names) for client, names in mgets)
    )


def benchmark_large_replies_async(table, peers):
    text_client = redis.asyncio.Redis(host=HOST, port=peers.port, decode_responses=True)
    peers.callback(lambda: peers.runner.run(text_client.aclose()))
    clients = {measure.KEYRAIL: peers.aio[measure.KEYRAIL], "redis-py": text_client}
    for name, *args in [("hgetall", "bench:large:hash"), ("lrange", "bench:large:list", 0, -1)]:
        calls = {peer: partial(getattr(client, name), *args) for peer, client in clients.items()}
        table.add_row(
            f"{name.upper()} of 100,000, text, asyncio",
            {
                peer: measure.make_async_benchmark(peers.runner, call, 1, LARGE_SIZE)
                for peer, call in calls.items()
            },
        )


def compare_text_and_bytes(
    table, case, get_text, peer_get_text, get_bytes, peer_get_bytes, glide_get_bytes
):
    for result_type, calls in [
        ("text", {measure.KEYRAIL: get_text, "redis-py": peer_get_text}),
        (
            "bytes",
            {measure.KEYRAIL: get_bytes, "redis-py": peer_get_bytes, "glide": glide_get_bytes},
        ),
    ]:
        item_count = len(result) if isinstance(result := get_text(), list | dict) else 1
        benchmarks = {
            peer: measure.make_sync_benchmark(call, 1, item_count) for peer, call in calls.items()
        }
        table.add_row(f"{case}, {result_type}", benchmarks)


def benchmark_scans(table, peers):
    text_client = peers.enter_context(redis.Redis(HOST, peers.port, decode_responses=True))
    clients = {measure.KEYRAIL: peers.sync[measure.KEYRAIL], "redis-py": text_client}

    def make_scan_benchmark(client, name, *args):
        def scan_all_elements():
            return list(getattr(client, name)(*args, count=1000))

        return measure.make_sync_benchmark(scan_all_elements, 1, len(scan_all_elements()))

    for case, *call in [
        ("scan_iter of 10,000", "scan_iter"),
        ("hscan_iter of 100,000", "hscan_iter", "bench:large:hash"),
        ("sscan_iter of 100,000", "sscan_iter", "bench:large:set"),
    ]:
        table.add_row(
            case, {peer: make_scan_benchmark(client, *call) for peer, client in clients.items()}
        )


def benchmark_receiving(table, peers):
    """Measure subscribers that each read bursts, which a script publishes on a separate channel."""
    publisher, runner = peers.sync["redis-py"], peers.runner
    script = publisher.register_script(
        "for _ = 1, ARGV[3] do redis.call('PUBLISH', ARGV[1], ARGV[2]) end"
    )

    def publish_burst(channel):
        script(args=[channel, VALUE, BURST_SIZE])

    def make_sync_receiver(channel, get_message):
        def receive_burst():
            publish_burst(channel)
            for _ in range(BURST_SIZE):
                get_message()

        return measure.make_sync_benchmark(receive_burst, 1, BURST_SIZE)

    def make_async_receiver(channel, get_message):
        async def receive_burst():
            publish_burst(channel)
            for _ in range(BURST_SIZE):
                await get_message()

        return measure.make_async_benchmark(runner, receive_burst, 1, BURST_SIZE)

    async def subscribe_async(name, channel):
        client = peers.aio[name]
        if name == measure.KEYRAIL:
            return (await client.subscribe(channel)).__anext__
        if name == "glide":
            await client.subscribe({channel})
            return client.get_pubsub_message
        pubsub = client.pubsub()
        await pubsub.subscribe(channel)
        await pubsub.get_message(timeout=None)
        peers.callback(lambda: runner.run(pubsub.aclose()))
        return pubsub.listen().__anext__

    redis_py_pubsub = peers.enter_context(publisher.pubsub())
    redis_py_pubsub.subscribe("bench:2")
    redis_py_pubsub.get_message(timeout=None)
    peers.sync["glide"].subscribe({"bench:3"})
    benchmarks = {
        measure.KEYRAIL: make_sync_receiver(
            "bench:1", peers.sync[measure.KEYRAIL].subscribe("bench:1").__next__
        ),
        "redis-py": make_sync_receiver("bench:2", redis_py_pubsub.listen().__next__),
        "glide": make_sync_receiver("bench:3", peers.sync["glide"].get_pubsub_message),
    }
    table.add_row("pub/sub: receiving, blocking", benchmarks)
    benchmarks = {
        name: make_async_receiver(
            f"bench:{name}", runner.run(subscribe_async(name, f"bench:{name}"))
        )
        for name in (measure.KEYRAIL, "redis-py", "glide")
    }
    table.add_row("pub/sub: receiving, asyncio", benchmarks)


def run_suite(
    benchmarks=(
        benchmark_tasks,
        benchmark_threads,
        benchmark_receiving,
        benchmark_large_replies,
        benchmark_large_replies_async,
        benchmark_scans,
    ),
):
    with create_real_server() as server, asyncio.Runner() as runner, Peers(server, runner) as peers:
        populate_database(peers.sync[measure.KEYRAIL])
        table = measure.ComparisonTable()
        for benchmark in benchmarks:
            benchmark(table, peers)
