"""One of the checkpointer's own asyncpg connections, made directly or through a pooler."""

from collections.abc import Sequence
from typing import Any

from ilmek_sql.connect import asyncpg_internals
from ilmek_sql.queries.changes import Rows

# Every statement here follows one index, and must do so even if it was planned while the table was small or unanalysed.
_PLANNER_SETTINGS = (
    "plan_cache_mode = force_generic_plan",
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "enable_sort = off",
    "enable_incremental_sort = off",
    "jit = off",
)
# A stricter level would only fail statements that wait for a row, which look at it again anyway.
_SESSION_SETTINGS = (*_PLANNER_SETTINGS, "default_transaction_isolation = 'read committed'")
_SET_FOR_SESSION = ";".join(f"SET {setting}" for setting in _SESSION_SETTINGS)
_BEGIN_WITH_SETTINGS = "BEGIN;" + ";".join(f"SET LOCAL {setting}" for setting in _PLANNER_SETTINGS)
_ABOUT_THE_SESSION = "SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'off'"


class Connection:
    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.is_direct = False
        self.is_writable = False
        self.idle_since = 0.0
        self._prepared: dict[str, Any] = {}

    async def set_up(self, lock_timeout: float, timeout: float) -> None:
        """Behind a pooler, a session may keep no setting. A pooler shows by greeting with a made-up process id."""
        [(pid, self.is_writable)] = await self.fetch(_ABOUT_THE_SESSION, (), timeout)
        self.is_direct = pid == self.raw.get_server_pid()
        if self.is_direct:
            milliseconds = min(round(lock_timeout * 1000), 2**31 - 1)
            await self.raw.execute(f"{_SET_FOR_SESSION};SET lock_timeout = {milliseconds}", timeout=timeout)

    async def fetch(self, sql: str, arguments: Sequence[Any], timeout: float) -> Rows:
        prepared = self._prepared.get(sql) or await self._prepare(sql, timeout)
        rows: Rows = await prepared.fetch(*arguments, timeout=timeout)
        return rows

    async def fetch_many(self, sql: str, arguments: Sequence[Sequence[Any]], timeout: float) -> Rows:
        """The rows of one execution for each item of `arguments`, in one round trip."""
        prepared = self._prepared.get(sql) or await self._prepare(sql, timeout)
        rows: Rows = await prepared.fetchmany(arguments, timeout=timeout)
        return rows

    async def fetch_page(self, sql: str, arguments: Sequence[Any], timeout: float) -> Rows:
        if self.is_direct:
            return await self.fetch(sql, arguments, timeout)
        await self.raw.execute(_BEGIN_WITH_SETTINGS, timeout=timeout)
        rows = await self.fetch(sql, arguments, timeout)
        await self.raw.execute("COMMIT", timeout=timeout)
        return rows

    async def count(self, sql: str, arguments: Sequence[Any], timeout: float) -> int:
        prepared = self._prepared.get(sql) or await self._prepare(sql, timeout)
        await prepared.fetch(*arguments, timeout=timeout)
        return _count(prepared.get_statusmsg())

    async def count_script(self, script: str, arguments: Sequence[Any], timeout: float) -> int:
        return _count(await self.raw.execute(script, *arguments, timeout=timeout))

    async def _prepare(self, sql: str, timeout: float) -> Any:
        name = f"ilmek_{len(self._prepared)}" if self.is_direct else ""
        prepared = self._prepared[sql] = await self.raw.prepare(sql, name=name, timeout=timeout)
        if not name:
            asyncpg_internals.send_text_each_time(prepared)
        return prepared


def _count(status: str) -> int:
    return int(status.rpartition(" ")[2])
