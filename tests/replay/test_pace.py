"""A replay fires the asyncio timeouts that fired before, and no others, and waits for nothing else."""

import asyncio

import pytest

from ilmek import InMemoryCheckpointer, recover, resume, run
from ilmek.runtime.node.replay import pace
from tests.replay.generated.simulation import simulation


async def work(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def overall_and_each(ctx, unit=1):
    """The outer timeout fires, although the inner one is shorter."""
    try:
        async with asyncio.timeout(10 * unit):
            await ctx.step("quote", work, 8 * unit)
            try:
                async with asyncio.timeout(6 * unit):
                    await ctx.step("book", work, 600)
            except TimeoutError:
                return "book elsewhere"
    except TimeoutError:
        return "escalate"


async def beside_each_other(ctx):
    """The first timeout begins long before the step that it ends. The second is beaten."""

    async def slow():
        async with asyncio.timeout(10):
            await ctx.step("quote", work, 8)
            await ctx.step("book", work, 600)

    async def quick():
        await ctx.step("look up", work, 7)
        async with asyncio.timeout(4):
            await asyncio.gather(ctx.step("notify", work, 3.5))

    return str([type(each).__name__ for each in await asyncio.gather(slow(), quick(), return_exceptions=True)])


async def last_of_many(ctx):
    for number in range(50):
        try:
            await asyncio.wait_for(ctx.step("call", work, 600 if number == 49 else 20), 30)
        except TimeoutError:
            return "gave up"
    return "done"


async def both_passes(build, body):
    """What each pass came to, and how long the replay took."""
    seen, on = [], {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}

    async def node(state, ctx):
        seen.append(await body(ctx))
        await ctx.interrupt()

    await run(g := build(node), **on)
    began = asyncio.get_running_loop().time()
    assert (await resume(g, True, **on)).status == "done"
    return seen, asyncio.get_running_loop().time() - began


@pytest.mark.parametrize(
    ("body", "outcome", "seconds"),
    [
        (overall_and_each, "escalate", 10),
        (beside_each_other, "['TimeoutError', 'NoneType']", 10),
        (last_of_many, "gave up", 30),
    ],
)
def test_a_replay_waits_for_the_timeout_that_fired_and_no_longer(build, body, outcome, seconds):
    async def after_a_long_step(ctx):
        await ctx.step("think", work, 3600)
        return await body(ctx)

    with simulation() as runner:
        assert runner.run(both_passes(build, after_a_long_step)) == ([outcome] * 2, pytest.approx(seconds, abs=0.1))


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_the_timers_of_a_real_loop_are_found(build, library):
    with asyncio.Runner(loop_factory=pytest.importorskip(library).new_event_loop) as runner:
        seen, _ = runner.run(both_passes(build, lambda ctx: overall_and_each(ctx, 0.08)))
    assert seen == ["escalate"] * 2


def test_a_timeout_that_failed_the_node_starts_afresh(build):
    async def node(state, ctx):
        async with asyncio.timeout(10):
            await ctx.step("quote", work, 8)
            await ctx.step("book", work, 8)

    async def tell():
        on = {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}
        with pytest.raises(TimeoutError):
            await run(g := build(node), **on)
        assert (await recover(g, **on)).status == "done"

    with simulation() as runner:
        runner.run(tell())


def test_each_time_is_stored_once(build):
    async def stored(count):
        async def node(state, ctx):
            for _ in range(count):
                await asyncio.gather(asyncio.wait_for(ctx.step("poll", work, 9), 1), return_exceptions=True)
            await ctx.interrupt()

        await run(build(node), thread_id="t", checkpointer=(checkpointer := InMemoryCheckpointer()))
        return sum(len(row.value) for row in (await checkpointer.read_state("t")).entries)

    with simulation() as runner:
        assert runner.run(stored(200)) < 11 * runner.run(stored(20))


def test_a_step_that_is_slow_to_clean_up_is_tried_again_with_the_failure_that_cancelled_it(build):
    calls = []

    async def reserve() -> None:
        calls.append("reserve")
        await asyncio.sleep(1)
        if calls.count("reserve") == 1:
            raise ConnectionError

    async def charge() -> None:
        try:
            await asyncio.sleep(2)
            calls.append("charged")
        finally:
            await asyncio.sleep(0.5)

    async def pay(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("reserve", reserve))
            group.create_task(ctx.step("charge", charge))

    async def audit(ctx):
        await ctx.step("read", work, 3)
        await ctx.step("write", work, 1)

    async def node(state, ctx):
        if error := (await asyncio.gather(pay(ctx), audit(ctx), return_exceptions=True))[0]:
            raise error

    async def tell():
        on = {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}
        with pytest.raises(ExceptionGroup):
            await run(g := build(node), **on)
        assert (await recover(g, **on)).status == "done"
        assert calls == ["reserve", "reserve", "charged"]

    with simulation() as runner:
        runner.run(tell())


@pytest.mark.long
def test_a_timeout_after_ten_thousand_others_that_were_beaten(build, monkeypatch):
    async def body(ctx):
        await asyncio.gather(*(asyncio.wait_for(ctx.step(f"call {each}", work, 1), 600) for each in range(10_000)))
        return await overall_and_each(ctx)

    searches, timers = [], pace._timers
    monkeypatch.setattr(pace, "_timers", lambda loop: searches.append(1) or timers(loop))
    with simulation() as runner:
        assert runner.run(both_passes(build, body))[0] == ["escalate"] * 2
    assert len(searches) < 100


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_that_was_cancelled_for_a_fallback_that_failed_gets_its_time_afresh(build, waits):
    calls = []

    async def primary() -> None:
        calls.append("primary")
        await asyncio.sleep(9 if len(calls) == 1 else 0.5)

    async def backup() -> None:
        calls.append("backup")
        raise ConnectionError

    async def node(state, ctx):
        task = asyncio.create_task(ctx.step("primary", primary))
        if not (await asyncio.wait([task], timeout=1))[0]:
            task.cancel()
            if waits:
                await asyncio.wait([task])
            await ctx.step("backup", backup)

    async def tell():
        on = {"thread_id": "t", "checkpointer": InMemoryCheckpointer()}
        with pytest.raises(ConnectionError):
            await run(g := build(node), **on)
        assert (await recover(g, **on)).status == "done"
        assert calls == ["primary", "backup", "primary"]

    with simulation() as runner:
        runner.run(tell())
