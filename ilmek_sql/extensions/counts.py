"""Threads counted by the database, in one pass over their table."""

from collections.abc import Sequence

import sqlalchemy as sa

from ilmek.storage.upkeep.stats import CountRow, Counts
from ilmek_sql.client import Client
from ilmek_sql.queries.pages import has_lapsed
from ilmek_sql.queries.statements import Statements


class SQLCounts(Counts):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read_counts(self) -> Sequence[CountRow]:
        return [CountRow._make(row) for row in await self._client.read({}, _counts)]


def _counts(sql: Statements) -> sa.ClauseElement:
    threads = sql.tables.threads
    is_stalled = sa.and_(threads.c.status == "running", has_lapsed(sql))
    status = sa.case((is_stalled, "stalled"), else_=threads.c.status).label("status")
    rows = sa.select(threads.c.graph, status, threads.c.updated_at).subquery()
    group = (rows.c.graph, rows.c.status)
    return sa.select(*group, sa.func.count(), sa.func.min(rows.c.updated_at)).group_by(*group)
