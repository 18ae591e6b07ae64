"""Subscriptions share connections, and each behaves as if it had its own."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from harness import servers
from harness.calling import wait_until
from harness.certificates import create_certificate
from harness.deployments.cluster import ClusterDeployment
from keyrail import Gap, Message
from keyrail.client.pubsub import messages

TIMEOUT_SECONDS = 10


def read_queued_items(subscription):
    return list(iter(lambda: subscription.get(0), None))


async def test_ten_thousand_subscriptions_use_one_connection(proxy, redis_py_client):
    async def open_subscription(number):
        return await db.subscribe("all", f"user:{number}")

    async with keyrail.connect_async(proxy.url, timeout=60) as db:
        subscriptions = await asyncio.gather(*map(open_subscription, range(10_000)))
        assert redis_py_client.publish("user:9999", "private") == 1
        assert redis_py_client.publish("all", "public") == 1
        assert await subscriptions[-1].get(60) == Message("user:9999", "private")
        for subscription in subscriptions:
            assert await subscription.get(60) == Message("all", "public")
        assert proxy.accepted_count == 1
        proxy.close_connections()
        for subscription in subscriptions:
            assert type(await subscription.get(60)) is Gap
        assert (proxy.accepted_count, len(redis_py_client.pubsub_channels())) == (2, 10_001)


def test_blocking_subscriptions_use_one_connection_and_one_thread(proxy, redis_py_client):
    with keyrail.connect(proxy.url, timeout=TIMEOUT_SECONDS) as db:
        subscriptions = [db.subscribe("user:0")]
        thread_count = threading.active_count()
        subscriptions += [db.with_timeout(20).subscribe(f"user:{n}") for n in range(1, 300)]
        redis_py_client.publish("user:299", "x")
        assert subscriptions[-1].get(TIMEOUT_SECONDS).data == "x"
        assert (proxy.accepted_count, threading.active_count() <= thread_count) == (1, True)


@pytest.mark.parametrize("command_prefix", ["", "p", "s"])
def test_channel_stays_subscribed_until_its_last_subscription_leaves(db, command_prefix):
    subscribe = getattr(db, command_prefix + "subscribe")
    publish = db.spublish if command_prefix == "s" else db.publish
    with subscribe("other"), subscribe("a") as first, subscribe("a") as second:
        with subscribe("a"):
            assert publish("a", "1") == 1
        first.remove("a")
        assert publish("a", "2") == 1
        assert [item.data for item in read_queued_items(first)] == ["1"]
        assert [second.get(TIMEOUT_SECONDS).data for _ in range(2)] == ["1", "2"]
        second.close()
        wait_until(lambda: publish("a", "3") == 0)


def test_each_subscription_gets_exactly_the_messages_published_while_it_is_subscribed(db):
    generator, expected_data = random.Random(1), [[] for _ in range(4)]
    with contextlib.ExitStack() as stack:
        subscriptions = [stack.enter_context(db.subscribe("end")) for _ in range(4)]
        channel_sets = [set() for _ in range(4)]
        for number in range(120):
            index, channel = generator.randrange(4), generator.choice("ab")
            if generator.random() < 0.4:
                subscriptions[index].add(channel)
                channel_sets[index].add(channel)
            else:
                subscriptions[index].remove(channel)
                channel_sets[index].discard(channel)
            assert db.publish(channel, number) == any(channel in names for names in channel_sets)
            for names, data in zip(channel_sets, expected_data, strict=True):
                data.extend([str(number)] * (channel in names))
        db.publish("end", "end")
        for subscription, data in zip(subscriptions, expected_data, strict=True):
            assert [subscription.get(TIMEOUT_SECONDS).data for _ in range(len(data) + 1)] == [
                *data,
                "end",
            ]


def test_concurrent_subscribe_and_close_lose_no_message_and_leak_no_channel(
    connect, real_redis, redis_py_client
):
    db = connect(real_redis.url)

    def receive_own_message(number):
        with db.subscribe("a") as subscription:
            db.publish("a", number)
            while subscription.get(TIMEOUT_SECONDS).data != str(number):
                pass

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(receive_own_message, range(100)))
        with db.subscribe("other"):
            list(threads.map(receive_own_message, range(100)))
            wait_until(lambda: redis_py_client.pubsub_channels() == ["other"])


def test_subscriptions_to_one_channel_decode_separately(db):
    with (
        db.subscribe(keyrail.typed("a", list[int])) as first,
        db.subscribe(keyrail.typed("a", list[int])) as second,
        db.subscribe(keyrail.typed("a", int)) as mistyped,
    ):
        db.publish("a", "[1]")
        first.get(TIMEOUT_SECONDS).data.append(2)
        with pytest.raises(keyrail.DecodeError):
            mistyped.get(TIMEOUT_SECONDS)
        assert second.get(TIMEOUT_SECONDS).data == [1]


def test_stalled_subscription_gets_a_gap_and_does_not_affect_another(connect, url):
    db, data = connect(url), "x" * 1_000_000
    with db.subscribe("a") as stalled, db.subscribe("a") as active:
        for _ in range(40):
            assert db.publish("a", data) == 1
            assert active.get(TIMEOUT_SECONDS).data == data
        assert [type(item) for item in read_queued_items(stalled)] == [*[Message] * 34, Gap]
        db.publish("a", "again")
        assert stalled.get(TIMEOUT_SECONDS) == Message("a", "again")


def test_blocked_codec_does_not_delay_another_subscription(url):
    decoding_event, resume_event = threading.Event(), threading.Event()
    codec = keyrail.Codec(str, lambda _: decoding_event.set() or resume_event.wait(60))
    with (
        ThreadPoolExecutor() as threads,
        keyrail.connect(url, timeout=TIMEOUT_SECONDS) as db,
        db.subscribe(keyrail.typed("a", codec)) as slow,
        db.subscribe("a") as fast,
    ):
        slow_read = threads.submit(slow.get)
        db.publish("a", "1")
        assert decoding_event.wait(TIMEOUT_SECONDS)
        db.publish("a", "2")
        assert [fast.get(TIMEOUT_SECONDS).data for _ in range(2)] == ["1", "2"]
        resume_event.set()
        assert slow_read.result().data


def test_backlogged_subscriptions_share_one_limit(connect, real_redis, monkeypatch):
    monkeypatch.setattr(messages, "MIN_UNREAD_BYTES", 1000)
    monkeypatch.setattr(messages, "MAX_BACKLOG_BYTES", 40_000)
    db = connect(real_redis.url)
    stalled_subscriptions = [db.subscribe("a").__enter__() for _ in range(10)]
    with db.subscribe("a") as active:
        for _ in range(20):
            db.publish("a", "x" * 1000)
            assert type(active.get(TIMEOUT_SECONDS)) is Message
    for subscription in stalled_subscriptions:
        assert [type(item) for item in read_queued_items(subscription)] == [*[Message] * 4, Gap]


def test_refused_subscription_does_not_affect_the_others(connect, real_redis, redis_py_client):
    redis_py_client.execute_command("ACL SETUSER sharer reset on >pw +@all &open &revoked")
    db = connect(real_redis.url, credentials=lambda: ("sharer", "pw"))
    with db.subscribe("open") as allowed, db.subscribe("open", "revoked") as refused:
        redis_py_client.execute_command("ACL SETUSER sharer resetchannels &open")
        with pytest.raises(keyrail.ServerError, match="NOPERM"):
            refused.get(TIMEOUT_SECONDS)
        assert type(allowed.get(TIMEOUT_SECONDS)) is Gap
        redis_py_client.publish("open", "x")
        assert allowed.get(TIMEOUT_SECONDS) == Message("open", "x")
        redis_py_client.execute_command("ACL SETUSER sharer &revoked")
        wait_until(lambda: refused.connected)
    redis_py_client.acl_deluser("sharer")


def test_subscription_is_confirmed_after_its_reply_is_dropped(connect, proxy, redis_py_client):
    db = connect(proxy.url)
    with db.subscribe("a") as first:
        proxy.on_reply = lambda _: proxy.restore_traffic()  # disconnects once
        with db.subscribe("b") as second:
            assert type(first.get(TIMEOUT_SECONDS)) is Gap
            redis_py_client.publish("b", "x")
            assert second.get(TIMEOUT_SECONDS) == Message("b", "x")


def test_subscriptions_share_a_tls_connection(connect, tmp_path):
    certificate, port = create_certificate(tmp_path, "localhost"), servers.find_free_port()
    with servers.create_real_server(
        "--port", "0", *certificate.get_server_options(port), port=port
    ):
        db = connect(f"rediss://localhost:{port}?ssl_ca_certs={certificate.ca_file}")
        names = [f"{number:01000}" for number in range(3000)]  # larger than the socket's buffer
        with db.subscribe("a") as first, db.subscribe("a", *names) as second:
            db.publish("a", "x" * 100_000)
            for subscription in (first, second):
                assert subscription.get(TIMEOUT_SECONDS) == Message("a", "x" * 100_000)


@pytest.mark.topologies
def test_sharded_subscriptions_share_a_connection_per_node_and_move_separately(connect):
    with ClusterDeployment() as cluster:
        db, channels = connect(cluster.url), [f"news:{number}" for number in range(30)]
        subscriptions = [db.ssubscribe(channel).__enter__() for channel in channels]
        used_counts = [stats.used for stats in db.pool_stats() if stats.lane == "pubsub"]
        assert used_counts == [1] * len(cluster.get_primaries())
        cluster.move_slot(channels[0])
        assert type(subscriptions[0].get(TIMEOUT_SECONDS)) is Gap
        for channel, subscription in zip(channels, subscriptions, strict=True):
            assert db.spublish(channel, "x") == 1
            assert subscription.get(TIMEOUT_SECONDS) == Message(channel, "x")
