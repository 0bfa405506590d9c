"""`ilmek_sql.submit` queues a thread if and only if the application's transaction commits."""

import asyncio
import contextlib

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import ilmek_sql
from ilmek import (
    START,
    ArgumentError,
    InMemoryCheckpointer,
    InvalidUpdateError,
    StorageError,
    ThreadStateError,
    Worker,
    graph,
    resume,
    run,
)
from ilmek_sql import SQLCheckpointer, transaction
from tests.operating.support import FAR, ask, count, on, reaches, serving, state_of, status
from tests.support.databases import query
from tests.support.graphs import Log, one_node
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.processes import child
from tests.workers.support import after_some_polls

G = one_node(count)


@pytest.fixture(params=["aiosqlite", "asyncpg", "psycopg"])
def driver(request):
    return request.param


@pytest.fixture
def backend(driver):
    return "sqlite" if driver == "aiosqlite" else "postgres"


@contextlib.asynccontextmanager
async def engine_on(url, driver, **options):
    url = make_url(url)
    engine = create_async_engine(url.set(drivername=f"{url.get_backend_name()}+{driver}"), **options)
    try:
        yield engine
    finally:
        await engine.dispose()


@pytest.fixture
async def session(storage_url, driver):
    query(storage_url, "CREATE TABLE orders (id TEXT)")
    async with engine_on(storage_url, driver) as engine, AsyncSession(engine) as session:
        yield session
    query(storage_url, "DROP TABLE orders")


async def order(session, checkpointer, thread_id="t", **options):
    await session.execute(text("INSERT INTO orders VALUES (:id)"), {"id": thread_id})
    call = run(G, {"log": ["100% $1 :a ?"]}, labels={"tenant": "a"}, **on(checkpointer, thread_id), **options)
    return await ilmek_sql.submit(session, call, priority=1)


async def stored(checkpointer, url):
    orders = [name for (name,) in query(url, "SELECT id FROM orders ORDER BY id")]
    assert [info.thread_id for info in await checkpointer.threads(labels={"tenant": "a"})] == orders
    assert [info.thread_id for info in await checkpointer.threads()] == orders
    return orders


async def test_a_commit_queues_the_thread_and_wakes_a_worker(session, checkpointer, storage_url):
    async with serving(G, checkpointer, poll=FAR):
        await after_some_polls()
        assert (await order(session, checkpointer)).status == "queued"
        assert await stored(checkpointer, storage_url) == []
        await session.commit()
        await reaches(checkpointer, "done")
    assert await stored(checkpointer, storage_url) == ["t"]
    assert await state_of(G, checkpointer) == Log(n=1, log=["100% $1 :a ?"])


async def test_it_keeps_its_priority_and_its_delay(session, checkpointer):
    await ilmek_sql.submit(session, run(G, **on(checkpointer)), priority=2, delay=FAR)
    await session.commit()
    info = await checkpointer.describe("t")
    assert (info.priority, (info.due_at - info.updated_at).total_seconds()) == (2, pytest.approx(FAR, abs=1))
    assert await checkpointer.due("g") == []


async def test_a_rollback_leaves_nothing_and_frees_the_request_id(session, checkpointer, storage_url):
    await order(session, checkpointer, request_id="1")
    await session.rollback()
    assert await stored(checkpointer, storage_url) == []
    await order(session, checkpointer, "kept", request_id="1")
    async with session.begin_nested() as savepoint:
        await order(session, checkpointer, request_id="1")
        await savepoint.rollback()
    await session.commit()
    assert await stored(checkpointer, storage_url) == ["kept"]
    assert (await run(G, request_id="1", **on(checkpointer))).state == Log(n=1)


async def stage_and_wait(url, driver, commits):
    async with SQLCheckpointer(url) as checkpointer, engine_on(url, driver) as engine, AsyncSession(engine) as session:
        await order(session, checkpointer)
        if commits:
            await session.commit()
        print("staged", flush=True)
        await asyncio.sleep(FAR)


@pytest.mark.long
@pytest.mark.parametrize("commits", [False, True], ids=["before its commit", "after it"])
async def test_a_process_that_is_killed(session, checkpointer, storage_url, driver, commits):
    async with child(stage_and_wait, storage_url, driver, commits) as process:
        await process.expect("staged")
        process.kill()
        await process.wait()
    assert await stored(checkpointer, storage_url) == ["t"] * commits
    if not commits:
        await order(session, checkpointer)
        await session.commit()
    async with serving(G, checkpointer):
        await reaches(checkpointer, "done")


