import os
import sys

import pytest

from soak import faults, growth, resources
from soak.audit import TokenAudit
from soak.environment import STORES
from soak.limits import LIMITS, check_limit
from soak.memory_cap import run_with_memory_limit
from soak.records import OK, Write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


def test_round_of_faults_produces_findings_only_in_the_negative_control():
    environments, undetected_categories = faults.soak_all_stores(seconds=0)
    assert [environment.findings for environment in environments] == [[]] * len(STORES)
    assert undetected_categories == set()
    for environment in environments:
        assert environment.audit.count_outcomes()[OK] > 20
        assert {"kill -9", "reply disconnects", "forks", "cache miss"} <= environment.events.keys()


@pytest.mark.parametrize(
    ("outcomes", "stored_tokens", "delivered_tokens", "expected_categories"),
    [
        ([OK, "ran"], "ab", "a", []),
        (["unknown", "unknown"], "", "", []),
        (["not_run", "not_run"], "", "", []),
        ([OK, "ran"], "", "", ["acknowledged, but lost"] * 2),
        (["unknown", "unknown"], "", "a", ["acknowledged, but lost"]),
        (["not_run", OK], "ab", "", ["not_run, but present"]),
        (["unknown", "unknown"], "a", "", ["partial transaction"]),
        (["unknown", "unknown"], "aab", "", ["applied twice"]),
        ([OK, OK], "ab", "aa", ["delivered twice"]),
        ([OK, OK], "abc", "", ["no outcome"]),
    ],
)
def test_audit_reports_each_category_of_violation(
    outcomes, stored_tokens, delivered_tokens, expected_categories
):
    audit = TokenAudit()
    audit.writes.append(Write(["a", "b"], outcomes, is_atomic=True, started_at=1, ended_at=2))
    audit.stored_tokens.update(stored_tokens)
    audit.delivered_tokens.update(delivered_tokens)
    assert [finding.category for finding in audit.find_violations()] == expected_categories


def test_volatile_store_may_lose_writes_only_around_its_restart():
    audit = TokenAudit()
    audit.loss_windows.append((10, 11))
    audit.writes += [
        Write([str(started_at)], [OK], False, started_at, started_at + 1)
        for started_at in (8, 9.5, 10.5, 12)
    ]
    assert [finding.detail for finding in audit.find_violations()] == ["8", "12"]


def test_descriptor_leak_is_detected():
    samples, descriptors = [], []
    for _ in range(resources.MIN_SAMPLE_COUNT):
        descriptors.append(os.open(os.devnull, os.O_RDONLY))
        samples.append(resources.read_usage(os.getpid()))
    for descriptor in descriptors:
        os.close(descriptor)
    assert any("descriptors rose" in leak.detail for leak in resources.find_leaks("this", samples))
    assert not list(resources.find_leaks("this", samples[:1] * len(samples)))


def test_limit_check_fails_when_size_above_limit_is_accepted():
    limit = LIMITS["Cache tags"]
    run_with_memory_limit(limit.cap_mib, check_limit, limit.name)
    with pytest.raises(AssertionError, match="was accepted"):
        limit._replace(above=limit.below).check_below_and_above_limit()


def test_allocation_above_the_memory_cap_fails():
    with pytest.raises(MemoryError):
        run_with_memory_limit(64, bytearray, 128 << 20)


def test_superlinear_growth_is_rejected():
    cost = growth.measure_cost("Commands in a batch", 2000)
    assert cost.seconds > 0
    assert growth.Cost(1, 10).is_linear_to(growth.Cost(11, 100))
    assert not growth.Cost(1, 10).is_linear_to(growth.Cost(50, 100))
    assert not growth.Cost(1, 10).is_linear_to(growth.Cost(11, 500))
