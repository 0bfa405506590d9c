"""A timeout that fires while the node is in `asyncio.sleep` fires there on replay too, and nothing polls again."""

import asyncio
import contextlib
import random

import anyio
import pytest

from ilmek import InMemoryCheckpointer, recover, resume, run
from tests.replay.generated.simulation import simulation
from tests.replay.support import Shop


class Bank:
    """Says that nothing has been paid, until a test says otherwise."""

    def __init__(self, seconds=0.0, is_down=False):
        self.seconds, self.is_down, self.is_paid = seconds, is_down, False
        self.polls, self.shop, self.outcomes = 0, Shop(), []

    async def check(self) -> bool:
        self.polls += 1
        await asyncio.sleep(self.seconds)
        if self.is_down and not self.is_paid:
            raise ConnectionError
        return self.is_paid


async def poll(ctx, every, key="poll"):
    while True:
        with contextlib.suppress(ConnectionError):
            if await ctx.step(key, ctx.deps.check):
                return
        await asyncio.sleep(every)


async def within(ctx, every, seconds):
    async with asyncio.timeout(seconds):
        await poll(ctx, every)


async def waited_for(ctx, every, seconds):
    await asyncio.wait_for(poll(ctx, every), seconds)


async def by_anyio(ctx, every, seconds):
    with anyio.fail_after(seconds):
        await poll(ctx, every)


async def in_a_task(ctx, every, seconds):
    await asyncio.create_task(within(ctx, every, seconds))


async def two_at_once(ctx, every, seconds):
    async with asyncio.timeout(seconds):
        await asyncio.gather(poll(ctx, every), poll(ctx, every * 1.37, "other"))


async def again_and_again(ctx, every, seconds):
    for _ in range(2):
        with contextlib.suppress(TimeoutError):
            return await within(ctx, every, seconds)
    return await within(ctx, every, seconds)


SHAPES = [within, waited_for, by_anyio, in_a_task, two_at_once, again_and_again]


def order(wait, every, seconds):
    async def node(state, ctx):
        try:
            await wait(ctx, every, seconds)
            outcome = "ship"
        except TimeoutError:
            outcome = "cancel"
        ctx.deps.outcomes.append(outcome)
        await ctx.deps.shop.step(ctx, outcome)
        await ctx.interrupt(key="first")
        await ctx.interrupt(key="second")

    return node


def in_memory(deps):
    return {"thread_id": "t", "checkpointer": InMemoryCheckpointer(), "deps": deps}


async def paid_too_late(g, bank, checkpointer):
    on = {"thread_id": "t", "checkpointer": checkpointer, "deps": bank}
    await run(g, **on)
    polls, bank.is_paid = bank.polls, True
    await resume(g, True, **on)
    assert (await resume(g, True, **on)).status == "done"
    assert (bank.outcomes, bank.shop.begun, bank.polls) == (["cancel"] * 3, ["cancel"], polls)


@pytest.mark.parametrize("wait", SHAPES)
@pytest.mark.parametrize("seed", range(6))
def test_a_replay_does_not_poll_again(build, wait, seed):
    chance = random.Random(seed)
    bank = Bank(chance.uniform(0.05, 2), is_down=seed % 3 == 0)
    g = build(order(wait, chance.uniform(1, 5), chance.uniform(10, 60)))
    with simulation() as runner:
        runner.run(paid_too_late(g, bank, InMemoryCheckpointer()))


@pytest.mark.parametrize("wait", [within, waited_for, again_and_again])
def test_nor_if_its_sleep_ends_just_before_the_timeout(build, wait):
    """A replay hands its last result over a little early."""
    with simulation() as runner:
        runner.run(paid_too_late(build(order(wait, 0.01, 2.995)), Bank(0.99), InMemoryCheckpointer()))


async def test_nor_on_a_real_clock(build, checkpointer):
    await paid_too_late(build(order(within, 0.5, 0.8)), Bank(0.4), checkpointer)


