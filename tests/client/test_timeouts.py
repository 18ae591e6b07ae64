"""Tests of `with_timeout`, which overrides the timeout and shares the client's connections."""

from datetime import timedelta

import pytest

import keyrail
from harness.proxies.fault_proxy import drop_data, make_delay_filter


def run_batch(db):
    with db.batch() as batch:
        batch.get("k")


def run_watched_transaction(db):
    with db.transaction(watch="k") as transaction:
        transaction.get("k")


def run_with_larger_reply_limit(db):
    db.with_permit(keyrail.permit(max_reply_bytes=2**30, reason="a test", ttl=600)).get("k")


@pytest.mark.parametrize(
    "action",
    [
        lambda db: db.get("k"),
        lambda db: list(db.scan_iter()),
        lambda db: db.lock("job").acquire(0),
        lambda db: db.subscribe("news"),
        run_batch,
        run_watched_transaction,
        run_with_larger_reply_limit,
    ],
)
def test_shorter_timeout_applies_to_every_call_type(connect, proxy, action):
    db = connect(proxy.url, timeout=3600)
    assert db.ping()
    proxy.on_reply = drop_data
    with pytest.raises(keyrail.DeadlineExceeded):
        action(db.with_timeout(3600).with_timeout(timedelta(milliseconds=50)))
    proxy.refuse_connections()


def test_a_longer_timeout_leaves_the_original_client_unchanged(connect, proxy):
    db = connect(proxy.url, timeout=0.2, namespace="shop")
    long_timeout_db = db.with_timeout(30)
    assert long_timeout_db.set("k", "v")
    proxy.on_reply = make_delay_filter(0.5)
    assert long_timeout_db.get("k") == "v"
    with pytest.raises(keyrail.DeadlineExceeded):
        db.get("k")


def test_with_timeout_client_shares_connections_and_closes_with_its_parent(connect, proxy):
    db = connect(proxy.url)
    with db.with_timeout(20) as view:
        assert view.ping()
    assert db.ping()
    assert proxy.accepted_count == 1
    db.close()
    with pytest.raises(keyrail.ClosedError):
        view.ping()


def test_with_timeout_keeps_permits(db):
    db = db.with_permit(keyrail.permit("SMEMBERS", reason="a test", ttl=600))
    assert db.with_timeout(10).raw("SMEMBERS", "k") == []


@pytest.mark.parametrize("timeout", [0, -1, None, "1", float("inf")])
def test_an_invalid_timeout_is_refused(timeout):
    with pytest.raises(keyrail.ArgumentError, match="timeout"):
        keyrail.connect("memory://").with_timeout(timeout)


def test_cache_accepts_a_client_from_with_timeout(url):
    with keyrail.connect(url) as db, keyrail.Cache(db.with_timeout(10), timeout=10) as cache:
        numbers = cache.region("numbers", int, ttl=60)
        assert numbers.get(-1, abs) == numbers.get(-1, lambda _: 0) == 1
