"""Which thread a worker takes next, and when."""

import asyncio
import contextlib
from datetime import timedelta

import pytest

from ilmek import (
    ArgumentError,
    InMemoryCheckpointer,
    Limit,
    Retry,
    Schedule,
    StorageError,
    ThreadStateError,
    Worker,
    resume,
    resume_keyed,
    run,
)
from ilmek.storage import Claims, TransientStorageError
from tests.operating.support import FAR, ask, count, nap, on, reaches, serving, state_of, status
from tests.operating.test_worker import with_node
from tests.support.databases import connect
from tests.support.graphs import Gate, one_node, side_by_side, until
from tests.support.released_backend import ReleasedBackend, Tables
from tests.workers.support import Desk, after_some_polls, limited, submit

only_workers = pytest.mark.parametrize("engine", ["memory", "sqlite", "postgres"])


async def test_higher_priority_goes_first_and_then_the_oldest(checkpointer, working):
    desk = Desk(is_open=True)
    g, other = limited(desk.node), limited(desk.node, name="other")
    for thread_id, priority in [("f", -(2**31 - 1)), ("d", 0), ("b", 5), ("e", 0), ("c", 5)]:
        await submit(g, checkpointer, thread_id, priority=priority)
    await submit(other, checkpointer, "a", priority=2**31 - 1)
    async with working([g, other], checkpointer, concurrency=1):
        await reaches(checkpointer, "done", *"abcdef")
    assert desk.began == list("abcdef")


async def test_a_thread_that_was_put_off_waits_and_keeps_its_priority(checkpointer, clock, working):
    desk = Desk(is_open=True)
    g = limited(desk.node)
    await submit(g, checkpointer, "plain", delay=timedelta(minutes=1))
    await submit(g, checkpointer, "urgent", delay=120, priority=1)
    await submit(g, checkpointer, "now", delay=-5)
    async with working(g, checkpointer):
        await reaches(checkpointer, "done", "now")
        await after_some_polls()
    assert (await Worker(g, checkpointer).advance("urgent")).status == "queued"
    assert desk.began == ["now"]
    clock.advance(FAR)
    async with working(g, checkpointer, concurrency=1):
        await reaches(checkpointer, "done", "plain", "urgent")
    assert desk.began == ["now", "urgent", "plain"]


@only_workers
async def test_a_priority_lasts_through_a_sleep_until_the_thread_finishes(checkpointer, clock):
    desk = Desk(is_open=True)

    async def node(state, ctx):
        await nap(FAR if ctx.thread_id == "sleeper" and not state.n else 0)(state, ctx)
        await desk.node(state, ctx)

    g, plain = limited(node), limited(desk.node, name="plain")
    await submit(g, checkpointer, "sleeper", priority=1)
    await Worker(g, checkpointer).advance("sleeper")
    await submit(plain, checkpointer, "older")
    clock.advance(FAR)
    async with serving([plain, g], checkpointer, concurrency=1):
        await reaches(checkpointer, "done", "older")
    assert desk.began == ["sleeper", "older"]
    assert not hasattr((await checkpointer.read_thread("sleeper")).thread, "details")


@only_workers
async def test_an_answer_can_be_submitted_with_a_priority_and_a_delay(checkpointer):
    g = one_node(ask)
    await run(g, **on(checkpointer))
    await resume(g, "yes", **on(checkpointer)).submit(priority=3, delay=0.05)
    info = await checkpointer.describe("t")
    assert info.due_at - info.updated_at > timedelta(seconds=0.01)
    async with serving(g, checkpointer):
        await reaches(checkpointer, "done")


