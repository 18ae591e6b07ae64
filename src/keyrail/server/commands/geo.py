"""Geospatial commands, which store points as the scores of a sorted set."""

from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from keyrail.server.algorithms import geo
from keyrail.server.algorithms.geo import MAX_LATITUDE, MAX_LONGITUDE, Point, SearchArea
from keyrail.server.commands.sorted_sets import add_members, split_leading_flags
from keyrail.server.engine.registry import command
from keyrail.server.engine.session import Session
from keyrail.server.protocol.arguments import (
    OptionReader,
    require_double,
    require_int64,
    require_keyword,
)
from keyrail.server.protocol.errors import SYNTAX_ERROR, CommandError
from keyrail.server.protocol.replies import NULL_ARRAY, Reply
from keyrail.server.values.sorted_set import SortedSet

_METERS_PER_UNIT = {b"M": 1.0, b"KM": 1000.0, b"FT": 0.3048, b"MI": 1609.34}
_MAX_MEMBERS_PER_CELL = 32  # above this, subdividing is cheaper than computing each distance
_WITH_OPTIONS = (b"WITHDIST", b"WITHHASH", b"WITHCOORD")


def _parse_point(longitude_argument: bytes, latitude_argument: bytes) -> Point:
    longitude, latitude = require_double(longitude_argument), require_double(latitude_argument)
    if abs(longitude) > MAX_LONGITUDE or abs(latitude) > MAX_LATITUDE:
        raise CommandError(f"ERR invalid longitude,latitude pair {longitude:f},{latitude:f}")
    return longitude, latitude


def _parse_unit(name: bytes) -> float:
    error = "ERR unsupported unit provided. please use M, KM, FT, MI"
    return _METERS_PER_UNIT[require_keyword(name, *_METERS_PER_UNIT, error=error)]


def _format_distance(distance: float) -> bytes:
    return b"%d.%04d" % divmod(round(distance * 10_000), 10_000)


def _format_point(session: Session, point: Point) -> Reply:
    texts = [(b"%.17f" % degrees).rstrip(b"0").rstrip(b".") for degrees in point]
    return list(map(float, texts)) if session.resp3 else texts


def _get_points(session: Session, key: bytes, members: Sequence[bytes]) -> list[Point | None]:
    scores = session.db.get_or_create(key, SortedSet, members).scores
    return [geo.decode_score(scores[member]) if member in scores else None for member in members]


@command("GEOADD")
def geoadd(session: Session, key: bytes, *arguments: bytes) -> Reply:
    flags, triples = split_leading_flags(arguments, (b"NX", b"XX", b"CH"))
    if not triples or len(triples) % 3 or {b"NX", b"XX"} <= flags:
        raise CommandError(SYNTAX_ERROR)
    scores = [
        float(geo.encode_score(point)) for point in map(_parse_point, triples[::3], triples[1::3])
    ]
    return add_members(session.db, key, list(zip(scores, triples[2::3], strict=True)), flags)


@command("GEOPOS")
def geopos(session: Session, key: bytes, *members: bytes) -> Reply:
    points = _get_points(session, key, members)
    return [_format_point(session, point) if point else NULL_ARRAY for point in points]


@command("GEOHASH")
def geohash(session: Session, key: bytes, *members: bytes) -> Reply:
    points = _get_points(session, key, members)
    return [geo.format_geohash(point) if point else None for point in points]


@command("GEODIST")
def geodist(
    session: Session, key: bytes, first_member: bytes, second_member: bytes, *unit: bytes
) -> Reply:
    if len(unit) > 1:
        raise CommandError(SYNTAX_ERROR)
    meters_per_unit = _parse_unit(unit[0]) if unit else 1.0
    first_point, second_point = _get_points(session, key, (first_member, second_member))
    return (
        _format_distance(geo.compute_distance(first_point, second_point) / meters_per_unit)
        if first_point and second_point
        else None
    )


class _GeoMatch(NamedTuple):
    member: bytes
    score: float
    point: Point
    distance: float


