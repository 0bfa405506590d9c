"""Pins what ilmek takes from the private parts of aiosqlite and asyncpg. Run it before raising their upper bounds."""

import ast
import asyncio
import os
import socket
import sqlite3
import threading

import aiosqlite
import asyncpg
import pytest

from ilmek_sql.connect import aiosqlite_internals, asyncpg_internals
from tests.support.processes import ROOT


async def test_jobs_run_in_order_in_the_connections_thread_and_before_a_stop():
    connection, seen = await aiosqlite.connect(":memory:"), []
    first = aiosqlite_internals.call(connection, lambda raw: seen.append(threading.current_thread()))
    failing = aiosqlite_internals.call(connection, lambda raw: raw.execute("nonsense"))
    last = aiosqlite_internals.call(connection, lambda raw: (raw, raw.execute("SELECT ?", [len(seen)]).fetchall()))
    first.cancel()
    aiosqlite_internals.stop(connection)
    aiosqlite_internals.join(connection)
    with pytest.raises(sqlite3.OperationalError, match="syntax"):
        await failing
    raw, rows = await last
    assert rows == [(1,)] and not seen[0].is_alive()
    with pytest.raises(sqlite3.ProgrammingError, match=r"closed|same thread"):
        raw.execute("SELECT 1")
    with pytest.raises(ConnectionAbortedError):
        aiosqlite_internals.call(connection, lambda raw: None)


def test_a_job_whose_loop_has_closed_does_not_kill_the_thread():
    async def leave_a_job():
        connection = await aiosqlite.connect(":memory:")
        aiosqlite_internals.call(connection, lambda raw: loop_closed.wait(60))
        return connection

    async def use(connection):
        assert await aiosqlite_internals.call(connection, lambda raw: 7) == 7
        await connection.close()

    loop_closed = threading.Event()
    connection = asyncio.run(leave_a_job())
    loop_closed.set()
    asyncio.run(use(connection))


async def test_an_unnamed_statement_can_carry_its_text(shared_postgres):
    connection = await asyncpg.connect(shared_postgres.url)
    prepared = await connection.prepare("SELECT 1", name="")
    asyncpg_internals.send_text_each_time(prepared)
    await connection.prepare("SELECT 2", name="")  # replaces it on the server, as another client of a pooler would
    assert await prepared.fetchval() == 1
    await connection.close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_connection_is_closed_without_its_loop(shared_postgres):
    loop = asyncio.new_event_loop()
    connection = loop.run_until_complete(asyncpg.connect(shared_postgres.url))
    loop.close()
    descriptor = asyncpg_internals.descriptor_of(connection)
    with socket.socket(fileno=os.dup(descriptor)) as same:
        assert same.getpeername()
    asyncpg_internals.close_without_loop(connection)
    assert connection.is_closed() and asyncpg_internals.descriptor_of(connection) is None
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


def test_no_other_module_reaches_into_another_objects_private_parts():
    ours = {"_fields", "_make", "_asdict", "_replace", "_client", "_use_client"}  # a named tuple's are public
    found = {
        f"{path.name}: {ast.unparse(node)}"
        for path in (ROOT / "ilmek_sql").rglob("*.py")
        if not path.stem.endswith("_internals")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
        if node.attr not in ours and ast.unparse(node.value) not in ("self", "super()")
    }
    assert found == set()
