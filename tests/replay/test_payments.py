"""Sagas, races, deploys and repairs, as a payment meets them together with stops, signals and subgraphs."""

import asyncio
from datetime import timedelta

import pytest

from ilmek import (
    InterruptTimeout,
    NondeterminismError,
    ResumeError,
    Retry,
    TerminalError,
    ThreadStateError,
    forget_step,
    get_thread,
    recover,
    resume_keyed,
    run,
    set_step,
)
from tests.mail.support import in_mailbox
from tests.replay.support import Shop, kinds_in
from tests.support.graphs import one_node, until


def paying(shop, then, *, charge="charge"):
    """A node that reserves and charges in a saga, and ships after `then`."""

    async def node(state, ctx):
        async with ctx.saga() as saga:
            await shop.step(ctx, "reserve")
            saga.undo("release", shop.do, "release")
            saga.undo("refund", shop.do, "refund")
            await ctx.step(charge, shop.do, "charge")
            await then(ctx)
            await shop.step(ctx, "ship")

    return node


def ask(ctx):
    return ctx.interrupt("Ship?")


UNDONE = ["reserve", "charge", "refund", "release"]


async def reason_of(call):
    with pytest.raises(ResumeError) as refusal:
        await call
    return refusal.value.reason


async def test_a_refund_that_fails_after_a_stop_is_settled_by_hand(build, on, checkpointer):
    shop = Shop(broken={"refund"})
    [pause] = (await run(g := build(paying(shop, ask)), **on)).pending
    await checkpointer.stop("t")
    with pytest.raises(ConnectionError):
        await recover(g, **on)
    with pytest.raises(ThreadStateError):
        await run(g, {}, discard="failed", **on)
    with pytest.raises((ResumeError, ThreadStateError)):
        await resume_keyed(g, {pause.token: True}, **on)
    await set_step(g, (await get_thread(g, **on)).failure.step, None, by="support", **on)
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == UNDONE


async def test_a_stop_after_a_deploy_that_renamed_the_charge_neither_charges_again_nor_loses_the_refund(
    build, on, checkpointer
):
    shop = Shop()
    await run(old := build(paying(shop, ask)), **on)
    await checkpointer.stop("t")
    try:
        await recover(build(paying(shop, ask, charge="pay")), **on)
    except NondeterminismError:
        await recover(old, **on)
    assert (await get_thread(old, **on)).status == "cancelled"
    assert shop.begun == UNDONE


async def test_a_signal_that_comes_after_the_refund_ships_nothing_and_stays(build, on, checkpointer, clock):
    shop = Shop()
    g = build(paying(shop, lambda ctx: ctx.receive("packed", timeout=60)), retry=Retry(2, delay=0))
    await run(g, request_id="order", **on)
    clock.advance(61)
    with pytest.raises(InterruptTimeout):
        await recover(g, **on)
    await checkpointer.deliver("t", "packed", "late")
    for again in (recover(g, **on), run(g, request_id="order", **on)):
        with pytest.raises(InterruptTimeout):
            await again
    assert shop.begun == UNDONE and "late" in await in_mailbox(checkpointer, "t")


async def test_a_signal_calls_off_a_saga_that_waits_for_its_quorum(build, on, checkpointer):
    shop = Shop(broken={"release"})

    async def quorum(ctx):
        async with ctx.race({who: ctx.interrupt(who, key=who) for who in "abc"}) as race:
            await anext(race), await anext(race)

    async def node(state, ctx):
        winner, _ = await ctx.first({"paid": paying(shop, quorum)(state, ctx), "off": ctx.receive("call off")})
        return {"log": [await shop.step(ctx, f"tell {winner}")]}

    a, b, _ = (await run(g := build(node), **on)).pending
    await resume_keyed(g, {a.token: True}, **on)
    await checkpointer.deliver("t", "call off", None)
    with pytest.raises(ConnectionError):
        await recover(g, **on)
    assert await checkpointer.pending(thread_id="t") == []
    shop.broken.clear()
    assert await reason_of(resume_keyed(g, {b.token: True}, **on)) == "withdrawn"
    assert (await recover(g, **on)).state.log == ["tell off"]
    assert shop.done == [*UNDONE, "tell off"]


async def test_a_subgraph_that_loses_to_a_signal_takes_no_later_answer(build, on, checkpointer):
    shop = Shop()
    child = one_node(paying(shop, ask), name="payment")

    async def node(state, ctx):
        winner, _ = await ctx.first({"paid": ctx.call("pay", child), "off": ctx.receive("call off")})
        return {"log": [winner, await ctx.interrupt(key="end")]}

    [pause] = (await run(g := build(node), **on)).pending
    await checkpointer.deliver("t", "call off", None)
    assert await reason_of(resume_keyed(g, {pause.token: True}, **on)) == "withdrawn"
    [end] = (await recover(g, **on)).pending
    assert (await resume_keyed(g, {end.token: "seen"}, **on)).state.log == ["off", "seen"]
    assert shop.begun == ["reserve", "charge"]


