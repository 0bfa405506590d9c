"""SQLite through aiosqlite: one connection that reads, and one that writes."""

from collections.abc import Awaitable, Sequence

from sqlalchemy.ext.asyncio import AsyncEngine

from ilmek.storage.rows import CheckpointRow, EntryRow, Transition
from ilmek_sql.connect import forks
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.write_lock import BRIEF_WAIT, LOCK_PATIENCE
from ilmek_sql.driver import Driver
from ilmek_sql.queries.changes import Changes, Rows
from ilmek_sql.queries.statements import Statement, Statements, Values
from ilmek_sql.renewals import Outcomes, Renewal
from ilmek_sql.sqlite.connection import Connection
from ilmek_sql.sqlite.writer import Writer
from ilmek_sql.sqlite.writes import Writes, execute


class SQLiteDriver(Driver):
    def __init__(self, database: Database, sql: Statements, lease: float) -> None:
        super().__init__(database, sql, lease)
        self.writer = Writer(Connection(database, BRIEF_WAIT))
        self.reader = Connection(database, LOCK_PATIENCE)

    async def open(self) -> None:
        await self.writer.connection.open()

    async def close(self) -> None:
        self.closed = True
        try:
            await self.reader.close()
        finally:
            await self.writer.connection.close()
            await super().close()

    def close_without_loop(self) -> None:
        self.closed = True
        self.reader.close_without_loop()
        self.writer.connection.close_without_loop()
        if self._own_engine is not None:
            forks.empty_pool(self._own_engine.pool)

    def read(self, statement: Statement, values: Values) -> Awaitable[Rows]:
        return self.reader.call(lambda connection: execute(connection, statement, values).fetchall())

    def read_each(self, statement: Statement, values: Sequence[Values]) -> Awaitable[Sequence[Rows]]:
        return self.reader.call(lambda connection: [execute(connection, statement, each).fetchall() for each in values])

    async def write(self, statement: Statement, values: Values) -> int:
        return await self.writer.commit(lambda connection: execute(connection, statement, values).rowcount)

    def transition(self, transition: Transition, duration: int, changes: Changes | None) -> Awaitable[bool]:
        return self.writer.commit(
            lambda connection: Writes(connection, self.sql).transition(transition, duration, changes)
        )

    def append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoints: Sequence[CheckpointRow],
        changes: Changes | None,
    ) -> Awaitable[bool]:
        return self.writer.commit(
            lambda connection: Writes(connection, self.sql).append(uid, lease, entries, checkpoints, changes)
        )

    async def renew(self, renewal: Renewal) -> bool:
        self.writer.refuse_inside_transaction()
        return bool(await self.renewals.renew(renewal))

    async def drop_thread(self, uid: int, revision: int | None) -> bool:
        return await self.writer.commit(lambda connection: Writes(connection, self.sql).drop_thread(uid, revision))

    async def _renew_waiting(self) -> Outcomes:
        return await self.writer.commit(lambda connection: Writes(connection, self.sql).renew(self.renewals.waiting()))

    def _adopt(self, engine: AsyncEngine) -> None:
        forks.empty_before_fork(engine.sync_engine, self.database.label)
