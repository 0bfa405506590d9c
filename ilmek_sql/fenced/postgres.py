"""A `transaction` on PostgreSQL. It locks its thread's row only at the end, so a frozen process can be taken over."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import asyncpg
import sqlalchemy as sa
from sqlalchemy.pool import ConnectionPoolEntry

from ilmek.aio import start_task
from ilmek.storage.rows import EntryRow
from ilmek_sql.connect.failures import DRIVER_ERRORS
from ilmek_sql.fenced.attempt import Attempt
from ilmek_sql.fenced.session import GuardedSession, Work
from ilmek_sql.postgres import activity, writes
from ilmek_sql.postgres.driver import PostgresDriver
from ilmek_sql.queries import statements

_LEAST_IDLE_SECONDS, _MOST_IDLE_SECONDS = 1.0, 3600.0
# What the function may set that would misdirect, forbid or cut short our insert. The first one also resets the second.
_SETTINGS = ("session_authorization", "role", "search_path", "statement_timeout", "lock_timeout")
_CURRENT_SETTINGS = [sa.func.current_setting(name) for name in _SETTINGS]
_TERMINATION_PATIENCE = 5.0
_OPENED_AT = "ilmek_opened_at"


class PostgresAttempt(Attempt[PostgresDriver]):
    _on_server: statements.Values | None = None  # identifies this transaction in pg_stat_activity

    async def _transact(self, work: Work) -> EntryRow | None:
        self._patience = self._driver.patience
        await self._check_out()
        try:
            settings = await self._begin()
            entry = await self._call_watched(work)
            if not await self._record(entry, settings):
                return None
            await self._commit()
            return entry
        except TimeoutError:
            if self._running_function is None:
                self._driver.doubt_connections()
            raise
        finally:
            await self._end()

    async def _wait_for_the_end(self) -> None:
        await self._driver.write(self._driver.sql.get(writes.wait_for_writes), self._place)

    async def _check_out(self) -> None:
        """Pass over pooled connections from before the last silence or demotion. Each would cost a try."""
        engine = self._driver.engine
        if not sa.event.contains(engine.sync_engine, "connect", _note_opening):
            sa.event.listen(engine.sync_engine, "connect", _note_opening)
        doubted_at = self._driver.doubted_at
        while True:
            self._connection = await engine.connect()
            if doubted_at is None or self._connection.info.get(_OPENED_AT, doubted_at - 1) >= doubted_at:
                return
            try:
                if isinstance(
                    raw := (await self._connection.get_raw_connection()).driver_connection, asyncpg.Connection
                ):
                    raw.terminate()  # SQLAlchemy would wait for a goodbye
                await self._connection.invalidate()
            finally:
                await self._connection.close()

    async def _begin(self) -> list[str]:
        """Gives the settings that the transaction starts with."""
        pooled = await self._connection.get_raw_connection()
        if getattr(pooled.dbapi_connection, "autocommit", False):
            await self._connection.execution_options(isolation_level="READ COMMITTED")
        await self._connection.begin()
        facts = sa.select(
            statements.fence(self._driver.sql).exists(),
            sa.func.current_setting("transaction_read_only"),
            sa.func.pg_backend_pid(),
            sa.func.transaction_timestamp(),
            *_CURRENT_SETTINGS,
        )
        row: Sequence[Any] = (await self._execute(facts, self._place)).one()
        is_held, read_only, pid, began, *settings = row
        if read_only == "on":
            self._driver.doubt_connections()
            raise asyncpg.ReadOnlySQLTransactionError("the connection is read-only")
        if not is_held:
            raise self._lease_lost()
        self._on_server = {"pid": pid, "began": began, "seconds": self._driver.patience / 2}
        return settings

    async def _call_watched(self, work: Work) -> EntryRow:
        """The function's statements may take any time, so only the server can tell slow from silent."""
        guarded = GuardedSession(self._connection, self._key)
        try:
            async with asyncio.timeout(None) as silence:
                watcher = start_task(self._watch(guarded, silence))
                try:
                    return await self._call(guarded, work)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if silence.expired():
                self._running_function = None
            raise

    async def _watch(self, guarded: GuardedSession, silence: asyncio.Timeout) -> None:
        driver = self._driver
        assert self._on_server is not None
        while True:
            await asyncio.sleep(driver.patience / 2)
            if (since := guarded.waiting_since) is not None and time.monotonic() - since > driver.patience:
                with suppress(*DRIVER_ERRORS):
                    is_working = await driver.read(driver.sql.get(activity.at_work), self._on_server)
                    if not is_working and guarded.waiting_since == since:
                        return silence.reschedule(0)

    async def _record(self, entry: EntryRow, our_settings: list[str]) -> bool:
        """Insert the entry under the lease. The function's settings then hold again, for deferred triggers."""
        # If this process freezes before its COMMIT, the server lets go of the row by itself.
        idle = f"{min(max(self._port.lease, _LEAST_IDLE_SECONDS), _MOST_IDLE_SECONDS) * 1000:.0f}"
        limit_idling = sa.func.set_config("idle_in_transaction_session_timeout", idle, True)
        row: Sequence[Any] = (await self._execute(sa.select(limit_idling, *_CURRENT_SETTINGS), {})).one()
        their_settings = list(row[1:])
        await self._change_settings(their_settings, our_settings)
        values = {"uid": self._reservation.uid, "held": self._reservation.lease}
        writes.bind_rows(values, "journal", [entry])
        is_inserted = (await self._execute(writes.lone_row(self._driver.sql, "journal"), values)).rowcount
        await self._change_settings(our_settings, their_settings)
        return is_inserted > 0

    async def _change_settings(self, old: list[str], new: list[str]) -> None:
        if old != new:
            first = 0 if old[0] != new[0] else 1
            changes = [sa.func.set_config(*each, True) for each in zip(_SETTINGS[first:], new[first:], strict=True)]
            await self._execute(sa.select(*changes), {})

    async def _end(self) -> None:
        try:
            await self._roll_back()
            was_lost = self._connection.invalidated
        finally:
            await self._connection.close()
        # A server that has not noticed the loss keeps the transaction's locks, which the next try would wait for.
        if was_lost and self._on_server is not None:
            with suppress(*DRIVER_ERRORS):
                async with asyncio.timeout(_TERMINATION_PATIENCE):
                    await self._driver.read(self._driver.sql.get(activity.termination), self._on_server)


def _note_opening(connection: Any, record: ConnectionPoolEntry) -> None:
    record.info[_OPENED_AT] = time.monotonic()
