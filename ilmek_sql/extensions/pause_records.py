"""A pause by its token, a thread by its uid, and pruning that spares some kinds of entry."""

from collections.abc import Sequence

import sqlalchemy as sa

from ilmek.storage.people.records import PauseRecords
from ilmek.storage.rows import PauseRow
from ilmek_sql.client import Client
from ilmek_sql.queries.statements import Statements, entry_removal, number, text


class SQLPauseRecords(PauseRecords):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read_pause(self, token: str) -> PauseRow | None:
        rows = await self._client.read({"token": token}, _pause)
        return self._client.encryption.open(PauseRow._make(rows[0])) if rows else None

    async def read_thread_id(self, uid: int) -> str | None:
        rows = await self._client.read({"uid": uid}, _thread_id)
        return str(rows[0][0]) if rows else None

    async def drop_entries(self, uid: int, *, before: int, limit: int, spared: Sequence[str]) -> int:
        return await self._client.write({"uid": uid, "before": before, "limit": limit}, entry_removal, tuple(spared))


def _pause(sql: Statements) -> sa.ClauseElement:
    return sa.select(sql.tables.pauses).where(sql.tables.pauses.c.token == text("token"))


def _thread_id(sql: Statements) -> sa.ClauseElement:
    return sa.select(sql.tables.threads.c.thread_id).where(sql.tables.threads.c.uid == number("uid"))
