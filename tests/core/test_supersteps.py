"""Building graphs, routing, and what a superstep folds and keeps."""

import asyncio
import threading

import pytest

from ilmek import END, START, GraphError, InvalidUpdateError, get_thread, graph, recover, resume, run
from tests.core.support import Boom, asks, fails, writes
from tests.support.graphs import Log, side_by_side


def nodes(names):
    builder = graph("g", Log)
    for name in names:
        builder.node(name, writes(name))
    return builder


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: nodes("aa"), "already"),
        (lambda: nodes([START]), "reserved"),
        (lambda: nodes([END]), "reserved"),
        *[(lambda mark=mark: nodes([f"a{mark}b"]), "contains") for mark in ":#/"],
        (lambda: nodes(["agent"]).edge(START, "agnet"), 'did you mean "agent"'),
        (lambda: nodes("a").edge(START, "a").edge("b", END), "unknown"),
        (lambda: nodes("a").router(START, lambda state: "a", ["b"]), "unknown"),
        (lambda: nodes("a").edge("a", END), "nothing leaves START"),
    ],
)
def test_a_mistake_is_refused_when_the_graph_is_built(build, match):
    with pytest.raises(GraphError, match=match):
        build().compile()


async def test_a_compiled_graph_does_not_change():
    builder = nodes("ab").edge(START, "a")
    g = builder.compile()
    builder.edge("a", "b")
    with pytest.raises(AttributeError):
        g.name = "other"
    assert (await run(g)).state.log == ["a"]


async def test_a_sync_node_runs_in_a_worker_thread_with_or_without_a_context(on):
    loop_thread = threading.get_ident()
    g = side_by_side(
        a=lambda state: {"log": [str(threading.get_ident() == loop_thread)]}, b=lambda _, ctx: {"log": ctx.node}
    )
    assert (await run(g, **on)).state.log == ["False", "b"]


async def test_updates_fold_in_declared_order_and_tasks_do_not_see_each_other(on):
    finished = {name: asyncio.Event() for name in "zma"}

    def after(other, n):
        async def node(state, ctx):
            if other:
                await finished[other].wait()
            finished[ctx.node].set()
            return {"log": [f"{ctx.node} saw {len(state.log)}"], "n": n}

        return node

    builder = graph("g", Log).node("z", after("m", 1)).node("m", after("a", 2)).node("a", after(None, 3))
    g = builder.edge(START, "a").edge(START, "m").edge(START, "z").compile()
    assert (await run(g, **on)).state == Log(log=["z saw 0", "m saw 0", "a saw 0"], n=3)


async def test_guards_and_routers_see_the_folded_state_and_a_node_reached_twice_runs_once(on):
    builder = nodes("abcde").edge(START, "a").edge(START, "b").edge("a", "c", when=lambda state: "b" in state.log)
    builder.edge("a", "e", when=lambda state: not state.log)
    g = builder.router("b", lambda state: ["d", "c", END] if "a" in state.log else END).compile()
    result = await run(g, **on)
    assert (result.status, result.state.log) == ("done", list("abcd"))


@pytest.mark.parametrize(("route", "targets"), [("nowhere", None), (None, None), (START, None), ("b", ["a"])])
async def test_a_bad_route_is_a_graph_error_and_its_superstep_is_not_committed(on, route, targets):
    g = nodes("ab").edge(START, "a").router("a", lambda state: route, targets).compile()
    with pytest.raises(GraphError, match='router after "a"'):
        await run(g, **on)
    thread = await get_thread(g, **on)
    assert (thread.status, thread.state.log, thread.next) == ("error", [], ["a"])


async def test_beside_a_pause_and_a_failure_a_sibling_finishes_once_and_nothing_is_folded(on, effects):
    fail = fails()

    async def slow(state):
        await asyncio.sleep(0.02)
        return {"log": [await effects.do("slow")]}

    g = side_by_side(a=asks, b=lambda state: fail(), c=slow)
    with pytest.raises(Boom):
        await run(g, **on)
    thread = await get_thread(g, **on)
    assert (thread.state.log, thread.next, effects) == ([], ["a", "b"], ["slow"])
    assert (await recover(g, **on)).state.log == []
    assert (await resume(g, 1, **on)).state.log == ["a=1", "slow"]
    assert effects == ["slow"]


async def test_when_a_router_fails_results_are_forgotten_and_steps_are_not(on, effects):
    def build(text, router):
        async def node(state, ctx):
            await ctx.step("work", effects.do, "work")
            return {"log": [text]}

        builder = graph("g", Log).node("a", asks).node("b", node).edge(START, "a").edge(START, "b")
        return builder.router("b", router).compile()

    broken = build("old", lambda state: 1 / 0)
    await run(broken, **on)
    with pytest.raises(ZeroDivisionError):
        await resume(broken, 1, **on)
    assert (await recover(build("new", lambda state: END), **on)).state.log == ["a=1", "new"]
    assert effects == ["work"]


async def test_a_bad_update_commits_no_sibling_and_recover_works_once_it_is_fixed(on):
    g = side_by_side(a=writes("a"), b=lambda state: {"n": "many"})
    with pytest.raises(InvalidUpdateError, match='"b"'):
        await run(g, **on)
    assert (await get_thread(g, **on)).state == Log()
    assert (await recover(side_by_side(a=writes("a"), b=writes("b")), **on)).state.log == ["a", "b"]
