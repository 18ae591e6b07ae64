"""A cached function or method can be used wherever the undecorated one can."""

import abc
import asyncio
import copy
import functools
import inspect
import itertools
import os
import pickle
import subprocess
import sys
import typing
import weakref
from datetime import date, datetime
from unittest import mock

import freezegun
import numpy
import pandas
import pydantic
import pytest
import redis
import rq

import keyrail

module_cache = keyrail.Cache("memory://test-decorator")


class Account:
    def __init__(self, id):
        self.id = id

    @module_cache.cached(ttl=60, key="{self.id} {year}")
    def get_total(self, year: int) -> int:
        """Return the total for `year`."""
        return self.id + year

    @module_cache.cached(ttl=60, key="{self.id}")
    async def get_balance(self) -> int:
        return self.id

    @staticmethod
    @module_cache.cached(ttl=60)
    def get_rate(year: int) -> int:
        return year

    @module_cache.cached(ttl=60, key="{cls.__name__}")
    @classmethod
    def get_class_name(cls) -> str:
        return cls.__name__

    @property
    @module_cache.cached(ttl=60, key="{self.id}")
    def label(self) -> str:
        return f"#{self.id}"


@module_cache.cached(ttl=60)
def double_number(number: int) -> int:
    return 2 * number


def pass_through(function):
    @functools.wraps(function)
    def call_wrapped(*args, **kwargs):
        return function(*args, **kwargs)

    return call_wrapped


def supply_session(function):
    @functools.wraps(function)
    def call_wrapped(*args, retries=0, **kwargs):
        return function(object(), *args, **kwargs)

    return call_wrapped


async def test_autospec_mocks_a_cached_method_as_a_method():
    account = mock.create_autospec(Account, instance=True)
    account.get_total.return_value = account.get_balance.return_value = (
        account.get_rate.return_value
    ) = 5
    assert [account.get_total(2024), await account.get_balance(), account.get_rate(1)] == [5, 5, 5]
    account.get_class_name(), account.get_total.invalidate(2024)
    account.get_total.assert_called_once_with(2024)
    with pytest.raises(TypeError):
        account.get_total()


def test_a_cached_method_can_be_patched_and_is_restored():
    account = Account(1)
    with mock.patch.object(Account, "get_total", autospec=True, return_value=0) as mock_method:
        assert account.get_total(5) == 0
    mock_method.assert_called_once_with(account, 5)
    with mock.patch.object(account, "get_total", autospec=True, return_value=1):
        assert account.get_total(5) == 1
    assert (account.get_total(5), bool(account.get_total.invalidate(5))) == (6, True)


def test_a_cached_method_is_introspected_as_a_method():
    account = Account(1)
    method = account.get_total
    assert inspect.ismethod(method)
    assert inspect.isfunction(vars(Account)["get_total"])
    assert (method.__self__, method.__func__) == (account, Account.get_total)
    assert (method.__name__, method.__qualname__) == ("get_total", "Account.get_total")
    assert (method.__doc__, method.__module__) == ("Return the total for `year`.", __name__)
    assert str(inspect.signature(method)) == "(year: int) -> int"
    assert typing.get_type_hints(method) == {"year": int, "return": int}
    assert "return self.id + year" in inspect.getsource(method)
    assert inspect.iscoroutinefunction(account.get_balance)
    methods = {name for name, _ in inspect.getmembers(account, inspect.ismethod)}
    assert methods == {"__init__", "get_total", "get_balance", "get_class_name"}
    assert (account.label, account.get_rate(3), account.get_class_name()) == ("#1", 3, "Account")


def test_cached_methods_compare_and_hash_as_methods():
    first_account, second_account = Account(1), Account(1)
    assert first_account.get_total == first_account.get_total != second_account.get_total
    assert first_account.get_total != first_account.get_balance
    assert len({first_account.get_total, first_account.get_total, second_account.get_total}) == 2
    reference = weakref.WeakMethod(first_account.get_total)
    assert (reference()(2), bool(reference().invalidate(2))) == (3, True)
    del first_account
    assert reference() is None


def test_attributes_set_by_an_outer_decorator_are_kept(cache):
    class Base(abc.ABC):
        @abc.abstractmethod
        @cache.cached(ttl=60, key="{self.id}")
        def load_value(self): ...

    class Model(pydantic.BaseModel):
        id: int

        @cache.cached(ttl=60, key="{self.id}")
        def load_value(self) -> int:
            return self.id

    assert (Base.__abstractmethods__, Base.load_value.__isabstractmethod__) == (
        {"load_value"},
        True,
    )
    assert Model(id=4).load_value() == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_cached_functions_and_methods_can_be_pickled_and_copied(clone):
    assert clone(double_number) is double_number
    assert clone(Account.get_total) is Account.get_total
    assert [clone(Account(1).get_total)(2), clone(Account.get_rate)(2)] == [3, 2]
    assert clone(Account.get_class_name)() == "Account"


