"""Scheduling of the pg_cron expiry job, and the gateway's reporting of its status."""

import contextlib
import re

import pytest

from harness import postgres, programs
from harness.calling import wait_until
from harness.postgres import TIMEOUT_SECONDS, connect_when_ready, get_info

CONNECTION_WARNING = re.compile(
    "WARNING the pg_cron job .* failed.*: connection failed.*cron.use_background_workers"
)


@contextlib.contextmanager
def start_cluster_with_cron():
    build = postgres.BUILDS[0]
    if not list(programs.get_install_directory(build).parent.glob("lib/**/pg_cron.so")):
        raise programs.MissingExecutableError(
            "pg_cron was not found: install Debian's postgresql-15-cron"
        )
    settings = {"cron.database_name": postgres.ROLE, "cron.host": postgres.HOST}
    with postgres.PostgresCluster(build, shared_preload_libraries="pg_cron", **settings) as cluster:
        cluster.run_sql("create extension pg_cron", role="postgres")
        yield cluster


@pytest.fixture(scope="module")
def cron_cluster():
    with start_cluster_with_cron() as cluster:
        yield cluster


def test_job_is_scheduled_once_when_the_role_may_use_pg_cron(cron_cluster):
    with postgres.create_gateway(cron_cluster.url) as gateway:
        connect_when_ready(gateway)
        assert (
            "could not schedule its pg_cron job: permission denied" in gateway.log_file.read_text()
        )
        assert get_info(gateway)["keyrail_cron_job"] == "not_scheduled"
        cron_cluster.run_sql(f"grant usage on schema cron to {postgres.ROLE}", role="postgres")
        for _ in range(2):
            gateway.process.terminate()
            gateway.process.wait()
            gateway.start()
            connect_when_ready(gateway)
    jobs = "select jobid, schedule, command from cron.job where jobname = 'keyrail redis'"
    [(job, schedule, command)] = cron_cluster.run_sql(jobs)
    assert schedule == "* * * * *"

    cron_cluster.run_sql(
        f"insert into cron.job_run_details (jobid, username, start_time) select id, 'app', "
        f"now() - interval '2 days' from unnest(array[{job}, 0]) id",
        role="postgres",
    )
    cron_cluster.run_sql(command)
    old_runs = "select jobid from cron.job_run_details where start_time < now() - interval '1 day'"
    assert cron_cluster.run_sql(old_runs) == [(0,)]
    cron_cluster.run_sql("drop schema redis cascade")
    cron_cluster.run_sql(command)
    assert cron_cluster.run_sql(jobs) == []


@pytest.mark.lanes
@pytest.mark.timeout(180)
def test_job_deletes_expired_keys_without_a_gateway(cron_cluster):
    cron_cluster.run_sql(f"grant usage on schema cron to {postgres.ROLE}", role="postgres")
    with postgres.create_gateway(cron_cluster.url, "--schema=swept") as gateway:
        connect_when_ready(gateway)("SET k x EX 2")
    assert cron_cluster.run_sql("select count(*) from swept.stored_keys") == [(1,)]
    wait_until(
        lambda: cron_cluster.run_sql("select count(*) from swept.stored_keys") == [(0,)], 150
    )


def test_failed_run_is_reported_and_its_history_is_bounded(cron_cluster):
    cron_cluster.run_sql(f"grant usage on schema cron to {postgres.ROLE}", role="postgres")
    [(job_id,)] = cron_cluster.run_sql(
        "select cron.schedule('keyrail failing', '0 0 1 1 *', 'select')"
    )
    cron_cluster.run_sql(
        "insert into cron.job_run_details (jobid, username, status, return_message) "
        f"select {job_id}, 'app', 'failed', 'connection failed' from generate_series(1, 2000)",
        role="postgres",
    )
    with postgres.create_gateway(cron_cluster.url, "--schema=failing") as gateway:
        wait_until(lambda: CONNECTION_WARNING.search(gateway.log_file.read_text()), TIMEOUT_SECONDS)
        run_count = f"select count(*) from cron.job_run_details where jobid = {job_id}"
        wait_until(lambda: cron_cluster.run_sql(run_count)[0][0] < 1500, TIMEOUT_SECONDS)


@pytest.mark.lanes
@pytest.mark.timeout(240)
def test_job_that_cannot_log_in_is_reported():
    with start_cluster_with_cron() as cluster:
        cluster.run_sql(f"grant usage on schema cron to {postgres.ROLE}", role="postgres")
        cluster.run_sql(f"alter role {postgres.ROLE} password 'secret'", role="postgres")
        hba_file = cluster.directory / "data" / "pg_hba.conf"
        hba_file.write_text(f"host all {postgres.ROLE} all scram-sha-256\nhost all all all trust\n")
        cluster.run_sql("select pg_reload_conf()", role="postgres")
        with postgres.create_gateway(cluster.build_url(f"{postgres.ROLE}:secret")) as gateway:
            wait_until(lambda: get_info(gateway).get("keyrail_cron_job") == "failed", 200)
            assert CONNECTION_WARNING.search(gateway.log_file.read_text())
