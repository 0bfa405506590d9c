"""What a run stores of its events, and the cursors that lead into them."""

import asyncio
import math
import pickle

import pytest

from ilmek import (
    START,
    GraphError,
    LeaseLostError,
    StorageError,
    Worker,
    get_thread,
    graph,
    recover,
    resume,
    run,
)
from ilmek.runtime.thread.publishing import publisher
from ilmek.storage import StoredEvents
from ilmek.storage.streams import cursors
from ilmek_sql import transaction
from tests.streams.support import all_stored, assert_ordered, outline, publishing, saying, stored, take, text_of
from tests.support.clock import lapse
from tests.support.graphs import Gate, Log, one_node
from tests.support.released_backend import ReleasedBackend, Tables


async def streamed(call):
    async with call.stream() as events:
        return [event async for event in events]


async def test_stored_events_are_those_of_the_stream_without_state(on, checkpointer):
    async def inner(state, ctx):
        ctx.emit_token("deep")
        return {"log": ["secret state"]}

    async def ask(state, ctx):
        ctx.emit({"n": [1, None, 2**70]})
        ctx.emit_tool_call("c1", "look", {"q": "ı"})
        await ctx.step("look", lambda: ctx.emit_tool_result("c1", "found"))
        await ctx.call("sub", one_node(inner, name="inner"), {})
        return {"n": await ctx.interrupt({"amount": 5}, answer_type=int, timeout=60)}

    g = publishing(saying("first"), ask)
    live = await streamed(run(g, **on)) + await streamed(resume(g, 3, **on))
    events = await stored(checkpointer, count=2)
    assert_ordered(events)
    without = {"cursor", "seq", "update", "result"}
    live = [event for event in live if event.type != "state"]
    assert [(e.model_dump(exclude=without), e.ns) for e in events] == [
        (e.model_dump(exclude=without), e.ns) for e in live
    ]
    assert [e.update for e in events if e.type == "node_end"] == [None] * 3
    assert [e.result for e in events if e.type == "run_end"] == [None] * 2
    assert not any("secret state" in event.model_dump_json() for event in events)
    assert [e.result.cursor for e in live if e.type == "run_end"] == [e.cursor for e in events if e.type == "run_end"]


async def test_any_text_and_any_number_come_back(on, checkpointer):
    text = 'İ縫🧶 \0 \ud83d " \\ \\ud83d \n'

    def emit(state, ctx):
        ctx.emit_token(text)
        ctx.emit([text, math.inf])

    [live] = [event for event in await streamed(run(publishing(emit), **on)) if event.type == "custom"]
    token, custom, _ = await stored(checkpointer, "token", "custom", "run_end")
    assert (token.text, custom.payload) == (text, live.payload)


async def test_only_tokens_of_one_source_are_merged(on, checkpointer):
    async def talk(state, ctx):
        for text in "abc":
            ctx.emit_token(text)
        await ctx.step("model", lambda: [ctx.emit_token(text) for text in "de"] and None)
        ctx.emit_token("f")

    await run(publishing(talk), **on)
    tokens = await stored(checkpointer, "token", "run_end")
    assert [(event.step, event.text) for event in tokens[:1]] == [(None, "abc")]
    assert text_of(event for event in tokens[:-1] if event.step == "model#0") == "de"
    assert text_of(tokens) == "abcdef"


async def test_a_backlog_larger_than_a_write_is_stored_whole(on, checkpointer, monkeypatch):
    monkeypatch.setattr(publisher, "_ROW_SIZE", 100)
    monkeypatch.setattr(publisher, "_WRITE_SIZE", 2000)
    words = [f"{number} " for number in range(5000)]

    async def talk(state, ctx):
        for word in words:
            ctx.emit_token(word)

    await run(publishing(talk), **on)
    assert_ordered(events := await stored(checkpointer))
    assert text_of(events) == "".join(words)


async def test_publishing_counts_as_being_streamed(on):
    seen = []
    g = publishing(lambda state, ctx: seen.append(ctx.is_streamed))
    await run(g, **on)
    assert (await run(g)).cursor == 0
    assert seen == [True, False]


async def test_other_graphs_store_nothing(on, checkpointer):
    result = await run(one_node(saying("hello")), **on)
    assert result.cursor == (await get_thread(one_node(saying("hello")), **on)).cursor == 0
    assert not (await checkpointer.extension(StoredEvents).read_events("t", after=0, limit=9)).rows


