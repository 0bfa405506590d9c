"""A graph's due threads and open pauses, counted by the database."""

from collections.abc import Sequence

import sqlalchemy as sa

from ilmek.storage.upkeep.backlog import BacklogRow, Backlogs
from ilmek_sql.client import Client
from ilmek_sql.queries.pages import is_open
from ilmek_sql.queries.statements import Statements, text


class SQLBacklogs(Backlogs):
    def __init__(self, client: Client) -> None:
        self._client = client
        self.place = (client.database.label, client.database.schema)

    async def read_backlog(self, graph: str) -> Sequence[BacklogRow]:
        [(now, threads, due_at, pauses, asked_at)] = await self._client.read({"graph": graph}, _backlog)
        return [
            BacklogRow(graph, part, size, max(now - since, 0) if size else 0)
            for part, size, since in (("due", threads, due_at), ("pauses", pauses, asked_at))
        ]


def _backlog(sql: Statements) -> sa.ClauseElement:
    threads, pauses = sql.tables.threads, sql.tables.pauses
    due = sa.select(sa.func.count(), sa.func.min(threads.c.due_at))
    asked = sa.select(sa.func.count(), sa.func.min(pauses.c.created_at))
    first = due.where(threads.c.graph == text("graph"), threads.c.due_at <= sql.now).subquery()
    second = asked.where(pauses.c.graph == text("graph"), is_open(sql)).subquery()
    return sa.select(sql.now, first, second).select_from(first.join(second, sa.true()))
