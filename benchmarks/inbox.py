"""A filtered page of the inbox, among 10,000 paused threads and among 100,000."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from pydantic import BaseModel

from benchmarks.workloads import Pairs, Stopwatch, at_once, check
from ilmek import START, Actor, Context, graph, run
from ilmek_sql import SQLCheckpointer

_PAGE = 50
_SMALL = {"tenant": "small"}  # it has one page of threads, spread over the first 10,000, however many others come


class Payment(BaseModel):
    number: int = 0


async def approve(state: Payment, ctx: Context[None]) -> None:
    await ctx.interrupt("Pay?", assignees=["finance", f"manager-{state.number % 101}"], exclude=[ctx.started_by])


PAYMENT = graph("payment", Payment).node("approve", approve).edge(START, "approve").compile()


async def fill(store: SQLCheckpointer, size: int) -> None:
    async def pause(number: int) -> None:
        labels = _SMALL if number < 10_000 and number % 200 == 7 else {"tenant": f"tenant-{number % 20}"}
        await run(PAYMENT, {"number": number}, by=f"clerk-{number % 97}", labels=labels, checkpointer=store)

    await at_once(50, size, pause)


def pages_of(store: SQLCheckpointer) -> dict[str, Callable[..., Awaitable[Sequence[object]]]]:
    approver, auditor = Actor("clerk-1", ["staff", "finance"]), Actor("auditor", ["finance"])
    pending, tenant = store.pending, {"tenant": "tenant-3"}
    return {
        "an inbox among 10,000 and 100,000 threads: ms for a page by actor": partial(pending, actor=approver),
        "the same: by label, newest first": partial(pending, labels=tenant, newest_first=True),
        "the same: by actor, label and graph": partial(pending, actor=approver, labels=tenant, graph="payment"),
        "the same: by actor in a small tenant": partial(pending, actor=auditor, labels=_SMALL, newest_first=True),
        "the same: threads by starter and status": partial(store.threads, started_by="clerk-5", status="interrupted"),
    }


async def filtered_inbox(url: str) -> Pairs:
    """The two sizes have tables of their own and are read in turn, so that the machine's load falls on both alike."""
    other = SQLCheckpointer(f"{url}.small") if url.startswith("sqlite") else SQLCheckpointer(url, schema="small")
    pairs: Pairs = {}
    async with other as small, SQLCheckpointer(url) as large:
        await fill(small, 10_000)
        await fill(large, 100_000)
        sizes = pages_of(small), pages_of(large)
        for name in sizes[0]:
            samples: list[list[float]] = [[], []]
            for _ in range(200):
                for pages, times in zip(sizes, samples, strict=True):
                    with Stopwatch() as watch:
                        found = await pages[name](limit=_PAGE)
                    check(len(found), _PAGE)
                    times.append(watch.seconds * 1000)
            pairs[name] = [statistics.median(times) for times in samples]
    return pairs


EXPERIMENTS = {"filtered-inbox": filtered_inbox}
