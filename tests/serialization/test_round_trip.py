"""A hit is indistinguishable from the value that the function returned."""

import array
import dataclasses
import enum
import functools
import ipaddress
import itertools
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any
from urllib.parse import urlparse
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import dateutil.tz
import freezegun
import msgspec
import numpy
import pandas
import pendulum
import pydantic
import pytest
import pytz
from django.utils.safestring import mark_safe

import keyrail
from harness.values import (
    AttrsBox,
    Box,
    Color,
    FrozenBox,
    Invoice,
    Item,
    OpenModel,
    Permission,
    Point,
    Product,
    StructBox,
    take_snapshot,
)

NOON = datetime(2024, 1, 1, 12)
PARIS = ZoneInfo("Europe/Paris")
AMBIGUOUS_TIME = datetime(2024, 10, 27, 2, 30, fold=1)


class Event(pydantic.BaseModel):
    at: datetime
    url: pydantic.HttpUrl | None = None
    weight: float = 0


class Ticket(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=uuid4)
    internal: int = pydantic.Field(0, exclude=True)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Doubled(pydantic.BaseModel):
    count: Annotated[int, pydantic.AfterValidator(lambda count: count * 2)]


class Filter(pydantic.BaseModel):
    """Only Pydantic can serialize `pattern`."""

    pattern: re.Pattern
    since: datetime
    limit: int = 10


class Slug(str):
    pass


class Cents(int):
    pass


class Tags(list):
    def __init__(self, source, items):
        super().__init__(items)
        self.source = source


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Money(Decimal):
    __slots__ = ("currency",)


class Plan(enum.StrEnum):
    PRO = "pro"


class Patch(msgspec.Struct):
    name: str | msgspec.UnsetType = msgspec.UNSET
    at: datetime | None = None


class CountingStruct(msgspec.Struct):
    count: int

    def __post_init__(self):
        self.count += 1


