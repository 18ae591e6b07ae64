"""After a failed `put`, the previous value is invalidated and later values are preserved."""

import atexit
import os
import threading

import pytest

import keyrail
from harness.calling import wait_until
from keyrail.cache import Reason


@pytest.fixture
def proxied_cache(open_cache, proxy):
    return open_cache(proxy.url, timeout=1)


def create_region(cache):
    return cache.region("r", ttl=60)


def wait_until_drained(cache):
    wait_until(lambda: not cache._core.retry_queue.pending)


@pytest.mark.parametrize(
    ("stored_revision", "failed_revisions", "expected"),
    [
        (10, [11], None),
        (10, [10], "stored"),
        (10, [-(2**63)], "stored"),
        (None, [-(2**63)], None),
        (10, [12, 9], None),
        (10, [9, 12], None),
        (10, [None, 9], None),
    ],
)
def test_failed_put_removes_only_earlier_revisions(
    proxied_cache, proxy, second_cache, stored_revision, failed_revisions, expected
):
    local_region, remote_region = create_region(proxied_cache), create_region(second_cache)
    remote_region.put(1, "stored", revision=stored_revision)
    proxy.refuse_connections()
    for revision in failed_revisions:
        assert not local_region.put(1, "lost", revision=revision)
    proxy.listen()
    wait_until_drained(proxied_cache)
    assert remote_region.get(1, lambda key: None) == expected


def test_failed_put_rejects_earlier_revisions_and_can_be_retried(
    proxied_cache, proxy, second_cache
):
    local_region, remote_region = create_region(proxied_cache), create_region(second_cache)
    remote_region.put(1, "v10", revision=10)
    proxy.refuse_connections()
    assert not local_region.put(1, "v12", revision=12)
    proxy.listen()
    wait_until_drained(proxied_cache)
    assert remote_region.put(1, "v11", revision=11).reason is Reason.SUPERSEDED
    assert remote_region.put(1, "v12", revision=12)


def test_denied_invalidation_does_not_block_other_retries(
    open_cache, proxy, second_cache, redis_py_client
):
    rules = ["reset", "on", ">pw", "+@all", "%R~*", "~test:cache:r:*"]
    redis_py_client.execute_command("ACL", "SETUSER", "partial", *rules)
    try:
        cache = open_cache(proxy.url.replace("://", "://partial:pw@"), timeout=1)
        create_region(second_cache).put(1, "old")
        assert cache.region("barred", ttl=60).put(1, "new").reason is Reason.REFUSED
        proxy.refuse_connections()
        assert not create_region(cache).put(1, "new")
        proxy.listen()
        wait_until(lambda: len(cache._core.retry_queue.pending) == 1)
        assert create_region(second_cache).get(1, str) == "1"
    finally:
        redis_py_client.execute_command("ACL", "DELUSER", "partial")


def test_read_only_cache_queues_no_invalidation(open_cache, proxy):
    cache = open_cache(proxy.url, timeout=1, policy=keyrail.Policy(allow_write=False))
    proxy.refuse_connections()
    assert not create_region(cache).put(1, "new")
    assert not cache._core.retry_queue.pending


def test_failed_put_registers_no_exit_handler(proxied_cache, proxy, monkeypatch):
    """Before Python 3.14, `atexit.unregister` never frees the handler's slot."""
    region, exit_handlers = create_region(proxied_cache), []
    monkeypatch.setattr(atexit, "register", lambda *args: exit_handlers.append(args))
    proxy.refuse_connections()
    assert not region.put(1, "new")
    assert not exit_handlers


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_retries_only_its_own_invalidations(proxied_cache, proxy):
    region = create_region(proxied_cache)
    proxy.refuse_connections()
    assert not region.put(1, "new")
    if (child_pid := os.fork()) == 0:
        try:
            region.put(2, "new")
            threads = [thread.name for thread in threading.enumerate()]
            os._exit(
                (len(proxied_cache._core.retry_queue.pending), "keyrail-removals" in threads)
                != (1, True)
            )
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 0
