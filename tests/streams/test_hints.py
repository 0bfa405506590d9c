"""Hints between checkpointers that share only a database. No wait here has a poll of its own."""

import asyncio
import gc
import os
import weakref

import pytest

from ilmek import recover, run
from ilmek.storage.checkpointer import local_of
from ilmek.storage.hints import due_topic, thread_topic
from ilmek_sql import SQLCheckpointer
from ilmek_sql.extensions.batches import SQLRowBatches
from ilmek_sql.hints import chores, notifier, postgres
from tests.sql.helpers import counter, sessions
from tests.streams.support import publishing
from tests.support.databases import query
from tests.support.graphs import one_node, until
from tests.support.processes import child

LISTENS = "query LIKE 'LISTEN%'"


async def hear_of(store, status, thread_id="t"):
    async with local_of(store).hints.waiting(thread_topic(thread_id)) as hint:
        async with asyncio.timeout(60):
            while (info := await store.describe(thread_id)) is None or info.status != status:
                await hint.wait(None)


async def listening(store):
    await until(lambda: store._client.hint_link().is_heard, 60)


async def submit_and_exit(url):
    await run(counter, {}, thread_id="t", checkpointer=SQLCheckpointer(url)).submit()
    os._exit(0)


async def test_a_change_in_another_process_wakes_a_watcher(url, store):
    heard = asyncio.create_task(hear_of(store, "queued"))
    async with child(submit_and_exit, url):
        await heard


async def test_a_release_wakes_a_watcher_on_another_loop(url, store):
    heard = asyncio.create_task(hear_of(store, "done"))
    await asyncio.sleep(0.1)

    async def elsewhere():
        await run(counter, {}, thread_id="t", checkpointer=store)

    await asyncio.to_thread(asyncio.run, elsewhere())
    await heard


async def watch_and_fork(url):
    """The child watches too, on the checkpointer that it inherited, and closes it. The parent must still hear."""

    async def in_child():
        await hear_of(store, "queued")
        await recover(counter, thread_id="t", checkpointer=store)
        await store.aclose()

    async with SQLCheckpointer(url) as store:
        heard = asyncio.create_task(hear_of(store, "done"))
        await asyncio.sleep(0.2)
        if (pid := os.fork()) == 0:
            try:
                asyncio.run(in_child())
            finally:
                os._exit(0)
        print("forked", flush=True)
        await heard
        os.waitpid(pid, 0)
    print("heard", flush=True)


async def test_both_sides_of_a_fork_go_on_hearing(url, store):
    async with child(watch_and_fork, url) as process:
        await process.expect("forked")
        await asyncio.sleep(0.2)
        await run(counter, {}, thread_id="t", checkpointer=store).submit()
        await process.expect("heard")


async def test_sqlite_hints_at_threads_that_became_due(sqlite_url):
    async with (
        SQLCheckpointer(sqlite_url) as store,
        SQLCheckpointer(sqlite_url) as other,
        local_of(store).hints.waiting(due_topic(counter.name)) as hint,
        asyncio.timeout(60),
    ):
        await hint.wait(None)  # a watch begins with one
        await run(counter, {}, thread_id="t", checkpointer=other).submit()
        await hint.wait(None)


async def test_a_checkpointer_that_has_listened_is_freed_when_dropped(url):
    async def nap(state):
        await asyncio.sleep(0.1)  # long enough to be watched

    store = SQLCheckpointer(url)
    heard = asyncio.create_task(hear_of(store, "done"))
    await asyncio.sleep(0.1)
    await run(one_node(nap), thread_id="t", checkpointer=store)
    await heard
    await store.aclose()
    alive = weakref.ref(store)
    gc.disable()
    try:
        del store, heard
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("seconds", "grace"), [(0, 60), (0.05, 60), (0.05, 0), (0.07, 0), (0.2, 60)])
def test_a_call_leaves_no_task_on_a_loop_that_then_stops(url, seconds, grace, monkeypatch):
    monkeypatch.setattr(chores, "_GRACE", grace)
    monkeypatch.setattr(notifier, "_LONGEST_FLUSH", 60)
    monkeypatch.setattr(notifier, "_MOST_FLUSHES", 1000)

    async def nap(state):
        await asyncio.sleep(seconds)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        store = SQLCheckpointer(url)
        for g in (one_node(nap), publishing(nap)):
            runner.run(run(g, checkpointer=store))
            assert [task for task in asyncio.all_tasks(runner.get_loop()) if "hints" in repr(task)] == []


