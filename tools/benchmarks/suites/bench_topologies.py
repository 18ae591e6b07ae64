"""Benchmark a three-primary cluster and a primary under Sentinel, against the peers.

keyrail confirms its writes wherever there is a replica. A peer does so only in rows marked WAIT.
"""

import asyncio
import contextlib
import itertools

import coredis
import glide
import redis.asyncio
import redis.cluster

import keyrail
from benchmarks import measure
from benchmarks.peers import POLICY
from harness.deployments.cluster import ClusterDeployment
from harness.deployments.sentinel import SERVICE, SentinelDeployment
from harness.servers import HOST

KEYS = [f"bench:{number}" for number in range(1000)]
VALUE, BATCH_SIZE, SCANNED_KEY_COUNT = "x" * 100, 500, 30_000


def bind_keys(method, *args):
    keys = itertools.cycle(KEYS)
    return lambda: method(next(keys), *args)


@contextlib.contextmanager
def keep_clients_open(runner, open_clients):
    """Yield the clients from `open_clients(stack)`. One task must both enter and exit coredis."""

    async def hold_clients(clients_future, close_event):
        async with contextlib.AsyncExitStack() as stack:
            clients_future.set_result(await open_clients(stack))
            await close_event.wait()

    async def wait_for_first_result(*futures):
        done_futures, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return done_futures.pop().result()

    loop = runner.get_loop()
    clients_future, close_event = loop.create_future(), asyncio.Event()
    holder_task = loop.create_task(hold_clients(clients_future, close_event))
    try:
        yield runner.run(wait_for_first_result(clients_future, holder_task))
    finally:
        close_event.set()
        runner.run(wait_for_first_result(holder_task))


def make_async_benchmarks(runner, clients, method_name, *args):
    calls = {
        library: bind_keys(getattr(client, method_name), *args)
        for library, client in clients.items()
    }
    return {library: measure.make_async_benchmark(runner, call) for library, call in calls.items()}


def make_sync_benchmarks(clients, thread_count, method_name, *args):
    calls = {
        library: bind_keys(getattr(client, method_name), *args)
        for library, client in clients.items()
    }
    return {
        library: measure.make_sync_benchmark(call, thread_count) for library, call in calls.items()
    }


def benchmark_cluster_async(table, runner, cluster, label):
    port = cluster.nodes[0].port

    async def open_clients(stack):
        enter_context = stack.enter_async_context
        addresses = [glide.NodeAddress(HOST, port)]
        configuration = glide.GlideClusterClientConfiguration(addresses, request_timeout=5000)
        stack.push_async_callback(
            (glide_client := await glide.GlideClusterClient.create(configuration)).close
        )
        return {
            measure.KEYRAIL: await enter_context(keyrail.connect_async(cluster.url, policy=POLICY)),
            "redis-py": await enter_context(
                redis.asyncio.RedisCluster(HOST, port, max_connections=2000)
            ),
            "glide": glide_client,
            "coredis": await enter_context(coredis.RedisCluster(HOST, port)),
        }

    with keep_clients_open(runner, open_clients) as clients:
        table.add_row(
            f"{label}, SET, 64 tasks", make_async_benchmarks(runner, clients, "set", VALUE)
        )
        if len(cluster.nodes) == 3:
            table.add_row(f"{label}, GET, 64 tasks", make_async_benchmarks(runner, clients, "get"))
            readers = {
                measure.KEYRAIL: clients[measure.KEYRAIL].mget,
                "glide": clients["glide"].mget,
            }
            readers["redis-py"] = clients["redis-py"].mget_nonatomic
            calls = {peer: lambda mget=mget: mget(KEYS[:100]) for peer, mget in readers.items()}
            benchmarks = {
                peer: measure.make_async_benchmark(runner, call, 4, 100)
                for peer, call in calls.items()
            }
            table.add_row(f"{label}, keys in MGETs of 100", benchmarks)


