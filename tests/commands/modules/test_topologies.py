"""Each module's command family on each topology that the support matrix claims for it."""

import os
from unittest import mock

import pytest

import keyrail
from harness import modules, programs
from harness.lanes import MatrixEntry
from keyrail.extensions import HashIndex, TagField

pytestmark = [
    pytest.mark.lanes,
    pytest.mark.skipif(bool(modules.URL), reason="KEYRAIL_MODULES_URL names the server"),
]


def check_json(db, key):
    db.json.set(key, "$", {"count": 1})
    assert db.json.get(key) == {"count": 1}


def check_search(db, key):
    index = HashIndex(key, f"{key}:", [TagField("tag")])
    db.search.create(index)
    db.hset(f"{key}:1", "tag", "new")
    assert db.search.count(index) == 1


def check_timeseries(db, key):
    db.timeseries.add(key, 1, 2, retention=9)
    assert db.timeseries.range(key) == [(1, 2)]


def check_bloom(db, key):
    db.bloom.add(key, "item")
    assert db.bloom.exists(key, "item")


def check_cuckoo(db, key):
    db.cuckoo.add(key, "item")
    assert db.cuckoo.count(key, "item") == 1


def check_count_min(db, key):
    db.count_min.initbydim(key, 200, 4)
    assert db.count_min.incrby(key, {"item": 2}) == db.count_min.query(key, "item") == [2]


def check_top_k(db, key):
    db.top_k.reserve(key, 2)
    db.top_k.add(key, "item")
    assert db.top_k.query(key, "item") == [True]


def check_t_digest(db, key):
    db.t_digest.create(key)
    db.t_digest.add(key, 3, 5)
    assert db.t_digest.min(key) == 3


CHECKS = {
    name.removeprefix("check_"): check
    for name, check in globals().copy().items()
    if name.startswith("check_")
}
TOPOLOGIES = ["standalone", "sentinel", "cluster"]


@pytest.fixture(scope="module")
def db(request):
    with (
        mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(modules.get_module_directory())),
        MatrixEntry(request.param, programs.REFERENCE_BUILD).deploy(
            *modules.get_load_options()
        ) as deployment,
        keyrail.connect(deployment.url, namespace="shop", timeout=10) as db,
    ):
        yield db


@pytest.mark.parametrize(
    ("db", "family"),
    [
        pytest.param(topology, family, id=f"{topology}-{programs.REFERENCE_BUILD}-{family}")
        for topology in TOPOLOGIES
        for family in CHECKS
        if (topology, family) != ("cluster", "search")  # refused there
    ],
    indirect=["db"],
    scope="module",
)
def test_module_commands_return_expected_results_on_each_topology(db, family):
    for index in range(6):  # enough keys to reach several primaries
        CHECKS[family](db, f"{family}{index}")
