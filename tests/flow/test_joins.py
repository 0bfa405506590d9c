import pytest

from ilmek import END, START, Command, Send, get_thread, graph, recover, resume, run, update_state
from tests.flow.helpers import Flaky, says
from tests.support.graphs import Log


def uneven(*, defer=True, second=None):
    """Branches of length 1 and 2 that meet. The long one is skipped when `n` is 1, and the short one when it is 2."""
    builder = graph("g", Log).node("join", says("join"), defer=defer).node("short", says("short"))
    builder.node("first", says("first")).node("second", second or says("second"))
    builder.edge(START, "short", lambda state: state.n != 2).edge(START, "first", lambda state: state.n != 1)
    return builder.edge("short", "join").edge("first", "second").edge("second", "join").compile()


@pytest.mark.parametrize(("n", "before"), [(0, ["short", "first", "second"]), (1, ["short"]), (2, ["first", "second"])])
async def test_branches_of_unequal_length_join_once_even_if_a_guard_skips_one(on, n, before):
    assert (await run(uneven(), {"n": n}, **on)).state.log == [*before, "join"]


async def test_without_defer_the_node_runs_once_for_each_arrival():
    assert (await run(uneven(defer=False))).state.log == ["short", "first", "join", "second", "join"]


async def test_a_deferred_node_waits_through_a_failure_an_edit_and_a_pause(on):
    flaky = Flaky(1)

    async def second(state, ctx):
        await flaky.do()
        return {"log": await ctx.interrupt()}

    g = uneven(second=second)
    with pytest.raises(ConnectionError):
        await run(g, **on)
    await update_state(g, {"log": "edit"}, **on)
    assert (await recover(g, **on)).status == "interrupted"
    assert (await get_thread(g, **on)).next == ["join", "second"]
    assert (await resume(g, "answer", **on)).state.log == ["short", "first", "edit", "answer", "join"]


async def test_discarding_drops_the_deferred_task_too(on):
    async def second(state, ctx):
        await ctx.interrupt()

    g = uneven(second=second)
    await run(g, **on)
    assert (await run(g, {"n": 1}, discard="always", **on)).state.log == ["short", "first", "short", "join"]


async def test_deferred_sends_from_several_supersteps_keep_their_order_and_numbers(on):
    async def collect(word: str, ctx):
        if word == "two":
            await ctx.interrupt()
        return {"log": word}

    async def second(state, ctx):
        await ctx.interrupt()
        return Command(goto=[Send("collect", "two"), Send("collect", "three")])

    builder = graph("g", Log).node("collect", collect, defer=True).node("second", second).node("after", says("after"))
    builder.router(START, lambda state: [Send("collect", "one"), "second"]).edge("collect", "after")
    g = builder.compile()
    await run(g, **on)
    assert [pause.id for pause in (await resume(g, None, **on)).pending] == ["collect#1:interrupt#0"]
    assert (await resume(g, None, **on)).state.log == ["one", "two", "three", "after"]


async def test_deferred_nodes_run_together_once_only_they_are_left(on):
    def seen(state):
        return {"log": f"saw {len(state.log)}"}

    builder = graph("g", Log).node("x", seen, defer=True).node("y", seen, defer=True).node("a", says("a"))
    g = builder.router(START, lambda state: ["x", "y", "a"]).compile()
    assert (await run(g, **on)).state.log == ["a", "saw 1", "saw 1"]


async def test_a_join_in_a_loop_runs_once_for_each_round(on):
    builder = graph("g", Log).node("a", says("a")).node("b", says("b"))
    builder.node("join", lambda state: {"log": "join", "n": state.n + 1}, defer=True)
    builder.router(START, lambda state: ["a", "join"]).edge("a", "b").edge("b", "join")
    builder.router("join", lambda state: ["a", "join"] if state.n < 2 else END)
    assert (await run(builder.compile(), **on)).state.log == ["a", "b", "join"] * 2
