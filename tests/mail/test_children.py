"""`ctx.spawn` and `ctx.join`."""

import asyncio
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

import ilmek
from ilmek import START, ChildError, InMemoryCheckpointer, Worker, graph, recover, resume, run
from tests.mail.support import due, status
from tests.replay.support import Shop
from tests.support.graphs import Gate, Log, one_node, until
from tests.support.released_backend import ReleasedBackend, Tables


async def double(state, ctx):
    if ctx.deps is not None:
        await ctx.deps.step(ctx, f"work {state.n}")
    return {"n": state.n * 2}


CHILD = one_node(double, name="child")


async def spawn_and_join(state, ctx):
    child = await ctx.spawn("child", CHILD, {"n": 21})
    return {"log": [str((await ctx.join("result", CHILD, child)).n)]}


def fan_out(count, passes):
    async def node(state, ctx):
        passes.append(None)
        children = [await ctx.spawn("child", CHILD, {"n": n}) for n in range(count)]
        states = await asyncio.gather(*(ctx.join("result", CHILD, child) for child in children))
        return {"n": sum(each.n for each in states)}

    return one_node(node)


@pytest.fixture
def children(checkpointer):
    async def children():
        return [
            {"thread_id": info.thread_id, "checkpointer": checkpointer}
            for info in await checkpointer.threads(graph="child")
        ]

    return children


async def test_a_parent_sleeps_until_its_child_is_done(build, on, checkpointer, children):
    g = build(spawn_and_join)
    assert (await run(g, labels={"tenant": "acme"}, **on)).status == "sleeping"
    assert (await recover(g, **on)).status == "sleeping"
    [info] = await checkpointer.threads(graph="child", labels={"tenant": "acme"})
    assert (info.status, await due(checkpointer)) == ("queued", [])
    await recover(CHILD, **(await children())[0])
    assert await due(checkpointer) == ["t"]
    assert (await recover(g, **on)).state.log == ["42"]
    assert len(await children()) == 1


async def test_a_child_that_ends_during_its_parents_run_is_noticed(on, checkpointer, children):
    gate = Gate()

    async def node(state, ctx):
        child = await ctx.spawn("child", CHILD, {"n": 1})
        joined, _ = await asyncio.gather(ctx.join("result", CHILD, child), ctx.step("other", gate.wait))
        return {"n": joined.n}

    running = await gate.hold(run(one_node(node), **on))
    await asyncio.sleep(0.02)
    await recover(CHILD, **(await children())[0])
    gate.opened.set()
    assert (await running).state.n == 2


async def test_a_joined_state_is_recorded_whole(on, checkpointer, children):
    class Meeting(BaseModel):
        at: datetime

    at = datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Istanbul"))
    child = one_node(lambda state: None, Meeting, name="child")

    async def node(state, ctx):
        joined = await ctx.join("meet", child, await ctx.spawn("meet", child, {"at": at}))
        await ctx.interrupt()
        return {"log": [str(joined.at.tzinfo)]}

    await run(g := one_node(node), **on)
    await recover(child, **(at_child := (await children())[0]))
    await recover(g, **on)
    await checkpointer.delete_thread(at_child["thread_id"])
    assert (await resume(g, True, **on)).state.log == ["Europe/Istanbul"]


@pytest.mark.parametrize("end", ["error", "cancelled", "stopped", "deleted"])
async def test_a_child_with_no_final_state_raises_on_every_replay(build, on, checkpointer, children, end):
    async def node(state, ctx):
        child = await ctx.spawn("child", CHILD)
        with pytest.raises(ChildError) as caught:
            await ctx.join("result", CHILD, child)
        await ctx.interrupt()
        assert caught.value.thread_id == child
        return {"log": [caught.value.status, str(caught.value)]}

    await run(g := build(node), **on)
    [child] = await children()
    if end == "error":
        with pytest.raises(ConnectionError):
            await recover(CHILD, deps=Shop(broken=["work 0"]), **child)
    else:
        how = {"cancelled": checkpointer.cancel, "stopped": checkpointer.stop, "deleted": checkpointer.delete_thread}
        await how[end](child["thread_id"])
        if end == "stopped":
            await recover(CHILD, **child)
    assert await due(checkpointer) == ["t"]
    await recover(g, **on)
    if end == "error":
        await recover(CHILD, **child)
    ended, message = (await resume(g, True, **on)).state.log
    assert ended == end.replace("stopped", "cancelled") and ("ConnectionError" in message) == (end == "error")


