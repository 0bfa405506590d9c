"""LangGraph with Pydantic state, durability="sync", its async savers, and a pool on PostgreSQL."""

import operator
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Any, Self
from uuid import uuid4

from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

from benchmarks.workloads import APPROVALS_AT_ONCE, Stopwatch, at_once, check, messages


def extend(current: list[str], writes: Sequence[list[str]]) -> list[str]:
    return current + [item for write in writes for item in write]


class Count(BaseModel):
    n: int = 0


class Totals(BaseModel):
    results: Annotated[list[int], operator.add] = []


class Chat(BaseModel):
    messages: Annotated[list[str], DeltaChannel(extend)] = []


@task
async def add_one(n: int) -> int:
    return n + 1


class Engine:
    def __init__(self, url: str | None) -> None:
        self._url = url
        self._stack = AsyncExitStack()
        self._saver: Any = InMemorySaver()

    async def __aenter__(self) -> Self:
        if self._url is None:
            return self
        if self._url.startswith("sqlite"):
            opening = AsyncSqliteSaver.from_conn_string(self._url.removeprefix("sqlite:///"))
            self._saver = await self._stack.enter_async_context(opening)
        else:
            settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
            pool = AsyncConnectionPool(self._url, min_size=APPROVALS_AT_ONCE, kwargs=settings, open=False)
            self._saver = AsyncPostgresSaver(await self._stack.enter_async_context(pool))
        await self._saver.setup()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    def _single(self, state: type[BaseModel], node: Any) -> Any:
        return StateGraph(state).add_node("only", node).add_edge(START, "only").compile(checkpointer=self._saver)

    async def _invoke(self, app: Any, input: object, thread_id: str | None = None) -> Any:
        config = {"configurable": {"thread_id": thread_id or str(uuid4())}, "recursion_limit": 10_000}
        return await app.ainvoke(input, config, durability="sync")

    async def loop(self, size: int) -> float:
        async def increment(state: Count) -> dict[str, Any]:
            return {"n": state.n + 1}

        async def route(state: Count) -> str:  # a sync router would cost it a worker thread
            return "increment" if state.n < size else END

        builder = StateGraph(Count).add_node(increment).add_edge(START, "increment")
        app = builder.add_conditional_edges("increment", route).compile(checkpointer=self._saver)
        with Stopwatch() as watch:
            result = await self._invoke(app, {"n": 0})
        check(result["n"], size)
        return watch.seconds

    async def steps(self, size: int) -> float:
        async def in_a_row(state: Count) -> dict[str, Any]:
            n = 0
            for _ in range(size):
                n = await add_one(n)
            return {"n": n}

        app = self._single(Count, in_a_row)
        with Stopwatch() as watch:
            result = await self._invoke(app, {"n": 0})
        check(result["n"], size)
        return watch.seconds

    async def fan_out(self, size: int) -> float:
        async def work(item: int) -> dict[str, Any]:
            return {"results": [item + 1]}

        async def spread(state: Totals) -> list[Send]:
            return [Send("work", item) for item in range(size)]

        app = StateGraph(Totals).add_node(work).add_conditional_edges(START, spread).compile(checkpointer=self._saver)
        with Stopwatch() as watch:
            result = await self._invoke(app, {"results": []})
        check(sorted(result["results"]), list(range(1, size + 1)))
        return watch.seconds

    async def approval(self, size: int) -> float:
        effects: Counter[str] = Counter()

        @task
        async def effect(name: str) -> int:
            effects[name] += 1
            return 1

        async def approve(state: Count) -> dict[str, Any]:
            n = await effect("order")
            if interrupt("Charge?"):
                n += await effect("charge")
            return {"n": n}

        async def one(_: int) -> None:
            thread_id = str(uuid4())
            check(len((await self._invoke(app, {"n": 0}, thread_id))["__interrupt__"]), 1)
            check((await self._invoke(app, Command(resume=True), thread_id))["n"], 2)

        app = self._single(Count, approve)
        with Stopwatch() as watch:
            await at_once(APPROVALS_AT_ONCE, size, one)
        check(effects, {"order": size, "charge": size})
        return watch.seconds

    async def chat(self, size: int) -> float:
        texts, thread_id = messages(size), str(uuid4())

        async def reply(state: Chat) -> dict[str, Any]:
            return {"messages": [texts[len(state.messages)]]}

        app = self._single(Chat, reply)
        with Stopwatch() as watch:
            for text in texts[::2]:
                result = await self._invoke(app, {"messages": [text]}, thread_id)
        check(result["messages"], texts)
        return watch.seconds
