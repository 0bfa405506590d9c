"""ilmek with its defaults."""

from collections import Counter
from typing import Annotated, Any, Self
from uuid import uuid4

from pydantic import BaseModel

from benchmarks.workloads import APPROVALS_AT_ONCE, Stopwatch, at_once, check, messages
from ilmek import END, START, Append, Context, InMemoryCheckpointer, Send, graph, resume, run
from ilmek_sql import SQLCheckpointer


class Count(BaseModel):
    n: int = 0
    size: int = 0


class Totals(BaseModel):
    size: int = 0
    results: Annotated[list[int], Append] = []


class Chat(BaseModel):
    messages: Annotated[list[str], Append] = []


async def add_one(n: int) -> int:
    return n + 1


async def increment(state: Count) -> dict[str, Any]:
    return {"n": state.n + 1}


async def in_a_row(state: Count, ctx: Context) -> dict[str, Any]:
    n = 0
    for _ in range(state.size):
        n = await ctx.step("add", add_one, n)
    return {"n": n}


async def work(item: int, ctx: Context) -> dict[str, Any]:
    return {"results": [await ctx.step("add", add_one, item)]}


async def approve(state: Count, ctx: Context[Counter[str]]) -> dict[str, Any]:
    async def effect(name: str) -> int:
        ctx.deps[name] += 1
        return 1

    n = await ctx.step("order", effect, "order")
    if await ctx.interrupt("Charge?"):
        n += await ctx.step("charge", effect, "charge")
    return {"n": n}


async def reply(state: Chat, ctx: Context[list[str]]) -> dict[str, Any]:
    return {"messages": [ctx.deps[len(state.messages)]]}


LOOP = (
    graph("loop", Count)
    .node("increment", increment)
    .edge(START, "increment")
    .router("increment", lambda state: "increment" if state.n < state.size else END)
    .compile()
)
STEPS = graph("steps", Count).node("row", in_a_row).edge(START, "row").compile()
FAN_OUT = (
    graph("fan-out", Totals)
    .node("work", work)
    .router(START, lambda state: [Send("work", item) for item in range(state.size)])
    .compile()
)
APPROVAL = graph("approval", Count).node("approve", approve).edge(START, "approve").compile()
CHAT = graph("chat", Chat).node("reply", reply).edge(START, "reply")


class Engine:
    def __init__(self, url: str | None) -> None:
        self.checkpointer = SQLCheckpointer(url) if url else InMemoryCheckpointer()

    async def __aenter__(self) -> Self:
        await self.checkpointer.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.checkpointer.aclose()

    async def loop(self, size: int) -> float:
        with Stopwatch() as watch:
            result = await run(LOOP, {"size": size}, checkpointer=self.checkpointer, recursion_limit=size)
        check(result.state.n, size)
        return watch.seconds

    async def steps(self, size: int) -> float:
        with Stopwatch() as watch:
            result = await run(STEPS, {"size": size}, checkpointer=self.checkpointer)
        check(result.state.n, size)
        return watch.seconds

    async def fan_out(self, size: int) -> float:
        with Stopwatch() as watch:
            result = await run(FAN_OUT, {"size": size}, checkpointer=self.checkpointer)
        check(result.state.results, list(range(1, size + 1)))
        return watch.seconds

    async def approval(self, size: int) -> float:
        effects: Counter[str] = Counter()

        async def one(_: int) -> None:
            options: Any = {"thread_id": uuid4(), "checkpointer": self.checkpointer, "deps": effects}
            check((await run(APPROVAL, **options)).status, "interrupted")
            check((await resume(APPROVAL, True, **options)).state.n, 2)

        with Stopwatch() as watch:
            await at_once(APPROVALS_AT_ONCE, size, one)
        check(effects, {"order": size, "charge": size})
        return watch.seconds

    async def chat(self, size: int) -> float:
        texts, chat = messages(size), CHAT.compile()
        options: Any = {"thread_id": uuid4(), "checkpointer": self.checkpointer, "deps": texts}
        with Stopwatch() as watch:
            for text in texts[::2]:
                result = await run(chat, {"messages": [text]}, **options)
        check(result.state.messages, texts)
        return watch.seconds
