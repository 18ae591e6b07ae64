"""Key derivation: which calls share an entry."""

import dataclasses
import enum
import functools
import hmac
import inspect
import sqlite3
import subprocess
import sys
import threading
from collections import namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import hypothesis
import hypothesis.strategies as st
import pytest

import keyrail
from keyrail.cache.keys.scheme import KeyScheme
from keyrail.serialization.signing import Signer

Point = namedtuple("Point", "x y")


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Query:
    term: object


def format_pair(a, b=0):
    return [repr(a), repr(b)]


def test_different_arguments_never_share_an_entry(cache):
    cached_function = cache.cached(ttl=60)(format_pair)
    noon = datetime(2024, 1, 1, 12)
    values = [
        *(
            "Ann",
            "ann",
            "1",
            1,
            1.0,
            True,
            b"1",
            Decimal(1),
            Decimal("1.0"),
            None,
            "None",
            -0.0,
            0.0,
        ),
        *((1, 2), [1, 2], {1, 2}, frozenset({1, 2}), {1: 2}, Point(1, 2), ("list", 1, 2), "(1, 2)"),
        *("red", Colour.RED, Query(1), Query("1"), UUID(int=1), str(UUID(int=1)), 2**80),
        *(noon, noon.replace(tzinfo=UTC), noon.replace(tzinfo=ZoneInfo("Europe/London"))),
        *(noon.replace(tzinfo=timezone(timedelta(hours=1))), date(2024, 1, 1), timedelta(1)),
        *(PurePosixPath("a"), "a", "\ud800", "é", "e\u0301"),
    ]
    calls = [*((value,) for value in values), ("a:b", "c"), ("a", "b:c"), ("a', 'b", "c")]
    for args in calls * 2:
        assert cached_function(*args) == format_pair(*args)
    assert cached_function.stats().loads == len(calls)


def test_positional_keyword_and_default_arguments_share_one_entry(cache):
    @cache.cached(ttl=60)
    def load_value(a, /, b=0, *args, c=1, **kwargs):
        return 1

    cached_function = cache.cached(ttl=60)(format_pair)
    cached_function(1), cached_function(a=1, b=0), cached_function(b=0, a=1)
    load_value({"x": 1, "y": 2}, y={1, 9}, x=2), load_value({"x": 1, "y": 2}, 0, c=1, y={9, 1}, x=2)
    assert (cached_function.stats().loads, load_value.stats().loads) == (1, 1)
    cached_function.invalidate(a=1)
    cached_function(1, 0)
    assert cached_function.stats().loads == 2
    with pytest.raises(TypeError, match="'a'"):
        cached_function()


LEAVES = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "list", "1", "', '"])
KEYS = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=4
)


@hypothesis.given(st.lists(KEYS, min_size=20, max_size=20))
def test_keys_are_equal_only_when_their_values_are_identical(keys):
    identify = KeyScheme.create_for_region(()).identify
    assert len(set(map(identify, keys))) == len(set(map(repr, keys)))


def test_connection_or_self_argument_requires_key_template(cache):
    @cache.cached(ttl=60)
    def count_rows(db, table): ...

    with pytest.raises(TypeError, match=r"parameter db holds a Connection.*key="):
        count_rows(db := sqlite3.connect(":memory:"), "users")
    with pytest.raises(TypeError, match="parameter table"):
        count_rows(1, [Query(db)])
    db.close()
    with pytest.raises(TypeError, match=r"parameter self.*key="):

        class Repository:
            @cache.cached(ttl=60)
            def load_value(self, id): ...


def test_key_template_selects_fields_without_collisions(cache):
    @cache.cached(ttl=60, key="{a}:{row[b]}", tags=["t:{a!s:>3}:{{x}}"])
    def join_fields(db, a, row):
        return f"{a}|{row['b']}"

    assert (
        join_fields(object(), "a:b", {"b": "c"})
        == join_fields(object(), "a:b", {"b": "c"})
        == "a:b|c"
    )
    assert join_fields(None, "a", {"b": "b:c"}) == "a|b:c"
    cache.invalidate_tag("t:  a:{x}")
    join_fields(None, "a", {"b": "b:c"}), join_fields(None, "a:b", {"b": "c"})
    assert join_fields.stats().loads == 3


def test_a_formatted_field_is_keyed_by_its_text(cache):
    by_day = cache.cached(ttl=60, key="{a:%Y'%m-%d} {b!s}")(format_pair)
    for hour in (1, 2):
        by_day(datetime(2024, 1, 1, hour), ValueError("text"))
    assert by_day.stats().loads == 1
    with pytest.raises(TypeError, match="parameter b"):
        by_day(date.max, object())


@pytest.mark.parametrize("template", ["{c}", "{}", "{a", "{a()}", "{a.class}", "{a:{b}}", 5])
def test_invalid_template_raises_at_definition(cache, template):
    for options in ({"key": template}, {"tags": [template]}):
        with pytest.raises(keyrail.ConfigError, match="template"):
            cache.cached(ttl=60, **options)(format_pair)


