"""`deliver`, `ctx.receive` and `ctx.drain` in straight-line code."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

import ilmek
from ilmek import END, START, InMemoryCheckpointer, graph, recover, resume, resume_keyed, run
from ilmek.runtime.diagnosis import replay_problems
from ilmek.storage import Mailboxes
from tests.mail.support import due, in_mailbox, status
from tests.mail.tap import mail_tap
from tests.support.graphs import Gate, Log, one_node, side_by_side, until
from tests.support.released_backend import ReleasedBackend, Tables


async def receive_one(state, ctx):
    return {"log": [await ctx.receive("n")]}


async def receive_two(state, ctx):
    return {"log": [await ctx.receive("n"), await ctx.receive("n")]}


class Payment(BaseModel):
    amount: Decimal
    at: datetime


async def test_signals_from_before_the_thread_are_taken_oldest_first(build, on, checkpointer):
    for name, value in [("n", "1"), ("other", "x"), ("n", "2"), ("n", "3")]:
        assert await checkpointer.deliver("t", name, value) is True
    assert await checkpointer.describe("t") is None
    assert (await run(build(receive_two), **on)).state.log == ["1", "2"]
    assert await in_mailbox(checkpointer) == ["x", "3"]
    entries = [(each.key, each.value) for each in await checkpointer.journal("t") if each.kind == "signal"]
    assert entries == [("signal:n#0", "1"), ("signal:n#1", "2")]


async def test_only_an_awaited_signal_makes_a_thread_due(build, on, checkpointer):
    g = build(receive_two)
    result = await run(g, **on)
    assert (result.status, result.pending) == ("sleeping", [])
    await checkpointer.deliver("t", "other", "x")
    for value, outcome in [("1", "sleeping"), ("2", "done")]:
        assert await due(checkpointer) == []
        assert (await recover(g, **on)).status == "sleeping"
        await checkpointer.deliver("t", "n", value)
        assert await due(checkpointer) == ["t"]
        assert (result := await recover(g, **on)).status == outcome
    assert result.state.log == ["1", "2"]


async def test_a_request_id_counts_once_and_apart_from_those_of_runs(on, checkpointer):
    g = one_node(receive_one)
    await run(g, request_id="r", **on)
    assert await checkpointer.deliver("t", "n", "1", request_id="r")
    await recover(g, **on)
    await checkpointer.prune()
    assert await checkpointer.deliver("t", "n", "2", request_id="r") is False
    assert await checkpointer.deliver("t", "n", "3", request_id="s")
    assert (await run(g, request_id="s", **on)).state.log == ["1", "3"]


async def test_the_journal_says_who_sent_a_signal(on, checkpointer):
    async def node(state, ctx):
        await ctx.receive("n"), await ctx.receive("n"), await ctx.drain("n")

    await run(g := one_node(node), **on)
    for by in ("bank", None, ilmek.Actor("shop"), "shop"):
        await checkpointer.deliver("t", "n", 1, by=by)
    await recover(g, **on)
    assert [entry.by for entry in await checkpointer.journal("t")] == ["bank", None, "shop"]


async def test_a_timeout_goes_by_when_the_signal_was_stored(build, on, checkpointer, clock):
    async def node(state, ctx):
        try:
            return {"log": [await ctx.receive("n", timeout=60)]}
        except ilmek.InterruptTimeout:
            return {"log": ["none"]}

    g = build(node)
    await run(g, **on)
    await checkpointer.deliver("t", "n", "in time")
    clock.advance(61)
    assert (await recover(g, **on)).state.log == ["in time"]
    await run(g, **on)
    clock.advance(61)
    await checkpointer.deliver("t", "n", "late")
    assert (await recover(g, **on)).state.log == ["in time", "none"]
    assert await in_mailbox(checkpointer) == ["late"]


@pytest.mark.parametrize("waits_first", [False, True])
async def test_a_value_that_does_not_fit_is_set_aside(build, on, checkpointer, caplog, waits_first):
    payment = Payment(amount=Decimal("19.990"), at=datetime(2030, 1, 1, tzinfo=UTC))

    async def node(state, ctx):
        assert await ctx.receive("n", value_type=Payment) == payment
        assert await ctx.drain("n", value_type=Payment) == [payment]

    g = build(node)
    if waits_first:
        await run(g, **on)
        await checkpointer.deliver("t", "n", "secret")
        assert (await recover(g, **on)).status == "sleeping"
        assert await due(checkpointer) == []
    else:
        await checkpointer.deliver("t", "n", "secret")
    for value in (1, payment, 2, payment.model_dump(mode="json")):
        await checkpointer.deliver("t", "n", value)
    assert (await (recover if waits_first else run)(g, **on)).status == "done"
    assert await in_mailbox(checkpointer) == []
    assert await in_mailbox(checkpointer, set_aside=True) == ["secret", "1", "2"]
    assert caplog.text.count("is set aside") == 3 and "secret" not in caplog.text


async def test_a_drain_is_recorded_even_when_empty(build, on, checkpointer):
    async def node(state, ctx):
        first = await ctx.drain("n")
        await ctx.interrupt()
        return {"log": [repr(first), *await ctx.drain("n")]}

    await run(g := build(node), **on)
    values = [str(number) for number in range(130)]
    for value in values:
        await checkpointer.deliver("t", "n", value)
    assert await due(checkpointer) == []
    assert (await resume(g, True, **on)).state.log == ["[]", *values]
    assert await in_mailbox(checkpointer) == []


async def test_a_failed_node_replays_its_signal_and_a_dropped_one_has_spent_it(on, checkpointer, caplog):
    seen = []

    async def node(state, ctx):
        seen.append(await ctx.receive("n"))
        raise ConnectionError

    g = one_node(node)
    for value in "12":
        await checkpointer.deliver("t", "n", value)
    for call in (run(g, **on), recover(g, **on), run(g, discard="failed", **on)):
        with pytest.raises(ConnectionError):
            await call
    await checkpointer.cancel("t")
    assert seen == ["1", "1", "2"] and await in_mailbox(checkpointer) == []
    assert caplog.text.count('stay spent: "signal:n#0"') == 2


async def test_a_signal_that_no_node_was_given_outlasts_a_cancel(on, checkpointer):
    async def node(state, ctx):
        await asyncio.gather(ctx.receive("n"), ctx.interrupt())

    await run(g := one_node(node), **on)
    await checkpointer.deliver("t", "n", "1")
    await resume(g, True, **on).submit()
    await checkpointer.cancel("t")
    assert await in_mailbox(checkpointer) == ["1"]
    assert "signal" not in {entry.kind for entry in await checkpointer.journal("t")}


async def test_other_writes_leave_a_thread_due_for_its_mail(on, checkpointer):
    async def ask(state, ctx):
        await ctx.interrupt()

    g = side_by_side(a=ask, b=ask, c=receive_one)
    first, _ = (await run(g, **on)).pending
    await checkpointer.deliver("t", "n", "1")
    await resume_keyed(g, {first.token: True}, **on)
    assert await due(checkpointer) == ["t"]
    assert (await recover(g, **on)).status == "interrupted"
    assert (await in_mailbox(checkpointer), await due(checkpointer)) == ([], [])


async def test_a_signal_that_is_no_longer_awaited_leaves_nothing_due(on, checkpointer):
    async def node(state, ctx):
        await ctx.first({"signal": ctx.receive("n"), "answer": ctx.interrupt()})
        await ctx.interrupt()

    await run(g := one_node(node), **on)
    [pause] = (await resume(g, True, **on)).pending
    await checkpointer.deliver("t", "n", "1")
    assert (await recover(g, **on)).pending == [pause]
    assert (await in_mailbox(checkpointer), await due(checkpointer)) == (["1"], [])


async def test_tasks_that_wait_for_one_name_each_get_their_own(on, checkpointer):
    await run(g := side_by_side(a=receive_one, b=receive_one, c=receive_one), **on)
    for values in ("1", "234"):
        for value in values:
            await checkpointer.deliver("t", "n", value)
        result = await recover(g, **on)
    assert sorted(result.state.log) == ["1", "2", "3"] and await in_mailbox(checkpointer) == ["4"]


@pytest.mark.parametrize("moment", ["before write_watch", "after write_watch", "after read_signals"])
async def test_a_signal_that_races_with_a_halt_is_noticed(moment):
    checkpointer = InMemoryCheckpointer()
    mailboxes, (when, method) = checkpointer.extension(Mailboxes), moment.split()
    real, calls = getattr(mailboxes, method), []

    async def racing(*args):
        calls.append(method)
        is_last = len(calls) == (2 if method == "read_signals" else 1)
        if is_last and when == "before":
            await checkpointer.deliver("t", "n", "1")
        result = await real(*args)
        if is_last and when == "after":
            await checkpointer.deliver("t", "n", "1")
        return result

    setattr(mailboxes, method, racing)
    assert (await run(one_node(receive_one), thread_id="t", checkpointer=checkpointer)).state.log == ["1"]


async def test_a_backlog_does_not_use_up_the_recursion_limit(on, checkpointer):
    builder = graph("g", Log).node("a", receive_one).edge(START, "a")
    g = builder.router("a", lambda state: END if len(state.log) == 12 else "a", ["a", END]).compile()
    for number in range(12):
        await checkpointer.deliver("t", "n", str(number))
    assert (await run(g, recursion_limit=3, **on)).status == "done"


async def test_a_timeout_of_the_nodes_own_loses_no_signal(on, checkpointer):
    async def node(state, ctx):
        got = []
        for _ in range(6):
            try:
                async with asyncio.timeout(0.0004 * len(got)):
                    got.append(await ctx.receive("n"))
            except TimeoutError:
                got += await ctx.drain("none") or [await ctx.receive("n")]
        await ctx.interrupt()
        return {"log": got}

    for value in "1234567":
        await checkpointer.deliver("t", "n", value)
    await run(g := one_node(node), **on)
    assert (await resume(g, True, **on)).state.log == list("123456")
    assert await in_mailbox(checkpointer) == ["7"]


async def test_a_stop_ends_the_wait_and_takes_nothing(build, on, checkpointer):
    async def node(state, ctx):
        with pytest.raises(ilmek.Stopped):
            await ctx.receive("n")
        return {"log": await ctx.drain("other")}

    await run(g := build(node), **on)
    await checkpointer.deliver("t", "other", "x")
    await checkpointer.stop("t")
    await checkpointer.deliver("t", "n", "1")
    assert (await recover(g, **on)).status == "cancelled"
    assert await in_mailbox(checkpointer) == ["1"]


async def test_a_fork_keeps_the_signals_before_it_and_waits_for_its_own(on, checkpointer):
    await checkpointer.deliver("t", "n", "1")
    asleep = await run(g := one_node(receive_two), **on)
    await checkpointer.deliver("t", "n", "2")
    await recover(g, **on)
    assert (await recover(g, checkpoint_id=asleep.checkpoint_id, **on)).status == "sleeping"
    await checkpointer.deliver("t", "n", "3")
    assert await due(checkpointer) == ["t"]
    assert (await recover(g, **on)).state.log == ["1", "3"]


async def test_a_fork_that_is_only_answered_watches_for_mail_and_keeps_its_other_pause(on, checkpointer):
    async def ask(state, ctx):
        return {"log": [await ctx.interrupt()]}

    paused = await run(g := side_by_side(a=ask, b=ask, c=receive_one), **on)
    await checkpointer.cancel("t")
    forked = await resume_keyed(g, {"a:interrupt#0": "yes"}, checkpoint_id=paused.checkpoint_id, **on)
    result = await ilmek.Worker(g, checkpointer).advance("t")
    assert (result.pending, result.state.log, await due(checkpointer)) == (forked.pending, [], [])
    await checkpointer.deliver("t", "n", "1")
    assert await due(checkpointer) == ["t"]


async def test_a_worker_continues_a_thread_for_each_signal(on, checkpointer):
    await run(g := one_node(receive_two), **on)
    serving = asyncio.create_task(ilmek.Worker(g, checkpointer).serve())
    await checkpointer.deliver("t", "n", "1")
    await checkpointer.deliver("t", "n", "2")

    async def is_done():
        return await status(checkpointer) == "done"

    await until(is_done)
    serving.cancel()
    await asyncio.wait([serving])


async def test_a_signal_reaches_its_task_while_a_sibling_runs(on, checkpointer):
    gate = Gate()

    async def opens(state, ctx):
        await ctx.receive("n")
        gate.opened.set()

    running = await gate.hold(run(side_by_side(a=gate.node, b=opens), **on))
    await asyncio.sleep(0.05)
    await checkpointer.deliver("t", "n", None)
    assert (await asyncio.wait_for(running, 30)).status == "done"


async def test_a_dry_replay_takes_nothing_and_finds_a_type_that_no_longer_fits(on, checkpointer):
    async def stricter(state, ctx):
        await ctx.receive("n", value_type=int)

    await checkpointer.deliver("t", "n", "one")
    await run(g := one_node(receive_two), **on)
    await checkpointer.deliver("t", "n", "two")
    assert await replay_problems(g, deps=None, **on) == []
    [problem] = await replay_problems(one_node(stricter), deps=None, **on)
    assert "It was taken earlier" in problem and await in_mailbox(checkpointer) == ["two"]


async def test_mail_goes_with_its_thread_or_when_none_came(checkpointer, clock):
    for thread_id in ("asleep", "deleted", "old", "unwanted"):
        await checkpointer.deliver(thread_id, "other", thread_id)
    for thread_id in ("asleep", "deleted"):
        await run(one_node(receive_one), thread_id=thread_id, checkpointer=checkpointer)
    clock.advance(100)
    await checkpointer.deliver("old", "other", "recent")
    await checkpointer.delete_thread("deleted")
    await checkpointer.delete_thread("unwanted")
    await checkpointer.expire(50, dry_run=True)
    assert await in_mailbox(checkpointer, "old") == ["old", "recent"]
    await checkpointer.expire(50)
    left = [await in_mailbox(checkpointer, each) for each in ("asleep", "deleted", "old", "unwanted")]
    assert left == [["asleep"], [], ["recent"], []]


@pytest.mark.parametrize(
    "backend", ["memory", *(pytest.param(name, marks=pytest.mark.long) for name in ("sqlite", "postgres"))]
)
async def test_a_mailbox_holds_ten_thousand(checkpointer):
    async def node(state, ctx):
        return {"n": len(await ctx.drain("n"))}

    async def send(numbers):
        for number in numbers:
            await checkpointer.deliver("t", "n", number)

    await asyncio.gather(*(send(range(start, 10_000, 20)) for start in range(20)))
    with pytest.raises(ilmek.LimitError, match="10,000 signals"):
        await checkpointer.deliver("t", "other", 0)
    assert (await run(one_node(node), thread_id="t", checkpointer=checkpointer)).state.n == 10_000
    assert await checkpointer.deliver("t", "n", 0)


async def test_a_drain_past_the_size_limit_takes_nothing():
    async def node(state, ctx):
        with pytest.raises(ilmek.LimitError, match="64 MiB"):
            await ctx.drain("n")
        return {"n": len(await ctx.receive("n"))}

    checkpointer = InMemoryCheckpointer()
    for size in (2**25, 2**25 + 1):
        await checkpointer.deliver("t", "n", "x" * size)
    assert (await run(one_node(node), thread_id="t", checkpointer=checkpointer)).state.n == 2**25


async def test_what_cannot_work_is_refused_by_name():
    async def forgets_await(state, ctx):
        return {"n": 1} if ctx.receive("n") else {}

    checkpointer, old = InMemoryCheckpointer(), ReleasedBackend(Tables())
    with pytest.raises(ilmek.SerializationError, match='signal "n"'):
        await checkpointer.deliver("t", "n", object())
    with pytest.raises(ilmek.LimitError, match="name is empty"):
        await checkpointer.deliver("t", "", 1)
    with pytest.raises(ilmek.GraphError, match="no checkpointer"):
        await run(one_node(receive_one))
    with pytest.raises(ilmek.GraphError, match="did not await"):
        await run(one_node(forgets_await), checkpointer=checkpointer)
    for call in (old.deliver("t", "n", 1), run(one_node(receive_one), checkpointer=old)):
        with pytest.raises(ilmek.StorageError, match="with mailboxes"):
            await call


async def test_expire_spares_a_finished_thread_while_a_newer_signal_waits(on, checkpointer, clock):
    await run(one_node(lambda state: None), **on)
    clock.advance(100)
    await checkpointer.deliver("t", "n", "for its next run")
    assert (await checkpointer.expire(50), await in_mailbox(checkpointer)) == (0, ["for its next run"])
    clock.advance(100)
    assert (await checkpointer.expire(50), await in_mailbox(checkpointer)) == (1, [])


@pytest.mark.parametrize("age", [0, 50])
@pytest.mark.parametrize("has_old_mail", [False, True])
async def test_a_signal_that_comes_just_as_its_thread_expires_is_kept(on, checkpointer, clock, age, has_old_mail):
    async def deliver_at_the_last_moment(side, method):
        if (side, method) == ("before", "drop_thread"):
            assert await checkpointer.deliver("t", "n", "just in time")

    await run(one_node(lambda state: None), **on)
    if has_old_mail:
        await checkpointer.deliver("t", "n", "old")
    clock.advance(100)
    assert await mail_tap(checkpointer, deliver_at_the_last_moment).expire(age) == 1
    assert (await run(one_node(receive_one), **on)).state.log == ["just in time"]
    assert await in_mailbox(checkpointer) == []


async def test_a_signal_that_a_stopped_task_had_taken_is_logged(build, on, checkpointer, caplog):
    await checkpointer.deliver("t", "n", "paid")
    await run(g := build(receive_two), **on)
    await checkpointer.stop("t")
    assert (await recover(g, **on)).state.log == []
    assert caplog.text.count('a stop dropped work that had taken signals, which stay spent: "signal:n#0"') == 1


async def test_bytes_in_a_model_come_back_the_same_or_are_refused(on, checkpointer):
    class Scan(BaseModel):
        image: bytes

    class Encoded(Scan, val_json_bytes="base64", ser_json_bytes="base64"):
        pass

    got = []

    async def node(state, ctx):
        got.extend([await ctx.receive("n", value_type=each) for each in (Scan, Encoded, bytes)])

    with pytest.raises(ilmek.SerializationError, match="not UTF-8"):
        await checkpointer.deliver("t", "n", Scan(image=b"\xff"))
    for value in (sent := [Scan(image=b"text"), Encoded(image=b"\xff"), b"\xff"]):
        await checkpointer.deliver("t", "n", value)
    await run(one_node(node), **on)
    assert got == sent
