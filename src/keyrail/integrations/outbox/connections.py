"""One interface to the connections of psycopg, SQLAlchemy and Django.

None of these libraries is imported here: if a connection belongs to one, it is already loaded.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from keyrail.errors import ArgumentError


class SqlConnection(ABC):
    """Its coroutines never suspend unless `is_async` is True."""

    def __init__(self, connection: Any, is_async: bool) -> None:
        self._connection = connection
        self.is_async = is_async

    @abstractmethod
    async def ensure_transaction(self, exit_stack: AsyncExitStack) -> None:
        """In autocommit mode, begin a transaction that ends with `exit_stack`, if none is open."""

    @abstractmethod
    async def fetch_value(self, statement: str, parameters: Mapping[str, object]) -> object:
        """Execute `statement`, which has `{name}` for each parameter, and return its one value."""

    @abstractmethod
    def get_savepoint(self) -> object:
        """Return a value that differs inside a nested transaction. This performs no I/O."""


class _PsycopgConnection(SqlConnection):
    async def ensure_transaction(self, exit_stack: AsyncExitStack) -> None:
        connection = self._connection
        if connection.autocommit and connection.info.transaction_status.name == "IDLE":
            if self.is_async:
                await exit_stack.enter_async_context(connection.transaction())
            else:
                exit_stack.enter_context(connection.transaction())

    async def fetch_value(self, statement: str, parameters: Mapping[str, object]) -> object:
        # The connection's own cursor and row factories may use other placeholders and row types.
        psycopg = sys.modules["psycopg"]
        cursor_class = psycopg.AsyncCursor if self.is_async else psycopg.Cursor
        cursor = cursor_class(self._connection, row_factory=psycopg.rows.tuple_row)
        query = _format_pyformat(statement, parameters)
        if self.is_async:
            async with cursor:
                await cursor.execute(query, parameters, prepare=False)
                return (await cursor.fetchone())[0]
        with cursor:
            return cursor.execute(query, parameters, prepare=False).fetchone()[0]

    def get_savepoint(self) -> object:
        return getattr(self._connection, "_num_transactions", None)  # it has no public equivalent


class _SqlAlchemyConnection(SqlConnection):
    async def ensure_transaction(self, exit_stack: AsyncExitStack) -> None:
        """Do nothing: SQLAlchemy begins a transaction with the first statement."""

    async def fetch_value(self, statement: str, parameters: Mapping[str, object]) -> object:
        sqlalchemy = sys.modules["sqlalchemy"]
        query = sqlalchemy.text(statement.format_map({name: f":{name}" for name in parameters}))
        try:
            value = self._connection.scalar(query, parameters)
            return await value if self.is_async else value
        except sqlalchemy.exc.StatementError as error:
            error.hide_parameters = True  # they are the user's keys and values
            raise

    def get_savepoint(self) -> object:
        return self._connection.get_nested_transaction()


class _DjangoConnection(SqlConnection):
    async def ensure_transaction(self, exit_stack: AsyncExitStack) -> None:
        if self._connection.get_autocommit():
            exit_stack.enter_context(
                sys.modules["django.db.transaction"].atomic(self._connection.alias)
            )

    async def fetch_value(self, statement: str, parameters: Mapping[str, object]) -> object:
        with self._connection.cursor() as cursor:
            cursor.execute(_format_pyformat(statement, parameters), parameters)
            return cursor.fetchone()[0]

    def get_savepoint(self) -> object:
        return list(filter(None, self._connection.savepoint_ids))


def wrap_connection(connection: Any) -> SqlConnection:
    """Return the adapter for `connection`. Raise ArgumentError if its type is not supported."""
    if _is_instance(connection, "django.utils.connection", "ConnectionProxy") or _is_instance(
        connection, "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        if (vendor := getattr(connection, "vendor", None)) != "postgresql":
            raise ArgumentError(f"connection must be to PostgreSQL, not {vendor}")
        return _DjangoConnection(connection, is_async=False)
    if _is_instance(connection, "sqlalchemy.orm", "scoped_session") or _is_instance(
        connection, "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        connection = connection()
    for module, class_name, adapter_class in _CONNECTION_CLASSES:
        if _is_instance(connection, module, class_name):
            return adapter_class(connection, is_async=class_name.startswith("Async"))
    raise ArgumentError(
        "connection must be a psycopg connection, a SQLAlchemy session or connection, or a Django "
        f"connection, not {type(connection).__module__}.{type(connection).__qualname__}"
    )


_CONNECTION_CLASSES: list[tuple[str, str, type[_PsycopgConnection | _SqlAlchemyConnection]]] = [
    ("psycopg", "Connection", _PsycopgConnection),
    ("psycopg", "AsyncConnection", _PsycopgConnection),
    ("sqlalchemy.orm", "Session", _SqlAlchemyConnection),
    ("sqlalchemy.engine", "Connection", _SqlAlchemyConnection),
    ("sqlalchemy.ext.asyncio", "AsyncSession", _SqlAlchemyConnection),
    ("sqlalchemy.ext.asyncio", "AsyncConnection", _SqlAlchemyConnection),
]


def _is_instance(value: object, module: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _format_pyformat(statement: str, parameters: Mapping[str, object]) -> str:
    return statement.format_map({name: f"%({name})s" for name in parameters})
