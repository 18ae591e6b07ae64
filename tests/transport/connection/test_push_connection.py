"""The PING loop that subscriptions, tracking and Sentinel announcements share."""

import threading
from time import monotonic

import pytest

from keyrail.transport import (
    PushConnection,
    TransportError,
    build_internal_call,
    build_settings,
    create_router,
    parse_url,
    run_sync,
)


@pytest.fixture(params=["2", "3"])
def subscribe(request, proxy):
    """A function that returns a connection on which two channels have been acknowledged."""
    target = parse_url(f"{proxy.url}?protocol={request.param}")
    settings = build_settings(target, {}, default_timeout=10, max_reply_bytes=2**20)
    router, connections = create_router(settings, asynchronous=False), []

    def open_connection(**options):
        (node,) = run_sync(router.get_primaries(router.get_deadline()))
        connections.append(connection := PushConnection(node, **options))
        run_sync(connection.open(router.get_deadline()))
        connection.send(build_internal_call("SUBSCRIBE", "a", "b"))
        replies = []
        while len(replies) < 2:
            replies += run_sync(connection.receive(router.get_deadline()))
        assert replies == [[b"subscribe", b"a", 1], [b"subscribe", b"b", 2]]
        return connection

    yield open_connection
    for connection in connections:
        connection.close()
    router.abort()


@pytest.mark.parametrize("requires_pong", [False, True])
def test_ping_replies_are_removed_and_messages_are_returned(
    subscribe, redis_py_client, requires_pong
):
    connection = subscribe(ping_interval=0.02, reply_timeout=10, requires_pong=requires_pong)
    redis_py_client.publish("a", "hello")
    published_at, replies = monotonic(), []
    while connection.last_ping_time < published_at:
        replies += run_sync(connection.receive(monotonic() + 10))
    assert replies == [[b"message", b"a", b"hello"]]


@pytest.mark.parametrize("requires_pong", [False, True])
def test_unanswered_ping_raises_transient_error(subscribe, proxy, requires_pong):
    connection = subscribe(ping_interval=0.02, reply_timeout=1, requires_pong=requires_pong)
    proxy.drop_traffic()
    deadline = monotonic() + 10

    def receive_until_deadline():
        while monotonic() < deadline:
            assert run_sync(connection.receive(deadline)) == []

    with pytest.raises(TransportError) as error_info:
        receive_until_deadline()
    error = error_info.value.value
    assert (error.reason, error.is_transient) == ("the server stopped answering", True)


def test_message_before_a_ping_error_is_returned(subscribe, proxy):
    connection = subscribe(ping_interval=0.02, reply_timeout=10)
    proxy.on_reply = lambda _: b"*3\r\n$7\r\nmessage\r\n$1\r\na\r\n$2\r\nhi\r\n-LOADING data\r\n"
    while not (replies := run_sync(connection.receive(monotonic() + 10))):
        pass
    message, error = replies
    assert (message, error.code) == ([b"message", b"a", b"hi"], "LOADING")


def test_wake_ends_one_receive_and_leaves_the_connection_open(subscribe, redis_py_client):
    connection = subscribe(ping_interval=3600, reply_timeout=3600)
    connection.enable_wake()
    threading.Timer(0.01, connection.wake).start()
    assert run_sync(connection.receive(monotonic() + 3600)) == []
    redis_py_client.publish("a", "hello")
    assert run_sync(connection.receive(monotonic() + 10)) == [[b"message", b"a", b"hello"]]
