"""Threads that use all of the stored format.

`python -m tests.formats.threads` writes the file of the latest revision. Run it again whenever that format changes
before its release, and then add the revision to RELEASED, whose files never change.
"""

import asyncio
import contextlib
import json
import sqlite3
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from ilmek import (
    START,
    Append,
    Command,
    Limit,
    Merge,
    Retry,
    Schedule,
    Send,
    Stopped,
    Worker,
    graph,
    idempotency_key,
    recover,
    resume,
    resume_keyed,
    run,
)
from ilmek.storage import StoredEvents, Ticks
from ilmek_sql import SQLCheckpointer
from ilmek_sql.schema import REVISIONS
from tests.people.payments import FOUR_EYES, ONE
from tests.support.clock import movable_clock
from tests.support.graphs import until

RELEASED = ("0001",)
FILLED_BY_MIGRATIONS = ("ilmek_alembic_version", "ilmek_revisions")


class Order(BaseModel):
    plan: str = "chat"
    log: Annotated[list[str], Append] = []
    prices: Annotated[dict[int, Decimal], Merge] = {}


@dataclass
class World:
    is_up: bool
    effects: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    stop: object = None

    async def do(self, name: str) -> str:
        self.effects.append(name)
        return name

    async def decline(self) -> None:
        self.effects.append("decline")
        raise PermissionError(13, "declined")

    async def refund(self) -> None:
        self.effects.append("refund")
        if not self.is_up:
            raise ConnectionError("down")

    async def pay(self) -> None:
        self.keys.append(idempotency_key())
        if not self.is_up:
            raise ConnectionError("down")


async def chat(state):
    return {"log": ["çay\0"], "prices": {len(state.log): Decimal("1.50")}}


async def sign(state, ctx):
    return {"log": [await ctx.step("draft", ctx.deps.do, "draft"), await ctx.interrupt("Sign?")]}


async def item(number: int, ctx):
    done = await ctx.step("pick", ctx.deps.do, f"pick {number}")
    if number == 0:
        ctx.deps.effects.append("finished 0")
        return Command({"log": [done]}, goto="chat")
    if number == 1:
        try:
            await ctx.step("charge", ctx.deps.decline)
        except PermissionError as error:
            done = f"{error.strerror} {await ctx.interrupt('How many?', answer_type=int)}"
    else:
        done = "+".join((await ctx.call("contract/a", CHILD)).log)
    return {"log": [done]}


async def nap(state, ctx):
    await ctx.sleep("nap", 0)
    return {"log": ["woke"]}


async def pay(state, ctx):
    await ctx.step("reserve", ctx.deps.do, "reserve")
    await ctx.step("pay", ctx.deps.pay)
    return {"log": ["paid"]}


CHILD = graph("contract", Order).node("sign", sign).edge(START, "sign").compile()
ORDERS = (
    graph("orders", Order)
    .node("chat", chat)
    .node("item", item)
    .node("nap", nap)
    .node("pay", pay)
    .router(START, lambda state: [Send("item", n) for n in range(3)] if state.plan == "items" else state.plan)
    .compile()
)


async def payout(state, ctx):
    """It stores each kind of entry that came with format 0002, and sleeps between two attempts at an undo."""
    world = ctx.deps
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ctx.step("primary", asyncio.sleep, 600), 0.05)
    score = asyncio.ensure_future(ctx.step("score", asyncio.sleep, 600))
    await asyncio.wait([score], timeout=0.05)
    branches = {"approved": ctx.interrupt("Pay?"), "late": ctx.sleep("deadline", 3600), "scored": score}
    winner, answer = await ctx.first(branches)
    try:
        async with ctx.saga() as saga:
            saga.undo("release", world.do, "release")
            saga.undo("refund", world.refund, retry=Retry(2, delay=60, max_delay=60))
            await ctx.step("charge", world.decline)
    except PermissionError as error:
        return {"log": [winner, answer, error.strerror]}


PAYOUTS = graph("payouts", Order).node("payout", payout).edge(START, "payout").compile()


async def write_payout(checkpointer):
    on = {"thread_id": "undoing", "checkpointer": checkpointer, "deps": World(is_up=False)}
    running = asyncio.ensure_future(run(PAYOUTS, **on))
    [pause] = await until(lambda: checkpointer.pending(graph="payouts"))
    await resume_keyed(PAYOUTS, {pause.token: "yes"}, **on)
    assert (await running).status == "sleeping"


async def write_approval(checkpointer):
    """Labels, tags, a signed call and answer, and an open pause with assignees."""
    on = {"thread_id": "half approved", "checkpointer": checkpointer}
    await run(FOUR_EYES, by="clerk", labels={"tenant": "acme"}, **on)
    await resume(FOUR_EYES, True, by=ONE, **on)


async def talk(state, ctx):
    ctx.emit_token("çay\0")
    ctx.emit({"n": 1})
    await ctx.interrupt("More?")


TALKS = graph("talks", Order, publish=True).node("talk", talk).edge(START, "talk").compile()


async def write_events(checkpointer):
    """A floor, a run's events, and the mark of work that is queued."""
    on = {"thread_id": "published", "checkpointer": checkpointer}
    first = await run(TALKS, **on)
    uid = (await checkpointer.read_thread("published")).thread.uid
    await checkpointer.extension(StoredEvents).drop_events(uid, through=first.cursor, limit=100)
    await run(TALKS, {}, discard="always", **on)
    await resume(TALKS, True, **on).submit()


