"""Every core operation with its expected result. Each list of steps runs on an empty server."""

from datetime import UTC, datetime, timedelta
from math import inf

from keyrail.commands.entries import Claimed, PendingEntry, PendingSummary, StreamEntry
from keyrail.commands.geo import Place
from tests.commands.steps import Approximate, KeyPlaceholder, ValuePlaceholder, op

K, L, M, ABSENT = map(KeyPlaceholder, ["k", "l", "m", "absent"])
A, B, C, D = map(ValuePlaceholder, ["a", "b", "c", "dé"])
FUTURE_TIMESTAMP = 4_000_000_000
ABOUT_100_SECONDS, ABOUT_100_SECONDS_MS = Approximate(100, 20), Approximate(100_000, 20_000)
SHORT_TIMEOUT = 0.001

STRINGS = [
    op.ping() >> True,
    op.echo("hé") >> "hé",
    op.get(K) >> None,
    op.set(K, A, xx=True) >> False,
    op.set(K, A, nx=True) >> True,
    op.setnx(K, B) >> False,
    op.getset(K, D, 100) >> A,
    op.set(K, B, keepttl=True) >> True,
    op.ttl(K) >> ABOUT_100_SECONDS,
    op.getex(K, persist=True) >> B,
    op.ttl(K) >> -1,
    op.getex(K, timedelta(seconds=100)) >> B,
    op.ttl(K) >> ABOUT_100_SECONDS,
    op.getdel(K) >> B,
    op.setex(K, 100, A) >> True,
    op.ttl(K) >> ABOUT_100_SECONDS,
    op.psetex(L, 100_000, D) >> True,
    op.pttl(L) >> ABOUT_100_SECONDS_MS,
    op.set(M, A, ex=100) >> True,
    op.ttl(M) >> ABOUT_100_SECONDS,
    op.set(M, A, exat=FUTURE_TIMESTAMP) >> True,
    op.expiretime(M) >> FUTURE_TIMESTAMP,
    op.set(M, A, pxat=FUTURE_TIMESTAMP * 1000 + 1) >> True,
    op.pexpiretime(M) >> FUTURE_TIMESTAMP * 1000 + 1,
    op.set(M, A, px=100_000) >> True,
    op.ttl(M) >> ABOUT_100_SECONDS,
    op.mget([K, ABSENT, L]) >> [A, None, D],
    op.mget(K, L) >> [A, D],
    op.mget([]) >> [],
    op.mset({K: B, L: C}) >> True,
    op.msetnx({K: A, ABSENT: A}) >> False,
    op.append(K, "cd") >> 3,
    op.setrange(K, 1, "é") >> 3,
    op.strlen(K) >> 3,
    op.getrange(K, 0, 0) >> B,
    op.delete(K, L, ABSENT) >> 2,
    op.incr(K) >> 1,
    op.incrby(K, 9) >> 10,
    op.decr(K) >> 9,
    op.decrby(K, 4) >> 5,
    op.incrbyfloat(K, 1.0) >> 6.0,
]

COMPARE_AND_SET = [
    op.set(K, A, ifeq=A) >> False,
    op.exists(K) >> 0,
    op.set(K, D) >> True,
    op.set(K, B, ifeq=A) >> False,
    op.set(K, B, 100, ifeq=D) >> True,
    op.set(K, C, keepttl=True, ifeq=B) >> True,
    op.ttl(K) >> ABOUT_100_SECONDS,
    op.set(K, A, ifeq=C) >> True,
    op.ttl(K) >> -1,
    op.delete(K, ifeq=C) >> 0,
    op.get(K) >> A,
    op.delete(K, ifeq=A) >> 1,
    op.delete(K, ifeq=A) >> 0,
]

KEYS = [
    op.type(K) >> "none",
    op.expire(K, 100) >> False,
    op.set(K, A) >> True,
    op.type(K) >> "string",
    op.exists(K, K, ABSENT) >> 2,
    op.touch(K, ABSENT) >> 1,
    op.expire(K, 100, xx=True) >> False,
    op.pexpire(K, 100_000, nx=True) >> True,
    op.expire(K, 1, gt=True) >> False,
    op.pttl(K) >> ABOUT_100_SECONDS_MS,
    op.expireat(K, datetime.fromtimestamp(FUTURE_TIMESTAMP, UTC)) >> True,
    op.expiretime(K) >> FUTURE_TIMESTAMP,
    op.pexpireat(K, FUTURE_TIMESTAMP * 1000 - 1, lt=True) >> True,
    op.pexpiretime(K) >> FUTURE_TIMESTAMP * 1000 - 1,
    op.persist(K) >> True,
    op.copy(K, L) >> True,
    op.copy(K, L) >> False,
    op.copy(K, L, replace=True) >> True,
    op.renamenx(K, L) >> False,
    op.rename(K, M) >> True,
    op.unlink(K, L, M) >> 2,
    op.ttl(K) >> -2,
]

