"""Reads visit a page's worth of rows, however large the tables, with or without statistics."""

from copy import copy
from itertools import product

import pytest

from ilmek.storage import JournalTails, ThreadRow, Transition
from ilmek.testing.samples import a_pause, a_thread, an_entry
from ilmek_sql import SQLCheckpointer
from ilmek_sql.postgres import writes
from ilmek_sql.postgres.connection import Connection
from ilmek_sql.postgres.shared_statements import shared_append, shared_transition, write_all
from ilmek_sql.renewals import Renewal
from tests.support.databases import query

ROWS, PAGE = 5_000, 20
SERIES = f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {ROWS}) INSERT INTO"
FILL = [
    f"{SERIES} ilmek_threads ({', '.join(ThreadRow._fields)})"
    f" SELECT 't' || n, n, 'g', 1, 'sleeping', 1, NULL, {2**62} + n, NULL, NULL, 0, '', '', n, n FROM s",
    f"{SERIES} ilmek_pauses SELECT 'a' || n, 't' || n, 'g', 'node', n, NULL, '' FROM s",
    f"{SERIES} ilmek_checkpoints SELECT 1, n, NULL, n, n, 1, n = 1, '', '', NULL, n FROM s",
    f"{SERIES} ilmek_journal SELECT 1, n, 1, '', '', '', '', n FROM s",
]


async def read_in_every_way(checkpointer):
    await checkpointer.read_state("t1", known=ROWS)
    await checkpointer.extension(JournalTails).read_state("t1", ROWS, 1, known=ROWS, request_id=None)
    for graph, after in product((None, "g"), (None, (ROWS // 2, ""))):
        await checkpointer.read_due("g", version=1, limit=PAGE, after=after)
        for status in (None, "sleeping", "done", "stalled"):
            await checkpointer.read_threads(graph=graph, status=status, limit=PAGE, after=after)
        for node, thread_id in product((None, "node", "another"), (None, f"t{ROWS}")):
            await checkpointer.read_pauses(graph=graph, node=node, thread_id=thread_id, limit=PAGE, after=after)


def rows_visited(plan):
    visited = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([visited, *map(rows_visited, plan.get("Plans", []))])


@pytest.mark.parametrize("analysed", [False, True])
async def test_postgres(postgres_url, analysed, monkeypatch):
    async def explained(statement, values):
        explain = copy(statement)
        explain.sql = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement.sql}"
        [(plans,)] = await read(explain, values)
        visited.append(rows_visited(plans[0]["Plan"]))
        return await read(statement, values)

    async with SQLCheckpointer(postgres_url) as checkpointer:
        query(postgres_url, ";".join(FILL + ["ANALYZE"] * analysed))
        driver, visited = await checkpointer._client.driver(), []
        read = driver.read_page
        monkeypatch.setattr(driver, "read", explained)
        monkeypatch.setattr(driver, "read_page", explained)
        await read_in_every_way(checkpointer)
    assert max(visited) == PAGE


@pytest.mark.parametrize("analysed", [False, True])
async def test_renewals_visit_only_their_own_rows(postgres_url, analysed):
    async with SQLCheckpointer(postgres_url) as checkpointer:
        query(postgres_url, ";".join(FILL + ["UPDATE ilmek_threads SET lease = 'held'"] + ["ANALYZE"] * analysed))
        driver = await checkpointer._client.driver()
        explain = copy(driver.sql.get(writes.renewals))
        explain.sql = f"EXPLAIN (ANALYZE, FORMAT JSON) {explain.sql}"
        batch = [Renewal(ROWS - number, "held", 1) for number in range(PAGE)]
        [(plans,)] = await driver.read(explain, writes.renewal_values(batch))
    assert rows_visited(plans[0]["Plan"]) == PAGE, plans


@pytest.mark.parametrize("analysed", [False, True])
async def test_sqlite(sqlite_url, analysed, monkeypatch):
    async def counted(statement, values):
        steps.append(0)
        return await read(statement, values)

    def count():
        steps[-1] += 1

    async with SQLCheckpointer(sqlite_url):
        for sql in FILL + ["ANALYZE"] * analysed:
            query(sqlite_url, sql)
    async with SQLCheckpointer(sqlite_url) as checkpointer:
        driver, steps = await checkpointer._client.driver(), []
        read = driver.read
        monkeypatch.setattr(driver, "read", counted)
        await driver.reader.call(lambda raw: raw.set_progress_handler(count, 1))
        await read_in_every_way(checkpointer)
    assert PAGE < max(steps) < ROWS  # a scan takes several steps of the virtual machine for each row


@pytest.mark.parametrize("analysed", [False, True])
async def test_shared_writes_visit_only_their_own_rows(postgres_url, analysed):
    class Explaining:
        async def fetch(self, sql, arguments, timeout):
            explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}"
            [(plans,)] = await driver._pool.run(Connection.fetch, explain, arguments, timeout, may_cancel=True)
            visited.append(rows_visited(plans[0]["Plan"]))
            return []

    async with SQLCheckpointer(postgres_url) as checkpointer:
        query(postgres_url, ";".join(FILL + ["ANALYZE"] * analysed))
        driver, visited = await checkpointer._client.driver(), []
        shared = [shared_append(1, "held", [an_entry(2)], [])]
        for row in (a_thread(2, revision=2), a_thread(3, revision=2), a_thread(ROWS + 1)):
            transition = Transition(row, opened=[a_pause(f"b{row.uid}")], closed=[f"a{row.uid}"], request_id="r")
            shared.append(shared_transition(transition, 1))
        await write_all(driver.sql, Explaining(), shared, 20)
    assert visited == [len(shared)]