async def test_a_connect_that_is_cancelled_at_any_point_logs_nothing(postgres_url, caplog):
    async with SQLCheckpointer(postgres_url) as store:
        driver = await store._client.driver()
        for turns in range(40):
            connecting = asyncio.create_task(driver.connect_apart())
            for _ in range(turns):
                await asyncio.sleep(0)
            if not connecting.cancel():
                connecting.result().raw.terminate()
            await asyncio.wait([connecting])
        del connecting
        await asyncio.sleep(0.01)
        gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_submit_notifies_before_it_returns(postgres_url):
    """No poll on PostgreSQL looks for due threads, so only a notification can give this hint."""
    async with SQLCheckpointer(postgres_url) as store:
        hints = []
        with local_of(store).hints.watch(due_topic(counter.name), lambda: hints.append(1)):
            await listening(store)
            hints.clear()
            async with child(submit_and_exit, postgres_url):
                await until(lambda: hints, 60)


async def test_the_listener_is_one_connection_that_comes_back(postgres_server, postgres_url):
    async with SQLCheckpointer(postgres_url) as store:
        await run(counter, {}, thread_id="unwatched", checkpointer=store)
        assert not sessions(postgres_url, LISTENS)
        waits = [asyncio.create_task(hear_of(store, "done")) for _ in range(20)]
        await listening(store)
        [first] = sessions(postgres_url, LISTENS)
        postgres_server.terminate_backends(postgres_url)
        await until(lambda: sessions(postgres_url, LISTENS) - {first}, 60)
        async with SQLCheckpointer(postgres_url) as other:
            await run(counter, {}, thread_id="t", checkpointer=other)
        await asyncio.gather(*waits)
    await until(lambda: not sessions(postgres_url), 60)


async def test_where_hints_are_heard_a_run_that_is_watched_reads_its_row_once(postgres_url, monkeypatch):
    async def node(state):
        await until(lambda: reads)
        await asyncio.sleep(0.1)

    async def counted(self, thread_ids):
        reads.append(thread_ids)
        return await read_rows(self, thread_ids)

    reads, read_rows = [], SQLRowBatches.read_rows
    monkeypatch.setattr(SQLRowBatches, "read_rows", counted)
    monkeypatch.setattr(postgres, "_GAP_HEARD", 600)
    monkeypatch.setattr("ilmek.storage.hints._RARE_POLL", 600)
    async with SQLCheckpointer(postgres_url) as store:
        async with local_of(store).hints.waiting(due_topic("other")):
            await listening(store)
        await run(one_node(node), thread_id="t", checkpointer=store)
    assert reads == [["t"]]


async def test_nothing_listens_behind_a_pooler(pooled_url):
    async with SQLCheckpointer(pooled_url) as store, SQLCheckpointer(pooled_url) as other:
        heard = asyncio.create_task(hear_of(store, "done"))
        await asyncio.sleep(0.3)
        await run(counter, {}, thread_id="t", checkpointer=other)
        await heard
    assert not any(query(pooled_url, "SELECT pg_listening_channels()") for _ in range(6))


@pytest.mark.parametrize("submits", [False, True])
async def test_many_changes_share_a_notification(postgres_url, monkeypatch, submits):
    monkeypatch.setattr(notifier, "_SPACING", 1000)
    monkeypatch.setattr(notifier, "_FLUSH_PERIOD", 1000)
    async with SQLCheckpointer(postgres_url) as store:
        sender, payloads = store._client.hint_link()._notifier, []
        notify = sender.notify
        sender.notify = lambda channel, payload: payloads.append(payload) or notify(channel, payload)
        for number in range(50):
            call = run(counter, {}, thread_id=str(number), checkpointer=store)
            await (call.submit() if submits else call)
    assert len(payloads) <= 6
    assert all(thread_topic(str(number)).digest() in " ".join(payloads) for number in range(50))


@pytest.mark.parametrize("turns", range(6))
async def test_work_that_comes_as_a_chore_ends_is_not_left_undone(turns):
    """This is how a hint is sent, and how a watch starts the poll."""

    async def work():
        done.extend(wanted[len(done) :])

    chore, wanted, done = chores.Chore(work), ["first"], []
    chore.begin()
    for _ in range(turns):
        await asyncio.sleep(0)
    wanted.append("second")
    if chore.is_idle:
        chore.within(0)
    await until(lambda: done == wanted, 5)
