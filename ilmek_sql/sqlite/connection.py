"""One of the checkpointer's own SQLite connections. A fork closes it, and the next call opens it again."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ilmek.aio import last_scheduled
from ilmek_sql.connect import aiosqlite_internals, forks
from ilmek_sql.connect.database import Database
from ilmek_sql.connect.write_lock import execute_when_free, set_busy_timeout, take_over

T = TypeVar("T")

_LOG_PAGES = 256


class Connection:
    def __init__(self, database: Database, busy_timeout: float) -> None:
        self._database = database
        self._busy_timeout = busy_timeout
        self._opening = asyncio.Lock()
        self._guard = threading.Lock()  # another thread may fork at any moment
        self._link: Any = None  # aiosqlite's connection
        self._errands: list[aiosqlite_internals.Errand] = []  # not yet handed over; empty while there is no link
        self._stopping: Any = None
        self._is_closed = False
        forks.close_before_fork(self)

    async def call(self, job: Callable[[sqlite3.Connection], T]) -> T:
        """Run `job` in the connection's thread. Once the connection is open, it runs even if the caller is cancelled.

        Switching threads takes longer than most jobs, so those of one turn of the event loop go and come back together.
        """
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()
        while True:
            with self._guard:
                if self._link is not None:
                    self._errands.append((job, outcome))
                    if last_scheduled(loop) is None:
                        self._hand_over()
                    elif len(self._errands) == 1:
                        loop.call_soon(self._hand_over_guarded)
                    break
            await self.open()
        return await outcome

    def _hand_over(self) -> None:
        if self._errands:
            errands, self._errands = self._errands, []
            aiosqlite_internals.call_all(self._link, errands)

    def _hand_over_guarded(self) -> None:
        with self._guard:
            self._hand_over()

    async def open(self) -> None:
        async with self._opening, self._database.in_use():
            self._check_not_closed()
            if self._link is not None:
                return
            self._database.check_file(must_exist=True)
            link = await self._database.connect()
            try:
                await aiosqlite_internals.call(link, self._configure)
                self._check_not_closed()
            except BaseException:
                self._stopping = link
                aiosqlite_internals.stop(link)
                raise
            self._link = link

    async def close(self) -> None:
        self._is_closed = True
        with self._guard:
            self._hand_over()
            closing = self._link and aiosqlite_internals.call(self._link, lambda connection: connection.close())
            self._stop()
        if closing is not None:
            await closing

    def close_for_now(self) -> None:
        with self._guard:
            self._stop()
        if self._stopping is not None:
            aiosqlite_internals.join(self._stopping)

    def close_without_loop(self) -> None:
        self._is_closed = True
        self.close_for_now()

    def _stop(self) -> None:
        if self._link is not None:
            self._hand_over()
            self._stopping, self._link = self._link, None
            aiosqlite_internals.stop(self._stopping)

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise ConnectionAbortedError("the checkpointer was closed")

    def _configure(self, connection: sqlite3.Connection) -> None:
        connection.row_factory = None
        set_busy_timeout(connection, self._busy_timeout)
        take_over(connection)
        connection.isolation_level = None
        execute_when_free(connection, "PRAGMA journal_mode=WAL")
        # Syncing a log that grows costs about twice as much as one that is overwritten. A short log wraps sooner.
        connection.execute(f"PRAGMA wal_autocheckpoint={_LOG_PAGES}").close()
