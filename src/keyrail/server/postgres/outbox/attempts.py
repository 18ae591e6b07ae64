"""Find and set aside a transaction that the gateway cannot read, run or commit.

Such a transaction can end the epoch or kill the process, so the evidence is stored in advance.
Whenever the reader connects, it counts an attempt for the oldest pending transaction. If that one
already had an attempt, its batch has failed, and the batch's transactions are *isolated*: each gets
a counted attempt before it is read, and a commit that contains no client's writes. After
`MAX_ATTEMPT_COUNT` attempts, its commands are recorded as failed without being read.

The count is restored if an isolated attempt ends for a reason that the transaction cannot have
caused: a stop signal, a client's command, a lock or a full disk. Such an outage fails no
transaction, however long it lasts. A lost connection counts, because an oversized statement causes
one, but no attempt can begin while PostgreSQL is unreachable.

Two rules keep an outage with any other error from failing the whole backlog. An attempt counts only
if a commit without the transaction has just succeeded. And the next transaction is attempted only
after the failure of the previous one has been recorded.
"""

import logging
from typing import NamedTuple

from keyrail.server.engine.store import StoreFailure
from keyrail.server.postgres.config import PostgresConfig
from keyrail.server.postgres.connection import PostgresConnection, StoreUnavailableError

MAX_ATTEMPT_COUNT = 3
_PROCESS_ENDED = "the gateway's process ended, or PostgreSQL was unreachable"
_log = logging.getLogger("keyrail.server")


class PendingTransaction(NamedTuple):
    commit_order: int
    attempt_count: int
    """The attempts that were stored when this row was read."""
    last_error: str
    is_marked_as_failed: bool


def read_pending_transactions(
    connection: PostgresConnection, max_count: int
) -> list[PendingTransaction]:
    """Return the oldest `max_count` transactions."""
    rows = connection.query(
        "select commit_order, attempt_count, coalesce(last_error, ''), error is not null "
        f"from {{schema}}.outbox_commits order by 1 limit {max_count}"
    )
    return [
        PendingTransaction(
            int.from_bytes(commit_order), int.from_bytes(count), error.decode(), is_marked == b"\1"
        )
        for commit_order, count, error, is_marked in rows
    ]


def begin_attempt(connection: PostgresConnection, transaction: PendingTransaction) -> None:
    """Count an attempt, or mark `transaction` as failed if it has none left."""
    if transaction.attempt_count < MAX_ATTEMPT_COUNT or transaction.is_marked_as_failed:
        _store_attempts(connection, transaction, transaction.attempt_count + 1, _PROCESS_ENDED)
        return
    cause = f"{transaction.attempt_count} attempts failed, the last with: {transaction.last_error}"
    _log.error("setting aside outbox transaction %d: %s", transaction.commit_order, cause)
    mark_as_failed(
        connection, transaction.commit_order, f"EXECABORT Transaction discarded because {cause}"
    )


def end_attempt(config: PostgresConfig, transaction: PendingTransaction, error: str | None) -> None:
    """Store the `error` of an unfinished attempt, or restore the count if `error` is None."""
    attempt_count = transaction.attempt_count + (error is not None)
    try:
        with PostgresConnection(config, "outbox") as connection:
            _store_attempts(connection, transaction, attempt_count, error or transaction.last_error)
    except StoreUnavailableError as store_error:
        _log.warning("cannot store the result of an outbox attempt: %s", store_error)


def describe_failure(error: BaseException, connection: PostgresConnection) -> str | None:
    """Return the `error` argument of `end_attempt`, for an attempt that used `connection`."""
    if connection.has_external_failure or isinstance(error, SystemExit):
        return None
    if isinstance(error, StoreUnavailableError | StoreFailure):
        return str(error)
    return type(error).__name__  # its message could contain a key or a value


def mark_as_failed(connection: PostgresConnection, commit_order: int, error: str) -> None:
    """Have the commands of the transaction `commit_order` recorded with `error` instead of run."""
    connection.query(
        "select {schema}.fail_outbox_transaction($1, $2)",
        [commit_order.to_bytes(8), error.encode()],
    )


def _store_attempts(
    connection: PostgresConnection, transaction: PendingTransaction, attempt_count: int, error: str
) -> None:
    connection.query(
        "select {schema}.put_outbox_attempts($1, $2, $3)",
        [transaction.commit_order.to_bytes(8), attempt_count.to_bytes(8), error.encode()],
    )
