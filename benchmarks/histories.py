"""What a long history costs: the bytes that each way of changing it stores, and a turn on Pydantic AI's messages."""

import statistics
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, create_model
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from benchmarks.harness import bytes_on_disk, database, in_new_process, print_table
from benchmarks.workloads import MESSAGE_BYTES, Stopwatch, check, messages
from ilmek import START, Append, Context, Graph, Send, Upsert, graph, run
from ilmek_sql import SQLCheckpointer
from tests.support.postgres import PostgresServer

TURNS = (60, 600)
WINDOW = 50
_TIMED_TURNS = 25
_TIMED_THREADS = 4


class Message(BaseModel):
    id: int
    text: str


def close_last(current: list[Message], new: list[Message]) -> list[Message]:
    return [*current[:-1], *(Message(id=last.id, text=f"{last.text} (read)") for last in current[-1:]), *new]


def last_fifty(current: list[Message], new: list[Message]) -> list[Message]:
    return [*current, *new][-WINDOW:]


def chat_with(reducer: object) -> Any:
    return create_model("Chat", messages=(Annotated[list[Message], reducer], []))


def answer(state: Any, ctx: Context[list[str]]) -> Message:
    number = max(message.id for message in state.messages[-2:]) + 1
    return Message(id=number, text=ctx.deps[number])


async def reply(state: Any, ctx: Context[list[str]]) -> object:
    return {"messages": [answer(state, ctx)]}


async def reply_and_replace_the_prompt(state: Any, ctx: Context[list[str]]) -> object:
    message = answer(state, ctx)
    return {"messages": [Message(id=-1, text=f"This is message {message.id}."), message]}


async def reply_by_step(state: Any, ctx: Context[list[str]]) -> object:
    return {"messages": [await ctx.step("reply", lambda: answer(state, ctx), returns=Message)]}


async def reply_by_subgraph(state: Any, ctx: Context[list[str]]) -> object:
    return {"messages": (await ctx.call("reply", _CHILD, {"messages": state.messages})).messages[-1:]}


def one_node(model: Any, node: Callable[..., object]) -> Graph[Any]:
    return graph("chat", model).node("reply", node).edge(START, "reply").compile()


def by_send() -> Graph[Any]:
    async def sent(state: _APPENDING, ctx: Context[list[str]]) -> object:
        return await reply(state, ctx)

    return graph("chat", _APPENDING).node("reply", sent).router(START, lambda state: Send("reply", state)).compile()


_APPENDING = chat_with(Append)
_CHILD = one_node(_APPENDING, reply)
CHATS = {
    "appending": _CHILD,
    "each reply a step": one_node(_APPENDING, reply_by_step),
    "editing the last item": one_node(chat_with(close_last), reply),
    f"a sliding window of {WINDOW}": one_node(chat_with(last_fifty), reply),
    "replacing one item by its id": one_node(chat_with(Upsert()), reply_and_replace_the_prompt),
    "passing the history to a subgraph": one_node(_APPENDING, reply_by_subgraph),
    "passing the history in a Send": by_send(),
}


async def stored_bytes(url: str, name: str) -> list[int]:
    """What the tables and indexes have grown by, after each number of turns."""
    texts, sizes = messages(TURNS[-1]), []
    async with SQLCheckpointer(url) as checkpointer:
        empty = bytes_on_disk(url)
        for turn in range(TURNS[-1]):
            question = {"messages": [Message(id=2 * turn, text=texts[2 * turn])]}
            result = await run(CHATS[name], question, thread_id="chat", checkpointer=checkpointer, deps=texts)
            check(result.state.messages[-1].text, texts[2 * turn + 1])
            if turn + 1 in TURNS:
                sizes.append(bytes_on_disk(url) - empty)
    return sizes


class AgentChat(BaseModel):
    messages: Annotated[list[ModelMessage], Append] = []


def agent_turn(question: str, text: str) -> list[ModelMessage]:
    """A question, a tool call, its result and a reply, with the details that OpenAI's replies have."""
    details = {"finish_reason": "stop", "timestamp": datetime.now(UTC)}
    return [
        ModelRequest([UserPromptPart(question)]),
        ModelResponse([ToolCallPart("track", '{"order": 7}', "call")], provider_details=details),
        ModelRequest([ToolReturnPart("track", {"days": 2}, "call")]),
        ModelResponse([TextPart(text)], provider_details=details),
    ]


async def agent_turns(url: str) -> list[list[float]]:
    """The mean ms, in all and of this process, of the turns that lead up to 300 and to 3,000 messages.

    No agent runs, so all of it is ilmek's.
    """

    async def node(state: AgentChat, ctx: Context[list[ModelMessage]]) -> object:
        history = [message for message in state.messages if message.parts]  # An agent looks at each one.
        check(len(history), len(state.messages))
        return {"messages": ctx.deps}

    chat, texts = one_node(AgentChat, node), messages(750)
    turns = [agent_turn(*texts[2 * turn : 2 * turn + 2]) for turn in range(750)]
    samples: dict[int, list[tuple[float, float]]] = {300: [], 3_000: []}
    async with SQLCheckpointer(url) as checkpointer:
        for thread in range(_TIMED_THREADS):
            for left in range(_TIMED_TURNS, -1, -1):
                for size, times in samples.items():
                    last = size // 4 - left
                    earlier = turns[: last - 1] if left == _TIMED_TURNS else []
                    where: Any = {"thread_id": f"{size} {thread}", "checkpointer": checkpointer}
                    input = {"messages": [message for turn in earlier for message in turn]}
                    started = time.process_time()
                    with Stopwatch() as watch:
                        result = await run(chat, input, deps=turns[last - 1], **where)
                    times += [] if earlier else [(watch.seconds, time.process_time() - started)]
                    check(len(result.state.messages), 4 * last)
    return [[1000 * statistics.mean(each) for each in zip(*times, strict=True)] for times in samples.values()]


def report_sizes(server: PostgresServer, backends: Sequence[str]) -> None:
    backends = [backend for backend in backends if backend != "memory"]
    rows = []
    for name in CHATS:
        rows.append(row := [name])
        for backend in backends:
            with database(server, backend) as url:
                few, many = in_new_process(stored_bytes, url, name)
            times_its_text = many / (2 * TURNS[-1] * MESSAGE_BYTES)
            later = (many - few) / (2 * (TURNS[1] - TURNS[0]) * MESSAGE_BYTES)  # with no table's first pages
            row += [f"{few / 1024:,.0f} → {many / 1024:,.0f} ({many / few:.1f}×)", f"{times_its_text:.2f}×"]
            row.append(f"{later:.2f}×")
    columns = [column for each in backends for column in (f"{each}, KiB", "against the text", "the later turns alone")]
    print_table([f"{TURNS[0]} and {TURNS[1]} turns", *columns], rows)


def report_agent_turns(server: PostgresServer, backends: Sequence[str]) -> None:
    backends = [backend for backend in backends if backend != "memory"]
    rows = [["ms for a turn"], ["processor ms of the process"]]
    for backend in backends:
        with database(server, backend) as url:
            for row, small, large in zip(rows, *in_new_process(agent_turns, url), strict=True):
                row.append(f"{small:.3g} → {large:.3g} ({large / small:.1f}×)")
    print_table(["300 and 3,000 Pydantic AI messages", *backends], rows)
