"""The methods that the backend shares with django-redis."""

from datetime import timedelta

import pytest

import keyrail
from harness.calling import wait_until


@pytest.fixture
def backend(open_backend, url):
    return open_backend(url)


def test_ttl_expire_and_persist_return_django_redis_results(backend, callers):
    run = callers.run
    assert [run(backend.ttl, "k"), run(backend.expire, "k", 5), run(backend.persist, "k")] == [
        0,
        False,
        False,
    ]
    backend.set("k", None, 1000)
    assert 950 < run(backend.ttl, "k") <= 1000
    assert run(backend.expire, "k", timedelta(hours=1))
    assert 3550 < run(backend.ttl, "k") <= 3600
    assert [run(backend.persist, "k") for _ in range(2)] == [True, False]
    assert (run(backend.ttl, "k"), backend.has_key("k")) == (None, True)
    backend.delete("k")
    assert run(backend.ttl, "k") == 0


def test_set_with_nx_stores_only_a_missing_key(backend, callers):
    assert [callers.run(backend.set, "k", value, nx=True) for value in "ab"] == [True, False]
    assert backend.get("k") == "a"


def test_lock_excludes_other_holders_until_it_is_released(backend):
    with backend.lock("job") as lock:
        assert not backend.lock("job").acquire(blocking=False)
        assert not backend.lock("job", blocking_timeout=0.01).acquire()
        backend.clear()
        with pytest.raises(keyrail.LockBusy), backend.lock("job", blocking=False):
            pass
        first_token = lock.token
    with backend.lock("job", timeout=60) as lock:
        assert lock.token > first_token


def test_lock_expires_after_its_timeout(backend):
    expired_lock = backend.lock("job", timeout=0.05)
    assert expired_lock.acquire()
    wait_until(lambda: backend.lock("job", timeout=60).acquire(blocking=False))
    with pytest.raises(keyrail.LockLost):
        expired_lock.release()


def test_locked_and_owned_report_the_state_on_the_server(open_backend, redis_url, redis_py_client):
    backend = open_backend(redis_url, namespace="site")
    first_lock, second_lock = backend.lock("job", timeout=60), backend.lock("job", timeout=60)

    def get_states():
        return [(lock.locked(), lock.owned()) for lock in (first_lock, second_lock)]

    assert get_states() == [(False, False), (False, False)]
    assert first_lock.acquire()
    assert get_states() == [(True, True), (True, False)]
    redis_py_client.flushall()
    assert second_lock.acquire()
    assert get_states() == [(True, False), (True, True)]
    second_lock.release()
    assert get_states() == [(False, False), (False, False)]


def test_extend_adds_to_or_replaces_the_remaining_time(open_backend, redis_url, redis_py_client):
    backend = open_backend(redis_url)
    name = backend.make_key("job")
    with backend.lock("job", timeout=1000) as lock:
        assert lock.extend(2000)
        assert 2500 < redis_py_client.ttl(name) <= 3100
        assert lock.extend(500, replace_ttl=True)
        with pytest.raises(keyrail.LockLost):
            backend.lock("job").extend(9000)
        with pytest.raises(keyrail.ArgumentError, match="additional_time"):
            lock.extend(-1)
        assert 0 < redis_py_client.ttl(name) <= 500
        assert lock.reacquire()
        assert 500 < redis_py_client.ttl(name) <= 1000


def test_lock_excludes_the_lock_of_django_redis(open_backend, redis_url, redis_py_client):
    backend = open_backend(redis_url)
    with redis_py_client.lock(backend.make_key("job"), timeout=60):  # as django-redis creates it
        assert not backend.lock("job").acquire(blocking=False)


@pytest.mark.parametrize("method_name", ["keys", "iter_keys", "delete_pattern"])
def test_pattern_methods_raise_and_name_the_alternative(open_backend, method_name):
    with pytest.raises(NotImplementedError, match="Use delete_many"):
        getattr(open_backend("memory://"), method_name)("user:*")
