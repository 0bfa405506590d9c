"""What the other processes of the streaming tests run."""

import asyncio
import contextlib

from ilmek import StorageError, Worker, run
from ilmek_sql import SQLCheckpointer
from tests.streams.support import publishing

WORDS = [f"{number} " for number in range(40)]
FLOOD = 20_000


async def speak(ctx) -> str:
    for word in WORDS:
        ctx.emit_token(word)
        await asyncio.sleep(0.005)
    return "".join(WORDS)


async def reply(state, ctx):
    return {"log": [await ctx.step("model", speak, ctx)]}


async def flood(state, ctx):
    for _ in range(FLOOD):
        ctx.emit_token("x" * 1000)
        await asyncio.sleep(0)


CHAT, FLOODING = publishing(reply, reply, reply), publishing(flood)


async def work(url):
    async with SQLCheckpointer(url, lease=1) as checkpointer:
        worker = Worker(CHAT, checkpointer, poll=0.05, max_crashes=1000)
        print("working", flush=True)
        while True:
            with contextlib.suppress(StorageError):  # it began while the database was down
                await worker.serve()


async def run_flood(url):
    print((await run(FLOODING, thread_id="t", checkpointer=SQLCheckpointer(url))).status, flush=True)
