"""What the processes of `test_processes.py` run."""

import asyncio
import random
import time
from typing import Annotated

from procrastinate import App, PsycopgConnector
from pydantic import BaseModel

from ilmek import END, START, Append, Worker, graph, idempotency_key, run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.procrastinate import Fleet
from tests.chaos.ledger import Ledger
from tests.support.graphs import Log, one_node

LEASE = 2


class Tally(BaseModel):
    expected: int
    got: Annotated[list[tuple[int, int]], Append] = []


async def take(state, ctx):
    """Each way of taking has its turn."""
    way, signal = ctx.superstep % 3, tuple[int, int]
    if way == 0:
        return {"got": [await ctx.receive("n", value_type=signal)]}
    if way == 1:
        branches = {"n": ctx.receive("n", value_type=signal), "never": ctx.receive("never")}
        return {"got": [(await ctx.first(branches))[1]]}
    return {"got": await ctx.drain("n", value_type=signal)}


TALLY = (
    graph("tally", Tally)
    .node("take", take)
    .edge(START, "take")
    .router("take", lambda state: END if len(state.got) >= state.expected else "take")
    .compile()
)


async def send(url, sender, threads, rounds):
    """One round, and then the others when told."""

    async def to(share, numbers):
        for number in numbers:
            for thread in share:
                assert await checkpointer.deliver(f"tally-{thread}", "n", (sender, number))

    async with SQLCheckpointer(url) as checkpointer:
        order = random.Random(sender).sample(range(threads), threads)
        await asyncio.gather(*(to(order[start::4], [0]) for start in range(4)))
        print("sent", flush=True)
        await asyncio.to_thread(input)
        await asyncio.gather(*(to(order[start::4], range(1, rounds)) for start in range(4)))


async def reply(state, ctx):
    async def write(message: str) -> str:
        ctx.deps.note("reply", ctx.thread_id, message=message, key=idempotency_key())
        while message == "hold" and not ctx.deps.may_go_on():
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.01)
        return f"re {message}"

    return {"log": [await ctx.step("reply", write, state.log[-1])]}


CHAT = one_node(reply, name="chat")


async def enqueue(url, sender, count, ledger_path):
    async with SQLCheckpointer(url) as checkpointer:
        for number in range(count):
            message, sent_at = f"{sender}-{number}", time.monotonic()
            await run(CHAT, {"log": [message]}, thread_id="t", checkpointer=checkpointer, if_busy="enqueue").submit()
            Ledger(ledger_path).note("accepted", "t", message=message, sent_at=sent_at, at=time.monotonic())


async def square(state, ctx):
    """Half of them wait, so that they end while their parent sleeps."""
    if state.n % 2:
        await ctx.receive("go")
    await ctx.step("work", asyncio.sleep, state.n % 6 / 100)
    return {"n": state.n**2}


CHILD = one_node(square, name="child")


async def add_up(state, ctx):
    children = []
    try:
        for n in range(state.n):
            children.append(await ctx.spawn("child", CHILD, {"n": n}))
        ends = await asyncio.gather(*(ctx.join("end", CHILD, child) for child in children))
    finally:
        ctx.deps.note("pass", ctx.thread_id, spawns=len(children))
    return {"log": [str(end.n) for end in ends]}


PARENT = one_node(add_up, Log, name="parent")


class World(Ledger):
    def may_go_on(self):
        return any(note["kind"] == "go on" for note in self.news())


async def work(url, ledger_path, jobs_url=None):
    graphs, world = [TALLY, CHAT, CHILD, PARENT], World(ledger_path)
    async with SQLCheckpointer(url, lease=LEASE) as checkpointer:
        if jobs_url is None:
            print("ready", flush=True)
            await Worker(graphs, checkpointer, world, poll=0.1, max_crashes=1000).serve()
        async with App(connector=PsycopgConnector(conninfo=jobs_url, min_size=1, max_size=4)).open_async() as app:
            Fleet(app, graphs, checkpointer, world, sweep=1, max_crashes=1000)
            print("ready", flush=True)
            await app.run_worker_async(concurrency=10, install_signal_handlers=False)
