"""A compiled copier returns what the JSON decodes to, and rejects every other value."""

import dataclasses
import enum
import uuid
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from math import inf, nan
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import hypothesis
import hypothesis.strategies as st
import msgspec
import pytest
from django.utils.safestring import SafeString

from harness import values
from harness.values import Box, FrozenBox, Permission, Product, UserId, take_snapshot
from keyrail.serialization.safe import SafeSerializer
from keyrail.serialization.typed_copy import MismatchError, compile_copier


class State(enum.StrEnum):
    OPEN = "open"
    CLOSED = "closed"


@dataclasses.dataclass(kw_only=True)
class Order:
    note: str | None = None
    id: UserId
    state: State
    mode: Literal["fast", "exact"]
    is_paid: bool
    total: Decimal
    reference: uuid.UUID
    due_date: date
    placed_at: datetime
    products: list[Product]
    sizes: tuple[float, ...]
    counts: dict[int, int]
    box: FrozenBox


@dataclasses.dataclass
class Defaults:
    count: int = 1

    @cached_property
    def double(self):
        return 2 * self.count


@dataclasses.dataclass
class DiscountedProduct(Product):
    pass


@dataclasses.dataclass
class HiddenField:
    _count: int


@dataclasses.dataclass
class PropertyField:
    count: int = property(lambda self: 1, lambda self, value: None)


@dataclasses.dataclass
class ExtraSlot:
    __slots__ = ("count", "extra")
    count: int


@dataclasses.dataclass(slots=True)
class Category:
    parent: "Category" = None


INTEGERS = st.integers(-(2**63) + 1, 2**63 - 1)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text(max_size=3)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | INTEGERS | FLOATS | TEXT,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TEXT, children, max_size=3),
    max_leaves=6,
)
ORDERS = st.builds(
    Order,
    note=st.none() | TEXT,
    id=INTEGERS,
    total=st.decimals(allow_nan=False, allow_infinity=False),
    placed_at=st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda d: d.replace(fold=0)),
    products=st.lists(st.builds(Product, TEXT, FLOATS), max_size=2),
    sizes=st.lists(FLOATS, max_size=3).map(tuple),
    counts=st.dictionaries(INTEGERS, INTEGERS, max_size=2),
    box=st.builds(FrozenBox, JSON_VALUES),
)
copy_order = compile_copier(Order)


@hypothesis.settings(max_examples=60)
@hypothesis.given(ORDERS)
def test_copy_is_indistinguishable_from_the_value_and_its_decoded_json(order):
    copy = copy_order(order)
    decoded_order = msgspec.json.decode(msgspec.json.encode(copy), type=Order)
    assert take_snapshot(copy) == take_snapshot(order) == take_snapshot(decoded_order)
    assert list(vars(copy)) == list(vars(decoded_order))


def test_copy_shares_no_mutable_object():
    shared_list = [1]
    value = {"a": [FrozenBox({"b": shared_list}), FrozenBox(shared_list)]}
    copy = compile_copier(dict[str, list[FrozenBox]])(value)
    copy["a"][0].content["b"].append(2)
    copy["a"].pop()
    assert value == {"a": [FrozenBox({"b": [1]}), FrozenBox([1])]}


def set_attributes(record, **attributes):
    record.__dict__ = attributes
    return record


@pytest.mark.parametrize(
    ("declared_type", "value"),
    [
        (list[int], (1, 2)),
        (list[int], [1, True]),
        (list[int], [Permission.READ]),
        (list[int], [2**64]),
        (list[int], [None]),
        (tuple[int, ...], [1]),
        (tuple[int, ...], values.Point(1, 2)),
        (list[float], [1]),
        (list[float], [nan]),
        (list[float | None], [inf]),
        (list[bool], [1]),
        (list[str], [SafeString("a")]),
        (list[str], [State.OPEN]),
        (list[State], ["open"]),
        (list[Permission], [Permission.READ | Permission.WRITE]),
        (list[Literal["a"]], ["b"]),
        (list[Decimal], [Decimal("NaN")]),
        (list[date], [datetime(2024, 1, 1)]),
        (list[datetime], [datetime(2024, 1, 1, fold=1)]),
        (list[datetime], [datetime(2024, 1, 1, tzinfo=ZoneInfo("UTC"))]),
        (list[datetime], [datetime(2024, 1, 1, tzinfo=timezone(timedelta(0), "GMT"))]),
        (dict[str, int], OrderedDict(a=1)),
        (dict[str, int], {1: 1}),
        (dict[int, int], {True: 1}),
        (dict, {1: "a"}),
        (Any, {"a": [(1, 2)]}),
        (Any, [[nan]]),
        (Any, [b"a"]),
        (list[Product], [Product("a", 1.0), Product("b", 1)]),
        (list[Product], [DiscountedProduct("a", 1.0)]),
        (Product, set_attributes(Product("a", 1.0), name="a", price=1.0, extra=1)),
        (Defaults, set_attributes(Defaults(), double=2)),
    ],
)
def test_mismatched_value_is_rejected_and_still_round_trips(declared_type, value):
    copy_value = compile_copier(declared_type)
    assert copy_value is not None
    with pytest.raises((MismatchError, KeyError)):
        copy_value(value)
    serializer = SafeSerializer(declared_type, 0)
    payload, copy = serializer.dump(value, "key")
    assert take_snapshot(copy) == take_snapshot(value)
    assert take_snapshot(serializer.load(payload, "key")) == take_snapshot(value)


@pytest.mark.parametrize(
    "declared_type",
    [
        Annotated[int, msgspec.Meta(gt=0)],
        Annotated[list[int], msgspec.Meta(max_length=1)],
        int | float,
        dict[date, int],
        bytes,
        values.Tree,
        values.AttrsBox,
        Box[int],
        HiddenField,
        PropertyField,
        ExtraSlot,
        Category,
    ],
)
def test_type_without_a_known_condition_has_no_copier(declared_type):
    assert compile_copier(declared_type) is None


def test_matching_value_is_not_decoded_but_a_later_mismatch_is_detected(monkeypatch):
    serializer = SafeSerializer(list[Product], 0)
    with monkeypatch.context() as patch:
        patch.setattr(serializer, "_json", serializer._json._replace(decode=pytest.fail))
        assert serializer.dump([Product("a", 1.5)], "key")[1] == [Product("a", 1.5)]
    for value in ([Product("a", 1)], [Product("\ud800", 1.5)]):
        payload, _ = serializer.dump(value, "key")
        assert take_snapshot(serializer.load(payload, "key")) == take_snapshot(value)