def test_rq_runs_a_cached_method(real_redis, redis_py_client):
    queue = rq.Queue(connection=redis.Redis(port=real_redis.port))
    job = queue.enqueue(Account(1).get_total, 2024)
    rq.SimpleWorker([queue], connection=queue.connection).work(burst=True, logging_level="ERROR")
    assert job.return_value() == 2025


JOBLIB_SCRIPT = """
import dataclasses, os, sys, joblib, keyrail

target = sys.argv[1]
if sys.argv[2] == "client":
    target = keyrail.connect(target, namespace="jobs")
cache = keyrail.Cache(target, timeout=10)

@dataclasses.dataclass
class Query:
    id: int

@cache.cached(ttl=60)
def load(query: Query) -> int:
    return int.from_bytes(os.urandom(6))

class Report:
    @cache.cached(ttl=60, key="{number}")
    def factorial(self, number):
        return number * self.factorial(number - 1) if number else 1

def load_in_workers():
    return joblib.Parallel(2)(joblib.delayed(load)(Query(id)) for id in range(4))

first = load_in_workers()
load.invalidate(Query(0))
second = load_in_workers()
print([a == b for a, b in zip(first, second)], load(Query(1)) == first[1])
print(joblib.Parallel(2)(joblib.delayed(Report().factorial)(number) for number in (3, 4)))
"""


@pytest.mark.parametrize("target", ["url", "client", "memory"])
def test_the_cached_functions_of_a_script_run_under_joblib(redis_url, tmp_path, target):
    (script := tmp_path / "script.py").write_text(JOBLIB_SCRIPT)
    url, is_shared = ("memory://", False) if target == "memory" else (redis_url, True)
    output = subprocess.check_output([sys.executable, script, url, target], text=True)
    assert output.splitlines() == [f"{[False, *[is_shared] * 3]} {is_shared}", "[6, 24]"]


def supply_session_indirectly(function):
    @functools.wraps(function)
    def call_wrapped(*args, retries=0, **kwargs):
        return functools.partial(function, object())(*args, **kwargs)

    return call_wrapped


SUPPLYING_DECORATORS = [supply_session, supply_session_indirectly]


@pytest.mark.parametrize("decorator", SUPPLYING_DECORATORS)
@pytest.mark.parametrize("key", [None, "{page}"])
def test_inner_decorator_can_supply_first_argument(cache, key, decorator):
    version = [0]

    @cache.cached(ttl=60, key=key, tags=["page:{page}"], name="listing")
    @decorator
    def get_page(session: os.PathLike, page: int = 1):
        return page, version[0]

    def read_pages():
        return [get_page(), get_page(2), get_page(page=2), get_page(2, retries=3), get_page(3)]

    assert read_pages() == [(1, 0), (2, 0), (2, 0), (2, 0), (3, 0)]
    for invalidate in (
        lambda: get_page.invalidate(2),
        lambda: get_page.invalidate(page=2),
        lambda: cache.invalidate_tag("page:2"),
    ):
        read_pages()
        version[0] += 1
        assert invalidate()
        assert read_pages()[1:4] == [(2, version[0])] * 3


@pytest.mark.parametrize("decorator", SUPPLYING_DECORATORS)
def test_supplied_arguments_bind_with_variadic_and_optional_parameters(cache, decorator):
    counter = itertools.count()
    by_ids = cache.cached(ttl=60, name="ids", key="{ids}")(decorator(lambda session, *ids: ids))
    assert [by_ids(1), by_ids(2), by_ids(2, 5)] == [(1,), (2,), (2, 5)]
    get_page = cache.cached(ttl=60, name="listing")(
        decorator(lambda session, page=1, page_size=10: next(counter))
    )
    for call, invalidation in [((2,), (2, 10)), ((4, 10), (4,))]:
        initial_result = get_page(*call)
        assert get_page(*call) == initial_result
        get_page.invalidate(*invalidation)
        assert get_page(*call) != initial_result


@pytest.mark.parametrize(
    ("options", "argument"),
    [({"key": "{tenant} {page}"}, 2), ({"tags": ["{tenant}"]}, 2), ({"key": "{page}"}, object())],
)
def test_template_field_injected_by_decorator_or_not_encodable_raises(cache, options, argument):
    get_page = cache.cached(ttl=60, name="l", **options)(supply_session(lambda tenant, page=1: 1))
    with pytest.raises(keyrail.ArgumentError, match=r"below that decorator|parameter page"):
        get_page(argument)


def test_key_template_above_pass_through_decorator_ignores_other_arguments(cache):
    @cache.cached(ttl=60, key="{page}")
    @pass_through
    def get_page(session, page=1, page_size=10):
        return page

    assert [get_page(object()), get_page("a", 1), get_page("b"), get_page(None, 2)] == [1, 1, 1, 2]
    assert get_page.stats().loads == 2
    with pytest.raises(TypeError, match="parameter page holds a object"):
        get_page(5, object())