async def test_calls_in_one_transaction_see_each_other(session, checkpointer):
    for _ in range(2):
        await ilmek_sql.submit(session, run(G, request_id="1", **on(checkpointer)))
    with pytest.raises(ThreadStateError, match="queued"):
        await ilmek_sql.submit(session, run(G, **on(checkpointer)))
    with pytest.raises(InvalidUpdateError):
        await ilmek_sql.submit(session, run(G, {"n": "many"}, **on(checkpointer, "bad")))
    await ilmek_sql.submit(session, run(G, if_busy="enqueue", **on(checkpointer)))
    await session.commit()
    async with serving(G, checkpointer):
        await reaches(checkpointer, "done")
    assert ((await state_of(G, checkpointer)).n, await checkpointer.describe("bad")) == (2, None)


async def test_an_answer_counts_only_if_it_commits(session, checkpointer):
    g = graph("g", Log, publish=True).node("a", ask).edge(START, "a").compile()
    await run(g, **on(checkpointer))
    for answer, end in [("no", session.rollback), ("yes", session.commit)]:
        assert len(await checkpointer.pending()) == 1
        await ilmek_sql.submit(session, resume(g, answer, by="approver-1", **on(checkpointer)))
        await end()
    assert (await Worker(g, checkpointer).advance("t")).state.log == ["yes"]


async def test_a_step_can_submit_in_its_transaction(session, checkpointer, storage_url):
    async def place(session):
        await order(session, checkpointer, "child")

    async def node(state, ctx):
        await transaction(ctx, "order", place)

    await run(one_node(node, name="parent"), **on(checkpointer))
    assert await status(checkpointer, "child") == "queued"


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_an_error_of_the_session_is_its_own_and_is_not_retried(session, checkpointer):
    await session.execute(text("SET TRANSACTION READ ONLY"))
    with pytest.raises(DBAPIError, match="read-only"):
        await ilmek_sql.submit(session, run(G, **on(checkpointer)))


@pytest.mark.skipif(not find_pgbouncer(), reason="needs PgBouncer")
@pytest.mark.parametrize("driver", ["psycopg"])
async def test_behind_a_pooler(session, checkpointer, storage_url):
    with pgbouncer(storage_url) as url:
        async with SQLCheckpointer(url) as pooled, engine_on(url, "psycopg") as engine:
            async with AsyncSession(engine) as session, session.begin():
                await order(session, pooled)
            async with serving(G, pooled):
                await reaches(checkpointer, "done")


async def test_mistakes_are_explained(session, checkpointer, storage_url, driver, request):
    with pytest.raises(ArgumentError, match="not awaited"):
        await ilmek_sql.submit(session, await run(G))
    with pytest.raises(ArgumentError, match="SQLCheckpointer"):
        await ilmek_sql.submit(session, run(G, checkpointer=InMemoryCheckpointer()))
    with pytest.raises(ArgumentError, match="AsyncSession"):
        await ilmek_sql.submit(session.sync_session, run(G, **on(checkpointer)))
    async with engine_on(storage_url, driver, isolation_level="AUTOCOMMIT") as engine, AsyncSession(engine) as other:
        with pytest.raises(ArgumentError, match="autocommits"):
            await ilmek_sql.submit(other, run(G, **on(checkpointer)))
    for url in map(request.getfixturevalue, ("sqlite_url", "postgres_url")):
        async with SQLCheckpointer(url) as elsewhere:
            with pytest.raises(ArgumentError, match="the session is not on"):
                await ilmek_sql.submit(session, run(G, **on(elsewhere)))
    assert await checkpointer.threads() == []


async def test_a_new_sqlite_file_is_migrated_unless_the_session_has_locked_it(sqlite_url):
    query(sqlite_url, "CREATE TABLE orders (id TEXT)")
    checkpointer = SQLCheckpointer(sqlite_url)
    async with engine_on(sqlite_url, "aiosqlite") as engine, AsyncSession(engine) as session:
        with pytest.raises(StorageError, match="open the checkpointer first"):
            await order(session, checkpointer)
        await session.rollback()
        await ilmek_sql.submit(session, run(G, **on(checkpointer)))
        await session.commit()
    async with checkpointer:
        assert await status(checkpointer) == "queued"


async def test_optional_storage_is_read_through_the_session_too(session, checkpointer, monkeypatch):
    async def either(state, ctx):
        await ctx.first({"answer": ctx.interrupt("Go?"), "signal": ctx.receive("go")})

    def refuse(*args, **kwargs):
        raise AssertionError("the call used a connection of the checkpointer's own")

    g = one_node(either)
    await run(g, **on(checkpointer))
    await ilmek_sql.submit(session, run(G, **on(checkpointer, "first")))
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer._client.drivers, "current", refuse)
        await ilmek_sql.submit(session, resume(g, True, **on(checkpointer)))
    await session.commit()
    assert await status(checkpointer) == "queued"
