"""An invalidation applies to every entry whose arguments match, or raises."""

import dataclasses
import enum
import functools
import itertools
import sys
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, NewType
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import numpy
import pendulum
import pydantic
import pytest
import pytz

import keyrail
from keyrail.cache.keys.tags import MAX_TAGS_PER_ENTRY

Point = namedtuple("Point", "x y")
UserId = NewType("UserId", int)


class Plan(str, enum.Enum):  # noqa: UP042  (unlike a StrEnum, it formats as "Plan.PRO")
    PRO = "pro"


class Level(enum.IntEnum):
    ONE = 1


class Color(enum.Enum):
    RED = "red"


class Item(pydantic.BaseModel):
    name: str
    note: str | None = None


@dataclasses.dataclass
class Request:
    path: object
    trace_id: str = dataclasses.field(default="", compare=False)


@attrs.define
class Login:
    name: str = attrs.field(eq=str.lower)


@dataclasses.dataclass
class Entity:
    id: int
    title: str

    def __eq__(self, other):
        return self.id == other.id


NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)
EQUAL_ARGUMENTS = {
    "one": [1, 1.0, True, Decimal("1.00"), Level.ONE, numpy.int64(1), numpy.float64(1)],
    "zero": [0, -0.0, 0.0, False, Decimal("-0")],
    "binary fraction": [Decimal("1.5"), Decimal("1.50"), 1.5],
    "decimal fraction": [Decimal("0.1"), Decimal("0.10")],
    "long decimal": [Decimal("0." + "1" * 40), Decimal("0." + "1" * 40 + "0")],
    "text": ["pro", Plan.PRO, numpy.str_("pro")],
    "bytes": [b"a", bytearray(b"a")],
    "instant": [
        NOON,
        NOON.astimezone(ZoneInfo("Asia/Tokyo")),
        NOON.astimezone(timezone(timedelta(hours=1))),
        NOON.astimezone(timezone(timedelta(hours=1), "CET")),
        NOON.astimezone(pytz.timezone("Europe/Paris")),
        pendulum.instance(NOON),
    ],
    "fold": [datetime(2024, 1, 1), datetime(2024, 1, 1, fold=1)],
    "tuple": [(1, 2), Point(1, 2), (1.0, 2)],
    "set": [{1, 2}, frozenset({1, 2}), {True, 2}],
    "dict": [{"price": 1, "name": 1}, {"name": 1, "price": 1}, OrderedDict(price=True, name=1)],
    "path": [Path("/a"), PurePosixPath("/a")],
    "unset fields": [Item(name="x"), Item(name="x", note=None)],
    "uncompared fields": [Request(1, "a"), Request(1, "b"), Request(1.0)],
    "comparison key": [Login("Ann"), Login("ann")],
    "custom equality": [Entity(1, "draft"), Entity(1, "final")],
}


@pytest.fixture
def count_loads():
    """Return a different value on each call, so that a test can detect a reload."""
    counter = itertools.count()
    return lambda *args: next(counter)


@pytest.mark.parametrize("values", EQUAL_ARGUMENTS.values(), ids=EQUAL_ARGUMENTS)
@pytest.mark.parametrize("annotation", [object, bool | float | object])
def test_equal_arguments_have_own_entries_and_invalidate_each_other(
    cache, second_cache, count_loads, values, annotation
):
    def load_value(value: annotation):
        return count_loads()

    local_function, remote_function = (
        process_cache.cached(ttl=60, name="load")(load_value)
        for process_cache in (cache, second_cache)
    )
    unrelated_result = local_function("unrelated")
    for value in values:
        initial_results = list(map(local_function, reversed(values)))[
            ::-1
        ]  # the canonical one is loaded last
        assert len(set(initial_results)) == len(values)
        assert list(map(local_function, values)) == initial_results
        remote_function.invalidate(value)
        assert set(initial_results).isdisjoint(map(local_function, reversed(values)))
    assert local_function("unrelated") == unrelated_result


