"""The graph under chaos. Each call of a step's function gives a new value, so a result shows which call it is from."""

import asyncio
import random
import secrets
import time

from ilmek import START, Send, graph, idempotency_key
from tests.support.graphs import Log

STEPS = ("reserve", "charge", "invoice", "pack 0", "pack 1", "draft", "file", "confirm", "label", "ship")
PAUSES = ("sign", "approve")


class Declined(Exception):
    pass


async def step(ctx, name):
    ledger, asked_at = ctx.deps, time.monotonic()  # one clock for all the processes of a machine

    async def effect() -> str:
        value = secrets.token_hex(6)
        ledger.note("effect", ctx.thread_id, name=name, key=idempotency_key(), asked_at=asked_at)
        await asyncio.sleep(random.uniform(0, 0.06))
        if name == "charge":
            raise Declined(value)
        return value

    return recorded(ctx, name, await ctx.step(name, effect))


def recorded(ctx, name, value):
    ctx.deps.note("recorded", ctx.thread_id, name=name, value=value, at=time.monotonic())
    return f"{name}={value}"


async def pay(state, ctx):
    reserved = await step(ctx, "reserve")
    try:
        await step(ctx, "charge")
    except Declined as error:
        invoiced = await step(ctx, "invoice")
        # A caught failure counts as recorded once another entry follows it.
        return {"log": [reserved, recorded(ctx, "charge", str(error)), invoiced]}


async def pack(parcel: int, ctx):
    return {"log": [await step(ctx, f"pack {parcel}")]}


async def sign(state, ctx):
    return {"log": [await step(ctx, "draft"), f"sign={await ctx.interrupt('sign')}", await step(ctx, "file")]}


CONTRACT = graph("contract", Log).node("sign", sign).edge(START, "sign").compile()


async def review(state, ctx):
    return {"log": list((await ctx.call("contract", CONTRACT)).log)}


async def approve(state, ctx):
    return {"log": [f"approve={await ctx.interrupt('approve')}", await step(ctx, "confirm")]}


async def ship(state, ctx):
    labelled = await step(ctx, "label")
    await ctx.sleep("cool off", 0.05)
    return {"log": [labelled, await step(ctx, "ship")]}


def order_graph():
    builder = graph("order", Log)
    for node in (pay, pack, review, approve, ship):
        builder.node(node.__name__, node)
    builder.edge(START, "pay").router("pay", lambda _: [Send("pack", 0), Send("pack", 1), "review", "approve"])
    return builder.edge("approve", "ship").compile()


ORDER = order_graph()
