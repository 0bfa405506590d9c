"""Graphs for the console's tests."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool

from ilmek import END, START, Append, Retry, Signed, graph
from ilmek.agents.approvals import Decision
from ilmek.web import Public


class Claim(BaseModel):
    code: Annotated[str, Field(pattern=r"^[A-Z]-\d+$")]
    amount: Annotated[Decimal, Field(gt=0, decimal_places=2)]
    reason: Annotated[str, Field(max_length=300)]


class Card(BaseModel):
    kind: Literal["card"] = "card"
    last_digits: str


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
    account: int


class Line(BaseModel):
    item: str
    count: Annotated[int, Field(ge=1)]


class Tree(BaseModel):
    name: str
    parent: "Tree | None" = None


class Everything(BaseModel):
    urgent: bool
    size: Literal["small", "large"]
    weight: float
    day: date
    moment: datetime
    patience: timedelta = timedelta(days=2)
    lines: list[Line]
    colours: set[Literal["red", "blue"]]
    prices: dict[str, Decimal]
    pay_by: Annotated[Card | Bank, Field(discriminator="kind")]
    tree: Tree
    extra: dict[str, Any]
    note: str = "none"
    maybe: int | None


TYPES = {
    "bool": bool,
    "amount": Decimal,
    "claim": Claim,
    "everything": Everything,
    "tool": StrictBool | Decision,
    "any": None,
}


class Asking(BaseModel):
    payload: Any = "Go?"
    type: str = "bool"
    assignees: list[str] | None = ["finance"]
    seconds: float | None = None
    answer: Any = None
    secret: str = "for operators only"
    outcome: str = ""


async def ask(state, ctx):
    options = {"answer_type": TYPES[state.type], "assignees": state.assignees, "timeout": state.seconds}
    answer = await ctx.interrupt(state.payload, **options)
    answer = answer.model_dump(mode="json") if isinstance(answer, BaseModel) else answer
    return {"answer": str(answer) if state.type == "amount" else answer, "outcome": "paid" if answer else "rejected"}


asking = graph("asking", Asking).node("ask", ask).edge(START, "ask").compile()


class Shipment(BaseModel):
    item: str
    log: Annotated[list[str], Append] = []


def bank_is_down() -> str:
    raise ConnectionError("the bank is down")


async def pack(state, ctx):
    await ctx.step("label", str.upper, state.item)
    return {"log": [str(await ctx.receive("packed"))]}


async def charge(state, ctx):
    await ctx.step("quote", len, state.item)
    return {"log": [await ctx.step("charge", bank_is_down, retry=Retry(2, delay=0))]}


async def release(state, ctx):
    async with ctx.saga() as saga:
        await ctx.step("reserve", len, state.item)
        saga.undo("put_back", len, state.item)
        vote = await ctx.interrupt("Release it?", answer_type=Signed[bool])
    return {"log": ["released" if vote else "held"]}


shipment = (
    graph("shipment", Shipment, publish=True)
    .node("pack", pack)
    .node("charge", charge)
    .node("release", release)
    .edge(START, "pack")
    .edge("pack", "charge")
    .edge("charge", "release")
    .edge("release", END)
    .compile()
)

graphs = [Public(asking, input=["payload"], output=["outcome"]), shipment]
