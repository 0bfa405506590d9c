"""Undoing a block that fails, and failures that are final."""

import asyncio
import contextlib
import time

import pytest

from ilmek import (
    ArgumentError,
    GraphError,
    IncompatibleThreadError,
    NondeterminismError,
    Retry,
    SerializationError,
    TerminalError,
    ThreadStateError,
    get_thread,
    history,
    recover,
    resume,
    resume_keyed,
    run,
    update_state,
)
from ilmek.storage.checkpointer import local_of
from tests.replay.support import Shop
from tests.support.graphs import Gate, one_node, until

AT_ONCE = Retry(3, delay=0)


def order(shop, **undo_options):
    async def node(state, ctx):
        async with ctx.saga() as saga:
            await shop.step(ctx, "reserve")
            saga.undo("release", shop.do, "release")
            saga.undo("refund", shop.do, "refund", **undo_options)
            await shop.step(ctx, "charge")
            await shop.step(ctx, "ship")

    return node


async def test_a_block_that_succeeds_undoes_nothing(build, on):
    assert (await run(build(order(shop := Shop())), **on)).status == "done"
    assert shop.begun == ["reserve", "charge", "ship"]


async def test_undos_run_newest_first_and_nothing_goes_forward_again(build, on):
    g = build(order(shop := Shop(broken=["ship"])), retry=AT_ONCE)
    with pytest.raises(ConnectionError, match="ship"):
        await run(g, request_id="r", **on)
    shop.broken.clear()
    for again in (lambda: recover(g, **on), lambda: run(g, request_id="r", **on)):
        with pytest.raises(ConnectionError, match="ship"):
            await again()
    assert shop.begun == ["reserve", "charge", "ship", "refund", "release"]


@pytest.mark.parametrize("next_line", ["step", "pause", "end"])
async def test_the_nodes_own_failure_is_final_too(build, on, next_line):
    shop, mended = Shop(), []

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", shop.do, "refund")
            await shop.step(ctx, "charge")
            if not mended:
                raise KeyError("address")
            if next_line != "end":
                await (shop.step(ctx, "ship") if next_line == "step" else ctx.interrupt())

    for call in (run, recover):
        with pytest.raises(KeyError, match="address"):
            await call(build(node), **on)
        mended.append(True)
    assert shop.begun == ["charge", "refund"]


async def test_a_caught_failure_is_raised_again_on_replay(build, on):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        try:
            await order(shop)(state, ctx)
        except ConnectionError as error:
            return {"log": [str(error), await ctx.interrupt()]}

    await run(build(node), **on)
    shop.broken.clear()
    assert (await resume(build(node), "sorry", **on)).state.log == ["ship", "sorry"]
    assert shop.begun == ["reserve", "charge", "ship", "refund", "release"]


async def test_a_failed_undo_ends_the_run_whatever_is_caught(build, on, checkpointer):
    shop = Shop(broken=["ship", "refund"])

    async def swallow(state, ctx):
        with contextlib.suppress(Exception):
            await ctx.call("order", build(order(shop, retry=Retry(2, delay=0))))
        return {"log": [await shop.step(ctx, "after")]}

    g = one_node(swallow, retry=AT_ONCE)
    for call, tries in ((run, 2), (recover, 4)):
        with pytest.raises(ConnectionError, match="refund"):
            await call(g, **on)
        assert shop.begun[3:] == ["refund"] * tries
    assert (await get_thread(g, **on)).failure.step == "refund#0"
    with pytest.raises(ThreadStateError, match=r"undos left.*release#0.*refund#0"):
        await run(g, discard="failed", **on)
    shop.broken.clear()
    assert (await recover(g, **on)).state.log == ["after"]
    assert shop.done == ["reserve", "charge", "refund", "release", "after"]


@pytest.mark.parametrize("how", ["discard", "cancel", "fork"])
async def test_dropping_undos_logs_their_keys(build, on, checkpointer, caplog, how):
    g = build(order(shop := Shop(broken=["ship", "release"])))
    with pytest.raises(ConnectionError):
        await run(g, **on)
    shop.broken.clear()
    if how == "cancel":
        await checkpointer.cancel("t")
    elif how == "discard":
        await run(g, discard="always", **on)
    else:
        await update_state(g, {"n": 1}, **on)
        await recover(g, checkpoint_id=(await history(g, **on))[-1].checkpoint_id, **on)
    assert "release#0" in caplog.text and "refund#0" not in caplog.text


