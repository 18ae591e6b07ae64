"""Values that the safe serializer rejects require pickle=True, and the error names that option."""

import dataclasses
import io
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy
import pandas
import pendulum
import pytest
import redis
import sqlalchemy
import sqlmodel
from sqlalchemy import orm
from starlette.responses import JSONResponse

import keyrail
from harness.values import Box, Item, OpenModel, take_snapshot
from keyrail.cache.serializers import SerializerFactory


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class Team(orm.MappedAsDataclass, Base):
    __tablename__ = "teams"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


class Hero(sqlmodel.SQLModel, table=True):
    id: int = sqlmodel.Field(primary_key=True)


class Plain:
    def __init__(self, id):
        self.id = id


def query_row(cls, as_tuple=False):
    engine = sqlalchemy.create_engine("sqlite://")
    cls.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(cls(id=7))
        session.commit()
        row = session.execute(sqlalchemy.select(cls.id)).one() if as_tuple else session.get(cls, 7)
    engine.dispose()
    return row


def create_cycle(container_type):
    root = Box(None)
    root.content = container_type(Box(root) for _ in range(10))
    return root


def get_id(row):
    return row.id


# Each case has a function that creates the value, and one that extracts comparable data from it.
CASES = {
    "SQLAlchemy model": (lambda: query_row(User), get_id),
    "SQLAlchemy dataclass": (lambda: query_row(Team), get_id),
    "SQLAlchemy row": (lambda: query_row(User, as_tuple=True), get_id),
    "SQLModel": (lambda: query_row(Hero), Hero.model_dump),
    "array": (lambda: numpy.arange(6).reshape(2, 3), repr),
    "DataFrame": (lambda: pandas.DataFrame({"a": [1.5, None]}), pandas.DataFrame.to_csv),
    "Series": (lambda: pandas.Series([1, 2]), repr),
    "response": (lambda: JSONResponse({"a": 1}, 201), lambda response: response.body),
    "plain object": (lambda: Plain(7), get_id),
}


@pytest.fixture
def open_pickling_cache(open_cache, redis_url):
    return lambda secret="secret": open_cache(redis_url, secret=secret, pickle=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_declared", [False, True])
def test_value_unsupported_by_safe_serializer_is_cached_with_pickle(
    open_pickling_cache, case, is_declared
):
    create, read = CASES[case]
    value = create()
    declared_type = type(value) if is_declared else Any
    writer, reader = (open_pickling_cache().region("rows", declared_type, ttl=60) for _ in "12")
    for result in (writer.get(1, lambda key: value), reader.get(1, pytest.fail)):
        assert (type(result), read(result)) == (type(value), read(value))


@pytest.mark.parametrize("case", CASES)
def test_without_pickle_the_error_names_the_class_and_the_option(cache, case):
    value = CASES[case][0]()
    message = rf"{type(value).__name__}.*pickle=True"
    with pytest.raises(keyrail.ConfigError, match=message):
        cache.region("declared", type(value), ttl=60)
    region = cache.region("undeclared", ttl=60)
    for container in (value, {"rows": [value] * 5}, OpenModel(content=value)):
        with pytest.raises(keyrail.ArgumentError, match=message) as caught:
            region.get(1, lambda key, container=container: container)
        assert caught.value.__context__ is None
    assert region.stats().in_flight == 0


@pytest.mark.parametrize(
    ("declared_type", "value"),
    [
        (dict[str, int] | JSONResponse, {"id": 7}),
        (dict[str, float | numpy.ndarray], {"mean": 1.5}),
        (list[User], [{"id": 7}]),
    ],
    ids=str,
)
def test_serializable_value_is_cached_when_type_argument_requires_pickle(
    cache, declared_type, value
):
    region = cache.region("rows", declared_type, ttl=60)
    assert region.get(1, lambda key: value) == region.get(1, pytest.fail) == value
    with pytest.raises(keyrail.ArgumentError, match=r"User.*pickle=True"):
        region.put(2, [User(id=7)])


@pytest.mark.parametrize(
    ("declared_type", "create", "read"),
    [
        (Iterable[Item], lambda: filter(None, [Item(name="tea")]), list),
        (OpenModel, lambda: OpenModel(content=iter([1])), lambda model: list(model.content)),
        (Any, lambda: OpenModel(content=io.BytesIO(b"pdf")), lambda model: model.content.read()),
    ],
    ids=["iterator", "iterator in a field", "stream in a field"],
)
def test_an_iterator_is_not_consumed_before_it_is_pickled(
    open_pickling_cache, declared_type, create, read
):
    region = open_pickling_cache().region("iterators", declared_type, ttl=60)
    assert read(region.get(1, lambda key: create())) == read(create())
    assert read(region.get(1, pytest.fail)) == read(create())


def test_extension_type_is_not_serialized_as_its_base_class(cache, open_pickling_cache):
    value = time.gmtime(0)
    with pytest.raises(keyrail.ArgumentError, match=r"struct_time.*pickle=True"):
        cache.region("times", ttl=60).put(1, value)
    region = open_pickling_cache().region("times", ttl=60)
    assert region.get(1, lambda key: value).tm_zone == value.tm_zone


@pytest.mark.parametrize("container_type", [list, tuple, deque])
def test_reference_cycle_requires_pickle(cache, open_pickling_cache, container_type):
    value = create_cycle(container_type)
    with pytest.raises(keyrail.ArgumentError, match=r"reference cycle.*pickle=True"):
        cache.region("trees", ttl=60).put(1, value)
    root = open_pickling_cache().region("trees", ttl=60).get(1, lambda key: value)
    assert root.content[0].content is root


@pytest.mark.parametrize(
    "value", [defaultdict(lambda: 0), (id for id in [1]), {}.keys(), memoryview(b"")], ids=range(4)
)
def test_error_does_not_suggest_pickle_for_unpicklable_values(cache, value):
    with pytest.raises(keyrail.ArgumentError, match="Convert it with") as caught:
        cache.region("values", ttl=60).put(1, value)
    assert "pickle" not in str(caught.value)


def test_unpicklable_value_raises_argument_error(open_pickling_cache):
    with pytest.raises(keyrail.ArgumentError, match="pickle raised TypeError"):
        open_pickling_cache().region("locks", ttl=60).put(1, [threading.Lock()])


def test_pickle_option_does_not_change_safely_serializable_values(open_pickling_cache):
    @dataclasses.dataclass
    class Local:
        at: Any

    value = Local(pendulum.datetime(2024, 10, 27, 2, 30, tz="Europe/Paris", fold=1))
    writer, reader = (open_pickling_cache().region("local", Local, ttl=60) for _ in "12")
    writer.put(1, value)
    assert take_snapshot(reader.get(1, pytest.fail)) == take_snapshot(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pickle": True}, "requires secret"),
        ({"pickle": True, "secret": ""}, "secret"),
        ({"pickle": "false", "secret": "secret"}, "True or False"),
    ],
)
def test_pickle_option_requires_secret_and_boolean_value(options, message):
    with pytest.raises(keyrail.ConfigError, match=message):
        keyrail.Cache("memory://", **options)


