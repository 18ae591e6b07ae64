import asyncio
import itertools
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

import keyrail
from harness import servers
from harness.calling import run_with_interrupt_at, wait_until
from harness.deployments.cluster import ClusterDeployment
from harness.servers import HOST
from keyrail.client.primitives.companion_keys import build_companion_key
from keyrail.protocol.hash_slots import SLOT_COUNT, get_key_slot
from keyrail.transport import retry
from tests.transport.test_threads import run_in_child_process

RECORDED_HASHES = json.loads(Path(__file__).with_name("lock_0_2_0.json").read_text())
"""The hash that keyrail 0.2.0 stored for `lock("job", ttl=30)`."""


def get_companion_key(name, namespace_prefix=""):
    return build_companion_key(namespace_prefix, name, "keyrail-fence")


def test_lock_is_exclusive_and_tokens_increase(db):
    first_lock, second_lock = db.lock("job"), db.lock("job", wait=0.02)
    with first_lock as held_lock:
        token = held_lock.token
        assert not second_lock.acquire(0)
        with pytest.raises(keyrail.LockBusy), second_lock:
            pytest.fail("the block ran")
        held_lock.extend(60)
        assert held_lock.token == token
    assert second_lock.acquire()
    assert second_lock.token > token
    second_lock.release()
    with pytest.raises(keyrail.LockLost, match="not held"):
        second_lock.release()
    assert list(db.scan_iter()) == [get_companion_key("job", "test:")]
    assert 0 < db.ttl(get_companion_key("job", "test:")) <= 300


def test_expired_holder_cannot_extend_or_release_the_next_lease(db):
    expired_lock, next_lock = db.lock("job", ttl=0.02), db.lock("job")
    assert expired_lock.acquire()
    assert next_lock.acquire(10)
    assert next_lock.token > expired_lock.token
    for action in (expired_lock.extend, expired_lock.release):
        with pytest.raises(keyrail.LockLost, match="lease expired"):
            action()
    assert not expired_lock.acquire(0)
    next_lock.release()


def test_block_raises_lock_lost_after_expiry_unless_its_body_raised(db):
    def hold_lock_past_expiry(error):
        with db.lock("job", ttl=0.01), db.lock("job", wait=10):
            if error:
                raise error

    with pytest.raises(keyrail.LockLost):
        hold_lock_past_expiry(None)
    with pytest.raises(ZeroDivisionError):
        hold_lock_past_expiry(ZeroDivisionError())


def test_tokens_increase_after_token_key_loss_or_clock_rollback(db):
    with db.lock("job") as held_lock:
        previous_token = held_lock.token
    companion_key = get_companion_key("job", "test:")
    assert db.delete(companion_key) == 1
    with db.lock("job") as held_lock:
        assert held_lock.token > previous_token
    future_token = previous_token + 10**9
    db.hset(companion_key, "token", future_token)
    with db.lock("job") as held_lock:
        assert held_lock.token == future_token + 1


def test_a_read_only_client_is_refused_a_lock(connect, url):
    with pytest.raises(keyrail.PolicyError, match="allow_write"):
        connect(url, policy=keyrail.Policy(allow_write=False)).lock("job").acquire(0)


def test_lock_on_a_key_with_other_data_fails_without_modifying_it(db):
    user = {"owner": "ann", "token": "1"}
    db.hset("user:1", mapping=user)
    with pytest.raises(keyrail.ServerError, match="holds other data"):
        db.lock("user:1").acquire()
    assert (db.hgetall("user:1"), db.ttl("user:1")) == (user, -1)


@pytest.mark.parametrize("shared", [False, True])
def test_concurrent_threads_hold_the_lock_one_at_a_time(
    connect, real_redis, redis_py_client, shared
):
    db = connect(real_redis.url, policy=keyrail.Policy(allow_prefixes="app:"))
    shared_lock, tokens = db.lock("app:lock"), []

    def increment_counter_under_lock(_):
        with shared_lock if shared else db.lock("app:lock") as held_lock:
            tokens.append(held_lock.token)
            db.set("app:n", int(db.get("app:n") or 0) + 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment_counter_under_lock, range(40)))
    assert (db.get("app:n"), tokens) == ("40", sorted(set(tokens)))


