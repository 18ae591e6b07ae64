import asyncio
import gc
import threading

import pytest

import keyrail
from harness.calling import wait_until
from keyrail.client.primitives import lock as lock_module

RENEWAL_MARKER = lock_module._RENEW.sha.encode()


def test_lock_is_held_while_its_process_lives_and_free_after_kill(
    real_redis, redis_py_client, start_holder
):
    holder = start_holder(real_redis.url, "with db.lock('job', 1.5, auto_renew=True): hold()")
    with keyrail.connect(real_redis.url, timeout=10) as db:
        assert not db.lock("job").acquire(2)
        holder.kill()
        assert db.lock("job").acquire(10)


def test_renewal_continues_after_a_dropped_reply(connect, proxy, drop_next_reply):
    drop_next_reply(RENEWAL_MARKER)
    with connect(proxy.url).lock("job", ttl=2, auto_renew=True) as lock:
        wait_until(lambda: proxy.requests.count(RENEWAL_MARKER) > 3)  # the first lease has ended
        assert (lock.lost, proxy.accepted_count) == (False, 2)


def test_holder_is_told_when_another_client_owns_the_lock(connect, real_redis, redis_py_client):
    losses = []
    lock = connect(real_redis.url).lock(
        "job", 0.6, auto_renew=True, on_lost=lambda: losses.append(1)
    )
    assert lock.acquire()
    redis_py_client.set("job", "another owner")
    wait_until(lambda: losses)
    assert lock.lost
    for action in (lock.extend, lock.release):
        with pytest.raises(keyrail.LockLost):
            action()
    assert (losses, lock.lost, redis_py_client.ttl("job")) == ([1], False, -1)


def test_unreachable_holder_knows_of_the_loss_before_another_client_acquires(
    connect, proxy, real_redis
):
    lost_event = threading.Event()
    db = connect(proxy.url, timeout=3600)
    lock = db.lock("job", ttl=0.5, auto_renew=True, on_lost=lost_event.set)
    assert lock.acquire()
    proxy.drop_traffic()
    assert connect(real_redis.url).lock("job").acquire(10)
    assert lock.lost
    assert lost_event.wait(10)


def test_release_of_a_lost_lock_raises_lock_lost_during_an_outage(connect, proxy):
    lost_event = threading.Event()
    lock = connect(proxy.url, timeout=0.5).lock("job", 0.1, auto_renew=True, on_lost=lost_event.set)
    assert lock.acquire()
    proxy.refuse_connections()
    assert lost_event.wait(10)
    with pytest.raises(keyrail.LockLost):
        lock.release()
    proxy.listen()


async def test_on_lost_can_cancel_the_holding_task(url):
    async def hold_lock():
        async with db.lock("job", 0.3, auto_renew=True, on_lost=asyncio.current_task().cancel):
            await db.delete("job")
            await asyncio.sleep(60)

    async with keyrail.connect_async(url, timeout=10) as db:
        await asyncio.wait([task := asyncio.create_task(hold_lock())])
        assert task.cancelled()


def test_lost_follows_the_lease_without_auto_renew(db):
    lock = db.lock("job", ttl=60)
    assert not lock.lost
    assert lock.acquire()
    lock.extend(120)
    assert not lock.lost
    lock.extend(0.01)
    wait_until(lambda: lock.lost)


def test_auto_renew_never_shortens_the_lease(db):
    with db.lock("job", ttl=30, auto_renew=True) as lock:
        lock.extend(600)
        lock.extend(1)
        assert db.ttl("job") > 500


def test_released_lock_is_not_renewed_or_reported_lost(connect, proxy):
    db, losses = connect(proxy.url), []
    with db.lock("released", ttl=0.9, auto_renew=True, on_lost=lambda: losses.append(1)):
        pass
    proxy.requests.clear()
    with db.lock("held", ttl=1.5, auto_renew=True):
        wait_until(lambda: RENEWAL_MARKER in proxy.requests)
    assert (losses, b"released" in proxy.requests) == ([], False)


def test_unreferenced_lock_expires(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url, timeout=10) as db:
        assert db.lock("job", ttl=0.3, auto_renew=True).acquire()
        gc.collect()
        assert db.lock("job").acquire(10)


def test_many_leases_are_renewed_without_a_thread_each(real_redis, redis_py_client):
    thread_count = threading.active_count()
    with keyrail.connect(real_redis.url, timeout=10) as db:
        locks = [db.lock(f"job:{number}", ttl=3, auto_renew=True) for number in range(200)]
        assert all(lock.acquire() for lock in locks)
        redis_py_client.pexpire("job:199", 2000)
        wait_until(lambda: redis_py_client.pttl("job:199") > 2000)
        assert threading.active_count() < thread_count + 20


def test_invalid_on_lost_is_an_argument_error():
    db = keyrail.connect("memory://")
    with pytest.raises(keyrail.ArgumentError, match="requires auto_renew"):
        db.lock("job", on_lost=print)
    with pytest.raises(keyrail.ArgumentError, match="not an async def"):
        db.lock("job", auto_renew=True, on_lost=asyncio.sleep)
