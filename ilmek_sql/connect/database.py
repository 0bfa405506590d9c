"""Which database a checkpointer uses, and how to open a connection to it."""

import asyncio
import os
import re
import sqlite3
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Dialect, Pool, PoolProxiedConnection, QueuePool, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.util import greenlet_spawn

from ilmek.aio import outlast, start_task
from ilmek.errors import ArgumentError, StorageError
from ilmek_sql.connect import asyncpg_internals, forks
from ilmek_sql.connect.hosts import Hosts
from ilmek_sql.connect.urls import Address, in_memory_error, parse_url, parse_url_object, sqlite_path

T = TypeVar("T")

# Seconds. Firewalls and load balancers forget a quiet connection without telling either end, some after four minutes.
LONGEST_IDLE = 180
_DEFAULT_CONNECTIONS = 5
_MAX_IDENTIFIER_BYTES = 63
_OLDEST_SQLITE = (3, 24, 0)  # the first with ON CONFLICT DO NOTHING


class Database:
    """Opens connections as the engine would, but outside its pool, so that the application cannot starve a lease."""

    def __init__(self, source: str | URL | AsyncEngine, schema: str | None) -> None:
        self.given_engine = source if isinstance(source, AsyncEngine) else None
        self._address = _address_of(source)
        self.dialect = self._address.url.get_backend_name()
        self.label = self._address.label
        self.schema = _checked_schema(schema, self.dialect)
        given = self.given_engine
        self._template = given if given and given.driver in ("asyncpg", "aiosqlite") else self.create_engine()
        size = given.pool.size() if given and isinstance(given.pool, QueuePool) else 0
        self.max_connections = size or _DEFAULT_CONNECTIONS
        self.was_writable = False
        """Whether a connection to PostgreSQL has been able to write. If so, one that cannot means a failover."""
        # An engine fixes a relative path when it is made, and its creator may open any file, so only it can tell.
        self._knows_file = given is None
        if given is not None and self.dialect == "sqlite":
            forks.empty_before_fork(given.sync_engine, self.label)

    def __str__(self) -> str:
        return f"the SQLite file {self.label}" if self.dialect == "sqlite" else f"PostgreSQL at {self.label}"

    def hide_passwords(self, text: str) -> str:
        for password in self._address.passwords:
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
        return text

    def create_engine(self) -> AsyncEngine:
        try:
            engine = create_async_engine(
                self._address.url,
                connect_args=self._address.connect_args,
                hide_parameters=True,
                pool_recycle=LONGEST_IDLE,
                pool_timeout=None,
            )
        except ValueError as error:
            raise StorageError(f"an option in the URL of {self} is wrong: {error}") from None
        if self._address.hosts is not None:
            event.listen(engine.sync_engine, "do_connect", partial(_connect_to_one_of, self._address.hosts))
        return engine

    def in_use(self) -> AbstractAsyncContextManager[None]:
        """Hold this while using a SQLite connection that a fork could not close."""
        return forks.using_file(self.label) if self.dialect == "sqlite" else nullcontext()

    def is_missing_file(self) -> bool:
        return self.dialect == "sqlite" and not os.path.exists(self.label)

    def check_file(self, *, must_exist: bool) -> None:
        """Say what is wrong with the path. SQLite says only "unable to open", and creates a file that is missing."""
        if self.dialect != "sqlite":
            return
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StorageError(f"ilmek needs SQLite 3.24 or later, and this Python has {sqlite3.sqlite_version}")
        if os.path.isdir(self.label):
            raise StorageError(f"{self.label} is a directory; name a file in it, such as threads.db")
        if not os.path.isdir(directory := os.path.dirname(self.label)):
            raise StorageError(f"cannot open {self}: the directory {directory} does not exist; create it first")
        if must_exist and self.is_missing_file():
            raise StorageError(f"{self} does not exist; check the path, or create it with `ilmek db upgrade`")

    async def connect(self) -> Any:
        """A new asyncpg or aiosqlite connection, which the caller closes."""
        forks_before, connection = forks.count(), await self._connect()
        if self.dialect == "sqlite" or forks.count() == forks_before:
            return connection
        # The child has the socket, and could not know to let go. Once only, or frequent forks would keep us out.
        connection.terminate()
        return await self._connect()

    async def _connect(self) -> Any:
        opening = greenlet_spawn(self._check_out, self._template.pool.recreate())
        pooled = await self._uninterrupted(opening, undo=lambda pooled: greenlet_spawn(pooled.invalidate))
        connection = pooled.driver_connection
        pooled.detach()
        if self.dialect != "sqlite":
            forks.detach_in_child(connection)
        return connection

    async def run_sync(self, work: Callable[[Connection], T]) -> T:
        """Call `work` with a new SQLAlchemy connection, and close it."""

        def connected() -> T:
            pool = self._template.pool.recreate()
            try:
                with Connection(self._template.sync_engine, self._check_out(pool)) as connection:
                    if self.dialect == "sqlite" and not self._knows_file:
                        self._ask_for_file(connection)
                    return work(connection.execution_options(schema_translate_map=None))
            finally:
                pool.dispose()

        async with self.in_use():
            return await self._uninterrupted(greenlet_spawn(connected))

    def _ask_for_file(self, connection: Connection) -> None:
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        connection.rollback()
        if not path:
            raise in_memory_error()
        if os.path.realpath(self.label) != os.path.realpath(path):
            self.label = path
            forks.empty_before_fork(connection.engine, path)
        self._knows_file = True

    async def _uninterrupted(
        self, work: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[object]] | None = None
    ) -> T:
        """On SQLite, put a cancellation off until `work` ends: aiosqlite leaks a connection cancelled as it opens."""
        if self.dialect != "sqlite":
            return await work
        task = start_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await outlast(task)
            if not task.cancelled() and task.exception() is None and undo is not None:
                await undo(task.result())
            raise

    def _check_out(self, pool: Pool) -> PoolProxiedConnection:
        error_type = self._template.dialect.loaded_dbapi.Error
        try:
            return pool.connect()
        except error_type as error:  # wrapped as an engine would, which a bare pool does not
            raise DBAPIError.instance(None, None, error, error_type) from error
        except asyncio.CancelledError as cancellation:
            asyncpg_internals.forget_connect(cancellation)
            raise


def _connect_to_one_of(hosts: Hosts, dialect: Dialect, record: object, args: Any, arguments: dict[str, Any]) -> Any:
    return hosts.connect(partial(dialect.connect, *args, **arguments))


def _address_of(source: object) -> Address:
    if isinstance(source, AsyncEngine):
        if source.name == "sqlite":
            return Address(source.url, {}, sqlite_path(source.url))
        source = source.url
    if isinstance(source, URL):
        return parse_url_object(source)
    if not isinstance(source, str):
        raise ArgumentError(
            f"SQLCheckpointer takes a URL such as sqlite:///threads.db, or an engine from create_async_engine, "
            f"not {type(source).__name__}"
        )
    return parse_url(source)


def _checked_schema(schema: object, dialect: str) -> str | None:
    if schema is None:
        return None
    if not (isinstance(schema, str) and schema.isprintable() and 0 < len(schema.encode()) <= _MAX_IDENTIFIER_BYTES):
        raise ArgumentError(f"schema must be a printable name of 1 to {_MAX_IDENTIFIER_BYTES} bytes")
    if dialect == "sqlite":
        raise ArgumentError("SQLite has no schemas; leave schema out, and use another file to keep threads apart")
    return schema