async def test_cancelled_acquire_leaves_lock_unlocked(proxy, redis_py_client):
    async with keyrail.connect_async(proxy.url, timeout=10) as db:
        async with db.lock("other"):
            pass
        cancelled_event = threading.Event()
        proxy.on_reply = lambda data: cancelled_event.wait(10) and data
        acquire_task = asyncio.ensure_future(db.lock("job").acquire())
        await asyncio.to_thread(wait_until, lambda: redis_py_client.exists("job"))
        acquire_task.cancel()
        cancelled_event.set()
        await asyncio.wait([acquire_task])
        assert acquire_task.cancelled()
        assert await db.lock("job").acquire(0)


async def test_release_cancelled_before_sending_still_releases_lock(real_redis, redis_py_client):
    def cancel_task_until_done():  # as a cancel scope does
        if task.cancel():
            loop.call_soon(cancel_task_until_done)

    async def hold_lock():
        async with lock:
            await asyncio.gather(db.ping(), db.ping())  # a sole caller's write would not be queued
            loop.call_soon(cancel_task_until_done)

    async with keyrail.connect_async(real_redis.url, timeout=10) as db:
        lock, loop = db.lock("job", ttl=600), asyncio.get_running_loop()
        task = asyncio.create_task(hold_lock())
        await asyncio.wait([task])
        assert task.cancelled()
        assert await lock.acquire(10)


@pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_interrupted_with_block_releases_lock(real_redis, redis_py_client):
    def hold_lock():
        with lock:
            profile = sys.getprofile()  # no code can guard the first instruction of `__exit__`
            sys.setprofile(lambda _, event, __: event == "call" and sys.setprofile(profile))

    with keyrail.connect(real_redis.url, timeout=10) as db:
        lock = db.lock("job", ttl=600)
        for interrupt_index in itertools.count():
            assert lock.acquire(0), interrupt_index
            lock.release()
            if not run_with_interrupt_at(hold_lock, interrupt_index):
                break
    assert interrupt_index > 50


@pytest.mark.parametrize("action", ["acquire", "release"])
def test_cleanup_after_unknown_outcome_does_not_release_lock_of_another_holder(
    connect, proxy, redis_py_client, action
):
    db, first_reply = connect(proxy.url, timeout=10), iter([None])
    failing_lock, holder = db.lock("job", ttl=0.02), db.lock("job", ttl=600)
    if action == "release":
        assert failing_lock.acquire()
    assert holder.acquire(10)
    proxy.on_reply = lambda data: next(first_reply, data)
    pytest.raises(keyrail.ConnectionFailed, getattr(failing_lock, action))
    wait_until(lambda: redis_py_client.hexists(get_companion_key("job"), "abandoned"))
    assert redis_py_client.ttl("job") > 500
    assert not failing_lock.acquire(0)
    holder.release()


@pytest.mark.parametrize("dropped_direction", ["reply", "request"])
def test_acquire_with_unknown_outcome_leaves_lock_unlocked(
    connect, proxy, redis_py_client, dropped_direction
):
    db, intercepted_packets = connect(proxy.url, timeout=10), []
    with db.lock("other"):
        pass

    def drop_connection_once(data):
        intercepted_packets.append(data)
        return data if len(intercepted_packets) > 1 else None

    setattr(proxy, f"on_{dropped_direction}", drop_connection_once)
    with pytest.raises(keyrail.ConnectionFailed):
        db.lock("job", ttl=600).acquire()
    wait_until(lambda: redis_py_client.hexists(get_companion_key("job"), "abandoned"))
    if dropped_direction == "request":
        with socket.create_connection((HOST, proxy.upstream_port)) as late_connection:
            late_connection.sendall(intercepted_packets[0])
            assert late_connection.recv(99) == b":0\r\n"
    assert db.lock("job").acquire(0)


def test_a_lock_and_a_redis_py_lock_exclude_each_other(connect, real_redis, redis_py_client):
    keyrail_lock = connect(real_redis.url, namespace="shop").lock("job")
    redis_py_lock = redis_py_client.lock("shop:job", timeout=600, blocking=False)
    with redis_py_lock:
        assert not keyrail_lock.acquire(0)
    with keyrail_lock:
        assert redis_py_lock.locked()
        assert not redis_py_lock.acquire()
    assert redis_py_lock.acquire()
    assert not keyrail_lock.acquire(0)
    redis_py_lock.release()
    assert keyrail_lock.acquire(0)


