"""An answer that was stored beside a run which never read it ranks among signals by when it was stored."""

import asyncio
from functools import partial

import pytest

from ilmek import ResumeError, StorageError, recover, resume, resume_keyed, run
from tests.mail.support import in_mailbox
from tests.mail.tap import mail_tap
from tests.operating.support import reaches, serving
from tests.replay.support import Shop
from tests.support.graphs import until

either_order = pytest.mark.parametrize("order", [("signal", "answer"), ("answer", "signal")])


def racing(shop):
    async def node(state, ctx):
        branches = {"answer": ctx.interrupt(key="a"), "signal": ctx.receive("n"), "other": ctx.interrupt(key="b")}
        async with ctx.race(branches | {"slow": slow(ctx)}) as race:
            name, _ = await anext(race)
            await shop.step(ctx, name)
        await ctx.interrupt()
        return {"log": [name]}

    async def slow(ctx):
        await shop.step(ctx, "slow")
        await ctx.sleep("ten minutes", 600)
        await ctx.sleep("a day", 86_400)

    return node


async def dies(call, checkpointer, when):
    tap = mail_tap(checkpointer)
    running = asyncio.ensure_future(call(thread_id="t", checkpointer=tap))
    await until(when)
    tap.dead = True
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() or isinstance(running.exception(), StorageError)


async def tokens(checkpointer):
    return {pause.key[0]: pause.token for pause in await checkpointer.pending(thread_id="t")}


async def send(order, g, on, clock):
    for event in order:
        clock.advance(1)
        if event == "signal":
            await on["checkpointer"].deliver("t", "n", "1")
        else:
            await resume_keyed(g, {(await tokens(on["checkpointer"]))["a"]: True}, **on).submit()


async def check_winner(name, g, on, shop):
    assert (await resume(g, True, **on)).state.log == [name]
    assert {*shop.begun} == {"slow", name}
    assert await in_mailbox(on["checkpointer"]) == ([] if name == "signal" else ["1"])


@either_order
@pytest.mark.parametrize("taker", ["recover", "worker", "another answer"])
async def test_beside_a_dead_run(build, on, checkpointer, clock, order, taker):
    g = build(racing(shop := Shop(held=["slow"])))
    await dies(partial(run, g), checkpointer, lambda: tokens(checkpointer))
    await send(order, g, on, clock)
    assert (await checkpointer.describe("t")).status == "running"
    clock.advance(checkpointer.lease)
    if taker == "worker":
        async with serving(g, checkpointer):
            await reaches(checkpointer, "interrupted")
    elif taker == "recover":
        await recover(g, **on)
    else:
        with pytest.raises(ResumeError, match="too late"):
            await resume_keyed(g, {(await tokens(checkpointer))["b"]: True}, **on)
    await check_winner(order[0], g, on, shop)


@either_order
async def test_beside_a_workers_claim(build, on, checkpointer, clock, order):
    async def deps_for(info):
        assert (await checkpointer.describe("t")).status == "running"
        await send(order, g, on, clock)
        sent.set()

    g, sent = build(racing(shop := Shop())), asyncio.Event()
    await run(g, **on)
    clock.advance(601)
    async with serving(g, checkpointer, deps_for=deps_for):
        await asyncio.wait_for(sent.wait(), 30)
        await reaches(checkpointer, "interrupted")
    await check_winner(order[0], g, on, shop)


@pytest.mark.parametrize("beside_a_run", [False, True])
async def test_a_signal_that_commits_late_does_not_overtake_an_answer_that_was_acted_on(
    build, on, checkpointer, clock, beside_a_run
):
    g = build(racing(shop := Shop(held=["slow", "answer"])))
    await dies(partial(run, g), checkpointer, lambda: tokens(checkpointer))
    if beside_a_run:
        await send(["answer"], g, on, clock)
        call = partial(recover, g)
    else:
        call = partial(resume_keyed, g, {(await tokens(checkpointer))["a"]: True})
    clock.advance(checkpointer.lease + 1)
    await dies(call, checkpointer, lambda: "answer" in shop.begun)
    clock.advance(-300)  # so the signal bears an earlier time than the answer, as after a slow commit
    await checkpointer.deliver("t", "n", "1")
    clock.advance(301 + checkpointer.lease)
    shop.release("answer")
    await recover(g, **on)
    await check_winner("answer", g, on, shop)
