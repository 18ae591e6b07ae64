"""The primitives and shared subscriptions keep their guarantees while a primary is replaced.

Each workload runs in a loop on its own threads before, during and after the fault.
"""

import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness import postgres
from harness.calling import get_outcome, wait_until
from harness.lanes import MatrixEntry, list_matrix_entries

pytestmark = pytest.mark.topologies

TIMEOUT_SECONDS = 60


class RateLimiterWorkload:
    """No allowed hit is forgotten, and none is counted twice."""

    def __init__(self, db, stack):
        self.limiter, self.outcomes = db.rate_limiter("api", 10**6, 3600), Counter()
        self.steps = [self.send_hit]

    def send_hit(self):
        self.outcomes[outcome := get_outcome(lambda: self.limiter.hit("ann"))] += 1
        return outcome == "ok"

    def verify(self):
        used_cost = 10**6 - self.limiter.hit("ann", 0).remaining
        assert self.outcomes["ok"] <= used_cost <= self.outcomes["ok"] + self.outcomes["unknown"]


class IdempotencyWorkload:
    """Two callers repeat every request, and each function runs once."""

    def __init__(self, db, stack):
        self.payments, self.charged_keys = db.idempotency("pay", lease=15), []
        self.next_keys = [0, 0]
        self.steps = [lambda: self.send_request(0), lambda: self.send_request(1)]

    def send_request(self, caller_index):
        key = self.next_keys[caller_index]
        assert self.payments.run(key, lambda: self.charged_keys.append(key) or key) == key
        self.next_keys[caller_index] += 1
        return True

    def verify(self):
        assert sorted(self.charged_keys) == list(range(max(self.next_keys)))
        assert self.payments.run(0, lambda: "ran again") == 0


class ConsumerWorkload:
    """Every added entry is processed or dead-lettered, and none returns after its `ack`."""

    def __init__(self, db, stack):
        self.db, self.jobs, self.numbers = db, keyrail.typed("jobs", int), itertools.count()
        self.added_ids, self.malformed_ids, self.acknowledged_ids = set(), set(), []
        self.consumer = stack.enter_context(
            db.consumer(self.jobs, "mailers", claim_after=2, max_deliveries=100)
        )
        self.processed_ids = set()
        self.steps = [self.add_entry, self.process_entry]

    def add_entry(self):
        if next(self.numbers) % 10:
            self.added_ids.add(self.db.xadd(self.jobs, {"n": 1}))
        else:
            self.malformed_ids.add(self.db.xadd("jobs", {"n": "text"}))
        return True

    def process_entry(self):
        if delivery := self.consumer.get(0.05):
            self.processed_ids.add(delivery.id)
            delivery.ack()
            self.acknowledged_ids.append(delivery.id)
        return bool(delivery)

    def verify(self):
        wait_until(
            lambda: not (self.process_entry() or self.db.xpending("jobs", "mailers").pending),
            TIMEOUT_SECONDS,
        )
        assert self.added_ids <= self.processed_ids
        assert len(set(self.acknowledged_ids)) == len(self.acknowledged_ids)
        dead_ids = {entry.fields["header:dead-letter-id"] for entry in self.db.xrange("jobs:dead")}
        assert self.malformed_ids <= dead_ids


class LockWorkload:
    """The holder keeps the lock, and renews it on the new primary."""

    def __init__(self, db, stack):
        self.db, self.lock = db, stack.enter_context(db.lock("job", ttl=20, auto_renew=True))
        self.steps = [self.try_acquire]

    def try_acquire(self):
        assert not self.db.lock("job").acquire(0)
        return True

    def verify(self):
        wait_until(lambda: self.db.pttl("job") > 19_000, TIMEOUT_SECONDS)
        assert not self.lock.lost


class SubscriptionWorkload:
    """Every subscription has a `Gap` wherever it missed a message, and then receives again."""

    def __init__(self, db, stack):
        self.db, self.channel, self.next_number = db, keyrail.typed("news", int), 0
        self.subscriptions = [stack.enter_context(db.subscribe(self.channel)) for _ in range(10)]
        self.steps = [self.publish_number]

    def publish_number(self):
        receiver_count = self.db.publish(self.channel, self.next_number)
        self.next_number += 1
        return bool(receiver_count)

    def verify(self):
        wait_until(lambda: all(subscription.connected for subscription in self.subscriptions))
        self.db.publish(self.channel, last_number := self.next_number + 1)
        for subscription in self.subscriptions:
            previous_number, has_gap = -1, False
            while isinstance(item := subscription.get(TIMEOUT_SECONDS), keyrail.Gap) or (
                item.data != last_number
            ):
                if isinstance(item, keyrail.Message):
                    assert has_gap or item.data <= previous_number + 1
                    previous_number = item.data
                has_gap = isinstance(item, keyrail.Gap)


WORKLOAD_CLASSES = [
    RateLimiterWorkload,
    IdempotencyWorkload,
    ConsumerWorkload,
    LockWorkload,
    SubscriptionWorkload,
]


def verify_workloads_during_fault(db, inject_fault):
    stop_event, success_counts = threading.Event(), Counter()

    def repeat_step(step):
        while not stop_event.wait(0.005):
            with contextlib.suppress(keyrail.Error):
                success_counts[step] += step()

    def wait_for_progress():
        previous_counts = success_counts.copy()
        wait_until(
            lambda: (
                any(future.done() and future.result() for future in futures)  # raises its failure
                or all(success_counts[step] >= previous_counts[step] + 10 for step in steps)
            ),
            TIMEOUT_SECONDS,
        )

    with contextlib.ExitStack() as stack:
        workloads = [workload_class(db, stack) for workload_class in WORKLOAD_CLASSES]
        steps = [step for workload in workloads for step in workload.steps]
        with ThreadPoolExecutor(len(steps)) as threads:
            futures = [threads.submit(repeat_step, step) for step in steps]
            try:
                wait_for_progress()
                inject_fault()
                wait_for_progress()
            finally:
                stop_event.set()
        for future in futures:
            future.result()
        for workload in workloads:
            workload.verify()


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel"))
def test_guarantees_hold_when_the_primary_is_killed_under_sentinel(connect, matrix_entry):
    def kill_primary():
        (former_primary := deployment.primary).kill()
        deployment.wait_for_new_primary(former_primary)

    with matrix_entry.deploy() as deployment:
        verify_workloads_during_fault(connect(deployment.url, timeout=3), kill_primary)


@pytest.mark.lanes
def test_guarantees_hold_when_sentinel_replaces_a_running_primary(connect):
    with MatrixEntry("sentinel", "redis-7.4").deploy() as deployment:
        verify_workloads_during_fault(connect(deployment.url, timeout=3), deployment.promote)


@pytest.mark.lanes
def test_guarantees_hold_when_the_postgresql_gateway_is_killed(connect, postgresql):
    def restart_gateway():
        gateway.kill()
        gateway.start()

    url, schema = postgresql(postgres.BUILDS[0]).url, postgres.generate_schema_name()
    with postgres.create_gateway(url, "--schema", schema) as gateway:
        postgres.connect_when_ready(gateway).close()
        verify_workloads_during_fault(connect(gateway.url, timeout=3), restart_gateway)
