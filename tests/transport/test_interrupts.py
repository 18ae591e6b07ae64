"""Raise at each point where Python could run a signal handler, and check that nothing leaks."""

import gc
import itertools

import pytest

import keyrail
from harness.calling import run_with_interrupt_at, wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def run_batch(db):
    with db.batch() as pipeline:
        pipeline.incr("n")


def run_watched_transaction(db):
    with db.transaction(watch=["n"]) as commands:
        commands.incr("n")


def open_subscription(db):
    with db.subscribe("channel"):
        pass


@pytest.mark.parametrize(
    "operation",
    [
        lambda db: db.incr("n"),
        lambda db: (db.rpush("list", 1), db.blpop("list", 1)),
        run_batch,
        run_watched_transaction,
        open_subscription,
    ],
)
def test_interrupt_does_not_leak_pool_slot(real_redis, redis_py_client, operation):
    with keyrail.connect(real_redis.url, timeout=10) as db:
        for interrupt_index in itertools.count():
            operation(db)
            if not run_with_interrupt_at(lambda: operation(db), interrupt_index):
                break
            if any(pool.used for pool in db.pool_stats()):
                gc.collect()
            if operation is open_subscription:  # its connection is released by a background thread
                wait_until(lambda: not any(pool.used for pool in db.pool_stats()))
            assert not any(pool.used for pool in db.pool_stats()), interrupt_index
            assert db.echo("hello") == "hello"
    assert interrupt_index > 10


def test_subscription_is_usable_after_interrupted_read(real_redis):
    with keyrail.connect(real_redis.url, timeout=10) as db, db.subscribe("channel") as messages:
        for interrupt_index in itertools.count():
            if not run_with_interrupt_at(lambda: messages.get(0), interrupt_index):
                break
            messages.add("other")
            while messages.get(0):
                pass
    assert interrupt_index > 10
