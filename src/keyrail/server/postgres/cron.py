"""Schedule and monitor the pg_cron job that deletes expired keys while no gateway runs."""

import contextlib
import logging
import threading
import time

from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.threads import start_daemon_thread

_CHECK_DELAY_SECONDS = 5  # after the start of each minute, when pg_cron runs the job

# pg_cron never deletes the row of a run, nor a job whose schema has been dropped.
_JOB_COMMAND = """do $$ begin
    delete from cron.job_run_details where start_time < now() - interval '1 day'
        and jobid in (select jobid from cron.job where jobname = {name});
    if to_regnamespace('{schema}') is null then
        perform cron.unschedule({name});
    else
        call {schema}.delete_expired_keys();
    end if;
end $$"""
# A run that could not connect has no start_time, so one day of runs is counted instead.
_DELETE_OLD_RUNS = """delete from cron.job_run_details where runid in (
    select runid from cron.job_run_details join cron.job using (jobid)
    where jobname = {name} order by runid desc offset 24 * 60)"""
_SELECT_LAST_RUN = """select concat(status, ' ', split_part(return_message, chr(10), 1))
    from cron.job_run_details join cron.job using (jobid)
    where jobname = {name} and status in ('succeeded', 'failed') order by runid desc limit 1"""
_CONNECTION_ADVICE = (
    ". pg_cron logs in as the gateway's role, without its password: set "
    "cron.use_background_workers = on, or add the password to the .pgpass file of the account "
    "that runs PostgreSQL"
)
_log = logging.getLogger("keyrail.server")


class ExpiryJob:
    """The owner's handle on the pg_cron job, for one epoch. A job failure never ends the epoch."""

    def __init__(self, config: PostgresConfig) -> None:
        self.status = "not_installed"
        """For INFO: "not_installed", "not_scheduled", "scheduled", or the last run's result."""
        self._config = config
        self._name = f"'keyrail {config.schema}'"
        self._stopped = threading.Event()

    def start(self, connection: PostgresConnection) -> None:
        """Schedule and monitor the job if pg_cron is installed.

        Raise StoreUnavailableError only if `connection` fails.
        """
        if not connection.execute("select 1 from pg_extension where extname = 'pg_cron'"):
            return
        try:
            self._run_sql(f"select cron.schedule({{name}}, '* * * * *', $job${_JOB_COMMAND}$job$)")
        except StoreUnavailableError as error:
            self.status = "not_scheduled"
            _log.warning("keyrail could not schedule its pg_cron job: %s", error)
        else:
            self.status = "scheduled"
            start_daemon_thread(self._monitor_runs)

    def stop(self) -> None:
        self._stopped.set()

    def _run_sql(self, statements: str) -> str | None:
        with PostgresConnection(self._config, "cron") as connection:  # an error breaks it
            return connection.execute(statements.replace("{name}", self._name))

    def _monitor_runs(self) -> None:
        while not self._stopped.is_set():
            with contextlib.suppress(
                StoreUnavailableError
            ):  # the lease's connection reports an outage
                self._check_last_run()
            self._stopped.wait(60 - (time.time() - _CHECK_DELAY_SECONDS) % 60)

    def _check_last_run(self) -> None:
        status, _, message = (self._run_sql(_SELECT_LAST_RUN) or "scheduled").partition(" ")
        if status == "failed" and self.status != "failed":
            advice = _CONNECTION_ADVICE if "connection failed" in message else ""
            _log.warning(
                "the pg_cron job %s failed, so expired keys are deleted only while a gateway "
                "runs: %s%s",
                self._name,
                message,
                advice,
            )
        elif status == "succeeded" and self.status == "failed":
            _log.info("the pg_cron job %s succeeded after an earlier failure", self._name)
        self.status = status
        if status == "failed":  # then the job cannot delete its own history
            self._run_sql(_DELETE_OLD_RUNS)
