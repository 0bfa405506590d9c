"""A timeout of the node's own that fires while an answer, a timer or a signal waits for its turn."""

import asyncio

import pytest

from ilmek import InMemoryCheckpointer, recover, resume, resume_keyed, run
from tests.replay.generated.simulation import simulation
from tests.replay.support import Shop

WAITS = {
    "answer": lambda ctx: ctx.interrupt(key="wait", eager=True),
    "timer": lambda ctx: ctx.sleep("wait", 30),
    "signal": lambda ctx: ctx.receive("wait"),
}


async def gathered(wait):
    await asyncio.gather(wait)


async def grouped(wait):
    async with asyncio.TaskGroup() as group:
        group.create_task(wait)


async def bare(wait):
    await wait


class Story:
    """The second pass is held up for 5 seconds before it gets the wait's outcome. Later passes are not held up."""

    def __init__(self, build, kind, around, then):
        self.kind, self.around, self.then = kind, around, then
        self.shop, self.passes, self.graph = Shop(), 0, build(self.node)
        self.on = {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}

    async def node(self, state, ctx):
        self.passes += 1
        return {"log": [(await asyncio.gather(self.other_branch(ctx), self.timed_branch(ctx)))[1]]}

    async def other_branch(self, ctx):
        with ctx.working():
            await asyncio.sleep(5 if self.passes == 2 else 0)
            await self.shop.step(ctx, "look up")

    async def timed_branch(self, ctx):
        try:
            async with asyncio.timeout(2):
                await self.around(WAITS[self.kind](ctx))
        except TimeoutError:
            return await self.then(self, ctx)
        return await self.finish(ctx, "pay")

    async def finish(self, ctx, what):
        await self.shop.step(ctx, what)
        await ctx.interrupt(key="end")
        return what

    async def end_the_wait(self):
        pending = (await run(self.graph, **self.on)).pending
        await asyncio.sleep(60)
        if self.kind == "answer":
            return await resume_keyed(self.graph, {pending[0].token: True}, **self.on)
        if self.kind == "signal":
            await self.on["checkpointer"].deliver("t", "wait", True)
        return await recover(self.graph, **self.on)


@pytest.mark.parametrize("kind", WAITS)
@pytest.mark.parametrize(("around", "outcome"), [(gathered, "cancel"), (grouped, "cancel"), (bare, "pay")])
def test_a_replay_takes_the_path_that_the_node_took(build, kind, around, outcome):
    async def tell():
        story = Story(build, kind, around, lambda story, ctx: story.finish(ctx, "cancel"))
        await story.end_the_wait()
        assert story.shop.begun == ["look up", outcome]
        assert (await resume(story.graph, True, **story.on)).state.log == [outcome]
        assert story.shop.begun == ["look up", outcome]

    with simulation() as runner:
        runner.run(tell())


@pytest.mark.parametrize("kind", WAITS)
@pytest.mark.parametrize("handles", [False, True])
def test_a_timeout_that_fails_the_node_is_forgotten(build, kind, handles):
    async def fail(story, ctx):
        if handles:
            await story.shop.step(ctx, "alert")
        raise TimeoutError

    async def tell():
        story = Story(build, kind, gathered, fail)
        with pytest.raises(TimeoutError):
            await story.end_the_wait()
        await recover(story.graph, **story.on)
        assert (await resume(story.graph, True, **story.on)).state.log == ["pay"]
        assert story.shop.begun == ["look up", *["alert"] * handles, "pay"]

    with simulation() as runner:
        runner.run(tell())