@pytest.mark.parametrize("first", ["signal", "answer"])
async def test_beside_a_live_run_an_answer_in_a_subgraph_is_told_if_it_lost(build, on, checkpointer, first):
    shop = Shop(held={"watch", "ship"})
    child = one_node(paying(shop, ask), name="payment")

    async def node(state, ctx):
        branches = {"paid": ctx.call("pay", child), "off": ctx.receive("off"), "watch": shop.step(ctx, "watch")}
        await ctx.first(branches)
        await shop.step(ctx, "watch")

    call = asyncio.ensure_future(run(g := build(node), **on))
    [pause] = await until(lambda: checkpointer.pending(thread_id="t"))
    if first == "signal":
        await checkpointer.deliver("t", "off", None)
        assert await reason_of(resume_keyed(g, {pause.token: True}, **on)) == "withdrawn"
    else:
        await resume_keyed(g, {pause.token: True}, **on)
        await until(lambda: "ship" in shop.begun)
        await checkpointer.deliver("t", "off", None)
    await until(lambda: shop.begun.count("watch") == 2)
    shop.release("watch")
    assert (await call).status == "done" and shop.begun.count("ship") == (first == "answer")


async def test_an_answer_that_its_subgraph_acted_on_has_not_lost(build, on, checkpointer):
    shop = Shop(held={"ship"})
    child = one_node(paying(shop, ask), name="payment")

    async def node(state, ctx):
        await ctx.first({"paid": ctx.call("pay", child), "off": ctx.receive("off")})
        await ctx.interrupt(key="end")

    [pause] = (await run(g := build(node), **on)).pending
    call = asyncio.ensure_future(resume_keyed(g, {pause.token: True}, **on))
    await until(lambda: "ship" in shop.begun)
    await checkpointer.deliver("t", "off", None)
    assert (await call).status == "interrupted"


@pytest.mark.parametrize("meanwhile", ["nothing", "a reminder", "a signal"])
async def test_a_fee_that_a_deploy_adds_is_not_paid_on_the_old_approval(build, on, checkpointer, clock, meanwhile):
    shop = Shop()

    async def old(state, ctx):
        others = {"remind": ctx.sleep("remind", 60), "note": ctx.receive("note")}
        async with ctx.race({"approved": ctx.interrupt({"pay": 100}), **others}) as race:
            async for name, _ in race:
                if name == "approved":
                    break
                await shop.step(ctx, name)
        await shop.step(ctx, "pay 100")

    async def new(state, ctx):
        others = {"remind": ctx.sleep("remind", 60), "note": ctx.receive("note")}
        async with ctx.race({"approved": ctx.interrupt({"pay": 1000}), **others}) as race:
            async for name, _ in race:
                if name == "approved":
                    break
                await shop.step(ctx, name)
        await shop.step(ctx, "pay 1000")

    [pause] = (await run(build(old), **on)).pending
    await resume_keyed(build(old), {pause.token: True}, **on).submit()
    if meanwhile == "a reminder":
        clock.advance(61)
    elif meanwhile == "a signal":
        await checkpointer.deliver("t", "note", None)
    [again] = (await recover(build(new), **on)).pending
    assert again.payload == {"pay": 1000} and again.token != pause.token and "pay 1000" not in shop.begun
    assert (await resume_keyed(build(new), {again.token: True}, **on)).status == "done"
    assert shop.begun[-1] == "pay 1000"


@pytest.mark.parametrize("later", ["an answer", "a signal", "a timer"])
async def test_nor_is_it_when_another_wait_has_ended_since_the_approval(build, on, checkpointer, clock, later):
    shop = Shop()
    waits = {
        "an answer": lambda ctx: ctx.interrupt("Address?", key="address"),
        "a signal": lambda ctx: ctx.receive("funds"),
        "a timer": lambda ctx: ctx.sleep("cool off", 60),
    }

    async def old(state, ctx):
        await asyncio.gather(ctx.interrupt({"pay": 100}), waits[later](ctx))
        await shop.step(ctx, "pay 100")

    async def new(state, ctx):
        await asyncio.gather(ctx.interrupt({"pay": 1000}), waits[later](ctx))
        await shop.step(ctx, "pay 1000")

    pause, *rest = (await run(build(old), **on)).pending
    await resume_keyed(build(old), {pause.token: True}, **on)
    clock.advance(61)
    await checkpointer.deliver("t", "funds", None)
    result = await (resume_keyed(build(new), {rest[0].token: "home"}, **on) if rest else recover(build(new), **on))
    assert [each.payload for each in result.pending] == [{"pay": 1000}] and shop.begun == []


