"""PostgreSQL through asyncpg: a small pool for reads and writes, and one connection that only renews leases."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import asyncpg
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncEngine

from ilmek.storage.rows import CheckpointRow, EntryRow, Transition
from ilmek_sql.connect import asyncpg_internals, forks
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.failures import DRIVER_ERRORS, is_out_of_connections
from ilmek_sql.driver import Driver, thread_values
from ilmek_sql.postgres import writes
from ilmek_sql.postgres.connection import Connection
from ilmek_sql.postgres.pool import Method, Pool
from ilmek_sql.postgres.shared_statements import Write, read_all, shared_append, shared_transition, write_all
from ilmek_sql.postgres.sharing import Sharing
from ilmek_sql.postgres.writes import bind_changes, bind_rows
from ilmek_sql.queries.changes import Changes, Rows
from ilmek_sql.queries.statements import Statement, Statements, Values
from ilmek_sql.renewals import Outcomes, Renewal

T = TypeVar("T")

_LEAST_PATIENCE = 20.0
_LEAST_RENEWAL_PATIENCE = 1.0
_REMOVAL_PATIENCE = 600.0
# The server gives up on a lock before the client gives up on the server, so that a lock is not taken for silence.
_LOCK_SHARE_OF_PATIENCE = 0.75


class PostgresDriver(Driver):
    def __init__(self, database: Database, sql: Statements, lease: float) -> None:
        super().__init__(database, sql, lease)
        self.patience = max(lease, _LEAST_PATIENCE)
        """Seconds of silence after which a connection counts as dead."""
        self.doubted_at: float | None = None
        self._renewal_patience = max(lease / 4, _LEAST_RENEWAL_PATIENCE)
        self._renewal_timeouts = 0
        self._pool = Pool(database.max_connections, partial(self._connect, self.patience), self.doubt_connections)
        self._renewer = Pool(1, partial(self._connect, self._renewal_patience), self.doubt_connections)
        # Listings that are stuck, as behind a lock on the inbox, leave a connection for the runs.
        self._listings = asyncio.Semaphore(max(database.max_connections - 1, 1))
        self._is_direct = False  # behind a pooler, a shared statement would be planned anew each time, and badly
        self._shared_writes = Sharing[Write, bool](self._pool, partial(write_all, sql), self.patience, may_cancel=False)
        self._shared_reads: dict[Statement, Sharing[list[Any], Rows]] = {}
        self._opened: WeakSet[Any] = WeakSet()
        self._unanswered: set[int] = set()  # the uids of transitions that may have committed

    async def open(self) -> None:
        """Connections are made as they are needed."""

    async def close(self) -> None:
        self.closed = True
        try:
            await self._pool.close()
        finally:
            await self._renewer.close()
            await super().close()

    def close_without_loop(self) -> None:
        self.closed = True
        for raw in list(self._opened):
            asyncpg_internals.close_without_loop(raw)

    def doubt_connections(self) -> None:
        """What silenced or demoted one connection has most likely done so to the others."""
        self.doubted_at = time.monotonic()
        self._pool.drop_idle()
        self._renewer.drop_idle()

    async def connect_apart(self) -> Connection:
        """A connection outside the pools, which the caller closes."""
        return await self._connect(self.patience, self.patience)

    def read(self, statement: Statement, values: Values) -> Awaitable[Rows]:
        arguments = statement.arguments(values)
        return self._pool.run(Connection.fetch, statement.sql, arguments, self.patience, may_cancel=True)

    def read_each(self, statement: Statement, values: Sequence[Values]) -> Awaitable[Sequence[Rows]]:
        def read(connection: Connection, _sql: str, reads: Sequence[Any], timeout: float) -> Awaitable[list[Rows]]:
            return read_all(statement, connection, list(reads), timeout)

        return self._pool.run(read, "", list(map(statement.arguments, values)), self.patience, may_cancel=True)

    async def read_shared(self, statement: Statement, values: Values) -> Rows:
        if (sharing := self._shared_reads.get(statement)) is None:
            sharing = Sharing(self._pool, partial(read_all, statement), self.patience, may_cancel=True)
            self._shared_reads[statement] = sharing
        if self._is_direct and sharing.has_company() and (rows := await sharing.join(statement.arguments(values))):
            return rows
        return await self.read(statement, values)

    async def read_page(self, statement: Statement, values: Values) -> Rows:
        arguments = statement.arguments(values)
        async with self._listings:
            return await self._pool.run(Connection.fetch_page, statement.sql, arguments, self.patience, may_cancel=True)

    async def write(self, statement: Statement, values: Values) -> int:
        return await self._write(Connection.count, statement, values)

    async def write_rows(self, statement: Statement, values: Values) -> Rows:
        """Commit one statement and give its rows."""
        return await self._write(Connection.fetch, statement, values)

    async def transition(self, transition: Transition, duration: int, changes: Changes | None) -> bool:
        uid = transition.thread.uid
        try:
            shares = not (changes or transition.if_lapsed) and self._has_company()
            write = shared_transition(transition, duration) if shares else None
            # A shared write that stored nothing goes alone, since only its own statement can say whether it is refused.
            is_stored = bool(
                (write and await self._shared_writes.join(write))
                or await self._transition_alone(transition, duration, changes)
            )
        except DRIVER_ERRORS:
            self._unanswered.add(uid)
            raise
        if uid in self._unanswered:
            if not is_stored:  # perhaps because the earlier try committed, which the caller will take as durable
                await self.write(self.sql.get(writes.wait_for_standbys), {"uid": uid})
            self._unanswered.discard(uid)
        return is_stored

    def _has_company(self) -> bool:
        return self._is_direct and self._shared_writes.has_company()

    def _transition_alone(self, transition: Transition, duration: int, changes: Changes | None) -> Awaitable[Rows]:
        values = thread_values(transition, duration)
        statement = self.sql.get(
            writes.transition,
            transition.thread.revision == 1,
            bind_rows(values, "journal", transition.entries),
            bind_rows(values, "checkpoints", transition.checkpoints),
            bind_rows(values, "pauses", transition.opened),
            bind_rows(values, "requests", () if transition.request_id is None else [(transition.request_id,)]),
            bind_rows(values, "closed", [(token,) for token in transition.closed]),
            bind_changes(values, changes) if changes else (),
        )
        return self._write(Connection.fetch, statement, values)

    async def append(
        self,
        uid: int,
        lease: str,
        entries: Sequence[EntryRow],
        checkpoints: Sequence[CheckpointRow],
        changes: Changes | None,
    ) -> bool:
        write = shared_append(uid, lease, entries, checkpoints) if not changes and self._has_company() else None
        if write and await self._shared_writes.join(write):
            return True
        values = {"uid": uid, "held": lease}
        shape = bind_rows(values, "journal", entries), bind_rows(values, "checkpoints", checkpoints)
        if len(entries) + len(checkpoints) == 1 and not changes:
            statement = self.sql.get(writes.lone_row, "journal" if entries else "checkpoints")
            if await self._write(Connection.count, statement, values, may_cancel=True):
                return True
        statement = self.sql.get(writes.append, *shape, bind_changes(values, changes) if changes else ())
        return bool(await self._write(Connection.fetch, statement, values, may_cancel=True))

    async def renew(self, renewal: Renewal) -> bool:
        give_up = time.monotonic() + self._renewal_patience
        while (is_held := await self.renewals.renew(renewal)) is None:
            if time.monotonic() > give_up:
                raise asyncpg.LockNotAvailableError("the thread's row is locked")
            await asyncio.sleep(0.01)
        return is_held

    async def drop_thread(self, uid: int, revision: int | None) -> bool:
        script = writes.thread_removal(self.sql, uid, revision)
        return bool(await self._pool.run(Connection.count_script, script, (), _REMOVAL_PATIENCE, may_cancel=True))

    def _write(self, method: Method[T], statement: Statement, values: Values, may_cancel: bool = False) -> Awaitable[T]:
        return self._pool.run(method, statement.sql, statement.arguments(values), self.patience, may_cancel=may_cancel)

    async def _renew_waiting(self) -> Outcomes:
        statement = self.sql.get(writes.renewals)

        async def renew(connection: Connection, sql: str, _: object, timeout: float) -> Outcomes:
            if not (batch := self.renewals.waiting()):
                return ()
            rows = await connection.fetch(sql, statement.arguments(writes.renewal_values(batch)), timeout)
            return [(batch[place - 1], is_held) for place, is_held in rows]

        # A server that is slow, and not silent, gets twice as long each time.
        patience = min(self._renewal_patience * 2**self._renewal_timeouts, self.patience)
        try:
            async with asyncio.timeout(patience + _LEAST_RENEWAL_PATIENCE):  # it bounds the connecting
                outcomes = await self._run_renewal(renew, statement.sql, patience)
        except TimeoutError:
            self._renewal_timeouts = min(self._renewal_timeouts + 1, 5)
            raise
        self._renewal_timeouts = 0
        return outcomes

    async def _run_renewal(self, renew: Method[Outcomes], sql: str, patience: float) -> Outcomes:
        try:
            return await self._renewer.run(renew, sql, (), patience, may_cancel=True)
        except DRIVER_ERRORS as error:
            if not is_out_of_connections(error):
                raise
        return await self._pool.run(renew, sql, (), patience, may_cancel=True)

    async def _connect(self, usual_patience: float, timeout: float) -> Connection:
        async with asyncio.timeout(self.patience):
            connection = Connection(await self.database.connect())
        self._opened.add(connection.raw)
        try:
            await connection.set_up(usual_patience * _LOCK_SHARE_OF_PATIENCE, timeout)
        except BaseException:
            connection.raw.terminate()
            raise
        self._is_direct = connection.is_direct
        self.database.was_writable |= connection.is_writable
        return connection

    def _adopt(self, engine: AsyncEngine) -> None:
        opened = self._opened

        @event.listens_for(engine.sync_engine, "connect")
        def track(connection: Any, record: object) -> None:
            opened.add(connection.driver_connection)
            forks.detach_in_child(connection.driver_connection)
