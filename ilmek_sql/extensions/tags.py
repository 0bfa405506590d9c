"""Tags, and listings by them.

Each filter has an index in the order of the listing, and no planner can know which of them is the shortest here. So
they take turns: each walks a stretch of its own index and checks the other filters for every row. A walk skips all
that lies between its own rows, so a page costs at most a few times what its narrowest filter would.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle
from operator import itemgetter
from typing import Any

from ilmek.storage.extensions import Attachment
from ilmek.storage.people.tags import TagQuery, TagRow, Tags
from ilmek.storage.rows import PauseRow, ThreadRow
from ilmek_sql.client import Client
from ilmek_sql.queries import pages, tagged
from ilmek_sql.queries.changes import deletion, insertion

_LONGEST_STRETCH = 2_000  # rows


class SQLTags(Tags):
    def __init__(self, client: Client) -> None:
        self._client = client

    def tagging(self, rows: Sequence[TagRow]) -> Attachment:
        return insertion(self._client.sql.tables.tags, rows)

    def untagging(self, uid: int, name: str, tags: Sequence[str] | None = None) -> Attachment:
        table = self._client.sql.tables.tags
        if tags is None:
            return deletion(table, ("uid", "name"), [(uid, name)])
        return deletion(table, ("uid", "name", "tag"), [(uid, name, tag) for tag in tags])

    async def read_threads(
        self, query: TagQuery, *, graph: str | None, status: str | None
    ) -> tuple[int, Sequence[ThreadRow]]:
        filters, lapsed = pages.thread_filters(graph, status)
        now, rows = await self._read("threads", query, filters, lapsed)
        return now, [self._client.encryption.listed_thread(row) for row in rows]

    async def read_pauses(
        self, query: TagQuery, *, graph: str | None, node: str | None, thread_id: str | None
    ) -> Sequence[PauseRow]:
        _, rows = await self._read("pauses", query, pages.given(graph=graph, node=node, thread_id=thread_id))
        return self._client.encryption.open_all([PauseRow._make(row) for row in rows])

    async def _read(
        self, table: tagged.Listed, query: TagQuery, filters: Mapping[str, str], lapsed: bool | None = None
    ) -> tuple[int, list[Sequence[Any]]]:
        lists = {f"wanted_{place}": json.dumps(tags) for place, tags in enumerate(query.wanted)}
        shape = tagged.Shape(table, tuple(filters), lapsed, len(lists), bool(query.unwanted), query.newest_first)
        values = {**filters, **lists, "unwanted": json.dumps(query.unwanted)}
        # `None` is the table's own index.
        turns = cycle([*range(len(lists)), *([None] if filters or not lists else [])])
        found: list[Sequence[Any]] = []
        after, stretch = query.after, query.limit
        if query.unwanted:  # these drop only a few rows, which should not cost a second statement
            stretch += stretch // 4
        while True:
            page = pages.page_values(stretch, after, query.newest_first, **values)
            rows = await self._client.read_page(page, tagged.stretch, shape, next(turns))
            walked = [row[1:] for row in rows if row[1] is not None]
            walked.sort(key=itemgetter(0, 1), reverse=query.newest_first)
            found += [row[2:] for row in walked if row[2] is not None]
            if len(found) >= query.limit or len(walked) < stretch:
                return rows[0][0], found[: query.limit]
            after, stretch = (walked[-1][0], walked[-1][1]), max(min(2 * stretch, _LONGEST_STRETCH), stretch)
