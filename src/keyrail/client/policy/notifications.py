"""Keyspace notifications for a client that has a namespace.

The server defines these channel names, so they are not prefixed with the namespace. Only the key
is, which is in the channel name (`__keyspace@0__:KEY`) or the payload (`__keyevent@0__:EVENT`).
"""

import re

from keyrail.commands.base.scope import Scope, decode_name

_NOTIFICATION_PATTERN = re.compile(r"__key(?:(?P<keyspace>space)|event)@(?:\d+|\*)__:")
# Also matches patterns for those channels, such as `__key*__:*`.
_SERVER_CHANNEL_PATTERN = re.compile(
    r"__(?:(?:sub)?key(?:space|event|[*?\[])|redis__:|sentinel__:)"
)


def is_server_channel(name: str) -> bool:
    """Return whether the server itself publishes to the channel, or channel pattern, `name`."""
    return _SERVER_CHANNEL_PATTERN.match(name) is not None


def split_notification_channel(name: str) -> tuple[str, str | None] | None:
    """Split a notification channel into its fixed prefix and its key, which may be None.

    Return None if `name` is not a keyspace or keyevent channel.
    """
    if (match := _NOTIFICATION_PATTERN.match(name)) is None:
        return None
    return (match[0], name[match.end() :]) if match["keyspace"] else (name, None)


def localize_notification(scope: Scope, channel: bytes, data: bytes) -> tuple[str, bytes] | None:
    """Return `channel` and `data` without the namespace, or None for a key outside `scope`."""
    if (parts := split_notification_channel(decode_name(channel))) is None:
        return None
    channel_prefix, key = parts
    if key is not None:
        return (
            (channel_prefix + key.removeprefix(scope.prefix), data)
            if scope.allows_name(key)
            else None
        )
    if not scope.allows_name(decode_name(data)):
        return None
    return channel_prefix, data.removeprefix(scope.prefix.encode(errors="surrogateescape"))
