"""A refund service in three versions, for tests that run it in several processes."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from pydantic import BaseModel

from ilmek import START, graph
from ilmek_sql import transaction

# No unique key, so that a second row would show.
CREATE_TABLE = "CREATE TABLE refunds (thread_id TEXT, receipt TEXT)"
LEASE = 2


class Refund(BaseModel):
    kill_once: str | None = None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def book(session, thread_id, receipt, kill_once) -> None:
    await session.execute(sa.text("INSERT INTO refunds VALUES (:id, :receipt)"), {"id": thread_id, "receipt": receipt})
    if kill_once:
        with suppress(FileExistsError):
            Path(kill_once).touch(exist_ok=False)
            die()


async def refund(state, ctx):
    receipt = await ctx.step("receipt", lambda: os.urandom(8).hex())
    assert await ctx.interrupt(receipt, answer_type=bool)
    await ctx.sleep("cool off", 0.1)
    await transaction(ctx, "book", book, ctx.thread_id, receipt, state.kill_once)


REFUND = graph("refund", Refund).node("refund", refund).edge(START, "refund").compile()


class InEuros(BaseModel):
    euros: int


class InMoney(BaseModel):
    money: dict[str, int]
    approved: bool = False


async def approve(state, ctx):
    return {"approved": await ctx.interrupt(answer_type=bool)}


UPGRADES = {1: lambda state: {"cents": state["euros"] * 100}, 2: lambda state: {"money": {"EUR": state["cents"]}}}
VERSION_1 = graph("g", InEuros).node("a", approve).edge(START, "a").compile()
VERSION_3 = graph("g", InMoney, version=3, upgrades=UPGRADES).node("a", approve).edge(START, "a").compile()