def test_keyword_order_affects_entry_but_not_invalidation(cache):
    @cache.cached(ttl=60)
    def list_columns(**options):
        return list(options)

    assert [list_columns(a=1, b=2), list_columns(b=2, a=1)] == [["a", "b"], ["b", "a"]]
    list_columns.invalidate(b=2, a=1)
    list_columns(a=1, b=2), list_columns(b=2, a=1)
    assert list_columns.stats().loads == 4


def test_invalidating_equal_key_of_another_type_discards_in_flight_load(cache, callers):
    region, loader = cache.region("r", ttl=60), callers.create_loader("old")
    resume_event = loader.suspend_next_load()
    slow_call = callers.submit_call(region.get, Decimal("1.50"), loader.load)
    loader.wait_for_calls(1)
    region.invalidate(1.5)
    loader.value = "new"
    resume_event.set()
    assert slow_call.result(30) == "old"
    assert callers.run(region.get, Decimal("1.50"), loader.load) == "new"


def test_evicting_canonical_key_does_not_undo_invalidation(cache, redis_py_client, count_loads):
    region = cache.region("r", ttl=60)
    first_result = region.get(1.0, count_loads)
    region.invalidate(1)
    redis_py_client.delete(region._get_entry_keys(1).name)
    assert region.get(1.0, count_loads) != first_result


def test_put_for_non_canonical_key_is_readable_and_can_be_invalidated(cache):
    region = cache.region("r", ttl=60)
    assert region.put(Decimal("2.0"), "stored")
    assert region.get(Decimal("2.0"), str) == "stored"
    region.invalidate(2)
    assert region.get(Decimal("2.0"), str) == "2.0"


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_put_invalidates_entries_of_equal_keys(cache, first, second):
    region, keys = cache.region("r", ttl=60), EQUAL_ARGUMENTS["dict"]
    region.get(keys[first], lambda key: "old")
    assert region.put(keys[second], "put", revision=5)
    assert region.put(keys[first], "earlier", revision=3).reason == "superseded"
    assert [region.get(keys[index], lambda key: "new") for index in (second, first)] == [
        "put",
        "new",
    ]


def test_annotations_select_the_conversion_of_many_arguments(cache, count_loads):
    @cache.cached(ttl=60, name="load")
    def load_value(org: int, user: int, zip: str, year: int, ids: list[int], query: str = False):
        return count_loads()

    initial_result = load_value(1, 2, "10115", 2024, [3])
    load_value.invalidate("1", "2", "10115", 2024, ("3",))
    assert load_value(1, 2, "10115", 2024, [3]) != initial_result


def test_argument_annotated_as_list_is_not_invalidated_per_element(cache, redis_py_client):
    @cache.cached(ttl=60)
    def load_value(ids: list[int]): ...

    redis_py_client.config_resetstat()
    load_value.invalidate(list(range(1000)))
    assert redis_py_client.info("commandstats")["cmdstat_evalsha"]["calls"] < 10


def test_an_added_parameter_is_invalidated_without_a_record_of_the_old_signature(
    cache, second_cache, redis_py_client, count_loads
):
    old_cached_function = cache.cached(ttl=60, name="user")(lambda id: count_loads())
    initial_result = old_cached_function(1)
    assert redis_py_client.delete("test:cache:user:signatures")
    second_cache.cached(ttl=60, name="user")(lambda id, deleted=False: None).invalidate(1)
    assert old_cached_function(1) != initial_result


def test_annotated_bool_float_and_enum_arguments_create_no_extra_key(cache, redis_py_client):
    @cache.cached(ttl=60)
    def load_value(plan: Plan, ratio: float, is_active: bool | None, deleted=False):
        return 1

    load_value(Plan.PRO, 2.0, True)
    assert len(redis_py_client.keys()) == 3  # the entry, the region's token and its signatures


@pytest.mark.parametrize(
    "to_collection",
    [list, tuple, set, iter, numpy.array, dict.fromkeys, lambda keys: map(str, keys)],
)
def test_invalidating_a_collection_invalidates_its_elements(cache, callers, to_collection):
    users = cache.region("users", ttl=60)
    users.get_many([1, 2, 3], lambda ids: dict.fromkeys(ids, "old"))
    assert callers.run(users.invalidate, to_collection([1, 2]))
    values = users.get_many([1, 2, 3], lambda ids: dict.fromkeys(ids, "new"))
    assert values == {1: "new", 2: "new", 3: "old"}