async def test_a_stop_after_a_timeout_undoes_the_backup_and_calls_no_abandoned_step(build, on, checkpointer):
    shop = Shop(held={"primary"})

    async def book(ctx):
        try:
            await asyncio.wait_for(shop.step(ctx, "primary"), 0.05)
        except TimeoutError:
            await shop.step(ctx, "backup")
        await ask(ctx)

    await run(g := build(paying(shop, book)), **on)
    called = len(shop.begun)
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun[called:] == ["refund", "release"]


async def test_a_step_that_waits_for_its_next_attempt_loses_to_a_signal_for_good(build, on, checkpointer, clock):
    shop = Shop(broken={"charge"})

    async def node(state, ctx):
        charge = shop.step(ctx, "charge", retry=Retry(5, delay=timedelta(minutes=5)))
        winner, _ = await ctx.first({"card": charge, "transfer": ctx.receive("transfer")})
        return {"log": [winner, await ctx.interrupt(key="end")]}

    g = build(node)
    assert (await run(g, **on)).status == "sleeping"
    await checkpointer.deliver("t", "transfer", None)
    shop.broken.clear()
    clock.advance(3600)  # the signal came first, although nothing ran until both were due
    [end] = (await recover(g, **on)).pending
    assert (await resume_keyed(g, {end.token: "seen"}, **on)).state.log == ["transfer", "seen"]
    assert shop.begun == ["charge"]


async def test_a_terminal_failure_in_a_subgraph_undoes_its_caller_and_no_retry_covers_it(build, on):
    shop = Shop()

    class Fraud(TerminalError):
        pass

    async def screen() -> None:
        shop.begun.append("screen")
        raise Fraud

    async def check(state, ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("screen", screen, retry=Retry(3, delay=0)))

    child = one_node(check, name="check", retry=Retry(3, delay=0))
    g = build(paying(shop, lambda ctx: ctx.call("check", child)), retry=Retry(3, delay=0))
    for call in (run(g, **on), recover(g, **on)):
        with pytest.raises(ExceptionGroup) as failure:
            await call
        assert failure.value.subgroup(Fraud)
    await forget_step(g, "screen#0", **on)
    with pytest.raises(ExceptionGroup):
        await recover(g, **on)
    assert shop.begun == ["reserve", "charge", "screen", "refund", "release"]


async def test_a_forgotten_charge_keeps_the_signal_that_followed_it(build, on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        await shop.step(ctx, "charge")
        return {"log": [await ctx.receive("paid"), await ask(ctx)]}

    await checkpointer.deliver("t", "paid", "first")
    await checkpointer.deliver("t", "paid", "second")
    [pause] = (await run(g := build(node), **on)).pending
    await forget_step(g, "charge#0", **on)
    assert (await resume_keyed(g, {pause.token: "yes"}, **on)).state.log == ["first", "yes"]
    assert shop.begun == ["charge"] * 2 and "second" in await in_mailbox(checkpointer, "t")


async def test_a_charge_that_is_set_on_a_stopped_thread_is_refunded(build, on, checkpointer):
    shop = Shop(broken={"charge"})

    async def node(state, ctx):
        async with ctx.saga() as saga:
            receipt = await shop.step(ctx, "charge", retry=Retry(5, delay=600))
            saga.undo("refund", shop.do, f"refund {receipt}")
            await shop.step(ctx, "ship")

    g = build(node)
    assert (await run(g, **on)).status == "sleeping"
    await checkpointer.stop("t")
    await set_step(g, "charge#0", "receipt 7", **on)
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == ["charge", "refund receipt 7"]


async def test_a_stop_during_the_undos_lets_them_finish(build, on, checkpointer):
    shop = Shop(broken={"pack"}, held={"refund"})
    call = asyncio.ensure_future(run(g := build(paying(shop, lambda ctx: shop.step(ctx, "pack"))), **on))
    await until(lambda: "refund" in shop.begun)
    await checkpointer.stop("t")
    shop.release("refund")
    await asyncio.gather(call, return_exceptions=True)
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.done == UNDONE and (await kinds_in(checkpointer))["pack#0"] == "failure"


async def test_a_second_order_on_the_thread_waits_for_the_first_ones_undos(build, on):
    shop = Shop(broken={"ship", "release"})
    g = build(paying(shop, lambda ctx: asyncio.sleep(0)))
    with pytest.raises(ConnectionError):
        await run(g, **on)
    with pytest.raises(ThreadStateError, match="undo"):
        await run(g, {}, discard="failed", **on)
    shop.broken.clear()
    with pytest.raises(ConnectionError):
        await recover(g, **on)
    assert (await run(g, {}, discard="failed", **on)).status == "done"
    assert shop.done == [*UNDONE, "reserve", "charge", "ship"]