def test_lock_held_by_version_0_2_0_blocks_acquire_until_lease_expires(db):
    seconds = int(db.admin.time().timestamp())
    remaining_ms = int(RECORDED_HASHES["held"]["until"]) - RECORDED_HASHES["recorded_at_ms"]
    held_lock_hash = RECORDED_HASHES["held"] | {"until": str(seconds * 1000 + remaining_ms)}
    db.hset("job", mapping=held_lock_hash)
    assert not db.lock("job").acquire(0)
    assert db.hgetall("job") == held_lock_hash
    db.hset("job", "until", seconds * 1000 - 1)
    assert db.lock("job").acquire(0)


def test_tokens_continue_from_hash_stored_by_version_0_2_0(db):
    stored_token = int(RECORDED_HASHES["released"]["keyrail:token"]) * 2  # ahead of any clock
    db.hset("job", mapping=RECORDED_HASHES["released"] | {"keyrail:token": stored_token})
    for expected_token in (stored_token + 1, stored_token + 2):
        with db.lock("job") as held_lock:
            assert held_lock.token == expected_token
    assert not db.exists("job")


def test_lock_lost_is_raised_after_version_0_2_0_client_acquires_the_lock(db):
    lock = db.lock("job")
    assert lock.acquire(0)
    db.delete("job")
    db.hset("job", mapping=RECORDED_HASHES["held"])
    for action in (lock.extend, lock.release):
        with pytest.raises(keyrail.LockLost):
            action()
    assert db.hgetall("job") == RECORDED_HASHES["held"]


@pytest.mark.parametrize("build", ["keyrail", "redis-6.2", "redis-7.4", "valkey-9.1"])
def test_lock_can_be_extended_and_released_at_maxmemory(build):
    server = (
        servers.create_keyrail_server()
        if build == "keyrail"
        else servers.create_real_server(build=build)
    )
    with (
        server,
        redis.Redis(port=server.port) as admin_client,
        keyrail.connect(server.url, timeout=10) as db,
    ):
        admin_client.set("other", "value")
        with db.lock("job", ttl=600) as held_lock:
            admin_client.config_set("maxmemory", 1)
            held_lock.extend(900)
            assert admin_client.ttl("job") > 600
        assert not admin_client.exists("job")
        with pytest.raises(keyrail.ServerError, match="OOM"):
            db.lock("job").acquire(0)
        assert not admin_client.exists("job")


@pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks:DeprecationWarning")
def test_forked_child_does_not_inherit_lock_and_acquires_it_after_release(
    real_redis, redis_py_client
):
    def run_child():
        with pytest.raises(keyrail.LockLost, match="not held"):
            lock.release()
        assert not lock.acquire(0)
        db.rpush("forked", 1)
        assert lock.acquire(10)

    def release_lock_after_fork():
        assert db.blpop("forked", 10)
        lock.release()

    with keyrail.connect(real_redis.url, timeout=10) as db, ThreadPoolExecutor(1) as thread:
        lock = db.lock("job", ttl=600)
        assert thread.submit(lock.acquire).result()
        release_future = thread.submit(release_lock_after_fork)
        run_in_child_process(run_child)
        release_future.result()
        assert not lock.acquire(0)


def test_acquiring_waits_for_a_slot_migration(monkeypatch):
    # Each call stops retrying after five attempts, as it would at its timeout.
    monkeypatch.setattr(
        retry, "get_backoff_delay", lambda failure_count: 3600 * (failure_count > 3)
    )
    with (
        ClusterDeployment(replicas=0) as cluster,
        keyrail.connect(cluster.url, timeout=10) as db,
        ThreadPoolExecutor() as threads,
    ):
        holder, waiter = db.lock("job", 600), db.lock("job", 60)
        assert holder.acquire()
        first_token = holder.token
        with cluster.migrate_slot("job") as migration:
            migration.move_keys("job")
            holder.extend()
            holder.release()
            with pytest.raises(keyrail.ServerError, match=r"TRYAGAIN.*not_run"):
                waiter.acquire(0)
            acquire_future = threads.submit(waiter.acquire)
            wait_until(lambda: acquire_future.done() or cluster.count_errors("TRYAGAIN") > 20)
        assert acquire_future.result()
        assert waiter.token > first_token


