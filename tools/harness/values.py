"""Sample classes for serialization tests, and a comparison that is independent of keyrail's."""

import dataclasses
import enum
from collections import deque
from collections.abc import Mapping
from datetime import datetime, time
from decimal import Decimal
from typing import Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import attrs
import msgspec
import pydantic

T = TypeVar("T")
UserId = NewType("UserId", int)

# Recorded payloads name these classes, so their names and fields must not change.


class Color(enum.Enum):
    RED = 1
    GREEN = "green"


class Permission(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: Any
    y: Any = 0


class Options(TypedDict):
    mode: Literal["fast", "exact"]
    owner: UserId


@dataclasses.dataclass
class Product:
    name: str
    price: float


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBox:
    content: Any


@dataclasses.dataclass
class Tree:
    color: Color
    children: "list[Tree]"


@attrs.define
class AttrsBox:
    content: Any


class StructBox(msgspec.Struct):
    content: Any


class Item(pydantic.BaseModel):
    name: str
    note: str | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


class Invoice(pydantic.BaseModel):
    items: list[Item]
    total: Decimal
    url: pydantic.HttpUrl


class OpenModel(pydantic.BaseModel, extra="allow"):
    content: Any = None
    _private: Any = None


def take_snapshot(value):
    """Return the observable state of `value`, except object identity, as nested tuples."""
    cls = type(value)
    if isinstance(value, set | frozenset):
        return cls, sorted((take_snapshot(member) for member in value), key=repr)
    if isinstance(value, enum.Enum):
        return cls, id(value)
    if isinstance(value, datetime | time):
        zone = type(value.tzinfo), value.utcoffset(), value.tzname(), value.dst()
        return cls, repr(value), value.fold, zone
    if isinstance(value, pydantic.BaseModel):
        content = value.model_fields_set, value.model_extra, value.__pydantic_private__
        content = take_snapshot(content)
    elif isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        content = value.get_secret_value()
    elif isinstance(value, Mapping):
        items = [(take_snapshot(key), take_snapshot(item)) for key, item in value.items()]
        content = items, getattr(cls, "default_factory", None) and value.default_factory
    elif isinstance(value, list | tuple | deque):
        content = list(map(take_snapshot, value)), getattr(value, "maxlen", None)
    elif names := getattr(cls, "__match_args__", None):
        content = [take_snapshot(getattr(value, name)) for name in names]
    else:
        content = repr(value)
    # After repr(), which fills the lazy attributes of some classes.
    attributes = getattr(value, "__dict__", None) or {}
    state = {} if attributes is value else dict(attributes)
    state.pop("__orig_class__", None)
    return cls, content, {name: take_snapshot(item) for name, item in state.items()}
