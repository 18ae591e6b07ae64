import asyncio
import gc
import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import keyrail
from harness.calling import wait_until
from keyrail import Gap, Message
from keyrail.client.pubsub import messages

TIMEOUT_SECONDS = 10


@dataclass
class Event:
    id: int


def test_subscription_delivers_messages_of_its_channels_until_closed(db):
    with db.subscribe("a", b"b", "a") as subscription:
        assert subscription.get(0) is None
        assert [db.publish("a", "é"), db.publish("b", 2), db.publish("c", "x")] == [1, 1, 0]
        assert [subscription.get(TIMEOUT_SECONDS), next(iter(subscription))] == [
            Message("a", "é"),
            Message("b", "2"),
        ]
        assert subscription.get(0.01) is None
        assert subscription.connected
    wait_until(lambda: db.publish("a", "x") == 0)
    assert list(subscription) == []
    with pytest.raises(keyrail.ClosedError):
        subscription.get(0)


def test_patterns_match_only_within_the_namespace(connect, url):
    db, other_db = connect(url, namespace="a*"), connect(url, namespace="ab")
    with db.psubscribe("n.*") as subscription:
        assert (other_db.publish("n.1", "theirs"), db.publish("n.1", "ours")) == (0, 1)
        assert subscription.get(TIMEOUT_SECONDS) == Message("n.1", "ours", "n.*")


@pytest.mark.parametrize("command_prefix", ["", "p", "s"])
def test_add_and_remove_change_the_subscribed_names(db, command_prefix):
    publish = db.spublish if command_prefix == "s" else db.publish
    with getattr(db, command_prefix + "subscribe")("a") as subscription:
        publish("a", "1")
        subscription.add("b")
        publish("b", "2")
        subscription.remove("a", "b", "never")
        assert publish("a", "3") == 0
        subscription.add("c")
        publish("c", "4")
        assert [subscription.get(TIMEOUT_SECONDS).data for _ in range(3)] == ["1", "2", "4"]


def test_undecodable_message_raises_and_subscription_continues(db):
    channel = keyrail.Key("events:{room}", Event)(room=1)
    with db.subscribe(channel) as subscription:
        db.publish("events:1", "secret")
        db.publish(channel, Event(7))
        with pytest.raises(keyrail.DecodeError) as exc_info:
            subscription.get(TIMEOUT_SECONDS)
        assert "secret" not in repr([exc_info.value, exc_info.value.__context__])
        assert subscription.get(TIMEOUT_SECONDS) == Message("events:1", Event(7))


@pytest.mark.parametrize("connect_function", [keyrail.connect, keyrail.connect_async])
async def test_signal_handler_exception_in_codec_propagates_and_queues_a_gap(
    real_redis, redis_py_client, connect_function
):
    @dataclass
    class SignallingValue:
        def __post_init__(self):
            signal.raise_signal(signal.SIGUSR1)

    def raise_timeout(*_):
        raise TimeoutError

    async def await_result_if_needed(result):
        return await result if inspect.isawaitable(result) else result

    async with AsyncExitStack() as stack:
        enter_context = (
            stack.enter_context
            if connect_function is keyrail.connect
            else stack.enter_async_context
        )
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, raise_timeout))
        db = await await_result_if_needed(
            enter_context(connect_function(real_redis.url, timeout=TIMEOUT_SECONDS))
        )
        subscription = await await_result_if_needed(
            enter_context(db.subscribe(keyrail.Key("slow", SignallingValue)()))
        )
        redis_py_client.publish("slow", "{}")
        with pytest.raises(TimeoutError):
            await await_result_if_needed(subscription.get(TIMEOUT_SECONDS))
        assert type(await await_result_if_needed(subscription.get(TIMEOUT_SECONDS))) is Gap


def test_oversized_message_is_replaced_by_a_gap(connect, url):
    db = connect(url, policy=keyrail.Policy(max_reply_bytes=1000))
    with db.subscribe("a") as subscription:
        for data in ("before", "x" * 5000, "after"):
            db.publish("a", data)
        assert [subscription.get(TIMEOUT_SECONDS) for _ in range(3)] == [
            Message("a", "before"),
            Gap("a message was over Policy.max_reply_bytes"),
            Message("a", "after"),
        ]


def test_allow_prefixes_applies_to_channels(connect, proxy):
    db = connect(proxy.url, policy=keyrail.Policy(allow_write=False, allow_prefixes="in:"))
    for subscribe, name in [(db.subscribe, "out"), (db.psubscribe, "*"), (db.ssubscribe, "i")]:
        with pytest.raises(keyrail.PolicyError):
            subscribe("in:a", name)
    assert proxy.accepted_count == 0
    with db.psubscribe("in:*") as subscription, pytest.raises(keyrail.PolicyError):
        subscription.add("i?:*")


def test_ping_timeout_causes_resubscription_and_a_gap(connect, proxy, redis_py_client):
    with connect(proxy.url, timeout=0.8).subscribe("a") as subscription:
        proxy.drop_traffic()
        redis_py_client.publish("a", "lost")
        wait_until(lambda: subscription.get(0.05) or not subscription.connected)
        assert not subscription.connected
        proxy.restore_traffic()
        assert subscription.get(TIMEOUT_SECONDS) == Gap("the server stopped answering")
        redis_py_client.publish("a", "heard")
        assert subscription.get(TIMEOUT_SECONDS) == Message("a", "heard")


@pytest.mark.parametrize("protocol", [2, 3])
def test_idle_subscription_is_pinged_and_stays_connected(connect, proxy, protocol):
    with connect(f"{proxy.url}?protocol={protocol}", timeout=0.8).subscribe("a") as subscription:
        while b"PING" not in proxy.requests:
            assert subscription.get(0.05) is None
        subscription.add("b")  # its reply follows the PING's
        assert proxy.accepted_count == 1


