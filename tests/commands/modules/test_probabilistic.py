import math

import pytest

import keyrail
from keyrail.commands.probabilistic import bloom, count_min, cuckoo, t_digest, top_k
from keyrail.extensions import CountMinInfo, TopKInfo, TopKItem


def test_bloom_operations_return_expected_results(get_group):
    bloom = get_group("bloom")
    assert bloom.reserve("b", 0.001, 100) is True
    assert bloom.add("b", "x") is True
    assert bloom.add("b", "x") is False
    assert bloom.exists("b", "x") is True
    assert bloom.exists("none", "x") is False
    assert repr(bloom.madd("b", "x", "y")) == repr(bloom.mexists("b", "z", "y")) == "[False, True]"
    assert [bloom.madd("b"), bloom.mexists("b"), bloom.card("b")] == [[], [], 2]
    info = bloom.info("b")
    assert (info.capacity, info.estimated_items, info.filters) == (100, 2, 1)
    bloom.reserve("small", 0.001, 2, expansion=0)
    with pytest.raises(keyrail.ServerError, match="full") as caught:
        bloom.madd("small", "a", "b", "c")
    assert caught.value.outcome == "ran"


def test_cuckoo_operations_return_expected_results(get_group):
    cuckoo = get_group("cuckoo")
    assert cuckoo.reserve("c", 1000) is True
    add_results = [cuckoo.add("c", "x"), cuckoo.addnx("c", "x"), cuckoo.addnx("c", "y")]
    assert add_results == [True, False, True]
    assert cuckoo.insert("c", "x", "z") == [True, True]
    assert cuckoo.insertnx("c", "x", "w") == cuckoo.mexists("c", "q", "w") == [False, True]
    assert [cuckoo.count("c", "x"), cuckoo.delete("c", "y")] == [2, True]
    assert [cuckoo.exists("c", "y"), cuckoo.exists("c", "x")] == [False, True]
    assert (cuckoo.info("c").items, cuckoo.info("c").deleted) == (4, 1)
    cuckoo.reserve("small", 4, expansion=0)
    assert False in cuckoo.insert("small", *range(20))
    with pytest.raises(keyrail.ServerError, match="full"):
        cuckoo.insertnx("small", *range(20, 40))


def test_count_min_operations_return_expected_results(get_group):
    sketch = get_group("count_min")
    assert [sketch.initbydim("a", 200, 4), sketch.initbyprob("b", 0.01, 0.1)] == [True, True]
    assert sketch.incrby("a", {"x": 2, "y": 5}) == [2, 5]
    assert sketch.merge("b", ["a", "a"]) is True
    assert sketch.query("b", "y", "z") == [10, 0]
    assert sketch.info("b") == CountMinInfo(width=200, depth=4, total=14)
    with pytest.raises(keyrail.ServerError, match="overflow"):
        sketch.incrby("a", {"x": 2**32 - 1})


def test_top_k_operations_return_expected_results(get_group):
    top_k_group, key = get_group("top_k"), keyrail.typed("t", int)
    assert top_k_group.reserve(key, 2, width=100) is True
    assert top_k_group.add(key, 1, 2, 2) == [None] * 3
    assert top_k_group.incrby(key, {3: 10}) == [1]
    assert top_k_group.query(key, 1, 3) == [False, True]
    assert top_k_group.list(key) == [
        TopKItem(3, estimated_count=10),
        TopKItem(2, estimated_count=2),
    ]
    assert top_k_group.info(key) == TopKInfo(2, 100, 7, pytest.approx(0.9))


def test_t_digest_operations_return_expected_results(get_group):
    digest = get_group("t_digest")
    assert digest.create("d", compression=200) is True
    assert [digest.min("d"), *digest.quantile("d", 0.5), *digest.rank("d", 1)] == [None] * 3
    assert digest.add("d", 1, 2, 3, 4, 5.5) is True
    assert [digest.min("d"), digest.max("d"), digest.trimmed_mean("d", 0.2, 0.8)] == [1, 5.5, 3]
    assert [digest.quantile("d", 0.5), digest.cdf("d", 0, 9)] == [[3], [0, 1]]
    assert [digest.rank("d", 0, 4.5), digest.revrank("d", 4.5)] == [[-1, 4], [1]]
    assert [digest.byrank("d", 0, 9), digest.byrevrank("d", 0)] == [[1, math.inf], [5.5]]
    assert [digest.merge("e", ["d"]), digest.merge("e", ["d"])] == [True, True]
    assert digest.info("e").observations == 10
    digest.merge("e", ["d"], override=True)
    assert digest.reset("d") is True
    assert (digest.info("e").observations, digest.info("d").observations) == (5, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: bloom.reserve("k", 1e-9, 2**32 - 1),
        lambda: bloom.reserve("k", 100, 0.01),
        lambda: cuckoo.reserve("k", 2**31),
        lambda: count_min.initbydim("k", 2**20, 2**20),
        lambda: count_min.initbyprob("k", 1e-12, 0.01),
        lambda: count_min.incrby("k", {"x": -1}),
        lambda: top_k.reserve("k", 10, width=2**30),
        lambda: t_digest.add("k", math.nan),
    ],
)
def test_unsafe_sizes_and_numbers_raise_argument_error(build):
    with pytest.raises(keyrail.ArgumentError):
        build()
