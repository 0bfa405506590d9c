"""Steps that tell the ledger. Each call of a function gives a new value, so a result shows which call it is from."""

import asyncio
import random
import secrets
import time

from ilmek import idempotency_key


class Declined(Exception):
    pass


def effect(ctx, name, *, declines=0.0, longest=0.06):
    """A step's function, to be made just before the step is asked for. `declines` is a probability."""
    asked_at = time.monotonic()  # one clock for all the processes of a machine

    async def call() -> str:
        value = secrets.token_hex(6)
        times = {"asked_at": asked_at, "at": time.monotonic()}
        ctx.deps.note("effect", ctx.thread_id, name=name, value=value, key=idempotency_key(), **times)
        ctx.emit_token(value)
        await asyncio.sleep(random.uniform(0, longest))
        if random.random() < declines:
            raise Declined(value)
        return value

    return call


async def step(ctx, name, *, retry=None, **behaviour):
    return recorded(ctx, name, await ctx.step(name, effect(ctx, name, **behaviour), retry=retry))


def recorded(ctx, name, value):
    """Note that this can no longer change, and give its line for the state's log."""
    ctx.deps.note("recorded", ctx.thread_id, name=name, value=value, at=time.monotonic())
    return f"{name}={value}"
