"""A step's own timeout and retries, and steps in hand-written handlers."""

import asyncio
import contextlib
import threading

import pytest

from ilmek import ArgumentError, GraphError, InMemoryCheckpointer, Retry, Worker, idempotency_key, recover, resume, run
from tests.faults.tap import Tap
from tests.replay.generated.simulation import simulation
from tests.replay.support import Shop, kinds_in
from tests.support.graphs import one_node, until


async def test_a_timeout_is_the_steps_own_failure_and_a_replay_does_not_wait(build, on, checkpointer):
    shop, limits = Shop(held=["quote"]), iter([0.01, 3600])

    async def node(state, ctx):
        try:
            await shop.step(ctx, "quote", timeout=next(limits))
        except TimeoutError as error:
            return {"log": [str(error), await ctx.interrupt()]}

    await run(build(node), **on)
    assert await kinds_in(checkpointer) == {"quote#0": "failure"}
    done = await resume(build(node), "ok", **on)
    assert done.state.log == ['step "quote#0" did not finish within its timeout of 0.01 seconds', "ok"]
    assert shop.begun == ["quote"]


async def test_a_sync_attempt_that_timed_out_ends_before_the_next_begins(build, on, checkpointer):
    may_end, seen = threading.Event(), []

    def call() -> str:
        seen.append("begin")
        assert may_end.wait(30)
        seen.append("end")
        return "ok"

    async def has_timed_out():
        return seen and "retrying" in (await kinds_in(checkpointer)).values()

    async def node(state, ctx):
        return {"log": [await ctx.step("call", call, timeout=0.05, retry=Retry(1000, delay=0))]}

    running = asyncio.create_task(run(build(node), **on))
    await until(has_timed_out)
    assert seen == ["begin"]
    may_end.set()
    assert (await running).state.log == ["ok"]
    assert seen == ["begin", "end"] * (len(seen) // 2) and len(seen) >= 4


async def test_a_retry_repeats_the_step_alone_with_its_key_and_starts_afresh_on_recover(build, on):
    passes, keys = [], []

    async def ship() -> None:
        keys.append(idempotency_key())
        if len(keys) < 5:
            raise ConnectionError

    async def node(state, ctx):
        passes.append(1)
        await ctx.step("ship", ship, retry=Retry(3, delay=0))

    with pytest.raises(ConnectionError):
        await run(build(node), **on)
    assert len(keys) == 3
    assert (await recover(build(node), **on)).status == "done"
    assert (len(passes), len(keys), len(set(keys))) == (2, 5, 1)


async def test_attempts_are_counted_across_runs(build, on, checkpointer, clock):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        await shop.step(ctx, "ship", retry=Retry(2, delay=50, max_delay=50))

    async def backs_off():
        return await kinds_in(checkpointer) == {"ship#0": "retrying"}

    running = asyncio.create_task(run(build(node), **on))
    await until(backs_off)
    running.cancel()
    await asyncio.wait([running])
    clock.advance(51)
    with pytest.raises(ConnectionError):
        await recover(build(node), **on)
    assert shop.begun == ["ship", "ship"]


async def test_a_delay_of_a_minute_is_a_timer(build, on, clock):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        await shop.step(ctx, "ship", retry=Retry(2, delay=60))
        await ctx.interrupt()

    for call in (run, recover):  # the second time, the count has started afresh
        tries = len(shop.begun)
        assert (await call(build(node), **on)).status == "sleeping"
        assert (await recover(build(node), **on)).status == "sleeping"
        assert len(shop.begun) == tries + 1
        clock.advance(61)
        if call is run:
            with pytest.raises(ConnectionError):
                await recover(build(node), **on)
    shop.broken.clear()
    await recover(build(node), **on)
    assert (await resume(build(node), 1, **on)).status == "done"
    assert len(shop.begun) == 4


async def test_a_retry_leaves_other_exceptions_alone(on):
    shop = Shop(broken=["ship"])

    async def node(state, ctx):
        await shop.step(ctx, "ship", retry=Retry(3, delay=0, on=KeyError))

    with pytest.raises(ConnectionError):
        await run(one_node(node), **on)
    assert shop.begun == ["ship"]


@pytest.mark.parametrize("whose", ["step", "node"])
async def test_a_backoff_holds_no_slot_of_a_worker(build, checkpointer, whose):
    shop, retry = Shop(broken=["slow"], held=["busy"]), Retry(2, delay=50, max_delay=50)

    async def node(state, ctx):
        await shop.step(ctx, ctx.thread_id, retry=retry if whose == "step" else None)

    g = build(node, retry=retry if whose == "node" else None)
    for thread_id in ("slow", "busy", "third"):
        await run(g, thread_id=thread_id, checkpointer=checkpointer).submit()
    serving = asyncio.create_task(Worker(g, checkpointer, concurrency=1, poll=0.005, grace=0).serve())
    try:
        await until(lambda: "busy" in shop.begun)
        await asyncio.sleep(0.03)
        assert shop.begun == ["slow", "busy"]
        shop.release("busy")
        await until(lambda: "third" in shop.done)
        assert (await checkpointer.describe("slow")).status == "running"
    finally:
        serving.cancel()
        await asyncio.wait([serving])


async def test_a_run_back_from_its_backoff_waits_for_a_slot(checkpointer):
    shop = Shop(broken=["slow"], held=["busy"])

    async def node(state, ctx):
        await shop.step(ctx, ctx.thread_id, retry=Retry(10**6, delay=0.05, factor=1))

    for thread_id in ("slow", "busy"):
        await run(g := one_node(node), thread_id=thread_id, checkpointer=checkpointer).submit()
    serving = asyncio.create_task(Worker(g, checkpointer, concurrency=1, poll=0.005, grace=0).serve())
    try:
        await until(lambda: "busy" in shop.begun)
        shop.broken.clear()
        await asyncio.sleep(0.1)
        assert shop.done == []
        shop.release("busy")
        await until(lambda: shop.done == ["busy", "slow"])
    finally:
        serving.cancel()
        await asyncio.wait([serving])


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [({"retry": 3}, GraphError, r"Retry\(attempts"), ({"timeout": "5s"}, ArgumentError, "seconds or a timedelta")],
)
async def test_a_wrong_option_says_what_to_write(options, error, advice):
    async def node(state, ctx):
        await ctx.step("a", len, "", **options)

    with pytest.raises(error, match=advice):
        await run(one_node(node))


