"""`if_busy`: input for an unfinished thread waits, and runs in its turn."""

import asyncio
from typing import Annotated

import pytest
from pydantic import BaseModel, model_validator

import ilmek
from ilmek import START, Append, ThreadStateError, Worker, get_thread, graph, recover, resume, run
from ilmek.runtime.diagnosis import replay_problems
from ilmek.storage.mail.inputs import waiting_numbers
from tests.mail.support import due, status
from tests.mail.tap import mail_tap
from tests.replay.support import Shop
from tests.support.graphs import Log, one_node, until
from tests.support.released_backend import ReleasedBackend, Tables


async def reply(state, ctx):
    message = state.log[-1]
    try:
        if message.startswith("ask"):
            await ctx.interrupt()
        await ctx.step("reply", ctx.deps.do, message, stoppable=True)
    except ilmek.Stopped:
        return {"log": [f"{message} stopped"]}
    return {"log": [f"{message}!"]}


CHAT = one_node(reply)


@pytest.fixture
def shop():
    return Shop(held=["held"], broken=["broken"])


@pytest.fixture
def on(on, shop):
    return on | {"deps": shop}


@pytest.fixture
def say(on):
    return lambda message, g=CHAT, **options: run(g, {"log": [message]}, **{"if_busy": "enqueue"} | on | options)


@pytest.fixture
def begin(say, shop, checkpointer):
    """Gives the task of a call, once its input is stored or its step is held."""

    async def waiting():
        return len(waiting_numbers((await checkpointer.read_thread("t")).thread))

    async def begin(message, **options):
        before = 0 if message == "held" else await waiting()
        task = asyncio.create_task(say(message, **options))

        async def has_begun():
            return "held" in shop.begun if message == "held" else task.done() or await waiting() > before

        await until(has_begun)
        return task

    return begin


async def test_each_waiter_gets_the_result_of_its_own_turn(begin, shop, checkpointer):
    tasks = [await begin(message) for message in ("held", "1", "2", "3")]
    shop.release("held")
    results = await asyncio.gather(*tasks)
    log = ["held", "held!", "1", "1!", "2", "2!", "3", "3!"]
    assert [(each.status, each.state.log) for each in results] == [("done", log[:end]) for end in (2, 4, 6, 8)]
    assert (await status(checkpointer), await due(checkpointer)) == ("done", [])


async def test_a_free_thread_just_runs(say):
    for count in (2, 4):
        assert len((await say("1", if_busy="stop")).state.log) == count
    assert (await say("1", checkpointer=None)).state.log == ["1", "1!"]


async def test_only_recover_or_a_worker_runs_submitted_inputs(say, on, checkpointer):
    await say("ask")
    for message in "12":
        assert (await say(message).submit()).status == "interrupted"
    assert (await resume(CHAT, True, **on)).state.log == ["ask", "ask!"]
    assert (await status(checkpointer), await due(checkpointer)) == ("queued", ["t"])
    with pytest.raises(ThreadStateError, match="earlier inputs wait"):
        await say("refused", if_busy="refuse")
    result = await recover(CHAT, **on)
    assert (result.status, result.state.log[2:]) == ("done", ["1", "1!", "2", "2!"])


async def test_a_waiter_whose_input_a_worker_ran_gets_that_turns_state(say, begin, on, shop, checkpointer):
    await say("0").submit()
    await say("1", request_id="r").submit()
    waiter = await begin("2")
    await say("3").submit()
    serving = asyncio.create_task(Worker(CHAT, checkpointer, shop).serve())
    assert (await waiter).state.log[-2:] == ["2", "2!"]
    await ilmek.wait_thread(CHAT, thread_id="t", checkpointer=checkpointer, timeout=30)
    serving.cancel()
    await asyncio.wait([serving])
    repeated = await say("1", request_id="r")
    assert (repeated.status, repeated.state.log) == ("done", ["0", "0!", "1", "1!"])
    await checkpointer.prune()
    assert len((await say("1", request_id="r")).state.log) == 8 and shop.done == list("0123")


async def test_a_waiter_returns_early_at_a_pause_or_a_failure_and_its_input_is_kept(say, begin, on, shop):
    tasks = [await begin(message) for message in ("held", "ask", "broken", "last")]
    shop.release("held")
    results = await asyncio.gather(*tasks)
    assert [each.status for each in results] == ["done", *["interrupted"] * 3]
    assert results[3].pending == results[1].pending != []
    await resume(CHAT, True, **on)
    with pytest.raises(ConnectionError):
        await recover(CHAT, **on)
    assert (await say("later")).status == "error"
    shop.broken.clear()
    assert (await recover(CHAT, **on)).status == "done"
    assert shop.done == ["held", "ask", "broken", "last", "later"]


