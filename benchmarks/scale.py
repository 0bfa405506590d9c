"""How ilmek's costs grow: each figure is taken at one size and at ten times that."""

import asyncio
import contextlib
import gc
import statistics
import tracemalloc
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import psutil

from benchmarks import connections, inbox, upkeep
from benchmarks.engines.ilmek import APPROVAL, CHAT, Chat, Engine
from benchmarks.harness import database, in_new_process, print_table
from benchmarks.workloads import SETTLING_STEPS, Pairs, Stopwatch, at_once, check, messages
from ilmek import START, Context, Worker, get_thread, graph, run
from tests.support.postgres import PostgresServer

_DUE = 100
_STEPS = 100


def resident_megabytes() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


async def median_ms(call: Callable[[], Awaitable[object]], times: int) -> float:
    samples = []
    for _ in range(times):
        with Stopwatch() as watch:
            await call()
        samples.append(watch.seconds * 1000)
    return statistics.median(samples)


async def fan_out(url: str) -> Pairs:
    times, peaks = [], []
    async with Engine(url) as engine:
        for size in (1_000, 10_000):
            # A mean over equally many sends: a median of small runs would leave out the garbage collector's passes.
            times.append(statistics.mean([await engine.fan_out(size) * 1000 for _ in range(50_000 // size)]))
        for size in (1_000, 10_000):
            tracemalloc.start()
            await engine.fan_out(size)
            peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()
    return {"fan-out of 1,000 and 10,000 sends: ms": times, "the same: peak MiB allocated": peaks}


async def long_chat(url: str) -> Pairs:
    texts, chat = messages(3_000), CHAT.compile()
    questions = iter(texts[::2])
    turns, loads, done = [], [], 0
    async with Engine(url) as engine:
        where: Any = {"thread_id": "chat", "checkpointer": engine.checkpointer}

        async def turn() -> None:
            await run(chat, {"messages": [next(questions)]}, deps=texts, **where)

        async def cold_load() -> None:
            thread = await get_thread(CHAT.compile(), **where)  # another graph object finds nothing cached
            check(thread and len(thread.state.messages), 2 * done)

        for size in (300, 3_000):
            await median_ms(turn, size - done - 100)
            turns.append(await median_ms(turn, 100))
            done = size
            loads.append(await median_ms(cold_load, 9))
    return {"chat at turn 300 and 3,000: ms a turn": turns, "the same: ms for a cold load": loads}


async def count_messages(history: Sequence[object]) -> int:
    return len(history)


async def time_steps(state: Chat | upkeep.Conversation, ctx: Context[list[float]]) -> None:
    with Stopwatch() as watch:
        for _ in range(_STEPS):
            check(await ctx.step("count", count_messages, state.messages), len(state.messages))
    ctx.deps.append(watch.seconds / _STEPS * 1000)


async def step_arguments(url: str) -> Pairs:
    """A step keeps a digest of its arguments, which must not cost more as a history grows."""
    texts = messages(1_500)
    models = [upkeep.Message(parts=[upkeep.Part(text=text)]) for text in texts]
    pairs: Pairs = {}
    async with Engine(url) as engine:
        await engine.steps(SETTLING_STEPS)
        for name, state, history in (
            ("a step that is handed 300 and 3,000 messages: ms, as strings", Chat, texts),
            ("the same: ms, as models", upkeep.Conversation, models),
        ):
            stepping = graph("stepping", state).node("steps", time_steps).edge(START, "steps").compile()
            samples: dict[int, list[float]] = {300: [], 3_000: []}
            for _ in range(9):
                for size, times in samples.items():
                    await run(stepping, {"messages": history[:size]}, checkpointer=engine.checkpointer, deps=times)
            pairs[name] = [statistics.median(times) for times in samples.values()]
    return pairs


async def waiting_worker(url: str) -> float:
    """Resident memory of a worker that has done what was due and polls on."""
    async with Engine(url) as engine:
        serving = asyncio.create_task(Worker(APPROVAL, engine.checkpointer, Counter(), poll=0.01).serve())
        while await engine.checkpointer.due(APPROVAL.name):
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        megabytes = resident_megabytes()
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    return megabytes


async def many_threads(url: str) -> Pairs:
    pairs: Pairs = {}
    async with Engine(url) as engine:
        store, made = engine.checkpointer, 0

        async def pause(number: int) -> None:
            result = await run(APPROVAL, thread_id=f"t{number}", checkpointer=store, deps=Counter())
            check(result.status, "interrupted")

        for size in (10_000, 100_000):
            await at_once(50, size, pause, start=made)
            made = size
            await at_once(10, _DUE, lambda _: run(APPROVAL, checkpointer=store).submit())
            [middle] = await store.pending(thread_id=f"t{size // 2}")
            pages = {
                "the inbox's first page": lambda: store.pending(),
                "a page from its middle, by graph": lambda at=middle: store.pending(graph=APPROVAL.name, after=at),
                "the search for due threads": lambda: store.due(APPROVAL.name),
            }
            figures = {"10,000 and 100,000 paused threads: MiB of the process that ran them": resident_megabytes()}
            for name, page in pages.items():
                check(len(await page()), 100)
                figures[f"the same: ms for {name}"] = await median_ms(page, 200)
            figures["the same: MiB of a worker"] = await asyncio.to_thread(in_new_process, waiting_worker, url)
            for name, figure in figures.items():
                pairs.setdefault(name, []).append(figure)
    return pairs


EXPERIMENTS = {"fan-out": fan_out, "long-chat": long_chat, "many-threads": many_threads, **upkeep.EXPERIMENTS}
EXPERIMENTS |= {"step-arguments": step_arguments, **connections.EXPERIMENTS, **inbox.EXPERIMENTS}


def report(server: PostgresServer, backends: Sequence[str], experiments: Sequence[str]) -> None:
    backends = [backend for backend in backends if backend != "memory"]
    rows: dict[tuple[object, str], list[str]] = {}
    for experiment in map(EXPERIMENTS.__getitem__, experiments):
        for backend in backends:
            with database(server, backend) as url:
                for name, (small, large) in in_new_process(experiment, url).items():
                    row = rows.setdefault((experiment, name), [name])
                    row.append(f"{small:.4g} → {large:.4g} ({large / small:.1f}×)")
    print_table(["At one size and ten times it", *backends], list(rows.values()))
