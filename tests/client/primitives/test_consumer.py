import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import redis

import keyrail
from harness import servers
from harness.calling import wait_until
from keyrail.client.primitives.consumer import group
from tests.transport.test_threads import run_in_child_process

TIMEOUT_SECONDS = 10


@dataclass
class Job:
    address: str


TYPED_JOBS = keyrail.typed("jobs", Job)


def get_dead_letters(db):
    return [entry.fields for entry in db.xrange(keyrail.typed("jobs:dead", bytes))]


def test_each_group_receives_every_entry_until_it_is_acknowledged(db):
    ids = [db.xadd("jobs", {"n": "0"})]
    for group_name in ("mailers", "auditors"):
        with db.consumer("jobs", group_name) as consumer:
            ids.append(db.xadd("jobs", {"n": str(len(ids))}))
            for index, delivery in zip(range(len(ids)), consumer, strict=False):
                assert (delivery.id, delivery.fields) == (ids[index], {"n": str(index)})
                assert (delivery.delivery_count, delivery.lost) == (1, False)
                assert db.xpending("jobs", group_name).consumers == {consumer.name: 1}
                delivery.ack()
            assert (consumer.get(0), consumer.get(0.01), consumer.connected) == (None, None, True)
        assert db.xpending("jobs", group_name).pending == 0
        assert db.admin.xinfo_consumers("jobs", group_name) == []
    with pytest.raises(keyrail.ClosedError):
        consumer.get(0)


def test_start_id_skips_earlier_entries_only_when_the_group_is_first_created(db):
    db.xadd("jobs", {"n": "old"})
    with db.consumer("jobs", "mailers", start_id="$") as consumer:
        assert consumer.get(0) is None
        db.delete("jobs")
        db.xadd("jobs", {"n": "new"})
        assert consumer.get(0).fields == {"n": "new"}


def test_typed_payload_travels_beside_text_headers(db):
    headers = {"traceparent": "00-ab-cd-01", "tenant": "é"}
    db.xadd(TYPED_JOBS, {"job": Job("ann")}, headers=headers)
    db.xadd("jobs", {"job": '{"address": "bob"}', "traceparent": "00-ef", "source": "go"})
    with db.consumer(TYPED_JOBS, "mailers", headers=["source"]) as consumer:
        first, second = consumer.get(0), consumer.get(0)
    assert (first.fields, first.headers) == ({"job": Job("ann")}, headers)
    assert second.fields == {"job": Job("bob")}
    assert second.headers == {"traceparent": "00-ef", "source": "go"}
    assert db.xrange(TYPED_JOBS)[0].fields == {"job": Job("ann")}
    assert list(db.xrange("jobs")[0].fields) == ["job", "traceparent", "header:tenant"]
    for invalid_headers in ({"attempt": 1}, {"traceparent": "x"}, ["a"]):
        with pytest.raises(keyrail.ArgumentError, match="headers"):
            db.xadd("jobs", {"traceparent": "x"}, headers=invalid_headers)


def test_malformed_entry_is_dead_lettered_and_blocks_nothing(db, caplog):
    db.xadd(TYPED_JOBS, {"job": Job("ann")})
    malformed_id = db.xadd("jobs", {"job": b"\xffsecret"})
    db.xadd(TYPED_JOBS, {"job": Job("bob")})
    with db.consumer(TYPED_JOBS, "mailers") as consumer:
        for address in ("ann", "bob"):
            with consumer.get(0) as delivery:
                assert delivery.fields == {"job": Job(address)}
    assert get_dead_letters(db) == [
        {
            "job": b"\xffsecret",
            "header:dead-letter-stream": b"jobs",
            "header:dead-letter-group": b"mailers",
            "header:dead-letter-id": malformed_id.encode(),
            "header:dead-letter-delivery-count": b"1",
            "header:dead-letter-reason": b"a stream entry cannot be decoded with its key's codec "
            b"(the stored value is not a valid Job)",
        }
    ]
    assert (db.xpending("jobs", "mailers").pending, "secret" in caplog.text) == (0, False)


def test_failing_entry_is_dead_lettered_after_max_deliveries(db):
    db.xadd("jobs", {"n": "1"})
    with db.consumer("jobs", "mailers", max_deliveries=3, backoff=0) as consumer:
        for expected_count in (1, 2, 3):
            with pytest.raises(KeyError), consumer.get(TIMEOUT_SECONDS) as delivery:
                raise KeyError("secret")
            assert delivery.delivery_count == expected_count
        assert consumer.get(0) is None
    (fields,) = get_dead_letters(db)
    assert (fields["n"], fields["header:dead-letter-delivery-count"]) == (b"1", b"3")
    assert fields["header:dead-letter-reason"].endswith(b"ended with KeyError")


