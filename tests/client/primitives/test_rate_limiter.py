import random
import struct
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from uuid import UUID

import pytest

import keyrail
from keyrail import RateLimitResult

HOUR = 3600


def test_hits_are_allowed_up_to_the_limit_for_each_subject(db):
    limiter = db.rate_limiter("api", limit=5, period=HOUR)
    assert limiter.hit("ann", cost=3) == RateLimitResult(True, 2)
    denial = limiter.hit("ann", cost=3)
    assert (bool(denial), denial.allowed, denial.remaining) == (False, False, 2)
    assert HOUR - 60 < denial.retry_after <= HOUR
    assert [limiter.hit("ann", cost).remaining for cost in (0, 2, 0)] == [2, 0, 0]
    assert [limiter.hit(subject).remaining for subject in (7, "7", b"\xff")] == [4, 3, 4]
    assert all(limiter.hit(subject) for subject in (UUID(int=1), ip_address("::1"), "{a}:b"))
    limiter.reset("ann")
    assert limiter.hit("ann").remaining == 4


def test_limiters_with_one_name_and_different_periods_are_independent(db):
    assert db.rate_limiter("api", 1, 60).hit("ann")
    assert db.rate_limiter("api", 1, HOUR).hit("ann")
    assert sorted(db.scan_iter()) == ["api:keyrail-rate:3600000:ann", "api:keyrail-rate:60000:ann"]
    assert 0 < db.ttl("api:keyrail-rate:60000:ann") <= 60


def test_changed_limit_applies_to_earlier_hits(db):
    assert db.rate_limiter("api", 10, HOUR).hit("ann", 8)
    assert db.rate_limiter("api", 5, HOUR).hit("ann").remaining == 0
    assert db.rate_limiter("api", 2**52, HOUR).hit("ann", 2**51).remaining == 2**51 - 8


def test_no_interval_of_one_period_has_more_than_limit_hits(clock_server):
    """The clock jumps in whole seconds, so real time that elapses in the test is negligible."""
    generator, allowed_hits, period, now = random.Random(1), [], 32_000_500, 0
    with keyrail.connect(clock_server.url, timeout=10) as db:
        limiter = db.rate_limiter("api", limit=100, period=period)
        for _ in range(600):
            step = (
                generator.choice([1, 1, 100, 300, 1000, 1000, 31_000 * (now % 7 == 0) + 1]) * 1000
            )
            clock_server.clock.advance(step)
            now, cost = now + step, generator.choice([1, 1, 1, 5, 40])
            recent_cost, counted_cost = (
                sum(hit_cost for hit_time, hit_cost in allowed_hits if hit_time > now - window)
                for window in (period, period * 33 / 32)
            )
            if limiter.hit("ann", cost):
                assert recent_cost + cost <= 100
                allowed_hits.append((now, cost))
            else:
                assert counted_cost + cost > 100
    assert 100 < len(allowed_hits) < 550


def test_limit_is_not_doubled_at_the_edge_of_a_window(clock_server):
    with keyrail.connect(clock_server.url, timeout=10) as db:
        limiter = db.rate_limiter("api", limit=10, period=100 * HOUR)
        assert limiter.hit("ann")
        clock_server.clock.advance(99 * HOUR)
        assert sum(limiter.hit("ann").allowed for _ in range(20)) == 9
        clock_server.clock.advance(2 * HOUR)
        assert sum(limiter.hit("ann").allowed for _ in range(20)) == 1
        clock_server.clock.advance(limiter.hit("ann", 5).retry_after - 60)
        assert not limiter.hit("ann", 5)
        clock_server.clock.advance(60)
        assert limiter.hit("ann", 5)


def test_state_size_does_not_grow_with_the_limit(clock_server):
    with keyrail.connect(clock_server.url, timeout=10) as db:
        limiter, sizes = db.rate_limiter("api", limit=10**6, period=100 * HOUR), []
        for _ in range(250):
            assert limiter.hit("ann")
            sizes.append(db.strlen(f"api:keyrail-rate:{100 * HOUR * 1000}:ann"))
            clock_server.clock.advance(HOUR)
    assert max(sizes) == 8 + 33 * 16


def test_hits_still_count_after_the_clock_moves_backward(db):
    future_state = struct.pack("<ddd", 2, 2.0**52, 2)
    db.set(keyrail.typed("api:keyrail-rate:60000:ann", bytes), future_state)
    limiter = db.rate_limiter("api", limit=3, period=60)
    assert [limiter.hit("ann").allowed for _ in range(2)] == [True, False]
    assert db.strlen("api:keyrail-rate:60000:ann") == len(future_state)


def test_concurrent_hits_allow_exactly_the_limit_in_one_round_trip_each(connect, proxy):
    limiter = connect(proxy.url).rate_limiter("api", limit=50, period=HOUR)
    limiter.hit("other")  # loads the script
    proxy.requests.clear()
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: limiter.hit("ann").allowed, range(120))) == 50
    assert proxy.requests.count(b"keyrail-rate") == 120


def test_hit_with_a_dropped_reply_is_counted_once(connect, proxy, drop_next_reply):
    limiter = connect(proxy.url).rate_limiter("api", limit=5, period=HOUR)
    drop_next_reply(b"keyrail-rate")
    assert pytest.raises(keyrail.ConnectionFailed, limiter.hit, "ann").value.outcome == "unknown"
    assert limiter.hit("ann").remaining == 3


def test_on_outage_selects_between_raising_and_allowing(connect, proxy):
    db = connect(proxy.url).with_timeout(0.05)
    proxy.refuse_connections()
    with pytest.raises((keyrail.ConnectionFailed, keyrail.DeadlineExceeded)):
        db.rate_limiter("api", 1, 60).hit("ann")
    result = db.rate_limiter("api", 1, 60, on_outage="allow").hit("ann")
    assert result == RateLimitResult(True, 0, degraded=True)
    proxy.listen()


def test_on_outage_allow_does_not_hide_other_errors(connect, url):
    db = connect(url, policy=keyrail.Policy(allow_prefixes="api:"))
    with pytest.raises(keyrail.PolicyError):
        db.rate_limiter("other", 1, 60, on_outage="allow").hit("ann")
    db.rpush("api:keyrail-rate:60000:ann", "x")
    with pytest.raises(keyrail.ServerError, match="WRONGTYPE"):
        db.rate_limiter("api", 1, 60, on_outage="allow").hit("ann")


@pytest.mark.parametrize(
    ("options", "hit_args", "expected_message"),
    [
        ({"name": ""}, (), "name must be"),
        ({"limit": 0}, (), "limit must be an integer from 1"),
        ({"limit": 1.5}, (), "limit must be"),
        ({"period": 0}, (), "period must be"),
        ({"on_outage": "deny"}, (), "on_outage must be"),
        ({}, (None,), "subject must be str"),
        ({}, ("",), "subject must not be empty"),
        ({}, ("ann", 6), "cost must be an integer from 0 to 5, not 6"),
        ({}, ("ann", -1), "cost must be"),
        ({}, ("ann", True), "cost must be"),
    ],
)
def test_invalid_arguments_are_named(options, hit_args, expected_message):
    options = {"name": "api", "limit": 5, "period": 60, "on_outage": "allow"} | options
    with pytest.raises(keyrail.ArgumentError, match=expected_message):
        keyrail.connect("memory://").rate_limiter(**options).hit(*hit_args)
