"""Generated values round-trip exactly, whatever type is declared for them."""

from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import hypothesis
import hypothesis.strategies as st
import numpy
import pendulum
import pytz
from django.utils.safestring import SafeString

from harness import values
from harness.values import Item, OpenModel, Product, take_snapshot
from keyrail.cache.serializers import SerializerFactory

ZONES = st.sampled_from(
    [
        None,
        UTC,
        timezone(timedelta(0), "GMT"),
        timezone(timedelta(hours=-3, microseconds=1)),
        ZoneInfo("UTC"),
        ZoneInfo("America/New_York"),
        pytz.utc,
        pendulum.timezone("Europe/Paris"),
    ]
)
DATETIMES = st.builds(
    lambda naive, zone: naive.replace(tzinfo=zone),
    st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1)),
    ZONES,
)
TEXT = st.text(st.characters(), max_size=3)
NUMBERS = st.integers() | st.floats() | st.booleans() | st.floats().map(numpy.float64)
KEYS = st.one_of(
    st.none(),
    st.integers(),
    st.integers(2**62, 2**65),
    st.floats(allow_nan=False),
    TEXT,
    TEXT.map(SafeString),
    st.binary(max_size=3),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    DATETIMES,
    st.sampled_from([*values.Color, *values.Permission]),
)
ITEMS = st.fixed_dictionaries(
    {"name": st.text(max_size=2)},
    optional={"note": st.none() | st.just("a"), "tags": st.lists(st.just("a"), max_size=1)},
).map(Item.model_validate)
PRODUCTS = st.builds(Product, TEXT, NUMBERS)
LEAVES = KEYS | NUMBERS | ITEMS | PRODUCTS | st.binary(max_size=3).map(bytearray)
RECORDS = [values.Box, values.FrozenBox, values.AttrsBox, values.StructBox, values.Point]


def create_open_model(attributes, private):
    model = OpenModel(**attributes)
    model._private = private
    return model


def nest_values(children):
    lists = st.lists(children, max_size=5)
    dicts = st.dictionaries(KEYS, children, max_size=3)
    rows = st.dictionaries(st.sampled_from(["content", "extra"]), children)
    wrappers = st.sampled_from([*RECORDS, lambda child: [child], lambda child: {"key": child}])
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: deque(items, 5)),
        st.sets(KEYS, max_size=3),
        st.frozensets(KEYS, max_size=3),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(Counter),
        dicts.map(lambda items: defaultdict(set, items)),
        st.builds(create_open_model, rows, children),
        st.builds(lambda wrap, child: wrap(child), wrappers, children),
        # Lists of one type are stored by column.
        st.builds(lambda wrap, items: list(map(wrap, items * 2)), wrappers, lists),
        st.lists(rows, min_size=4, max_size=5),
    )


ANY_VALUES = st.recursive(LEAVES, nest_values, max_leaves=12)
VALUES_BY_TYPE = {
    Any: ANY_VALUES,
    dict[str, Any]: st.dictionaries(TEXT, ANY_VALUES, max_size=2),
    list[float]: st.lists(NUMBERS, max_size=5),
    list[Decimal]: st.lists(st.decimals(), max_size=5),
    list[datetime]: st.lists(DATETIMES, max_size=5),
    list[Product]: st.lists(PRODUCTS, max_size=5),
    list[Item]: st.lists(ITEMS, max_size=5),
    OpenModel: st.builds(OpenModel, content=ANY_VALUES),
}
TYPES = st.sampled_from(list(VALUES_BY_TYPE))


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.data(), TYPES, st.booleans())
def test_generated_values_round_trip_exactly(data, declared_type, pickle):
    value = data.draw(VALUES_BY_TYPE[declared_type] | ANY_VALUES)
    factory = SerializerFactory("secret", pickle)
    writer, reader = (factory.create_for_type(declared_type, 0, vars(values).copy) for _ in "12")
    payload, copy = writer.dump(value, "key")
    assert take_snapshot(copy) == take_snapshot(value)
    assert take_snapshot(reader.load(payload, "key")) == take_snapshot(value)