def test_only_the_first_settlement_has_an_effect(db):
    db.xadd("jobs", {"n": "1"})
    with db.consumer("jobs", "mailers") as consumer:
        with consumer.get(0) as delivery:
            delivery.nack(delay=0)
        with consumer.get(0) as delivery:
            delivery.reject("unknown address")
            delivery.reject("again")
    assert [fields["header:dead-letter-reason"] for fields in get_dead_letters(db)] == [
        b"unknown address"
    ]


def test_backoff_doubles_up_to_claim_after(clock_server):
    with (
        keyrail.connect(clock_server.url, timeout=10) as db,
        db.consumer(
            "jobs", "mailers", claim_after=5000, backoff=1000, max_deliveries=9
        ) as consumer,
    ):
        db.xadd("jobs", {"n": "1"})
        delivery = consumer.get(0)
        for max_delay in (1000, 2000, 4000, 5000, 5000):
            delivery.nack()
            clock_server.clock.advance(max_delay * 0.45)
            assert consumer.get(0) is None
            clock_server.clock.advance(max_delay * 0.55)
            delivery = consumer.get(0)
            assert delivery is not None
        with pytest.raises(keyrail.ArgumentError, match=r"at most claim_after \(5000 s\)"):
            delivery.nack(delay=5001)


def test_former_owner_cannot_retry_or_reject_a_claimed_entry(clock_server):
    with keyrail.connect(clock_server.url, timeout=10) as db:
        first, second = (db.consumer("jobs", "mailers", claim_after=3600) for _ in range(2))
        for _ in range(2):
            db.xadd("jobs", {"n": "1"})
        stale_deliveries = [first.get(0), first.get(0)]
        clock_server.clock.advance(3600)
        assert [second.get(0).delivery_count for _ in range(2)] == [2, 2]
        stale_deliveries[0].nack(delay=0)
        stale_deliveries[1].reject()
        first.close()
        assert db.xpending("jobs", "mailers").consumers == {second.name: 2}
        assert get_dead_letters(db) == []


def test_heartbeat_reports_that_the_entry_was_claimed(connect, real_redis, redis_py_client):
    redis_py_client.xadd("jobs", {"n": "1"})
    with connect(real_redis.url).consumer("jobs", "mailers", claim_after=0.6) as consumer:
        delivery = consumer.get(0)
        redis_py_client.xclaim("jobs", "mailers", "other", 0, [delivery.id])
        wait_until(lambda: delivery.lost)
    assert redis_py_client.xpending("jobs", "mailers")["consumers"][0]["name"] == "other"


def test_entry_is_kept_while_its_process_lives_and_claimed_after_kill(
    real_redis, redis_py_client, start_holder
):
    redis_py_client.xadd("jobs", {"n": "1"})
    source = "with db.consumer('jobs', 'mailers', claim_after=1.5).get(): hold()"
    holder = start_holder(real_redis.url, source)
    with (
        keyrail.connect(real_redis.url, timeout=10) as db,
        db.consumer("jobs", "mailers", claim_after=1.5) as consumer,
    ):
        assert consumer.get(2) is None
        holder.kill()
        delivery = consumer.get(TIMEOUT_SECONDS)
        assert (delivery.fields, delivery.delivery_count) == ({"n": "1"}, 2)


def test_entry_that_is_never_settled_is_dead_lettered(real_redis, redis_py_client):
    with (
        keyrail.connect(real_redis.url, timeout=10) as db,
        db.consumer("jobs", "mailers", claim_after=0.1, max_deliveries=2) as consumer,
    ):
        db.xadd("jobs", {"n": "1"})
        assert [consumer.get(TIMEOUT_SECONDS).delivery_count for _ in range(2)] == [1, 2]
        gc.collect()
        (fields,) = wait_until(lambda: consumer.get(0) or get_dead_letters(db))
    assert fields["header:dead-letter-delivery-count"] == b"2"


def test_pending_entry_that_was_deleted_is_reported_in_the_dead_letter_stream(db):
    entry_id = db.xadd("jobs", {"n": "1"})
    with db.consumer("jobs", "mailers") as consumer:
        consumer.get(0).nack(delay=0)
        db.xdel("jobs", entry_id)
        assert consumer.get(0) is None
    assert b"deleted" in get_dead_letters(db)[0]["header:dead-letter-reason"]
    assert db.xpending("jobs", "mailers").pending == 0


def test_entry_that_is_deleted_during_its_job_is_dead_lettered_unless_acknowledged(db):
    ids = [db.xadd("jobs", {"n": str(number)}) for number in range(4)]
    with db.consumer("jobs", "mailers") as consumer:
        deliveries = [consumer.get(0) for _ in ids]
        db.xtrim("jobs", maxlen=0)
        deliveries[0].nack()
        deliveries[1].reject()
        deliveries[2].ack()
    assert [fields["n"] for fields in get_dead_letters(db)] == [b"0", b"1"]
    assert [entry.id for entry in db.xpending_range("jobs", "mailers", "-", "+", 9)] == ids[3:]


