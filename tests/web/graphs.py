"""What the tests serve. All that only operators may see has the word SECRET in it."""

import asyncio
from typing import Annotated

from pydantic import BaseModel, Field, field_validator

from ilmek import END, START, Append, Retry, Stopped, graph
from ilmek.web import Public


class SECRETScore(BaseModel):
    """SECRET description"""

    points: int = 0


class Item(BaseModel):
    sku: str
    count: int = Field(default=1, gt=0)


class Claim(BaseModel):
    """SECRET docstring"""

    amount: int = Field(gt=0)
    items: list[Item] = []
    then: str = "ask"
    outcome: str = ""
    SECRET_note: str = "SECRET default"
    score: SECRETScore = SECRETScore()

    @field_validator("amount")
    @classmethod
    def _is_allowed(cls, amount):
        if amount == 13:
            raise ValueError("SECRET rule")
        return amount


class Decision(BaseModel):
    approve: bool
    limit: int = Field(default=0, ge=0)
    note: str = Field(default="", max_length=10)


async def look_up() -> str:
    return "SECRET step result"


async def charge() -> int:
    raise RuntimeError("SECRET failure")


async def decide(state, ctx):
    await ctx.step("look_up", look_up)
    ctx.emit_token("checking")
    ctx.emit({"risk": "SECRET custom"})
    ctx.emit_tool_call("c1", "score", {"of": "SECRET args"})
    ctx.emit_tool_result("c1", "SECRET tool result")
    outcome = state.then
    if state.then == "ask":
        decision, *_ = await asyncio.gather(
            ctx.interrupt("FINANCE only", key="a", answer_type=Decision, assignees=["finance"], exclude=["approver-2"]),
            ctx.interrupt("SECRET question", key="b"),
        )
        outcome = "paid" if decision.approve else "refused"
    elif state.then == "vote":
        outcome = await ctx.interrupt("Vote?", assignees=["finance"])
    elif state.then == "hurry":
        outcome = await ctx.interrupt("Vote?", assignees=["finance"], timeout=3600)
    elif state.then == "fail":
        outcome = f"charged {await ctx.step('charge', charge)}"
    elif state.then == "receive":
        outcome = str(await ctx.receive("a/b %2F"))
    return {"outcome": outcome, "SECRET_note": "SECRET written"}


def claims(name, publish=True):
    builder = graph(name, Claim, publish=publish).node("decide", decide, retry=Retry(2, delay=0))
    builder.node("file", lambda state: None).edge(START, "decide").edge("decide", "file", when=lambda state: True)
    return builder.router("file", lambda state: END).compile()


class Talk(BaseModel):
    prompt: str = ""
    said: Annotated[list[str], Append] = []
    SECRET_note: str = "SECRET default"


async def speak(ctx, words) -> str:
    for word in words:
        ctx.emit_token(word)
    return "".join(words)


async def speak_until_stopped(ctx) -> str:
    ctx.emit_token("On and on")
    await asyncio.Event().wait()


async def stumble(ctx, attempts) -> str:
    await speak(ctx, attempts.pop(0))
    if attempts:
        raise ConnectionError
    return ""


async def greet(state, ctx):
    await ctx.step("greet", speak, ctx, ["Hello", ". "])


async def reply(state, ctx):
    """A hand-written agent. The prompt names what it does."""
    me = [ctx.started_by]
    ctx.emit_token("Well. ")
    try:
        if state.prompt == "tool":
            ctx.emit_tool_call("call-1", "pay", {"amount": 5})
            payload = {"tool": "pay", "args": {"amount": 5}, "call_id": "call-1"}
            answer = await ctx.interrupt(payload, assignees=me, eager=True)
            ctx.emit_tool_result("call-1", "SECRET receipt")
            await ctx.step("model", speak, ctx, [f"Answer: {answer}"])
        elif state.prompt == "ask":
            await ctx.step("model", speak, ctx, [await ctx.interrupt("Colour?", answer_type=str, assignees=me)])
        elif state.prompt == "escalate":
            await ctx.interrupt("FINANCE only", assignees=["finance"])
        elif state.prompt == "nap":
            await ctx.sleep("nap", 0.3)
            await ctx.step("model", speak, ctx, ["Awake."])
        elif state.prompt == "listen":
            await ctx.receive("word")
        elif state.prompt == "ramble":
            await ctx.step("model", speak_until_stopped, ctx, stoppable=True)
        elif state.prompt == "unassigned":
            await ctx.interrupt("SECRET question")
        elif state.prompt.startswith("stumble "):
            attempts = [list(each) for each in state.prompt.split()[1:]]
            await ctx.step("model", stumble, ctx, attempts, retry=Retry(5, delay=0))
        elif state.prompt == "bug":
            raise RuntimeError("SECRET bug")
        elif state.prompt == "fail":
            await ctx.step("charge", charge)
    except Stopped:
        return {"said": "stopped"}
    return {"said": state.prompt}


def talk(name, publish=True):
    builder = graph(name, Talk, publish=publish).node("greet", greet).node("reply", reply)
    return builder.edge(START, "greet").edge("greet", "reply").compile()


def as_prompt(text):
    if len(text) > 1000:
        raise ValueError("SECRET limit")
    return {"prompt": text}


claim, internal, quiet = claims("claim"), claims("internal"), claims("quiet", publish=False)
_CLAIM_FIELDS = {"input": ["amount", "items", "then"], "output": ["outcome"]}
served = [
    Public(claim, **_CLAIM_FIELDS, events=["token", "node_error", "node_retry"], labels=lambda a: {"of": "SECRET"}),
    Public(quiet, **_CLAIM_FIELDS),
    internal,
    Public(talk("talk"), output=["said"], message=as_prompt),
    Public(talk("mute", publish=False), output=["said"], message=as_prompt),
]