@only_workers
@pytest.mark.parametrize("is_live", [False, True], ids=["another pause is open", "a run is live"])
async def test_an_answer_that_is_only_stored_takes_a_priority_and_never_runs_early(checkpointer, is_live):
    gate, here = Gate(), on(checkpointer)

    async def other(state, ctx):
        await ctx.interrupt(eager=True)
        await ctx.step("slow", gate.wait)

    g = side_by_side(legal=ask, money=ask, other=other)
    legal, money, eager = (await run(g, **here)).pending
    running = await gate.hold(resume_keyed(g, {eager.token: None}, **here)) if is_live else None
    if is_live:
        with pytest.raises(ThreadStateError, match="without delay="):
            await resume_keyed(g, {legal.token: "yes"}, request_id="1", **here).submit(delay=FAR)
        assert legal in await checkpointer.pending()
    await resume_keyed(g, {legal.token: "yes"}, request_id="1", **here).submit(priority=3, delay=0 if is_live else FAR)
    gate.opened.set()
    if running is not None:
        assert (await running).pending == [money]
    assert legal not in await checkpointer.pending() and (await checkpointer.describe("t")).priority == 3
    assert await status(checkpointer) == "interrupted"


async def test_a_worker_is_told_of_new_work(make_checkpointer, working, engine):
    delays = [] if engine == "sqlite" else [("c", 0.05)]  # there, other processes learn only of what is due
    g, checkpointer = one_node(count), make_checkpointer()
    async with working(g, make_checkpointer(), poll=FAR, sweep=60):
        for thread_id, delay in [("a", None), ("b", None), *delays]:
            await after_some_polls()
            await submit(g, checkpointer, thread_id, delay=delay)
            await reaches(checkpointer, "done", thread_id)


async def test_a_run_that_backs_off_lends_its_slot(checkpointer, working):
    tries = []

    def flaky():
        tries.append(1)
        raise ConnectionError

    async def node(state, ctx):
        if ctx.thread_id == "flaky":
            await ctx.step("call", flaky, retry=Retry(2, delay=50))

    g = one_node(node)
    await submit(g, checkpointer, "flaky")
    async with working(g, checkpointer, concurrency=1):
        await until(lambda: tries)
        await submit(g, checkpointer, "a", "b")
        await reaches(checkpointer, "done", "a", "b")
        assert await status(checkpointer, "flaky") == "running"
    assert await status(checkpointer, "flaky") == "queued"


@pytest.mark.parametrize("engine", ["postgres"])
async def test_a_locked_thread_holds_up_no_other(checkpointer, storage_url):
    g = one_node(count)
    await submit(g, checkpointer, "locked", priority=1)
    await submit(g, checkpointer, "t")
    with connect(storage_url) as other, other.transaction():
        other.execute("SELECT 1 FROM ilmek_threads WHERE thread_id = 'locked' FOR UPDATE")
        async with serving(g, checkpointer, concurrency=1):
            await reaches(checkpointer, "done")
    assert await status(checkpointer, "locked") == "queued"


@contextlib.contextmanager
def watching_claims(checkpointer, monkeypatch, **hooks):
    """`await hook(*arguments)` runs after each call of the method that it is named for."""
    kind = type(checkpointer.extension(Claims))

    def hooked(method, hook):
        async def call(self, *args, **kwargs):
            result = await method(self, *args, **kwargs)
            await hook(*args)
            return result

        return call

    with monkeypatch.context() as patch:
        for name, hook in hooks.items():
            patch.setattr(kind, name, hooked(getattr(kind, name), hook))
        yield


@only_workers
async def test_a_claim_whose_reply_is_lost_costs_no_lease_and_no_crash(checkpointer, monkeypatch):
    replies = []

    async def lose_the_first(*args):
        replies.append(1)
        if len(replies) == 1:
            raise TransientStorageError("the connection was lost")

    g = limited(count, Limit(concurrency=2))
    await submit(g, checkpointer, *"abc")
    with watching_claims(checkpointer, monkeypatch, write_claims=lose_the_first):
        async with serving(g, checkpointer):
            await reaches(checkpointer, "done", *"abc")
    assert [(await state_of(g, checkpointer, name)).n for name in "abc"] == [1, 1, 1]


