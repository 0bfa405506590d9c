"""The graph under chaos."""

import dataclasses

from ilmek import START, Limit, Send, Signed, graph
from tests.chaos.extras import EXTRAS, extra_of
from tests.chaos.steps import Declined, recorded, step
from tests.support.graphs import Log

STEPS = ("reserve", "charge", "invoice", "pack 0", "pack 1", "draft", "file", "confirm", "label", "ship")
PAUSES = ("sign", "approve")


async def pay(state, ctx):
    reserved = await step(ctx, "reserve")
    try:
        await step(ctx, "charge", declines=1)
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
    if ctx.started_by is None:
        answer = await ctx.interrupt("approve")
    else:
        signed = await ctx.interrupt("approve", answer_type=Signed[str], assignees=["staff"], exclude=[ctx.started_by])
        answer = signed.value if signed.by == f"giver of {signed.value}" else "under another's name"
    return {"log": [f"approve={answer}", await step(ctx, "confirm")]}


async def ship(state, ctx):
    labelled = await step(ctx, "label")
    await ctx.sleep("cool off", 0.05)
    return {"log": [labelled, await step(ctx, "ship")]}


async def extra(state, ctx):
    return {"log": await EXTRAS[extra_of(ctx.thread_id)](ctx)}


def order_graph():
    builder = graph("order", Log)
    for node in (pay, pack, review, approve, extra, ship):
        builder.node(node.__name__, node)
    builder.edge(START, "pay").router("pay", lambda _: [Send("pack", 0), Send("pack", 1), "review", "approve", "extra"])
    return builder.edge("approve", "ship").compile()


# Only the workers have them, so they must also sort the threads that other code has queued.
LIMITS = (Limit(concurrency=30, per="tenant"), Limit(rate=200, period=0.1))
ORDER = order_graph()
PUBLISHED = dataclasses.replace(ORDER, publish=True, limits=LIMITS)