async def trip(state, ctx):
    """It is stopped while a step is in flight, and its undo fails."""
    world = ctx.deps

    async def book() -> None:
        await world.stop(ctx.thread_id)
        await asyncio.sleep(0.05)

    async def talk() -> None:
        ctx.emit_token("Booking y")
        await asyncio.sleep(600)

    try:
        async with ctx.saga() as saga:
            saga.undo("refund", world.refund)
            await asyncio.gather(ctx.step("talk", talk, stoppable=True), ctx.step("book", book))
    except Stopped as stop:
        return {"log": [stop.text]}


TRIPS = graph("trips", Order).node("trip", trip).edge(START, "trip").compile()


async def write_stopped(checkpointer):
    world = World(is_up=False, stop=checkpointer.stop)
    with contextlib.suppress(ConnectionError):
        await run(TRIPS, thread_id="stopped", checkpointer=checkpointer, deps=world)
    await checkpointer.stop("stopped")


def report(state):
    return {"log": ["reported"]}


_LIMITS = [Limit(rate=1, period=timedelta(days=36_500), per="tenant"), Limit(concurrency=5)]
REPORTS = graph("reports", Order, limits=_LIMITS).node("report", report).edge(START, "report").compile()
YEARLY = Schedule(REPORTS, "@yearly", tz="Europe/Istanbul", input={"plan": "yearly"})


async def write_queue(checkpointer):
    """A tenant that has used up its rate, threads in lanes, and a schedule."""
    turns = {
        "ran": ("acme", {}),
        "over": ("acme", {}),
        "plain": ("b", {}),
        "urgent": ("b", {"priority": 1, "delay": 1}),
    }
    for thread_id, (tenant, turn) in turns.items():
        await run(REPORTS, thread_id=thread_id, checkpointer=checkpointer, labels={"tenant": tenant}).submit(**turn)
    await Worker(REPORTS, checkpointer).advance("ran")
    await checkpointer.extension(Ticks).write_schedule(YEARLY._name)


async def post(state, ctx):
    """It stores each kind of entry for mail, and sleeps with a signal held and a child under way."""
    if state.plan == "chat":
        return {"log": ["replied"]}
    log = [await ctx.receive("scan", value_type=str), *await ctx.drain("note")]
    parcels = [await ctx.spawn("parcel", PARCELS, {"log": [name]}) for name in ("small", "large")]
    async with ctx.race({"small": ctx.join("parcel", PARCELS, parcels[0])}) as race:
        log += (await anext(race))[1].log
        race.add("paid", ctx.receive("paid"))
        log += (await ctx.join("parcel", PARCELS, parcels[1])).log
        log.append((await anext(race))[1])
    return {"log": log}


PARCELS = graph("parcels", Order).node("chat", chat).edge(START, "chat").compile()
POST = graph("post", Order).node("post", post).edge(START, "post").compile()


async def write_mail(checkpointer):
    on = {"thread_id": "mail", "checkpointer": checkpointer}
    for name, value in [("scan", 0), ("scan", "scanned"), ("note", "çay\0"), ("paid", "paid")]:
        await checkpointer.deliver("mail", name, value, request_id=str(value).strip("\0"), by="carrier")
    await run(POST, {"plan": "post"}, **on)
    small, _ = await checkpointer.threads(graph="parcels")
    await recover(PARCELS, thread_id=small.thread_id, checkpointer=checkpointer)
    await recover(POST, **on)
    await run(POST, {"plan": "chat", "log": ["thanks"]}, if_busy="enqueue", **on)
    await checkpointer.deliver("early", "scan", "scanned")


async def write(path):
    world = World(is_up=False)
    async with SQLCheckpointer(f"sqlite:///{path}") as checkpointer:
        options = {"checkpointer": checkpointer, "deps": world}
        for _ in range(2):
            await run(ORDERS, {"log": ["hi"]}, thread_id="done", **options)
        await run(ORDERS, {"plan": "items"}, thread_id="paused", **options)
        await resume_keyed(ORDERS, {"item#1:interrupt#0": 3}, thread_id="paused", **options)
        await run(ORDERS, {"plan": "nap"}, thread_id="sleeping", **options)
        await run(ORDERS, request_id="request-1", **options).submit()
        with contextlib.suppress(ConnectionError):
            await run(ORDERS, {"plan": "pay"}, thread_id="failed", **options)
        await write_payout(checkpointer)
        await write_stopped(checkpointer)
        [pause] = await checkpointer.pending()
        await write_approval(checkpointer)
        await write_events(checkpointer)
        await write_queue(checkpointer)
        await write_mail(checkpointer)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        names = [name for [name] in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        tables = {name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")] for name in names}
    tables = {name: rows for name, rows in tables.items() if rows and name not in FILLED_BY_MIGRATIONS}
    return {"token": pause.token, "idempotency_key": world.keys[0], "tables": tables}


if __name__ == "__main__":
    if REVISIONS[-1] in RELEASED:
        raise SystemExit(f"format {REVISIONS[-1]} is released; add a revision for the new one")
    with tempfile.TemporaryDirectory() as directory, movable_clock() as clock:
        clock.advance(-3600)  # so that every timer is due
        stored = asyncio.run(write(Path(directory) / "threads.db"))
    with Path(__file__).with_name(f"{REVISIONS[-1]}.json").open("w") as file:
        # Stored tracebacks name their files by the path of this checkout.
        print(json.dumps(stored, indent=1).replace(f"{Path(__file__).parents[2]}/", ""), file=file)