def benchmark_cluster_sync(table, cluster):
    def run_batch():
        with keyrail_client.batch() as batch:
            pending = [batch.get(key) for key in KEYS[:BATCH_SIZE]]
        return [pending_result.result() for pending_result in pending]

    def run_pipeline():
        pipeline = redis_py_client.pipeline()
        for key in KEYS[:BATCH_SIZE]:
            pipeline.get(key)
        return pipeline.execute()

    with (
        keyrail.connect(cluster.url, policy=POLICY) as keyrail_client,
        redis.cluster.RedisCluster(HOST, cluster.nodes[0].port) as redis_py_client,
        redis.cluster.RedisCluster(
            HOST, cluster.nodes[0].port, decode_responses=True
        ) as redis_py_text_client,
    ):
        clients = {measure.KEYRAIL: keyrail_client, "redis-py": redis_py_client}
        table.add_row("Cluster, GET, one blocking caller", make_sync_benchmarks(clients, 1, "get"))
        calls = {measure.KEYRAIL: run_batch, "redis-py": run_pipeline}
        benchmarks = {
            peer: measure.make_sync_benchmark(call, 1, BATCH_SIZE) for peer, call in calls.items()
        }
        table.add_row(f"Cluster, GET, batches of {BATCH_SIZE}", benchmarks)
        with keyrail_client.batch() as batch:
            for number in range(SCANNED_KEY_COUNT - len(list(keyrail_client.scan_iter()))):
                batch.set(f"bench:walked:{number}", VALUE)
        # Both do the same work: the policy makes keyrail match the prefix, and its keys are text.
        benchmarks = {
            peer: measure.make_sync_benchmark(
                lambda db=db: list(db.scan_iter("bench:*", 1000)), 1, SCANNED_KEY_COUNT
            )
            for peer, db in (clients | {"redis-py": redis_py_text_client}).items()
        }
        table.add_row(f"Cluster, scan_iter of {SCANNED_KEY_COUNT:,}", benchmarks)


class SetAndWait:
    """redis-py with keyrail's write confirmation: a WAIT in the same round trip, with a check."""

    def __init__(self, client):
        self._client = client

    def set(self, key, value):
        pipeline = self._client.pipeline(transaction=False)
        assert pipeline.set(key, value).wait(1, 5000).execute() == [True, 1]


def benchmark_sentinel(table, runner, deployment):
    sentinels = [(HOST, sentinel.port) for sentinel in deployment.sentinels]

    async def open_clients(stack):
        redis_py_client = redis.asyncio.Sentinel(sentinels).master_for(
            SERVICE, max_connections=2000
        )
        keyrail_client = keyrail.connect_async(deployment.url, policy=POLICY)
        clients = {measure.KEYRAIL: keyrail_client, "redis-py": redis_py_client}
        return {peer: await stack.enter_async_context(client) for peer, client in clients.items()}

    with keep_clients_open(runner, open_clients) as clients:
        table.add_row(
            "Sentinel, confirmed SET, 64 tasks",
            make_async_benchmarks(runner, clients, "set", VALUE),
        )
        table.add_row("Sentinel, GET, 64 tasks", make_async_benchmarks(runner, clients, "get"))
    with (
        keyrail.connect(deployment.url, policy=POLICY) as keyrail_client,
        redis.Sentinel(sentinels).master_for(SERVICE) as redis_py_client,
    ):
        clients = {measure.KEYRAIL: keyrail_client, "redis-py": redis_py_client}
        confirming_clients = {
            measure.KEYRAIL: keyrail_client,
            "redis-py": SetAndWait(redis_py_client),
        }
        for thread_count, callers in ((8, "8 threads"), (1, "one caller")):
            case = f"Sentinel, confirmed SET, {callers}"
            table.add_row(case, make_sync_benchmarks(clients, thread_count, "set", VALUE))
            table.add_row(
                f"{case}, peer with WAIT",
                make_sync_benchmarks(confirming_clients, thread_count, "set", VALUE),
            )


def run_suite():
    table = measure.ComparisonTable()
    with asyncio.Runner() as runner:
        with ClusterDeployment(replicas=0) as cluster:
            benchmark_cluster_async(table, runner, cluster, "Cluster")
            benchmark_cluster_sync(table, cluster)
        with ClusterDeployment(replicas=1) as cluster:
            benchmark_cluster_async(table, runner, cluster, "Cluster with replicas, confirmed")
        with SentinelDeployment(short_timers=False) as deployment:
            benchmark_sentinel(table, runner, deployment)
