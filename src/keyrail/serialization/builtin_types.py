"""Conversions of standard library types to a tuple of arguments and back.

Each type is also a supported base class. Its functions therefore call the base's own methods, which
a subclass cannot override.
"""

import datetime
import ipaddress
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from keyrail.serialization.inspection import get_unpatched_class


class Conversion(NamedTuple):
    get_arguments: Callable[[Any], tuple[Any, ...]]
    """Returns the same number of arguments for every value."""
    create: Callable[..., Any]
    """Takes the class, and then the arguments."""


class UnsupportedValueError(Exception):
    """A value cannot be serialized safely. The message contains type names, never the value."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy


# freezegun replaces module attributes that refer to `date` or `datetime`, but not items of a tuple.
DATE_TYPES = tuple(map(get_unpatched_class, (datetime.date, datetime.datetime)))

_DEFAULT_FACTORIES: dict[str | None, Any] = {None: None} | {
    factory.__name__: factory
    for factory in (
        *(bool, int, float, complex, str, bytes, bytearray, tuple, list, set, frozenset, dict),
        *(Counter, OrderedDict, defaultdict, deque, Decimal, Fraction, datetime.timedelta),
    )
}


def _get_factory_name(value: defaultdict[Any, Any]) -> str | None:
    name = getattr(value.default_factory, "__name__", None)
    if _DEFAULT_FACTORIES.get(name) is not value.default_factory:
        raise UnsupportedValueError(
            "a defaultdict whose default_factory is not a built-in type",
            "Convert it with dict(), or use a default_factory such as list or int",
        )
    return name


def _get_integer_bytes(value: int) -> tuple[bytes]:
    return (int.to_bytes(value, int.bit_length(value) // 8 + 1, signed=True),)


def _get_timezone_arguments(zone: Any) -> tuple[datetime.timedelta, str | None]:
    offset, *name = zone.__getinitargs__()
    return offset, name[0] if name else None


def _get_zone_key(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise UnsupportedValueError("a ZoneInfo that has no key", "Create it with ZoneInfo(key)")
    return (zone.key,)


def _create_defaultdict(cls: Any, factory_name: str | None, keys: Any, values: Any) -> Any:
    value = defaultdict.__new__(cls)
    defaultdict.__init__(value, _DEFAULT_FACTORIES[factory_name], zip(keys, values, strict=True))
    return value


def _create_deque(cls: Any, items: list[Any], max_length: int | None) -> Any:
    value = deque.__new__(cls)
    deque.__init__(value, items, max_length)
    return value


def call_constructor(cls: Any, *arguments: object) -> Any:
    return cls(*arguments)


def _define_immutable_collection(base: Any) -> Conversion:
    return Conversion(lambda value: (list(base.__iter__(value)),), base.__new__)


def _define_mutable_collection(base: Any, get_items: Callable[[Any], Any] = list) -> Conversion:
    def create_collection(cls: Any, items: Iterable[object]) -> Any:
        value = base.__new__(cls)
        base.__init__(value, iter(items))
        return value

    return Conversion(lambda value: (get_items(base.__iter__(value)),), create_collection)


def _get_keys_and_values(value: Any, base: Any = dict) -> tuple[list[Any], list[Any]]:
    keys = list(base.__iter__(value))
    if base is dict:
        return keys, list(dict.values(value))
    return keys, [dict.__getitem__(value, key) for key in keys]


def _define_mapping(base: Any) -> Conversion:
    def create_mapping(cls: Any, keys: list[Any], values: list[Any]) -> Any:
        mapping = base.__new__(cls)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)
        return mapping

    return Conversion(lambda value: _get_keys_and_values(value, base), create_mapping)


def _define_time(base: Any) -> Conversion:
    """Return the conversion for `datetime` or `time`, whose pickle state includes `fold`."""
    return Conversion(
        lambda value: (base.__reduce_ex__(value, 4)[1][0], value.tzinfo), base.__new__
    )


_TEXT = Conversion(lambda value: (str(value),), call_constructor)

BUILTIN_CONVERSIONS: dict[type, Conversion] = {
    int: Conversion(
        _get_integer_bytes, lambda cls, data: int.__new__(cls, int.from_bytes(data, signed=True))
    ),
    float: Conversion(lambda value: (float.__float__(value),), float.__new__),
    complex: Conversion(attrgetter("real", "imag"), complex.__new__),
    str: Conversion(
        lambda value: (str.encode(value, "utf-8", "surrogatepass"),),
        lambda cls, data: str.__new__(cls, data, "utf-8", "surrogatepass"),
    ),
    bytes: Conversion(
        lambda value: (bytes(memoryview(value)),),
        lambda cls, data: bytes.__new__(cls, memoryview(data)),
    ),
    bytearray: _define_mutable_collection(bytearray, bytes),
    tuple: _define_immutable_collection(tuple),
    frozenset: _define_immutable_collection(frozenset),
    list: _define_mutable_collection(list),
    set: _define_mutable_collection(set),
    deque: Conversion(lambda value: (list(deque.__iter__(value)), value.maxlen), _create_deque),
    dict: _define_mapping(dict),
    Counter: _define_mapping(dict),
    OrderedDict: _define_mapping(OrderedDict),
    defaultdict: Conversion(
        lambda value: (_get_factory_name(value), *_get_keys_and_values(value)), _create_defaultdict
    ),
    MappingProxyType: Conversion(lambda value: (value.copy(),), call_constructor),
    SimpleNamespace: Conversion(lambda value: (), SimpleNamespace.__new__),
    Decimal: Conversion(lambda value: (Decimal.__str__(value),), Decimal.__new__),
    Fraction: Conversion(attrgetter("numerator", "denominator"), Fraction.__new__),
    UUID: Conversion(lambda value: (value.bytes,), lambda cls, data: cls(bytes=data)),
    DATE_TYPES[0]: Conversion(
        lambda value: DATE_TYPES[0].__reduce__(value)[1], DATE_TYPES[0].__new__
    ),
    DATE_TYPES[1]: _define_time(DATE_TYPES[1]),
    datetime.time: _define_time(datetime.time),
    datetime.timedelta: Conversion(
        lambda value: datetime.timedelta.__reduce__(value)[1],  # type: ignore[arg-type,return-value]
        datetime.timedelta.__new__,
    ),
    datetime.tzinfo: Conversion(lambda value: (), datetime.tzinfo.__new__),
    datetime.timezone: Conversion(
        _get_timezone_arguments,
        lambda cls, offset, name: cls(offset) if name is None else cls(offset, name),
    ),
    ZoneInfo: Conversion(_get_zone_key, ZoneInfo.__new__),
    type(pathlib.Path()): _TEXT,
    pathlib.PurePosixPath: _TEXT,
    pathlib.PureWindowsPath: _TEXT,
    ipaddress.IPv4Address: _TEXT,
    ipaddress.IPv6Address: _TEXT,
    ipaddress.IPv4Interface: _TEXT,
    ipaddress.IPv6Interface: _TEXT,
    ipaddress.IPv4Network: _TEXT,
    ipaddress.IPv6Network: _TEXT,
}