async def test_async_function_under_sync_wrapper_is_awaited(cache, second_cache):
    calls = []

    @pass_through
    async def load_value(id: int) -> int:
        calls.append(id)
        return len(calls)

    local_function, remote_function = (
        process_cache.cached(ttl=60, name="load")(load_value)
        for process_cache in (cache, second_cache)
    )
    assert await asyncio.gather(local_function(1), local_function(1), local_function(1)) == [
        1,
        1,
        1,
    ]
    assert await remote_function.invalidate(1)  # before it knows that its calls return coroutines
    assert [await local_function(1), await remote_function(1)] == [2, 2]
    assert await local_function.invalidate(1)
    assert [await remote_function(1), local_function.stats().loads] == [3, 2]


def test_sync_wrapper_that_runs_async_function_is_cached(cache):
    async def load_value(id: int) -> int:
        return id

    blocking_function = cache.cached(ttl=60, name="blocking")(
        functools.wraps(load_value)(lambda id: asyncio.run(load_value(id)))
    )
    awaitable_function = cache.cached(ttl=60, name="awaitable")(pass_through(load_value))
    for _ in range(2):
        assert [blocking_function(1), asyncio.run(awaitable_function(1))] == [1, 1]
    assert (blocking_function.stats().loads, awaitable_function.stats().loads) == (1, 1)
    assert blocking_function.invalidate(1).status == "recorded"


def test_sync_wrapper_returns_value_outside_event_loop_and_awaitable_inside(cache):
    async def load_value(id: int) -> int:
        return id

    @cache.cached(ttl=60, name="load")
    @functools.wraps(load_value)
    def load_anywhere(id):
        return load_value(id) if asyncio._get_running_loop() else asyncio.run(load_value(id))

    async def await_load():
        return await load_anywhere(1)

    assert [[load_anywhere(1), asyncio.run(await_load())] for _ in range(2)] == [[1, 1]] * 2


def test_freezegun_controls_clock_of_existing_cache(url):
    with keyrail.Cache(url, timeout=10) as cache:
        region = cache.region("r", ttl=100)
        with freezegun.freeze_time("2020-01-01") as clock:
            key = datetime.now(), date.today()
            assert [region.fetch(key, str).status for _ in range(2)] == ["miss", "fresh"]
            clock.tick(10_000)
            assert [region.fetch(key, str).status for _ in range(2)] == ["miss", "fresh"]
            region.invalidate((datetime(2020, 1, 1), date(2020, 1, 1)))
            assert region.fetch(key, str).status == "miss"


TYPE_CHECKING_MODULE = """
import sys, typing, keyrail
if typing.TYPE_CHECKING:
    from shop import Session, User

cache = keyrail.Cache("memory://")

@cache.cached(ttl=60, key="{id}")
def load(session: Session, id: int) -> User | dict:
    return {"id": id}

class Repository:
    @cache.cached(ttl=60, key="{user}")
    def load(self, user: User) -> list[User]:
        return [user]

assert [load(None, 1), load(None, 1), load.stats().hits] == [{"id": 1}, {"id": 1}, 1]
assert load.invalidate(None, "1") and Repository().load(2) == [2]
assert Repository().load.invalidate(2)
"""


def test_annotations_can_name_type_checking_only_imports():
    header = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    subprocess.run([sys.executable, "-c", header + TYPE_CHECKING_MODULE], check=True)


@pytest.mark.parametrize(
    "value",
    [pandas.DataFrame({"a": range(500)}), [numpy.arange(5)], pydantic.SecretStr("a")],
    ids=lambda value: type(value).__name__,
)
def test_key_field_with_ambiguous_string_representation_is_rejected(cache, value):
    with pytest.raises(TypeError, match="cannot be part of a cache key") as exception_info:
        cache.cached(ttl=60, name="plain")(lambda value: 1)(value)
    assert "!s" not in str(exception_info.value)
    with pytest.raises(TypeError, match=r"parameter value .* whose text"):
        cache.cached(ttl=60, name="text", key="{value!s}")(lambda value: 1)(value)


def test_closure_error_names_variable_and_its_origin(cache):
    def create_pricer(factor):
        rate = 3

        def compute_price(amount):
            return amount * rate

        def scale_amount(amount):
            return amount * factor

        with pytest.raises(TypeError, match="factor, which is a parameter of the enclosing"):
            cache.cached(ttl=60)(scale_amount)
        return compute_price

    with pytest.raises(TypeError, match=r"rate, a variable of a function that has already .*name="):
        cache.cached(ttl=60)(create_pricer(2))
    assert cache.cached(ttl=60, name="price")(create_pricer(2))(2) == 6
