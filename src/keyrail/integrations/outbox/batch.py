"""`keyrail.outbox`: a batch that is written to the application's SQL transaction."""

import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from types import TracebackType
from typing import Any, Self, TypeVar

import hiredis

from keyrail.cache.core import CacheCore
from keyrail.cache.deferred import DeferredInvalidations, Invalidation
from keyrail.catalog import COMMAND_SPECS
from keyrail.catalog.outbox import get_outbox_refusal
from keyrail.client import (
    BatchCommands,
    Call,
    ErrorValue,
    Guard,
    Pending,
    Policy,
    run_sync,
    validate_command,
)
from keyrail.commands.base.command import Command
from keyrail.errors import ArgumentError, ConfigError, Outcome
from keyrail.integrations.outbox.cache_check import require_cache_in_schema
from keyrail.integrations.outbox.connections import SqlConnection, wrap_connection

R = TypeVar("R")

_DATABASE_COUNT = 16
_DEFAULT_POLICY = Policy()
_EVAL, _EVALSHA = COMMAND_SPECS["EVAL"], COMMAND_SPECS["EVALSHA"]
_NO_OP = COMMAND_SPECS["PING"]  # what an operation builds for empty input
_NO_REPLY = ErrorValue(
    ArgumentError,
    Outcome.NOT_RUN,
    "an outbox command has no result, because it runs after the SQL transaction has committed",
)
_ENQUEUE_BATCH = (
    'select "SCHEMA".enqueue_batch(cast({transaction_id} as text), '
    "cast({command_indexes} as integer[]), cast({dbs} as integer[]), cast({arguments} as bytea[]))"
)
_MISSING_SCHEMA_HINT = (
    "keyrail.outbox needs the schema {schema} in this database: start keyrail serve with this "
    "database as its --store, and pass its --schema as schema="
)
_HINTS_BY_SQLSTATE = {
    "3F000": _MISSING_SCHEMA_HINT,
    "42883": _MISSING_SCHEMA_HINT + ". An older gateway must be upgraded first",
    "42501": (
        "keyrail.outbox needs: grant usage on schema {schema} to ROLE; grant execute on function "
        "{schema}.enqueue(text[]), {schema}.enqueue(bytea[]) to ROLE"
    ),
}


class OutboxBuffer:
    """The commands of one `with` block, as the parallel arrays that `enqueue_batch` takes."""

    def __init__(self, connection: SqlConnection, guard: Guard, schema: str, db: int) -> None:
        self.guard = guard
        self.caches: set[CacheCore] = set()
        self._connection = connection
        self._schema = schema
        self._db = db
        self._commands: list[tuple[int, list[bytes]]] = []
        self._exit_stack: AsyncExitStack | None = None  # None while the block is not open
        self._transaction_id: object = None
        self._savepoint: object = None

    async def open(self, is_async: bool) -> None:
        if is_async != self._connection.is_async:
            expected = "`async with`" if self._connection.is_async else "a plain `with`"
            raise ArgumentError(f"an outbox on this type of connection needs {expected}")
        if self._exit_stack is not None:
            raise ArgumentError("this outbox is already open")
        async with AsyncExitStack() as exit_stack:
            await self._connection.ensure_transaction(exit_stack)
            self._transaction_id = await self._fetch_value(
                "select cast(pg_current_xact_id() as text)", {}
            )
            self._savepoint = self._connection.get_savepoint()
            self._exit_stack = exit_stack.pop_all()

    def add_command(self, command: Command[R]) -> Pending[R]:
        while command.bind is not None:
            command = command.bind(self.guard.scope)
        call = self.guard.prepare_call(command)
        if call.spec is not _NO_OP:
            self.add_call(call, self._db)
        call.reply = _NO_REPLY
        return Pending(call)

    def add_call(self, call: Call[Any], db: int) -> None:
        """Queue `call` and its follow-up calls for the database `db`."""
        if self._exit_stack is None:
            raise ArgumentError("commands can be queued only inside the outbox's `with` block")
        if self._connection.get_savepoint() != self._savepoint:
            raise ArgumentError(
                "a nested transaction began or ended inside the outbox's `with` block, so its "
                "rollback would not discard this command: open the outbox inside that transaction"
            )
        is_script = call.spec is _EVALSHA and call.script is not None
        if refusal := get_outbox_refusal(_EVAL if is_script else call.spec):
            self.guard.refuse(call.spec, refusal)
        if len(self._commands) >= (limit := self.guard.policy.max_batch_commands):
            reason = f"the outbox block exceeds Policy.max_batch_commands ({limit:,})"
            self.guard.refuse(call.spec, reason)
        self._commands += [(db, _unpack_arguments(part)) for part in (call, *call.follow_up_calls)]

    async def close(self, error: BaseException | None) -> None:
        """Write the commands unless the block raised `error`, and end any transaction it began."""
        assert self._exit_stack is not None
        exit_stack, self._exit_stack = self._exit_stack, None
        commands, self._commands = self._commands, []
        caches, self.caches = self.caches, set()
        if error is not None:
            await exit_stack.__aexit__(type(error), error, error.__traceback__)
            return
        async with exit_stack:
            for cache in caches:
                await require_cache_in_schema(cache, self._schema, self._connection.is_async)
            if commands:
                await self._write_commands(commands)

    async def _write_commands(self, commands: list[tuple[int, list[bytes]]]) -> None:
        parameters = {
            "transaction_id": self._transaction_id,
            "command_indexes": [index for index, (_, parts) in enumerate(commands) for _ in parts],
            "dbs": [db for db, parts in commands for _ in parts],
            "arguments": [part for _, parts in commands for part in parts],
        }
        await self._fetch_value(_ENQUEUE_BATCH.replace("SCHEMA", self._schema), parameters)

    async def _fetch_value(self, statement: str, parameters: Mapping[str, object]) -> object:
        try:
            return await self._connection.fetch_value(statement, parameters)
        except Exception as error:  # its type is kept, for the application's retry logic
            driver_error = error.__cause__ or error
            if hint := _HINTS_BY_SQLSTATE.get(getattr(driver_error, "sqlstate", "")):
                error.add_note(hint.format(schema=self._schema))
            raise


