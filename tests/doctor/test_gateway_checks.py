"""`keyrail doctor` on keyrail's own server: its snapshots, or the settings of its PostgreSQL."""

import shutil

import pytest

import keyrail
from harness import postgres, servers
from harness.calling import wait_until
from keyrail.doctor import examine
from keyrail.doctor.gateway_checks import check_postgresql
from keyrail.server.postgres import settings_monitor
from keyrail.server.postgres.config import PostgresConfig

HEALTHY_FIELDS = {
    "keyrail_pg_fsync": "on",
    "keyrail_pg_full_page_writes": "on",
    "keyrail_pg_synchronous_commit": "on",
    "keyrail_pg_synchronous_replication": "on",
    "keyrail_pg_replicas": "1",
    "keyrail_pg_autovacuum": "on",
    "keyrail_pg_transport": "tls",
    "keyrail_cron_job": "succeeded",
}


@pytest.mark.parametrize(
    ("changes", "expected_findings"),
    [
        ({}, []),
        ({"pg_full_page_writes": "off"}, ["postgresql-durability"]),
        ({"pg_synchronous_replication": "off"}, ["postgresql-replication"]),
        ({"pg_synchronous_replication": "off", "pg_replicas": "0"}, []),
        ({"pg_synchronous_replication": "off", "unlogged": "1"}, []),
        ({"pg_synchronous_commit": "local"}, ["postgresql-replication"]),
        ({"pg_autovacuum": "off"}, ["postgresql-autovacuum"]),
        ({"pg_transport": "plaintext"}, ["postgresql-tls"]),
        ({"cron_job": "failed"}, ["postgresql-cron"]),
    ],
)
def test_each_unsafe_setting_is_a_finding_with_a_fix(changes, expected_findings):
    fields = HEALTHY_FIELDS | {f"keyrail_{name}": value for name, value in changes.items()}
    findings = [check for check in check_postgresql(fields) if check.status == "finding"]
    assert [finding.name for finding in findings] == expected_findings
    assert all(finding.fix for finding in findings)


def test_settings_that_the_gateway_does_not_report_are_not_checked():
    assert [check.status for check in check_postgresql({})] == ["not_checked"]


def test_doctor_reads_the_settings_through_the_owner_and_names_a_standby(postgresql, monkeypatch):
    cluster, schema = postgresql(postgres.BUILDS[0]), postgres.generate_schema_name()
    with postgres.create_gateway(cluster.url, "--schema", schema) as owner:
        wait_until(lambda: "keyrail_pg_replicas" in postgres.get_info(owner), 60)
        report = examine(owner.url, timeout=10)
        details = {check.name: check.detail for check in report.findings}
        assert details.keys() == {"default-user", "account", "postgresql-durability"}
        assert "fsync off" in details["postgresql-durability"]  # as in every test cluster
        passed_names = {check.name for check in report.passed}
        assert {"postgresql-replication", "postgresql-autovacuum", "postgresql-tls"} <= passed_names

        with postgres.create_gateway(cluster.url, "--schema", schema) as standby:
            wait_until(lambda: postgres.get_info(standby).get("keyrail_role") == "standby", 60)
            with pytest.raises(keyrail.Error, match="is a standby"):
                examine(standby.url, timeout=1)

    monkeypatch.setattr(settings_monitor, "REFRESH_INTERVAL_SECONDS", 0.05)
    monitor = settings_monitor.SettingsMonitor(PostgresConfig(cluster.url, schema))
    with monitor:
        wait_until(lambda: monitor.info_fields.get("keyrail_pg_autovacuum") == "on", 60)
        cluster.run_sql(f"alter table {schema}.stored_keys set (autovacuum_enabled = false)")
        wait_until(lambda: monitor.info_fields.get("keyrail_pg_autovacuum") == "off", 60)


def test_failed_snapshot_is_a_finding(tmp_path):
    directory = tmp_path / "snapshots"
    directory.mkdir()
    with servers.create_keyrail_server("--snapshot", str(directory / "dump.rdb")) as server:
        [check] = [
            check for check in examine(server.url, timeout=30).passed if check.name == "store"
        ]
        assert "since the snapshot" in check.detail
        shutil.rmtree(directory)
        assert postgres.send_command(server, "SAVE").marker == "-"
        assert "store" in {check.name for check in examine(server.url, timeout=30).findings}
