"""Values that come as JSON reach a node as the schema that the app shows promises, or are refused in safe words."""

from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

import ilmek
from ilmek import START, Append, graph
from ilmek.web import Public, create_app
from tests.support.graphs import one_node, until
from tests.web.support import authenticate, problem, serving

LONG = "12345678901234567.89"
JSON = {"content-type": "application/json"}


class Speed(Enum):
    FAST = "fast"


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    unit_price: Decimal = Field(default=Decimal(0), alias="unitPrice")
    due: date | None = None


class Order(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date | None = None
    id: UUID | None = None
    speed: Speed | None = None
    pair: tuple[int, Decimal] | None = None
    count: int = 0
    ratio: float = 0
    total: Annotated[Decimal, Field(strict=False)] = Decimal(0)
    lines: Annotated[list[Line], Append] = []
    tags: list[str] = []
    free: Any = None

    @field_validator("tags", mode="before")
    @classmethod
    def _split(cls, tags):
        return tags.split(",") if isinstance(tags, str) else tags


@pytest.mark.parametrize(
    ("field", "sent", "wanted"),
    [
        ("day", '"2030-01-31"', date(2030, 1, 31)),
        ("id", f'"{UUID(int=1)}"', UUID(int=1)),
        ("speed", '"fast"', Speed.FAST),
        ("pair", f"[1, {LONG}]", (1, Decimal(LONG))),
        ("total", "19.99", Decimal("19.99")),
        ("total", LONG, Decimal(LONG)),
        ("ratio", LONG, float(LONG)),
        ("free", f'{{"a": [{LONG}]}}', {"a": [float(LONG)]}),
        ("tags", '"a,b"', ["a", "b"]),
        ("lines", f'[{{"unit_price": {LONG}}}]', [Line(unitPrice=Decimal(LONG))]),
        ("lines", '[{"unitPrice": "5"}]', [Line(unitPrice=Decimal(5))]),
        ("lines", '{"due": "2030-01-31"}', [Line(due=date(2030, 1, 31))]),
        ("count", '"1"', None),
        ("day", '"2030-02-31"', None),
    ],
)
@pytest.mark.parametrize("backend", ["memory"])
async def test_input_is_read_as_json(checkpointer, field, sent, wanted):
    g = one_node(lambda state: None, Order)
    app = create_app(Public(g, input=Order.model_fields), checkpointer, authenticate=authenticate, worker=False)
    async with serving(app) as clients:
        body = f'{{"thread_id": "t", "input": {{"{field}": {sent}}}}}'
        response = await clients["starter"].post("/api/graphs/g/runs", content=body, headers=JSON)
    if wanted is None:
        assert [each["path"] for each in problem(response, 422, "invalid")["errors"]] == [[field]]
    else:
        assert response.status_code == 202, response.text
        assert getattr((await ilmek.get_thread(g, thread_id="t", checkpointer=checkpointer)).state, field) == wanted


async def test_a_long_number_with_no_schema_is_a_float(operator):
    await operator.start("claim", amount=1, then="receive")
    sent = await operator.post("/api/threads/t/signals/a%2Fb %252F", content=f'{{"value": [{LONG}]}}', headers=JSON)
    assert sent.status_code == 202, sent.text
    assert (await operator.reach("done"))["state"]["outcome"] == str([float(LONG)])


class Offer(BaseModel):
    amount: Decimal

    @field_validator("amount")
    @classmethod
    def _check(cls, amount):
        if amount == 1:
            raise ValueError("SECRET; at amount: SECRET")
        if amount == 2:
            raise KeyError("SECRET")
        if amount == 3:
            raise PydanticCustomError("small", "Offer at least 10")
        return amount

    @model_validator(mode="after")
    def _check_all(self):
        assert self.amount != 4, "SECRET"
        return self


async def bargain(state, ctx):
    return {"total": (await ctx.interrupt("Offer?", answer_type=Offer, assignees=[ctx.started_by])).amount}


@pytest.fixture
async def bargaining(checkpointer):
    g = graph("bargain", Order, publish=True).node("a", bargain).edge(START, "a").compile()
    public = Public(g, output=["total"], message=lambda text: {})
    async with serving(create_app(public, checkpointer, authenticate=authenticate)) as clients:
        await clients["starter"].start("bargain")
        yield clients, (await clients["starter"].reach("interrupted"))["pending"][0]["token"]


async def test_an_answer_keeps_its_digits(bargaining):
    clients, token = bargaining
    await clients["starter"].post(f"/api/pending/{token}", content=f'{{"answer": {{"amount": {LONG}}}}}', headers=JSON)
    assert (await clients["starter"].reach("done"))["state"] == {"total": LONG}


@pytest.mark.parametrize(
    ("amount", "words"),
    [
        (1, "at amount: this value is not accepted"),
        (2, "this value is not accepted"),
        (3, "at amount: Offer at least 10"),
        (4, "this value is not accepted"),
    ],
)
async def test_only_operators_read_what_an_answers_validator_raised(bargaining, amount, words):
    clients, token = bargaining
    starter, path = clients["starter"], f"/api/pending/{token}"
    await starter.submit(path, {"answer": {"amount": amount}})

    async def rejected():
        return (await starter.read(path))["rejected"]

    assert await until(rejected) == f"the answer is not valid: {words}"
    assert amount == 3 or "SECRET" in (await clients["operator"].read(path))["rejected"]
    async with starter.events("/api/threads/t/events") as events:
        await events.through("run_end")
        stream = await events.through("run_end")
    chat = {"id": "t", "threadId": "t", "runId": "r", "messages": []}
    for shown in (
        stream,
        await starter.read("/api/pending"),
        await starter.read("/api/threads/t"),
        await starter.chat("/chat/bargain", chat),
        await starter.chat("/ag-ui/bargain", chat),
    ):
        assert words in str(shown) and "SECRET" not in str(shown)
