import random

import pytest

from harness.differential import DifferentialClient, TaggedReply
from harness.sequences import compare_sequences
from keyrail.server.algorithms import geo

PLACEHOLDER_VALUES = {
    "key": [*"ggggg", "missing", "text"],
    "point": [
        *("13.36 38.11", "15.08 37.5", "14 38", "0 0", "-0.001 0.001", "179.9 10", "-180 10"),
        *("20 85.05112878", "181 0", "0 86", "x 0"),
    ],
    "member": [*"abcde"],
    "length": [0, 50, 200, 200, 5000, 50000, -1, "x"],
    "unit": ["km", "km", "KM", "mi", "m", "ft", "yd"],
    "flag": ["", "", "NX", "XX", "CH"],
    "detail": ["", "", "WITHDIST", "WITHHASH", "withcoord"],
    "order": ["ASC", "DESC", "COUNT 2", "DESC COUNT 1", "ASC COUNT 9 ANY", "ANY", "COUNT 0", "x"],
    "store": ["", "", "STORE out", "STOREDIST out", "STOREDIST"],
}
SETUP = "SET text x\nGEOADD g 13.361389 38.115556 a 15.087269 37.502669 b -179.95 10.1 c"


def normalize_doubles(reply):
    """Convert the RESP3 doubles in `reply` to floats, because Redis emits redundant digits."""
    if isinstance(reply, TaggedReply) and reply.marker == ",":
        return float(reply.value)
    return list(map(normalize_doubles, reply)) if isinstance(reply, list) else reply


class NumericDifferentialClient(DifferentialClient):
    def read(self, normalize=None, context="a read"):
        return super().read(normalize or normalize_doubles, context)


@pytest.fixture
def connect_differential(connect_differential):
    def create_differential_client():
        differential = connect_differential()
        return NumericDifferentialClient(differential.keyrail_client, differential.redis_client)

    return create_differential_client


def test_geoadd_and_geo_reads_match_redis(connect_differential):
    templates = """
        GEOADD {key} {flag} {flag} {point} {member}
        GEOADD {key} {point} {member} {point} {member} {flag}
        GEOPOS {key} {member} {member}
        GEOHASH {key} {member} {member}
        GEODIST {key} {member} {member}
        GEODIST {key} {member} {member} {unit} {flag}
        ZSCORE g {member}
    """
    compare_sequences(connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP, examples=10)


def test_geo_search_commands_match_redis(connect_differential):
    templates = """
        GEORADIUS {key} {point} {length} {unit} {detail} {order} {store}
        GEORADIUS_RO {key} {point} {length} {unit} {order} {store}
        GEORADIUSBYMEMBER {key} {member} {length} {unit} {order} {detail} {store}
        GEORADIUSBYMEMBER_RO {key} {member} {length} {unit} {detail} {detail} ASC
        GEOSEARCH {key} FROMLONLAT {point} BYRADIUS {length} {unit} {order} {detail}
        GEOSEARCH {key} FROMMEMBER {member} BYBOX {length} {length} {unit} {order} {detail}
        GEOSEARCH {key} FROMMEMBER a FROMLONLAT {point} BYRADIUS 1 m
        GEOSEARCH {key} FROMLONLAT {point} ASC ASC {detail}
        GEOSEARCH {key} BYBOX 1 1 m ASC {detail}
        GEOSEARCHSTORE out {key} FROMLONLAT {point} BYBOX {length} {length} km {store} {detail}
        ZRANGE out 0 -1 WITHSCORES
    """
    compare_sequences(connect_differential, templates, PLACEHOLDER_VALUES, setup=SETUP)


def generate_random_points(rng, count):
    return [(rng.uniform(-180, 180), rng.uniform(-85, 85)) for _ in range(count)]


def test_unsorted_geosearch_result_order_matches_redis(differential):
    rng = random.Random(1)
    points = generate_random_points(rng, 4000)
    differential(
        "GEOADD", "g", *(part for index, point in enumerate(points) for part in (*point, index))
    )
    for longitude, latitude in generate_random_points(rng, 8):
        search_prefix = f"GEOSEARCH g FROMLONLAT {longitude / 2} {latitude / 3}"
        differential(f"{search_prefix} BYRADIUS {rng.uniform(500, 2000)} km WITHDIST WITHCOORD")
        differential(f"{search_prefix} BYBOX 3000 1500 km COUNT 3 ANY")


@pytest.mark.parametrize("is_box", [False, True])
def test_score_ranges_cover_each_point_in_search_area_once(is_box):
    rng = random.Random(2)
    edges = [(180, 0), (-180, 85), (0, geo.MAX_LATITUDE), (90, -84.9), (0, 0)]
    inside_count = 0
    for center in generate_random_points(rng, 150) + edges * 30:
        degrees = 10 ** rng.uniform(-4, 2.3)
        height = degrees * 111_000
        area = geo.SearchArea(
            center, height * (rng.uniform(0.2, 5) if is_box else 1), height, is_box
        )
        intervals = list(area.iter_score_ranges(lambda min_score, max_score: rng.random() < 0.25))
        for _ in range(40):
            longitude = (center[0] + degrees * rng.gauss(0, 3) + 180) % 360 - 180
            latitude = max(-85.05, min(center[1] + degrees * rng.uniform(-1, 1), 85.05))
            score = geo.encode_score((longitude, latitude))
            if area.get_distance_if_inside(geo.decode_score(score)) is not None:
                inside_count += 1
                assert (
                    sum(min_score <= score < max_score for min_score, max_score in intervals) == 1
                ), (
                    area,
                    longitude,
                    latitude,
                )
    assert inside_count > 3000


def test_geo_search_finds_points_at_max_longitude_and_latitude(engine_client):
    engine_client("GEOADD g 180 10 east 20 85.05112878 north 180 85.05112878 corner")
    for member in (b"east", b"north", b"corner"):
        assert engine_client("GEORADIUSBYMEMBER", "g", member, 1, "km") == [member]


def test_geo_reads_return_no_error_for_scores_that_are_not_geohashes(engine_client):
    engine_client("ZADD g -inf a inf b -5 c 1e300 d")
    assert len(engine_client("GEOHASH g a b c d")) == len(engine_client("GEOPOS g a b c d")) == 4
    assert engine_client("GEOSEARCH g FROMMEMBER d BYRADIUS inf km") == []
