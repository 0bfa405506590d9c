"""One-step jobs on PostgreSQL, beside DBOS polling every 10 ms: what each takes, and how soon one starts."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from pydantic import BaseModel

from benchmarks.harness import database, in_new_process, print_table
from benchmarks.workloads import Stopwatch, at_once, check
from ilmek import START, Context, Worker, graph, run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.cli.commands.work import calm_collector
from tests.support.postgres import PostgresServer

JOBS, SUBMITTERS, SLOTS = 500, 20, 50
_BURSTS, _STARTS, _DBOS_POLL = 3, 40, 0.01

began: list[float] = []  # when each step of this process did


async def effect(n: int) -> int:
    began.append(time.monotonic())
    return n + 1


class Job(BaseModel):
    n: int = 0


async def work(state: Job, ctx: Context[None]) -> dict[str, int]:
    return {"n": await ctx.step("effect", effect, state.n)}


JOB = graph("job", Job).node("work", work).edge(START, "work").compile()


class Queue(NamedTuple):
    submit: Callable[[int], Awaitable[object]]
    is_busy: Callable[[], Awaitable[object]]  # whether the database has a job that has not finished
    results: Callable[[], Awaitable[list[int]]]


@contextlib.asynccontextmanager
async def serving(worker: Worker) -> AsyncIterator[None]:
    task = asyncio.create_task(worker.serve())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextlib.asynccontextmanager
async def on_ilmek(url: str) -> AsyncIterator[Queue]:
    """The submitters have a checkpointer of their own, so the worker is told by NOTIFY and has nothing cached."""

    async def results() -> list[int]:
        done = await store.threads(status="done", limit=10 * JOBS)
        return [(await store.stored_state(info.thread_id) or {})["n"] for info in done]

    async def is_busy() -> object:
        return await store.threads(status="queued", limit=1) or await store.threads(status="running", limit=1)

    async with SQLCheckpointer(url) as store, SQLCheckpointer(url) as own, serving(Worker(JOB, own, concurrency=SLOTS)):
        yield Queue(lambda n: run(JOB, {"n": n}, checkpointer=store).submit(), is_busy, results)


@contextlib.asynccontextmanager
async def on_dbos(url: str) -> AsyncIterator[Queue]:
    from dbos import DBOS

    step = DBOS.step()(effect)

    @DBOS.workflow()
    async def job(n: int) -> int:
        return await step(n)

    async def results() -> list[int]:
        return [each.output for each in await DBOS.list_workflows_async(status="SUCCESS")]

    async def is_busy() -> object:
        return await DBOS.list_workflows_async(status=["ENQUEUED", "PENDING"], limit=1, load_input=False)

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        queue = await DBOS.register_queue_async("jobs", worker_concurrency=SLOTS, polling_interval_sec=_DBOS_POLL)
        yield Queue(lambda n: queue.enqueue_async(job, n), is_busy, results)
    finally:
        DBOS.destroy()


async def drained(queue: Queue, steps: int) -> None:
    while len(began) < steps or await queue.is_busy():
        await asyncio.sleep(0.002)


async def burst(queue: Queue) -> float:
    """Milliseconds for each job, until the database has all as finished."""
    first = len(began)
    with Stopwatch() as watch:
        await at_once(SUBMITTERS, first + JOBS, queue.submit, start=first)
        await drained(queue, first + JOBS)
    return watch.seconds / JOBS * 1000


async def measure(engine: str, url: str) -> tuple[float, float, float]:
    """The mean of some bursts, the same with a calm collector, and the median from `submit` to an idle worker's step.

    A mean, so that a full collection counts however the bursts fall. Both engines get the same collector.
    """
    async with (on_ilmek if engine == "ilmek" else on_dbos)(url) as queue:
        await burst(queue)  # opens every connection, and prepares every statement
        plain = statistics.mean([await burst(queue) for _ in range(_BURSTS)])
        calm_collector()
        calm = statistics.mean([await burst(queue) for _ in range(_BURSTS)])
        starts = []
        for _ in range(_STARTS):
            await asyncio.sleep(random.uniform(0.03, 0.05))
            sent, number = time.monotonic(), len(began)
            await queue.submit(number)
            await drained(queue, number + 1)
            starts.append(began[-1] - sent)
        check(sorted(await queue.results()), list(range(1, len(began) + 1)))
    return plain, calm, statistics.median(starts) * 1000


def report(server: PostgresServer, rounds: int) -> None:
    samples: dict[str, list[tuple[float, float, float]]] = {"ilmek": [], "dbos": []}
    for _ in range(rounds):
        for engine, figures in samples.items():
            with database(server, "postgres") as url:
                figures.append(in_new_process(measure, engine, url))
    names = [
        f"each of {JOBS} jobs, {SUBMITTERS} submitters, {SLOTS} slots",
        "the same with the collector as `ilmek worker` sets it",
        "from submit to the first step",
    ]
    ours, theirs = (list(map(statistics.median, zip(*figures, strict=True))) for figures in samples.values())
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}×"] for name, a, b in zip(names, ours, theirs, strict=True)]
    print_table(["PostgreSQL", "ilmek, ms", "DBOS, ms", "Faster by"], rows)
