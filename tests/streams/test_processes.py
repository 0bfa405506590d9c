"""Subscribers in one process, and runs in others."""

import asyncio
import contextlib
import random
import tracemalloc
from collections import defaultdict

import pytest

from ilmek import StorageError, run, wait_thread
from ilmek_sql import SQLCheckpointer
from tests.conftest import unavailable
from tests.sql.helpers import sessions
from tests.streams.children import CHAT, FLOOD, WORDS, run_flood, work
from tests.streams.support import (
    all_stored,
    assert_ordered,
    counted_reads,
    outline,
    publishing,
    saying,
    stored,
    take,
    text_of,
)
from tests.support.graphs import until
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.processes import child

pytestmark = pytest.mark.long


class Reader:
    """Follows a thread to its end. With `chance`, it often leaves, and comes back at any cursor that it has seen."""

    def __init__(self, store, thread_id, chance=None):
        self.events, self.visits = [], 0
        self.thread_id, self._store, self._chance = thread_id, store, chance

    async def follow(self):
        while self._chance and not self.is_done:
            place = len(self.events)
            if self._chance.random() < 0.3:
                place = self._chance.randint(0, place)
            with contextlib.suppress(StorageError):  # the database is down
                await self._visit(place, len(self.events) + self._chance.randint(1, 6))
        if not self.is_done:
            await self._visit(0, None)

    async def _visit(self, place, leaves_at):
        self.visits += 1
        async with self._store.subscribe(self.thread_id, after=self.events[place - 1].cursor if place else 0) as live:
            async for event in live:
                if place == len(self.events):
                    self.events.append(event)
                assert event == self.events[place]
                if (place := place + 1) == leaves_at or (self.is_done and place == len(self.events)):
                    return

    @property
    def is_done(self):
        return outline(self.events[-1:]) == ["done"]

    def shown(self):
        """Each step's text as a page would show it, and how often a page had to clear one."""
        texts, clearings = defaultdict(str), 0
        for event in self.events:
            if event.type == "step_start":
                clearings += bool(texts.pop((event.task, event.key), None))
            elif event.type == "token":
                texts[event.task, event.step] += event.text
        return list(texts.values()), clearings


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def restartable(request):
    """A URL, and the server behind it if there is one."""
    if request.param == "sqlite":
        yield request.getfixturevalue("sqlite_url"), None
        return
    if request.param == "pgbouncer" and find_pgbouncer() is None:
        unavailable("PgBouncer is missing: apt-get install pgbouncer, or brew install pgbouncer")
    server = request.getfixturevalue("own_postgres_server")
    direct = server.create_database()
    with pgbouncer(direct) if request.param == "pgbouncer" else contextlib.nullcontext(direct) as url:
        yield url, server


async def test_readers_see_each_event_once_through_kills_and_a_restart(restartable):
    url, server = restartable
    threads, chance = [f"t{number}" for number in range(4)], random.Random(13)
    async with SQLCheckpointer(url, lease=1) as store, asyncio.timeout(110), asyncio.TaskGroup() as tasks:
        readers = [Reader(store, each, kind) for each in threads for kind in (None, chance)]
        for each in threads:
            await run(CHAT, thread_id=each, checkpointer=store).submit()
        following = [tasks.create_task(reader.follow()) for reader in readers]

        async def mid_step():
            count = len(readers[0].events)
            await until(lambda: text_of(readers[0].events[count:]) or readers[0].is_done, 100)

        for kill in range(3):
            async with child(work, url) as worker:
                await worker.expect("working")
                await mid_step()
                if kill == 1 and server:
                    await asyncio.to_thread(server.restart, crash=True)
                    await mid_step()
        async with child(work, url):
            await asyncio.wait(following)
        for reader in readers:
            assert reader.events == await all_stored(store, reader.thread_id)
            assert_ordered(reader.events)
            # A crash may lose the last words of a step that was recorded.
            texts, _ = reader.shown()
            assert len(texts) == 3 and all("".join(WORDS).startswith(text) for text in texts)
            thread = await wait_thread(CHAT, thread_id=reader.thread_id, checkpointer=store)
            assert thread.state.log == ["".join(WORDS)] * 3
    assert readers[0].visits == 1 and readers[1].visits > 5
    assert "stalled" in outline(readers[0].events) and sum(reader.shown()[1] for reader in readers) > 0


async def test_a_reader_that_never_reads_costs_nothing_and_holds_little(url, store, monkeypatch):
    reads = counted_reads(store, monkeypatch)
    async with store.subscribe("t") as events, child(run_flood, url) as process:
        tracemalloc.start()
        try:
            await process.expect("done")
            assert len(reads) == 1
            size = 0
            async for event in events:
                size += len(text_of([event]))
                if event.type == "run_end":
                    break
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert size == FLOOD * 1000
    assert peak < size / 4


async def test_a_thousand_idle_subscribers_share_a_connection_and_a_poll(url, store, monkeypatch, request):
    threads, hello = [f"t{number}" for number in range(1000)], publishing(saying("hello"))
    reads = counted_reads(store, monkeypatch)
    others = sessions(url) if url.startswith("postgres") else set()
    async with contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(store.subscribe(each)) for each in threads]
        waiting = [asyncio.ensure_future(take(events)) for events in streams]
        stack.callback(lambda: [task.cancel() for task in waiting])

        async def is_quiet():
            count = len(reads)
            await asyncio.sleep(0.5)
            return len(reads) == count

        await until(lambda: len(reads) >= 2000, 60)  # each has had its first hint
        await until(is_quiet, 60)
        if url.startswith("postgres"):
            is_pooled = request.node.callspec.params["url"] == "pgbouncer"
            assert len(sessions(url, "query LIKE 'LISTEN%'")) == (0 if is_pooled else 1)
            assert len(sessions(url) - others) <= 5  # two for reads, and one each to poll, probe and listen
        count = len(reads)
        async with SQLCheckpointer(url) as other:
            await run(hello, thread_id="t777", checkpointer=other)
            assert await waiting[777] == await stored(other, thread_id="t777")
        assert len(reads) - count < 20
        assert sum(task.done() for task in waiting) == 1
