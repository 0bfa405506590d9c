"""Many streams of one process share their statements, and none suffers for another."""

import asyncio

import pytest

from ilmek import StorageError, run
from ilmek.storage import EventBatch, EventRow, StoredEvents
from ilmek.storage.streams.traffic import Gate
from ilmek.testing.samples import a_thread, create
from ilmek_sql import SQLCheckpointer
from tests.streams.support import assert_ordered, publishing, take, text_of
from tests.support.databases import connect

STREAMS, WORDS = 60, 5


async def test_streams_share_statements_and_each_reader_gets_its_own(url, store, monkeypatch):
    kind, shared = type(store.extension(StoredEvents)), {"write_batches": [], "read_pages": []}

    def count(name, method):
        async def counting(*args, **options):
            outcomes = await method(*args, **options)
            shared[name].append(sum(map(bool, outcomes)))
            return outcomes

        monkeypatch.setattr(kind, name, counting)

    for name in shared:
        count(name, getattr(kind, name))
    in_step = asyncio.Barrier(2 * STREAMS)

    async def speak(state, ctx):
        for word in range(WORDS):
            await in_step.wait()
            ctx.emit_token(f"{ctx.thread_id}:{word} ")
        await in_step.wait()

    async def follow(reader, thread_id):
        async with reader.subscribe(thread_id) as events:
            seen = []
            for _ in range(WORDS):
                await in_step.wait()
                seen += await take(events, "token")
            await in_step.wait()
            return seen + await take(events)

    g, threads = publishing(speak), [f"t{number}" for number in range(STREAMS)]
    async with SQLCheckpointer(url) as reader, asyncio.TaskGroup() as tasks:
        found = {each: tasks.create_task(follow(reader, each)) for each in threads}
        for each in threads:
            tasks.create_task(run(g, thread_id=each, checkpointer=store))
    for thread_id, events in found.items():
        assert_ordered(events.result())
        assert text_of(events.result()).split() == [f"{thread_id}:{word}" for word in range(WORDS)]
    assert max(shared["write_batches"]) > 5 and max(shared["read_pages"]) > 5


@pytest.mark.parametrize("backend", ["postgres"])
async def test_a_shared_write_passes_over_a_lease_that_is_being_taken(checkpointer, storage_url):
    events = checkpointer.extension(StoredEvents)
    for uid in (1, 2):
        await create(checkpointer, a_thread(uid))
    with connect(storage_url) as other, other.transaction():
        other.execute("UPDATE ilmek_threads SET lease = 'other', revision = 2 WHERE uid = 1")
        batches = [EventBatch(uid, "held", [EventRow(1, None, "text")]) for uid in (1, 2)]
        assert await events.write_batches(batches) == [False, True]
    assert [len(page.rows) for page in await events.read_pages([("t1", 0), ("t2", 0)], limit=9)] == [0, 1]


async def test_only_the_call_at_fault_fails_and_one_that_leaves_takes_no_other():
    async def alone(number):
        await asyncio.sleep(0)
        if number == 5:
            raise StorageError("damaged")
        return number

    async def together(numbers):
        return {place: await alone(number) for place, number in enumerate(numbers)}

    gate = Gate(together)
    calls = [asyncio.create_task(gate.make(number, lambda number=number: alone(number))) for number in range(600)]
    await asyncio.sleep(0)
    calls[2].cancel()
    found = await asyncio.gather(*calls, return_exceptions=True)
    assert [number for number in range(600) if found[number] != number] == [2, 5]
