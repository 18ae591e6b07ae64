"""Conversions of the scalar types of common libraries to a tuple of arguments and back.

Classes are matched by name, so no library is imported.
"""

import re
import sys
from typing import Any

import msgspec

from keyrail.serialization.builtin_types import Conversion, UnsupportedValueError, call_constructor
from keyrail.serialization.inspection import get_library_name

_ZONE_NAME = re.compile(r"[\w+-]+(/[\w+-]+)*")


def _get_numpy_time_arguments(value: Any) -> tuple[int, str, int]:
    unit, step = sys.modules["numpy"].datetime_data(value.dtype)
    return int(value.view("int64")), unit, step


def _create_numpy_time(cls: Any, count: int, unit: str, step: int) -> Any:
    return cls("NaT", (unit, step)) if count == -(2**63) else cls(count, (unit, step))


def _create_pandas_timestamp(cls: Any, instant: object, zone: object) -> Any:
    return cls(instant) if zone is None else cls(instant, tz="UTC").tz_convert(zone)


def _get_pytz_arguments(zone: Any) -> tuple[str | None, list[Any]]:
    return zone.zone, list(zone.__reduce__()[1])


def _create_pytz_zone(cls: type, name: str | None, arguments: list[Any]) -> Any:
    pytz = sys.modules["pytz"]
    if name is None:
        return pytz.FixedOffset(*arguments)
    return pytz.tzinfo.unpickler(name, *arguments[1:])  # a table lookup, despite its name


def _get_dateutil_zone_name(zone: Any) -> tuple[str]:
    name = str(zone._filename).rpartition("zoneinfo/")[2]
    if not _ZONE_NAME.fullmatch(name) or _create_dateutil_zone(type(zone), name) != zone:
        raise UnsupportedValueError("a dateutil time zone that has no IANA name")
    return (name,)


def _create_dateutil_zone(cls: type, name: str) -> Any:
    # gettz also accepts file paths, which a payload must not choose.
    if not _ZONE_NAME.fullmatch(name) or (zone := sys.modules["dateutil.tz"].gettz(name)) is None:
        raise LookupError("unknown time zone")
    return zone


def _get_url_text(url: Any) -> tuple[str]:
    if str(type(url)(text := str(url))) != text:
        raise UnsupportedValueError("a URL that changes when it is parsed again")
    return (text,)


_NUMPY_NUMBER = Conversion(
    lambda value: (value.tobytes(),),
    lambda cls, data: sys.modules["numpy"].frombuffer(data, cls)[0],
)
_NUMPY_TIME = Conversion(_get_numpy_time_arguments, _create_numpy_time)
_URL = Conversion(_get_url_text, call_constructor)

_CONVERSIONS: dict[str, Conversion] = {
    "dateutil.tzfile": Conversion(_get_dateutil_zone_name, _create_dateutil_zone),
    "dateutil.tzutc": Conversion(lambda value: (), lambda cls: cls()),
    "msgspec.UnsetType": Conversion(lambda value: (), lambda cls: msgspec.UNSET),
    "numpy.bool": _NUMPY_NUMBER,
    "numpy.bool_": _NUMPY_NUMBER,
    "numpy.number": _NUMPY_NUMBER,
    "numpy.bytes_": Conversion(
        lambda value: (bytes.__getitem__(value, slice(None)),), call_constructor
    ),
    "numpy.str_": Conversion(lambda value: (str.__str__(value),), call_constructor),
    "numpy.datetime64": _NUMPY_TIME,
    "numpy.timedelta64": _NUMPY_TIME,
    "pandas.Timedelta": Conversion(lambda value: (value.asm8,), call_constructor),
    "pandas.Timestamp": Conversion(lambda value: (value.asm8, value.tz), _create_pandas_timestamp),
    "pydantic._BaseMultiHostUrl": _URL,
    "pydantic._BaseUrl": _URL,
    "pydantic._SecretBase": Conversion(lambda value: (value.get_secret_value(),), call_constructor),
    "pydantic_core.MultiHostUrl": _URL,
    "pydantic_core.Url": _URL,
    "pydantic_core.TzInfo": Conversion(
        lambda zone: (int(zone.utcoffset(None).total_seconds()),), call_constructor
    ),
    "pytz.BaseTzInfo": Conversion(_get_pytz_arguments, _create_pytz_zone),
}

# Subclasses of built-in types that are restored like any other, and need no declaration.
_BUILTIN_SUBCLASSES = frozenset(
    {
        "dateutil.tzlocal",
        "dateutil.tzoffset",
        "django.SafeString",
        "freezegun.FakeDate",
        "freezegun.FakeDatetime",
        "markupsafe.Markup",
        "pendulum.Date",
        "pendulum.DateTime",
        "pendulum.Duration",
        "pendulum.FixedTimezone",
        "pendulum.Time",
        "pendulum.Timezone",
    }
)

_PICKLE_ONLY_BASES = frozenset(
    {
        "django.HttpResponseBase",
        "django.Model",
        "django.QuerySet",
        "numpy.ndarray",
        "pandas.NDFrame",
        "sqlalchemy.Row",
        "starlette.Response",
    }
)


def find_library_conversion(cls: type) -> tuple[type, Conversion] | None:
    """Return the class that payloads record for `cls`, and its conversion."""
    for base in cls.__mro__:
        if conversion := _CONVERSIONS.get(name := get_library_name(base)):
            if name == "pytz.BaseTzInfo":  # pytz generates a class for each zone
                return base, conversion
            # An application's subclass can have a constructor or attributes of its own.
            is_own_class = get_library_name(cls).startswith(name.partition(".")[0] + ".")
            return (cls, conversion) if is_own_class else None
    return None


def is_library_class(cls: type) -> bool:
    return get_library_name(cls) in _BUILTIN_SUBCLASSES or find_library_conversion(cls) is not None


def requires_pickle(cls: type) -> bool:
    """Return whether `cls` is a library class whose instances only pickle can serialize."""
    is_sqlalchemy_model = "_sa_class_manager" in vars(cls)
    return is_sqlalchemy_model or not _PICKLE_ONLY_BASES.isdisjoint(
        map(get_library_name, cls.__mro__)
    )