async def test_methods_bind_their_instance(cache):
    class Account:
        def __init__(self, id, balance):
            self.id, self.balance = id, balance

        @cache.cached(ttl=60, key="{self.id} {scale}")
        def scale_balance(self, scale: int) -> int:
            return self.balance * scale

        @cache.cached(ttl=60, key="{self.id}")
        async def get_balance(self) -> int:
            return self.balance

        @classmethod
        @cache.cached(ttl=60, key="{cls.__name__}")
        def get_class_name(cls) -> str:
            return cls.__name__

    assert [
        Account(1, 5).scale_balance(2),
        Account(1, 6).scale_balance(2),
        Account(2, 7).scale_balance(2),
    ] == [
        10,
        10,
        14,
    ]
    Account(1, 0).scale_balance.invalidate(2)
    assert Account.scale_balance(Account(1, 6), 2) == 12
    assert inspect.iscoroutinefunction(Account(1, 0).get_balance)
    assert await Account(1, 5).get_balance() == await Account(1, 6).get_balance() == 5
    await Account(1, 0).get_balance.invalidate()
    assert (await Account(1, 6).get_balance(), Account.get_class_name()) == (6, "Account")


def make_scaler(factor):
    def scale_number(n):
        return n * factor

    return scale_number


@pytest.mark.parametrize(
    "function",
    [lambda n: n * 2, make_scaler(2), functools.partial(format_pair, 2), Query(2).__eq__],
)
def test_lambda_closure_partial_and_bound_method_require_name(cache, function):
    with pytest.raises(TypeError, match="name="):
        cache.cached(ttl=60)(function)


def test_nested_function_can_capture_plain_local_variables(cache):
    calls, lock = [], threading.Lock()

    def record_call(n):
        with lock:
            calls.append(n)

    @cache.cached(ttl=60)
    def is_even(n):
        record_call(n)
        return n == 0 or is_odd(n - 1)

    @cache.cached(ttl=60)
    def is_odd(n):
        return n != 0 and is_even(n - 1)

    assert (is_even(2), is_even(2), calls) == (True, True, [2, 0])


def test_captured_parameter_or_opaque_object_requires_name(cache):
    def capture_argument(factor):
        def scale_number(n):
            return n * factor

        @cache.cached(ttl=60)
        def call_helper(n):
            return scale_number(n)

    def capture_object():
        db = object()

        @cache.cached(ttl=60)
        def load_value():
            return id(db)

    for define_function in (lambda: capture_argument(2), capture_object):
        with pytest.raises(TypeError, match=r"depends on (factor|db).*name="):
            define_function()


def test_closures_that_differ_share_invalidations_but_never_values(cache, second_cache):
    def create_scaler(cache, setting):
        factor = setting + 1

        @cache.cached(ttl=60)
        def scale_number(n):
            return n * factor

        return scale_number

    double, triple = create_scaler(cache, 1), create_scaler(second_cache, 2)
    assert [double(5), triple(5), double(5)] == [10, 15, 10]
    triple.invalidate(5)
    assert (double(5), double.stats().hits) == (10, 0)
    with pytest.raises(TypeError, match="name="):
        create_scaler(cache, 1)


JOB_SCRIPT = """
import enum, os, keyrail
class Kind(enum.Enum):
    A = 1
@keyrail.Cache(os.environ["URL"], timeout=10).cached(ttl=60)
def load(kind):
    return os.getpid(), kind
print(load(Kind.A))
"""


def test_key_names_are_equal_for_script_module_and_import(redis_url, tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").touch()
    (tmp_path / "app/job.py").write_text(JOB_SCRIPT)
    monkeypatch.setenv("URL", redis_url)
    command_lines = [["-m", "app.job"], ["app/job.py"], ["-c", "import app.job"]]
    assert (
        len(
            {
                subprocess.check_output([sys.executable, *arguments], cwd=tmp_path)
                for arguments in command_lines
            }
        )
        == 1
    )


def test_cached_async_method_is_detected_as_coroutine_function(cache):
    async def get_balance(self): ...

    assert inspect.iscoroutinefunction(cache.cached(ttl=60, key="{self.id}")(get_balance))


def test_functions_with_different_names_have_separate_entries(cache):
    double, triple = (cache.cached(ttl=60, name=f"× {n}")(make_scaler(n)) for n in (2, 3))  # noqa: RUF001
    assert [double(5), triple(5), double(5)] == [10, 15, 10]


def test_duplicate_function_name_is_rejected(cache):
    cache.cached(ttl=60)(format_pair)
    with pytest.raises(TypeError, match="name="):
        cache.cached(ttl=60)(functools.wraps(format_pair)(make_scaler(2)))


def test_generator_function_is_rejected(cache):
    with pytest.raises(TypeError, match="generator"):

        @cache.cached(ttl=60)
        def generate_rows():
            yield 1


def test_key_names_contain_no_user_data_and_depend_on_secret(
    open_cache, redis_url, redis_py_client
):
    for secret in (None, "one", b"two"):
        cache = open_cache(redis_url, secret=secret)
        cache.region("users", ttl=60, tags=["mail:{key}"]).put("ann@example.com", 1)
    names = redis_py_client.keys()
    assert len(names) == 7  # three entries, three tags and the region's token
    assert all(name.startswith("test:cache:") and not {*"@{}"} & {*name} for name in names)


@pytest.mark.parametrize("key", [b"", b"k" * 64, b"k" * 65])
def test_the_digest_is_hmac_sha256(key):
    assert Signer(key).sign(b"message") == hmac.digest(key, b"message", "sha256")


def test_importing_keyrail_imports_neither_asyncio_nor_django():
    code = """
import sys, keyrail
assert keyrail.Cache("memory://").region("r", ttl=1).get(1, str) == "1"
assert not {"asyncio", "django"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
