"""The errors of the RDB reader and writer. No message contains a key or a stored value."""

from keyrail.server.rdb.constants import REDIS_8_8_VERSION, VALKEY_9_VERSION


class RdbError(Exception):
    """The input is corrupt or unsupported, or a value cannot be written in the required version."""

    def __init__(self, reason: str, offset: int | None = None) -> None:
        super().__init__(reason if offset is None else f"{reason}, at offset {offset}")
        self.reason = reason
        self.offset = offset


class RdbTrailerError(RdbError):
    """The version or the checksum of a DUMP payload is wrong."""


def describe_unknown_version(version: int) -> str:
    return (
        f"RDB version {version} is not supported: the newest are {REDIS_8_8_VERSION} (Redis 8.8) "
        f"and {VALKEY_9_VERSION} (Valkey 9)"
    )