HASHES = [
    op.hgetall(K) >> {},
    op.hrandfield(K) >> None,
    op.hrandfield_with_values(K, 2) >> [],
    op.hset(K, "f", A) >> 1,
    op.hrandfield(K) >> "f",
    op.hrandfield_many(K, -2) >> ["f", "f"],
    op.hrandfield_with_values(K, -2) >> [("f", A), ("f", A)],
    op.hkeys(K) >> ["f"],
    op.hvals(K) >> [A],
    op.hset(K, mapping={"f": B, "g": D}) >> 1,
    op.hsetnx(K, "g", A) >> False,
    op.hget(K, "g") >> D,
    op.hmget(K, ["g", "none", "f"]) >> [D, None, B],
    op.hmget(K, "g", "f") >> [D, B],
    op.hgetall(K) >> {"f": B, "g": D},
    op.hscan(K, 0, "g*", 100) >> (0, {"g": D}),
    op.hstrlen(K, "g") >> 3,
    op.hexists(K, "f") >> True,
    op.hdel(K, "f", "none") >> 1,
    op.hlen(K) >> 1,
    op.hincrby(K, "n", 2) >> 2,
    op.hincrbyfloat(K, "n", 1.0) >> 3.0,
]

FIELD_EXPIRY = [
    op.hset(K, mapping={"f": A, "g": B}) >> 2,
    op.hexpire(K, 100, "f", "none") >> [1, -2],
    op.httl(K, "f", "g") >> [ABOUT_100_SECONDS, -1],
    op.hpexpire(K, 100_000, "f", "g", nx=True) >> [0, 1],
    op.hpttl(K, "g") >> [ABOUT_100_SECONDS_MS],
    op.hexpireat(K, FUTURE_TIMESTAMP, "f", gt=True) >> [1],
    op.hexpiretime(K, "f") >> [FUTURE_TIMESTAMP],
    op.hpexpireat(K, FUTURE_TIMESTAMP * 1000 + 1, "g") >> [1],
    op.hpexpiretime(K, "g") >> [FUTURE_TIMESTAMP * 1000 + 1],
    op.hpersist(K, "f", "f") >> [1, -1],
    op.hexpireat(K, 1, "f") >> [2],
    op.httl(ABSENT, "f") >> [-2],
    op.httl(K) >> [],
]

COMBINED_FIELD_EXPIRY = [
    op.hsetex(K, "f", A, fxx=True) >> False,
    op.hsetex(K, mapping={"f": A, "g": B}, ttl=100, fnx=True) >> True,
    op.hsetex(K, "f", C, keepttl=True) >> True,
    op.hgetex(K, "g", "none", persist=True) >> [B, None],
    op.httl(K, "f", "g") >> [ABOUT_100_SECONDS, -1],
    op.hgetex(K, "g", px=100_000) >> [B],
    op.httl(K, "g") >> [ABOUT_100_SECONDS],
    op.hgetdel(K, "f", "none") >> [C, None],
    op.hgetdel(ABSENT, "f") >> [None],
]

LISTS = [
    op.lpop(K) >> None,
    op.lpop_many(K, 2) >> [],
    op.lmpop([K, L]) >> None,
    op.blpop(K, SHORT_TIMEOUT) >> None,
    op.blmove(K, L, SHORT_TIMEOUT) >> None,
    op.lpushx(K, A) >> 0,
    op.rpush(K, A, B, C) >> 3,
    op.lpush(K, D) >> 4,
    op.rpushx(K, A) >> 5,
    op.rpush(K) >> 5,
    op.lrange(K, 0, -1) >> [D, A, B, C, A],
    op.lindex(K, 0) >> D,
    op.lpos(K, A, -1) >> 4,
    op.lpos(K, C, maxlen=2) >> None,
    op.lpos_many(K, A, 0) >> [1, 4],
    op.linsert(K, "AFTER", B, D) >> 6,
    op.lset(K, 0, B) >> True,
    op.lrem(K, -1, A) >> 1,
    op.ltrim(K, 1, -1) >> True,
    op.llen(K) >> 4,
    op.lmove(K, L) >> A,
    op.rpoplpush(K, L) >> C,
    op.blmove(K, L, 1, "LEFT", "LEFT") >> B,
    op.brpoplpush(K, L, 1) >> D,
    op.blpop([K, L], 1) >> (L, D),
    op.brpop(L, 1) >> (L, A),
    op.lmpop([K, L], direction="RIGHT", count=5) >> (L, [C, B]),
    op.rpush(K, A, B, C, D, A, B, C) >> 7,
    op.blmpop([L, K], 1) >> (K, [A]),
    op.lpop(K) >> B,
    op.rpop(K) >> C,
    op.lpop_many(K, 2) >> [C, D],
    op.rpop_many(K, 3) >> [B, A],
]

