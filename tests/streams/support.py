"""Publishing graphs, and ways to read what they stored."""

import asyncio
from itertools import pairwise

from ilmek import START, graph
from tests.support.graphs import Log


def publishing(*nodes, **options):
    """The nodes, "a", "b" and so on, one after another."""
    builder, names = graph("g", Log, publish=True), "abcdefgh"[: len(nodes)]
    for name, fn in zip(names, nodes, strict=True):
        builder.node(name, fn, **options)
    for source, target in pairwise([START, *names]):
        builder.edge(source, target)
    return builder.compile()


def saying(text, gate=None):
    async def node(state, ctx):
        ctx.emit_token(text)
        if gate is not None:
            await gate.wait()
        return {"log": [text]}

    return node


async def take(events, until="run_end", count=1):
    """Up to and including the `count`th event of this type."""
    taken = []
    async with asyncio.timeout(60):
        while count:
            taken.append(await anext(events))
            count -= taken[-1].type == until
    return taken


async def stored(checkpointer, *types, after=0, until="run_end", count=1, thread_id="t"):
    async with checkpointer.subscribe(thread_id, *types, after=after) as events:
        return await take(events, until, count)


def text_of(events):
    return "".join(event.text for event in events if event.type == "token")


def outline(events):
    return [event.status if event.type == "run_end" else event.type for event in events if event.type[:4] == "run_"]


def assert_ordered(events):
    """Cursors grow, and each run's events lie between its one start, unless a crash lost that, and its one end."""
    assert all(earlier.cursor < later.cursor for earlier, later in pairwise(events))
    for earlier, later in pairwise(events):
        assert (earlier.run_id != later.run_id) == (earlier.type == "run_end"), (earlier, later)
        assert earlier.seq < later.seq if earlier.run_id == later.run_id else later.type in ("run_start", "run_end")
