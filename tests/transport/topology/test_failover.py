"""Failovers under 200 writes per second from each client type, with every outcome verified."""

import contextlib
import time

import pytest

from harness.calling import wait_until
from harness.deployments.base import STABILIZE_TIMEOUT_SECONDS, suspend_servers
from harness.deployments.sentinel import SentinelDeployment
from harness.lanes import list_matrix_entries
from harness.write_recorder import WriteRecorder

MIN_REPLICAS = ("--min-replicas-to-write", "1", "--min-replicas-max-lag", "1")
with_and_without_min_replicas = pytest.mark.parametrize(
    "options", [(), MIN_REPLICAS], ids=["defaults", "min-replicas"]
)
pytestmark = [pytest.mark.topologies, pytest.mark.timeout(300)]


class Writers(contextlib.ExitStack):
    """A blocking and an asyncio WriteRecorder whose keys share one primary."""

    def __init__(self, deployment, client_types=("blocking", "asyncio"), **options):
        super().__init__()
        self._deployment = deployment
        self.recorders = [
            self.enter_context(
                WriteRecorder(deployment.url, f"{{k}}{client_type}", client_type, **options)
            )
            for client_type in client_types
        ]

    def wait_for_writes(self):
        for recorder in self.recorders:
            recorder.wait_for_writes()

    def get_reports(self):
        primary = self._deployment.get_primary("k")
        stored_tokens = [
            self._deployment.send_command(primary, "LRANGE", recorder.key, 0, -1)
            for recorder in self.recorders
        ]
        return [
            recorder.verify_outcomes(tokens)
            for recorder, tokens in zip(self.recorders, stored_tokens, strict=True)
        ]

    def assert_outcomes_are_accurate(self, max_errors=None):
        for recorder, report in zip(self.recorders, self.get_reports(), strict=True):
            print(report.acknowledged, "acknowledged;", len(report.lost), "lost;", recorder.reasons)
            assert (report.lost, report.duplicated, report.phantom) == ([], [], [])
            if max_errors:
                assert report.errors["unknown"] + report.errors["not_run"] < max_errors


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel"))
def test_forced_failover_loses_no_acknowledged_write(matrix_entry):
    with matrix_entry.deploy(short_timers=False) as deployment:
        with Writers(deployment, timeout=10) as writers:
            deployment.promote(leader=1)
            writers.wait_for_writes()
        writers.assert_outcomes_are_accurate(max_errors=50)


@pytest.mark.lanes
def test_coordinated_failover_loses_no_acknowledged_write():
    with SentinelDeployment(build="valkey-9.1") as deployment:
        with Writers(deployment, timeout=10) as writers:
            deployment.promote("COORDINATED")
            writers.wait_for_writes()
        writers.assert_outcomes_are_accurate(max_errors=50)


def test_timed_out_writes_do_not_block_later_writes():
    """With one suspended sentinel, a replica count takes longer than the gap between timeouts."""
    with SentinelDeployment() as deployment:
        primary = deployment.primary
        with (
            suspend_servers(deployment.sentinels[2]),
            Writers(deployment, ["asyncio"], timeout=1) as writers,
        ):
            with suspend_servers(primary):
                wait_until(lambda: writers.recorders[0].reasons.total() > 50)
            writers.wait_for_writes()
        writers.assert_outcomes_are_accurate()
        reasons = writers.recorders[0].reasons
        assert sum(reasons[reason] for reason in reasons if "being counted" in reason) < 50


@pytest.mark.lanes
@with_and_without_min_replicas
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel"))
def test_three_failovers_with_default_timers_lose_no_acknowledged_write(
    matrix_entry, replicas, options
):
    with matrix_entry.deploy(*options, replicas=replicas, short_timers=False) as deployment:
        # Longer than a promotion on a busy machine, and shorter than the former primary's demotion.
        with Writers(deployment, timeout=5) as writers:
            for leader in range(3):
                deployment.promote(leader=leader)
                deployment.wait_until_stable()
                writers.wait_for_writes()
        writers.assert_outcomes_are_accurate(max_errors=50)


@pytest.mark.lanes
@with_and_without_min_replicas
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel", "cluster"))
def test_killed_primary_loses_no_acknowledged_write(matrix_entry, replicas, options):
    with matrix_entry.deploy(*options, replicas=replicas) as deployment:
        with Writers(deployment) as writers:
            former_primary = deployment.get_primary("k")
            former_primary.kill()
            wait_until(
                lambda: deployment.get_primary("k") is not former_primary, STABILIZE_TIMEOUT_SECONDS
            )
            former_primary.start()
            deployment.wait_until_stable()
            writers.wait_for_writes()
        writers.assert_outcomes_are_accurate()


@pytest.mark.lanes
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel", "cluster"))
def test_primary_that_resumes_after_failover_loses_no_acknowledged_write(matrix_entry):
    with matrix_entry.deploy() as deployment:
        with Writers(deployment) as writers:
            with suspend_servers(deployment.get_primary("k")):
                time.sleep(0.1)  # let replies that were already sent arrive
                writers.wait_for_writes()
            deployment.wait_until_stable()
            writers.wait_for_writes()
        writers.assert_outcomes_are_accurate()


@pytest.mark.parametrize("matrix_entry", list_matrix_entries("cluster"))
def test_each_cluster_failover_mode_loses_no_acknowledged_write(matrix_entry):
    with matrix_entry.deploy() as cluster:
        with Writers(cluster, timeout=10) as writers:
            for failover_options in ([], ["FORCE"], ["TAKEOVER"]):
                cluster.promote("k", *failover_options)
                cluster.wait_until_stable()
                writers.wait_for_writes()
        writers.assert_outcomes_are_accurate()


@pytest.mark.lanes
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("cluster"))
def test_back_to_back_takeovers_lose_no_acknowledged_write(matrix_entry):
    with matrix_entry.deploy() as cluster:
        with Writers(cluster, timeout=10) as writers:
            for _ in range(8):
                cluster.promote("k", "TAKEOVER")
                cluster.wait_until_stable()
        writers.assert_outcomes_are_accurate()


@pytest.mark.lanes
@pytest.mark.parametrize("matrix_entry", list_matrix_entries("sentinel"))
def test_unconfirmed_loss_stays_within_the_lag_window(matrix_entry):
    with matrix_entry.deploy(*MIN_REPLICAS, short_timers=False) as deployment:
        with Writers(deployment, confirm_writes=False) as writers:
            deployment.promote()
            deployment.wait_until_stable()
            writers.wait_for_writes()
        for recorder, report in zip(writers.recorders, writers.get_reports(), strict=True):
            print(len(report.lost), "lost of", report.acknowledged)
            assert (report.duplicated, report.phantom) == ([], [])
            timestamps = [recorder.sent_at[token] for token in report.lost] or [0]
            assert max(timestamps) - min(timestamps) <= 2  # the lag is counted in whole seconds
