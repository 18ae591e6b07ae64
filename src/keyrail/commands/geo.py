"""Geospatial indexes, which are stored as sorted sets. A position is (longitude, latitude)."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypedDict, Unpack

from keyrail.catalog import COMMAND_SPECS
from keyrail.commands.base.arguments import encode_flags, encode_values, is_pair, to_list
from keyrail.commands.base.command import Command, build_noop_command
from keyrail.commands.base.key import AnyKey, KeyOf, T, get_key_codec
from keyrail.commands.base.replies import parse_optional_float
from keyrail.errors import ArgumentError
from keyrail.serialization.codecs import TEXT

DistanceUnit = Literal["m", "km", "mi", "ft"]


class Place(NamedTuple, Generic[T]):
    """A member that a search found, with its distance and position."""

    member: T
    distance: float
    """The distance from the centre of the search, in the search's unit."""
    longitude: float
    latitude: float


class GeoSearchOptions(TypedDict, total=False):
    """A search requires a centre (a member or a position) and a shape (a radius or a box)."""

    longitude: float
    latitude: float
    radius: float
    width: float
    height: float
    unit: DistanceUnit
    sort: Literal["ASC", "DESC"]
    """Nearest or farthest first. By default, the order is unspecified."""
    count: int
    any: bool
    """Stop after the first `count` matches, which may not be the nearest."""


def geoadd(
    key: KeyOf[T],
    values: Mapping[T, tuple[float, float]] | Sequence[float | T],
    *,
    nx: bool = False,
    xx: bool = False,
    ch: bool = False,
) -> Command[int]:
    """Add or move members, and return the number added (with `ch`, added or moved).

    `values` maps members to (longitude, latitude) pairs, or is a flat sequence of longitude,
    latitude and member. `nx` only adds new members, and `xx` only updates existing ones.
    """
    flat_values: list[Any]
    if isinstance(values, Mapping):
        if not all(map(is_pair, values.values())):
            index = list(map(is_pair, values.values())).index(False)
            raise ArgumentError(
                "each position in values must be a (longitude, latitude) pair"
                f" (the position at index {index} is not)"
            )
        flat_values = [
            part
            for member, (longitude, latitude) in values.items()
            for part in (longitude, latitude, member)
        ]
    elif len(flat_values := to_list(values)) % 3:
        raise ArgumentError(
            "values must contain (longitude, latitude, member) triples, "
            f"so its length must be a multiple of 3, not {len(flat_values)}"
        )
    flat_values[2::3] = encode_values(key, flat_values[2::3])
    args = (key, *encode_flags(nx=nx, xx=xx, ch=ch), *flat_values)
    return Command(COMMAND_SPECS["GEOADD"], args, int) if flat_values else build_noop_command(0)


def geodist(key: KeyOf[T], first: T, second: T, unit: DistanceUnit = "m") -> Command[float | None]:
    """Return the distance between two members in `unit`, or None if either is missing."""
    args = (key, *encode_values(key, (first, second)), unit)
    return Command(COMMAND_SPECS["GEODIST"], args, parse_optional_float)


def geohash(key: KeyOf[T], *members: T) -> Command[list[str | None]]:
    """Return the geohash of each member, or None for a missing member."""
    return Command(
        COMMAND_SPECS["GEOHASH"], (key, *encode_values(key, members)), TEXT.decode_optional_list
    )


def geopos(key: KeyOf[T], *members: T) -> Command[list[tuple[float, float] | None]]:
    """Return the (longitude, latitude) of each member, or None for a missing member."""
    return Command(COMMAND_SPECS["GEOPOS"], (key, *encode_values(key, members)), _parse_positions)


def _parse_positions(reply: list[Any]) -> list[tuple[float, float] | None]:
    return [position and (float(position[0]), float(position[1])) for position in reply]


def geosearch(
    key: KeyOf[T], member: T | None = None, **area: Unpack[GeoSearchOptions]
) -> Command[list[T]]:
    """Return the members within `radius`, or `width` and `height`, of `member` or a position."""
    args = _encode_search(key, member, area)
    return Command(COMMAND_SPECS["GEOSEARCH"], args, get_key_codec(key).decode_list)


def geosearch_with_details(
    key: KeyOf[T], member: T | None = None, **area: Unpack[GeoSearchOptions]
) -> Command[list[Place[T]]]:
    """Search as `geosearch` does, and return each member with its distance and position."""
    decode = get_key_codec(key).decode

    def parse_geo_matches(reply: list[Any]) -> list[Place[T]]:
        return [
            Place(decode(raw_member), float(distance), float(longitude), float(latitude))
            for raw_member, distance, (longitude, latitude) in reply
        ]

    args = (*_encode_search(key, member, area), "WITHDIST", "WITHCOORD")
    return Command(COMMAND_SPECS["GEOSEARCH"], args, parse_geo_matches)


def geosearchstore(
    dest: AnyKey,
    key: KeyOf[T],
    member: T | None = None,
    *,
    storedist: bool = False,
    **area: Unpack[GeoSearchOptions],
) -> Command[int]:
    """Store the result of `geosearch` in `dest`, and return the number of members.

    With `storedist`, the scores are distances instead of positions.
    """
    args = (dest, *_encode_search(key, member, area), *encode_flags(storedist=storedist))
    return Command(COMMAND_SPECS["GEOSEARCHSTORE"], args, int)


def _encode_search(key: KeyOf[T], member: T | None, area: GeoSearchOptions) -> list[Any]:
    options: dict[str, Any] = {name: value for name, value in area.items() if value is not None}
    args: list[Any] = [key]
    try:
        if member is None:
            args += "FROMLONLAT", options.pop("longitude"), options.pop("latitude")
        else:
            args += "FROMMEMBER", get_key_codec(key).encode(member)
        if "radius" in options:
            args += "BYRADIUS", options.pop("radius")
        else:
            args += "BYBOX", options.pop("width"), options.pop("height")
    except KeyError as error:
        raise ArgumentError(
            "a geo search requires member, or longitude and latitude; "
            "and radius, or width and height"
            f" ({error.args[0]} is missing)"
        ) from None
    args.append(options.pop("unit", "m"))
    if "sort" in options:
        args.append(options.pop("sort"))
    if "count" in options:
        args += "COUNT", options.pop("count"), *encode_flags(any=options.pop("any", False))
    if options:
        raise ArgumentError(f"unknown or conflicting geo search options: {', '.join(options)}")
    return args
