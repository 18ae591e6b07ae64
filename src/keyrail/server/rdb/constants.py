"""The version numbers, type bytes and opcodes of the RDB format.

Redis and Valkey share versions up to 11. Redis continued with 12 and Valkey with 80, and each then
gave its own meaning to the unused type bytes and opcodes. Neither reads the other's later versions.
"""

from typing import NamedTuple

REDIS_6_VERSION = 9
REDIS_7_0_VERSION = 10
REDIS_7_2_VERSION = 11
REDIS_7_4_VERSION = 12
REDIS_8_6_VERSION = 13
REDIS_8_8_VERSION = 14
VALKEY_9_VERSION = 80
KNOWN_VERSIONS = frozenset([*range(1, REDIS_8_8_VERSION + 1), VALKEY_9_VERSION])

STRING = 0
LIST = 1
SET = 2
ZSET_TEXT_SCORES = 3
HASH = 4
ZSET = 5
MODULE = 7
HASH_ZIPMAP = 9
LIST_ZIPLIST = 10
SET_INTSET = 11
ZSET_ZIPLIST = 12
HASH_ZIPLIST = 13
LIST_QUICKLIST = 14
STREAM_1 = 15
HASH_LISTPACK = 16
ZSET_LISTPACK = 17
LIST_QUICKLIST_2 = 18
STREAM_2 = 19  # adds the counters from which lag is computed
SET_LISTPACK = 20
STREAM_3 = 21  # adds each consumer's active time
VALKEY_HASH_WITH_TTLS = 22
HASH_WITH_TTLS = 24
HASH_LISTPACK_WITH_TTLS = 25
STREAM_4 = 26  # adds the state of idempotent producers (XADD IDMP)
STREAM_5 = 27  # adds pending entries without an owner (XNACK)
ARRAY = 28
STREAM_TYPES = (STREAM_1, STREAM_2, STREAM_3, STREAM_4, STREAM_5)

OPCODE_KEY_METADATA = 243  # in Valkey's versions: a slot import in progress
OPCODE_SLOT_INFO = 244
OPCODE_FUNCTION = 245
OPCODE_MODULE_AUX = 247
OPCODE_IDLE = 248
OPCODE_FREQUENCY = 249
OPCODE_AUX = 250
OPCODE_RESIZE_DB = 251
OPCODE_EXPIRY_MS = 252
OPCODE_EXPIRY_SECONDS = 253
OPCODE_SELECT_DB = 254
OPCODE_EOF = 255

MIN_VERSION_BY_TYPE = {
    **dict.fromkeys(range(STREAM_1 + 1), REDIS_6_VERSION),
    **dict.fromkeys(range(HASH_LISTPACK, STREAM_2 + 1), REDIS_7_0_VERSION),
    SET_LISTPACK: REDIS_7_2_VERSION,
    STREAM_3: REDIS_7_2_VERSION,
    VALKEY_HASH_WITH_TTLS: VALKEY_9_VERSION,
    HASH_WITH_TTLS: REDIS_7_4_VERSION,
    HASH_LISTPACK_WITH_TTLS: REDIS_7_4_VERSION,
    STREAM_4: REDIS_8_6_VERSION,
    STREAM_5: REDIS_8_8_VERSION,
    ARRAY: REDIS_8_8_VERSION,
}
"""The oldest version that has each type byte, but no older than Redis 6.2's."""


class RdbDialect(NamedTuple):
    """What the server that will load a value can read. The default is Redis 7.4."""

    max_version: int = REDIS_7_4_VERSION
    pads_back_lengths: bool = True
    """See `containers`. No version number reveals this."""
    stores_deduplication: bool = False
    """Whether it keeps the state of XADD IDMP. keyrail's server reads STREAM_4, but does not."""


DEFAULT_DIALECT = RdbDialect()
