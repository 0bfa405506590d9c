"""Graphs that store what the release lacks. `graphs.py` has a stand-in for each, with the same name and node."""

import asyncio
import contextlib

from ilmek import Retry, Signed
from tests.compatibility.graphs import chain, step


def hang_up(ctx):
    if ctx.deps.is_beginning:
        raise ConnectionError("the provider is down")


def graph_of(name):
    def build(body):
        async def act(state, ctx):
            return {"log": await body(ctx)}

        return chain(name, act)

    return build


@graph_of("abandoned")
async def abandoned(ctx):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ctx.step("primary", asyncio.sleep, 600), 0.01)
    return [await step(ctx, "backup"), await ctx.interrupt()]


@graph_of("woke")
async def woke(ctx):
    has_backup = asyncio.Event()
    primary = asyncio.ensure_future(ctx.step("primary", has_backup.wait))
    await asyncio.wait([primary], timeout=1)
    log = [] if primary.done() else [await step(ctx, "backup", has_backup.set)]
    await primary
    return [*log, await ctx.interrupt()]


@graph_of("open race")
async def open_race(ctx):
    return list(await ctx.first({"answer": ctx.interrupt(), "late": ctx.sleep("deadline", 86_400)}))


@graph_of("withdrawn")
async def withdrawn(ctx):
    name, _ = await ctx.first({"answer": ctx.interrupt(key="early"), "checked": step(ctx, "check")})
    return [name, await ctx.interrupt()]


@graph_of("assigned")
async def assigned(ctx):
    vote = await ctx.interrupt(answer_type=Signed[str], assignees=["approver-1"], exclude=["clerk"])
    return [vote.value, vote.by, ctx.labels["tenant"]]


@graph_of("retrying")
async def retrying(ctx):
    async def charge() -> str:
        ctx.deps.did(ctx.thread_id, "charge")
        hang_up(ctx)
        return "charge"

    return [await ctx.step("charge", charge, retry=Retry(2, delay=60, max_delay=60))]


@graph_of("undoing")
async def undoing(ctx):
    async def release() -> None:
        ctx.deps.did(ctx.thread_id, "release")
        hang_up(ctx)

    try:
        async with ctx.saga() as saga:
            saga.undo("release", release)
            await step(ctx, "reserve")
            await step(ctx, "ship", lambda: hang_up(ctx))
    except ConnectionError:
        return ["undone"]
    return ["shipped"]


@graph_of("signal")
async def signal(ctx):
    return [*await ctx.drain("note"), await ctx.receive("payment")]


@graph_of("joining")
async def joining(ctx):
    return (await ctx.join("result", spawned, await ctx.spawn("child", spawned))).log


@graph_of("spawned")
async def spawned(ctx):
    return [await ctx.receive("payment")]
