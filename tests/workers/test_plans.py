"""A claim reads a few rows, however many wait, and whenever its statements were planned."""

import contextlib

import pytest

from ilmek import Limit, Worker
from ilmek.storage import ThreadRow
from ilmek.workers.upkeep import Upkeep
from ilmek_sql import SQLCheckpointer
from tests.operating.support import FAR, count
from tests.support.databases import query
from tests.support.graphs import until
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.workers.support import limited, submit

ROWS = 10_000
G = limited(count, Limit(concurrency=1, rate=10**6, period=FAR, per="tenant"))


def copy_rows(url):
    """Many threads like the one that is over its limit and the one that is put off, and many starts within a period."""
    series = f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {ROWS})"
    changed = {"thread_id": "thread_id || n", "uid": "2 * n + length(thread_id) % 2", "due_at": "due_at + n"}
    columns = [*ThreadRow._fields, "details", "lane"]
    rows = f"{', '.join(changed.get(c, c) for c in columns)} FROM s, ilmek_threads WHERE thread_id IN ('over', 'later')"
    query(url, f"{series} INSERT INTO ilmek_threads ({', '.join(columns)}) SELECT {rows}")
    rows = "quota, ends_at - n, number - n, n, lease FROM s, ilmek_places WHERE ends_at > 0"
    query(url, f"{series} INSERT INTO ilmek_places SELECT {rows}")


async def begin(checkpointer):
    await submit(G, checkpointer, "held", "over", labels={"tenant": "big"})
    await submit(G, checkpointer, "later", labels={"tenant": "big"}, delay=FAR)
    runner = Worker(G, checkpointer)._runner
    await runner.claimer.claim([G], 10)
    await use_every_statement(runner, "first")
    return runner


async def use_every_statement(runner, name):
    await submit(limited(count), runner.store, name, labels={"tenant": "small"})  # so that it has to be moved
    await runner.next_due(["g", "idle"])
    await Upkeep(runner).retry_set_aside(G)
    [claim], _ = await runner.claimer.claim([G], 10)
    await claim.give_back(aside=False)
    assert (await runner.advance(await runner.store.describe(name))).status == "done"


@pytest.mark.parametrize("analysed", ["never", "while small", "when large"])
@pytest.mark.parametrize(
    "pooled", [False, pytest.param(True, marks=pytest.mark.skipif(not find_pgbouncer(), reason="none"))]
)
async def test_postgres(postgres_url, analysed, pooled):
    with pgbouncer(postgres_url) if pooled else contextlib.nullcontext(postgres_url) as url:
        async with SQLCheckpointer(url) as checkpointer:
            query(postgres_url, "ALTER TABLE ilmek_threads SET (autovacuum_enabled = off)")
            runner = await begin(checkpointer)
            if analysed == "while small":
                query(postgres_url, "ANALYZE")
                await use_every_statement(runner, "second")
            copy_rows(postgres_url)
            if analysed == "when large":
                query(postgres_url, "ANALYZE")
            await use_every_statement(runner, "third")
    # A server process reports its counts as it ends.
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    await until(lambda: not query(postgres_url, others))
    reads = dict(
        query(postgres_url, "SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes WHERE idx_tup_read > 0")
    )
    reads |= dict(query(postgres_url, "SELECT relname, seq_tup_read FROM pg_stat_user_tables WHERE seq_tup_read > 0"))
    assert 0 < sum(reads.values()) < ROWS / 5, reads


@pytest.mark.parametrize("analysed", [False, True])
async def test_sqlite(sqlite_url, analysed):
    async with SQLCheckpointer(sqlite_url) as checkpointer:
        await begin(checkpointer)
    copy_rows(sqlite_url)
    if analysed:
        query(sqlite_url, "ANALYZE")
    async with SQLCheckpointer(sqlite_url) as checkpointer:
        driver, steps = await checkpointer._client.driver(), []
        for connection in (driver.reader, driver.writer.connection):
            await connection.call(lambda raw: raw.set_progress_handler(lambda: steps.append(1), 1))
        await use_every_statement(Worker(G, checkpointer)._runner, "second")
    assert 100 < len(steps) < ROWS  # a scan takes several steps of the virtual machine for each row
