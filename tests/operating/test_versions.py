import contextlib

import pytest
from pydantic import BaseModel

from ilmek import START, IncompatibleThreadError, Send, Worker, get_thread, graph, history, recover, resume, run
from tests.operating.refunds import VERSION_1, VERSION_3
from tests.operating.support import ask, at_version, count, on
from tests.support.graphs import Effects, Log, one_node


async def test_upgrades_chain_on_load_and_are_stored_with_the_next_commit(checkpointer):
    await run(VERSION_1, {"euros": 12}, **on(checkpointer))
    assert (await get_thread(VERSION_3, **on(checkpointer))).state.money == {"EUR": 1200}
    assert (await checkpointer.describe("t")).version == 1
    assert await checkpointer.stored_state("t") == {"euros": 12}
    assert (await resume(VERSION_3, True, **on(checkpointer))).status == "done"
    assert (await checkpointer.describe("t")).version == 3
    assert await checkpointer.stored_state("t") == {"money": {"EUR": 1200}, "approved": True}
    assert all(past.state.money == {"EUR": 1200} for past in await history(VERSION_3, **on(checkpointer)))


async def test_an_upgrade_forgets_unfolded_results_and_keeps_their_steps(checkpointer):
    effects = Effects()

    def build(version):
        async def charge(state, ctx):
            await ctx.step("charge", effects.do, "charge")
            return {"log": [f"written by {version}"]}

        builder = graph("g", Log, version=version, upgrades={1: dict} if version == 2 else None)
        return builder.node("charge", charge).node("ask", ask).edge(START, "charge").edge(START, "ask").compile()

    await run(build(1), **on(checkpointer))
    await resume(build(2), "yes", **on(checkpointer)).submit()
    assert (await recover(build(2), **on(checkpointer))).state.log == ["written by 2", "yes"]
    assert effects == ["charge"]


async def test_a_newer_thread_is_refused_and_left_untouched(checkpointer):
    await run(at_version(2, ask), **on(checkpointer))
    before, old = await checkpointer.describe("t"), at_version(1, ask)
    for call in (run, recover, get_thread, lambda g, **options: resume(g, "yes", **options)):
        with pytest.raises(IncompatibleThreadError, match="version 2"):
            await call(old, **on(checkpointer))
    assert await checkpointer.describe("t") == before


class Renamed(BaseModel):
    total: int


@pytest.mark.parametrize(
    ("upgrades", "message"),
    [
        ({}, "no upgrade from version 1"),
        ({1: lambda state: state["absent"]}, "raised KeyError"),
        ({1: lambda state: None}, "must return"),
        ({1: lambda state: {"total": "many"}}, "total"),
    ],
)
async def test_an_upgrade_that_does_not_work_loses_nothing(checkpointer, upgrades, message):
    await run(at_version(1, ask), **on(checkpointer))
    broken = graph("g", Renamed, version=2, upgrades=upgrades).node("a", count).edge(START, "a").compile()
    with pytest.raises(IncompatibleThreadError, match=message):
        await resume(broken, "yes", **on(checkpointer))
    assert (await resume(at_version(1, ask), "yes", **on(checkpointer))).state.log == ["yes"]


class Euros(BaseModel):
    euros: int = 0


class Cents(BaseModel):
    cents: int = 0


def sending(state, sent, **options):
    async def pay(amount: sent, ctx):
        await ctx.interrupt()
        ctx.deps.append(amount)

    return graph("g", state, **options).node("pay", pay).router(START, lambda _: Send("pay", {"euros": 5})).compile()


async def test_a_state_that_was_sent_is_upgraded_too(checkpointer):
    paid = []
    await run(sending(Euros, Euros), **on(checkpointer))
    new = sending(Cents, Cents, version=2, upgrades={1: lambda state: {"cents": state["euros"] * 100}})
    await resume(new, True, deps=paid, **on(checkpointer))
    assert paid == [Cents(cents=500)]


async def test_a_rename_in_another_sent_type_is_refused(checkpointer):
    await run(sending(Log, Euros), **on(checkpointer))
    with pytest.raises(IncompatibleThreadError, match=r'"euros".*rename'):
        await resume(sending(Log, Cents), True, **on(checkpointer))


async def test_an_old_worker_leaves_a_newer_subgraph_to_a_new_one_and_no_fallback_runs(checkpointer):
    effects = Effects()

    def parent(version):
        async def nap(state, ctx):
            await ctx.sleep("nap", 0)

        child = graph("child", Log, version=version).node("nap", nap).edge(START, "nap").compile()

        async def node(state, ctx):
            with contextlib.suppress(Exception):
                await ctx.call("child", child)
                return
            await ctx.step("fallback", effects.do, "fallback")

        return one_node(node)

    await run(parent(2), **on(checkpointer))
    old = Worker(parent(1), checkpointer)
    assert await old.advance("t") is None
    left = await checkpointer.describe("t")
    assert await old.advance("t") is None
    assert (await checkpointer.describe("t"), left.status) == (left, "queued")
    assert (await Worker(parent(2), checkpointer).advance("t")).status == "done"
    assert effects == []
