"""Create a search index and wait until the server has built it."""

from time import monotonic
from typing import Any

from keyrail.client.core import ClientCore
from keyrail.commands.base.durations import Duration, to_seconds
from keyrail.commands.search.indexes import Index
from keyrail.commands.search.operations import create, info
from keyrail.errors import ConfigError, DeadlineExceeded, Outcome, ServerError

_POLL_INTERVAL_SECONDS = 0.02


async def ensure(core: ClientCore, index: Index[Any], *, timeout: Duration = 60) -> bool:
    """Create the index unless it exists, and wait until it covers every key.

    Returns:
        True if this call created the index.

    Raises:
        ConfigError: The server has an index with this name but different fields.
        DeadlineExceeded: The server was still indexing after `timeout`.
    """
    deadline = monotonic() + to_seconds(timeout, "timeout")
    try:
        was_created = await core.run(create(index))
    except ServerError as error:
        if "already exists" not in error.detail:
            raise
        was_created = False
    expected_fields = {
        name: (field.get_source(index.on_json), field.field_type)
        for name, field in index.fields.items()
    }
    while True:
        index_info = await core.run(info(index))
        if (index_info.on_json, index_info.fields) != (index.on_json, expected_fields):
            raise ConfigError(
                f"index {index.name!r} already exists with a different schema "
                "(fields or hash/JSON type): use a new index name"
            )
        if index_info.ready:
            return was_created
        if monotonic() > deadline:
            reason = f"timeout ({timeout}) expired while the server was still indexing"
            raise DeadlineExceeded(reason, outcome=Outcome.RAN, command="FT.CREATE")
        await core.runtime.sleep(_POLL_INTERVAL_SECONDS)
