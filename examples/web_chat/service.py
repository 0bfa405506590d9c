"""The graph, and an application that serves it beside a page."""

import asyncio
import hashlib
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Request
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from ilmek import START, Actor, Append, Checkpointer, Context, Stopped, graph
from ilmek.web import Public, create_app

STORY = "A thread was paused for a year and a day, and when it woke it went on from the very stitch it had left. " * 5


class Line(BaseModel):
    role: str
    text: str


class Chat(BaseModel):
    lines: Annotated[list[Line], Append] = []


async def speak(ctx: Context, text: str) -> str:
    for word in text.split():
        ctx.emit_token(f"{word} ")
        await asyncio.sleep(0.05)
    return text


async def send_email(to: str) -> str:
    return f"Sent to {to}."  # a mail provider would be given `ilmek.idempotency_key()` too


async def answer(prompt: str, ctx: Context) -> str:
    if "story" in prompt.casefold():
        return STORY
    if "email" not in prompt.casefold():
        return f"You said “{prompt}”. Ask me for a story, or to send an email."
    call = {"tool": "send_email", "args": {"to": "support@example.com"}, "call_id": str(ctx.task_id)}
    if not await ctx.interrupt(call, answer_type=bool, assignees=[ctx.started_by]):
        return "Then I will not send it."
    return await ctx.step("email", send_email, call["args"]["to"])


async def reply(state: Chat, ctx: Context):
    try:
        text = await ctx.step("model", speak, ctx, await answer(state.lines[-1].text, ctx), stoppable=True)
    except Stopped as stopped:
        text = f"{stopped.text}…"
    return {"lines": Line(role="assistant", text=text)}


chat = graph("chat", Chat, publish=True).node("reply", reply).edge(START, "reply").compile()
public = Public(chat, output=["lines"], message=lambda text: {"lines": Line(role="user", text=text)})


async def authenticate(request: Request) -> Actor | None:
    """Each browser makes up a secret, and is the visitor who knows it. A real application checks its own session."""
    secret = request.headers.get("authorization")
    return Actor(f"visitor-{hashlib.sha256(secret.encode()).hexdigest()[:32]}") if secret else None


def create_service(checkpointer: Checkpointer) -> FastAPI:
    flows = create_app(public, checkpointer, authenticate=authenticate)

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with checkpointer, flows.router.lifespan_context(flows):
            yield

    service = FastAPI(lifespan=lifespan, openapi_url=None)
    service.mount("/flows", flows)
    service.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return service
