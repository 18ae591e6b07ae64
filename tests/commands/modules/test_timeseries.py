import math
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import keyrail
from keyrail.commands.timeseries import ranges, series
from keyrail.extensions import Rule, Series

DAY = timedelta(days=1)
FRAGMENTS = [
    *"ab(),=!'\"% \0\\*é",
    "%41",
    "ignore",
    "RETENTION",
    "LABELS",
    "COUNT",
    "GROUPBY",
    "FILTER",
]
TEXT = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join)


def test_sample_operations_return_expected_results(get_group):
    timeseries = get_group("timeseries")
    assert timeseries.create("t", retention=DAY, labels={"room": "hall"}) is True
    assert (timeseries.get("t"), timeseries.range("t"), timeseries.info("t").first_timestamp) == (
        None,
        [],
        None,
    )
    assert timeseries.add("t", 0, 0.1) == 0
    assert timeseries.add("t", datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC), 2) == 1000
    assert timeseries.madd([("t", 1500, 4), ("t", 2000, -1)]) == [1500, 2000]
    assert timeseries.incrby("t", 3, retention=DAY, timestamp=2500) == 2500
    assert timeseries.get("t") == (2500, 2.0)
    assert timeseries.range("t", count=2) == [(0, 0.1), (1000, 2.0)]
    assert timeseries.range("t", 1000, 1500, reverse=True) == [(1500, 4.0), (1000, 2.0)]
    assert timeseries.range("t", 1000, aggregation="avg", bucket=1) == [(1000, 3.0), (2000, 0.5)]
    assert timeseries.range("t", 1500, aggregation="sum", bucket=1, align=500) == [
        (1500, 3),
        (2500, 2),
    ]
    with pytest.raises(keyrail.ServerError, match="BLOCK"):
        timeseries.add("t", 0, 1)
    assert timeseries.alter("t", retention=60, duplicates="sum") is True
    assert [timeseries.add("t", 1000, 1), timeseries.range("t", 1000, 1000)] == [
        1000,
        [(1000, 3.0)],
    ]
    assert timeseries.delete("t", 0, 1000) == 2
    info = timeseries.info("t")
    assert (info.samples, info.first_timestamp, info.last_timestamp) == (3, 1500, 2500)
    assert (info.retention, info.labels) == (60, {"room": "hall"})


def test_compaction_rule_aggregates_into_destination(get_group):
    timeseries = get_group("timeseries")
    for key in ("raw", "coarse"):
        timeseries.create(key, retention=DAY)
    assert timeseries.createrule("raw", "coarse", "max", 1) is True
    timeseries.madd([("raw", 1, 5), ("raw", 2, 7), ("raw", 1000, 1)])
    assert timeseries.range("coarse") == [(0, 7.0)]
    assert timeseries.info("raw").rules == [Rule("coarse", "max", 1)]
    assert [timeseries.deleterule("raw", "coarse"), timeseries.info("raw").rules] == [True, []]


def test_label_queries_return_matching_series(get_group):
    timeseries = get_group("timeseries")
    hall_labels, loft_labels = {"kind": "heat", "room": "hall"}, {"kind": "heat", "room": "loft"}
    timeseries.add("hall", 1, 20, retention=DAY, labels=hall_labels)
    timeseries.add("hall", 2, 22)
    timeseries.create("loft", retention=DAY, labels=loft_labels)
    assert timeseries.mget({"kind": "heat"}) == {
        "hall": Series(hall_labels, (2, 22)),
        "loft": Series(loft_labels, None),
    }
    assert timeseries.mget({"room": ["loft", "shed"]}).keys() == {"loft"}
    assert timeseries.mget({"room": []}) == timeseries.mget({"room": "shed"}) == {}
    results = timeseries.mrange({"kind": "heat"}, exclude={"room": "loft"}, reverse=True)
    assert results == {"hall": Series(hall_labels, [(2, 22), (1, 20)])}
    assert timeseries.mrange(hall_labels, aggregation="avg", bucket=1)["hall"].data == [(0, 21)]
    timeseries.alter("loft", labels={"kind": "damp"})
    assert [list(timeseries.mget({"kind": sensor_type})) for sensor_type in ("heat", "damp")] == [
        ["hall"],
        ["loft"],
    ]