def test_lock_is_acquired_when_policy_allows_only_its_name(connect, url):
    policy = keyrail.Policy(allow_prefixes="shop:job", strict=True)
    with connect(url, namespace="shop", policy=policy).lock("job") as held_lock:
        assert held_lock.token


@pytest.mark.parametrize("name", [None, 7, "\ud800", keyrail.Key("job:{id}")])
def test_an_invalid_lock_name_is_an_argument_error(name):
    with pytest.raises(keyrail.ArgumentError):
        keyrail.connect("memory://").lock(name).acquire(0)


@given(st.sampled_from(["", "shop:"]), st.text("{}a:\xe9\udcff", max_size=8))
def test_token_key_hashes_to_same_slot_as_lock_key(prefix, name):
    companion_key = get_companion_key(name, prefix)
    assert companion_key.startswith(f"{name}:")
    assert get_key_slot(prefix + companion_key) == get_key_slot(prefix + name)
    assert prefix + companion_key == get_companion_key(prefix + name)


def test_token_key_suffix_exists_for_every_slot():
    names = {get_key_slot(name): name for name in map("}}{}".format, range(200_000))}
    assert len(names) == SLOT_COUNT
    assert all(get_key_slot(get_companion_key(name)) == slot for slot, name in names.items())


def test_token_key_names_are_stable():
    assert get_companion_key("shop:job") == "shop:job:keyrail-fence:{shop:job}"
    assert get_companion_key("job}") == "job}:keyrail-fence:3us"
    assert get_companion_key("{shop}:job") == "{shop}:job:keyrail-fence:"


def test_thread_that_shares_a_lock_object_is_woken_by_the_release(url):
    with keyrail.connect(url, timeout=600) as db, ThreadPoolExecutor(1) as thread:
        lock = db.lock("job", ttl=600)
        assert lock.acquire(0)
        acquire_future = thread.submit(lock.acquire, 30)
        wait_until(lambda: lock._local_waiters)
        lock.release()
        assert acquire_future.result(10)


async def test_task_on_another_loop_that_shares_a_lock_object_is_woken_by_the_release(url):
    async with keyrail.connect_async(url, timeout=600) as db:
        lock = db.lock("job", ttl=600)
        assert await lock.acquire(0)
        acquire_future = asyncio.create_task(asyncio.to_thread(asyncio.run, lock.acquire(30)))
        await asyncio.to_thread(wait_until, lambda: lock._local_waiters)
        await lock.release()
        assert await asyncio.wait_for(acquire_future, 10)


async def test_release_of_a_shared_lock_object_wakes_only_one_task(monkeypatch):
    async def hold_lock():
        async with lock:
            await asyncio.sleep(0)

    async def count_wait(deadline):
        wait_deadlines.append(deadline)
        await wait_for_mutex(deadline)

    async with keyrail.connect_async("memory://shared-lock", timeout=600) as db:
        lock, wait_deadlines = db.lock("job", ttl=600), []
        wait_for_mutex = lock._wait_for_mutex
        monkeypatch.setattr(lock, "_wait_for_mutex", count_wait)
        await asyncio.gather(*(hold_lock() for _ in range(50)))
    assert len(wait_deadlines) == 49


async def test_cancelled_waiter_passes_its_notification_to_the_next_one():
    async with keyrail.connect_async("memory://cancelled-waiter", timeout=600) as db:
        lock = db.lock("job", ttl=600)
        assert await lock.acquire(0)
        cancelled_task, next_task = (asyncio.create_task(lock.acquire(600)) for _ in range(2))
        await asyncio.to_thread(wait_until, lambda: len(lock._local_waiters) == 2)
        await lock.release()
        cancelled_task.cancel()
        assert await asyncio.wait_for(next_task, 10)


@pytest.mark.parametrize("code", ["ASK", "MOVED"])
def test_acquire_retries_a_call_that_timed_out_at_a_redirect(monkeypatch, code):
    async def fail_call_once(*_):
        monkeypatch.undo()
        error = keyrail.ServerError(code, outcome=keyrail.Outcome.NOT_RUN)
        error.code = code
        raise error

    with keyrail.connect(f"memory://redirect-{code}", timeout=10) as db:
        lock = db.lock("job")
        monkeypatch.setattr(lock, "_run_script", fail_call_once)
        assert lock.acquire(10)
