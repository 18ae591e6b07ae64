"""Create the schema, and migrate it to this release's format.

formats/N/ contains the SQL that migrates format N - 1 to format N. A new schema is created by
running every migration, so each test exercises that path. A released format never changes.
"""

from importlib import resources

from keyrail.server.postgres.config import StoreConfigError
from keyrail.server.postgres.connection import PostgresConnection

FORMAT = 2
FORMATS = resources.files("keyrail.server.postgres") / "formats"
_DATA_TABLES = ("stored_keys", "stored_elements", "stored_libraries", "epochs")


def ensure_schema(connection: PostgresConnection) -> None:
    """Create the schema if it does not exist.

    Raise StoreConfigError if its format is newer than this release's, or StoreUnavailableError.
    """
    if _read_format_version(connection):
        return
    schema = connection.config.schema
    connection.execute(f"begin; select pg_advisory_xact_lock({_build_lock_key(schema)})")
    if not _read_format_version(connection):  # another gateway may have created it
        if not connection.execute(f"select 1 from pg_namespace where nspname = '{schema}'"):
            connection.execute("create schema {schema}")  # IF NOT EXISTS would need CREATE
        _run_migrations(connection, 0)
    connection.execute("commit")


def upgrade_schema(connection: PostgresConnection) -> None:
    """Migrate the schema and apply the `unlogged` option. Only the lease holder may call this.

    Raise StoreConfigError or StoreUnavailableError.
    """
    if (version := _read_format_version(connection)) < FORMAT:
        _run_migrations(connection, version)
    _set_table_persistence(connection)


def _build_lock_key(schema: str) -> str:
    return f"hashtextextended('keyrail {schema}', 0)"


def _read_format_version(connection: PostgresConnection) -> int:
    """Return the schema's format version, or 0 if the schema has not been created."""
    schema = connection.config.schema
    if not connection.execute(
        f"select 1 from pg_tables where (schemaname, tablename) = ('{schema}', 'format')"
    ):
        return 0
    version = int(connection.execute("select version from {schema}.format") or 0)
    if version > FORMAT:
        raise StoreConfigError(
            f"schema {schema} is in format {version}, but the latest supported format is {FORMAT}: "
            "upgrade keyrail"
        )
    return version


def _run_migrations(connection: PostgresConnection, version: int) -> None:
    scripts = [
        script.read_text("utf-8")
        for next_version in range(version + 1, FORMAT + 1)
        for script in sorted(
            (FORMATS / str(next_version)).iterdir(), key=lambda script: script.name
        )
    ]
    final_statement = (
        f"select {{schema}}.begin_writing(); update {{schema}}.format set version = {FORMAT}"
    )
    connection.execute("\n".join(["set local keyrail.writing = 'on';", *scripts, final_statement]))


def _set_table_persistence(connection: PostgresConnection) -> None:
    """Make the data tables logged or unlogged, as configured.

    They include `epochs`, so that a crash that truncates unlogged data also ends every epoch.
    """
    persistence = connection.execute(
        "select relpersistence from pg_class where oid = '{schema}.stored_keys'::regclass"
    )
    if (persistence == "u") != connection.config.unlogged:
        mode = "unlogged" if connection.config.unlogged else "logged"
        connection.execute(
            ";".join(f"alter table {{schema}}.{table} set {mode}" for table in _DATA_TABLES)
        )
