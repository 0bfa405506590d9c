"""A stop of work whose run died or was cut off before it could learn of that stop."""

import asyncio
from contextlib import suppress

import pytest

from ilmek import START, Send, StorageError, Worker, graph, recover, resume_keyed, run
from ilmek.storage import DetailedRows
from ilmek_sql import transaction
from tests.faults.tap import Tap
from tests.replay.support import Shop, kinds_in
from tests.support.clock import lapse
from tests.support.graphs import Log, one_node, side_by_side, until


class Deaf(Tap):
    """A process that reads no stop while it runs."""

    def extensions(self):
        return [DetailedRows()]

    async def read_thread(self, thread_id):
        loaded = await super().read_thread(thread_id)
        if loaded.thread and loaded.thread.lease:
            await asyncio.Event().wait()
        return loaded


async def cut_off(how, call, checkpointer, shop, *in_flight, g=None):
    """Stop the thread, and end its run while these effects are in flight. `call` takes the options of a call."""
    shop.held.update(in_flight)
    process = Deaf(checkpointer)
    if how == "worker leaves":
        await call(thread_id="t", checkpointer=checkpointer).submit()
        running = asyncio.ensure_future(Worker(g, checkpointer, grace=0).serve())
    else:
        running = asyncio.ensure_future(call(thread_id="t", checkpointer=process))
    await until(lambda: set(in_flight) <= set(shop.begun) or running.done())
    if how == "stop, crash":
        await checkpointer.stop("t")
    process.dead = "crash" in how
    running.cancel()
    with suppress(asyncio.CancelledError, StorageError):
        await running
    await lapse(checkpointer)
    if how != "stop, crash":
        await checkpointer.stop("t")
    shop.held.clear()
    shop.begun.clear()
    shop.done.clear()


def order(shop):
    async def node(state, ctx):
        async with ctx.saga() as saga:
            for name in ("reserve", "charge", "ship"):
                await shop.step(ctx, name)
                saga.undo(f"undo {name}", shop.do, f"undo {name}")

    return node


def running(g, **options):
    return lambda **on: run(g, **on, **options)


@pytest.mark.parametrize("how", ["stop, crash", "crash, stop", "caller leaves", "worker leaves"])
@pytest.mark.parametrize(
    ("step", "expected"),
    [("reserve", ["reserve", "undo reserve"]), ("charge", ["charge", "undo charge", "undo reserve"])],
)
async def test_the_step_that_was_in_flight_is_finished_and_undone(build, on, checkpointer, how, step, expected):
    g = build(order(shop := Shop()))
    await cut_off(how, running(g), checkpointer, shop, step, g=g)
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.done == expected


async def test_so_it_is_if_the_next_run_is_cut_off_too(build, on, checkpointer):
    g = build(order(shop := Shop()))
    await cut_off("stop, crash", running(g), checkpointer, shop, "charge")
    await cut_off("crash, stop", lambda **on: recover(g, **on), checkpointer, shop, "charge")
    await cut_off("crash, stop", lambda **on: recover(g, **on), checkpointer, shop, "undo charge")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.done == ["undo charge", "undo reserve"]


async def test_only_the_steps_that_had_a_place_are_finished(build, on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        places = asyncio.Semaphore(2)

        async def pay(name):
            async with places:
                await shop.step(ctx, name)

        await asyncio.gather(ctx.interrupt("Enough?"), *map(pay, "abcdef"), return_exceptions=True)

    await cut_off("stop, crash", running(g := build(node)), checkpointer, shop, "b", "c")
    await recover(g, **on)
    assert sorted(shop.done) == ["b", "c"]
    assert (await kinds_in(checkpointer))["interrupt#0"] == "stopped"


async def test_a_step_that_follows_the_finished_call_does_not_begin(on, checkpointer):
    shop = Shop()

    async def pay(state, ctx):
        await shop.step(ctx, "charge")

    async def node(state, ctx):
        await ctx.call("pay", one_node(pay, name="child"))
        await shop.step(ctx, "ship")

    await cut_off("stop, crash", running(g := one_node(node)), checkpointer, shop, "charge")
    await recover(g, **on)
    assert shop.done == ["charge"]


@pytest.mark.parametrize("takes_context", [True, False])
async def test_tasks_that_may_have_waited_for_a_place_begin_nothing(on, checkpointer, caplog, takes_context):
    shop = Shop()

    async def with_steps(name: str, ctx):
        await shop.step(ctx, name)

    async def plain(name: str):
        await shop.do(name)

    builder = graph("g", Log).node("pay", with_steps if takes_context else plain)
    g = builder.router(START, lambda state: [Send("pay", name) for name in "abcdef"], ["pay"]).compile()
    await cut_off("crash, stop", running(g, max_concurrency=1), checkpointer, shop, "a")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.done == ["a"]
    assert '5 tasks from "pay#1" on have no record' in caplog.text


async def test_a_task_whose_answer_was_held_back_had_nothing_in_flight(on, checkpointer):
    shop = Shop()

    def asking(name, **options):
        async def node(state, ctx):
            await ctx.interrupt(name, **options)
            await shop.step(ctx, name)

        return node

    g = side_by_side(a=asking("held back"), b=asking("eager", eager=True), c=asking("unanswered"))
    first, second, _ = (await run(g, **on)).pending
    answers = {first.token: True, second.token: True}
    await cut_off("stop, crash", lambda **on: resume_keyed(g, answers, **on), checkpointer, shop, "eager")
    await recover(g, **on)
    assert shop.done == ["eager"]


async def test_work_that_has_come_to_rest_since_has_nothing_in_flight(on, checkpointer):
    shop = Shop(held=["charge"], broken=["charge"])

    async def node(state, ctx):
        await shop.step(ctx, "charge")

    running = asyncio.ensure_future(run(g := one_node(node), **on))
    await until(lambda: shop.begun)
    running.cancel()
    await asyncio.wait([running])
    await recover(g, **on).submit()
    shop.release("charge")
    with pytest.raises(ConnectionError):
        await recover(g, **on)
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == ["charge"] * 2


async def test_a_stoppable_step_is_not_begun_again(on, checkpointer):
    shop = Shop()

    async def node(state, ctx):
        await shop.step(ctx, "reply", stoppable=True)

    await cut_off("crash, stop", running(g := one_node(node)), checkpointer, shop, "reply")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == []


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_nor_is_a_transaction_which_was_rolled_back(on, checkpointer):
    shop = Shop()

    async def book(session) -> str:
        return await shop.do("book")

    async def node(state, ctx):
        await transaction(ctx, "book", book)

    shop.held.add("book")
    running = asyncio.ensure_future(run(g := one_node(node), **on))
    await until(lambda: shop.begun)
    running.cancel()
    await asyncio.wait([running])
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == ["book"]


async def test_a_failed_node_with_no_context_is_not_tried_again(build, on, checkpointer):
    shop = Shop(broken=["charge"])

    async def node(state):
        await shop.do("charge")

    with pytest.raises(ConnectionError):
        await run(g := build(node), **on)
    shop.broken.clear()
    await checkpointer.stop("t")
    assert (await recover(g, **on)).status == "cancelled"
    assert shop.begun == ["charge"]
