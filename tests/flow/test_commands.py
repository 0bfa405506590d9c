import pytest

from ilmek import (
    END,
    START,
    Command,
    GraphError,
    InvalidUpdateError,
    Send,
    Update,
    get_thread,
    graph,
    recover,
    resume,
    run,
)
from tests.flow.helpers import says
from tests.support.graphs import Log


def steered(fn):
    builder = graph("g", Log).node("a", fn).node("edge", says("edge")).node("b", says("b"))
    return builder.node("echo", lambda word: {"log": word}).edge(START, "a").edge("a", "edge")


@pytest.mark.parametrize(
    ("goto", "then"),
    [
        (None, ["edge"]),
        ([], []),
        (END, []),
        ("b", ["b"]),
        (["b", END, "edge", "b"], ["edge", "b"]),
        (Send("echo", "x"), ["x"]),
        ((Send("echo", "y"), "b", Send("echo", "x")), ["b", "y", "x"]),
    ],
)
@pytest.mark.parametrize("sibling_pauses", [False, True])
async def test_goto_replaces_the_edges_and_is_kept_while_a_sibling_waits(on, goto, then, sibling_pauses):
    entered = []

    async def a(state):
        entered.append("a")
        return Command(update=Update(Log, log=["a"]), goto=goto)

    async def sibling(state, ctx):
        if sibling_pauses:
            await ctx.interrupt()

    g = steered(a).node("sibling", sibling).edge(START, "sibling").compile()
    result = await run(g, **on)
    if sibling_pauses:
        result = await resume(g, None, **on)
    assert (result.status, result.state.log, entered) == ("done", ["a", *then], ["a"])


async def test_goto_holds_for_one_superstep_and_the_nodes_routers_are_not_called(on):
    routed = []

    def a(state):
        return Command({"n": state.n + 1}, "a" if state.n < 2 else None)

    g = steered(a).router("a", lambda state: routed.append(state.n) or END).compile()
    assert (await run(g, **on)).state == Log(n=3, log=["edge"])
    assert routed == [3]


async def test_sends_of_several_nodes_fold_in_the_order_of_their_senders(on):
    async def late(state, ctx):
        await ctx.interrupt()
        return Command(goto=Send("echo", "from a"))

    g = steered(late).node("z", lambda state: Command(goto=Send("echo", "from z"))).edge(START, "z").compile()
    await run(g, **on)
    assert (await resume(g, None, **on)).state.log == ["from a", "from z"]


@pytest.mark.parametrize(("goto", "message"), [("edeg", 'did you mean "edge"'), ("END", "ilmek.END"), (3, "int")])
async def test_a_bad_goto_commits_nothing_and_can_be_mended(on, effects, goto, message):
    async def a(state, ctx):
        return Command({"log": await ctx.step("do", effects.do, "a")}, ctx.deps)

    g = steered(a).compile()
    with pytest.raises(GraphError, match=message):
        await run(g, deps=goto, **on)
    assert (await get_thread(g, **on)).state.log == []
    assert (await recover(g, deps="b", **on)).state.log == ["a", "b"]
    assert effects == ["a"]


async def test_a_commands_update_is_validated():
    with pytest.raises(InvalidUpdateError, match='node "a" wrote unknown channel "lgo"'):
        await run(steered(lambda state: Command({"lgo": "x"}, "b")).compile())