@pytest.mark.parametrize(
    ("called_with", "invalidated_with"),
    [
        (1, "1"),
        ("1", 1),
        (1, b"1"),
        ("ann", b"ann"),
        (UUID(int=5), str(UUID(int=5))),
        (UUID(int=5), UUID(int=5).hex),
        (str(UUID(int=5)), UUID(int=5)),
        (("acme", 1), ["acme", 1]),
        (("acme", 1), ("acme", "1")),
        (("acme", 1), ["acme", "1"]),
        ([1, 2], [1, 2]),
        (("10115", 7), ("10115", "7")),
        (UUID(int=10**30).hex, UUID(int=10**30)),
        (Decimal("19.99"), 19.99),
        (date(2024, 1, 1), NOON),
    ],
    ids=repr,
)
def test_invalidation_converts_id_between_types(cache, count_loads, called_with, invalidated_with):
    region = cache.region("r", ttl=60)
    load_value = cache.cached(ttl=60, name="load")(lambda org, id: count_loads())
    initial_results = region.get(called_with, count_loads), load_value("7", called_with)
    region.invalidate(invalidated_with)
    load_value.invalidate("7", invalidated_with)
    assert region.get(called_with, count_loads) != initial_results[0]
    assert load_value("7", called_with) != initial_results[1]


@pytest.mark.parametrize("annotation", [int, "int | None", UserId, Annotated[int, 0], Literal[1]])
def test_str_argument_invalidates_parameter_annotated_as_int(cache, count_loads, annotation):
    @cache.cached(ttl=60, name="load")
    def load_value(id: annotation):
        return count_loads()

    initial_result = load_value(1)
    assert load_value.invalidate("1")
    assert load_value(1) != initial_result


@pytest.mark.parametrize(
    ("annotation", "argument"),
    [
        (int, "secret"),
        (int, [1, 2]),
        (int, Item(name="secret")),
        (date, "2024-01-01"),
        (Color, "red"),
        (Plan, "secret"),
        (Decimal, "1.5"),
        (list[date], ["2024-01-01"]),
        (Item, {"name": "secret"}),
    ],
    ids=repr,
)
def test_invalidation_argument_that_mismatches_annotation_raises(cache, annotation, argument):
    @cache.cached(ttl=60, name="load")
    def load_value(value: annotation): ...

    with pytest.raises(
        keyrail.ArgumentError, match="parameter value is annotated"
    ) as exception_info:
        load_value.invalidate(argument)
    assert "secret" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("argument", "tags"),
    [
        (Plan.PRO, ["pro", f"{Plan.PRO}"]),
        (Color.RED, ["red", f"{Color.RED}"]),
        (Decimal("1.10"), ["1.1", "1.10"]),
        (7.0, ["7", "7.0"]),
        (b"ann", ["ann"]),
        ([1, 2], ["1", "2", "[1, 2]"]),
        ((1, [Plan.PRO]), ["1", "pro"]),
        ({7: "quantity"}, ["7"]),
        pytest.param({"ann", "bea"}, ["ann", "bea"], id="set"),
    ],
    ids=repr,
)
def test_tag_matches_each_string_representation_of_its_field(cache, count_loads, argument, tags):
    load_value = cache.cached(ttl=60, name="load", tags=["user:{ids}"])(lambda ids: count_loads())
    for tag in tags:
        initial_result = load_value(argument)
        cache.invalidate_tag("user:3")
        assert load_value(argument) == initial_result
        cache.invalidate_tag(f"user:{tag}")
        assert load_value(argument) != initial_result


def test_exceeding_max_tags_per_entry_raises(cache):
    load_value = cache.cached(ttl=60, name="load", tags=["user:{ids}"])(lambda ids: len(ids))
    ids = set(range(MAX_TAGS_PER_ENTRY))
    assert [load_value(set()), load_value(ids), load_value(ids), load_value.stats().hits] == [
        0,
        len(ids),
        len(ids),
        1,
    ]
    with pytest.raises(keyrail.ArgumentError, match="limit is 8,000"):
        load_value({*ids, -1})


