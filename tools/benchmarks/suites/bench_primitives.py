"""Benchmark the rate limiter, the stream consumer and pub/sub fan-out, against real Redis."""

import asyncio
import contextlib
import itertools
import threading
import time

import limits
import limits.aio.strategies
import limits.storage
import limits.strategies
import redis
import redis.asyncio
import rq

import keyrail
from benchmarks import measure
from harness.servers import HOST, create_real_server

LIMIT, SUBJECTS = 1000, [f"user{number}" for number in range(5000)]
LIMITS_STRATEGIES = {
    "limits fixed window": "FixedWindowRateLimiter",
    "limits moving window": "MovingWindowRateLimiter",
    "limits sliding window": "SlidingWindowCounterRateLimiter",
}
JOBS_PER_ROUND = 200
TASK_COUNT, THREAD_COUNT, PAYLOAD = 500, 50, "x" * 100

job_end_times: list[float] = []


def run_empty_job():
    job_end_times.append(time.perf_counter())


class BurstWorker(rq.SimpleWorker):
    """It omits the thread for remote commands, which takes seconds to stop after each round."""

    def subscribe(self):
        pass

    def unsubscribe(self):
        pass


def cycle_subjects(hit, *leading_args):
    subjects = itertools.cycle(SUBJECTS)
    return lambda: hit(*leading_args, next(subjects))


def build_limiter_calls(db, strategies, storage):
    calls = {measure.KEYRAIL: cycle_subjects(db.rate_limiter("api", LIMIT, 60).hit)}
    for name, class_name in LIMITS_STRATEGIES.items():
        strategy = getattr(strategies, class_name)(storage)
        rate = limits.RateLimitItemPerMinute(LIMIT, namespace=class_name)
        calls[name] = cycle_subjects(strategy.hit, rate)
    return calls


def benchmark_rate_limiter(table, server, runner):
    with keyrail.connect(server.url) as db:
        storage = limits.storage.storage_from_string(server.url)
        calls = build_limiter_calls(db, limits.strategies, storage)
        for case, thread_count in [("one blocking caller", 1), ("8 threads", 8)]:
            benchmarks = {
                name: measure.make_sync_benchmark(call, thread_count)
                for name, call in calls.items()
            }
            table.add_row(f"rate limiter, {case}", benchmarks)
    async_db = keyrail.connect_async(server.url)
    storage = limits.storage.storage_from_string(f"async+{server.url}", implementation="redispy")
    calls = build_limiter_calls(async_db, limits.aio.strategies, storage)
    benchmarks = {name: measure.make_async_benchmark(runner, call) for name, call in calls.items()}
    table.add_row("rate limiter, asyncio, 64 tasks", benchmarks)
    runner.run(async_db.aclose())


def make_worker_benchmark(enqueue_job, run_worker):
    """Return a benchmark that times a worker from its first job to its last."""

    def run_round():
        for _ in range(JOBS_PER_ROUND):
            enqueue_job()
        job_end_times.clear()
        cpu_time = time.process_time()
        run_worker()
        cpu_seconds = time.process_time() - cpu_time
        assert len(job_end_times) == JOBS_PER_ROUND
        latencies = [end - start for start, end in itertools.pairwise(job_end_times)]
        return measure.RoundResult(len(latencies), sum(latencies), cpu_seconds, latencies)

    return run_round


def benchmark_consumer(table, server):
    def run_consumer():
        with db.consumer("jobs", "workers") as consumer:
            for delivery in itertools.islice(consumer, JOBS_PER_ROUND):
                with delivery:
                    run_empty_job()

    def run_rq_worker():
        BurstWorker([queue], connection=client).work(burst=True, logging_level="WARNING")

    with keyrail.connect(server.url) as db, redis.Redis(HOST, server.port) as client:
        queue = rq.Queue(connection=client)
        benchmarks = {
            measure.KEYRAIL: make_worker_benchmark(
                lambda: db.xadd("jobs", {"job": "empty"}), run_consumer
            ),
            "RQ SimpleWorker": make_worker_benchmark(
                lambda: queue.enqueue(run_empty_job, result_ttl=0), run_rq_worker
            ),
        }
        table.add_row("consumer, empty jobs, one worker", benchmarks)


def benchmark_task_fan_out(table, server, runner):
    """Publish one message at a time, and wait until every listening task has received it."""
    publisher, tasks = redis.Redis(HOST, server.port), []

    async def start_listeners(channel, subscribe):
        remaining_count, done_event = 0, asyncio.Event()

        async def listen(messages):
            nonlocal remaining_count
            async for _ in messages:
                remaining_count -= 1
                if not remaining_count:
                    done_event.set()

        async def broadcast():
            nonlocal remaining_count
            remaining_count = TASK_COUNT
            done_event.clear()
            publisher.publish(channel, PAYLOAD)
            await done_event.wait()

        for _ in range(TASK_COUNT):
            tasks.append(asyncio.create_task(listen(await subscribe(channel))))
        return measure.make_async_benchmark(runner, broadcast, 1, TASK_COUNT)

    async def subscribe_with_redis_py(channel):
        await (pubsub := client.pubsub()).subscribe(channel)
        await pubsub.get_message(timeout=None)
        return pubsub.listen()

    async def stop_listeners():
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await db.aclose()
        await client.aclose()

    db = keyrail.connect_async(server.url)
    client = redis.asyncio.Redis(host=HOST, port=server.port, max_connections=TASK_COUNT)
    benchmarks = {
        measure.KEYRAIL: runner.run(start_listeners("tasks:keyrail", db.subscribe)),
        "redis-py": runner.run(start_listeners("tasks:redis-py", subscribe_with_redis_py)),
    }
    table.add_row(f"fan-out to {TASK_COUNT} tasks", benchmarks)
    runner.run(stop_listeners())
    publisher.close()


def benchmark_thread_fan_out(table, server):
    """Publish one message at a time, and wait until every listening thread has received it."""

    def start_listeners(channel, subscribe):
        received_counter, done_lock = itertools.count(1), threading.Lock()

        def listen(messages):
            for _ in messages:
                if stop_event.is_set():
                    return
                if next(received_counter) % THREAD_COUNT == 0:
                    done_lock.release()

        def broadcast():
            client.publish(channel, PAYLOAD)
            done_lock.acquire()

        done_lock.acquire()
        for _ in range(THREAD_COUNT):
            thread = threading.Thread(target=listen, args=(subscribe(channel),))
            thread.start()
            stack.callback(thread.join)
        stack.callback(client.publish, channel, "stop")
        stack.callback(stop_event.set)
        return measure.make_sync_benchmark(broadcast, 1, THREAD_COUNT)

    def subscribe_with_redis_py(channel):
        (pubsub := client.pubsub()).subscribe(channel)
        pubsub.get_message(timeout=None)
        return pubsub.listen()

    with (
        keyrail.connect(server.url) as db,
        redis.Redis(HOST, server.port) as client,
        contextlib.ExitStack() as stack,
    ):
        stop_event = threading.Event()
        benchmarks = {
            measure.KEYRAIL: start_listeners("threads:keyrail", db.subscribe),
            "redis-py": start_listeners("threads:redis-py", subscribe_with_redis_py),
        }
        table.add_row(f"fan-out to {THREAD_COUNT} threads", benchmarks)


def run_suite():
    with create_real_server() as server, asyncio.Runner() as runner:
        table = measure.ComparisonTable()
        benchmark_rate_limiter(table, server, runner)
        benchmark_consumer(table, server)
        benchmark_task_fan_out(table, server, runner)
        benchmark_thread_fan_out(table, server)
