import sys

import pytest

from soak import expiry, memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


@pytest.mark.parametrize("store", memory.STORES)
def test_mixed_workload_with_short_ttls_causes_no_errors_or_evictions(store):
    result = expiry.measure_expiry("mixed", store, seconds=1)
    assert result.commands_per_second > 0
    assert (result.error_count, result.lost_key_count) == (0, 0)


@pytest.mark.parametrize(
    "field", ["peak_lifetime_ms", "error_count", "lost_key_count", "peak_rss", "ping_p99_ms"]
)
def test_expiry_result_reports_one_violation_per_exceeded_bound(field):
    result = expiry.ExpiryResult(1000, 5100, 0, 110, 0, 0, 50_000_000, 2.0)
    assert not list(result.find_violations())
    assert len(list(result._replace(**{field: 10**9}).find_violations())) == 1


def test_measured_used_memory_is_near_limit_and_below_peak_rss():
    usage = memory.measure_usage("long strings", "memory")
    assert 0.9 * memory.MAX_MEMORY < usage.used_memory < usage.peak_rss
