"""Signals as branches of a race: they rank by when they were stored, and a loser takes nothing."""

import asyncio

import pytest

from ilmek import recover, resume, run
from tests.mail.support import in_mailbox
from tests.replay.support import Shop
from tests.support.graphs import one_node, until


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("waits_first", [False, True])
async def test_the_older_signal_wins_and_the_other_stays(build, on, checkpointer, order, waits_first):
    async def node(state, ctx):
        _, value = await ctx.first({"a": ctx.receive("a"), "b": ctx.receive("b"), "late": ctx.sleep("late", 60)})
        await ctx.interrupt()
        return {"log": [value, await ctx.receive(order[1])]}

    g = build(node)
    if waits_first:
        await run(g, **on)
    for name in order:
        await checkpointer.deliver("t", name, name)
    await (recover if waits_first else run)(g, **on)
    assert await in_mailbox(checkpointer) == [order[1]]
    assert (await resume(g, True, **on)).state.log == list(order)


@pytest.mark.parametrize("order", [("signal", "timer"), ("timer", "signal")])
async def test_signals_timers_and_answers_come_in_the_order_of_time(build, on, checkpointer, clock, order):
    async def node(state, ctx):
        branches = {"answer": ctx.interrupt(), "timer": ctx.sleep("timer", 60), "signal": ctx.receive("n")}
        async with ctx.race(branches) as race:
            names = [name async for name, _ in race]
        await ctx.interrupt(key="again")
        return {"log": names}

    await run(g := build(node), **on)
    for event in order:
        await checkpointer.deliver("t", "n", 1) if event == "signal" else clock.advance(61)
    await resume(g, True, **on)
    assert (await resume(g, True, **on)).state.log == [*order, "answer"]


async def test_a_backlog_is_counted_up_to_the_deadline(build, on, checkpointer, clock):
    async def node(state, ctx):
        votes = []
        async with ctx.race({"vote": ctx.receive("vote", value_type=str), "end": ctx.sleep("end", 60)}) as race:
            async for name, vote in race:
                if name == "end":
                    break
                votes.append(vote)
                race.add("vote", ctx.receive("vote", value_type=str))
        await ctx.interrupt()
        return {"log": votes}

    await run(g := build(node), **on)
    for vote in (0, "1", "2", 0, "3"):
        await checkpointer.deliver("t", "vote", vote)
    clock.advance(61)
    await checkpointer.deliver("t", "vote", "late")
    await recover(g, **on)
    assert (await resume(g, True, **on)).state.log == ["1", "2", "3"]
    assert await in_mailbox(checkpointer) == ["late"]


@pytest.mark.parametrize("take", ["receive", "drain"])
@pytest.mark.parametrize("leaves", [True, False])
async def test_a_branch_that_ends_while_the_node_is_busy_takes_only_when_read(build, on, checkpointer, take, leaves):
    shop = Shop()

    async def node(state, ctx):
        names = []
        async with ctx.race({"a": ctx.receive("a")}) as race:
            async for name, _ in race:
                names.append(name)
                if name == "a":
                    race.add("b", getattr(ctx, take)("b"))
                    await shop.step(ctx, "ship")
                    await ctx.interrupt()
                if leaves:
                    break
        return {"log": names}

    for name in "ab":
        await checkpointer.deliver("t", name, name)
    await run(g := build(node), **on)
    assert await in_mailbox(checkpointer) == ["b"]
    assert (await resume(g, True, **on)).state.log == (["a"] if leaves else ["a", "b"])
    assert await in_mailbox(checkpointer) == (["b"] if leaves else [])


async def test_a_signal_continues_its_task_beside_a_step_in_flight(build, on, make_checkpointer):
    shop = Shop(held=["pack"])

    async def node(state, ctx):
        name, _ = await ctx.first({"packed": shop.step(ctx, "pack"), "called off": ctx.receive("n")})
        await ctx.interrupt()
        return {"log": [name]}

    running = asyncio.create_task(run(g := build(node), **on))
    await until(lambda: shop.begun)
    await make_checkpointer().deliver("t", "n", None)
    await asyncio.wait_for(running, 30)
    assert (await resume(g, True, **on)).state.log == ["called off"]
    assert (shop.begun, shop.done) == (["pack"], [])


async def test_a_subgraph_that_loses_a_race_leaves_its_signal(on, checkpointer, clock):
    async def inner(state, ctx):
        return {"log": [await ctx.receive("n")]}

    child = one_node(inner, name="child")

    async def node(state, ctx):
        name, _ = await ctx.first({"child": ctx.call("child", child), "late": ctx.sleep("late", 60)})
        return {"log": [name, await ctx.receive("n")]}

    await run(g := one_node(node), **on)
    clock.advance(61)
    await checkpointer.deliver("t", "n", "1")
    assert (await recover(g, **on)).state.log == ["late", "1"]


async def test_gathered_receives_take_their_signals_in_order(build, on, checkpointer):
    async def node(state, ctx):
        return {"log": await asyncio.gather(*(ctx.receive("n") for _ in range(4)))}

    for value in "12":
        await checkpointer.deliver("t", "n", value)
    assert (await run(g := build(node), **on)).status == "sleeping"
    for value in "34":
        await checkpointer.deliver("t", "n", value)
    assert (await recover(g, **on)).state.log == list("1234")