@pytest.mark.parametrize(
    ("declared_type", "value"),
    [(Any, Plain(7)), (Any, 7), (keyrail.Codec(str, int), 7), (Any, None)],
    ids=["pickled", "safe", "codec", "absent"],
)
def test_an_entry_copied_to_another_key_is_a_miss(
    open_pickling_cache, real_redis, declared_type, value
):
    region = open_pickling_cache().region("rows", declared_type, ttl=60)
    with redis.Redis(port=real_redis.port) as server:
        region.put(1, value)
        keys = set(server.keys())
        region.put(2, value)
        [second_key] = set(server.keys()) - keys
        [first_key] = [key for key in keys if len(key) == len(second_key)]
        server.copy(first_key, second_key, replace=True)
    assert region.fetch(1, pytest.fail).status == ("absent" if value is None else "fresh")
    assert region.fetch(2, lambda key: 8).status == "incompatible"


def test_only_a_pickle_signed_for_its_key_is_unpickled(monkeypatch):
    def create_serializer(secret, pickle=True, declared_type=Any):
        return SerializerFactory(secret, pickle).create_for_type(declared_type, 0)

    serializer = create_serializer("secret")
    payload, _ = serializer.dump(Plain(7), "key")
    signed_bytes, _ = serializer.dump(pickle.dumps(Plain(7)), "key")
    forgeries = [
        payload[:-1] + b"!",
        payload[:1] + bytes(32) + payload[33:],
        payload[:1] + signed_bytes[1:],
        create_serializer("another secret").dump(Plain(7), "key")[0],
        serializer.dump(Plain(7), "another key")[0],
        create_serializer("secret", pickle=False).dump(7, "key")[0],
        pickle.dumps(Plain(7)),
    ]
    monkeypatch.setattr(pickle, "loads", lambda body: pytest.fail("unpickled"))
    for forgery in forgeries:
        with pytest.raises(keyrail.DecodeError):
            serializer.load(forgery, "key")
    with pytest.raises(keyrail.DecodeError):
        create_serializer("secret", pickle=False).load(payload, "key")


DJANGO_SCRIPT = """
    import django, keyrail, pytest
    from django.conf import settings

    settings.configure(
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    )
    django.setup()

    from django.contrib.auth.models import Group
    from django.db import connection
    from django.db.models import QuerySet
    from django.http import JsonResponse
    from django.test.utils import CaptureQueriesContext
    from rest_framework import serializers

    class GroupSerializer(serializers.ModelSerializer):
        class Meta:
            model = Group
            fields = ["id", "name"]

    def load_group() -> Group:
        return Group.objects.get()

    def load_groups() -> QuerySet[Group]:
        return Group.objects.all()

    def load_names():
        return Group.objects.values_list("name", flat=True)

    def load_data() -> dict:
        return GroupSerializer(load_group()).data

    def load_data_list() -> list[dict]:
        return GroupSerializer(load_groups(), many=True).data

    def load_response():
        return JsonResponse({"name": load_group().name})

    with connection.schema_editor() as editor:
        editor.create_model(Group)
    Group.objects.create(name="staff")

    safe_cache = keyrail.Cache(timeout=30)
    pickling_cache = keyrail.Cache(timeout=30, secret="secret", pickle=True)
    for load, read in [
        (load_group, str),
        (load_groups, list),
        (load_names, list),
        (load_data, dict),
        (load_data_list, list),
        (load_response, lambda response: response.content),
    ]:
        with pytest.raises(keyrail.Error, match="pickle=True"):
            safe_cache.cached(ttl=60)(load)()
        cached, expected = pickling_cache.cached(ttl=60)(load), read(load())
        assert read(cached()) == expected
        with CaptureQueriesContext(connection) as queries:
            assert read(cached()) == expected
        print(len(queries), end="")
"""


def test_django_and_rest_framework_values_need_pickle_and_hit_without_a_query(run_script):
    assert run_script(DJANGO_SCRIPT) == "000000"
