"""A graph whose "poison" threads kill their process each time, while their neighbours are at work."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

from ilmek import run
from tests.operating.refunds import die
from tests.support.graphs import one_node, until


class Lives(BaseModel):
    file: str  # gets a line each time a node begins
    neighbours: list[str] = []  # the first life ends only when these have begun
    invite: bool = False  # in its second life, queue one more poison thread


def lives(file):
    return Path(file).read_text().split()


async def node(state, ctx):
    with open(state.file, "a") as file:
        print(ctx.thread_id, file=file)
    life = lives(state.file).count(ctx.thread_id)
    if ctx.thread_id.startswith("poison"):
        await until(lambda: set(state.neighbours) <= set(lives(state.file)))
        await asyncio.sleep(0.15)  # lets a neighbour that was started with it claim its thread
        die()
    if life == 1:
        await asyncio.Event().wait()
    if state.invite and life == 2:
        await run(POISON, {"file": state.file}, thread_id="poison2", checkpointer=ctx.deps).submit()
    await asyncio.sleep(0.4)  # time enough for a poison thread beside it to strike


POISON = one_node(node, Lives, name="poison")
