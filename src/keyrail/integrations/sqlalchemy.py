"""Collect items during a SQLAlchemy session's transaction, and process them after its commit."""

import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, TypeVar

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

from keyrail.client import run_sync

T = TypeVar("T")
ItemProcessor = Callable[[Sequence[T], bool], Coroutine[Any, Any, None]]
"""Takes the committed items, and whether an `AsyncSession` committed them."""


class CommitHook(Generic[T]):
    """The items of one session's transaction and of each open savepoint."""

    def __init__(self, session: Session, process_items: ItemProcessor[T]) -> None:
        self._session = session
        self._process_items = process_items
        self._items_by_savepoint: dict[SessionTransaction | None, list[T]] = {}
        """None stands for the outermost transaction, which may not have begun yet."""
        self._is_committed = False
        event.listen(session, "after_commit", self._record_commit)
        event.listen(session, "after_transaction_end", self._finish_transaction)

    def add_item(self, item: T) -> None:
        self._get_current_items().append(item)

    def _get_current_items(self) -> list[T]:
        return self._items_by_savepoint.setdefault(self._session.get_nested_transaction(), [])

    def _record_commit(self, session: Session) -> None:
        self._is_committed = True

    def _finish_transaction(self, session: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is not None and not transaction.nested:  # the end of a flush
            return
        is_committed, self._is_committed = self._is_committed, False
        items = self._items_by_savepoint.pop(transaction if transaction.nested else None, [])
        if not (is_committed and items):
            return
        if transaction.nested:
            self._get_current_items().extend(items)
        elif _is_proxied_by_async_session(session):
            from sqlalchemy.util import await_only  # needs greenlet

            await_only(self._process_items(items, True))
        else:
            run_sync(self._process_items(items, False))


def get_commit_hook(session: object, process_items: ItemProcessor[T]) -> CommitHook[T] | None:
    """Return the hook of `session` for `process_items`, or None if `session` is not a session."""
    if callable(session) and hasattr(session, "session_factory"):  # a scoped session
        session = session()
    session = getattr(session, "sync_session", session)
    if not isinstance(session, Session):
        return None
    if process_items not in session.info:
        session.info[process_items] = CommitHook(session, process_items)
    hook: CommitHook[T] = session.info[process_items]
    return hook


def _is_proxied_by_async_session(session: Session) -> bool:
    module = sys.modules.get("sqlalchemy.ext.asyncio")
    return module is not None and module.async_session(session) is not None
