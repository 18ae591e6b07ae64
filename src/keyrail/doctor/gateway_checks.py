"""Check the PostgreSQL behind a gateway, from the `keyrail_*` fields of the gateway's INFO."""

from collections.abc import Iterator, Mapping

from keyrail.doctor.report import Check

_SYNCHRONOUS_REPLICATION_FIX = (
    "set synchronous_standby_names, with synchronous_commit at on or remote_apply"
)


def check_postgresql(fields: Mapping[str, str]) -> Iterator[Check]:
    """Yield the checks of an owner's PostgreSQL. `fields` are those of its INFO."""
    if "keyrail_pg_autovacuum" not in fields:
        detail = "the gateway has not read PostgreSQL's settings, or is older than this check"
        yield Check("postgresql", "not_checked", detail)
        return
    yield _check_durability(fields)
    yield _check_replication(fields)
    yield _check_autovacuum(fields)
    yield _check_transport(fields)
    if (job_status := fields.get("keyrail_cron_job")) in ("failed", "not_scheduled"):
        detail = (
            f"the pg_cron job's status is {job_status}, so expired keys are deleted only while a "
            "gateway runs"
        )
        yield Check("postgresql-cron", "finding", detail, "see the warning in the gateway's log")


def _check_durability(fields: Mapping[str, str]) -> Check:
    names = [name for name in ("fsync", "full_page_writes") if fields[f"keyrail_pg_{name}"] != "on"]
    if not names:
        return Check("postgresql-durability", "ok", "fsync and full_page_writes are on")
    settings = " and ".join(names)
    detail = f"PostgreSQL has {settings} off, so a power failure can lose or corrupt stored data"
    return Check("postgresql-durability", "finding", detail, f"turn {settings} on")


def _check_replication(fields: Mapping[str, str]) -> Check:
    name, replica_count = "postgresql-replication", fields.get("keyrail_pg_replicas")
    has_standby_names = fields["keyrail_pg_synchronous_replication"] == "on"
    if fields.get("keyrail_unlogged") == "1":
        return Check(name, "ok", "unlogged tables are not replicated, so a failover empties them")
    if has_standby_names and fields["keyrail_pg_synchronous_commit"] != "local":
        return Check(name, "ok", "each commit waits for a synchronous replica")
    if has_standby_names:
        detail = "synchronous_commit is local, so a PostgreSQL failover can lose recent writes"
        return Check(name, "finding", detail, _SYNCHRONOUS_REPLICATION_FIX)
    if replica_count is None:
        return Check(name, "not_checked", "the gateway's role may not read pg_stat_replication")
    if replica_count == "0":
        return Check(name, "ok", "PostgreSQL has no streaming replica to fail over to")
    detail = "replication is asynchronous, so a PostgreSQL failover can lose recent writes"
    return Check(name, "finding", detail, _SYNCHRONOUS_REPLICATION_FIX)


def _check_autovacuum(fields: Mapping[str, str]) -> Check:
    if fields["keyrail_pg_autovacuum"] == "on":
        return Check("postgresql-autovacuum", "ok", "autovacuum is on")
    detail = "autovacuum is off for the gateway's tables, so they grow and commits slow down"
    fix = "turn on autovacuum and track_counts, and reset the tables' autovacuum_enabled"
    return Check("postgresql-autovacuum", "finding", detail, fix)


def _check_transport(fields: Mapping[str, str]) -> Check:
    transport = fields["keyrail_pg_transport"]
    if transport == "plaintext":
        detail = "the gateway reaches PostgreSQL over the network without TLS"
        return Check("postgresql-tls", "finding", detail, "add sslmode=verify-full to --store")
    description = "local" if transport == "local" else "encrypted"
    return Check("postgresql-tls", "ok", f"the gateway's connection to PostgreSQL is {description}")
