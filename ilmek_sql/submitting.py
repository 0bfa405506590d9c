"""Submitting a call in the application's own transaction, which makes an outbox needless."""

import copy
import os
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import sqlalchemy as sa
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction

from ilmek import ArgumentError, Checkpointer, Result, Run, StorageError
from ilmek.runtime.backends import parts_of
from ilmek.storage.checkpointer import local_of
from ilmek.storage.commits import retrying
from ilmek.storage.hints import Topic, due_topic, thread_topic
from ilmek_sql.checkpointer import SQLCheckpointer
from ilmek_sql.fenced.staging import SessionFailure, borrowing
from ilmek_sql.queries.statements import Statements

S = TypeVar("S", bound=BaseModel)

_UNSENT = "ilmek_unsent_hints"
_checked: WeakKeyDictionary[sa.Engine, WeakSet[SQLCheckpointer]] = WeakKeyDictionary()


async def submit(
    session: AsyncSession, call: Run[S], *, priority: int = 0, delay: float | timedelta | None = None
) -> Result[S]:
    """As `call.submit()`, but the thread is queued if and only if the session's transaction commits.

    The session must be on the database of the call's checkpointer. Its errors are raised as SQLAlchemy's own.
    """
    if not isinstance(call, Run):
        raise ArgumentError(
            f"submit takes a call that was not awaited, as in submit(session, run(...)), not {type(call)}"
        )
    call.close()  # or a refusal would be followed by a warning that it was never awaited
    graph, options = parts_of(call)
    store = options.get("checkpointer")
    if not isinstance(store, SQLCheckpointer):
        raise ArgumentError("submit writes to the session's database; give the call checkpointer=SQLCheckpointer(url)")
    if isinstance(session, async_scoped_session):
        session = session()
    if not isinstance(session, AsyncSession):
        raise ArgumentError(f"the first argument of submit is an AsyncSession, not a {type(session).__name__}")
    connection = await session.connection()
    await _check(store, connection)
    staging = options["checkpointer"] = copy.copy(store)
    Checkpointer.__init__(staging, lease=store.lease)  # with a cache of its own, since all may be rolled back
    staging._use_client(borrowing(store._client, connection))
    try:
        result = await call.submit(priority=priority, delay=delay)
    except SessionFailure as failure:
        raise failure.error from failure.error.__cause__
    finally:
        options["checkpointer"] = store
    _hint_at_the_end(session.sync_session, store, thread_topic(result.thread_id), due_topic(graph.name))
    return result


async def _check(store: SQLCheckpointer, connection: AsyncConnection) -> None:
    raw, database = await connection.get_raw_connection(), store._client.database
    is_writing = database.dialect == "sqlite" and getattr(raw.driver_connection, "in_transaction", False)
    assert raw.dbapi_connection is not None
    if not is_writing and connection.dialect.detect_autocommit_setting(raw.dbapi_connection):
        raise ArgumentError("this session autocommits, so it has no transaction to join; use `await call.submit()`")
    known = _checked.setdefault(connection.sync_engine, WeakSet())
    if store in known:
        return
    if not is_writing:
        await retrying(store, store._client.driver)
    elif not (await store.schema_status()).is_usable:  # a migration would wait for the session's own lock
        raise StorageError(
            f"{database} is not migrated yet; open the checkpointer first, with `async with checkpointer`"
        )
    if connection.dialect.name != database.dialect or not await _is_same_database(store, connection):
        raise ArgumentError(f"the session is not on {database}, so its transaction cannot cover the thread")
    known.add(store)


async def _is_same_database(store: SQLCheckpointer, connection: AsyncConnection) -> bool:
    if store._client.database.dialect == "sqlite":
        path: str = (await connection.exec_driver_sql("PRAGMA database_list")).all()[0].file
        return os.path.realpath(path) == os.path.realpath(store._client.database.label)
    [ours] = await retrying(store, store._client.read, {}, _identity)
    return tuple(ours) == tuple((await connection.execute(_identity(store._client.sql))).one())


def _identity(sql: Statements) -> sa.Select[Any]:
    return sa.select(sa.func.current_database(), sa.func.pg_postmaster_start_time())


def _hint_at_the_end(session: Session, store: SQLCheckpointer, *topics: Topic) -> None:
    """Not by a NOTIFY in the transaction, which would make all such commits on the server take turns."""
    if not sa.event.contains(session, "after_transaction_end", _send_hints):
        sa.event.listen(session, "after_transaction_end", _send_hints)
    session.info.setdefault(_UNSENT, set()).update((store, topic) for topic in topics)


def _send_hints(session: Session, transaction: SessionTransaction) -> None:
    """After a rollback they are false, which does no harm."""
    if transaction.parent is None:
        for store, topic in session.info.pop(_UNSENT, ()):
            local_of(store).hints.send(topic)
