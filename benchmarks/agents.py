"""A Pydantic AI conversation: bare, on ilmek and on DBOS. Each turn is a tool call and a reply."""

import asyncio
import gc
import itertools
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import asyncpg
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai import durable_exec as durable
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel
from pydantic_core import to_json

from benchmarks.harness import bytes_on_disk, database, print_table
from benchmarks.workloads import MESSAGE_BYTES, check, messages
from ilmek import START, Context, graph, run
from ilmek.agents.pydantic_ai import Messages, run_agent
from ilmek_sql import SQLCheckpointer
from tests.support.postgres import PostgresServer
from tests.support.provider import Asked, Call, Provider, Reply

TURNS = 100
_WARMING_TURNS = 5
_TURNS_IN_A_ROW = 4
_TEXTS = messages(TURNS)
_REPLIES = dict(zip(_TEXTS[::2], _TEXTS[1::2], strict=True))

Turn = Callable[[str, str], Awaitable[list[ModelMessage]]]  # from a conversation's name and a question, its history
Engine = Callable[[Model, str], AbstractAsyncContextManager[Turn]]


class Figures(NamedTuple):
    seconds: Sequence[float]  # of each few turns in a row
    processor: Sequence[float]
    stored: int


async def track(order: int) -> dict[str, int]:
    return {"order": order, "days": 2}


def script(asked: Asked) -> Reply:
    call = Call(f"call_{len(asked.prompts)}", "track", {"order": 7})
    return Reply(_REPLIES[asked.prompts[-1]]) if asked.results else Reply(calls=(call,))


async def respond(history: list[ModelMessage], info: object) -> ModelResponse:
    if isinstance(history[-1].parts[0], ToolReturnPart):
        return ModelResponse([TextPart(_REPLIES[history[-3].parts[0].content])])
    return ModelResponse([ToolCallPart("track", '{"order": 7}', f"call_{len(history)}")])


def model_at(provider_url: str | None) -> Model:
    if provider_url is None:
        return FunctionModel(respond)
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("bench", provider=OpenAIProvider(provider_url, api_key="none"))


@asynccontextmanager
async def bare(model: Model, url: str) -> AsyncIterator[Turn]:
    agent, histories = Agent(model, name="bare", tools=[track]), {}

    async def turn(name: str, question: str) -> list[ModelMessage]:
        histories[name] = (await agent.run(question, message_history=histories.get(name))).all_messages()
        return histories[name]

    yield turn


@asynccontextmanager
async def floor(model: Model, url: str) -> AsyncIterator[Turn]:
    """The least that any engine on Pydantic AI's durable layer does: five one-row commits on the bare driver.

    They hold the question, each of the three operations' results, and the reply. Nothing could be recovered from them.
    """
    connection, numbers, histories = await asyncpg.connect(url), itertools.count(), {}
    await connection.execute("CREATE TABLE floor (id INTEGER PRIMARY KEY, value TEXT)")

    async def commit(value: Any) -> Any:
        await connection.execute("INSERT INTO floor VALUES ($1, $2)", next(numbers), to_json(value).decode())
        return value

    class Backend(durable.JournalCallableOperationBackend[Any]):
        async def execute(self, *, body: Callable[[], Awaitable[object]], **rest: Any) -> object:
            return await commit(await body())

    class Durability(durable.BaseDurabilityCapability[Any]):
        engine_spec = durable.DurabilityEngineSpec(
            engine_name="floor", durable_unit_noun="step", durable_container_noun="turn", codec=durable.JSON_CODEC
        )
        in_durable_context = True

        def get_durable_operation_backend(self) -> Backend:
            return backend

    config = durable.RoleBasedOperationConfig[Any](model={}, event={}, capability={}, tool={})
    backend = Backend(agent_name="floor", config=config)
    agent = Agent(model, name="floor", tools=[track], capabilities=[Durability()])

    async def turn(name: str, question: str) -> list[ModelMessage]:
        result = await agent.run(await commit(question), message_history=histories.get(name))
        await commit(result.output)
        histories[name] = result.all_messages()
        return histories[name]

    yield turn
    await connection.close()


class Chat(BaseModel):
    prompt: str = ""
    messages: Messages = []