async def test_a_repeated_request_adds_nothing_and_continues_its_own_failure(say, begin, on, shop):
    first = await begin("held", request_id="held")
    for _ in range(2):
        await say("broken", request_id="r").submit()
    shop.release("held")
    await first
    with pytest.raises(ConnectionError):
        await say("broken", request_id="r")
    shop.broken.clear()
    assert (await say("held", request_id="held")).status == "error"
    assert (await say("broken", request_id="r")).state.log == ["held", "held!", "broken", "broken!"]


@pytest.mark.parametrize("first", ["held", "ask"])
async def test_stop_winds_the_work_down_first(say, begin, first):
    task = await begin(first) if first == "held" else await say(first)
    result = await say("1", if_busy="stop")
    assert (result.status, result.state.log) == ("done", [first, f"{first} stopped", "1", "1!"])
    assert first == "ask" or (await task).status == "cancelled"


async def test_inputs_survive_a_stop(say, begin, checkpointer):
    first, second = await begin("held"), await begin("1")
    await checkpointer.stop("t")
    assert [(await each).status for each in (first, second)] == ["cancelled", "done"]


async def test_a_message_after_the_stop_button_needs_no_worker(say, checkpointer):
    await say("ask")
    await checkpointer.stop("t")
    assert (await say("1")).state.log == ["ask", "ask stopped", "1", "1!"]


async def test_a_failure_of_the_stopped_work_is_the_threads_and_not_the_waiters(say, checkpointer):
    async def fails_when_stopped(state, ctx):
        try:
            await ctx.interrupt()
        except ilmek.Stopped:
            raise ConnectionError from None

    await say("ask", g := one_node(fails_when_stopped))
    assert (await say("1", g, if_busy="stop")).status == "error"
    assert "ConnectionError" in (await checkpointer.describe("t")).error


async def test_a_waiter_raises_what_keeps_it_from_winding_the_work_down(say, on, checkpointer):
    async def refuse_the_claim(side, method):
        if (await checkpointer.read_thread("t")).thread.status == "queued" and side == "before":
            raise RuntimeError("a fault in the backend")

    await say("ask")
    with pytest.raises(RuntimeError, match="a fault in the backend"):
        await say("1", if_busy="stop", checkpointer=mail_tap(checkpointer, refuse_the_claim))
    assert (await recover(CHAT, **on)).state.log == ["ask", "ask stopped", "1", "1!"]


async def reply_in_a_subgraph(state, ctx):
    return {"log": (await ctx.call("reply", REPLY, {"log": state.log[-1:]})).log[1:]}


REPLY, NESTED = one_node(reply, name="reply"), one_node(reply_in_a_subgraph)


@pytest.mark.parametrize("first", ["held", "ask"])
@pytest.mark.parametrize("if_busy", ["enqueue", "stop"])
async def test_inputs_wait_for_work_that_is_inside_a_subgraph(say, begin, on, shop, first, if_busy):
    task = await begin(first, g=NESTED) if first == "held" else await say(first, NESTED)
    for message in "12":
        await say(message, NESTED, if_busy=if_busy if message == "1" else "enqueue").submit()
    if first == "held":
        if if_busy == "enqueue":
            shop.release("held")
        await task
    elif if_busy == "enqueue":
        await resume(NESTED, True, **on)
    ended = f"{first}!" if if_busy == "enqueue" else f"{first} stopped"
    assert (await recover(NESTED, **on)).state.log == [first, ended, "1", "1!", "2", "2!"]


async def test_a_turn_that_a_fork_cut_off_gives_the_state_that_it_had_reached(say, on):
    first = await say("0")
    await say("1").submit()
    await say("ask", request_id="ask").submit()
    await recover(CHAT, **on)
    await say("other", if_busy="refuse", checkpoint_id=first.checkpoint_id)
    repeated = await say("ask", request_id="ask")
    assert (repeated.status, repeated.state.log) == ("cancelled", ["0", "0!", "1", "1!", "ask"])


@pytest.mark.parametrize(("if_busy", "order"), [("refuse", "21"), ("enqueue", "12")])
async def test_inputs_survive_a_discard(say, on, shop, if_busy, order):
    await say("ask")
    await say("1")
    await say("2", if_busy=if_busy, discard="always").submit()
    assert (await recover(CHAT, **on)).status == "done"
    assert shop.done == list(order)


@pytest.mark.parametrize(("end", "why"), [("cancel", "cancelled"), ("delete_thread", "deleted")])
async def test_cancel_and_delete_drop_the_inputs(say, begin, checkpointer, shop, end, why):
    first, second = await begin("held"), await begin("1")
    await getattr(checkpointer, end)("t")
    with pytest.raises(ThreadStateError, match=why):
        await second
    with pytest.raises(ilmek.LeaseLostError):
        await first
    await say("2")
    assert (shop.done, await status(checkpointer)) == (["2"], "done")


