"""The `ifeq` option, in addition to the steps in `cases.COMPARE_AND_SET`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import keyrail
from tests.commands.building import OPERATIONS


def test_concurrent_compare_and_set_loses_no_update(connect, url):
    def increment_counter(_):
        while True:
            current_value = db.get(counter)
            if db.set(counter, current_value + 1, ifeq=current_value):
                return

    db, counter = connect(url), keyrail.typed("counter", int)
    db.set(counter, 0)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(40)))
    assert db.get(counter) == 40


@pytest.mark.parametrize("value", ["", 0, b"\xff"])
def test_ifeq_accepts_empty_zero_and_binary_values(db, value):
    assert not db.set("k", value, ifeq=value)
    db.set("k", "other")
    assert db.delete("k", ifeq=value) == 0
    db.set("k", value)
    assert db.delete("k", ifeq=value) == 1


def test_ifeq_applies_the_ttl_of_the_key_family(db):
    session = keyrail.Key("session:{id}", list[int], ttl=600)(id=1)
    db.set(session, [1], ttl=5)
    assert db.set(session, [2], ifeq=[1])
    assert db.ttl(session) > 500


@pytest.mark.parametrize("options", [{}, {"keepttl": True}, {"ex": 5}, {"pxat": 4 * 10**12}])
def test_failed_ifeq_does_not_set_a_ttl(db, options):
    db.set("session", "a")
    session = keyrail.Key("session", ttl=600)()
    assert not db.set(session, "b", ifeq="other", **options)
    assert not db.delete(session, ifeq="other")
    assert db.persist(session) is False


def test_ifeq_requires_no_permit_and_policy_is_enforced(connect, url):
    db = connect(url, policy=keyrail.Policy(allow_prefixes="app:", strict=True))
    db.set("app:k", "a")
    assert db.set("app:k", "b", ifeq="a")
    with pytest.raises(keyrail.PolicyError, match="allow_prefixes"):
        db.delete("k", ifeq="b")
    with pytest.raises(keyrail.PolicyError, match="allow_write"):
        connect(url, policy=keyrail.Policy(allow_write=False)).delete("app:k", ifeq="b")


def test_ifeq_on_non_string_key_raises_wrongtype(db):
    db.rpush("k", "a")
    with pytest.raises(keyrail.ServerError, match="WRONGTYPE"):
        db.set("k", "b", ifeq="a")
    assert db.lrange("k", 0, -1) == ["a"]


@pytest.mark.parametrize(
    ("build_command", "message"),
    [
        (lambda: OPERATIONS.set("k", "v", ifeq=None), "cannot be None"),
        (lambda: OPERATIONS.delete("k", ifeq=None), "cannot be None"),
        (lambda: OPERATIONS.set("k", "v", nx=True, ifeq="a"), "cannot be combined"),
        (lambda: OPERATIONS.delete("k", "l", ifeq="a"), "one key, not 2"),
        (lambda: OPERATIONS.delete(ifeq="a"), "one key, not 0"),
    ],
)
def test_ambiguous_ifeq_raises_argument_error(build_command, message):
    with pytest.raises(keyrail.ArgumentError, match=message):
        build_command()
