"""The other examples' graphs, and two more that show a signal, a longer form and a run that takes its time."""

import asyncio
from datetime import date, timedelta
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from examples.checkout import shop
from examples.map_reduce import FlakySite, survey
from examples.order import Services, orders
from examples.refunds.payments import Payments
from examples.refunds.workflow import refund
from ilmek import END, START, Context, Update, graph

BATCHES = 90


class Damage(BaseModel):
    part: str = Field(max_length=80)
    cost: Decimal = Field(ge=0, decimal_places=2)


class Inspection(BaseModel):
    condition: Literal["as_new", "used", "broken"]
    inspected_on: date
    damage: list[Damage] = []
    notes: str = Field(default="", max_length=500)


class Return(BaseModel):
    item: str = Field(max_length=80)
    inspection: Inspection | None = None
    outcome: str = ""


async def await_parcel(state: Return, ctx: Context) -> None:
    await ctx.receive("parcel_arrived", timeout=timedelta(days=30))


async def inspect(state: Return, ctx: Context) -> Update[Return]:
    question = f"What condition is the {state.item} in?"
    return Update(Return, inspection=await ctx.interrupt(question, answer_type=Inspection))


def sort(state: Return) -> str:
    return "write_off" if state.inspection.condition == "broken" else "restock"


returns = (
    graph("return", Return, publish=True)
    .node("await_parcel", await_parcel)
    .node("inspect", inspect)
    .node("restock", lambda state: Update(Return, outcome="Back in stock"))
    .node("write_off", lambda state: Update(Return, outcome="Written off"))
    .edge(START, "await_parcel")
    .edge("await_parcel", "inspect")
    .router("inspect", sort, ["restock", "write_off"])
    .edge("restock", END)
    .edge("write_off", END)
    .compile()
)


class Export(BaseModel):
    batches_done: int = 0


async def export_batch(state: Export, ctx: Context) -> Update[Export]:
    await ctx.step(f"batch {state.batches_done + 1}", asyncio.sleep, 3, stoppable=True)
    await ctx.sleep("rest", 0.1)  # the worker lets go of it here, so that Ctrl-C has little to wait for
    return Update(Export, batches_done=state.batches_done + 1)


exports = (
    graph("export", Export, publish=True)
    .node("export", export_batch)
    .edge(START, "export")
    .router("export", lambda state: "export" if state.batches_done < BATCHES else END, ["export", END])
    .compile()
)


class Deps(Services, FlakySite):
    """A server has one `deps` for all its graphs."""

    def __init__(self) -> None:
        Services.__init__(self)
        FlakySite.__init__(self)
        self.payments, self.time_allowed = Payments(), timedelta(hours=48)


graphs = [refund, orders, returns, shop, survey, exports]