def set_attributes(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def reorder_keys():
    mapping = OrderedDict(a=1, b=2)
    mapping.move_to_end("a")
    return mapping


CASES = {
    "unset fields": (Item, Item(name="x")),
    "a field set to its default": (Item, Item(name="x", note=None)),
    "nested unset fields": (
        Invoice,
        Invoice(items=[Item(name="x")], total="1.10", url="https://example.com"),
    ),
    "default factory": (Ticket, Ticket()),
    "excluded field": (Ticket, Ticket(id=UUID(int=1), internal=5)),
    "extra and private": (OpenModel, set_attributes(OpenModel(b=(1,), a=2), _private={3})),
    "validator": (Doubled, Doubled(count=1)),
    "unvalidated model": (Item, Item.model_construct(name=1)),
    "secret": (Login, Login(password="hunter2")),
    "model with UTC": (Event, Event(at=NOON.replace(tzinfo=UTC), url=None, weight=1.0)),
    "model with parsed offset": (Event, Event(at="2024-01-01T12:00:00+02:00")),
    "model with URL and zone": (Event, Event(at=NOON.replace(tzinfo=PARIS), url="http://a.b/c")),
    "field that needs Pydantic": (Filter, Filter(pattern="a+", since=NOON.replace(tzinfo=PARIS))),
    "int for float": (float, 1),
    "int in a float field": (Product, Product("tea", 2)),
    "bool for int": (int, True),
    "negative zero": (list[float], [-0.0, float("nan"), float("inf")]),
    "big integer": (dict[str, Any], {"wei": 25 * 10**18, "price": Decimal(1)}),
    "big integer key": (dict, {-(2**200): (2**64,)}),
    "lone surrogate": (dict[str, str], {"\ud800": "\udfff"}),
    "bytearray for bytes": (dict[str, bytes], {"data": bytearray(b"a")}),
    "decimal precision": (list[Decimal], [Decimal("1.10"), Decimal("1E+3"), Decimal("-0")]),
    "key order": (dict[str, int], {"b": 1, "a": 2}),
    "key types": (dict, {1: 0, "1": 0, None: 0, 1.5: 0, (1, 2): 0, Plan.PRO: 0}),
    "moved key": (OrderedDict[str, int], reorder_keys()),
    "defaultdict": (dict[str, list[int]], defaultdict(list, a=[1])),
    "counter": (dict[str, int], Counter("aab")),
    "bounded deque": (deque[int], deque([1, 2], maxlen=2)),
    "mapping proxy": (Any, types.MappingProxyType({"a": (1,)})),
    "namespace": (types.SimpleNamespace, types.SimpleNamespace(a={1})),
    "numbers": (Any, [Fraction(1, 3), 1j]),
    "paths": (Any, [Path("/a"), PureWindowsPath("C:/a")]),
    "addresses": (Any, [ipaddress.ip_address("::1"), ipaddress.ip_interface("10.0.0.1/8")]),
    "str subclass": (str, Slug("a")),
    "int subclass": (dict[str, int], {"price": Cents(5)}),
    "list subclass": (list[str], Tags("feed", ["a"])),
    "dict subclass": (dict, AttributeDict(a=1)),
    "Decimal subclass": (Decimal, set_attributes(Money("1.50"), currency="EUR")),
    "enum for str": (str, Plan.PRO),
    "flags": (int, Permission.READ | Permission.WRITE),
    "added attribute": (Product, set_attributes(Product("tea", 2.0), rank=1)),
    "generic dataclass": (Box[tuple], Box[tuple](((1,),))),
    "records": (Any, [FrozenBox((1,)), AttrsBox({2}), StructBox(Color.RED), Point(b"x")]),
    "unset Struct field": (Patch, Patch(at=NOON.replace(tzinfo=PARIS))),
    "post-init": (CountingStruct, CountingStruct(1)),
    "fold": (datetime, AMBIGUOUS_TIME.replace(tzinfo=PARIS)),
    "naive fold": (datetime, AMBIGUOUS_TIME),
    "UTC fold": (Any, AMBIGUOUS_TIME.replace(tzinfo=UTC)),
    "time with zone": (time, time(1, 2, tzinfo=PARIS, fold=1)),
    "named offset": (datetime, NOON.replace(tzinfo=timezone(timedelta(hours=1), "CET"))),
    "ZoneInfo UTC": (datetime, NOON.replace(tzinfo=ZoneInfo("UTC"))),
    "extreme dates": (Any, [bound.replace(tzinfo=UTC) for bound in (datetime.min, datetime.max)]),
    "pytz zone": (datetime, pytz.timezone("Europe/Paris").localize(datetime(2024, 7, 1))),
    "pytz UTC": (datetime, NOON.replace(tzinfo=pytz.utc)),
    "pytz static zone": (datetime, NOON.replace(tzinfo=pytz.timezone("Etc/GMT+3"))),
    "pytz offset": (datetime, NOON.replace(tzinfo=pytz.FixedOffset(90))),
    "dateutil zone": (datetime, NOON.replace(tzinfo=dateutil.tz.gettz("Europe/Paris"))),
    "dateutil UTC": (datetime, NOON.replace(tzinfo=dateutil.tz.UTC)),
    "dateutil offset": (datetime, NOON.replace(tzinfo=dateutil.tz.tzoffset("x", 60))),
    "dateutil local": (datetime, NOON.replace(tzinfo=dateutil.tz.tzlocal())),
    "pendulum datetime": (datetime, pendulum.datetime(2024, 10, 27, 2, 30, tz="Europe/Paris")),
    "pendulum offset": (pendulum.DateTime, pendulum.parse("2024-01-01T00:00:00+02:00")),
    "pendulum date": (date, pendulum.date(2024, 1, 1)),
    "pendulum time": (time, pendulum.time(1, 2)),
    "pendulum duration": (timedelta, pendulum.duration(months=1, days=2)),
    "numpy float": (float, numpy.float64(1.5)),
    "numpy scalars": (Any, [numpy.int8(-1), numpy.float32(0.1), numpy.True_, numpy.str_("a")]),
    "numpy times": (
        Any,
        [numpy.datetime64("2024-01"), numpy.timedelta64(3, "h"), numpy.datetime64("NaT", "s")],
    ),
    "pandas timestamp": (datetime, pandas.Timestamp("2024-01-01 00:00:00.000000001", tz=PARIS)),
    "pandas naive timestamp": (Any, [pandas.Timestamp("2024-01-01"), pandas.Timedelta("1ns")]),
    "SafeString": (str, mark_safe("<b>")),
}


def create_loader(value):
    return lambda: value


@pytest.mark.parametrize("case", CASES)
def test_miss_and_hit_are_indistinguishable_from_the_value(cache, second_cache, case):
    declared_type, value = CASES[case]
    variants = [(declared_type, value), (Any, value), (list[declared_type], [value] * 5)]
    for index, (returns, expected) in enumerate(variants):
        options = {"ttl": 60, "name": f"load{index}", "returns": returns}
        miss = cache.cached(**options)(create_loader(expected))()
        hit = second_cache.cached(**options)(create_loader("missed"))()
        assert take_snapshot(miss) == take_snapshot(expected)
        assert take_snapshot(hit) == take_snapshot(expected)


def test_exclude_unset_omits_the_same_fields_after_a_hit(cache):
    @cache.cached(ttl=60)
    def load_item() -> Item:
        return Item(name="x")

    assert [load_item().model_dump(exclude_unset=True) for _ in range(2)] == [{"name": "x"}] * 2
    assert load_item.stats().hits == 1


def get_today(_=None):
    return date.today().isoformat()


@dataclasses.dataclass
class DatedDataclass:
    day: str = ""

    def __post_init__(self):
        self.day = get_today()


class DatedPrivate(pydantic.BaseModel):
    _day: str = pydantic.PrivateAttr(default_factory=lambda: get_today())


class DatedExcluded(pydantic.BaseModel):
    day: str = pydantic.Field(default_factory=lambda: get_today(), exclude=True)


class DatedValidator(pydantic.BaseModel):
    day: Annotated[str, pydantic.AfterValidator(get_today)]


@attrs.define
class DatedAttrs:
    _day: str = attrs.field(factory=get_today)


@pydantic.dataclasses.dataclass
class DatedWithoutInit:
    day: str = dataclasses.field(default_factory=lambda: get_today(), init=False)


@pydantic.dataclasses.dataclass
class DatedExcludedDataclass:
    day: str = pydantic.Field(default_factory=lambda: get_today(), exclude=True)


@pytest.mark.parametrize(
    "cls",
    [
        DatedDataclass,
        DatedPrivate,
        DatedExcluded,
        DatedValidator,
        DatedAttrs,
        DatedWithoutInit,
        DatedExcludedDataclass,
    ],
)
def test_cache_hit_does_not_recompute_instance_state(cache, cls):
    region = cache.region("dated", cls, ttl=60)
    with freezegun.freeze_time("2024-01-01"):
        value = cls(day="") if cls is DatedValidator else cls()
        region.put(1, value)
    assert take_snapshot(region.get(1, pytest.fail)) == take_snapshot(value)


def test_hits_do_not_share_mutable_state(cache):
    region = cache.region("items", list[Item], ttl=60)
    first_item, second_item, *_ = region.get(1, lambda key: [Item(name="x") for _ in range(5)])
    first_item.note = "changed"
    first_item.tags.append("changed")
    assert (
        take_snapshot(second_item)
        == take_snapshot(region.get(1, pytest.fail)[0])
        == take_snapshot(Item(name="x"))
    )


def test_values_that_alternate_between_formats_round_trip(cache):
    region = cache.region("filters", list[re.Pattern | float | Item], ttl=60)
    for key in range(70):
        value = [1.5] if key % 7 == 0 else [Item(name="x")] if key % 5 else [re.compile("a")]
        region.put(key, value)
        assert take_snapshot(region.get(key, pytest.fail)) == take_snapshot(value)


@dataclasses.dataclass
class Node:
    parent: "Node | None" = None

    @functools.cached_property
    def token(self):
        return uuid4()

    @functools.cached_property
    def children(self):
        return [Node(self) for _ in range(5)]

    @functools.cached_property
    def counter(self):
        return itertools.count()


def test_serializable_cached_properties_are_preserved(cache):
    node = Node()
    token, _, _ = node.token, node.counter, [child.children for child in node.children]
    region = cache.region("nodes", Node, ttl=60)
    region.put(1, node)
    hit = region.get(1, pytest.fail)
    assert (hit.token, len(hit.children), next(hit.counter)) == (token, 5, 0)


def test_a_cached_hash_is_not_stored(cache):
    @attrs.frozen(cache_hash=True)
    class Name:
        parts: Any

    value = Name(("a",))
    hash(value)
    copy = cache.region("names", Name, ttl=60).get(1, lambda key: value)
    assert copy._attrs_cached_hash is None
    assert hash(copy) == hash(value)


def test_an_undeclared_class_is_cached_once_the_process_has_returned_it(cache, second_cache):
    url = urlparse("https://example.com/a")
    cache.region("urls", ttl=60).put(1, url)
    region = second_cache.region("urls", ttl=60)
    results = [region.fetch(1, lambda key: url) for _ in range(2)]
    assert [result.status for result in results] == ["incompatible", "fresh"]
    assert take_snapshot(results[1].value) == take_snapshot(url)


def test_named_tuples_generated_for_each_call_are_cached(cache):
    region = cache.region("rows", ttl=60)
    for key in range(3):
        region.put(key, namedtuple("Row", "id")(key))
    assert [region.get(key, pytest.fail).id for key in range(3)] == [0, 1, 2]


def test_second_class_with_same_name_and_fields_raises_argument_error(cache):
    region = cache.region("prices", ttl=60)
    euros, dollars = (dataclasses.make_dataclass("Price", ["amount"]) for _ in range(2))
    region.put(1, euros(1))
    with pytest.raises(keyrail.ArgumentError, match=r"several classes named .*Price"):
        region.put(2, dollars(1))
    assert type(region.get(1, pytest.fail)) is euros


def test_library_values_are_hits_in_a_new_process(run_script):
    script = """
        import keyrail, numpy, pendulum, pytz
        from django.utils import html

        def load(key):
            now = pendulum.datetime(2024, 1, 1)
            return [numpy.float64(1), now, pytz.timezone("Asia/Tokyo"), html.escape("<")]

        result = keyrail.Cache(timeout=30).region("values", ttl=60).fetch(1, load)
        print(result.status, repr(result.value) == repr(load(1)), type(result.value[3]).__name__)
    """
    assert run_script(script) == "miss True SafeString"
    assert run_script(script) == "fresh True SafeString"


@dataclasses.dataclass
class Appointment:
    at: "datetime"
    day: "date"


@pytest.mark.parametrize("returns", [Any, dict[str, datetime], Appointment, Event], ids=str)
def test_frozen_dates_are_cached_with_their_types(cache, returns):
    real_datetime = datetime(2020, 1, 1, tzinfo=PARIS)
    with freezegun.freeze_time("2024-01-01"):
        now = datetime.now()
        values = [{"at": now}, Appointment(now, date.today()), Event(at=datetime.now(UTC))]
        region = cache.region("times", returns, ttl=60)
        for key, value in enumerate([*values, {"at": real_datetime}]):
            region.put(key, value)
            assert take_snapshot(region.get(key, pytest.fail)) == take_snapshot(value)


def test_the_cache_can_be_imported_while_time_is_frozen(run_script):
    script = """
        import datetime, freezegun
        real = datetime.datetime(2020, 1, 1), datetime.date(2020, 1, 1)
        with freezegun.freeze_time("2024-01-01"):
            import keyrail
            region = keyrail.Cache("memory://").region("times", ttl=60)
            frozen = datetime.datetime.now(), datetime.date.today()
            assert repr(region.get(1, lambda key: (real, frozen))) == repr((real, frozen))
        assert repr(region.get(2, lambda key: real)) == repr(real)
    """
    run_script(script)


@pytest.mark.parametrize(
    "convert",
    [bytes, bytearray, memoryview, lambda data: array.array("B", data), numpy.bytes_],
    ids=range(5),
)
def test_a_codec_may_return_any_buffer(cache, convert):
    region = cache.region("blobs", keyrail.Codec(convert, bytes), ttl=60)
    for key, data in enumerate([b"\xff\x00a", b"<memory at 0x1>"]):
        assert region.get(key, lambda key, data=data: data) == region.get(key, pytest.fail) == data


def test_a_codec_stores_the_text_of_a_str_enum(cache):
    class Mode(str, enum.Enum):  # noqa: UP042
        FAST = "fast"

    region = cache.region("modes", keyrail.Codec(lambda mode: mode, bytes.decode), ttl=60)
    assert region.get(1, lambda key: Mode.FAST) == "fast"


@pytest.mark.parametrize("encoded", [None, {"a": 1}, object()], ids=range(3))
def test_codec_returning_unsupported_type_raises_argument_error(cache, encoded):
    region = cache.region("blobs", keyrail.Codec(lambda value: encoded, bytes), ttl=60)
    with pytest.raises(keyrail.ArgumentError, match=f"encode returned {type(encoded).__name__}"):
        region.put(1, "value")
