"""The graphs that the release and today's code both run, so this file may use only the release's public names."""

import asyncio
import os
import signal
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

import ilmek
from ilmek import START, Append, Send, graph, idempotency_key
from ilmek_sql import transaction


class State(BaseModel):
    log: Annotated[list[str], Append] = []


class Quote(BaseModel):
    price: Decimal


class World:
    """The `deps` of every run. Effects are lines in a file that all processes share."""

    def __init__(self, effects, *, is_beginning=False):
        self.effects = Path(effects)
        self.is_beginning = is_beginning  # what fails or crashes does so only for the code that begins the thread

    def did(self, thread_id, name):
        with self.effects.open("a") as file:
            file.write(f"{thread_id}\t{name}\t{idempotency_key()}\n")

    def effects_of(self, thread_id):
        """The name and the idempotency key of each."""
        lines = [line.split("\t") for line in self.effects.read_text().splitlines()]
        return [(name, key) for owner, name, key in lines if owner == thread_id]


def step(ctx, name, then=lambda: None):
    async def effect() -> str:
        ctx.deps.did(ctx.thread_id, name)
        then()
        return name

    return ctx.step(name, effect)


def chain(name, *nodes):
    builder, last = graph(name, State), START
    for node in nodes:
        builder.node(node.__name__, node).edge(last, node.__name__)
        last = node.__name__
    return builder.compile()


async def reserve(state, ctx):
    return {"log": [await step(ctx, "reserve")]}


async def approve(state, ctx):
    async def quote() -> Quote:
        ctx.deps.did(ctx.thread_id, "quote")
        return Quote(price=Decimal("1.50"))

    price = (await ctx.step("quote", quote)).price
    answer = await ctx.interrupt({"item": "çay", "price": str(price)}, answer_type=str, timeout=86_400)
    return {"log": [f"{price} {answer}", await step(ctx, f"book {answer}")]}


async def confirm(state, ctx):
    return {"log": [await ctx.interrupt("sure?")]}


async def ask_two(state, ctx):
    return {"log": await asyncio.gather(ctx.interrupt(key="legal"), ctx.interrupt(key="finance"))}


async def fail(state, ctx):
    def hang_up():
        if ctx.deps.is_beginning:
            raise ConnectionError("the provider is down")

    return {"log": [await step(ctx, "order"), await step(ctx, "charge", hang_up)]}


def die(ctx):
    if ctx.deps.is_beginning:
        os.kill(os.getpid(), signal.SIGKILL)


async def crash_between_steps(state, ctx):
    order = await step(ctx, "order")
    die(ctx)
    return {"log": [order, await step(ctx, "charge")]}


async def crash_in_a_step(state, ctx):
    return {"log": [await step(ctx, "order"), await step(ctx, "charge", lambda: die(ctx))]}


def sleep(seconds):
    async def nap(state, ctx):
        order = await step(ctx, "order")
        await ctx.sleep("nap", seconds)
        return {"log": [order, await step(ctx, "ship")]}

    return nap


async def transact(state, ctx):
    async def book(session) -> str:
        ctx.deps.did(ctx.thread_id, "book")
        return "book"

    return {"log": [await transaction(ctx, "book", book), await ctx.interrupt()]}


# Each error class of the release, with the public class by which a node would catch it.
ERRORS = {
    name: name
    for name in (
        *("ArgumentError", "GraphError", "IlmekError", "IncompatibleThreadError", "InterruptTimeout"),
        *("InvalidAnswerError", "InvalidUpdateError", "LeaseLostError", "LimitError", "NondeterminismError"),
        *("RecursionLimitError", "ResumeError", "SerializationError", "StateMutationError", "StepError"),
        *("StorageError", "ThreadBusyError", "ThreadStateError"),
    )
} | {
    "WrongTypeError": "SerializationError",  # of ilmek.state.refusal
    "IncompatibleSubgraphError": "IncompatibleThreadError",  # of ilmek.runtime.timeline
    "TransientStorageError": "StorageError",  # of ilmek.storage.port
}


def error_class(name):
    """Wherever the running code keeps it."""
    classes = [ilmek.IlmekError]
    for each in classes:
        classes += each.__subclasses__()
    return next(each for each in classes if each.__name__ == name)


async def catch_our_errors(state, ctx):
    log = []
    for name, public in ERRORS.items():

        def throw(name=name):
            raise error_class(name)("as recorded")

        try:
            await step(ctx, name, throw)
        except getattr(ilmek, public) as error:
            log.append(f"{type(error).__name__} {error}")
    return {"log": [*log, await ctx.interrupt()]}


CONTRACT = chain("contract", reserve, approve)


async def call_a_subgraph(state, ctx):
    order = await step(ctx, "order")
    return {"log": [order, *(await ctx.call("contract", CONTRACT)).log]}


async def pack(parcel: int, ctx):
    packed = await step(ctx, f"pack {parcel}")
    return {"log": [f"{packed} {await ctx.interrupt()}" if parcel == 1 else packed]}


async def act(state, ctx):
    """The node of `new_graphs.py` before it used what is new. An effect here fails the test."""
    return {"log": [await step(ctx, "by the release")]}


ORDER = chain("order", reserve, approve)
PARCELS = (
    graph("parcels", State).node("pack", pack).router(START, lambda _: [Send("pack", n) for n in range(3)]).compile()
)
GRAPHS = {
    each.name: each
    for each in (
        ORDER,
        chain("two questions", ask_two),
        chain("failing", reserve, fail),
        chain("crashing between steps", reserve, crash_between_steps),
        chain("crashing in a step", reserve, crash_in_a_step),
        chain("nap", sleep(0)),
        chain("long sleep", sleep(3600)),
        chain("transaction", transact),
        chain("our errors", catch_our_errors),
        chain("parent", call_a_subgraph),
        chain("forked", reserve, approve, confirm),
        PARCELS,
        *(
            chain(name, act)
            for name in ("abandoned", "woke", "open race", "withdrawn", "assigned", "retrying", "undoing")
        ),
        *(chain(name, act) for name in ("signal", "joining")),
    )
}