def test_shutdown_does_not_use_the_last_delivery_but_a_crash_does(url):
    def run_worker(error, settles):
        with db.consumer("jobs", "mailers", max_deliveries=1) as consumer:
            delivery = consumer.get(0)
            assert delivery.delivery_count == 1
            with delivery if settles else nullcontext():
                raise error

    with keyrail.connect(url, timeout=10) as db:
        db.xadd("jobs", {"n": "1"})
        for error, settles in [
            (KeyboardInterrupt, True),
            (KeyboardInterrupt, False),
            (KeyError, False),
        ]:
            pytest.raises(error, run_worker, error, settles)
        assert db.consumer("jobs", "mailers", max_deliveries=1).get(0) is None
        assert len(get_dead_letters(db)) == 1


@pytest.mark.parametrize("limit_name", ["max_value_bytes", "max_reply_bytes"])
def test_entry_over_a_size_limit_blocks_nothing(connect, url, limit_name):
    db = connect(url, policy=keyrail.Policy(**{limit_name: 5000}))
    entry_id = connect(url).xadd("jobs", {"n": "x" * 6000})
    with db.consumer("jobs", "mailers", max_deliveries=2) as consumer:
        while delivery := consumer.get(0):
            delivery.nack(delay=0)
    (fields,) = get_dead_letters(db)
    assert (fields["header:dead-letter-id"], "n" in fields) == (entry_id.encode(), False)
    assert db.xpending("jobs", "mailers").pending == 0


@pytest.mark.parametrize(
    "marker",
    [b"XREADGROUP", b"XACK", b"jobs:dead", group._TRANSFER.sha.encode(), group._JOIN.sha.encode()],
    ids=["read", "ack", "dead letter", "nack", "join"],
)
def test_no_entry_is_lost_after_a_dropped_reply(
    connect, proxy, redis_py_client, drop_next_reply, marker
):
    for address in ('"ann"', "malformed", '"bob"'):
        redis_py_client.xadd("jobs", {"job": f'{{"address": {address}}}'})
    db, addresses = connect(proxy.url), []
    drop_next_reply(marker)
    with db.consumer(TYPED_JOBS, "mailers", claim_after=1, backoff=0) as consumer:
        while len(addresses) < 2:
            with consumer.get(TIMEOUT_SECONDS) as delivery:
                if delivery.delivery_count == 1:
                    delivery.nack()
                else:
                    addresses.append(delivery.fields["job"].address)
    assert (sorted(addresses), db.xpending("jobs", "mailers").pending) == (["ann", "bob"], 0)
    assert len({fields["header:dead-letter-id"] for fields in get_dead_letters(db)}) == 1
    assert proxy.accepted_count > 1


def test_consumer_continues_after_an_outage(connect, proxy, redis_py_client):
    with connect(proxy.url, timeout=0.5).consumer("jobs", "mailers") as consumer:
        proxy.refuse_connections()
        assert (consumer.get(0), consumer.connected) == (None, False)
        redis_py_client.xadd("jobs", {"n": "1"})
        proxy.listen()
        with consumer.get(TIMEOUT_SECONDS):
            proxy.refuse_connections()
            threading.Timer(0.7, proxy.listen).start()
        assert redis_py_client.xpending("jobs", "mailers")["pending"] == 0


def test_consumer_drains_a_full_server():
    with (
        servers.create_real_server() as server,
        redis.Redis(port=server.port) as admin,
        keyrail.connect(server.url, timeout=10) as db,
    ):
        db.xgroup_create("jobs", "mailers", mkstream=True)
        db.xadd("jobs", {"n": "1"})
        admin.config_set("maxmemory", 1)
        with db.consumer("jobs", "mailers") as consumer:
            consumer.get(0).nack(delay=0)
            consumer.get(0).ack()
        assert db.xpending("jobs", "mailers").pending == 0


def test_close_releases_unsettled_entries_but_not_a_running_block(db):
    ids = [db.xadd("jobs", {"n": str(number)}) for number in range(2)]
    first, second = (db.consumer("jobs", "mailers", claim_after=3600) for _ in range(2))
    unsettled_delivery = first.get(0)
    with first.get(0):
        first.close()
        assert (second.get(0).id, second.get(0)) == (unsettled_delivery.id, None)
    assert [entry.id for entry in db.xpending_range("jobs", "mailers", "-", "+", 9)] == ids[:1]