class _GeoSearch:
    """The parameters of a search of one key, populated from a command's arguments."""

    center: Point = (0.0, 0.0)
    center_option = shape_option = b""  # the options that set `center` and `extent`
    extent = (0.0, 0.0)
    meters_per_unit = 1.0
    order = b""
    count: int | None = None
    destination: bytes | None = None
    stores_distances = False

    def __init__(self, session: Session, key: bytes) -> None:
        self.session = session
        self.zset = session.db.get_or_create(key, SortedSet)
        self.flags: set[bytes] = set()

    def set_center_from_member(self, member: bytes) -> None:
        if member in self.zset.scores:
            self.center = geo.decode_score(self.zset.scores[member])
        elif self.zset:
            raise CommandError("ERR could not decode requested zset member")

    def set_radius(self, radius: bytes, unit: bytes) -> None:
        length = require_double(radius, "ERR need numeric radius")
        if length < 0:
            raise CommandError("ERR radius cannot be negative")
        self.meters_per_unit = _parse_unit(unit)
        self.extent = (length * self.meters_per_unit,) * 2

    def set_box(self, width: bytes, height: bytes, unit: bytes) -> None:
        sides = (
            require_double(width, "ERR need numeric width"),
            require_double(height, "ERR need numeric height"),
        )
        if min(sides) < 0:
            raise CommandError("ERR height or width cannot be negative")
        self.meters_per_unit = _parse_unit(unit)
        self.extent = sides[0] * self.meters_per_unit / 2, sides[1] * self.meters_per_unit / 2

    def parse_common_option(self, option: bytes, options: OptionReader) -> None:
        """Parse `option`, which all search commands accept, reading any value from `options`."""
        if option in (b"ASC", b"DESC"):
            self.order = option
        elif option == b"COUNT":
            self.count = require_int64(options.read_value())
            if self.count <= 0:
                raise CommandError("ERR COUNT must be > 0")
        else:
            self.flags.add(require_keyword(option, b"ANY", *_WITH_OPTIONS))

    def validate_store_options(self, name: str) -> None:
        if self.destination is not None and self.flags.intersection(_WITH_OPTIONS):
            raise CommandError(
                f"ERR {name} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            )

    def execute(self, store_event: str) -> Reply:
        if b"ANY" in self.flags and not self.count:
            raise CommandError("ERR the ANY argument requires COUNT argument")
        matches = list(islice(self._iter_matches(), self.count if b"ANY" in self.flags else None))
        if self.order or (self.count and b"ANY" not in self.flags):
            matches.sort(key=attrgetter("distance"), reverse=self.order == b"DESC")
        matches = matches[: self.count]
        if self.destination is None:
            return list(map(self._format_match, matches))
        get_score = attrgetter("distance" if self.stores_distances else "score")
        result = SortedSet((get_score(match), match.member) for match in matches)
        self.session.db.put(self.destination, result, store_event)
        return len(matches)

    def _iter_matches(self) -> Iterator[_GeoMatch]:
        area = SearchArea(self.center, *self.extent, is_box=self.shape_option == b"BYBOX")
        for min_score, max_score in area.iter_score_ranges(self._should_subdivide):
            for score, member in self.zset.iter_score_range(min_score, max_score):
                point = geo.decode_score(score)
                if (distance := area.get_distance_if_inside(point)) is not None:
                    yield _GeoMatch(member, score, point, distance / self.meters_per_unit)

    def _should_subdivide(self, min_score: int, max_score: int) -> bool:
        zset = self.zset
        if len(zset) <= _MAX_MEMBERS_PER_CELL:
            return False
        member_count = zset.bisect_score(max_score, False) - zset.bisect_score(min_score, False)
        return member_count > _MAX_MEMBERS_PER_CELL

    def _format_match(self, match: _GeoMatch) -> Reply:
        details: list[Reply] = []
        if b"WITHDIST" in self.flags:
            details.append(_format_distance(match.distance))
        if b"WITHHASH" in self.flags:
            details.append(int(match.score))
        if b"WITHCOORD" in self.flags:
            details.append(_format_point(self.session, match.point))
        return [match.member, *details] if details else match.member


@command("GEORADIUS", "GEORADIUS_RO")
def georadius(session: Session, key: bytes, *arguments: bytes) -> Reply:
    search = _GeoSearch(session, key)
    search.center = _parse_point(*arguments[:2])
    search.set_radius(*arguments[2:4])
    return _run_radius_search(search, arguments[4:])


@command("GEORADIUSBYMEMBER", "GEORADIUSBYMEMBER_RO")
def georadiusbymember(session: Session, key: bytes, member: bytes, *arguments: bytes) -> Reply:
    search = _GeoSearch(session, key)
    if search.zset:
        search.set_center_from_member(member)
        search.set_radius(*arguments[:2])
    return _run_radius_search(search, arguments[2:])


def _run_radius_search(search: _GeoSearch, arguments: Sequence[bytes]) -> Reply:
    options = OptionReader(arguments)
    for option in options:
        if option in (b"STORE", b"STOREDIST") and not search.session.engine.command.readonly:
            search.destination = options.read_value()
            search.stores_distances = option == b"STOREDIST"
        else:
            search.parse_common_option(option, options)
    search.validate_store_options("STORE option in GEORADIUS")
    return search.execute("georadiusstore")


@command("GEOSEARCH")
def geosearch(session: Session, key: bytes, *arguments: bytes) -> Reply:
    return _run_geosearch(_GeoSearch(session, key), arguments)


@command("GEOSEARCHSTORE")
def geosearchstore(session: Session, destination: bytes, key: bytes, *arguments: bytes) -> Reply:
    search = _GeoSearch(session, key)
    search.destination = destination
    return _run_geosearch(search, arguments)


def _run_geosearch(search: _GeoSearch, arguments: Sequence[bytes]) -> Reply:
    options = OptionReader(arguments)
    next_argument = options.read_value
    for option in options:
        if option in (b"FROMMEMBER", b"FROMLONLAT") and search.center_option in (b"", option):
            search.center_option = option
            if option == b"FROMMEMBER":
                search.set_center_from_member(next_argument())
            else:
                search.center = _parse_point(next_argument(), next_argument())
        elif option in (b"BYRADIUS", b"BYBOX") and search.shape_option in (b"", option):
            search.shape_option = option
            if option == b"BYRADIUS":
                search.set_radius(next_argument(), next_argument())
            else:
                search.set_box(next_argument(), next_argument(), next_argument())
        elif option == b"STOREDIST" and search.destination is not None:
            search.stores_distances = True
        else:
            search.parse_common_option(option, options)
    name = search.session.engine.command.spec.name
    search.validate_store_options(name)
    if not (search.center_option and search.shape_option):
        missing_options = (
            "BYRADIUS and BYBOX" if search.center_option else "FROMMEMBER or FROMLONLAT"
        )
        raise CommandError(f"ERR exactly one of {missing_options} can be specified for {name}")
    return search.execute("geosearchstore")
