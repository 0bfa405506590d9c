"""Options, failures, cancellation and streams."""

import asyncio
import json
import threading
import uuid
from typing import Annotated

import pytest
from pydantic import create_model

import ilmek
from ilmek import (
    START,
    InMemoryCheckpointer,
    RecursionLimitError,
    Reduce,
    ResumeError,
    get_thread,
    graph,
    recover,
    resume,
    run,
)
from ilmek.storage.checkpointer import local_of
from tests.core.support import Boom, asks, cancel, fails, journal_of, status_of, writes
from tests.support.graphs import Gate, Log, one_node, side_by_side, until


def test_a_run_is_a_coroutine_that_makes_its_own_thread_id():
    first, second = (asyncio.run(run(one_node(writes("a")))) for _ in range(2))
    assert first.state == Log(log=["a"]) and first.thread_id != second.thread_id


def test_every_error_derives_from_ilmek_error():
    errors = [each for each in vars(ilmek).values() if isinstance(each, type) and issubclass(each, BaseException)]
    assert errors and all(issubclass(each, ilmek.IlmekError) for each in errors)


async def test_a_node_sees_its_run_and_its_input_is_already_committed(checkpointer):
    seen, deps, on = [], object(), {"thread_id": uuid.uuid4(), "checkpointer": checkpointer}

    async def node(state, ctx):
        thread = await get_thread(g, **on)
        seen.extend([ctx.thread_id, ctx.run_id, ctx.node, ctx.superstep, ctx.remaining_supersteps, ctx.deps])
        seen.extend([thread.status, thread.state.n, thread.next])

    g = one_node(node)
    assert await get_thread(g, **on) is None
    result = await run(g, {"n": 5}, **on, deps=deps)
    assert seen == [str(on["thread_id"]), result.run_id, "a", 0, 99, deps, "running", 5, ["a"]]
    assert (await get_thread(g, **on)).checkpoint_id == result.checkpoint_id


async def test_the_recursion_limit_counts_this_run_only(on):
    async def count(state):
        return {"n": state.n + 1}

    g = graph("g", Log).node("a", count).edge(START, "a").edge("a", "a", when=lambda state: state.n < 6).compile()
    with pytest.raises(RecursionLimitError):
        await run(g, **on, recursion_limit=3)
    assert (await get_thread(g, **on)).state.n == 3
    assert (await recover(g, **on, recursion_limit=3)).state.n == 6


async def test_a_thread_of_200_turns(on, make_checkpointer):
    g = one_node(writes("reply"))
    for turn in range(200):
        await run(g, {"log": [str(turn)]}, **on)
    thread = await get_thread(g, thread_id="t", checkpointer=make_checkpointer())
    assert thread.state.log == [text for turn in range(200) for text in (str(turn), "reply")]


async def test_the_first_failure_in_task_order_is_raised_itself_with_notes_and_is_stored(on):
    error, b_failed = Boom("first"), asyncio.Event()

    async def a(state):
        await b_failed.wait()
        raise error

    async def b(state):
        b_failed.set()
        raise KeyError("second")

    g = side_by_side(a=a, b=b)
    with pytest.raises(Boom) as caught:
        await run(g, **on)
    assert caught.value is error
    assert all(part in str(error.__notes__) for part in ('thread "t"', 'node "a"', 'node "b"', "second"))
    thread = await get_thread(g, **on)
    assert thread.status == "error" and "Boom: first" in thread.error


async def test_cancelling_keeps_a_step_that_has_returned_and_frees_the_thread(on, effects):
    async def charge() -> None:
        effects.append("charge")
        task.cancel()

    async def node(state, ctx):
        await ctx.step("charge", charge)
        await gate.wait()

    gate = Gate()
    task = asyncio.create_task(run(one_node(node), **on))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await status_of(on["checkpointer"]) == "aborted"
    gate.opened.set()
    assert (await recover(one_node(node), **on)).status == "done"
    assert effects == ["charge"]


async def test_a_sync_step_is_waited_for_and_recorded_however_often_the_run_is_cancelled(on, effects):
    release = threading.Event()

    def slow():
        effects.append("slow")
        release.wait(60)

    async def node(state, ctx):
        await ctx.step("slow", slow)
        await ctx.step("next", effects.do, "next")

    task = asyncio.create_task(run(one_node(node), **on))
    await until(lambda: effects)
    for _ in range(2):
        task.cancel()
        assert (await asyncio.wait([task], timeout=0.02))[1]
    release.set()
    await cancel(task)
    assert (await journal_of(on["checkpointer"]), effects) == ([("slow#0", "step")], ["slow"])