def test_invalidate_tag_rejects_unfilled_template(cache):
    cache.region("users", ttl=60, tags=["user:{id}", "all"])
    assert cache.invalidate_tag("all")
    with pytest.raises(keyrail.ArgumentError, match="template"):
        cache.invalidate_tag("user:{id}")


def pass_through(function):
    @functools.wraps(function)
    def call_wrapped(*args, **kwargs):
        return function(*args, **kwargs)

    return call_wrapped


def test_invalidate_removes_method_entry_without_bound_receiver(cache, count_loads):
    class Repository:
        id = 1

        @classmethod
        @cache.cached(ttl=60, name="below", key="{page}")
        def below_classmethod(cls, page=1):
            return count_loads()

        @classmethod
        @cache.cached(ttl=60, name="children", key="{parent.id}")
        def list_children(cls, parent=None):
            return count_loads()

        @cache.cached(ttl=60, name="above", key="{cls.__name__} {page}")
        @classmethod
        def above_classmethod(cls, page=1):
            return count_loads()

        @pass_through
        @cache.cached(ttl=60, name="decorated", key="{page}")
        def get_decorated(self, page=1):
            return count_loads()

        @cache.cached(ttl=60, name="unconventional", key="{this.id} {page}")
        def get_without_self(this, page=1):  # noqa: N805
            return count_loads()

    initial_result = Repository.list_children(Repository())
    assert Repository.list_children.invalidate(Repository())
    assert Repository.list_children(Repository()) != initial_result
    names = ["below_classmethod", "above_classmethod", "get_decorated", "get_without_self"]
    methods = [getattr(Repository(), name) for name in names]
    for method in [*methods, Repository.below_classmethod, Repository.above_classmethod]:
        for args, kwargs in [((3,), {}), ((), {"page": 3}), ((), {})]:
            initial_result, other_page = method(*args, **kwargs), method(9)
            assert method.invalidate(*args, **kwargs)
            assert (method(*args, **kwargs) != initial_result, method(9)) == (True, other_page)


def test_invalidate_raises_if_key_template_requires_missing_receiver(cache):
    class Repository:
        id = 1

        @pass_through
        @cache.cached(ttl=60, key="{self.id}")
        def get_decorated(self, other=None): ...

        @classmethod
        @cache.cached(ttl=60, key="{cls.id} {page}")
        def get_page(cls, page=1): ...

    with pytest.raises(keyrail.ArgumentError, match="key uses self"):
        Repository().get_decorated.invalidate(Entity(2, ""))
    assert Repository.get_decorated.invalidate(Repository())
    if sys.version_info >= (3, 13):
        with pytest.raises(keyrail.ArgumentError, match="key uses cls"):
            Repository.get_page.invalidate(3)
    else:
        assert Repository.get_page.invalidate(3)


@pytest.mark.parametrize(
    ("new_function", "new_key"),
    [
        (lambda id, size=10, deleted=False: None, None),
        (lambda id: None, None),
        (lambda id, size=20: None, None),
        (lambda id, size=10: None, "{id}"),
    ],
    ids=["added", "removed", "default", "template"],
)
def test_two_signatures_of_one_function_invalidate_each_other(
    cache, second_cache, count_loads, new_function, new_key
):
    def define_version(cache, function, key):
        load_value = functools.wraps(function)(lambda *args: count_loads())
        return cache.cached(ttl=60, name="user", key=key)(load_value)

    old_cached_function = define_version(cache, lambda id, size=10: None, None)
    new_cached_function = define_version(second_cache, new_function, new_key)
    for version in (new_cached_function, old_cached_function):
        initial_results = old_cached_function(1), new_cached_function(1)
        assert (old_cached_function(1), new_cached_function(1)) == initial_results
        version.invalidate(1)
        assert {*initial_results}.isdisjoint([old_cached_function(1), new_cached_function(1)])
    new_cached_function.invalidate(
        1
    )  # the old version stops here, and invalidations are precise again
    other_user = new_cached_function(2)
    new_cached_function.invalidate(1)
    assert new_cached_function(2) == other_user
