"""Benchmark how sorted sets, geo searches and streams scale."""

import random

from benchmarks import scaling
from harness.differential import SocketClient, pack_command

SORTED_SET_CASES = (
    "ZADD zset {middle}.5 x; ZREM zset x",
    "ZADD zset -1 x; ZPOPMIN zset",
    "ZINCRBY zset 9 {middle}; ZINCRBY zset -9 {middle}",
    "ZRANK zset {middle}",
    "ZRANGE zset {middle} {later} WITHSCORES",
    "ZRANGEBYSCORE zset -inf +inf LIMIT {middle} 5",
    "ZCOUNT zset 1 {middle}",
    "ZADD zset {middle}.5 x; ZREMRANGEBYSCORE zset {middle}.5 {middle}.5",
    "ZSCAN zset 0; ZRANDMEMBER zset 5",
    "ZINTER 2 zset few; ZDIFF 2 few zset; ZINTERCARD 2 zset zset LIMIT 5",
)
LINEAR_SORTED_SET_CASES = (
    "ZUNIONSTORE out 2 zset few; DEL out",
    "ZINTERSTORE out 2 zset zset; DEL out",
)
GEO_CASES = (
    "GEOADD places 10 50 x; GEOPOS places x; ZREM places x",
    "GEOSEARCH places FROMLONLAT 10 50 BYRADIUS 2 km ASC",
    "GEOSEARCH places FROMLONLAT 10 50 BYRADIUS 20 km COUNT 5",
)
STREAM_CASES = (
    "XRANGE stream {middle} + COUNT 5",
    "XREVRANGE stream + - COUNT 5",
    "XPENDING stream group {middle} + 5",
    "XCLAIM stream group other 0 {middle}; XAUTOCLAIM stream group one 0 {middle} COUNT 1",
    "XINFO GROUPS stream; XINFO STREAM stream; XPENDING stream group",
    "XADD stream MAXLEN {size} * field value",
    "XADD stream MAXLEN ~ {size} * field value",
    "XREADGROUP GROUP group one COUNT 1 STREAMS stream >; XACK stream group {n}",
)


def run_suite() -> None:
    scaling.compare_servers(_populate_sorted_sets, SORTED_SET_CASES, LINEAR_SORTED_SET_CASES)
    print()
    scaling.compare_servers(_populate_locations, GEO_CASES, ())
    print()
    scaling.compare_servers(_populate_stream, STREAM_CASES, ())


def _populate_sorted_sets(client: SocketClient, size: int) -> None:
    for numbers in scaling.split_into_batches(size):
        client("ZADD", "zset", *(part for number in numbers for part in (number, number)))
    client("ZADD few 1 1 2 2 3 x")
    client("ZRANDMEMBER zset")  # the first use builds the scan index


def _populate_locations(client: SocketClient, size: int) -> None:
    uniform = random.Random(0).uniform
    for numbers in scaling.split_into_batches(size):
        locations = ((uniform(5, 15), uniform(45, 55), number) for number in numbers)
        client("GEOADD", "places", *(part for location in locations for part in location))


def _populate_stream(client: SocketClient, size: int) -> None:
    client("XGROUP CREATE stream group $ MKSTREAM")
    client.send("CLIENT REPLY OFF")
    for numbers in scaling.split_into_batches(size):
        client.send_bytes(
            b"".join(pack_command("XADD", "stream", n + 1, "field", n) for n in numbers)
        )
        client.send("XREADGROUP GROUP group one STREAMS stream >")
    client("CLIENT REPLY ON")
