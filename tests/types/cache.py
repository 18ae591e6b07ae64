"""Checked by mypy and pyright, never run."""

from dataclasses import dataclass
from typing import assert_type

import keyrail
from keyrail.cache import FetchResult, WriteResult

cache = keyrail.Cache()


@dataclass
class User:
    id: int

    @cache.cached(ttl=60, key="{self.id} {limit}")
    def friends(self, limit: int) -> list[int]:
        return []


@cache.cached(ttl=60)
def load_user(id: int) -> User | None:
    return None


@cache.cached(ttl=60)
async def aload_user(id: int) -> User:
    return User(id)


def load_users(ids: list[int]) -> dict[int, User]:
    return {}


async def check_cache_types() -> None:
    assert_type(load_user(1), User | None)
    assert_type(load_user.invalidate(id=1), WriteResult)
    assert_type(await aload_user(1), User)
    assert_type(await aload_user.invalidate(1), WriteResult)
    assert_type(User(1).friends(5), list[int])
    assert_type(User(1).friends.invalidate(5), WriteResult)
    assert_type(load_user.peek(1), FetchResult[User | None])
    assert_type(await aload_user.peek(1), FetchResult[User | None])
    assert_type(await aload_user.refresh(1), User)
    assert_type(await aload_user.put(User(1), 1), WriteResult)
    assert_type(load_user.put(None, 1, ttl=5), WriteResult)
    assert_type(User(1).friends.refresh(5), list[int])
    keyrail.after_commit(object()).invalidate(load_user, 1)
    users = cache.region("users", User, ttl=60)
    assert_type(users.get(1, load_user), User | None)
    assert_type(await users.aget(1, aload_user), User | None)
    assert_type(users.fetch(1, load_user), FetchResult[User | None])
    assert_type(users.peek(1), FetchResult[User | None])
    assert_type(users.get_many([1], load_users), dict[int, User])
