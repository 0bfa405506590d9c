"""An order with a saga, alone or in a subgraph, for `passes.serve`."""

from functools import partial

from ilmek import START, Stopped, graph, idempotency_key, resume, run
from tests.stopping.passes import converse
from tests.support.graphs import Log

UNDOS = {"reserve": "release", "charge": "refund", "ship": "recall"}


def effect(ctx, name):
    async def call() -> str:
        ctx.deps.note("began", name, idempotency_key())
        await ctx.deps.in_flight(name)
        ctx.deps.note("finished", name)
        return name

    return call


async def order(state, ctx):
    try:
        async with ctx.saga() as saga:
            for name, undo in UNDOS.items():
                if name == "ship":
                    await ctx.interrupt("Ship it?")
                await ctx.step(name, effect(ctx, name))
                saga.undo(undo, effect(ctx, undo))
    except Stopped:
        return {"log": [await ctx.step("apologise", effect(ctx, "apologise"))]}
    return {"log": ["ordered"]}


async def thank(state, ctx):
    return {"log": [await ctx.step("thank", effect(ctx, "thank"))]}


ORDER = graph("order", Log).node("order", order).node("thank", thank).edge(START, "order").edge("order", "thank")
ORDER = ORDER.compile()


async def account(state, ctx):
    try:
        async with ctx.saga() as saga:
            await ctx.step("open", effect(ctx, "open"))
            saga.undo("close", effect(ctx, "close"))
            return {"log": list((await ctx.call("order", ORDER)).log)}
    except Stopped:
        return {"log": ["cut short"]}


GRAPHS = {"saga": ORDER, "subgraph": graph("account", Log).node("account", account).edge(START, "account").compile()}


async def scenario(current, name):
    await converse(current, GRAPHS[name], run, partial(resume, answer=True), lambda call: call)
