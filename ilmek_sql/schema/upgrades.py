"""Upgrades the schema, one process at a time. Alembic is imported only when there is something to migrate."""

import asyncio
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.schema import CreateSchema
from sqlalchemy.util import await_

from ilmek.errors import ArgumentError, StorageError
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.write_lock import WriteLock
from ilmek_sql.schema import indexes
from ilmek_sql.schema.status import REVISIONS, needs_upgrade, read_status, status_of

if TYPE_CHECKING:
    from alembic.config import Config

_ADVISORY_LOCK = int.from_bytes(b"ilmek")
# While a migration waits for a table's lock, every other statement on that table waits behind it.
_LOCK_TIMEOUT = "2s"
# Alembic keeps the migration under way in module globals. There is a lock for each process id, because a fork may
# copy one that is held.
_alembic_locks: dict[int, threading.Lock] = {}


async def ensure_schema(database: Database, *, migrate: bool) -> None:
    database.check_file(must_exist=not migrate)
    status = await read_status(database, check_encoding=True)
    if not needs_upgrade(database, status):
        return
    if not migrate:
        found = f"is at schema revision {status.current}" if status.current else "has no ilmek tables"
        raise StorageError(f"{database} {found}, and this code needs revision {status.latest}; run `ilmek db upgrade`")
    lock = _alembic_lock()
    while not lock.acquire(blocking=False):
        await asyncio.sleep(0.01)
    try:
        await database.run_sync(partial(_upgrade, database=database))
    finally:
        lock.release()


def upgrade_script(database: Database, since: str | None) -> str:
    from alembic import command

    if since is not None and since not in REVISIONS:
        raise ArgumentError(f"there is no schema revision {since!r}; this code knows {', '.join(REVISIONS)}")
    # Waiting here would block the event loop that the other migration may need.
    if not (lock := _alembic_lock()).acquire(blocking=False):
        raise StorageError("a migration is under way in this process; ask for the SQL when it has finished")
    try:
        script = io.StringIO()
        config = alembic_config(schema=database.schema, dialect_name=database.dialect, output_buffer=script)
        command.upgrade(config, f"{since}:head" if since else "head", sql=True)
        return script.getvalue()
    finally:
        lock.release()


def alembic_config(**target: Any) -> "Config":
    from alembic.config import Config

    package = Path(__file__).parents[1]
    # A wheel has the revisions inside the package, and a checkout beside it.
    scripts = package / "migrations" if (package / "migrations").is_dir() else package.parent / "migrations"
    config = Config(attributes={"ilmek": target})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config


@contextmanager
def migrating(connection: sa.Connection, database: Database) -> Iterator[None]:
    """The one transaction that may migrate this database. It creates the PostgreSQL schema if that is missing."""
    if database.dialect == "sqlite":
        WriteLock(connection).begin()
    else:
        _lock_postgres(connection)
        # IF NOT EXISTS would need the right to create schemas even when this one exists.
        if database.schema is not None and not sa.inspect(connection).has_schema(database.schema):
            connection.execute(CreateSchema(database.schema))
    yield
    connection.commit()


def _alembic_lock() -> threading.Lock:
    return _alembic_locks.setdefault(os.getpid(), threading.Lock())


def _lock_postgres(connection: sa.Connection) -> None:
    # Whatever the engine's level, the revision must be read as it is after the wait for the lock.
    connection.execution_options(isolation_level="READ COMMITTED")
    # A session that blocked on the lock would hold a snapshot, which the holder's index build would wait for.
    while not connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_ADVISORY_LOCK))):
        connection.rollback()
        await_(asyncio.sleep(0.05))
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")


def _upgrade(connection: sa.Connection, database: Database) -> None:
    from alembic import command

    with migrating(connection, database):
        status = status_of(connection, database)
        if not needs_upgrade(database, status):
            return
        if status.current and database.dialect != "sqlite":
            _build_large_indexes(connection, database)
        command.upgrade(alembic_config(schema=database.schema, connection=connection), "head")


def _build_large_indexes(connection: sa.Connection, database: Database) -> None:
    """On a second connection, while this one keeps other migrations out."""
    if wanted := indexes.to_build_first(connection, database.schema):
        # This also ends the last query's snapshot, which the build would wait for.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        await_(database.run_sync(partial(indexes.build, indexes=wanted, lock_timeout=_LOCK_TIMEOUT)))
