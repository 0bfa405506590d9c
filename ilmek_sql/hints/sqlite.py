"""SQLite tells nobody of a commit, but `PRAGMA data_version` shows at no cost whether there has been one."""

import sqlite3
from collections.abc import Sequence
from functools import partial

import sqlalchemy as sa

from ilmek.storage.hints import Topic
from ilmek_sql.hints.link import FIRST_GAP, Marks, PollingLink, thread_marks
from ilmek_sql.queries.statements import Statements, text
from ilmek_sql.sqlite.driver import SQLiteDriver
from ilmek_sql.sqlite.writes import execute


class SQLiteLink(PollingLink):
    def __init__(self, driver: SQLiteDriver) -> None:
        super().__init__(driver)
        self._reader = driver.reader
        self._version: object = None

    async def _look(self, topics: Sequence[Topic]) -> float:
        known = self._version if all(map(self._marks.__contains__, topics)) else None
        self._version, marks = await self._reader.call(partial(self._read, topics, known))
        if marks is not None:
            self._compare(topics, marks)
        return FIRST_GAP

    def _read(
        self, topics: Sequence[Topic], known: object, connection: sqlite3.Connection
    ) -> tuple[object, Marks | None]:
        # The number means something only on one connection, and a fork replaces the connection.
        version = connection, connection.execute("PRAGMA data_version").fetchall()
        if version == known:
            return version, None
        sql = self._driver.sql
        return version, {
            topic: execute(connection, sql.get(_mark, topic.kind), {"name": topic.name}).fetchall() for topic in topics
        }


def _mark(sql: Statements, kind: str) -> sa.ClauseElement:
    threads = sql.tables.threads
    if kind != "due":
        return thread_marks(sql, kind, threads.c.thread_id == text("name"))
    return sa.select(sa.func.max(threads.c.due_at)).where(threads.c.graph == text("name"), threads.c.due_at <= sql.now)