SETS = [
    op.spop(K) >> None,
    op.spop_many(K, 2) >> [],
    op.sadd(K) >> 0,
    op.sadd(K, A, B, A) >> 2,
    op.sadd(L, B, C) >> 2,
    op.scard(K) >> 2,
    op.sismember(K, A) >> True,
    op.smismember(K, [C, A]) >> [False, True],
    op.sscan(K, match="a") >> (0, [A]),
    op.sintercard([K, L]) >> 1,
    op.sunionstore(M, [K, L]) >> 3,
    op.sinterstore(M, K, L) >> 1,
    op.srandmember(M) >> B,
    op.sdiffstore(M, [K, L]) >> 1,
    op.srandmember_many(M, -2) >> [A, A],
    op.spop(M) >> A,
    op.smove(K, M, B) >> True,
    op.spop_many(M, 2) >> [B],
    op.srem(K, A, B) >> 1,
]

SORTED_SETS = [
    op.zpopmin(K) >> [],
    op.zmpop([K, L]) >> None,
    op.bzpopmin(K, SHORT_TIMEOUT) >> None,
    op.zrank_with_score(K, A) >> None,
    op.zadd(K, {}) >> 0,
    op.zadd(K, {A: 1}) >> 1,
    op.zrandmember(K) >> A,
    op.zrandmember_many(K, -2) >> [A, A],
    op.zrandmember_with_scores(K, 2) >> [(A, 1.0)],
    op.zadd(K, [(B, 0.1), (C, 3), (D, inf)]) >> 3,
    op.zadd(K, {A: 0, B: 0.2}, gt=True, ch=True) >> 1,
    op.zincrby(K, 0.1, B) >> 0.2 + 0.1,
    op.zadd_incr(K, 1, A, nx=True) >> None,
    op.zadd_incr(K, 1, A) >> 2.0,
    op.zcard(K) >> 4,
    op.zscore(K, D) >> inf,
    op.zscore(ABSENT, D) >> None,
    op.zrank(K, A) >> 1,
    op.zrevrank(K, A) >> 2,
    op.zrank_with_score(K, C) >> (2, 3.0),
    op.zrevrank_with_score(K, C) >> (1, 3.0),
    op.zscan(K, match="c") >> (0, [(C, 3.0)]),
    op.zadd(L, {A: 10}) >> 1,
    op.zintercard([K, L]) >> 1,
    op.zdiffstore(M, [K, L]) >> 3,
    op.zunionstore(M, [K, L], "MAX") >> 4,
    op.zinterstore(M, {K: 2, L: 0.5}) >> 1,
    op.zmscore(M, [A, B]) >> [9.0, None],
    op.zpopmax(K) >> [(D, inf)],
    op.zpopmin(K, 2) >> [(B, 0.2 + 0.1), (A, 2.0)],
    op.bzpopmin([ABSENT, K], 1) >> (K, C, 3.0),
    op.bzpopmax(L, 1) >> (L, A, 10.0),
    op.zadd(K, {A: 1, B: 2, C: 3, D: 4}) >> 4,
    op.zmpop([L, K], max=True, count=2) >> (K, [(D, 4.0), (C, 3.0)]),
    op.bzmpop(K, 1) >> (K, [(A, 1.0)]),
    op.zrem(K, A, B) >> 1,
]

