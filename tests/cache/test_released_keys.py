"""Processes that run keyrail 0.2.0 and this version can share a server.

released_keys.json holds what 0.2.0 stored for each of ARGUMENTS. Never regenerate it.
"""

import dataclasses
import enum
import json
from collections import Counter, OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
import redis

from keyrail.cache.envelope import EMPTY, build_tombstone, unpack_entry

NOW = 1_800_000_000
Point = namedtuple("Point", "x y", module="shop")


class Plan(enum.StrEnum):
    __module__ = "shop"
    PRO = "pro"


class Color(enum.Enum):
    __module__ = "shop"
    RED = 1


@dataclasses.dataclass
class Query:
    __module__ = "shop"
    term: str
    is_exact: bool


@attrs.define
class Page:
    __module__ = "shop"
    size: int
    number: int


class Range(msgspec.Struct):
    __module__ = "shop"
    start: float


class Item(pydantic.BaseModel):
    __module__ = "shop"
    name: str
    note: str | None = None


NOON = datetime(2024, 1, 1, 12, 0, 0, 5)
ARGUMENTS = [
    *(None, 7, True, 2.0, 1.5, -0.0, "é", "12", b"\xff", bytearray(b"a"), Decimal("2.50")),
    *(UUID(int=1), date(2024, 1, 1), time(1, 2), timedelta(days=1, microseconds=2), Path("/a")),
    *(NOON, NOON.replace(tzinfo=UTC), NOON.replace(hour=3, tzinfo=ZoneInfo("Europe/Paris"))),
    *((1, "a"), [3, [4.0]], {5, 6}, frozenset("ab"), {"a": 1, "b": True}, Counter(c=1)),
    *(OrderedDict(z=1, y=2), Point(8, 9), Plan.PRO, Color.RED, Query("a", False), Page(10, 2)),
    *(Range(1.0), Item(name="x", note="y")),
]
# 0.2.0 stored these under the name of an equal argument that a function can distinguish from them.
AMBIGUOUS_ARGUMENTS = [{"n": 1, "m": 2}, Item(name="z")]


def create_function(cache, values):
    @cache.cached(ttl=600, name="load", tags=["all", "flag:{flag}"])
    def load_value(value, flag=False) -> str:
        return values.pop()

    return load_value


@pytest.fixture
def binary_client(real_redis, redis_py_client):
    with redis.Redis(port=real_redis.port) as client:
        yield client


@pytest.fixture
def released_data():
    return json.loads(Path(__file__).with_name("released_keys.json").read_text())


@pytest.fixture
def values():
    return []


@pytest.fixture
def load_value(open_cache, redis_url, values):
    return create_function(open_cache(redis_url, clock=lambda: NOW), values)


def test_entries_from_0_2_0_are_hits_until_invalidated(load_value, binary_client, released_data):
    binary_client.mset({name: bytes.fromhex(raw) for name, raw in released_data["keys"].items()})
    assert [load_value(value) for value in ARGUMENTS] == ["released"] * len(ARGUMENTS)
    all_arguments = ARGUMENTS + AMBIGUOUS_ARGUMENTS
    for value, name in zip(all_arguments, released_data["entry_names"], strict=True):
        assert unpack_entry(binary_client.get(name)).entry_type != EMPTY
        load_value.invalidate(value)
        assert unpack_entry(binary_client.get(name)).entry_type == EMPTY


def test_invalidations_from_0_2_0_apply_to_new_entries(
    load_value, values, binary_client, released_data
):
    all_arguments = ARGUMENTS + AMBIGUOUS_ARGUMENTS
    for value, name in zip(all_arguments, released_data["entry_names"], strict=True):
        values[:] = ["new", "old"]
        assert [load_value(value), load_value(value)] == ["old", "old"]
        binary_client.set(name, build_tombstone(), ex=10)
        assert load_value(value) == "new"
