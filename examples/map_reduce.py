"""Count words across pages: one task per page, a retry for a flaky fetch, and a join that waits for both branches.

python examples/map_reduce.py
"""

import asyncio
from collections import Counter
from typing import Annotated

from pydantic import BaseModel

from ilmek import END, START, Context, InMemoryCheckpointer, Reduce, Retry, Send, Update, graph, run

PAGES = {
    "knitting": "a stitch holds a loop and a loop holds a stitch",
    "weaving": "a thread goes over a thread and under a thread",
    "sewing": "a needle pulls a thread through a loop",
}


class FlakySite:
    """Stands in for an HTTP client. Its first request for "weaving" fails."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()

    async def fetch(self, page: str) -> str:
        self.requests[page] += 1
        if page == "weaving" and self.requests[page] == 1:
            raise ConnectionError("connection reset")
        return PAGES[page]


def add_counts(current: dict[str, int], incoming: dict[str, int]) -> dict[str, int]:
    return dict(Counter(current) + Counter(incoming))


class Survey(BaseModel):
    pages: list[str]
    counts: Annotated[dict[str, int], Reduce(add_counts)] = {}
    top: list[str] = []
    title: str = ""
    report: str = ""


def each_page(state: Survey) -> list[Send]:
    return [Send("count", page) for page in state.pages]


async def count(page: str, ctx: Context[FlakySite]) -> Update[Survey]:
    text = await ctx.step("fetch", ctx.deps.fetch, page)
    return Update(Survey, counts=dict(Counter(word for word in text.split() if len(word) > 3)))


async def rank(state: Survey) -> Update[Survey]:
    return Update(Survey, top=[f"{word} ({n})" for word, n in Counter(state.counts).most_common(3)])


async def title(state: Survey) -> Update[Survey]:
    return Update(Survey, title=f"Top words in {len(state.pages)} pages")


async def report(state: Survey) -> Update[Survey]:
    return Update(Survey, report=f"{state.title}: {', '.join(state.top)}")


survey = (
    graph("survey", Survey)
    .node("count", count, retry=Retry(attempts=3, delay=0.05, on=ConnectionError), timeout=10)
    .node("rank", rank)
    .node("title", title)
    .node("report", report, defer=True)  # "title" gets here a superstep before "rank" does
    .router(START, each_page, targets=["count"])
    .edge(START, "title")
    .edge("count", "rank")
    .edge("rank", "report")
    .edge("title", "report")
    .edge("report", END)
    .compile()
)


async def main() -> None:
    job = run(survey, {"pages": list(PAGES)}, checkpointer=InMemoryCheckpointer(), deps=FlakySite(), max_concurrency=2)
    async with job.stream() as events:
        async for event in events:
            if event.type == "node_retry":
                print(f"{event.task} failed and will be retried: {event.error}")
            elif event.type == "node_end":
                print(f"{event.task} finished")
            elif event.type == "run_end" and event.result:
                print(event.result.state.report)


if __name__ == "__main__":
    asyncio.run(main())