def test_nor_after_a_crash_in_the_fallback(build):
    async def tell():
        bank.shop.held.add("cancel")
        running = asyncio.create_task(run(g, **on))
        await asyncio.sleep(20)
        running.cancel()
        await asyncio.wait([running])
        bank.shop.release("cancel")
        bank.is_paid = True
        assert (await recover(g, **on)).status == "interrupted"

    bank, g = Bank(1), build(order(within, 2, 11))
    on = in_memory(bank)
    with simulation() as runner:
        runner.run(tell())
    assert (bank.shop.begun, bank.polls) == (["cancel", "cancel"], 4)


@pytest.mark.parametrize("has_handler", [False, True])
def test_a_timeout_that_failed_the_node_polls_again_on_recover(build, has_handler):
    async def node(state, ctx):
        try:
            await within(ctx, 2, 11)
        except TimeoutError:
            if has_handler:
                await ctx.deps.shop.step(ctx, "alert")
            raise

    async def tell():
        with pytest.raises(TimeoutError):
            await run(g, **on)
        bank.is_paid = True
        assert (await recover(g, **on)).status == "done"

    bank, g = Bank(1), build(node)
    on = in_memory(bank)
    with simulation() as runner:
        runner.run(tell())
    assert bank.polls == 5


def test_unrecorded_work_that_timed_out_once_holds_no_replay_up(build):
    async def node(state, ctx):
        async with asyncio.timeout(600):
            await ctx.deps.step(ctx, "charge")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(10):
                    await asyncio.sleep(waits.pop())
            await ctx.deps.step(ctx, "ship")
        await ctx.interrupt()

    async def tell():
        await run(g, **on)
        began = asyncio.get_running_loop().time()
        assert (await resume(g, True, **on)).status == "done"
        assert asyncio.get_running_loop().time() - began == pytest.approx(1, abs=0.1)

    waits, g = [1, 60], build(node)
    on = in_memory(Shop())
    with simulation() as runner:
        runner.run(tell())
    assert on["deps"].begun == ["charge", "ship"]


def replayed_twice(g, deps, deploy=lambda: None):
    async def tell():
        await run(g, **on)
        deploy()
        await resume(g, True, **on)
        assert (await resume(g, True, **on)).status == "done"

    on = in_memory(deps)
    with simulation() as runner:
        runner.run(tell())


def test_nor_does_it_wait_for_another_timeout_that_fired(build):
    async def node(state, ctx):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(30):
                await ctx.deps.step(ctx, "charge")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(10):
                        await asyncio.sleep(waits.pop())
                await ctx.deps.step(ctx, "ship")
                await ctx.deps.step(ctx, "track")
        await ctx.interrupt(key="first")
        await ctx.interrupt(key="second")

    waits, shop = [1, 1, 60], Shop(held=["track"])
    replayed_twice(build(node), shop)
    assert shop.begun == ["charge", "ship", "track"]


@pytest.mark.parametrize("is_paid", [False, True])
@pytest.mark.parametrize("change", ["a longer timeout", "a slow step before it"])
def test_a_pass_that_polled_on_after_a_deploy_is_the_one_to_replay(build, change, is_paid):
    async def wait(ctx, every, seconds):
        if "a slow step before it" in deployed:
            await ctx.step("new", asyncio.sleep, 3)
        await within(ctx, every, 20 if "a longer timeout" in deployed else seconds)

    def deploy():
        deployed.append(change)
        bank.is_paid = is_paid

    async def node(state, ctx):
        with contextlib.suppress(TimeoutError):
            await wait(ctx, 2, 11)
        polls.append(bank.polls)
        await ctx.interrupt(key="first")
        await ctx.interrupt(key="second")

    deployed, polls, bank = [], [], Bank(1)
    replayed_twice(build(node), bank, deploy)
    assert polls[1] == polls[2]


def test_a_loop_may_close_while_a_node_sleeps(build):
    """`asyncio.run` cancels what is left from outside the loop, as on Ctrl-C."""

    async def leave():
        running = asyncio.create_task(run(g, **on))
        await asyncio.sleep(2)
        return running

    bank, g = Bank(1), build(order(within, 2, 11))
    on = in_memory(bank)
    with simulation() as runner:
        running = runner.run(leave())
    assert running.cancelled()
    assert (bank.polls, bank.outcomes) == (1, [])
