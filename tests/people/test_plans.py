"""A filtered page visits about a page's worth of rows, however large the tables, with or without statistics."""

from copy import copy
from itertools import product

import pytest

from ilmek.storage import TagQuery, Tags
from ilmek_sql import SQLCheckpointer
from tests.sql.test_plans import FILL, PAGE, ROWS, SERIES, rows_visited
from tests.support.databases import query

TAGS = [
    f"{SERIES} ilmek_tags SELECT n, '{initial}' || n, '{initial} {tag}', n FROM s WHERE n % {every} = 0"
    for initial in "ta"
    for tag, every in {"all": 1, "half": 2, "few": ROWS // PAGE}.items()
]
WANTED = [[], [["all"]], [["half", "few", "none"]], [["all"], ["few"]], [["all"], ["half"], ["none"]]]


async def read_in_every_way(checkpointer):
    tags = checkpointer.extension(Tags)
    for wanted, after, backwards, graph in product(WANTED, (None, (ROWS // 2, "")), (False, True), (None, "g")):

        def page(initial, wanted=wanted, after=after, backwards=backwards):
            return TagQuery([[f"{initial} {tag}" for tag in each] for each in wanted], ["x"], PAGE, after, backwards)

        for status in (None, "done"):
            yield await tags.read_threads(page("t"), graph=graph, status=status)
        for thread_id in (None, f"t{ROWS // 2 + 1}"):
            yield await tags.read_pauses(page("a"), graph=graph, node=None, thread_id=thread_id)


@pytest.mark.parametrize("analysed", [False, True])
async def test_postgres(postgres_url, analysed, monkeypatch):
    async def explained(statement, values):
        explain = copy(statement)
        explain.sql = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement.sql}"
        [(plans,)] = await read(explain, values)
        visited[-1] += rows_visited(plans[0]["Plan"])
        return await read(statement, values)

    async with SQLCheckpointer(postgres_url) as checkpointer:
        query(postgres_url, ";".join(FILL[:2] + TAGS + ["ANALYZE"] * analysed))
        driver, visited = await checkpointer._client.driver(), [0]
        read = driver.read_page
        monkeypatch.setattr(driver, "read_page", explained)
        async for _ in read_in_every_way(checkpointer):
            visited.append(0)
    assert PAGE <= max(visited) <= 20 * PAGE


@pytest.mark.parametrize("analysed", [False, True])
async def test_sqlite(sqlite_url, analysed):
    def count():
        steps[-1] += 1

    async with SQLCheckpointer(sqlite_url):
        for sql in FILL[:2] + TAGS + ["ANALYZE"] * analysed:
            query(sqlite_url, sql)
    async with SQLCheckpointer(sqlite_url) as checkpointer:
        driver, steps = await checkpointer._client.driver(), [0]
        await driver.reader.call(lambda raw: raw.set_progress_handler(count, 100))
        async for _ in read_in_every_way(checkpointer):
            steps.append(0)
    assert PAGE < max(steps) * 100 < 4 * ROWS  # a scan takes more steps of the virtual machine for each row
