"""Benchmark how hashes, lists, sets, bitmaps and HyperLogLog scale."""

from benchmarks import scaling
from harness.differential import SocketClient

LINEAR_CASES = (
    "LINSERT list BEFORE {middle} x; LREM list 1 x",
    "LPOS list {middle}",
    "SINTERCARD 2 set twin",
    "SUNIONSTORE out set few; DEL out",
    "SORT list LIMIT 0 10",
    "SORT list DESC STORE out; DEL out",
    "BITCOUNT bits",
    "BITPOS bits 1",
    "BITOP XOR out bits bits; DEL out",
)
CONSTANT_CASES = (
    "LPUSH list x; LPOP list",
    "RPUSH list x; LMOVE list list LEFT RIGHT; LMOVE list list RIGHT LEFT; RPOP list",
    "LINDEX list {middle}; LSET list {middle} {middle}",
    "LRANGE list {middle} {later}",
    "LPUSH list x; LTRIM list 1 -1",
    "LPUSH list x; LREM list 1 x",
    "RPUSH list x; LREM list -1 x",
    "HSET hash x 1; HINCRBY hash x 1; HDEL hash x",
    "HEXPIRE hash 1000 FIELDS 1 0; HPERSIST hash FIELDS 1 0",
    "HSCAN hash 0; HRANDFIELD hash 5",
    "SADD set x; SREM set x",
    "SPOP set; SADD set new{n}",
    "SINTER set few; SDIFF few set; SINTERCARD 2 set twin LIMIT 5",
    "SETBIT bits 3 1; BITFIELD bits SET u8 0 0",
    "PFADD unique {n}; PFCOUNT unique",
)


def run_suite() -> None:
    scaling.compare_servers(_populate_collections, CONSTANT_CASES, LINEAR_CASES)


def _populate_collections(client: SocketClient, size: int) -> None:
    for numbers in scaling.split_into_batches(size):
        client("RPUSH", "list", *numbers)
        client("SADD", "set", *numbers)
        client("HSET", "hash", *(part for number in numbers for part in (number, "value")))
        client("PFADD", "unique", *numbers)
    client("SETBIT", "bits", size, 1)
    client("COPY set twin")
    client("SADD few 1 2 x")
    for warm_up_command in ("SRANDMEMBER set", "HRANDFIELD hash", "LPUSH list x", "LPOP list"):
        client(warm_up_command)  # the first use builds an internal structure in linear time
