"""Small graphs and waits that many tests share."""

import asyncio
import inspect
import time
from typing import Annotated

from pydantic import BaseModel

from ilmek import START, Append, graph


class Log(BaseModel):
    log: Annotated[list[str], Append] = []
    n: int = 0


def one_node(fn, state=Log, *, name="g", **node_options):
    """A graph whose only node, "a", is `fn`."""
    return graph(name, state).node("a", fn, **node_options).edge(START, "a").compile()


def side_by_side(state=Log, /, **nodes):
    """A graph whose nodes all run in its first superstep."""
    builder = graph("g", state)
    for name, fn in nodes.items():
        builder.node(name, fn).edge(START, name)
    return builder.compile()


class Effects(list):
    """Remembers each effect that really happened: `await ctx.step("charge", effects.do, "charge")`."""

    async def do(self, name: str) -> str:
        self.append(name)
        return name


async def until(condition, timeout=30.0):
    """Poll a sync or async function until it gives something true, and give that."""
    give_up = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up, "the condition never held"
        await asyncio.sleep(0.01)
