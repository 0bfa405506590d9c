"""What the worker processes of the tests run: a `Worker`, or Procrastinate's worker with a `Fleet`."""

import asyncio
import logging
import os
import time
from pathlib import Path

from ilmek import Limit, Schedule, Worker
from ilmek_sql import SQLCheckpointer
from tests.workers.support import limited

EACH, ALL, RATE, PERIOD = 3, 8, 20, 0.25
SLOTS = 4


def note(path, *words):
    with open(path, "a") as file:  # one short append is atomic, so the file has all processes' lines in order
        file.write(" ".join(map(str, words)) + "\n")


async def serve_tenant(state, ctx):
    checkpointer, log = ctx.deps
    claimed_at = (await checkpointer.describe(ctx.thread_id)).updated_at.timestamp()
    note(log, "in", os.getpid(), ctx.thread_id, ctx.labels["tenant"], claimed_at)
    if ctx.thread_id == "big-0" and not Path(f"{log}.killed").exists():
        note(f"{log}.killed", os.getpid())
        await asyncio.Event().wait()  # so that the test kills a process that holds places
    await asyncio.sleep(0.02)
    note(log, "out", os.getpid(), ctx.thread_id)


async def note_tick(state, ctx):
    await ctx.step("note", note, ctx.deps[1], ctx.thread_id)


TENANTS = limited(
    serve_tenant,
    Limit(concurrency=EACH, rate=RATE, period=PERIOD, per="tenant"),
    Limit(concurrency=ALL),
    name="tenants",
)
NIGHTLY, HOURLY = (limited(note_tick, name=name) for name in ("nightly", "hourly"))
SCHEDULES = [Schedule(NIGHTLY, "30 2 * * *", tz="Europe/Berlin"), Schedule(HOURLY, "30 * * * *", tz="Europe/Berlin")]


def follow_clock(path):
    """On SQLite the database's clock is each process's own."""
    real = time.time_ns
    time.time_ns = lambda: real() + int(Path(path).read_text())


async def work(url, jobs_url, log, lease, clock=None):
    logging.disable(logging.WARNING)
    if clock and url.startswith("sqlite"):
        follow_clock(clock)
    graphs, schedules = ([NIGHTLY, HOURLY], SCHEDULES) if clock else ([TENANTS], [])
    async with SQLCheckpointer(url, lease=lease) as checkpointer:
        options = {"deps": (checkpointer, log), "schedules": schedules}
        if jobs_url is None:
            print("ready", flush=True)
            return await Worker(graphs, checkpointer, concurrency=SLOTS, poll=0.05, **options).serve()
        from procrastinate import App, PsycopgConnector

        from ilmek_sql.procrastinate import Fleet

        async with App(connector=PsycopgConnector(conninfo=jobs_url, min_size=1, max_size=3)).open_async() as app:
            Fleet(app, graphs, checkpointer, sweep=1, **options)
            print("ready", flush=True)
            return await app.run_worker_async(concurrency=SLOTS, fetch_job_polling_interval=0.05)
