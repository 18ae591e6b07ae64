"""The values whose payloads keyrail 0.2.0 wrote into tests/serialization/payloads_0_2_0.json."""

import dataclasses
from collections import Counter, OrderedDict
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Optional
from uuid import UUID
from zoneinfo import ZoneInfo

import keyrail
from harness.values import (
    AttrsBox,
    Box,
    Color,
    FrozenBox,
    Invoice,
    Item,
    OpenModel,
    Options,
    Permission,
    Point,
    Product,
    StructBox,
    Tree,
)

ZONED = datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)
COMPLETE_ITEM = Item(name="x", note="y", tags=["z"])


def create_chain(length):
    cls, value = int, 1
    for index in range(length):
        cls = dataclasses.make_dataclass(f"Link{index}", [("next", cls)])
        value = cls(value)
    return cls, value


# Each is a declared type and a value.
EXACT = {
    "plain": (Any, {"a": [1, 1.5, None, True]}),
    "text": (str, "a"),
    "bytes": (bytes, b"\xff"),
    "floats": (list[Product], [Product("tea", 2.0), Product("jam", 1e22)]),
    "optional": (Optional[Product], Product("tea", 0.1)),  # noqa: UP045
    "union": (Annotated[Product | int, "note"], 1),
    "set": (tuple[set[str], float], ({"a", "b", "c"}, 1.0)),
    "typed dict": (Options, {"mode": "fast", "owner": 1}),
    "recursive": (Tree, Tree(Color.RED, [Tree(Color.RED, [])])),
    "generic": (Box[datetime], Box(datetime(2024, 1, 1, tzinfo=UTC))),
    "chain of 12": create_chain(12),
    "model": (Item, COMPLETE_ITEM),
    "nested models": (Invoice, Invoice(items=[COMPLETE_ITEM], total="1.10", url="http://a.b/")),
    "tagged model": (OpenModel, OpenModel(extra=ZONED)),
    "tagged scalars": (
        Any,
        (Decimal("1.10"), UUID(int=1), date.max, timedelta(-1), Path("/a"), bytearray(b"a"), ZONED),
    ),
    "tagged offset": (Any, time(1, tzinfo=timezone(timedelta(hours=2)))),
    "tagged containers": (Any, [{1}, frozenset({2}), Counter("aab"), OrderedDict(b=1), {(1,): 2}]),
    "tagged records": (
        Any,
        [
            FrozenBox(1),
            AttrsBox(2),
            StructBox(3),
            Point(4),
            Color.RED,
            Permission(3),
            Item(name=""),
        ],
    ),
    "codec": (keyrail.Codec(str, int), 5),
}
INEXACT = {
    "unset field": (Item, Item(name="x", tags=["z"])),
    "unset default factory": (Item, Item(name="x", note="y")),
    "nested unset field": (dict[str, Box[Item]], {"a": Box(Item(name="x"))}),
    "int for float": (float, 1),
    "int in a float field": (list[Product], [Product("tea", 2)]),
    "memoryview": (keyrail.Codec(memoryview, bytes), b"a"),
    "bytearray": (keyrail.Codec(bytearray, bytes), b"a"),
}