def test_series_is_not_created_without_a_retention(create_client):
    db = create_client()
    for add in (lambda: db.timeseries.add("t", 1, 1), lambda: db.timeseries.madd([("t", 1, 1)])):
        with pytest.raises(keyrail.ServerError) as caught:
            add()
        assert "Create the series first" in caught.value.__notes__[-1]
    assert not db.exists("t")
    assert db.timeseries.add("t", None, 1, retention=0.0001) > 10**12
    db.timeseries.incrby("u", 1, retention=5)
    assert [db.timeseries.info(key).retention for key in "tu"] == [0.001, 5]
    with (
        pytest.raises(keyrail.ArgumentError, match="option name"),
        keyrail.connect("memory://") as unscoped_db,
    ):
        unscoped_db.timeseries.add("retention", 0, 1, retention=5)


@pytest.mark.parametrize(
    "build",
    [
        *(
            lambda retention=retention: series.create("t", retention=retention)
            for retention in (0, None, -1, math.inf)
        ),
        lambda: series.alter("t", retention=0),
        lambda: series.add("t", 1.5, 1),
        lambda: series.add("t", datetime(2020, 1, 1), 1),
        lambda: series.add("t", 1, math.nan),
        lambda: series.delete("t", None, None),
        lambda: ranges.range("t", aggregation="avg"),
        lambda: ranges.mget({}),
        lambda: ranges.mget("a=b"),
        lambda: ranges.mget({"a": ""}),
        lambda: ranges.mget({"__keyrail_namespace__": "other:"}),
    ],
)
def test_invalid_timeseries_arguments_raise_argument_error(build):
    with pytest.raises(keyrail.ArgumentError):
        build()


@given(name=TEXT, value=TEXT, other_value=TEXT)
@example(name="a", value="(a,b)", other_value="a")
@example(name="a", value="%41", other_value="A")
@example(name="a", value=" a", other_value="a")
@example(name="ignore", value="ignore", other_value="%69gnore")
def test_any_label_matches_itself_and_nothing_else(create_client, name, value, other_value):
    db = create_client()
    db.delete("target", "other")
    db.timeseries.add("target", 1, 1, retention=9, labels={name: value, "all": "yes"})
    db.timeseries.create("other", retention=9, labels={name: other_value, "all": "yes"})
    results = db.timeseries.mrange({name: value})
    assert results.keys() == ({"target", "other"} if other_value == value else {"target"})
    assert results["target"].labels == {name: value, "all": "yes"}
    excluded_results = db.timeseries.mget({"all": "yes"}, exclude={name: value})
    assert excluded_results.keys() == {"target", "other"} - results.keys()


def test_label_queries_are_isolated_by_namespace(create_client):
    suffixes = ["", ":eu", "2", ",x", ":(a)", "*"]
    for namespace_index, suffix in enumerate(suffixes):
        create_client(suffix).timeseries.add(
            "t", 1, namespace_index, retention=9, labels={"a": "b"}
        )
    for namespace_index, suffix in enumerate(suffixes):
        timeseries = create_client(suffix).timeseries
        assert timeseries.mget({"a": "b"}) == {"t": Series({"a": "b"}, (1, namespace_index))}
        assert timeseries.mrange({"a": "b"}) == {"t": Series({"a": "b"}, [(1, namespace_index)])}


def test_a_series_renamed_out_of_the_namespace_is_not_returned(create_client):
    create_client(":eu").timeseries.create("t", retention=9, labels={"a": "b"})
    create_client().rename("eu:t", "elsewhere")
    assert create_client(":eu").timeseries.mget({"a": "b"}) == {}


def test_allow_prefixes_applies_to_label_queries_and_rules(create_client, namespace):
    timeseries = create_client().timeseries
    restricted_timeseries = create_client(allow_prefixes=f"{namespace}:open:").timeseries
    for key in ("open:t", "secret"):
        timeseries.create(key, retention=9, labels={"a": "b"})
    with pytest.raises(keyrail.PolicyError):
        restricted_timeseries.createrule("open:t", "secret", "avg", 1)
    timeseries.createrule("open:t", "secret", "avg", 1)
    assert (
        restricted_timeseries.mget({"a": "b"}).keys()
        == restricted_timeseries.mrange({"a": "b"}).keys()
        == {"open:t"}
    )
    assert restricted_timeseries.info("open:t").rules == []
