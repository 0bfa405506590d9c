"""Readers of stored events, `wait_thread`, and how long events are kept."""

import asyncio
from datetime import timedelta

import pytest

from ilmek import (
    ArgumentError,
    IncompatibleThreadError,
    LimitError,
    ThreadStateError,
    Worker,
    get_thread,
    recover,
    resume,
    run,
    wait_thread,
)
from ilmek.storage import StoredEvents
from ilmek.storage.streams import retention
from tests.streams.support import all_stored, counted_reads, outline, publishing, saying, stored, take, text_of
from tests.support.clock import lapse
from tests.support.graphs import Gate, one_node, until

HELLO = publishing(saying("hello"))


async def test_every_cursor_gives_exactly_the_rest(on, checkpointer):
    await run(HELLO, **on)
    await run(HELLO, {}, **on)
    events = await stored(checkpointer, count=2)
    for place, event in enumerate(events[:-1], 1):
        ends = sum(each.type == "run_end" for each in events[place:])
        assert await stored(checkpointer, after=event.cursor, count=ends) == events[place:]


async def test_a_reader_may_come_first_and_stays_for_later_runs(on, checkpointer):
    async with checkpointer.subscribe("t", "token", "run_end") as events:
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 0.03)
            task = asyncio.create_task(run(HELLO, {}, **on))
            assert [event.type for event in await take(events)] == ["token", "run_end"]
            await task
    assert [event async for event in events] == []


async def test_leaving_does_not_touch_the_run(on, checkpointer):
    gate = Gate()
    task = await gate.hold(run(publishing(saying("one", gate)), **on))
    await stored(checkpointer, until="token")
    gate.opened.set()
    assert (await task).status == "done"
    assert not checkpointer._local.traffic


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_readers_at_one_place_share_their_reads(on, checkpointer, monkeypatch):
    reads = counted_reads(checkpointer, monkeypatch)
    readers = [asyncio.create_task(stored(checkpointer)) for _ in range(200)]
    await asyncio.sleep(0)
    readers.pop(0).cancel()
    await run(HELLO, **on)
    assert {text_of(events) for events in await asyncio.gather(*readers)} == {"hello"}
    assert len(reads) < 20


@pytest.mark.parametrize("options", [{"after": -1}, {"after": "5"}, {"after": None}, {"after": True}, {"after": 2**63}])
async def test_a_cursor_is_a_whole_number(checkpointer, options):
    with pytest.raises(ArgumentError, match="after= takes the cursor"):
        await stored(checkpointer, **options)


async def test_other_mistakes_are_named(checkpointer):
    with pytest.raises(ArgumentError, match="unknown event type 'tokens'"):
        await stored(checkpointer, "tokens")
    async with checkpointer.subscribe("t") as events:
        waiting = asyncio.ensure_future(anext(events, "left"))
        await asyncio.sleep(0)
        with pytest.raises(ArgumentError, match="another task"):
            await anext(events)
    assert await waiting == "left"


@pytest.mark.parametrize("removal", ["delete_thread", "expire"])
async def test_a_reader_is_told_when_its_thread_is_deleted(on, checkpointer, removal):
    await run(HELLO, **on)
    result = await run(HELLO, {}, **on)
    async with checkpointer.subscribe("t", after=result.cursor) as events:
        await (checkpointer.expire(0) if removal == "expire" else checkpointer.delete_thread("t"))
        with pytest.raises(ThreadStateError, match="was deleted"):
            await take(events)
    assert not await checkpointer.extension(StoredEvents).read_ends(age=0, uid=None, limit=1)
    for _ in range(2):
        with pytest.raises(LimitError, match="is not one of"):
            await stored(checkpointer, after=result.cursor)
        await run(HELLO, {}, **on)


@pytest.mark.parametrize("thread_id", [None, "t"])
async def test_events_go_a_day_after_their_run(clock, on, checkpointer, monkeypatch, thread_id):
    monkeypatch.setattr(retention, "_BATCH", 1)
    await run(HELLO, **on)
    old = await run(HELLO, {}, **on)
    events = await stored(checkpointer, count=2)
    clock.advance(timedelta(hours=23))
    await run(publishing(saying("new")), {}, **on)
    await checkpointer.prune(thread_id)
    clock.advance(timedelta(hours=2))
    await checkpointer.prune(thread_id, dry_run=True)
    assert await stored(checkpointer, count=2) == events
    await checkpointer.prune(thread_id)
    for event in (events[0], events[-2]):
        with pytest.raises(LimitError, match="over a day old"):
            async with checkpointer.subscribe("t", after=event.cursor):
                pass
    assert text_of(await stored(checkpointer)) == text_of(await stored(checkpointer, after=old.cursor)) == "new"