async def test_steps_go_on_while_a_batch_is_stuck(on, checkpointer, monkeypatch):
    stuck, append = Gate(), publisher.append

    async def slowly(*arguments):
        await stuck.wait()
        return await append(*arguments)

    async def work(state, ctx):
        await stuck.reached.wait()
        for number in range(5):
            await ctx.step("say", ctx.emit_token, str(number))

    monkeypatch.setattr(publisher, "append", slowly)
    task = asyncio.create_task(run(publishing(work, saying("!")), **on))
    events = await stored(checkpointer)
    stuck.opened.set()
    assert (await task).cursor == events[-1].cursor
    assert text_of(events) == "01234!"
    assert await stored(checkpointer) == events


async def test_a_batch_that_fails_is_written_again(on, checkpointer, monkeypatch, caplog):
    gate, append, failures = Gate(), publisher.append, [StorageError("disk full")]

    async def failing(*arguments):
        if failures:
            raise failures.pop()
        return await append(*arguments)

    monkeypatch.setattr(publisher, "append", failing)
    monkeypatch.setattr(publisher, "_GAP_AFTER_FAILURE", 0.01)
    task = await gate.hold(run(publishing(saying("one", gate)), **on))
    assert text_of(await stored(checkpointer, until="token")) == "one"
    assert "disk full" in caplog.text
    gate.opened.set()
    await task


async def test_a_threads_cursor_leads_to_what_its_state_lacks(on, checkpointer):
    gate = Gate()
    g = publishing(saying("one"), saying("two", gate))
    gate.opened.set()
    first = await run(g, **on)
    gate.opened.clear(), gate.reached.clear()
    submitted = await run(g, {}, **on).submit()
    assert (await get_thread(g, **on)).cursor == submitted.cursor > first.cursor
    task = await gate.hold(recover(g, **on))
    thread = await get_thread(g, **on)
    gate.opened.set()
    result = await task
    assert thread.state.log == ["one", "two", "one"]
    assert text_of(await stored(checkpointer, after=thread.cursor)) == "two"
    whole = await stored(checkpointer, after=thread.start_cursor)
    assert whole == await stored(checkpointer, after=submitted.cursor) == await stored(checkpointer, after=first.cursor)
    assert (text_of(whole), whole[0].type) == ("onetwo", "run_start")
    thread = await get_thread(g, **on)
    assert thread.cursor == thread.start_cursor == result.cursor == whole[-1].cursor


async def test_a_cursor_errs_early_when_a_superstep_outgrows_its_span(on, checkpointer, monkeypatch):
    monkeypatch.setattr(cursors, "_SUPERSTEP_SPAN", 2)
    monkeypatch.setattr(cursors, "_MOST_SUPERSTEPS", 1)
    gate = Gate()
    g = publishing(saying("one"), saying("two"), saying("three", gate))
    task = await gate.hold(run(g, **on))
    thread = await get_thread(g, **on)
    gate.opened.set()
    await task
    assert_ordered(await stored(checkpointer))
    assert text_of(await stored(checkpointer, after=thread.cursor)).endswith("three")


async def test_a_takeover_stores_the_missing_end_and_keeps_the_cursors(on, checkpointer):
    gates = [Gate(), Gate()]
    dying, living = (publishing(saying("one"), saying("two", gate)) for gate in gates)
    task = await gates[0].hold(run(dying, **on))
    await stored(checkpointer, until="token", count=2)
    before = await get_thread(dying, **on)
    await lapse(checkpointer)
    takeover = await gates[1].hold(recover(living, **on))
    after = await get_thread(living, **on)
    assert (after.cursor, after.start_cursor) == (before.cursor, before.start_cursor)
    for gate in gates:
        gate.opened.set()
    await takeover
    with pytest.raises(LeaseLostError):
        await task
    assert_ordered(events := await stored(checkpointer, count=2))
    assert outline(events) == ["run_start", "stalled", "run_start", "done"]
    assert text_of(await stored(checkpointer, after=after.cursor, count=2)) == "twotwo"


async def test_a_worker_that_hands_a_run_on_keeps_the_cursors_until_new_input(on, checkpointer):
    gate = Gate()
    g = publishing(saying("one"), saying("two", gate))
    submitted = await run(g, **on).submit()
    task = await gate.hold(Worker(g, checkpointer).advance("t"))
    task.cancel()
    await asyncio.wait([task])
    thread = await get_thread(g, **on)
    assert (thread.status, thread.start_cursor) == ("queued", submitted.cursor)
    events = await stored(checkpointer, after=thread.cursor)
    assert (text_of(events), outline(events)) == ("two", ["queued"])
    again = await run(g, {}, discard="always", **on).submit()
    assert (await get_thread(g, **on)).start_cursor == again.cursor > events[-1].cursor