SORTED_RANGES = [
    op.zrange_with_scores(K, 0, -1) >> [],
    op.zadd(K, {A: 1, B: 2, C: 3, D: 4}) >> 4,
    op.zrange(K, 0, 1) >> [A, B],
    op.zrange(K, "(4", -inf, True, byscore=True, offset=1) >> [B, A],
    op.zrange_with_scores(K, -1, -1) >> [(D, 4.0)],
    op.zrevrange(K, 0, 1) >> [D, C],
    op.zrevrange_with_scores(K, 0, 1) >> [(D, 4.0), (C, 3.0)],
    op.zrangebyscore(K, 2, "+inf", 1, 1) >> [C],
    op.zrangebyscore_with_scores(K, "(1", 2.5) >> [(B, 2.0)],
    op.zrevrangebyscore(K, 3, 1, num=2) >> [C, B],
    op.zrevrangebyscore_with_scores(K, 2, 1) >> [(B, 2.0), (A, 1.0)],
    op.zcount(K, 2, 3) >> 2,
    op.zrangestore(L, K, 2, 4, byscore=True) >> 3,
    op.zremrangebyrank(L, 0, 0) >> 1,
    op.zremrangebyscore(L, 0, 3) >> 1,
    op.zadd(M, {A: 0, B: 0, C: 0}) >> 3,
    op.zrangebylex(M, "(a", "+") >> [B, C],
    op.zrevrangebylex(M, "[b", "-") >> [B, A],
    op.zlexcount(M, "-", "(c") >> 2,
    op.zremrangebylex(M, "[b", "[b") >> 1,
]

FIRST = StreamEntry("1-0", {"f": A, "g": D})
SECOND = StreamEntry("2-0", {"f": B})
THIRD = StreamEntry("3-0", {"f": C})
ADD_ENTRIES = [op.xadd(K, entry.fields, entry.id) >> entry.id for entry in (FIRST, SECOND, THIRD)]
IDLE_MS = Approximate(0, 20_000)

STREAMS = [
    op.xadd_if_exists(K, {"f": A}) >> None,
    op.xrange(K) >> [],
    op.xread({K: 0}) >> {},
    op.xread({K: "$"}, block=1) >> {},
    *ADD_ENTRIES,
    op.xadd(L, {"f": B}, 2) >> "2-0",
    op.xlen(K) >> 3,
    op.xrange(K, count=2) >> [FIRST, SECOND],
    op.xrange(K, count=0) >> [],
    op.xrevrange(K, "(3-0") >> [SECOND, FIRST],
    op.xread({K: "2-0", ABSENT: 0, L: 0}, 5, 1000) >> {K: [THIRD], L: [SECOND]},
    op.xdel(K, "2-0", "9-0") >> 1,
    op.xadd_if_exists(K, {"f": A}, "4-*", maxlen=2) >> "4-0",
    op.xtrim(K, 1, approximate=True, limit=100) >> 0,
    op.xtrim(K, minid=4) >> 1,
    op.xadd(K, {"f": A}, 5, minid=5) >> "5-0",
    op.xtrim(K, 0) >> 1,
]

GROUPS = [
    op.xgroup_create(K, "g", mkstream=True) >> True,
    op.xpending(K, "g") >> PendingSummary(0, None, None, {}),
    op.xreadgroup("g", "ann", {K: ">"}, block=1) >> {},
    op.xreadgroup("g", "ann", {K: 0}) >> {},
    *ADD_ENTRIES,
    op.xgroup_createconsumer(K, "g", "bob") >> True,
    op.xreadgroup("g", "ann", {K: ">"}, count=3) >> {K: [FIRST, SECOND, THIRD]},
    op.xpending(K, "g") >> PendingSummary(3, "1-0", "3-0", {"ann": 3}),
    op.xclaim(K, "g", "bob", timedelta(hours=1), ["1-0"]) >> [],
    op.xclaim(K, "g", "bob", 0, ["1-0"], retrycount=7) >> [FIRST],
    op.xpending_range(K, "g", "-", "+", 9, "bob", 0) >> [PendingEntry("1-0", "bob", IDLE_MS, 7)],
    op.xclaim_ids(K, "g", "ann", 0, ["1-0"]) >> ["1-0"],
    op.xdel(K, "2-0") >> 1,
    op.xreadgroup("g", "ann", {K: "1-0"}) >> {K: [StreamEntry("2-0", {}), THIRD]},
    op.xautoclaim(K, "g", "bob", 0) >> Claimed("0-0", [FIRST, THIRD], ["2-0"]),
    op.xautoclaim_ids(K, "g", "bob", 0, count=1) >> ("3-0", ["1-0"]),
    op.xack(K, "g", "1-0", "9-0") >> 1,
    op.xgroup_delconsumer(K, "g", "bob") >> 1,
    op.xgroup_setid(K, "g", "1-0", entries_read=1) >> True,
    op.xreadgroup("g", "ann", {K: ">"}, noack=True) >> {K: [THIRD]},
    op.xpending_range(K, "g", "-", "+", 9) >> [],
    op.xgroup_destroy(K, "g") >> True,
]

