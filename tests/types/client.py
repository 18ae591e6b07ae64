"""Checked by mypy and pyright, never run. Each `type: ignore` marks an expected error."""

from dataclasses import dataclass
from typing import Any, assert_type

import keyrail
from keyrail import Key, Pending, Script
from keyrail.extensions import JsonIndex, TextField


@dataclass
class User:
    name: str


user = Key("user:{id}", User, ttl=60)
users = Key("users", list[User])
note = Key("note:{id}")


def check_sync_client(db: keyrail.Client) -> None:
    assert_type(db.get("plain"), str | None)
    assert_type(db.get(user(id=1)), User | None)
    assert_type(db.get(users()), list[User] | None)
    assert_type(db.get(note(id=1)), str | None)
    assert_type(db.get(keyrail.typed("name", bytes)), bytes | None)
    assert_type(db.mget([user(id=1)]), list[User | None])
    assert_type(db.hgetall("plain"), dict[str, str])
    assert_type(db.blpop(user(id=1), timeout=1.5), tuple[str, User] | None)
    assert_type(db.evalsha(Script("return 1", int), ["k"]), int)
    assert_type(db.set("plain", 1, ttl=0.5), bool)
    assert_type(db.xread({user(id=1): 0})[user(id=1)][0].fields["a"], User)
    assert_type(db.xread({"plain": 0}).get("plain", [])[0].fields, dict[str, str])
    texts: dict[str, str] = {}
    db.mset(texts)
    db.set(user(id=1), "Ann")  # type: ignore
    db.set("plain", User("Ann"))  # type: ignore
    db.set(user(id=1), User("Ann"), ifeq="Bob")  # type: ignore
    assert_type(db.with_timeout(10).set(user(id=1), User("Ann"), ifeq=User("Bob")), bool)
    db.no_such_command()  # type: ignore
    with db.batch() as batch:
        assert_type(batch.get(user(id=1)), Pending[User | None])
        assert_type(batch.incr("n").result(), int)


async def check_async_client(db: keyrail.AsyncClient) -> None:
    assert_type(await db.get("plain"), str | None)
    assert_type(await db.lrange(user(id=1), 0, -1), list[User])
    async with db.transaction() as transaction:
        assert_type(transaction.get(user(id=1)).result(), User | None)


def check_extensions(db: keyrail.Client) -> None:
    assert_type(db.json.get(user(id=1)), User | None)
    assert_type(db.json.get(user(id=1), "$.name"), Any)
    assert_type(db.json.mget([user(id=1)]), list[User | None])
    name = TextField("name")
    page = db.search.search(JsonIndex("users", user, [name]), name.matches("ann"))
    assert_type(page.hits[0].document, User)
    assert_type(db.top_k.list("words")[0].item, str)
    assert_type(db.timeseries.range("heat"), list[tuple[int, float]])
    db.timeseries.create("heat")  # type: ignore


def check_connect_options() -> None:
    assert_type(keyrail.connect("memory://", timeout=1), keyrail.Client)
    keyrail.connect("memory://", timeout="1")  # type: ignore
    keyrail.connect("memory://", host="localhost")  # type: ignore
