"""A process that lacks a key says so, and changes nothing."""

import logging

import pytest

from ilmek import START, StorageError, get_thread, graph, recover, resume, run, update_state
from tests.encryption.clinic import CASES, NEW, OLD, OTHER, SECRET, SHEETS, Sheet, finish, leave_unfinished, secret
from tests.operating.support import reaches, serving
from tests.support.databases import connect, our_tables, query
from tests.support.graphs import until
from tests.workers.support import after_some_polls

lacking = pytest.mark.parametrize("keys", [(), (OTHER,)], ids=["no keys", "another key"])


def everything(url):
    with connect(url) as connection:
        return {table: set(query(url, f"SELECT * FROM {table}")) for table in our_tables(connection)}


@lacking
async def test_each_call_names_the_cause_and_leaves_the_thread_untouched(having, storage_url, keys):
    await leave_unfinished(having(NEW))
    store, before = having(*keys), everything(storage_url)
    on = {"thread_id": "asking", "checkpointer": store}
    for call in (
        lambda: resume(CASES, "yes", by="doctors", **on),
        lambda: run(CASES, if_busy="enqueue", **on),
        lambda: recover(CASES, thread_id="failed", checkpointer=store),
        lambda: update_state(CASES, {"plan": ""}, **on),
        lambda: get_thread(CASES, **on),
        lambda: store.cancel("asking"),
        lambda: store.stop("asking"),
        lambda: store.journal("asking"),
        lambda: store.prune("asking"),
        lambda: store.subscribe("asking").__aenter__(),
        store.pending,
    ):
        with pytest.raises(StorageError, match=r"encrypted with the key whose id is \w{8},.* keys=.* ILMEK_KEYS"):
            await call()
    assert everything(storage_url) == before
    assert [info.thread_id for info in await store.threads(labels={"ward": "north"})] == ["asking"]
    [failed] = await store.threads(status="error")
    assert failed.error.startswith("(not shown: a value is encrypted with the key")
    await finish(having(NEW))


def refusals(caplog):
    return [each for each in caplog.records if "encrypted with the key" in each.getMessage()]


@lacking
@pytest.mark.parametrize("status", ["queued", "stalled"])
async def test_a_worker_leaves_the_thread_to_one_that_has_the_key(having, storage_url, caplog, keys, status):
    caplog.set_level(logging.DEBUG, "ilmek")
    await run(SHEETS, {"lines": [secret("input")]}, thread_id="locked", checkpointer=having(NEW)).submit()
    if status == "stalled":
        query(storage_url, "UPDATE ilmek_threads SET status = 'running', lease = 'lapsed'")
    store = having(*keys)
    before = await store.describe("locked")
    await run(SHEETS, thread_id="open", checkpointer=store).submit()
    async with serving(SHEETS, store):
        await reaches(store, "done", "open")
        await until(lambda: refusals(caplog))
        await after_some_polls()
        assert (len(refusals(caplog)), await store.describe("locked")) == (1, before)
        async with serving(SHEETS, having(NEW)):
            await reaches(store, "done", "locked")
    assert SECRET not in caplog.text


async def listen(state, ctx):
    await ctx.step("before", ctx.deps.append, "before")
    return {"lines": [await ctx.receive("result")]}


async def listen_beside(state, ctx):
    await ctx.step("before", ctx.deps.append, "before")
    async with ctx.race({"signal": ctx.receive("result"), "timer": ctx.sleep("nap", 3600)}) as race:
        async for _, line in race:
            return {"lines": [line]}
    return None


@pytest.mark.parametrize("node", [listen, listen_beside])
@pytest.mark.parametrize("is_waiting", [False, True])
async def test_a_signal_under_a_missing_key_costs_the_thread_nothing(having, storage_url, caplog, node, is_waiting):
    """As in a rotation whose sender got the new key before this worker."""
    listening = graph("listening", Sheet, publish=True).node("listen", node).edge(START, "listen").compile()
    behind, ahead, effects = having(OLD, lease=0.5), having(NEW, OLD), []
    call = run(listening, thread_id="t", checkpointer=behind, deps=effects)
    await (call if is_waiting else call.submit())
    await ahead.deliver("t", "result", secret("signal"))
    async with serving(listening, behind, deps=effects, max_crashes=1):
        await until(lambda: refusals(caplog))
        row = (await behind.read_thread("t")).thread
        await until(lambda: len(refusals(caplog)) >= 3)
        assert (await behind.read_thread("t")).thread == row
        assert (row.lease, row.crashes, row.error) == (None, 0, None)
    async with serving(listening, ahead, deps=effects):
        await reaches(ahead, "done", "t")
    assert (await ahead.stored_state("t"), effects) == ({"lines": [secret("signal")]}, ["before"])