@asynccontextmanager
async def on_ilmek(model: Model, url: str) -> AsyncIterator[Turn]:
    agent = Agent(model, tools=[track])

    async def reply(state: Chat, ctx: Context) -> object:
        return {"messages": (await run_agent(ctx, agent, state.prompt, message_history=state.messages)).new_messages()}

    async def turn(name: str, question: str) -> list[ModelMessage]:
        return (await run(chat, {"prompt": question}, thread_id=name, checkpointer=checkpointer)).state.messages

    chat = graph("chat", Chat).node("reply", reply).edge(START, "reply").compile()
    async with SQLCheckpointer(url) as checkpointer:
        yield turn


@asynccontextmanager
async def on_dbos(model: Model, url: str) -> AsyncIterator[Turn]:
    """A turn is a workflow that gets the history, which it needs to be recovered, and gives the new messages."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    agent, histories = Agent(model, name="dbos", tools=[DBOS.step()(track)], capabilities=[DBOSDurability()]), {}

    @DBOS.workflow()
    async def reply(question: str, history: list[ModelMessage]) -> list[ModelMessage]:
        return (await agent.run(question, message_history=history)).new_messages()

    async def turn(name: str, question: str) -> list[ModelMessage]:
        history = histories.setdefault(name, [])
        history += await reply(question, list(history))
        return history

    DBOS.launch()
    try:
        yield turn
    finally:
        DBOS.destroy()


ENGINES: dict[str, Engine] = {"bare": bare, "floor": floor, "ilmek": on_ilmek, "DBOS": on_dbos}


async def take_turns(engine: Engine, url: str, provider_url: str | None, pipe: Connection) -> None:
    """Answers each range of turns with its seconds and processor seconds, and the end with the bytes stored.

    The event loop stands still in between, so what an engine leaves for after a turn is timed with its next one.
    """
    async with engine(model_at(provider_url), url) as turn:
        for question in _TEXTS[: 2 * _WARMING_TURNS : 2]:
            await turn("warming", question)
        before = bytes_on_disk(url) if url else 0
        gc.collect()
        pipe.send(None)
        while numbers := pipe.recv():
            started, used = time.perf_counter(), time.process_time()
            for number in numbers:
                history: Any = await turn("timed", _TEXTS[2 * number])
                check((len(history), history[-1].text), (4 * number + 4, _TEXTS[2 * number + 1]))
            pipe.send((time.perf_counter() - started, time.process_time() - used))
    pipe.send(bytes_on_disk(url) - before if url else 0)


def _serve(*args: Any) -> None:
    asyncio.run(take_turns(*args))


def converse(engines: dict[str, tuple[Engine, str]], provider_url: str | None) -> dict[str, Figures]:
    """The engines take turns, so that drift falls on all alike.

    Each has a process of its own, or it would pay for the others' garbage and for their changes to the SDK's classes.
    """
    spawn, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    for name, (engine, url) in engines.items():
        pipes[name], theirs = spawn.Pipe()
        processes[name] = spawn.Process(target=_serve, args=(engine, url, provider_url, theirs), daemon=True)
        processes[name].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    names, figures = list(engines), {}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    for first in range(0, TURNS, _TURNS_IN_A_ROW):
        for name in (names := names[1:] + names[:1]):
            pipes[name].send(range(first, first + _TURNS_IN_A_ROW))
            times[name].append(pipes[name].recv())
    for name, pipe in pipes.items():
        pipe.send(None)
        seconds, processor = zip(*times[name], strict=True)
        figures[name] = Figures(seconds, processor, pipe.recv())
        processes[name].join()
    return figures


def report(server: PostgresServer, rounds: int) -> None:
    rows = []
    with Provider(script) as provider:
        for label, provider_url in (("OpenAI's client, to loopback", provider.url), ("a function", None)):
            figures: list[Any] = []
            for _ in range(rounds):
                with ExitStack() as stack:
                    engines: Any = {
                        name: (engine, "" if engine is bare else stack.enter_context(database(server, "postgres")))
                        for name, engine in ENGINES.items()
                    }
                    figures.append(converse(engines, provider_url))
                provider.take()
            for name in ENGINES:
                rows.append(row := [label, name])
                for clock in (0, 1):
                    ms = statistics.median(1000 * sum(each[name][clock]) / TURNS for each in figures)
                    ratio = statistics.median(sum(each[name][clock]) / sum(each["bare"][clock]) for each in figures)
                    row.append(f"{ms:.1f}" if name == "bare" else f"{ms:.1f} ({ratio - 1:+.0%})")
                stored = figures[0][name].stored / (2 * TURNS * MESSAGE_BYTES)
                row.append("" if name in ("bare", "floor") else f"{stored:.1f}×")
    print_table([f"{TURNS} turns; the model is", "engine", "ms a turn", "processor ms", "bytes against the text"], rows)