async def test_a_worker_that_is_cancelled_during_a_claim_gives_it_back(checkpointer, monkeypatch, working):
    claimed, desk = asyncio.Event(), Desk(is_open=True)

    async def linger(*args):
        claimed.set()
        await asyncio.sleep(0.3)

    g = limited(desk.node)
    await submit(g, checkpointer, "t")
    before = await checkpointer.describe("t")
    with watching_claims(checkpointer, monkeypatch, write_claims=linger):
        async with working(g, checkpointer, concurrency=1):
            await claimed.wait()
    assert (await checkpointer.describe("t"), desk.began) == (before, [])
    async with working(g, checkpointer):
        await reaches(checkpointer, "done")


@only_workers
async def test_a_thread_that_is_cancelled_right_after_its_claim_does_not_run(checkpointer, monkeypatch, caplog):
    desk = Desk(is_open=True)

    async def deps_for(info):
        if info.thread_id == "t":
            await checkpointer.cancel("t")
            await asyncio.sleep(0.11)

    g = limited(desk.node)
    await submit(g, checkpointer, "t", "next")
    async with serving(g, checkpointer, concurrency=1, deps_for=deps_for):
        await reaches(checkpointer, "done", "next")
    assert (await status(checkpointer), desk.began, caplog.text) == ("cancelled", ["next"], "")


@only_workers
async def test_idle_graphs_are_not_looked_at(checkpointer, monkeypatch):
    looked_at = set()

    async def note(graph):
        looked_at.add(graph)

    busy, idle = one_node(count), [one_node(count, name=f"idle{n}") for n in range(120)]
    await submit(busy, checkpointer, *"abc")
    with watching_claims(checkpointer, monkeypatch, read_lanes=note):
        async with serving([*idle, busy], checkpointer, concurrency=1):
            await reaches(checkpointer, "done", *"abc")
            await after_some_polls()
    assert looked_at == {"g"}


async def test_a_thread_that_one_worker_cannot_load_is_left_as_it_was_for_another(checkpointer, working, caplog):
    await submit(with_node("new"), checkpointer, "t", priority=1)
    before = await checkpointer.describe("t")
    async with working(with_node("old"), checkpointer):
        await until(lambda: "could not finish thread" in caplog.text)
        await after_some_polls()
        assert await checkpointer.describe("t") == before
    async with working(with_node("new"), checkpointer):
        await reaches(checkpointer, "done")


@pytest.mark.parametrize("turn", [{"priority": "high"}, {"priority": 2**31}, {"priority": True}, {"delay": "1h"}])
async def test_a_bad_turn_stores_nothing(turn):
    checkpointer = InMemoryCheckpointer()
    with pytest.raises(ArgumentError, match=next(iter(turn))):
        await submit(one_node(count), checkpointer, "t", **turn)
    assert await checkpointer.threads() == []


async def test_a_backend_of_the_released_port_serves_a_plain_worker_and_names_what_it_lacks():
    checkpointer, g = ReleasedBackend(Tables()), one_node(lambda state, ctx: {"log": [ctx.deps]})
    await submit(g, checkpointer, "t", delay=0.05)
    async with serving(g, checkpointer, deps_for=lambda info: info.thread_id):
        await reaches(checkpointer, "done")
    assert (await state_of(g, checkpointer)).log == ["t"]
    with pytest.raises(StorageError, match=r"priority=.*batch claims.*ilmek\.storage\.Claims"):
        await submit(g, checkpointer, "urgent", priority=1)
    with pytest.raises(StorageError, match=r"has limits.*batch claims"):
        Worker(limited(count, Limit(concurrency=1)), checkpointer)
    with pytest.raises(StorageError, match=r"a schedule.*ilmek\.storage\.Ticks"):
        Worker(g, checkpointer, schedules=[Schedule(g, "@daily")])