async def test_a_parent_that_failed_on_its_child_looks_again_when_recovered(build, on, children):
    await run(g := build(spawn_and_join), **on)
    [child] = await children()
    with pytest.raises(ConnectionError):
        await recover(CHILD, deps=Shop(broken=["work 21"]), **child)
    for _ in range(2):
        with pytest.raises(ChildError, match="failed"):
            await recover(g, **on)
    await recover(CHILD, **child)
    assert (await recover(g, **on)).state.log == ["42"]


@pytest.mark.parametrize("end", ["stop", "cancel", "delete_thread"])
async def test_a_child_outlives_its_parent(on, checkpointer, children, end):
    await run(g := one_node(spawn_and_join), **on)
    await getattr(checkpointer, end)("t")
    if end == "stop":
        assert (await recover(g, **on)).status == "cancelled"
    assert (await recover(CHILD, **(await children())[0])).state.n == 42
    assert await due(checkpointer) == []


async def test_expire_spares_a_child_until_its_parent_has_finished(on, checkpointer, children):
    await run(g := one_node(spawn_and_join), **on)
    await recover(CHILD, **(await children())[0])
    assert await checkpointer.expire(0) == 0
    assert (await recover(g, **on)).state.log == ["42"]
    assert await checkpointer.expire(0) == 2


@pytest.mark.parametrize("joins_late", [False, True])
async def test_children_race_by_when_they_ended(build, on, checkpointer, children, clock, joins_late):
    async def node(state, ctx):
        ids = [await ctx.spawn("child", CHILD, {"n": n}) for n in (1, 2, 3)]
        if joins_late:
            await ctx.interrupt()
        async with ctx.race({n: ctx.join("result", CHILD, child) for n, child in enumerate(ids)}) as race:
            order = [str(joined.n) async for _, joined in race]
        await ctx.interrupt()
        return {"log": order}

    await run(g := build(node), **on)
    first, second, third = await children()
    for child in (second, third, first):
        await recover(CHILD, **child)
    await (resume(g, True, **on) if joins_late else recover(g, **on))
    assert (await resume(g, True, **on)).state.log == ["4", "6", "2"]


async def test_a_deadline_leaves_a_child_running(on, checkpointer, children, clock):
    async def node(state, ctx):
        child = await ctx.spawn("child", CHILD)
        name, _ = await ctx.first({"done": ctx.join("result", CHILD, child), "late": ctx.sleep("deadline", 60)})
        return {"log": [name]}

    await run(g := one_node(node), **on)
    clock.advance(61)
    await recover(CHILD, **(await children())[0])
    assert (await recover(g, **on)).state.log == ["late"]


async def test_workers_run_a_whole_family(on, checkpointer):
    g = fan_out(40, [])
    await run(g, **on).submit()
    workers = [asyncio.create_task(Worker([g, CHILD], checkpointer).serve()) for _ in range(2)]

    async def is_done():
        return await status(checkpointer) == "done"

    await until(is_done)
    for worker in workers:
        worker.cancel()
    await asyncio.wait(workers)
    assert (await recover(g, **on)).state.n == 1560


async def test_a_child_of_a_newer_version_is_left_to_newer_code(on, children):
    newer = graph("child", Log, version=2, upgrades={1: dict}).node("a", double).edge(START, "a").compile()

    def parent(child_graph):
        async def node(state, ctx):
            try:
                return {"n": (await ctx.join("c", child_graph, await ctx.spawn("c", child_graph, {"n": 1}))).n}
            except Exception:
                return {"n": -1}

        return one_node(node)

    await run(parent(CHILD), **on)
    await recover(newer, **(await children())[0])
    with pytest.raises(ilmek.IncompatibleThreadError, match="newer code"):
        await recover(parent(CHILD), **on)
    assert (await recover(parent(newer), **on)).state.n == 2


async def test_what_cannot_work_is_refused_by_name():
    async def bad_input(state, ctx):
        await ctx.spawn("child", CHILD, {"n": "many"})

    async def stranger(state, ctx):
        await ctx.join("result", CHILD, "stranger")

    async def wrong_graph(state, ctx):
        await ctx.join("result", one_node(double), await ctx.spawn("child", CHILD))

    checkpointer = InMemoryCheckpointer()
    await run(CHILD, thread_id="stranger", checkpointer=checkpointer)
    for node, error, words in [
        (bad_input, ilmek.InvalidUpdateError, '"n"'),
        (stranger, ilmek.GraphError, "did not spawn"),
        (wrong_graph, ilmek.GraphError, 'belongs to "child"'),
    ]:
        with pytest.raises(error, match=words):
            await run(one_node(node), checkpointer=checkpointer)
    with pytest.raises(ilmek.GraphError, match="no checkpointer"):
        await run(one_node(spawn_and_join))
    with pytest.raises(ilmek.StorageError, match="with parents"):
        await run(one_node(spawn_and_join), checkpointer=ReleasedBackend(Tables()))
