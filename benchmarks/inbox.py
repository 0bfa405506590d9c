"""A filtered page of the inbox, among 10,000 paused threads and among 100,000."""

import statistics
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


async def filtered_inbox(url: str) -> Pairs:
    pairs: Pairs = {}
    async with SQLCheckpointer(url) as store:

        async def pause(number: int) -> None:
            labels = _SMALL if number < 10_000 and number % 200 == 7 else {"tenant": f"tenant-{number % 20}"}
            await run(PAYMENT, {"number": number}, by=f"clerk-{number % 97}", labels=labels, checkpointer=store)

        approver, tenant = Actor("clerk-1", ["staff", "finance"]), {"tenant": "tenant-3"}
        pages = {
            "an inbox among 10,000 and 100,000 threads: ms for a page by actor": partial(store.pending, actor=approver),
            "the same: by label, newest first": partial(store.pending, labels=tenant, newest_first=True),
            "the same: by actor, label and graph": partial(
                store.pending, actor=approver, labels=tenant, graph="payment"
            ),
            "the same: by actor in a small tenant, newest first": partial(
                store.pending, actor=Actor("auditor", ["finance"]), labels=_SMALL, newest_first=True
            ),
            "the same: threads by starter and status": partial(
                store.threads, started_by="clerk-5", status="interrupted"
            ),
        }
        for made, size in ((0, 10_000), (10_000, 100_000)):
            await at_once(50, size, pause, start=made)
            for name, page in pages.items():
                samples = []
                for _ in range(200):
                    with Stopwatch() as watch:
                        found = await page(limit=_PAGE)
                    check(len(found), _PAGE)
                    samples.append(watch.seconds * 1000)
                pairs.setdefault(name, []).append(statistics.median(samples))
    return pairs


EXPERIMENTS = {"filtered-inbox": filtered_inbox}