@pytest.mark.parametrize("timeout", [0, TIMEOUT_SECONDS])
def test_reconnection_restores_the_current_channels(connect, proxy, redis_py_client, timeout):
    with connect(proxy.url).subscribe("a", "b") as subscription:
        subscription.add("c")
        subscription.remove("a")
        proxy.refuse_connections()
        assert subscription.get(0.05) is None
        proxy.listen()
        assert type(wait_until(lambda: subscription.get(timeout))) is Gap
        wait_until(
            lambda: dict(redis_py_client.pubsub_numsub("a", "b", "c")) == {"a": 0, "b": 1, "c": 1}
        )
        assert subscription.get(0.01) is None


def test_add_succeeds_after_an_undetected_disconnect(connect, proxy, redis_py_client):
    with connect(proxy.url).subscribe("a") as subscription:
        proxy.close_connections()
        subscription.add("b")
        redis_py_client.publish("b", "x")
        assert [type(subscription.get(TIMEOUT_SECONDS)), subscription.get(TIMEOUT_SECONDS)] == [
            Gap,
            Message("b", "x"),
        ]


def test_subscribing_to_a_stopped_server_fails(connect, proxy):
    proxy.refuse_connections()
    with pytest.raises(keyrail.ConnectionFailed) as exc_info:
        connect(proxy.url, timeout=0.3).subscribe("a")
    assert exc_info.value.outcome == "not_run"


def test_acl_denial_is_raised_on_add_and_on_resubscription(connect, real_redis, redis_py_client):
    redis_py_client.execute_command("ACL SETUSER listener reset on >pw +@all &open")
    db = connect(real_redis.url, credentials=lambda: ("listener", "pw"))
    with db.subscribe("open") as subscription:
        with pytest.raises(keyrail.ServerError) as exc_info:
            subscription.add("private")
        assert (exc_info.value.code, "private" in str(exc_info.value)) == ("NOPERM", False)
        redis_py_client.publish("open", "x")
        assert subscription.get(TIMEOUT_SECONDS) == Message("open", "x")
        redis_py_client.execute_command("ACL SETUSER listener resetchannels")
        with pytest.raises(keyrail.ServerError, match="NOPERM"):
            subscription.get(TIMEOUT_SECONDS)
    redis_py_client.acl_deluser("listener")


def test_add_and_close_succeed_while_other_threads_read(db):
    with db.subscribe("a") as subscription, ThreadPoolExecutor(2) as threads:
        received_data = []
        readers = [
            threads.submit(lambda: [received_data.append(message.data) for message in subscription])
            for _ in range(2)
        ]
        for name in "bcd":
            subscription.add(name)
            db.publish(name, name)
        wait_until(lambda: sorted(received_data) == ["b", "c", "d"])
        subscription.close()
        assert sum(len(reader.result(TIMEOUT_SECONDS)) for reader in readers) == 3


def test_closing_the_client_interrupts_a_blocked_get(connect, url):
    db = connect(url)
    with db.subscribe("a") as subscription:
        close_timer = threading.Timer(0.02, db.close)
        close_timer.start()
        with pytest.raises(keyrail.ClosedError):
            subscription.get()
        close_timer.join()


def test_garbage_collected_subscription_releases_its_connection(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url, limits=keyrail.Limits(pubsub=1)) as db:
        for _ in range(3):
            db.subscribe("a")
            gc.collect(0)
        wait_until(lambda: redis_py_client.publish("a", "x") == 0)


def test_unread_messages_over_max_unread_bytes_become_a_gap(
    connect, real_redis, redis_py_client, monkeypatch
):
    monkeypatch.setattr(messages, "MAX_UNREAD_BYTES", 2500)
    with connect(real_redis.url).subscribe("a") as subscription:
        for _ in range(10):
            redis_py_client.publish("a", "x" * 1000)
            subscription.add("b")
        assert [type(item) for item in iter(lambda: subscription.get(0), None)] == [
            *[Message] * 3,
            Gap,
        ]


async def test_cancelled_get_loses_no_message(real_redis, redis_py_client):
    async with keyrail.connect_async(real_redis.url) as db, db.subscribe("a") as subscription:
        received_data = []
        for number in range(40):
            read_task = asyncio.ensure_future(subscription.get())
            redis_py_client.publish("a", number)
            for _ in range(number % 4):
                await asyncio.sleep(0)
            if not read_task.cancel():
                received_data.append(read_task.result().data)
            await asyncio.wait([read_task])
        while len(received_data) < 40:
            received_data.append((await subscription.get(TIMEOUT_SECONDS)).data)
        assert received_data == list(map(str, range(40)))


async def test_subscription_delivers_messages_after_first_get_is_cancelled(
    real_redis, redis_py_client
):
    async with keyrail.connect_async(real_redis.url, timeout=TIMEOUT_SECONDS) as db:
        subscription = db.subscribe("a")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await subscription.get()
        assert await subscription.get(0) is None
        redis_py_client.publish("a", "x")
        assert await anext(subscription) == Message("a", "x")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_cannot_read_or_close_the_parent_subscription(real_redis, redis_py_client):
    with keyrail.connect(real_redis.url) as db, db.subscribe("a") as subscription:
        redis_py_client.publish("a", "for the parent")
        if not (child := os.fork()):
            status = 1
            try:
                subscription.get(0)
            except keyrail.ClosedError:
                subscription.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        redis_py_client.publish("a", "still")
        assert [subscription.get(TIMEOUT_SECONDS).data for _ in range(2)] == [
            "for the parent",
            "still",
        ]