async def test_steps_in_flight_end_and_are_undone_too(build, on):
    shop = Shop(broken=["flight"], held=["hotel"])

    async def book(ctx, saga, what):
        await shop.step(ctx, what)
        saga.undo("cancel", shop.do, f"cancel {what}")
        await shop.step(ctx, f"confirm {what}")

    async def node(state, ctx):
        async with ctx.saga() as saga:
            try:
                await asyncio.gather(book(ctx, saga, "hotel"), book(ctx, saga, "flight"), ctx.interrupt())
            finally:
                shop.release("hotel")

    for call in (run, recover):
        with pytest.raises(ConnectionError):
            await call(build(node), **on)
        assert shop.begun == ["hotel", "flight", "cancel hotel"]


async def test_a_pause_that_is_open_in_a_failing_block_is_closed(build, on, checkpointer):
    shop = Shop(broken=["charge"])

    async def charge(ctx):
        await ctx.interrupt(key="card", eager=True)
        await shop.step(ctx, "charge")

    async def node(state, ctx):
        with contextlib.suppress(ExceptionGroup):
            async with ctx.saga() as saga, asyncio.TaskGroup() as group:
                saga.undo("refund", shop.do, "refund")
                group.create_task(charge(ctx))
                group.create_task(ctx.interrupt(key="address"))
        await ctx.interrupt(key="sorry")

    [card] = [pause for pause in (await run(build(node), **on)).pending if pause.key == "card#0"]
    await resume_keyed(build(node), {card.token: 1}, **on)
    assert [pause.key for pause in await checkpointer.pending()] == ["sorry#0"]
    assert (await resume(build(node), 1, **on)).status == "done"
    assert shop.begun == ["charge", "refund"]


async def test_a_block_that_the_node_cancels_is_undone(build, on, caplog):
    shop = Shop(held=["ship"])

    async def node(state, ctx):
        block = asyncio.create_task(order(shop)(state, ctx))
        await ctx.step("watch", until, lambda: "ship" in shop.begun)
        block.cancel()
        await asyncio.wait([block])
        await ctx.interrupt()
        return {"log": [str(block.cancelled())]}

    await run(build(node), **on)
    assert (await resume(build(node), 1, **on)).state.log == ["True"]
    assert 'step "ship#0" was cancelled in a failing saga' in caplog.text
    assert shop.begun == ["reserve", "charge", "ship", "refund", "release"]


async def test_a_sync_step_that_timed_out_ends_before_its_undo_begins(build, on):
    seen = []

    def charge() -> None:
        time.sleep(0.1)
        seen.append("charged")

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", seen.append, "refunded")
            await ctx.step("charge", charge, timeout=0.02)

    with pytest.raises(TimeoutError, match="charge#0"):
        await run(build(node), **on)
    assert seen in (["charged", "refunded"], ["refunded"])  # on a busy machine it may time out before it begins


@pytest.mark.parametrize(
    "cause",
    ["pause", "cancel", "timeout", SerializationError, GraphError, NondeterminismError, IncompatibleThreadError],
)
async def test_these_undo_nothing(build, on, cause):
    shop, mended = Shop(held=["ship"]), []

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", shop.do, "refund")
            if cause == "pause":
                await ctx.interrupt()
            elif not isinstance(cause, str) and not mended:
                raise cause("new code mends this")
            await shop.step(ctx, "ship")

    running = asyncio.create_task(run(build(node, timeout=0.05 if cause == "timeout" else None), **on))
    if cause == "cancel":
        await until(lambda: shop.begun)
        running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    mended.append(shop.release("ship"))
    done = await (resume(build(node), 1, **on) if cause == "pause" else recover(build(node), **on))
    assert (done.status, shop.done) == ("done", ["ship"])


async def test_cancelling_the_thread_undoes_nothing(build, on, checkpointer):
    shop = Shop(held=["ship"])
    running = asyncio.create_task(run(g := build(order(shop)), **on))
    await until(lambda: "ship" in shop.begun)
    await checkpointer.cancel("t")
    shop.broken.add("ship")
    shop.release("ship")
    await asyncio.gather(running, return_exceptions=True)
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == ["reserve", "charge", "ship"]