async def test_cancel_ends_the_run_that_it_cuts_off(on, checkpointer):
    gate = Gate()
    g = publishing(saying("one", gate))
    task = await gate.hold(run(g, **on))
    async with checkpointer.subscribe("t") as live:
        events = await take(live, "token")
        await checkpointer.cancel("t")
        events += await take(live)
    with pytest.raises(LeaseLostError):
        await task
    assert_ordered(events)
    assert outline(events) == ["run_start", "cancelled"]
    assert (await get_thread(g, **on)).cursor == events[-1].cursor


async def test_work_that_will_never_run_ends_with_an_empty_run(on, checkpointer):
    gate = Gate()
    g = publishing(saying("one", gate))
    await run(g, **on).submit()
    await checkpointer.cancel("t")
    task = await gate.hold(run(g, {}, **on))
    await stored(checkpointer, until="token")
    await lapse(checkpointer)
    assert (await Worker(g, checkpointer, max_crashes=1).advance("t")).status == "error"
    gate.opened.set()
    await asyncio.wait([task]), task.exception()
    assert_ordered(events := await stored(checkpointer, count=3))
    assert outline(events)[1::2] == ["cancelled", "stalled", "error"]


async def test_a_failure_an_abort_and_a_stop_each_end_their_run(on, checkpointer):
    gate = Gate()
    with pytest.raises(ZeroDivisionError):
        await run(publishing(lambda state: 1 / 0), **on)
    task = await gate.hold(recover(g := publishing(saying("one", gate)), **on))
    task.cancel()
    await asyncio.wait([task])
    await checkpointer.stop("t")
    gate.opened.set()
    await recover(g, **on)
    assert_ordered(events := await stored(checkpointer, count=3))
    assert outline(events)[1::2] == ["error", "aborted", "cancelled"]
    assert [event.type for event in events].count("node_error") == 1


async def test_code_that_no_longer_publishes_still_ends_the_run(on, checkpointer):
    gate = Gate()
    task = await gate.hold(run(publishing(saying("one", gate)), **on))
    await stored(checkpointer, until="token")
    await lapse(checkpointer)
    await recover(one_node(saying("two")), **on)
    gate.opened.set()
    await asyncio.wait([task]), task.exception()
    assert outline(await stored(checkpointer, count=2))[1::2] == ["stalled", "done"]


async def test_a_backend_without_stored_events_refuses_by_name():
    on = {"thread_id": "t", "checkpointer": (backend := ReleasedBackend(Tables()))}
    g = publishing(saying("one"))
    for call in (lambda: run(g, **on), lambda: run(g, **on).submit(), lambda: stored(backend)):
        with pytest.raises(StorageError, match="needs a checkpointer with stored events"):
            await call()
    assert await backend.describe("t") is None


async def test_a_transaction_may_emit(url, store, caplog):
    gate = Gate()

    async def book(state, ctx):
        async def insert(session) -> None:
            ctx.emit_token("booking")
            await asyncio.sleep(0.05)

        await stored(store, until="node_start")
        await asyncio.sleep(0.05)  # so that the next batch begins inside the transaction
        await transaction(ctx, "book", insert)
        await gate.wait()

    task = await gate.hold(run(publishing(book), thread_id="t", checkpointer=store))
    assert text_of(await stored(store, until="token")) == "booking"
    gate.opened.set()
    await task
    assert not caplog.text


async def test_results_and_events_pickle_under_their_released_names(on, checkpointer):
    result = await run(publishing(saying("one")), **on)
    [event] = await stored(checkpointer, "run_end")
    assert (type(result).__module__, type(event).__module__) == ("ilmek.results", "ilmek.events")
    assert pickle.loads(pickle.dumps([result, event])) == [result, event]


def test_publish_is_a_bool():
    with pytest.raises(GraphError, match="True or False"):
        graph("g", Log, publish="yes").node("a", saying("")).edge(START, "a")


@pytest.mark.parametrize("rest", ["paused", "asleep", "stopped"])
async def test_readers_are_told_when_a_thread_at_rest_is_cancelled(on, checkpointer, rest):
    async def wait(state, ctx):
        await (ctx.sleep("later", 100) if rest == "asleep" else ctx.interrupt("Pay?"))

    waiting = await run(publishing(wait), **on)
    if rest == "stopped":
        await checkpointer.stop("t")
    for _ in range(2):
        await checkpointer.cancel("t")
    events = await all_stored(checkpointer)
    assert_ordered(events)
    assert outline(event for event in events if event.cursor > waiting.cursor) == ["run_start", "cancelled"]
