import pytest
from pydantic import BaseModel

from ilmek import START, IncompatibleThreadError, get_thread, graph, history, recover, resume, run
from tests.operating.refunds import VERSION_1, VERSION_3
from tests.operating.support import ask, at_version, count, on
from tests.support.graphs import Effects, Log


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
