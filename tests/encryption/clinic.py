"""An application that puts a secret wherever a user's value can be stored."""

import contextlib
from typing import Annotated

from pydantic import BaseModel, field_validator
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from ilmek import START, Append, Schedule, Send, graph, history, recover, resume, run
from ilmek.storage.queue.ticks import Ticks
from ilmek_sql import submit, transaction
from tests.operating.support import reaches, serving
from tests.support.databases import query

NEW, OLD, OTHER = (bytes(range(start, start + 32)) for start in (0, 32, 64))
SECRET = "s3cret-"  # base64 has no hyphen, so no ciphertext holds it by chance


def secret(name):
    return f"{SECRET}{name}"


def no_second_refusal(old, new):
    if secret("refused") in old and secret("refused") in new:
        raise ValueError(secret("reducer"))
    return [*old, *new]


class Case(BaseModel):
    plan: str = ""
    notes: Annotated[list[str], no_second_refusal] = []


class Sheet(BaseModel):
    lines: Annotated[list[str], Append] = []


class Result(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def is_sound(cls, value):
        if "unsound" in value:
            raise ValueError(secret("validator"))
        return value


async def echo(value):
    return value


async def refuse(value):
    raise ValueError(value)


async def select(session, value):
    return await session.scalar(text("SELECT CAST(:value AS text)"), {"value": value})


async def fill(state, ctx):
    return {"lines": [await ctx.step("fill", echo, secret("subgraph"))]}


SHEETS = graph("sheets", Sheet).node("fill", fill).edge(START, "fill").compile()


async def treat(state, ctx):
    notes = [await ctx.step("echo", echo, secret("step"))]
    if state.plan == "fail":
        await ctx.step("refuse", refuse, secret("error"))
    if state.plan == "ask":
        notes.append(await ctx.interrupt({"question": secret("payload")}, assignees=["doctors"]))
    if state.plan == "receive":
        notes.append((await ctx.receive("result", value_type=Result)).text)
    if state.plan == "everything":
        with contextlib.suppress(ValueError):
            await ctx.step("refuse", refuse, secret("failure"))
        notes.append(await transaction(ctx, "select", select, secret("transaction")))
        notes += (await ctx.call("sheet", SHEETS, {"lines": [secret("call")]})).lines
        child = await ctx.spawn("child", SHEETS, {"lines": [secret("child")]})
        notes += (await ctx.join("joined", SHEETS, child)).lines
    ctx.emit(secret("event"))
    return {"notes": notes}


def file(note):
    return {"notes": [note]}


CASES = (
    graph("cases", Case, publish=True)
    .node("treat", treat)
    .node("file", file)
    .edge(START, "treat")
    .router("treat", lambda state: [Send("file", secret("send"))])
    .compile()
)
EVERY_MINUTE = Schedule(SHEETS, "* * * * *", input={"lines": [secret("schedule")]})


async def leave_unfinished(store):
    """A value in each encrypted column."""

    def start(thread_id, plan, *notes, **options):
        given = {"plan": plan, "notes": list(notes or [secret("input")])}
        return run(CASES, given, thread_id=thread_id, checkpointer=store, **options)

    with contextlib.suppress(ValueError):
        await start("failed", "fail")
    await start("asking", "ask", by="nurse-1", labels={"ward": "north"})
    await start("asking", "", secret("waiting"), if_busy="enqueue").submit()
    await store.deliver("receiving", "result", {"text": secret("unsound")}, by="laboratory")
    await start("receiving", "receive")
    await store.deliver("receiving", "result", {"text": secret("signal")}, by="laboratory")
    await start("refusing", "ask")
    for _ in range(2):
        await start("refusing", "", secret("refused"), if_busy="enqueue").submit()
    await resume(CASES, secret("answer"), thread_id="refusing", checkpointer=store, by="doctors")
    for _ in range(2):
        await recover(CASES, thread_id="refusing", checkpointer=store)


async def finish(store):
    """Reads each value of `leave_unfinished` that is still to be used."""
    on = {"checkpointer": store}
    assert secret("error") in (await store.describe("failed")).error
    [pause] = await store.pending(actor="doctors", labels={"ward": "north"})
    assert pause.payload == {"question": secret("payload")}
    assert await store.find_pause(pause.token) == pause
    await resume(CASES, secret("answer"), thread_id="asking", by="doctors", **on)
    notes = (await recover(CASES, thread_id="asking", **on)).state.notes
    assert notes == list(map(secret, ["input", "step", "answer", "send", "waiting", "step", "send"]))
    assert secret("signal") in (await recover(CASES, thread_id="receiving", **on)).state.notes


async def use_the_other_writes(store, url):
    """The paths that do not go through a plain run."""
    engine = create_async_engine(
        make_url(url).set(drivername="sqlite+aiosqlite" if url.startswith("sqlite") else "postgresql+asyncpg")
    )
    async with AsyncSession(engine) as session, session.begin():
        given = {"plan": "everything", "notes": [secret("submit")]}
        await submit(session, run(CASES, given, thread_id="staged", checkpointer=store))
    await engine.dispose()
    await store.extension(Ticks).write_schedule(EVERY_MINUTE._name)
    query(url, "UPDATE ilmek_schedules SET tick = tick - 120000000")
    async with serving([CASES, SHEETS], store, schedules=[EVERY_MINUTE]):
        await reaches(store, "done", "staged")
    sheets = [await store.stored_state(each.thread_id) for each in await store.threads(graph="sheets")]
    assert {each["lines"][0] for each in sheets} == {secret("schedule"), secret("child")}
    notes = (await store.stored_state("staged"))["notes"]
    assert set(notes) == set(map(secret, ["submit", "step", "transaction", "call", "subgraph", "child", "send"]))

    on = {"thread_id": "pruned", "checkpointer": store}
    for _ in range(3):
        await run(SHEETS, {"lines": [secret("snapshot") * 50]}, **on)
    await run(SHEETS, {"lines": [secret("fork")]}, checkpoint_id=(await history(SHEETS, **on))[2].checkpoint_id, **on)
    before = await store.stored_state("pruned")
    assert await store.prune("pruned")
    assert await store.stored_state("pruned") == before
