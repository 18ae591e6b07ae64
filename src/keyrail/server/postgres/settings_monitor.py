"""Read the PostgreSQL settings on which durability depends, for INFO and `keyrail doctor`.

They can change at any reload, so a thread reads them periodically. It uses a short-lived connection
of its own, so that a refused query never ends the epoch.
"""

import contextlib
import threading

from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError
from keyrail.server.threads import start_daemon_thread

REFRESH_INTERVAL_SECONDS = 30.0

_QUERY_BY_FIELD = {
    "version": "select split_part(current_setting('server_version'), ' ', 1)",
    "fsync": "show fsync",
    "full_page_writes": "show full_page_writes",
    # The gateway's transactions replace `off` with `on`.
    "synchronous_commit": "select replace(current_setting('synchronous_commit'), 'off', 'on')",
    "synchronous_replication": """select case current_setting('synchronous_standby_names')
        when '' then 'off' else 'on' end""",
    "autovacuum": """select case when current_setting('autovacuum')::boolean
        and current_setting('track_counts')::boolean and not exists (
            select from pg_class, pg_options_to_table(reloptions)
            where relnamespace = '{schema}'::regnamespace
                and case when option_name = 'autovacuum_enabled' then not option_value::boolean end
        ) then 'on' else 'off' end""",
    "replicas": """select count(*) from pg_stat_replication where not exists (
        select from pg_replication_slots where active_pid = pid and slot_type = 'logical')""",
}


class SettingsMonitor:
    """Keeps `info_fields` current inside a `with` block."""

    def __init__(self, config: PostgresConfig) -> None:
        self.info_fields: dict[str, str | None] = {}
        """The `keyrail_pg_*` fields of INFO. Empty until they are read, and after a failure."""
        self._config = config
        self._stopped = threading.Event()

    def __enter__(self) -> None:
        start_daemon_thread(self._refresh_periodically)

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def _refresh_periodically(self) -> None:
        while not self._stopped.is_set():
            self.info_fields = {
                f"keyrail_pg_{name}": value for name, value in self._read_settings().items()
            }
            self._stopped.wait(REFRESH_INTERVAL_SECONDS)

    def _read_settings(self) -> dict[str, str | None]:
        settings: dict[str, str | None] = {}
        with (
            contextlib.suppress(StoreUnavailableError),  # the lease's connection reports an outage
            PostgresConnection(self._config, "settings") as connection,
        ):
            settings["transport"] = connection.get_transport()
            for name, query in _QUERY_BY_FIELD.items():  # only the last one can be forbidden
                settings[name] = connection.execute(query)
        return settings