async def test_a_reader_that_falls_a_day_behind_is_told(clock, on, checkpointer):
    async with checkpointer.subscribe("t") as events:
        await run(HELLO, **on)
        clock.advance(timedelta(days=2))
        await checkpointer.prune()
        with pytest.raises(LimitError):
            await take(events)


async def test_a_threads_own_cursor_is_never_too_old(clock, on, checkpointer):
    gate = Gate()
    g = publishing(saying("one"), saying("two", gate))
    await run(g, **on).submit()
    task = await gate.hold(Worker(g, checkpointer).advance("t"))
    task.cancel()
    await asyncio.wait([task])
    clock.advance(timedelta(days=2))
    await checkpointer.prune()
    threads = [await get_thread(g, **on)]
    gate.reached.clear()
    task = await gate.hold(recover(g, **on))
    threads.append(await get_thread(g, **on))
    gate.opened.set()
    await task
    for cursor in (cursor for thread in threads for cursor in (thread.cursor, thread.start_cursor)):
        assert outline(await stored(checkpointer, after=cursor)) == ["run_start", "done"]


@pytest.mark.parametrize("by_worker", [False, True])
async def test_nor_is_it_during_a_long_run_that_took_over(clock, on, checkpointer, by_worker):
    gates = [Gate(), Gate()]
    dying, g = (publishing(saying("one", gate)) for gate in gates)
    tasks = [await gates[0].hold(run(dying, **on))]
    await lapse(checkpointer)
    tasks.append(await gates[1].hold(Worker(g, checkpointer).serve() if by_worker else recover(g, **on)))
    assert (await get_thread(g, **on)).cursor == 0
    clock.advance(timedelta(days=2))
    await checkpointer.prune()
    thread = await get_thread(g, **on)
    for gate in gates:
        gate.opened.set()
    try:
        for cursor in (thread.cursor, thread.start_cursor):
            assert cursor and outline(await stored(checkpointer, after=cursor)) == ["run_start", "done"]
    finally:
        tasks[1].cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_worker_drops_old_events(clock, on, checkpointer):
    await run(HELLO, **on)
    clock.advance(timedelta(hours=25))
    worker = asyncio.create_task(Worker(one_node(saying(""), name="other"), checkpointer).serve())

    async def are_gone():
        return not await all_stored(checkpointer)

    try:
        await until(are_gone)
    finally:
        worker.cancel()
        await asyncio.wait([worker])


async def test_wait_thread_waits_for_inputs_that_are_queued(on, checkpointer):
    await run(HELLO, **on).submit()
    await run(HELLO, {}, if_busy="enqueue", **on).submit()
    waiting = asyncio.create_task(wait_thread(HELLO, **on))
    while (await recover(HELLO, **on)).status != "done":
        await asyncio.sleep(0.05)
    assert (await waiting).state.log == ["hello"] * 2
    assert outline(await all_stored(checkpointer)) == ["run_start", "done"] * 2


async def test_wait_thread_waits_through_queues_and_timers_for_a_person(on, checkpointer):
    async def ask(state, ctx):
        await ctx.sleep("nap", 0.05)
        await ctx.interrupt("Go on?")
        raise ValueError("no")

    g = one_node(ask)
    await run(g, **on).submit()
    with pytest.raises(TimeoutError, match="still queued"):
        await wait_thread(g, timeout=0, **on)
    worker = asyncio.create_task(Worker(g, checkpointer, poll=0.01).serve())
    try:
        assert [pause.payload for pause in (await wait_thread(g, timeout=60, **on)).pending] == ["Go on?"]
        await resume(g, True, **on).submit()
        assert (await wait_thread(g, timeout=timedelta(minutes=1), **on)).status == "error"
    finally:
        worker.cancel()
        await asyncio.wait([worker])


async def test_wait_thread_outlasts_a_pause_that_has_expired(clock, on, checkpointer):
    async def ask(state, ctx):
        await ctx.interrupt("Go on?", timeout=60)

    await run(g := one_node(ask), **on)
    clock.advance(61)
    waiting = asyncio.create_task(wait_thread(g, **on))
    assert not (await asyncio.wait([waiting], timeout=0.05))[0]
    await checkpointer.cancel("t")
    assert (await waiting).status == "cancelled"


async def test_wait_thread_needs_its_thread(on, checkpointer):
    with pytest.raises(ThreadStateError, match="no thread"):
        await wait_thread(HELLO, **on)
    await run(HELLO, **on).submit()
    with pytest.raises(IncompatibleThreadError):
        await wait_thread(one_node(saying(""), name="other"), **on)
    waiting = asyncio.create_task(wait_thread(HELLO, **on))
    await until(lambda: checkpointer._local.hints._watchers)
    await checkpointer.delete_thread("t")
    with pytest.raises(ThreadStateError, match="no thread"):
        await waiting