async def test_an_inner_saga_undoes_before_the_outer_one(build, on):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("apologise", shop.do, "apologise")
            await order(shop)(state, ctx)

    for call in (run, recover):
        with pytest.raises(ConnectionError):
            await call(build(node), **on)
        assert shop.begun[3:] == ["refund", "release", "apologise"]


async def test_an_undo_backs_off_on_a_timer(build, on, clock):
    g = build(order(shop := Shop(broken=["ship", "refund"]), retry=Retry(delay=600, max_delay=600)))
    assert (await run(g, **on)).status == "sleeping"
    shop.broken.clear()
    clock.advance(601)
    with pytest.raises(ConnectionError, match="ship"):
        await recover(g, **on)
    assert shop.done == ["reserve", "charge", "refund", "release"]


async def test_an_undo_may_return_anything(on):
    undone = []

    def refund():
        undone.append(1)
        return object()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", refund)
            raise KeyError

    for call in (run, recover):
        with pytest.raises(KeyError):
            await call(one_node(node), **on)
    assert undone == [1]


async def test_a_deploy_cannot_lose_an_undo_that_is_left(on):
    with pytest.raises(ConnectionError):
        await run(one_node(order(shop := Shop(broken=["ship", "release"]))), **on)

    async def without(state, ctx):
        async with ctx.saga():
            for what in ("reserve", "charge", "ship"):
                await shop.step(ctx, what)

    with pytest.raises(NondeterminismError, match='undo "release#0"'):
        await recover(one_node(without), **on)


async def test_a_coroutine_given_as_an_undo_says_what_to_write_and_undoes_nothing(on):
    shop = Shop()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("release", shop.do, "release")
            saga.undo("refund", shop.do("refund"))

    with pytest.raises(GraphError, match=r"write saga.undo\(key, fn, arg\)"):
        await run(one_node(node), **on)
    assert shop.begun == []


async def test_a_saga_needs_async_with(on):
    async def node(state, ctx):
        with ctx.saga():
            await ctx.interrupt()

    with pytest.raises(GraphError, match="async with"):
        await run(one_node(node), **on)


class Declined(TerminalError):
    pass


async def test_a_terminal_failure_is_never_tried_again(build, on):
    shop, calls = Shop(broken=["lookup"]), []

    async def charge() -> None:
        calls.append("charge")
        raise Declined("stolen card")

    async def node(state, ctx):
        with contextlib.suppress(ConnectionError):
            await shop.step(ctx, "lookup")
        await ctx.step("charge", charge, retry=AT_ONCE)

    for call in (run, recover):
        with pytest.raises(Declined, match="stolen card"):
            await call(build(node, retry=AT_ONCE), **on)
    assert (shop.begun, calls) == (["lookup"], ["charge"])


@pytest.mark.parametrize("slip", ["await", "empty race"])
async def test_a_slip_in_a_block_undoes_nothing(on, slip):
    shop = Shop()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            registered = saga.undo("refund", shop.do, "refund")
            await (registered if slip == "await" else ctx.first({}))

    with pytest.raises((GraphError, ArgumentError), match=r"no await|at least one branch"):
        await run(one_node(node), **on)
    assert shop.begun == []


async def test_a_fork_into_a_saga_that_was_undone_is_warned_of(build, on, caplog):
    shop = Shop()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", shop.do, "refund")
            await shop.step(ctx, "charge")
            if not await ctx.interrupt():
                raise KeyError

    paused = await run(build(node), **on)
    with pytest.raises(KeyError):
        await resume(build(node), False, **on)
    await resume(build(node), True, checkpoint_id=paused.checkpoint_id, **on)
    assert 'went on to undo, with "refund#0"' in caplog.text


@pytest.mark.parametrize("ending", ["its caller is cancelled", "it loses its lease"])
async def test_a_run_that_is_ending_shows_no_failure_that_it_has_not_undone(build, on, checkpointer, ending):
    shop, gate, handled = Shop(), Gate(), []

    async def ship():
        with contextlib.suppress(asyncio.CancelledError):  # the failure and the end come at one moment
            await gate.wait()
        raise ConnectionError

    async def node(state, ctx):
        try:
            async with ctx.saga() as saga:
                saga.undo("refund", shop.do, "refund")
                await ctx.step("ship", ship)
        except ConnectionError:
            handled.append(list(shop.done))

    running = await gate.hold(run(build(node), **on))
    if ending == "it loses its lease":
        [holder] = local_of(checkpointer).holders.values()
        holder.revoke("taken")
    else:
        running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert handled == []
