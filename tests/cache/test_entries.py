"""A hit returns the same value as a miss, and stored bytes are validated before use."""

import dataclasses
import enum
import json
import math
import pickle
import signal
from collections import Counter, OrderedDict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import hypothesis
import hypothesis.strategies as st
import msgspec
import pydantic
import pytest
import redis

import keyrail
from keyrail.cache import Status
from keyrail.serialization.safe import SafeSerializer

TIMESTAMP = datetime(2024, 3, 31, 0, 30, 1, 5, timezone(timedelta(hours=5, minutes=30)))
ZONED_TIMESTAMP = TIMESTAMP.replace(tzinfo=ZoneInfo("Europe/London"))


class Size(enum.Enum):
    SMALL = 1


@dataclasses.dataclass
class Order:
    lines: tuple[int, ...]
    total: Decimal
    id: UUID
    at: datetime
    extra: Any = None


@dataclasses.dataclass
class RushOrder(Order):
    pass


class Model(pydantic.BaseModel):
    at: datetime
    sizes: set[Size]


class NamedRow(NamedTuple):
    id: int


class Struct(msgspec.Struct):
    rows: list[NamedRow]


@attrs.define
class Attrs:
    raw: bytes


ORDER = Order((1, 2), Decimal("1.10"), UUID(int=7), TIMESTAMP)


@pytest.fixture
def binary_client(real_redis, redis_py_client):
    with redis.Redis(port=real_redis.port) as client:
        yield client


@pytest.mark.parametrize(
    ("value_type", "value"),
    [
        (Order, ORDER),
        (list[Order] | None, [ORDER]),
        (Struct, Struct([NamedRow(1)])),
        (Attrs, Attrs(b"\xff")),
        (dict[int, Size], {1: Size.SMALL}),
        (bytes, b"\x91\xff"),
        (int, 2**80),
        (float, math.inf),
        (datetime, ZONED_TIMESTAMP),
        (int, True),
        (list[int], (1, 2)),
        (
            Any,
            [(1, "a", None), {2: {3}}, frozenset({b"x"}), bytearray(b"y"), OrderedDict(b=1, a=2)],
        ),
        (Any, {"z": Decimal("1.10"), "a": [UUID(int=1), date.max, time(1, 2), timedelta(-1, 5)]}),
        (Any, ["tuple", 1]),
        (Counter[str], Counter("aab")),
        (object, {"home": Path("/home")}),
        (Order | RushOrder, RushOrder(**vars(ORDER))),
        (
            Order,
            dataclasses.replace(ORDER, lines=[1, 2], at=ZONED_TIMESTAMP, extra={"cost": math.nan}),
        ),
        (Model, Model(at=ZONED_TIMESTAMP, sizes={Size.SMALL})),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_hit_equals_miss_in_value_and_type(cache, value_type, value):
    region = cache.region("r", value_type, ttl=60)
    miss_result, hit_result = (region.fetch(1, lambda key: value) for _ in range(2))
    assert hit_result.status is Status.FRESH
    assert repr(hit_result.value) == repr(miss_result.value) == repr(value)


def test_pydantic_model_round_trips(cache):
    value = Model(at=TIMESTAMP.astimezone(UTC), sizes={Size.SMALL})
    region = cache.region("r", Model | None, ttl=60)
    assert region.get(1, lambda key: value) == region.get(1, str) == value


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63),
    st.floats(),
    st.text(),
    st.binary(),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=st.sampled_from([None, UTC, ZONED_TIMESTAMP.tzinfo])),
)


@hypothesis.given(
    st.recursive(
        SCALARS,
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers(0, 9), inner)
        ),
        max_leaves=6,
    )
)
def test_builtin_values_round_trip_without_annotation(value):
    serializer = SafeSerializer(Any, 0)
    payload, value_copy = serializer.dump(value, "name")
    assert repr(serializer.load(payload, "name")) == repr(value_copy) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [ORDER, RushOrder(**vars(ORDER))],
        {"size": Size.SMALL, "row": NamedRow(1)},
        (Struct([NamedRow(1)]), Attrs(b"\xff")),
        Model(at=TIMESTAMP, sizes={Size.SMALL}),
    ],
    ids=range(4),
)
def test_classes_in_function_module_round_trip_without_annotation(cache, second_cache, value):
    miss_value = cache.cached(ttl=60, name="f")(lambda: value)()
    hit_value = second_cache.cached(ttl=60, name="f")(lambda: pytest.fail("missed"))()
    assert hit_value == miss_value == value
    assert repr(hit_value) == repr(value)


def test_undeclared_class_that_changed_or_is_out_of_scope_is_incompatible(cache, second_cache):
    def define_function(cache, *fields):
        value_type = dataclasses.make_dataclass("Inner", fields) if fields else str
        return cache.cached(ttl=60, name="f")(lambda: value_type(*fields))

    for fields in (["id", "vip"], []):
        define_function(cache, "id")()
        changed_function = define_function(second_cache, *fields)
        changed_function()
        assert changed_function.stats().incompatible == 1


def test_annotations_resolve_local_classes_and_forward_references(cache):
    @dataclasses.dataclass
    class Outer:
        inner: "Inner"

    @cache.cached(ttl=60)
    def load_value(id: int) -> "Outer | None":
        return Outer(Inner(id))

    @dataclasses.dataclass
    class Inner:
        id: int

    assert (load_value(1), load_value(1), load_value.stats().loads) == (
        Outer(Inner(1)),
        Outer(Inner(1)),
        1,
    )


