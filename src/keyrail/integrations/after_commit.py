"""`keyrail.after_commit`: cache invalidations that wait for a database commit."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from keyrail.cache.concurrency.synchronization import run_in_background
from keyrail.cache.deferred import DeferredInvalidations, Invalidation, merge_invalidations
from keyrail.client import run_sync
from keyrail.errors import ArgumentError, Error

logger = logging.getLogger("keyrail.cache")


class AfterCommit(DeferredInvalidations):
    """Invalidations that run if the current transaction commits. `after_commit` creates it."""

    def __init__(self, register: Callable[[Invalidation], None]) -> None:
        self._register = register

    def _add_invalidation(self, invalidation: Invalidation) -> None:
        self._register(invalidation)


def after_commit(session: Any) -> AfterCommit:
    """Return an object whose invalidations run after the transaction of `session` commits.

    They are discarded if the transaction, or the savepoint in which they were added, rolls back.
    The commit returns after they have run. One that fails is logged and retried in the background,
    and does not raise, because the transaction has already committed.

    Example:
        >>> keyrail.after_commit(session).invalidate(load_user, user.id)
        >>> session.commit()

    Args:
        session: A SQLAlchemy `Session` or `AsyncSession`, scoped or not, or a Django database
            connection.

    Raises:
        ArgumentError: `session` has another type.
    """
    if hasattr(session, "on_commit"):
        return AfterCommit(partial(_register_with_django, session))
    if "sqlalchemy.orm" in sys.modules:
        from keyrail.integrations.sqlalchemy import get_commit_hook

        if hook := get_commit_hook(session, _run_invalidations):
            return AfterCommit(hook.add_item)
    raise ArgumentError(
        "session must be a SQLAlchemy Session or AsyncSession, or a Django database connection, "
        f"not {type(session).__name__}"
    )


def _register_with_django(connection: Any, invalidation: Invalidation) -> None:
    connection.on_commit(lambda: run_sync(_run_invalidations([invalidation], False)))


async def _run_invalidations(invalidations: Sequence[Invalidation], asynchronous: bool) -> None:
    invalidations = merge_invalidations(invalidations)  # in an outage, each takes one timeout
    for index, invalidation in enumerate(invalidations):
        try:
            await invalidation.run(asynchronous)
        except Error as error:
            logger.warning("A cache invalidation failed after a commit. %s", error)
        except BaseException:  # a cancelled invalidation queues only its own retry
            if remaining := invalidations[index + 1 :]:
                run_in_background(partial(_run_invalidations, remaining, False), False)
            raise
