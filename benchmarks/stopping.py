"""How long a stop takes from the call in one process to `Stopped` in the node of another."""

import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from pydantic import BaseModel

from benchmarks.harness import database, in_new_process, print_table
from benchmarks.workloads import check
from ilmek import START, Context, Stopped, graph, run
from ilmek_sql import SQLCheckpointer
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.postgres import PostgresServer

STOPS = 25
LONGEST_REPLY = 1.5  # seconds; a stop comes at a random time of it, since a poll slows down as a run stays quiet


class Empty(BaseModel):
    pass


async def reply(state: Empty, ctx: Context[Connection]) -> None:
    async def speak() -> None:
        ctx.deps.send("speaking")
        await asyncio.Event().wait()

    try:
        await ctx.step("speak", speak, stoppable=True)
    except Stopped:
        ctx.deps.send(time.monotonic())  # one clock for all the processes of a machine


CHAT = graph("chat", Empty).node("reply", reply).edge(START, "reply").compile()


def serve(url: str, pipe: Connection) -> None:
    async def chats() -> None:
        async with SQLCheckpointer(url) as store:
            for number in range(STOPS):
                check((await run(CHAT, thread_id=str(number), checkpointer=store, deps=pipe)).status, "cancelled")

    asyncio.run(chats())


async def stop_each(url: str) -> list[float]:
    context, chance, milliseconds = multiprocessing.get_context("spawn"), random.Random(1), []
    ours, theirs = context.Pipe()
    async with SQLCheckpointer(url) as store:
        await store.threads()
        (server := context.Process(target=serve, args=(url, theirs))).start()
        theirs.close()
        for number in range(STOPS):
            check(await asyncio.to_thread(ours.recv), "speaking")
            await asyncio.sleep(chance.uniform(0, LONGEST_REPLY))
            called = time.monotonic()
            await store.stop(str(number))
            milliseconds.append((await asyncio.to_thread(ours.recv) - called) * 1000)
        server.join()
    return milliseconds


def report(server: PostgresServer, backends: Sequence[str]) -> None:
    names = [name for name in backends if name != "memory"]
    rows: list[list[Any]] = []
    for name in names + ["pgbouncer"] * ("postgres" in names and find_pgbouncer() is not None):
        with ExitStack() as stack:
            url = stack.enter_context(database(server, "sqlite" if name == "sqlite" else "postgres"))
            times = in_new_process(stop_each, stack.enter_context(pgbouncer(url)) if name == "pgbouncer" else url)
        rows.append([name, f"{statistics.median(times):.1f}", f"{max(times):.1f}"])
    print_table([f"ms from `stop` to `Stopped` in another process, {STOPS} times", "median", "most"], rows)