def test_close_releases_more_entries_than_one_page(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url, timeout=10) as db:
        with db.consumer("jobs", "mailers", claim_after=3600) as consumer:
            db.eval("for _ = 1, 2500 do redis.call('XADD', KEYS[1], '*', 'n', 1) end", 1, "jobs")
            db.xreadgroup("mailers", consumer.name, {"jobs": ">"})
        assert db.xpending("jobs", "mailers").consumers == {"keyrail-retry": 2500}


def test_stop_from_a_signal_handler_ends_iteration_after_the_current_entry(url):
    with keyrail.connect(url, timeout=10) as db, db.consumer("jobs", "mailers") as consumer:
        ids, received_ids = [db.xadd("jobs", {"n": "1"}) for _ in range(2)], []
        previous_handler = signal.signal(signal.SIGUSR1, lambda *_: consumer.stop())
        try:
            for delivery in consumer:
                with delivery:
                    signal.raise_signal(signal.SIGUSR1)
                    received_ids.append(delivery.id)
        finally:
            signal.signal(signal.SIGUSR1, previous_handler)
        assert (received_ids, db.xpending("jobs", "mailers").pending) == (ids[:1], 0)


def test_threads_that_share_a_consumer_receive_each_entry_once(
    connect, real_redis, redis_py_client
):
    db, received_ids = connect(real_redis.url), []

    def process_entries():
        for delivery in consumer:
            with delivery:
                received_ids.append(delivery.id)

    with ThreadPoolExecutor(4) as threads, db.consumer("jobs", "mailers") as consumer:
        workers = [threads.submit(process_entries) for _ in range(4)]
        ids = [db.xadd("jobs", {"n": "1"}) for _ in range(50)]
        wait_until(lambda: len(received_ids) >= 50)
    assert ([worker.result() for worker in workers], sorted(received_ids)) == (
        [None] * 4,
        sorted(ids),
    )


async def test_entry_of_a_cancelled_task_is_delivered_again(url):
    async def process_entries():
        consumer = db.consumer("jobs", "mailers", claim_after=3600, backoff=0)
        async with consumer, await consumer.get():
            started_event.set()
            await asyncio.sleep(60)

    async with keyrail.connect_async(url, timeout=10) as db:
        await db.xadd("jobs", {"n": "1"})
        started_event, task = asyncio.Event(), asyncio.create_task(process_entries())
        await started_event.wait()
        task.cancel()
        await asyncio.wait([task])
        async with db.consumer("jobs", "mailers", claim_after=3600) as consumer:
            assert (await consumer.get(0)).delivery_count == 2


def test_joining_deletes_only_long_idle_members_without_entries(clock_server):
    with keyrail.connect(clock_server.url, timeout=10) as db:
        db.xadd("jobs", {"n": "1"})
        db.xgroup_create("jobs", "mailers", "0")
        db.xreadgroup("mailers", "has-entry", {"jobs": ">"})
        db.xgroup_createconsumer("jobs", "mailers", "killed")
        clock_server.clock.advance(3601)
        db.xgroup_createconsumer("jobs", "mailers", "recent")
        with db.consumer("jobs", "mailers"):
            members = db.admin.xinfo_consumers("jobs", "mailers")
        assert [member.name for member in members] == ["has-entry", "recent"]


def test_forked_child_cannot_use_or_close_the_parent_consumer(real_redis, redis_py_client):
    def run_child():
        with pytest.raises(keyrail.ClosedError, match="process"):
            consumer.get(0)
        consumer.close()

    with keyrail.connect(real_redis.url) as db, db.consumer("jobs", "mailers") as consumer:
        db.xadd("jobs", {"n": "1"})
        with consumer.get(0):
            run_in_child_process(run_child)
            assert db.xpending("jobs", "mailers").consumers == {consumer.name: 1}


def test_policy_and_type_errors_are_raised_before_any_entry_is_read(connect, url):
    db = connect(url, policy=keyrail.Policy(allow_prefixes="jobs"))
    with pytest.raises(keyrail.PolicyError, match="XADD"):
        db.consumer("jobs", "mailers", dead_letter="failed")
    with pytest.raises(keyrail.PolicyError, match="allow_write"):
        connect(url, policy=keyrail.Policy(allow_write=False)).consumer("jobs", "mailers")
    db.set("jobs", "text")
    with pytest.raises(keyrail.ServerError, match="WRONGTYPE"):
        db.consumer("jobs", "mailers").get()


@pytest.mark.parametrize(
    "options",
    [
        {"group": ""},
        {"claim_after": 0},
        {"max_deliveries": 0},
        {"dead_letter": "jobs"},
        {"backoff": -1},
        {"headers": [1]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_arguments_are_named(options):
    with pytest.raises(keyrail.ArgumentError, match=f"{next(iter(options))} must"):
        keyrail.connect("memory://").consumer("jobs", **{"group": "mailers"} | options)
