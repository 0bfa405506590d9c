"""A dry pass waits for the timeouts that fired before. The node's own timeouts must not outrun its verdict."""

import asyncio
import contextlib

import pytest

from ilmek import InMemoryCheckpointer, NondeterminismError, recover, resume, run
from ilmek.runtime.diagnosis import replay_problems
from tests.replay.generated.simulation import simulation
from tests.replay.support import Shop
from tests.support.graphs import one_node


async def waited_for(work):
    await asyncio.wait_for(work, 2)


async def within(work):
    async with asyncio.timeout(2):
        await work


async def cancelled(work):
    task = asyncio.create_task(work)
    if not (await asyncio.wait([task], timeout=2))[0]:
        task.cancel()
        raise TimeoutError


def order(pay, bounded):
    async def node(state, ctx):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.deps.step(ctx, "quote"), 20)
        try:
            await bounded(pay(ctx))
        except TimeoutError:
            await ctx.deps.step(ctx, "backup")
        await ctx.interrupt(key="end")

    return node


async def charges(ctx):
    await ctx.step("charge", ctx.deps.do, "charge")


async def renamed(ctx):
    await ctx.step("charge card", ctx.deps.do, "charge")


async def asks(ctx):
    await ctx.interrupt("Pay?")
    await charges(ctx)


async def reworded(ctx):
    await ctx.interrupt("Pay now?")
    await charges(ctx)


@pytest.fixture
def on():
    return {"thread_id": "t", "checkpointer": InMemoryCheckpointer(), "deps": Shop(held=["quote"])}


@pytest.mark.parametrize("bounded", [waited_for, within, cancelled])
def test_a_moved_step_is_refused_before_its_fallback_runs(build, on, bounded):
    async def tell():
        await run(old := build(order(charges, bounded)), **on)
        with pytest.raises(NondeterminismError, match=r'"charge card#0".*"charge#0"'):
            await resume(build(order(renamed, bounded)), True, **on)
        assert (await recover(old, **on)).status == "done"
        assert on["deps"].begun == ["quote", "charge"]

    with simulation() as runner:
        runner.run(tell())


@pytest.mark.parametrize("bounded", [waited_for, within])
def test_a_reworded_question_keeps_its_answer_and_its_path(build, on, bounded):
    async def tell():
        await run(old := build(order(asks, bounded)), **on)
        await resume(old, True, **on)
        assert (await resume(build(order(reworded, bounded)), True, **on)).status == "done"
        assert on["deps"].begun == ["quote", "charge"]

    with simulation() as runner:
        runner.run(tell())


def test_a_check_waits_for_a_parents_timeout_and_then_for_its_childs(on):
    async def gives_up(ctx):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.deps.step(ctx, "quote"), 60)

    async def child(state, ctx):
        await gives_up(ctx)
        await ctx.interrupt()

    async def parent(state, ctx):
        await gives_up(ctx)
        await ctx.call("child", inner)

    async def tell():
        await run(g := one_node(parent), **on)
        assert await replay_problems(g, **on) == []

    inner = one_node(child, name="child")
    with simulation() as runner:
        runner.run(tell())