class Outbox(BatchCommands, DeferredInvalidations):
    """Redis writes and cache invalidations that run if, and only if, a SQL transaction commits.

    Create it with `keyrail.outbox`. It has the command methods of a `Batch`, and `invalidate`,
    `invalidate_tag` and `clear` for caches. No method is awaited. The commands run after the
    commit, so they have no results: `Pending.result` raises.
    """

    _core: OutboxBuffer

    def run(self, command: Command[Any]) -> None:
        """Queue a `Command` object. See `Client.run`."""
        self._core.add_command(validate_command(self._core.guard, command))

    def _add_invalidation(self, invalidation: Invalidation) -> None:
        store = invalidation.core.blocking_store
        for command in invalidation.build_commands():
            self._core.add_call(store.prepare_call(command), store.client.router.settings.target.db)
            self._core.caches.add(invalidation.core)

    def __enter__(self) -> Self:
        run_sync(self._core.open(is_async=False))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        run_sync(self._core.close(error))

    async def __aenter__(self) -> Self:
        await self._core.open(is_async=True)
        return self

    async def __aexit__(
        self, _: object, error: BaseException | None, __: TracebackType | None
    ) -> None:
        await self._core.close(error)


def outbox(
    connection: object,
    *,
    schema: str = "redis",
    namespace: str | None = None,
    db: int = 0,
    policy: Policy | None = None,
) -> Outbox:
    """Return a batch that queues Redis commands inside the SQL transaction of `connection`.

    The database must be the one in which `keyrail serve --store` keeps its data. The commands are
    written when the `with` block ends, unless it raises. If the transaction then commits, the
    gateway runs them exactly once, atomically and in order. In autocommit mode, the block is itself
    a transaction.

    Args:
        connection: A psycopg `Connection`, a SQLAlchemy `Session` or `Connection`, or Django's
            `connection`. Their asyncio versions need `async with`.
        schema: The gateway's `--schema`.
        namespace: The prefix of every key and channel, as for `keyrail.connect`.
        db: The index of the Redis database. Invalidations use their cache's database and namespace.
        policy: Which commands, keys and sizes are allowed. The default is `Policy()`.

    Raises:
        ArgumentError: `connection` has an unsupported type.
        ConfigError: Another argument is invalid. The end of the block also raises it if a cache is
            not stored in `schema`. A database error is raised as the driver's own exception.
        PolicyError: From a command method: the command blocks, is administrative, only reads, or
            violates `policy`.

    Example:
        >>> with connection.transaction(), keyrail.outbox(connection) as batch:
        ...     connection.execute("insert into orders values (42)")
        ...     batch.rpush("orders:new", 42)
    """
    if not (isinstance(schema, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema)):
        raise ConfigError(
            "schema must be a str of 1 to 63 lower-case letters, digits and underscores"
        )
    if type(db) is not int or not 0 <= db < _DATABASE_COUNT:
        raise ConfigError(f"db must be an integer from 0 to {_DATABASE_COUNT - 1}, not {db!r}")
    guard = Guard(_DEFAULT_POLICY if policy is None else policy, namespace, "the outbox")
    return Outbox(OutboxBuffer(wrap_connection(connection), guard, schema, db))


def _unpack_arguments(call: Call[Any]) -> list[bytes]:
    """Return the arguments of `call` as the bytes that a client would send."""
    reader = hiredis.Reader()
    reader.feed(call.packet)
    arguments: list[bytes] = reader.gets()
    if call.script is not None:  # the script cache would not survive a failover
        arguments[:2] = b"EVAL", call.script.encode()
    return arguments