async def test_a_stream_has_every_event_in_order_with_no_gaps(on):
    async def talk(state, ctx):
        ctx.emit({"said": "hi"})
        return {"n": 1}

    g = graph("g", Log).node("a", talk).node("b", asks).edge(START, "a").edge("a", "b").compile()
    async with run(g, **on).stream() as stream:
        events = [event async for event in stream]
    assert " ".join(json.loads(event.model_dump_json())["type"] for event in events) == (
        "run_start superstep_start node_start custom node_end state checkpoint "
        "superstep_start node_start node_pause checkpoint interrupt run_end"
    )
    result = events[-1].result
    assert [(e.seq, e.ns, e.thread_id, e.run_id) for e in events] == [(n, (), "t", result.run_id) for n in range(1, 14)]
    assert (events[3].payload, events[4].update, events[-2].pending) == ({"said": "hi"}, {"n": 1}, result.pending)
    async with run(g, **on, discard="always").stream("custom", "node_end") as stream:
        assert [event.seq async for event in stream] == [4, 5]


async def test_events_are_live_and_leaving_early_cancels_the_run(on):
    async def node(state, ctx):
        ctx.emit("working")
        await Gate().wait()

    async with run(one_node(node), **on).stream("custom") as stream:
        assert (await anext(stream)).payload == "working"
    assert await status_of(on["checkpointer"]) == "aborted"


async def test_a_refusal_raises_on_entry_and_a_failure_after_run_end(on):
    g, types = one_node(lambda state: fails()()), []
    with pytest.raises(ResumeError):
        async with resume(g, True, **on).stream():
            pytest.fail("entered")
    with pytest.raises(Boom):
        async with run(g, **on).stream() as stream:
            async for event in stream:
                types.append(event.type)
    assert types[-2:] == ["node_error", "run_end"]


async def test_a_run_that_nobody_streams_builds_no_events(monkeypatch):
    built = []
    monkeypatch.setattr(ilmek.events.Custom, "model_construct", lambda **fields: built.append(fields))
    g = one_node(lambda state, ctx: ctx.emit("hi"))
    await run(g)
    assert built == []
    async with run(g).stream("custom") as stream:
        await anext(stream)
    assert len(built) == 1


async def test_reading_a_thread_runs_no_reducer(on, make_checkpointer):
    folds = []

    def add(current, incoming):
        folds.append(incoming)
        return current + incoming

    def build():
        return one_node(lambda state: {"n": 2}, create_model("Sum", n=(Annotated[int, Reduce(add)], 1)))

    await run(build(), **on)
    assert (await get_thread(build(), thread_id="t", checkpointer=make_checkpointer())).state.n == 3
    assert folds == [2]


async def test_cancelling_stops_every_task_and_keeps_those_that_finished(on, effects):
    gate, finished = Gate(), asyncio.Event()

    async def quick(state):
        return {"log": [await effects.do("quick")]}

    async def stubborn(state, ctx):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            finished.set()
            await ctx.step("after", effects.do, "after")

    g = side_by_side(a=quick, b=stubborn)
    async with run(g, **on).stream("node_end") as stream:
        assert (await anext(stream)).node == "a"
        await gate.reached.wait()
    assert finished.is_set()
    gate.opened.set()
    assert (await recover(g, **on)).state.log == effects == ["quick"]


async def test_a_node_that_awaits_something_cancelled_fails_and_does_not_cancel_its_caller(on):
    async def node(state):
        future = asyncio.Future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match="cancelled"):
        await run(one_node(node), **on)
    assert await status_of(on["checkpointer"]) == "error"


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"threadid": "t"}, "thread_id"),
        ({"thread_id": 7}, "int"),
        ({"thread_id": ""}, "empty"),
        ({"thread_id": "t" * 256}, "255"),
        ({"checkpointer": "sqlite:///threads.db"}, "SQLCheckpointer"),
        ({"discard": True}, "always"),
        ({"recursion_limit": 0}, "recursion_limit"),
        ({"wait": -1}, "wait"),
    ],
)
async def test_a_bad_option_is_named_and_stores_nothing(on, checkpointer, options, match):
    with pytest.raises(ilmek.IlmekError, match=match):
        await run(one_node(writes("a")), **on | options)
    assert await checkpointer.threads() == []


async def test_a_run_that_sees_its_own_release_before_the_reply_does_not_take_its_lease_for_lost():
    class SlowToReply(InMemoryCheckpointer):
        async def write_transition(self, transition):
            is_stored = await super().write_transition(transition)
            for lease in local_of(self).holders.values():
                seen.append(transition.thread.status)
                lease.see(transition.thread)
                await asyncio.sleep(0)
            return is_stored

        async def write_renewal(self, uid, lease):
            seen.append("renewal")
            return await super().write_renewal(uid, lease)

    seen = []
    assert (await run(one_node(writes("a")), checkpointer=SlowToReply())).status == "done"
    assert seen == ["done"]