async def test_a_waiter_that_leaves_keeps_its_input(begin, on, shop):
    first, second = await begin("held"), await begin("1")
    second.cancel()
    shop.release("held")
    await asyncio.wait([first, second])
    assert (await recover(CHAT, **on)).state.log[-1] == "1!"


class Short(BaseModel):
    log: Annotated[list[str], Append] = []

    @model_validator(mode="after")
    def no_repeats(self):
        if len(set(self.log)) < len(self.log):
            raise ValueError("said before")
        return self


async def test_bad_input_is_refused_at_once_and_one_that_no_longer_folds_is_set_aside(say, begin, shop, caplog):
    g = one_node(reply, Short)
    tasks = [await begin(message, g=g) for message in ("held", "held!", "1")]
    with pytest.raises(ilmek.InvalidUpdateError):
        await say(5, g=g)
    shop.release("held")
    _, refused, last = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(refused, ThreadStateError) and "said before" in str(refused)
    assert last.state.log == ["held", "held!", "1", "1!"]
    assert "is set aside" in caplog.text


async def test_a_check_finds_an_input_that_new_code_cannot_read(on):
    class Renamed(BaseModel):
        log: Annotated[list[str], Append] = []

    await run(CHAT, {"log": ["ask"]}, **on)
    await run(CHAT, {"n": 1}, if_busy="enqueue", **on)
    assert await replay_problems(CHAT, **on) == []
    [problem] = await replay_problems(one_node(reply, Renamed), **on)
    assert "waiting input 1 would be set aside" in problem


async def test_older_code_leaves_the_input_of_a_newer_version(say, on):
    newer = graph("g", Log, version=2, upgrades={1: lambda state: state}).node("a", reply).edge(START, "a").compile()
    await say("0").submit()
    await say("1", g=newer).submit()
    with pytest.raises(ilmek.IncompatibleThreadError):
        await recover(CHAT, **on)
    assert (await recover(newer, **on)).state.log == ["0", "0!", "1", "1!"]


async def test_an_input_keeps_who_sent_it(say, on, checkpointer):
    await say("0", by="customer-1").submit()
    await say("1", by="customer-2", labels={"tenant": "acme"}).submit()
    await recover(CHAT, **on)
    entries = [(each.key, each.by) for each in await checkpointer.journal("t")]
    assert entries == [("run", "customer-1"), ("reply#0", None), ("run", "customer-2"), ("reply#0", None)]
    assert (await checkpointer.describe("t")).labels == {"tenant": "acme"}


async def test_a_stream_shows_the_inputs_own_run(say, begin, shop):
    async def stream(message):
        async with say(message).stream("run_start", "step_start", "run_end") as events:
            return [event.status if event.type == "run_end" else event.type async for event in events]

    first = await begin("held")
    second = asyncio.create_task(stream("1"))
    await asyncio.sleep(0.05)
    shop.release("held")
    await first
    assert await second == ["run_start", "step_start", "done"]
    await say("ask")
    assert await stream("2") == ["run_start", "interrupted"]


async def test_subscribers_see_each_turn_end(say, on, checkpointer):
    g = graph("g", Log, publish=True).node("a", reply).edge(START, "a").compile()
    for message in "01":
        await say(message, g=g).submit()
    await recover(g, **on)
    async with checkpointer.subscribe("t", "run_end") as events:
        assert [(await anext(events)).status for _ in range(2)] == ["done", "done"]


async def test_a_crowd_of_callers_each_runs_once(say, on, shop, checkpointer):
    results = await asyncio.gather(*(say(str(number)) for number in range(12)))
    assert [each.state.log[-1] for each in results] == [f"{number}!" for number in range(12)]
    assert sorted(shop.done, key=int) == [str(number) for number in range(12)]
    assert (await get_thread(CHAT, thread_id="t", checkpointer=checkpointer)).status == "done"


async def test_what_cannot_work_is_refused_by_name():
    on = {"thread_id": "t", "checkpointer": ReleasedBackend(Tables())}
    await run(CHAT, {"log": ["ask"]}, if_busy="enqueue", **on)
    with pytest.raises(ilmek.StorageError, match="with waiting inputs"):
        await run(CHAT, if_busy="enqueue", **on)
    with pytest.raises(ilmek.ArgumentError, match='"refuse", "enqueue" or "stop"'):
        await run(CHAT, if_busy="queue", **on)
    with pytest.raises(ilmek.ArgumentError, match="checkpoint_id"):
        await run(CHAT, if_busy="enqueue", checkpoint_id="x", **on)
