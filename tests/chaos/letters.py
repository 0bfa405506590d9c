"""Threads that get signals and second messages from one process, and hand each signal to a child."""

import asyncio
import contextlib
import random

from ilmek import START, StorageError, get_thread, graph, run
from tests.chaos.steps import step
from tests.support.graphs import Log

MESSAGES = 3


async def stamp(state, ctx):
    await step(ctx, "stamp")


STAMP = graph("stamp", Log).node("stamp", stamp).edge(START, "stamp").compile()


async def read(state, ctx):
    _, letter = await ctx.first({"letter": ctx.receive("letter"), "never": ctx.receive("never")})
    child = await ctx.spawn("stamp", STAMP, {"log": [ctx.thread_id, letter]})
    return {"log": [(await ctx.join("stamped", STAMP, child)).log[1]]}


LETTERS = graph("letters", Log).node("read", read).edge(START, "read").compile()


def has_letters(order):
    return order.endswith(("1", "6"))


async def write_letters(order, checkpointer, ledger):
    """It ends early if this process dies. Each message has its letter stored first, so that none waits for ever."""
    thread = order.replace("order", "letters")
    on = {"thread_id": thread, "checkpointer": checkpointer, "if_busy": "enqueue"}
    with contextlib.suppress(StorageError):
        for number in range(MESSAGES):
            await checkpointer.deliver(thread, "letter", f"letter {number}", request_id=str(number))
            await run(LETTERS, {"log": [f"message {number}"]}, request_id=str(number), **on).submit()
            ledger.note("posted", thread, number=number)
            await asyncio.sleep(random.uniform(0, 0.2))


async def are_read(checkpointer):
    return all(each.status == "done" for each in await checkpointer.threads(graph=LETTERS.name, limit=100_000))


async def audit_letters(audit, notes, checkpointer):
    logs = {}
    for info in await checkpointer.threads(graph=LETTERS.name, limit=100_000):
        logs[info.thread_id] = (
            await get_thread(LETTERS, thread_id=info.thread_id, checkpointer=checkpointer)
        ).state.log
    in_order = [f"{kind} {number}" for number in range(MESSAGES) for kind in ("message", "letter")]
    wrong = [(thread, log) for thread, log in logs.items() if len(log) % 2 or log != in_order[: len(log)]]
    posted = [(note["thread"], note["number"]) for note in notes if note["kind"] == "posted"]
    lost = [(thread, number) for thread, number in posted if f"letter {number}" not in logs.get(thread, ())]
    read, children = (
        sum(len(log) // 2 for log in logs.values()),
        await checkpointer.threads(graph=STAMP.name, limit=100_000),
    )
    audit.figures["letters read"] = read
    audit.violations["signals or messages lost, doubled or disordered"] = wrong + lost
    audit.violations["children lost or doubled"] = [len(children) - read] * (len(children) != read)
