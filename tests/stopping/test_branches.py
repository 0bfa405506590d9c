"""A stop of a node that has several asyncio tasks."""

import asyncio

import pytest

from ilmek import Stopped, run
from tests.replay.support import Shop
from tests.stopping.test_nodes import stopped_during
from tests.support.graphs import until


def batch(ctx, shop):
    """Payments that take their turns."""
    place = asyncio.Semaphore(1)

    async def pay(name):
        async with place:
            await shop.step(ctx, name)

    return map(pay, "abcdef")


@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_the_rest_of_a_batch_does_not_begin(build, on, checkpointer, return_exceptions):
    shop = Shop()

    async def report(ctx, name):
        await shop.step(ctx, name)

    async def node(state, ctx):
        try:
            await asyncio.gather(*batch(ctx, shop), return_exceptions=return_exceptions)
        except Stopped:
            assert not return_exceptions
        await asyncio.gather(report(ctx, "tell"), report(ctx, "note"))
        return {"log": [await shop.step(ctx, "close")]}

    result = await stopped_during(run(build(node), **on), checkpointer, shop, "a")
    assert (result.state.log, shop.begun) == (["close"], ["a", "tell", "note", "close"])


async def test_a_branch_does_not_go_on_because_another_has_had_the_stop(build, on, checkpointer):
    shop = Shop()

    async def listen(ctx):
        try:
            await ctx.receive("news")
        finally:
            shop.release("a")

    async def pay(ctx):
        for name in "abc":
            await shop.step(ctx, name)

    async def node(state, ctx):
        outcomes = await asyncio.gather(listen(ctx), pay(ctx), return_exceptions=True)
        return {"log": [type(each).__name__ for each in outcomes]}

    shop.held.add("a")
    running = asyncio.ensure_future(run(build(node), **on))
    await until(lambda: shop.begun)
    await checkpointer.stop("t")
    assert ((await running).state.log, shop.begun) == (["Stopped", "Stopped"], ["a"])


async def test_a_branch_that_learns_of_it_from_its_own_branches_cleans_up(build, on, checkpointer):
    shop = Shop()

    async def lock(ctx):
        try:
            await asyncio.Event().wait()
        finally:
            await shop.step(ctx, "unlock")

    async def payroll(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                for each in (lock(ctx), *batch(ctx, shop)):
                    group.create_task(each)
        except* Stopped:
            await shop.step(ctx, "tell")
        await shop.step(ctx, "close")

    async def node(state, ctx):
        await asyncio.create_task(payroll(ctx))

    await stopped_during(run(build(node), **on), checkpointer, shop, "a")
    assert shop.begun == ["a", "unlock", "tell", "close"]