async def test_a_handlers_record_is_not_given_to_another_call_under_its_key(build, on, caplog):
    shop, sent = Shop(broken=["save"]), []

    async def notify(text: str) -> None:
        sent.append((text, idempotency_key()))

    async def node(state, ctx):
        try:
            await shop.step(ctx, "save")
        except ConnectionError:
            await ctx.step("notify", notify, f"failed at try {len(shop.begun)}")
            raise
        finally:
            if not shop.broken or len(shop.begun) < 3:
                await ctx.step("clean up", notify, "cleaned")
        await ctx.step("notify", notify, "saved")
        await ctx.interrupt()

    for call in (run, recover):
        with pytest.raises(ConnectionError):
            await call(build(node), **on)
        assert ("ctx.saga" in caplog.text) == (call is recover)
    shop.broken.clear()
    await recover(build(node), **on)
    assert (await resume(build(node), 1, **on)).status == "done"
    assert [text for text, _ in sent] == ["failed at try 1", "cleaned", "saved"]
    assert len({key for _, key in sent}) == 3


async def test_a_fallback_under_a_nodes_retry_is_not_repeated(build, on, caplog):
    shop = Shop(broken=["card", "ship"])

    async def node(state, ctx):
        try:
            await shop.step(ctx, "card")
        except ConnectionError:
            await shop.step(ctx, "invoice")
        with contextlib.ExitStack() as stack:
            stack.callback(shop.broken.clear)
            await shop.step(ctx, "ship")

    assert (await run(build(node, retry=Retry(2, delay=0)), **on)).status == "done"
    assert shop.begun == ["card", "invoice", "ship", "ship"]
    assert "ctx.saga" not in caplog.text


async def test_a_step_is_one_commit_with_any_option_and_in_a_saga(build, checkpointer):
    async def commits(count):
        shop, writes = Shop(), []

        async def hook(side, method):
            writes.extend([method] * (side == "after"))

        async def node(state, ctx):
            async with ctx.saga() as saga:
                for _ in range(count):
                    await shop.step(ctx, "plain")
                    saga.undo("undo", shop.do, "undo")
                    await shop.step(ctx, "guarded", timeout=60, retry=Retry(3))
                    await asyncio.wait_for(shop.step(ctx, "awaited"), 60)

        await run(build(node), thread_id=f"t{count}", checkpointer=Tap(checkpointer, hook))
        return len(writes)

    assert await commits(11) - await commits(1) == 30


def test_a_nodes_delay_is_never_a_timer(build):
    shop = Shop(broken=["charge"])

    async def node(state, ctx):
        await shop.step(ctx, "charge")

    g = build(node, retry=Retry(2, delay=120, max_delay=120))
    with simulation() as runner, pytest.raises(ConnectionError):
        runner.run(run(g, thread_id="t", checkpointer=InMemoryCheckpointer()))
    assert shop.begun == ["charge"] * 2
