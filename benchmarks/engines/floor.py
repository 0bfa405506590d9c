"""The least that a durable step can cost: one committed single-row insert on the bare async driver."""

from typing import Any, Self

import aiosqlite
import asyncpg

from benchmarks.workloads import Stopwatch, check


class Engine:
    def __init__(self, url: str) -> None:
        self._url = url
        self._is_sqlite = url.startswith("sqlite")
        self._rows = 0

    async def __aenter__(self) -> Self:
        self._connection: Any
        if self._is_sqlite:
            self._connection = await aiosqlite.connect(self._url.removeprefix("sqlite:///"), isolation_level=None)
            await self._connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
        else:
            self._connection = await asyncpg.connect(self._url)
        await self._connection.execute("CREATE TABLE floor (id INTEGER PRIMARY KEY, value TEXT)")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connection.close()

    async def steps(self, size: int) -> float:
        connection = self._connection
        with Stopwatch() as watch:
            for number in range(self._rows, self._rows + size):
                if self._is_sqlite:
                    await connection.execute("INSERT INTO floor VALUES (?, ?)", (number, "1"))
                else:
                    await connection.execute("INSERT INTO floor VALUES ($1, $2)", number, "1")
        self._rows += size
        fetch = connection.execute_fetchall if self._is_sqlite else connection.fetch
        check((await fetch("SELECT count(*) FROM floor"))[0][0], self._rows)
        return watch.seconds

    loop = steps