STREAM_REFERENCES = [
    *ADD_ENTRIES,
    op.xgroup_create(K, "g", 0) >> True,
    op.xreadgroup("g", "ann", {K: ">"}) >> {K: [FIRST, SECOND, THIRD]},
    op.xackdel(K, "g", "1-0", "9-0") >> [1, -1],
    op.xdelex(K, "2-0", ref_policy="ACKED") >> [2],
    op.xdelex(K, "2-0", ref_policy="DELREF") >> [1],
    op.xtrim(K, 0, ref_policy="ACKED") >> 0,
    op.xnack(K, "g", "FAIL", "3-0", "9-0", retrycount=5) >> 1,
    op.xpending_range(K, "g", "-", "+", 9) >> [PendingEntry("3-0", "", -1, 5)],
    op.xpending(K, "g") >> PendingSummary(1, "3-0", "3-0", {}),
    op.xclaim(K, "g", "bob", timedelta(hours=1), ["3-0"]) >> [THIRD],
]

BITMAPS = [
    op.setbit(K, 9, True) >> 0,
    op.setbit(L, 0, 1) >> 0,
    op.getbit(K, 9) >> 1,
    op.bitop("OR", M, K, L) >> 2,
    op.bitcount(M) >> 2,
    op.bitcount(M, 1, 9, "BIT") >> 1,
    op.bitpos(M, 1, 1) >> 9,
    op.bitpos(M, 0, 0, 0, "BIT") >> -1,
    op.bitfield(K, ("SET", "u8", "#2", 255), ("OVERFLOW", "FAIL"), ("INCRBY", "u8", 16, 1))
    >> [0, None],
    op.bitfield(K, ("GET", "i8", 16)) >> [-1],
    op.bitfield_ro(K, "u8", 16, [("u1", 9)]) >> [255, 1],
]

HYPERLOGLOG = [
    op.pfadd(K, A, B) >> True,
    op.pfadd(K, A) >> False,
    op.pfadd(L, B, C) >> True,
    op.pfcount(K, L) >> 3,
    op.pfmerge(K, L) >> True,
    op.pfcount(K) >> 3,
]

ABOUT_ONE, ABOUT_ZERO = Approximate(1.0, 1e-4), Approximate(0.0, 1e-3)

GEO = [
    op.geoadd(K, [1, 0, A, 1, 1, B]) >> 2,
    op.geoadd(K, {C: (50, 50), A: (9, 9)}, nx=True) >> 1,
    op.geodist(K, A, B, "km") >> Approximate(111.2, 0.1),
    op.geodist(K, A, D) >> None,
    op.geopos(K, B, D) >> [(ABOUT_ONE, ABOUT_ONE), None],
    op.geohash(K, B, D) >> ["s00twy01mt0", None],
    op.geosearch(K, B, radius=200, unit="km", sort="ASC") >> [B, A],
    op.geosearch(K, longitude=50, latitude=50, width=9, height=9, count=1, any=True) >> [C],
    op.geosearch_with_details(K, B, radius=1) >> [Place(B, ABOUT_ZERO, ABOUT_ONE, ABOUT_ONE)],
    op.geosearchstore(L, K, A, radius=200, unit="km", storedist=True) >> 2,
    op.zscore(L, B) >> Approximate(111.2, 0.1),
]

PUBLISHING = [op.publish(K, A) >> 0, op.spublish(K, A) >> 0]

SINCE_7_2 = {
    "compare and set": COMPARE_AND_SET,
    "strings": STRINGS,
    "keys": KEYS,
    "hashes": HASHES,
    "lists": LISTS,
    "sets": SETS,
    "sorted sets": SORTED_SETS,
    "sorted ranges": SORTED_RANGES,
    "streams": STREAMS,
    "groups": GROUPS,
    "bitmaps": BITMAPS,
    "hyperloglog": HYPERLOGLOG,
    "geo": GEO,
    "publishing": PUBLISHING,
}
SINCE_7_4 = SINCE_7_2 | {"field expiry": FIELD_EXPIRY}
SINCE_8_8 = SINCE_7_4 | {
    "combined field expiry": COMBINED_FIELD_EXPIRY,
    "stream references": STREAM_REFERENCES,
}
STEPS = [step for steps in SINCE_8_8.values() for step in steps]
