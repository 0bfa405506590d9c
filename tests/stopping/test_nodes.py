"""What a stop does to the tasks of a thread."""

import asyncio
import threading

import pytest

from ilmek import (
    END,
    START,
    Actor,
    ArgumentError,
    ResumeError,
    Retry,
    Send,
    Stopped,
    StorageError,
    TerminalError,
    ThreadStateError,
    Worker,
    get_thread,
    graph,
    recover,
    resume,
    resume_keyed,
    run,
    set_step,
    wait_thread,
)
from ilmek_sql import transaction
from tests.flow.helpers import events_of
from tests.replay.support import Shop, kinds_in
from tests.support.graphs import Gate, Log, one_node, side_by_side, until
from tests.support.released_backend import ReleasedBackend, Tables


async def stopped_during(call, checkpointer, shop, what):
    """Stop the thread while the effect `what` is in flight, and give the call's result."""
    shop.held.add(what)
    running = asyncio.ensure_future(call)
    await until(lambda: what in shop.begun or running.done())
    await checkpointer.stop("t")
    shop.release(what)
    return await running


def chain(**nodes):
    builder, before = graph("chain", Log), START
    for name, fn in nodes.items():
        builder.node(name, fn).edge(before, before := name)
    return builder.edge(before, END).compile()


async def test_the_step_in_flight_finishes_and_the_next_raises(build, on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        return {"log": [await shop.step(ctx, "charge"), await shop.step(ctx, "ship")]}

    result = await stopped_during(run(build(node), **on), checkpointer, shop, "charge")
    assert (result.status, result.state.log, shop.begun) == ("cancelled", [], ["charge"])
    found = await kinds_in(checkpointer)
    assert (found["charge#0"], found["ship#0"]) == ("step", "stopped")
    assert (await checkpointer.describe("t")).error is None


async def test_a_node_that_catches_it_takes_more_steps_and_is_folded(build, on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        await shop.step(ctx, "charge")
        assert not ctx.is_stopped
        try:
            await shop.step(ctx, "ship")
        except Stopped:
            with pytest.raises(Stopped):
                await ctx.sleep("later", 0)
            return {"log": [await shop.step(ctx, "apologise"), str(ctx.is_stopped)]}

    result = await stopped_during(run(build(node), **on), checkpointer, shop, "charge")
    assert (result.status, result.state.log) == ("cancelled", ["apologise", "True"])
    assert shop.begun == ["charge", "apologise"]


async def test_no_further_node_starts_and_the_next_input_runs_as_usual(on, checkpointer):
    shop = Shop()

    async def first(state, ctx):
        return {"log": [await shop.step(ctx, "charge")]}

    g = chain(first=first, second=lambda state: {"log": ["second"]})
    result = await stopped_during(run(g, **on), checkpointer, shop, "charge")
    assert (result.status, result.state.log) == ("cancelled", ["charge"])
    assert (await recover(g, **on)).status == "cancelled"
    again = await run(g, {}, **on)
    assert (again.status, again.state.log) == ("done", ["charge", "charge", "second"])


async def test_a_call_that_is_cut_short_raises_in_its_caller(on, checkpointer):
    shop = Shop()

    async def first(state, ctx):
        await shop.step(ctx, "charge")

    child = chain(first=first, second=lambda state: shop.begun.append("second"))

    async def parent(state, ctx):
        try:
            await ctx.call("child", child)
        except Stopped:
            return {"log": [await shop.step(ctx, "tidy")]}

    result = await stopped_during(run(one_node(parent), **on), checkpointer, shop, "charge")
    assert (result.status, result.state.log, shop.begun) == ("cancelled", ["tidy"], ["charge", "tidy"])


async def test_tasks_that_wait_for_a_place_never_begin(on, checkpointer):
    shop = Shop()

    async def pack(parcel: int, ctx):
        return {"log": [await shop.step(ctx, f"pack {parcel}")]}

    g = graph("g", Log).node("pack", pack).router(START, lambda _: [Send("pack", n) for n in range(5)]).compile()
    result = await stopped_during(run(g, max_concurrency=1, **on), checkpointer, shop, "pack 1")
    assert (result.status, result.state.log, len(shop.begun)) == ("cancelled", ["pack 0", "pack 1"], 2)


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_stoppable_step_raises_at_once_with_its_text(build, on, checkpointer, is_sync):
    spoke, may_end = threading.Event(), threading.Event()

    async def node(state, ctx):
        def say():
            ctx.emit_token("Hel")
            ctx.emit_token("lo")
            spoke.set()

        async def speak() -> str:
            say()
            return await asyncio.Future()

        def speak_in_a_thread() -> str:
            say()
            may_end.wait(60)
            return "too late"

        try:
            await ctx.step("reply", speak_in_a_thread if is_sync else speak, stoppable=True, retry=Retry(3))
        except Stopped as stop:
            may_end.set()
            return {"log": [stop.text]}

    running = asyncio.ensure_future(run(build(node), **on))
    await until(spoke.is_set)
    await checkpointer.stop("t")
    assert ((await running).status, (await running).state.log) == ("cancelled", ["Hello"])
    assert (await kinds_in(checkpointer))["reply#0"] == "stopped"


@pytest.mark.parametrize("combine", ["gather", "group", "race"])
@pytest.mark.parametrize("other", ["wait", "stoppable step"])
async def test_what_is_stopped_beside_a_payment_does_not_cancel_it(build, on, checkpointer, combine, other):
    shop = Shop()

    async def node(state, ctx):
        stopped = ctx.interrupt("sure?") if other == "wait" else ctx.step("talk", Gate().wait, stoppable=True)
        branches = {"stopped": stopped, "paid": shop.step(ctx, "pay")}
        if combine == "gather":
            await asyncio.gather(*branches.values())
        elif combine == "race":
            async with ctx.race(branches) as race:
                async for _ in race:
                    pass
        else:
            async with asyncio.TaskGroup() as group:
                for each in branches.values():
                    group.create_task(each)

    shop.held.add("pay")
    running = asyncio.ensure_future(run(build(node), **on))
    await until(lambda: shop.begun)
    await checkpointer.stop("t")
    await asyncio.sleep(0.05)
    shop.release("pay")
    assert ((await running).status, shop.done) == ("cancelled", ["pay"])
    assert (await kinds_in(checkpointer))["pay#0"] == "step"
    assert await checkpointer.pending() == []


async def test_a_branch_of_gather_is_told_while_a_payment_is_in_flight(build, on, checkpointer):
    shop = Shop(held=["pay"])

    async def node(state, ctx):
        async def ask():
            with pytest.raises(Stopped):
                await ctx.interrupt("sure?")
            shop.release("pay")

        return {"log": [(await asyncio.gather(ask(), shop.step(ctx, "pay")))[1]]}

    running = asyncio.ensure_future(run(build(node), **on))
    await until(lambda: shop.begun)
    await checkpointer.stop("t")
    assert (await running).state.log == ["pay"]


async def test_a_saga_undoes_and_no_undo_is_stopped(build, on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            for what in ("reserve", "charge", "ship"):
                await shop.step(ctx, what)
                saga.undo(f"un{what}", shop.do, f"un{what}")

    result = await stopped_during(run(build(node), **on), checkpointer, shop, "charge")
    assert (result.status, shop.done) == ("cancelled", ["reserve", "charge", "uncharge", "unreserve"])


async def test_a_stop_during_the_undos_lets_the_failure_go_on(build, on, checkpointer):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        with pytest.raises(ConnectionError):
            async with ctx.saga() as saga:
                saga.undo("release", shop.do, "release")
                saga.undo("refund", shop.do, "refund")
                await shop.step(ctx, "ship")

    result = await stopped_during(run(build(node), **on), checkpointer, shop, "refund")
    assert (result.status, shop.done) == ("cancelled", ["refund", "release"])


async def test_an_undo_that_fails_leaves_the_stop_for_recover(build, on, checkpointer):
    shop = Shop(broken=["refund"])

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", shop.do, "refund")
            await shop.step(ctx, "charge")
            await shop.step(ctx, "ship")

    g = build(node)
    with pytest.raises(ConnectionError):
        await stopped_during(run(g, **on), checkpointer, shop, "charge")
    assert (await checkpointer.describe("t")).status == "error"
    shop.broken.clear()
    assert ((await recover(g, **on)).status, shop.done) == ("cancelled", ["charge", "refund"])


async def test_an_undo_still_waits_for_its_backoff(build, on, checkpointer, clock):
    shop = Shop(broken=["refund"])

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("refund", shop.do, "refund", retry=Retry(3, delay=600, max_delay=600))
            await ctx.interrupt("sure?")

    g = build(node)
    await run(g, **on)
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "sleeping"
    shop.broken.clear()
    clock.advance(601)
    assert ((await recover(g, **on)).status, shop.begun) == ("cancelled", ["refund", "refund"])


@pytest.mark.parametrize("backoff", [30, 600], ids=["in the run", "as a timer"])
async def test_a_step_is_not_tried_again(build, on, checkpointer, backoff):
    shop = Shop(broken=["charge"])

    async def node(state, ctx):
        await shop.step(ctx, "charge", retry=Retry(3, delay=backoff, max_delay=backoff))

    g = build(node, retry=Retry(3))
    running = asyncio.ensure_future(run(g, **on))
    await until(lambda: shop.begun)
    await (running if backoff == 600 else asyncio.sleep(0.05))
    await checkpointer.stop("t")
    await running
    assert ((await recover(g, **on)).status, shop.begun) == ("cancelled", ["charge"])


@pytest.mark.parametrize("wait", ["pause", "sleep"])
async def test_a_waiting_thread_closes_its_pauses_and_becomes_due(build, on, checkpointer, wait):
    shop = Shop()

    async def node(state, ctx):
        async with ctx.saga() as saga:
            await shop.step(ctx, "reserve")
            saga.undo("release", shop.do, "release")
            await (ctx.interrupt("sure?") if wait == "pause" else ctx.sleep("cool off", 3600))

    g = build(node)
    pending = (await run(g, **on)).pending
    for _ in range(2):
        await checkpointer.stop("t")
    thread = await get_thread(g, **on)
    assert (thread.status, list(thread.pending), await checkpointer.pending()) == ("queued", [], [])
    assert [each.thread_id for each in await checkpointer.due(g.name)] == ["t"]
    for is_wound_down in (False, True):
        for pause in pending:
            with pytest.raises(ResumeError) as refusal:
                await resume_keyed(g, {pause.token: True}, **on)
            assert refusal.value.reason == "withdrawn"
        assert is_wound_down or (await recover(g, **on)).status == "cancelled"
    assert shop.done == ["reserve", "release"]


async def test_a_failed_thread_does_not_try_its_step_again(build, on, checkpointer):
    shop = Shop(broken=["charge"])

    async def node(state, ctx):
        try:
            await shop.step(ctx, "charge")
        except Stopped:
            return {"log": ["gave up"]}

    g = build(node)
    with pytest.raises(ConnectionError):
        await run(g, **on)
    await checkpointer.stop("t")
    assert (await checkpointer.describe("t")).status == "queued"
    result = await recover(g, **on)
    assert (result.status, result.state.log, shop.begun) == ("cancelled", ["gave up"], ["charge"])


@pytest.mark.parametrize("how", ["saga", "terminal", "bug"])
async def test_a_thread_that_can_only_fail_again_is_cancelled(build, on, checkpointer, how):
    shop = Shop(broken=["charge"])

    async def refuse() -> None:
        raise TerminalError("no")

    async def node(state, ctx):
        if how == "saga":
            async with ctx.saga() as saga:
                saga.undo("release", shop.do, "release")
                await shop.step(ctx, "charge")
        await (ctx.step("refuse", refuse) if how == "terminal" else state.missing)

    g = build(node)
    with pytest.raises((ConnectionError, TerminalError, AttributeError)):
        await run(g, **on)
    begun = shop.begun[:]
    await checkpointer.stop("t")
    assert ((await recover(g, **on)).status, shop.begun) == ("cancelled", begun)


@pytest.mark.parametrize("bug", ["before the saga", "in the handler"])
async def test_a_bug_that_keeps_it_from_winding_down_stays_a_failure(build, on, checkpointer, bug):
    shop, bugs = Shop(), {}

    async def node(state, ctx):
        bugs.get("before the saga", dict)()
        try:
            async with ctx.saga() as saga:
                saga.undo("release", shop.do, "release")
                await shop.step(ctx, "reserve")
                await ctx.interrupt("sure?")
        except Stopped:
            bugs.get("in the handler", dict)()

    g = build(node)
    await run(g, **on)
    bugs[bug] = lambda: 1 / 0
    for _ in range(2):
        await checkpointer.stop("t")
        with pytest.raises(ZeroDivisionError):
            await recover(g, **on)
    bugs.clear()
    assert ((await recover(g, **on)).status, shop.done) == ("cancelled", ["reserve", "release"])


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_a_transaction_after_the_stop_is_not_begun(on, checkpointer):
    shop = Shop()

    async def book(session) -> None:
        shop.begun.append("book")

    async def node(state, ctx):
        await shop.step(ctx, "charge")
        with pytest.raises(Stopped):
            await transaction(ctx, "book", book)
        await transaction(ctx, "book the refund", book)

    result = await stopped_during(run(one_node(node), **on), checkpointer, shop, "charge")
    assert (result.status, shop.begun) == ("cancelled", ["charge", "book"])


async def test_a_halted_sibling_is_told_while_another_task_is_busy(on, checkpointer):
    gate, told = Gate(), asyncio.Event()

    async def ask(state, ctx):
        try:
            await ctx.interrupt("sure?")
        except Stopped:
            told.set()
            return {"log": ["told"]}

    running = await gate.hold(run(side_by_side(ask=ask, busy=gate.node), **on))
    await checkpointer.stop("t")
    await told.wait()
    gate.opened.set()
    assert ((await running).status, (await running).state.log) == ("cancelled", ["told", "passed"])


async def test_a_submitted_thread_never_begins(on, checkpointer, effects):
    g = one_node(lambda state: effects.append("began"))
    await run(g, {"n": 3}, **on).submit()
    await checkpointer.stop("t")
    result = await recover(g, **on)
    assert (result.status, result.state.n, effects) == ("cancelled", 3, [])


async def test_a_finished_thread_is_left_and_an_unknown_one_is_named(on, checkpointer):
    g = one_node(lambda state: {"log": ["ran"]})
    await run(g, **on)
    before = await checkpointer.describe("t")
    await checkpointer.stop("t")
    assert await checkpointer.describe("t") == before
    assert (await run(g, {}, **on)).status == "done"
    with pytest.raises(ThreadStateError, match='no thread "other" to stop'):
        await checkpointer.stop("other")


@pytest.mark.parametrize("drop", ["cancel", "discard"])
async def test_a_stop_does_not_outlive_the_work_that_it_was_for(on, checkpointer, drop):
    async def node(state, ctx):
        await ctx.interrupt("sure?")

    g = one_node(node)
    await run(g, **on)
    await checkpointer.stop("t")
    if drop == "cancel":
        await checkpointer.cancel("t")
    assert (await run(g, {}, discard="always", **on)).status == "interrupted"


async def test_a_fork_from_before_the_stop_asks_again(on, checkpointer):
    async def node(state, ctx):
        return {"log": [await ctx.interrupt("sure?")]}

    g = one_node(node)
    paused = await run(g, **on)
    for wind_down in (False, True):
        await checkpointer.stop("t")
        assert not wind_down or (await recover(g, **on)).status == "cancelled"
        forked = await resume(g, "yes", checkpoint_id=paused.checkpoint_id, **on)
        assert (forked.status, forked.state.log) == ("done", ["yes"])
        paused = await run(g, {}, checkpoint_id=paused.checkpoint_id, discard="always", **on)


async def test_an_undo_that_keeps_failing_can_be_set_by_hand(build, on, checkpointer):
    shop = Shop(broken=["refund"])

    async def node(state, ctx):
        async with ctx.saga() as saga:
            saga.undo("release", shop.do, "release")
            saga.undo("refund", shop.do, "refund")
            await ctx.interrupt("sure?")

    g = build(node)
    await run(g, **on)
    await checkpointer.stop("t")
    with pytest.raises(ConnectionError):
        await recover(g, **on)
    await set_step(g, "refund#0", None, **on)
    assert ((await recover(g, **on)).status, shop.done) == ("cancelled", ["release"])


async def test_a_worker_winds_it_down_and_its_pause_leaves_every_inbox(on, checkpointer):
    async def node(state, ctx):
        await ctx.interrupt("sure?", assignees=["approver-1"])

    g = one_node(node)
    await run(g, labels={"tenant": "acme"}, **on)
    await checkpointer.stop("t")
    assert await checkpointer.pending(actor="approver-1") == await checkpointer.pending(labels={"tenant": "acme"}) == []
    serving = asyncio.create_task(Worker(g, checkpointer).serve())
    try:
        assert (await wait_thread(g, **on)).status == "cancelled"
    finally:
        serving.cancel()
        await asyncio.wait([serving])


@pytest.mark.parametrize("call", ["stop", "cancel"])
@pytest.mark.parametrize("is_running", [False, True])
async def test_the_journal_says_who_did_it(on, checkpointer, call, is_running):
    gate = Gate()

    async def node(state, ctx):
        await (ctx.step("talk", gate.wait, stoppable=True) if is_running else ctx.interrupt("sure?"))

    g = one_node(node)
    running = await gate.hold(run(g, **on)) if is_running else await run(g, **on)
    with pytest.raises(ArgumentError):
        await getattr(checkpointer, call)("t", by=5)
    await getattr(checkpointer, call)("t", by=Actor("operator-1"))
    await asyncio.gather(running if is_running else recover(g, **on), return_exceptions=call == "cancel")
    assert (await checkpointer.describe("t")).status == "cancelled"
    assert [(entry.kind, entry.by) for entry in await checkpointer.journal("t") if entry.by] == [(call, "operator-1")]


async def test_a_stream_shows_no_error(on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        await shop.step(ctx, "charge")
        await shop.step(ctx, "ship")

    events = await stopped_during(events_of(run(one_node(node), **on)), checkpointer, shop, "charge")
    assert "node_error" not in [event.type for event in events]
    assert (events[-1].type, events[-1].status) == ("run_end", "cancelled")


async def test_stopped_that_no_stop_raised_is_a_failure(on):
    async def node(state, ctx):
        raise Stopped("by hand")

    with pytest.raises(Stopped):
        await run(one_node(node), **on)


async def test_stoppable_is_a_bool(effects):
    async def node(state, ctx):
        await ctx.step("reply", effects.do, "reply", stoppable="yes")

    with pytest.raises(ArgumentError, match="stoppable must be True or False"):
        await run(one_node(node))


async def test_a_backend_with_only_the_released_port_refuses_by_name():
    with pytest.raises(StorageError, match="stop needs a checkpointer with details on a thread's row"):
        await ReleasedBackend(Tables()).stop("t")
