"""Many threads' rows in one statement, which has one parameter however many they are."""

from collections.abc import Sequence

import sqlalchemy as sa
from pydantic_core import to_json

from ilmek.storage.rows import ThreadRow
from ilmek.storage.stopping.batches import RowBatches
from ilmek_sql.client import Client
from ilmek_sql.queries.statements import Statements, text


class SQLRowBatches(RowBatches):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read_rows(self, thread_ids: Sequence[str]) -> Sequence[ThreadRow]:
        rows = await self._client.read({"thread_ids": to_json(thread_ids).decode()}, _rows)
        return list(map(self._client.encryption.listed_thread, rows))


def _rows(sql: Statements) -> sa.ClauseElement:
    threads, ids = sql.tables.threads, text("thread_ids")
    if sql.dialect.name == "sqlite":
        listed = sa.select(sa.func.json_each(ids).table_valued("value").c.value)
        return sa.select(threads).where(threads.c.thread_id.in_(listed))
    # With an array the planner takes the index, where it would guess at a join's size and might scan the table.
    array = sa.func.array(sa.select(sa.func.json_array_elements_text(sa.cast(ids, sa.JSON))).scalar_subquery())
    return sa.select(threads).where(threads.c.thread_id == sa.any_(array))
