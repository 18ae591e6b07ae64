import pytest

from harness.differential import normalize_order
from keyrail.server.algorithms import glob


def test_channel_pattern_and_shard_subscriptions_match_redis(differential, connect_differential):
    subscriber = connect_differential()
    subscriber.run_commands(
        "UNSUBSCRIBE\n SUBSCRIBE news\n SUBSCRIBE news\n PSUBSCRIBE n*\n SSUBSCRIBE news"
    )
    subscriber.run_commands("GET k\n PING")
    differential.run_commands("PUBLISH news a\n PUBLISH note b\n SPUBLISH news c\n PUBLISH other d")
    assert subscriber.drain_messages() == 4
    differential("PUBSUB CHANNELS n*", normalize=normalize_order)
    differential.run_commands(
        "PUBSUB NUMSUB news x\n PUBSUB NUMPAT\n PUBSUB SHARDCHANNELS\n PUBSUB SHARDNUMSUB news"
    )
    subscriber.run_commands(
        "UNSUBSCRIBE x\n UNSUBSCRIBE\n PUNSUBSCRIBE\n GET k\n SUNSUBSCRIBE\n GET k"
    )
    subscriber.run_commands("SUBSCRIBE news\n RESET")
    differential("PUBLISH news a")


def test_message_to_publishing_client_follows_its_reply(differential):
    differential("HELLO 3", normalize=lambda reply: reply.marker)
    differential.run_commands("SUBSCRIBE c\n MULTI\n PUBLISH c hello\n PING\n EXEC")
    assert differential.drain_messages() == 1


def test_keyspace_notifications_match_redis(differential, connect_differential):
    subscriber = connect_differential()
    differential("CONFIG SET notify-keyspace-events KEAnm")
    subscriber("PSUBSCRIBE __key*")
    differential.run_commands("""
        GET a
        SET a 1 EX 100
        MSET a 1 b 2
        INCR a
        INCRBYFLOAT a 1.5
        APPEND a 0
        SETRANGE a 0 1
        EXPIRE a 100
        PERSIST a
        GETEX a EX 100
        GETDEL a
        COPY b c
        EXPIRE b -1
        DEL c c
    """)
    assert subscriber.drain_messages() > 30


def test_expired_event_is_published_without_key_access(differential, connect_differential):
    subscriber = connect_differential()
    differential("CONFIG SET notify-keyspace-events Ex")
    subscriber("SUBSCRIBE __keyevent@0__:expired")
    differential("SET k v PX 5")
    subscriber.read()


@pytest.mark.parametrize(
    ("command", "expected_events"),
    [
        ("SET k v EXAT 1", [b"set", b"expire", b"expired"]),
        ("SET k v PXAT 1 GET", [b"set", b"expire", b"expired"]),
        ("GETEX k EXAT 1", [b"del"]),
        ("EXPIREAT k 1", [b"del"]),
    ],
)
def test_expiry_time_in_past_publishes_same_events_as_redis(
    differential, connect_differential, command, expected_events
):
    subscriber = connect_differential()
    differential("SET k old")
    differential("CONFIG SET notify-keyspace-events KA")
    subscriber("SUBSCRIBE __keyspace@0__:k")
    differential(command)
    assert differential("GET k") is None
    messages = [subscriber.read() for _ in expected_events]
    assert [getattr(message, "value", message)[2] for message in messages] == expected_events
    assert subscriber.drain_messages() == 0


def test_publish_does_not_recompile_patterns(driver, engine_client, monkeypatch):
    subscriber = driver.connect()
    subscriber("PSUBSCRIBE", *(f"room:{number}:*:[ab]" for number in range(5000)))
    monkeypatch.delattr(glob, "compile_pattern")
    assert [engine_client("PUBLISH", f"room:{number}:x:a", "m") for number in (7, 5000)] == [1, 0]
    subscriber.close()
    assert not driver.engine.broker.patterns.matchers