def test_batch_loader_with_wrong_key_type_raises_and_caches_nothing(cache):
    region, id = cache.region("r", ttl=60), UUID(int=1)
    with pytest.raises(keyrail.ArgumentError, match="given UUID keys, and its dict has str keys"):
        region.get_many([id], lambda ids: {str(id): 1})
    assert region.get_many([id], lambda ids: {id: 1, "more": 2}) == {id: 1}


def test_return_annotation_or_codec_selects_serializer(cache):
    @cache.cached(ttl=60)
    def load_later(id: "OnlyForTypeCheckers") -> "Later | None":  # noqa: F821
        return Later(id)

    @cache.cached(ttl=60, returns=keyrail.Codec(str, lambda raw: Path(raw.decode())))
    def get_home():
        return Path("/home")

    assert [load_later(1), load_later(1), get_home(), get_home()] == [Later(1)] * 2 + [
        Path("/home")
    ] * 2
    with pytest.raises(keyrail.ConfigError, match="pickle=True"):
        cache.region("r", redis.Redis, ttl=60)


@dataclasses.dataclass
class Later:
    id: int


class UnpickleDetector:
    def __reduce__(self):
        return pytest.fail, ("an entry was unpickled",)


CORRUPTIONS = {
    "junk": lambda raw: b"junk",
    "nothing": lambda raw: b"",
    "a pickle": lambda raw: pickle.dumps(UnpickleDetector()),
    "a pickle for a payload": lambda raw: raw[:75] + pickle.dumps(UnpickleDetector()),
    "another version": lambda raw: raw[:2] + b"\x02" + raw[3:],
    "another schema": lambda raw: raw[:25] + bytes(8) + raw[33:],
    "a digit lost": lambda raw: raw[:-1],
    "too large to read": lambda raw: raw * 1000,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_counts_as_incompatible_and_is_replaced(
    open_cache, redis_url, binary_client, corruption
):
    cache = open_cache(redis_url, policy=keyrail.Policy(max_reply_bytes=10_000))
    region = cache.region("r", int, ttl=60, load_timeout=5)
    region.put(1, 12345)
    [name] = set(binary_client.keys()) - {b"test:cache:r:region"}
    binary_client.set(name, CORRUPTIONS[corruption](binary_client.get(name)))
    assert region.fetch(1, lambda key: 7).status is Status.INCOMPATIBLE
    assert (region.get(1, str), region.stats().incompatible) == (7, 1)


@pytest.mark.parametrize("pattern", ["*:r:[0-9a-f]*", "*:region", "*#*"])
@pytest.mark.parametrize("corrupt_value", ["list", "empty", "long"])
def test_corrupt_entry_or_token_key_is_replaced(cache, redis_py_client, pattern, corrupt_value):
    region = cache.region("r", int, ttl=60, tags=["t"], load_timeout=5)
    region.put(1, 1)
    [name] = redis_py_client.keys(pattern)
    redis_py_client.delete(name)
    redis_py_client.rpush(name, 1) if corrupt_value == "list" else redis_py_client.set(
        name, "x" * 70_000 * (corrupt_value == "long")
    )
    assert [region.get(1, lambda key: 2) for _ in range(3)] == [2] * 3
    assert region.fetch(1, int).status is Status.FRESH


def test_entry_with_changed_schema_or_revision_misses_and_can_be_invalidated(cache, second_cache):
    def define_types(*fields):
        inner_class = dataclasses.make_dataclass("Inner", fields)
        return inner_class, list[inner_class]

    (old_class, old_list_type) = define_types(("id", int))
    (new_class, new_list_type) = define_types(("id", int), ("vip", bool, False))
    old_region = cache.region("r", old_list_type, ttl=60)
    for new_region in (
        second_cache.region("r", new_list_type, ttl=60),
        second_cache.region("r", old_list_type, ttl=60, revision=2),
    ):
        old_region.put(1, [old_class(1)])
        assert new_region.fetch(1, lambda key: []).status is Status.INCOMPATIBLE
        old_region.put(1, [old_class(1)])
        new_region.invalidate(1)
        assert old_region.fetch(1, lambda key: []).status is Status.MISS
    assert new_class(1).vip is False


def test_format_1_entries_are_readable(open_cache, redis_url, binary_client):
    """Read entries that earlier releases stored. The fixture must never be regenerated."""
    for name, raw in json.loads(Path(__file__).with_name("format_1.json").read_text()).items():
        binary_client.set(name, bytes.fromhex(raw))
    cache = open_cache(redis_url, secret="fixture", clock=lambda: 1_800_000_030)
    orders = cache.region("orders", Order, ttl=60, negative_ttl=60, tags=["order:{key[0]}"])
    assert orders.get((1, UUID(int=2)), pytest.fail) == ORDER
    assert orders.get((2, "absent"), pytest.fail) is None
    assert not orders.put((3,), ORDER, revision=5)
    assert cache.region("any", ttl=60).get("shaped", pytest.fail) == (b"\xff", {1: ZONED_TIMESTAMP})


@pytest.mark.parametrize("age", [0, 61])
def test_signal_handler_exception_during_decoding_propagates(cache, clock, age):
    class TimeLimit(Exception):
        pass

    def raise_time_limit(signum, frame):
        raise TimeLimit

    def decode_value(raw):
        if pending_signals and pending_signals.pop():
            signal.raise_signal(signal.SIGUSR1)
        return raw

    pending_signals = []
    region = cache.region("r", keyrail.Codec(bytes, decode_value), ttl=60, stale=600)
    region.put(1, b"v1")
    clock.now += age
    pending_signals.append(True)
    previous_handler = signal.signal(signal.SIGUSR1, raise_time_limit)
    try:
        with pytest.raises(TimeLimit):
            region.get(1, lambda key: b"v2")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
