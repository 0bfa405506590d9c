"""What the tests of the SQL backend share."""

import asyncio
import sqlite3
import sys
import time
import traceback
from contextlib import asynccontextmanager, closing
from pathlib import Path

import psycopg
from pydantic import BaseModel
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

from ilmek import START, graph

ROOT = Path(__file__).parents[2]


class Count(BaseModel):
    n: int = 0


def one_node(fn):
    return graph("g", Count).node("work", fn).edge(START, "work").compile()


async def add_one(state, ctx):
    return {"n": await ctx.step("add", lambda: state.n + 1)}


counter = one_node(add_one)


def connect(url):
    """A plain autocommitting connection, as another program would have."""
    if url.startswith("sqlite"):
        return closing(sqlite3.connect(make_url(url).database, timeout=30, isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def query(url, sql):
    with connect(url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@asynccontextmanager
async def engine_for(url, driver="asyncpg", **options):
    name = "sqlite+aiosqlite" if url.startswith("sqlite") else f"postgresql+{driver}"
    engine = create_async_engine(make_url(url).set(drivername=name), **options)
    try:
        yield engine
    finally:
        await engine.dispose()


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def shown(error):
    """All that a traceback would print, without the test's own source lines."""
    error.__traceback__ = None
    return "".join(traceback.format_exception(error))


@asynccontextmanager
async def program(*arguments):
    """Run one of `tests.sql.programs` as a process."""
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", "tests.sql.programs", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=pipe, stdout=pipe)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


class Relay:
    """Passes a test database's traffic through a loopback port, and can lose it."""

    def __init__(self, url):
        self._server_url = make_url(url)
        self._links = {}
        self._silenced = set()
        self._trigger = None

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._listener.sockets[0].getsockname()[1]
        url = self._server_url.set(host="127.0.0.1", port=port).update_query_dict({"sslmode": "disable"})
        self.url = url.render_as_string(hide_password=False)
        return self

    async def __aexit__(self, *exc_info):
        self._listener.close()
        for client in self._links:
            client.close()
        await asyncio.gather(*self._links.values(), return_exceptions=True)

    def silence(self):
        """The connections open now stay open, and carry nothing more."""
        self._silenced.update(self._links)

    def on_reply(self, marker, action):
        """Await `action()` before passing on the next reply that holds `marker`; if it gives true, hang up instead."""
        self._trigger = (marker, action)

    async def _serve(self, from_client, client):
        self._links[client] = asyncio.current_task()
        from_server, server = await asyncio.open_connection(self._server_url.host, self._server_url.port or 5432)
        pumps = self._pump(from_client, server, client), self._pump(from_server, client, client)
        await asyncio.gather(*pumps, return_exceptions=True)

    async def _pump(self, source, target, client):
        with closing(target):
            while data := await source.read(65536):
                if target is client and self._trigger and self._trigger[0] in data:
                    (_, action), self._trigger = self._trigger, None
                    if await action():
                        return
                if client not in self._silenced:
                    target.write(data)
