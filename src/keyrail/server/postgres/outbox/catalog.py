"""Store this release's commands in PostgreSQL, so that `enqueue` can refuse the others."""

import msgspec

from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.outbox import get_outbox_refusal
from keyrail.server.factory import load_handlers
from keyrail.server.postgres.connection import PostgresConnection

_INSERT_ROWS = """insert into {schema}.outbox_catalog
    select * from json_populate_recordset(null::{schema}.outbox_catalog, $1::json)"""


def store_outbox_catalog(connection: PostgresConnection) -> None:
    """Replace the rows of `outbox_catalog` in one transaction. Raise StoreUnavailableError."""
    handlers = load_handlers()
    containers = {name.partition(" ")[0] for name in COMMAND_SPECS if " " in name}
    rows = [
        {
            "name": name,
            "arity": spec.arity,
            "has_subcommands": name in containers,
            "refusal": get_outbox_refusal(spec),
        }
        for name, spec in COMMAND_SPECS.items()
        if name in handlers or get_outbox_refusal(spec)
    ]
    connection.send_statement("select {schema}.begin_writing()")
    connection.send_statement("delete from {schema}.outbox_catalog")
    connection.send_statement(_INSERT_ROWS, [msgspec.json.encode(rows)], is_last=True)
