"""Drivers that run the checkpointer's own statements in the application's transaction, and commit nothing."""

import asyncio
import copy
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from ilmek_sql.client import Client
from ilmek_sql.connect.failures import DRIVER_ERRORS
from ilmek_sql.driver import Driver
from ilmek_sql.loops import DriverPerLoop
from ilmek_sql.postgres.connection import Connection
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.postgres.pool import Method
from ilmek_sql.queries.changes import Rows
from ilmek_sql.queries.statements import Statement, Values
from ilmek_sql.sqlite.driver import SQLiteDriver

T = TypeVar("T")


class SessionFailure(Exception):
    """Carries the session's error past the checkpointer's retries, since only a whole transaction can be repeated."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Borrowed:
    """The session's connection, with those methods of `sqlite3.Connection` and of our writer that the drivers use."""

    def __init__(self, connection: AsyncConnection) -> None:
        assert connection.sync_connection is not None
        self._connection = connection
        self._sync = connection.sync_connection

    def execute(self, sql: str, arguments: Sequence[Any]) -> sa.CursorResult[Any]:
        if self._sync.dialect.paramstyle != "pyformat":
            return self._sync.exec_driver_sql(sql, tuple(arguments))
        # For psycopg, which names its parameters, and takes only a list for an array.
        named = {str(at): list(each) if isinstance(each, tuple) else each for at, each in enumerate(arguments, 1)}
        return self._sync.exec_driver_sql(re.sub(r"\$(\d+)", r"%(\1)s", sql.replace("%", "%%")), named)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> sa.CursorResult[Any]:
        return self._sync.exec_driver_sql(sql, list(map(tuple, rows)))

    async def call(self, job: Callable[[Any], T]) -> T:
        try:
            return await self._connection.run_sync(lambda _: job(self))
        except DRIVER_ERRORS as error:
            raise SessionFailure(error) from None

    commit = call


class _SQLite(SQLiteDriver):
    def __init__(self, client: Client, connection: AsyncConnection) -> None:
        super().__init__(client.database, client.sql, client.lease)
        borrowed: Any = _Borrowed(connection)
        self.reader = self.writer = borrowed


class _Postgres(PostgresDriver):
    def __init__(self, client: Client, connection: AsyncConnection) -> None:
        super().__init__(client.database, client.sql, client.lease)
        self._borrowed = _Borrowed(connection)

    def read(self, statement: Statement, values: Values) -> Coroutine[Any, Any, Rows]:
        return self._borrowed.call(lambda each: each.execute(statement.sql, statement.arguments(values)).fetchall())

    read_page = read

    def _write(self, method: Method[T], statement: Statement, values: Values, may_cancel: bool = False) -> Awaitable[T]:
        def write(connection: _Borrowed) -> Any:
            result = connection.execute(statement.sql, statement.arguments(values))
            return result.rowcount if method is Connection.count else result.fetchall()

        return self._borrowed.call(write)


class _Drivers:
    """Other event loops, such as the one that reads the metrics, get the checkpointer's own connections."""

    def __init__(self, borrowed: Driver, own: DriverPerLoop) -> None:
        self._loop, self._borrowed, self._own = asyncio.get_running_loop(), borrowed, own
        self.open, self.close = own.open, own.close

    def current(self) -> Driver | None:
        return self._borrowed if asyncio.get_running_loop() is self._loop else self._own.current()


def borrowing(client: Client, connection: AsyncConnection) -> Client:
    """A client that is the same but for its connection."""
    kind = _SQLite if client.database.dialect == "sqlite" else _Postgres
    borrower = copy.copy(client)
    borrower.drivers = cast(DriverPerLoop, _Drivers(kind(client, connection), client.drivers))
    return borrower
