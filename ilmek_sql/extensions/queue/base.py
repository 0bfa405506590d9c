"""What the queue does alike on both databases."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ilmek.storage.queue.claims import Claims, LaneRow, UsageRow
from ilmek.storage.queue.ticks import Ticks
from ilmek.storage.rows import ThreadRow
from ilmek_sql.client import Client
from ilmek_sql.extensions.queue import statements
from ilmek_sql.extensions.queue.statements import listed
from ilmek_sql.queries.statements import LOWEST
from ilmek_sql.queries.thread_rows import thread_row

_NAMES_AT_ONCE = 256  # an old SQLite takes 999 values and 500 unions in a statement


class SQLQueue(Claims, Ticks):
    """Without `gives_state`, a claim leaves the reading of a thread to the checkpointer's own `read_state`."""

    def __init__(self, client: Client, lease: float, *, gives_state: bool) -> None:
        self._client = client
        self._lease = lease
        self._gives_state = gives_state

    async def read_next_due(self, graphs: Sequence[str]) -> tuple[int, Sequence[int | None]]:
        values, size = listed("graph", graphs)
        [(now, *times)] = await self._client.read(values, statements.next_due, size)
        return now, times[: len(graphs)]

    async def read_lanes(
        self, graph: str, *, version: int, start: str, limit: int, most: int
    ) -> tuple[int, Sequence[LaneRow]]:
        values = {"graph": graph, "version": version, "start": start, "limit": limit, "most": most}
        rows = await self._client.read(values, statements.lanes)
        return rows[0][0], sorted(LaneRow(row[1], row[2], thread_row(row[3:])) for row in rows if row[1] is not None)

    async def read_lane(
        self, graph: str, lane: str, *, version: int, limit: int, after: tuple[int, int] | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        values = {"graph": graph, "lane": lane, "version": version, "limit": limit}
        values["after_time"], values["after_uid"] = after or (LOWEST, LOWEST)
        rows = await self._client.read(values, statements.lane)
        found = [thread_row(row[1:]) for row in rows if row[1] is not None]
        return rows[0][0], sorted(found, key=attrgetter("due_at", "uid"))

    async def read_usage(self, quotas: Sequence[str]) -> tuple[int, Sequence[UsageRow]]:
        rows: list[Sequence[Any]] = []
        for part in _parts(quotas):
            values, size = listed("quota", part)
            rows += await self._client.read(values, statements.usage, size)
        return rows[0][0], [UsageRow._make(row[1:]) for row in rows if row[1] is not None]

    async def write_quotas(self, quotas: Sequence[str]) -> None:
        for part in _parts(quotas):
            values, size = listed("quota", part)
            await self._client.write(values, statements.new_quotas, size)

    async def drop_quotas(self) -> None:
        await self._client.write({}, statements.place_removal)
        await self._client.write({}, statements.quota_removal)

    async def read_ticks(self, schedules: Sequence[str]) -> tuple[int, Mapping[str, int]]:
        rows: list[Sequence[Any]] = []
        for part in _parts(schedules):
            values, size = listed("schedule", part)
            rows += await self._client.read(values, statements.ticks, size)
        return rows[0][0], {name: tick for _, name, tick in rows if name is not None}

    async def write_schedule(self, schedule: str) -> None:
        await self._client.write({"name": schedule}, statements.new_schedule)


def _parts(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[start : start + _NAMES_AT_ONCE] for start in range(0, max(len(names), 1), _NAMES_AT_ONCE)]
