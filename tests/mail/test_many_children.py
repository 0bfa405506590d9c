"""What a parent of many costs, by counts, when its children end far apart."""

import asyncio
import random

import pytest

from ilmek import ChildError, InMemoryCheckpointer, Worker, recover, run
from ilmek.runtime.thread.mail import children as reading
from tests.mail.support import due, status
from tests.mail.test_children import CHILD
from tests.replay.support import Shop
from tests.support.clock import lapse, movable_clock
from tests.support.graphs import one_node


async def spawn_all(state, ctx):
    return [await ctx.spawn("child", CHILD, {"n": n}) for n in range(state.n)]


async def gathered(state, ctx):
    return await asyncio.gather(*(ctx.join("end", CHILD, child) for child in await spawn_all(state, ctx)))


async def in_a_loop(state, ctx):
    return [await ctx.join("end", CHILD, child) for child in await spawn_all(state, ctx)]


async def in_branches(state, ctx):
    async def branch(n):
        return await ctx.join(f"end {n}", CHILD, await ctx.spawn(f"child {n}", CHILD, {"n": n}))

    return await asyncio.gather(*map(branch, range(state.n)))


class Family:
    """Only a worker continues the parent, and only when it is due."""

    def __init__(self, checkpointer, clock, join_all):
        self.checkpointer, self.clock, self.passes, self.runs = checkpointer, clock, 0, 0

        async def node(state, ctx):
            self.passes += 1
            return {"log": [str(end.n) for end in await join_all(state, ctx)]}

        self.graph = one_node(node)

    async def begin(self, size):
        await run(self.graph, {"n": size}, thread_id="t", checkpointer=self.checkpointer)
        ids = [info.thread_id for info in await self.checkpointer.threads(graph="child", limit=size)]
        inputs = {each: (await self.checkpointer.stored_state(each))["n"] for each in ids}
        return sorted(ids, key=inputs.get)

    async def wait(self, seconds):
        self.clock.advance(seconds)
        while await due(self.checkpointer):
            self.runs += 1
            await Worker(self.graph, self.checkpointer).advance("t")

    async def end(self, *children, apart=0):
        for child in children:
            await self.wait(apart)
            await recover(CHILD, thread_id=child, checkpointer=self.checkpointer)
            await self.wait(0)

    async def live(self, size, order, apart):
        children = await self.begin(size)
        orders = {"in order": children, "backwards": children[::-1], "mixed": random.Random(1).sample(children, size)}
        await self.end(*orders[order], apart=apart)
        assert await status(self.checkpointer) == "done"  # the last child does not wait
        assert (await self.checkpointer.stored_state("t"))["log"] == [str(2 * n) for n in range(size)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("join_all", "order"),
    [(gathered, "mixed"), (in_branches, "in order"), *((in_a_loop, each) for each in ("in order", "backwards"))],
)
async def test_a_thousand_children_ten_seconds_apart_cost_their_parent_a_few_passes(join_all, order, monkeypatch):
    rows_read, is_child = [], reading.is_child
    monkeypatch.setattr(reading, "is_child", lambda *rows: rows_read.append(None) or is_child(*rows))
    with movable_clock() as clock:
        await (family := Family(InMemoryCheckpointer(), clock, join_all)).live(1000, order, 10)
    print(f"{family.passes} passes, {family.runs} runs, {len(rows_read)} rows")
    assert family.passes <= 20 and family.runs <= 80 and len(rows_read) <= 150 * 1000


@pytest.mark.parametrize(
    ("join_all", "order"), [(gathered, "in order"), (in_a_loop, "in order"), (in_a_loop, "backwards")]
)
async def test_a_parent_is_neither_replayed_nor_woken_for_each_child(checkpointer, clock, join_all, order):
    await (family := Family(checkpointer, clock, join_all)).live(100, order, 6)
    assert family.passes <= 12 and family.runs <= 45


@pytest.fixture
def family(checkpointer, clock):
    return lambda join_all: Family(checkpointer, clock, join_all)


async def test_a_parent_that_acts_on_each_child_stays_prompt(family):
    acts = []

    async def act_on_each(state, ctx):
        async def branch(child):
            await ctx.join(child, CHILD, child)
            await ctx.step(f"act {child}", acts.append, child)

        await asyncio.gather(*map(branch, await spawn_all(state, ctx)))

    children = await (family := family(act_on_each)).begin(40)
    for number, child in enumerate(children[:12]):
        await family.end(child, apart=3600)
        await family.wait(5 if number < 9 else 0)  # after nine, few joins are open
        assert acts == children[: number + 1]


async def test_a_rare_act_waits_at_most_a_second_for_each_child(family):
    acts = []

    async def act_on_one(state, ctx):
        for child in await spawn_all(state, ctx):
            if (await ctx.join("end", CHILD, child)).n == 6:
                await ctx.step("act", acts.append, child)

    children = await (family := family(act_on_one)).begin(40)
    await family.end(*children[:4], apart=86_400)
    assert acts == []
    await family.wait(40)
    assert acts == [children[3]]


@pytest.mark.parametrize("news", ["failure", "another wait"])
async def test_a_long_delay_holds_back_no_failure_and_stands_beside_no_other_wait(family, checkpointer, news):
    async def beside_a_timer(state, ctx):
        await asyncio.gather(gathered(state, ctx), ctx.sleep("timer", 10**6))

    children = await (family := family(gathered if news == "failure" else beside_a_timer)).begin(40)
    await family.end(*children[:3], apart=3600)
    passes = family.passes
    await family.wait(5)
    assert family.passes == passes + (news == "another wait")
    if news == "failure":
        with pytest.raises(ConnectionError):
            await recover(CHILD, thread_id=children[7], checkpointer=checkpointer, deps=Shop(broken=["work 7"]))
        await family.wait(0)
        assert ChildError.__name__ in (await checkpointer.describe("t")).error


@pytest.mark.parametrize("event", ["crash", "stop"])
async def test_a_crash_or_a_stop_while_children_are_put_off_loses_nothing(family, checkpointer, event):
    children = await (family := family(gathered)).begin(40)
    await family.end(*children[:3], apart=3600)
    if event == "stop":
        await checkpointer.stop("t")
        await family.wait(0)
        assert await status(checkpointer) == "cancelled"
    else:
        family.clock.advance(40)
        await Worker(family.graph, checkpointer)._runner.claimer.claim([family.graph], 1)
        await lapse(checkpointer)
    await family.end(*children[3:])
    assert [info.status for info in await checkpointer.threads(graph="child")] == ["done"] * 40
    assert event == "stop" or (await checkpointer.stored_state("t"))["log"] == [str(2 * n) for n in range(40)]
