"""Staged submits, encryption and children, each with the workers that a team would run."""

import asyncio
import contextlib
import signal

import pytest
from procrastinate import App, PsycopgConnector
from sqlalchemy.ext.asyncio import AsyncSession

import ilmek_sql
from ilmek import Limit, Worker, run, wait_thread
from ilmek_sql import SQLCheckpointer
from ilmek_sql.procrastinate import Fleet
from tests.encryption.clinic import CASES, NEW, OLD, SECRET, SHEETS, secret
from tests.encryption.test_rekeying import command_with, count
from tests.encryption.test_storage import dump
from tests.operating.support import FAR, on, reaches
from tests.support.databases import query
from tests.support.graphs import until
from tests.support.processes import child, talking_to
from tests.workers.support import Desk, limited
from tests.workers.test_staged import engine_on

in_processes = pytest.mark.parametrize("engine", ["sqlite", "postgres", "fleet"])


async def work(url, jobs_url, has_keys):
    async with SQLCheckpointer(url, keys=[NEW, OLD] if has_keys else None) as checkpointer:
        if jobs_url is None:
            print("ready", flush=True)
            await Worker([CASES, SHEETS], checkpointer).serve()
        async with App(connector=PsycopgConnector(conninfo=jobs_url, min_size=1, max_size=3)).open_async() as app:
            Fleet(app, [CASES, SHEETS], checkpointer, sweep=1)
            print("ready", flush=True)
            await app.run_worker_async(concurrency=4)


@pytest.fixture
def worker_process(engine, working, request):
    jobs_url = request.getfixturevalue("jobs_url") if engine == "fleet" else None

    @contextlib.asynccontextmanager
    async def worker_process(url, *, has_keys):
        async with child(work, url, jobs_url, has_keys) as process:
            await process.expect("ready")
            yield jobs_url

    return worker_process


async def stage(url, ending):
    driver = "aiosqlite" if url.startswith("sqlite") else "asyncpg"
    async with SQLCheckpointer(url) as checkpointer, engine_on(url, driver) as engine, AsyncSession(engine) as session:
        await ilmek_sql.submit(session, run(SHEETS, **on(checkpointer, ending)))
        if ending != "killed":
            await getattr(session, ending)()
        print("staged", flush=True)
        await asyncio.sleep(FAR)


@pytest.mark.long
@in_processes
async def test_a_worker_runs_only_what_a_killed_application_had_committed(checkpointer, storage_url, worker_process):
    async with worker_process(storage_url, has_keys=False):
        for ending in ("killed", "rollback", "commit"):
            async with child(stage, storage_url, ending) as application:
                await application.expect("staged")
                application.kill()
                await application.wait()
        await reaches(checkpointer, "done", "commit")
    assert [info.thread_id for info in await checkpointer.threads()] == ["commit"]


@pytest.mark.long
@in_processes
async def test_a_rekey_is_killed_beside_a_workers_runs_and_a_dump_holds_no_value(engine, request, worker_process):
    url, is_over = request.getfixturevalue("sqlite_url" if engine == "sqlite" else "postgres_url"), False
    notes = list(map(secret, ["input", "step", "transaction", "call", "subgraph", "child", "subgraph", "send"]))
    cases = [f"case {number}" for number in range(5)]

    async def submit_case(thread_id, store):
        await run(CASES, {"plan": "everything", "notes": notes[:1]}, **on(store, thread_id)).submit()

    async def keep_busy(store):
        while not is_over:
            cases.append(f"case {len(cases)}")
            await submit_case(cases[-1], store)
            await wait_thread(CASES, timeout=60, **on(store, cases[-1]))

    def moved():
        return query(url, "SELECT count(*) FROM ilmek_journal WHERE uid = 7 AND substr(value, 1, 1) = '$'")[0][0]

    async with SQLCheckpointer(url, keys=[OLD]) as store:
        for thread_id in cases:
            await submit_case(thread_id, store)
    # So many plain entries that the rekey cannot finish before its kill.
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 15000)"
    query(url, f"{numbers} INSERT INTO ilmek_journal SELECT 7, 1, n, 'fill', 'k#' || n, 'step', n, 0 FROM numbers")
    command = command_with(url, NEW, OLD)
    async with SQLCheckpointer(url, keys=[NEW, OLD]) as store, worker_process(url, has_keys=True) as jobs_url:
        busy = asyncio.create_task(keep_busy(store))
        async with talking_to(command.process("db", "rekey")) as process:
            await until(moved, 60)
            process.kill()
            assert await process.wait() == -signal.SIGKILL
        assert moved() < 15_000
        async with talking_to(command.process("db", "rekey")) as process:
            await process.rest()
            assert await process.wait() == 0
        is_over = True
        await busy
        await reaches(store, "done", *cases)
    assert count(url, is_new=False) == 0
    assert all(SECRET.encode() not in dump(each) for each in (url, jobs_url) if each)
    async with SQLCheckpointer(url, keys=[NEW]) as store:
        assert [(await store.stored_state(each))["notes"] for each in cases] == [notes] * len(cases)


async def test_a_family_shares_its_tenants_one_place_and_gets_its_deps(checkpointer, working):
    desk = Desk(is_open=True)

    async def node(state, ctx):
        await desk.node(state, ctx)
        children = [await ctx.spawn("child", g, {"n": state.n - 1}) for _ in range(2 * (state.n > 0))]
        ends = await asyncio.gather(*(ctx.join("end", g, each) for each in children))
        return {"log": [ctx.deps, *(line for end in ends for line in end.log)]}

    g = limited(node, Limit(concurrency=1, per="tenant"))
    for tenant in "ab":
        await run(g, {"n": 2}, labels={"tenant": tenant}, **on(checkpointer, tenant)).submit()
    async with working(g, checkpointer, deps_for=lambda info: info.labels["tenant"]):
        await reaches(checkpointer, "done", "a", "b")
    assert [(await checkpointer.stored_state(each))["log"] for each in "ab"] == [["a"] * 7, ["b"] * 7]
    assert desk.most["a"] == desk.most["b"] == 1
