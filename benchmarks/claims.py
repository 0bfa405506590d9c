"""What claims cost: among many workers, beside idle graphs, in a long backlog, and in commits and bytes."""

import asyncio
import contextlib
import multiprocessing
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import jobs
from benchmarks.harness import bytes_on_disk, database, in_new_process, print_table
from benchmarks.jobs import JOB, Job, serving, work
from benchmarks.workloads import Stopwatch, at_once, check
from ilmek import START, Limit, Worker, graph, run
from ilmek.storage import Claims, ThreadRow
from ilmek.storage.commits import required
from ilmek.workers.claiming import Claimer
from ilmek_sql import SQLCheckpointer
from tests.support.databases import query
from tests.support.postgres import PostgresServer

_WORKERS, _THREADS, _IDLE_GRAPHS = 8, 4_000, 20
_SIZES, _CLAIMS = (100_000, 1_000_000), 60
LIMITED = (
    graph("job", Job, limits=[Limit(concurrency=5, per="tenant")]).node("work", work).edge(START, "work").compile()
)


async def _submit(store: SQLCheckpointer, count: int, **options: Any) -> None:
    await at_once(20, count, lambda n: run(JOB, {"n": n}, checkpointer=store, **options).submit())


def _work_and_count(url: str, ready: Any) -> Counter[str]:
    """Until the threads have come and gone."""

    async def work() -> Counter[str]:
        async with SQLCheckpointer(url) as store:
            counts, kind = Counter[str](), type(store.extension(Claims))
            write_claims = kind.write_claims

            async def counted(*arguments: Any) -> Any:
                rows = await write_claims(*arguments)
                counts.update(statements=1, empty=not rows, claimed=len(rows))
                return rows

            kind.write_claims = counted
            await asyncio.to_thread(ready.wait)
            async with serving(Worker(JOB, store)):
                while await store.threads(status="queued", limit=1):
                    await asyncio.sleep(0.1)
        return counts + Counter(ran=len(jobs.began))

    return asyncio.run(work())


async def lost_claims(url: str) -> list[str]:
    async with SQLCheckpointer(url) as store:
        await _submit(store, _THREADS)
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(_WORKERS, spawning) as pool:
        ready = manager.Barrier(_WORKERS)
        each = list(pool.map(_work_and_count, [url] * _WORKERS, [ready] * _WORKERS))
    counts = sum(each, Counter[str]())
    check(counts["ran"], _THREADS)
    lost, empty = 1 - counts["ran"] / counts["claimed"], counts["empty"] / counts["statements"]
    return [f"{counts['statements']:,}", f"{empty:.1%}", f"{lost:.1%}", f"{min(one['ran'] for one in each)}"]


async def beside_idle_graphs(url: str) -> list[str]:
    idle = [graph(f"idle-{n}", Job).node("work", work).edge(START, "work").compile() for n in range(_IDLE_GRAPHS)]
    samples: list[list[float]] = [[], []]
    async with SQLCheckpointer(url) as store:
        for _ in range(5):
            for times, graphs in zip(samples, ([JOB], [*idle, JOB]), strict=True):
                await _submit(store, jobs.JOBS)
                jobs.began.clear()
                with Stopwatch() as watch:
                    async with serving(Worker(graphs, store)):
                        while len(jobs.began) < jobs.JOBS:
                            await asyncio.sleep(0.005)
                times.append(watch.seconds / jobs.JOBS * 1000)
    alone, beside = map(statistics.median, samples)
    return [f"{alone:.2f}", f"{beside:.2f}", f"{beside / alone:.2f}×"]


def _copy(url: str, thread_id: str, count: int) -> None:
    """More rows like a real thread's. They have no state, which is not read until a thread is claimed."""
    changed = {"thread_id": "thread_id || '-' || n", "uid": "2 * n + length(thread_id) % 2", "due_at": "due_at + n"}
    columns = [*ThreadRow._fields, "details", "lane"]
    query(
        url,
        f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count})"
        f" INSERT INTO ilmek_threads ({', '.join(columns)}) SELECT {', '.join(changed.get(c, c) for c in columns)}"
        f" FROM s, ilmek_threads WHERE thread_id = '{thread_id}'",
    )


async def _submit_for(tenant: str, store: SQLCheckpointer, thread_id: str | None = None, delay: int = 0) -> None:
    await run(LIMITED, checkpointer=store, thread_id=thread_id, labels={"tenant": tenant}).submit(delay=delay)


async def in_a_backlog(*urls: str) -> list[str]:
    """Half of the threads are put off for a day, and half are a tenant's that is at its limit. The sizes take turns."""
    async with contextlib.AsyncExitStack() as stack:
        samples: dict[tuple[SQLCheckpointer, Claimer], list[float]] = {}
        for url, size in zip(urls, _SIZES, strict=True):
            store = await stack.enter_async_context(SQLCheckpointer(url, lease=3_600))
            claimer = Claimer(store, required(store, Claims, "this"))
            for _ in range(5):
                await _submit_for("big", store)
            check(len((await claimer.claim([LIMITED], 10)).claims), 5)
            for thread_id, delay in (("over", 0), ("later", 86_400)):
                await _submit_for("big", store, thread_id, delay)
                _copy(url, thread_id, size // 2)
            samples[store, claimer] = []
        for _ in range(_CLAIMS):
            for (store, claimer), times in samples.items():
                await _submit_for("small", store)
                with Stopwatch() as watch:
                    [claim], _ = await claimer.claim([LIMITED], 10)
                times.append(watch.seconds * 1000)
                await store.cancel(claim.row.thread_id)
    small, large = map(statistics.median, samples.values())
    return [f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}×"]


async def costs(url: str) -> list[str]:
    """Of a one-step job from `submit` to its end. A claim's commit is shared by its batch."""
    now = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_lsn() - '0/0'"
    async with jobs.on_ilmek(url) as queue:
        for size in (_THREADS // 4, _THREADS):
            [before], stored, total = query(url, now), bytes_on_disk(url), len(jobs.began) + size
            await at_once(jobs.SUBMITTERS, size, queue.submit)
            await jobs.drained(queue, total)
        [after], grown = query(url, now), bytes_on_disk(url) - stored
    commits, log = (float(b - a) / _THREADS for a, b in zip(before, after, strict=True))
    return [f"{commits:.2f}", f"{log:,.0f}", f"{grown / _THREADS:,.0f}"]


EXPERIMENTS = {
    "lost-claims": (
        lost_claims,
        [f"Claims by {_WORKERS} workers", "Came back empty", "Threads lost", "Fewest run by one"],
    ),
    "idle-graphs": (beside_idle_graphs, ["A job, ms", f"Beside {_IDLE_GRAPHS} idle graphs", "Ratio"]),
    "backlog": (in_a_backlog, [*(f"A claim among {size:,}, ms" for size in _SIZES), "Ratio"]),
    "job-costs": (costs, ["Commits for each job", "Bytes of log", "Bytes of tables and indexes"]),
}


def report(server: PostgresServer, backends: Sequence[str], parts: Sequence[str]) -> None:
    for part in parts:
        (experiment, header), rows = EXPERIMENTS[part], []
        for backend in backends:
            if backend == "postgres" or (backend == "sqlite" and experiment is not costs):
                with contextlib.ExitStack() as stack:
                    count = len(_SIZES) if experiment is in_a_backlog else 1
                    urls = [stack.enter_context(database(server, backend)) for _ in range(count)]
                    rows.append([backend, *in_new_process(experiment, *urls)])
        print_table(["Database", *header], rows)
