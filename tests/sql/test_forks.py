"""A checkpointer used on both sides of `fork`, as under gunicorn's preload or Celery's prefork pool."""

import asyncio
import gc
import os
import signal
import threading
import time
import traceback

import psutil
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from ilmek import StorageError, run
from ilmek_sql import SQLCheckpointer
from tests.sql.helpers import counter, select_one, sessions, transacting
from tests.support.databases import query
from tests.support.graphs import until
from tests.support.processes import child

BOOKING = transacting(select_one)


def fork(work):
    """Run `work` in a child that ends as a pool's worker does, closing nothing."""
    if pid := os.fork():
        return pid
    signal.alarm(60)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


async def stored(url):
    async with SQLCheckpointer(url) as checkpointer:
        return {info.thread_id for info in await checkpointer.threads(status="done", limit=10_000)}


def parent_closes_while_the_child_writes(url, source, childs_loop):
    engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:")) if source == "engine" else None
    checkpointer, loop = SQLCheckpointer(engine or url), asyncio.new_event_loop()
    (began, tell_began), (closed, tell_closed) = os.pipe(), os.pipe()

    def write():
        own = loop if childs_loop == "inherited" else asyncio.new_event_loop()
        own.run_until_complete(run(BOOKING, thread_id="first", checkpointer=checkpointer))
        os.write(tell_began, b".")
        os.read(closed, 1)
        own.run_until_complete(run(BOOKING, thread_id="second", checkpointer=checkpointer))

    loop.run_until_complete(run(BOOKING, thread_id="before", checkpointer=checkpointer))
    pid = fork(write)
    os.close(tell_began)
    os.read(began, 1)
    if childs_loop == "new":  # an inherited loop shares its selector with the child
        loop.run_until_complete(run(BOOKING, thread_id="after", checkpointer=checkpointer))
    loop.run_until_complete(checkpointer.aclose())
    if engine:
        loop.run_until_complete(engine.dispose())
    os.write(tell_closed, b".")
    print(exit_code(pid))


@pytest.mark.parametrize(
    ("database_url", "source", "childs_loop"),
    [("sqlite", "url", "new"), ("sqlite", "url", "inherited"), ("sqlite", "engine", "new"), ("postgres", "url", "new")],
    indirect=["database_url"],
)
async def test_what_a_child_commits_outlives_the_parents_connections(database_url, source, childs_loop):
    async with child(parent_closes_while_the_child_writes, database_url, source, childs_loop) as process:
        await process.expect("0")
    assert await stored(database_url) == {"before", "first", "second", *["after"] * (childs_loop == "new")}


def forks_beside_a_busy_loop(url):
    checkpointer, finished, stop = SQLCheckpointer(url), [], threading.Event()

    async def client(name):
        while not stop.is_set():
            finished.append((await run(counter, checkpointer=checkpointer)).thread_id)
            if name == 0:
                await run(BOOKING, checkpointer=checkpointer)

    async def serve():
        await asyncio.gather(*map(client, range(4)))

    busy = threading.Thread(target=asyncio.run, args=(serve(),))
    busy.start()
    codes = []
    for number in range(8):
        goal = len(finished) + 4
        while len(finished) < goal and busy.is_alive():
            time.sleep(0.001)
        name = f"child-{number}"
        codes.append(exit_code(fork(lambda: asyncio.run(run(counter, thread_id=name, checkpointer=checkpointer)))))  # noqa: B023
    print(busy.is_alive(), *codes)
    stop.set()
    busy.join()
    print(*finished)


@pytest.mark.long
async def test_forks_while_another_thread_writes(database_url):
    async with child(forks_beside_a_busy_loop, database_url) as process:
        await process.expect("True" + " 0" * 8)
        finished = (await process.line()).split()
    assert await stored(database_url) >= {*finished, *(f"child-{number}" for number in range(8))}


async def forks_inside_a_transaction(url):
    checkpointer = SQLCheckpointer(url)

    def write():
        with pytest.raises(StorageError, match="forked while a transaction"):
            asyncio.run(run(counter, checkpointer=checkpointer))
        asyncio.run(run(counter, checkpointer=SQLCheckpointer(f"{url}.other")))

    async def book(session):
        await session.execute(sa.text("CREATE TABLE booked AS SELECT 7"))
        return exit_code(fork(write))

    print((await run(transacting(book), checkpointer=checkpointer)).state.n)
    print(exit_code(fork(lambda: asyncio.run(run(counter, checkpointer=checkpointer)))))


async def test_a_child_forked_inside_a_transaction_is_refused_that_sqlite_file_alone(sqlite_url):
    async with child(forks_inside_a_transaction, sqlite_url) as process:
        assert (await process.rest()).split() == ["0", "0"]
    assert query(sqlite_url, "SELECT * FROM booked") == [(7,)] and len(await stored(sqlite_url)) == 2


async def outlived_by_its_child(url):
    def linger():
        gc.collect()
        os.read(0, 1)

    async def book(session):
        await select_one(session)
        fork(linger)
        await select_one(session)
        print("forked", flush=True)
        await asyncio.Event().wait()

    await run(transacting(book), checkpointer=SQLCheckpointer(url))


async def forks_while_connecting(url):
    database = SQLCheckpointer(url)._database
    await (await database.connect()).close()
    await asyncio.sleep(0)
    opening = asyncio.create_task(database.connect())
    while not psutil.Process().net_connections():
        await asyncio.sleep(0)
    assert not opening.done()
    fork(lambda: os.read(0, 1))
    await (await opening).execute("LISTEN anything")
    print("forked", flush=True)
    await asyncio.Event().wait()


async def test_a_child_does_not_keep_a_connection_that_was_opening_at_the_fork(postgres_url):
    async with child(forks_while_connecting, postgres_url) as process:
        await process.expect("forked")
        assert sessions(postgres_url, "query = 'LISTEN anything'")
        process.kill()
        await until(lambda: not sessions(postgres_url))


async def test_a_child_does_not_keep_a_dead_parents_transaction_open(postgres_url):
    async with child(outlived_by_its_child, postgres_url) as process:
        await process.expect("forked")
        assert sessions(postgres_url, "state = 'idle in transaction'")
        process.kill()
        await until(lambda: not sessions(postgres_url, "state = 'idle in transaction'"))
        # The run's lookout may have been connecting at the fork. That socket was not yet known, and holds nothing.
        await until(lambda: len(sessions(postgres_url)) <= 1)
