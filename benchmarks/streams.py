"""Tokens from a step, through PostgreSQL, to a subscriber: beside DBOS, between processes, and on many streams."""

import asyncio
import multiprocessing
import statistics
import time
import uuid
from concurrent.futures import ProcessPoolExecutor

import psycopg
from pydantic import BaseModel

from benchmarks.harness import database, in_new_process, print_table
from benchmarks.workloads import Stopwatch, check
from ilmek import START, Context, graph, run
from ilmek_sql import SQLCheckpointer
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.postgres import PostgresServer

_TOKENS, _WARM_UP, _DBOS_POLL = 2_000, 50, 0.01
_STREAMS = 500


class Reply(BaseModel):
    tokens: int = 0
    gap: float | None = None  # given one, each token is the time at which it was emitted


async def _speak(ctx: Context[None], tokens: int, gap: float | None) -> None:
    for number in range(tokens):
        await asyncio.sleep(gap or 0)  # as a model's stream does between two tokens
        ctx.emit_token(f"{number if gap is None else time.monotonic()} ")


async def _reply(state: Reply, ctx: Context[None]) -> None:
    await ctx.step("model", _speak, ctx, state.tokens, state.gap)


CHAT = graph("chat", Reply, publish=True).node("reply", _reply).edge(START, "reply").compile()


async def ilmek_seconds(url: str) -> float:
    """The subscriber has a checkpointer of its own, so it is woken through the database too."""
    async with SQLCheckpointer(url) as writer, SQLCheckpointer(url) as reader:
        for size in (_WARM_UP, _TOKENS):
            await asyncio.sleep(0.1)
            thread_id, text = str(uuid.uuid4()), ""
            with Stopwatch() as watch:
                running = asyncio.create_task(run(CHAT, {"tokens": size}, thread_id=thread_id, checkpointer=writer))
                async with reader.subscribe(thread_id, "token", "run_end") as events:
                    async for event in events:
                        if event.type != "token":
                            break
                        text += event.text
                await running
            check(text.split(), [str(number) for number in range(size)])
    return watch.seconds


async def dbos_seconds(url: str) -> float:
    from dbos import DBOS

    @DBOS.step()
    def speak(size: int) -> None:  # sync, which spares it a hop to a thread for each token
        for number in range(size):
            DBOS.write_stream("text", f"{number} ")

    @DBOS.workflow()
    def reply(size: int) -> None:
        speak(size)
        DBOS.close_stream("text")

    def follow(size: int) -> str:
        handle = DBOS.start_workflow(reply, size)
        return "".join(DBOS.read_stream(handle.workflow_id, "text", polling_interval_sec=_DBOS_POLL))

    quick_polls = {"notification_listener_polling_interval_sec": _DBOS_POLL}
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", **quick_polls})
    DBOS.launch()
    try:
        for size in (_WARM_UP, _TOKENS):
            with Stopwatch() as watch:
                text = await asyncio.to_thread(follow, size)
            check(text.split(), [str(number) for number in range(size)])
    finally:
        DBOS.destroy()
    return watch.seconds


def _talk(url: str, threads: list[str], tokens: int, gap: float) -> None:
    async def talk(store: SQLCheckpointer, place: int) -> None:
        await asyncio.sleep(place / len(threads))
        await run(CHAT, {"tokens": tokens, "gap": gap}, thread_id=threads[place], checkpointer=store)

    async def all_talk() -> None:
        async with SQLCheckpointer(url) as store:
            await asyncio.gather(*(talk(store, place) for place in range(len(threads))))

    asyncio.run(all_talk())


async def delays(url: str, streams: int, tokens: int, gap: float) -> list[float]:
    """Milliseconds from each `emit_token` in another process. One monotonic clock serves the whole machine."""
    threads, found = [str(uuid.uuid4()) for _ in range(streams)], []

    async def follow(store: SQLCheckpointer, thread_id: str) -> None:
        async with store.subscribe(thread_id, "token", "run_end") as events:
            async for event in events:
                if event.type != "token":
                    return
                found.extend((time.monotonic() - float(sent)) * 1000 for sent in event.text.split())

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with SQLCheckpointer(url) as store:
            talking = asyncio.wrap_future(pool.submit(_talk, url, threads, tokens, gap))
            await asyncio.gather(talking, *(follow(store, each) for each in threads))
    check(len(found), streams * tokens)
    return found


async def idle_connections(url: str) -> tuple[int, int]:
    """With 1,000 subscribers: the connections that listen, and all that are open."""

    async def follow(store: SQLCheckpointer) -> None:
        async with store.subscribe(uuid.uuid4()) as events:
            await anext(events)

    async with SQLCheckpointer(url) as store:
        waiting = [asyncio.create_task(follow(store)) for _ in range(1_000)]
        await asyncio.sleep(3)
        with psycopg.connect(url) as connection:
            [counts] = connection.execute(
                "SELECT count(*) FILTER (WHERE query LIKE 'LISTEN%'), count(*) FROM pg_stat_activity"
                " WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
            ).fetchall()
        check(sum(task.cancel() for task in waiting), len(waiting))
        await asyncio.wait(waiting)
    return counts


def report(server: PostgresServer, rounds: int) -> None:
    samples: list[list[float]] = [[], []]
    for _ in range(rounds):
        for times, measure in zip(samples, (ilmek_seconds, dbos_seconds), strict=True):
            with database(server, "postgres") as url:
                times.append(in_new_process(measure, url) * 1000)
    ours, theirs = map(statistics.median, samples)
    row = [f"{_TOKENS:,} tokens to a subscriber", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.0f}×"]
    print_table(["PostgreSQL", "ilmek, ms", "DBOS, ms", "Faster by"], [row])

    def delay_row(name: str, url: str | None, streams: int, tokens: int, gap: float) -> list[str]:
        cuts = statistics.quantiles(in_new_process(delays, url, streams, tokens, gap), n=20)
        return [name, f"{streams}", f"{1 / gap:.0f}", f"{cuts[9]:.0f}", f"{cuts[18]:.0f}"]

    with database(server, "postgres") as url, database(server, "sqlite") as file:
        rows = [delay_row("PostgreSQL", url, 1, 200, 0.013), delay_row("SQLite", file, 1, 200, 0.013)]
        if find_pgbouncer():
            with pgbouncer(url) as pooled:
                rows.append(delay_row("PgBouncer", pooled, 1, 200, 0.013))
        rows.append(delay_row("PostgreSQL", url, _STREAMS, 100, 0.05))
        print_table(["Between processes", "Streams", "Tokens a second in each", "Median, ms", "95th, ms"], rows)
        listening, every = in_new_process(idle_connections, url)
    print_table(
        ["Idle subscribers", "Connections that listen", "All connections"], [["1,000", f"{listening}", f"{every}"]]
    )
