"""The application that the command is pointed at."""

import asyncio
import logging
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

from ilmek import END, START, Append, graph


class Order(BaseModel):
    note: str = ""
    answers: Annotated[list[Any], Append] = []


def single(name, fn, state=Order, **options):
    return graph(name, state, **options).node(fn.__name__, fn).edge(START, fn.__name__).edge(fn.__name__, END).compile()


async def approve(state, ctx):
    await ctx.step("quote", lambda: f"quote {state.note}")
    return {"answers": [await ctx.interrupt({"note": state.note}, answer_type=bool, timeout=3 * 86_400)]}


async def ask(state, ctx):
    return {"answers": [await ctx.interrupt(state.note)]}


async def ask_two(state, ctx):
    return {"answers": await asyncio.gather(ctx.interrupt(key="legal"), ctx.interrupt(key="finance"))}


async def ship(state, ctx):
    print("shipping")
    logging.getLogger("shop").warning("shipping %s", state.note)
    if state.note and ctx.deps is None:
        raise ValueError(state.note)
    return {"answers": [ctx.deps.carrier]}


async def hold(state, ctx):
    """Waits in a step until the file that the note names exists."""

    async def wait_for_file() -> None:
        print("holding", file=sys.stderr, flush=True)
        while not Path(state.note).exists():
            await asyncio.sleep(0.01)

    await ctx.step("hold", wait_for_file)


async def finish(state):
    return {"answers": ["finished"]}


approval = single("approval", approve)
question = single("question", ask)
pair = single("pair", ask_two)
shipping = single("shipping", ship)
holding = single("holding", hold)
instant = single("instant", finish)
graphs = [approval, question, pair, shipping, holding, instant]
by_name = {f"key {number}": each for number, each in enumerate(graphs)}


class Renamed(BaseModel):
    remark: str = ""
    answers: Annotated[list[Any], Append] = []


renamed_field = single("approval", approve, Renamed)
renamed_node = single("approval", ask)
upgraded = single("approval", approve, Renamed, version=2, upgrades={1: lambda old: {"remark": old["note"]}})
twice = [approval, upgraded]
unbuilt = graph("unbuilt", Order)
empty = []


class Clients:
    carrier = "post"


clients = Clients()
lifecycle = []


async def connect():
    return Clients()


@asynccontextmanager
async def opened():
    lifecycle.append("opened")
    yield Clients()
    lifecycle.append("closed")


async def undecorated():
    yield Clients()


def unreachable():
    raise ConnectionError("no route to the carrier")
