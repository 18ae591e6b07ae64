"""`keyrail.after_commit` with SQLAlchemy and Django, on SQLite."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
from sqlalchemy import create_engine, exc, orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

import keyrail
from harness.calling import wait_until


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@pytest.fixture
def region(cache):
    region = cache.region("r", ttl=60, tags=["key:{key}"])
    for key in range(4):
        region.put(key, "cached")
    return region


@pytest.fixture
def session():
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        yield session
    engine.dispose()


def list_cached_keys(region):
    return [key for key in range(4) if region.peek(key).status == "fresh"]


def test_invalidations_run_after_the_commit(cache, region, session):
    invalidations = keyrail.after_commit(session)
    invalidations.invalidate(region, 0)
    session.add(User(id=1))
    session.flush()
    invalidations.invalidate_tag(cache, "key:1")
    assert list_cached_keys(region) == [0, 1, 2, 3]
    session.commit()
    assert list_cached_keys(region) == [2, 3]
    region.put(0, "cached")
    session.commit()
    assert list_cached_keys(region) == [0, 2, 3]
    invalidations.clear(region)
    session.commit()
    assert list_cached_keys(region) == []


@pytest.mark.parametrize("ending", ["rollback", "close", "failed commit"])
def test_invalidations_are_discarded_without_a_commit(region, session, ending):
    session.add(User(id=1))
    keyrail.after_commit(session).invalidate(region, 0)
    if ending == "failed commit":
        session.add(User(id=1))
        with pytest.raises(exc.IntegrityError):
            session.commit()
    (session.close if ending == "close" else session.rollback)()
    session.commit()
    assert list_cached_keys(region) == [0, 1, 2, 3]


@pytest.mark.parametrize(("ending", "expected"), [("commit", [1, 2]), ("rollback", [0, 1, 2, 3])])
def test_savepoints_keep_or_discard_their_own_invalidations(region, session, ending, expected):
    invalidations = keyrail.after_commit(session)
    with session.begin_nested():
        invalidations.invalidate(region, 0)
        savepoint = session.begin_nested()
        invalidations.invalidate(region, 1)
        with session.begin_nested():
            invalidations.invalidate(region, 2)
        savepoint.rollback()
        with session.begin_nested():
            invalidations.invalidate(region, 3)
    assert list_cached_keys(region) == [0, 1, 2, 3]
    getattr(session, ending)()
    assert list_cached_keys(region) == expected


def test_scoped_session_invalidates_functions_and_methods(cache):
    class Account:
        id = 7

        @cache.cached(ttl=60, key="{self.id}")
        def get_balance(self) -> int:
            return 1

    load = cache.cached(ttl=60, name="load")(lambda key: key)
    account, session = Account(), orm.scoped_session(orm.sessionmaker())
    assert (load(1), load(2), account.get_balance()) == (1, 2, 1)
    keyrail.after_commit(session).invalidate(load, key=1)
    keyrail.after_commit(session).invalidate(account.get_balance)
    session.commit()
    results = load.peek(1), load.peek(2), account.get_balance.peek()
    assert [result.status for result in results] == ["miss", "fresh", "miss"]


async def test_async_session_invalidates_on_the_event_loop(cache, region, monkeypatch):
    monkeypatch.setattr("keyrail.integrations.sqlalchemy.run_sync", None)
    async with sqlalchemy_asyncio.AsyncSession() as session:
        async with session.begin():
            keyrail.after_commit(session).invalidate(region, 0)
        await session.begin()
        keyrail.after_commit(session).invalidate(region, 1)
        await session.rollback()
    assert list_cached_keys(region) == [1, 2, 3]


def test_failed_invalidation_is_retried_and_does_not_fail_the_commit(
    open_cache, proxy, region, session, caplog
):
    unreachable_region = open_cache(proxy.url, timeout=0.2).region("r", ttl=60)
    proxy.refuse_connections()
    for key in (0, 1):
        keyrail.after_commit(session).invalidate(unreachable_region, key)
    session.commit()
    assert "failed after a commit" in caplog.text
    proxy.listen()
    wait_until(lambda: list_cached_keys(region) == [2, 3])


def test_commit_sends_one_batch_for_each_region_and_one_for_tags(
    cache, region, session, monkeypatch
):
    """Otherwise a commit during an outage would wait one timeout for each invalidation."""
    invalidations, store = keyrail.after_commit(session), cache._core.blocking_store
    for key in range(2, 100, 2):
        invalidations.invalidate(region, key)
        invalidations.invalidate_tag(cache, f"key:{key + 1}")
    send_invalidations = Mock(wraps=store.send_invalidations)
    monkeypatch.setattr(store, "send_invalidations", send_invalidations)
    session.commit()
    assert (send_invalidations.call_count, list_cached_keys(region)) == (2, [0, 1])
    invalidations.invalidate(region, 0)
    invalidations.clear(region)
    session.commit()
    assert list_cached_keys(region) == []


def test_invalid_arguments_raise_before_the_commit(cache, region, session):
    invalidations = keyrail.after_commit(session)
    with pytest.raises(keyrail.ArgumentError, match=r"SQLAlchemy Session .*, not Engine"):
        keyrail.after_commit(session.get_bind())
    with pytest.raises(keyrail.ArgumentError, match="cached function or a Region, not function"):
        invalidations.invalidate(list_cached_keys, 1)
    with pytest.raises(keyrail.ArgumentError, match=r"must be a keyrail\.Cache, not str"):
        invalidations.invalidate_tag("key:1")
    with pytest.raises(keyrail.ArgumentError, match="is a template"):
        invalidations.invalidate_tag(cache, "key:{key}")


DJANGO_SCRIPT = """
import contextlib, django, keyrail
from django.conf import settings
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import connection, transaction

region = keyrail.Cache("memory://").region("r", ttl=60)
for key in range(3):
    region.put(key, "cached")
with transaction.atomic():
    keyrail.after_commit(connection).invalidate(region, 0)
    with contextlib.suppress(ValueError), transaction.atomic():
        keyrail.after_commit(connection).invalidate(region, 1)
        raise ValueError
    assert region.peek(0).status == "fresh"
with contextlib.suppress(ValueError), transaction.atomic():
    keyrail.after_commit(connection).invalidate(region, 2)
    raise ValueError
assert [region.peek(key).status for key in range(3)] == ["miss", "fresh", "fresh"]
"""


def test_django_invalidates_after_a_commit_and_not_after_a_rollback():
    subprocess.run([sys.executable, "-c", DJANGO_SCRIPT], check=True)
