"""Geohash encoding of coordinates as sorted set scores, and area searches over those scores.

Longitude and latitude are each quantized to 26 bits, and a score interleaves the bits of both. Each
cell of a coarser grid is therefore one contiguous score range. A search selects the grid whose
cells are about the size of the search area, and reads the center cell and the adjacent cells that
overlap the area. A cell with many members is subdivided recursively into quadrants, to skip the
quadrants outside the area.

A geospatial index is stored as an ordinary sorted set.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

Point: TypeAlias = tuple[float, float]
"""Longitude and latitude, in degrees."""

MAX_LONGITUDE = 180.0
MAX_LATITUDE = 85.05112878  # where the Mercator projection is square

_COORDINATE_BITS = 26
_CELLS_PER_AXIS = 1 << _COORDINATE_BITS
_EARTH_RADIUS_METERS = 6372797.560856
_HALF_EQUATOR_METERS = 20037726.37
_BASE32 = b"0123456789bcdefghjkmnpqrstuvwxyz"
# (column, row) offsets, in the order in which Redis returns the results of an unsorted search.
_NEIGHBOR_OFFSETS = ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1))
_QUADRANT_OFFSETS = ((0, 0), (0, 1), (1, 0), (1, 1))  # in score order


def _interleave_bits(column: int, row: int) -> int:
    """Interleave the bits of `column` and `row`.

    Parsing binary digits in base 4 inserts a zero bit between adjacent digits.
    """
    return int(f"{column:b}", 4) << 1 | int(f"{row:b}", 4)


def _quantize_coordinate(degrees: float, max_degrees: float) -> int:
    return math.floor((degrees + max_degrees) / (2 * max_degrees) * _CELLS_PER_AXIS)


def _dequantize_coordinate(cell_index: int, max_degrees: float) -> float:
    cell_start = cell_index / _CELLS_PER_AXIS * (2 * max_degrees) - max_degrees
    cell_end = (cell_index + 1) / _CELLS_PER_AXIS * (2 * max_degrees) - max_degrees
    return min((cell_start + cell_end) / 2, max_degrees)


def encode_score(point: Point, max_latitude: float = MAX_LATITUDE) -> int:
    return _interleave_bits(
        _quantize_coordinate(point[0], MAX_LONGITUDE), _quantize_coordinate(point[1], max_latitude)
    )


def decode_score(score: float) -> Point:
    """Return the center of the cell that `score` encodes. `score` can be any float."""
    digits = f"{int(score) % (1 << 64) if math.isfinite(score) else 0:064b}"
    column, row = int(digits[::2], 2), int(digits[1::2], 2)
    return _dequantize_coordinate(column, MAX_LONGITUDE), _dequantize_coordinate(row, MAX_LATITUDE)


def format_geohash(point: Point) -> bytes:
    """Return the standard 11-character geohash of `point`, which spans latitudes -90 to 90.

    The last character is beyond the stored precision and is always "0".
    """
    bits = encode_score(point, 90.0)
    return (
        bytes(_BASE32[bits >> shift & 31] for shift in range(2 * _COORDINATE_BITS - 5, 0, -5))
        + b"0"
    )


def compute_distance(first_point: Point, second_point: Point) -> float:
    """Return the haversine distance from `first_point` to `second_point`, in meters."""
    first_latitude, second_latitude = math.radians(first_point[1]), math.radians(second_point[1])
    longitude_sine = math.sin((math.radians(second_point[0]) - math.radians(first_point[0])) / 2)
    if not longitude_sine:
        return _EARTH_RADIUS_METERS * abs(second_latitude - first_latitude)
    latitude_sine = math.sin((second_latitude - first_latitude) / 2)
    haversine = (
        latitude_sine * latitude_sine
        + math.cos(first_latitude) * math.cos(second_latitude) * longitude_sine * longitude_sine
    )
    return 2 * _EARTH_RADIUS_METERS * math.asin(math.sqrt(min(haversine, 1.0)))


class _AxisRange:
    """The range of longitude or latitude cells that a search overlaps, at any grid precision."""

    def __init__(self, center: float, radius: float, max_degrees: float) -> None:
        self._first_cell, self._center_cell, self._last_cell = (
            _quantize_coordinate(center + offset, max_degrees) for offset in (-radius, 0, radius)
        )

    def get_center_cell(self, bits: int) -> int:
        return self._center_cell >> _COORDINATE_BITS - bits

    def _get_cell_range(self, bits: int) -> tuple[int, int]:
        return (
            self._first_cell >> _COORDINATE_BITS - bits,
            self._last_cell >> _COORDINATE_BITS - bits,
        )

    def fits_adjacent_cells(self, bits: int) -> bool:
        first_cell, last_cell = self._get_cell_range(bits)
        return last_cell - 1 <= self.get_center_cell(bits) <= first_cell + 1

    def overlaps_cell(self, cell_index: int, bits: int) -> bool:
        first_cell, last_cell = self._get_cell_range(bits)
        return (cell_index - first_cell) % (1 << bits) <= last_cell - first_cell  # wraps around


class SearchArea(NamedTuple):
    """A search circle or box. The half width and half height are in meters."""

    center: Point
    half_width: float
    half_height: float
    is_box: bool

    def get_distance_if_inside(self, point: Point) -> float | None:
        """Return the distance from the center to `point`, or None if it is outside the area."""
        if not self.is_box:
            distance = compute_distance(self.center, point)
            return distance if distance <= self.half_height else None
        corner = self.center[0], point[1]
        if (
            compute_distance(corner, self.center) > self.half_height
            or compute_distance(point, corner) > self.half_width
        ):
            return None
        return compute_distance(self.center, point)

    def iter_score_ranges(
        self, should_subdivide: Callable[[int, int], bool]
    ) -> Iterator[tuple[int, int]]:
        """Yield half-open score ranges that together contain every point in the area.

        A cell is split into quadrants if `should_subdivide` returns true for its score range.
        """
        longitude, latitude = self.center
        latitude_radius = min(math.degrees(self.half_height / _EARTH_RADIUS_METERS), 180.0)
        min_cosine = math.cos(math.radians(min(abs(latitude) + latitude_radius, 90.0)))
        longitude_radius = min(
            math.degrees(self.half_width / _EARTH_RADIUS_METERS) / min_cosine, 360.0
        )
        columns = _AxisRange(longitude, longitude_radius, MAX_LONGITUDE)
        rows = _AxisRange(latitude, latitude_radius, MAX_LATITUDE)

        def cover_cell(column: int, row: int, bits: int) -> Iterator[tuple[int, int]]:
            if not (columns.overlaps_cell(column, bits) and rows.overlaps_cell(row, bits)):
                return
            cell, shift = _interleave_bits(column, row), 2 * (_COORDINATE_BITS - bits)
            interval = cell << shift, (cell + 1) << shift
            if not (shift and should_subdivide(*interval)):
                yield interval
                return
            for column_offset, row_offset in _QUADRANT_OFFSETS:
                yield from cover_cell(2 * column + column_offset, 2 * row + row_offset, bits + 1)

        bits = self._estimate_grid_bits()
        while bits > 1 and not (
            columns.fits_adjacent_cells(bits) and rows.fits_adjacent_cells(bits)
        ):
            bits -= 1
        column, row = columns.get_center_cell(bits), rows.get_center_cell(bits)
        grid_size = 1 << bits
        cells = (
            ((column + column_offset) % grid_size, (row + row_offset) % grid_size)
            for column_offset, row_offset in _NEIGHBOR_OFFSETS
        )
        for cell in dict.fromkeys(cells):
            yield from cover_cell(*cell, bits)
        # Points on the east or north edge have scores beyond the last cell.
        yield 1 << 2 * _COORDINATE_BITS, 4 << 2 * _COORDINATE_BITS

    def _estimate_grid_bits(self) -> int:
        radius = math.hypot(self.half_width, self.half_height) if self.is_box else self.half_height
        doublings = math.ceil(
            math.log2(_HALF_EQUATOR_METERS / min(max(radius, 1e-3), _HALF_EQUATOR_METERS))
        )
        latitude = abs(self.center[1])
        return max(1, min(doublings - 1 - (latitude > 66) - (latitude > 80), _COORDINATE_BITS))
