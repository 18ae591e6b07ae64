"""Pub/sub commands."""

from keyrail.server.algorithms import glob
from keyrail.server.engine.pubsub import SubscriptionTable
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.replies import NO_REPLY, EncodedReply, PushMessage, Reply


@command("PUBLISH")
def publish(session: Session, channel: bytes, message: bytes) -> Reply:
    return session.engine.broker.publish(channel, message)


@command("SPUBLISH")
def spublish(session: Session, channel: bytes, message: bytes) -> Reply:
    return session.engine.broker.publish_to_shard(channel, message)


@command("SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "UNSUBSCRIBE", "PUNSUBSCRIBE", "SUNSUBSCRIBE")
def change_subscriptions(session: Session, *names: bytes) -> Reply:
    broker, command_name = session.engine.broker, session.engine.command.name
    prefix = command_name.removesuffix("subscribe").removesuffix("un")
    table = {"": broker.channels, "p": broker.patterns, "s": broker.shard_channels}[prefix]
    is_unsubscribe = command_name.endswith("unsubscribe")
    update_subscription = table.unsubscribe if is_unsubscribe else table.subscribe
    if command_name == "psubscribe":
        for pattern in names:
            glob.compile_pattern(pattern)  # validate all patterns before subscribing to any

    def encode_confirmation(name: bytes | None) -> bytes:
        count = broker.shard_channels.count_subscriptions(session)
        if table is not broker.shard_channels:
            count = session.subscription_count - count
        return session.encode(PushMessage([command_name.encode(), name, count]))

    parts = []
    for name in names or table.get_names(session):
        update_subscription(session, name)
        parts.append(encode_confirmation(name))
    data = b"".join(parts) or encode_confirmation(None)
    if session.replies_to_skip:  # CLIENT REPLY does not suppress subscription confirmations
        session.write(data)
        return NO_REPLY
    return EncodedReply(data)


@command("PUBSUB CHANNELS", "PUBSUB SHARDCHANNELS")
def pubsub_channels(session: Session, pattern: bytes = b"*") -> Reply:
    return list(filter(glob.compile_pattern(pattern), _get_queried_table(session).subscribers))


@command("PUBSUB NUMSUB", "PUBSUB SHARDNUMSUB")
def pubsub_numsub(session: Session, *channels: bytes) -> Reply:
    subscribers = _get_queried_table(session).subscribers
    return [item for name in channels for item in (name, len(subscribers.get(name, ())))]


@command("PUBSUB NUMPAT")
def pubsub_numpat(session: Session) -> Reply:
    return len(session.engine.broker.patterns.subscribers)


def _get_queried_table(session: Session) -> SubscriptionTable:
    broker = session.engine.broker
    return broker.shard_channels if "shard" in session.engine.command.name else broker.channels
