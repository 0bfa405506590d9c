"""A process that lacks a key says so, and changes nothing."""

import logging
from typing import Annotated

import pytest
from pydantic import AfterValidator

from ilmek import START, StorageError, get_thread, graph, recover, resume, run, update_state
from ilmek.storage import Mailboxes
from ilmek_sql.encryption.cipher import Cipher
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


async def test_expire_needs_no_key_for_a_thread_with_mail(having):
    await run(SHEETS, thread_id="t", checkpointer=having(NEW))
    await having(NEW).deliver("t", "result", secret("signal"))
    assert await having().expire(0) == 1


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


async def delegate(state, ctx):
    child = await ctx.spawn("child", SHEETS, {})
    if state.lines:
        await ctx.interrupt("may it join?")
    await ctx.step("before", ctx.deps.append, "before")
    try:
        return {"lines": (await ctx.join("joined", SHEETS, child)).lines}
    except Exception:
        return {"lines": ["caught"]}


@pytest.mark.parametrize("is_waiting", [False, True])
async def test_a_child_under_a_missing_key_costs_its_parent_nothing(having, caplog, is_waiting):
    parents = graph("parents", Sheet).node("delegate", delegate).edge(START, "delegate").compile()
    behind, ahead, effects = having(OLD, lease=0.5), having(NEW, OLD), []
    on, given = {"thread_id": "t", "checkpointer": behind}, [] if is_waiting else ["ask"]
    await run(parents, {"lines": given}, deps=effects, **on)
    [child] = await ahead.threads(graph="sheets")
    await recover(SHEETS, thread_id=child.thread_id, checkpointer=ahead)
    if not is_waiting:
        await resume(parents, True, **on).submit()
    async with serving(parents, behind, deps=effects, max_crashes=1):
        await until(lambda: len(refusals(caplog)) >= 3)
    row = (await behind.read_thread("t")).thread
    assert (row.lease, row.crashes, row.error) == (None, 0, None)
    async with serving(parents, ahead, deps=effects):
        await reaches(ahead, "done", "t")
    assert (await ahead.stored_state("t"), effects) == ({"lines": [*given, secret("subgraph")]}, ["before"])


async def test_a_waiting_input_under_a_missing_key_is_kept(having, caplog):
    behind, ahead = having(OLD, lease=0.5), having(NEW, OLD)
    await run(SHEETS, thread_id="t", checkpointer=behind).submit()
    await run(SHEETS, {"lines": ["later"]}, thread_id="t", checkpointer=ahead, if_busy="enqueue").submit()
    async with serving(SHEETS, behind, max_crashes=1):
        await until(lambda: len(refusals(caplog)) >= 3)
    row = (await behind.read_thread("t")).thread
    assert (row.status, row.lease, row.crashes, row.error) == ("queued", None, 0, None)
    async with serving(SHEETS, ahead):
        await reaches(ahead, "done", "t")
    assert await ahead.stored_state("t") == {"lines": [secret("subgraph"), "later", secret("subgraph")]}


async def test_a_reason_that_looks_like_ciphertext_is_plain_text(having):
    """The reason why a signal was set aside is the one stored value that is neither JSON nor led by a class's name."""

    def refuse(value):
        raise LookupError(value)

    async def receive(state, ctx):
        await ctx.receive("result", value_type=Annotated[str, AfterValidator(refuse)])

    strict, text = graph("strict", Sheet).node("n", receive).edge(START, "n").compile(), Cipher([NEW]).seal("1", "")
    await having().deliver("t", "result", text)
    await run(strict, thread_id="t", checkpointer=having())
    for store in (having(), having(NEW)):
        _, [row] = await store.extension(Mailboxes).read_mailbox("t", set_aside=True, limit=1)
        assert text in row.reason
    assert (await having(NEW).rekey()).is_complete
